"""The labels and objects that give a cluster its GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpulane.cluster.model import Group
from gpulane.schedulers.kubernetes import drains, nodes, placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.placement import GPU

TAINT = f"{GPU}=present:NoSchedule"  # evicts nothing
PRESENT = f"{GPU}.present"
COUNT = f"{GPU}.count"
CARD_LABELS = [f"{GPU}.{name}" for name in ("product", "memory", "compute.major", "compute.minor")]
# Where nodes have PRESENT but must not get our plugin, those that do get it have this too.
CHOSEN = "gpulane/device-plugin"
LABELS = [PRESENT, COUNT, *CARD_LABELS, CHOSEN]
CHECKED = drains.CHECKED
HEALTH = "gpulane-health"
SITE_CONFIG = "nvidia.com/device-plugin.config"  # the label that picks a site's plugin's config
PLUGIN = "gpulane-nvidia-device-plugin"
STOCK_IMAGE = "nvcr.io/nvidia/k8s-device-plugin:v0.18.2"
NAMESPACE = "kube-system"
ARCH = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64le"}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}


def labels(group: Group) -> dict[str, str]:
    """What NVIDIA's feature discovery would say of the node."""
    facts = {"present": "true", "count": str(group.gpu_count)}
    if len({cards.label for cards in group.gpus}) == 1 and group.gpus[0].model != nodes.UNLABELLED:
        cards = group.gpus[0]
        product = cards.known.name if cards.known else cards.model
        facts["product"] = re.sub(r"[^A-Za-z0-9.]+", "-", product).strip("-.")
        if cards.known and cards.capability:
            facts["memory"] = str(cards.known.memory_mib)
            facts["compute.major"], facts["compute.minor"] = map(str, cards.capability)
    return {f"{GPU}.{name}": value for name, value in facts.items()}


def parse_taint(text: str) -> Manifest:
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    return {"key": key, **({"value": value} if value else {}), "effect": effect}


def runs_on(image: str, arch: str) -> bool:
    """Whether the plugin's image has this architecture. Any but NVIDIA's is taken to."""
    return arch != "ppc64le" or image != STOCK_IMAGE


def device_plugin(namespace: str, image: str) -> Manifest:
    """The DaemonSet of NVIDIA's device plugin, for all nodes that have PRESENT."""
    terms = [_arch_test(image), {"key": PRESENT, "operator": "In", "values": ["true"]}]
    required = {"nodeSelectorTerms": [{"matchExpressions": terms}]}
    sockets = "/var/lib/kubelet/device-plugins"
    container = {
        "name": "device-plugin",
        "image": image,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "sockets", "mountPath": sockets}],
    }
    pod = {
        "runtimeClassName": "nvidia",
        "priorityClassName": "system-node-critical",
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "containers": [container],
        "volumes": [{"name": "sockets", "hostPath": {"path": sockets}}],
    }
    placement.tolerate(pod, GPU, *drains.TAINTS)
    own = {"app.kubernetes.io/name": PLUGIN}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": PLUGIN, "namespace": namespace},
        "spec": {
            "selector": {"matchLabels": dict(own)},
            "template": {"metadata": {"labels": own}, "spec": pod},
        },
    }


def account(name: str, namespace: str, verbs: list[str]) -> list[Manifest]:
    """A service account that may do only this to nodes, with its role and the binding."""
    group, own = "rbac.authorization.k8s.io", {"name": name, "namespace": namespace}
    head = {"apiVersion": f"{group}/v1", "metadata": {"name": name}}
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": verbs}
    binding = {
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", **own}],
    }
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": own},
        {"kind": "ClusterRole", **head, "rules": [rule]},
        {"kind": "ClusterRoleBinding", **head, **binding},
    ]


def node_name_variable() -> Manifest:
    return {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


def pod_of(workload: Manifest) -> Manifest:
    """The spec of a workload's Pods."""
    spec: Manifest = workload["spec"]
    spec = spec["jobTemplate"]["spec"] if "jobTemplate" in spec else spec
    return spec["template"]["spec"] if "template" in spec else spec


def image_of(plugin: Manifest) -> str:
    return str(pod_of(plugin)["containers"][0]["image"])


def set_image(plugin: Manifest, image: str) -> None:
    """Give the plugin's DaemonSet this image, and the architectures that it has."""
    had = image_of(plugin)
    earlier = _arch_test(had)
    for container in placement.containers_of(pod_of(plugin)):
        if container["image"] == had:
            container["image"] = image
    for term in placement.required_terms(pod_of(plugin)):
        for test in term.get("matchExpressions", ()):
            if test == earlier:
                test.update(_arch_test(image))


def is_selective(plugin: Manifest) -> bool:
    return CHOSEN in (pod_of(plugin).get("nodeSelector") or ())


def make_selective(plugin: Manifest) -> None:
    """Keep the plugin to the nodes that have CHOSEN."""
    pod_of(plugin).setdefault("nodeSelector", {})[CHOSEN] = "true"


def admit(plugin: Manifest, taints: Iterable[Manifest]) -> None:
    """Let the plugin onto nodes with these taints."""
    tolerations = pod_of(plugin).setdefault("tolerations", [])
    for taint in taints:
        if nodes.barring_taints({"spec": {"taints": [taint]}}, tolerations):
            effect = taint["effect"]
            tolerations.append({"key": taint["key"], "operator": "Exists", "effect": effect})


def _arch_test(image: str) -> Manifest:
    archs = [name for arch, name in ARCH.items() if runs_on(image, arch)]
    return {"key": placement.ARCHITECTURE, "operator": "In", "values": archs}
