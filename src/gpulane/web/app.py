"""Put the pages together behind the guard, and serve them on loopback."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from gpulane.errors import BadInput
from gpulane.store.home import Home
from gpulane.web.console import Console
from gpulane.web.guard import Guard
from gpulane.web.pages import (
    deployment,
    deployments,
    edit_deployment,
    gpus,
    health,
    job,
    job_files,
    job_log,
    job_results,
    jobs,
    new_deployment,
    new_job,
    unsent,
)
from gpulane.web.unsent import UnsentForms
from gpulane.web.visit import Visit, route

USUAL_PORT = 8765
_ADDRESS = "127.0.0.1"
PAGES = (
    *(gpus, jobs, new_job, job, job_log, job_files, job_results, health, unsent),
    *(deployments, new_deployment, deployment, edit_deployment),
)


def build(console: Console) -> ASGIApp:
    """The application with all its pages, behind the guard."""
    app = Starlette(
        routes=[
            *(entry for page in PAGES for entry in page.ROUTES),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
            route("/{rest:path}", _not_found),
        ]
    )
    app.state.console = console
    app.state.unsent_forms = UnsentForms(os.path.join(Home.find().state, "unsent"))
    return Guard(app, console.access)


def serve(console: Console, port: int | None, on_ready: Callable[[str, int], None]) -> None:
    """Serve until interrupted. `on_ready` gets the address, token included, and the port."""
    config = uvicorn.Config(
        build(console),
        log_level="error",  # the access log would hold the token
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    with _listen(port) as listener:
        port = listener.getsockname()[1]
        threading.Thread(target=console.sample_this_machine, daemon=True).start()
        server = uvicorn.Server(config)
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
                signal.signal(ending, server.handle_exit)
        on_ready(f"http://{_ADDRESS}:{port}/?token={console.access.token}", port)
        try:
            server.run([listener])
        finally:
            console.checkups.stop_all()


def _listen(port: int | None) -> socket.socket:
    """Listen on the given port. With none, on the usual one or else on any that is free."""
    try:
        listener = socket.create_server((_ADDRESS, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        cause = str(error.strerror).partition(" (")[0]
        fix = "Choose another, or leave --port out to get a free one."
        raise BadInput(f"port {port} can't be used: {cause}", fix=fix) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _not_found(visit: Visit) -> Response:
    raise BadInput("there is no such page")
