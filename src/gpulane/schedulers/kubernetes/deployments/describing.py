"""Turn the server's objects into reports."""

from __future__ import annotations

from gpulane.schedulers.kubernetes import placement, trouble
from gpulane.schedulers.kubernetes.connection import FIELD_MANAGER, Manifest
from gpulane.schedulers.kubernetes.deployments import causes, kinds, rollout
from gpulane.schedulers.kubernetes.deployments.reports import (
    AppliedObject,
    Deployment,
    DeploymentPod,
    PodContainer,
    Service,
)
from gpulane.schedulers.kubernetes.jobs import labels
from gpulane.schedulers.kubernetes.trouble import Trouble

WITH_STATE = ("Pod", "Service", "PersistentVolumeClaim", *rollout.RUN_PODS)
_JOURNAL = "gpulane-journal"  # the ConfigMap of `gpulane cluster`
_WHY_KEPT = {
    "Namespace": "deleting it would delete all that is in it, whoever made that",
    "CustomResourceDefinition": "deleting it would delete every object of its kind",
}


def is_applied(found: Manifest) -> bool:
    """Whether gpulane applied this object for a user, rather than for a job or a set-up."""
    metadata = found["metadata"]
    own_labels = {labels.TOKEN, labels.FAMILY} & (metadata.get("labels") or {}).keys()
    if own_labels or metadata["name"] == _JOURNAL:
        return False
    writers = [(each["manager"], each["operation"]) for each in metadata.get("managedFields", ())]
    return (FIELD_MANAGER, "Apply") in writers


def main_container(spec: Manifest) -> Manifest:
    """A Pod's first container with GPUs, or else its first."""
    main: Manifest = max(spec["containers"], key=lambda each: bool(placement.gpus_of(each)))
    return main


def deployment_of(found: Manifest, hindrance: Trouble | None = None) -> Deployment:
    status, pod = found.get("status", {}), found["spec"]["template"]["spec"]
    return Deployment(
        name=found["metadata"]["name"],
        namespace=found["metadata"]["namespace"],
        desired=found["spec"]["replicas"],
        current=status.get("replicas", 0),
        ready=status.get("readyReplicas", 0),
        available=status.get("availableReplicas", 0),
        updated=status.get("updatedReplicas", 0),
        is_complete=rollout.is_complete(found),
        gpus=placement.gpu_count(pod),
        images=tuple(container["image"] for container in pod["containers"]),
        ports=tuple(p["containerPort"] for c in pod["containers"] for p in c.get("ports", ())),
        created=trouble.seconds(found["metadata"].get("creationTimestamp")),
        reason=hindrance.cause if hindrance else None,
        fix=hindrance.fix if hindrance else None,
        uid=found["metadata"]["uid"],
        is_applied=is_applied(found),
    )


def pod_of(pod: Manifest, cause: causes.PodTrouble | None = None) -> DeploymentPod:
    statuses = {status["name"]: status for status in trouble.container_statuses(pod)}
    containers = []
    for container in placement.containers_of(pod["spec"]):
        status = statuses.get(container["name"], {})
        state, has_ended = status.get("state", {}), "terminated" in status.get("lastState", {})
        has_started = "running" in state or "terminated" in state
        containers.append(
            PodContainer(
                name=container["name"],
                is_init=container not in pod["spec"]["containers"],
                is_main=container is main_container(pod["spec"]),
                is_running="running" in state,
                has_log=has_started or has_ended,
                has_previous_log="running" in state and has_ended,
                is_at_fault=cause is not None and cause.container == container["name"],
            )
        )
    return DeploymentPod(
        name=pod["metadata"]["name"],
        state=_state_of(pod),
        is_ready=bool(trouble.condition(pod, "Ready")),
        restarts=sum(status["restartCount"] for status in statuses.values()),
        host=pod["spec"].get("nodeName"),
        address=pod["status"].get("podIP"),
        created=trouble.seconds(pod["metadata"].get("creationTimestamp")),
        gpus=placement.gpu_count(pod["spec"]),
        containers=tuple(containers),
        reason=cause.cause if cause else None,
        fix=cause.fix if cause else None,
    )


