"""What a cluster's nodes offer through device plugins, as hosts with GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from gpulane.config.value import Value
from gpulane.gpu.card import Gpu, Host
from gpulane.gpu.catalogue import from_label, identify
from gpulane.gpu.drain import Drain, Drainer
from gpulane.schedulers.kubernetes import card_labels, drains, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.format.values import quantity

NODES = "/api/v1/nodes"
SHARES = "gpulane/shares"  # the label of a node whose cards a cluster file has had shared
UNLABELLED = "unlabelled GPU"
_GKE_SHARES = "cloud.google.com/gke-max-shared-clients-per-gpu"
# The taints that Kubernetes, autoscalers and agents put on a node for a while, and an admin's own.
# A key's prefix isn't enough: sites also taint nodes for good with `node.kubernetes.io/gpu`.
_PASSING_TAINT = re.compile(
    r"^node\.kubernetes\.io/(unreachable|unschedulable|out-of-service|\w+-(pressure|unavailable))|"
    r"^node\.cluster\.x-k8s\.io/|^karpenter\.sh/(disrupt|unregistered)|^[^=:]*start-?up|"
    r"cluster-?autoscaler|not-?ready|uninitiali[sz]ed|unhealthy|maintenance|drain|reboot|"
    r"upgrad|(?<!de)terminat|shutdown",
    re.IGNORECASE,
)
# The taints that only follow a cordon or the Ready condition, and may outlast it for a moment.
_FOLLOWING_TAINTS = ("kubernetes.io/unschedulable", "kubernetes.io/not-ready", "io/unreachable")
DRAIN_KEYS: dict[Drainer, str] = {"command": drains.BY_COMMAND, "health": drains.BY_HEALTH}


class Offer(Struct, frozen=True, kw_only=True):
    """The GPUs that one node offers under one name, whether or not they are free or sound."""

    resource: str  # an extended resource, or with no slash in it a device class
    host: Host
    labels: Mapping[str, str] = {}  # the node's

    @property
    def is_named(self) -> bool:
        """Whether anything says which card it is."""
        return self.host.gpus[0].name != UNLABELLED

    @property
    def shares(self) -> int:
        """How many times each card is offered, as far as labels say so and the count agrees."""
        own = self.resource.removesuffix(placement.SHARED)
        keys = SHARES, f"{own}.replicas", f"{placement.GPU}.replicas", _GKE_SHARES
        said = next((self.labels[key] for key in keys if self.labels.get(key, "").isdecimal()), 1)
        return int(said) if int(said) and not len(self.host.gpus) % int(said) else 1

    @property
    def cards(self) -> tuple[Gpu, ...]:
        """Each card or slice once, however many times it is offered."""
        return tuple(replace(gpu, shares=self.shares) for gpu in self.host.gpus[:: self.shares])

    @property
    def discovered(self) -> str | None:
        """The start of the labels that NVIDIA's feature discovery has given these GPUs, if any."""
        return _discovered(self.labels, self.resource)


def visible_nodes(cluster: ApiServer) -> list[Manifest] | None:
    """The cluster's nodes, or None for a user who may not list them."""
    try:
        return cluster.items(NODES)
    except Rejected:
        return None


def amount(text: object) -> Fraction:
    """A quantity such as 500m or 16Gi, as a number."""
    return quantity(Value(str(text), "Kubernetes"))


def labels_of(node: Manifest) -> dict[str, str]:
    labels: dict[str, str] = node["metadata"].get("labels") or {}
    return labels


def count_of(node: Manifest, resource: str, *sections: str) -> int:
    """The most of a resource that the node shows in these sections of its status, or in either."""
    shown = (node["status"].get(name, {}) for name in sections or ("capacity", "allocatable"))
    return max(int(amount(each.get(resource, 0))) for each in shown)


def bare_host(node: Manifest) -> Host:
    """A node as a host, without its GPUs."""
    labels, allocatable = labels_of(node), node["status"].get("allocatable", {})
    driver = _version(labels, "nvidia.com/cuda.driver", "major", "minor", "rev")
    cuda = (_version(labels, label, "major", "minor") for label in placement.CUDA_LABELS)
    return Host(
        host=node["metadata"]["name"],
        driver=labels.get("nvidia.com/cuda.driver-version.full") or driver,
        cuda=next(filter(None, cuda), None),
        cpus=int(amount(allocatable["cpu"])) if "cpu" in allocatable else None,
        memory_mib=int(amount(allocatable["memory"])) >> 20 if "memory" in allocatable else None,
    )


