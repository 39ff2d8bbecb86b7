"""What a scheduler's own code and the shared code tell each other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from gpulane.store.stored import Handle

# In a submit command, this stands for the id that the command before it got.
PREVIOUS = "{previous}"
# In the command that releases held parts, this stands for all their ids, with commas between.
SUBMITTED = "{submitted}"
LOG = "scheduler.log"  # in the job's folder: what the scheduler and the launcher themselves say
SHELL_CODE = "shell.code"  # a shell's exit code, where the scheduler's client may lose it

Phase = Literal[
    "pending",  # also held, or in an error state
    "running",  # also suspended, or being ended
    "ended",  # by itself, so the record should say how
    "time_limit",
    "out_of_memory",
    "failed",  # the scheduler could not start it
    "node_failure",
    "removed",  # by anyone, or by a preemption without a requeue
    "unaccounted",  # the accounts lack it, as they do a job that was removed while it waited
]
Spans = list[tuple[int, int]]  # each from its first number up to, but without, its second


class Seen(Struct, frozen=True, kw_only=True):
    """What the scheduler says of some elements of one of its jobs."""

    id: str
    indices: Sequence[int] | None = None  # from 0 within that job; None is all of them
    phase: Phase
    reason: str | None = None  # a clause in plain words: "it is held by the administrator"
    # The token that the scheduler's job carries, as ids are reused. It is empty for a job with
    # none, and None if the query itself chose by token.
    token: str | None = None


class Part(Struct, frozen=True):
    """One scheduler job, which runs `count` units from `first`."""

    first: int
    count: int
    id: str | None = None  # None if it never reached the scheduler

    @property
    def units(self) -> range:
        return range(self.first, self.first + self.count)


class Tracking(Struct, kw_only=True, omit_defaults=True):
    """A batch job's handle. `plan` makes the first one, as its request's notes."""

    folder: str  # where the scheduler's commands see the job's folder
    script: str  # the name there of this round's scheduler file
    parts: list[Part]
    image: str | None = None  # a local image that travels with the job
    after: dict[str, int] = {}  # the round of each job that this one follows
    # The command that lets the parts go, if they are sent held so that all run or none does.
    release: tuple[str, ...] = ()
    settled: Spans = []  # units whose tasks have all ended
    missing: Spans = []  # units that left the scheduler with no result in the record
    missing_since: float = 0
    extra: Handle = {}  # for the scheduler's own code

    @classmethod
    def of(cls, handle: Handle) -> Tracking:
        return msgspec.convert(handle, cls)

    def as_handle(self) -> Handle:
        handle: Handle = msgspec.to_builtins(self)
        return handle

    @property
    def token(self) -> str:
        """The job's token, which ends the name of its folder."""
        return self.folder.rpartition("-")[2]

    def owns(self, line: Seen) -> bool:
        return line.token in (None, self.token)

    @property
    def ids(self) -> list[str]:
        return [part.id for part in self.parts if part.id]

    @property
    def open_ids(self) -> list[str]:
        """The scheduler's jobs that still have work to do."""
        return self._ids_beyond(self.settled)

    @property
    def queued_ids(self) -> list[str]:
        """Those that the last poll found in the queue. Any other id may be a stranger's by now."""
        return self._ids_beyond([*self.settled, *self.missing])

    def _ids_beyond(self, spans: Spans) -> list[str]:
        units = numbers_in(spans)
        return [part.id for part in self.parts if part.id and not units.issuperset(part.units)]


def split(units: int, most: int | None) -> list[Part]:
    """As few parts as the site's cap on an array's size allows."""
    size = most or units
    return [Part(first, min(size, units - first)) for first in range(0, units, size)]


def spans_of(numbers: Iterable[int]) -> Spans:
    spans: Spans = []
    for number in sorted(set(numbers)):
        first = spans.pop()[0] if spans and spans[-1][1] == number else number
        spans.append((first, number + 1))
    return spans


def numbers_in(spans: Spans) -> set[int]:
    return {number for first, end in spans for number in range(first, end)}


def array_indices(text: str, base: int = 0) -> list[int] | None:
    """`1,4-10:2%3`, as Slurm and Grid Engine write it, counted from 0. None if it isn't that."""
    indices: list[int] = []
    for item in text.strip("[] ").partition("%")[0].split(","):
        span, _, step = item.partition(":")
        first, _, last = span.partition("-")
        if not all(word.isdecimal() for word in (first, last or first, step or "1")):
            return None
        indices += range(int(first) - base, int(last or first) - base + 1, int(step or 1) or 1)
    return indices
