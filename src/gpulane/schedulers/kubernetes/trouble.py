"""Why a Pod doesn't run, in plain words, and whether waiting can help."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from gpulane.job.reason import Reason, ReasonCode
from gpulane.schedulers.kubernetes import drains, nodes, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.nodes import amount
from gpulane.schedulers.kubernetes.survey import ClusterSurvey

Events = Callable[[], Sequence[Manifest]]

START_ERRORS = ("StartError", "ContainerCannotRun")  # of a container that never ran
AUTOSCALER_PATIENCE_S = 30  # by then an autoscaler has said that it will add a node
_FIRST_GPU_PATIENCE_S = 90  # where no node has a GPU, an autoscaler is likelier
_USUAL_START_S = 10
_PULL_ATTEMPTS, _SET_UP_ATTEMPTS = 3, 7  # each about half a minute
_SET_UP_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_NO_SUCH_IMAGE = re.compile(
    "not found|manifest unknown|denied|unauthorized|forbidden|no match for platform|"
    "no matching manifest|no such host",
    re.IGNORECASE,
)
_NO_VOLUME = re.compile("unbound immediate PersistentVolumeClaims|bound to non-existent pv")
# The scheduler says of these too that preemption can't help, though waiting can.
_PASSING_STATES = re.compile(
    r"were unschedulable|PersistentVolume|pvc\(s\)|pod affinity|allocate all claims|resourceclaim",
    re.IGNORECASE,
)
_AUTOSCALERS_REASONS = ("TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp", "Nominated")
_LASTING_REFUSALS = re.compile(
    "denied|violates PodSecurity|must specify|usage per|is invalid|RuntimeClass|PriorityClass|"
    "security context constraint"
)


class Trouble(Struct, frozen=True):
    """Why a Pod doesn't run, and what the user can do about it."""

    cause: str
    fix: str | None = None
    is_permanent: bool = False  # waiting can't help
    code: ReasonCode = ReasonCode.OTHER

    @property
    def reason(self) -> Reason:
        return Reason(self.code, self.cause)


def events_of(cluster: ApiServer, subject: Manifest) -> list[Manifest]:
    """An object's events, oldest first. A user who may not read them gets none."""
    selector = f"involvedObject.uid={subject['metadata']['uid']}"
    return sorted(cluster.visible("events", fieldSelector=selector), key=time_of)


def time_of(event: Manifest) -> str:
    return event.get("lastTimestamp") or event.get("eventTime") or ""


def seconds(timestamp: str | None) -> float | None:
    """A Kubernetes timestamp as Unix time."""
    return datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp() if timestamp else None


def condition(subject: Manifest, kind: str, status: str = "True") -> Manifest | None:
    """The object's condition of this type, if it has this status."""
    conditions = subject.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def container_statuses(pod: Manifest) -> list[Manifest]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def lacks_a_volume(pod: Manifest) -> bool:
    """Whether the scheduler last found that a claim of the Pod's had no volume."""
    unplaced = condition(pod, "PodScheduled", "False") or {}
    return bool(_NO_VOLUME.search(unplaced.get("message", "")))


def of_claim(events: Sequence[Manifest]) -> Trouble | None:
    """Why a claim has no volume, if its events tell. A warning counts before any later note."""
    told = [event for event in events if event.get("type") == "Warning"] or events
    if not told:
        return None
    cause = f"its claim has no volume yet ({told[-1].get('message', '')})"
    return Trouble(cause, code=ReasonCode.STARTING)


def of_pod_in(
    cluster: ApiServer, pod: Manifest, *, may_grow: bool = False, is_patient: bool = False
) -> Trouble | None:
    """As `of_pod`, with what the cluster itself can tell."""
    events, survey = cache(partial(events_of, cluster, pod)), partial(ClusterSurvey.recent, cluster)
    return of_pod(pod, events, survey, may_grow=may_grow, is_patient=is_patient)


