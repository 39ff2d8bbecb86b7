"""Talk to the running Slurm: its nodes and jobs, our drains, and the daemons' restarts.

A drain is ours while its reason is `gpulane`, so those of `node drain` and of the health check are
another's. Slurm may put its own complaint in the place of any reason when a node registers with
other GPUs than the controller expects, as it does between the two daemons' restarts. So the reasons
are noted before a restart, and put back after it.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from shlex import join, quote

from msgspec.structs import replace

from gpulane.cluster.changes import POLLING, Action, StepFailed
from gpulane.cluster.drains import Drains
from gpulane.cluster.hosts import short_name
from gpulane.cluster.setup import Outage, Setup, on_each
from gpulane.schedulers.slurm import records
from gpulane.schedulers.slurm.drains import INVALID
from gpulane.schedulers.slurm.hostlist import expanded
from gpulane.schedulers.slurm.records import NodeRecord
from gpulane.schedulers.slurm.setup.config import Definition
from gpulane.schedulers.slurm.setup.reasons import CLOSED, ROLLOUT, NodeReason, reason_word
from gpulane.schedulers.slurm.setup.syntax import ranged
from gpulane.transport.shell import Reply

Records = dict[str, NodeRecord]  # by short name


REREAD = "reread slurm.conf"  # in a node's journal: its slurmd is owed a restart without a drain
CONFINE = "confine the other nodes"  # in the controller's journal: what a trial has left
_START_S = 120
_RETURN_S = 20  # for nodes to take jobs again, which none is bound to do
_IS_UP = re.compile(r"\(primary\) .* is UP")
_SLURMS_REASON = re.compile(
    r"gres/.*|Invalid GRES .*|Low .*|Not responding|Node unexpectedly rebooted"
)
_ACTIVE = "running,suspended,completing,configuring,stopped,signaling,resizing,stage_out"
_OFF = ("DOWN", "POWERED_DOWN", "POWERING_DOWN", "FUTURE")
_UNSETTLED = (*INVALID, "NOT_RESPONDING", "UNKNOWN")
_FIX = "See its log, or run 'slurmd -G' there."
# An admin's own variables would narrow what squeue lists.
_PLAIN = "unset SLURM_CLUSTERS $(env | sed -n 's/^\\(SQUEUE_[A-Z_]*\\)=.*/\\1/p')"


class SlurmController:
    """slurmctld, for any number of threads. A call waits while one of them restarts it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._drains = Drains(setup)
        self._restarting = threading.Lock()
        self._restarts = 0  # of slurmctld, begun
        self._last_good = 0  # the number of the last one, if it has succeeded
        self._restarts_before: dict[str, int] = {}  # by host, those begun before its slurmd was up
        self._began: dict[str, int] = {}  # by host, when its slurmd restarted, by its own clock
        self._names: dict[str, str] = {}  # Slurm's spelling, by short name
        self._closed: set[str] = set()  # the hosts that this run keeps drained
        self._theirs: dict[str, str] = {}  # by host, the reason of another's drain

    def ask(self, script: str) -> str:
        """Run Slurm's commands on the controller's host. Raises StepFailed."""
        reply = self._attempt(f"set -e\n{script}")
        if reply.code:
            raise StepFailed(reply.complaint, where=self._setup.controller)
        return reply.text

    def nodes(self, hosts: Iterable[str] | None = None) -> Records:
        """All the controller's nodes, or those of these hosts. Raises StepFailed."""
        wanted = list(map(short_name, hosts or ()))
        is_known = bool(wanted) and all(name in self._names for name in wanted)
        listed = quote(ranged(self._names[name] for name in wanted)) if is_known else ""
        reply = self._attempt(f"{records.QUERY} {listed}")
        if reply.code and not re.search("not found|No nodes", reply.text):
            raise StepFailed(f"scontrol: {reply.complaint}", where=self._setup.controller)
        if reply.code and is_known:  # one has been removed since
            return self.nodes()
        found = {short_name(node.name): node for node in records.parse_records(reply.text)}
        self._names |= {name: node.name for name, node in found.items()}
        return found

    def node(self, host: str) -> NodeRecord | None:
        return self.nodes([host]).get(short_name(host))

    def partitions(self) -> list[Definition]:
        """The partitions as the controller has them now, with all that scontrol has changed."""
        shown = self._attempt("scontrol --all --oneliner show partitions").text.splitlines()
        rows = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in shown)
        return [Definition(row["PartitionName"], "", row) for row in rows if "PartitionName" in row]

    def outages(self) -> dict[str, Outage]:
        live, found = self.nodes(), {}
        for host in self._setup.nodes:
            node = live.get(short_name(host))
            if node and node.is_in(*CLOSED, *_OFF) and not self._is_ours(host, node):
                reason = node.reason or "+".join(sorted(node.states))
                is_half_done = self._drains.was_changed(host) and node.is_in("NOT_RESPONDING")
                found[host] = Outage(reason, is_down=node.is_in(*_OFF) and not is_half_done)
        return found

    def is_open(self, host: str) -> bool:
        node = self.node(host)
        if self._drains.holds(host):  # maybe since an earlier run, and then `drain` isn't called
            self._closed.add(host)
        return node is not None and not node.is_in(*CLOSED)

    def drain(self, host: str) -> None:
        if self.is_open(host):
            self._drain_for(host, ROLLOUT)
        self._closed.add(host)

    def resume(self, host: str) -> str | None:
        """Lift our drain. Give the reason if the drain is another's, and so stays."""
        self._closed.discard(host)
        node = self.node(host)
        if not node or not node.is_in(*CLOSED):
            return None
        reason = NodeReason(node.states, node.reason)
        if not (reason.is_rollouts or self._is_ours(host, node)):
            return node.reason
        reason.theirs = None
        self.update(host, *reason.update())
        self.await_return(host)
        return "; ".join(mark.text for mark in reason.marks) or None

    def update(self, host: str, *words: str) -> None:
        """Change a node with `scontrol update`. Raises StepFailed."""
        name = self._names.get(short_name(host), host)
        self.ask(join(["scontrol", "update", f"NodeName={name}", *words]))

    def await_return(self, host: str) -> None:
        """Wait for a node whose drain was lifted, as Slurm pings it before it gives it jobs."""

        def is_settled() -> bool:
            node = self.node(host)
            return node is None or node.is_in("DRAIN", "FAIL") or not node.is_in(*_UNSETTLED)

        POLLING.until(is_settled, _RETURN_S)

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        """The jobs on these hosts, in words. One that has gone down is marked as skipped."""
        live, jobs = self.nodes(hosts), {short_name(host): list[str]() for host in hosts}
        self._note_reasons(hosts, live)
        for host in hosts:
            node = live.get(short_name(host))
            if node and host in self._closed and not node.is_in(*CLOSED):
                self.drain(host)  # someone has resumed it
            is_new = host not in self._setup.outages and not self._drains.was_changed(host)
            if node and node.is_in("DOWN") and is_new:
                self._setup.skipped[host] = f"it is down: {node.reason}"
        for line in self.ask(f"squeue -a -h -t {_ACTIVE} -o '%i %N'").splitlines():
            job, _, listed = line.partition(" ")
            for name in expanded(listed.strip()):
                jobs.get(short_name(name), []).append(job)
        return {host: _running(found) for host in hosts if (found := jobs[short_name(host)])}

    def restart_of_slurmd(self, host: str, *, awaits: bool) -> Action:
        """The action. Unless it `awaits` the node's registration, `restart_of_slurmctld` does."""
        plain, machine = self._setup.restart(host, "slurmd"), self._setup.machine(host)

        def run() -> None:
            with suppress(StepFailed):  # the controller may be down
                live = self.nodes([host])
                self._keep_others_drains(
                    [host], live, [n for k, n in live.items() if k == short_name(host)]
                )
            self._began[host] = int(machine.run("date +%s"))
            plain.run()
            if not POLLING.until(
                lambda: not machine.attempt("scontrol show slurmd").code, _START_S
            ):
                raise StepFailed("slurmd doesn't answer after its restart", where=host, fix=_FIX)
            self._restarts_before[host] = self._restarts
            if awaits:
                self._await_registration(host)
            content = self._setup.journal(host).content
            content.due = [name for name in content.due if name not in (REREAD, plain.name)]

        return replace(plain, run=run)

    def restart_of_slurmctld(self, hosts: Sequence[str] = ()) -> Action:
        """The action, which waits until these nodes have registered with the GPUs expected of them.

        It restarts nothing if another node's has done so since their slurmd restarted.
        """
        plain = self._setup.restart(self._setup.controller, "slurmctld")

        def run() -> None:
            self._restart_slurmctld(plain.run, hosts)
            due = self._setup.journal(plain.host).content.due
            if not self._setup.is_trial:
                due[:] = [name for name in due if name != CONFINE]
            on_each(hosts, self._await_registration)

        return replace(plain, run=run)

    def _restart_slurmctld(self, restart: Callable[[], object], hosts: Sequence[str]) -> None:
        live: Records = {}
        with suppress(StepFailed):
            live = self.nodes()
            answering = [node for node in live.values() if not node.is_in("NOT_RESPONDING")]
            self._keep_others_drains(self._setup.nodes, live, answering)
        machine = self._setup.machine(self._setup.controller)
        with self._restarting:
            if hosts and all(self._restarts_before[host] < self._last_good for host in hosts):
                return
            self._restarts, self._last_good = self._restarts + 1, 0
            restart()
            if not POLLING.until(
                lambda: _IS_UP.search(machine.attempt("scontrol ping").text), _START_S
            ):
                message = "slurmctld isn't well after its restart: see its log"
                raise StepFailed(message, where=self._setup.controller)
            self._last_good = self._restarts
        # Until they have registered again, the other nodes take no jobs either.
        idle = (*CLOSED, *_OFF, *_UNSETTLED)
        if working := [name for name, node in live.items() if not node.is_in(*idle)]:
            POLLING.until(
                lambda: not any(node.is_in("UNKNOWN") for node in self.nodes(working).values()),
                _RETURN_S,
            )

    def _await_registration(self, host: str) -> None:
        def has_registered() -> bool:
            node = self.node(host)
            is_heard = node is None or node.started >= self._began[host]
            return is_heard and not (node and node.is_in("NOT_RESPONDING", "UNKNOWN"))

        is_heard, node = POLLING.until(has_registered, _START_S), self.node(host)
        self._restore_reason(host)
        if not is_heard:
            raise StepFailed("slurmd hasn't registered after its restart", where=host, fix=_FIX)
        if node and node.is_in(*INVALID) and host not in self._setup.outages:
            reason = f": {node.reason}" if _SLURMS_REASON.fullmatch(node.reason) else ""
            message = f"slurmd has registered with less than slurm.conf says{reason}"
            raise StepFailed(message, where=host, fix=_FIX)

    def _is_ours(self, host: str, node: NodeRecord) -> bool:
        if not self._drains.holds(host):
            return False
        reason = NodeReason(node.states, node.reason)
        if reason.is_rollouts:
            return not reason.marks
        is_slurms = bool(_SLURMS_REASON.fullmatch(node.reason)) and host not in self._theirs
        intakes = self._setup.journal(self._setup.controller).content.drained.get(host)
        return is_slurms and bool(intakes) and self._drains.was_changed(host)

    def _note_reasons(self, hosts: Iterable[str], live: Records) -> None:
        for host in hosts:
            node = live.get(short_name(host))
            if not node or not node.is_in(*CLOSED) or self._is_ours(host, node):
                self._theirs.pop(host, None)
            elif host not in self._theirs or not _SLURMS_REASON.fullmatch(node.reason):
                self._theirs[host] = node.reason

    def _keep_others_drains(
        self, hosts: Collection[str], live: Records, registering: list[NodeRecord]
    ) -> None:
        """See to it that others' drains outlast a restart, after which some nodes register."""
        self._note_reasons(hosts, live)
        journal = self._setup.journal(self._setup.controller)
        for host in hosts:
            if host in self._theirs and journal.content.drained.get(host):
                journal.content.drained[host].clear()  # so that no later run lifts it either
        journal.save()
        # With ReturnToService=2, a node that was set DOWN by hand would return as it registers.
        at_risk = [
            node
            for node in registering
            if node.is_in("DOWN") and not node.is_in("DRAIN", "POWERED_DOWN") and node.reason
            if not _SLURMS_REASON.fullmatch(node.reason)
        ]
        if at_risk and re.search(r"ReturnToService\s*= 2", self.ask("scontrol show config")):
            for node in at_risk:
                self._drain_for(node.name, node.reason)

    def _restore_reason(self, host: str) -> None:
        node = self.node(host)
        if node and node.is_in("DRAIN") and _SLURMS_REASON.fullmatch(node.reason):
            earlier = ROLLOUT if self._is_ours(host, node) else self._theirs.get(host)
            if earlier and earlier != node.reason:
                self._drain_for(host, earlier)

    def _drain_for(self, host: str, reason: str) -> None:
        self.update(host, "State=DRAIN", reason_word(reason))

    def _attempt(self, script: str) -> Reply:
        """Run a script, and again if it failed while the controller was being restarted."""
        while True:
            with self._restarting:
                restarts = self._restarts
            reply = self._setup.machine(self._setup.controller).attempt(f"{_PLAIN}\n{script}")
            if not reply.code or restarts == self._restarts:
                return reply


def _running(jobs: list[str]) -> str:
    if len(jobs) == 1:
        return f"job {jobs[0]} is running"
    more = f" and {len(jobs) - 5} more" if len(jobs) > 5 else ""
    return f"jobs {', '.join(jobs[:5])}{more} are running"
