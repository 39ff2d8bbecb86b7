"""Compare the cluster file with the site, and say what is to change about each node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from gpulane.cluster.drains import Drains
from gpulane.cluster.hosts import short_name
from gpulane.cluster.model import AlikeCards, Group
from gpulane.cluster.setup import Setup, on_each
from gpulane.errors import BadInput
from gpulane.gpu.names import parse
from gpulane.schedulers.slurm.drains import INVALID
from gpulane.schedulers.slurm.records import NodeRecord
from gpulane.schedulers.slurm.setup import cards, devices, policy, slices
from gpulane.schedulers.slurm.setup.config import (
    Counts,
    Definition,
    SlurmConf,
    gpus_in,
    is_yes,
    serves,
    shares_in,
)
from gpulane.schedulers.slurm.setup.controller import Records
from gpulane.schedulers.slurm.setup.devices import CardEdit
from gpulane.schedulers.slurm.setup.edits import NodeGoal, device_lines_for
from gpulane.schedulers.slurm.setup.files import SlurmFiles
from gpulane.schedulers.slurm.setup.keys import (
    NO_TYPE,
    USUAL_PARTITION,
    SlurmGroupKeys,
    SlurmSection,
)
from gpulane.schedulers.slurm.setup.syntax import value_of
from gpulane.targets.batch.cards import UNNAMED

Runs = list[tuple[str, AlikeCards]]  # what a group's nodes offer, each with its GRES type


def typed(group: Group, *known: Iterable[str]) -> Runs:
    """A group's cards and slices with their types, each in the first spelling that is `known`."""

    def kind_of(run: AlikeCards) -> str:
        for kinds in known:
            if alike := [kind for kind in kinds if AlikeCards(kind, 1).label == run.label]:
                return run.model if run.model in alike else alike[0]
        return "" if run.label == UNNAMED.lower() else run.label

    def of_slice(profile: str, card: AlikeCards) -> tuple[str, AlikeCards]:
        """A site's type may name the card too, as a100_3g.20gb does."""
        names = {kind: parse(kind) for kinds in known for kind in kinds}
        models = (None, parse(card.model).model)
        alike = (k for k, name in names.items() if k.endswith(profile) and name.model in models)
        return next(alike, profile), AlikeCards(profile, 1)

    said = group.own(SlurmGroupKeys).gres_type
    types = ["" if kind == NO_TYPE else kind for kind in said or map(kind_of, group.gpus)]
    runs = list(zip(types, group.gpus, strict=False))
    if not any(group.layouts):
        return runs
    whole = [(kind, AlikeCards(run.model, 1)) for kind, run in runs for _ in range(run.count)]
    return [
        run
        for (kind, card), layout in zip(whole, group.layouts, strict=True)
        for run in [of_slice(profile, card) for profile in layout] or [(kind, card)]
    ]


def shares_for(group: Group) -> dict[str, int] | None:
    """The shards for a group's nodes, as `shares_in` gives them. None leaves theirs alone."""
    if group.shares is None:
        return None
    return {"shard": group.shares * group.offered_count} if group.shares > 1 and group.gpus else {}


def slice_lines(group: Group, runs: Runs, found: cards.Cards, earlier: Sequence[str]) -> list[str]:
    """The lines of gres.conf for a node whose cards `mig` cuts or makes whole."""
    types = [kind for kind, run in runs for _ in range(run.count)]
    return slices.lines_for(group, types, found, earlier)


def counts_of(runs: Runs) -> Counts:
    return dict(Counter(kind for kind, run in runs for _ in range(run.count)))


def size_of(group: Group) -> dict[str, str]:
    """The words for the line of a node that has no twin."""
    size = {"CPUs": group.cpus, "RealMemory": group.memory}
    return {key: str(value) for key, value in size.items() if value}


def spare_cpus(group: Group) -> str | None:
    """The MaxCPUsPerNode of the group's partition for jobs without GPUs, if it has one."""
    if group.gpus and group.reserved_cpus and group.cpus and group.cpus > group.reserved_cpus:
        return str(group.cpus - group.reserved_cpus)
    return None


