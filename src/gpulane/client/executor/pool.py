"""The calls that wait and the workers that take them: how many there are, and who gets which."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from gpulane.client.executor.far.wire import END, Letter
from gpulane.client.executor.jobs import WorkerJobs
from gpulane.client.executor.links import (
    NoRelay,
    RelayLink,
    SocketHub,
    WorkerSocket,
    line_to_folder,
)
from gpulane.client.executor.outcomes import PendingCall
from gpulane.client.executor.workers import PoolWorker
from gpulane.errors import Refused

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

_FAILED_STARTS = 3  # in a row, after which no more are tried
_HELD_BYTES = 256 << 20  # of arguments, beyond which large ones wait on disk
_LARGE_BYTES = 1 << 20


class WorkerPool:
    """Any thread may use it. No future is settled under its lock, since callbacks may submit."""

    def __init__(self, jobs: WorkerJobs, most: int, *, call_s: float | None) -> None:
        self.jobs, self.most, self.idle_s, self.call_s = jobs, most, jobs.orders["idle"], call_s
        self.lock = threading.RLock()
        self.submitting = threading.Lock()  # one job at a time, so that each can still be spared
        self.is_closing = self.is_aborted = False
        self.closed = threading.Event()
        self.hub: SocketHub | RelayLink | None = None
        self._waiting: deque[PendingCall] = deque()
        self._workers: dict[int, PoolWorker] = {}  # by slot, until their jobs have ended
        self._starting: set[PoolWorker] = set()
        self._serving: set[PoolWorker] = set()
        self._idle: list[PoolWorker] = []  # the latest first takes a call, so that others can end
        self._slots = count(1)
        self._failures, self.has_served = 0, False
        self.has_told_of_wait = False
        self.silent_since: float | None = None  # when the target stopped answering submissions
        self._held_bytes = 0
        self._shelf: TemporaryDirectory[str] | None = None
        self._ending = 0  # workers that are still closing the hub
        self._is_finishing = False

    # For the Executor.

    def add(self, call: PendingCall) -> None:
        self._hold(call)
        with self.lock:
            if self.is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(call)
            self._staff()

    def close(self, *, cancels: bool = False, aborts: bool = False) -> None:
        """Take no more calls. With `aborts`, those that run are ended too."""
        with self.lock:
            self.is_closing, self.is_aborted = True, self.is_aborted or aborts
            dropped = [c for c in self._waiting if aborts or (cancels and not c.future.running())]
            if dropped:
                self._waiting = deque(c for c in self._waiting if not aborts and c.future.running())
            workers = list(self._workers.values())
            self._rouse_all()
        for call in dropped:
            call.future.cancel()
        self._fail(dropped, Refused("the Executor was interrupted"))
        for worker in workers if aborts else ():
            worker.cancel()
        self._finish_if_done()

    # For the workers.

    def is_needed(self) -> bool:
        """Whether any call waits."""
        with self.lock:
            while self._waiting and self._waiting[0].future.cancelled():
                self._waiting.popleft().future.set_running_or_notify_cancel()
            return bool(self._waiting)

    def is_stalled(self) -> bool:
        """Whether calls wait, and no worker runs."""
        with self.lock:
            return self.is_needed() and not self._serving

    def is_surplus(self, worker: PoolWorker) -> bool:
        """Whether the other workers suffice. If so, this one, which has no job yet, is dropped."""
        with self.lock:
            if self.is_needed() and len(self._waiting) >= len(self._starting) + len(self._idle):
                return False
            self._starting.discard(worker)
            return True

    def folder(self) -> str:
        """The folder that the workers share, which is opened first. Call it while `submitting`."""
        jobs = self.jobs
        if not self.hub and jobs.way in ("socket", "shared"):
            assert jobs.common
            transport, path = jobs.common[0], f"{jobs.common[1]}/executors/{os.urandom(8).hex()}"
            if jobs.way == "socket":
                self.hub = SocketHub(path, jobs.kit, self.deliver)
                return path
            try:
                self.hub = RelayLink(
                    lambda: (line_to_folder(transport, path, jobs.orders["patience"]), b""),
                    jobs.kit,
                    self.deliver,
                )
                self.hub.settle()
            except NoRelay as error:
                raise Refused(
                    f"calls can't be passed to workers through {transport.place}: {error.message}",
                    fix="That takes room in the target's spool, and any Python 3.6 or later "
                    "there, which the target's 'setup' can put on PATH.",
                ) from None
        return self.hub.folder if self.hub else ""

    def deliver(self, letter: Letter, link: WorkerSocket | None = None) -> None:
        if worker := self._workers.get(letter.worker >> 32):
            worker.hear(letter, link)
        elif link:
            link.close()
        elif isinstance(hub := self.hub, RelayLink):  # its submission seemed to fail
            hub.send(Letter(END, letter.worker, letter.number + 1))

    def has_begun(self, worker: PoolWorker) -> None:
        with self.lock:
            self._failures, self.has_served = 0, True
            self._starting.discard(worker)
            self._serving.add(worker)
            self._idle.append(worker)
            self._staff()

    def is_free(self, worker: PoolWorker) -> None:
        """Called before a future is settled, so that its owner's next call starts no new worker."""
        with self.lock:
            self._idle.append(worker)

    def take(self, worker: PoolWorker, patience_s: float) -> PendingCall | None:
        """The next call, now running. None once the worker is to end, for whatever reason."""
        deadline = time.monotonic() + patience_s
        with self.lock:
            while worker.is_fit():
                while self._waiting:
                    future = (call := self._waiting.popleft()).future
                    if future.running() or future.set_running_or_notify_cancel():
                        if worker in self._idle:
                            self._idle.remove(worker)
                        if self.is_closing and not self._waiting:
                            self._rouse_all()
                        self._staff()
                        return call
                if self.is_closing or (left_s := deadline - time.monotonic()) <= 0:
                    break
                worker.roused.wait(min(left_s, threading.TIMEOUT_MAX))
            self.leave(worker)
            return None

    def put_back(self, call: PendingCall) -> None:
        """For a call that surely has not begun."""
        with self.lock:
            if not self.is_aborted:
                self._waiting.appendleft(call)
                self._staff()
                return
        call.future.set_exception(Refused("the Executor was interrupted"))

    def leave(self, worker: PoolWorker, error: BaseException | None = None) -> None:
        """Give the worker no more calls. `error` is why it could not start."""
        doomed: list[PendingCall] = []
        with self.lock:
            if worker in self._serving:
                self._serving.remove(worker)
                self._failures = min(self._failures, _FAILED_STARTS - 1)
            if worker in self._idle:
                self._idle.remove(worker)
            was_starting = worker in self._starting
            self._starting.discard(worker)
            if error and was_starting:
                self._failures += 1
                is_another_queued = any(each.job for each in self._starting)
                is_last = self._failures >= _FAILED_STARTS or not (
                    self.has_served or is_another_queued
                )
                # A site that refuses a further job still runs those that it has taken.
                if is_last and not (self._serving or (is_another_queued and not worker.job)):
                    doomed = self._give_up()
                elif is_last:
                    self.jobs.notify(f"warning: fewer workers run than were wanted: {error}")
            self._staff()
        if error:
            self._fail(doomed, error)

    def fail_waiting(self, error: BaseException) -> None:
        with self.lock:
            doomed = self._give_up()
        self._fail(doomed, error)

    def has_ended(self, worker: PoolWorker) -> None:
        with self.lock:
            del self._workers[worker.slot]
            unused = self.hub if isinstance(self.hub, RelayLink) and not self._workers else None
            self.hub = None if unused else self.hub
            self._ending += 1
        if unused:  # so that an Executor at rest keeps nothing running on a login host
            unused.close()
        with self.lock:
            self._ending -= 1
        self._finish_if_done()

    def _staff(self) -> None:
        """Wake idle workers for the calls that wait, and start more if those are too few."""
        for worker in self._idle[: -len(self._waiting) - 1 : -1]:
            worker.roused.notify()
        is_trusted = self._failures < (_FAILED_STARTS if self.has_served else 1)
        while (
            len(self._starting) + len(self._serving) < self.most
            and len(self._waiting) > len(self._starting) + len(self._idle)
            and (is_trusted or not (self._starting or self._serving))
        ):
            worker = PoolWorker(self, next(self._slots))
            try:
                worker.thread.start()
            except RuntimeError as error:  # Python 3.12.0 to 3.12.2, as the program ends
                self.jobs.notify(f"warning: no further worker can start: {error}")
                return
            self._workers[worker.slot] = worker
            self._starting.add(worker)

    def _give_up(self) -> list[PendingCall]:
        """Take out all calls that wait. A later one begins afresh."""
        doomed, self._waiting, self._failures = list(self._waiting), deque(), 0
        self._rouse_all()
        return doomed

    def _rouse_all(self) -> None:
        for worker in self._workers.values():
            worker.roused.notify()

    def _fail(self, calls: list[PendingCall], error: BaseException) -> None:
        for call in calls:
            if call.future.running() or call.future.set_running_or_notify_cancel():
                call.future.set_exception(error)

    def _hold(self, call: PendingCall) -> None:
        """Keep a call's arguments until it has ended: in memory, or on disk if there are many."""
        if (size := len(call.arguments)) < _LARGE_BYTES:
            return
        with self.lock:
            if self._held_bytes + size <= _HELD_BYTES or not self._held_bytes:
                self._held_bytes += size
                call.future.add_done_callback(lambda _: self._release(size))
                return
            from tempfile import TemporaryDirectory, mkstemp

            self._shelf = self._shelf or TemporaryDirectory(prefix="gpulane-calls-")
        descriptor, path = mkstemp(dir=self._shelf.name)
        with open(descriptor, "wb") as file:
            file.write(call.arguments)  # type: ignore[arg-type]
        call.arguments = path
        call.future.add_done_callback(lambda _: os.unlink(path))

    def _release(self, size: int) -> None:
        with self.lock:
            self._held_bytes -= size

    def _finish_if_done(self) -> None:
        with self.lock:
            if not self.is_closing or self._workers or self._ending or self._is_finishing:
                return
            self._is_finishing = True
        try:
            if self.hub:
                self.hub.close()
            if self._shelf:
                with suppress(OSError):
                    self._shelf.cleanup()
            self.jobs.close()
        finally:
            self.closed.set()
