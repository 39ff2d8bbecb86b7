"""Merge the progress of a job whose units are workers, so that no task has a unit beforehand."""

from __future__ import annotations

from gpulane.job.reason import ReasonCode
from gpulane.store.stored import Progress
from gpulane.targets.batch.handle import AT_MAX_PARALLEL
from gpulane.targets.batch.merge import Attempts, Merge
from gpulane.targets.outcome import Ending

_NO_WORKER = "no worker was left to run it"
_ENDS_OF_ALL = (ReasonCode.CANCELLED, ReasonCode.DEPENDENCY_FAILED, ReasonCode.START_FAILED)


class WorkersMerge(Merge):
    """A worker's end is that of the task in its hands alone. The rest end with the last worker."""

    _rest: Ending | None = None  # of the tasks that no worker has begun

    def progress(self) -> Progress:
        progress = super().progress()
        if self._rest and len(self._settled) == self._run.units:
            progress.end_rest = self._rest.state
            progress.reason, progress.reason_code = self._rest.reason, self._rest.reason_code
        elif progress.reason == AT_MAX_PARALLEL and not self._run.job.max_parallel:
            progress.reason = "all its workers are busy, and max_parallel would set their number"
        return progress

    def _has_all_results(self, unit: int, attempts: Attempts) -> bool:
        return False  # it may have taken a further task

    def _lacks_result(self, attempts: Attempts) -> bool:
        return any(attempt.exit_code is None for attempt in attempts.values())

    def _starts_of(self, unit: int, attempts: Attempts) -> list[tuple[int, int]]:
        taken = (each for each in attempts.values() if each.has_started or each.follows)
        return [(attempt.task, attempt.number) for attempt in taken]

    def _settle(self, unit: int, attempts: Attempts, ending: Ending) -> None:
        super()._settle(unit, attempts, ending)
        if attempts or not self._rest:
            self._rest = _ending_of_rest(ending, has_worked=bool(attempts))


def _ending_of_rest(last: Ending, *, has_worked: bool) -> Ending:
    """What becomes of the tasks that are left when the last worker has ended in this way."""
    if last.reason_code in _ENDS_OF_ALL:
        return last
    if last.reason_code != ReasonCode.VANISHED:
        reason = f"{_NO_WORKER} (the last one: {last.reason})"
        return Ending("cancelled", None, reason, last.reason_code)
    # A worker leaves with nothing on record only if others have claimed all the tasks.
    return Ending("cancelled", None, _NO_WORKER, ReasonCode.OTHER) if has_worked else last
