"""What a list of changes means for a cluster's workloads. It serves apply and revert alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property

from gpulane.cluster.changes import Change, Consequence
from gpulane.cluster.hosts import compress
from gpulane.job.units import counted
from gpulane.schedulers.kubernetes import nodes, placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.setup import images, objects
from gpulane.schedulers.kubernetes.setup.images import ImageRules
from gpulane.schedulers.kubernetes.setup.site import GpuSite
from gpulane.schedulers.kubernetes.setup.stored import OnNode, from_yaml
from gpulane.schedulers.kubernetes.setup.workloads import LiveWorkload, inventory, listed


class Outlook:
    """A cluster as it is, beside what some changes would make of it."""

    def __init__(self, site: GpuSite, changes: Sequence[Change]) -> None:
        self._site, self._changes = site, changes
        self._before, self._after = site.nodes, dict(site.nodes)
        for change in changes:
            if isinstance(setting := change.setting, OnNode) and setting.node in self._after:
                node = self._after[setting.node] = deepcopy(self._after[setting.node])
                setting.put(node, change.after)
        self._changed = [name for name in self._after if self._after[name] is not site.nodes[name]]

    def consequences(self) -> Iterator[Consequence]:
        yield from self._of_images()
        yield from self._of_new_taints()
        yield from self._of_lost_taints()
        yield from self._of_labels()
        yield from self._of_the_plugin()
        yield from self._of_the_runtime_class()

    @cached_property
    def _workloads(self) -> list[LiveWorkload]:
        return inventory(self._site.server)

    def _change_of(self, part: str) -> Change | None:
        """The change to the object that has this in its path."""
        return next((change for change in self._changes if part in change.setting.name), None)

    # Images.

    def _of_images(self) -> Iterator[Consequence]:
        paths = images.POLICY_PATH, images.BINDING_PATH
        if any(map(self._change_of, paths)):
            now = [self._site.server.find(path) for path in paths]
            then = [
                from_yaml(change.after) if (change := self._change_of(path)) else live
                for path, live in zip(paths, now, strict=True)
            ]
            yield from self._of_rules(ImageRules.of(*now), ImageRules.of(*then), is_working=True)
        if change := self._change_of("/clusterimagepolicies/"):
            before, after = (ImageRules.of_ibm(from_yaml(t)) for t in (change.before, change.after))
            yield from self._of_rules(before, after, is_working=bool(self._site.offering))

    def _of_rules(
        self, before: ImageRules, after: ImageRules, *, is_working: bool
    ) -> Iterator[Consequence]:
        """`is_working` is false while a blank cluster is set up, which needs no consent to more."""
        locked = []
        for workload in self._workloads:
            space = workload.namespace
            lost = [i for i in workload.images if before.allows(i, space) > after.allows(i, space)]
            if lost:
                locked.append(f"{workload} ({', '.join(sorted(lost))})")
        if locked:
            text = "could not start again, for an image that is no longer allowed"
            yield _lockout(locked, text)
        if before.allows("*"):
            if not after.allows("*"):
                outside = f" outside {', '.join(after.exempt)}" if after.exempt else ""
                text = f"Only these images may start{outside}: {', '.join(after.patterns)}."
                yield Consequence(kind="other", text=text)
            return
        if gone := [pattern for pattern in before.patterns if not after.allows(pattern)]:
            yield Consequence(kind="other", text=f"The allowed images lose {', '.join(gone)}.")
        gains, check = [], self._change_of(f"/daemonsets/{objects.HEALTH}")
        checks = [objects.image_of(from_yaml(check.after))] if check and check.after else []
        if after.allows("*"):
            gains.append("Anyone may run any image: the list of allowed images no longer holds.")
        else:
            if more := [pattern for pattern in after.patterns if not before.allows(pattern)]:
                gains.append(f"Anyone may run these images too: {', '.join(more)}.")
            if own := [
                i for i in after.plugin if i in map(images.in_full, checks) and not before.allows(i)
            ]:
                gains.append(f"Anyone may run the health check's image too: {own[0]}.")
            if exempt := [name for name in after.exempt if name not in before.exempt]:
                gains.append(f"Any image may run in these namespaces too: {', '.join(exempt)}.")
        for text in gains:
            yield Consequence(kind="access", text=text, needs_consent=is_working)

    # Taints and labels.

    def _of_new_taints(self) -> Iterator[Consequence]:
        for text, names in _gained_taints(self._before, self._after, self._changed).items():
            taint = objects.parse_taint(text)
            evicts, barred, is_grave = taint["effect"] == "NoExecute", [], False
            for workload in self._workloads:
                specs = [s for s in workload.specs if not nodes.tolerates(s, taint)]
                if not specs or (workload.is_pinned and not evicts):
                    continue
                here = workload.nodes.intersection(names)
                if any(self._is_stranded(spec, names) for spec in specs):
                    is_grave = True
                elif here:
                    is_grave |= evicts or any(map(self._is_working, here))
                else:
                    continue
                barred.append(workload)
            if barred:
                fate = "would be evicted from or kept off" if evicts else "could not start again on"
                where = f"{fate} {compress(names)}, for want of a toleration of {text}"
                yield _lockout(barred, where, needs_consent=is_grave)

    def _of_lost_taints(self) -> Iterator[Consequence]:
        for text, names in _gained_taints(self._after, self._before, self._changed).items():
            # One that comes to evict too lets no one in.
            stricter = objects.parse_taint(text) | {"effect": "NoExecute"}
            if opened := [n for n in names if stricter not in nodes.taints_of(self._after[n])]:
                yield Consequence(
                    kind="access",
                    text=f"Pods of any namespace may use {compress(opened)} without tolerating "
                    f"{text}, as that taint is removed.",
                    needs_consent=True,
                )

    def _of_labels(self) -> Iterator[Consequence]:
        """Labels that go or change, and new ones that a selector shuns."""
        lost: dict[str, list[str]] = {}
        for name in self._changed:
            now, then = nodes.labels_of(self._before[name]), nodes.labels_of(self._after[name])
            gone = [f"{k}={v}" for k, v in now.items() if then.get(k) != v and _is_public(k)]
            if now != then:
                lost.setdefault(", ".join(gone), []).append(name)
        for labels, names in lost.items():
            users = [each for each in self._workloads if self._loses(each, names)]
            if labels:
                text = f"These labels no longer select {compress(names)}: {labels}."
            elif users:
                text = f"The new labels of {compress(names)} keep some selectors off."
            else:
                continue
            if users:
                text += f" That affects {counted(len(users), 'workload')}: {listed(users)}."
            is_in_use = bool(users and (labels or any(map(self._is_working, names))))
            yield Consequence(kind="names", text=text, affected=len(users), needs_consent=is_in_use)

    def _loses(self, workload: LiveWorkload, names: list[str]) -> bool:
        """Whether its selectors choose one of these nodes now, and won't then."""
        return any(
            nodes.is_selected(self._before[name], spec) > nodes.is_selected(self._after[name], spec)
            for spec in workload.specs
            if spec.get("nodeSelector") or spec.get("affinity")
            for name in names
        )

    def _is_stranded(self, spec: Manifest, names: list[str]) -> bool:
        """Whether a Pod fits one of these nodes now, and will fit no node at all."""
        return any(_fits(self._before[name], spec) for name in names) and not any(
            _fits(node, spec) for node in self._after.values()
        )

    def _is_working(self, name: str) -> bool:
        return name in self._site.offering or self._site.has_ours(self._before[name])

    # Our own objects.

    def _of_the_plugin(self) -> Iterator[Consequence]:
        site, change = self._site, self._change_of(f"/daemonsets/{objects.PLUGIN}")
        plugin = from_yaml(change.after) if change else site.our_plugin
        had = [name for name, node in self._before.items() if site.has_ours(node)]
        kept = [
            n for n in had if plugin and nodes.is_selected(self._after[n], objects.pod_of(plugin))
        ]
        if change and kept:
            text = f"gpulane's device plugin restarts on {compress(kept)}. Pods keep their GPUs."
            yield Consequence(kind="restart", text=text)
        lost = [n for n in had if n not in kept and not any(site.plugins_for(self._after[n]))]
        if not lost:
            return
        yield Consequence(kind="other", text=f"gpulane's device plugin leaves {compress(lost)}.")
        others = [self._after[name] for name in self._after if name not in lost]
        users = [
            workload
            for workload in self._workloads
            if (specs := [spec for spec in workload.specs if placement.gpu_count(spec)])
            and (
                workload.nodes.intersection(lost)
                or not any(_fits(node, spec) for spec in specs for node in others)
            )
        ]
        if users:
            yield _lockout(users, f"could no longer get GPUs on {compress(lost)}")

    def _of_the_runtime_class(self) -> Iterator[Consequence]:
        if (change := self._change_of("/runtimeclasses/")) and change.after is None:
            name = change.setting.name.rpartition("/")[2]
            users = [
                workload
                for workload in self._workloads
                if any(spec.get("runtimeClassName") == name for spec in workload.specs)
            ]
            if users:
                yield _lockout(users, f"could not start again without the RuntimeClass {name}")


