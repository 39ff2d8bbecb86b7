"""Read the workload in a Kubernetes manifest."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpulane.config import limits
from gpulane.config.document import load_documents
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.formats.inspection import inspect_command
from gpulane.formats.reader import Reading, brief
from gpulane.formats.shell_words import word_list
from gpulane.formats.surroundings import Surroundings
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms
from gpulane.job.keys import GPU_KEYS, TASK_KEYS
from gpulane.schedulers.kubernetes.format.pod import (
    OLD_GPU_RESOURCE,
    PodReader,
    asks_for_gpus,
    container_name,
)
from gpulane.schedulers.kubernetes.format.values import fields, listed, text_of, typed
from gpulane.schedulers.kubernetes.format.write import manifest_text

# Kinds that keep their Pods running.
_SERVICES = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
_OLD_VERSIONS = ("extensions/v1beta1", "apps/v1beta1", "apps/v1beta2")
_NOT_ABOUT_THE_RUN = ("template", "selector", "completionMode", "revisionHistoryLimit")
# What a Pod may need beside it. Other kinds could start work that no one follows.
_COMPANIONS = word_list(
    """Namespace ConfigMap Secret PersistentVolumeClaim PersistentVolume Service NetworkPolicy
    ServiceAccount Role RoleBinding ClusterRole ClusterRoleBinding ResourceClaim
    ResourceClaimTemplate DeviceClass ComputeDomain StorageClass RuntimeClass PriorityClass
    LimitRange ResourceQuota PodDisruptionBudget PodGroup LocalQueue ClusterQueue ResourceFlavor
    WorkloadPriorityClass ComputeClass SecretProviderClass ExternalSecret SealedSecret Ingress"""
)
# What the server adds to an object, which ties a saved one to its past life.
_OF_THE_SERVER = word_list(
    """uid resourceVersion generation creationTimestamp managedFields selfLink ownerReferences
    controller-uid job-name batch.kubernetes.io/controller-uid batch.kubernetes.io/job-name
    kubectl.kubernetes.io/last-applied-configuration"""
)
_OTHER_TASKS = (*TASK_KEYS, "pack")  # with these, the Job's Pods are no longer the file's
_APP_ARMOR = "container.apparmor.security.beta.kubernetes.io/"


class Workload(NamedTuple):
    """An object that runs Pods."""

    document: Value
    kind: str
    name: str
    settings: dict[str, Value]  # the fields beside the Pod's template
    pod: Value  # with metadata and spec
    of_the_job: tuple[str, ...] = ()  # the settings that are a Job's


def read(reading: Reading) -> None:
    """Read the first workload that asks for GPUs, or else the first. Other objects are kept."""
    text = reading.text
    reading.check_saved_form()
    documents = list(_objects(load_documents(text, reading.warn)))
    workloads = [workload for document in documents if (workload := _workload(document))]
    if not workloads:
        kinds = ", ".join(dict.fromkeys(_title(document) for document in documents))
        raise BadInput(
            f"this manifest has no Pod or Pod template to run, only: {brief(kinds) or 'nothing'}",
            where=text.origin,
        )
    chosen = max(workloads, key=lambda each: asks_for_gpus(fields(each.pod).get("spec"), documents))
    pod = _read_workload(reading, chosen, documents)
    for workload in workloads:
        if workload is not chosen:
            message = f"only {_title(chosen.document)} is read, not {_title(workload.document)}"
            reading.warn(workload.document.where, message)
    for document in documents:
        if not _workload(document):
            can_stay = text_of(fields(document), "kind") in _COMPANIONS
            fragment = _fragment(objects=[typed(document)]) if can_stay else ""
            keys = GPU_KEYS if document in pod.gpu_sources else ()
            reading.keep(fragment, document.where, *keys, label=_title(document))
    inspect_command(reading)


def restated(text: Text) -> str:
    """The same objects, in the terms that today's servers accept."""
    given = load_documents(text, lambda *_: None)  # `read` has warned of a repeated key
    documents: list[Any] = [typed(document) for document in _objects(given)]
    for document in documents:
        if document.get("apiVersion") in _OLD_VERSIONS and document.get("kind") in _SERVICES:
            document["apiVersion"] = "apps/v1"
            spec = document.get("spec") or {}
            if labels := ((spec.get("template") or {}).get("metadata") or {}).get("labels"):
                spec.setdefault("selector", {"matchLabels": dict(labels)})
    return "---\n".join(map(manifest_text, documents)).replace(OLD_GPU_RESOURCE, "nvidia.com/gpu")


def surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    """The variable that holds an indexed Job's task number."""
    variables = {"JOB_COMPLETION_INDEX": '"$GPULANE_TASK"'} if terms.indices else {}
    if is_home:  # a written Job is indexed, and Kubernetes sets it
        return Surroundings(variables, always=tuple(variables))
    return Surroundings(variables, of_array=tuple(variables))


def _objects(documents: list[Value]) -> Iterator[Value]:
    """The objects in these documents, with each List unpacked."""
    for document in documents:
        top = fields(document)
        if text_of(top, "kind").endswith("List") and "items" in top:
            yield from _objects(listed(top["items"]))
        elif top:
            yield document


