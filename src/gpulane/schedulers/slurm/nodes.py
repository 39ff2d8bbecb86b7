"""Read sinfo and scontrol: the nodes, their partitions and their GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulane.gpu.card import Gpu, Host
from gpulane.gpu.catalogue import from_label, identify
from gpulane.gpu.drain import Drain
from gpulane.gpu.names import parse
from gpulane.schedulers.slurm import holders
from gpulane.schedulers.slurm.drains import drains_in, states_in
from gpulane.schedulers.slurm.format.options import NAMED_FOR_GPUS
from gpulane.targets.batch.cards import UNNAMED
from gpulane.targets.capacity import with_state
from gpulane.targets.settings import CardNames

_FIELDS = "NodeList Partition Available Time StateLong CPUs Memory Gres GresUsed Features Reason"
QUERY = "sinfo --noheader --Node --Format='" + ",".join(f"{f}:|" for f in _FIELDS.split()) + "'"
WITH_HIDDEN = f"{QUERY} --all"
POLICIES = "scontrol --oneliner show partition"
_DRAINED = re.compile(r"drain|maint|future")
_BROKEN = re.compile(r"down|fail|inval|unknown|\*$")
_OUT_OF_SERVICE = re.compile(f"{_DRAINED.pattern}|{_BROKEN.pattern}")


class PartitionNode(Struct, frozen=True, kw_only=True):
    """A node as one partition offers it."""

    host: Host  # as if it were idle and well
    types: tuple[str, ...]  # the GRES type of each GPU; empty where it has none
    used: str  # its GRES that jobs have, as sinfo gives them
    features: tuple[str, ...] = ()
    shares: tuple[str, int] | None = None  # `shard` or `mps`, and how many of them make a card
    has_gres: bool = True  # off where its GPUs are only likely, as Slurm counts none
    trouble: str | None
    is_drained: bool = False  # the trouble is only that someone has taken it out of service
    drains: tuple[Drain, ...] = ()
    partition: str
    is_default: bool
    is_open: bool
    most_time_s: int | None
    is_for_others: bool = False  # as far as the partition's lists of accounts tell
    preempts: bool = False

    def as_it_is(self, jobs: Sequence[holders.JobOnNode] = ()) -> Host:
        """The host with each card free, busy or out of service. `jobs` are those seen on it."""
        shares = self.shares[1] if self.shares and self.shares[0] == "shard" else 1
        cards = holders.on_cards(self.types, self.used, jobs)
        gpus = (
            with_state(
                replace(gpu, index=card.index, shares=shares),
                card.holders or ("a Slurm job" if card.is_taken else None),
                self.trouble,
                drained=self.is_drained,
            )
            for gpu, card in zip(self.host.gpus, cards, strict=True)
        )
        return replace(self.host, gpus=tuple(gpus), drains=self.drains)


def parse_nodes(output: str, names: CardNames) -> list[PartitionNode]:
    count = len(_FIELDS.split())
    # The last field is the reason, which may hold anything.
    rows = (line.split("|", count - 1) for line in output.splitlines() if line.count("|") >= count)
    return [_node([field.strip() for field in row], names) for row in rows]


def on_offer(
    nodes: Sequence[PartitionNode], policies: str, account: str | None
) -> list[PartitionNode]:
    """The nodes in the partitions that Slurm shows the user, with what their policies say."""
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in policies.splitlines()]
    by_name = {row.get("PartitionName"): row for row in rows}
    return [
        replace(
            node,
            is_for_others=account in row.get("DenyAccounts", "").split(",")
            or not {"ALL", account} & {*row.get("AllowAccounts", "ALL").split(",")},
            preempts=bool(re.search("CANCEL|REQUEUE|SUSPEND", row.get("PreemptMode", ""))),
        )
        for node in nodes
        if (row := by_name.get(node.partition))
    ]


def with_likely_gpus(
    nodes: Sequence[PartitionNode], names: CardNames, count: int
) -> list[PartitionNode]:
    """For a site without GRES: the nodes, with `count` cards on each that is likely to have any.

    Those are the nodes that the target's `cards` name, or else those with a feature or a partition
    that is named for GPUs, or else all.
    """

    def told(node: PartitionNode) -> str | None:
        return names.of(node.host.host or "", node.partition)

    def hinted(node: PartitionNode) -> str | None:
        words = (*node.features, node.partition)
        named = next((word for word in words if identify(word)), None)
        return named or (UNNAMED if any(map(NAMED_FOR_GPUS.search, words)) else None)

    evidence = next((find for find in (told, hinted) if any(map(find, nodes))), lambda _: UNNAMED)
    labels = {node.host.host: label for node in nodes if (label := evidence(node))}
    likely = []
    for node in nodes:
        label = labels.get(node.host.host)
        gpus = (_card(label, "", []),) * count if label else ()
        host = replace(node.host, gpus=gpus)
        likely.append(replace(node, host=host, types=("",) * len(gpus), has_gres=False))
    return likely


def as_uncounted(nodes: Sequence[PartitionNode], names: CardNames) -> dict[str | None, Host]:
    """For a site without GRES: by name, the hosts that are likely to have GPUs."""
    return {
        node.host.host: replace(
            node.host,
            gpus=(),
            uncounted=True,
            trouble=node.trouble,
            drained=node.is_drained,
            drains=node.drains,
        )
        for node in with_likely_gpus(nodes, names, 1)
        if node.types
    }


def cards_of(
    node: str, gres: str, features: str, names: CardNames
) -> tuple[tuple[str, ...], tuple[Gpu, ...]]:
    """The type of each of a node's GPUs, and the card behind it."""
    types = tuple(kind for kind, count in gres_counts(gres, "gpu") for _ in range(count))
    # A feature can speak for the cards only where they are all alike.
    hints = features.split(",") if len(set(types)) == 1 else []
    cards = {kind: _card(names.of(kind, node), kind, hints) for kind in set(types)}
    return types, tuple(cards[kind] for kind in types)


