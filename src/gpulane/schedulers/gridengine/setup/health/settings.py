"""The two settings of the health check whose removal needs care."""

from __future__ import annotations

from shlex import join, quote

from gpulane.cluster.health import script
from gpulane.cluster.hosts import short_name
from gpulane.cluster.machine import HostFile
from gpulane.cluster.setup import Setup
from gpulane.gpu.drain import Drain
from gpulane.schedulers.gridengine import marks
from gpulane.schedulers.gridengine.setup import draining, objects
from gpulane.schedulers.gridengine.setup.cell import SENSORS
from gpulane.schedulers.gridengine.setup.control import GridEngineControl
from gpulane.schedulers.gridengine.setup.health import node
from gpulane.schedulers.gridengine.setup.health.job_hooks import JOB_HOOK
from gpulane.schedulers.gridengine.setup.qconf import ONE_LINE, QconfObject

SENSOR = "/usr/local/libexec/gpulane-load-sensor"
_SCRATCH = f"""{ONE_LINE}; folder=$(mktemp -d); trap 'rm -rf "$folder"' EXIT"""
# An execd compares only the versions of the configurations that it has. So it hears that its own
# has come or gone only when the global one gets a new version, which loading it unchanged gives.
_TOUCH_GLOBAL = 'qconf -sconf global >"$folder/global"\nqconf -Mconf "$folder/global"'


class LoadSensors(QconfObject):
    """The line `load_sensor` of a host's own configuration. None leaves it to the global one."""

    def __init__(self, setup: Setup, node_name: str) -> None:
        super().__init__(setup.machine(setup.controller), f"{SENSORS} {node_name}")
        self._setup, self._node = setup, node_name

    def read(self) -> str | None:
        listed = (self._configuration() or {}).get("load_sensor")
        return listed and f"load_sensor {listed}\n"

    def write(self, value: str | None) -> None:
        present = self._configuration()
        fields = dict(present or {})
        had_ours = SENSOR in fields.pop("load_sensor", "")
        if SENSOR in (value or ""):
            self._setup.machine(self._node).run(f"rm -f {node.REMOVED}")
        elif had_ours:
            self._keep_drains()
        fields |= objects.parse(value or "")
        name = quote(self._node)
        if not fields and present is None:
            return
        # qconf takes the host from the file's name.
        load = f'qconf -{"A" if present is None else "M"}conf "$folder"/{name}'
        steps = [_SCRATCH, f'cat >"$folder"/{name}', load if fields else f"qconf -dconf {name}"]
        if present is None or not fields:
            steps.append(_TOUCH_GLOBAL)
        self._machine.run("\n".join(steps), objects.spelt(fields).encode(errors="surrogateescape"))

    def _configuration(self) -> objects.Fields | None:
        show = f"""{ONE_LINE}; qconf -sconf {quote(self._node)} 2>&1 ||
            {{ qconf -sconf global >/dev/null; echo; echo missing; }}"""
        shown = self._machine.run(show)
        return None if shown.endswith("\nmissing\n") else objects.parse(shown)

    def _keep_drains(self) -> None:
        """Stop the check, and turn its drains into quota sets, which outlast it."""
        machine = self._setup.machine(self._node)
        stop = f"touch {node.REMOVED} && cat {node.SPOOL}/{node.RECORD}"
        record = machine.attempt(stop).text.strip()
        for _, gpu, reason in marks.parse(record):
            drain = Drain(by="health", gpu=gpu, reason=reason)
            GridEngineControl(self._setup).drain(self._node, drain)
        if record:
            machine.run(join([script.PATH, "lift", *record.split("; ")]))


class JobHookFile(HostFile):
    """Our job hook. A job keeps the epilog that it started with, and fails its queue without it."""

    def __init__(self, setup: Setup, host: str) -> None:
        super().__init__(setup.machine(host), JOB_HOOK, 0o755)
        self._controller = setup.machine(setup.controller)
        self._hosts = set(map(short_name, setup.gpu_nodes))

    def write(self, value: str | None) -> None:
        """It isn't removed while a job runs on any GPU host, as they may share the folder."""
        if value is None:
            states = draining.parse_states(self._controller.run(draining.READ_STATES))
            if any(one.jobs for host in self._hosts for one in states.get(host, [])):
                return
        super().write(value)
