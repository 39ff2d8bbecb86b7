"""Drain hosts for an apply or a revert, and keep out of service those that were before it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from shlex import join, quote

from gpulane.cluster.changes import Action, Phase, Stage
from gpulane.cluster.hosts import short_name
from gpulane.cluster.journal import JournalContent
from gpulane.cluster.node_control import LIFTABLE
from gpulane.cluster.setup import Outage, Setup
from gpulane.errors import Unreachable
from gpulane.schedulers.gridengine.cluster import queue_of
from gpulane.schedulers.gridengine.setup import draining, objects, projects
from gpulane.schedulers.gridengine.setup.cell import SgeCell
from gpulane.schedulers.gridengine.setup.control import GridEngineControl
from gpulane.schedulers.gridengine.setup.health import node
from gpulane.schedulers.gridengine.setup.offers import GpuOffer


class RolloutDrains:
    """The drains of one run. `checked` names the hosts that have the health check."""

    def __init__(self, setup: Setup, cell: SgeCell, checked: Collection[str]) -> None:
        self._setup, self._cell, self._checked = setup, cell, checked
        self._control = GridEngineControl(setup)
        self._closed: set[str] = set()
        self._has_project: dict[str, bool] = {}  # whether a host requires the drain's, where known

    def out_of_service(self) -> dict[str, Outage]:
        """The hosts that are down, disabled or drained for another reason than a roll-out."""
        states, content = self._control.instances(), self._journal
        outages, lasting = {}, self.lasting(list(self._setup.nodes))
        for host in self._setup.nodes:
            own, ours = states.get(short_name(host), []), content.drained.get(host, [])
            if self._is_down(host, own):
                outages[host] = Outage("its execd doesn't answer", is_down=True)
            elif own and all("d" in one.letters and one.name not in ours for one in own):
                outages[host] = Outage("its queues are disabled")
            elif host in lasting:
                outages[host] = Outage(lasting[host])
        return outages

    def warnings(self, hosts: Iterable[str]) -> Iterable[str]:
        """A warning for each of these hosts that a drain leaves open to reservations."""
        for host in hosts:
            fields = self._cell.objects.get(f"host {short_name(host)}", {})
            if objects.words(fields.get("projects", "")):
                yield projects.left_open_warning(host, self._cell.hostname(short_name(host)))

    def close(self, host: str) -> None:
        """Let no more jobs start on the host."""
        name, spelt = draining.quota_name(host), self._cell.hostname(short_name(host))
        self._control.quota(name).write(draining.quota(name, spelt))
        self._control.run(draining.outdating_script(spelt))
        self._closed.add(host)
        self._has_project.pop(host, None)
        self._tell_check(host, f"mkdir -p -m 755 {node.RUN}; touch {node.IN_ROLLOUT}")

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        """Lift the roll-out's drain, and say what else keeps the host out of service."""
        self._tell_check(host, f"rm -f {node.IN_ROLLOUT}")
        self._set_project(host, is_wanted=False)
        self._closed.discard(host)
        self._control.quota(draining.quota_name(host)).write(None)
        own = self._control.instances().get(short_name(host), [])
        disabled = [one.name for one in own if "d" in one.letters]
        # gpulane 0.1.0 drained by disabling queue instances, and its journals name those.
        if ours := [name for name in disabled if name in intakes]:
            self._control.run(join(["qmod", "-e", *ours]))
        if own and len(disabled) == len(own) and not ours:
            return "its queues are disabled"
        return self.lasting([host]).get(host)

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        """What each of these hosts is still busy with. One that is down is skipped."""
        states, found = self._control.instances(), {}
        if self._bar_reservations(hosts, states):
            states = self._control.instances()  # one may have started a job just before
        for host in hosts:
            own = states.get(short_name(host), [])
            if self._is_down(host, own):
                self._setup.skipped[host] = "it is down: its execd doesn't answer"
            if jobs := dict.fromkeys(job for one in own for job in one.jobs):
                found[host] = f"jobs {', '.join(jobs)} are running"
            elif any(one.is_reserved for one in own):
                found[host] = "an advance reservation holds it"
        return found

    def lasting(self, hosts: Sequence[str]) -> dict[str, str]:
        """The reasons of the hosts that `node drain` or the health check has drained."""
        return {
            host: "; ".join(reasons)
            for host, state in self._control.states(hosts).items()
            if (reasons := [drain.reason for drain in state.drains if drain.by in LIFTABLE])
        }

    def born_disabled(self, after: SgeCell, offers: Mapping[str, GpuOffer]) -> list[str]:
        """The new queue instances that would reopen a host, or GPUs, that an admin has disabled."""
        states, ours = self._control.instances(), self._journal.drained
        names = []
        for name in self._setup.nodes:
            host, earlier = short_name(name), self._cell.queues_on(short_name(name))
            disabled = {
                queue_of(one.name)
                for one in states.get(host, [])
                if "d" in one.letters and one.name not in ours.get(name, [])
            }
            if disabled and disabled >= set((host in offers and offers[host].queues) or earlier):
                new = (queue for queue in after.queues_on(host) if queue not in earlier)
                names += [f"{queue}@{after.hostname(host)}" for queue in new]
        return names

    def keeping_disabled(self, stages: list[Stage], instances: list[str]) -> list[Phase]:
        """The stages, and what disables these new instances and any that an earlier run owes.

        An instance is enabled when it is made, so a quota set keeps jobs out until then.
        """

        def hold(instance: str) -> None:
            queue, _, host = instance.partition("@")
            name = draining.quota_name(host, queue)
            self._control.quota(name).write(draining.quota(name, host))

        def disable(instance: str) -> None:
            queue, _, host = instance.partition("@")
            self._control.run(
                f"! qselect -q {quote(instance)} >/dev/null 2>&1 || qmod -d {quote(instance)}"
            )
            self._control.quota(draining.quota_name(host, queue)).write(None)

        def actions(verb: str, run: Callable[[str], None], names: Iterable[str]) -> list[Action]:
            remarks = ("its host's queues are disabled, and it stays so",)
            return [
                Action(
                    host=self._setup.controller,
                    name=f"{verb} {name}",
                    run=partial(run, name),
                    remarks=remarks if verb == "disable" else (),
                    is_journalled=verb == "disable",
                )
                for name in dict.fromkeys(names)
            ]

        content = self._journal
        owed = [
            name.split()[1] for name in content.due + content.pending if name.startswith("disable ")
        ]
        disabling = actions("disable", disable, [*instances, *owed])
        holding = Stage(actions=actions("keep jobs out of", hold, instances), obliges=disabling)
        return [holding, *stages, Stage(actions=disabling)]

    def _bar_reservations(
        self, hosts: Sequence[str], states: Mapping[str, list[draining.InstanceState]]
    ) -> bool:
        """Close those hosts that we have drained to advance reservations. True if any has changed.

        One that has begun keeps its host, which it makes busy, unless work on that has begun too.
        """
        changed, unproved = False, self._journal.unproved
        for host in self._closed.intersection(hosts):
            is_reserved = any(one.is_reserved for one in states.get(short_name(host), []))
            is_wanted = not is_reserved or host in unproved
            if is_wanted != self._has_project.get(host):
                self._set_project(host, is_wanted=is_wanted)
                changed = True
        return changed

    def _set_project(self, host: str, *, is_wanted: bool) -> None:
        script = projects.closing_script if is_wanted else projects.opening_script
        self._control.run(script(draining.quota_name(host), self._cell.hostname(short_name(host))))
        self._has_project[host] = is_wanted

    def _tell_check(self, host: str, script: str) -> None:
        """Run this on a host that has the health check. One that is down loses /run anyway."""
        if short_name(host) in self._checked:
            with suppress(Unreachable):
                self._setup.machine(host).run(script)

    def _is_down(self, host: str, states: Sequence[draining.InstanceState]) -> bool:
        is_our_doing = host in self._journal.unproved
        return any("u" in one.letters for one in states) and not is_our_doing

    @property
    def _journal(self) -> JournalContent:
        return self._setup.journal(self._setup.controller).content