def seconds(text: str) -> int | None:
    """Read a time such as `2-12:00:00` or `30:00`. None for `infinite`."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, rest = (int(number or 0) for number in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def _node(row: list[str], names: CardNames) -> PartitionNode:
    name, partition, available, time, state, cpus, memory, gres, used, features, reason = row
    reason = reason.removesuffix("|").strip()
    types, gpus = cards_of(name, gres, features, names)
    is_short = bool(re.search("count (reported lower|too low)", reason))  # slurmctld's own drain
    reason = "" if reason in ("none", "Unknown") else reason
    said = f": {reason}" if reason else ""
    return PartitionNode(
        host=Host(
            host=name,
            gpus=gpus,
            cpus=_number(cpus),
            # 1 is what a site that doesn't track memory leaves it at.
            memory_mib=_number(memory) if memory != "1" else None,
        ),
        types=types,
        used=used,
        features=tuple(features.split(",")) if features != "(null)" else (),
        shares=_shares(gres, len(types)),
        trouble=f"the node is {state}{said}" if _OUT_OF_SERVICE.search(state) else None,
        is_drained=bool(_DRAINED.search(state)) and not (_BROKEN.search(state) or is_short),
        drains=drains_in(states_in(state), reason),
        partition=partition.removesuffix("*"),
        is_default=partition.endswith("*"),
        is_open=available == "up",
        most_time_s=seconds(time),
    )


def _shares(gres: str, cards: int) -> tuple[str, int] | None:
    for name in ("shard", "mps"):
        if cards and (each := sum(count for _, count in gres_counts(gres, name)) // cards):
            return name, each
    return None


def gres_counts(gres: str, wanted: str) -> Iterator[tuple[str, int]]:
    """A resource's types and counts, in GRES such as `gpu:a100:4(S:0-1),gpu:(null):2,mps:400`."""
    for item in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *words = (word for word in item.split(":") if word != "no_consume")
        if name.removeprefix("gres/") == wanted:
            if wanted != "gpu" and words and re.fullmatch(r"\d+K", words[-1]):
                words[-1] = str(int(words[-1][:-1]) * 1024)
            count = int(words.pop()) if words and words[-1].isdecimal() else 1
            yield "".join(words[:1]), count


def _card(told: str | None, kind: str, features: list[str]) -> Gpu:
    """The card behind a GRES type: as the target is told, or as the type or a feature names it."""
    if told:
        return from_label(told)
    own = parse(kind)
    if own.profile or (own.model and own.size_gb):
        return from_label(kind if own.profile else kind.upper())
    named = [f for f in features if identify(f) and own.model in (None, parse(f).model)]
    sized = [feature for feature in named if parse(feature).size_gb]
    label = next(iter(sized or ([] if own.model else named)), kind or UNNAMED)
    if not (card := identify(label)):
        return from_label(label)
    # A size may be a feature of its own, as in `volta,32gb`. So may the node's memory.
    sizes = (found[1] for feature in features if (found := re.fullmatch(r"(?i)(\d+)gb?", feature)))
    known = [size.gb for size in model.sizes] if (model := parse(label).model) else []
    size = next((gb for gb in map(int, sizes) if gb in known and gb != card.size_gb), None)
    return from_label(f"{label.upper()}-{size}GB" if size and not sized else label.upper())


def _number(text: str) -> int | None:
    return int(text.rstrip("+")) if text.rstrip("+").isdecimal() else None