def of_pod(
    pod: Manifest,
    events: Events,
    survey: Callable[[], ClusterSurvey] = ClusterSurvey,
    *,
    may_grow: bool = False,
    is_patient: bool = False,
) -> Trouble | None:
    """Why a Pod's containers aren't running, if something holds them up.

    With `may_grow`, a lack of fitting nodes is not permanent. With `is_patient`, nothing is but an
    image that doesn't exist. `events` and `survey` are called only if needed.
    """
    if unplaced := condition(pod, "PodScheduled", "False"):
        if unplaced.get("reason") == "SchedulingGated":
            gates = " and ".join(each["name"] for each in pod["spec"].get("schedulingGates", ()))
            return Trouble(f"its Pod waits at the gate {gates}", code=ReasonCode.QUEUED)
        message = unplaced.get("message", "")
        return _unscheduled(pod, message, events, survey, may_grow or is_patient)
    found = None
    for status in container_statuses(pod):
        if not found and (waiting := status["state"].get("waiting")):
            found = of_waiting(status, waiting, events)
    if not found and pod.get("status", {}).get("phase") == "Pending" and _age(pod) > _USUAL_START_S:
        found = _unprepared(events())
    if found and is_patient and not _is_about_a_missing_image(found):
        return replace(found, is_permanent=False)
    return found


def _is_about_a_missing_image(found: Trouble) -> bool:
    is_missing = _NO_SUCH_IMAGE.search(found.cause) or "invalid reference" in found.cause
    return "can't be pulled" in found.cause and bool(is_missing)


def of_creation(message: str) -> Trouble:
    """Why a controller was not allowed to make a Pod."""
    message = re.sub(r'^.*?pods "[^"]*" is forbidden: ', "", message)
    if quota := re.search(
        r"exceeded quota: (.*?), requested: (.*?), used: .*, limited: (.*)", message
    ):
        asked, limits = _amounts(quota[2]), _amounts(quota[3])
        if any(amount(asked[name]) > amount(limits[name]) for name in asked.keys() & limits):
            cause = f"it needs {quota[2]}, and the quota {quota[1]} allows {quota[3]} in all"
            fix = "Ask for less, or ask the admin for a larger quota."
            return Trouble(cause, fix, True, ReasonCode.LIMIT)
        cause = f"the quota {quota[1]} is used up: it allows {quota[3]}"
        return Trouble(
            cause, "It starts when other Pods in the namespace end.", code=ReasonCode.LIMIT
        )
    if "failed quota" in message and "must specify" in message:
        fix = "Give --cpus and --memory, and any further limit under 'native'."
        return Trouble(f"a quota refuses its Pod: {message}", fix, True, ReasonCode.LIMIT)
    if _LASTING_REFUSALS.search(message):
        fix = "Change the image or setting that it names, or ask the cluster's admin."
        return Trouble(
            f"an admission policy refuses its Pod: {message}", fix, True, ReasonCode.START_FAILED
        )
    return Trouble(f"its Pod can't be created yet: {message}", code=ReasonCode.QUEUED)


def of_ending(ended: Manifest) -> Trouble | None:
    """What a container's terminated state says beyond its exit code."""
    if ended.get("reason") == "OOMKilled" and ended["exitCode"]:
        fix = "Ask for more with --memory."
        return Trouble("it ran out of memory and was killed", fix, True, ReasonCode.OUT_OF_MEMORY)
    if ended.get("reason") in START_ERRORS:
        fix = "The image must hold the command, and for a job /bin/sh too."
        cause = f"its container can't start: {ended.get('message', '')}"
        return Trouble(cause, fix, True, ReasonCode.START_FAILED)
    return None


def eviction(pod: Manifest) -> str | None:
    """A clause that says so, if the Pod was evicted or preempted."""
    disruption = condition(pod, "DisruptionTarget")
    return f"its Pod was evicted ({disruption.get('reason')})" if disruption else None


def _age(pod: Manifest) -> float:
    return time.time() - (seconds(pod["metadata"]["creationTimestamp"]) or 0)


def _unprepared(events: Sequence[Manifest]) -> Trouble | None:
    """Why the node can't set up a Pod's volume or sandbox, which only its events tell."""
    if not events or events[-1].get("reason") not in _SET_UP_FAILURES:
        return None
    message = events[-1].get("message", "")
    is_missing = re.search(r'(secret|configmap) ".*" not found|no runtime for', message)
    is_permanent = bool(is_missing) and (events[-1].get("count") or 1) >= _SET_UP_ATTEMPTS
    return Trouble(f"its node can't set it up: {message}", None, is_permanent, ReasonCode.STARTING)


