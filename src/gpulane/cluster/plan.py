"""Work out the phases of an apply, and what they mean for the site. Nothing is changed here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from gpulane.cluster import proof
from gpulane.cluster.changes import (
    Consequence,
    Phase,
    Rolling,
    Stage,
    StepFailed,
    drained_by,
    flattened,
)
from gpulane.cluster.drains import Drains
from gpulane.cluster.hosts import by_text, compress
from gpulane.cluster.install import live as install
from gpulane.cluster.setup import Setup, on_each
from gpulane.cluster.window import batch_size
from gpulane.errors import Unreachable
from gpulane.job.units import counted


def plan_apply(setup: Setup) -> list[Phase]:
    """The phases that bring the cluster to what its file says."""
    read_journals(setup)
    installs = install.stages(setup)
    phases = setup.stages()
    if not setup.is_trial:
        phases = [*phases, *setup.cloud_stages(destroy=False)]
    phases = completed(setup, installs, phases)
    drained = drained_by(stage for stage in flattened(phases) if stage.has_work)
    installed = {host for host in installs if setup.nodes[host].provision == "script"}
    proof.require_python(setup, sorted(drained.keys() - installed - setup.outages.keys()))
    return phases


def read_journals(setup: Setup) -> list[str]:
    """Read every journal, and give the hosts that have been heard. The others are skipped.

    A damaged journal, or one that another apply changes later, so stops the run before it begins.
    Raises Unreachable for the controller, for a host that was chosen by name, and if no node
    answers.
    """
    with suppress(StepFailed):  # an earlier run may have left the scheduler down
        setup.outages = setup.out_of_service()
    hosts = list(dict.fromkeys([*setup.journalled_hosts(), *install.journalled_hosts(setup)]))
    optional = set() if setup.is_trial else setup.nodes.keys() - {setup.controller}
    errors = []

    def read(host: str) -> None:
        outage = setup.outages.get(host)
        if host in optional and outage and outage.is_down:
            setup.skipped[host] = f"it is down: {outage.reason}"
            return
        try:
            setup.journal(host)
        except Unreachable as error:
            if host not in optional:
                raise
            errors.append(error)
            setup.skipped[host] = error.message

    on_each(hosts, read)
    if errors and setup.skipped.keys() == setup.nodes.keys():
        raise errors[0]
    for host, reason in list(setup.skipped.items()):
        setup.skip(host, reason)
    return [host for host in hosts if host not in setup.skipped]


def completed(setup: Setup, installs: dict[str, Stage], phases: list[Phase]) -> list[Phase]:
    """A set-up's phases with the installs and an earlier run's drains, and without empty stages.

    It adds the drains and restarts to the set-up's consequences.
    """
    phases = _with_installs(installs, [phase for phase in map(_trimmed, phases) if phase])
    phases = _with_earlier_drains(setup, phases)
    setup.consequences += _disruption(setup, phases)
    drained = drained_by(flattened(phases))
    reasons = {host: outage.reason for host, outage in setup.outages.items() if host in drained}
    setup.warnings += [
        f"{hosts} is out of service ({reason}), and stays so"
        for reason, hosts in by_text(reasons).items()
    ]
    setup.warnings += setup.drain_warnings(drained)
    return phases


def _trimmed(phase: Phase) -> Phase | None:
    """The phase without its stages that have nothing to do. None if that leaves nothing."""
    if isinstance(phase, Stage):
        return phase if phase.has_work else None
    stages = {
        host: stage
        for host, stage in phase.stages.items()
        if stage.has_work or (stage.drains and phase.shared.has_work)
    }
    return replace(phase, stages=stages) if stages else _trimmed(phase.shared)


def _with_installs(installs: dict[str, Stage], phases: list[Phase]) -> list[Phase]:
    """Give the installs to a first phase that rolls, so that each node is drained once.

    Failing that, they roll on their own, before all else.
    """
    if not installs:
        return phases
    if phases and isinstance(phases[0], Rolling):
        return [replace(phases[0], installs=installs), *phases[1:]]
    return [Rolling(installs=installs), *phases]


def _with_earlier_drains(setup: Setup, phases: list[Phase]) -> list[Phase]:
    """Add the nodes that an earlier run left drained, and that need no more work.

    Those that it changed must still compute. They join the first phase that rolls, as its canaries.
    """
    drains = Drains(setup)
    planned = drained_by(flattened(phases))
    heard = set(setup.heard_hosts())
    known = [h for h in setup.nodes if h in setup.gpu_nodes or setup.drain_keeper(h) in heard]
    held = [host for host in known if host not in planned and drains.holds(host)]
    unproved = {host: Stage(drains=[host]) for host in held if drains.was_changed(host)}
    if unchanged := [host for host in held if host not in unproved]:
        phases = [*phases, Stage(drains=unchanged)]
    for at, phase in enumerate(phases):
        if isinstance(phase, Rolling):
            joined = replace(phase, installs=_merged(unproved, phase.installs))
            return [*phases[:at], joined, *phases[at + 1 :]]
    return [*phases, Rolling(stages=unproved)] if unproved else phases


def _merged(drains: dict[str, Stage], installs: dict[str, Stage]) -> dict[str, Stage]:
    """The installs, with these drains. A node that has both keeps its install's work."""
    return installs | {
        host: replace(installs.get(host, stage), drains=[host]) for host, stage in drains.items()
    }


def _disruption(setup: Setup, phases: list[Phase]) -> Iterator[Consequence]:
    """What is drained, and what restarts."""
    for phase in phases:
        stages = flattened([phase])
        hosts = list(drained_by(stages))
        if hosts and any(stage.has_work for stage in stages):
            yield _draining(setup, hosts, is_rolling=isinstance(phase, Rolling))
    effects: dict[str, dict[str, None]] = {}
    for action in (action for stage in flattened(phases) for action in stage.actions):
        if action.effect == "restart":
            text = f"{action.name.removeprefix('restart ')} restarts on"
            effects.setdefault(text, {})[action.host] = None
        elif action.effect and action.host in setup.nodes:
            effects.setdefault("A reboot may be needed on", {})[action.host] = None
    for text, where in effects.items():
        yield Consequence(kind="restart", text=f"{text} {compress(where)}.")


def _draining(setup: Setup, hosts: list[str], *, is_rolling: bool) -> Consequence:
    text = f"{compress(hosts)} must become idle"
    if setup.can_drain:
        text = f"{compress(hosts)} {'is' if len(hosts) == 1 else 'are'} drained"
    if len(hosts) > 1:
        size = batch_size(setup.drain_at_once(), len(hosts))
        text += f": one as a canary, then {size} at a time" if is_rolling else ", all together"
    with suppress(StepFailed):
        if busy := setup.busy(hosts):
            text += f". Jobs now run on {counted(len(busy), 'node')}, and may finish first"
    return Consequence(kind="restart", text=f"{text}.")
