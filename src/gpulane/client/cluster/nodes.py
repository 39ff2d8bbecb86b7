"""List a cluster's nodes, take them out of service and bring them back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpulane.checks.probe.run import Deep, checked_options
from gpulane.client.cluster.api import FilePath, only_reading, open_setup
from gpulane.cluster import proof
from gpulane.cluster.nodes import Nodes
from gpulane.cluster.nodes import NodeStatus as NodeStatus
from gpulane.config.text import read_text
from gpulane.errors import BadInput


def list_nodes(
    file: FilePath,
    hosts: Sequence[str] = (),
    *,
    on_progress: Callable[[str], None] = lambda _: None,
) -> list[NodeStatus]:
    """The state of the file's GPU nodes, or of those in `hosts`, which are names or ranges.

    `on_progress` hears why a node's cards can't be listed.
    """
    with only_reading():
        return Nodes(open_setup(read_text(file), hosts), on_progress).statuses()


def drain_nodes(
    file: FilePath,
    hosts: Sequence[str],
    *,
    reason: str,
    gpu: str | None = None,
    on_progress: Callable[[str], None] = lambda _: None,
) -> list[NodeStatus]:
    """Let no more jobs start on these hosts, or on one card, and give their new state.

    `gpu` is a card's UUID, its start or its index. Where the scheduler can't take out one card,
    the host is drained, and `on_progress` hears so. Running jobs carry on.
    """
    nodes = _named(file, hosts, gpu, on_progress)
    nodes.drain(reason, gpu)
    return nodes.statuses()


def return_nodes(
    file: FilePath,
    hosts: Sequence[str],
    *,
    gpu: str | None = None,
    deep: Deep = None,
    burn: float | str | None = None,
    on_progress: Callable[[str], None] = lambda _: None,
) -> list[NodeStatus]:
    """Lift gpulane's drains of these hosts, or of one card, and give their new state.

    Raises StepFailed if a host's cards fail, or if someone else's drain keeps it out of service.
    The other hosts return all the same.
    """
    options = checked_options(proof.OPTIONS.size, proof.OPTIONS.timeout_s, deep, burn)
    nodes = _named(file, hosts, gpu, on_progress)
    nodes.bring_back(gpu, options)
    return nodes.statuses()


def _named(
    file: FilePath, hosts: Sequence[str], gpu: str | None, say: Callable[[str], None]
) -> Nodes:
    if not hosts:
        raise BadInput("no host is named", fix="'gpulane node list FILE' shows them.")
    setup = open_setup(read_text(file), hosts)
    if gpu is not None and len(setup.nodes) > 1:
        raise BadInput("a card is on one host, and several are named", where="--gpu")
    return Nodes(setup, say)
