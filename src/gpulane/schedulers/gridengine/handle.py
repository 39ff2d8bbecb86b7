"""The handle of a job on Grid Engine."""

from __future__ import annotations

from msgspec import Struct

from gpulane.targets.batch.handle import BatchHandle


class GridEngineExtra(Struct, frozen=True):
    tag: str  # the context that this round's jobs carry
    wall_time_s: int | None  # the h_rt that was asked for
    queue_time_s: int | None = None  # the shortest h_rt of the queues that may run it


class GridEngineHandle(BatchHandle, kw_only=True):
    extra: GridEngineExtra
