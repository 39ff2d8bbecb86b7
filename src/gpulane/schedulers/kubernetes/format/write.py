"""Write a Kubernetes Job, and spell values as a manifest takes them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from msgspec.structs import replace

from gpulane.config.document import load_documents
from gpulane.config.text import Text
from gpulane.errors import BadInput
from gpulane.formats import script, template
from gpulane.formats.shell_words import word_list
from gpulane.formats.writer import Writing, card_name_words
from gpulane.gpu.card import Gpu
from gpulane.gpu.catalogue import model_matches
from gpulane.gpu.match import least_reported_mib
from gpulane.job.directives import Streams
from gpulane.job.model import Job, Mount
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.format.values import typed

Manifest = dict[str, Any]

_CAN_SAY = ("gpus.model", "gpus.memory", "disk", "time", "mounts", "max_parallel", "retries")
_SOME_IMAGE = "nvidia/cuda:12.4.1-base-ubuntu22.04"
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
# The nvidia.com/gpu.product labels of common data centre cards.
_PRODUCTS = word_list(
    """Tesla-K80 Tesla-P4 Tesla-P40 Tesla-P100-PCIE-16GB Tesla-P100-SXM2-16GB Tesla-T4
    Tesla-V100-PCIE-16GB Tesla-V100-PCIE-32GB Tesla-V100-SXM2-16GB Tesla-V100-SXM2-32GB
    NVIDIA-A100-PCIE-40GB NVIDIA-A100-SXM4-40GB NVIDIA-A100-80GB-PCIe NVIDIA-A100-SXM4-80GB
    NVIDIA-H100-PCIe NVIDIA-H100-80GB-HBM3 NVIDIA-H100-NVL NVIDIA-H200 NVIDIA-H200-NVL"""
)


class _ManifestDumper(yaml.SafeDumper):
    """Writes YAML that kubectl reads as it was meant, with scripts as blocks."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Go reads y, n and 1e3 as other than text, where PyYAML would leave them bare.
        is_risky = re.fullmatch(r"[yYnN]|[-+.]?[0-9][0-9_.]*[eE][-+]?[0-9]+|0[0-9o]+", data)
        is_odd = re.search("[\x85\u2028\u2029]", data)
        style = None
        if is_risky or is_odd:
            style = '"'
        elif "\n" in data:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def ignore_aliases(self, data: object) -> bool:
        return True


_ManifestDumper.add_representer(str, _ManifestDumper.represent_str)


def manifest_text(manifest: object) -> str:
    return yaml.dump(
        manifest, Dumper=_ManifestDumper, sort_keys=False, allow_unicode=True, width=10**6
    )


def literal(text: str) -> str:
    """Escape text for `command`, `args` or `env`, where the kubelet expands $(NAME) and $$."""
    return re.sub(r"\$(?=[$(]|\Z)", "$$", text)


def object_name(name: str, longest: int = 52) -> str:
    """The nearest name that Kubernetes accepts, with room for the suffixes of its Pods."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:longest].rstrip("-") or "job"


def memory_text(mib: int) -> str:
    return f"{mib // 1024}Gi" if mib % 1024 == 0 else f"{mib}Mi"


def node_affinity(products: Sequence[str], least_mib: int | None) -> Manifest | None:
    """An affinity for nodes with one of these products, and this much memory on each card."""
    tests = []
    if products:
        tests.append({"key": "nvidia.com/gpu.product", "operator": "In", "values": list(products)})
    if least_mib:
        values = [str(least_mib - 1)]
        tests.append({"key": "nvidia.com/gpu.memory", "operator": "Gt", "values": values})
    required = {"nodeSelectorTerms": [{"matchExpressions": tests}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return affinity if tests else None


def with_fragments(pod: Manifest, fragments: Iterable[str]) -> Manifest:
    """A Pod template with each of a job's `native` entries merged into it."""
    for fragment in fragments:
        for document in load_documents(Text(content=fragment, origin="native")):
            if not isinstance(document.data, dict):
                raise BadInput(
                    f"'{fragment}' is not part of a Pod template",
                    where="native",
                    fix='Write it as in {"spec": {"priorityClassName": "low"}}.',
                )
            pod = _merged(pod, typed(document))
    return pod


