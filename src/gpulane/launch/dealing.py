"""Deals a round's tasks to its units like cards, so that each gets some of every kind.

Neighbours in a sweep tend to take equally long, and so do tasks that lie a fixed step apart. So
each unit gets one task of every turn, and each turn starts at another unit.
"""

from __future__ import annotations

from msgspec import Struct


class Deal(Struct, frozen=True):
    """Maps positions, of which each unit has `size` in a row, to places in the tasks' own order."""

    count: int
    size: int

    @property
    def _units(self) -> int:
        return -(-self.count // self.size)

    @property
    def _full_turns(self) -> int:
        """The turns in which the last unit, which may be short, gets a task too."""
        return self.count - (self._units - 1) * self.size

    def place_at(self, position: int) -> int:
        unit, turn = divmod(position, self.size)
        is_late = turn >= self._full_turns
        takers = self._units - is_late
        return turn * takers + is_late * self._full_turns + (unit + turn) % takers

    def position_of(self, place: int) -> int:
        is_late = place >= self._full_turns * self._units
        takers = self._units - is_late
        turn, taker = divmod(place - is_late * self._full_turns, takers)
        return (taker - turn) % takers * self.size + turn

    def shell_word(self) -> str:
        """`place_at` for the position in $1."""
        unit, turn = f"$1 / {self.size}", f"$1 % {self.size}"
        is_late = f"({turn} >= {self._full_turns})"
        takers = f"({self._units} - {is_late})"
        first = f"{turn} * {takers} + {is_late} * {self._full_turns}"
        return f"$(({first} + ({unit} + {turn}) % {takers}))"
