"""Show jobs: as JSON, and as they run, with their output, why they wait and how they end."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import asdict

from gpulane.cli.log_view import LogPrinter
from gpulane.cli.output import is_terminal, say, show_live_line
from gpulane.client.api import Client
from gpulane.client.plain_text import printable
from gpulane.client.reports import JobStatus, LogChunk
from gpulane.job.params_text import failure_text, lookalikes
from gpulane.job.task import Task

_REDRAW_S = 0.1
_FAILURES_NAMED = 10
_TASKS_READ_FOR_HINTS = 1000
_BRIEF_S = 2  # no hint concerns the tasks of a job that has succeeded this soon


def tally(job: JobStatus) -> str:
    """How many tasks are in each state, as in "3 succeeded, 1 running"."""
    order = ("succeeded", "failed", "lost", "cancelled", "running", "pending")
    counts = sorted(job.counts.items(), key=lambda item: order.index(item[0]))
    return ", ".join(f"{count:,} {state}" for state, count in counts)


def place_of(job: JobStatus) -> str:
    return f"{job.target} (simulated GPUs)" if job.simulated else job.target


def all_tasks(client: Client, job: JobStatus) -> Iterable[Task]:
    """The tasks that `job` lists if those are all, or else an iterator over the store's."""
    return job.tasks if len(job.tasks) == job.size else client.tasks(job.id)


def with_all_tasks(client: Client, job: JobStatus) -> dict[str, object]:
    """The job as `--json` prints it alone."""
    return asdict(job) | {"tasks": all_tasks(client, job)}


def without_tasks(job: JobStatus) -> dict[str, object]:
    """The job as `--json` prints it in a list."""
    return {key: value for key, value in asdict(job).items() if key != "tasks"}


class Follower:
    """Waits for jobs and reports each one's end.

    Of the first job that has not ended, it also says why it waits and shows a progress bar.
    """

    def __init__(
        self, client: Client, jobs: Sequence[JobStatus], *, keeps_stdout_clear: bool
    ) -> None:
        self._client = client
        self._ids = [job.id for job in jobs]
        self._unfinished = {job.id: job for job in jobs}
        self._ended: dict[str, JobStatus] = {}
        self._printer = LogPrinter(is_pipe_bare=True, all_to_errors=keeps_stdout_clear)
        self._told: str | None = None  # the last reason for waiting
        self._bar: _ProgressBar | None = None

    def wait(
        self, *, with_output: bool = False, timeout: float | None = None, first: bool = False
    ) -> list[JobStatus]:
        """As `Client.wait` for several jobs. Each may come with some of its tasks."""
        try:
            ended = self._client.wait(
                self._ids,
                timeout=timeout,
                first=first,
                tasks=False,
                on_status=self._show_status,
                on_output=self._show_output if with_output else None,
            )
        finally:
            self._hide_bar()
        return [self._ended.get(job.id, job) for job in ended]

    def _show_status(self, job: JobStatus) -> None:
        is_in_focus = job.id == next(iter(self._unfinished))
        if job.has_ended:
            self._hide_bar()
            if is_in_focus:
                self._told = self._bar = None
            del self._unfinished[job.id]
            is_brief = job.state == "succeeded" and (job.ended or 0) - job.submitted < _BRIEF_S
            read = 0 if is_brief else _TASKS_READ_FOR_HINTS
            now = self._client.status(job.id, tasks=read, refresh=False)
            self._ended[job.id] = now if now.has_ended else job  # it may have been retried since
            _report_end(self._ended[job.id])
        elif is_in_focus:
            self._tell_reason(job)
            if job.size > 1 and is_terminal(sys.stderr):
                self._bar = self._bar or _ProgressBar(job)
                self._bar.draw(job)

    def _tell_reason(self, job: JobStatus) -> None:
        if "running" not in job.counts and job.reason and job.reason != self._told:
            self._hide_bar()
            state = "pending" if job.state == "pending" else "held up"
            say(f"job {job.id} is {state}: {job.reason}")
            self._told = job.reason

    def _show_output(self, chunk: LogChunk) -> None:
        self._hide_bar()
        is_array = self._unfinished[chunk.job].size > 1
        self._printer.write(chunk, names_task=is_array)

    def _hide_bar(self) -> None:
        if self._bar:
            self._bar.hide()


class _ProgressBar:
    """How many of an array's tasks have ended, on the terminal's last line."""

    def __init__(self, job: JobStatus) -> None:
        self._began, self._ended_before = time.monotonic(), _ended_tasks(job)
        self._drawn: float | None = None  # when, if it is on the screen

    def draw(self, job: JobStatus) -> None:
        from tqdm import tqdm

        now = time.monotonic()
        if self._drawn is not None and now - self._drawn < _REDRAW_S:
            return
        line = tqdm.format_meter(
            _ended_tasks(job),
            job.size,
            now - self._began,
            ncols=(os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1,
            ascii=not sys.stderr.encoding.lower().startswith("utf"),
            bar_format=f"job {job.id} |{{bar:30}}| {{n}}/{{total}} {{remaining}} {tally(job)}",
            initial=self._ended_before,
        )
        show_live_line(line)
        self._drawn = now

    def hide(self) -> None:
        if self._drawn is not None:
            show_live_line("")
            self._drawn = None


def _ended_tasks(job: JobStatus) -> int:
    return job.size - job.counts.get("pending", 0) - job.counts.get("running", 0)


def _report_end(job: JobStatus) -> None:
    code = f" with exit code {job.exit_code}" if job.exit_code else ""
    tasks = f" (tasks: {tally(job)})" if job.size > 1 else ""
    verb = {"cancelled": "was cancelled", "lost": "was lost"}.get(job.state, job.state)
    reason = f": {printable(job.reason)}" if job.reason else ""
    more = f". See 'gpulane why {job.id}'." if job.state in ("failed", "lost") else ""
    say(f"job {job.id} {verb}{code} on {place_of(job)}{tasks}{reason.rstrip('.')}{more}")
    failed = [task for task in job.tasks if task.state in ("failed", "lost") and task.params]
    whole = lookalikes(task.params for task in failed[:_FAILURES_NAMED])
    for task in failed[:_FAILURES_NAMED]:
        say(failure_text(task, whole))
    if failed[_FAILURES_NAMED:]:
        say(f"'gpulane status {job.id}' lists the others")
    for hint in job.hints:
        say(hint)
