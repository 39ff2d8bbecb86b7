"""The tasks of a later round, each with its next attempt, compact enough for a million."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple


class Span(NamedTuple):
    """Evenly spaced tasks that start with the same attempt."""

    task: int  # the first
    attempt: int
    length: int = 1
    step: int = 1


class Starts:
    """A sequence of (task, attempt), in the order of the tasks. It is stored as spans."""

    def __init__(self, starts: Iterable[tuple[int, int]] = ()) -> None:
        self._tasks, self._attempts = array("I"), array("I")
        for task, attempt in starts:
            self._tasks.append(task)
            self._attempts.append(attempt)

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, position: int) -> tuple[int, int]:
        return self._tasks[position], self._attempts[position]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._tasks, self._attempts, strict=True)

    def has_tasks_of(self, other: Starts) -> bool:
        ahead = iter(self._tasks)  # both are in order
        return all(task in ahead for task in other._tasks)

    def encoded(self) -> list[tuple[int, ...]]:
        """The spans, for JSON."""
        return [tuple(span) for span in spans_of(self)]

    @classmethod
    def decoded(cls, _: type, spans: Iterable[list[int]]) -> Starts:
        """The inverse of `encoded`, as a msgspec hook. A plain pair is a span of one task."""
        starts = cls()
        for task, attempt, length, step in (Span(*span) for span in spans):
            starts._tasks.extend(range(task, task + length * step, step))
            starts._attempts.extend(repeat(attempt, length))
        return starts


def spans_of(starts: Iterable[tuple[int, int]]) -> Iterator[Span]:
    """Groups the starts into spans, each as long as it can be."""
    first, number, length, step = 0, 0, 0, 1
    for task, attempt in starts:
        if length == 1 and attempt == number:
            step = task - first
        if length and attempt == number and task == first + length * step:
            length += 1
            continue
        if length:
            yield Span(first, number, length, step)
        first, number, length, step = task, attempt, 1, 1
    if length:
        yield Span(first, number, length, step)
