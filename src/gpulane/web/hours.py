"""GPU hours for the Health page: the figures of `gpulane usage`, and the shapes of their chart."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, timedelta

from msgspec import Struct

from gpulane.client.api import Client
from gpulane.client.usage.report import UsageRow, UsageSource, totals

PERIODS = (7, 30, 90, 365)  # in days
_MOST_USERS = 200
_MOST_DATES = 5  # under the chart
_MOST_STEPS = 4  # of its scale


class HoursChoice(Struct, frozen=True):
    """Whose hours are wanted. No target means those that `gpulane usage` covers without one."""

    target: str | None = None
    days: int = 30  # whole days, with today as the last
    own: bool = False


class BarPart(Struct, frozen=True):
    """A piece of a bar. Places and sizes in the chart are percentages, from its top left."""

    kind: str  # busy, idle, unmeasured or simulated
    y: float
    height: float


class DayBar(Struct, frozen=True):
    x: float
    rows: list[UsageRow]
    parts: list[BarPart]


class HoursChart:
    """A bar for each day that has hours, at its place among all the days from `first` to `last`."""

    def __init__(self, rows: Sequence[UsageRow], first: date, last: date) -> None:
        days = (last - first).days + 1
        by_day: dict[date, list[UsageRow]] = defaultdict(list)
        for row in rows:
            by_day[date.fromisoformat(row.name or "")].append(row)
        most = max(sum(row.gpu_hours for row in own) for own in by_day.values())
        step = _round_step(most / _MOST_STEPS)
        steps = max(1, math.ceil(most / step))
        slot = 100 / days
        self.bar_width = slot * 0.8
        self.bars = [
            DayBar(((day - first).days + 0.1) * slot, own, list(_stacked(own, step * steps)))
            for day, own in by_day.items()
        ]
        self.kinds = {part.kind for bar in self.bars for part in bar.parts}
        self.peak = max(rows, key=lambda row: row.gpu_hours)
        self.scale = [(100 - 100 * at / steps, f"{at * step:,.10g}") for at in range(steps + 1)]
        self.dates = []
        for at in range(days - 1, -1, -math.ceil(days / _MOST_DATES)):
            day = first + timedelta(at)
            self.dates.append(((at + 0.5) * slot, f"{day.day} {day:%b}"))


class GpuHours(Struct, frozen=True, kw_only=True):
    """All that the page shows for one choice."""

    first: date
    totals: list[UsageRow]
    days: list[UsageRow]
    users: list[UsageRow]
    unlisted_users: int
    chart: HoursChart | None
    sources: list[UsageSource]
    warnings: list[str]
    command: str  # that gives the same figures

    @classmethod
    def read(cls, client: Client, choice: HoursChoice, warnings: list[str]) -> GpuHours:
        """Read the accounts, once. `warnings` gets the client's notices meanwhile."""
        first = date.today() - timedelta(choice.days - 1)
        reports = client.usage_reports(
            choice.target, by=("day", "user", "target"), since=str(first), own=choice.own
        )
        days, last = list(reports["day"]), date.fromtimestamp(reports["day"].until)
        words = ["gpulane", "usage", "--by", "day", "--since", str(first)]
        if choice.target:
            words += ["--on", choice.target]
        if choice.own:
            words.append("--own")
        return cls(
            first=first,
            totals=totals(reports["target"]),
            days=days,
            users=reports["user"][:_MOST_USERS],
            unlisted_users=max(0, len(reports["user"]) - _MOST_USERS),
            chart=HoursChart(days, first, last) if days else None,
            sources=reports["day"].sources,
            warnings=[text.removeprefix("warning: ") for text in warnings],
            command=shlex.join(words),
        )

    @property
    def is_stale(self) -> bool:
        """Whether a target didn't answer, so that its figures may be wrong."""
        return any(source.stale for source in self.sources)


def _stacked(rows: Sequence[UsageRow], top: float) -> Iterator[BarPart]:
    """One day's parts from the bottom up, in a chart that is `top` hours high."""
    y = 100.0
    for row in rows:
        busy = row.measured_gpu_hours * min(row.mean_gpu_use or 0, 100) / 100
        parts = {
            "busy": busy,
            "idle": row.measured_gpu_hours - busy,
            "unmeasured": row.gpu_hours - row.measured_gpu_hours,
        }
        for kind, hours in ({"simulated": row.gpu_hours} if row.simulated else parts).items():
            if hours > 0:
                height = 100 * hours / top
                y -= height
                yield BarPart(kind, y, height)


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(max(least, 0.0001)))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
