"""Find a Deployment's Pods, and follow it until they are all available."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable, Sequence

from msgspec import structs

from gpulane.backoff import Backoff
from gpulane.errors import did_you_mean
from gpulane.schedulers.kubernetes import trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.deployments import causes
from gpulane.schedulers.kubernetes.deployments.reports import NoSuchObject
from gpulane.schedulers.kubernetes.trouble import Trouble
from gpulane.schedulers.kubernetes.watch import ChangeSignal, watching

CauseOf = Callable[[Manifest], Trouble | None]

EACH_SECOND = Backoff(1, 1)
RUN_PODS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "CronJob")
_REVISION = "deployment.kubernetes.io/revision"
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


def find(cluster: ApiServer, name: str) -> Manifest:
    """The Deployment NAME or Deployment/NAME. Raises NoSuchObject if there is none."""
    name = re.sub(r"(?i)^deployments?/", "", name)
    if name and (found := cluster.find(cluster.path("deployments", name))):
        return found
    names = [each["metadata"]["name"] for each in cluster.items(cluster.path("deployments"))]
    raise NoSuchObject(
        f"there is no deployment '{name}' in the namespace {cluster.namespace}",
        fix=did_you_mean(name, names) if names else None,
    )


def selector(subject: Manifest) -> str:
    """A label selector that an object's Pods match, as a query spells it."""
    if "jobTemplate" in subject["spec"]:  # a CronJob; the items of a list name no kind
        return "job-name"
    given = subject["spec"]["selector"]
    tests = [f"{key}={value}" for key, value in given.get("matchLabels", {}).items()]
    for test in given.get("matchExpressions", ()):
        values = ",".join(test.get("values", ()))
        tests.append(_OPERATORS[test["operator"]].format(test["key"], values))
    return ",".join(tests)


def pods_of(cluster: ApiServer, subject: Manifest) -> list[Manifest]:
    """The Pods that a Deployment or any other object runs. A Pod's is itself."""
    if subject["kind"] == "Pod":
        return [subject]
    if subject["kind"] not in RUN_PODS or not subject["apiVersion"].startswith(("apps/", "batch/")):
        return []
    pods = cluster.items(cluster.path("pods"), labelSelector=selector(subject))
    if subject["kind"] == "Deployment":
        return own(subject, pods)
    owners = {subject["metadata"]["name"]}
    if subject["kind"] == "CronJob":
        owners = {
            job["metadata"]["name"] for job in cluster.visible("jobs") if _owner(job) in owners
        }
    return [pod for pod in pods if _owner(pod) in owners]


def own(deployment: Manifest, pods: Sequence[Manifest]) -> list[Manifest]:
    """Its Pods among these. They belong to ReplicaSets that are named NAME-HASH."""
    name = deployment["metadata"]["name"]
    return [pod for pod in pods if _owner(pod).rpartition("-")[0] == name]


def is_complete(deployment: Manifest) -> bool:
    """Whether every desired replica is updated and available, and no other is left."""
    status, desired = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = (status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas"))
    return _is_observed(deployment) and all(count == desired for count in counts)


def hindrance(
    cluster: ApiServer, deployment: Manifest, pods: Sequence[Manifest], cause_of: CauseOf
) -> Trouble | None:
    """What is wrong with the newest revision. Older ones are ignored, as it may mend them."""
    if "deletionTimestamp" in deployment["metadata"]:
        return Trouble("it is being deleted")
    if not _is_observed(deployment):
        return None
    # An evicted Pod stays for long after it has been replaced, so it counts last.
    living = [pod for pod in pods if pod["status"]["phase"] != "Failed"]
    if is_complete(deployment):  # as it is for a moment after each crash
        return _gravest(map(cause_of, living))
    pods = [*living, *(pod for pod in pods if pod not in living)]
    revision = deployment["metadata"].get("annotations", {}).get(_REVISION)
    found: list[Trouble | None] = []
    for each in cluster.items(cluster.path("replicasets"), labelSelector=selector(deployment)):
        metadata = each["metadata"]
        is_newest = metadata.get("annotations", {}).get(_REVISION) == revision
        if not is_newest or _owner(each) != deployment["metadata"]["name"]:
            continue
        if failure := trouble.condition(each, "ReplicaFailure"):
            found.append(causes.for_a_manifest(trouble.of_creation(failure.get("message", ""))))
        found += [cause_of(pod) for pod in pods if _owner(pod) == metadata["name"]]
    if deployment["spec"].get("paused"):
        found.append(Trouble("its updates are paused", "Remove 'paused' from its manifest."))
    gravest = _gravest(found)
    if (
        gravest
        and re.match(r"no node has \d+ GPUs? free", gravest.cause)
        and _keeps_old_pods(deployment)
    ):
        fix = "Its old Pods keep their GPUs until then. Set maxUnavailable to 1 in the manifest."
        return structs.replace(gravest, fix=f"{gravest.fix} {fix}")
    return gravest


def follow(cluster: ApiServer, name: str) -> Generator[tuple[Manifest, list[Manifest]], None, None]:
    """The Deployment and its Pods, on each change and at least every second."""
    first = find(cluster, name)
    changed, labels, name = ChangeSignal(), selector(first), first["metadata"]["name"]
    with (
        watching(cluster, "deployments", changed, fieldSelector=f"metadata.name={name}") as watch,
        watching(cluster, "pods", changed, labelSelector=labels) as pods,
    ):
        for _ in EACH_SECOND.tries(sleep=changed.await_next):
            [deployment] = watch.items() or [find(cluster, name)]
            yield deployment, own(deployment, pods.items())


def _keeps_old_pods(deployment: Manifest) -> bool:
    """Whether an update is under way that may stop no old Pod before a new one is available."""
    spec, status = deployment["spec"], deployment["status"]
    rolling = spec["strategy"].get("rollingUpdate")
    if not rolling or status.get("updatedReplicas", 0) >= status.get("replicas", 0):
        return False
    allowed = str(rolling["maxUnavailable"])
    return int(allowed[:-1]) * int(spec["replicas"]) < 100 if "%" in allowed else allowed == "0"


def _is_observed(deployment: Manifest) -> bool:
    """Whether the controller has seen the Deployment's latest spec."""
    observed: int = deployment.get("status", {}).get("observedGeneration", 0)
    return observed >= int(deployment["metadata"]["generation"])


def _owner(subject: Manifest) -> str:
    """The name of the object that made this one."""
    owners = subject["metadata"].get("ownerReferences")
    return str(owners[0]["name"]) if owners else ""


def _gravest(found: Iterable[Trouble | None]) -> Trouble | None:
    return max(filter(None, found), key=lambda each: each.is_permanent, default=None)
