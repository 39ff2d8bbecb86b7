"""Decide the state of a unit's tasks from what has been observed of it.

Nothing here asks the cluster or writes a file. A task's end comes from `targets.outcome`, as on
other schedulers. Kubernetes adds that a unit may run in several Pods, each with a record of its
own, and that a recorded end counts only once the task's files and errors have left its Pod.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulane.job.reason import Reason, ReasonCode
from gpulane.job.task import GPULANE_FAILURE, Task, joined
from gpulane.job.units import time_text
from gpulane.launch.record import RecordedAttempt
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import trouble
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.jobs import failure_policy
from gpulane.schedulers.kubernetes.jobs.job_manifest import has_launcher, has_tally
from gpulane.schedulers.kubernetes.jobs.pod_history import PodLog, first_attempts, next_attempts
from gpulane.schedulers.kubernetes.jobs.task_pod import KILLED, TaskPod
from gpulane.targets.outcome import OUT_OF_TIME, Ending, outcome

_LOG_PATIENCE_S = 300  # for the kubelet of an ended Pod whose log alone tells its tasks apart
_SUCCESS = Ending("succeeded", 0)
_POD_GONE = Reason(ReasonCode.VANISHED, "its Pod was deleted before gpulane had read its result")
_POD_AWAITED = Reason(ReasonCode.QUEUED, "its Pod is gone, so it starts again")
_UNTRACKED = "its node lost track of its Pod"
_FILES_LOST = Reason(ReasonCode.FILES, "its files were lost with the job's file Pod")


class RoundFacts(Struct, frozen=True, kw_only=True):
    """What has been observed of a round as a whole."""

    run: Run
    has_depot: bool
    live_job: Manifest | None  # its Job, if that will go on starting Pods
    ends_early: bool  # its Job has given up on the unfinished units
    was_suspended: bool  # at any time, which makes Kubernetes count Pods from zero again
    ending: Ending | None  # of what is unfinished, once the Job and its Pods are gone

    @property
    def has_tally(self) -> bool:
        return has_tally(self.run, self.has_depot)


class UnitFacts(Struct, frozen=True, kw_only=True):
    """What has been observed of one unit."""

    number: int
    known: Sequence[Task]  # its tasks, as the store has them
    pods: Sequence[TaskPod]  # those that still exist, oldest first
    logs: Sequence[PodLog]  # of each Pod that has ever started, oldest first
    has_succeeded: bool = False  # as its Job remembers
    has_failed: bool = False
    verdict: Reason | None = None  # why gpulane gave up on starting it

    @property
    def next_pod_number(self) -> int:
        return max((log.number + 1 for log in self.logs), default=0)

    def log_of(self, pod: TaskPod) -> PodLog | None:
        return next((log for log in self.logs if log.pod == pod.name), None)


def current_tasks(round: RoundFacts, unit: UnitFacts) -> list[Task]:
    """The unit's tasks as they are now. One without news may be left out."""
    if unit.pods:
        return _PodResults(round, unit, unit.pods[-1]).tasks()
    attempts = {task: attempt for log in unit.logs for task, attempt in log.attempts.items()}
    if round.live_job and not (unit.has_succeeded or unit.has_failed):
        return list(_between_pods(round, unit, attempts))
    tasks = (_after_last_pod(round, unit, task, attempts.get(task.index)) for task in unit.known)
    return [new for old, new in zip(unit.known, tasks, strict=True) if new != old]


def earlier_attempts(round: RoundFacts, unit: UnitFacts, current: Sequence[Task]) -> list[Task]:
    """The unit's attempts that have ended, and that those in `current` have followed."""
    ended = []
    pods = {pod.name: pod for pod in unit.pods}
    for log in unit.logs:
        ended += [attempt.as_task() for attempt in log.superseded]
        if (pod := pods.get(log.pod)) and pod.has_ended:
            ended += _PodResults(round, unit, pod).replaced_attempts()
        else:
            ended += map(_superseded, log.attempts.values())
    numbers = {task.index: task.attempt for task in (*unit.known, *current)}
    return [task for task in ended if task.has_ended and task.attempt < numbers.get(task.index, 0)]


