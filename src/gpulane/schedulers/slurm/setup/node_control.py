"""Drain Slurm's nodes for an admin. Slurm can't take out one card without a restart."""

from __future__ import annotations

from collections.abc import Sequence

from gpulane.cluster.changes import StepFailed
from gpulane.cluster.hosts import short_name
from gpulane.cluster.node_control import NodeControl, NodeState
from gpulane.cluster.setup import Setup
from gpulane.errors import Refused
from gpulane.gpu.drain import Drain
from gpulane.schedulers.slurm.drains import drains_in
from gpulane.schedulers.slurm.records import NodeRecord
from gpulane.schedulers.slurm.setup.controller import SlurmController
from gpulane.schedulers.slurm.setup.reasons import Mark, NodeReason

_UNKNOWN = "Slurm doesn't know this node"
# It prints something if this user may update nodes.
_RIGHTS = """\
id -u | grep -x 0 || scontrol show config | grep "^SlurmUser .*($(id -u))" ||
    sacctmgr -nP show user "$(id -un)" format=AdminLevel 2>/dev/null | grep -x Administrator || :"""


class SlurmNodeControl(NodeControl):
    """Keeps all of a node's drains in its Reason."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._slurm = SlurmController(setup)

    def states(self, hosts: Sequence[str]) -> dict[str, NodeState]:
        live = self._slurm.nodes(hosts)
        return {host: NodeState(drains=_drains(live.get(short_name(host)))) for host in hosts}

    def drain(self, host: str, drain: Drain) -> None:
        reason = self._reason(host)
        others = [mark for mark in reason.marks if (mark.by, mark.gpu) != (drain.by, drain.gpu)]
        reason.marks = [*others, _mark(drain)]
        self._slurm.update(host, *reason.update())

    def lift(self, host: str, drains: Sequence[Drain]) -> None:
        reason, lifted = self._reason(host), list(map(_mark, drains))
        kept = [mark for mark in reason.marks if mark not in lifted]
        if kept != reason.marks:
            reason.marks = kept
            self._slurm.update(host, *reason.update())
            self._slurm.await_return(host)

    def require_rights(self, host: str) -> None:
        if not self._slurm.ask(_RIGHTS).strip():
            raise Refused(
                "only root, the SlurmUser and Slurm's administrators may drain a node",
                where=self.setup.controller,
                fix="Run it as one of them, or give the cluster file's 'access' a user or sudo.",
            )

    def _reason(self, host: str) -> NodeReason:
        if not (node := self._slurm.node(host)):
            raise StepFailed(_UNKNOWN, where=host, fix="Name it as its NodeName does.")
        return NodeReason(node.states, node.reason)


def _mark(drain: Drain) -> Mark:
    return Mark(drain.by, drain.gpu, drain.reason)


def _drains(node: NodeRecord | None) -> tuple[Drain, ...]:
    if not node:
        return (Drain(by="other", reason=_UNKNOWN),)
    return drains_in(node.states, node.reason)
