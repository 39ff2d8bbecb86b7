"""The handle of a job on HTCondor."""

from __future__ import annotations

from msgspec import Struct

from gpulane.targets.batch.handle import BatchHandle


class HTCondorExtra(Struct, frozen=True):
    label: str  # the value of the attribute GpulaneJob in this round's jobs
    log: str  # the name of this round's event log
    is_paced: bool  # HTCondor makes the array's jobs as it goes
    is_streamed: bool = True
    is_verbatim: bool = False  # a submit file went as it is, with no launcher
    firsts: tuple[int, ...] = ()  # the first task of each cluster that such a file made


class HTCondorHandle(BatchHandle, kw_only=True):
    extra: HTCondorExtra

    @property
    def event_log(self) -> str:
        return f"{self.folder}/{self.extra.log}"

    @property
    def skipping(self) -> str:
        """Lines of awk that put the settled units in the array `skip`."""
        loops = (f"for (u = {first}; u < {end}; u++) skip[u]" for first, end in self.settled)
        return "".join(f"BEGIN {{ {loop} }}\n" for loop in loops)
