"""The node labels that name a card: NVIDIA's, the clouds', and those that a site has made up."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpulane.formats.shell_words import word_list
from gpulane.gpu.card import Gpu
from gpulane.gpu.catalogue import from_label, identify

PRODUCT = "nvidia.com/gpu.product"  # of NVIDIA's GPU feature discovery
GKE, GKE_SLICE = "cloud.google.com/gke-accelerator", "cloud.google.com/gke-gpu-partition-size"
KARPENTER_AWS = "karpenter.k8s.aws/instance-gpu-name"
EKS_AUTO = "eks.amazonaws.com/instance-gpu-name"
KARPENTER_AZURE = "karpenter.azure.com/sku-gpu-name"
MACHINE = "node.kubernetes.io/instance-type"
CLOUD_LABELS = (GKE, KARPENTER_AWS, EKS_AUTO, KARPENTER_AZURE)
MEMORY_LABELS = ("karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory")
_ABOUT_GPUS = re.compile("gpu|accelerator", re.IGNORECASE)

# Cheapest first, since Autopilot must be told one card even where any would do.
_GKE_CARDS = word_list(
    """nvidia-tesla-t4 nvidia-l4 nvidia-tesla-a100 nvidia-a100-80gb nvidia-rtx-pro-6000
    nvidia-h100-80gb nvidia-h100-mega-80gb nvidia-h200-141gb nvidia-b200 nvidia-gb200 nvidia-gb300
    nvidia-tesla-p4 nvidia-tesla-p100 nvidia-tesla-v100"""
)
CLOUD_WORDS = frozenset(_GKE_CARDS)  # each means one card, and not its larger namesakes
_AWS_SIZES = "xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge"
_AWS_MACHINES = (  # a family, its sizes, and its card
    ("g4dn", f"{_AWS_SIZES} metal", "T4"),
    ("g5g", "xlarge 2xlarge 4xlarge 8xlarge 16xlarge metal", "T4G"),
    ("g5", f"{_AWS_SIZES} 24xlarge 48xlarge", "A10G"),
    ("g6", f"{_AWS_SIZES} 24xlarge 48xlarge", "L4"),
    ("gr6", "4xlarge 8xlarge", "L4"),
    ("g6e", f"{_AWS_SIZES} 24xlarge 48xlarge", "L40S"),
    ("p3", "2xlarge 8xlarge 16xlarge", "V100-16GB"),
    ("p3dn", "24xlarge", "V100-32GB"),
    ("p4d", "24xlarge", "A100-40GB"),
    ("p4de", "24xlarge", "A100-80GB"),
    ("p5", "4xlarge 48xlarge", "H100-80GB"),
    ("p5e", "48xlarge", "H200"),
    ("p5en", "48xlarge", "H200"),
    ("p6-b200", "48xlarge", "B200"),
    ("p6-b300", "48xlarge", "B300"),
)
_AZURE_MACHINES = (  # a series, its numbers of CPUs, and its card
    ("NC{}as_T4_v3", "4 8 16 64", "T4"),
    ("NC{}_v3", "6s 12s 24s 24rs", "V100-16GB"),
    ("ND{}rs_v2", "40", "V100-32GB"),
    ("NV{}_A10_v5", "36ads 36adms 72ads", "A10"),
    ("ND{}asr_v4", "96", "A100-40GB"),
    ("ND{}amsr_A100_v4", "96", "A100-80GB"),
    ("NC{}ads_A100_v4", "24 48 96", "A100-80GB"),
    ("NC{}_H100_v5", "40ads 80adis", "H100-NVL"),
    ("ND{}isr_H100_v5", "96", "H100-80GB"),
    ("ND{}isr_H200_v5", "96", "H200"),
)
_AWS = {f"{name}.{size}": card for name, sizes, card in _AWS_MACHINES for size in sizes.split()}
_AZURE = {
    f"Standard_{series.format(cpus)}": card
    for series, sizes, card in _AZURE_MACHINES
    for cpus in sizes.split()
}
_MACHINES = {name.lower(): card for name, card in (_AWS | _AZURE).items()}

Label = tuple[str, str]


class LabelledCard(NamedTuple):
    """A card, with the labels that its nodes bear for it. The broadest label comes first."""

    gpu: Gpu
    labels: tuple[Label, ...]


def card_name(product: str) -> str:
    """A card's name, from the product label of NVIDIA's GPU feature discovery."""
    return product.removesuffix("-SHARED").replace("-", " ")


def gpu_labels(labels: Mapping[str, str]) -> list[Label]:
    """A node's labels that may hold a word for its card, with the clouds' first."""
    keys = [key for key in CLOUD_LABELS if key in labels]
    keys += sorted(key for key in labels if _ABOUT_GPUS.search(key) and key not in CLOUD_LABELS)
    return [(key, labels[key]) for key in keys if labels[key] not in ("true", "false", "")]


def labelled_card(labels: Mapping[str, str]) -> LabelledCard | None:
    """The card that a node's labels name, leaving aside those of NVIDIA's feature discovery."""
    naming = [
        (key, value)
        for key, value in gpu_labels(labels)
        if key in CLOUD_LABELS
        or (identify(value) and not re.match(r"nvidia\.com/|.*(memory|count|partition)", key))
    ][:1]
    machine = _MACHINES.get(labels.get(MACHINE, "").lower())
    if not (naming or machine):
        return None
    gpu = from_label(machine or naming[0][1])
    if machine:
        naming.append((MACHINE, labels[MACHINE]))
    for key in MEMORY_LABELS:
        if not machine and labels.get(key, "").isdecimal():
            gpu = replace(gpu, memory_mib=int(labels[key]))
            naming.append((key, labels[key]))
    if profile := labels.get(GKE_SLICE):
        gpu = from_label(f"{gpu.name} {profile}")
        naming.append((GKE_SLICE, profile))
    return LabelledCard(gpu, tuple(naming))


def cards_of_cloud(cloud: str) -> Iterator[LabelledCard]:
    """The cards that a cloud can add, with the labels that its autoscaler knows beforehand.

    `cloud` is one of CLOUD_LABELS, or `aws` or `azure` where only the machine's type tells.
    """
    if cloud == GKE:
        yield from (LabelledCard(from_label(name), ((GKE, name),)) for name in _GKE_CARDS)
        return
    is_azure = cloud in ("azure", KARPENTER_AZURE)
    for machine, card in (_AZURE if is_azure else _AWS).items():
        word = card.partition("-")[0]
        named = [(cloud, word if is_azure else word.lower())] if cloud in CLOUD_LABELS else []
        yield LabelledCard(from_label(card), (*named, (MACHINE, machine)))


def slice_of_cloud(cloud: str | None, profile: str) -> LabelledCard | None:
    """A MIG slice, where the cloud offers those as plain GPUs on nodes of their own."""
    return LabelledCard(from_label(profile), ((GKE_SLICE, profile),)) if cloud == GKE else None
