"""What a cluster has, and whether it can add nodes, as far as the user may see."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gpulane.gpu.card import Gpu, Holder, Host
from gpulane.schedulers.kubernetes import card_labels, devices, drains, nodes, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.holders import holder_of, pod_gpus
from gpulane.schedulers.kubernetes.nodes import Offer
from gpulane.targets.capacity import with_state

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_AUTOSCALER_STATUS = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"
_FRESH_S = 10
# Each cloud as `card_labels.cards_of_cloud` names it, and the starts of the API groups, node labels
# and provider ids that give it away.
_CLOUDS = {
    card_labels.GKE: ("cloud.google.com", "networking.gke.io", "auto.gke.io"),
    card_labels.KARPENTER_AWS: ("karpenter.k8s.aws",),
    card_labels.EKS_AUTO: ("eks.amazonaws.com/instance-", "eks.amazonaws.com/v"),
    card_labels.KARPENTER_AZURE: ("karpenter.azure.com",),
    "aws": ("aws:", "eks.amazonaws.com", "vpcresources.k8s.aws"),
    "azure": ("azure:", "kubernetes.azure.com"),
}
# The same for an autoscaler, and for a managed cluster, whose autoscaler may be out of sight.
_SIGNS_OF_GROWTH = (
    *("karpenter.", "autoscaling.x-k8s.io", "autoscaling.openshift.io", "cluster-autoscaler."),
    *("cluster.x-k8s.io", "cloud.google.com/gke-nodepool", "networking.gke.io", "auto.gke.io"),
    *("eks.amazonaws.com/nodegroup", "eks.amazonaws.com/v", "vpcresources.k8s.aws"),
    *("kubernetes.azure.com/agentpool", "gce:", "aws:", "azure:", "openstack:", "ocid1."),
    *("digitalocean:", "linode:", "hcloud:", "scaleway:", "ibm:"),
)
_RECENT: WeakKeyDictionary[ApiServer, tuple[float, ClusterSurvey]] = WeakKeyDictionary()


class ClusterSurvey:
    """One look at a cluster. Made with no arguments, it stands for one of which nothing is known.

    `nodes` is None for a user who may not list them. `groups` is as `ApiServer.groups`.
    """

    def __init__(
        self,
        nodes: Sequence[Manifest] | None = None,
        *,
        groups: Mapping[str, str] | None = None,
        slices: Sequence[Manifest] = (),
        has_gpu_class: bool = False,
        has_autoscaler: bool = False,
    ) -> None:
        self.nodes, self.groups = nodes, groups or {}
        self.devices = devices.listed(slices)
        self._has_gpu_class, self._has_autoscaler = has_gpu_class, has_autoscaler

    @classmethod
    def of(cls, cluster: ApiServer) -> ClusterSurvey:
        slices: list[Manifest] = []
        has_gpu_class = has_autoscaler = False
        if version := cluster.groups.get(devices.GROUP):
            with suppress(Rejected):
                selector = f"spec.driver={devices.DRIVER}"
                slices = cluster.items(f"/apis/{version}/resourceslices", fieldSelector=selector)
            with suppress(Rejected):
                path = f"/apis/{version}/deviceclasses/{devices.GPU_CLASS}"
                has_gpu_class = bool(slices or cluster.find(path))
        with suppress(Rejected):
            has_autoscaler = cluster.find(_AUTOSCALER_STATUS) is not None
        return cls(
            nodes.visible_nodes(cluster),
            groups=cluster.groups,
            slices=slices,
            has_gpu_class=has_gpu_class,
            has_autoscaler=has_autoscaler,
        )

    @classmethod
    def recent(cls, cluster: ApiServer) -> ClusterSurvey:
        """A survey that is at most a few seconds old, for callers that ask at each poll."""
        last = _RECENT.get(cluster)
        if not last or time.monotonic() - last[0] > _FRESH_S:
            last = _RECENT[cluster] = time.monotonic(), cls.of(cluster)
        return last[1]

    @cached_property
    def offers(self) -> list[Offer]:
        """Every node's GPUs, by the name under which a Pod asks for them."""
        found = [offer for node in self.nodes or () for offer in nodes.offers(node)]
        hosts = {node["metadata"]["name"]: nodes.bare_host(node) for node in self.nodes or ()}
        grouped = defaultdict(list)
        for device in self.devices:
            grouped[device.node, device.device_class].append(device)
        for (node, device_class), own in grouped.items():
            gpus = tuple(replace(each.gpu, name=each.gpu.name or nodes.UNLABELLED) for each in own)
            host = hosts.get(node) or Host(host=node)
            host = replace(host, gpus=gpus, driver=own[0].driver, cuda=own[0].cuda)
            found.append(Offer(resource=device_class, host=host))
        return found

    @property
    def offers_only_claims(self) -> bool:
        has_claims = self._has_gpu_class or bool(self.devices)
        return has_claims and not any("/" in offer.resource for offer in self.offers)

    @cached_property
    def has_silent_gpus(self) -> bool:
        """Whether a node is labelled with a card but offers none, as while its plugin starts."""
        offering = {offer.host.host for offer in self.offers}
        silent = (node for node in self.nodes or () if node["metadata"]["name"] not in offering)
        return any(map(nodes.has_card_labels, silent))

    @property
    def has_all_gpus_in_sight(self) -> bool:
        """Whether it shows GPUs, and no sign of more."""
        return bool(self.nodes and self.offers) and not self.has_silent_gpus

    @cached_property
    def cloud(self) -> str | None:
        """The cloud whose labels the nodes bear, as `card_labels.cards_of_cloud` names it."""
        return next((cloud for cloud, signs in _CLOUDS.items() if self._shows(signs)), None)

    @cached_property
    def may_grow(self) -> bool:
        """Whether an autoscaler may add nodes that it doesn't have now."""
        return self._has_autoscaler or self._shows(_SIGNS_OF_GROWTH)

    def _shows(self, signs: tuple[str, ...]) -> bool:
        return any(name.startswith(signs) for name in self._names)

    @cached_property
    def _names(self) -> set[str]:
        """Its API versions, and its nodes' provider ids and keys of labels and annotations."""
        names = set(self.groups.values())
        for node in self.nodes or ():
            names.update(nodes.labels_of(node), node["metadata"].get("annotations") or ())
            names.add(node.get("spec", {}).get("providerID", ""))
        return names


