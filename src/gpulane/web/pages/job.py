"""One job: its tasks, their logs, and what can be done to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from starlette.responses import JSONResponse, Response

from gpulane.client.labels import value_labels
from gpulane.client.reports import Explanation, JobStatus
from gpulane.errors import GpulaneError
from gpulane.job.task import STATES, Task
from gpulane.job.units import counted
from gpulane.store.folder import STREAMS, Stream
from gpulane.web.job_address import job_in, task_in
from gpulane.web.mentions import JobLinks
from gpulane.web.pages.job_files import panel_of
from gpulane.web.paging import task_page
from gpulane.web.previews import IMAGE_BYTES, TEXT_BYTES
from gpulane.web.questions import LatestAnswer, Question
from gpulane.web.rendering import sentence, terminal_text
from gpulane.web.task_use import use_of
from gpulane.web.timeline import card_label, timeline
from gpulane.web.visit import Visit, download, failure, route

PAGE_SIZE = 25
LOG_BYTES = 128 * 1024
_CHUNK_BYTES = 1 << 18
_TIMELINE_TASKS = 200
_HINTS_UP_TO = 200  # tasks, since hints need them all to be read
_FOR_GOOD = float("inf")
_AFTER_SILENCE = 12  # the pace of asking a target that didn't answer why an ended job failed
_DOWNLOAD_PATIENCE_S = 600
# The parts of a query that say where the user is.
_PLACE = (
    *("task", "attempt", "node", "state", "after", "before", "file", "files"),
    *("from", "sort", "desc", "page", "metric", "value", "colour"),
)


def show(visit: Visit) -> Response:
    client, console = visit.client, visit.console
    job = job_in(visit)
    polled = LatestAnswer[None]() if job.has_ended else console.poll(job.target).answer()
    job = client.status(job.id, tasks=job.size <= _HINTS_UP_TO, refresh=False)
    spec = client.definition(job.id)
    task, attempt = task_in(visit, job)
    why, pulled = _why(visit, job), _pull(visit, job, task)
    tasks = task_page(
        client,
        job.id,
        PAGE_SIZE,
        state=next((state for state in STATES if state == visit.query.get("state")), None),
        after=visit.number("after"),
        before=visit.number("before"),
    )
    latest = client.latest_tasks(job.id, _TIMELINE_TASKS)
    asked = client.definition(job.id, task=task.index, attempt=attempt)
    return visit.render(
        "job.html",
        job=job,
        spec=spec,
        script=client.script(job.id),
        polled=polled,
        why=why and why.answer(),
        followed=client.followed(job.id),
        links=JobLinks(visit),
        tasks=tasks,
        labels=value_labels(spec, [*tasks.items, *latest]),
        timeline=timeline(latest, console.usage.cards),
        card_label=lambda uuid: card_label(uuid, console.usage.cards),
        task=task,
        attempt=attempt,
        node=_node(visit, job, task),
        log=_log(visit, job, task, attempt, pulled.answer()),
        use=use_of(asked, task, attempt, console.usage.cards),
        files=panel_of(visit, job, task),
        limits={"text": TEXT_BYTES, "image": IMAGE_BYTES},
    )


def log_news(visit: Visit) -> Response:
    """What both logs have gained past the offsets `out` and `err`."""
    job = job_in(visit)
    task, attempt = task_in(visit, job)
    return JSONResponse(_log(visit, job, task, attempt, _pull(visit, job, task).answer()))


def download_log(visit: Visit) -> Response:
    job = job_in(visit)
    task, attempt = task_in(visit, job)
    stream, node = visit.parts["stream"], _node(visit, job, task)
    path = visit.client.log_file(
        job.id, task=task.index, attempt=attempt, stream=stream, node=node, pull=False
    )
    if error := _pull(visit, job, task).answer(_DOWNLOAD_PATIENCE_S).error:
        raise error
    return download(f"job-{job.id}.{os.path.basename(path)}.txt", _chunks_of(path))


def cancel(visit: Visit, job: JobStatus) -> str:
    if job.has_ended:
        return f"Job {job.id} had already ended."
    visit.client.cancel(job.id, wait=False)
    return f"Asked {job.target} to end job {job.id}."


def retry(visit: Visit, job: JobStatus) -> str:
    visit.client.retry(job.id)
    return "The tasks that didn't succeed will run again."


def fetch(visit: Visit, job: JobStatus) -> str:
    paths = visit.client.fetch(job.id)
    if not paths:
        return "No task has left outputs yet."
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    return f"Brought back {counted(len(paths), 'file')} into {folder}."


def _action(act: Callable[[Visit, JobStatus], str]) -> Callable[[Visit], Response]:
    """A page that does something to the job, and leads back with what `act` said.

    Its address has the query of the page that the user was on, and names that page under `tab`.
    """

    def page(visit: Visit) -> Response:
        job = job_in(visit)
        try:
            message = "good", act(visit, job)
        except GpulaneError as error:
            message = failure(error)
        visit.console.questions.expire(job.target)
        tab = "/results" if visit.query.get("tab") == "results" else ""
        place = {name: visit.query.get(name) for name in _PLACE}
        return visit.redirect(f"/jobs/{job.id}{tab}", message, **place)

    return page


def _node(visit: Visit, job: JobStatus, task: Task) -> int | None:
    """The node in the address, else the one that failed first or 0. None for the task's own log."""
    if job.nodes == 1 or visit.query.get("node") == "none":
        return None
    rank = visit.number("node")
    if rank is None and (task.nodes or not task.has_ended):  # or it never got to its nodes
        return task.foremost_node
    return rank


def _why(visit: Visit, job: JobStatus) -> Question[Explanation] | None:
    """Ask why the job waits or failed, if it does either."""
    if job.state in ("succeeded", "cancelled") or (job.state == "running" and not job.reason):
        return None
    key = "why", job.id, job.state, job.ended
    known: Explanation | None = visit.console.questions.known(job.target, key)
    pace = _FOR_GOOD if job.has_ended else 3
    if job.has_ended and known and known.stale:
        pace = _AFTER_SILENCE
    return visit.console.ask(
        job.target,
        key,
        lambda: visit.client.why(job.id, refresh=False),
        pace=pace,
    )


def _pull(visit: Visit, job: JobStatus, task: Task) -> Question[str]:
    """Copy the task's logs here. The key changes at its end, so that one pull comes after that."""
    return visit.console.ask(
        job.target,
        ("log", job.id, task.index, task.attempt, task.has_ended),
        lambda: visit.client.log_file(job.id, task=task.index),
        pace=_FOR_GOOD if task.has_ended else 0.5,
    )


def _log(
    visit: Visit, job: JobStatus, task: Task, attempt: int, pulled: LatestAnswer[str]
) -> dict[str, Any]:
    """The news of both logs, whether that is all, and a line on their state."""
    is_whole = (task.has_ended or attempt < task.attempt) and pulled.at is not None
    streams: dict[Stream, dict[str, Any]] = {}
    node = _node(visit, job, task)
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
    route("/jobs/{job}", show),
    route("/jobs/{job}/log", log_news),
    route("/jobs/{job}/log/{stream}", download_log),
    *(route(f"/jobs/{{job}}/{a.__name__}", _action(a), "POST") for a in (cancel, retry, fetch)),
]
