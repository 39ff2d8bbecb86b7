"""Take nodes out of service by a taint, and bring them back. One card can't be taken out."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpulane.cluster import proof
from gpulane.cluster.node_control import NodeControl, NodeState
from gpulane.errors import Unreachable
from gpulane.gpu.drain import Drain
from gpulane.schedulers.kubernetes import drains as marks
from gpulane.schedulers.kubernetes import nodes
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.setup import drain as rollout
from gpulane.schedulers.kubernetes.setup import node_pod, objects
from gpulane.schedulers.kubernetes.setup.in_pod.driver import NO_DRIVER
from gpulane.schedulers.kubernetes.setup.keys import KubernetesSection
from gpulane.schedulers.kubernetes.setup.stored import edit_node
from gpulane.transport.shell import Reply

if TYPE_CHECKING:
    from gpulane.schedulers.kubernetes.setup.changes import KubernetesSetup

_MOST_LISTING_PODS = 4  # with more nodes of unknown cards, a listing goes without their UUIDs


class KubernetesControl(NodeControl):
    """Needs only the API server: what must run on a node does so in a Pod."""

    setup: KubernetesSetup

    def states(self, hosts: Sequence[str]) -> dict[str, NodeState]:
        live = {node["metadata"]["name"]: node for node in self.setup.server.items(nodes.NODES)}
        found = {host: live.get(self.setup.find_node(host)) for host in hosts}
        uuids = {host: self._uuids(node) for host, node in found.items() if node}
        unknown = None if [*uuids.values()].count(()) <= _MOST_LISTING_PODS else ()
        absent = Drain(by="other", reason="the cluster has no such node", is_down=True)
        return {
            host: NodeState(drains=tuple(nodes.drains_of(node)), uuids=uuids[host] or unknown)
            if node
            else NodeState(drains=(absent,))
            for host, node in found.items()
        }

    def drain(self, host: str, drain: Drain) -> None:
        key = nodes.DRAIN_KEYS[drain.by]

        def add(node: Manifest) -> None:
            others = [blame for blame in marks.blames(node, key) if blame[0] != drain.gpu]
            marks.put(node, key, [*others, (drain.gpu, drain.reason)])

        edit_node(self.setup.server, self.setup.node_name(host), add)

    def lift(self, host: str, drains: Sequence[Drain]) -> None:
        server, name = self.setup.server, self.setup.node_name(host)
        live = server.call("GET", f"{nodes.NODES}/{name}")
        # A card that stays drained may be missing, and keeps the node out anyway.
        if not any(drain.gpu and drain not in drains for drain in nodes.drains_of(live)):
            self._offer_all(host, live)

        def remove(node: Manifest) -> None:
            for by, key in nodes.DRAIN_KEYS.items():
                gone = [(drain.gpu, drain.reason) for drain in drains if drain.by == by]
                marks.put(node, key, [b for b in marks.blames(node, key) if b not in gone])

        edit_node(server, name, remove)

    def require_rights(self, host: str) -> None:
        path, media = f"{nodes.NODES}/{self.setup.node_name(host)}", "application/merge-patch+json"
        self.setup.server.call("PATCH", path, {}, media, dryRun="All")

    def run_on(self, host: str, script: str, patience_s: float) -> Reply:
        setup, name = self.setup, self.setup.node_name(host)
        image = setup.cluster.section(KubernetesSection).check_image
        reply = node_pod.run(setup.server, setup.namespace, image, name, script, patience_s)
        # A driver that comes in a Pod is gone for good if that is lost on a drained node.
        if NO_DRIVER in reply.errors and rollout.replace_daemons(
            setup.site, setup.site.nodes[name]
        ):
            message = "it has no driver, and the Pods that its DaemonSets had lost are now starting"
            raise Unreachable(message, where=host, fix="Try again once they are ready.")
        return reply

    def _offer_all(self, host: str, node: Manifest) -> None:
        """Have a drained node offer all its cards again. Raises StepFailed."""
        site, name, offers = self.setup.site, node["metadata"]["name"], list(nodes.offers(node))
        shares = min((offer.shares for offer in offers), default=1)
        offered, count = rollout.offered_gpus(site, node), self.setup.nodes[host].offered_count
        if offered < count * shares and any(self.setup.nodes[host].layouts):
            # The file's `mig` may not have been applied.
            count = min(count, len(proof.devices_on(partial(self.run_on, host))))
        # A plugin never takes back a card that it has found unhealthy, or missed at its start.
        if offered < max(count * shares, sum(len(offer.host.gpus) for offer in offers)):
            rollout.restart_plugin(site.server, name)
        rollout.await_gpus(site, name, count * shares)

    def _uuids(self, node: Manifest) -> tuple[str, ...]:
        """The node's cards, as its health check or its DRA driver has published them."""
        with suppress(KeyError, TypeError, ValueError):
            note = json.loads(node["metadata"]["annotations"][objects.CHECKED])
            return tuple(map(str, note["uuids"]))
        devices = (d for d in self.setup.site.survey.devices if d.node == node["metadata"]["name"])
        return tuple(device.gpu.uuid for device in devices if device.gpu.uuid)
