"""Which cards a task gets, and what is kept back for a job that has to wait."""

from __future__ import annotations

from collections.abc import Container, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulane.gpu.card import Gpu, Host


class Need(Struct, frozen=True, kw_only=True):
    """What one task needs."""

    cards: tuple[Gpu, ...] = ()  # those that fit, smallest first
    count: int = 0
    share_mib: int | None = None  # set if the task shares its cards
    cpus: int = 0
    memory_mib: int = 0


class Turn(Struct, frozen=True, order=True):
    """A task's place in line. One that is resumed goes behind all jobs that are there by then."""

    newest: int  # the id of the newest job when it joined the line, which at first is its own
    since: float  # Unix time if it is resumed, below 0 if it is retried singly, and else 0
    job: int


class Holding(Struct, frozen=True):
    """What a task holds, or what is kept for one."""

    turn: Turn
    need: Need
    uuids: tuple[str, ...]


def choose(
    need: Need, host: Host, holdings: Sequence[Holding], barred: Container[str]
) -> tuple[Gpu, ...] | None:
    """The cards for a task that starts now, none of them `barred`. None if it must wait."""
    if lacking(need, host, holdings):
        return None
    held = _held(holdings)
    usable = [card for card in need.cards if card.uuid not in held and card.uuid not in barred]
    if need.share_mib:  # fill a shared card before spoiling a whole one
        shared = [card for card in need.cards if card.uuid in held and card.uuid not in barred]
        usable = [card for card in shared if _has_room(card, need, holdings)] + usable
    return tuple(usable[: need.count]) if len(usable) >= need.count else None


def reserve(
    turn: Turn, need: Need, host: Host, holdings: Sequence[Holding], barred: Container[str]
) -> Holding | None:
    """What to keep from later jobs, for a job that can't start now.

    While earlier jobs stand in its way, what is free is a gap and later jobs may fill it. Once
    only later jobs do, nothing that it needs goes to another. So it waits at most one task longer.
    """
    earlier = [holding for holding in holdings if holding.turn <= turn]
    held = _held(holdings)
    free_first = sorted(need.cards, key=lambda card: card.uuid in held)
    cards = choose(replace(need, cards=tuple(free_first)), host, earlier, barred)
    return None if cards is None else Holding(turn, need, uuids_of(cards))


def lacking(need: Need, host: Host, holdings: Sequence[Holding]) -> str | None:
    """The resource other than GPUs that is short, if any."""
    # The queue may have been started under `taskset`, with fewer CPUs than a later submitter has.
    cpus = max(host.cpus or 0, need.cpus)
    if need.cpus and need.cpus + sum(h.need.cpus for h in holdings) > cpus:
        return "CPUs"
    held_mib = sum(holding.need.memory_mib for holding in holdings) if need.memory_mib else 0
    return "memory" if need.memory_mib + held_mib > (host.memory_mib or 0) else None


def uuids_of(cards: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(card.uuid or "" for card in cards)


def _held(holdings: Sequence[Holding]) -> set[str]:
    return {uuid for holding in holdings for uuid in holding.uuids}


def _has_room(card: Gpu, need: Need, holdings: Sequence[Holding]) -> bool:
    """Whether the card's tasks all share it, and leave enough memory for one more."""
    others = (holding.need for holding in holdings if card.uuid in holding.uuids)
    shares = [sharer.share_mib or 0 for sharer in (need, *others)]
    return all(shares) and not card.exclusive and sum(shares) <= (card.memory_mib or 0)
