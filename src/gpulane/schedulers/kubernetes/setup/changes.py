"""Give Kubernetes its GPUs: the plugin, a RuntimeClass, labels, taints and allowed images."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from msgspec.structs import replace

from gpulane.cluster.changes import Change, Consequence, Phase, Rolling, Setting, Stage
from gpulane.cluster.hosts import compress, short_name
from gpulane.cluster.install import live as install
from gpulane.cluster.model import Cluster
from gpulane.cluster.setup import Outage, Setup
from gpulane.cluster.survey import SiteSurvey
from gpulane.config.kinds import Key, section
from gpulane.errors import Refused
from gpulane.gpu.card import Host
from gpulane.schedulers.kubernetes import drains, nodes
from gpulane.schedulers.kubernetes.connection import Address, ApiServer
from gpulane.schedulers.kubernetes.setup import (
    drain,
    health,
    images,
    keys,
    node_pod,
    objects,
    rendering,
    survey,
)
from gpulane.schedulers.kubernetes.setup.consequences import Outlook
from gpulane.schedulers.kubernetes.setup.control import KubernetesControl
from gpulane.schedulers.kubernetes.setup.keys import KubernetesKeys, KubernetesSection
from gpulane.schedulers.kubernetes.setup.planner import KubernetesPlanner
from gpulane.schedulers.kubernetes.setup.sharing import SharingPlanner
from gpulane.schedulers.kubernetes.setup.site import GpuSite
from gpulane.schedulers.kubernetes.setup.stored import (
    CLUSTER,
    ApiObject,
    ConfigKey,
    JournalMap,
    NodeLabel,
    NodeMarks,
    NoJournal,
    OnNode,
)

_JOURNAL = "gpulane-journal"
_LOOK_FOR_DOWN_S = 60


class KubernetesSetup(Setup):
    """Changes objects through the API server. Only an install, `mig` and `shares` drain."""

    sections: ClassVar[Mapping[str, Key]] = {
        "kubernetes": Key(section(KubernetesSection), "Kubernetes' settings")
    }
    group_keys = KubernetesKeys
    enforces_images = True
    instead_of_kept_cpus = "Kubernetes' taint keeps whole nodes for GPU jobs."
    can_drain = True
    node_control = KubernetesControl
    checks_health = offers_slices = shares_cards = True
    confirms_every_drain = True
    _looked_at = 0.0  # when `out_of_service` last ran
    _reshared: frozenset[str] = frozenset()  # the hosts whose plugin restarts
    services = ("kubelet.service",)
    guide = """\
1. Each GPU node's containerd needs a runtime named `nvidia`. The install sets that up when
   `runtimes` has `containerd`.
