"""Lay out which attempt of which task ran on which GPU, and when."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpulane.gpu.card import Gpu
from gpulane.job.task import Attempt, Task

_MOST_ROWS = 32
_MOST_ATTEMPTS = 10  # of each task, the latest
_THINNEST = 0.25  # percent


class Bar(Struct, frozen=True):
    """One attempt, placed on the time axis."""

    task: Task
    attempt: Attempt
    left: float  # percent
    width: float


class TimelineRow(Struct, frozen=True):
    """What ran on one GPU, or without any on one host."""

    host: str
    card: str
    uuid: str
    bars: list[Bar]


class Timeline(Struct, frozen=True):
    """The rows to draw, on an axis of `span_s` seconds from the Unix time `began`."""

    rows: list[TimelineRow]
    rows_left_out: int
    tasks: int  # how many have a bar
    began: float
    span_s: float


def card_label(uuid: str, cards: Mapping[str, Gpu]) -> str:
    """A card's index and model if it is among `cards`, and otherwise the start of its UUID."""
    card = cards.get(uuid)
    if card is None or card.index is None:
        whole, slash, slice_ = uuid.partition("/")  # older drivers name a slice by its card
        return f"{whole[:12]}{slash}{slice_}"
    return f"GPU {card.index} · {card.name.removeprefix('NVIDIA ').removeprefix('Tesla ')}"


def timeline(tasks: Iterable[Task], cards: Mapping[str, Gpu]) -> Timeline | None:
    """A bar for each attempt that has started. None if none has."""
    now = time.time()
    spans = [
        (one.started, one.ended or (now if one.state == "running" else one.started), task, one)
        for task in tasks
        for one in task.attempts[-_MOST_ATTEMPTS:]
        if one.started
    ]
    if not spans:
        return None
    spans.sort(key=lambda span: span[0])
    began = spans[0][0]
    span_s = max(max(span[1] for span in spans) - began, 1)
    places: dict[tuple[str, str, str], list[Bar]] = {}
    for start, end, task, attempt in spans:
        left = min(100 * (start - began) / span_s, 100 - _THINNEST)
        width = max(100 * (end - start) / span_s, _THINNEST)
        bar = Bar(task, attempt, round(left, 2), round(width, 2))
        for uuid in attempt.gpus or ("",):
            label = card_label(uuid, cards) if uuid else "no GPU"
            places.setdefault((attempt.host or "", label, uuid), []).append(bar)
    rows = [TimelineRow(*place, bars) for place, bars in sorted(places.items())]
    shown = {task.index for _, _, task, _ in spans}
    return Timeline(rows[:_MOST_ROWS], len(rows[_MOST_ROWS:]), len(shown), began, span_s)
