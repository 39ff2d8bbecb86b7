"""Submit, read and remove the jobs of `verify`, through the public client."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from math import ceil, inf

from msgspec.structs import replace

from gpulane.backoff import Backoff
from gpulane.checks.probe.run import Options
from gpulane.checks.verify.subject import Subject
from gpulane.checks.verify.trial import Sighting, Trial, most_at_once, sighting_in
from gpulane.client.api import Client
from gpulane.client.reports import JobStatus, TargetInfo
from gpulane.diagnosis.contract import SchedulerChecks
from gpulane.diagnosis.findings import last_words
from gpulane.errors import GpulaneError, Refused, Unreachable
from gpulane.gpu.card import GpuRequest
from gpulane.gpu.symptoms import Symptom, matching
from gpulane.job.description import Description
from gpulane.job.keys import KEYS
from gpulane.job.model import Job
from gpulane.job.reason import ReasonCode
from gpulane.job.task import Task

_TIME_S = 600  # beyond the hold, for pulling the image and for the probe
_MEMORY_S, _COPY_S, _DCGM_S = 180, 3, 720  # what deep tests need, with a copy for each pair
_REMOVAL_PACE, _REMOVAL_PATIENCE_S = Backoff(0.5, 0.5), 60
# A named target's defaults for these get a job admitted. Any other would change the test.
_SITE_KEYS = {"native", "setup", "env", "pass_env", "mounts", "runtime", "cpus", "memory"}
_NOT_STARTED = "it did not start in time"
_LIMITS = (ReasonCode.LIMIT, ReasonCode.SUSPENDED)
_OBSTACLE_S = 15  # long enough for a node's second try at an image


class SubmittedTrial:
    """A trial's job, and what its tasks have seen so far."""

    def __init__(
        self, client: Client, trial: Trial, job: str, obstacles: Sequence[Symptom], deep_s: float
    ) -> None:
        self._client, self._obstacles = client, obstacles
        self.trial = trial
        self.deep_s = deep_s  # the time that its deep tests get
        self.job = client.status(job, tasks=False, refresh=False)
        self.last_news = time.monotonic()  # when a task last changed its state
        self.sightings = [Sighting(trial=trial, wait=_NOT_STARTED)] * trial.tasks
        self._tasks: Sequence[Task] = ()
        self._limited: set[int] = set()  # the tasks that a limit has held up
        self._blocked_since: dict[int, float] = {}  # by task

    def read(self) -> None:
        """Take in the tasks' states and logs, unless the job is being cancelled."""
        # The states come first, so that the log of a task that has ended is whole.
        self.job = self._client.status(self.job.id, refresh=False)
        if self.job.is_cancelled:
            return
        if [task.state for task in self.job.tasks] != [task.state for task in self._tasks]:
            self.last_news = time.monotonic()
        logs: dict[tuple[int, str], bytes] = defaultdict(bytes)
        if any(task.state != "pending" or task.attempt > 1 for task in self.job.tasks):
            for chunk in self._client.logs(self.job.id, refresh=False):
                logs[chunk.task, chunk.stream] += chunk.data
        self._tasks = self.job.tasks
        self.sightings = [
            self._sighting(task, logs[task.index, "out"], logs[task.index, "err"])
            for task in self._tasks
        ]

    def cancel(self) -> None:
        [self.job] = self._client.cancel(self.job.id, wait=False)

    @property
    def has_started(self) -> bool:
        return any(task.state != "pending" for task in self._tasks)

    @property
    def is_limited(self) -> bool:
        return bool(self._limited)

    @property
    def holds_in_vain(self) -> bool:
        """Whether its running tasks only keep their cards for others that a limit holds up."""
        waiting = {task.index for task in self._tasks if task.state == "pending"}
        return bool(waiting and self._holders) and waiting <= self._limited and not self.is_probing

    @property
    def is_blocked(self) -> bool:
        """Whether it has a task that won't ever start, and none that is still to report."""
        waiting = (task for task in self._tasks if task.state == "pending")
        return any(self._is_blocked(task) for task in waiting) and not self.is_probing

    @property
    def is_probing(self) -> bool:
        """Whether a task runs that has yet to print its record."""
        return not self.job.is_cancelled and not all(one.record for one in self._holders)

    @property
    def has_told_all(self) -> bool:
        """Whether holding the GPUs any longer would show nothing more."""
        holders = self._holders
        if not self.trial.hold_s or not all(one.record for one in holders):
            return False
        # Once one has stopped holding, those that still wait would only get the same card.
        has_gap = any(task.has_ended for task in self._tasks)
        held = {uuid for one in holders for uuid in one.uuids}
        are_all_in = len(holders) == self.trial.tasks or len(held) == self.trial.enough
        return (has_gap or are_all_in) and most_at_once(holders) == len(holders)

    @property
    def _holders(self) -> list[Sighting]:
        """The sightings of the tasks that are running."""
        return [self.sightings[task.index] for task in self._tasks if task.state == "running"]

    def _sighting(self, task: Task, out: bytes, err: bytes) -> Sighting:
        """The record in a task's log, or else why there is none."""
        seen = sighting_in(self.trial, out.decode(errors="replace"))
        reason, code = task.reason or self.job.reason, task.reason_code or self.job.reason_code
        if task.state == "pending" and code in _LIMITS:
            self._limited.add(task.index)
        seen = replace(seen, was_limited=task.index in self._limited)
        if seen.record:
            return seen
        if task.state == "running":
            return replace(seen, wait="it did not end in time")
        if task.has_ended and task.state != "cancelled":
            said = (out + b"\n" + err).decode(errors="replace").strip() or reason or ""
            ending = f"exit code {task.exit_code}: " if task.exit_code else ""
            failure = ending + last_words(said or f"it is {task.state}")
        else:
            is_unwanted = code is ReasonCode.NO_HOST and self.trial.is_optional
            if is_unwanted or code is ReasonCode.HELD or matching(reason or "", self._obstacles):
                self._blocked_since.setdefault(task.index, time.monotonic())
            else:
                self._blocked_since.pop(task.index, None)
            if not self._is_blocked(task):
                return replace(seen, wait=reason or _NOT_STARTED)
            failure = reason or _NOT_STARTED
        # A site may well refuse an optional job.
        is_excused = self.trial.is_optional and task.exit_code is None
        return replace(seen, wait=failure) if is_excused else replace(seen, failure=failure)

    def _is_blocked(self, task: Task) -> bool:
        return time.monotonic() - self._blocked_since.get(task.index, inf) > _OBSTACLE_S


