"""One task of a job, as last known."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpulane.job.reason import ReasonCode

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "lost"]
STATES: tuple[State, ...] = ("pending", "running", "succeeded", "failed", "cancelled", "lost")
ACTIVE: tuple[State, ...] = ("pending", "running")

# Exit codes that gpulane gives itself.
TIME_LIMIT = 124
GPULANE_FAILURE = 125
CANCELLED = 130


class OtherFiles(Struct, frozen=True):
    """What a task wrote beside its outputs."""

    count: int = 0
    size: int = 0  # in bytes
    largest: str | None = None  # its path


class Attempt(Struct, frozen=True, gc=False):
    """One start of a task. None stands for what is not known."""

    attempt: int  # its number, from 1
    state: State
    exit_code: int | None
    host: str | None
    gpus: tuple[str, ...]  # UUIDs
    started: float | None  # Unix time
    ended: float | None
    peak_memory_mib: int | None = None
    cpu_time_s: float | None = None
    peak_gpu_memory_mib: int | None = None
    mean_gpu_use: int | None = None


class NodeShare(Struct, frozen=True):
    """One node's part in an attempt that runs on several."""

    rank: int  # its GPULANE_NODE_RANK
    host: str
    gpus: tuple[str, ...] = ()  # UUIDs
    exit_code: int | None = None


class _NoParams(dict[str, str]):
    """Lets all tasks without values share one empty dict. msgspec would copy a plain one."""


class Task(Struct, kw_only=True):
    """A task, as its latest attempt stands. None stands for what is not known."""

    index: int
    # The sweep's values, or {"command": LINE}. Only `params.reported` fills it.
    params: dict[str, str] = _NoParams()
    state: State = "pending"
    exit_code: int | None = None
    host: str | None = None
    gpus: tuple[str, ...] = ()  # UUIDs
    attempt: int = 1
    reason: str | None = None
    reason_code: ReasonCode | None = None
    started: float | None = None  # Unix time
    ended: float | None = None
    nodes: tuple[NodeShare, ...] = ()  # only of a task on several
    peak_memory_mib: int | None = None
    cpu_time_s: float | None = None
    peak_gpu_memory_mib: int | None = None
    mean_gpu_use: int | None = None  # percent
    peak_address_space_mib: int | None = None  # only where its node limits that
    gpus_used: int | None = None  # those of a node's that it didn't leave idle and empty
    has_outputs: bool = False
    other_files: OtherFiles | None = None
    # All that started, oldest first and the latest too. Only `Store.with_attempts` fills it.
    attempts: tuple[Attempt, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.state not in ACTIVE

    @property
    def has_started(self) -> bool:
        """Whether its latest attempt is known to have begun."""
        return self.started is not None or self.exit_code is not None or self.state == "running"

    @property
    def foremost_node(self) -> int:
        """The rank of the node that failed first, or else 0."""
        return next((node.rank for node in self.nodes if node.host == self.host), 0)

    def as_attempt(self) -> Attempt:
        return Attempt(
            self.attempt,
            self.state,
            self.exit_code,
            self.host,
            self.gpus,
            self.started,
            self.ended,
            self.peak_memory_mib,
            self.cpu_time_s,
            self.peak_gpu_memory_mib,
            self.mean_gpu_use,
        )


def joined(*reasons: str | None) -> str | None:
    """One reason from several, of which any may be missing."""
    return "; ".join(filter(None, reasons)) or None
