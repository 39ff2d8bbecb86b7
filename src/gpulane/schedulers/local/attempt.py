"""A task that is running: its launcher and its end."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from gpulane.job.reason import ReasonCode
from gpulane.job.task import Task, joined
from gpulane.launch.record import RecordedAttempt
from gpulane.launch.script import KILL_DELAY_S
from gpulane.schedulers.local import processes
from gpulane.schedulers.local.placement import Holding


class Running:
    """One attempt, from its claim until nothing of it runs."""

    def __init__(self, position: int, record: RecordedAttempt, mark: int, holding: Holding) -> None:
        self.position = position  # of its task, among those of the round
        self.record = record
        self.mark = mark  # which all of its processes bear
        self.holding = holding
        self.lane_name = mark
        self.pid: int | None = None  # of its lane
        self.is_child = False  # false when an earlier queue started it, or its launcher is gone
        self.has_locks = False  # this queue claimed its cards, and must release them
        self.ended_unseen = False  # while no queue was running
        self.met_full_disk = False
        self.may_have_been_retried = False  # just before the machine went down
        self.ordered = time.monotonic()  # when its lane was told to start it
        self.kill_at: float | None = None  # set once it is cancelled
        self.told: Task | None = None  # as the store last heard of its use and its nodes

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.ordered

    def is_alive(self) -> bool:
        """Whether its launcher, or else its command, still runs. For one that is no child."""
        if self.record.exit_code is not None:
            return False
        if self.pid and processes.is_launcher(self.pid, self.lane_name):
            return True
        self.pid = None
        return bool(processes.marked(self.mark))

    def cancel(self) -> None:
        """Send SIGTERM on the first call, and SIGKILL on calls after `kill_at`."""
        if self.kill_at is None:
            self.kill_at = time.monotonic() + KILL_DELAY_S
            if self.pid and (self.is_child or processes.is_launcher(self.pid, self.lane_name)):
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGTERM)
            processes.signal_marked(self.mark, signal.SIGTERM, spared=self.pid)
        elif time.monotonic() >= self.kill_at:
            processes.kill_marked(self.mark, spared=self.pid)  # a lane may bear the mark too

    def end_leftovers(self) -> None:
        """Kill what its command left running, and its clock and its sampler."""
        processes.kill_marked(self.mark)
        processes.kill_marked(self.mark + 1)

    def outcome(self) -> Task:
        """The task, now that nothing of it runs."""
        task = self.record.as_task()
        task.ended = None if self.ended_unseen else time.time()
        if self.kill_at is not None:
            task.state, task.exit_code = "cancelled", None
            task.reason, task.reason_code = None, ReasonCode.CANCELLED
        elif not task.has_ended:
            task.state, task.reason_code = "lost", ReasonCode.VANISHED
            task.reason = (
                "its launcher was killed or the machine restarted, so no exit code was recorded"
            )
        if self.met_full_disk:
            cut = "the disk was full while it ran, so its log and its files may be incomplete"
            task.reason = joined(task.reason, cut)
            task.reason_code = task.reason_code or ReasonCode.FILES
        return task