def hosts_with_holders(cluster: ApiServer, tolerations: Sequence[Manifest] = ()) -> list[Host]:
    """The nodes with their GPUs, and the Pods that hold those as far as the user may see.

    `tolerations` are those that the user gives their jobs.
    """
    survey = ClusterSurvey.of(cluster)
    known = cluster.items(nodes.NODES) if survey.nodes is None else survey.nodes  # raises why not
    pods, sees_all = _everywhere(cluster, "api/v1", "pods", fieldSelector=UNFINISHED)
    # By node and resource, a Pod for each GPU that is taken.
    holders: dict[tuple[str | None, str], list[Holder]] = defaultdict(list)
    for pod in pods:
        for resource in pod_gpus(pod["spec"]).elements():
            holders[pod["spec"].get("nodeName", ""), resource].append(holder_of(pod["metadata"]))
    claimed = _claimed_gpus(cluster, survey, pods)
    hosts = []
    for node in known:
        host = nodes.bare_host(node)
        spec = {"tolerations": list(tolerations)}
        placement.tolerate(spec, placement.GPU, *(offer.resource for offer in nodes.offers(node)))
        drain = nodes.why_drained(node, spec["tolerations"])
        gpus = []
        for offer in nodes.offers(node):
            gpus += _counted_gpus(node, drain, offer, holders[host.host, offer.resource], sees_all)
        if not gpus and (own := claimed.get(host.host)):
            host = replace(host, driver=own[0].driver, cuda=own[0].cuda)
            gpus = [_out_of_service(node, drain, d.gpu, d.gpu.holders) or d.gpu for d in own]
        host = replace(host, drains=tuple(nodes.drains_of(node, spec["tolerations"])))
        closed = nodes.why_closed(node, spec["tolerations"]) if not nodes.fault(node) else None
        hosts.append(replace(host, gpus=tuple(gpus), no_access=closed if gpus else None))
    return hosts


def _counted_gpus(
    node: Manifest, drain: str | None, offer: Offer, taken: list[Holder], sees_all: bool
) -> list[Gpu]:
    """An offer's GPUs with their states. Kubernetes only counts them, so taken ones come first."""
    healthy, gpus = nodes.count_of(node, offer.resource, "allocatable") // offer.shares, []
    for at, gpu in enumerate(offer.cards):
        # NVIDIA's plugin spreads Pods evenly over cards that are shared.
        holders = taken[at :: len(offer.cards)][: gpu.shares]
        if at >= healthy and not drains.reasons(node):
            gpu = with_state(gpu, holders, "the device plugin reports it as unhealthy")
        elif out := _out_of_service(node, drain, gpu, holders):
            gpu = out
        elif len(holders) == gpu.shares:
            gpu = with_state(gpu, holders, None)
        else:  # A user who sees only some Pods can't know that a card is free.
            gpu = replace(with_state(gpu, holders, None), state="free" if sees_all else None)
        gpus.append(gpu)
    return gpus


def _out_of_service(
    node: Manifest, drain: str | None, gpu: Gpu, holders: Sequence[Holder]
) -> Gpu | None:
    """The card with its state, if its node is down, or drained for the reason `drain`."""
    fault = nodes.fault(node)
    trouble = fault or drain
    return with_state(gpu, holders, trouble, drained=not fault) if trouble else None


def _claimed_gpus(
    cluster: ApiServer, survey: ClusterSurvey, pods: Sequence[Manifest]
) -> dict[str | None, list[devices.Device]]:
    """Each node's devices under Dynamic Resource Allocation, with their states."""
    by_node: dict[str | None, list[devices.Device]] = defaultdict(list)
    if survey.devices:
        base = f"apis/{survey.groups[devices.GROUP]}"
        claims, sees_all = _everywhere(cluster, base, "resourceclaims")
        holders = devices.holders(claims, pods)
        for device in survey.devices:
            if (holder := holders.get(device.place)) or sees_all:
                device = device._replace(gpu=with_state(device.gpu, holder, None))
            by_node[device.node].append(device)
    return by_node


def _everywhere(
    cluster: ApiServer, base: str, resource: str, **query: str
) -> tuple[list[Manifest], bool]:
    """The objects of all namespaces, or else of the user's own. Also says whether those are all."""
    try:
        return cluster.items(f"/{base}/{resource}", **query), True
    except Rejected:
        return cluster.visible(resource, **query), False
