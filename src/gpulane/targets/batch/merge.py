"""From the scheduler's view and the launcher's records to the state of each task.

The record decides every result that it holds. The scheduler only explains the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from gpulane.job.task import TIME_LIMIT, State, Task
from gpulane.launch.record import Attempt, latest_attempts
from gpulane.launch.site import Run
from gpulane.store.stored import Progress, StoredJob
from gpulane.targets.batch.model import Phase, Seen, Tracking, numbers_in, spans_of

Verdict = tuple[State, int | None, str | None]
_OUT_OF_TIME: Verdict = ("failed", TIME_LIMIT, "it reached its time limit")
_VERDICTS: dict[Phase, Verdict] = {
    "time_limit": _OUT_OF_TIME,
    "out_of_memory": ("failed", 137, "it was killed for using more memory than it asked for"),
    "failed": ("failed", None, "the scheduler could not run it"),
    "node_failure": ("lost", None, "its node failed"),
    "removed": ("cancelled", None, "it was removed from the scheduler, and not by gpulane"),
}


def by_unit(tracking: Tracking, seen: Iterable[Seen]) -> dict[int, Seen]:
    """A later line about a unit replaces an earlier one.

    A stranger's job with one of our ids says only that ours is gone.
    """
    parts = {part.id: part for part in tracking.parts}
    lines = list(seen)
    reused = {line.id for line in lines if not tracking.owns(line)}
    gone = [Seen(id=id, phase="ended", reason="another job has its id now") for id in reused]
    return {
        part.first + index: line
        for line in (*gone, *filter(tracking.owns, lines))
        if (part := parts.get(line.id))
        for index in (range(part.count) if line.indices is None else line.indices)
        if 0 <= index < part.count
    }


class Merge:
    """One job's news. The scheduler must have been asked before the records were read."""

    def __init__(
        self, job: StoredJob, run: Run, known: Callable[[int], Task], broken_by: str | None
    ) -> None:
        """`known` gives a task as stored. `broken_by` is a job that this one follows in vain."""
        self._job, self._run, self._known, self._broken_by = job, run, known, broken_by
        self._dropped = f"job {broken_by}, which it follows, did not succeed"
        self._tracking = Tracking.of(job.handle)
        self._settled = numbers_in(self._tracking.settled)
        self._tasks: list[Task] = []
        self._waits: Counter[str | None] = Counter()
        self._missing: dict[int, tuple[dict[int, Attempt], Seen | None]] = {}

    def take(self, seen: Iterable[Seen], records: Mapping[int, str]) -> None:
        lines = by_unit(self._tracking, seen)
        for unit in sorted(set(range(self._run.units)) - self._settled):
            line = lines.get(unit)
            attempts = latest_attempts(records[unit]) if unit in records else {}
            if line and line.phase in ("pending", "running"):
                self._take_live(unit, attempts, line)
            elif verdict := self._verdict(unit, attempts, line):
                self._settle(unit, attempts, verdict)
            else:
                self._missing[unit] = attempts, line

    def take_missing(
        self, history: Callable[[Tracking], list[Seen]], now: float, lag_s: float
    ) -> None:
        """Give late records `lag_s` to show up. The accounts are read before that, and after."""
        tracking = self._tracking
        awaited = numbers_in(tracking.missing) & self._missing.keys()
        is_due = bool(awaited) and not 0 <= now - tracking.missing_since < lag_s
        if not awaited or is_due:
            lines = by_unit(tracking, history(tracking)) if self._missing else {}
            for unit, (attempts, line) in list(self._missing.items()):
                # The accounts lag behind the queue, and may still tell of an earlier attempt.
                told = line or lines.get(unit)
                verdict = self._verdict(unit, attempts, told)
                if not verdict and unit in awaited:
                    verdict = self._last_word(attempts, told)
                if verdict:
                    self._settle(unit, attempts, verdict)
                    del self._missing[unit]
            tracking.missing = spans_of(self._missing)
            tracking.missing_since = now if self._missing else 0
        for attempts, _ in self._missing.values():
            self._tasks += [one.as_task() for one in attempts.values() if one.has_started]
            self._waits["it has left the scheduler, and its result has yet to show up"] += 1

    def progress(self) -> Progress:
        self._tracking.settled = spans_of(self._settled)
        reason = next((reason for reason, _ in self._waits.most_common() if reason), None)
        return Progress(
            id=self._job.id,
            round=self._job.round,
            tasks=self._tasks,
            reason=reason,
            handle=self._tracking.as_handle(),
        )

    def _take_live(self, unit: int, attempts: dict[int, Attempt], line: Seen) -> None:
        is_doomed = self._broken_by and line.phase == "pending"
        self._waits[f"{self._dropped}, so it won't run" if is_doomed else line.reason] += 1
        for attempt in (attempt for attempt in attempts.values() if attempt.has_started):
            task = attempt.as_task()
            if line.phase == "pending" and not task.has_ended and self._was_requeued(attempt):
                task.state, task.reason = "pending", "the scheduler stopped it and queued it again"
            self._tasks.append(task)
        if attempts and self._has_all_results(unit, attempts):
            self._settled.add(unit)

    def _was_requeued(self, attempt: Attempt) -> bool:
        """Otherwise it has only just started, between the two looks."""
        known = self._known(attempt.task)
        return attempt.was_stopped or (known.attempt, known.started) == (
            attempt.number,
            attempt.started,
        )

    def _has_all_results(self, unit: int, attempts: dict[int, Attempt]) -> bool:
        ended = sum(attempt.exit_code is not None for attempt in attempts.values())
        return ended >= len(self._run.starts_of(unit))

    def _verdict(
        self, unit: int, attempts: dict[int, Attempt], line: Seen | None
    ) -> Verdict | None:
        """The end of the unfinished tasks of a unit that has left the queue, if it is known."""
        if self._job.is_cancelled or self._has_all_results(unit, attempts):
            return "cancelled", None, None
        for attempt in attempts.values():
            if attempt.error and not attempt.has_started:
                return "cancelled", None, attempt.error
            if attempt.timed_out and attempt.exit_code is None:
                return _OUT_OF_TIME
        if self._broken_by and not attempts:
            return "cancelled", None, self._dropped
        if not attempts and any(unit in p.units and not p.id for p in self._tracking.parts):
            return "lost", None, "its submission broke off before this task was accepted"
        if line and line.phase in _VERDICTS:
            state, code, reason = _VERDICTS[line.phase]
            return state, code, line.reason or reason
        return None

    def _last_word(self, attempts: dict[int, Attempt], line: Seen | None) -> Verdict:
        limit = self._run.job.time_s
        for attempt in (attempt for attempt in attempts.values() if attempt.exit_code is None):
            if attempt.error:
                return "failed", None, attempt.error
            if attempt.was_stopped:
                # The scheduler's clock starts a little before the launcher's.
                ran_s = (attempt.stopped or 0) - (attempt.started or 0)
                if limit and ran_s >= limit - min(60, limit / 10):
                    return _OUT_OF_TIME
                return "lost", None, "it was stopped from outside, and the scheduler can't say why"
        if not attempts and line and line.phase == "unaccounted":
            return "cancelled", None, "it was removed before it started, and not by gpulane"
        said = f" ({line.reason})" if line and line.reason else ""
        return "lost", None, f"it left the scheduler with no result on record{said}"

    def _settle(self, unit: int, attempts: dict[int, Attempt], verdict: Verdict) -> None:
        self._tasks += self._ended(unit, attempts, verdict)
        self._settled.add(unit)

    def _ended(self, unit: int, attempts: dict[int, Attempt], verdict: Verdict) -> Iterator[Task]:
        state, code, reason = verdict
        has_begun = any(attempt.has_started for attempt in attempts.values())
        for index, number in self._run.starts_of(unit):
            attempt = attempts.get(index)
            if attempt and attempt.has_started:
                task = attempt.as_task()
                yield (
                    task
                    if task.has_ended
                    else replace(
                        task, state=state, exit_code=code, reason=reason, ended=attempt.stopped
                    )
                )
            elif has_begun and state == "failed":
                unstarted = f"its pack ended before its turn: {reason}"
                yield Task(index=index, attempt=number, state="cancelled", reason=unstarted)
            else:
                # Records may be gone, of attempts that the store has seen.
                number = max(number, self._known(index).attempt)
                yield Task(index=index, attempt=number, state=state, exit_code=code, reason=reason)
