"""Drain a node by a taint of our own, which leaves `kubectl cordon` to the admin."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from gpulane.cluster.changes import POLLING, StepFailed
from gpulane.job.units import counted
from gpulane.schedulers.kubernetes import drains, nodes, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.holders import pod_gpus
from gpulane.schedulers.kubernetes.setup import objects, workloads
from gpulane.schedulers.kubernetes.setup.site import GpuSite, full_name, is_plugin_pod, sound_gpus
from gpulane.schedulers.kubernetes.setup.stored import edit_node
from gpulane.schedulers.kubernetes.survey import UNFINISHED, ClusterSurvey

BY_TAINT, BY_CORDON = "taint", "node"  # intakes, as journals name them; gpulane 0.1.0 cordoned
_CLOSED = {"key": drains.BY_ROLLOUT, "effect": "NoSchedule"}
_NO_PLUGIN = {
    "key": f"{drains.BY_ROLLOUT}-plugin",
    "effect": "NoSchedule",
}  # ours tolerates the rest
_REVISION = "controller-revision-hash"
# The states of a node whose taints a DaemonSet's controller has each of its Pods tolerate.
_DAEMONS_TOLERATE = {
    **dict.fromkeys(("not-ready", "unreachable"), "NoExecute"),
    **dict.fromkeys(("disk-pressure", "memory-pressure", "pid-pressure"), "NoSchedule"),
    "unschedulable": "NoSchedule",
}
_MOST_REPLACEMENTS = 3
OFFER_S = 600


def close(server: ApiServer, name: str) -> None:
    edit_node(server, name, partial(_mark, [_CLOSED]))


def reopen(server: ApiServer, name: str, intakes: Collection[str]) -> str | None:
    """Lift our drain. Give the reason if the node stays out of service."""

    def lift(node: Manifest) -> None:
        _mark([], node)
        if BY_CORDON in intakes:
            node["spec"].pop("unschedulable", None)

    node = edit_node(server, name, lift)
    return "it is cordoned" if node["spec"].get("unschedulable") else drains.reasons(node) or None


def busy(server: ApiServer, names: Collection[str], staying_up: Collection[str]) -> dict[str, str]:
    """For those of these nodes that have Pods other than their own daemons, those in words.

    On the nodes in `staying_up` only the cards change, so only Pods with GPUs count there.
    """
    jobs: dict[str, list[Manifest]] = defaultdict(list)
    for pod in _pods(server, names):
        name = pod["spec"].get("nodeName", "")
        if name in staying_up:
            is_in_the_way = bool(pod_gpus(pod["spec"]) or pod["spec"].get("resourceClaims"))
        else:
            is_in_the_way = workloads.owner_kind(pod) not in ("DaemonSet", "Node")
        if is_in_the_way:
            jobs[name].append(pod)
    return {name: _in_words(jobs[name]) for name in names if name in jobs}


def await_gpus(site: GpuSite, name: str, count: int, boot: str = "") -> None:
    """Wait until a drained node is ready and offers its GPUs. Raises StepFailed.

    `site` is from before the drain: a node that had no device plugin then need only be ready.
    `boot` is the host's boot id, as the node's status may be from before a reboot.
    """
    server, before = site.server, site.nodes[name]
    had_some = any(map(placement.is_gpu_resource, before["status"].get("capacity", ())))
    if not (site.their_plugin(before) or (had_some and site.has_ours(before))):
        count = 0
    lack, refusal, replacements = None, "", 0
    for _ in POLLING.tries(OFFER_S):
        node = server.call("GET", f"{nodes.NODES}/{name}")
        if boot and node["status"].get("nodeInfo", {}).get("bootID") not in (boot, "", None):
            lack = "its kubelet hasn't reported since the reboot"
        elif nodes.fault(node):
            lack = "it is NotReady"
        else:
            try:
                replacements += replacements < _MOST_REPLACEMENTS and replace_daemons(site, node)
            except Rejected as error:  # The node may not need that Pod.
                refusal = f", and a DaemonSet's Pod can't be replaced: {error.message}"
            if (offered := offered_gpus(site, node)) >= count:
                return
            lack = f"it offers {counted(offered, 'GPU')}, not {count}{refusal}"
    raise StepFailed(
        f"it isn't back in the cluster: {lack}",
        where=name,
        fix="Look at its kubelet, and at its device plugin's Pod, which may need a restart.",
    )


def offered_gpus(site: GpuSite, node: Manifest) -> int:
    """How many sound GPUs the node offers, through a device plugin or for claims."""
    if count := sound_gpus(node):
        return count
    has_claims = site.survey.offers_only_claims or site.survey.devices
    devices = ClusterSurvey.of(site.server).devices if has_claims else []
    return sum(device.node == node["metadata"]["name"] for device in devices)


def replace_daemons(site: GpuSite, node: Manifest) -> bool:
    """Start the Pods that DaemonSets have lost on a drained node. False if none has lost any.

    Our taints keep their running Pods but bar new ones. Lifting them would let jobs in, and a
    cordon in their place couldn't be told from an admin's. Raises Rejected.
    """
    server, name = site.server, node["metadata"]["name"]
    undrained = node | {"spec": {"taints": nodes.lasting_taints(node)}}
    pods = _pods(server, [name])
    served = {each["uid"] for pod in pods for each in pod["metadata"].get("ownerReferences", ())}
    lacking = [
        daemon["metadata"]
        for daemon in site.daemons.values()
        if daemon["metadata"]["uid"] not in served
        and nodes.admits(undrained, objects.pod_of(daemon))
        and _is_kept_out(node, daemon)
    ]
    for each in lacking:
        apps = f"/apis/apps/v1/namespaces/{each['namespace']}"
        daemon = server.find(f"{apps}/daemonsets/{each['name']}")  # It may have changed since.
        if daemon and daemon["metadata"]["uid"] == each["uid"]:
            pod = _daemon_pod(daemon, server.items(f"{apps}/controllerrevisions"), name)
            server.create(f"/api/v1/namespaces/{each['namespace']}/pods", pod)
    return bool(lacking)


def restart_plugin(server: ApiServer, name: str) -> None:
    """End the node's device plugin, which looks for cards only as it starts. Pods keep theirs.

    `replace_daemons` starts the next one, where its DaemonSet can't. Raises StepFailed.
    """
    for pod in filter(is_plugin_pod, _pods(server, [name])):
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])
        server.delete(path)
        if not POLLING.until(partial(_is_gone, server, path), OFFER_S):
            raise StepFailed(f"its device plugin's Pod {full_name(pod)} doesn't end", where=name)


def stop_plugin(server: ApiServer, name: str) -> None:
    """End the node's device plugin, and keep it off until `start_plugin` or `reopen`."""
    edit_node(server, name, partial(_mark, [_CLOSED, _NO_PLUGIN]))
    restart_plugin(server, name)


