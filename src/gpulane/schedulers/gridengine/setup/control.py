"""Take hosts out of service by quota sets, which leaves `qmod -d` to the site's admins."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from shlex import join, quote
from typing import cast

from gpulane.cluster.changes import StepFailed
from gpulane.cluster.health import script
from gpulane.cluster.hosts import short_name
from gpulane.cluster.node_control import NodeControl, NodeState
from gpulane.gpu.drain import Drain, Drainer
from gpulane.schedulers.gridengine import marks
from gpulane.schedulers.gridengine.cluster import queue_of
from gpulane.schedulers.gridengine.drains import QUOTAS, parse_quotas
from gpulane.schedulers.gridengine.setup import draining, objects, projects
from gpulane.schedulers.gridengine.setup.cell import READ_CELL, READ_CONFIGURATIONS, SgeCell
from gpulane.schedulers.gridengine.setup.offers import offers_of
from gpulane.schedulers.gridengine.setup.qconf import ONE_LINE, QconfObject
from gpulane.schedulers.gridengine.setup.section import GridEngineSection

_BOUNDARY = "%% gpulane: next answer"


class GridEngineControl(NodeControl):
    """A command's drain is a quota set of its own. The health check's is the host's load value.

    No card goes out alone: Grid Engine only counts them, and jobs are told theirs by numbers that
    shift when one is lost.
    """

    def states(self, hosts: Sequence[str]) -> dict[str, NodeState]:
        listing, sets, names = self._ask(draining.READ_STATES, QUOTAS, projects.NAMES)
        instances, quotas = draining.parse_states(listing), parse_quotas(sets)
        states = {}
        for host in hosts:
            name = short_name(host)
            own = instances.get(name, [])
            found = [*quotas.get(name, []), *marks.parse(own[0].reported if own else "")]
            held = [Drain(by=cast(Drainer, by), gpu=gpu, reason=text) for by, gpu, text in found]
            if own and (left := _left_projects(host, names, sets)):
                held += [left[one] for one in self._required_projects(host) if one in left]
            states[host] = NodeState(drains=(*held, *self._others(name, own)))
        return states

    def require_rights(self, host: str) -> None:
        """Only a manager on an admin host may write a quota set."""
        user, managers = self.run("id -un").strip(), self.run("qconf -sm").split()
        here, admin_hosts = self.run("uname -n").strip(), self.run("qconf -sh").split()
        if user not in managers or short_name(here) not in map(short_name, admin_hosts):
            raise StepFailed(
                f"a drain needs a Grid Engine manager on an admin host, which {user}@{here} is not",
                fix="Name them in the cluster file's section 'access'.",
            )

    def drain(self, host: str, drain: Drain) -> None:
        name, spelt = _quota_name(host, drain), self._hostname(host)
        text = marks.spelt(drain.by, drain.gpu, drain.reason)
        self.quota(name).write(draining.quota(name, spelt, text))
        if projects.LEFT_OPEN in self.run(projects.closing_script(name, spelt)):
            self.setup.warnings.append(projects.left_open_warning(host, spelt))
        self.run(draining.outdating_script(spelt))

    def lift(self, host: str, drains: Sequence[Drain]) -> None:
        for name, drain in _left_projects(host, *self._ask(projects.NAMES, QUOTAS)).items():
            if drain in drains:
                self.run(projects.opening_script(name, self._hostname(host)))
        for drain in drains:
            quota = self.quota(name := _quota_name(host, drain))
            if f'"{marks.spelt(drain.by, drain.gpu, drain.reason)}"' in (quota.read() or ""):
                self.run(projects.opening_script(name, self._hostname(host)))
                quota.write(None)
        if lifted := [drain for drain in self._reported(host) if drain in drains]:
            self._forget(host, lifted)

    def instances(self) -> dict[str, list[draining.InstanceState]]:
        """How each queue is now, by its host's short name."""
        return draining.parse_states(self.run(draining.READ_STATES))

    def quota(self, name: str) -> QconfObject:
        """The quota set of this name, which need not exist."""
        return QconfObject(self.setup.machine(self.setup.controller), f"quota {name}")

    def run(self, text: str) -> str:
        """The output of a script on the controller. Raises StepFailed if it fails."""
        return self.setup.machine(self.setup.controller).run(f"{ONE_LINE}\n{text}")

    def _required_projects(self, host: str) -> list[str]:
        shown = self.run(f"qconf -se {quote(self._hostname(host))}")
        return objects.words(objects.parse(shown).get("projects", ""))

    def _reported(self, host: str) -> list[Drain]:
        """The drains that a host's load sensor holds."""
        own = self.instances().get(short_name(host))
        found = marks.parse(own[0].reported if own else "")
        return [Drain(by="health", gpu=gpu, reason=reason) for _, gpu, reason in found]

    def _forget(self, host: str, lifted: Sequence[Drain]) -> None:
        """Take these from the host's load sensor, and wait until the qmaster has heard."""
        texts = [marks.spelt(drain.by, drain.gpu, drain.reason) for drain in lifted]
        self.setup.machine(host).run(join([script.PATH, "lift", *texts]))
        patience_s = draining.reports_patience_s(self.run(READ_CONFIGURATIONS))
        for _ in draining.REPORTS.tries(patience_s):
            if not set(lifted) & set(self._reported(host)):
                return
        raise StepFailed(
            "its load sensor still reports the drain",
            where=host,
            fix=f"The health check may have drained it again: run '{script.PATH} --dry-run' there.",
        )

    def _others(self, host: str, own: Sequence[draining.InstanceState]) -> list[Drain]:
        """What the states of a host's queues say of it."""
        disabled = [queue_of(one.name) for one in own if "d" in one.letters.lower()]
        if not own:
            return [Drain(by="other", reason="it is in no queue")]
        if any("u" in one.letters for one in own):
            return [Drain(by="other", reason="its execd doesn't answer", is_down=True)]
        if len(disabled) == len(own):
            return [Drain(by="other", reason="its queues are disabled")]
        if disabled and (gpu_queues := self._gpu_queues.get(host)) and gpu_queues <= set(disabled):
            return [Drain(by="other", reason="its GPU queues are disabled")]
        return []

    @cached_property
    def _gpu_queues(self) -> dict[str, set[str]]:
        resource = self.setup.cluster.section(GridEngineSection).resource
        offers = offers_of(SgeCell.parse(self.run(READ_CELL)), resource)
        return {host: set(offer.queues) for host, offer in offers.items()}

    def _hostname(self, host: str) -> str:
        """The host as Grid Engine spells it. Raises StepFailed if it has no such host."""
        names = self.run("qconf -sel").split()
        if spelt := next((name for name in names if short_name(name) == short_name(host)), None):
            return spelt
        raise StepFailed("it is not an execution host of this Grid Engine", where=host)

    def _ask(self, *queries: str) -> list[str]:
        """The output of each of these queries, which run in one script."""
        return self.run(f"\necho '{_BOUNDARY}'\n".join(queries)).split(f"{_BOUNDARY}\n")


def _left_projects(host: str, names: str, sets: str) -> dict[str, Drain]:
    """The projects of a host's drains whose quota sets have been deleted by hand."""
    spelt = re.sub(r"[^\w-]", "_", short_name(host))
    own = re.compile(rf"gpulane_[a-z]+_{spelt}(_(GPU|MIG)-.*)?")
    return {
        name: Drain(by="command", reason=f"it requires the project {name} of an earlier drain")
        for name in set(names.split()) - set(re.findall(r"(?m)^ *name +(\S+)", sets))
        if projects.is_ours(name) and own.fullmatch(name)
    }


def _quota_name(host: str, drain: Drain) -> str:
    words = ["gpulane", drain.by, short_name(host), *filter(None, [drain.gpu])]
    return re.sub(r"[^\w-]", "_", "_".join(words))