2. Run `kubernetes/nodes.sh` to label and taint the nodes.
3. Run `kubectl apply --server-side -f kubernetes/objects/`.
4. If there is a `kubernetes/cluster-image-policy.sh`, run it once, to add to that policy."""

    @classmethod
    def check(cls, cluster: Cluster) -> Iterator[str]:
        if cluster.section(KubernetesSection).cluster_image_policy and not cluster.images:
            where = cluster.places["kubernetes"]
            raise Refused("there are no 'images' to add to that policy", where=where)
        for key in ("kubeconfig", "context", "namespace"):
            keys.for_all(cluster, key)
        image = keys.for_all(cluster, "plugin_image") or objects.STOCK_IMAGE
        for group in cluster.gpu_groups:
            said = group.own(KubernetesKeys).taint
            taints = [objects.parse_taint(text) for text in said] if isinstance(said, tuple) else []
            if len({(taint["key"], taint["effect"]) for taint in taints}) < len(taints):
                raise group.refusal("two taints have the same key and effect", "taint")
            for taint in filter(nodes.is_passing_taint, taints):
                message = f"{nodes.taint_text(taint)} reads as a passing state of a node"
                raise group.refusal(message, "taint", fix="Set it with 'kubectl taint'.")
            is_ours = keys.plugin_of(cluster, group) in (None, True)
            if is_ours and not objects.runs_on(image, group.arch):
                yield (
                    f"{group.where('arch')}: NVIDIA's device plugin has no ppc64le image, so it "
                    f"stays off the group {group.name}; kubernetes.plugin_image can name one "
                    "that has"
                )

    @classmethod
    def render(cls, cluster: Cluster) -> dict[str, str]:
        return rendering.render(cluster)

    @classmethod
    def survey(cls, hosts: Sequence[Host], target: Any) -> SiteSurvey:
        if target is None:
            return super().survey(hosts, target)
        return survey.survey(hosts, target.server, target.settings)

    def stages(self) -> list[Phase]:
        for host in list(self.nodes):
            outage = self.outages.get(host)
            if outage and outage.is_down and not self.is_trial:
                self.skip(host, f"it is down: {outage.reason}")
        chosen = [
            self.node_name(host)
            for host in self.nodes
            if host in self.gpu_nodes or self.find_node(host)
        ]
        self._refuse_foreign_drivers()
        groups = {
            name: group
            for group in self.cluster.groups
            for host in group.hosts
            if (name := self.find_node(host))
        }
        journal = self.journal(CLUSTER).content
        planner = KubernetesPlanner(
            self.cluster,
            self.site,
            journal,
            groups,
            chosen,
            self.namespace,
            is_trial=self.is_trial,
        )
        changes = planner.changes()
        self.warnings += planner.warnings
        sharing = SharingPlanner(self, planner.plugins)
        sharing.plan()
        self._reshared = frozenset(sharing.stages)
        checks = health.stage(self)
        first = [*sharing.common, *changes]
        self._tell_consequences([*first, *checks.changes])
        self._prepare_pods([*sharing.stages, *(self.gpu_nodes if checks.changes else ())])
        rolling = Rolling(stages=sharing.stages)
        if not self.recut:
            return [Stage(changes=first), rolling, checks]
        # Cards are cut in the same drain only if the first phase rolls.
        unshared = [Stage(changes=first)]
        rolling = replace(
            rolling, shared=unshared[0], share=lambda _: unshared.pop() if unshared else Stage()
        )
        return [rolling, checks]

    def out_of_service(self) -> dict[str, Outage]:
        self._looked_at = time.monotonic()
        content, outages = self.journal(CLUSTER).content, {}
        live = {node["metadata"]["name"]: node for node in self.server.items(nodes.NODES)}
        for host in self.nodes:
            if not (node := live.get(self.find_node(host))):
                continue
            intakes = content.drained.get(host, ())
            # Under 0.1.0 a journal didn't tell which drained nodes had been changed.
            is_our_doing = host in content.unproved or drain.BY_CORDON in intakes
            if nodes.fault(node) and not is_our_doing:
                outages[host] = Outage("NotReady", is_down=True)
            elif node["spec"].get("unschedulable") and drain.BY_CORDON not in intakes:
                outages[host] = Outage("cordoned")
            elif reason := drains.reasons(node):
                outages[host] = Outage(reason)
        return outages

    def confirm(self, host: str) -> None:
        boot = ""
        if self.has_login(host):
            boot = self.machine(host).run("cat /proc/sys/kernel/random/boot_id").strip()
        drain.await_gpus(self.site, self.node_name(host), self.nodes[host].gpu_count, boot)

    def has_login(self, host: str) -> bool:
        return host in self._installed

    def release_cards(self, host: str) -> None:
        drain.stop_plugin(self.server, self.node_name(host))

    def open_intakes(self, host: str) -> list[str]:
        return [drain.BY_TAINT]

    def close(self, host: str, intakes: list[str]) -> None:
        drain.close(self.server, self.node_name(host))

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        return drain.reopen(self.server, self.node_name(host), intakes)

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        names = {self.node_name(host): host for host in hosts}
        reshared = self._reshared.difference(install.hosts(self))
        staying_up = [name for name, host in names.items() if host in reshared]
        busy = {names[n]: text for n, text in drain.busy(self.server, names, staying_up).items()}
        # The Pods of a node that has died never end.
        if busy and time.monotonic() - self._looked_at > _LOOK_FOR_DOWN_S:
            for host, outage in self.out_of_service().items():
                if outage.is_down and host in busy:
                    self.outages[host], self.skipped[host] = outage, f"it is down: {outage.reason}"
        return busy

    def drain_keeper(self, host: str) -> str:
        return CLUSTER

    def journalled_hosts(self) -> list[str]:
        return [CLUSTER]

    def journal_store(self, host: str) -> Setting:
        if host != CLUSTER:
            return super().journal_store(host) if self.has_login(host) else NoJournal(host, "")
        path = f"/api/v1/namespaces/{self.namespace}/configmaps/{_JOURNAL}"
        return JournalMap(self.server, path)

    def setting(self, host: str, kind: str, name: str) -> Setting:
        for known in (ApiObject, ConfigKey, NodeMarks, NodeLabel):
            if kind == known.kind:
                return known(self.server, name)
        return super().setting(host, kind, name)

    def undone_for_nodes(self, setting: Setting, now: str | None, undone: str | None) -> str | None:
        """The plugin, its configs and the check go with their last node. Allowed images stay."""
        if setting.host != CLUSTER:
            return super().undone_for_nodes(setting, now, undone)
        if not self.is_trial:  # the API server answers for the nodes that are down too
            return undone
        chosen = set(map(self.find_node, self.nodes))
        if isinstance(setting, OnNode):
            return undone if setting.node in chosen else now
        others = [node for name, node in self.site.nodes.items() if name not in chosen]
        if objects.HEALTH in setting.name:
            is_needed = any(objects.CHECKED in nodes.labels_of(node) for node in others)
        elif objects.PLUGIN in setting.name or "/runtimeclasses/" in setting.name:
            is_needed = any(map(self.site.has_ours, others))
        elif isinstance(setting, ConfigKey):
            is_needed = any(setting.name.split()[1] in nodes.labels_of(n).values() for n in others)
        else:
            is_needed = True
        return now if is_needed else undone

    def revert_stages(self, changes: list[Change]) -> list[Phase]:
        sharing = SharingPlanner(self, {})
        rest = sharing.plan_revert(changes)
        self._reshared = frozenset(sharing.stages)
        self._tell_consequences(rest)
        self._prepare_pods(list(sharing.stages))
        return [Rolling(stages=sharing.stages), Stage(changes=rest)]

    def _tell_consequences(self, changes: list[Change]) -> None:
        if changes:
            self.consequences += Outlook(self.site, changes).consequences()

    def _prepare_pods(self, hosts: list[str]) -> None:
        """Say in the plan that these hosts get Pods of ours. Raises Refused if they can't."""
        if hosts:
            image = self.cluster.section(KubernetesSection).check_image
            why = node_pod.objection(self.server, self.namespace, image)
            if why and not (images.POLICY in why and (self.cluster.images or self.cluster.health)):
                self.warnings.append(f"the Pods that check the cards would be refused: {why}")
            text = (
                f"{compress(set(hosts))}: the cards are checked from privileged Pods of {image} "
                f"in {self.namespace}, which see the node's files and processes."
            )
            self.consequences.append(Consequence(kind="other", text=text))

    def _refuse_foreign_drivers(self) -> None:
        for host in install.hosts(self):
            node = self.site.nodes[self.node_name(host)] if host in self.gpu_nodes else None
            if node and (keeper := self.site.driver_keeper(node)):
                raise self.nodes[host].refusal(
                    f"{keeper} installs the driver of {host}, and an install would add a second",
                    "provision",
                    fix="Say provision: none, or keep that off the node first. The GPU Operator "
                    "heeds the label nvidia.com/gpu.deploy.driver=false.",
                )

    @cached_property
    def server(self) -> ApiServer:
        kubeconfig = keys.for_all(self.cluster, "kubeconfig")
        path = kubeconfig and ":".join(map(self.cluster.beside, kubeconfig.split(":")))
        return ApiServer(Address(kubeconfig=path, context=keys.for_all(self.cluster, "context")))

    @cached_property
    def _installed(self) -> set[str]:
        """The hosts on which the file changes more than the cluster can."""
        return set(install.journalled_hosts(self))

    @cached_property
    def site(self) -> GpuSite:
        return GpuSite(self.server)

    @property
    def namespace(self) -> str:
        return keys.for_all(self.cluster, "namespace") or objects.NAMESPACE

    @cached_property
    def _by_short_name(self) -> dict[str, str]:
        return {short_name(name): name for name in reversed(self.site.nodes)}

    def find_node(self, host: str) -> str | None:
        """The name of a host's node, if it has one."""
        return host if host in self.site.nodes else self._by_short_name.get(short_name(host))

    def node_name(self, host: str) -> str:
        if not (name := self.find_node(host)):
            where = self.nodes[host].where("hosts")
            raise Refused(f"the cluster has no node {host}", where=where, fix="Join it first.")
        return name


SETUP = KubernetesSetup
