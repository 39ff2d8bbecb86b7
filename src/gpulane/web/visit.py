"""One request, as a page's function sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import parse_qsl, quote, urlencode

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from gpulane.client.api import Client
from gpulane.errors import BadInput, GpulaneError, Refused, Unreachable
from gpulane.web.advice import Controls, job_fields_from
from gpulane.web.console import Console, Message
from gpulane.web.forms import labels_among, told
from gpulane.web.questions import explained
from gpulane.web.rendering import render, sentence
from gpulane.web.unsent import Unsent, UnsentForms, read_unsent

DOWNLOAD_PATIENCE_S = 600
_NOT_KEPT = ("token", "said")
_THREADS_PER_ROUTE = 16


class Visit:
    """A request's address and form, and the ways to answer it."""

    def __init__(self, request: Request) -> None:
        self.console: Console = request.app.state.console
        self.path: str = request.scope["path"]
        self.parts = request.path_params
        self.query = {k: v for k, v in request.query_params.items() if k not in _NOT_KEPT}
        self.is_post = request.method == "POST"
        body = request.scope["body"].decode(errors="replace")
        self.form = {name: text.replace("\r\n", "\n") for name, text in parse_qsl(body, True)}
        self.unsent_forms: UnsentForms = request.app.state.unsent_forms
        self.unsent = read_unsent(self.form.pop("unsent", ""))
        self.messages = list(self.console.messages(request.query_params.get("said", "")))
        self.client: Client = self.console.client

    def number(self, name: str) -> int | None:
        """A whole number from the query, or None if it is absent."""
        if (text := self.query.get(name, "")) == "":
            return None
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise BadInput(f"'{name}' in the address must be a whole number")
        return int(text)

    def url(self, path: str, **query: object) -> str:
        """The address of one of the console's pages. Empty parts of the query are left out."""
        given = {name: value for name, value in query.items() if value not in (None, "")}
        address = self.console.access.root + quote(path)
        return f"{address}?{urlencode(given)}" if given else address

    def here(self, **changes: object) -> str:
        """This page's address with some of its query changed. None removes a part."""
        return self.url(self.path, **(self.query | changes))

    def render(self, template: str, status: int = 200, **values: object) -> Response:
        """A page. Its advice names the fields of the forms among `values`."""
        controls = Controls(labels_among(values), job_fields_from(self.path))
        page = render(template, controls, {"visit": self, "url": self.url, **values})
        return HTMLResponse(page.encode(errors="replace"), status)

    def redirect(self, path: str, *messages: Message, **query: object) -> Response:
        """Lead to a page that shows these messages, and the client's warnings.

        Unless one of them is bad, the form that was posted has been taken, and is no longer kept.
        """
        if self.unsent and all(tone != "bad" for tone, _ in messages):
            with suppress(OSError):  # what it asked for is done, and must not look like a failure
                self.unsent_forms.keep(Unsent(self.unsent.form, self.unsent.at))
        said = [*messages, *self.messages]
        key = self.console.keep(said) if said else None
        return RedirectResponse(self.url(path, **query, said=key), 303)

    def note(self, notice: str) -> None:
        """Show one of the client's notices on this page, or on the one that it leads to."""
        self.messages.append(("warn", sentence(notice.removeprefix("warning: "))))


def route(path: str, page: Callable[[Visit], Response], method: str = "GET") -> Route:
    """Serve a page's function in a thread, and show any error that it raises as a page."""
    # A limit of its own, so that actions stuck on a dead target leave threads for the pages.
    limiter = CapacityLimiter(_THREADS_PER_ROUTE)

    def respond(request: Request) -> Response:
        visit = Visit(request)
        with visit.console.notices_to(visit.note):
            try:
                return page(visit)
            except Exception as fault:
                error = explained(fault)
                return visit.render("error.html", _status(error), error=error)

    async def endpoint(request: Request) -> Response:
        return await to_thread.run_sync(respond, request, abandon_on_cancel=True, limiter=limiter)

    return Route(path, endpoint, methods=[method])


def failure(error: GpulaneError) -> Message:
    return "bad", told(error.message, error.fix)


def download(name: str, chunks: Iterator[bytes]) -> Response:
    """A file for the browser to save, never to show: a job's own page could carry a script."""
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return StreamingResponse(
        chunks, media_type="application/octet-stream", headers={"Content-Disposition": disposition}
    )


def _status(error: GpulaneError) -> int:
    statuses = {BadInput: 404, Refused: 409, Unreachable: 502}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 500)
