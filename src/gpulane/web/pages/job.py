"""One job: its tasks, their logs and outputs, and what can be done to it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse, Response

from gpulane.client.browsing import Output, Page
from gpulane.client.reports import Explanation, JobStatus
from gpulane.errors import BadInput, GpulaneError
from gpulane.job.task import STATES, OtherFiles, Task
from gpulane.store.folder import STREAMS, Stream
from gpulane.web.lanes import Answer, Question
from gpulane.web.rendering import counted, sentence, terminal_text
from gpulane.web.timeline import card_label, timeline
from gpulane.web.visit import Visit, download, failure, route

PAGE_SIZE = 25
LOG_BYTES = 128 * 1024
_TIMELINE_TASKS = 200
_OUTPUTS_LISTED = 200
_FOR_GOOD = float("inf")
_DOWNLOAD_PATIENCE_S = 600


def show(visit: Visit) -> Response:
    client, console = visit.client, visit.console
    job = client.status_as_known(visit.parts["job"])
    polled = Answer[None]() if job.has_ended else console.poll(job.target).answer()
    detail = client.detail(job.id)
    job = detail.status
    task, attempt = _chosen(visit, job)
    why, outputs, pulled = _why(visit, job), _outputs(visit, job, task), _pull(visit, job, task)
    tasks = client.task_page(
        job.id,
        PAGE_SIZE,
        state=next((state for state in STATES if state == visit.query.get("state")), None),
        after=visit.number("after"),
        before=visit.number("before"),
    )
    return visit.render(
        "job.html",
        job=job,
        detail=detail,
        polled=polled,
        why=why and why.answer(),
        tasks=tasks,
        timeline=timeline(client.latest_tasks(job.id, _TIMELINE_TASKS), console.usage.cards),
        card_label=lambda uuid: card_label(uuid, console.usage.cards),
        task=task,
        attempt=attempt,
        log=_log(visit, job, task, attempt, pulled.answer()),
        outputs=outputs and outputs.answer(),
    )


def log_news(visit: Visit) -> Response:
    """What both logs have gained past the offsets `out` and `err`."""
    job = visit.client.status_as_known(visit.parts["job"])
    task, attempt = _chosen(visit, job)
    return JSONResponse(_log(visit, job, task, attempt, _pull(visit, job, task).answer()))


def download_log(visit: Visit) -> Response:
    job = visit.client.status_as_known(visit.parts["job"])
    task, attempt = _chosen(visit, job)
    stream = next((stream for stream in STREAMS if stream == visit.parts["stream"]), None)
    if not stream:
        raise BadInput("a task's logs are 'out' and 'err'")
    if error := _pull(visit, job, task).answer(_DOWNLOAD_PATIENCE_S).error:
        raise error
    chunks = visit.client.whole_log(job.id, task.index, attempt, stream)
    return download(f"job-{job.id}.{task.index}.{attempt}.{stream}.txt", chunks)


def download_output(visit: Visit) -> Response:
    job, name = visit.client.status_as_known(visit.parts["job"]), visit.query.get("name", "")
    task, _ = _chosen(visit, job)
    listing = _outputs(visit, job, task)
    if listing and (error := listing.answer(_DOWNLOAD_PATIENCE_S).error):
        raise error
    return download(os.path.basename(name), visit.client.output(job.id, task.index, name))


def cancel(visit: Visit, job: JobStatus) -> str:
    if job.has_ended:
        return f"Job {job.id} had already ended."
    visit.client.request_cancel(job.id)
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
    def page(visit: Visit) -> Response:
        job = visit.client.status_as_known(visit.parts["job"])
        try:
            message = "good", act(visit, job)
        except GpulaneError as error:
            message = failure(error)
        visit.console.lanes.expire(job.target)
        return visit.redirect(f"/jobs/{job.id}", message)

    return page


def _chosen(visit: Visit, job: JobStatus) -> tuple[Task, int]:
    """The task and attempt in the address, else the latest of the first that failed or of 0."""
    index = visit.number("task")
    if index is None and job.state == "failed":
        failed = visit.client.task_page(job.id, 1, state="failed").items
        index = failed[0].index if failed else None
    task = visit.client.task(job.id, index or 0)
    return task, min(visit.number("attempt") or task.attempt, task.attempt)


def _why(visit: Visit, job: JobStatus) -> Question[Explanation] | None:
    if job.state in ("succeeded", "cancelled") or (job.state == "running" and not job.reason):
        return None
    key, pace = ("why", job.id, job.state, job.submitted), _FOR_GOOD if job.has_ended else 3
    return visit.console.ask(job.target, key, lambda client: client.explain(job.id), pace=pace)


def _pull(visit: Visit, job: JobStatus, task: Task) -> Question[None]:
    """The key changes when the task ends, so that one pull is sure to come after its end."""
    key = "log", job.id, task.index, task.attempt, task.has_ended
    return visit.console.ask(
        job.target,
        key,
        lambda client: client.pull_log(job.id, task.index),
        pace=_FOR_GOOD if task.has_ended else 0.5,
    )


def _log(
    visit: Visit, job: JobStatus, task: Task, attempt: int, pulled: Answer[None]
) -> dict[str, Any]:
    is_whole = (task.has_ended or attempt < task.attempt) and pulled.at is not None
    streams = {stream: _news(visit, job, task, attempt, stream, is_whole) for stream in STREAMS}
    if pulled.error:
        state = sentence(pulled.error.message)
    elif is_whole:
        has_text = any(news["offset"] for news in streams.values())
        state = "End of the log." if has_text else "The log is empty."
    else:
        state = (
            "Waiting for the task to start…" if task.state == "pending" else "Following the log…"
        )
    return {"streams": streams, "is_whole": is_whole, "state": state}


def _outputs(visit: Visit, job: JobStatus, task: Task) -> Question[Page[Output]] | None:
    if not (task.has_ended and (task.has_outputs or (task.other_files or OtherFiles()).count)):
        return None
    return visit.console.lanes.ask(
        (job.target, "outputs"),  # a long transfer must not hold up the polls
        (job.id, task.index, task.attempt),
        lambda client: client.outputs(job.id, task.index, _OUTPUTS_LISTED),
        _FOR_GOOD,
    )


def _news(
    visit: Visit, job: JobStatus, task: Task, attempt: int, stream: Stream, is_whole: bool
) -> dict[str, Any]:
    """An unfinished line is sent again each time, since a progress bar may yet redraw it."""
    start = visit.number(stream) or 0
    piece = visit.client.log_piece(job.id, task.index, attempt, stream, start=start, most=LOG_BYTES)
    data, has_gap = piece.data, piece.start > start
    first = data.find(b"\n", 0, -1) + 1 if has_gap else 0
    last = len(data) if is_whole else data.rfind(b"\n") + 1
    return {
        "lines": terminal_text(data[first:last].decode(errors="replace")),
        "unfinished": terminal_text(data[last:].decode(errors="replace")),
        "offset": piece.start + last,
        "has_gap": has_gap,
    }


ROUTES = [
    route("/jobs/{job}", show),
    route("/jobs/{job}/log", log_news),
    route("/jobs/{job}/log/{stream}", download_log),
    route("/jobs/{job}/output", download_output),
    *(route(f"/jobs/{{job}}/{a.__name__}", _action(a), "POST") for a in (cancel, retry, fetch)),
]
