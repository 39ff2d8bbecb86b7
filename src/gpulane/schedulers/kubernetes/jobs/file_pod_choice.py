"""Choose the file Pod that keeps a job's files and logs.

A job gets one to itself, with a whole claim, while the namespace has room to spare. Further jobs
share the job store's common one, so that any number of them leave few idle Pods. A job that names
no files takes the common one if that is free, since it may still be running from the last job.
"""

from __future__ import annotations

import hashlib
import os
import socket
from collections import defaultdict
from fractions import Fraction

import msgspec

from gpulane.errors import Refused
from gpulane.schedulers.kubernetes import card_labels, nodes, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.jobs import file_pod, labels
from gpulane.schedulers.kubernetes.jobs.job_manifest import main_container
from gpulane.schedulers.kubernetes.nodes import amount
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from gpulane.targets.contract import Submission

MOST_FILE_PODS = 10  # each takes one of a node's hundred or so places
_SHARE_OF_A_QUOTA = Fraction(1, 4)

Use = dict[str, Fraction]  # of what quotas limit, by their names for it


class NoFilePod(Refused):
    """No file Pod can be had, and nothing has been sent."""

    def __init__(self, message: str, fix: str | None, *, may_be_the_claim: bool = True) -> None:
        super().__init__(message, fix=fix)
        self.may_be_the_claim = may_be_the_claim  # so one without a claim is worth trying


class FilePodChoice(msgspec.Struct, frozen=True):
    """The file Pod that a job is to use, which may or may not exist yet."""

    objects: list[Manifest]  # its manifests
    may_stay: bool = False  # when it holds nothing, for the next job

    @property
    def has_claim(self) -> bool:
        return len(self.objects) > 1


