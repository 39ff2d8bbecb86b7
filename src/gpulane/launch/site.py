"""What a launcher is made from: one round of a job, and the site where it runs."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, Literal

from msgspec import Struct

from gpulane.job.model import Job
from gpulane.launch.dealing import Deal
from gpulane.launch.starts import Starts


class Followed(Struct, frozen=True, kw_only=True):
    """An earlier job whose outputs this one takes, straight from that job's folder."""

    id: str
    folder: str  # where the target keeps it
    tasks: int
    # `folder` also takes the inputs that it left unchanged in a folder of outputs.
    shape: Literal["array", "files", "folder"]
    submitted: float  # Unix time
    wanted: tuple[str, ...]  # patterns for the outputs to take, as they lie in this job's folder
    needed: tuple[str, ...] = ()  # paths without which this job must not start
    likely: tuple[str, ...] = ()  # inputs that it may make anew, and that are otherwise as here
    shared: tuple[str, ...] = ()  # the needed paths that this job takes as `data`


# Where a target has a job's Python environment built: beforehand beside the job's folder, which the
# nodes see; likewise, but packed to travel; or by the task itself.
PythonWay = Literal["beside", "packed", "in_task"]


class PythonUse(Struct, frozen=True, kw_only=True):
    """How a task gets its Python environment and the project's own packages."""

    way: PythonWay | None = None  # None: it runs in whatever environment it finds
    paths: tuple[str, ...] = ()  # where those packages lie, from the task's folder
    live: str | None = None  # the submitter's folder, where nodes can see it


class Run(Struct, frozen=True, kw_only=True):
    """A job as it is sent in one round. `retry` makes a further round with some of its tasks.

    A task's position is its place in this round. A unit is the tasks that one launcher runs in
    turn: unit U has the `job.pack` positions from U * `job.pack`. A unit of a job with
    `workers` has no tasks of its own, and claims them as it goes.
    """

    id: str
    token: str  # random, so it tells this job from those of other stores
    job: Job
    round: int = 1
    again: Starts = Starts()  # in later rounds: each task and its next attempt
    # Units of an earlier round may still start or run, so this one's files have other names.
    overlaps: bool = False
    retry_keys: dict[str, Any] = {}  # those that retries have given these tasks
    has_inputs: bool = False  # the job's folder holds `inputs`, or its archive inputs.tar
    has_data: bool = False  # likewise `data`, to which links among the inputs lead
    scripts: dict[str, str] = {}  # of a job that runs in place: the SHA-256 of each at submission
    follows: tuple[Followed, ...] = ()
    python: PythonUse | None = None
    has_secrets: bool = False  # the job's folder holds secrets.sh
    interactive: bool = False
    has_remote_workdir: bool = False  # `job.workdir` is a folder of the target's, not of this host

    @property
    def launcher_name(self) -> str:
        """The name of the round's launcher in the job's folder."""
        return f"launch.{self.round}.sh" if self.overlaps else "launch.sh"

    @property
    def count(self) -> int:
        """How many tasks this round has."""
        return len(self.again) or self.job.tasks

    @property
    def units(self) -> int:
        if workers := self.job.workers:  # with spares, which start when one ends or is requeued
            return min(self.count, workers + max(workers, 2))
        return -(-self.count // self.job.pack)

    @property
    def deal(self) -> Deal | None:
        return Deal(self.count, self.job.dealt) if self.job.dealt else None

    @property
    def least_time_s(self) -> int | None:
        """The shortest allocation that will do, where a unit can get further ones."""
        return self.job.time_s if self.job.workers else self.allocation_time_s

    @property
    def allocation_time_s(self) -> int | None:
        """The time to ask for: one attempt at each task of a unit."""
        return self.job.time_s and self.job.time_s * min(self.job.pack, self.count)

    @property
    def unit_time_s(self) -> int | None:
        """The longest that one unit may take, with all its tasks and their retries."""
        attempts = min(self.job.pack, self.count) * (self.job.retries + 1)
        return self.job.time_s and self.job.time_s * attempts

    def start_at(self, position: int) -> tuple[int, int]:
        """The task at this position, and its first attempt in this round."""
        place = deal.place_at(position) if (deal := self.deal) else position
        return self.again[place] if self.again else (place, 1)

    def position_of(self, task: int) -> int:
        """Where a task of this round stands in it."""
        place = bisect_left(self.again, (task, 0)) if self.again else task
        return deal.position_of(place) if (deal := self.deal) and place < self.count else place

    def unit_of(self, task: int) -> int | None:
        """The unit that runs this task, or None if it is no part of this round."""
        position = self.position_of(task)
        if self.again and (position == self.count or self.start_at(position)[0] != task):
            return None
        return position // self.job.pack

    def starts_of(self, unit: int) -> list[tuple[int, int]]:
        """The unit's tasks, each with its first attempt in this round."""
        first = unit * self.job.pack
        return [self.start_at(at) for at in range(first, min(first + self.job.pack, self.count))]


class Predecessor(Struct, frozen=True, kw_only=True):
    """A job in `after` whose records the node can read."""

    id: str
    folder: str
    round: int
    count: int  # of that round's tasks


class Site(Struct, frozen=True, kw_only=True):
    """The place where a launcher will run. docs/launcher.md describes the hooks.

    Paths are plain text, not shell. A relative one starts from the folder in which the launcher
    is started, and `~` is the home folder on the node.
    """

    folder: str  # the job's folder
    workdir: str | None = None  # where an in-place job runs; None gives each task its own folder
    started_by: Literal["queue", "scheduler"] = "scheduler"
    # The node's disk doesn't last, so a task's folder is packed as an archive when it ends or is
    # stopped, and such an archive that is there at its start is unpacked.
    carries: bool = False
    # False: logs go to FOLDER/tasks/TASK.ATTEMPT.out and .err, the record to FOLDER/records/.
    # True: both go to the launcher's own output, to be taken apart by `stream.split`.
    streams: bool = False
    requeues: bool = False  # the hook `new_allocation` works, and the job may need it
    hooks: tuple[str, ...] = ()  # the text of .sh files, from `shell.script_beside`
    parameters: dict[str, str | int | bool | None] = {}  # hooks read each as $_hook_NAME
    after: tuple[Predecessor, ...] = ()  # no task starts unless all these have succeeded
    umask: int | None = None
    forwarded: tuple[str, ...] = ()  # the node's variables that a container gets too
    # Those to look for, best first. Each may be a path.
    runtimes: tuple[str, ...] = ("apptainer", "singularity", "enroot", "podman", "docker")
    simulated: bool = False
    # The scheduler's own options asked for GPUs, so a task keeps them as it is given them.
    leaves_gpus: bool = False
    checks_model: bool = True  # off where the scheduler was sent its own word for the card
