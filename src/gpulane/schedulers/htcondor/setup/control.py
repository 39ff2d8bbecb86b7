"""Take a host or one of its cards out of service, and bring it back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from shlex import quote
from typing import TYPE_CHECKING

from gpulane.cluster.changes import POLLING, StepFailed
from gpulane.cluster.hosts import short_name
from gpulane.cluster.machine import Machine
from gpulane.cluster.node_control import NodeControl, NodeState
from gpulane.cluster.proof import listed_uuids
from gpulane.cluster.setup import on_each
from gpulane.errors import Refused, Unreachable
from gpulane.gpu.drain import Drain, is_among
from gpulane.schedulers.htcondor import drain_records, machines
from gpulane.schedulers.htcondor.drain_records import DrainRecord, offline_ids
from gpulane.schedulers.htcondor.setup import startd
from gpulane.schedulers.htcondor.setup.drain import RECONFIG_S, SPREAD_S, StartdDrain
from gpulane.schedulers.htcondor.setup.drain_folder import DrainFolder, reconfig_refusal, records_on
from gpulane.schedulers.htcondor.setup.edit import run_discovery
from gpulane.schedulers.htcondor.setup.settings import OFFLINE
from gpulane.schedulers.htcondor.setup.startd import SlotAds, Startd

if TYPE_CHECKING:
    from gpulane.schedulers.htcondor.setup.changes import HTCondorSetup

_RECONFIGURE = "condor_reconfig -daemon startd"
_RIGHTS = "Root there needs HTCondor's ADMINISTRATOR rights."


class HTCondorControl(NodeControl):
    """Drains by records in a DrainFolder. A card goes offline, and a host's START closes."""

    drains_cards = True
    setup: HTCondorSetup

    def states(self, hosts: Sequence[str]) -> dict[str, NodeState]:
        """The collector may lag, so hosts that were named are asked themselves."""
        pool = {} if self.setup.is_trial else self.setup.pool()

        def state(host: str) -> NodeState:
            slots = pool.get(short_name(host))
            if slots and not slots.has_our_drain:
                return NodeState(
                    drains=machines.all_drains(slots.ads, slots.records, slots.closure)
                )
            try:
                return _own_word(self.setup.machine(host))
            except Unreachable:
                if self.setup.is_trial:
                    raise
                down = Drain(by="other", reason="it doesn't answer", is_down=True)
                return NodeState(drains=(down,))

        return on_each(hosts, state)

    def require_rights(self, host: str) -> None:
        if self.setup.machine(host).attempt('[ "$(id -u)" -eq 0 ]').code:
            raise Refused("a drain needs root", where=host, fix="See 'access' in the cluster file.")

    def drain(self, host: str, drain: Drain) -> None:
        machine = self.setup.machine(host)
        found = startd.look_at(machine)
        folder = DrainFolder(machine, found)
        # After a restart, only a cron job's condor_reconfig opens a host that has a drained card.
        is_whole = drain.is_whole or reconfig_refusal(machine)
        ids = () if is_whole else offline_ids(drain.gpu, found.slots.ids, listing(machine))
        record = DrainRecord(drain.by, drain.gpu, ids, drain.reason)
        replaced = [old for old in records_on(machine) if old.file_name == record.file_name]
        folder.make()
        folder.add(record)
        try:
            slots = _reconfigure(machine, lambda records: record in records)
            if slots and not slots.obeys(record):
                raise StepFailed(
                    f"it can't be drained, as a later setting overrules {folder.hook}",
                    fix=f"Move the site's own {OFFLINE} or SLOT_TYPE_n_START to an earlier file.",
                )
        except StepFailed:  # a drain that doesn't hold must not be listed
            folder.remove(record)
            for old in replaced:
                folder.add(old)
            folder.tidy()
            machine.attempt(_RECONFIGURE)
            raise

    def lift(self, host: str, drains: Sequence[Drain]) -> None:
        machine = self.setup.machine(host)
        found = startd.look_at(machine)
        folder = DrainFolder(machine, found)
        on_record = records_on(machine)
        lifted = [r for r in (*on_record, *found.slots.records) if machines.drain_of(r) in drains]
        if found.slots.card_count < self.setup.nodes[host].offered_count:
            _find_cards_again(machine, found)
        for record in set(lifted) & set(on_record):
            folder.remove(record)
        folder.tidy()
        _reconfigure(machine, lambda records: not set(lifted) & set(records))


