"""The manifests of long-running services, from settings or from the user's own YAML."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpulane.config.document import load_documents
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.launch.image import needs_apptainer
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.deployments import secret_values
from gpulane.schedulers.kubernetes.format.pod import OLD_GPU_RESOURCE
from gpulane.schedulers.kubernetes.format.values import fields, listed, text_of, typed
from gpulane.schedulers.kubernetes.format.write import literal, manifest_text, memory_text

SHARED_MEMORY_MIB = 8192  # the runtimes' 64 MB is too little for PyTorch's loaders
_LIMITS = {
    "gpus": (1, 1024),
    "replicas": (0, 10_000),
    "port": (1, 65_535),
    "target_port": (1, 65_535),
    "tail": (0, 10**9),
}
_REMOVED_VERSIONS = ("extensions/v1beta1", "apps/v1beta1", "apps/v1beta2")
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # as Kubernetes picks them
_MOVED_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet")
# The old Pod gives up its GPU first. By default the new one would wait for a spare GPU.
_GPU_STRATEGY = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}


class Draft(Struct):
    """An object on its way to the cluster, with what was changed in it."""

    manifest: Manifest
    where: str | None = None
    notices: list[str] = []

    @property
    def title(self) -> str:
        return f"{self.manifest['kind']} {self.manifest['metadata']['name']}"

    @property
    def is_deployment(self) -> bool:
        return (self.manifest["apiVersion"], self.manifest["kind"]) == ("apps/v1", "Deployment")

    @property
    def text(self) -> str:
        """As YAML, without the values of a Secret."""
        return manifest_text(secret_values.withheld(self.manifest))

    def notice(self, message: str) -> None:
        self.notices.append(": ".join(filter(None, [self.where, self.title, message])))


def checked_image(image: str) -> str:
    if needs_apptainer(image) or not re.fullmatch(r"\w[\w./:@-]*", image):
        fix = "Give its name in a registry, such as nvidia/cuda:12.4.1-base-ubuntu22.04."
        raise BadInput(
            f"'{image}' is not an image that Kubernetes can pull", where="image", fix=fix
        )
    return image.removeprefix("docker://")


def checked_number(value: object, name: str) -> int:
    """The argument of this name as a whole number within its limits."""
    return Value.of(value, name).whole(*_LIMITS[name])


def checked_port(port: int | str | None) -> int | None:
    return None if port in (None, "") else checked_number(port, "port")


def readiness_probe(port: int) -> Manifest:
    return {"tcpSocket": {"port": port}, "periodSeconds": 2}


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise BadInput(
            f"'{name}' can't name a deployment",
            where="name",
            fix="Use up to 63 small letters, digits and hyphens, starting with a letter.",
        )
    return name


def shared_memory(mib: int | None) -> tuple[Manifest, Manifest]:
    """A volume for /dev/shm, and its mount."""
    size = {"medium": "Memory", "sizeLimit": memory_text(mib or SHARED_MEMORY_MIB)}
    name = {"name": "gpulane-shm"}
    return name | {"emptyDir": size}, name | {"mountPath": "/dev/shm"}


def from_settings(
    name: str,
    image: str,
    command: str | Sequence[str] | None,
    *,
    gpus: int,
    resource: str = placement.GPU,
    replicas: int,
    port: int | None,
    env: Mapping[str, str],
) -> Draft:
    """The Deployment that `gpulane deploy` makes from its flags."""
    words = ["/bin/sh", "-c", command] if isinstance(command, str) and command else command or ()
    volume, mount = shared_memory(None)
    container = {
        "name": "main",
        "image": image,
        "command": [literal(word) for word in words],
        "env": [{"name": name, "value": literal(value)} for name, value in env.items()],
        "ports": [{"containerPort": port}] if port else [],
        "readinessProbe": port and readiness_probe(port),
        "resources": {"limits": {resource: gpus}},
        "volumeMounts": [mount],
    }
    pod = {"containers": [{k: v for k, v in container.items() if v}], "volumes": [volume]}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "strategy": _GPU_STRATEGY,
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
    metadata = {"name": name, "labels": {"app": name}}
    return Draft(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    )


def from_yaml(text: Text, *, is_edit: bool = False) -> list[Draft]:
    """Every object in this YAML, brought up to date for today's Kubernetes.

    An edit keeps its strategy for updates, which the cluster has been following.
    """
    repeats: list[str] = []
    documents = load_documents(text, lambda where, message: repeats.append(f"{where}: {message}"))
    drafts = _without_repeats([_draft(document) for document in _objects(documents)])
    if not drafts:
        raise BadInput("there is no Kubernetes object here", where=text.origin)
    for draft in () if is_edit else drafts:
        if draft.is_deployment and placement.gpu_count(draft.manifest["spec"]["template"]["spec"]):
            _keep_updates_moving(draft)
    drafts[0].notices += repeats
    return drafts


def service_for(deployment: Manifest, port: int, target_port: int, kind: str) -> Manifest:
    """A Service in front of a Deployment, which owns it."""
    metadata = deployment["metadata"]
    owner = {"apiVersion": "apps/v1", "kind": "Deployment"}
    owner |= {"name": metadata["name"], "uid": metadata["uid"]}
    # The Pods' other labels, such as a version, may change with an update.
    selector, template = deployment["spec"]["selector"], deployment["spec"]["template"]
    is_plain = not selector.get("matchExpressions")
    labels = selector["matchLabels"] if is_plain else template["metadata"]["labels"]
    declared = [p for each in template["spec"]["containers"] for p in each.get("ports", ())]
    protocols = {p.get("protocol", "TCP") for p in declared if p["containerPort"] == target_port}
    protocol = protocols.pop() if len(protocols) == 1 else "TCP"
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": metadata["name"], "ownerReferences": [owner]},
        "spec": {
            "type": kind,
            "selector": labels,
            "ports": [{"port": port, "targetPort": target_port, "protocol": protocol}],
        },
    }


def _objects(documents: Sequence[Value]) -> Iterator[Value]:
    """The documents, with each List replaced by its items."""
    for document in documents:
        top = fields(document)
        is_list = text_of(top, "kind").endswith("List") and "items" in top
        yield from _objects(listed(top["items"])) if is_list else [document]


def _without_repeats(drafts: Sequence[Draft]) -> list[Draft]:
    """One draft for each object. A later one would replace the earlier, so it takes its place."""
    latest: dict[tuple[str, str, str | None], Draft] = {}
    for draft in drafts:
        key = draft.manifest["apiVersion"], draft.title, draft.manifest["metadata"].get("namespace")
        if key in latest:
            draft.notice(f"it is given twice, so the one at {latest[key].where} is ignored")
        latest[key] = draft
    return list(latest.values())


def _draft(document: Value) -> Draft:
    """Check one object, and drop or bring up to date what the server would refuse."""
    top, metadata = fields(document), fields(document, "metadata")
    named = {**top, "metadata.name": metadata.get("name") or metadata.get("generateName")}
    for key in ("apiVersion", "kind", "metadata.name"):
        if not (value := named.get(key)) or not value.text():
            raise document.error(
                f"this object has no {key}", "Give a Kubernetes manifest, such as a Deployment."
            )
    manifest = typed(document)
    assert isinstance(manifest, dict)
    manifest |= {key: top[key].text() for key in ("apiVersion", "kind")}
    manifest.pop("status", None)
    for key, value in metadata.items():
        if key in ("name", "namespace"):
            manifest["metadata"][key] = value.text()
        elif key in ("uid", "resourceVersion", "managedFields"):  # of a saved object's past life
            del manifest["metadata"][key]
    if "name" not in metadata:  # the server makes up no name for an object that is applied
        ending = "".join(random.choices(_NAME_LETTERS, k=5))
        manifest["metadata"]["name"] = metadata["generateName"].text()[:58] + ending
    if manifest["kind"] == "Secret" and manifest["apiVersion"] == "v1":
        secret_values.check(document)
    draft = Draft(manifest, document.where)
    is_apps = manifest["apiVersion"] in ("apps/v1", *_REMOVED_VERSIONS)
    if is_apps and manifest["kind"] in _MOVED_KINDS:
        _check_pod(document)
        _upgrade(draft)
    return draft


def _check_pod(document: Value) -> None:
    """Check the parts that are read here, where the lines are known. The server checks the rest."""
    pod = fields(document, "spec", "template", "spec")
    fields(document, "spec", "template", "metadata", "labels")
    fields(document, "spec", "strategy", "rollingUpdate")
    affinity = ("nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    for term in listed(fields(pod.get("affinity"), *affinity).get("nodeSelectorTerms")):
        for tests in term.mapping("matchExpressions: [...]").values():
            listed(tests)
    if not (containers := listed(pod.get("containers"))):
        raise document.error("this object has no spec.template.spec.containers")
    for entry in (*containers, *listed(pod.get("initContainers")), *listed(pod.get("tolerations"))):
        entry.mapping("name: main")
        text_of(fields(entry), "image")
        for variable in listed(fields(entry).get("env")):
            variable.mapping("name: MODE")
        for section in ("requests", "limits"):
            for name, count in fields(entry, "resources", section).items():
                if placement.is_gpu_resource(name) or name == OLD_GPU_RESOURCE:
                    count.whole(0, 1024)


def _upgrade(draft: Draft) -> None:
    """Replace an object's removed API version and GPU resource, and give it a selector."""
    manifest, spec = draft.manifest, draft.manifest["spec"]
    if (version := manifest["apiVersion"]) in _REMOVED_VERSIONS:
        manifest["apiVersion"] = "apps/v1"
        for removed in ("rollbackTo", "templateGeneration"):
            spec.pop(removed, None)
        draft.notice(f"{version} has been removed from Kubernetes, so it is sent as apps/v1")
    labels = (spec["template"].get("metadata") or {}).get("labels")
    if labels and not spec.get("selector"):
        spec["selector"] = {"matchLabels": dict(labels)}
        draft.notice("it has no selector, so it gets one for its Pods' labels")
    for container in placement.containers_of(spec["template"]["spec"]):
        resources = container.get("resources") or {}
        for amounts in filter(None, map(resources.get, ("requests", "limits"))):
            if OLD_GPU_RESOURCE in amounts:
                amounts[placement.GPU] = amounts.pop(OLD_GPU_RESOURCE)
                draft.notice(f"{OLD_GPU_RESOURCE} is now called {placement.GPU}")
        for name, count in placement.gpus_of(container).items():
            resources["limits"] = {name: count} | (resources.get("limits") or {})


def _keep_updates_moving(draft: Draft) -> None:
    """Let an update stop an old Pod first, since the new one may need its GPU."""
    spec = draft.manifest["spec"]
    strategy = spec.get("strategy") or {}
    unavailable = str((strategy.get("rollingUpdate") or {}).get("maxUnavailable", "25%"))
    if strategy.get("type") == "Recreate":
        return
    if not strategy.get("rollingUpdate"):
        spec["strategy"] = _GPU_STRATEGY
    elif unavailable in ("0", "0%"):
        draft.notice("with maxUnavailable 0, an update waits until a further GPU is free")
    elif percent := re.fullmatch(r"([0-9]+)%", unavailable):
        replicas = spec.get("replicas")
        if int(percent[1]) * (replicas if isinstance(replicas, int) else 1) < 100:
            strategy["rollingUpdate"]["maxUnavailable"] = 1
            draft.notice(
                f"maxUnavailable {unavailable} is no Pod, so 1 is sent: updates need a GPU"
            )
