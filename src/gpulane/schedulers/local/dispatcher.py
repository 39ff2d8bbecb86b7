"""Decide what runs: follow the store's jobs, start their tasks and collect their ends."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Sequence

import msgspec
from msgspec.structs import replace

from gpulane.errors import GpulaneError, Unreachable
from gpulane.gpu.card import Gpu
from gpulane.gpu.match import describe_request
from gpulane.job.reason import Reason, ReasonCode
from gpulane.schedulers.local import placement
from gpulane.schedulers.local.attempt import Running
from gpulane.schedulers.local.cards import CardPool
from gpulane.schedulers.local.connection import QueueFiles
from gpulane.schedulers.local.handle import LocalHandle
from gpulane.schedulers.local.lanes import Lanes
from gpulane.schedulers.local.machine import without_gpus
from gpulane.schedulers.local.placement import Holding
from gpulane.schedulers.local.queued_job import Pace, QueuedJob, key_of
from gpulane.schedulers.local.room import Room
from gpulane.schedulers.local.samplers import Samplers
from gpulane.schedulers.local.settings import is_this_machine
from gpulane.schedulers.local.turns import Turns
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob

_SHORT_TASK_S = 0.5


class Dispatcher:
    """This host's active jobs, its GPUs and its lanes. queue.py decides when each method runs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.host = without_gpus()
        self.cards = CardPool()
        self.lanes = Lanes()
        self.samplers = Samplers(self.lanes.others)
        self.jobs: dict[str, QueuedJob] = {}  # by their keys
        self._done: set[tuple[str, int]] = set()  # the rounds that have ended before their jobs
        self._turns = Turns()
        self._room = Room(QueueFiles(store.path).folder)
        self._touched: set[QueuedJob] = set()  # all that may have news
        self._children: dict[int, tuple[QueuedJob, Running]] = {}  # by their lanes' process ids
        self._busy: dict[str, QueuedJob] = {}  # the jobs with running tasks

    @property
    def is_watching_closely(self) -> bool:
        """Whether ticks should be quick: another queue's card or task gives no signal."""
        running = sum(len(job.running) for job in self._busy.values())
        return bool(self.cards.contended) or running > len(self._children)

    @property
    def has_finished_a_job(self) -> bool:
        return any(job.is_done for job in self._touched)

    @property
    def has_freed_a_follower(self) -> bool:
        """Whether a job that another follows has ended since the last save."""
        return any(self._turns.is_followed(job) and job.is_done for job in self._touched)

    @property
    def is_holding_back(self) -> bool:
        """Whether some task is ready to start as soon as the store is saved."""
        return any(job.held_back for job in self._touched)

    @property
    def has_a_horizon(self) -> bool:
        return any(job.handle.horizon for job in self._touched)

    def load(self) -> None:
        """Take up the store's new jobs and cancellations."""
        for job_id in sorted(self.store.active_ids().difference(self.jobs), key=int):
            if stored := self.store.get(job_id):
                self._take_up(stored.rounds[0])
        for stored in self.store.amended():
            self._amend(stored)
        cancelled = self.store.active_ids(only_cancelled=True)
        for job in list(self.jobs.values()) if cancelled else []:
            if job.stored.id in cancelled and job.ending != "cancelled":
                self.collect()
                job.ending, job.reason = "cancelled", None
                self._touched.add(job)
                for running in job.running.values():
                    running.cancel()
        self._settle_dependencies()

    def collect(self) -> list[Running]:
        """Finish and give the tasks whose launchers have reported their end, or have gone."""
        ended = [
            (*self._children.pop(pid), code)
            for pid, code in self.lanes.ended()
            if pid in self._children
        ]
        has_leftovers = bool(ended) and self.lanes.have_left_orphans()
        finished = []
        for job, running, code in ended:
            job.read_record()
            running.is_child, running.pid = False, None
            if code is not None:  # surer than the record, whose disk may be full
                running.record.exit_code = code
            if not running.is_alive():
                self._finish(job, running, has_leftovers)
                finished.append(running)
        return finished

    def pass_on(self, finished: Sequence[Running]) -> bool:
        """Give these tasks' cards straight to the next ones, if nothing else could want them.

        This is what `dispatch` would do, for half the cost. False if that is needed all the same.
        """
        if len(self.jobs) != 1 or not finished or self.cards.contended or self.cards.unusable:
            return False
        [job] = self.jobs.values()
        for running in finished:
            cards = [card for card in job.need.cards if card.uuid in running.holding.uuids]
            if len(cards) < job.need.count or job.is_paused or not job.may_start_another:
                return False
            if not self._start(job, cards):
                return False
        return not job.held_back

    def tick(self) -> None:
        """Check on what gives no signal: cards, the disk, and cancelled or adopted tasks."""
        self.cards.look_again()
        is_disk_full = bool(self._busy) and self._room.is_full()
        for job in list(self._busy.values()):
            for running in job.running.values():
                running.met_full_disk |= is_disk_full and running.record.task not in job.held_back
            self._check_on(job)
        self.cards.forget_old_inventory()

    def follow_use(self) -> None:
        """Have the running tasks sampled, and make news of their figures."""
        self._touched.update(self.samplers.look(self._busy.values()))

    def dispatch(self) -> None:
        """Start all that can start, each in its turn."""
        while not self._go_down_the_line():
            pass
        self.lanes.dismiss_idle()

    def _go_down_the_line(self) -> bool:
        """Give each job its turn. False if that broke off, since a job has changed its place."""
        holdings = [run.holding for job in self._busy.values() for run in job.running.values()]
        blocked: set[Hashable] = set()  # the kinds of job that can't start
        explained: set[Hashable] = set()  # those whose first waiting job has its reason too
        awaited: list[str] = []
        for job in self._turns.in_turn(closed=explained):
            if not job.has_tasks_to_start or job.is_paused:
                continue
            self._touched.add(job)
            if not self._find_cards(job):
                explained.add(job.kind)
                continue
            if job.kind not in blocked and self._fill(job, holdings):
                blocked.add(job.kind)
                if self._reserve(job, holdings) and not awaited:
                    awaited = self.cards.worth_awaiting(placement.uuids_of(job.need.cards))
            if self._turns.move(job):
                return False
            if job.kind in blocked and not job.running:
                job.reason = self._why_blocked(job, holdings)
                explained.add(job.kind)
        self.cards.wait_in_line(awaited)
        return True

    def save(self) -> bool:
        """Write the news to the store, and say whether there was any."""
        changed = [job for job in self._touched if job.has_news]
        if changed:
            with self.store.database.transaction():
                for job in changed:
                    self.store.apply(job.progress())
        self._touched = {job for job in self._touched if job.handle.horizon}
        for job in changed:
            job.news_saved(self.lanes)
            if job.is_done:
                job.close()
                del self.jobs[job.key]
                if job.others:
                    self._done.add((job.stored.token, job.stored.round))
                self._turns.remove(job)
                self._touched.discard(job)
        if any(job.is_done for job in changed):
            self._settle_dependencies()
        return bool(changed)

    def wind_down(self) -> None:
        """Save all that is known, so that a restart of the machine loses no task that waits."""
        self.collect()
        for job in self.jobs.values():
            job.pace = Pace()
        self.save()

    def _amend(self, stored: StoredJob) -> None:
        """Take up the rounds that run beside a job's first, and cancel its single tasks."""
        for round in stored.rounds:
            if key_of(round) not in self.jobs:
                self._take_up(round)
        jobs = [self.jobs[key] for key in map(key_of, stored.rounds) if key in self.jobs]
        self.collect()
        for job in jobs:
            job.others = [other for other in jobs if other is not job]
            job.cancel_tasks(stored.cancelled_tasks.get(job.stored.round, []))
            self._turns.move(job)
            self._touched.add(job)

    def _take_up(self, stored: StoredJob) -> None:
        """Put a round of a stored job in the queue, if it is this host's."""
        if not is_this_machine(stored.target) or (stored.token, stored.round) in self._done:
            return
        if msgspec.convert(stored.handle, LocalHandle).host != self.host.host:
            return
        try:
            job = QueuedJob(self.store, stored)
            job.catch_up()
            if job.running:
                job.read_record()
        except (OSError, GpulaneError) as error:
            lost = Progress(id=stored.id, round=stored.round, end_rest="lost")
            lost.reason = f"its files can't be read: {getattr(error, 'message', error)}"
            lost.reason_code = ReasonCode.FILES
            self.store.apply(lost)
            return
        self.jobs[job.key] = job
        self._turns.add(job)
        self._turns.move(job)
        self._touched.add(job)
        if job.running:
            self._busy[job.key] = job
            self._check_on(job)

    def _check_on(self, job: QueuedJob) -> None:
        """Press on with the job's cancelled tasks, and finish adopted ones that have ended."""
        for running in list(job.running.values()):
            if running.kill_at is not None:
                running.cancel()
            if not running.is_child:
                job.read_record()
                if not running.is_alive():
                    job.read_record()
                    self._finish(job, running, has_leftovers=True)

    def _finish(self, job: QueuedJob, running: Running, has_leftovers: bool) -> None:
        """Clear away what an ended attempt left, free its cards and note its result."""
        self.samplers.stop(running)
        if running.kill_at is not None:  # its lane may have got the signal after its last word
            self.lanes.dismiss_idle()
        # A shell is its client's child, so it is never among the queue's orphans.
        if has_leftovers or job.run.interactive:
            running.end_leftovers()
        if job.run.job.image and (running.record.exit_code is None or job.run.interactive):
            _remove_containers(running)
        if running.has_locks:
            self.cards.release(running.holding.uuids)
        if running.record.has_started and not running.ended_unseen:
            is_suspect = bool(running.record.exit_code) or running.age_s >= _SHORT_TASK_S
            running.met_full_disk |= self._room.is_full(minds_quota=is_suspect)
        job.finish(running)
        self._turns.move(job)
        self._touched.add(job)
        if not job.running:
            del self._busy[job.key]

    def _settle_dependencies(self) -> None:
        self._touched.update(self._turns.settle(self.store, self.jobs))

    def _find_cards(self, job: QueuedJob) -> bool:
        """Update which of the job's cards are present. False, with a reason, if too few are."""
        if job.need.count:
            try:
                cards = self.cards.present(job.settings.simulate, job.handle.cards)
            except Unreachable as error:
                job.reason = Reason(ReasonCode.NO_HOST, error.message)
                return False
            job.need = replace(job.need, cards=cards)
        if len(job.need.cards) < job.need.count:
            text = "the GPUs that it could use are gone or unhealthy"
            job.reason = Reason(ReasonCode.NO_HOST, text)
            return False
        return True

    def _fill(self, job: QueuedJob, holdings: list[Holding]) -> bool:
        """Start the job's tasks while they fit. True if the next one lacks resources."""
        job.reason = None
        while job.may_start_another:
            cards = placement.choose(job.need, self.host, holdings, self.cards)
            if cards is None:
                return True
            if running := self._start(job, cards):
                holdings.append(running.holding)
            elif job.is_paused:
                break
        return False

    def _start(self, job: QueuedJob, cards: Sequence[Gpu]) -> Running | None:
        """Start the job's next task. On None the job is paused, or a card won't be chosen again."""
        if self._room.is_full():  # its log and its files would be lost
            text = f"it waits for room on the disk of {self.store.path}, which is full"
            job.pause(Reason(ReasonCode.OTHER, text))
            return None
        uuids = placement.uuids_of(cards)
        ignored = job.settings.ignored_programs
        locks = self.cards.claim(uuids, simulated=job.stored.simulated, ignored=ignored)
        if locks is None:
            return None
        try:
            running = job.start(self.lanes, cards, locks)
        except OSError as error:
            self.cards.release(uuids)
            job.pause(Reason(ReasonCode.START_FAILED, f"its next task can't be started: {error}"))
            return None
        assert running.pid
        self._children[running.pid] = job, running
        self._busy[job.key] = job
        self.samplers.expect_task(running)
        if uuids:
            self.cards.wait_in_line(())
        return running

    def _reserve(self, job: QueuedJob, holdings: list[Holding]) -> bool:
        """Keep from later jobs what this one needs, if only they or other queues hold it."""
        if len(self.jobs) == 1 and not self.cards.contended:
            return False
        kept = placement.reserve(job.turn, job.need, self.host, holdings, self.cards.unusable)
        if kept:
            holdings.append(kept)
        return kept is not None

    def _why_blocked(self, job: QueuedJob, holdings: list[Holding]) -> Reason:
        """What the job waits for, and what keeps it from each card that fits."""
        if short := placement.lacking(job.need, self.host, holdings):
            return Reason(ReasonCode.QUEUED, f"it waits for {short} that other jobs hold")
        others = [holding for holding in reversed(holdings) if holding.turn.job != job.number]
        holders = {uuid: holding.turn.job for holding in others for uuid in holding.uuids}
        code = ReasonCode.QUEUED
        causes: Counter[str] = Counter()
        for uuid in placement.uuids_of(job.need.cards):
            if uuid in self.cards.contended:
                cause = "held by another gpulane queue"
            elif uuid in holders:
                is_running = any(each.number == holders[uuid] for each in self._busy.values())
                cause = f"{'held by' if is_running else 'kept for'} job {holders[uuid]}"
            elif fault := self.cards.unusable.get(uuid):
                cause = f"unusable: {fault.text}"
                if fault.code is ReasonCode.GPUS_IN_USE:
                    code = fault.code
            else:
                cause = "free"
            causes[cause] += 1
        told = "; ".join(f"{count} {cause}" for cause, count in causes.items())
        wanted = describe_request(job.run.job.gpus)
        return Reason(code, f"it waits for {wanted}. Of those that fit: {told}")


def _remove_containers(running: Running) -> None:
    """Remove an attempt's containers, as its launcher would have if it had not been killed."""
    script = 'for runtime in docker podman; do "$runtime" rm --force "$@"; done >/dev/null 2>&1'
    name = f"gpulane-{running.mark}"
    names = [f"{name}-{rank}" for rank in running.record.nodes] or [name]
    os.posix_spawn("/bin/sh", ["sh", "-c", script, "sh", *names], os.environ)
