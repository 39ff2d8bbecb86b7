"""Why a node or a card gets no jobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# Who asked for a drain: `node drain` or `verify --drain`, the health check, an apply or a revert,
# or anyone but gpulane. A node that is down counts as drained by another.
Drainer = Literal["command", "health", "rollout", "other"]
_SHORT_UUID = len("GPU-01234567")


class Drain(Struct, frozen=True, kw_only=True):
    """One reason why a node or a card gets no jobs."""

    by: Drainer
    reason: str  # as it was given, without gpulane's own marks
    gpu: str | None = None  # the UUID of the card or slice that is blamed, if any
    is_whole: bool = True  # the host takes no GPU jobs; else only `gpu` is out
    is_down: bool = False  # the host is off or doesn't answer

    @property
    def text(self) -> str:
        """The reason, after the start of the blamed card's UUID unless it has that."""
        card = (self.gpu or "")[:_SHORT_UUID]
        return self.reason if card in self.reason else f"{card}: {self.reason}"


def is_among(gpu: str, others: Iterable[str]) -> bool:
    """Whether one of the others is this card. A scheduler may know only a UUID's start."""
    return any(other.startswith(gpu) or gpu.startswith(other) for other in others)