def service_of(service: Manifest, problem: str | None = None) -> Service:
    spec = service["spec"]
    outside, *_ = service.get("status", {}).get("loadBalancer", {}).get("ingress") or [{}]
    return Service(
        name=service["metadata"]["name"],
        type=spec["type"],
        address=spec.get("clusterIP"),
        external_address=outside.get("ip") or outside.get("hostname"),
        ports=tuple(
            ":".join(str(port[key]) for key in ("port", "nodePort") if key in port)
            for port in spec.get("ports", ())
        ),
        problem=problem,
    )


def object_of(found: Manifest, cause: Trouble | None = None) -> AppliedObject:
    """An object of any kind. One that is not WITH_STATE needs only its kind and metadata."""
    kind, metadata = kinds.name_of(found["apiVersion"], found["kind"]), found["metadata"]
    state, is_well = _condition_of(kind, found)
    if "deletionTimestamp" in metadata:
        state, is_well = "Terminating", None
    gpus = 0
    if kind == "Pod":
        gpus = placement.gpu_count(found["spec"])
    elif kind in rollout.RUN_PODS:
        maker = found["spec"].get("jobTemplate", found)
        gpus = placement.gpu_count(maker["spec"]["template"]["spec"])
    return AppliedObject(
        kind=kind,
        name=metadata["name"],
        namespace=metadata.get("namespace"),
        uid=metadata["uid"],
        created=trouble.seconds(metadata.get("creationTimestamp")),
        state=state,
        is_well=False if cause else is_well,
        gpus=gpus,
        reason=cause.cause if cause else None,
        fix=cause.fix if cause else None,
        is_applied=is_applied(found),
        why_kept=_WHY_KEPT.get(kind),
    )


def _condition_of(kind: str, found: Manifest) -> tuple[str | None, bool | None]:
    """An object's state in a few words, and whether that is good."""
    status = found.get("status") or {}
    if kind == "Pod":
        is_well = trouble.condition(found, "Ready") or status["phase"] == "Succeeded"
        return _state_of(found), True if is_well else None
    if kind == "Service":
        service = service_of(found)
        words = [service.type, service.address, service.external_address]
        ports = f", port {', '.join(service.ports)}" if service.ports else ""
        return " ".join(filter(None, words)) + ports, None
    if kind == "PersistentVolumeClaim":
        return status.get("phase"), True if status.get("phase") == "Bound" else None
    if kind == "Job":
        if trouble.condition(found, "Failed"):
            return "Failed", False
        if trouble.condition(found, "Complete"):
            return "Complete", True
        return f"{status.get('active', 0)} active", None
    if kind == "CronJob":
        active = f"{len(status.get('active', ()))} active"
        return f"Suspended, {active}" if found["spec"].get("suspend") else active, None
    if kind in rollout.RUN_PODS:
        ready = status.get("readyReplicas", status.get("numberReady", 0))
        desired = found["spec"].get("replicas", status.get("desiredNumberScheduled", 0))
        return f"{ready} of {desired} ready", True if ready >= desired > 0 else None
    return None, None


def _state_of(pod: Manifest) -> str:
    """One word for a Pod: that of its first container that neither runs nor has done its part."""
    status = pod["status"]
    if "deletionTimestamp" in pod["metadata"]:
        return "Terminating"
    if status.get("reason"):
        return str(status["reason"])
    for each in trouble.container_statuses(pod):
        waiting, ended = each["state"].get("waiting"), each["state"].get("terminated")
        if waiting and waiting.get("reason"):
            return str(waiting["reason"])
        if ended and not causes.has_done_its_part(pod, each):
            return str(ended.get("reason") or "Error")
    return str(status["phase"])
