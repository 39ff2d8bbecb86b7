"""Give HTCondor's execute hosts their GPUs, and leave alone what they have."""

from __future__ import annotations

import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import pairwise
from shlex import quote
from typing import Any, ClassVar

from msgspec.structs import replace

from gpulane.cluster.changes import (
    POLLING,
    Action,
    Change,
    Consequence,
    Phase,
    Rolling,
    Setting,
    Stage,
    StepFailed,
)
from gpulane.cluster.health.script import PATH as CHECK_PATH
from gpulane.cluster.hosts import by_text, compress, short_name
from gpulane.cluster.install import live as install
from gpulane.cluster.machine import WORKSPACE, HostFile
from gpulane.cluster.model import Cloud, Cluster, Group
from gpulane.cluster.proof import listed_uuids
from gpulane.cluster.setup import HEADER, Outage, Setup, on_each
from gpulane.cluster.survey import SiteSurvey
from gpulane.config.kinds import Key, section
from gpulane.errors import GpulaneError, Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.job.units import counted
from gpulane.schedulers.htcondor import machines
from gpulane.schedulers.htcondor.setup import (
    adoption,
    config,
    control,
    health,
    impact,
    openstack,
    pulsar,
    startd,
)
from gpulane.schedulers.htcondor.setup.drain import StartdDrain, jobs_run
from gpulane.schedulers.htcondor.setup.drain_folder import records_on
from gpulane.schedulers.htcondor.setup.edit import FEATURE, HostEdit
from gpulane.schedulers.htcondor.setup.keys import (
    HTCondorKeys,
    HTCondorSection,
    keys_for,
    overrules_slot_types,
)
from gpulane.schedulers.htcondor.setup.openstack import OpenStackSection
from gpulane.schedulers.htcondor.setup.pulsar import PulsarSection
from gpulane.schedulers.htcondor.setup.settings import OFFLINE
from gpulane.schedulers.htcondor.setup.startd import SlotAds, Startd
from gpulane.schedulers.htcondor.setup.tofu import Tofu

_OUR_DRAIN = "start"
_TURNED_OFF = "startd"  # the intake that 0.1.0 closed, by condor_off
_TRUST_S = 20  # how long the collector's word that a drained host is busy goes unchecked
_SPARE_ASKERS = 3  # nodes from which to ask the pool, if the controller doesn't serve