def with_own_fields(job: Manifest) -> Manifest:
    """Move what `native` put under `job` in a Job's template to the Job, whose own fields win."""
    for key in ("objects", "gpu_resource"):
        job["spec"]["template"].pop(key, None)
    merged: Manifest = _merged(job["spec"]["template"].pop("job", None) or {}, job)
    return {key: merged[key] for key in job}


def _merged(base: Any, more: Any) -> Any:
    """Merge `more` into `base`: mappings by key, lists of mappings by name. Others are replaced."""
    if isinstance(base, dict) and isinstance(more, dict):
        return base | {key: _merged(base.get(key), value) for key, value in more.items()}
    if not (isinstance(base, list) and isinstance(more, list)):
        return more
    if not all(isinstance(item, dict) for item in base + more):
        return more
    items: dict[str, Any] = {}
    for item in base + more:
        key = str(item.get("mountPath") or item.get("name") or item) + str(item.get("request"))
        items[key] = _merged(items.get(key), item)
    return list(items.values())


def write(writing: Writing) -> str:
    """The job as a Kubernetes Job, after any objects that `native` puts beside it."""
    writing.spell_out_families(by_capability=False)
    job = writing.job
    writing.can_say(_CAN_SAY)
    volumes, mounts = _volumes(job.mounts)
    container = {
        "name": "main",
        "image": _image(writing),
        **_command(job, writing.streams),
        "resources": resources(job),
        "volumeMounts": mounts,
    }
    pod = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": job.time_s,
        "affinity": _affinity(writing),
        "containers": [_without_empty(container)],
        "volumes": volumes,
    }
    name = writing.respelt("name", job.name, object_name(job.name or "job"), "as Kubernetes needs")
    spec = _tasks(writing) | {
        "template": with_fragments({"spec": _without_empty(pod)}, writing.native)
    }
    _ask_for_gpus(job, spec["template"])
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}
    objects = spec["template"].get("objects")
    documents = [*(objects if isinstance(objects, list) else ()), with_own_fields(manifest)]
    return "---\n".join(map(manifest_text, documents))


def _without_empty(mapping: Manifest) -> Manifest:
    return {key: value for key, value in mapping.items() if value}


def _image(writing: Writing) -> str:
    """The image by its registry name, or with a warning a stand-in, since a Pod needs one."""
    image = writing.job.image
    if image and (name := script.registry_name(image)):
        return writing.respelt("image", image, name, "as Kubernetes needs")
    problem = "is not in a registry" if image else "is needed by Kubernetes"
    writing.warn("image", f"{problem}, so {_SOME_IMAGE} is written: put your own in its place")
    return _SOME_IMAGE