class Jobs:
    """The jobs of one run of `verify`. Leaving the `with` block cancels and forgets them all."""

    def __init__(
        self,
        client: Client,
        target: TargetInfo,
        scheduler: SchedulerChecks,
        options: Options,
        *,
        simulated: bool,
    ) -> None:
        self._client, self._target, self._scheduler = client, target, scheduler
        self._options, self._simulated = options, simulated
        self._name = f"verify-{os.urandom(3).hex()}"
        # The current folder may be on this host alone.
        shared_folder = client.shared_folder(target.name)
        self._workdir, self._has_own_folder = shared_folder or ".", not shared_folder
        self._newest_before = next((job.id for job in client.find_jobs(limit=1)), None)

    def __enter__(self) -> Jobs:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for job in reversed(self._own()):
                with suppress(Unreachable):
                    self._client.cancel(job.id, wait=False)
            _REMOVAL_PACE.until(self._have_cancelled_ones_ended, _REMOVAL_PATIENCE_S)
            for job in self._own():
                self.forget(job)
        finally:
            if left := " ".join(job.id for job in self._own()):
                self._client.notify(f"warning: jobs are left over. Run: gpulane cancel {left}")

    def check_image(self, image: str, subjects: Sequence[Subject]) -> None:
        """Raise Refused for an image that no host could run, such as one that doesn't exist."""
        refusals = []
        for subject in subjects:
            described = self._described(subject, Trial(image=image, gpus=1))
            try:
                self._client.dry_run(described, on=self._target_for(subject), force=True)
                return
            except Refused as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def start(self, subject: Subject, trial: Trial) -> SubmittedTrial:
        described = self._described(subject, trial)
        job = self._client.submit(described, on=self._target_for(subject), force=True)
        return SubmittedTrial(
            self._client, trial, job, self._scheduler.obstacles, self._deep_s(trial)
        )

    def refresh(self, submitted: Sequence[SubmittedTrial]) -> None:
        """Bring these up to date, with one query for all their states. Raises Unreachable."""
        if submitted:
            self._client.refresh(self._target.name)
        for one in submitted:
            one.read()

    def forget(self, job: JobStatus) -> None:
        """Remove a job, if it has ended and its target lets it go."""
        if job.has_ended:
            with suppress(GpulaneError):
                self._client.forget(job.id)

    def _own(self) -> list[JobStatus]:
        """This run's jobs, oldest first. They go by name, as a broken submission gives no id."""
        return self._client.find_jobs(name=self._name, start=self._newest_before, reverse=True)

    def _have_cancelled_ones_ended(self) -> bool:
        if not all(job.has_ended for job in self._own()):
            with suppress(Unreachable):
                self._client.refresh(self._target.name)
        return not any(job.is_cancelled and not job.has_ended for job in self._own())

    def _deep_s(self, trial: Trial) -> int:
        """The time for a trial's deep tests. Their own limits add up to more than sites allow."""
        copies_s = _COPY_S * trial.gpus * (trial.gpus + 1) / 2
        needs = {
            "memory": _MEMORY_S,
            "burn": self._options.burn_s,
            "copy": copies_s,
            "dcgm": _DCGM_S,
        }
        return ceil(sum(needs[test] for test in self._options.deep)) if trial.is_deep else 0

    def _target_for(self, subject: Subject) -> TargetInfo:
        """The target, which on a grid is narrowed to the subject's site, and may give shares."""
        options = dict(self._target.options)
        if setting := self._scheduler.site_setting:
            options[setting] = subject.name
        if setting := self._scheduler.share_setting:
            options[setting] = "yes"
        return replace(self._target, options=options)

    def _described(self, subject: Subject, trial: Trial) -> Description:
        """The job that runs a trial on a host."""
        target, scheduler = self._target, self._scheduler
        asks_memory = target.supports["memory"] == "yes" and "memory" not in target.defaults
        memory_mib = scheduler.trial_memory_mib if asks_memory else None
        if memory_mib and trial.is_deep:
            memory_mib *= 1 + trial.gpus  # each card's tests have a process of their own
        gpus = GpuRequest(count=trial.gpus, models=(trial.model,) if trial.model else ())
        if trial.asks_share:
            gpus = replace(gpus, share=True, memory_mib=1)  # the smallest there is
        time_s = trial.hold_s + _TIME_S + self._deep_s(trial)
        job = Job(
            name=self._name,
            command=trial.command(self._options, simulated=self._simulated),
            gpus=gpus,
            array=trial.tasks if trial.tasks > 1 else None,
            image=trial.image,
            memory_mib=memory_mib,
            time_s=time_s if target.supports["time"] == "yes" else None,
            hosts=() if subject.is_site and not subject.is_named_host else (subject.name,),
            workdir=self._workdir,
            # A trial leaves no files, so it can run where the site has no room to keep any.
            discard=(".",) if self._has_own_folder else (),
            native={target.scheduler: scheduler.greedy_native} if trial.is_greedy else {},
            hand_over=scheduler.is_embedded,
        )
        # A key with a place counts as given, so the target's default for it doesn't apply.
        return Description(job=job, places=dict.fromkeys(KEYS.keys() - _SITE_KEYS, "verify"))
