"""What is wrong with a Pod that should keep running, and in which of its containers."""

from __future__ import annotations

import re
import time
from functools import cache, partial

from msgspec import structs

from gpulane.schedulers.kubernetes import placement, trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.deployments import ports
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from gpulane.schedulers.kubernetes.trouble import Events, Trouble

# A restarted container has recovered once it has run twice as long as before, within these limits.
_LEAST_STEADY_S, _MOST_STEADY_S = 60, 600
_SEE_LOG = "See its log."
_EXIT_ADVICE = {
    0: "Its command must keep running, in the foreground.",
    126: "That code means that its command can't be run. See its log.",
    127: "That code means that its command was not found. See its log.",
    132: "That code means an illegal instruction: it was built for another CPU. See its log.",
    134: "That code means that it aborted. See its log.",
    137: "That code means that it was killed, often for want of memory. See its log.",
    139: "That code means a segmentation fault. See its log.",
}
_NAMED_KINDS = {
    kind.lower(): kind
    for kind in ("Secret", "ConfigMap", "PersistentVolumeClaim", "ServiceAccount")
}
# Advice for a job, which names a job's flags, and the same for a manifest.
_JOB_ADVICE = {
    "Give --cpus and --memory, and any further limit under 'native'.": (
        "Give each container those resources in the manifest."
    ),
    ": for a job, under 'native'.": " to the manifest.",
}


class PodTrouble(Trouble, frozen=True):
    """What is wrong with a Pod, with the container that it is about, if it is about one."""

    container: str | None = None


def of_pod(cluster: ApiServer, pod: Manifest, *, may_grow: bool = True) -> PodTrouble | None:
    """The first thing that is wrong. With `may_grow`, a lack of fitting nodes is not permanent."""
    status = pod["status"]
    if "deletionTimestamp" in pod["metadata"] or status["phase"] == "Succeeded":
        return None
    if status["phase"] == "Failed" and status.get("message"):  # as after an eviction
        return PodTrouble(f"its node gave the Pod up: {status['message']}")
    events = cache(partial(trouble.events_of, cluster, pod))
    statuses = trouble.container_statuses(pod)
    # A container that is down is often why another isn't ready, so it goes first.
    for each in sorted(statuses, key=lambda each: "running" in each["state"]):
        if found := _of_container(cluster, pod, each, events):
            return PodTrouble(**structs.asdict(found), container=each["name"])
    survey = partial(ClusterSurvey.recent, cluster)
    found = trouble.of_pod(pod, events, survey, may_grow=may_grow)
    return PodTrouble(**structs.asdict(for_a_manifest(found))) if found else None


def for_a_manifest(found: Trouble) -> Trouble:
    """The same trouble, with advice that names none of a job's flags."""
    fix = _manifest_advice(found.cause) or found.fix or ""
    for old, new in _JOB_ADVICE.items():
        fix = fix.replace(old, new)
    return structs.replace(found, fix=fix or None)


def has_done_its_part(pod: Manifest, status: Manifest) -> bool:
    """Whether a container has ended as it was meant to."""
    ended, spec = status["state"].get("terminated"), _spec_of(pod, status)
    if ended and pod["status"]["phase"] == "Succeeded":
        return True
    if not ended or ended["exitCode"] or spec.get("restartPolicy") == "Always":
        return False
    return spec not in pod["spec"]["containers"] or pod["spec"]["restartPolicy"] != "Always"


def _of_container(
    cluster: ApiServer, pod: Manifest, status: Manifest, events: Events
) -> Trouble | None:
    state, spec = status["state"], _spec_of(pod, status)
    role = "container" if spec in pod["spec"]["containers"] else "init container"
    title = f"the {role} {status['name']}"
    waiting = state.get("waiting")
    if waiting and waiting.get("reason") != "CrashLoopBackOff":
        if not (found := trouble.of_waiting(status, waiting, events)):
            return None
        cause = found.cause.replace("its container", title, 1)
        return for_a_manifest(structs.replace(found, cause=cause))
    if has_done_its_part(pod, status):
        return None
    ended = state.get("terminated") or status["lastState"].get("terminated")
    if ended and not _has_recovered(status, ended):
        return _of_ending(title, spec, status, ended, events)
    if not ended and status["restartCount"] and not _has_recovered(status, {}):
        return Trouble(f"{title} was restarted", _SEE_LOG)  # its node no longer knows why
    if "running" in state and not status["ready"]:
        return _of_probe(cluster, pod, title, spec, events)
    return None