def _title(document: Value) -> str:
    """An object's kind and name, for a message."""
    kind = text_of(fields(document), "kind") or "an object with no kind"
    return f"{kind} {text_of(fields(document, 'metadata'), 'name')}".strip()


def _workload(document: Value) -> Workload | None:
    """The object as a workload, or None if it has no Pod."""
    kind, metadata = text_of(fields(document), "kind"), fields(document, "metadata")
    name = text_of(metadata, "name") or text_of(metadata, "generateName").rstrip("-")
    if kind == "Pod":
        return Workload(document, kind, name, {}, document)
    has_spec = isinstance(fields(document).get("spec", document).data, dict)
    spec = fields(document, "spec") if has_spec else {}
    of_the_job = spec if kind == "Job" else {}
    if kind == "CronJob":
        of_the_job = fields(spec.pop("jobTemplate", None), "spec")
        spec = of_the_job | spec
    for key in list(spec):
        if key.endswith("ReplicaSpecs") or key == "replicaSpecs":
            spec |= _workers(spec.pop(key), document.where)
    pod = spec.get("template")
    is_pod = pod and isinstance(pod.data, dict) and "containers" in fields(pod, "spec")
    return Workload(document, kind, name, spec, pod, tuple(of_the_job)) if pod and is_pod else None


def _workers(by_role: Value, where: str) -> dict[str, Value]:
    """The template and number of the Pods that work, in a Kubeflow kind with several roles."""
    roles = [role for role in map(fields, fields(by_role).values()) if "template" in role]
    workers = [r for r in roles if asks_for_gpus(fields(r["template"]).get("spec"))] or roles
    if not workers:
        return {}
    count = sum(r["replicas"].whole(0, limits.TASKS) if "replicas" in r else 1 for r in workers)
    return {"template": workers[-1]["template"], "nodes": Value(str(count), where)}


def _read_workload(reading: Reading, workload: Workload, documents: Sequence[Value]) -> PodReader:
    """Read the chosen workload: its kind, settings, Pod and metadata."""
    top = fields(workload.document)
    where = top.get("kind", workload.document).where
    if workload.name.strip():
        reading.set("name", top["metadata"].where, name=workload.name)
    if text_of(top, "apiVersion") in _OLD_VERSIONS:
        version = top["apiVersion"]
        reading.warn(version.where, f"today's servers refuse {version.data}; it is read as apps/v1")
    if workload.kind in _SERVICES:
        label = f"keeping the {workload.kind} running (gpulane deploy does that)"
        reading.keep("", where, label=label)
    elif workload.kind not in ("Pod", "Job", "CronJob"):
        message = f"a {brief(workload.kind)} needs its own operator to run"
        reading.obstruct(where, message, "Apply it with kubectl.")
    is_indexed = text_of(workload.settings, "completionMode") == "Indexed"
    spec = fields(workload.pod).get("spec", workload.pod)
    pod = PodReader(reading, spec, documents, is_indexed=is_indexed)
    _read_settings(reading, workload, pod.main_name)
    if is_indexed:
        reading.set("array", reading.places.get("array", where), array=reading.job.tasks)
        reading.note(indices=(range(reading.job.tasks),))
    pod.read()
    _read_pod_metadata(reading, workload, pod.main_name)
    _read_job_metadata(reading, workload)
    if workload.kind == "Job" and _relies_on_its_name(workload, documents):
        reading.keep(_of_the_job("metadata", "name", workload.name), where, "name")
    return pod


def _relies_on_its_name(job: Workload, documents: Sequence[Value]) -> bool:
    """Whether the Job's Pods are found by its name: as hosts in a subdomain, or by a selector."""
    if not text_of(fields(job.document, "metadata"), "name"):
        return False
    spec = fields(job.pod, "spec")
    others = [each for each in documents if each is not job.document]
    text = json.dumps([each.plain() for each in (*spec.values(), *others)])
    selector = rf'job-name"(: |[^{{}}]*\[[^]]*)"{re.escape(job.name)}"'
    return "subdomain" in spec or bool(re.search(selector, text))


def _read_pod_metadata(reading: Reading, workload: Workload, main_name: str) -> None:
    """Keep the Pod's metadata, without what a server added to it."""
    has_own_selector = _has_own_selector(workload)
    for name, value in fields(workload.pod, "metadata").items():
        content = typed(value)
        if name in ("labels", "annotations") and isinstance(content, dict):
            given = fields(value).items()
            content = {k: v.text() for k, v in given if has_own_selector or k not in _OF_THE_SERVER}
            if _APP_ARMOR + main_name in content:
                content[_APP_ARMOR + "main"] = content.pop(_APP_ARMOR + main_name)
        if name not in ("name", "generateName", "namespace", *_OF_THE_SERVER):
            fragment = _fragment(metadata={name: content})
            reading.keep(fragment, value.where, label=name, is_bookkeeping=True)