class SlurmGoals:
    """The goals of one apply. `live` is None if the controller is down. Raises Refused."""

    def __init__(self, setup: Setup, files: SlurmFiles, live: Records | None) -> None:
        self._setup, self._files, self._live = setup, files, live or {}
        self._conf, self._is_up = files.central, live is not None
        self._section = setup.cluster.section(SlurmSection)
        self._drains = Drains(setup)
        self._mates = {group.name: self._listed(group) for group in setup.cluster.gpu_groups}
        self._made: dict[str, dict[str, str]] = {}  # the words of each partition to make
        self.runs = {
            host: self._runs(host) for host, group in setup.nodes.items() if group.says("gpus")
        }
        self.lacking = self._find_lacking()
        found = on_each(setup.nodes, self._gpu_goal)
        moves = {host: self._moves(host) for host in setup.nodes}
        self.goals: dict[str, NodeGoal] = {}
        for host, goal in found.items():
            goal = self._with_partitions(host, goal, moves)
            if goal != NodeGoal(name=goal.name):
                self.goals[host] = goal

    @property
    def gives_first_gpus(self) -> bool:
        """Whether a node that has no GPUs in Slurm gets some."""
        return any(not (self._conf.gpus_of(h) or self._offered(h)) for h in self._setup.gpu_nodes)

    @property
    def is_blank(self) -> bool:
        """Whether the site has no GPUs yet."""
        return not (self._conf.types or any(map(self._offered, self._live)))

    def _find_lacking(self) -> set[str]:
        """The nodes for which the running controller offers other GPUs than the file says."""
        return {
            host
            for host, runs in self.runs.items()
            if self._record(host) or (self._is_up and not self._conf.is_dormant(host))
            if not serves(self._offered(host), counts_of(runs)) or self._lacks_shares(host)
        }

    def _lacks_shares(self, host: str) -> bool:
        record = self._record(host)
        return shares_for(self._setup.nodes[host]) not in (None, record and shares_in(record.gres))

    def is_outdated(self) -> bool:
        """Whether the controller lacks a membership that both the file and slurm.conf give."""
        return any(
            name in self._conf.partitions_of(host) and name not in record.partitions
            for host, group in self._setup.nodes.items()
            if (record := self._record(host))
            for name in group.own(SlurmGroupKeys).partition or ()
        )

    def _listed(self, group: Group) -> list[str]:
        """The group's nodes that have GPUs in slurm.conf, or else all that are in it."""
        listed = [host for host in group.hosts if short_name(host) in self._conf.nodes]
        return list(filter(self._conf.gpus_of, listed)) or listed

    def _record(self, host: str) -> NodeRecord | None:
        return self._live.get(short_name(host))

    def _offered(self, host: str) -> Counts:
        record = self._record(host)
        return gpus_in(record.gres) if record else {}

    def _is_dynamic(self, host: str) -> bool:
        """Whether the node was made by `slurmd -Z` or `scontrol create`, and has no line."""
        record = self._record(host)
        is_listed = short_name(host) in self._conf.nodes
        return bool(record and record.is_in("DYNAMIC_NORM", "DYNAMIC") and not is_listed)

    def _runs(self, host: str) -> Runs:
        group, conf = self._setup.nodes[host], self._conf
        twin = conf.gpus_of(self._mates[group.name][0]) if self._mates.get(group.name) else {}
        return typed(group, conf.gpus_of(host), self._offered(host), twin, conf.types)

    # GPUs

    def _gpu_goal(self, host: str) -> NodeGoal:
        group, node = self._setup.nodes[host], self._conf.nodes.get(short_name(host))
        record = self._record(host)
        goal = NodeGoal(name=node.name if node else record.name if record else host)
        if host not in self.runs:
            return goal
        wanted, offered, recut = counts_of(self.runs[host]), self._offered(host), self._setup.recut
        if self._is_dynamic(host):
            if serves(offered, wanted) and not (self._lacks_shares(host) or host in recut):
                return goal
            message = f"{host} is a dynamic node, whose Gres is not in slurm.conf"
            raise group.refusal(message, "gpus", fix="Change it in its slurmd's --conf.")
        if not node and wanted:
            twin = next((m for m in self._mates[group.name] if self._is_twin(m, host)), None)
            node = self._conf.nodes[short_name(twin)] if twin else None
            goal = replace(goal, size=size_of(group), twin=twin)
        present = node.gpus if node else {}
        # The controller may show a type that only gres.conf or AutoDetect gives.
        is_done = goal.size is None and (
            present == wanted or (offered == wanted and serves(offered, present))
        )
        lines = device_lines_for(self._files.gres_source(host), goal)
        gres, shares = node.get("Gres") if node else "", shares_for(group)
        has_slices = any(parse(kind).profile for kind in (*present, *wanted))
        try:
            if group.says("mig") and has_slices and (host in recut or not is_done):
                edit: CardEdit | None = self._recutting(host, goal, present, shares_in(gres))
            elif is_done:
                edit = None if any(group.layouts) else self._mending(host, present)
            else:
                edit = self._edit(host, goal, present)
            unshared = edit or CardEdit(before=present, after=present, files={})
            if shares not in (None, shares_in(devices.gres_after(gres, unshared, lines))):
                edit, is_done = replace(unshared, shards=sum((shares or {}).values())), False
            if not edit:
                return goal
            gres = devices.gres_after(gres, edit, lines)
        except BadInput as error:
            raise group.refusal(f"{host}: {error.message}", "mig", "gpus", fix=error.fix) from None
        return replace(goal, cards=edit, gres=None if is_done else gres)

    def _recutting(
        self, host: str, goal: NodeGoal, present: Counts, shares: dict[str, int]
    ) -> CardEdit:
        """The edit for a node whose slices change. Raises BadInput."""
        group, source = self._setup.nodes[host], self._files.gres_source(host)
        runs, found = self.runs[host], cards.read_cards(self._setup.machine(host))
        if shares and group.shares is None:
            message = f"its cards are shared by {' and '.join(shares)}, which 'mig' would end"
            raise BadInput(message, fix="To end that, say shares: 1.")
        lines = []
        if source.detects(goal.twin or host):
            _check_detected(counts_of(runs), present, found)
        else:
            lines = slice_lines(group, runs, found, device_lines_for(source, goal))
        return CardEdit(before=present, after=counts_of(runs), files={}, recut=lines)

    def _is_twin(self, mate: str, host: str) -> bool:
        """Whether a node of the same group is of the size that the file gives a new one."""
        node, size = self._conf.nodes[short_name(mate)], size_of(self._setup.nodes[host])
        return all(node.get(key) in ("", value) for key, value in size.items()) and (
            "RealMemory" not in size or bool(node.get("RealMemory"))
        )

    def _edit(self, host: str, goal: NodeGoal, present: Counts) -> CardEdit:
        source, wanted = self._files.gres_source(host), counts_of(self.runs[host])
        found = cards.read_cards(self._setup.machine(host)) if wanted else {}
        detects = source.detects(goal.twin or host)
        if detects:
            _check_detected(wanted, present, found)
        is_first = not present or goal.size is not None
        if is_first:  # a line for all nodes is not this one's if it is for others' type
            others = set(self._conf.types) - set(wanted)
            present = devices.declared(
                [
                    line
                    for line in device_lines_for(source, goal)
                    if value_of(line, "NodeName") or value_of(line, "Type") not in others
                ]
            )
        return CardEdit(
            before=present,
            after=wanted,
            files=cards.files_by_type(self.runs[host], found),
            is_first=is_first,
            detects=detects,
            misplaced=misplaced(device_lines_for(source, goal), self.runs[host], found)
            if is_first
            else frozenset(),
        )

    def _mending(self, host: str, present: Counts) -> CardEdit | None:
        """For a node whose Gres is right, the edit of a gres.conf that fails it.

        One that the site wrote stays as it is while Slurm takes the node.
        """
        own, record = self._files.of(host), self._record(host)
        lines, written = own.device_lines(host), self._files.written(host).device_lines(host)
        if not present or own.detects(host):
            return None
        is_unfinished = self._drains.was_changed(host)
        if devices.covers(lines, present):
            found = cards.read_cards(self._setup.machine(host)) if is_unfinished else {}
            needs_edit = bool(misplaced(lines, self.runs[host], found))
        else:
            is_invalid = record is not None and record.is_in(*INVALID)
            is_unused = host in self.lacking
            is_bare = is_invalid and not devices.declared(lines)
            is_drifted = devices.covers(written, present) and host not in self._setup.outages
            needs_edit = is_unfinished or is_unused or is_bare or is_drifted
        return self._edit(host, NodeGoal(name=host), {}) if needs_edit else None

    # Partitions

    def _moves(self, host: str) -> tuple[list[str], tuple[str, ...]]:
        """The partitions that a node joins, and those that it leaves."""
        group, record = self._setup.nodes[host], self._record(host)
        is_listed = short_name(host) in self._conf.nodes
        if not (group.gpus or is_listed or record):
            return [], ()
        written, running = self._conf.partitions_of(host), record.partitions if record else ()
        said = group.own(SlurmGroupKeys).partition
        wanted = list(said or self._unsaid_partitions(host, [*written, *running]))
        if spare_cpus(group):
            wanted.append(self._section.spare_partition(group))
        joins = [name for name in wanted if name not in written and name not in running]
        others = running if self._is_dynamic(host) else written
        # What scontrol has changed, and a restart would undo, is not the file's to change.
        leaves = tuple(
            n for n in others if said and n not in wanted and (n in running or not record)
        )
        if self._is_dynamic(host) and (joins or leaves):
            message = f"{host} is a dynamic node, which its features put in partitions"
            raise group.refusal(message, "partition", fix="Change them, or the NodeSet.")
        return joins, leaves

    def _unsaid_partitions(self, host: str, present: list[str]) -> Sequence[str]:
        """Where a node goes if its group doesn't say. One that has a partition stays as it is."""
        group, conf = self._setup.nodes[host], self._conf
        if group.gpus and self._section.partition:
            return [self._section.partition]
        if not group.gpus or present or conf.gpus_of(host):
            return []
        if found := self._common(self._mates[group.name]) or self._common(self._gpu_nodes):
            return found
        if any(each.get("Nodes").upper() == "ALL" for each in conf.partitions.values()):
            return []
        if USUAL_PARTITION in conf.partitions or not any(map(conf.partitions_of, self._gpu_nodes)):
            return [USUAL_PARTITION]
        raise group.refusal(
            f"{host} is in no partition, and the site's GPU nodes have none in common",
            "hosts",
            fix=f"Give the group a 'partition', such as one of: {', '.join(conf.partitions)}.",
        )

    @cached_property
    def _gpu_nodes(self) -> list[str]:
        return [name for name, node in self._conf.nodes.items() if node.gpus]

    def _common(self, hosts: Sequence[str]) -> list[str]:
        """The partitions that hold all of these nodes that are in any."""
        names = set(map(short_name, hosts)) & set().union(*self._conf.members.values())
        return [name for name, members in self._conf.members.items() if names and names <= members]

    def _with_partitions(
        self, host: str, goal: NodeGoal, moves: dict[str, tuple[list[str], tuple[str, ...]]]
    ) -> NodeGoal:
        group, (joins, leaves) = self._setup.nodes[host], moves[host]
        spare, limit = self._section.spare_partition(group), spare_cpus(group)
        for name in joins:
            if name not in self._conf.partitions and name not in self._made:
                members = [each for each, (own, _) in moves.items() if name in own]
                words = policy.inherited(_bases(self._conf, members))
                if limit and name == spare:
                    words = {k: v for k, v in words.items() if k.lower() != "maxcpuspernode"}
                    words["MaxCPUsPerNode"] = limit
                state = {} if "state" in map(str.lower, words) else {"State": "UP"}
                self._made[name] = words | state
        present = self._conf.partitions.get(spare)
        is_other = present and present.get("MaxCPUsPerNode") != limit
        return replace(
            goal,
            joins={name: self._made.get(name, {}) for name in joins},
            leaves=leaves,
            cpu_limits={spare: limit} if limit and is_other else {},
        )


