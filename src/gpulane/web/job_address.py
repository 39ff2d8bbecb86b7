"""The job and the task that an address names."""

from __future__ import annotations

from gpulane.client.reports import JobStatus
from gpulane.errors import BadInput
from gpulane.job.task import Task
from gpulane.web.questions import LatestAnswer
from gpulane.web.visit import Visit


def job_in(visit: Visit) -> JobStatus:
    """The job in the address, as last known."""
    return visit.client.status(visit.parts["job"], tasks=False, refresh=False)


def poll_for(visit: Visit, job: JobStatus) -> LatestAnswer[None]:
    """Ask the job's target for news, unless the job has ended."""
    return LatestAnswer() if job.has_ended else visit.console.poll(job.target).answer()


def task_in(visit: Visit, job: JobStatus) -> tuple[Task, int]:
    """The task and attempt in the address, else the latest of the first that failed or of 0."""
    index = visit.number("task")
    if index is None and job.state == "failed":
        found = [*visit.client.tasks(job.id, state="failed", limit=1)]
    else:
        found = [*visit.client.tasks(job.id, start=index, limit=1)]
    if not found:
        fix = f"Its tasks are 0 to {job.size - 1}." if job.size > 1 else "Its only task is 0."
        raise BadInput(f"job {job.id} has no task {index}", fix=fix)
    [task] = found
    return task, min(visit.number("attempt") or task.attempt, task.attempt)
