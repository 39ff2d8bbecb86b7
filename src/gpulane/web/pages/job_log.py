"""A task's log on its job's page: its last part, what it gains, and downloads."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import Any

from starlette.responses import JSONResponse, Response

from gpulane.client.reports import JobStatus
from gpulane.job.task import Task
from gpulane.store.folder import STREAMS, Stream
from gpulane.web.job_address import job_in, task_in
from gpulane.web.questions import LatestAnswer, Question
from gpulane.web.rendering import sentence, terminal_text
from gpulane.web.visit import DOWNLOAD_PATIENCE_S, Visit, download, route

LOG_BYTES = 128 * 1024
_CHUNK_BYTES = 1 << 18


def log_news(visit: Visit) -> Response:
    """What both logs have gained past the offsets `out` and `err`."""
    job = job_in(visit)
    task, attempt = task_in(visit, job)
    return JSONResponse(log_of(visit, job, task, attempt, pull_log(visit, job, task).answer()))


def download_log(visit: Visit) -> Response:
    job = job_in(visit)
    task, attempt = task_in(visit, job)
    stream, node = visit.parts["stream"], node_in(visit, job, task)
    path = visit.client.log_file(
        job.id, task=task.index, attempt=attempt, stream=stream, node=node, pull=False
    )
    if error := pull_log(visit, job, task).answer(DOWNLOAD_PATIENCE_S).error:
        raise error
    return download(f"job-{job.id}.{os.path.basename(path)}.txt", _chunks_of(path))


def node_in(visit: Visit, job: JobStatus, task: Task) -> int | None:
    """The node in the address, else the one that failed first or 0. None for the task's own log."""
    if job.nodes == 1 or visit.query.get("node") == "none":
        return None
    rank = visit.number("node")
    if rank is None and (task.nodes or not task.has_ended):  # or it never got to its nodes
        return task.foremost_node
    return rank


def pull_log(visit: Visit, job: JobStatus, task: Task) -> Question[str]:
    """Copy the task's logs here. The key changes at its end, so that one pull comes after that."""
    return visit.console.ask(
        job.target,
        ("log", job.id, task.index, task.attempt, task.has_ended),
        lambda: visit.client.log_file(job.id, task=task.index),
        pace=inf if task.has_ended else 0.5,
    )


def log_of(
    visit: Visit, job: JobStatus, task: Task, attempt: int, pulled: LatestAnswer[str]
) -> dict[str, Any]:
    """The news of both logs, whether that is all, and a line on their state."""
    is_whole = (task.has_ended or attempt < task.attempt) and pulled.at is not None
    streams: dict[Stream, dict[str, Any]] = {}
    node = node_in(visit, job, task)
    for stream in STREAMS:
        path = visit.client.log_file(
            job.id, task=task.index, attempt=attempt, stream=stream, node=node, pull=False
        )
        streams[stream] = _news(path, visit.number(stream) or 0, is_whole)
    if pulled.error:
        state = sentence(pulled.error.message)
    elif is_whole:
        has_text = any(news["offset"] for news in streams.values())
        state = "End of the log." if has_text else "The log is empty."
    elif task.state == "pending":
        state = "Waiting for the task to start…"
    else:
        state = "Following the log…"
    return {"streams": streams, "is_whole": is_whole, "state": state}


def _news(path: str, offset: int, is_whole: bool) -> dict[str, Any]:
    """A log from `offset` on, or its last part where that is less.

    An unfinished line is sent again each time, since a progress bar may yet redraw it.
    """
    start, data = offset, b""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        start = file.seek(max(offset, file.seek(0, os.SEEK_END) - LOG_BYTES))
        data = file.read(LOG_BYTES)
    has_gap = start > offset
    first = data.find(b"\n", 0, -1) + 1 if has_gap else 0
    last = len(data) if is_whole else data.rfind(b"\n") + 1
    return {
        "lines": terminal_text(data[first:last].decode(errors="replace")),
        "unfinished": terminal_text(data[last:].decode(errors="replace")),
        "offset": start + last,
        "has_gap": has_gap,
    }


def _chunks_of(path: str) -> Iterator[bytes]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


ROUTES = [
    route("/jobs/{job}/log", log_news),
    route("/jobs/{job}/log/{stream}", download_log),
]
