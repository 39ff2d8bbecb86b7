"""Order the changes of an apply or a revert, so that the other nodes keep taking jobs.

Slurm drains a node whose slurmd lacks the GPUs that the controller expects of it. So the
controller learns of a node's GPUs only while that node is drained and idle. It also keeps the types
with which a node first registers after its own start, so it must restart after the node's slurmd.

1. Together, the nodes that the controller's first restart reaches whatever we do.
2. Rolling, the other nodes whose own GPUs or jobs are affected. Each gets its own files, then the
   controller's files gain its part, and then its slurmd and slurmctld restart.
3. The nodes that Slurm doesn't know compute, and are written into the controller's files.
4. Without a drain, the other slurmd whose files have changed restart, which ends no job.
5. The daemons restart for the new nodes, as every slurmd must know of them before slurmctld does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import partial

from msgspec.structs import replace

from gpulane.cluster import proof
from gpulane.cluster.changes import Action, Change, Phase, Rolling, Stage
from gpulane.cluster.drains import Drains
from gpulane.cluster.hosts import short_name
from gpulane.cluster.setup import Setup
from gpulane.schedulers.slurm.drains import INVALID
from gpulane.schedulers.slurm.setup import slices
from gpulane.schedulers.slurm.setup.config import SlurmConf, gpus_in, serves, shares_in
from gpulane.schedulers.slurm.setup.controller import REREAD, Records, SlurmController
from gpulane.schedulers.slurm.setup.files import SlurmFiles
from gpulane.schedulers.slurm.setup.syntax import Texts


class SlurmOrder:
    """The phases for these changes. `live` is None if the controller is down.

    `without` gives the controller's files with all the changes but those about some nodes.
    `is_half_confined` says that the files confine, and not every slurmd has read that yet.
    """

    def __init__(
        self,
        setup: Setup,
        slurm: SlurmController,
        files: SlurmFiles,
        live: Records | None,
        changes: list[Change],
        without: Callable[[Collection[str]], Texts],
        is_half_confined: bool = False,
    ) -> None:
        self._is_half_confined = is_half_confined
        self.unaware: Collection[str] = ()  # nodes whose slurmd must read its hooks, drained or not
        self._setup, self._files, self._live, self._without = setup, files, live, without
        self._slurm, self._drains = slurm, Drains(setup)
        self._central = [change for change in changes if change.setting.host == setup.controller]
        self._paths = {change.setting.name for change in self._central}
        self._own: dict[str, list[Change]] = {host: [] for host in setup.nodes}
        for change in changes:
            host, path = change.setting.host, change.setting.name
            if host in self._own and not (path in self._paths and path in files.shared(host)):
                self._own[host] += [] if host == setup.controller else [change]
        self.after = files.central.with_texts({c.setting.name: c.after for c in self._central})
        self._with_slurmd = dict.fromkeys(filter(self._has_slurmd, setup.nodes))

    def after_on(self, host: str) -> SlurmConf:
        """The files that a host will read."""
        shared = [c for c in self._central if c.setting.name in self._files.shared(host)]
        return self._files.of(host).with_texts(
            {change.setting.name: change.after for change in shared + self._own[host]}
        )

    def disturbed(self, lacking: Collection[str]) -> list[str]:
        """The nodes to drain. The controller offers other GPUs than it should for `lacking`."""
        return [
            host
            for host in self._setup.nodes
            if host in lacking
            or self._is_owed(host)
            or self._is_confined_anew(host)
            or not self._keeps_its_gpus(host)
        ]

    def bystanders(self, disturbed: Collection[str]) -> list[str]:
        """The other nodes whose slurmd must read its files again."""
        return [
            host
            for host in self._with_slurmd
            if host not in disturbed
            if host in self.unaware
            or self._own[host]
            or self._follows(host)
            or self._is_due(host, REREAD)
        ]

    def phases(
        self,
        *,
        lacking: Collection[str] = (),
        is_outdated: bool = False,
        leaves: Sequence[str] = (),
        confirms: Collection[str] = (),
        unrestartable: Collection[str] = (),
        opening: Sequence[Change] = (),
        closing: Sequence[Change] = (),
    ) -> list[Phase]:
        """`is_outdated` says that the controller must restart, even if its files don't change.

        `leaves` is what the controller's journal is to note for a later apply. `opening` has
        changes on any hosts that must come before the controller's first. `closing` has changes on
        nodes that must come after their drains, and before the last restart of an `unaware` one.
        """
        disturbed = self.disturbed(lacking)
        new = [host for host in disturbed if self._is_new(host)]
        first = [host for host in disturbed if host not in new and self._cannot_wait(host)]
        rolling = [host for host in disturbed if host not in {*new, *first}]
        # A follower's slurmd sees only a step on the way, unless its step is the only one.
        steps = bool(first) + len(rolling) + bool(new)
        again = [h for h in (*first, *rolling) if steps > 1 and self._follows(h)]
        again += {change.setting.host for change in closing} & {*self.unaware} & {*first, *rolling}
        rereading = [*self.bystanders(disturbed), *(h for h in again if h in self._with_slurmd)]
        spared = {*unrestartable, *(self._setup.outages.keys() - set(self.unaware))}
        rereading = [host for host in rereading if host not in spared]
        walk = _ControllerWalk(self._central, self._without, disturbed)
        is_owed = is_outdated or self._setup.owes(self._slurm.restart_of_slurmctld())
        changing = {*lacking, *new, *(h for h in disturbed if not self._keeps_its_gpus(h))}

        def step(hosts: Collection[str], walk: _ControllerWalk) -> Stage:
            """The controller's part for these nodes. It restarts here only if it must."""
            is_first = walk.is_at_start
            reached, changes = walk.step([h for h in hosts if h not in self._setup.skipped])
            is_needed = changes or (is_first and is_owed) or not reached.isdisjoint(lacking)
            # A configless slurmd has its files from the running controller.
            can_wait = reached & changing & {*self._with_slurmd} and not self._files.is_configless
            return Stage(
                changes=[*opening, *changes] if is_first else changes,
                actions=[self._slurm.restart_of_slurmctld()] if is_needed and not can_wait else [],
                obliges=[
                    *self._obliged(walk, changes, rereading, is_first=is_first),
                    *(_owed(self._setup.controller, name) for name in leaves),
                ],
            )

        def joined(central: Stage, hosts: list[str]) -> Stage:
            """A step of the controller's, with these nodes' drains, files and restarts."""
            running = [host for host in hosts if host in self._with_slurmd]
            actions = list(central.actions)
            actions += (slices.linking(self._setup.machine(h)) for h in filter(self._links, hosts))
            actions += (self._slurm.restart_of_slurmd(h, awaits=h not in changing) for h in running)
            if anew := [host for host in running if host in changing]:
                actions.append(self._slurm.restart_of_slurmctld(anew))
            return replace(
                central,
                drains=hosts,
                changes=central.changes + [change for host in hosts for change in self._own[host]],
                actions=actions,
                confirms=[host for host in hosts if host in confirms],
            )

        phases: list[Phase] = []
        if first or self._live is None:
            phases.append(joined(step(first, walk), first))
        # The plan shows the rolling nodes' steps as one, and the roll-out takes them afresh.
        ahead = copy(walk)
        phases.append(
            Rolling(
                stages={host: joined(Stage(), [host]) for host in rolling},
                shared=step(rolling, ahead) if rolling or not new else Stage(),
                share=partial(step, walk=walk),
            )
        )
        others = self._undrained(disturbed, rereading, closing)
        if not new:
            return [*phases, others]
        adding = joined(step(new, ahead), new)
        proofs = [self._proof(host) for host in new if proof.can_compute(self._setup, host)]
        phases += [
            Stage(actions=proofs),
            Stage(changes=adding.changes, obliges=adding.obliges + adding.actions),
        ]
        start = Stage(actions=adding.actions, confirms=adding.confirms)
        return [*phases, *((start, others) if self._files.is_configless else (others, start))]

    def _undrained(
        self, disturbed: Collection[str], rereading: Collection[str], closing: Sequence[Change]
    ) -> Rolling:
        """The files of the nodes that aren't drained, and the restarts that need no drain."""
        stages = {
            h: Stage(changes=[] if h in disturbed else [*own]) for h, own in self._own.items()
        }
        for change in closing:
            stages[change.setting.host].changes.append(change)
        for host in self._setup.nodes:
            if host in rereading:
                restart = self._slurm.restart_of_slurmd(host, awaits=True)
                restart = replace(restart, remarks=("to read the final files; jobs carry on",))
                stages[host] = replace(
                    stages[host], actions=[restart], obliges=[_owed(host, REREAD)]
                )
        return Rolling(stages=stages)

    def _obliged(
        self, walk: _ControllerWalk, changes: list[Change], rereading: list[str], *, is_first: bool
    ) -> list[Action]:
        """The restarts to note in followers' journals, as their files will now look done."""
        obliged = []
        if is_first:
            waiting = [
                h for h in walk.waiting if self._files.shared(h) and self._is_confined_anew(h)
            ]
            obliged += [self._setup.restart(host, "slurmd") for host in waiting]
        if changes and not walk.waiting:
            obliged += (_owed(host, REREAD) for host in rereading if self._follows(host))
        return [action for action in obliged if action.host not in self._setup.skipped]

    def _proof(self, host: str) -> Action:
        run = partial(proof.prove, self._setup, host)
        return Action(host=host, name="compute on its GPUs", run=run, is_journalled=False)

    def _links(self, host: str) -> bool:
        """Whether the node's gres.conf names links to slices' device files, before or after."""
        return any(slices.has_links(c, host) for c in (self._files.of(host), self.after_on(host)))

    def _follows(self, host: str) -> bool:
        return not self._paths.isdisjoint(self._files.shared(host))

    def _is_due(self, host: str, name: str) -> bool:
        return name in self._setup.journal(host).content.due

    def _is_owed(self, host: str) -> bool:
        """Whether an interrupted run has left a restart that needs a drain."""
        restart = self._setup.restart(host, "slurmd")
        if host not in self._with_slurmd or not self._setup.owes(restart):
            return False
        is_plain = self._is_due(host, REREAD) and not self._is_due(host, restart.name)
        return self._drains.holds(host) or not is_plain

    def _is_confined_anew(self, host: str) -> bool:
        """Whether its slurmd must begin or cease to confine jobs."""
        before, after = self._files.of(host), self.after_on(host)
        is_unread = self._is_half_confined and before.cgroup_path in self._files.shared(host)
        is_changed = all(before.confinement) != all(after.confinement)
        return host in self._with_slurmd and (is_changed or is_unread)

    def _keeps_its_gpus(self, host: str) -> bool:
        """Whether neither its slurmd nor the controller has anything to learn about them."""
        name, central = short_name(host), self._files.central
        if (name in central.nodes) != (name in self.after.nodes):
            return False
        if host not in self._with_slurmd:
            return True
        if host in self._setup.recut:
            return False

        def seen(conf: SlurmConf) -> object:
            gpus = conf.gpus_of(host)
            return gpus, conf.shares_of(host), conf.devices_of(host) if gpus else []

        if self._drains.was_changed(host) and self._is_half_restarted(host):
            return False
        is_same = seen(self._files.of(host)) == seen(self.after_on(host))
        before, after = ((c.gpus_of(host), c.shares_of(host)) for c in (central, self.after))
        return is_same and before == after

    def _is_half_restarted(self, host: str) -> bool:
        """Whether an interrupted run may have left the controller with a node's earlier GPUs."""
        record = (self._live or {}).get(short_name(host))
        if (
            not record
            or self._is_owed(host)
            or self._setup.owes(self._slurm.restart_of_slurmctld())
        ):
            return True
        is_stale = not _offers(record.gres, self.after, host)
        return not self._is_dynamic(host) and (is_stale or record.is_in(*INVALID))

    def _has_slurmd(self, host: str) -> bool:
        if short_name(host) in (self._live or {}):
            return short_name(host) in self.after.nodes or self._is_dynamic(host)
        return short_name(host) in self.after.nodes and not self.after.is_dormant(host)

    def _is_dynamic(self, host: str) -> bool:
        name = short_name(host)
        is_listed = name in self._files.central.nodes or name in self.after.nodes
        return name in (self._live or {}) and not is_listed

    def _is_new(self, host: str) -> bool:
        known = self._files.central.nodes if self._live is None else self._live
        return short_name(host) not in known and host in self._with_slurmd

    def _cannot_wait(self, host: str) -> bool:
        """Whether the controller's first restart reaches this node, as its lines are there already.

        The admin may have written them. One that an interrupted run left is drained already, and
        so can roll, unless the controller is down: then its part may be what brings that back.
        """
        if self._drains.was_changed(host):
            return self._live is None
        record = (self._live or {}).get(short_name(host))
        return record is not None and not _offers(record.gres, self._files.central, host)


