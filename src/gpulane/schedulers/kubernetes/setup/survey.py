"""Describe a cluster as it is, for the draft of its file."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from gpulane.cluster.hosts import short_name
from gpulane.cluster.survey import SiteSurvey
from gpulane.gpu.card import Gpu, Host
from gpulane.gpu.catalogue import is_slice
from gpulane.schedulers.kubernetes import nodes, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.setup import images, objects
from gpulane.schedulers.kubernetes.setup.keys import SITE
from gpulane.schedulers.kubernetes.setup.site import GpuSite

_HAS_A_CARD = (objects.PRESENT, "feature.node.kubernetes.io/pci-10de.present")
_ARCHS = {name: arch for arch, name in objects.ARCH.items() if name != "amd64"} | {"s390x": "s390x"}
_NOTES = {
    "device_plugin": "true is gpulane's; any other is the site's own, which is left as it is",
    "keep_images": "the cluster has a list of allowed images; 'images' replaces it",
}


def survey(hosts: Sequence[Host], server: ApiServer, settings: KubernetesSettings) -> SiteSurvey:
    site, found = GpuSite(server), SiteSurvey(hosts=[], notes=dict(_NOTES))
    common: dict[str, object] = {
        "kubeconfig": settings.kubeconfig and server.address.kubeconfig,
        "context": settings.context,
    }
    try:
        plugins = {name: _plugin(site, node) for name, node in site.nodes.items()}
        if ours := site.our_plugin:
            own = {
                "namespace": ours["metadata"]["namespace"],
                "plugin_image": objects.image_of(ours),
            }
            usual = objects.NAMESPACE, objects.STOCK_IMAGE
            common |= {key: value for key, value in own.items() if value not in usual}
        common["keep_images"] = bool(server.find(images.POLICY_PATH)) or None
    except Rejected:  # Without these keys, plan finds out the same with the admin's rights.
        plugins = {}
    taken: dict[str, str] = {}
    for host in hosts:
        name = host.host or ""
        if not (node := site.nodes.get(name)):
            continue
        keys = common | {"arch": _ARCHS.get(nodes.labels_of(node).get(placement.ARCHITECTURE, ""))}
        if (twin := taken.setdefault(short_name(name), name)) != name:
            found.left_out[name] = f"a file can't tell its name from {twin}"
        elif not host.gpus and _should_offer(node):
            found.left_out[name] = (
                nodes.fault(node) or "it is labelled with a card, but offers none"
            )
        else:
            found.hosts.append(replace(host, gpus=physical_cards(node, host.gpus)))
            found.keys[name] = keys
        if host.gpus:
            taints = sorted(map(nodes.taint_text, nodes.lasting_taints(node)))
            shares = {gpu.shares for gpu in host.gpus}
            keys["shares"] = max(shares) if len(shares) == 1 and 1 not in shares else None
            keys["device_plugin"] = plugins.get(name)
            keys["taint"] = taints[0] if len(taints) == 1 else taints or None
    return found if any(host.gpus for host in found.hosts) else replace(found, keys={})


def _plugin(site: GpuSite, node: Manifest) -> bool | str:
    return site.has_ours(node) or site.their_plugin(node) or SITE


def _should_offer(node: Manifest) -> bool:
    return nodes.has_card_labels(node) or "true" in map(nodes.labels_of(node).get, _HAS_A_CARD)


def physical_cards(node: Manifest, offered: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """The node's cards, of which it may offer each several times, or some not at all."""
    labels = nodes.labels_of(node)
    if len({gpu.name for gpu in offered}) != 1 or is_slice(offered[0]):
        return offered
    count = len(offered)
    if labels.get(objects.COUNT, "").isdecimal():
        count = int(labels[objects.COUNT]) or count
    faulty_first = sorted(offered, key=lambda gpu: gpu.state != "unhealthy")
    return (*faulty_first, *offered[:1] * count)[:count]
