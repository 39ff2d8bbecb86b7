"""The commands of the health check's file on a Grid Engine host. It needs only Python 3.6."""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from gpulane.cluster.health import on_node
from gpulane.schedulers.gridengine import marks
from gpulane.schedulers.gridengine.setup.health import node

if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

_SOCKET = f"{node.RUN}/socket"
_LOCKS_S = 10  # the longest that a check keeps cards from starting jobs, which wait for a minute
_EPILOG_S = 120  # after which Grid Engine kills an epilog, unless the site says otherwise


def scheduler(settings: "dict[str, Any]") -> node.GridEngineOnNode:
    return node.GridEngineOnNode(settings)


def main(settings: "dict[str, Any]", arguments: "list[str]") -> int:
    command, *rest = arguments or ["check"]
    if command == "watch":
        _watch(settings)
    elif command == "await-check":
        _limit_hook(int(rest[0]), rest[1])
        _await_check()
    elif command == "await-return":
        _limit_hook(int(rest[0]), rest[1])
        while _is_drained(f"{node.SPOOL}/{node.RECORD}"):
            time.sleep(1)
    elif command == "lift":
        with node.editing_record() as drains:
            drains[:] = [drain for drain in drains if drain not in rest]
    elif command == "check":
        on_node.check(scheduler(settings), settings)
    else:
        print(f"gpulane-health: unknown command '{command}'; try --help", file=sys.stderr)
        return 2
    return 0


def _watch(settings: "dict[str, Any]") -> None:
    """Check at each period and when an epilog asks, for as long as the load sensor lives.

    Anyone may ask. That passes no data, and starts a check only once for each job that has ended.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the execd's mask is inherited
    sensor, due = os.getppid(), time.monotonic()
    scheduler(settings).take_back()
    with suppress(FileNotFoundError):
        os.unlink(_SOCKET)
    server = socket.socket(socket.AF_UNIX)
    server.bind(_SOCKET)
    os.chmod(_SOCKET, 0o666)
    server.listen(128)
    checked: dict[str, float] = {}
    while os.getppid() == sensor:
        if time.monotonic() >= due:
            due = time.monotonic() + settings["period_s"]
            os.waitpid(_start_check(settings, None, server), 0)
        if select.select([server], [], [], min(max(due - time.monotonic(), 0), 5))[0]:
            with server.accept()[0] as epilog:
                ended = node.ended_jobs()
                if ended.items() - checked.items():
                    _check_after_job(settings, server)
                checked = ended
                with suppress(OSError):
                    epilog.send(b"\n")


def _check_after_job(settings: "dict[str, Any]", server: socket.socket) -> None:
    """Check the free cards under their locks, so that even one in exclusive mode can compute."""
    with node.free_cards() as free:
        child = _start_check(settings, free, server)
        deadline = time.monotonic() + _LOCKS_S
        while time.monotonic() < deadline:
            if os.waitpid(child, os.WNOHANG)[0]:
                return
            time.sleep(0.02)
    os.waitpid(child, 0)


def _start_check(
    settings: "dict[str, Any]", freed: "Collection[str] | None", server: socket.socket
) -> int:
    """Run the check in a process of its own, and give that one's id."""
    child = os.fork()
    if not child:
        try:
            server.close()
            own = scheduler(settings)
            on_node.check(own, settings, None if own.has_unknown_holders() else freed)
        finally:
            os._exit(0)
    return child


def _limit_hook(began: int, job_folder: str) -> None:
    """Have this process end before Grid Engine would kill the job hook that waits for it."""
    limit = node.job_config(job_folder).get("script_timeout", "")
    left_s = began + 0.8 * (int(limit) if limit.isdigit() else _EPILOG_S) - time.time()
    if left_s < 1:
        sys.exit()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(int(left_s))


def _await_check() -> None:
    """Wait until the check has run and the qmaster has heard of any drain."""
    for _ in range(10):  # the execd may be restarting the load sensor
        with socket.socket(socket.AF_UNIX) as watcher, suppress(OSError):
            watcher.connect(_SOCKET)
            if watcher.recv(1):
                break
        if os.path.exists(node.REMOVED):
            return
        time.sleep(0.5)
    else:
        return
    while _is_drained(f"{node.SPOOL}/{node.RECORD}") and not _is_drained(node.REPORTED):
        time.sleep(0.2)


def _is_drained(record: str) -> bool:
    return bool(marks.parse(node.read(record)))