def choose(
    cluster: ApiServer,
    settings: KubernetesSettings,
    submission: Submission,
    tasks: Manifest,
    survey: ClusterSurvey,
    *,
    may_claim: bool,
) -> FilePodChoice:
    """Choose the job's file Pod, or raise NoFilePod. `tasks` is the spec of the job's Pods."""
    run, spec = submission.run, file_pod.pod_spec(settings, tasks, main_container(tasks))
    spec = _admissible(cluster, spec, survey)
    claim = possible_claim(cluster, settings) if may_claim else None
    family = _family(submission, spec, claim)
    shared = f"gpulane-files-{family}"
    pods = cluster.visible("pods", labelSelector=labels.FAMILY)
    pods = [pod for pod in pods if not file_pod.has_ended(pod)]
    staying = [pod["metadata"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    # The file Pods that could stand in for this one.
    kin = [each["name"] for each in staying if each["labels"][labels.FAMILY] == family]
    quotas = cluster.visible("resourcequotas")
    room = _QuotaRoom(quotas, len(staying), len(pods) - len(staying), spec, tasks)
    storage = cluster.find(cluster.path(file_pod.CLAIMS if claim else "pods", shared))
    is_taken = bool(storage and file_pod.holders(storage))
    if (run.job.self_contained or is_taken) and room.is_ample(_use_of_claim(claim)):
        own = f"{labels.stem(run)}-files"
        return FilePodChoice(file_pod.manifests(own, family, spec, claim))
    lack = room.lack(_use_of_claim(None if storage else claim))
    if shared in kin or not lack:
        may_stay = not room.limits(_use_of_claim(claim))
        return FilePodChoice(file_pod.manifests(shared, family, spec, claim), may_stay)
    if kin:
        return FilePodChoice(file_pod.manifests(kin[0], family, spec, claim))
    if claim:
        return choose(cluster, settings, submission, tasks, survey, may_claim=False)
    raise NoFilePod(lack, "Clean jobs that have ended, or ask for a larger quota.")


def _admissible(cluster: ApiServer, spec: Manifest, survey: ClusterSurvey) -> Manifest:
    """The file Pod's spec, which keeps it off GPU nodes as far as the cluster allows.

    It tolerates their taint only if there may be no others. Autopilot refuses that of a Pod
    without a GPU, and most kinds of affinity.
    """
    others = [t for t in spec["tolerations"] if not placement.is_gpu_resource(t.get("key") or "")]
    plain = spec | {"tolerations": others}
    if any(not nodes.barring_taints(node, others) for node in survey.nodes or ()):
        spec = plain
    wish = {"affinity": file_pod.off_gpu_nodes(label)} if (label := _gpu_label(survey)) else {}
    for each in (spec | wish, plain | wish, plain):
        [pod] = file_pod.manifests(f"gpulane-trial-{os.urandom(4).hex()}", "trial", each, None)
        refusal = cluster.objection("pods", pod)
        if not refusal or "exceeded quota" in refusal.message:  # which is checked last
            return each
    return spec | wish


def _gpu_label(survey: ClusterSurvey) -> str | None:
    """A label that only the cluster's GPU nodes have, if one is known."""
    if survey.cloud in card_labels.CLOUD_LABELS:
        return survey.cloud
    is_used = any(card_labels.PRODUCT in nodes.labels_of(node) for node in survey.nodes or ())
    return card_labels.PRODUCT if is_used or survey.nodes is None else None


class _QuotaRoom:
    """What the namespace's quotas leave for one more file Pod, beside `others` of them.

    A further `leaving` are being deleted. `spec` is a file Pod's, and `tasks` a task Pod's.
    """

    def __init__(
        self, quotas: list[Manifest], others: int, leaving: int, spec: Manifest, tasks: Manifest
    ) -> None:
        self._others, self._use, self._task_use = others, _use_of_pod(spec), _use_of_pod(tasks)
        self._limits = []  # the quota, what it limits, the limit, and the use so far
        for quota in quotas:
            if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):
                continue
            for name, hard in quota["spec"].get("hard", {}).items():
                used = amount(quota.get("status", {}).get("used", {}).get(name, 0))
                used -= leaving * self._use.get(name, 0)
                self._limits.append((quota["metadata"]["name"], name, amount(hard), used))

    def limits(self, claim_use: Use) -> bool:
        """Whether any quota counts the file Pod or its claim."""
        return any(name in self._use | claim_use for _, name, _, _ in self._limits)

    def is_ample(self, claim_use: Use) -> bool:
        """Whether there is room to spare, so that a job may have a file Pod to itself."""
        use, count = self._use | claim_use, self._others + 1
        is_modest = all(
            count * use.get(name, 0) <= hard * _SHARE_OF_A_QUOTA
            for _, name, hard, _ in self._limits
        )
        return count <= MOST_FILE_PODS and is_modest and not self.lack(claim_use)

    def lack(self, claim_use: Use) -> str | None:
        """Why there is no room for the file Pod, if so. There must also be room for a task."""
        for quota, name, hard, used in self._limits:
            use = (self._use | claim_use).get(name, 0)
            with_a_task = (self._others + 1) * use + self._task_use.get(name, 0)
            if use and (used + use > hard or (name in self._use and with_a_task > hard)):
                return f"the quota {quota} limits {name}, and has no room for a file Pod"
        return None


def _use_of_pod(spec: Manifest) -> Use:
    """What a Pod with this spec counts against quotas."""
    use: Use = defaultdict(Fraction, {"pods": Fraction(1), "count/pods": Fraction(1)})
    sidecars = [each for each in spec.get("initContainers", ()) if each.get("restartPolicy")]
    for container in (*sidecars, *spec["containers"]):
        resources = container.get("resources") or {}
        limits = resources.get("limits") or {}
        requests = limits | (resources.get("requests") or {})
        for name in ("cpu", "memory"):
            use[name] += amount(requests.get(name, 0))
            use[f"requests.{name}"] = use[name]
            use[f"limits.{name}"] += amount(limits.get(name, 0))
    return dict(use)


def _use_of_claim(claim: Manifest | None) -> Use:
    """What a claim with this spec counts against quotas."""
    if not claim:
        return {}
    counts = dict.fromkeys((file_pod.CLAIMS, f"count/{file_pod.CLAIMS}"), Fraction(1))
    return counts | {"requests.storage": amount(claim["resources"]["requests"]["storage"])}


def possible_claim(cluster: ApiServer, settings: KubernetesSettings) -> Manifest | None:
    """A claim's spec, unless the cluster can't provide one."""
    spec = file_pod.claim_spec(settings)
    if settings.storage_class:
        return None if settings.storage_class == "none" else spec
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec}
    claim["metadata"] = {"generateName": "gpulane-files-"}
    try:  # A trial shows the default class even to one who may not list classes.
        tried = cluster.create(cluster.path(file_pod.CLAIMS), claim, dry_run=True)
    except Rejected:  # A quota may be used up by a claim that the job can share.
        return spec if cluster.visible(file_pod.CLAIMS, labelSelector=labels.FAMILY) else None
    return spec if tried["spec"].get("storageClassName") else None


def _family(submission: Submission, spec: Manifest, claim: Manifest | None) -> str:
    """A hash that file Pods share if they can stand in for each other, in one job store."""
    store = [
        socket.gethostname(),
        os.getuid(),
        os.fsencode(os.path.dirname(submission.folder.path)),
    ]
    traits = [store, spec["containers"], spec.get("securityContext"), claim]
    return hashlib.sha256(msgspec.json.encode(traits, order="sorted")).hexdigest()[:10]
