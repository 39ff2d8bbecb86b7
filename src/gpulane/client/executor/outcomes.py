"""A call from `submit` to its future's result."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from gpulane.client.executor.far import calls
from gpulane.errors import GpulaneError


class WorkerFailed(GpulaneError):
    """A call's worker died under it, or none could be started. `job` is that worker's id."""

    job: str | None = None


class RemoteError(GpulaneError):
    """Stands for an exception of a call that can't be pickled there, or unpickled here."""


class RemoteTraceback(Exception):
    """The cause of a call's exception: its traceback in the worker, as text."""


class PendingCall:
    """One call, or one chunk of `map`, whose future then gives the values and any exception."""

    def __init__(self, originals: object, *, is_chunk: bool) -> None:
        self.future: Future[Any] = Future()
        self.surroundings = self.function = b""
        self.arguments: bytes | str = b""  # or the file that holds them
        self.false_starts = 0  # workers that ended before they began it
        self._originals = originals  # keeps their classes alive, for the result
        self._is_chunk = is_chunk

    def body(self, known: bytes = b"") -> bytes:
        """For a worker that has the surroundings `known`."""
        if isinstance(arguments := self.arguments, str):
            with open(arguments, "rb") as file:
                arguments = file.read()
        news = b"" if self.surroundings is known else self.surroundings
        return calls.joined(news, self.function, arguments)

    def settle(self, outcome: bytes, job: str) -> None:
        try:
            values, failure = calls.loads(outcome)
        except BaseException as error:
            unread = RemoteError(f"the result from job {job} can't be unpickled here: {error!r}")
            unread.__cause__ = error
            self.future.set_exception(unread)
            return
        raised = _exception(job, *failure) if failure else None
        if self._is_chunk:
            self.future.set_result((values, raised))
        elif raised is not None:
            self.future.set_exception(raised)
        else:
            self.future.set_result(values[0])


def _exception(job: str, pickled: bytes, line: str, traceback: str) -> BaseException:
    try:
        error = calls.loads(pickled)
    except BaseException:
        error = None
    if not isinstance(error, BaseException):
        error = RemoteError(line)
    # Not by assignment, which a frozen dataclass refuses.
    cause = RemoteTraceback(f"in job {job}\n{traceback.rstrip()}")
    BaseException.__setattr__(error, "__cause__", cause)
    return error  # type: ignore[no-any-return]
