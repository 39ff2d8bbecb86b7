"""Pages of long lists.

One of jobs or of tasks starts next to an id or index, so a far one costs the store no more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from gpulane.client.api import Client
from gpulane.client.reports import JobStatus
from gpulane.job.task import State, Task

T = TypeVar("T")


class Page(Struct, Generic[T], frozen=True):
    """Some items of a long list, and whether more lie before and after them."""

    items: list[T]
    has_previous: bool
    has_next: bool


class NumberedPage(Struct, Generic[T], frozen=True):
    """Some items of a list that is in memory. Pages are numbered from 1 to `last`."""

    items: Sequence[T]
    number: int
    last: int


def numbered_page(items: Sequence[T], size: int, number: int | None) -> NumberedPage[T]:
    """The page with this number, or the nearest that there is."""
    last = max(-(-len(items) // size), 1)
    number = min(number or 1, last)
    return NumberedPage(items[(number - 1) * size : number * size], number, last)


def job_page(
    client: Client,
    size: int,
    *,
    state: str = "",
    target: str = "",
    name: str = "",
    older_than: int | None = None,
    newer_than: int | None = None,
) -> Page[JobStatus]:
    """Jobs, newest first, next to the given id. `name` is any part of a job's name."""
    is_back = newer_than is not None
    start = None if older_than is None else older_than - 1
    if newer_than is not None:
        start = newer_than + 1
    found = client.find_jobs(
        state=state, target=target, name=name, start=start, reverse=is_back, limit=size + 1
    )
    return _page(found, size, is_back=is_back, is_first=start is None)


def task_page(
    client: Client,
    job: str,
    size: int,
    *,
    state: State | None = None,
    after: int | None = None,
    before: int | None = None,
) -> Page[Task]:
    """Tasks in order, next to the given index."""
    is_back = before is not None
    start = None if after is None else after + 1
    if before is not None:
        start = before - 1
    found = list(client.tasks(job, state=state, start=start, reverse=is_back, limit=size + 1))
    return _page(found, size, is_back=is_back, is_first=start is None)


def _page(found: list[T], size: int, *, is_back: bool, is_first: bool) -> Page[T]:
    """`found` runs away from the page's start, and has one item too many if more lie that way."""
    has_more = len(found) > size
    if is_back:
        return Page(found[:size][::-1], has_previous=has_more, has_next=True)
    return Page(found[:size], has_previous=not is_first, has_next=has_more)
