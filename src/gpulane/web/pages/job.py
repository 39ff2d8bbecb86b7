"""One job's page, and what can be done to the job."""

from __future__ import annotations

import os
from collections.abc import Callable
from math import inf

from starlette.responses import Response

from gpulane.client.labels import value_labels
from gpulane.client.reports import Explanation, JobStatus
from gpulane.errors import GpulaneError
from gpulane.job.task import STATES
from gpulane.job.units import counted
from gpulane.web.job_address import job_in, poll_for, task_in
from gpulane.web.mentions import JobLinks
from gpulane.web.pages.job_files import panel_of
from gpulane.web.pages.job_log import log_of, node_in, pull_log
from gpulane.web.paging import task_page
from gpulane.web.previews import IMAGE_BYTES, TEXT_BYTES
from gpulane.web.questions import Question
from gpulane.web.task_use import use_of
from gpulane.web.timeline import card_label, timeline
from gpulane.web.visit import Visit, failure, route

PAGE_SIZE = 25
_TIMELINE_TASKS = 200
_HINTS_UP_TO = 200  # tasks, since hints need them all to be read
_STALE_WHY_PACE = 12  # of asking again why a job failed, when its target didn't answer
# The parts of a query that say where the user is.
_PLACE = (
    *("task", "attempt", "node", "state", "after", "before", "file", "files"),
    *("from", "sort", "desc", "page", "metric", "value", "colour"),
)


def show(visit: Visit) -> Response:
    client, console = visit.client, visit.console
    job = job_in(visit)
    polled = poll_for(visit, job)
    job = client.status(job.id, tasks=job.size <= _HINTS_UP_TO, refresh=False)
    spec = client.definition(job.id)
    task, attempt = task_in(visit, job)
    why, pulled = _why(visit, job), pull_log(visit, job, task)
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
        node=node_in(visit, job, task),
        log=log_of(visit, job, task, attempt, pulled.answer()),
        use=use_of(asked, task, attempt, console.usage.cards),
        files=panel_of(visit, job, task),
        limits={"text": TEXT_BYTES, "image": IMAGE_BYTES},
    )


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


def _why(visit: Visit, job: JobStatus) -> Question[Explanation] | None:
    """Ask why the job waits or failed, if it does either."""
    if job.state in ("succeeded", "cancelled") or (job.state == "running" and not job.reason):
        return None
    key = "why", job.id, job.state, job.ended
    known: Explanation | None = visit.console.questions.known(job.target, key)
    pace = inf if job.has_ended else 3
    if job.has_ended and known and known.stale:
        pace = _STALE_WHY_PACE
    return visit.console.ask(
        job.target,
        key,
        lambda: visit.client.why(job.id, refresh=False),
        pace=pace,
    )


ROUTES = [
    route("/jobs/{job}", show),
    *(route(f"/jobs/{{job}}/{a.__name__}", _action(a), "POST") for a in (cancel, retry, fetch)),
]
