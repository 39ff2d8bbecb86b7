"""The Executor itself."""

from __future__ import annotations

import concurrent.futures
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from gpulane.client.context import On
from gpulane.client.executor.far import calls
from gpulane.client.executor.jobs import WorkerJobs
from gpulane.client.executor.outcomes import PendingCall
from gpulane.client.executor.pool import WorkerPool
from gpulane.errors import BadInput
from gpulane.job.units import seconds_of

P = ParamSpec("P")
T = TypeVar("T")
_LEAST_CLIENT_TIMEOUT_S = 6
_ABORT_PATIENCE_S = 10
_pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


class _Mapped:
    """The function of a `map`, which is pickled once."""

    def __init__(self, function: object) -> None:
        self.function, self.pickled = function, b""


class Executor(concurrent.futures.Executor):
    """Runs calls on workers, which are jobs with these `keys` on the target `on`.

    Workers start on demand, up to `max_workers`, and end after `idle_timeout` without a call or
    `client_timeout` without word from this program. Each runs its calls in one process, which is
    replaced after `max_tasks_per_child` of them. With `time`, a worker on a cluster takes calls
    while `call_time` is left, which by default is nearly all of it.
    """

    def __init__(
        self,
        on: On = None,
        *,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        idle_timeout: float | str = 30,
        client_timeout: float | str = 120,
        call_time: float | str | None = None,
        simulate: str | None = None,
        force: bool = False,
        **keys: object,
    ) -> None:
        if isinstance(on, int):  # the place of max_workers in the standard executors
            raise TypeError(f"the first argument is a target. Did you mean max_workers={on}?")
        counts = {"max_workers": max_workers, "max_tasks_per_child": max_tasks_per_child}
        for name, count in counts.items():
            if count is not None and not isinstance(count, int):
                raise TypeError(f"{name} must be an integer")
            if count is not None and count < 1:
                raise ValueError(f"{name} must be greater than 0")
        idle_s, patience_s = seconds_of(idle_timeout), seconds_of(client_timeout)
        call_s = None if call_time is None else seconds_of(call_time)
        if patience_s < _LEAST_CLIENT_TIMEOUT_S:
            raise BadInput(f"client_timeout must be at least {_LEAST_CLIENT_TIMEOUT_S} seconds")
        jobs = WorkerJobs(on, keys, simulate=simulate, force=force)
        jobs.orders = {"calls": max_tasks_per_child, "patience": patience_s, "idle": idle_s}
        if call_s and call_s > (jobs.job.time_s or 0):
            jobs.close()
            raise BadInput("call_time needs a 'time' that is at least as long")
        # Under the name that other executors have, and that Dask reads.
        self._max_workers = max_workers or jobs.usual_workers()
        self._pool = WorkerPool(jobs, self._max_workers, call_s=call_s)
        self._pid, self._function = os.getpid(), b""
        _pools.add(self._pool)
        self._finalizer = weakref.finalize(self, _close_if_own, self._pool, self._pid)
        self._finalizer.atexit = False

    @property
    def max_workers(self) -> int:
        return self._max_workers

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn(*args, **kwargs)`. All three are pickled now, as they are."""
        if self._pool.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("an Executor can't be used in a forked process")
        call = PendingCall((fn, args, kwargs), is_chunk=isinstance(fn, _Mapped))
        try:
            if isinstance(fn, _Mapped):
                call.function = fn.pickled = fn.pickled or calls.dumps(fn.function)
            else:
                pickled, last = calls.dumps(fn), self._function
                call.function = self._function = last if pickled == last else pickled
            call.arguments = calls.dumps((args[0] if isinstance(fn, _Mapped) else [args], kwargs))
        except Exception as error:
            call.future.set_exception(error)
            return call.future
        with self._pool.lock:
            call.surroundings = self._pool.jobs.surroundings.packed()
        self._pool.add(call)
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As the standard `map`. A worker takes `chunksize` items at a time."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(rows, chunksize)), [])
        mapped: Any = _Mapped(fn)
        return _values(super().map(mapped, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the workers once they are done. Ctrl-C ends them at once."""
        if os.getpid() == self._pid:
            self._pool.close(cancels=cancel_futures)
            if wait and threading.current_thread().name != "gpulane executor":
                _await_end(self._pool)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            _abort(self._pool)
        else:
            self.shutdown()


def _values(chunks: Any) -> Iterator[Any]:
    with closing(chunks):
        for values, error in chunks:
            yield from values
            if error is not None:
                raise error


def _await_end(pool: WorkerPool) -> None:
    try:
        pool.closed.wait()
    except KeyboardInterrupt:
        _abort(pool)
        raise


def _abort(pool: WorkerPool) -> None:
    pool.close(aborts=True)
    pool.closed.wait(_ABORT_PATIENCE_S)


def _close_if_own(pool: WorkerPool, pid: int) -> None:
    if os.getpid() == pid:
        pool.close()


def _at_exit() -> None:
    """Wait for the calls, as the standard executors do, unless Ctrl-C has ended the program."""
    for pool in list(_pools):
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            _abort(pool)
        else:
            pool.close()
            _await_end(pool)


def _in_forked_child() -> None:
    for pool in _pools:
        pool.jobs.release_guard()
    _pools.clear()


threading._register_atexit(_at_exit)  # type: ignore[attr-defined]  # while threads can still start
os.register_at_fork(after_in_child=_in_forked_child)
