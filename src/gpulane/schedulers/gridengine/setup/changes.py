"""Give Grid Engine its GPUs, or fit the file to the set-up that the site has."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from gpulane.cluster.changes import Change, Phase, Setting, Stage
from gpulane.cluster.hosts import compress, short_name
from gpulane.cluster.install import live as install
from gpulane.cluster.machine import HostFile
from gpulane.cluster.model import Cluster, Group
from gpulane.cluster.setup import Outage, Setup, on_each
from gpulane.cluster.survey import SiteSurvey
from gpulane.config.kinds import Key, section
from gpulane.errors import Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.job.units import counted
from gpulane.schedulers.gridengine.setup import (
    draining,
    objects,
    rendered,
    starter,
    survey,
)
from gpulane.schedulers.gridengine.setup.cell import (
    OF_ONE_HOST,
    READ_CELL,
    SENSORS,
    SgeCell,
    object_key,
)
from gpulane.schedulers.gridengine.setup.consequences import (
    READ_DEFAULTS,
    READ_JOBS,
    CellComparison,
    parse_jobs,
)
from gpulane.schedulers.gridengine.setup.control import GridEngineControl
from gpulane.schedulers.gridengine.setup.edits import CellEditor
from gpulane.schedulers.gridengine.setup.health import install as health
from gpulane.schedulers.gridengine.setup.health import job_hooks
from gpulane.schedulers.gridengine.setup.health.settings import SENSOR, LoadSensors
from gpulane.schedulers.gridengine.setup.offers import GpuOffer, counters, offers_of
from gpulane.schedulers.gridengine.setup.policy import restrictions
from gpulane.schedulers.gridengine.setup.qconf import QconfObject, by_references, staged
from gpulane.schedulers.gridengine.setup.rollout_drains import RolloutDrains
from gpulane.schedulers.gridengine.setup.section import (
    NO_RESOURCE,
    GridEngineGroupKeys,
    GridEngineSection,
    has_slices,
    require_cpus,
)
from gpulane.schedulers.gridengine.setup.turns import Part, in_turns
from gpulane.schedulers.gridengine.setup.undoing import undone_for

_LAYERS = {"complex": 1, "quota": 2, "queue": 2, "host": 3, "hostgroup": 4}
_GPU_QUEUE_LAYER = 5
_COUNT_DEVICES = """\
ls /dev/nvidia[0-9]* 2>/dev/null | wc -l; nvidia-smi -L 2>/dev/null | grep -c UUID || :"""


class GridEngineSetup(Setup):
    """Edits Grid Engine's objects. Nothing restarts, so few applies need a drain."""

    sections: ClassVar[Mapping[str, Key]] = {
        "gridengine": Key(section(GridEngineSection), "Grid Engine's settings")
    }
    group_keys = GridEngineGroupKeys
    keeps_cpus = True
    can_drain = True
    node_control = GridEngineControl
    checks_health = True
    offers_slices = True
    services = ("gridengine-exec.service", "sgeexecd.service")
    kept_variables = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT")
    guide = rendered.GUIDE

    @classmethod
    def check(cls, cluster: Cluster) -> Iterable[str]:
        settings = cluster.section(GridEngineSection)
        pairs = (settings.queue, settings.general_queue), (settings.resource, settings.forced)
        problem = None
        if any(one and one == other for one, other in pairs):
            problem = "the two queues, and the two complexes, need different names"
        elif settings.assign == "rsmap" and settings.count_on == "queue":
            problem = "an RSMAP is counted on the host"
        elif settings.resource == NO_RESOURCE and (settings.per == "job" or settings.count_on):
            problem = (
                "without a resource a slot stands for a GPU, so 'per' and 'count_on' can't hold"
            )
        if problem:
            raise Refused(problem, where=cluster.places["gridengine"])
        for group in cluster.gpu_groups:
            if group.says("reserved_cpus"):
                require_cpus(group)
            kinds = dict.fromkeys(cards.model for cards in group.offered)
            if any(group.layouts) and len(kinds) > 1:
                raise group.refusal(
                    f"Grid Engine would count a host's {' and '.join(kinds)} as one kind of GPU, "
                    "so a job that asks for one could get another",
                    "mig",
                    fix="Give all of a host's cards one profile. Other hosts may have another.",
                )
        return ()

    @classmethod
    def survey(cls, hosts: Sequence[Host], target: Any) -> SiteSurvey:
        [output] = target.survey(READ_CELL) if target else [""]
        if output:
            return survey.from_cell(SgeCell.parse(output), hosts, target.settings.gpu_resource)
        return survey.from_hosts(hosts)

    @classmethod
    def render(cls, cluster: Cluster) -> dict[str, str]:
        return rendered.render(cluster) if cluster.gpu_groups else {}

    @classmethod
    def guides(cls, cluster: Cluster) -> dict[str, str]:
        has_check = cluster.health and cluster.gpu_groups
        return super().guides(cluster) | {
            "Check health": rendered.HEALTH_GUIDE if has_check else ""
        }

    def stages(self) -> list[Phase]:
        before, resource = self._cell, self._settings.resource
        editor = self._editor(job_hooks.unwrapped(before), self.nodes)
        editor.edit()
        self.warnings += editor.warnings
        after = editor.cell
        self._health.edit(after)
        old, new = offers_of(before, resource), offers_of(after, resource)
        files = on_each(self.gpu_nodes, partial(self._starter_changes, after, new))
        for host, own in self._health.file_changes(after).items():
            files[host] += own
        self._require_devices(old, new, after)
        changes = self._object_changes(after, old, new)
        drains = self._compare(after, is_revert=False) if changes else []
        disabled = self._drains.born_disabled(after, old) if changes else []
        changes += self._health.sensor_changes()
        # A count that 'mig' changes needs the drain even if someone has cut the cards already.
        recut = [
            host
            for host, group in self.gpu_nodes.items()
            if (offer := old.get(short_name(host))) and offer.count
            if host in self.recut or (any(group.layouts) and offer.count != group.offered_count)
        ]
        if not recut:
            stages = staged([*(one for own in files.values() for one in own), *changes], drains)
            return self._drains.keeping_disabled(stages, disabled)
        if drains or disabled or staged(changes)[1:]:
            raise self.nodes[recut[0]].refusal(
                "a new layout can't roll out together with the file's other edits",
                "mig",
                fix="Apply those first, and then the layout.",
            )
        turns = {
            host: Stage(changes=own, drains=[host] if host in recut else [])
            for host, own in files.items()
            if own or host in recut
        }
        rolling = in_turns(turns, staged(changes)[0].changes, partial(self._recut_part, recut))
        return [rolling, *self._drains.keeping_disabled([], [])]

    def setting(self, host: str, kind: str, name: str) -> Setting:
        if kind == QconfObject.kind:
            first, _, own = name.partition(" ")
            return LoadSensors(self, own) if first == SENSORS else self._object(name)
        if kind == HostFile.kind and name in health.FILES:
            return health.file_setting(self, host, name)
        return super().setting(host, kind, name)

    def journalled_hosts(self) -> list[str]:
        """The nodes count only if they may have files of ours, so others' need no login."""
        entries = self.journal(self.controller).content.entries
        cell, settings = self._cell, self._settings
        methods = [cell.objects[f"queue {name}"]["starter_method"] for name in cell.names("queue")]
        texts = [*methods, *(entry.written or "" for entry in entries)]
        is_used = any(path in text for text in texts for path in (settings.starter_path, SENSOR))
        is_used |= bool(self.cluster.health)
        is_wanted = settings.assign != "none" and (
            settings.assign or not any(o.count for o in offers_of(cell, settings.resource).values())
        )
        hosts = [
            host
            for host, group in self.nodes.items()
            if (group.gpus and (is_used or is_wanted)) or self._starter_queues(cell, host)
        ]
        return [self.controller, *hosts]

    # Draining.

    def out_of_service(self) -> dict[str, Outage]:
        return self._drains.out_of_service()

    def drain_warnings(self, hosts: Iterable[str]) -> Iterable[str]:
        return self._drains.warnings(hosts)

    def open_intakes(self, host: str) -> list[str]:
        is_known = f"host {short_name(host)}" in self._cell.objects
        return [draining.quota_name(host)] if is_known else []

    def close(self, host: str, intakes: list[str]) -> None:
        self._drains.close(host)

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        return self._drains.reopen(host, intakes)

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        return self._drains.busy(hosts)

    # Reverting.

    def undone_for_nodes(self, setting: Setting, now: str | None, undone: str | None) -> str | None:
        others_check = bool(self._health.checked - set(map(short_name, self.nodes)))
        if setting.kind != QconfObject.kind:
            is_shared = setting.name in health.FILES and others_check
            if undone is None and (is_shared or self._others_use(setting.name)):
                return now  # the hosts may share the folder
            return super().undone_for_nodes(setting, now, undone)
        if setting.name.split()[0] not in OF_ONE_HOST and not self._others_take_part:
            return undone
        if setting.name == f"quota {health.QUOTA}" and not others_check:
            return undone
        if setting.name == "complex" and not others_check:
            return health.without_rows(now, undone)
        return undone_for(setting.name, now, undone, set(map(short_name, self.nodes)))

    def revert_stages(self, changes: list[Change]) -> list[Phase]:
        shared = by_references(c for c in changes if c.setting.kind == QconfObject.kind)
        files = [change for change in changes if change.setting.kind != QconfObject.kind]
        after = self._cell.copy()
        for change in shared:
            fields = None if change.after is None else objects.parse(change.after)
            after.put(object_key(change.setting.name), fields)
        self._require_whole(after)
        drains = self._compare(after, is_revert=True) if shared else []
        self._warn_of_leftovers(changes, drains)
        is_only_recut = not drains  # then the starter, which also serves whole cards, goes last
        drains += sorted(self.recut - set(drains)) if shared else []
        if not drains or not _can_roll(shared):
            return self._drains.keeping_disabled(staged([*shared, *files], drains), [])
        # A starter goes only once no queue names it, as the hosts may share its folder.
        kept = [change for change in files if change.after is not None and not is_only_recut]
        own = {host: [change for change in kept if change.setting.host == host] for host in drains}

        def part(reached: Collection[str]) -> Part:
            hosts = set(map(short_name, reached))
            return lambda change: undone_for(
                change.setting.name, change.before, change.after, hosts
            )

        turns = {host: Stage(changes=own[host], drains=[host]) for host in drains}
        rolling = in_turns(turns, shared, part)
        rest = Stage(changes=[one for one in files if one not in own.get(one.setting.host, ())])
        return [*self._drains.keeping_disabled([], []), rolling, rest]

    def _warn_of_leftovers(self, changes: Sequence[Change], drains: Sequence[str]) -> None:
        """Say what outlasts the health check."""
        gone = {change.setting.name for change in changes if SENSOR not in (change.after or "")}
        hosts = [host for host in self.nodes if f"{SENSORS} {host}" in gone]
        if drained := list(self._drains.lasting(hosts) if hosts else ()):
            self.warnings.append(f"{compress(drained)} stays drained until 'gpulane node return'")
        if job_hooks.JOB_HOOK in gone and self.busy([h for h in self.gpu_nodes if h not in drains]):
            self.warnings.append(
                f"{job_hooks.JOB_HOOK} stays if jobs still run, as they need it at their end; "
                "delete it afterwards"
            )

    def _others_use(self, method: str) -> bool:
        """Whether a host that this run leaves out has this starter method."""
        cell, chosen = self._cell, set(map(short_name, self.nodes))
        return any(
            cell.value(queue, "starter_method", host) == method
            for queue in cell.names("queue")
            for host in cell.hosts_of(queue) - chosen
        )

    @cached_property
    def _others_take_part(self) -> bool:
        """Whether the GPU set-up also reaches hosts that this run leaves out."""
        cell, resource = self._cell, self._settings.resource
        names, offers = set(counters(cell, resource)), offers_of(cell, resource)
        return any(
            host in offers
            or self._starter_queues(cell, host)
            or any(names & cell.resources(host, queue).keys() for queue in cell.queues_on(host))
            for host in set(cell.names("host")) - set(map(short_name, self.nodes))
        )

    def _require_whole(self, after: SgeCell) -> None:
        """Raise Refused if some hosts would get back a name that the others keep from the site."""
        for host in map(short_name, self.nodes):
            for place in (None, *after.queues_on(host)):
                for name in after.resources(host, place):
                    if not after.complex(name):
                        raise Refused(
                            f"{host} would be left with {name}, which the site would not have",
                            fix="Revert all the GPU hosts at once, while they are up.",
                        )

    # Planning.

    def _editor(self, cell: SgeCell, nodes: Mapping[str, Group]) -> CellEditor:
        return CellEditor(cell, self.cluster, nodes, has_rsmap=self._has_rsmap, is_own=self._is_own)

    def _recut_part(self, recut: Collection[str], reached: Collection[str]) -> Part:
        """The objects with only the new counts and models of the hosts that have been cut."""
        editor = self._editor(self._cell, {h: self.nodes[h] for h in recut if h in reached})
        editor.recut()
        return lambda change: editor.cell.text(object_key(change.setting.name)) or change.before

    def _object_changes(
        self, after: SgeCell, old: Mapping[str, GpuOffer], new: Mapping[str, GpuOffer]
    ) -> list[Change]:
        """The changes to objects. What makes a host's GPUs available comes after what guards them.

        So a run that is interrupted leaves none open, and the next one finds the host still to do.
        """
        before = self._cell
        gpu_queues = {queue for offer in new.values() for queue in offer.queues}
        spellings = {f"host {short_name(host)}": f"host {host}" for host in self.nodes}
        ranked = []
        for key in before.objects | after.objects:
            if before.objects.get(key) == after.objects.get(key):
                continue
            kind, _, name = key.partition(" ")
            was, now = before.objects.get(key, {}), after.objects.get(key, {})
            layer = _GPU_QUEUE_LAYER if kind == "queue" and name in gpu_queues else _LAYERS[kind]
            rank = layer
            if not now:
                rank = 9
            elif kind == "host" and name not in old and name in new and new[name].level == "host":
                rank = 8
            elif was and was.get("subordinate_list") != now.get("subordinate_list"):
                rank = 7  # it may name a new queue
            elif was and kind == "hostgroup":
                rank = 6
            setting = self._object(spellings.get(key, key))
            remarks = restrictions(now) if kind == "queue" and not was else ()
            ranked.append(
                (rank, Change(setting, before.text(key), after.text(key), layer, remarks))
            )
        return [change for _, change in sorted(ranked, key=lambda pair: pair[0])]

    def _compare(self, after: SgeCell, *, is_revert: bool) -> list[str]:
        """Add the consequences of bringing the site to `after`, and give the nodes to drain."""
        cut = {host for host, group in self.gpu_nodes.items() if any(group.layouts)}
        recut = set(map(short_name, cut | self.recut))
        comparison = CellComparison(self._cell, after, self._settings.resource, recut)
        run = GridEngineControl(self).run
        jobs, defaults = parse_jobs(run(READ_JOBS)), run(READ_DEFAULTS)
        # A revert gives back what the site had, and takes away only names that an apply brought.
        self.consequences += comparison.access(needs_consent=not is_revert)
        are_ours = is_revert or self._is_own
        self.consequences += comparison.losses(jobs, defaults, are_names_ours=are_ours)
        disturbed = comparison.disturbed()
        return [host for host in self.nodes if short_name(host) in disturbed]

    def _starter_changes(
        self, after: SgeCell, offers: Mapping[str, GpuOffer], host: str
    ) -> list[Change]:
        name = short_name(host)
        offer, using = offers.get(name), self._starter_queues(after, host)
        if not offer or not using:
            return []
        gpu = after.complex(offer.resource)
        rsmap = bool(gpu and gpu.type == "RSMAP") and self._settings.assign != "locks"
        # Hosts may share the file, so it names all the GPU queues, but for those in which this
        # host's jobs would take a card that nothing has counted.
        barred = set(using) - set(offer.queues) if not gpu or gpu.default else set()
        named = {queue for each in offers.values() for queue in each.queues} - barred
        slices, is_checked = has_slices(self.cluster), bool(self.cluster.health)
        wanted = starter.settings_for(gpu, named, rsmap=rsmap, slices=slices, health=is_checked)
        file = HostFile(self.machine(host), after.value(using[0], "starter_method", name), 0o755)
        return file.change(partial(starter.brought_to, wanted, set(using)))

    def _starter_queues(self, cell: SgeCell, host: str) -> list[str]:
        """The queues that have our starter method on a host."""
        name, is_ours = short_name(host), self._settings.is_our_starter
        return [q for q in cell.queues_on(name) if is_ours(cell.value(q, "starter_method", name))]

    def _require_devices(
        self, old: Mapping[str, GpuOffer], new: Mapping[str, GpuOffer], after: SgeCell
    ) -> None:
        """Raise Refused if a host is to offer more GPUs than before, and than it has."""

        def look(host: str) -> None:
            wanted = new[short_name(host)].count
            try:
                files, cards = map(int, self.machine(host).run(_COUNT_DEVICES).split()[-2:])
            except Unreachable:
                unseen.append(host)
                return
            # Our starter goes by the device files. Others may make them when a job first needs one.
            is_whole = not any(one.is_slice for one in self.nodes[host].gpus)
            found = files if is_whole and self._starter_queues(after, host) else max(files, cards)
            if found < wanted:
                raise self.nodes[host].refusal(
                    f"{host} is to offer {counted(wanted, 'GPU')}, but has {found} of /dev/nvidiaN",
                    "gpus",
                    fix="Correct 'gpus', or load the driver there; 'gpulane doctor' tells more.",
                )

        unseen: list[str] = []
        counts = [{host: offer.count for host, offer in offers.items()} for offers in (old, new)]
        growing = [
            host
            for host in self.gpu_nodes.keys() - install.hosts(self)
            if not self.nodes[host].says("mig")  # which has checked the cards itself
            if counts[1].get(short_name(host), 0) > counts[0].get(short_name(host), 0)
        ]
        on_each(sorted(growing), look)
        if unseen:
            self.warnings.append(f"{compress(unseen)}: no login, so the devices were not checked")

    @cached_property
    def _has_rsmap(self) -> bool:
        """Whether this Grid Engine has RSMAPs. Raises Refused if the file asks for one in vain."""
        version = self.machine(self.controller).attempt("qconf -help").text.partition("\n")[0]
        has_rsmap = bool(re.match(r"(UGE|AGE|OCS|GCS) ", version))
        if self._settings.assign == "rsmap" and not has_rsmap:
            raise Refused(
                f"{version or 'this Grid Engine'} has no RSMAP",
                where=self.cluster.places["gridengine"],
                fix="Say assign: locks.",
            )
        return has_rsmap

    @cached_property
    def _is_own(self) -> bool:
        """Whether gpulane made the site's GPU set-up: the complex had no consumable for it."""
        for entry in self.journal(self.controller).content.entries:
            if entry.name == "complex":
                table = objects.parse(entry.original or "")
                added = (
                    objects.parse(entry.written or "").keys() - table.keys() - health.ROWS.keys()
                )
                kept = table.keys() <= self._cell.objects["complex"].keys()
                was_blank = not counters(SgeCell({"complex": table}), self._settings.resource)
                return kept and was_blank and len(added) > 1
        return False

    @cached_property
    def _cell(self) -> SgeCell:
        """The site as it was when this run began."""
        return SgeCell.parse(GridEngineControl(self).run(READ_CELL))

    @cached_property
    def _health(self) -> health.HealthInstaller:
        return health.HealthInstaller(self, self._cell)

    @cached_property
    def _drains(self) -> RolloutDrains:
        return RolloutDrains(self, self._cell, self._health.checked)

    @property
    def _settings(self) -> GridEngineSection:
        return self.cluster.section(GridEngineSection)

    def _object(self, name: str) -> QconfObject:
        return QconfObject(self.machine(self.controller), name)


def _can_roll(changes: Iterable[Change]) -> bool:
    """Whether a revert only takes away, so that each host's part can be undone without the rest."""
    for change in changes:
        before, after = (objects.parse(text or "") for text in (change.before, change.after))
        if not before or (change.setting.name == "complex" and after.items() - before.items()):
            return False
    return True


SETUP = GridEngineSetup
