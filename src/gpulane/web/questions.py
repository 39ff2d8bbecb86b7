"""Put questions to targets in the background, and share the answers among all tabs.

Questions wait in lines, each with a thread of its own, so a target that hangs holds up only its
line. A page waits a moment for a fresh answer, and otherwise shows the last.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from msgspec import Struct

from gpulane.errors import GpulaneError, Unreachable

T = TypeVar("T")
SLOW_AFTER_S = 4
_PATIENCE_S = 0.3
_RETRY_AFTER_S = 5
_LONGEST_RETRY_S = 120
_ABANDONED_AFTER_S = 15
_MOST_KEPT = 200
_LONGEST_ALLOWANCE_S = 30
_OLD_AFTER_S = 30  # past the time for which an answer is fresh


class LatestAnswer(Struct, Generic[T], frozen=True):
    """The latest that is known. The value outlives a later error."""

    value: T | None = None
    error: GpulaneError | None = None
    at: float | None = None  # Unix time, of the value
    is_slow: bool = False  # the target has been asked, and is taking long
    is_old: bool = False  # the value is from an earlier visit, and the target is being asked

    @property
    def is_awaited(self) -> bool:
        return self.at is None and self.error is None

    @property
    def is_current(self) -> bool:
        """Whether the value may be shown as how things stand now."""
        return self.at is not None and not (self.error or self.is_slow or self.is_old)


class Question(Generic[T]):
    """One piece of work, with its latest answer and when to do it again."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.latest: LatestAnswer[T] = LatestAnswer()
        self.settled = threading.Event()  # clear while it waits in line or is being asked
        self.settled.set()
        self.asked = self.wanted = self.answered = float("-inf")
        self.retry_s: float = _RETRY_AFTER_S
        self.is_outdated = False
        self.was_neglected = False  # nobody wanted it for a while, before the latest asking
        # Twice the time of the last answer. A target whose commands always take seconds, as
        # DIRAC's do, rests that long between them, and is not called slow before then.
        self.allowance_s = 0

    def is_due(self, now: float, fresh_s: float, least_retry_s: float = 0) -> bool:
        """Whether to ask again, if an answer counts as fresh for `fresh_s`."""
        if self.latest.error:
            rest_s = max(self.retry_s, least_retry_s)
        else:
            rest_s = max(fresh_s, self.allowance_s)
        return self.settled.is_set() and (self.is_outdated or now - self.answered >= rest_s)

    def put(self) -> None:
        """Do the work, and keep its answer."""
        began = time.monotonic()
        self.latest = LatestAnswer(self.work(), at=time.time())
        self.allowance_s = min(2 * int(time.monotonic() - began), _LONGEST_ALLOWANCE_S)

    def fail(self, error: GpulaneError) -> None:
        """Keep the error. Retries grow rarer, as a site may ban whoever keeps failing to log in."""
        last = self.latest
        if isinstance(error, Unreachable) and last.error:
            self.retry_s = min(2 * self.retry_s, _LONGEST_RETRY_S)
        else:
            self.retry_s = _RETRY_AFTER_S
        self.latest = LatestAnswer(last.value, error, last.at)

    def answer(self, patience_s: float = _PATIENCE_S) -> LatestAnswer[T]:
        """The fresh answer if it comes in time, and otherwise the last.

        Patience counts from the asking, so only the first visitor waits for a slow target.
        """
        is_settled = self.settled.wait(max(0, self.asked + patience_s - time.monotonic()))
        is_slow = not is_settled and time.monotonic() - self.asked > SLOW_AFTER_S + self.allowance_s
        latest = self.latest
        is_old = not is_settled and self.was_neglected and latest.at is not None
        return LatestAnswer(latest.value, latest.error, latest.at, is_slow, is_old)


class Questions:
    """The questions that were wanted lately, by their line and their key."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[Hashable, SimpleQueue[Question[Any]]] = {}
        self._known: dict[tuple[Hashable, Hashable], Question[Any]] = {}  # last wanted last

    def ask(
        self,
        line: Hashable,
        key: Hashable,
        work: Callable[[], T],
        fresh_s: float,
        least_retry_s: float = 0,
    ) -> Question[T]:
        """Start the work, unless it is under way or was done in the last `fresh_s` seconds.

        `least_retry_s` is for work that is costly even when it fails.
        """
        now = time.monotonic()
        with self._lock:
            question = self._known.pop((line, key), None) or Question(work)
            self._known[line, key] = question
            if len(self._known) > _MOST_KEPT:
                del self._known[next(iter(self._known))]
            question.wanted = now
            if question.is_due(now, fresh_s, least_retry_s):
                fresh_until = question.answered + max(fresh_s, question.allowance_s)
                question.was_neglected = now > fresh_until + _OLD_AFTER_S
                question.work, question.asked, question.is_outdated = work, now, False
                question.settled.clear()
                self._line(line).put(question)
        return question

    def known(self, line: Hashable, key: Hashable) -> Any:
        """The value of a question's latest answer, if any. It asks nothing."""
        question = self._known.get((line, key))
        return question.latest.value if question else None

    def expire(self, line: Hashable) -> None:
        """Make the next visitor ask this line's questions again, as after a change."""
        with self._lock:
            for (own_line, _), question in self._known.items():
                if own_line == line:
                    question.is_outdated = True

    def _line(self, name: Hashable) -> SimpleQueue[Question[Any]]:
        if name not in self._lines:
            self._lines[name] = SimpleQueue()
            threading.Thread(target=_serve, args=[self._lines[name]], daemon=True).start()
        return self._lines[name]


def _serve(line: SimpleQueue[Question[Any]]) -> None:
    """Put each question in turn, unless nobody has wanted it for a while."""
    while True:
        question = line.get()
        if time.monotonic() - question.wanted < _ABANDONED_AFTER_S:
            try:
                question.put()
            except Exception as error:
                question.fail(explained(error))
            question.answered = time.monotonic()
        question.settled.set()


def explained(error: Exception) -> GpulaneError:
    """Any error as one that a page can show."""
    if isinstance(error, GpulaneError):
        return error.with_traceback(None)
    if isinstance(error, OSError) and error.strerror:
        return GpulaneError(error.strerror, where=error.filename and str(error.filename))
    logging.getLogger(__name__).debug("unexpected fault", exc_info=error)
    return GpulaneError(
        f"unexpected {type(error).__name__}: {error}",
        fix="This is a fault in gpulane. 'gpulane ui --debug' shows where.",
    )
