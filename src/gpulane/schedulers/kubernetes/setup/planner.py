"""Work out what a cluster lacks of its file. What the file doesn't say stays as it is."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from gpulane.cluster.changes import Change
from gpulane.cluster.hosts import compress
from gpulane.cluster.journal import JournalContent, JournalEntry
from gpulane.cluster.model import Cluster, Group
from gpulane.errors import Refused
from gpulane.gpu.catalogue import identify, is_slice
from gpulane.job.units import counted
from gpulane.schedulers.kubernetes import card_labels, nodes, placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.setup import health, images, keys, objects, plugin_config
from gpulane.schedulers.kubernetes.setup.images import ImageRules
from gpulane.schedulers.kubernetes.setup.keys import KubernetesKeys, KubernetesSection
from gpulane.schedulers.kubernetes.setup.site import OPERATOR_LABELS, GpuSite
from gpulane.schedulers.kubernetes.setup.stored import (
    ApiObject,
    NodeLabel,
    NodeMarks,
    as_yaml,
    brought_up_to,
    from_yaml,
)
from gpulane.schedulers.kubernetes.setup.survey import physical_cards

_NODES, _RUNTIME, _PLUGIN, _POLICY, _BINDING = range(1, 6)  # layers
_IBM_GROUPS = ("securityenforcement.admission.cloud.ibm.com/v1beta1", "portieris.cloud.ibm.com/v1")
# Labels that show that NVIDIA's feature discovery looks after a node.
_DISCOVERED = ("nvidia.com/gfd.timestamp", "nvidia.com/cuda.driver.major")
# Labels that Kubernetes, a cloud or a discovery sets, and that no one else should.
_AUTOMATIC = ("kubernetes.io/", "k8s.io/", "cloud.google.com/", "amazonaws.com/", OPERATOR_LABELS)


class _NodePlan(Struct):
    """A node as it should be."""

    node: Manifest
    has_ours: bool  # whether our device plugin should run there


class KubernetesPlanner:
    """Plans one apply. `groups` has all the file's nodes, and `chosen` those to work on."""

    def __init__(
        self,
        cluster: Cluster,
        site: GpuSite,
        journal: JournalContent,
        groups: Mapping[str, Group],
        chosen: list[str],
        namespace: str,
        *,
        is_trial: bool,
    ) -> None:
        self._cluster, self._site, self._server, self._journal = cluster, site, site.server, journal
        self._groups, self._chosen, self._namespace = groups, chosen, namespace
        self._is_trial = is_trial
        self._section = cluster.section(KubernetesSection)
        self._entries: dict[str, JournalEntry] = {entry.name: entry for entry in journal.entries}
        self._remarks: dict[str, list[str]] = {}  # warnings, each with the nodes that it is about
        self._inherited: dict[str, list[Manifest]] = {}  # by group
        self.warnings: list[str] = []
        self.plugins: dict[str, Manifest] = {}  # by node, the DaemonSet that is to serve it

    def changes(self) -> list[Change]:
        """The changes, in an order in which no node has two plugins or loses one that it keeps."""
        site = self._site
        plans = {name: _NodePlan(node, site.has_ours(node)) for name, node in site.nodes.items()}
        plans |= {name: self._plan_node(name) for name in self._chosen}
        plugin = self._plugin(plans)
        chosen, early, late = set(self._chosen), [], []
        for name, plan in plans.items():
            if plugin and plan.has_ours:
                self.plugins[name] = plugin
            elif theirs := next(site.plugins_for(plan.node), None):
                self.plugins[name] = site.daemons[theirs]
            if name not in chosen and not plan.has_ours:
                continue
            if plugin and objects.is_selective(plugin):
                plan.node = _with_label(
                    plan.node, objects.CHOSEN, "true" if plan.has_ours else None
                )
            elif not plugin:
                plan.node = _with_label(plan.node, objects.CHOSEN, None)
            found = list(self._node_changes(name, plan.node))
            early += found if plan.has_ours else []
            late += [] if plan.has_ours else found
        own = [*self._runtime_class(plans), *self._plugin_changes(plugin)]
        self.warnings += [f"{compress(names)}: {text}" for text, names in self._remarks.items()]
        policy = self._image_changes(plugin)
        # A policy that we already have must allow a new plugin image first.
        is_live = any(change.before for change in policy)
        return [*policy, *early, *own, *late] if is_live else [*early, *own, *late, *policy]

    def _was_written_by_this_file(self, path: str) -> bool:
        """Whether it last set this object, so that a key that it lacks has been taken out."""
        for record in reversed(self._journal.applies):
            if record.outcome != "undone" and f"write {path}" in record.steps:
                return record.file == os.path.abspath(self._cluster.origin)
        return False

    def _remark(self, name: str, text: str) -> None:
        self._remarks.setdefault(text, []).append(name)

    # Nodes.

    def _plan_node(self, name: str) -> _NodePlan:
        site, group, live = self._site, self._groups[name], self._site.nodes[name]
        if not group.gpus:
            return (
                self._without_gpus(name)
                if group.says("gpus")
                else _NodePlan(live, site.has_ours(live))
            )
        node, said = deepcopy(live), keys.plugin_of(self._cluster, group)
        node["metadata"].setdefault("labels", {})
        if isinstance(said, str) and said != keys.SITE and said not in site.daemons:
            fix = "'kubectl get daemonsets -A' lists them."
            raise group.refusal(f"the cluster has no DaemonSet {said}", "device_plugin", fix=fix)
        if site.has_ours(live) or not (site.their_plugin(live) or self._is_theirs(name)):
            self._label(node, group)
        else:
            self._compare_cards(name, group)
        has_ours = self._choose_plugin(node, said)
        taints = self._taints(name)
        NodeMarks(self._server, name).put(node, NodeMarks.spell(nodes.labels_of(node), taints))
        return _NodePlan(node, has_ours)

    def _without_gpus(self, name: str) -> _NodePlan:
        """A node of a group with `gpus: 0` loses what we gave it."""
        site, node = self._site, deepcopy(self._site.nodes[name])
        if name in site.offering and not site.has_ours(node):
            raise self._groups[name].refusal(
                f"{name} offers GPUs through the site's own plugin, which gpulane leaves alone",
                "gpus",
                fix="Keep that plugin off the node, or take the node out of the file.",
            )
        if site.has_ours(node) or self._is_marked(name):
            added = self._added_taints(name)
            taints = [taint for taint in nodes.lasting_taints(node) if taint not in added]
            labels = nodes.labels_of(node) if _is_discovered(node) else {}
            NodeMarks(self._server, name).put(node, NodeMarks.spell(labels, taints))
        return _NodePlan(node, has_ours=False)

    def _label(self, node: Manifest, group: Group) -> None:
        """Describe the group's cards in the node's labels, unless those say as much already."""
        labels, wanted = node["metadata"]["labels"], objects.labels(group)
        if _is_discovered(node):  # feature discovery knows better
            labels.setdefault(objects.PRESENT, "true")
            return
        if not _is_same_card(labels.get(card_labels.PRODUCT), group):
            for key in objects.CARD_LABELS:
                labels.pop(key, None)
            labels |= wanted
        labels |= {key: wanted[key] for key in (objects.PRESENT, objects.COUNT)}

    def _compare_cards(self, name: str, group: Group) -> None:
        """Warn if the site's own plugin offers more, fewer or other cards than the file says."""
        if group.says("mig"):
            return
        offered = [g for o in self._site.survey.offers if o.host.host == name for g in o.cards]
        found = {identify(gpu.name, gpu.memory_mib) for gpu in offered}
        said = {cards.known for cards in group.gpus}
        cards = physical_cards(self._site.nodes[name], tuple(offered))
        has_more = len(cards) > group.gpu_count and not any(map(is_slice, cards))
        is_other = not (None in found | said or found & said)
        if not offered:
            self._remark(name, "the site's own plugin is meant for it, but offers no GPUs there")
        elif len(offered) < group.gpu_count or has_more or is_other:
            what = f"{counted(len(offered), 'GPU')} ({offered[0].name})"
            self._remark(
                name, f"the site's own plugin offers {what}, unlike the file, and stays so"
            )

    def _choose_plugin(self, node: Manifest, said: bool | str | None) -> bool:
        """Whether the node gets our plugin. For the site's, it may gain labels instead."""
        site, name = self._site, node["metadata"]["name"]
        theirs, had_ours = site.their_plugin(node), site.has_ours(site.nodes[name])
        if had_ours and said in (None, True):
            if theirs:
                self._remark(name, f"it has two plugins; 'device_plugin: {theirs}' takes ours off")
            return True
        if theirs:
            if said is True:
                self._remark(name, "it has the site's own plugin, so it doesn't get gpulane's")
            elif isinstance(said, str) and said not in (keys.SITE, *site.plugins_for(node)):
                self._remark(name, f"it keeps its plugin ({theirs}), and doesn't get {said}")
            return False
        if said is True or (said is None and not site.their_plugins):
            return True
        twins = self._working.get(self._groups[name].name, ())
        if said is None and any(site.has_ours(site.nodes[twin]) for twin in twins):
            return True
        if said is not False and not (self._is_theirs(name) or self._join(node, said)):
            self._remark(
                name,
                "it offers no GPUs until the site's own plugin reaches it. "
                "'device_plugin: true' gives it gpulane's instead",
            )
        return False

    def _join(self, node: Manifest, said: str | None) -> bool:
        """Give a node the labels by which the site's plugin selects its twins, if that will do."""
        site, group = self._site, self._groups[node["metadata"]["name"]]
        for twin in self._twins(group):
            is_alike = self._groups.get(twin["metadata"]["name"]) is group
            for plugin in [said] if said in site.daemons else site.plugins_for(twin):
                spec = objects.pod_of(site.daemons[plugin or ""])
                terms = placement.required_terms(spec)
                tested = {t["key"] for term in terms for t in term.get("matchExpressions", ())}
                copied = {
                    key: value
                    for key, value in nodes.labels_of(twin).items()
                    if key in tested or key in spec.get("nodeSelector", ())
                    if not any(part in key for part in _AUTOMATIC)
                    and (is_alike or not identify(value))
                }
                labels = copied | nodes.labels_of(node)
                if nodes.is_selected({"metadata": node["metadata"] | {"labels": labels}}, spec):
                    node["metadata"]["labels"] = labels
                    return True
        return False

    def _taints(self, name: str) -> list[Manifest]:
        """The lasting taints that a GPU node should have."""
        group, node = self._groups[name], self._site.nodes[name]
        present, said = nodes.lasting_taints(node), group.own(KubernetesKeys).taint
        if said is False or isinstance(said, tuple):
            wanted = [objects.parse_taint(text) for text in said or ()]
            replaced = {(taint["key"], taint["effect"]) for taint in wanted}
            others = [t for t in present if (t["key"], t["effect"]) not in replaced]
            own = [taint for taint in others if not self._is_of_group(taint, group)]
            for taint in own:
                self._remark(name, f"its own taint {nodes.taint_text(taint)} stays")
            has_usual = any(placement.is_gpu_resource(taint["key"]) for taint in wanted)
            if (self._section.taint is False and wanted) or (self._section.taint and not has_usual):
                self._remark(name, "its group's 'taint' comes before kubernetes.taint")
            return [*wanted, *own]
        said = said or self._section.taint
        if said is False:
            return [taint for taint in present if taint not in self._added_taints(name)]
        if any(placement.is_gpu_resource(taint["key"]) for taint in present):
            added = []
        else:
            added = [objects.parse_taint(objects.TAINT)]
        if said is None and self._is_set_up(name):
            added = []
        elif said is None and (self._twins(group) or self._site.has_own_gpus):
            added = self._taints_of_twins(group)
        taken = {(taint["key"], taint["effect"]) for taint in present}
        return [*present, *(t for t in added if (t["key"], t["effect"]) not in taken)]

    def _is_of_group(self, taint: Manifest, group: Group) -> bool:
        """Whether all the group's working nodes have a taint, or had it before an apply."""
        if _is_of_a_role(taint):
            return False
        for name in self._working.get(group.name, ()):
            entry = self._entries.get(f"node {name}")
            earlier = NodeMarks.parse(entry.replaced)[1] if entry else []
            texts = map(nodes.taint_text, [*nodes.taints_of(self._site.nodes[name]), *earlier])
            if nodes.taint_text(taint) not in texts:
                return False
        return bool(self._working.get(group.name))

    def _taints_of_twins(self, group: Group) -> list[Manifest]:
        """What all of a new node's twins have, or our own taint if each has some other."""
        if group.name not in self._inherited:
            found = [
                {nodes.taint_text(t) for t in nodes.lasting_taints(twin) if not _is_of_a_role(t)}
                for twin in self._twins(group)
            ]
            common = set.intersection(*found) or {objects.TAINT} if found and all(found) else set()
            self._inherited[group.name] = [objects.parse_taint(text) for text in sorted(common)]
        return self._inherited[group.name]

    def _twins(self, group: Group) -> list[Manifest]:
        """The group's nodes that have their GPUs, or else all such nodes of the cluster."""
        names = self._working.get(group.name) or [n for own in self._working.values() for n in own]
        return [self._site.nodes[name] for name in names]

    @cached_property
    def _working(self) -> dict[str | None, list[str]]:
        """The nodes that have been set up for GPUs, by their group's name."""
        found: dict[str | None, list[str]] = {}
        for name in filter(self._is_set_up, self._site.nodes):
            group = self._groups.get(name)
            found.setdefault(group.name if group else None, []).append(name)
        return found

    def _is_set_up(self, name: str) -> bool:
        site = self._site
        is_ours = site.has_ours(site.nodes[name]) or self._is_marked(name)
        return name in site.offering or is_ours or self._is_theirs(name)

    def _is_theirs(self, name: str) -> bool:
        """Whether the node lists GPUs, sound or not, that come from the site's plugin."""
        site, group = self._site, self._groups.get(name)
        is_said = group and isinstance(keys.plugin_of(self._cluster, group), str)
        return name in site.listing and bool(is_said or site.their_plugin(site.nodes[name]))

    def _is_marked(self, name: str) -> bool:
        """Whether an apply has labelled the node, and it still is."""
        labels = nodes.labels_of(self._site.nodes[name])
        return f"node {name}" in self._entries and objects.PRESENT in labels

    def _added_taints(self, name: str) -> list[Manifest]:
        """The node's taints that gpulane put there, by an apply or by its rendered script."""
        if entry := self._entries.get(f"node {name}"):
            original = NodeMarks.parse(entry.original)[1]
            written = NodeMarks.parse(entry.written)[1]
            return [taint for taint in written if taint not in original]
        is_ours = self._site.has_ours(self._site.nodes[name])
        return [objects.parse_taint(objects.TAINT)] if is_ours else []

    def _node_changes(self, name: str, wanted: Manifest) -> Iterator[Change]:
        live = self._site.nodes[name]
        new = sorted(nodes.labels_of(wanted).keys() - nodes.labels_of(live) - {*objects.LABELS})
        labels = [NodeLabel(self._server, f"node {name} label {key}") for key in new]
        for setting in (NodeMarks(self._server, f"node {name}"), *labels):
            before, after = setting.text_of(live), setting.text_of(wanted)
            if before != after:
                yield Change(setting, before, after, _NODES)

    # Objects.

    def _plugin(self, plans: dict[str, _NodePlan]) -> Manifest | None:
        """Our DaemonSet as it should be. None if it has lost its last node, or never had one."""
        site, served = self._site, [name for name, plan in plans.items() if plan.has_ours]
        if not served and (not site.our_plugin or any(map(site.has_ours, site.nodes.values()))):
            return None
        image = keys.for_all(self._cluster, "plugin_image")
        if site.our_plugin:
            plugin: Manifest = from_yaml(self._plugin_setting.read())
            if not image and self._was_written_by_this_file(self._plugin_setting.name):
                image = self._image_if_taken_out(plugin)
            if image and image != objects.image_of(plugin):
                if self._is_trial and not set(served) <= set(self._chosen):
                    self.warnings.append("a trial leaves the plugin's image, as others have it too")
                else:
                    objects.set_image(plugin, image)
        else:
            plugin = objects.device_plugin(self._namespace, image or objects.STOCK_IMAGE)
        for name in served:
            # A DaemonSet that is changed restarts, so nodes that stay as they are ask for nothing.
            if not site.our_plugin or any(self._node_changes(name, plans[name].node)):
                objects.admit(plugin, nodes.lasting_taints(plans[name].node))
        groups = [self._groups[name] for name in self._chosen if plans[name].has_ours]
        plugin_config.prepare(plugin, groups)
        spec = objects.pod_of(plugin)
        strays = (p for p in plans.values() if not p.has_ours and nodes.is_selected(p.node, spec))
        if any(strays) or (site.has_own_gpus and not site.our_plugin):
            objects.make_selective(plugin)
        return plugin

    def _image_if_taken_out(self, plugin: Manifest) -> str | None:
        """The default image, unless someone has given the plugin another by hand."""
        entry = self._entries.get(self._plugin_setting.name)
        written = from_yaml(entry.written) if entry else None
        is_ours = written and objects.image_of(written) == objects.image_of(plugin)
        return objects.STOCK_IMAGE if is_ours else None

    @cached_property
    def _plugin_setting(self) -> ApiObject:
        live = self._site.our_plugin
        namespace = live["metadata"]["namespace"] if live else self._namespace
        path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{objects.PLUGIN}"
        return ApiObject(self._server, path)

    def _plugin_changes(self, plugin: Manifest | None) -> list[Change]:
        return self._plugin_setting.change(lambda _: as_yaml(plugin) if plugin else None, _PLUGIN)

    def _runtime_class(self, plans: dict[str, _NodePlan]) -> list[Change]:
        """The RuntimeClass, for our plugin or a blank cluster. One that exists stays as it is."""
        chosen = [name for name in self._chosen if self._groups[name].gpus]
        is_blank = chosen and not self._site.has_own_gpus
        if not (is_blank or any(plans[name].has_ours for name in chosen)):
            return []
        setting = ApiObject(self._server, self._server.path_of(objects.RUNTIME_CLASS))
        return setting.change(lambda text: text or as_yaml(objects.RUNTIME_CLASS), _RUNTIME)

    # Allowed images.

    def _image_changes(self, plugin: Manifest | None) -> list[Change]:
        cluster, server = self._cluster, self._server
        policy, binding = (ApiObject(server, p) for p in (images.POLICY_PATH, images.BINDING_PATH))
        live = ImageRules.of(server.find(policy.name), server.find(binding.name))
        wanted = self._image_rules(live)
        own: tuple[str, ...] = (objects.image_of(plugin),) if plugin else ()
        own += health.unlisted_image(cluster, self._site, self._namespace, wanted or ImageRules())
        ibm = self._ibm_changes() if self._section.cluster_image_policy else []
        if self._is_trial and (ibm or replace(live, plugin=()) != (wanted or ImageRules())):
            self.warnings.append("a trial leaves the allowed images, which are for all nodes")
            wanted, ibm = replace(live, plugin=()), []
        if wanted is None:
            gone = binding.change(lambda _: None, _BINDING)
            return [*ibm, *gone, *policy.change(lambda _: None, _POLICY)]
        is_said = bool(cluster.images) and not self._is_trial
        namespace = plugin["metadata"]["namespace"] if plugin else self._namespace
        is_let_in = all(live.allows(image, namespace) for image in own)
        if not is_said and wanted == replace(live, plugin=()) and is_let_in:
            return ibm
        if not plugin and (wanted.patterns, wanted.exempt) == (live.patterns, live.exempt):
            own = tuple(dict.fromkeys([*live.plugin, *own]))
        manifests = images.admission_policy(replace(wanted, plugin=own))
        for manifest in manifests:
            server.path_of(manifest)  # raises if the cluster is too old for it
        manifests[1]["spec"].setdefault("matchResources", None)
        changes = policy.change(partial(brought_up_to, manifests[0]), _POLICY)
        return changes + binding.change(partial(brought_up_to, manifests[1]), _BINDING)

    def _image_rules(self, live: ImageRules) -> ImageRules | None:
        """What our own policy should allow, but for the plugin. None if there should be none."""
        cluster, section = self._cluster, self._section
        if cluster.images and not section.cluster_image_policy:
            return ImageRules(cluster.images, section.exempt())
        is_kept = any(group.own(KubernetesKeys).keep_images for group in cluster.groups)
        is_ours = not is_kept and self._was_written_by_this_file(images.POLICY_PATH)
        if "images" in cluster.places or is_ours:
            return None
        if live == ImageRules():
            return live
        if not is_kept:
            self.warnings.append(
                f"the cluster allows only the images {', '.join(live.patterns)}, and that stays; "
                "'images: []' lifts it"
            )
        return ImageRules(live.patterns, section.exempt(live.exempt))

    def _ibm_changes(self) -> list[Change]:
        """What gives an IBM policy the file's images, in the place of those that we added."""
        name = self._section.cluster_image_policy
        paths = (f"/apis/{group}/clusterimagepolicies/{name}" for group in _IBM_GROUPS)
        if not (path := next(filter(self._server.find, paths), None)):
            raise Refused(
                f"the cluster has no ClusterImagePolicy {name}",
                where=self._cluster.places["kubernetes"],
                fix="'kubectl get clusterimagepolicies' lists them.",
            )
        wanted, stale = [images.in_full(image) for image in self._cluster.images], set()
        if (entry := self._entries.get(path)) and self._was_written_by_this_file(path):
            first, last = (ImageRules.of_ibm(from_yaml(t)) for t in (entry.original, entry.written))
            stale = {*last.patterns} - {*first.patterns, *wanted}

        def edit(text: str | None) -> str:
            policy = from_yaml(text)
            present = ImageRules.of_ibm(policy).patterns
            listed = policy.setdefault("spec", {}).setdefault("repositories", [])
            listed[:] = [each for each in listed if each.get("name") not in stale]
            listed += [{"name": each} for each in wanted if each not in present]
            return as_yaml(policy)

        return ApiObject(self._server, path).change(edit, _NODES)


def _with_label(node: Manifest, key: str, value: str | None) -> Manifest:
    labels = {k: v for k, v in (nodes.labels_of(node) | {key: value}).items() if v is not None}
    return node | {"metadata": node["metadata"] | {"labels": labels}}


def _is_discovered(node: Manifest) -> bool:
    return any(name in nodes.labels_of(node) for name in _DISCOVERED)


def _is_of_a_role(taint: Manifest) -> bool:
    """Whether it marks the control plane, which has nothing to do with GPUs."""
    return taint["key"] in (
        "node-role.kubernetes.io/control-plane",
        "node-role.kubernetes.io/master",
    )


def _is_same_card(product: str | None, group: Group) -> bool:
    """Whether a product label, in whatever words, names the group's cards."""
    if product is None or len({cards.label for cards in group.gpus}) > 1:
        return False
    cards = group.gpus[0]
    if cards.model == nodes.UNLABELLED or product == objects.labels(group)[card_labels.PRODUCT]:
        return True
    return cards.known is not None and identify(card_labels.card_name(product)) == cards.known
