"""Show a job as it runs: its output, why it waits, a progress bar and how it ended."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from gpulane.cli.output import is_terminal, printable, say
from gpulane.client.api import Client
from gpulane.client.reports import JobStatus, LogChunk
from gpulane.job.task import Task

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_S = 0.1
_TASKS_READ_FOR_HINTS = 1000


def tally(job: JobStatus) -> str:
    order = ("succeeded", "failed", "lost", "cancelled", "running", "pending")
    counts = sorted(job.counts.items(), key=lambda item: order.index(item[0]))
    return ", ".join(f"{count:,} {state}" for state, count in counts)


def size_of(job: JobStatus) -> int:
    return sum(job.counts.values())


def all_tasks(client: Client, job: JobStatus) -> Iterable[Task]:
    """The tasks that `job` lists if those are all, or else an iterator over the store's."""
    return job.tasks if len(job.tasks) == size_of(job) else client.tasks(job.id)


def with_all_tasks(client: Client, job: JobStatus) -> dict[str, object]:
    """The job as `--json` prints it."""
    return asdict(job) | {"tasks": all_tasks(client, job)}


def place_of(job: JobStatus) -> str:
    return job.target + (" (simulated GPUs)" if job.simulated else "")


def write_chunk(chunk: LogChunk, *, labelled: bool, all_to_errors: bool = False) -> None:
    """On a terminal an array's lines carry their task's number. In a pipe they stay as they are."""
    stream = sys.stderr if all_to_errors or chunk.stream == "err" else sys.stdout
    data = chunk.data
    if labelled and is_terminal(stream):
        label = b"\033[2m[%d]\033[0m " % chunk.task
        data = b"".join(label + line for line in data.splitlines(keepends=True))
    stream.buffer.write(data)
    stream.buffer.flush()


class Follower:
    def __init__(self, client: Client, job: JobStatus, *, keeps_stdout_clear: bool) -> None:
        self._client = client
        self._job = job
        self._keeps_stdout_clear = keeps_stdout_clear
        self._told: str | None = None
        self._bar = _progress_bar(job) if size_of(job) > 1 and is_terminal(sys.stderr) else None
        self._drawn = 0.0

    def wait(self, *, with_output: bool) -> JobStatus:
        """Until the job's end, which is then reported."""
        try:
            job = self._client.wait(
                self._job.id,
                tasks=_TASKS_READ_FOR_HINTS,
                on_status=self._show_status,
                on_output=self._show_output if with_output else None,
            )
        finally:
            self._hide_bar()
        _report_end(job)
        return job

    def _show_status(self, job: JobStatus) -> None:
        is_waiting = not job.has_ended and "running" not in job.counts
        if is_waiting and job.reason and job.reason != self._told:
            self._hide_bar()
            state = "pending" if job.state == "pending" else "held up"
            say(f"job {job.id} is {state}: {job.reason}")
            self._told = job.reason
        if self._bar and not (
            self._bar.live.is_started and time.monotonic() - self._drawn < _REDRAW_S
        ):
            ended = size_of(job) - job.counts.get("pending", 0) - job.counts.get("running", 0)
            self._bar.update(self._bar.task_ids[0], completed=ended, description=tally(job))
            self._bar.start()
            self._bar.refresh()
            self._drawn = time.monotonic()

    def _show_output(self, chunk: LogChunk) -> None:
        self._hide_bar()
        write_chunk(chunk, labelled=size_of(self._job) > 1, all_to_errors=self._keeps_stdout_clear)

    def _hide_bar(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()


def _progress_bar(job: JobStatus) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        f"job {job.id}",
        BarColumn(30),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "{task.description}",
    )
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=size_of(job))
    return bar


def _report_end(job: JobStatus) -> None:
    code = f" with exit code {job.exit_code}" if job.exit_code else ""
    tasks = f" (tasks: {tally(job)})" if size_of(job) > 1 else ""
    verb = {"cancelled": "was cancelled", "lost": "was lost"}.get(job.state, job.state)
    reason = f": {printable(job.reason)}" if job.reason else ""
    more = f". See 'gpulane why {job.id}'." if job.state in ("failed", "lost") else ""
    say(f"job {job.id} {verb}{code} on {place_of(job)}{tasks}{reason.rstrip('.')}{more}")
    for hint in job.hints:
        say(hint)