def _command(job: Job, streams: Streams) -> Manifest:
    """The container's `command` and `env`. It goes through a shell only if it needs one."""
    environment = [{"name": name, "value": literal(value)} for name, value in job.env.items()]
    words = script.command_words(job)
    text = ""
    if words and not (job.setup or job.variables or streams != Streams()):
        index = "$(GPULANE_TASK)" if job.is_array else "0"
        command = [template.rendered(word, literal, lambda _: index) for word in words]
    elif job.command or job.commands:
        text = script.values_and_streams(replace(job, env={}), streams) + script.work(job)
        command = [script.shell_for(text), "-c", literal(text)]
    else:
        command = []
    sources = {"GPULANE_TASK": _INDEX_FIELD} if job.is_array else {}
    if "GPULANE_JOB" in text:
        sources["GPULANE_JOB"] = "metadata.labels['job-name']"
    if "GPULANE_TASK" in text and not job.is_array:
        environment.append({"name": "GPULANE_TASK", "value": "0"})
    fields = [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": p}}} for n, p in sources.items()]
    return {"command": command, "env": [*environment, *fields]}


def resources(job: Job) -> Manifest:
    """A container's `resources` for the job's CPUs, memory and disk."""
    memory = job.memory_mib and memory_text(job.memory_mib)
    disk = job.disk_mib and memory_text(job.disk_mib)
    requests = _without_empty({"cpu": job.cpus, "memory": memory, "ephemeral-storage": disk})
    return _without_empty({"requests": requests, "limits": _without_empty({"memory": memory})})


def _ask_for_gpus(job: Job, pod: Manifest) -> None:
    """Add the job's GPUs to a Pod template, unless `native` has asked for them."""
    containers = pod["spec"]["containers"]
    has_own = any(placement.gpus_of(each) or placement.claims_of(each) for each in containers)
    if job.gpus.count and not has_own:
        profile = placement.mig_profile(job.gpus)
        name = pod.get("gpu_resource") or (profile and placement.mig_resource(profile))
        asked = containers[0].setdefault("resources", {})
        asked["limits"] = {name or placement.GPU: job.gpus.count} | asked.get("limits", {})


def _affinity(writing: Writing) -> Manifest | None:
    """The affinity for the job's cards, with warnings of what is guessed or changed."""
    gpus = writing.job.gpus
    models = gpus.models
    if profile := placement.mig_profile(
        gpus
    ):  # The resource names the slice, and a label its card.
        card = models[0].removesuffix(profile).strip()
        models = (card,) if card else ()
    products = list(dict.fromkeys(label for model in models for label in product_labels(model)))
    reason = (
        "the likely labels: see the nodes' own with kubectl get nodes -L nvidia.com/gpu.product"
    )
    writing.respelt("gpus.model", ", ".join(models), ", ".join(products), reason)
    least = least_reported_mib(gpus)
    if least != gpus.memory_mib:
        writing.warn(
            "gpus.memory", f"is written as {least} MiB, the least that such a card reports"
        )
    return node_affinity(products, least)


def product_labels(model: str) -> list[str]:
    """The likely nvidia.com/gpu.product labels of nodes with this model."""
    if re.fullmatch(r"(?:NVIDIA|Tesla|Quadro|GeForce)[ -][\w -]+", model):
        return [model.replace(" ", "-")]
    known = [label for label in _PRODUCTS if model_matches(model, Gpu(name=label))]
    words = card_name_words(model)
    is_geforce = re.fullmatch(r"[GR]TX [0-9]{2}[5-9]0.*", " ".join(words), re.IGNORECASE)
    brand = ["NVIDIA", "GeForce"] if is_geforce else ["NVIDIA"]
    return known or ["-".join([*brand, *(w.upper() if w.islower() else w for w in words)])[:63]]


def _volumes(mounts: Sequence[Mount]) -> tuple[list[Manifest], list[Manifest]]:
    """The Pod's `volumes` and the container's `volumeMounts`."""
    named = {f"data-{number}": mount for number, mount in enumerate(mounts, 1)}
    return (
        [{"name": name, "hostPath": {"path": mount.source}} for name, mount in named.items()],
        [
            _without_empty(
                {"name": name, "mountPath": mount.destination, "readOnly": mount.read_only}
            )
            for name, mount in named.items()
        ],
    )


def _tasks(writing: Writing) -> Manifest:
    """The fields of the Job's spec that make its tasks and retries."""
    job = writing.job
    if job.variables and not job.command:
        writing.warn("sweep", "has its values left out: they need a command that sets them")
    if not job.is_array:
        return {"backoffLimit": job.retries}
    return {
        "completionMode": "Indexed",
        "completions": job.tasks,
        "parallelism": min(job.max_parallel or job.tasks, job.tasks),
        "backoffLimitPerIndex": job.retries,
    }
