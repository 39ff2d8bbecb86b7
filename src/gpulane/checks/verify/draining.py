"""Drain what a run has found broken, within the cluster file's cap."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from shlex import join

from msgspec.structs import replace

from gpulane.checks.probe.record import find_records
from gpulane.checks.probe.run import Options, script
from gpulane.checks.verify.blame import Breakage, driver_error
from gpulane.checks.verify.subject import Subject
from gpulane.client.cluster.api import FilePath, open_setup
from gpulane.client.cluster.nodes import drain_nodes
from gpulane.client.reports import TargetInfo
from gpulane.cluster.health.section import HealthSection
from gpulane.cluster.hosts import compress, short_name
from gpulane.cluster.nodes import LONGEST_REASON, WARNING, control_of, hosts_of
from gpulane.cluster.proof import cards_of, listed_uuids
from gpulane.config.text import read_text
from gpulane.diagnosis.findings import failed, skipped, warned
from gpulane.diagnosis.report import Check, Drained
from gpulane.errors import BadInput, GpulaneError, Refused
from gpulane.gpu.drain import Drain, is_among
from gpulane.job.units import counted

_MARK = "verify: "
_LISTING = Options(compute=False, timeout_s=20)
_LISTING_S = 90
_LIST_CARDS = f"timeout {_LISTING.timeout_s:g} nvidia-smi -L"


class Draining:
    """Drains through one cluster file. Making it raises BadInput or Refused if that can't work."""

    def __init__(self, file: FilePath, target: TargetInfo) -> None:
        self._file = os.fspath(file)
        self._setup = setup = open_setup(read_text(file), ())
        scheduler, place = setup.cluster.scheduler, setup.cluster.places["scheduler"]
        if scheduler != target.scheduler:
            raise BadInput(
                f"this file is for {scheduler}, and the target {target.name} is {target.scheduler}",
                where=place,
                fix="Give the target's own cluster file, or name another target with --on.",
            )
        self._control = control_of(setup)
        self._hosts = {short_name(host): host for host in hosts_of(setup)}
        self._advertised: dict[str, list[str | None]] = {}  # the UUIDs, by host
        self._out: set[str] = set()  # the hosts that count against the cap
        self.drained: list[Drained] = []

    def prepare(self, subjects: Sequence[Subject], notify: Callable[[str], None]) -> None:
        """Raise Refused unless this user could drain these hosts. Warn of those the file lacks."""
        if any(subject.is_site and not subject.is_named_host for subject in subjects):
            message = "the target hides its hosts, so none could be drained"
            raise Refused(message, where="--drain", fix="Name each host with --host.")
        self._advertised = {one.name: [gpu.uuid for gpu in one.advertised.gpus] for one in subjects}
        hosts = list(self._advertised)
        lacking = [host for host in hosts if short_name(host) not in self._hosts]
        if hosts and len(lacking) == len(hosts):
            raise Refused(
                f"it has none of the hosts to test: {compress(hosts)}",
                where=self._file,
                fix="Give the target's own cluster file.",
            )
        try:
            own = [self._hosts[short_name(host)] for host in hosts if host not in lacking]
            states = self._control.states(own)
            if up := [host for host in own if not any(d.is_down for d in states[host].drains)]:
                self._control.require_rights(up[0])
        except GpulaneError as error:
            message = f"nodes can't be drained: {error}".partition("\n")[0]
            fix = error.fix or "Run it as the cluster's admin, or leave out --drain."
            raise Refused(message, where="--drain", fix=fix) from error
        if lacking:
            notify(f"warning: {self._file} lacks {compress(lacking)}, which can't be drained")

    def drain(self, faults: Sequence[Breakage], *, is_any_proved: bool) -> Iterator[Check]:
        """Drain for each fault, and give a check `drain` that says what was done.

        A file without `health` has no cap. But if no GPU has passed, the test itself may be at
        fault, so then the usual cap holds.
        """
        health = self._setup.cluster.health or (None if is_any_proved else HealthSection())
        cap = health.most_drained(len(self._hosts)) if health else None
        # Cards come first, since one that computes wrongly does harm unseen.
        for fault in sorted(_merged(faults), key=lambda fault: fault.kind != "card"):
            try:
                check = self._drain(fault, cap)
            except GpulaneError as error:
                check = self._not_drained(fault, error.message)
            yield replace(check, host=fault.host)

    def sentences(self) -> list[str]:
        """What was drained, for the report's summary."""
        whole = dict.fromkeys(one.host for one in self.drained if one.is_whole)
        cards = [one for one in self.drained if one.host not in whole]
        named = [compress(whole)] if whole else []
        if cards:
            hosts = compress(dict.fromkeys(one.host for one in cards))
            named.append(f"{counted(len(cards), 'card')} of {hosts}")
        return [f"Drained now: {' and '.join(named)}."] if named else []

    def _drain(self, fault: Breakage, cap: int | None) -> Check:
        host = self._hosts.get(short_name(fault.host))
        if not host:
            fix = "Add it to the file, or drain it with the scheduler's own command."
            evidence = f"It stays in service: {self._file} has no GPU node {fault.host}"
            return failed("drain", evidence, fix, fault.gpu)
        if cap is not None and not self._has_room(host, cap):
            cause = f"the cap of {counted(cap, 'node')} is reached (health.max_drained)"
            return self._not_drained(fault, cause)
        if fault.kind != "card" and (doubt := self._doubt(host, fault)):
            return skipped("drain", f"It stays in service: {doubt}")
        reason = _reason(fault)
        gpu = self._lost_card(host, fault) if fault.kind == "missing" else fault.gpu
        said: list[str] = []
        drain_host = partial(
            drain_nodes, self._file, [host], reason=reason, on_progress=said.append
        )
        try:
            [status] = drain_host(gpu=gpu)
        except BadInput:
            # The card has left the node since, unless this is another cluster's node of that name.
            if not gpu or self._doubt(host, replace(fault, kind="missing")):
                raise
            [status] = drain_host()
        is_whole = any(drain.is_whole for drain in status.drains if drain.reason == reason)
        self.drained.append(Drained(host=fault.host, gpu=gpu, is_whole=is_whole, reason=reason))
        evidence = "The host is drained" if is_whole else "The card is drained"
        if gpu and not self._control.drains_cards:
            evidence += f", since {self._setup.cluster.scheduler} can't take out one card"
        for line in said:
            if line.startswith(WARNING):
                evidence += f". Note: {line.removeprefix(WARNING)}"
        fix = f"After the repair, run: {join(['gpulane', 'node', 'return', self._file, host])}"
        return warned("drain", evidence, fix, gpu)

    def _not_drained(self, fault: Breakage, cause: str) -> Check:
        card = ["--gpu", fault.gpu] if fault.gpu else []
        words = ["gpulane", "node", "drain", self._file, fault.host, *card, "--reason", "TEXT"]
        fix = f"If it is broken, run: {join(words)}"
        return failed("drain", f"It stays in service: {cause}", fix, fault.gpu)

    def _doubt(self, host: str, fault: Breakage) -> str | None:
        """Why the fault must be the scheduler's or the job's: outside a job, the node is well."""
        command = script(_LISTING) if fault.kind == "driver" else _LIST_CARDS
        try:
            reply = self._control.run_on(host, command, _LISTING_S)
        except GpulaneError:
            return None  # what the jobs saw stands
        if fault.kind == "driver":
            is_well = any(one.gpus and not driver_error(one) for one in find_records(reply.text))
            return "its driver works outside a job" if is_well else None
        group = self._setup.nodes[host]
        wanted = group.offered_count if group.gpus else len(self._advertised[fault.host])
        if reply.code == 0 and len(cards_of(listed_uuids(reply.text))) >= wanted:
            return f"outside a job, its driver shows all {counted(wanted, 'GPU')}"
        return None

    def _lost_card(self, host: str, fault: Breakage) -> str | None:
        """The card that the scheduler offers and the driver lacks, if there is just one."""
        with suppress(GpulaneError):
            listed = listed_uuids(self._control.run_on(host, _LIST_CARDS, _LISTING_S).text)
            offered = filter(None, self._advertised[fault.host])
            lost = [uuid for uuid in offered if not is_among(uuid, listed)]
            return lost[0] if listed and len(lost) == 1 else None
        return None

    def _has_room(self, host: str, cap: int) -> bool:
        """Whether the cap allows a drain there. The health check may be draining meanwhile."""
        if not self._out or len(self._out) < cap:
            self._out = self._out_for_faults()
        return host in self._out or len(self._out) < cap

    def _out_for_faults(self) -> set[str]:
        """The hosts that count against the cap: those drained by the health check or by verify."""

        def counts(drain: Drain) -> bool:
            return drain.by == "health" or (
                drain.by == "command" and drain.reason.startswith(_MARK)
            )

        states = self._control.states(list(self._hosts.values()))
        shown = {host for host, state in states.items() if any(map(counts, state.drains))}
        # A scheduler may show a drain late.
        return shown | {self._hosts[short_name(one.host)] for one in self.drained}


def _merged(faults: Sequence[Breakage]) -> list[Breakage]:
    """One fault for each card, and one for the rest of each host, with all their causes."""
    places: dict[tuple[str, str | None], list[Breakage]] = {}
    for fault in faults:
        places.setdefault((fault.host, fault.gpu), []).append(fault)
    merged = []
    for own in places.values():
        room = (LONGEST_REASON - len(_MARK)) // len(own) - len("; ")
        merged.append(replace(own[0], cause="; ".join(fault.cause[:room] for fault in own)))
    return merged


def _reason(fault: Breakage) -> str:
    """The cause as a drain's reason: one line of printable text."""
    printable = "".join(letter if letter.isprintable() else " " for letter in fault.cause)
    return _MARK + " ".join(printable.split())