def misplaced(lines: Sequence[str], runs: Runs, found: cards.Cards) -> frozenset[str]:
    """The device files that these lines give a type which is another of a mixed node's cards'."""
    if not cards.is_mixed(found) or any(parse(kind).profile for kind, _ in runs):
        return frozenset()
    files = cards.files_by_type(runs, found)
    return frozenset(
        file
        for line in lines
        for file in devices.files_of([line])
        if file not in files.get(value_of(line, "Type") or "", [file])
    )


def _check_detected(wanted: Counts, present: Counts, found: cards.Cards) -> None:
    """Raise BadInput for GPUs that AutoDetect would not find among these cards."""
    names = [gpu.name.lower().replace(" ", "_") for gpu in found.values()]
    for kind, count in wanted.items():
        seen = sum(kind.lower() in name for name in names)
        if names and count > max(seen, present.get(kind, 0)) and not parse(kind).profile:
            raise BadInput(
                f"AutoDetect would find {seen} of the {count} cards of the type {kind}",
                fix=f"A type must be part of a card's name: {', '.join(dict.fromkeys(names))}.",
            )


def _bases(conf: SlurmConf, hosts: Sequence[str]) -> list[Definition]:
    """The partitions whose restrictions a new one for these nodes inherits: one for each node."""
    every = sorted(conf.partitions, key=lambda n: not is_yes(conf.partitions[n].get("Default")))
    names = (
        next((name for name in every if short_name(host) in conf.members[name]), None)
        for host in hosts
    )
    return [conf.partitions[name] for name in list(filter(None, dict.fromkeys(names))) or every[:1]]
