"""What the API answers with. `--json` prints these same values."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from gpulane.client.advice import request_hints
from gpulane.client.checkout import Checkout, saved_checkout
from gpulane.errors import GpulaneError
from gpulane.job.description import Description
from gpulane.job.reason import ReasonCode
from gpulane.job.task import ACTIVE, CANCELLED, GPULANE_FAILURE, State, Task
from gpulane.job.units import bytes_text
from gpulane.store.jobs import Store
from gpulane.store.params import reported
from gpulane.store.stored import StoredJob

_IDLE_PERCENT = 5
_IDLE_AFTER_S = 2
_START_UP_S = 120  # for which a task may be loading its libraries and data
_PARAMS_SHOWN = 12


class JobStatus(Struct, frozen=True, kw_only=True):
    """A job at one moment, with as many of its tasks as were asked for."""

    id: str
    name: str | None
    target: str
    state: State
    reason: str | None
    reason_code: ReasonCode | None = None
    exit_code: int | None  # of an array, the first failed task's
    native_id: str | None
    simulated: bool
    submitted: float  # Unix time
    ended: float | None
    counts: dict[State, int]  # of tasks
    nodes: int = 1  # on which each task's command runs
    is_cancelled: bool = False  # someone has asked for that, though it may not have ended yet
    has_outputs: bool = False  # some task has left outputs
    stale: bool = False  # the target didn't answer, so this is as last known
    git: Checkout | None = None  # where it came from; lists of jobs leave it out
    hints: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = ()

    @property
    def size(self) -> int:
        """The number of its tasks."""
        return sum(self.counts.values())

    @property
    def has_ended(self) -> bool:
        return self.state not in ACTIVE

    @property
    def code(self) -> int:
        """What `gpulane wait` exits with, for a job that has ended."""
        if self.state == "cancelled":
            return CANCELLED
        if self.state == "succeeded":
            return 0
        return self.exit_code or GPULANE_FAILURE


class TimedOut(GpulaneError, TimeoutError):
    """A wait has reached its timeout. `jobs` has all that it waited for, as last known."""

    exit_code = 124  # as timeout(1) gives

    def __init__(self, jobs: list[JobStatus]) -> None:
        left = [job for job in jobs if not job.has_ended]
        problem = f"job {left[0].id} is still {left[0].state}"
        if len(left) > 1:
            problem = f"{len(left):,} jobs have not ended, among them job {left[0].id}"
        super().__init__(f"the wait timed out: {problem}", fix="Nothing was cancelled.")
        self.jobs = jobs

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.jobs,)


class LogChunk(Struct, frozen=True):
    """A piece of one task's standard output or error."""

    task: int
    stream: Literal["out", "err"]
    data: bytes
    job: str = ""  # its id
    node: int | None = None  # the rank of the node that printed it, where a task has several


class TaskFile(Struct, frozen=True, kw_only=True):
    """A file or a link that a task wrote."""

    task: int | None  # None if any task may have written it, to a `..` that they share
    path: str  # within the task's folder
    size: int  # in bytes
    attempt: int | None  # the last that wrote it
    modified: float  # Unix time
    is_output: bool
    link: str | None  # where it leads, if it is a link
    folder: str  # the task's, as HOST:PATH where that is not on this machine
    copy: str | None  # where an unchanged copy of it has been brought


class DryRun(Struct, frozen=True, kw_only=True):
    """The request that `submit` would send."""

    target: str
    files: dict[str, str]
    commands: tuple[tuple[str, ...], ...]
    inputs: tuple[str, ...]  # the files that would be snapshotted
    python: str | None = None  # what its Python environment would be built from, and where
    warnings: tuple[str, ...]
    simulated: bool


class Explanation(Struct, frozen=True, kw_only=True):
    """Why a job waits or failed, in sentences."""

    id: str
    state: State
    simulated: bool
    reasons: tuple[str, ...]
    fixes: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = ()  # the first few that failed or were lost; `log` is the first's
    log: str | None = None  # the path of the log that `log_tail` ends
    log_tail: str | None = None
    stale: bool = False  # the target didn't answer, so its own account is missing


class ShownGpus(Struct, frozen=True, kw_only=True):
    """The GPUs that each task asks for."""

    count: int
    models: tuple[str, ...]
    memory_mib: int | None


class ShownJob(Struct, frozen=True, kw_only=True):
    """A job's main keys."""

    name: str | None
    command: str | tuple[str, ...] | None
    image: str | None
    cpus: int | None
    memory_mib: int | None
    time_s: int | None
    nodes: int
    tasks: int
    gpus: ShownGpus


class Shown(Struct, frozen=True, kw_only=True):
    """A job file as gpulane reads it, or a job as it was submitted."""

    format: str
    warnings: tuple[str, ...]
    job: ShownJob
    text: str  # the whole job, as a gpulane job file; or a submitted native file's own text
    params: tuple[dict[str, str], ...] = ()  # of its first tasks, if they have any
    # The rest is for a job that was submitted.
    id: str | None = None
    target: str | None = None
    folder: str | None = None  # that it ran in or from
    keys: dict[str, object] = {}  # those that flags gave a native file
    git: Checkout | None = None
    diff: str | None = None  # for reading, with secrets masked; `Client.diff` is exact


