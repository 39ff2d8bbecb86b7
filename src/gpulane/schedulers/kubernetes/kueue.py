"""Kueue: what it must be told of a Job, and why it holds one back."""

from __future__ import annotations

from gpulane.job.reason import ReasonCode
from gpulane.schedulers.kubernetes import trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.trouble import Trouble

GROUP = "kueue.x-k8s.io"
QUEUE = f"{GROUP}/queue-name"
_LEAST_PODS = f"{GROUP}/job-min-parallelism"
_ELASTIC = f"{GROUP}/elastic-job"
_FIXES = {
    "insufficient unused quota": "It starts when other jobs leave room in the queue's quota.",
    "insufficient quota": "Ask for less, or for fewer tasks at once with --max-parallel.",
    "LocalQueue": "'kubectl get localqueues' lists the namespace's queues.",
}


def allow_fewer_pods(job: Manifest) -> None:
    """Let Kueue admit the Job with as many Pods at once as fit. By default it wants all or none."""
    given = job["metadata"].get("annotations") or {}
    if job["spec"]["parallelism"] > 1 and _ELASTIC not in given:
        job["metadata"]["annotations"] = {_LEAST_PODS: "1"} | given


def why_suspended(cluster: ApiServer, job: Manifest) -> Trouble:
    """Why a suspended Job waits, in Kueue's own words where it has some."""
    queue = (job["metadata"].get("labels") or {}).get(QUEUE)
    if GROUP not in cluster.groups:
        return Trouble("its Job is suspended, by a queue or by hand", code=ReasonCode.SUSPENDED)
    if not (said := _last_word(cluster, job)):
        cause = f"it waits in Kueue's queue {queue}" if queue else "its Job is suspended"
        return Trouble(cause, "'kubectl describe workloads' says more.", code=ReasonCode.SUSPENDED)
    fix = next((fix for sign, fix in _FIXES.items() if sign in said), None)
    place = f" in the queue {queue}" if queue else ""
    return Trouble(f"Kueue holds it{place}: {said}", fix, code=ReasonCode.SUSPENDED)


def _last_word(cluster: ApiServer, job: Manifest) -> str | None:
    """What the Job's Workload says or, to a user who may not read that, its last event."""
    uid = job["metadata"]["uid"]
    if workloads := cluster.visible("workloads", labelSelector=f"{GROUP}/job-uid={uid}"):
        return _hindrance(workloads[-1])
    start = f"job-{job['metadata']['name']}-"
    events = cluster.visible("events", fieldSelector="involvedObject.kind=Workload")
    own = [each for each in events if each["involvedObject"]["name"].startswith(start)]
    return max(own, key=trouble.time_of).get("message") if own else None


def _hindrance(workload: Manifest) -> str | None:
    unmet = [
        trouble.condition(workload, "Evicted"),
        trouble.condition(workload, "QuotaReserved", "False"),
    ]
    said = [each.get("message", "") for each in unmet if each]
    if not said:
        for check in workload.get("status", {}).get("admissionChecks") or ():
            if check["state"] != "Ready":
                state = check.get("message") or check["state"]
                said.append(f"the admission check {check['name']} says: {state}")
    return "; ".join(dict.fromkeys(filter(None, said))) or None