def _amounts(text: str) -> dict[str, str]:
    """Read a quota's `name=amount,...`."""
    return dict(re.findall(r"([^=,\s]+)=([^,\s]+)", text))


def of_waiting(status: Manifest, waiting: Manifest, events: Events) -> Trouble | None:
    """Why a container with this status is waiting."""
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if "Image" in reason:
        failures = [e for e in events() if e.get("message", "").startswith("Failed to pull")]
        message = failures[-1]["message"] if failures else message
        is_permanent = (
            reason in ("InvalidImageName", "ErrImageNeverPull")
            or bool(_NO_SUCH_IMAGE.search(message))
            or sum(event.get("count") or 1 for event in failures) >= _PULL_ATTEMPTS
        )
        cause = f"the image {status['image']} can't be pulled: {message}"
        fix = "Check its name and architecture. A private registry needs an image pull secret."
        return Trouble(cause, fix, is_permanent, ReasonCode.STARTING)
    if reason == "CreateContainerConfigError":
        cause = f"its container can't be set up: {message}"
        return Trouble(cause, None, "timed out" not in message, ReasonCode.STARTING)
    if reason == "CrashLoopBackOff":
        ended = status["lastState"].get("terminated", {})
        cause = f"its container keeps ending, last with exit code {ended.get('exitCode')}"
        is_permanent = status["restartCount"] > 1
        return of_ending(ended) or Trouble(
            cause, "See its logs.", is_permanent, ReasonCode.STARTING
        )
    if message:
        return Trouble(f"its container waits: {message}", code=ReasonCode.STARTING)
    return None


def _unscheduled(
    pod: Manifest, message: str, events: Events, survey: Callable[[], ClusterSurvey], may_grow: bool
) -> Trouble:
    """Why the scheduler has given a Pod no node, from its message and any autoscaler's."""
    verdict, _, preemption = message.partition(" preemption: ")
    verdict = re.sub("no new claims to deallocate,|still not schedulable,", "", verdict).strip(" .")
    is_hopeless = (
        bool(re.fullmatch(r".*: \d+ Preemption is not helpful for scheduling\.*", preemption))
        and not _PASSING_STATES.search(verdict)
    ) or "no nodes available" in message
    if not is_hopeless:
        cause, fix = _lack(pod, verdict, is_hopeless=False)
        return Trouble(f"{cause} ({verdict})", fix, code=ReasonCode.QUEUED)
    if answer := _autoscalers_answer(events()):
        return answer
    if passing := _passing_state(pod, verdict, survey()):
        fix = "It starts when that has passed."
        return Trouble(f"{passing} ({verdict})", fix, code=ReasonCode.QUEUED)
    cause, fix = _lack(pod, verdict, is_hopeless=True)
    has_no_gpus = survey().nodes is not None and not survey().offers
    is_first = has_no_gpus and placement.gpu_count(pod["spec"])
    is_permanent = (
        _age(pod) > (_FIRST_GPU_PATIENCE_S if is_first else AUTOSCALER_PATIENCE_S)
        and not (may_grow or survey().may_grow)
        and not _has_unknown_taints(verdict, survey())
        and not any("No preemption victims" in each.get("message", "") for each in events())
    )
    if is_permanent:
        fix += " With --force it waits for such a node."
    elif survey().may_grow:
        fix = f"It starts if an autoscaler adds such a node. Otherwise: {fix}"
    return Trouble(f"{cause} ({verdict})", fix, is_permanent, ReasonCode.NO_HOST)


def _autoscalers_answer(events: Sequence[Manifest]) -> Trouble | None:
    """An autoscaler's last word on a Pod. It tries again after a refusal, so none is final."""
    for event in reversed(events):
        source = event.get("reportingComponent") or event.get("source", {}).get("component") or ""
        reason, said = event.get("reason"), event.get("message", "")
        if reason in ("TriggeredScaleUp", "Nominated"):
            return Trouble(
                f"an autoscaler is adding a node for it: {said}", code=ReasonCode.STARTING
            )
        if reason in _AUTOSCALERS_REASONS or "karpenter" in source:
            fix = "It starts if the autoscaler can add one later. Otherwise ask for other GPUs."
            cause = f"no node fits it, and the autoscaler adds none yet: {said}"
            return Trouble(cause, fix, code=ReasonCode.NO_HOST)
    return None