def renumbered(round: RoundFacts, unit: UnitFacts, task: Task) -> Task:
    """The task under the attempt that the store expects, where its own lower one is current.

    The store ignores news of an earlier attempt. But a pack's result may turn up after its task was
    expected to start again, and a suspension makes Kubernetes forget the Pods that never started.
    """
    may_be_low = round.run.job.pack > 1 or round.has_tally  # the latter, where a log is missing
    if (round.was_suspended and not round.has_tally) or (task.has_ended and may_be_low):
        for known in unit.known:
            if known.index == task.index and not known.has_ended:
                return replace(task, attempt=max(task.attempt, known.attempt))
    return task


def with_losses(task: Task, losses: Sequence[Reason], *, has_lost_files: bool) -> Task:
    """An ended task whose reason says what is missing. Without its outputs it has failed."""
    if has_lost_files:
        if task.has_outputs and task.state == "succeeded":
            task = replace(
                task, state="failed", exit_code=GPULANE_FAILURE, reason_code=ReasonCode.FILES
            )
        task = replace(task, has_outputs=False, other_files=None)
        losses = [*losses, _FILES_LOST]
    for loss in losses:
        task = _remarked(task, loss)
    return task


def as_cancelled(task: Task, logs: Sequence[PodLog]) -> Task:
    """An ended task that the user has cancelled, unless a record shows that it ended by itself."""
    attempts = [log.attempts[task.index] for log in logs if task.index in log.attempts]
    if attempts and attempts[-1].exit_code is not None and not attempts[-1].is_cancelled:
        return task
    has_outputs = bool(attempts) and attempts[-1].has_outputs
    return replace(
        task,
        state="cancelled",
        exit_code=None,
        reason=None,
        reason_code=ReasonCode.CANCELLED,
        has_outputs=has_outputs,
    )


def awaits_log(run: Run, pod: TaskPod, *, is_log_settled: bool) -> bool:
    """Whether a Pod has ended with results that only its log holds, which may yet be read."""
    if run.job.pack == 1 or not pod.exit_code or pod.is_deleted or is_log_settled:
        return False
    return time.time() - (pod.ended or 0) < _LOG_PATIENCE_S