class HTCondorSetup(Setup):
    """Gives each execute host a file in config.d with what it lacks, and makes cloud workers."""

    sections: ClassVar[Mapping[str, Key]] = {
        "htcondor": Key(section(HTCondorSection), "HTCondor's settings"),
        "openstack": Key(section(OpenStackSection), "For provision: openstack"),
        "pulsar": Key(section(PulsarSection), "For Galaxy and Pulsar"),
    }
    clouds: ClassVar[Mapping[str, Cloud]] = {
        "openstack": Cloud(joins="an HTCondor pool", guide=openstack.GUIDE),
        "pulsar": Cloud(joins="an HTCondor pool", is_installed=False),
    }
    group_keys = HTCondorKeys
    keeps_cpus = True
    can_drain = True
    node_control = control.HTCondorControl
    checks_health = True
    offers_slices = True
    shares_cards = True
    services = ("condor.service",)
    kept_variables = ("CONDOR_CONFIG",)
    guide = f"""\
Each folder of `htcondor/` has one group's configuration in three forms. Use one of them.

- `{config.FILE_NAME}` goes into the execute hosts' `config.d`.
- `switched.conf` does too, on hosts or images that have GPUs only when a variable says so.
- `exports.sh` prints `_CONDOR_*` exports for pilots and containers. `exports.env` is its output,
  if HTCondor was installed where these files were written.

Then run `condor_restart -peaceful -daemon startd` on each host, which waits for its jobs."""

    def __init__(self, cluster: Cluster, chosen: Sequence[str] = ()) -> None:
        super().__init__(cluster, chosen)
        self._found: dict[str, Startd] = {}  # as each was first seen
        self._restarted: set[str] = set()
        self._trusted_until: dict[str, float] = {}
        self._asker: str | None = None  # the host on which the pool last answered

    @classmethod
    def check(cls, cluster: Cluster) -> Iterable[str]:
        if cluster.given(OpenStackSection) and not cluster.provisioned("openstack"):
            raise Refused("no group has 'provision: openstack'", where=cluster.places["openstack"])
        if pulsar.workspace_of(cluster) and not cluster.provisioned("pulsar"):
            raise Refused("no group has 'provision: pulsar'", where=cluster.places["pulsar"])
        warnings = []
        for group in cluster.groups:
            if group.cloud:
                _check_workers(cluster, group)
            _check_slots(keys_for(cluster, group), group)
            if overrules_slot_types(cluster, group):
                warnings.append(
                    f"{group.where('slot_types')}: slot_types count for nothing beside "
                    "partitionable_slot: true"
                )
        if cluster.health and any(group.cloud for group in cluster.groups):
            warnings.append(f"{cluster.places['health']}: cloud workers get no health check")
        return warnings

    @classmethod
    def render(cls, cluster: Cluster) -> dict[str, str]:
        switch = cluster.section(HTCondorSection).switch
        files = {f"openstack/{name}": text for name, text in _module(cluster).items()}
        for group in cluster.gpu_groups:
            keys = keys_for(cluster, group)
            folder, exporter = f"htcondor/{group.name}", config.exporter(keys, group)
            files[f"{folder}/{config.FILE_NAME}"] = config.plain(keys, group)
            files[f"{folder}/switched.conf"] = config.switched(keys, group, switch)
            files[f"{folder}/exports.sh"] = exporter
            if shutil.which("condor_config_val"):
                files[f"{folder}/exports.env"] = f"# {HEADER}\n{_output_of(exporter)}"
        return files | health.render(cluster) | pulsar.destination(cluster)

    @classmethod
    def guides(cls, cluster: Cluster) -> dict[str, str]:
        guides = super().guides(cluster)
        if cluster.health:
            guides["Install the health check"] = health.GUIDE
        if cluster.given(PulsarSection):
            guides["Galaxy"] = pulsar.GUIDE
        return guides

    @classmethod
    def survey(cls, hosts: Sequence[Host], target: Any) -> SiteSurvey:
        return adoption.survey(hosts, target.ask_accounts) if target else SiteSurvey(hosts=[*hosts])

    def stages(self) -> list[Phase]:
        edits = on_each(
            self._execute_hosts(),
            lambda host: self._edit(host, self._startd(host), host in self.recut),
        )
        self.consequences += impact.consequences(edits.values(), cache(self._waiting_jobs))
        warnings = {host: "; ".join(edit.warnings) for host, edit in edits.items() if edit.warnings}
        self.warnings += [f"{hosts}: {text}" for text, hosts in by_text(warnings).items()]
        stages = {}
        for host, edit in edits.items():
            restart = self.restart(host, "startd")
            is_left_out = not edit.group.gpus and self._closed(host)  # no other phase resumes it
            if (
                edit.changes
                or self.owes(restart)
                or is_left_out
                or edit.is_recut
                or (edit.needs_restart and edit.found.process.runs)
            ):
                stages[host] = Stage(
                    changes=edit.changes, actions=[restart], drains=[host], confirms=[host]
                )
        return [Rolling(stages=stages), Rolling(stages=self._health_stages())]

    def out_of_service(self) -> dict[str, Outage]:
        pool = self.pool()
        outages = on_each(self._execute_hosts(), lambda h: self._outage(h, pool.get(short_name(h))))
        return {host: outage for host, outage in outages.items() if outage}

    def cloud_stages(self, *, destroy: bool) -> list[Stage]:
        stages = [] if destroy else pulsar.stages(self)  # the journal undoes this one
        if self.cluster.given(OpenStackSection):
            stages += Tofu(self).stages(None if destroy else _module(self.cluster), self._retire)
        return stages

    def restart(self, host: str, service: str) -> Action:
        return replace(super().restart(host, service), run=partial(self._restart, host))

    def confirm(self, host: str) -> None:
        found = startd.look_at(self.machine(host))
        if not found.process.runs:  # someone has turned it off, or else the restart has failed
            return
        edit = self._edit(host, found)
        if not edit.offers_the_files_gpus:
            offered, wanted = counted(found.slots.card_count, "GPU"), edit.group.offered_count
            message = f"its startd offers {offered}, and the cluster file says {wanted}"
            raise StepFailed(message, where=host, fix="Run 'gpulane doctor' there.")
        if edit.unmet:
            raise StepFailed(
                f"its startd doesn't take {', '.join(edit.unmet)} from gpulane's file",
                where=host,
                fix="Ask 'condor_config_val -startd -verbose' there what overrules it.",
            )

    def unused_gpus(self, host: str) -> list[str]:
        """The offline and drained cards, and those that a list or the discovery leaves out."""
        found = startd.look_at(self.machine(host))
        uuids = listed_uuids(control.listing(self.machine(host)))
        by_index = {f"{p}{n}": uuid for n, uuid in enumerate(uuids) for p in ("", "CUDA")}
        offline = found.slots.offline or re.findall(r"[\w./-]+", found.config.text(OFFLINE))
        offered = tuple(by_index.get(id, id) for id in found.slots.ids)
        unused = [by_index.get(id, id) for id in offline]
        if offered and all(id.startswith(("GPU-", "MIG-")) for id in offered):
            cut = {card for card, after in pairwise(uuids) if card[:3] + after[:3] == "GPUMIG"}
            lacking = [uuid for uuid in uuids if not uuid.startswith(offered) and uuid not in cut]
            unused += lacking
        return unused + [r.gpu for r in records_on(self.machine(host)) if r.gpu and r.ids]

    def open_intakes(self, host: str) -> list[str]:
        """A startd that is off is drained too, since a reboot would start it."""
        return [_OUR_DRAIN] if host in self._execute_hosts() else []

    def close(self, host: str, intakes: list[str]) -> None:
        self._drain(host).close()

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        has_changed = host in self.journal(host).content.unproved
        if has_changed and host not in self._restarted:  # it must see what an install has left
            self._restart(host)
        elif _TURNED_OFF in intakes:
            self._drain(host).turn_on()
        reason = self._drain(host).reopen()
        # A startd that we had turned off still exits after its jobs, but then starts again.
        return None if _TURNED_OFF in intakes and reason == machines.LEAVING else reason

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        """The collector may lag, so a drained host is asked too: at once if it seems idle."""
        listed = self._ask_pool(startd.BUSY_SCRIPT)
        counts = Counter(map(short_name, (listed or "").split()))
        busy = {
            host: jobs_run(counts[short_name(host)]) for host in hosts if short_name(host) in counts
        }

        def look(host: str) -> str | None:
            try:
                if _OUR_DRAIN in self._closed(host):
                    return self._drain(host).work_left()
                process = startd.process_of(self.machine(host))
            except Unreachable as error:
                self.skipped[host] = error.message
                return "it doesn't answer"
            return jobs_run(process.slots.job_count) if process.slots.job_count else None

        now = time.monotonic()
        due = [host for host in hosts if listed is None or self._closed(host)]
        due = [
            h
            for h in due
            if h not in busy or now >= self._trusted_until.setdefault(h, now + _TRUST_S)
        ]
        found = on_each(due, look)
        self._trusted_until |= {host: now + _TRUST_S if found[host] else now for host in due}
        return {host: text for host, text in (busy | found).items() if text}

    def drain_keeper(self, host: str) -> str:
        return host

    def journalled_hosts(self) -> list[str]:
        hosts = self._execute_hosts()
        if pulsar.workspace_of(self.cluster):
            hosts.append(WORKSPACE)
        return hosts

    def journal_store(self, host: str) -> Setting:
        workspace = pulsar.workspace_of(self.cluster)
        if host == WORKSPACE and workspace:
            return HostFile(self.machine(host), f"{workspace}/.gpulane-journal.json", 0o600)
        return super().journal_store(host)

    def setting(self, host: str, kind: str, name: str) -> Setting:
        if kind == health.MetricsLink.kind:
            return health.MetricsLink(self.machine(host), name)
        return super().setting(host, kind, name)

    def undone_for_nodes(self, setting: Setting, now: str | None, undone: str | None) -> str | None:
        host = setting.host
        is_check = setting.name == CHECK_PATH and undone is None
        if is_check and health.is_shared(self.machine(host), self._startd(host), self.nodes):
            return now
        return super().undone_for_nodes(setting, now, undone)

    def revert_stages(self, changes: list[Change]) -> list[Phase]:
        """Hosts that share one file restart after it has changed, whichever journal has it."""
        of_check = [change for change in changes if health.is_about_it(change)]
        changes = [change for change in changes if change not in of_check]
        checks = {
            host: health.undoing(self, host, [c for c in of_check if c.setting.host == host])
            for host in self._execute_hosts()
        }
        *phases, rolling = super().revert_stages(changes)
        assert isinstance(rolling, Rolling)
        recut = {h: Stage(actions=[self.restart(h, "startd")], drains=[h]) for h in self.recut}
        phases.append(replace(rolling, stages=recut | rolling.stages))
        planned = {change.setting.host for change in changes} | self.recut
        files = {change.setting.name for change in changes}
        stages = {}
        for host in self._execute_hosts():
            content, restart = self.journal(host).content, self.restart(host, "startd")
            if content.restarts and host not in planned and not self.owes(restart):
                found = self._startd(host)
                if found.is_behind or files & {v.source for v in found.config.values.values()}:
                    stages[host] = Stage(actions=[restart], drains=[host])
        if losing := [c.setting.host for c in changes if _takes_gpus_away(c)]:
            jobs = self._waiting_jobs() or ()
            count = sum(j.count for j in jobs if j.amounts.gpus and any(map(j.may_want, losing)))
            text = f"GPU jobs may no longer run on {compress(losing)}."
            text += f" That affects {counted(count, 'queued job')}."
            self.consequences.append(Consequence(kind="lockout", text=text, affected=count))
        if self.recut:
            self.consequences.append(impact.of_undone_cuts(self.recut, self._waiting_jobs()))
        return [*phases, Rolling(stages=stages), Rolling(stages=checks)]

    def _health_stages(self) -> dict[str, Stage]:
        if not self.cluster.health:
            return {}
        check = health.check_text(self.cluster)
        stages = on_each(self.gpu_nodes, lambda h: health.stage(self, h, self._startd(h), check))
        if self.cluster.health.after_job:
            changed = {host: self._startd(host) for host, stage in stages.items() if stage.changes}
            self.consequences += health.for_claims(self.cluster.health, changed)
        return stages

    def _execute_hosts(self) -> list[str]:
        """The nodes with GPUs, and those with `gpus: 0` that offer some or did before our work."""
        return [
            host for host in self.nodes if host in self.gpu_nodes or host in self._former_gpu_hosts
        ]

    @cached_property
    def _former_gpu_hosts(self) -> set[str]:
        """Found without logging in to the pool's other CPU hosts."""
        hosts = [
            host for host, group in self.nodes.items() if group.says("gpus") and not group.gpus
        ]
        pool = self.pool() if hosts else {}

        def has_been(host: str) -> bool:
            with suppress(GpulaneError):
                slots = pool.get(short_name(host)) or startd.process_of(self.machine(host)).slots
                if slots:
                    is_marked = startd.HIDES_GPUS.lower() in slots.first or slots.has_our_drain
                    return bool(slots.gpu_count) or is_marked
                return bool(self.journal(host).content.restarts)
            return False

        return {host for host, has in on_each(hosts, has_been).items() if has}

    def _outage(self, host: str, slots: SlotAds | None) -> Outage | None:
        """`slots` are the collector's. Where it has none, the host itself is asked."""
        if slots and not (slots.has_our_drain or slots.is_leaving):
            reason = slots.closure or slots.drained_for
            return Outage(reason) if reason else None
        try:
            process, closed = startd.process_of(self.machine(host)), self._closed(host)
        except Unreachable:
            return Outage("it is not in the pool, and doesn't answer", is_down=not slots)
        if not process.runs and closed and (_TURNED_OFF in closed or not process.is_off):
            return None  # our own work has stopped it
        if not (process.slots or process.has_master):
            return Outage("HTCondor doesn't run there", is_down=not self.nodes[host].is_installed)
        reason = process.closure or process.slots.drained_for
        return Outage(reason) if reason and _TURNED_OFF not in closed else None

    def _edit(self, host: str, found: Startd, is_recut: bool = False) -> HostEdit:
        group, will_install = self.nodes[host], host in install.hosts(self)
        return HostEdit(
            self.machine(host), found, group, keys_for(self.cluster, group), will_install, is_recut
        )

    def _startd(self, host: str) -> Startd:
        if host not in self._found:
            self._found[host] = startd.look_at(self.machine(host))
        return self._found[host]

    def _drain(self, host: str) -> StartdDrain:
        return StartdDrain(self.machine(host), self._startd(host))

    def _closed(self, host: str) -> list[str]:
        """The host's intakes that we hold closed."""
        return self.journal(host).content.drained.get(host, [])

    def _restart(self, host: str) -> None:
        drain = self._drain(host)
        if _TURNED_OFF in self._closed(host):
            drain.turn_on()
        if host in self.recut:
            control.follow_cuts(self.machine(host), self._startd(host))
        drain.restart()
        self._restarted.add(host)

    def pool(self) -> dict[str, SlotAds]:
        """The collector's slots, by the host's short name."""
        slots = machines.by_machine(self._ask_pool(startd.POOL_SCRIPT) or "")
        return {short_name(name): SlotAds(ads) for name, ads in slots.items()}

    def _waiting_jobs(self) -> list[impact.AlikeJobs] | None:
        output = self._ask_pool(impact.JOBS_SCRIPT)
        return None if output is None else impact.waiting_jobs(output)

    def _ask_pool(self, script: str) -> str | None:
        """Run a query on the controller, or else on a node. None if it fails everywhere."""
        hosts = [self.controller, *list(self.gpu_nodes)[:_SPARE_ASKERS]] if self.nodes else []
        for host in sorted(dict.fromkeys(hosts), key=lambda host: host != self._asker):
            with suppress(GpulaneError):
                output = self.machine(host).run(script)
                self._asker = host
                return output
        return None

    def _retire(self, worker: str) -> None:
        """Have the pool let a cloud worker finish its jobs and leave. It may have no SSH."""
        machine = self.machine(self.controller)
        its = quote(f'regexp("^{worker.replace(".", "[.]")}([.]|$)", Machine, "i")')
        names = partial(machine.run, f"condor_status -af Machine -constraint {its}")
        for name in set(names().split()):
            machine.run(f"condor_off -peaceful -daemon startd -name {quote(name)}")
        POLLING.until(lambda: not names().strip(), None)


