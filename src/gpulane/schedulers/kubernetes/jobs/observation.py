"""Look at a round: read its Job and its Pods, save their logs here, and report its progress.

results.py decides what the facts mean for each task, and upkeep.py acts on the cluster.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import msgspec
from msgspec import Struct

from gpulane.errors import Refused, Unreachable
from gpulane.job.reason import Reason, ReasonCode
from gpulane.job.task import Task
from gpulane.schedulers.kubernetes import kueue, trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.jobs import disks, failure_policy, labels, results
from gpulane.schedulers.kubernetes.jobs.depot import Depot, KeptLog
from gpulane.schedulers.kubernetes.jobs.job_manifest import has_launcher, has_tally
from gpulane.schedulers.kubernetes.jobs.pod_history import ROTATED, PodHistory
from gpulane.schedulers.kubernetes.jobs.submission import KubernetesHandle
from gpulane.schedulers.kubernetes.jobs.task_pod import TaskPod
from gpulane.schedulers.kubernetes.trouble import Trouble
from gpulane.schedulers.kubernetes.watch import ChangeSignal, Watch, watching
from gpulane.store.stored import Progress, StoredJob
from gpulane.targets.outcome import CANCELLED, Ending

BEHIND = "logs-behind"  # this file says that an ended task's log could not be copied yet
_MOST_ASKED_FOR_USE = 8
_UNREAD = "its log is incomplete so far, since its node doesn't serve it"
_PACK_SUSPENDED = Trouble(
    "its Job was suspended, and without a file Pod its pack would repeat tasks",
    code=ReasonCode.REMOVED,
)
_JOB_DELETED = Ending(
    "lost", None, "its Job was deleted from the cluster, not by gpulane", ReasonCode.REMOVED
)


class JobObjects:
    """Reads the Jobs and task Pods of one namespace.

    While jobs are watched, it reads theirs from the watches' copy. That saves requests, and
    changes nothing else.
    """

    def __init__(self, cluster: ApiServer) -> None:
        self.cluster = cluster
        self._watches: list[tuple[set[str], Watch, Watch]] = []  # tokens, Jobs, Pods

    def read(self, tokens: Sequence[str]) -> tuple[list[Manifest], list[Manifest]]:
        """The Jobs and the Pods of at least these jobs, for at most one list of each."""
        for watched, jobs, pods in self._watches.copy():
            if watched.issuperset(tokens):
                return jobs.items(), pods.items()
        cluster, selector = self.cluster, labels.selector(tokens)
        return (
            cluster.items(cluster.path("jobs"), labelSelector=selector),
            cluster.items(cluster.path("pods"), labelSelector=selector),
        )

    @contextmanager
    def watching(self, tokens: Sequence[str], changed: ChangeSignal) -> Iterator[Watch]:
        """Watch these jobs during the block. Gives the watch of their Pods."""
        selector = labels.selector(tokens)
        with (
            watching(self.cluster, "jobs", changed, labelSelector=selector) as jobs,
            watching(self.cluster, "pods", changed, labelSelector=selector) as pods,
        ):
            entry = set(tokens), jobs, pods
            self._watches.append(entry)
            try:
                yield pods
            finally:
                self._watches.remove(entry)

    def close(self) -> None:
        """End the watches and the connection."""
        for _, jobs, pods in self._watches.copy():
            jobs.close()
            pods.close()
        self.cluster.close()


class Removal(Struct, frozen=True):
    """Something that must be deleted: one Pod, or else the whole Job."""

    pod: TaskPod | None = None
    verdict: Trouble | None = None  # why gpulane gives up on it, if that is still to be saved


class Observation:
    """One look at a job's current round.

    `manifest` is its Job, unless that is gone or going. `pods` holds each unit's, oldest first.
    """

    def __init__(
        self,
        job: StoredJob,
        handle: KubernetesHandle,
        depot: Depot,
        manifest: Manifest | None,
        pods: Sequence[Manifest],
    ) -> None:
        self.job, self.handle, self.depot = job, handle, depot
        self.cluster, self.run, self._folder = depot.cluster, depot.run, depot.folder
        if manifest and "deletionTimestamp" in manifest["metadata"]:
            manifest = None
        self.manifest = manifest
        self._completed = failure_policy.indexes(manifest or {}, "completedIndexes")
        self._failed = failure_policy.indexes(manifest or {}, "failedIndexes")
        self._early_end = failure_policy.early_end(manifest or {})
        self._histories: dict[int, PodHistory] = {}
        self.all_pods = sorted((TaskPod(pod, self.run) for pod in pods), key=lambda pod: pod.order)
        by_unit = defaultdict(list)
        for pod in self.all_pods:
            by_unit[pod.unit].append(pod)
        self.pods: Mapping[int, list[TaskPod]] = dict(by_unit)
        self._live = [own[-1] for own in self.pods.values() if not own[-1].has_ended]

    # What has become of the round.

    def progress(self, known: Mapping[int, Task]) -> Progress:
        """The round's news. `known` holds the tasks that the store has rows for.

        A job that must be deleted only `wants_tidying`, and ends once it is gone. So if a client
        dies in between, the next finds the job unfinished and asks again.
        """
        progress = Progress(id=self.job.id, round=self.run.round)
        round = self._round_facts(known)
        for number in self._units_to_read(known):
            tasks = [known.get(task) or Task(index=task) for task, _ in self.run.starts_of(number)]
            if all(task.has_ended for task in tasks):
                continue
            unit = self._unit_facts(number, tasks)
            current = results.current_tasks(round, unit)
            progress.earlier += results.earlier_attempts(round, unit, current)
            for task in current:
                if task.has_ended and self.job.has_cancelled(task.index):
                    task = results.as_cancelled(task, unit.logs)
                progress.tasks.append(results.renumbered(round, unit, self._with_losses(task)))

        progress.wants_tidying = bool(self.removals(known))
        ending = round.ending
        if self._early_end and not (progress.wants_tidying or self._has_pods_to_await()):
            ending = self._early_end
        if ending:
            progress.end_rest = ending.state
            progress.reason, progress.reason_code = ending.reason, ending.reason_code
        elif not self.job.is_cancelled and self.hindrances:
            _, first = self.hindrances[0]
            progress.reason, progress.reason_code = first.cause, first.code
        elif not self._live:  # The Job pauses between two Pods.
            waiting = (task for task in progress.tasks if task.state == "pending" and task.reason)
            if task_waiting := next(waiting, None):
                progress.reason, progress.reason_code = (
                    task_waiting.reason,
                    task_waiting.reason_code,
                )
        return progress

    def _round_facts(self, known: Mapping[int, Task]) -> results.RoundFacts:
        is_stopping = self.job.is_cancelled or self._early_end or self._would_repeat_tasks(known)
        return results.RoundFacts(
            run=self.run,
            has_depot=self.handle.has_depot,
            live_job=None if is_stopping else self.manifest,
            ends_early=bool(self._early_end),
            was_suspended=failure_policy.has_been_suspended(self.manifest or {}),
            ending=self._ending(),
        )

    def _ending(self) -> Ending | None:
        """The end of all unfinished tasks, once the Job is gone and no Pod has more to tell."""
        if self.manifest:
            return None
        if self.job.is_cancelled:
            return None if self.pods else CANCELLED
        if verdict := self.verdict():
            return None if self._has_started_pods else Ending.of("failed", verdict.reason)
        return None if self.pods else _JOB_DELETED

    def _units_to_read(self, known: Mapping[int, Task]) -> list[int]:
        """The units that there may be news of."""
        running = (self.run.unit_of(t.index) for t in known.values() if t.state == "running")
        units = {*self.pods, *self._completed, *self._failed, *running}
        # Pods may have come and gone unseen, and then only the depot knows.
        is_gone = not (self.manifest or self.pods)
        if is_gone or (failure_policy.is_suspended(self.manifest) and self._has_job_changed):
            units.update(self._kept_logs)
        return sorted(unit for unit in units if unit is not None)

    def _unit_facts(self, unit: int, tasks: Sequence[Task]) -> results.UnitFacts:
        """Save what is needed of a unit's logs, and gather all that is known of it."""
        history, pods = self.history(unit), self.pods.get(unit, [])
        has_succeeded, has_failed = unit in self._completed, unit in self._failed
        verdict = None
        if not (pods and pods[-1].has_started):
            verdict = self.verdict(unit)
        if pods and pods[-1].is_deleted and not (verdict or self.job.is_cancelled):
            verdict = self.verdict()  # The Pod's deletion may show before its Job's.
        if pods:
            self.number_pods(unit)
        else:
            history.add_kept()
            if (has_succeeded or has_failed) and not (history.entries or verdict):
                history.add_unseen(0)
        self._save_logs(unit, self._pull_if_needed)
        return results.UnitFacts(
            number=unit,
            known=tasks,
            pods=pods,
            logs=[history.log(entry) for entry in history.entries],
            has_succeeded=has_succeeded,
            has_failed=has_failed,
            verdict=verdict.reason if verdict else None,
        )

    def _with_losses(self, task: Task) -> Task:
        """If the task has ended, add to its reason what is missing of its logs and files."""
        unit = self.run.unit_of(task.index)
        if unit is None or not task.has_ended:
            return task
        history, pods = self.history(unit), self.pods.get(unit)
        losses = history.losses(task.index, has_succeeded=task.state == "succeeded")
        has_run = pods and pods[-1].has_started and pods[-1].has_ended
        if has_run and history.entries and not history.entries[-1].is_settled:
            losses.append(Reason(ReasonCode.OTHER, _UNREAD))
        has_lost_files = (
            disks.has_files(task)
            and self._has_lost_depot
            and not disks.is_here(self._folder, task.index)
        )
        return results.with_losses(task, losses, has_lost_files=has_lost_files)

    def _has_pods_to_await(self) -> bool:
        """Whether a Pod is still at work, or has results that only its unread log holds."""
        for unit, (*_, pod) in self.pods.items():
            entry = self.history(unit).entry_of(pod.name)
            if results.awaits_log(self.run, pod, is_log_settled=bool(entry and entry.is_settled)):
                return True
        return bool(self._live)

    @property
    def _has_started_pods(self) -> bool:
        return any(pod.has_started for pod in self.all_pods)

    @cached_property
    def _has_lost_depot(self) -> bool:
        return self.handle.has_depot and not self.depot.exists()

    # What holds it up, and what gpulane gives up on.

    @cached_property
    def hindrances(self) -> list[tuple[TaskPod | None, Trouble]]:
        """What keeps each Pod from running, or with None the Job from making Pods."""
        if not self.manifest:
            return []
        if not self._live:
            refusal = self.refusal()
            return [(None, refusal)] if refusal else []
        waiting = [pod for pod in self._live if not (pod.has_started or pod.is_deleted)]
        placed = [pod for pod in waiting if pod.host]
        unplaced = [pod for pod in waiting if not pod.host]
        may_grow = self._has_started_pods or self.handle.force
        is_patient = self.run.job.as_written is not None  # as it would be under kubectl
        found: list[tuple[TaskPod | None, Trouble]] = []
        for pod in placed + unplaced[:1]:  # Those without a node all wait for the same reason.
            hindrance = trouble.of_pod_in(
                self.cluster, pod.manifest, may_grow=may_grow, is_patient=is_patient
            )
            if hindrance:
                found.append((pod, hindrance))
        return found

    def refusal(self) -> Trouble | None:
        """Why the Job makes no Pods: it is suspended, or its last event says that it may not."""
        if not self.manifest or failure_policy.is_finished(self.manifest):
            return None
        if failure_policy.is_suspended(self.manifest):
            return kueue.why_suspended(self.cluster, self.manifest)
        events = trouble.events_of(self.cluster, self.manifest)
        if events and events[-1].get("reason") == "FailedCreate":
            return trouble.of_creation(events[-1]["message"])
        return None

    def removals(self, known: Mapping[int, Task]) -> list[Removal]:
        """What must be deleted now. Once a job has begun, a Pod that can't start goes alone."""
        if not self.manifest:
            return []
        if self.job.is_cancelled:
            return [Removal()]
        if self._would_repeat_tasks(known):
            return [Removal(verdict=_PACK_SUSPENDED)]
        has_begun = self._has_started_pods or self._completed or self._failed
        removals = []
        for pod, hindrance in self.hindrances:
            if hindrance.is_permanent:
                verdict = msgspec.structs.replace(hindrance, code=ReasonCode.START_FAILED)
                if not (pod and has_begun):
                    return [Removal(verdict=verdict)]
                removals.append(Removal(pod, verdict))
        # A Pod that has been given up on must go even if it could start now.
        listed = [removal.pod for removal in removals]
        for pod in self._live:
            if not (pod.has_started or pod.is_deleted or pod in listed) and self.verdict(pod.unit):
                removals.append(Removal(pod))
        return removals

    def verdict(self, unit: int | None = None) -> Trouble | None:
        """Why gpulane has given up on one unit, or on the whole round."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._folder.read(self._verdict_name(unit)), type=Trouble)
        return None

    def save_verdict(self, verdict: Trouble, unit: int | None = None) -> None:
        self._folder.write(self._verdict_name(unit), msgspec.json.encode(verdict))

    def _verdict_name(self, unit: int | None) -> str:
        return f"records/{self.run.round}.{'all' if unit is None else unit}.verdict"

    def _would_repeat_tasks(self, known: Mapping[int, Task]) -> bool:
        """Whether a pack is suspended midway, with no depot to tell its next Pod what is done."""
        if self.run.job.pack == 1 or self.handle.has_depot:
            return False
        if not failure_policy.is_suspended(self.manifest):
            return False
        # In a later round, the store also has the ends of earlier rounds.
        has_run = not self.run.again and any(task.state != "pending" for task in known.values())
        return has_run or self._has_started_pods

    # Its Pods' logs.

    def history(self, unit: int) -> PodHistory:
        if unit not in self._histories:
            self._histories[unit] = PodHistory(
                self.depot,
                unit,
                lambda: self._kept_logs.get(unit, {}),
                has_tally=has_tally(self.run, self.handle.has_depot),
            )
        return self._histories[unit]

    def pull_logs(self, unit: int) -> str | None:
        """Copy all that the unit's Pods have printed, and say what is missing for now."""
        history, pods = self.history(unit), self.pods.get(unit, [])
        self.number_pods(unit)
        self._save_logs(unit, history.pull_log)
        for pod in pods:
            entry = history.entry_of(pod.name)
            if not entry or entry.is_settled:
                continue
            if pod.has_ended:
                return _UNREAD
            if history.transcript(entry).cursor.has_gap:
                if self.handle.has_depot:
                    return f"{ROTATED}. The file Pod has it when the task ends"
                return ROTATED
        return None

    def running_pod(self, task: int) -> str | None:
        """The name of the Pod that is running this task's unit."""
        unit = self.run.unit_of(task)
        pods = [] if unit is None else self.pods.get(unit, [])
        return next((pod.name for pod in pods if pod.is_running), None)

    def has_told_start(self, pod: TaskPod) -> bool:
        """Whether the Pod's saved log has its first task's start and GPUs, if it ever will."""
        if not has_launcher(self.run):
            return True
        history = self.history(pod.unit)
        if not (entry := history.entry_of(pod.name)):
            return False
        attempts = history.transcript(entry).attempts().values()
        if self.run.job.gpus.count and self.run.job.hand_over:
            return any(attempt.gpus for attempt in attempts)
        return any(attempt.gpus or attempt.has_started for attempt in attempts)

    def number_pods(self, unit: int) -> None:
        """Enter each of the unit's started Pods in its history, after any that no client saw."""
        history = self.history(unit)
        counts_anew = not self.manifest or failure_policy.has_been_suspended(self.manifest)
        for pod in self.pods.get(unit, []):
            if history.entry_of(pod.name):
                continue
            if not self.handle.has_depot:
                if pod.has_started:
                    for number in range(history.next_number, pod.counted):
                        history.add_unseen(number)
            elif counts_anew or pod.counted > history.next_number:
                self._learn_from_depot(pod, history)
            if pod.has_started and not history.entry_of(pod.name):
                history.add(pod.name, pod.counted)

    def _learn_from_depot(self, pod: TaskPod, history: PodHistory) -> None:
        """Enter the Pods that the depot knows of, since unseen ones may have come before `pod`."""
        if not self.depot.state.round:  # A depot of release 0.1 knows Pods only by their count.
            if pod.has_started:
                history.add(pod.name, pod.counted)
                history.add_kept()
            return
        if pod.has_started or self._has_job_changed:
            history.add_kept()
        if pod.has_started and not history.entry_of(pod.name):
            # A Pod gets its number from the depot before it prints. Until then it hasn't begun.
            pod.has_started = pod.has_ended or self._has_printed(pod)
            del self._kept_logs
            history.add_kept()

    def _has_printed(self, pod: TaskPod) -> bool:
        path = self.cluster.path("pods", pod.name, "log")
        query = {"container": labels.MAIN, "limitBytes": "1"}
        with suppress(Rejected, Unreachable), self.cluster.stream("GET", path, params=query) as log:
            return bool(log.read())
        return False

    def _needs_log(self, pod: TaskPod) -> bool:
        """Whether the Pod's log may say more of its tasks than its status does."""
        job = self.run.job
        if not pod.has_started:
            return False
        if pod.has_ended or pod.is_deleted or job.pack > 1 or job.retries:
            return True
        return not self.has_told_start(pod) or pod.name in self._asked_for_use

    @cached_property
    def _asked_for_use(self) -> set[str]:
        """The running Pods whose logs are read for their use. Of many, each look takes a few."""
        pods = (pod for own in self.pods.values() for pod in own if has_launcher(self.run))
        names = [pod.name for pod in pods if pod.has_started and not pod.has_ended]
        return {*random.sample(names, min(len(names), _MOST_ASKED_FOR_USE))}

    def _pull_if_needed(self, pod: TaskPod) -> None:
        if self._needs_log(pod):
            with suppress(Unreachable):  # Its node may be out of reach.
                self.history(pod.unit).pull_log(pod)

    def _save_logs(self, unit: int, pull: Callable[[TaskPod], None]) -> None:
        """Pull the logs of the unit's Pods, and finish those of Pods that have ended or gone.

        They are taken in order, since each says which attempt the next begins with.
        """
        history, pods = self.history(unit), {pod.name: pod for pod in self.pods.get(unit, [])}
        for entry in history.entries:
            if entry.is_settled:
                continue
            if not (pod := pods.get(entry.pod)):
                # Another client may have entered a Pod that is newer than this look.
                if not self.cluster.find(self.cluster.path("pods", entry.pod)):
                    history.settle(entry)
                continue
            pull(pod)
            if pod.has_ended:
                is_final = pod.is_deleted or history.transcript(entry).cursor.is_complete
                history.settle(entry, is_final=is_final)
                if not entry.is_settled:
                    self._folder.write(BEHIND, "")

    @cached_property
    def _kept_logs(self) -> dict[int, dict[int, KeptLog]]:
        """This round's logs in the depot, by unit and by the Pod's own number."""
        with suppress(Refused):  # Unreachable is passed on, or a result would be taken for lost.
            if self.handle.has_depot and self.depot.wake():
                return self.depot.contents().logs(self.run.round)
        return {}

    @cached_property
    def _has_job_changed(self) -> bool:
        """Whether the Job has changed since the last look that asked. It spares the depot calls."""
        name = f"records/{self.run.round}.version"
        version = (self.manifest or {}).get("metadata", {}).get("resourceVersion", "").encode()
        with suppress(FileNotFoundError):
            if self._folder.read(name) == version:
                return False
        _ = self._kept_logs  # first, so that a look which fails to read them is made again
        self._folder.write(name, version)
        return True