def _has_recovered(status: Manifest, ended: Manifest) -> bool:
    """Whether a container that once ended has run for long enough since."""
    if not (running := status["state"].get("running")):
        return False
    began, finished = (trouble.seconds(ended.get(key)) or 0 for key in ("startedAt", "finishedAt"))
    steady_s = min(max(_LEAST_STEADY_S, 2 * (finished - began)), _MOST_STEADY_S)
    return time.time() - (trouble.seconds(running.get("startedAt")) or 0) > steady_s


def _of_ending(
    title: str, spec: Manifest, status: Manifest, ended: Manifest, events: Events
) -> Trouble:
    """Why a container ended. Waiting can't help once it has done so again and again."""
    code, restarts = ended["exitCode"], status["restartCount"]
    is_down = "running" not in status["state"]
    is_backing_off = is_down and (restarts > 0 or "waiting" in status["state"])
    if ended.get("reason") == "OOMKilled":
        limit = (spec.get("resources") or {}).get("limits", {}).get("memory")
        cause = f"{title} ran out of memory and was killed"
        fix = f"Raise its limit of {limit}" if limit else "Request more memory for it"
        return Trouble(cause, f"{fix} in the manifest.", is_backing_off)
    if ended.get("reason") in trouble.START_ERRORS:
        said = ended.get("message", "").rpartition("container process: ")[2]
        cause = f"{title} can't start: {said.removesuffix(': unknown')}"
        return Trouble(cause, "Check its command, which the image must hold.", is_backing_off)
    is_permanent = is_down and restarts > 1
    if _messages(events, "FailedPostStartHook", spec):
        cause = f"{title} is stopped because its postStart hook fails"
        return Trouble(cause, "Correct that hook in the manifest.", is_permanent)
    for message in _messages(events, "Killing", spec):
        if probe := re.search(r"failed (liveness|startup) probe", message):
            said = _messages(events, "Unhealthy", spec, probe[1].capitalize()) or [message]
            fix = "Check the probe's port and path, and give a slow start more time."
            cause = f"{title} is restarted because its probe fails: {said[-1]}"
            return Trouble(cause, fix, is_permanent)
    if is_down and restarts:
        cause = f"{title} keeps ending, last with exit code {code}"
    else:
        cause = f"{title} ended with exit code {code}" + ("" if is_down else " and was restarted")
    return Trouble(cause, _EXIT_ADVICE.get(code, _SEE_LOG), is_permanent)


def _of_probe(
    cluster: ApiServer, pod: Manifest, title: str, spec: Manifest, events: Events
) -> Trouble | None:
    """Why a container that runs is not ready. It may only be slow to start."""
    if not (failures := _messages(events, "Unhealthy", spec)):
        return None
    if refused := re.search(r":(\d+): connect: connection refused", failures[-1]):
        port = int(refused[1])
        open_ports = ports.listening(cluster, pod, {port})
        if open_ports and open_ports.get(port):  # since that probe
            return None
        cause = f"{title} is not ready: {ports.closed(port, open_ports)}"
        fix = "If it isn't still starting, give the port that its program opens, on 0.0.0.0."
        return Trouble(cause, fix)
    return Trouble(f"{title} is not ready: {failures[-1].strip(': ')}", _SEE_LOG)


def _messages(events: Events, reason: str, spec: Manifest, start: str = "") -> list[str]:
    """What a container's events of one reason say, oldest first."""
    return [
        each.get("message", "").strip()
        for each in events()
        if each.get("reason") == reason
        and each["involvedObject"].get("fieldPath", "").endswith(f"{{{spec['name']}}}")
        and each.get("message", "").startswith(start)
    ]


def _manifest_advice(cause: str) -> str | None:
    """The fix for a cause that lies in what the manifest names or demands."""
    if missing := re.search(rf'({"|".join(_NAMED_KINDS)}) "(.*?)" not found', cause):
        kind = _NAMED_KINDS[missing[1]]
        return f"Create the {kind} {missing[2]} in this namespace, or correct the manifest."
    if missing := re.search(r"couldn't find key (\S+) in (Secret|ConfigMap)", cause):
        return f"Add {missing[1]} to that {missing[2]}, or correct the manifest."
    if "has runAsNonRoot" in cause:
        return "Give it a runAsUser other than 0 in the manifest."
    return None


def _spec_of(pod: Manifest, status: Manifest) -> Manifest:
    containers = placement.containers_of(pod["spec"])
    return next(each for each in containers if each["name"] == status["name"])
