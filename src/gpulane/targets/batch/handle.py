"""A batch job's handle, and what a scheduler says of the job's parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpulane.job.reason import ReasonCode
from gpulane.job.spans import Spans, numbers_in, spans_of
from gpulane.targets.outcome import LIVE, Phase

# In a submit command, this stands for the id that the command before it got.
PREVIOUS = "{previous}"
# In the command that releases held parts, this stands for all their ids, with commas between.
SUBMITTED = "{submitted}"
LOG = "scheduler.log"  # in the job's folder: what the scheduler and the launcher themselves say
AT_MAX_PARALLEL = "as many of its tasks run as max_parallel allows"  # why an array's element waits
SHELL_CODE = "shell.code"  # a shell's exit code, where the scheduler's client may lose it


class Part(Struct, frozen=True, omit_defaults=True):
    """One scheduler job, which runs `count` units from `first`."""

    first: int
    count: int
    id: str | None = None  # None if it never reached the scheduler
    # The indices that a `PartState` has for these units, where they are a native file's own and
    # don't count from 0: the start, stop and step of each range.
    indices: tuple[tuple[int, int, int], ...] = ()

    @property
    def units(self) -> range:
        return range(self.first, self.first + self.count)

    def indices_of(self, units: Iterable[int]) -> Spans:
        """The elements of those of these units that the part has, as a `PartState` counts them."""
        own = [index for span in self.indices for index in range(*span)] or range(self.count)
        return spans_of(own[unit - self.first] for unit in units if unit in self.units)

    def units_at(self, indices: Sequence[int] | None) -> Iterable[int]:
        """The units of these elements, or of all."""
        if indices is None:
            return self.units
        units, first = [], self.first
        for span in (range(*each) for each in self.indices or [(0, self.count, 1)]):
            units += [first + span.index(index) for index in indices if index in span]
            first += len(span)
        return units


class PartState(Struct, frozen=True, kw_only=True):
    """What the scheduler says of one of its jobs, or of some elements of it."""

    id: str
    indices: Sequence[int] | None = None  # from 0 within that job; None is all of them
    phase: Phase
    reason: str | None = None  # a clause in plain words: "it is held by the administrator"
    reason_code: ReasonCode | None = None  # while it waits or runs; an end's follows from `phase`
    # The token that the scheduler's job carries, as ids are reused. It is empty for a job with
    # none, and None if the query itself chose by token.
    token: str | None = None

    @property
    def is_live(self) -> bool:
        return self.phase in LIVE


class BatchHandle(Struct, kw_only=True, omit_defaults=True):
    """What it takes to find one round of a job again. A scheduler may add fields in a subclass."""

    folder: str = ""  # where the scheduler's commands see the job's folder
    script: str = ""  # the name there of this round's scheduler file
    parts: list[Part] = []
    image: str | None = None  # a local image that travels with the job
    after: dict[str, int] = {}  # the round of each job that this one follows
    # The command that lets the parts go, if they are sent held so that all run or none does.
    release: tuple[str, ...] = ()
    is_judged: bool = True  # off where gpulane left it to the site whether any host can run it
    settled: Spans = []  # units whose tasks have all ended
    missing: Spans = []  # units that left the scheduler with no result in the record
    missing_since: float = 0

    @property
    def token(self) -> str:
        """The job's token, which ends the name of its folder."""
        return self.folder.rpartition("-")[2]

    @property
    def ids(self) -> list[str]:
        return [part.id for part in self.parts if part.id]

    @property
    def open_ids(self) -> list[str]:
        """The ids of the parts that still have work to do."""
        return self._ids_beyond(self.settled)

    @property
    def queued_ids(self) -> list[str]:
        """The ids that the last poll found in the queue. Any other may be a stranger's by now."""
        return self._ids_beyond([*self.settled, *self.missing])

    def owns(self, state: PartState) -> bool:
        """Whether the scheduler speaks of this job, and not of a stranger's with the same id."""
        return state.token in (None, self.token)

    def by_unit(self, states: Iterable[PartState]) -> dict[int, PartState]:
        """The state of each unit that the scheduler speaks of. A later one replaces an earlier.

        A stranger's job with one of our ids says only that ours is gone.
        """
        parts = {part.id: part for part in self.parts}
        states = list(states)
        gone = [
            PartState(id=id, phase="ended", reason="another job has its id now")
            for id in {state.id for state in states if not self.owns(state)}
        ]
        return {
            unit: state
            for state in (*gone, *filter(self.owns, states))
            if (part := parts.get(state.id))
            for unit in part.units_at(state.indices)
        }

    def _ids_beyond(self, spans: Spans) -> list[str]:
        units = numbers_in(spans)
        return [part.id for part in self.parts if part.id and not units.issuperset(part.units)]


def split(units: int, most: int | None) -> list[Part]:
    """Divide the units into as few parts as a cap on an array's size allows."""
    size = most or units
    return [Part(first, min(size, units - first)) for first in range(0, units, size)]


def array_indices(text: str, base: int = 0) -> list[int] | None:
    """Read indices such as `1,4-10:2%3`, and count them from 0. None if the text isn't that."""
    indices: list[int] = []
    for item in text.strip("[] ").partition("%")[0].split(","):
        span, _, step = item.partition(":")
        first, _, last = span.partition("-")
        if not all(word.isdecimal() for word in (first, last or first, step or "1")):
            return None
        indices += range(int(first) - base, int(last or first) - base + 1, int(step or 1) or 1)
    return indices
