"""A target's GPU nodes as a table, in which nodes that stand alike share a row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import get_args

from msgspec import Struct

from gpulane.cluster.hosts import compress
from gpulane.diagnosis.report import short_id
from gpulane.gpu.card import Gpu, Host
from gpulane.gpu.service import Service, card_service, host_service

_WORST_FIRST: tuple[Service, ...] = get_args(Service)
_PAGE_ROWS = 15
_MOST_SPELT_OUT = 4  # more nodes in a row are written as ranges
_DRAINERS = {
    "command": "by an admin, with gpulane",
    "health": "by gpulane's health check",
    "rollout": "by a roll-out",
}


class LikeCards(Struct, frozen=True):
    """A node's cards of one model in one state."""

    count: int
    name: str
    state: Service
    ids: tuple[str, ...]  # only of those that are out while others work


class NodeStanding(Struct, frozen=True):
    """All that a row says of a node, but its name."""

    state: Service
    cards: tuple[LikeCards, ...]
    reasons: tuple[tuple[str, str], ...]  # each with who gave it, where that is known
    has_jobs: bool  # on cards that are out of service
    no_access: str | None

    @property
    def words(self) -> str:
        """What a search looks through."""
        cards = (word for cards in self.cards for word in (cards.name, *cards.ids))
        reasons = (part for reason in self.reasons for part in reason)
        return "\n".join([self.state, *cards, *reasons, self.no_access or ""])


class NodeRow(Struct, frozen=True):
    standing: NodeStanding
    hosts: list[str]

    @property
    def names(self) -> str:
        if len(self.hosts) <= _MOST_SPELT_OUT:
            return ", ".join(self.hosts)
        return compress(self.hosts)


class NodeTable:
    """One page of rows, trouble first, of the nodes that have `wanted` in their name or row.

    The counts are of all the target's GPU nodes.
    """

    def __init__(self, hosts: Iterable[Host], wanted: str, start: int) -> None:
        nodes = [host for host in hosts if host.gpus or host.uncounted]
        self.is_simulated = any(host.simulated for host in nodes)
        self.cards = Counter(card_service(gpu) for host in nodes for gpu in host.gpus)
        self.states = dict.fromkeys(_WORST_FIRST, 0)
        self.size = len(nodes)
        wanted = wanted.strip().casefold()
        alike: dict[NodeStanding, list[str]] = defaultdict(list)
        for host in nodes:
            name, standing = host.host or "", _standing(host)
            self.states[standing.state] += 1
            if not wanted or wanted in f"{name}\n{standing.words}".casefold():
                alike[standing].append(name)
        rows = [NodeRow(standing, names) for standing, names in alike.items()]
        rows.sort(key=lambda row: (_WORST_FIRST.index(row.standing.state), -len(row.hosts)))
        if start >= len(rows):  # the rows have become fewer since the link was made
            start = 0
        self.rows = rows[start : start + _PAGE_ROWS]
        self.previous = max(0, start - _PAGE_ROWS) if start else None
        self.next = start + _PAGE_ROWS if start + _PAGE_ROWS < len(rows) else None

    @property
    def has_trouble(self) -> bool:
        return self.states["in service"] < self.size


def _standing(host: Host) -> NodeStanding:
    service = host_service(host)
    alike: dict[tuple[Service, str], list[Gpu]] = defaultdict(list)
    for gpu in host.gpus:
        alike[card_service(gpu), gpu.name].append(gpu)
    cards = []
    for (state, name), gpus in sorted(alike.items()):
        is_apart = state not in (service.state, "in service")
        ids = tuple(short_id(gpu.uuid) or "" for gpu in gpus if gpu.uuid and is_apart)
        cards.append(LikeCards(len(gpus), name, state, ids))
    return NodeStanding(
        service.state,
        tuple(cards),
        tuple((drain.text, _DRAINERS.get(drain.by, "")) for drain in service.drains),
        any(gpu.holders for gpu in host.gpus if gpu.state == "unhealthy"),
        host.no_access,
    )