def _read_job_metadata(reading: Reading, workload: Workload) -> None:
    """Keep the workload's namespace, finalizers, labels and annotations for the Job."""
    metadata = fields(workload.document, "metadata")
    if namespace := metadata.get("namespace"):
        fragment = _of_the_job("metadata", "namespace", namespace.text())
        reading.keep(fragment, namespace.where, label=f"namespace: {namespace.text()}")
    if workload.kind == "Pod":
        return
    if finalizers := metadata.get("finalizers"):
        fragment = _of_the_job("metadata", "finalizers", typed(finalizers))
        reading.keep(fragment, finalizers.where, label="finalizers", is_bookkeeping=True)
    if workload.kind == "CronJob":
        metadata = fields(workload.document, "spec", "jobTemplate", "metadata")
    for name in ("labels", "annotations"):
        for key, value in fields(metadata.get(name)).items():
            # One with a prefix speaks to a controller, such as a queueing system.
            is_heeded = "/" in key and not key.startswith("app.kubernetes.io/")
            label = f"the {workload.kind}'s {name[:-1]} {key}"
            if key not in _OF_THE_SERVER:
                fragment = _of_the_job("metadata", name, {key: value.text()})
                reading.keep(fragment, value.where, label=label, is_bookkeeping=not is_heeded)


def _has_own_selector(workload: Workload) -> bool:
    flag = workload.settings.get("manualSelector")
    return bool(flag and flag.flag())


def _fragment(**content: object) -> str:
    """A `native` entry: part of a Pod template, or its extra keys `job` and `objects`."""
    return json.dumps(content, ensure_ascii=False)


def _of_the_job(section: str, name: str, value: object) -> str:
    """A `native` entry that sets one field of the Job."""
    return _fragment(job={section: {name: value}})


def _read_settings(reading: Reading, workload: Workload, main_name: str) -> None:
    """Read the fields beside the Pod's template: tasks, nodes, time and retries."""
    settings = dict(workload.settings)
    parallelism = settings.pop("parallelism", None)
    completions = settings.pop("completions", None)
    if given := completions or settings.pop("replicas", None) or parallelism:
        tasks = given.whole(0, limits.TASKS)
        if not tasks:
            reading.obstruct(given.where, "this workload asks for no Pods", "Ask for 1 or more.")
        reading.set_columns({}, tasks, given.where)
        at_once = parallelism.whole(0, 2**31) if parallelism else 1
        if completions and 0 < at_once < tasks:
            reading.set("max_parallel", (parallelism or given).where, max_parallel=at_once)
        if workload.of_the_job:
            fragment = _of_the_job("spec", "parallelism", at_once)
            reading.keep(fragment, given.where, "max_parallel", unless=_OTHER_TASKS)
    if nodes := settings.pop("nodes", None):
        reading.set("nodes", nodes.where, nodes=max(nodes.whole(0, limits.TASKS), 1))
    if deadline := settings.pop("activeDeadlineSeconds", None):
        reading.set("time", deadline.where, time_s=deadline.whole(1, 2**40))
        fragment = _of_the_job("spec", "activeDeadlineSeconds", reading.job.time_s)
        reading.keep(fragment, deadline.where, "time", unless=("grace", "resume"))
        if reading.job.tasks > 1:
            label = "one deadline for all tasks (each gets it)"
            reading.keep(fragment, deadline.where, label=label, unless=("time", "grace", "resume"))
    for name in ("backoffLimit", "backoffLimitPerIndex"):
        if limit := settings.pop(name, None):
            retries = limit.whole(0, 2**31)
            reading.set("retries", limit.where, retries=min(retries, limits.RETRIES))
            fragment = _of_the_job("spec", name, retries)
            reading.keep(fragment, limit.where, "retries", unless=_OTHER_TASKS)
    _keep_settings(reading, workload, settings, main_name)


def _keep_settings(
    reading: Reading, workload: Workload, settings: dict[str, Value], main_name: str
) -> None:
    """Keep the settings that no key holds, where a Job can have them."""
    for name, value in settings.items():
        if name not in _NOT_ABOUT_THE_RUN or (name == "selector" and _has_own_selector(workload)):
            content = typed(value)
            if name == "podFailurePolicy":
                rules = listed(fields(value).get("rules"))
                content = {"rules": [_rule(rule, main_name) for rule in rules]}
            # Kubernetes allows no other under the failure policy that every Job of ours has.
            is_barred = name == "podReplacementPolicy" and content != "Failed"
            can_stay = name in workload.of_the_job and not is_barred
            fragment = _of_the_job("spec", name, content) if can_stay else ""
            reading.keep(fragment, value.where, label=name)


def _rule(rule: Value, main_name: str) -> object:
    """A rule of a failure policy, for containers as they are named in our Pods."""
    test = fields(rule, "onExitCodes")
    if not (given := test.get("containerName")):
        return typed(rule)
    test["containerName"] = Value(container_name(given.text(), main_name), given.where)
    return typed(Value(fields(rule) | {"onExitCodes": Value(test, rule.where)}, rule.where))