def offers(node: Manifest) -> Iterator[Offer]:
    """The node's GPUs, for each resource under which it has some."""
    labels, status = labels_of(node), node["status"]
    if labels.get("nvidia.com/gpu.workload.config", "").startswith("vm-"):
        return  # its cards are for virtual machines
    names = sorted({*status.get("capacity", ()), *status.get("allocatable", ())})
    names = [name for name in names if placement.is_gpu_resource(name) and count_of(node, name)]
    # NVIDIA's network cards have resources too, under any name that an admin likes.
    certain = [name for name in names if _is_surely_a_gpu(labels, name)]
    for resource in certain or (names if has_card_labels(node) else ()):
        gpus = (_card(labels, resource),) * count_of(node, resource)
        yield Offer(resource=resource, host=replace(bare_host(node), gpus=gpus), labels=labels)


def has_card_labels(node: Manifest) -> bool:
    labels = labels_of(node)
    return card_labels.PRODUCT in labels or card_labels.labelled_card(labels) is not None


def fault(node: Manifest) -> str | None:
    """Why none of the node's GPUs can be used now, if so."""
    ready = (each for each in node["status"].get("conditions", ()) if each["type"] == "Ready")
    return "its node is not ready" if any(each["status"] != "True" for each in ready) else None


def taints_of(node: Manifest) -> list[Manifest]:
    return node.get("spec", {}).get("taints") or []


def taint_text(taint: Manifest) -> str:
    """A taint as kubectl takes it."""
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"{taint['key']}{value}:{taint['effect']}"


def lasting_taints(node: Manifest) -> list[Manifest]:
    return [taint for taint in taints_of(node) if not is_passing_taint(taint)]


def barring_taints(node: Manifest, tolerations: Sequence[Manifest]) -> list[Manifest]:
    """The node's taints that keep out a Pod with these tolerations."""
    return [
        taint
        for taint in taints_of(node)
        if taint["effect"] != "PreferNoSchedule"
        and not any(_tolerates(each, taint) for each in tolerations)
    ]


def is_passing(taint: str) -> bool:
    """Whether a taint, by its key and value, marks a state that the node is expected to leave."""
    return bool(_PASSING_TAINT.search(taint))


def is_passing_taint(taint: Manifest) -> bool:
    return is_passing(f"{taint['key']}={taint.get('value', '')}")


def is_barred_for_good(node: Manifest, tolerations: Sequence[Manifest]) -> bool:
    return not all(map(is_passing_taint, barring_taints(node, tolerations)))


def drains_of(node: Manifest, tolerations: Sequence[Manifest] = ()) -> Iterator[Drain]:
    """All that keeps a Pod with these tolerations off the node for the time being."""
    for by, key in DRAIN_KEYS.items():
        for gpu, reason in drains.blames(node, key):
            yield Drain(by=by, reason=reason, gpu=gpu)
    if drains.has_taint(node, drains.BY_ROLLOUT):
        yield Drain(by="rollout", reason="'gpulane cluster' has drained it")
    if node.get("spec", {}).get("unschedulable"):
        yield Drain(by="other", reason="cordoned")
    for taint in _others_passing_taints(node, tolerations):
        yield Drain(by="other", reason=f"it has the taint {taint_text(taint)}")
    if fault(node):
        yield Drain(by="other", reason="NotReady", is_down=True)


def why_drained(node: Manifest, tolerations: Sequence[Manifest] = ()) -> str | None:
    """Why the node has been taken out of service for a Pod with these tolerations, if it has."""
    if reasons := drains.reasons(node):
        return f"it is drained: {reasons}"
    if drains.has_taint(node, drains.BY_ROLLOUT):
        return "'gpulane cluster' has drained it"
    if node.get("spec", {}).get("unschedulable"):
        return "it is cordoned"
    taints = _others_passing_taints(node, tolerations)
    return f"it has the taint {taint_text(taints[0])}" if taints else None


