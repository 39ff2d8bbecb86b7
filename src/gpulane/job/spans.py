"""Sets of tasks or units, kept as spans so that a million in a row take no room."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from math import inf

from gpulane.errors import BadInput

Spans = list[tuple[int, int]]  # each from its first number up to, but without, its second
TaskChoice = int | str | Iterable[int | str]  # as a user names tasks: 3, "3,5-7" or range(5, 8)
_ITEM = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_SPANS_NAMED = 12


def spans_of(numbers: Iterable[int]) -> Spans:
    return united((number, number + 1) for number in numbers)


def united(spans: Iterable[tuple[int, int]]) -> Spans:
    """The same numbers in as few spans as can be, in order."""
    found: Spans = []
    for first, end in sorted(spans):
        if found and first <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((first, end))
    return found


def numbers_in(spans: Spans) -> set[int]:
    return {number for first, end in spans for number in range(first, end)}


def holds(spans: Spans, number: int) -> bool:
    """Whether spans that are in order have this number."""
    at = bisect_right(spans, (number, inf))
    return at > 0 and number < spans[at - 1][1]


def chosen(choice: TaskChoice) -> Spans:
    """The tasks that a user has named. Raises BadInput."""
    spans = []
    for each in (
        choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    ):
        for item in str(each).split(","):
            found = _ITEM.fullmatch(item)
            if not found or int(found[2] or found[1]) < int(found[1]):
                fix = "Tasks count from 0. Name them as in 3 or 3,5-7."
                raise BadInput(f"'{item}' is no task or range of tasks", fix=fix)
            spans.append((int(found[1]), int(found[2] or found[1]) + 1))
    if not spans:
        raise BadInput("the list of tasks is empty")
    return united(spans)


def listed(spans: Spans) -> str:
    """The spans as `chosen` reads them."""
    return ",".join(f"{first}-{end - 1}" if end > first + 1 else str(first) for first, end in spans)


def tasks_text(indices: Iterable[int]) -> str:
    """For a message: "task 3", or "tasks 3,5-7"."""
    spans = spans_of(indices)
    text = listed(spans[:_SPANS_NAMED]) + (",..." if spans[_SPANS_NAMED:] else "")
    return f"task {text}" if text.isdecimal() else f"tasks {text}"