def listing(machine: Machine) -> str:
    """The output of nvidia-smi -L, which is empty if the driver hangs."""
    return machine.attempt("timeout -s KILL 10 nvidia-smi -L").text


def follow_cuts(machine: Machine, found: Startd) -> None:
    """Keep the drained cards out after they were cut anew, which has given them other slices.

    Nobody knows the card of a slice that has gone, so its drain closes the host.
    """
    if records := [record for record in records_on(machine) if record.ids]:
        listed = listing(machine)
        for record in records:
            ids = offline_ids(record.gpu, listed_uuids(listed), listed)
            if (record.gpu or "").startswith("MIG-") and (record.gpu or "") not in listed:
                ids = ()
            DrainFolder(machine, found).add(record._replace(ids=ids))


def _find_cards_again(machine: Machine, found: Startd) -> None:
    """Restart a startd that began while cards were lost, as only then does it look for them."""
    command = found.config.discovery_command()
    if not found.slots or not command:
        return
    if lacking := [id for id in run_discovery(machine, command).ids if id not in found.slots.ids]:
        is_closed = any(not record.ids for record in found.slots.records)
        if found.slots.job_count or found.slots.is_leaving:
            first = "" if is_closed else "Drain the whole host. "
            raise StepFailed(
                f"its startd began without {', '.join(lacking)}, and can't restart while jobs run",
                fix=f"{first}Try again once they have ended.",
            )
        StartdDrain(machine, found).restart()


def _reconfigure(machine: Machine, is_done: Callable[[list[DrainRecord]], bool]) -> SlotAds:
    """Have the startd read the records, and give its slots then: none if it doesn't run."""
    before = startd.process_of(machine)
    if not before.runs:
        return SlotAds()
    if (reply := machine.attempt(_RECONFIGURE)).code:
        raise StepFailed(f"condor_reconfig fails: {reply.complaint}", fix=_RIGHTS)
    for _ in POLLING.tries(RECONFIG_S):
        now = startd.process_of(machine)
        if not now.runs and not (now.is_off or before.slots.is_leaving):
            raise StepFailed("its startd ended as it read its files", fix="See its StartLog.")
        if not now.runs:
            return SlotAds()
        if now.slots and is_done(now.slots.records):
            break
    else:
        raise StepFailed("its startd doesn't read its configuration again", fix=_RIGHTS)
    here = quote(f"Machine == {now.slots.first['machine']} && DynamicSlot =!= true")

    def has_spread() -> bool:
        reply = machine.attempt(f"condor_status -constraint {here} -af {drain_records.ATTRIBUTE}")
        return all(is_done(drain_records.records_in(line)) for line in reply.text.splitlines())

    POLLING.until(has_spread, SPREAD_S)  # so that the next command's view has it too
    return now.slots


def _own_word(machine: Machine) -> NodeState:
    """A host's state from its records and its startd, which also knows the cards that are lost."""
    process = startd.process_of(machine)
    # One whose file was removed by hand holds until the startd is reconfigured.
    records = list(dict.fromkeys([*records_on(machine), *process.slots.records]))
    drains = machines.all_drains(process.slots.ads, records, process.closure)
    if process.has_read_our_drain:
        drains += (machines.ROLLOUT,)
    uuids = listed_uuids(listing(machine))
    for id in [*(record.gpu or "" for record in records), *process.slots.ids]:
        if id.startswith(("GPU-", "MIG-")) and not is_among(id, uuids):
            uuids.append(id)
    return NodeState(drains=drains, uuids=tuple(uuids))
