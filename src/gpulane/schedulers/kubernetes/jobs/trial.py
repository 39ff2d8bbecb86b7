"""Try a cluster out for a target, by access reviews and dry runs. Nothing is created."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.job.model import Job
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import kueue
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.jobs import (
    file_pod_choice,
    job_manifest,
    native,
    steering,
    submission,
)
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from gpulane.targets.contract import SiteAdvice

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_RIGHTS = {  # by API group and resource
    ("batch", "jobs"): "create list watch delete",
    ("", "pods"): "create list watch delete",
    ("", "pods/log"): "get",
    ("", "pods/exec"): "get",  # a WebSocket starts as a GET
    ("", "secrets"): "create delete",
}
_UNPRIVILEGED: Manifest = {
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
    "containers": [
        {
            "name": "main",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
    ],
}


def try_out(cluster: ApiServer, settings: KubernetesSettings, defaults: Job) -> list[SiteAdvice]:
    """What the cluster needs that the target's settings and the `defaults` for its jobs lack."""
    if denied := list(_denied_rights(cluster)):
        finding = (
            f"in the namespace {cluster.namespace} you may not {', '.join(denied)}. Give one of "
            "your own with --namespace, or ask the admin for the role 'edit' there"
        )
        return [SiteAdvice(finding)]
    survey = ClusterSurvey.of(cluster)
    job = replace(defaults, command="true")
    advice = [*_of_a_trial_job(cluster, settings, survey, job), *_of_queues(cluster, settings, job)]
    if survey.nodes is None and not (survey.devices or survey.cloud or settings.gpu_resource):
        advice += _of_unseen_gpus(cluster, survey)
    if not settings.storage_class and not file_pod_choice.possible_claim(cluster, settings):
        finding = "no volume claim can be had by default, so a job's files last only as long as its"
        advice.append(SiteAdvice(f"{finding} file Pod. Name a class with --storage-class"))
    return advice


def _denied_rights(cluster: ApiServer) -> Iterator[str]:
    for (group, name), verbs in _RIGHTS.items():
        resource, _, part = name.partition("/")
        place = {"namespace": cluster.namespace, "group": group, "resource": resource}
        asked = {verb: place | {"subresource": part, "verb": verb} for verb in verbs.split()}
        if denied := [verb for verb, right in asked.items() if _is_denied(cluster, right)]:
            yield f"{' or '.join(denied)} {name}"


def _is_denied(cluster: ApiServer, right: Manifest) -> bool:
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
    try:
        answer = cluster.call("POST", _REVIEWS, review | {"spec": {"resourceAttributes": right}})
    except Rejected:  # The dry runs will tell.
        return False
    return not answer["status"]["allowed"]


def _of_a_trial_job(
    cluster: ApiServer, settings: KubernetesSettings, survey: ClusterSurvey, job: Job
) -> Iterator[SiteAdvice]:
    """What the server objects to in a job. After each known objection it is tried with the fix."""
    met = set()
    while True:
        run = Run(id="0", token="trial", job=job)
        try:
            steered = submission.steered(cluster, run, settings, survey, force=False)
        except Refused as error:
            yield SiteAdvice(f"a job with these defaults is refused: {error.message}")
            return
        manifest = job_manifest.job_manifest(run, settings, steered, has_depot=False)
        objection = submission.objection(cluster, manifest)
        if claim := steering.claim_template(run, steered):
            objection = objection or cluster.objection("resourceclaimtemplates", claim)
        if not objection or _is_passing(objection.message):
            yield from map(SiteAdvice, steered.gpus.warnings if steered.gpus else ())
            return
        said = re.sub(r'^Kubernetes refused: (pods "[^"]*" is forbidden: )?', "", objection.message)
        flags, job = _remedy(said, job)
        if flags in met:
            flags = ()
        yield SiteAdvice(f"the cluster refuses a trial job: {said}", flags)
        if not flags:
            return
        met.add(flags)


def _is_passing(objection: str) -> bool:
    """Whether a quota is only used up, or a new namespace is yet to get its service account."""
    is_used_up = "exceeded quota" in objection and not re.search(r"limited: \S*=0\b", objection)
    return is_used_up or 'serviceaccount "default" not found' in objection


def _remedy(objection: str, job: Job) -> tuple[tuple[str, ...], Job]:
    """The flags that meet an objection, and the job with them. No flags if none are known."""
    words, spec = [], None
    if "failed quota" in objection:
        if re.search(r"\bcpu\b", objection) and not job.cpus:
            words.append("cpus=1")
            job = replace(job, cpus=1)
        if re.search(r"\bmemory\b", objection) and not job.memory_mib:
            words.append("memory=4GB")
            job = replace(job, memory_mib=4096)
        if "limits.cpu" in objection:
            limits = {"limits": {"cpu": max(job.cpus or 1, 4)}}
            spec = {"containers": [{"name": "main", "resources": limits}]}
    elif "violates PodSecurity" in objection:
        spec = _UNPRIVILEGED
    if spec:
        line = json.dumps({"spec": spec})
        words.append(f"native.kubernetes={line}")
        lines = (*job.native.get("kubernetes", ()), line)
        job = replace(job, native=job.native | {"kubernetes": lines})
    return tuple(part for word in words for part in ("--default", word)), job


def _of_queues(cluster: ApiServer, settings: KubernetesSettings, job: Job) -> Iterator[SiteAdvice]:
    """Which of Kueue's queues to name, where the namespace has some and none is the default."""
    if kueue.GROUP not in cluster.groups:
        return
    queues = [each["metadata"]["name"] for each in cluster.visible("localqueues")]
    named = (native.extras(job).metadata.get("labels") or {}).get(kueue.QUEUE) or settings.queue
    if queues and (named or "default") not in queues:
        problem = f"has no queue {named}" if named else "runs jobs through Kueue"
        finding = f"the namespace {cluster.namespace} {problem}. Its queues: {', '.join(queues)}"
        yield SiteAdvice(finding, ("--queue", queues[0]))


def _of_unseen_gpus(cluster: ApiServer, survey: ClusterSurvey) -> list[SiteAdvice]:
    """For a user who can't see nodes: the GPUs' name, where the namespace's quotas show another."""
    limits = (quota["spec"].get("hard", {}) for quota in cluster.visible("resourcequotas"))
    names = [name for hard in limits for name, most in hard.items() if str(most) != "0"]
    pattern = r"requests\.(nvidia\.com/.+)|(gpu\..+)\.deviceclass\.resource\.k8s\.io/devices"
    found = [m[1] or m[2] for name in names if (m := re.fullmatch(pattern, name))]
    if not found or "nvidia.com/gpu" in found or survey.offers_only_claims:
        return []
    finding = f"you may not list nodes, and the namespace's quotas count GPUs as {', '.join(found)}"
    return [SiteAdvice(finding, ("--gpu-resource", found[0]))]