class _PodResults:
    """Decides for the tasks of one Pod that still exists."""

    def __init__(self, round: RoundFacts, unit: UnitFacts, pod: TaskPod) -> None:
        self._round, self._run, self._unit, self._pod = round, round.run, unit, pod
        self._log = unit.log_of(pod)
        self._attempts = self._log.attempts if self._log else {}
        self._number = self._log.number if self._log else max(pod.counted, unit.next_pod_number)

    def tasks(self) -> list[Task]:
        """The unit's tasks, with this Pod as its latest."""
        finished = self._finished_in_pack()
        skipped = {index: task for index, task in finished.items() if index not in self._attempts}
        own = [task for task in self._recorded() if task.index not in skipped]
        return [*skipped.values(), *self._decided(own, finished)]

    def replaced_attempts(self) -> Iterator[Task]:
        """The last attempt of each task that began here, as it ended if another Pod followed."""
        pod = self._pod
        for task in self._recorded():
            attempt = self._attempts.get(task.index)
            if task.state == "pending":
                continue
            if task.has_ended:
                yield self._corrected(task)
            elif pod.is_stopped:
                removal = trouble.eviction(pod.manifest) or "its Pod was deleted"
                ending = Ending("cancelled", None, removal, ReasonCode.REMOVED)
                yield outcome(replace(task, ended=pod.ended), ending)
            elif attempt and (attempt.was_stopped or attempt.retried_code is not None):
                yield _superseded(attempt)
            else:
                yield self._ended_with_pod(task)

    def _finished_in_pack(self) -> dict[int, Task]:
        """The tasks of a pack that are safely done, so that no later Pod runs them."""
        if self._run.job.pack == 1:
            return {}
        # The depot tells the successor of a stopped Pod which of its tasks had ended.
        is_cut_short = self._pod.is_stopped or self._pod.wants_successor
        counts_too = self._pod.has_ended and is_cut_short and self._round.has_depot
        attempts: dict[int, RecordedAttempt] = {}
        for log in self._unit.logs:
            if log.is_settled and (log is not self._log or counts_too):
                attempts |= log.attempts
        tasks = (*(attempt.as_task() for attempt in attempts.values()), *self._unit.known)
        return {task.index: task for task in tasks if task.has_ended}

    def _recorded(self) -> Iterator[Task]:
        """Each task as the Pod's record has it. A lone task without one runs once its Pod does."""
        pod = self._pod
        is_alone = self._run.job.pack == 1 or not has_launcher(self._run)
        for index, number in _attempts_in(self._round, self._unit, self._number).items():
            if attempt := self._attempts.get(index):
                yield replace(
                    attempt.as_task(), host=None if attempt.awaits_allocation else pod.host
                )
            elif pod.has_started and is_alone:
                yield Task(
                    index=index, attempt=number, state="running", host=pod.host, started=pod.started
                )
            else:
                yield Task(index=index, attempt=number)

    def _decided(self, tasks: list[Task], finished: Mapping[int, Task]) -> list[Task]:
        """The recorded tasks, in the light of how far the Pod has got."""
        pod, job = self._pod, self._round.live_job
        if self._unit.verdict and not pod.has_started:
            return [outcome(task, Ending.of("failed", self._unit.verdict)) for task in tasks]
        is_log_settled = bool(self._log and self._log.is_settled)
        if not pod.has_ended or awaits_log(self._run, pod, is_log_settled=is_log_settled):
            return [self._held_back(task) for task in tasks]
        if job and pod.has_failed and (why := failure_policy.reason_to_replace(job, pod.manifest)):
            return list(self._before_next_pod(tasks, finished, job, why))
        if pod.wants_successor and not job:  # The round's own end will say why none came.
            return list(self._before_next_pod(tasks, finished, job, _POD_AWAITED))
        # Where a Pod goes with its Job, the round's own end will say why.
        goes_with_job = pod.is_deleted and not job
        decided = []
        for task in tasks:
            if task.has_ended:
                decided.append(self._corrected(task))
            else:
                decided.append(task if goes_with_job else self._ended_with_pod(task))
        return decided

    def _before_next_pod(
        self, tasks: list[Task], finished: Mapping[int, Task], job: Manifest | None, why: Reason
    ) -> Iterator[Task]:
        """The tasks of a Pod that Kubernetes will replace. Those that aren't done wait again."""
        counted = self._pod.counted
        if not (job and failure_policy.was_suspended(job, self._pod.manifest)):
            counted += 1
        following = max(counted, self._unit.next_pod_number)
        again = _attempts_in(self._round, self._unit, following)
        for task in tasks:
            if self._is_handed_in(task) or (task.has_ended and task.index in finished):
                yield task
            elif task.state == "pending" and task.reason:  # The launcher has asked for that Pod.
                pause = time_text(failure_policy.pause_after(self._pod.manifest))
                yield replace(
                    task, reason=f"{task.reason}, after Kubernetes' pause of up to {pause}"
                )
            elif task.state == "pending" and self._round.has_tally:
                yield task
            else:
                yield _waiting(task.index, again[task.index], why)

    def _is_handed_in(self, task: Task) -> bool:
        """Whether a later task of its pack has begun, so that its errors and files have left."""
        return bool(task.has_ended and self._log and self._log.last_begun > task.index)

    def _held_back(self, task: Task) -> Task:
        """A task of a Pod that is still at work. It counts as running until it is handed in."""
        if not task.has_ended or self._is_handed_in(task):
            return task
        return replace(task, state="running", exit_code=None, ended=None, has_outputs=False)

    def _corrected(self, task: Task) -> Task:
        """A task with its end on record, and with what the ended Pod knows beyond that."""
        pod = self._pod
        if pod.complaint and not (pod.hands_in_first or self._is_handed_in(task)):
            code = task.exit_code or GPULANE_FAILURE
            ending = Ending("failed", code, pod.complaint, ReasonCode.FILES)
            return outcome(replace(task, state="running", has_outputs=False), ending)
        if task.exit_code == KILLED and (kill := trouble.of_ending(pod.end)):
            return replace(task, reason=kill.cause, reason_code=kill.code)
        return task

    def _ended_with_pod(self, task: Task) -> Task:
        """A task without an end on record, whose Pod has ended."""
        task = outcome(replace(task, ended=self._pod.ended), self._ending(task))
        if task.state == "succeeded":
            return replace(task, has_outputs=bool(self._run.job.outputs))
        if salvage := self._pod.salvage(task.index):
            task = replace(task, has_outputs=salvage.has_outputs, other_files=salvage.other_files)
            if salvage.warning:
                return _remarked(task, Reason(ReasonCode.FILES, salvage.warning))
        return task

    def _ending(self, task: Task) -> Ending:
        """The Pod's word on a task without an end on record."""
        pod, cause = self._pod, self._pod.cause
        if pod.is_out_of_time:
            return OUT_OF_TIME
        if pod.exit_code == 0:
            return _SUCCESS
        if pod.is_untracked:
            return Ending.of("lost", cause or Reason(ReasonCode.NODE_FAILURE, _UNTRACKED))
        if self._run.job.pack > 1 and task.state == "pending":
            return self._ending_before_turn(cause)
        if cause:
            return Ending.of("failed", cause, pod.exit_code)
        return Ending("failed", pod.exit_code)

    def _ending_before_turn(self, cause: Reason | None) -> Ending:
        """The ending of a pack's task that no record names. Only whole logs show it never ran."""
        log = self._log
        if log and not log.is_whole:
            return Ending("lost", None, "its part of the Pod's log is gone", ReasonCode.VANISHED)
        is_any_log_cut = not all(each.is_whole for each in self._unit.logs)
        if is_any_log_cut or (self._number and not (log and log.has_served_attempts)):
            then = cause.text if cause else "its log was lost"
            doubt = f"an earlier Pod may have run it, and then {then}"
            return Ending("lost", None, doubt, ReasonCode.VANISHED)
        unstarted = Reason(ReasonCode.START_FAILED, "its Pod ended before its turn")
        return Ending.of("failed", cause or unstarted)


