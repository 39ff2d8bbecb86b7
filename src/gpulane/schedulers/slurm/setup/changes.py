"""Give Slurm its GPUs: gres.conf, typed GRES on the nodes' lines, partitions and confinement.

`goals` says what is to change about each node, `files` makes those edits on each host, `order`
puts them in phases, and `controller` talks to the running Slurm. `hooks` and `scripts` add the
health check.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from gpulane.cluster.changes import Change, Phase, Setting, StepFailed, flattened
from gpulane.cluster.health.script import PATH
from gpulane.cluster.hosts import by_text, compress, short_name
from gpulane.cluster.install import live as install
from gpulane.cluster.machine import HostFile
from gpulane.cluster.model import Cluster
from gpulane.cluster.setup import HEADER, Outage, Setup, on_each
from gpulane.cluster.survey import SiteSurvey
from gpulane.config.kinds import Key, section
from gpulane.errors import BadInput, Refused
from gpulane.gpu.card import Host
from gpulane.schedulers.slurm.drains import INVALID
from gpulane.schedulers.slurm.setup import cards, devices, goals, hooks, scripts, slices
from gpulane.schedulers.slurm.setup.config import SHARES, SlurmConf, gpus_in, serves, shares_in
from gpulane.schedulers.slurm.setup.consequences import SlurmConsequences
from gpulane.schedulers.slurm.setup.controller import CONFINE, Records, SlurmController
from gpulane.schedulers.slurm.setup.edits import NodeGoal, with_devices, with_setting
from gpulane.schedulers.slurm.setup.files import USUAL_PATHS, SiteGoal, SlurmFiles, find_config
from gpulane.schedulers.slurm.setup.goals import Runs, SlurmGoals
from gpulane.schedulers.slurm.setup.hooks import SlurmHooks
from gpulane.schedulers.slurm.setup.keys import USUAL_PARTITION, SlurmGroupKeys, SlurmSection
from gpulane.schedulers.slurm.setup.node_control import SlurmNodeControl
from gpulane.schedulers.slurm.setup.order import SlurmOrder
from gpulane.schedulers.slurm.setup.scripts import SlurmScripts
from gpulane.schedulers.slurm.setup.survey import survey_of
from gpulane.schedulers.slurm.setup.syntax import Texts, value_of
from gpulane.schedulers.slurm.setup.undo import undone_for

_FIRST_WITH_SHARDS = "22.05"
_SLICES_GUIDE = f"""\
`gres.conf` names links to the slices' device files, which works only where cgroups confine jobs.
Put `slurm/gpulane-mig-links` at `{slices.LINKER}`, enable its unit, and run it once
the cards are cut. If Slurm has its NVML plug-in, give those nodes `AutoDetect=nvml` instead."""
_HEALTH_GUIDE = f"""\
1. On each GPU node, put `slurm/gpulane-health` at `{PATH}`.
2. Put `slurm/{hooks.HOOK}` beside `slurm.conf`. If the site has a `HealthCheckProgram`, keep
   that and its interval, and have it call the hook.
3. On each GPU node, put `slurm/gpulane-epilog`, if there is one, where the `Epilog` pattern matches
   it, which for the line in `slurm-gpus.conf` is `/bin/tru+`. Keep the site's own `Epilog`."""


