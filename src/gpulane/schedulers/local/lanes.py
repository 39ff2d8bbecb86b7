"""Lanes: launchers that each run one job's tasks in turn, on the same GPUs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from gpulane.schedulers.local import processes

Purpose = tuple[str, tuple[str, ...]]  # a round's key, and the UUIDs of the cards


class Lane(Struct):
    """One launcher, which reads a line for each attempt that it is to run."""

    name: int  # its last argument, by which a later queue finds it
    purpose: Purpose
    process: subprocess.Popen[bytes] | None = None
    orders: int | None = None  # the descriptor of its input

    @property
    def pid(self) -> int:
        """0 until it has started."""
        return self.process.pid if self.process else 0


class Lanes:
    """The queue's lanes. All report their attempts' ends on the one pipe `reports`."""

    def __init__(self) -> None:
        self.reports, self._reporting = os.pipe()
        os.set_blocking(self.reports, False)
        self._children: dict[int, Lane] = {}
        self.others: set[int] = set()  # the queue's further children, which no task has left
        self._idle: dict[Purpose, list[Lane]] = {}

    def take(self, purpose: Purpose, name: int) -> Lane:
        """An idle lane, or else one of this name that is yet to start."""
        idle = self._idle.get(purpose)
        return idle.pop() if idle else Lane(name, purpose)

    def start(
        self,
        lane: Lane,
        argv: Sequence[str],
        environment: Mapping[bytes, bytes],
        locks: Sequence[int],
    ) -> None:
        """Start the lane in a session of its own. It inherits the locks, to outlive the queue."""
        reader, lane.orders = os.pipe()
        try:
            # Not posix_spawn: conda's builds of Python can't start a session with it.
            lane.process = subprocess.Popen(
                [*argv, str(lane.name)],
                stdin=reader,
                stdout=self._reporting,
                env=environment,
                pass_fds=locks,
                start_new_session=True,
            )
        except OSError:
            _dismiss(lane)
            raise
        finally:
            os.close(reader)
        self._children[lane.pid] = lane

    def order(self, lane: Lane, position: int, attempt: int, mark: int) -> None:
        """Tell the lane to run an attempt."""
        assert lane.orders is not None
        with suppress(BrokenPipeError):  # `ended` will tell
            os.write(lane.orders, b"%d %d %d\n" % (position, attempt, mark))

    def ended(self) -> Iterator[tuple[int, int | None]]:
        """The process id and exit code of each lane whose attempt has ended. None: it has gone."""
        gone = []
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                gone.append(pid)
                self.others.discard(pid)
        with suppress(BlockingIOError):
            for line in os.read(self.reports, 1 << 20).splitlines():
                pid, code = map(int, line.split())
                idle = self._children[pid]
                self._idle.setdefault(idle.purpose, []).append(idle)
                yield pid, code
        for pid in gone:
            if (lane := self._children.pop(pid, None)) and lane.process:
                lane.process.returncode = 0  # or Popen would later wait for another with its id
                _dismiss(lane)
                with suppress(ValueError):
                    self._idle.get(lane.purpose, []).remove(lane)
                yield pid, None

    def dismiss_idle(self) -> None:
        for idle in self._idle.values():
            for lane in idle:
                _dismiss(lane)
        self._idle.clear()

    def have_left_orphans(self) -> bool:
        """Whether some task has left processes behind."""
        return processes.has_orphans(self._children, self.others)


def _dismiss(lane: Lane) -> None:
    """Close the lane's input, at whose end it exits."""
    if lane.orders is not None:
        os.close(lane.orders)
        lane.orders = None