def _offers(gres: str, conf: SlurmConf, host: str) -> bool:
    """Whether the Gres that the controller shows for a node is the one in these files."""
    return serves(gpus_in(gres), conf.gpus_of(host)) and shares_in(gres) == conf.shares_of(host)


def _owed(host: str, name: str) -> Action:
    """What to note in a host's journal. The restart of its daemon takes it out."""
    return Action(host=host, name=name, run=lambda: None)


class _ControllerWalk:
    """Takes the controller's files to their final form, a few nodes at a time."""

    def __init__(
        self, final: list[Change], without: Callable[[Collection[str]], Texts], nodes: list[str]
    ) -> None:
        self._final, self._without = final, without
        self._texts = {change.setting.name: change.before for change in final}
        self.waiting = nodes
        self.is_at_start = True

    def step(self, hosts: Collection[str]) -> tuple[set[str], list[Change]]:
        """Those of the hosts that are reached now, and the changes that add their part."""
        reached, before = set(hosts).intersection(self.waiting), self._texts
        self.waiting, self.is_at_start = [h for h in self.waiting if h not in reached], False
        self._texts = {change.setting.name: change.after for change in self._final}
        if self.waiting:
            partly = self._without(self.waiting)
            self._texts = {path: partly.get(path, text) for path, text in self._texts.items()}
        return reached, [
            replace(change, before=before[path], after=self._texts[path])
            for change in self._final
            if before[path := change.setting.name] != self._texts[path]
        ]