def _is_public(label: str) -> bool:
    """Whether a label describes the node, and doesn't only steer a DaemonSet."""
    return not label.startswith("gpulane/") and label != objects.SITE_CONFIG


def _lockout(locked: Sequence[object], fate: str, *, needs_consent: bool = True) -> Consequence:
    text = f"{counted(len(locked), 'workload')} {fate}: {listed(locked)}."
    return Consequence(kind="lockout", text=text, affected=len(locked), needs_consent=needs_consent)


def _gained_taints(
    before: dict[str, Manifest], after: dict[str, Manifest], names: list[str]
) -> dict[str, list[str]]:
    """Each barring taint that some of these nodes have only in `after`, with those nodes."""
    gained: dict[str, list[str]] = {}
    for name in names:
        had = set(map(nodes.taint_text, nodes.taints_of(before[name])))
        for text in map(nodes.taint_text, nodes.barring_taints(after[name], ())):
            if text not in had:
                gained.setdefault(text, []).append(name)
    return gained


def _fits(node: Manifest, spec: Manifest) -> bool:
    """Whether a Pod could run on the node, once that is idle and in service."""
    wanted = (name for each in spec["containers"] for name in placement.gpus_of(each))
    return all(nodes.count_of(node, name) for name in wanted) and nodes.admits(node, spec)