def _attempts_in(round: RoundFacts, unit: UnitFacts, number: int) -> dict[int, int]:
    """The attempt that each of the unit's tasks starts at in its Pod of this number."""
    if round.has_tally:
        earlier = (log for log in unit.logs if log.number < number)
        return next_attempts(round.run, unit.number, earlier)
    return dict(first_attempts(round.run, unit.number, number))


def _between_pods(
    round: RoundFacts, unit: UnitFacts, attempts: Mapping[int, RecordedAttempt]
) -> Iterator[Task]:
    """The unfinished tasks of a unit whose Pod is gone, and whose Job may start another.

    Their attempts are counted up only under a suspension. Otherwise the Job may be about to tell
    how the last Pod ended.
    """
    why, following = _POD_AWAITED, {}
    if failure_policy.is_suspended(round.live_job):
        why = failure_policy.SUSPENDED
        following = _attempts_in(round, unit, unit.next_pod_number)
    for task in unit.known:
        if task.has_ended:
            continue
        attempt = attempts.get(task.index)
        if (attempt and attempt.exit_code is not None and round.run.job.pack > 1) or (
            attempt and attempt.awaits_allocation
        ):
            yield attempt.as_task()
        else:
            yield _waiting(task.index, max(task.attempt, following.get(task.index, 0)), why)


def _after_last_pod(
    round: RoundFacts, unit: UnitFacts, task: Task, attempt: RecordedAttempt | None
) -> Task:
    """A task whose Pods are gone for good. Its Job remembers only whether the last succeeded."""
    if attempt:
        task = replace(attempt.as_task(), attempt=max(attempt.number, task.attempt))
    if unit.has_succeeded and task.state != "succeeded":  # The record may be an earlier Pod's.
        has_outputs = bool(round.run.job.outputs)
        return outcome(replace(task, state="running", has_outputs=has_outputs), _SUCCESS)
    if unit.has_failed and not round.ends_early:
        if unit.verdict:
            return outcome(task, Ending.of("failed", unit.verdict))
        # In a pack, the failure may have been another task's.
        return outcome(task, Ending.of("failed" if len(unit.known) == 1 else "lost", _POD_GONE))
    if attempt and round.ending and not task.has_ended:
        task = outcome(task, round.ending)
        if attempt.warning:
            return _remarked(task, Reason(ReasonCode.FILES, attempt.warning))
    return task


def _superseded(attempt: RecordedAttempt) -> Task:
    return replace(attempt, is_superseded=True).as_task()


def _waiting(index: int, attempt: int, why: Reason) -> Task:
    return Task(index=index, attempt=attempt, reason=why.text, reason_code=why.code)


def _remarked(task: Task, remark: Reason) -> Task:
    """The task with one more clause in its reason. The first clause gives the code."""
    code = task.reason_code or remark.code
    return replace(task, reason=joined(task.reason, remark.text), reason_code=code)
