"""How often a waiting client looks at logs, and how seldom it asks the scheduler."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from gpulane.backoff import Backoff
from gpulane.launch.record import ended_tasks
from gpulane.launch.site import Run

_LOGS_HERE = Backoff(0.05, 0.5, share=0.01)
_LOGS_OVER_SSH = Backoff(0.25, 5, share=0.05)
_WATCHED_UNITS = 32


def steps(
    milestones: Callable[[], list[int]],
    longest_s: float,
    is_remote: bool,
    sleep: Callable[[float], object],
) -> Iterator[bool]:
    """Rest in each step, and then say whether it is time to ask the scheduler.

    The pause between two questions grows with the wait, up to `longest_s`. A change in
    `milestones`, which cost the scheduler nothing, cuts it short.
    """
    questions = Backoff(0.25, longest_s)
    began = asked = time.monotonic()
    reached: list[int] = []
    for _ in islice((_LOGS_OVER_SSH if is_remote else _LOGS_HERE).tries(sleep=sleep), 1, None):
        before, reached = reached, milestones()
        now = time.monotonic()
        is_time = reached != before or now - asked >= questions.pause_s(now - began)
        yield is_time
        if is_time:
            asked = time.monotonic()


def milestone(folder: str, run: Run) -> int | None:
    """How far a small job on this host has come: 1 once a task has begun, 2 once all have ended."""
    records = b""
    for unit in range(run.units if run.units <= _WATCHED_UNITS else 0):
        with suppress(OSError), open(f"{folder}/records/{run.round}.{unit}", "rb") as file:
            records += file.read()
    if not records:
        return None
    return 2 if ended_tasks(records.decode(errors="replace")) >= run.count else 1