class Conversion(Struct, frozen=True, kw_only=True):
    """A job as a file of another format. `script` is the text of a file that it runs."""

    format: str
    text: str
    warnings: tuple[str, ...]
    script: str | None


class TargetInfo(Struct, frozen=True, kw_only=True):
    """A target's settings, and what it does with each feature of a job."""

    name: str
    scheduler: str
    options: dict[str, str]
    defaults: dict[str, object]
    supports: dict[str, Literal["yes", "approximate", "no"]]
    notes: dict[str, str]  # on what it supports


def shown(described: Description) -> Shown:
    from gpulane.job.write import job_file_text

    job = described.job
    gpus = ShownGpus(count=job.gpus.count, models=job.gpus.models, memory_mib=job.gpus.memory_mib)
    fields: dict[str, Any] = {name: getattr(job, name) for name in ShownJob.__struct_fields__} | {
        "gpus": gpus
    }
    return Shown(
        format=described.format,
        warnings=described.warnings,
        job=ShownJob(**fields),
        text=job_file_text(job),
        params=tuple(
            map(job.params, range(min(job.tasks, _PARAMS_SHOWN) if job.has_params else 0))
        ),
    )


def _tasks_of(job: StoredJob, store: Store, wanted: bool | int) -> Iterable[Task]:
    """All of the tasks, none, or up to a number of them with the notable ones chosen first."""
    if wanted is True or wanted >= job.size:
        return store.tasks(job)
    if not wanted:
        return ()
    notable: list[State] = ["running", "failed", "lost"]
    tasks = [task for state in notable for task in store.tasks_in(job, state, wanted)]
    by_index = {task.index: task for task in (*tasks, *store.tasks(job, 0, wanted))}
    return [by_index[index] for index in sorted([*by_index][:wanted])]


def status_of(
    job: StoredJob, store: Store | None = None, wanted: bool | int = True, *, stale: bool = False
) -> JobStatus:
    """The stored job as the API reports it. The wanted tasks are read if the store is given."""
    tasks = tuple(reported(store, job, _tasks_of(job, store, wanted))) if store else ()
    smaller = request_hints(job, store) if store else ()
    return JobStatus(
        id=job.id,
        name=job.name,
        target=job.target.name,
        state=job.state,
        reason=job.reason,
        reason_code=job.reason_code,
        exit_code=job.exit_code,
        native_id=job.native_id,
        simulated=job.simulated,
        submitted=job.submitted,
        ended=job.ended,
        counts=job.counts,
        nodes=job.nodes,
        is_cancelled=job.is_cancelled,
        has_outputs=job.has_outputs,
        stale=stale,
        git=saved_checkout(store.folder(job), job.round) if store else None,
        hints=(*_file_hints(job, tasks), *idle_hints(tasks), *smaller),
        tasks=tasks,
    )


def _file_hints(job: StoredJob, tasks: tuple[Task, ...]) -> tuple[str, ...]:
    """A hint at files that the job wrote beside its outputs, until they have been fetched."""
    others = job.other_files
    if job.fetched_round == job.round:
        return ()
    if not others.count:
        # A launcher that was killed has not said what its task wrote.
        is_untold = any(t.has_ended and t.started and t.other_files is None for t in tasks)
        if job.has_folders and is_untold and job.state != "succeeded":
            return (f"'gpulane files {job.id}' lists what job {job.id} had written by its end.",)
        return ()
    what = f"{others.largest} ({bytes_text(others.size)})"
    if others.count > 1:
        what = f"{others.count:,} files ({bytes_text(others.size)}), among them {others.largest}"
    return (
        f"Beside any outputs, job {job.id} wrote {what}. 'gpulane files {job.id}' lists what it "
        f"keeps, and 'gpulane fetch {job.id} --all' brings that.",
    )


def idle_hints(tasks: tuple[Task, ...]) -> tuple[str, ...]:
    """A hint if some tasks hardly used their GPUs."""
    now = time.time()

    def run_time(task: Task) -> float:
        return (task.ended or now) - (task.started or now)

    idle = [
        task
        for task in tasks
        if task.mean_gpu_use is not None
        and task.mean_gpu_use < _IDLE_PERCENT
        and run_time(task) >= (_IDLE_AFTER_S if task.ended else _START_UP_S)
    ]
    if not idle:
        return ()
    who = "The job" if len(tasks) == 1 else f"{len(idle)} of {len(tasks)} tasks"
    advice = "Check that the program computes on it and isn't waiting for data, or add --gpus 0."
    if max(map(run_time, idle)) < _START_UP_S:
        advice = "In so short a run, start-up alone may explain that."
    return (f"{who} left the GPU idle (mean use under {_IDLE_PERCENT}%). {advice}",)
