"""Plan the scripts that nodes get beside Slurm's own files. None of them needs a drain."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from shlex import quote

from gpulane.cluster.changes import Change, Consequence, Rolling, Setting, Stage
from gpulane.cluster.health import script
from gpulane.cluster.hosts import compress, short_name
from gpulane.cluster.machine import HostFile, Machine
from gpulane.cluster.model import Cluster
from gpulane.cluster.setup import Setup, on_each
from gpulane.errors import Refused
from gpulane.schedulers.slurm.setup import health_check, hooks, slices
from gpulane.schedulers.slurm.setup.config import SlurmConf
from gpulane.schedulers.slurm.setup.controller import Records
from gpulane.schedulers.slurm.setup.files import SlurmFiles
from gpulane.schedulers.slurm.setup.hooks import SlurmHooks
from gpulane.schedulers.slurm.setup.order import SlurmOrder

_REMOVE_EPILOG = """\
timeout 90 sh -c 'while squeue -a -h -t completing -w "$0" | grep -q .; do sleep 0.5; done' {} || :
rm -f {}"""


class ScriptFile(HostFile):
    """One of these scripts. The after-job hook goes only at a moment when no job is ending there.

    Slurm lists an Epilog's matches before it runs the first, and drains the node if one has gone.
    """

    def __init__(self, machine: Machine, path: str) -> None:
        super().__init__(machine, path, 0o755)

    def write(self, value: str | None) -> None:
        if value is None and hooks.is_epilog(self.name):
            self._machine.run(_REMOVE_EPILOG.format(quote(self.host), quote(self.name)))
        super().write(value)


def is_hook(setting: Setting) -> bool:
    return posixpath.basename(setting.name) == hooks.HOOK


def is_script(name: str) -> bool:
    """Whether a file that apply has written is one of these, and so not one of Slurm's own."""
    is_named = name in (script.PATH, slices.LINKER, slices.UNIT)
    return is_named or posixpath.basename(name) == hooks.HOOK or hooks.is_epilog(name)


def check_text(cluster: Cluster, wanted: SlurmHooks, conf: SlurmConf, config: str) -> str:
    """The health check, for a site whose slurm.conf is at `config` and says what `conf` does."""
    own = {"config": config, "period_s": wanted.period_s(conf)}
    return script.check_text(cluster, health_check.__name__, own)


def last_phase(changes: Iterable[Change], nodes: Collection[str]) -> list[Rolling | Stage]:
    """A revert's phases for the scripts, which go last, once no slurmd runs them."""
    stages: dict[str, Stage] = {}
    for change in changes:
        stages.setdefault(change.setting.host, Stage()).changes.append(change)
    others = [stage for host, stage in stages.items() if host not in nodes]
    return [Rolling(stages={h: stage for h, stage in stages.items() if h in nodes}), *others]


