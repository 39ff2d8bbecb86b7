"""What `Client.usage` gives."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, overload

import msgspec
from msgspec import Struct

_PAGE = 2000


class UsageRow(Struct, frozen=True, gc=False):
    """The GPU time of one user, job name, model, target or day. None is what is not known."""

    name: str | None
    gpu_hours: float
    mean_gpu_use: int | None  # percent, over the `measured_gpu_hours`
    measured_gpu_hours: float
    simulated: bool  # such hours always have a row of their own

    @property
    def hours_text(self) -> str:
        """The hours, with more decimals the fewer they are."""
        hours = self.gpu_hours
        if hours >= 10:
            return f"{hours:,.1f}"
        return f"{hours:.2f}" if hours >= 0.1 else f"{hours:.4f}"

    @property
    def use_text(self) -> str | None:
        """The mean use, with the part of the hours that it is known for unless that is all."""
        if self.mean_gpu_use is None:
            return None
        part = self.measured_gpu_hours / self.gpu_hours if self.gpu_hours else 1
        return f"{self.mean_gpu_use}%" + (f" (in {part:.0%} of the hours)" if part < 0.95 else "")


def totals(rows: Iterable[UsageRow]) -> list[UsageRow]:
    """The sum of the rows with real GPUs, and then of those with simulated ones, if any."""
    sums: dict[bool, tuple[float, float, float]] = {}
    for row in rows:
        hours, measured, busy = sums.get(row.simulated, (0, 0, 0))
        busy += row.measured_gpu_hours * (row.mean_gpu_use or 0)
        sums[row.simulated] = hours + row.gpu_hours, measured + row.measured_gpu_hours, busy
    return [
        UsageRow(None, hours, round(busy / measured) if measured else None, measured, simulated)
        for simulated, (hours, measured, busy) in sorted(sums.items())
    ]


class UsageSource(Struct, frozen=True):
    """Where one target's figures come from."""

    target: str
    kind: Literal["accounts", "store"]
    text: str  # that in words, with what it leaves out
    stale: bool = False  # the target didn't answer, so its figures may be wrong


class UsageReport(Sequence[UsageRow]):
    """The rows, with the most hours first, or for days in their order. Times are Unix times."""

    def __init__(
        self, rows: Iterator[UsageRow], sources: list[UsageSource], since: float, until: float
    ) -> None:
        self.sources, self.since, self.until = sources, since, until
        self._pages: list[bytes] = []  # packed, since there may be a million names
        self._count = 0
        while page := list(islice(rows, _PAGE)):
            self._pages.append(zlib.compress(msgspec.msgpack.encode(page), 1))
            self._count += len(page)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[UsageRow]:
        return (row for number in range(len(self._pages)) for row in self._page(number))

    @overload
    def __getitem__(self, index: int) -> UsageRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[UsageRow]: ...
    def __getitem__(self, index: int | slice) -> UsageRow | list[UsageRow]:
        if isinstance(index, slice):
            wanted = range(len(self))[index]
            rows = list(islice(self, max(wanted, default=-1) + 1))
            return [rows[place] for place in wanted]
        number, place = divmod(range(len(self))[index], _PAGE)
        return self._page(number)[place]

    def __repr__(self) -> str:
        return f"UsageReport({self[:10]}{', ...' if len(self) > 10 else ''})"

    def _page(self, number: int) -> list[UsageRow]:
        return msgspec.msgpack.decode(zlib.decompress(self._pages[number]), type=list[UsageRow])