def _check_slots(keys: HTCondorKeys, group: Group) -> None:
    numbers = [each.type for each in keys.slot_types]
    if len(set(numbers)) < len(numbers):
        raise group.refusal("two of the slot_types have the same number", "slot_types")
    is_one = [(each.count, each.partitionable) for each in keys.slot_types] == [(1, True)]
    if group.gpus and group.reserved_cpus and keys.partitionable_slot is False and not is_one:
        raise group.refusal("keeping CPUs needs the partitionable slot", "reserved_cpus")


def _takes_gpus_away(change: Change) -> bool:
    return FEATURE in (change.before or "") and FEATURE not in (change.after or "")


def _check_workers(cluster: Cluster, group: Group) -> None:
    """Refuse a group of cloud workers that the file says too little about."""
    if not group.flavor or not group.gpus:
        fix = "For example: flavor: g1.large and gpus: T4:1."
        raise group.refusal("cloud workers need a flavor, and the GPUs that it has", fix=fix)
    if group.provision == "openstack" and not cluster.given(OpenStackSection):
        fix = "Add openstack: with image, network and central_manager."
        raise group.refusal("the file doesn't describe the cloud", "provision", fix=fix)
    if group.provision == "pulsar" and not pulsar.workspace_of(cluster):
        fix = "Add pulsar: {workspace: FOLDER}."
        raise group.refusal("the file doesn't say where vars.tf is", "provision", fix=fix)
    if group.provision == "pulsar" and cluster.provisioned("pulsar")[0] is not group:
        raise group.refusal("a Pulsar workspace has only one kind of GPU node", "provision")


def _module(cluster: Cluster) -> dict[str, str]:
    return openstack.module(cluster, lambda group: config.plain(keys_for(cluster, group), group))


def _output_of(script: str) -> str:
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise Refused(f"condor_config_val can't expand the GPU templates: {done.stderr.strip()}")
    return done.stdout


SETUP = HTCondorSetup