def _passing_state(pod: Manifest, verdict: str, survey: ClusterSurvey) -> str | None:
    """A clause that says so, if a node that the scheduler turned down may take the Pod later.

    The scheduler only counts such nodes. So its counts are compared with the nodes that are out for
    good, which also shows a verdict that a node's return has outdated.
    """
    if drained := _drained_for(pod["spec"], survey):
        return drained
    if any(map(nodes.is_passing, re.findall(r"untolerated taint \{(.*?)\}", verdict))):
        return "a node has a taint for the time being"
    if survey.nodes is None:
        return None
    tolerations = pod["spec"].get("tolerations") or ()
    open_nodes = [each for each in survey.nodes if not nodes.is_barred_for_good(each, tolerations)]
    tainted = sum(map(int, re.findall(r"(\d+) node\(s\) had untolerated taint", verdict)))
    if tainted > len(survey.nodes) - len(open_nodes):
        taints = (t["key"] for each in open_nodes for t in nodes.barring_taints(each, tolerations))
        return f"a node has {next((f'the taint {key}' for key in taints), 'a taint')} for now"
    asked: Counter[str] = Counter()
    for container in pod["spec"].get("containers", ()):
        asked.update(placement.gpus_of(container))
    for count, resource in re.findall(r"(\d+) Insufficient ([\w./-]*\w)", verdict):
        small = [each for each in open_nodes if nodes.count_of(each, resource) < asked[resource]]
        if resource in asked and (int(count) > len(small) or survey.has_silent_gpus):
            return "a node doesn't offer all its GPUs just now"
    return None


def _drained_for(spec: Manifest, survey: ClusterSurvey) -> str | None:
    """A clause with the reason, if a node that the Pod could use has been taken out of service."""
    for node in survey.nodes or ():
        wanted = (name for each in spec.get("containers", ()) for name in placement.gpus_of(each))
        reason = drains.reasons(node)
        if reason and nodes.admits(node, spec) and all(nodes.count_of(node, n) for n in wanted):
            return f"{node['metadata']['name']} is drained: {reason}"
    return None


def _has_unknown_taints(verdict: str, survey: ClusterSurvey) -> bool:
    """Whether nodes have taints that the scheduler doesn't name, and that the user can't see."""
    return survey.nodes is None and "untolerated taint(s)" in verdict


def _lack(pod: Manifest, verdict: str, *, is_hopeless: bool) -> tuple[str, str]:
    """What the nodes lack, and the fix.

    The scheduler names each node's first failing test. Resources are tested last, so a node that
    lacks only those came nearest.
    """
    if "allocate all claims" in verdict:
        fix = "It starts when other Pods end, if 'gpulane gpus' shows such cards."
        return "no node has the devices free that it claims", fix
    if scarce := re.findall(r"Insufficient ([\w./-]*\w)", verdict):
        count = placement.gpu_count(pod["spec"])
        gpus = "1 GPU" if count == 1 else f"{count} GPUs"
        what = gpus if any(map(placement.is_gpu_resource, scarce)) else f"enough {scarce[0]}"
        if is_hopeless:
            return f"no node has {what} at all", "Ask for less."
        return f"no node has {what} free", "It starts when other Pods end."
    causes = []
    if "node affinity/selector" in verdict:
        causes.append((
            "no node that is open to it matches its affinity: the GPUs, hosts or architecture "
            "that it asks for",
            "Ask for other GPUs, or check that the nodes' labels name their cards.",
        ))  # fmt: skip
    if "untolerated taint" in verdict:
        causes.append((
            "nodes have a taint that it doesn't tolerate",
            "If those nodes are meant for you, add the toleration: for a job, under 'native'.",
        ))  # fmt: skip
    if not causes:
        return "no node takes it yet", "'kubectl describe pod' says more."
    return ", and ".join(cause for cause, _ in causes), " ".join(fix for _, fix in causes)