class SlurmSetup(Setup):
    """Edits Slurm's files where they stand, and restarts its daemons a few nodes at a time."""

    sections: ClassVar[Mapping[str, Key]] = {
        "slurm": Key(section(SlurmSection), "Slurm's settings")
    }
    group_keys = SlurmGroupKeys
    keeps_cpus = True
    can_drain = True
    node_control = SlurmNodeControl
    checks_health = True
    offers_slices = True
    shares_cards = True
    services = ("slurmd.service",)
    kept_variables = ("SLURM_CONF",)
    guide = """\
1. Drain the GPU nodes, and wait until they are idle.
2. Merge `slurm/slurm-gpus.conf` into `slurm.conf`. Where a node, the partition or a setting has a
   line already, add to that line. Every host needs the same `slurm.conf`.
3. Put `slurm/gres.conf` beside it, and merge `slurm/cgroup.conf` if there is one.
4. Restart each `slurmd`, then `slurmctld`, and resume the nodes."""

    def __init__(self, cluster: Cluster, chosen: Sequence[str] = ()) -> None:
        super().__init__(cluster, chosen)
        self._section = cluster.section(SlurmSection)
        self._slurm = SlurmController(self)
        self._leaves_confinement = False  # to a later apply, as this is a trial
        self._runs: dict[str, Runs] = {}  # by host, the cards that it is to offer
        self._guessed: set[str] = set()  # hosts whose device files are chosen before an install

    @classmethod
    def check(cls, cluster: Cluster) -> Iterator[str]:
        for group in cluster.gpu_groups:
            said = group.own(SlurmGroupKeys).gres_type
            if said is not None and len(said) != len(group.gpus):
                message = f"'gpus' has {len(group.gpus)} items, and 'gres_type' {len(said)}"
                raise group.refusal(message, "gres_type", fix="Give one type for each.")
            types = goals.counts_of(goals.typed(group))
            if "" in types and len(types) > 1:
                message = "Slurm takes no node on which only some GPUs have a type"
                raise group.refusal(message, "gres_type", "gpus")
            if (group.shares or 1) > 1 and any(group.layouts):
                message = "gpulane gives Slurm shards only of whole cards"
                raise group.refusal(message, "shares", fix="Leave out 'shares' or 'mig'.")
            if group.reserved_cpus:
                yield (
                    f"{group.where('reserved_cpus')}: Slurm keeps CPUs by partition, so jobs "
                    "without GPUs must be sent to "
                    f"{cluster.section(SlurmSection).spare_partition(group)}"
                )

    @classmethod
    def render(cls, cluster: Cluster) -> dict[str, str]:
        if not cluster.gpu_groups:
            return {}
        head, confine = f"# {HEADER}\n", cluster.section(SlurmSection).confine is not False
        texts = {
            "slurm/slurm-gpus.conf": f"{head}# Lines for slurm.conf. --gpus also needs "
            "SelectType=select/cons_tres.\n",
            "slurm/gres.conf": f"{head}# Device files are taken to be numbered in PCI order.\n",
        }
        if confine:
            texts["slurm/cgroup.conf"] = (
                f"{head}# A job can open only the GPUs that it was given.\n"
            )
        blank, every = SlurmConf(texts, "slurm/slurm-gpus.conf"), list(_blank_goals(cluster))
        site = SiteGoal(confine=confine, hooks=None)
        done = site.met(with_devices(blank, every, []), every)
        files = {path: text for path, text in done.texts.items() if text}
        if any(slices.has_links(done, goal.name) for goal in every):
            files[f"slurm/{posixpath.basename(slices.LINKER)}"] = slices.LINKER_TEXT
            files[f"slurm/{posixpath.basename(slices.UNIT)}"] = slices.UNIT_TEXT
        if cluster.health:
            config = cluster.section(SlurmSection).config or USUAL_PATHS[0]
            wanted = SlurmHooks(cluster.health, has_program=False)
            conf = wanted.added_to(SlurmConf({config: files[done.path]}, config))
            files[done.path] = conf.texts[config] or ""
            files["slurm/gpulane-health"] = scripts.check_text(cluster, wanted, conf, config)
            files[f"slurm/{hooks.HOOK}"] = wanted.hook_text(conf, conf)
            if epilog := wanted.epilog_text(conf):
                files["slurm/gpulane-epilog"] = epilog
        return files

    @classmethod
    def guides(cls, cluster: Cluster) -> dict[str, str]:
        sections = super().guides(cluster)
        if any(any(group.layouts) for group in cluster.groups):
            sections["Offer the MIG slices"] = _SLICES_GUIDE
        if cluster.health and cluster.gpu_groups:
            sections["Install the health check"] = _HEALTH_GUIDE
        return sections

    @classmethod
    def survey(cls, hosts: Sequence[Host], target: Any) -> SiteSurvey:
        if target is None:
            return super().survey(hosts, target)
        return survey_of(hosts, target)

    def stages(self) -> list[Phase]:
        groups, health = self.nodes.values(), self.cluster.health
        if not (health or any(group.says("gpus") or group.says("partition") for group in groups)):
            return []
        files, wanted = self._files, SlurmGoals(self, self._files, self._live)
        self._runs, confine = wanted.runs, self._confines(wanted)
        has_program = any(hooks.site_program(files.of(h)) for h in (self.controller, *self.nodes))
        site = SiteGoal(confine=confine, hooks=SlurmHooks(health, has_program) if health else None)

        def without(hosts: Collection[str]) -> Texts:
            waiting = set(hosts)
            met = [goal for host, goal in wanted.goals.items() if host not in waiting]
            return files.central_after(met, site).texts

        try:
            changes = files.changes(wanted.goals, site)
        except BadInput as error:
            raise Refused(error.message, where=files.central.gres_path, fix=error.fix) from None
        is_on, lacking = all(files.central.confinement), wanted.lacking
        # After a trial that confined, the files that the other nodes mount look done.
        is_half_on = confine and is_on and self._is_left_by_trial and not self.is_trial
        order = SlurmOrder(self, self._slurm, files, self._live, changes, without, is_half_on)
        self._require_means(order)
        helpers = SlurmScripts(self, files, self._live or {}, order)
        self._add_gpu_nodes(order.after)
        opening, closing = helpers.hook_changes(site.hooks), helpers.linker_changes()
        closing += helpers.check_changes(site.hooks) if site.hooks else []
        order.unaware, installed = helpers.unaware([*opening, *closing]), set(install.hosts(self))
        self._guessed = {
            host
            for host, goal in wanted.goals.items()
            if host in installed and goal.cards and (goal.cards.is_first or goal.cards.recut)
        }
        disturbed = order.disturbed(lacking)
        self._require_files(order, [host for host in disturbed if host not in installed])
        self._tell(order)
        self.warnings += self._unapplied()
        phases = order.phases(
            lacking=lacking,
            is_outdated=is_half_on or wanted.is_outdated(),
            leaves=[CONFINE] if self._leaves_confinement else [],
            confirms=self._runs,
            unrestartable=self._unrestartable(order, disturbed),
            opening=opening,
            closing=closing,
        )
        self._tell_of_restart(order, phases)
        return phases

    def revert_stages(self, changes: list[Change]) -> list[Phase]:
        journals = [self.journal(host).content for host in self.journalled_hosts()]
        is_unfinished = any(one.pending or one.due or one.unproved for one in journals)
        if not (changes or is_unfinished or self.recut):
            return []
        last = [change for change in changes if scripts.is_script(change.setting.name)]
        changes = [change for change in changes if change not in last]
        central = [change for change in changes if change.setting.host == self.controller]

        def without(hosts: Collection[str]) -> Texts:
            done, conf = self.nodes.keys() - set(hosts), self._files.central
            texts = {
                c.setting.name: undone_for(done, conf, c.setting.name, c.before, c.after)
                for c in central
            }
            # The hook goes even if a node is skipped on the way, so no step may name it.
            if hooks.is_hooked(conf) and (program := order.after.setting(hooks.PROGRAM)):
                return with_setting(conf.with_texts(texts), conf.path, hooks.PROGRAM, program).texts
            return texts

        order = SlurmOrder(self, self._slurm, self._files, self._live, changes, without)
        self._tell(order)
        self._add_gpu_nodes(order.after)
        helpers = SlurmScripts(self, self._files, self._live or {}, order)
        order.unaware = helpers.unaware([])
        unrestartable = self._unrestartable(order, order.disturbed(()))
        phases = order.phases(unrestartable=unrestartable)
        self._tell_of_restart(order, phases)
        return [*phases, *scripts.last_phase(helpers.undoable(last, unrestartable), self.nodes)]

    def setting(self, host: str, kind: str, name: str) -> Setting:
        if kind == HostFile.kind and scripts.is_script(name):
            return scripts.ScriptFile(self.machine(host), name)
        return super().setting(host, kind, name)

    def undone_for_nodes(self, setting: Setting, now: str | None, undone: str | None) -> str | None:
        conf = self._files.of(setting.host)
        if scripts.is_hook(setting):  # it goes with its line in slurm.conf
            others = conf.nodes.keys() - set(map(short_name, self.nodes))
            return now if any(map(conf.gpus_of, others)) else undone
        if scripts.is_script(setting.name):
            return super().undone_for_nodes(setting, now, undone)
        if setting.host != self.controller and setting.name in conf.paths(conf.gres_path):
            return undone  # only this node heeds its own gres.conf
        return undone_for(self.nodes, conf, setting.name, now, undone)

    def journalled_hosts(self) -> list[str]:
        return [self.controller, *self.nodes]

    def out_of_service(self) -> dict[str, Outage]:
        return self._slurm.outages()

    def drain_at_once(self) -> int | None:
        return self._section.drain_at_once or super().drain_at_once()

    def confirm(self, host: str) -> None:
        node, runs = self._slurm.node(host), self._runs[host]
        if not node:
            raise StepFailed("Slurm doesn't know this node", where=host)
        group = self.nodes[host]
        is_served = serves(gpus_in(node.gres), goals.counts_of(runs))
        is_shared = goals.shares_for(group) in (None, shares_in(node.gres))
        if node.is_in(*INVALID) or not (is_served and is_shared):
            state = "+".join(sorted(node.states))
            raise StepFailed(f"Slurm shows Gres={node.gres} and State={state}", where=host)
        if host in self._guessed:
            lines, found = (
                self._files.read_now(host).device_lines(host),
                cards.read_cards(self.machine(host)),
            )
            wrong = set(goals.misplaced(lines, runs, found))
            if slices.has_links(self._files.read_now(host), host):
                right = devices.files_of(goals.slice_lines(group, runs, found, lines))
                wrong = set(devices.files_of(lines)) - set(right)
            if wrong:
                message = f"its driver gave {compress(sorted(wrong))} to cards of other types"
                raise StepFailed(message, where=host, fix="The next apply corrects gres.conf.")

    def unused_gpus(self, host: str) -> list[str]:
        """The cards that gres.conf leaves out, as it does a broken one."""
        conf = self._files.read_now(host)
        named = devices.files_of(conf.device_lines(host))
        if not named or (conf.detects(host) and len(named) < sum(conf.gpus_of(host).values())):
            return []
        if set(cards.device_files(self.machine(host))) <= set(named):  # spares a hung driver
            return []
        found = cards.read_cards(self.machine(host))
        if found.keys().isdisjoint(named):  # it has other names for them, such as links
            return []
        return [gpu.uuid for file, gpu in found.items() if gpu.uuid and file not in named]

    def open_intakes(self, host: str) -> list[str]:
        return ["node"] if self._slurm.is_open(host) else []

    def close(self, host: str, intakes: list[str]) -> None:
        self._slurm.drain(host)

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        return self._slurm.resume(host)

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        strangers = [h for h in hosts if self._live and short_name(h) not in self._live]
        known = [host for host in hosts if host not in strangers]
        return super().busy(strangers) | (self._slurm.busy(known) if known else {})

    @cached_property
    def _live(self) -> Records | None:
        """The controller's nodes as the plan saw them. None if an earlier run has left it down."""
        try:
            return self._slurm.nodes()
        except StepFailed:
            is_owed = self.owes(self.restart(self.controller, "slurmctld"))
            if not (is_owed or self.journal(self.controller).content.unproved):
                raise
            return None

    @cached_property
    def _files(self) -> SlurmFiles:
        return SlurmFiles(self, find_config(self, is_up=self._live is not None))

    def _confines(self, wanted: SlurmGoals) -> bool:
        """Whether to switch confinement on, which is for the whole site."""
        files, said = self._files, self._section.confine
        is_on = all(files.central.confinement)
        if said is False and is_on:
            self.warnings.append("the site confines devices, and 'confine: false' leaves that on")
        if said is not None:
            self._leaves_confinement = said and self.is_trial and not is_on
            return said and bool(self.gpu_nodes or not self.is_trial)
        if is_on:  # by an earlier apply, which may not have reached these nodes' own files
            return wanted.gives_first_gpus and not all(files.original.confinement)
        is_default = wanted.gives_first_gpus and (wanted.is_blank or self._is_left_by_trial)
        if is_default and self.is_trial:
            self._leaves_confinement = True
            self.warnings.append(
                "a trial leaves device confinement off, as it is for the whole site; "
                "an apply to the other hosts, or 'confine: true', switches it on"
            )
        return is_default and not self.is_trial

    @property
    def _is_left_by_trial(self) -> bool:
        return CONFINE in self.journal(self.controller).content.due

    def _missing_files(
        self, order: SlurmOrder, hosts: list[str], *, is_drained: bool
    ) -> dict[str, str]:
        """By host, the device files that its gres.conf will name and it lacks."""

        def look(host: str) -> str:
            conf = order.after_on(host)
            named = devices.files_of(conf.device_lines(host)) if conf.gpus_of(host) else []
            if is_drained:  # its slices are linked before its slurmd restarts
                named = [file for file in named if not file.startswith(slices.FOLDER)]
            return compress(cards.missing_files(self.machine(host), named))

        return {host: files for host, files in on_each(hosts, look).items() if files}

    def _require_files(self, order: SlurmOrder, hosts: list[str]) -> None:
        """Raise Refused if these nodes' slurmd couldn't start with their new files."""
        central, live = self._files.central, self._live or {}
        for host in hosts:
            if (
                central.gpus_of(host)
                and short_name(host) in live
                and not self._files.has_slurm(host)
            ):
                message = f"its slurmd works without {central.path}, so it reads other files"
                raise Refused(message, where=host, fix="Link that folder to the one that it reads.")
        if missing := self._missing_files(order, hosts, is_drained=True):
            lines = [f"{on} has no {files}" for files, on in by_text(missing).items()]
            raise self.nodes[next(iter(missing))].refusal(
                f"{'; '.join(lines)}, so slurmd would not start",
                "gpus",
                fix="Correct the count, load the driver there, or say provision: script.",
            )

    def _require_means(self, order: SlurmOrder) -> None:
        """Raise Refused if this Slurm couldn't give jobs the slices or shards that nodes gain."""
        for host, group in self.nodes.items():
            before, after = self._files.of(host), order.after_on(host)
            is_linked = slices.has_links(after, host) and not slices.has_links(before, host)
            if is_linked and not all(after.confinement):
                raise group.refusal(
                    f"Slurm couldn't tell a job on {host} which slice is its own",
                    "mig",
                    fix="Say slurm: {confine: true}, or give gres.conf AutoDetect=nvml if Slurm "
                    "has that plug-in.",
                )
            is_sharded = "shard" in after.shares_of(host) and "shard" not in before.shares_of(host)
            if is_sharded and self._why_no_shards:
                raise group.refusal(self._why_no_shards, "shares")

    @cached_property
    def _why_no_shards(self) -> str | None:
        shown = self._slurm.ask("scontrol show config") if self._live else ""
        settings = dict(re.findall(r"(?m)^(\w+) *= (.*)", shown))
        select, version = (settings.get(key) for key in ("SelectType", "SLURM_VERSION"))
        if version and version < _FIRST_WITH_SHARDS:
            return f"shards need Slurm {_FIRST_WITH_SHARDS}, and the controller runs {version}"
        if select and "cons_tres" not in select:
            return f"shards need SelectType=select/cons_tres, and the site has {select}"
        return None

    def _unrestartable(self, order: SlurmOrder, disturbed: list[str]) -> list[str]:
        """The nodes that are not drained, and whose slurmd would not come back from a restart."""
        missing = self._missing_files(order, order.bystanders(disturbed), is_drained=False)
        self.warnings += [
            f"slurmd is not restarted on {hosts}, as its gres.conf names {files}, which it lacks"
            for files, hosts in by_text(missing).items()
        ]
        return list(missing)

    def _add_gpu_nodes(self, after: SlurmConf) -> None:
        """Have all GPUs that Slurm is to offer compute after a drain, whatever the file says."""
        self.gpu_nodes |= {host: group for host, group in self.nodes.items() if after.gpus_of(host)}

    def _is_our_type(self, kind: str, conf: SlurmConf) -> bool:
        """Whether gpulane gave the site this GRES or type, by a rendered file or by an apply."""
        start = "[=,]" if kind in SHARES else "[:=]"
        word = re.compile(rf"(?i){start}{re.escape(kind)}(?![\w.-])")
        if any(HEADER in text and word.search(text) for text in filter(None, conf.texts.values())):
            return True
        entries = self.journal(self.controller).content.entries
        was_there = any(word.search(entry.original or "") for entry in entries)
        return not was_there and any(word.search(entry.written or "") for entry in entries)

    def _tell(self, order: SlurmOrder) -> None:
        """Add the consequences of the controller's changes, and what they leave for the admin."""
        files, before, after = self._files, self._files.central, order.after
        hosts = {short_name(host): host for host in self.nodes}

        def devices_of(name: str) -> SlurmConf:
            return files.of(hosts[short_name(name)]) if short_name(name) in hosts else before

        slurm = None if self._live is None else self._slurm
        found = SlurmConsequences(slurm, before, after)
        recut = set(map(short_name, self.recut))
        self.consequences += found.find(devices_of, self._is_our_type, recut)
        if before.texts == after.texts:
            return
        select = after.setting("SelectType")
        if select and "cons_tres" not in select and after.types and not before.types:
            self.warnings.append(
                f"--gpus needs SelectType=select/cons_tres; {select} stays, as changing it ends "
                "all jobs, and --gres works with it"
            )
        live = (self._live or {}).values()
        if others := compress(node.name for node in live if short_name(node.name) not in hosts):
            needs = "a restart of slurmd" if files.is_configless else "the new slurm.conf too"
            self.warnings.append(f"these nodes are not touched, and need {needs}: {others}")
        if backups := [name for s in after.statements if (name := value_of(s, "SlurmctldHost"))][
            1:
        ]:
            names = ", ".join(name.partition("(")[0] for name in backups)
            self.warnings.append(f"the backup controller {names} needs the new files and a restart")

    def _tell_of_restart(self, order: SlurmOrder, phases: list[Phase]) -> None:
        """Add what slurmctld loses, if these phases restart it."""
        restart, files = self.restart(self.controller, "slurmctld"), self._files
        names = (action.name for stage in flattened(phases) for action in stage.actions)
        if self._live is None or restart.name not in names:
            return
        said = {short_name(h): g.own(SlurmGroupKeys).partition for h, g in self.nodes.items()}
        is_unfinished = self.owes(restart) or bool(self.journal(self.controller).content.unproved)

        def is_meant(node: str, partition: str) -> bool:
            is_ours = is_unfinished and node not in files.original.members.get(partition, ())
            return is_ours or partition in (said.get(node) or ())

        found = SlurmConsequences(self._slurm, files.central, order.after)
        self.consequences += found.of_restart(is_meant)

    def _unapplied(self) -> Iterator[str]:
        """Warnings of the sizes that the file gives and slurm.conf's lines keep otherwise."""
        kept = {}
        for host, group in self.nodes.items():
            if node := self._files.central.nodes.get(short_name(host)):
                size = goals.size_of(group).items()
                if other := [f"{k}={node.get(k)}" for k, v in size if node.get(k) not in ("", v)]:
                    kept[host] = " ".join(other)
        for words, hosts in by_text(kept).items():
            yield f"{hosts} keeps {words}: 'cpus' and 'memory' count only when a node is added"


def _blank_goals(cluster: Cluster) -> Iterator[NodeGoal]:
    """The goals on a site that has no nodes yet."""
    settings = cluster.section(SlurmSection)
    for group in cluster.gpu_groups:
        runs = goals.typed(group)
        files = cards.files_by_type(runs, {})
        edit = devices.CardEdit(
            before={},
            after=goals.counts_of(runs),
            files=files,
            is_first=True,
            recut=goals.slice_lines(group, runs, {}, []) if any(group.layouts) else None,
            shards=(goals.shares_for(group) or {}).get("shard"),
        )
        said = group.own(SlurmGroupKeys).partition or [settings.partition or USUAL_PARTITION]
        joins = {name: {"State": "UP"} for name in said}
        if limit := goals.spare_cpus(group):
            joins[settings.spare_partition(group)] = {"MaxCPUsPerNode": limit, "State": "UP"}
        try:
            gres = devices.gres_after("", edit, [])
        except BadInput as error:
            raise group.refusal(error.message, "gpus", fix=error.fix) from None
        for host in group.hosts:
            yield NodeGoal(name=host, gres=gres, cards=edit, size=goals.size_of(group), joins=joins)


SETUP = SlurmSetup