class SlurmScripts:
    """The scripts of one apply or revert, whose changes of Slurm's files `order` has."""

    def __init__(self, setup: Setup, files: SlurmFiles, live: Records, order: SlurmOrder) -> None:
        self._setup, self._files, self._live, self._order = setup, files, live, order
        self._path = hooks.hook_path(files.central)

    def hook_changes(self, wanted: SlurmHooks | None) -> list[Change]:
        """The hook of each host, which it needs before slurm.conf names it. Raises Refused.

        Without `wanted`, only a host that lacks it gets one: the site's program depends on it.
        """
        setup, central = self._setup, self._order.after
        if not (wanted or (hooks.is_hooked(central) and hooks.site_program(central))):
            return []
        self._require_reach()
        present = None if wanted else self._file(setup.controller, self._path).read()

        def changes(host: str) -> list[Change]:
            conf = self._order.after_on(host) if host in setup.nodes else central
            if not hooks.is_hooked(conf):
                return []
            text = wanted.hook_text(conf, central) if wanted else None
            return self._file(host, self._path).change(lambda now: text or now or present)

        return _joined(on_each(dict.fromkeys([setup.controller, *setup.nodes]), changes).values())

    def check_changes(self, wanted: SlurmHooks) -> list[Change]:
        """The check and its epilog on each node with GPUs, and neither on the others."""
        setup, central = self._setup, self._order.after
        text = check_text(setup.cluster, wanted, central, central.path)
        if wanted.health.after_job and hooks.runs_epilog_in_job(central):
            setup.warnings.append(
                "there is no after-job check, as PrologFlags=RunInJob keeps an Epilog from the "
                "node's other cards"
            )

        def changes(host: str) -> list[Change]:
            conf, entries = self._order.after_on(host), setup.journal(host).content.entries
            texts = dict.fromkeys(
                e.name for e in entries if e.name == script.PATH or hooks.is_epilog(e.name)
            )
            if host in setup.gpu_nodes:
                texts[script.PATH] = text
                if (epilog := wanted.epilog_text(conf)) and (path := hooks.epilog_path(conf)):
                    texts[path] = epilog
            files = {self._file(host, path): new for path, new in texts.items()}
            return [
                Change(file, now, new) for file, new in files.items() if (now := file.read()) != new
            ]

        return _joined(on_each(setup.nodes, changes).values())

    def linker_changes(self) -> list[Change]:
        """What links the slices' device files at boot, on each node whose gres.conf names them."""

        def changes(host: str) -> list[Change]:
            is_wanted = slices.has_links(self._order.after_on(host), host)
            entries = self._setup.journal(host).content.entries
            if is_wanted or any(entry.name == slices.UNIT for entry in entries):
                return slices.boot_changes(self._setup.machine(host), is_wanted=is_wanted)
            return []

        return _joined(on_each(self._setup.nodes, changes).values())

    def unaware(self, changes: Iterable[Change]) -> list[str]:
        """The nodes whose slurmd must restart for its hooks, once these scripts have changed.

        A slurmd runs the hook as it starts, which may else be an hour or a long job away.
        """
        since, order = self._hooked_since(), self._order
        renewed = {
            change.setting.host
            for change in changes
            if is_hook(change.setting) or (change.setting.name == script.PATH and not change.before)
        }
        return [
            host
            for host in self._setup.nodes
            if host in renewed
            or hooks.settings_in(self._files.of(host)) != hooks.settings_in(order.after_on(host))
            # After a trial, the files that the other nodes mount look done.
            or (self._setup.cluster.health and 0 < self._started(host) < since)
        ]

    def undoable(self, changes: list[Change], unrestartable: Collection[str]) -> Iterator[Change]:
        """A revert's changes of scripts. The hook stays where the site's program may need it."""
        setup, files = self._setup, self._files
        known = {short_name(host) for host in (*setup.nodes, *setup.skipped)}
        is_shared = any(files.shared(host) for host in setup.nodes if host != setup.controller)
        others = [name for name in self._live if name not in known] if is_shared else []
        since = self._hooked_since()
        users = [host for host in (*others, *unrestartable) if self._started(host) >= since]
        is_used = bool(users and hooks.site_program(files.central))
        goes = [c for c in changes if is_hook(c.setting) and c.after is None]
        if goes and is_used:
            setup.warnings.append(
                f"{self._path} stays, as slurmd on {compress(users)} runs the site's health check "
                "through it until its next restart; remove it after that"
            )
        for change in changes:
            if change not in goes or not (is_used or hooks.is_hooked(self._order.after)):
                yield change

    def _require_reach(self) -> None:
        """Ask for consent if nodes that don't get the hook may get the line that names it.

        Raises Refused where they surely would.
        """
        setup, before = self._setup, self._files.central
        program = hooks.site_program(before)
        if not program or hooks.is_hooked(before):
            return
        reached = {short_name(host) for host in (setup.controller, *setup.nodes, *setup.skipped)}
        names = {name: node.name for name, node in (before.nodes | self._live).items()}
        others = compress(spelt for name, spelt in names.items() if name not in reached)
        if others and before.is_configless:
            raise Refused(
                f"{others} would stop running {program}, as this configless site serves "
                f"them a slurm.conf that names {self._path}",
                where=setup.cluster.places["health"],
                fix="Apply to all nodes. A group with only 'hosts' gets that file and no check.",
            )
        if lacking := ",".join(filter(None, [others, compress(setup.skipped)])):
            text = (
                f"{program} stops running on {lacking} once slurmd reads the new slurm.conf there, "
                f"unless {self._path} goes with it. Apply copies both to each host that it "
                "reaches, also in a group with only 'hosts'."
            )
            setup.consequences.append(Consequence(kind="unchecked", text=text, needs_consent=True))

    def _hooked_since(self) -> int:
        """When an apply first gave the controller's files the hook. 0 if none has."""
        entries = self._setup.journal(self._setup.controller).content.entries
        times = (entry.since for entry in entries if entry.name == self._path)
        return next((int(datetime.fromisoformat(time).timestamp()) for time in times), 0)

    def _started(self, host: str) -> int:
        record = self._live.get(short_name(host))
        return record.started if record else 0

    def _file(self, host: str, path: str) -> ScriptFile:
        return ScriptFile(self._setup.machine(host), path)


def _joined(lists: Iterable[list[Change]]) -> list[Change]:
    return [change for changes in lists for change in changes]