def why_closed(node: Manifest, tolerations: Sequence[Manifest]) -> str | None:
    """Why a Pod with these tolerations can't run on the node, even when that is in service."""
    barring = barring_taints(node, tolerations)
    keys = [taint["key"] for taint in barring if not is_passing_taint(taint)]
    return f"your jobs don't tolerate its taint {', '.join(keys)}" if keys else None


def tolerates(spec: Manifest, taint: Manifest) -> bool:
    return any(_tolerates(each, taint) for each in spec.get("tolerations") or ())


def admits(node: Manifest, spec: Manifest) -> bool:
    """Whether a Pod's selectors and tolerations let it onto the node, once that is in service."""
    return is_selected(node, spec) and not is_barred_for_good(node, spec.get("tolerations") or ())


def is_selected(node: Manifest, spec: Manifest) -> bool:
    """Whether the node meets a Pod's node selector and its required affinity."""
    labels, fields = labels_of(node), {"metadata.name": node["metadata"]["name"]}

    def meets(term: Manifest) -> bool:
        tests = [(labels, test) for test in term.get("matchExpressions") or ()]
        tests += [(fields, test) for test in term.get("matchFields") or ()]
        return bool(tests) and all(_passes(facts.get(test["key"]), test) for facts, test in tests)

    terms = placement.required_terms(spec)
    has_labels = (spec.get("nodeSelector") or {}).items() <= labels.items()
    return has_labels and (not terms or any(map(meets, terms)))


def _others_passing_taints(node: Manifest, tolerations: Sequence[Manifest]) -> list[Manifest]:
    """The taints by which anyone but gpulane keeps such a Pod off the node for a while."""
    return [
        taint
        for taint in filter(is_passing_taint, barring_taints(node, tolerations))
        if not (taint["key"].startswith("gpulane/") or taint["key"].endswith(_FOLLOWING_TAINTS))
    ]


def _passes(value: str | None, test: Manifest) -> bool:
    """Whether a label's value passes one test of a node selector term."""
    operator, values = str(test["operator"]), test.get("values") or []
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0


def _tolerates(toleration: Manifest, taint: Manifest) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("key") not in (None, "", taint["key"]):
        return False
    is_any_value = toleration.get("operator") == "Exists"
    return is_any_value or toleration.get("value", "") == taint.get("value", "")


def _is_surely_a_gpu(labels: Mapping[str, str], resource: str) -> bool:
    word = placement.resource_word(resource)
    is_labelled = f"{resource.removesuffix(placement.SHARED)}.product" in labels
    return is_labelled or "gpu" in word or identify(word) is not None


def _discovered(labels: Mapping[str, str], resource: str) -> str | None:
    own = resource.removesuffix(placement.SHARED)
    starts = [own] if own.startswith(placement.MIG_PREFIX) else [own, placement.GPU]
    return next((start for start in starts if f"{start}.product" in labels), None)


def _card(labels: Mapping[str, str], resource: str) -> Gpu:
    """The card behind a resource: by NVIDIA's labels, by others, or by the resource's name."""
    word, start = placement.resource_word(resource), _discovered(labels, resource)
    labelled = card_labels.labelled_card(labels)
    if start:
        memory = labels.get(f"{start}.memory", "")
        name = card_labels.card_name(labels[f"{start}.product"])
        gpu = Gpu(name=name, memory_mib=int(memory) if memory.isdecimal() else None)
    elif resource.startswith(placement.MIG_PREFIX):
        whole = card_labels.card_name(labels.get(card_labels.PRODUCT, ""))
        gpu = Gpu(name=f"{whole or (labelled.gpu.name if labelled else '')} {word}".strip())
    elif labelled:
        gpu = labelled.gpu
    else:
        gpu = from_label(word) if identify(word) else Gpu(name=UNLABELLED)
    capability = _version(labels, placement.CAPABILITY_LABEL, "major", "minor")
    return replace(gpu, capability=capability or gpu.capability)


def _version(labels: Mapping[str, str], prefix: str, *parts: str) -> str | None:
    """A version whose parts are in the labels PREFIX.PART."""
    return ".".join(filter(None, (labels.get(f"{prefix}.{part}") for part in parts))) or None
