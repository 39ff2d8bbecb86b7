"""The handle of a job on DIRAC."""

from __future__ import annotations

from msgspec import Struct

from gpulane.targets.batch.handle import BatchHandle, Part


class DiracExtra(Struct, frozen=True, omit_defaults=True):
    group: str  # the JobGroup of this round's jobs
    label: str | None = None  # their attribute GpulaneJob, if the group is the user's own
    sets: tuple[Part, ...] = ()  # the units of each JDL file, which share an input sandbox
    running: tuple[str, ...] = ()  # the ids that ran at the last poll
    killed: float | None = None  # since when the sandboxes of killed jobs have been waited for


class DiracHandle(BatchHandle, kw_only=True):
    """Each job of a parametric set gets an id of its own, so each part is one unit."""

    extra: DiracExtra
