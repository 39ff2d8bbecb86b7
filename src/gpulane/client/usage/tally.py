"""Add GPU time up by name, in a scratch database, since the names may not fit in memory."""

from __future__ import annotations

import sqlite3
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from functools import cached_property

from gpulane.client.usage.report import UsageRow
from gpulane.store.usage import GpuTime, Period

_MOST_HELD = 20_000


class Tally:
    """The GPU seconds of each name within a period, for each grouping."""

    def __init__(self, scratch: sqlite3.Connection, period: Period) -> None:
        self._scratch, self._period = scratch, period
        # By grouping, name and whether simulated: the seconds, those with a known use, and the use
        # times those.
        self._held: dict[tuple[str, str | None, bool], list[float]] = {}
        scratch.execute("CREATE TABLE sums (grouping, name, simulated, seconds, measured, busy)")

    def add(
        self, by: str, name: str | None, seconds: float, use: float | None, simulated: bool
    ) -> None:
        if not (sums := self._held.get((by, name, simulated))):
            if len(self._held) >= _MOST_HELD:
                self._spill()
            sums = self._held[by, name, simulated] = [0, 0, 0]
        sums[0] += seconds
        if use is not None:
            sums[1] += seconds
            sums[2] += seconds * use

    def add_by_day(self, held: GpuTime, gpus: float, simulated: bool) -> None:
        """Count so many GPUs on each of this machine's calendar days that the time reaches into."""
        midnights, names = self._days
        started, ended = max(held.started, self._period.since), min(held.ended, self._period.until)
        while started < ended:
            day = bisect_right(midnights, started)
            until = min(ended, midnights[day])
            self.add("day", names[day - 1], gpus * (until - started), held.use, simulated)
            started = until

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Forget what the block has added if it fails."""
        self._spill()
        [(last,)] = self._scratch.execute("SELECT coalesce(max(rowid), 0) FROM sums")
        try:
            yield
        except Exception:
            self._held.clear()
            self._scratch.execute("DELETE FROM sums WHERE rowid > ?", [last])
            raise

    def rows(self, by: str) -> Iterator[UsageRow]:
        """One grouping's sums: days in their order, and else the largest first."""
        self._spill()
        order = "name, simulated" if by == "day" else "simulated, 3 DESC, name"
        for name, simulated, seconds, measured, busy in self._scratch.execute(
            "SELECT name, simulated, sum(seconds), sum(measured), sum(busy) FROM sums "
            f"WHERE grouping = ? GROUP BY name, simulated ORDER BY {order}",
            [by],
        ):
            use = round(busy / measured) if measured else None
            yield UsageRow(name, _hours(seconds), use, _hours(measured), bool(simulated))

    @cached_property
    def _days(self) -> tuple[list[float], list[str]]:
        """The start and the name of each day, from the period's first to the one after its last."""
        first, last = map(date.fromtimestamp, (self._period.since, self._period.until))
        days = [first + timedelta(number) for number in range((last - first).days + 2)]
        return [datetime.combine(day, time()).timestamp() for day in days], list(map(str, days))

    def _spill(self) -> None:
        rows = ((*key, *sums) for key, sums in self._held.items())
        self._scratch.executemany("INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?)", rows)
        self._held.clear()


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 9)