def start_plugin(site: GpuSite, name: str, wanted: Mapping[str, int]) -> None:
    """Start a drained node's plugin anew, and wait until it offers just this. Raises StepFailed."""
    server, replacements = site.server, 0
    restart_plugin(server, name)
    if drains.has_taint(server.call("GET", f"{nodes.NODES}/{name}"), _NO_PLUGIN["key"]):
        close(server, name)
    for _ in POLLING.tries(OFFER_S):
        node = server.call("GET", f"{nodes.NODES}/{name}")
        counts = {
            o.resource: nodes.count_of(node, o.resource, "allocatable") for o in nodes.offers(node)
        }
        offered = {resource: count for resource, count in counts.items() if count}
        with suppress(Rejected):
            replacements += replacements < _MOST_REPLACEMENTS and replace_daemons(site, node)
        if offered == wanted:
            return
    raise StepFailed(
        f"its device plugin offers {_amounts(offered)}, not {_amounts(wanted)}",
        where=name,
        fix="Look at the log of the plugin's Pod there.",
    )


def _amounts(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"


def _is_gone(server: ApiServer, path: str) -> bool:
    return server.find(path) is None


def _is_kept_out(node: Manifest, daemon: Manifest) -> bool:
    """Whether one of our drains keeps a DaemonSet from making a Pod for the node."""
    barring = nodes.barring_taints(node, objects.pod_of(daemon).get("tolerations", ()))
    return any(taint["key"] in drains.TAINTS for taint in barring)


def _daemon_pod(daemon: Manifest, revisions: list[Manifest], node: str) -> Manifest:
    """A Pod for this node that the DaemonSet takes for its own, and for up to date."""
    name, uid = daemon["metadata"]["name"], daemon["metadata"]["uid"]
    template = daemon["spec"]["template"]
    labels = dict(template["metadata"]["labels"])
    for revision in sorted(revisions, key=lambda each: each["revision"]):
        if any(owner["uid"] == uid for owner in revision["metadata"].get("ownerReferences", ())):
            labels[_REVISION] = revision["metadata"]["labels"][_REVISION]
    conditions = dict(_DAEMONS_TOLERATE)
    if template["spec"].get("hostNetwork"):
        conditions["network-unavailable"] = "NoSchedule"
    tolerations = [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": effect}
        for key, effect in conditions.items()
    ]
    own = [each for each in template["spec"].get("tolerations", ()) if each not in tolerations]
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid}
    metadata = {
        "generateName": f"{name}-",
        "labels": labels,
        "annotations": template["metadata"].get("annotations"),
        "ownerReferences": [owner | {"controller": True}],
    }
    spec = template["spec"] | {"nodeName": node, "tolerations": [*own, *tolerations]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _mark(taints: list[Manifest], node: Manifest) -> None:
    """Put these in the place of a roll-out's taints."""
    own = _CLOSED["key"], _NO_PLUGIN["key"]
    others = [each for each in nodes.taints_of(node) if each["key"] not in own]
    node["spec"]["taints"] = [*others, *taints]


def _pods(server: ApiServer, names: Collection[str]) -> list[Manifest]:
    """Unfinished Pods, among them all of these nodes', in one query."""
    where = f"spec.nodeName={next(iter(names))}" if len(names) == 1 else "spec.nodeName!="
    return server.items("/api/v1/pods", fieldSelector=f"{where},{UNFINISHED}")


def _in_words(pods: list[Manifest]) -> str:
    text = f"it runs {counted(len(pods), 'Pod')}: {workloads.listed(map(full_name, pods))}"
    if any(pod["spec"].get("restartPolicy") == "Always" for pod in pods):
        return f"{text}. Services don't end by themselves"
    return text
