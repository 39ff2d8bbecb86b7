"""One worker as its client sees it, from its job's submission to that job's end."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from math import inf
from typing import TYPE_CHECKING

from gpulane.client.executor.far import wire
from gpulane.client.executor.far.wire import Letter
from gpulane.client.executor.jobs import NO_PYTHON, OTHER_PYTHON, OWN_FOLDER
from gpulane.client.executor.links import NoRelay, RelayLink, WorkerSocket, relay_words
from gpulane.client.executor.outcomes import PendingCall, WorkerFailed
from gpulane.client.reports import JobStatus
from gpulane.errors import GpulaneError, Refused, Unreachable

if TYPE_CHECKING:
    from gpulane.client.executor.pool import WorkerPool
    from gpulane.transport.line import ScriptLine

_LOOK_S = 1
_QUIET_S = 20  # in the queue, before the user is told
_END_PATIENCE_S = 60
_WARM_UP_S = 120  # for imports and a model, which would be in vain if no further call followed
_FALSE_STARTS = 3
_REFUSALS = 3  # of the way into a running task, before it counts as closed


def serving_s(left_s: float, call_s: float | None) -> float:
    """For how long a worker takes further calls, if it comes up with `left_s` of its time left."""
    if call_s:
        return left_s - call_s
    return max(left_s / 10, min(left_s / 2, _WARM_UP_S))


class PoolWorker:
    """A thread that starts the worker and hands it calls, and another that watches its job."""

    def __init__(self, pool: WorkerPool, slot: int) -> None:
        self._pool, self._jobs, self.slot = pool, pool.jobs, slot
        self.roused = threading.Condition(pool.lock)
        self.thread = threading.Thread(target=self._run, name="gpulane executor", daemon=True)
        self.job = ""
        self._way = pool.jobs.way
        self._status: JobStatus | None = None
        self._is_over = False  # its job has ended or gone back to the queue
        self._is_watched = False
        self._is_spared = False  # it was cancelled before it was needed
        self._link: WorkerSocket | RelayLink | None = None
        self._borrowed = ExitStack()  # the target whose connection carries its line
        self._refusal = ""  # of the way in
        self._inbox: deque[Letter] = deque()
        self._id = self._number = 0
        self._last_taken: int | None = None  # once it has said that it is leaving
        self._fit_until = self._gone_by = inf
        self._surroundings = b""

    def hear(self, letter: Letter, link: WorkerSocket | None = None) -> None:
        with self.roused:
            if not self._id:
                self._id, self._link = letter.worker, link or self._link
            if letter.worker != self._id:  # the scheduler has started the job again
                self._is_over = True
            elif letter.kind == wire.LEAVING:
                self._last_taken = letter.number
                self._gone_by = time.monotonic() + _END_PATIENCE_S
            else:
                self._inbox.append(letter)
            self.roused.notify()

    def is_fit(self) -> bool:
        """Whether it can take a call."""
        is_young = not self._number or time.monotonic() < self._fit_until
        if self._way == "own" and isinstance(self._link, RelayLink) and self._link.broken_at:
            return False  # it may have died, which would leave a call's fate unknown
        return is_young and not self._is_over and self._last_taken is None

    def cancel(self) -> None:
        if self.job:
            self._jobs.cancel(self.job)

    def _run(self) -> None:
        pool = self._pool
        with pool.lock:  # until the pool has counted it
            pass
        try:
            if self._way == "once":
                self._run_one_call()
            elif self._start():
                self._serve()
        except BaseException as error:
            if "interpreter shutdown" in str(error):
                self._jobs.notify(f"warning: no further worker can start: {error}")
            pool.leave(self, error)
            self.cancel()
        finally:
            try:
                pool.leave(self)
                self._wind_up()
            finally:
                pool.has_ended(self)

    # Starting.

    def _submit(self, folder: str) -> None:
        self.job = self._jobs.submit(self._way, self.slot, folder)
        self._is_watched = True
        threading.Thread(target=self._watch, name="gpulane executor", daemon=True).start()
        if self._pool.is_aborted:
            self.cancel()

    def _watch(self) -> None:
        with suppress(GpulaneError):
            while True:
                with suppress(Unreachable):
                    self._note(self._jobs.client.wait(self.job, on_status=self._note))
                    break
        self._jobs.has_ended(self.job)
        with self.roused:
            self._is_over, self._is_watched = True, False
            self.roused.notify()

    def _note(self, status: JobStatus) -> None:
        with self.roused:
            before, self._status = self._status, status
            if self._id and before and (before.state, status.state) == ("running", "pending"):
                self._is_over = True
            if not before or before.state != status.state:
                self.roused.notify()

    def _start(self) -> bool:
        """Whether the worker has come up. Raises if it can't."""
        pool, refusals = self._pool, 0
        with pool.submitting:
            if pool.is_surplus(self):
                return False
            try:
                folder = pool.folder()
                self._link = pool.hub if isinstance(pool.hub, RelayLink) else None
                self._submit(folder)
            except Unreachable:
                pool.silent_since = pool.silent_since or time.monotonic()
                silent_s = time.monotonic() - pool.silent_since
                if not pool.has_served or silent_s > self._jobs.orders["patience"]:
                    raise
                time.sleep(wire.BEAT_S)
                return False  # another tries, since this one's job may exist
            pool.silent_since = None
        began = needed_at = time.monotonic()
        while not self._id:
            if self._way == "own" and not self._link and self._is_running():
                refusals += self._enter()
                if refusals >= _REFUSALS:
                    return self._do_without_way_in()
            with self.roused:
                if self._id or self._is_over:
                    break
                if pool.is_needed():
                    needed_at = time.monotonic()
                elif pool.is_closing or time.monotonic() - needed_at > pool.idle_s:
                    self._is_spared = True
                    pool.leave(self)
                    break
                self.roused.wait(_LOOK_S)
            if time.monotonic() - began > _QUIET_S and pool.is_stalled():
                self._tell_of_wait()
        if self._is_spared:
            self.cancel()
            return False
        if self._is_over:
            what = f"a worker on {self._jobs.on.name} ended as it started (job {self.job})"
            raise self._jobs.failure(self.job, what, self._status)
        return True

    def _tell_of_wait(self) -> None:
        if (
            (status := self._status)
            and status.state == "pending"
            and not self._pool.has_told_of_wait
        ):
            self._pool.has_told_of_wait = True
            why = f": {status.reason}" if status.reason else ""
            self._jobs.notify(f"calls wait for job {self.job}, which is pending{why}")

    def _is_running(self) -> bool:
        return self._status is not None and self._status.state == "running"

    def _enter(self) -> bool:
        """Try to start a relay beside the task. Says whether the target refused the way in."""
        from gpulane.client.visit import HasEnded, NotRunning

        try:
            self._link = RelayLink(self._connect, self._jobs.kit, self.hear)
        except (NotRunning, HasEnded, NoRelay, Unreachable):
            return False
        except Refused as error:
            self._refusal = error.message
            return True
        return False

    def _connect(self) -> tuple[ScriptLine, bytes]:
        from gpulane.client.visit import TaskVisit, running_task
        from gpulane.launch.guest import Guest

        jobs, guest = self._jobs, Guest(task=0)
        before, after = relay_words(jobs.orders["patience"], is_near=False)
        command = jobs.python_line(before, jobs.own_folder("own"), after)
        self._borrowed.close()
        with ExitStack() as borrowed:
            context = borrowed.enter_context(jobs.context())
            stored = context.store.find(self.job)
            script = guest.command(context.store.run(stored), command)
            visit = TaskVisit(context, stored, running_task(context, stored, 0), guest, script)
            self._borrowed = borrowed.pop_all()
        return visit.line, visit.unread[visit.line.output]

    def _do_without_way_in(self) -> bool:
        jobs = self._jobs
        if (status := jobs.client.status(self.job)).has_ended:
            what = f"a worker on {jobs.on.name} ended as it started (job {self.job})"
            raise jobs.failure(self.job, what, status)
        with self.roused:
            if jobs.way != "once" and self._pool.has_served:  # the way is open to other workers
                raise Refused(self._refusal)
            if jobs.way != "once":
                jobs.notify(f"each call will be a job of its own, since {self._refusal}")
            jobs.way, self._is_spared = "once", True
        self.cancel()
        return False

    # Serving.

    def _serve(self) -> None:
        pool, began = self._pool, time.monotonic()
        if usable_s := self._jobs.usable_s(self.job):
            age_s = float(self._inbox[0].body)
            self._fit_until = began + serving_s(usable_s - age_s, pool.call_s)
        pool.has_begun(self)
        while call := pool.take(self, pool.idle_s):
            try:
                self._hand_over(call)
            except Exception as error:
                call.future.set_exception(error)
                raise
            del call
        assert self._link
        self._link.send(Letter(wire.END, self._id, self._number + 1))
        is_old = time.monotonic() >= self._fit_until
        if is_old and self._number > 1 and not pool.call_s and pool.is_needed():
            self._jobs.notify(
                "a worker has made way for a new job, since a call may need nearly all of a job's "
                "time. If calls are shorter, give time= and call_time=, and workers serve longer"
            )

    def _hand_over(self, call: PendingCall) -> None:
        """Have the call run, and settle its future. One that surely never began waits again."""
        assert self._link
        self._number += 1
        openings = self._link.openings if isinstance(self._link, RelayLink) else 0
        self._link.send(Letter(wire.CALL, self._id, self._number, call.body(self._surroundings)))
        self._surroundings = call.surroundings
        if isinstance(self._link, WorkerSocket):
            answer, may_have_begun = self._answer_on_socket(self._link)
        else:
            answer, may_have_begun = self._answer_through_relay(self._link, openings)
        failed = f"the call failed in job {self.job}"
        if answer and answer.kind == wire.RESULT:
            self._pool.is_free(self)
            call.settle(answer.body, self.job)
        elif answer:
            self._surroundings = b""
            error = self._jobs.failure(self.job, f"{failed}: {answer.body.decode()}")
            self._pool.is_free(self)
            call.future.set_exception(error)
        else:
            self._last_taken = self._number
            self._pool.leave(self)
            call.false_starts += 1
            if may_have_begun or call.false_starts >= _FALSE_STARTS:
                with self.roused:
                    self.roused.wait_for(lambda: self._is_over, _END_PATIENCE_S)
                what = f"the worker of job {self.job} ended during the call"
                call.future.set_exception(self._jobs.failure(self.job, what, self._status))
            else:
                self._pool.put_back(call)

    def _is_left_untaken(self) -> bool:
        return self._last_taken is not None and self._last_taken < self._number

    def _answer_on_socket(self, link: WorkerSocket) -> tuple[Letter | None, bool]:
        """The answer if one comes, and whether the call may have begun."""
        while (letter := link.receive()) and letter.kind == wire.LEAVING:
            self._last_taken = letter.number
        return letter, not (link.has_unread or self._is_left_untaken())

    def _answer_through_relay(self, link: RelayLink, openings: int) -> tuple[Letter | None, bool]:
        """As `_answer_on_socket`. Raises WorkerFailed once the worker must have given up.

        `openings` is the link's count from before the call was sent.
        """
        has_begun = is_settled = False
        try:
            while not self._is_left_untaken():
                with self.roused:
                    while self._inbox:
                        if (letter := self._inbox.popleft()).number == self._number:
                            if letter.kind != wire.BEGAN:
                                return letter, True
                            has_begun = True
                            link.is_answered(self._id)
                    if is_settled:  # in an outage the folder may have gone, with word of the call
                        return None, has_begun or link.openings != openings
                    if self._is_over and (self._way == "own" or self._pool.is_aborted):
                        return None, True  # its folder has gone with it
                    if time.monotonic() > self._gone_by:
                        self._is_over = True  # a job that is queued again may never be seen to end
                    if (link.broken_at or not self._is_over) and not self._is_left_untaken():
                        self.roused.wait(_LOOK_S)
                is_settled = self._is_over and self._way != "own" and link.settle()
                self._check_line(link)
            return None, False
        finally:
            link.is_answered(self._id)

    def _check_line(self, link: RelayLink) -> None:
        patience_s, broken_at = self._jobs.orders["patience"], link.broken_at
        if broken_at and time.monotonic() - broken_at > patience_s:
            error = WorkerFailed(
                f"job {self.job} was out of reach for {patience_s:g} seconds, so its worker has "
                f"ended the call: {link.trouble}",
                fix="A longer client_timeout rides out longer outages.",
            )
            error.job = self.job
            raise error

    # Where there is no way to a running worker.

    def _run_one_call(self) -> None:
        from tempfile import TemporaryDirectory

        pool, jobs = self._pool, self._jobs
        with pool.submitting:
            pool.has_begun(self)
            if not (call := pool.take(self, 0)):
                return
            try:
                with TemporaryDirectory() as scratch:
                    folder = wire.make_private(path := f"{scratch}/{OWN_FOLDER}")
                    folder.put("kit", jobs.kit)
                    folder.put("call", call.body())
                    os.close(folder.descriptor)
                    self._submit(path)
            except Exception as error:
                refusal = error
        if not self.job:
            call.future.set_exception(refusal)
            return
        with self.roused:
            self.roused.wait_for(lambda: not self._is_watched)
        pool.leave(self)
        try:
            outcome = jobs.take_outcome(self.job)
        except GpulaneError:
            what = f"job {self.job} brought back no result of its call"
            failure = jobs.failure(self.job, what, self._status)
            call.future.set_exception(failure)
            if self._status and self._status.exit_code in (OTHER_PYTHON, NO_PYTHON):
                pool.fail_waiting(failure)
            return
        call.settle(outcome, self.job)

    # Ending.

    def _wind_up(self) -> None:
        """Wait for the job's end, which brings back any outputs."""
        if self._is_over and self._is_watched:
            self.cancel()
        if isinstance(self._link, WorkerSocket):
            self._link.close()
        is_out_of_reach = isinstance(self._link, RelayLink) and self._link.broken_at
        patience_s = None if self._jobs.job.outputs else _END_PATIENCE_S
        if is_out_of_reach and self._way == "shared":
            patience_s = _LOOK_S
        with self.roused:
            self.roused.wait_for(lambda: not self._is_watched, patience_s)
        if isinstance(self._link, RelayLink):
            self._link.is_answered(self._id)
            if self._way == "own":
                self._link.close(removes=False)
        self._borrowed.close()
        if self._is_watched:
            self.cancel()
        elif self._is_spared and self._status and self._status.has_ended:
            self._jobs.forget_if_blank(self._status)
