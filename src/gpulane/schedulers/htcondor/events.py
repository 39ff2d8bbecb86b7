"""Read a job's event log, which holds each unit's history after the queue has forgotten it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec import Struct

from gpulane.job.reason import ReasonCode
from gpulane.targets.batch.handle import PartState
from gpulane.targets.outcome import LIVE, Phase

# Holds that people place and lift: condor_hold, `hold = true` and the spooling of inputs.
DELIBERATE_HOLDS = (1, 15, 16)
TIME_HOLDS = (46, 47)
_HOLD_PHASES: dict[int, Phase] = {34: "out_of_memory", **dict.fromkeys(TIME_HOLDS, "time_limit")}
_EXECUTED, _EVICTED, _TERMINATED, _SHADOW_FAILED, _ABORTED = 1, 4, 5, 7, 9
_HELD, _RELEASED, _NOT_RECONNECTED, _FACTORY_REMOVED = 12, 13, 24, 36
_EVENT = re.compile(r"^(\d{3}) \((\d+)\.(-?\d+)\.\d+\).*\n((?:[ \t].*\n|\n)*)\.\.\.$", re.M)
# For awk, where `skip` holds the units of no interest. It keeps only what `units` reads.
ESSENTIALS = r"""
/^[0-9][0-9][0-9] \(/ {
    split($2, id, "."); lines = $1 == "012" ? 2 : $1 ~ /^0(05|09|36)$/
    keep = $1 ~ /^0(01|04|05|07|09|12|13|24|36)$/ && !((id[2] + 0) in skip)
    if (keep) print $1, $2
    next
}
keep && (lines-- > 0 || /^\.\.\.$/ || /Error from/)
"""


class Unit(Struct):
    """What the log says of one of a cluster's jobs."""

    phase: Phase = "pending"
    reason: str | None = None
    reason_code: ReasonCode | None = None
    fault: tuple[Phase, str] | None = None  # what keeps it from running, should it be given up

    @property
    def is_over(self) -> bool:
        return self.phase not in LIVE

    def take(self, code: int, lines: list[str]) -> None:
        """Move on by one event, given its code and the lines under its heading."""
        said = re.sub(r" \(by user .*\)$", "", lines[0]) if lines else "no reason was given"
        if code == _EXECUTED:
            self.phase, self.reason, self.reason_code = "running", None, None
        elif code == _TERMINATED:
            self.phase, self.reason = "ended", f"HTCondor says: {said.partition(') ')[2]}"
        elif code == _ABORTED:
            gave_up = self.fault if "PeriodicRemove" in said else None
            self.phase, self.reason = gave_up or (
                "removed",
                f"it was removed from HTCondor: {said}",
            )
        elif code == _HELD:
            self._hold(said, lines)
        elif code in (_EVICTED, _SHADOW_FAILED, _RELEASED, _NOT_RECONNECTED):
            told = (line.removeprefix("Reason: ") for line in lines)  # as HTCondor 25 puts it
            error = next((line for line in told if line.startswith("Error from")), None)
            self.phase, self.reason = "pending", error and f"its last start failed: {error}"
            self.reason_code = ReasonCode.START_FAILED if error else None
            self.fault = ("failed", f"HTCondor can't start it: {error}") if error else None

    def _hold(self, said: str, lines: list[str]) -> None:
        found = re.search(r"^Code (\d+)", "\n".join(lines), re.MULTILINE)
        code = int(found[1]) if found else 0
        self.phase, self.reason, self.reason_code = (
            "pending",
            f"it is held: {said}",
            ReasonCode.HELD,
        )
        fault = _HOLD_PHASES.get(code, "failed"), f"HTCondor held it: {said}"
        self.fault = None if code in DELIBERATE_HOLDS else fault


def units(log: str) -> dict[tuple[str, int], Unit]:
    """Read a log's units, by cluster and process. Process -1 stands for those never made."""
    found: dict[tuple[str, int], Unit] = {}
    for event in _EVENT.finditer(log):
        code, key = int(event[1]), (str(int(event[2])), int(event[3]))
        if code == _FACTORY_REMOVED and "Incomplete" in event[4]:
            found[key] = Unit("removed")
        elif key[1] >= 0:
            unit = found.setdefault(key, Unit())
            if not unit.is_over:
                unit.take(code, [line.strip() for line in event[4].splitlines()])
    return found


def states(logged: dict[tuple[str, int], Unit], queued: set[str]) -> Iterator[PartState]:
    """The states of the logged units. Only a cluster in `queued` can have any that wait or run."""
    yield from (PartState(id=cluster, phase="pending") for cluster in queued)
    for (cluster, process), unit in sorted(logged.items()):
        if cluster in queued or unit.is_over:
            indices = None if process < 0 else (process,)
            yield PartState(
                id=cluster,
                indices=indices,
                phase=unit.phase,
                reason=unit.reason,
                reason_code=unit.reason_code,
            )
