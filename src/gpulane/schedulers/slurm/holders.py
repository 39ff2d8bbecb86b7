"""Which job has which card, from the GRES in sinfo and in scontrol's details of each job."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from gpulane.gpu.card import Holder
from gpulane.schedulers.slurm.gres import used_items
from gpulane.schedulers.slurm.hostlist import expanded

# Cut down where it runs, since a large site has very many jobs without a GPU.
QUERY = """\
scontrol --all --details show job | awk '
    /^JobId=[0-9]/ { head = $0; next }
    /^ +(UserId|JobState)=/ { head = head "\\n" $0 }
    /^ +Nodes=.* GRES(_IDX)?=.*(gpu|shard|mps)/ { if (head) print head; head = ""; print }'"""
_JOB = re.compile(
    r"^JobId=(?P<id>\d+)(?: ArrayJobId=(?P<array>\d+) ArrayTaskId=(?P<element>\d+))?"
    r".*? JobName=(?P<name>.*)\n +UserId=(?P<user>[^(\n]*).*\n +JobState=(?P<state>\w+).*"
    r"(?P<nodes>(?:\n +Nodes=.*)+)",
    re.MULTILINE,
)
_HOLDING_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING", "SIGNALING")


class JobOnNode(Struct, frozen=True):
    """A job, and its GRES on one node."""

    holder: Holder
    gres: str


class CardUse(Struct):
    """What Slurm says of one of a node's cards."""

    index: int | None = None  # Slurm's own, which follows the order of the device files
    is_taken: bool = False
    holders: list[Holder] = []


def by_node(output: str) -> dict[str, list[JobOnNode]]:
    """Read the output of QUERY."""
    found = defaultdict(list)
    for job in _JOB.finditer(output):
        if job["state"] in _HOLDING_STATES:
            id = f"{job['array']}_{job['element']}" if job["array"] else job["id"]
            holder = Holder.of(job["user"], id, job["name"])
            for names, gres in re.findall(r"Nodes=(\S+) .* GRES(?:_IDX)?=(\S*)", job["nodes"]):
                for name in expanded(names):
                    found[name].append(JobOnNode(holder, gres))
    return found


def on_cards(types: Sequence[str], used: str, jobs: Sequence[JobOnNode]) -> list[CardUse]:
    """The use of a node's cards, whose GRES types are these, from its GresUsed and its jobs."""
    cards = [CardUse() for _ in types]
    taken = list(used_items(used))
    if len(set(types)) == 1 and any(indices for _, _, indices in taken):
        cards = [CardUse(index) for index in range(len(types))]

    def card_of(kind: str, index: int | None) -> CardUse:
        """Slurm lists a node's types in no fixed order, so an index may be of any that is left."""
        if index is not None and (known := [card for card in cards if card.index == index]):
            return known[0]
        left = (
            card
            for card, own in zip(cards, types, strict=True)
            if not card.is_taken and (own == kind or kind not in types)
            if index is None or card.index is None
        )
        card = next(left, CardUse())
        card.index = card.index if index is None else index
        return card

    counted = Counter[str]()
    for kind, count, indices in taken:
        counted[kind] += 0 if indices else count
        for index in indices:
            card_of(kind, index).is_taken = True
    for kind in counted.elements():
        card_of(kind, None).is_taken = True
    # sinfo has the say on what is taken, since a job that is ending may have freed some nodes.
    numbered = {card.index: card for card in cards if card.is_taken and card.index is not None}
    unnumbered = (card for card in cards if card.is_taken and card.index is None)
    for job in jobs:
        for _, count, indices in used_items(job.gres):
            own = [numbered.get(index) for index in indices]
            for card in filter(None, own or [next(unnumbered, None) for _ in range(count)]):
                card.holders.append(job.holder)
    return cards
