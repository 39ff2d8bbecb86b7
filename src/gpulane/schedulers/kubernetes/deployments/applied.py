"""Find the objects that gpulane applied. The server notes who wrote each field."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gpulane.errors import Refused, Unreachable
from gpulane.schedulers.kubernetes import trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.deployments import causes, describing, kinds, ports, rollout
from gpulane.schedulers.kubernetes.deployments.kinds import ObjectKind
from gpulane.schedulers.kubernetes.deployments.reports import AppliedObject, NoSuchObject
from gpulane.schedulers.kubernetes.jobs import labels
from gpulane.schedulers.kubernetes.trouble import Trouble

_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_HEADING = ("apiVersion", "kind", "metadata")
_NEVER_APPLIED = ("Event", "Node", "ControllerRevision")  # and there are many of each
# Leaves out the Pods that controllers make, which are most of a large cluster's objects.
_NOT_FROM_A_CONTROLLER = "!pod-template-hash,!controller-revision-hash,!job-name"


def make_findable(manifest: Manifest) -> None:
    """Give an object that has only a name an annotation. The server notes no writer otherwise."""
    metadata = manifest["metadata"]
    content = [value for key, value in manifest.items() if key not in _HEADING]
    if not any([*content, metadata.get("labels"), metadata.get("annotations")]):
        metadata["annotations"] = {"gpulane/applied": "true"}


def find(cluster: ApiServer, reference: str) -> Manifest:
    """The deployment NAME, or the applied object KIND/NAME."""
    word, name = kinds.split(reference)
    if not word:
        return rollout.find(cluster, name)
    kind = kinds.named(cluster, word)
    if not (found := cluster.find(kind.path(cluster.namespace, name))):
        place = f"the namespace {cluster.namespace}" if kind.is_namespaced else "the cluster"
        raise NoSuchObject(f"there is no {kind.name} '{name}' in {place}")
    if labels.token_of(found):
        fix = "End the job with 'gpulane cancel'."
        raise Refused(f"the {kind.name} {name} belongs to a job", fix=fix)
    if not describing.is_applied(found):
        raise Refused(f"gpulane didn't apply the {kind.name} {name}", fix="Use kubectl for it.")
    return found


def search(cluster: ApiServer, elsewhere: Iterable[str] | None) -> list[AppliedObject]:
    """Look through every kind that the user may list.

    With `elsewhere`, look in all namespaces too, or in these where only that is allowed.
    """
    others = None if elsewhere is None else sorted({*elsewhere} - {cluster.namespace})
    known = [each for each in kinds.discover(cluster) if each.name not in _NEVER_APPLIED]
    with ThreadPoolExecutor(kinds.AT_ONCE) as pool:
        batches = list(pool.map(partial(_of_kind, cluster, others), known))
    found = [each for batch in batches for each in batch]
    return sorted(found, key=lambda each: (each.namespace or "", each.kind, each.name))


def refresh(cluster: ApiServer, objects: Sequence[AppliedObject]) -> list[AppliedObject]:
    """These objects with their present states, without those that have gone."""

    def afresh(known: AppliedObject) -> AppliedObject | None:
        if known.kind not in describing.WITH_STATE:
            return known
        return _read(cluster, kinds.named(cluster, known.kind), known.namespace, known.name)

    with ThreadPoolExecutor(kinds.AT_ONCE) as pool:
        return [each for each in pool.map(afresh, objects) if each]


def trouble_of(cluster: ApiServer, found: Manifest) -> Trouble | None:
    """What is wrong with an object of this namespace, or with its Pods."""
    kind = kinds.name_of(found["apiVersion"], found["kind"])
    if kind == "Service":
        problem = ports.problem_of(cluster, found)
        return Trouble(problem) if problem else None
    if kind not in ("Pod", *rollout.RUN_PODS) or trouble.condition(found, "Complete"):
        return None
    pods, cause_of = rollout.pods_of(cluster, found), partial(causes.of_pod, cluster)
    if kind == "Deployment":
        return rollout.hindrance(cluster, found, pods, cause_of)
    if kind == "CronJob":  # only its latest run counts
        pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])[-1:]
    if cause := next(filter(None, map(cause_of, pods)), None):
        return cause
    if failure := trouble.condition(found, "Failed"):
        return Trouble(f"it has failed: {failure.get('message') or failure.get('reason')}")
    return None if kind == "Pod" else _of_refused_pods(cluster, found)


def _of_refused_pods(cluster: ApiServer, found: Manifest) -> Trouble | None:
    """Why an object may not make a Pod, if its latest event says so."""
    if describing.object_of(found).is_well or found["spec"].get("replicas") == 0:
        return None
    events = trouble.events_of(cluster, found)
    if not events or events[-1].get("reason") != "FailedCreate":
        return None
    return causes.for_a_manifest(trouble.of_creation(events[-1].get("message", "")))


def _of_kind(cluster: ApiServer, others: list[str] | None, kind: ObjectKind) -> list[AppliedObject]:
    """The applied objects of one kind. `others` is as `elsewhere` in `search`."""
    listed = _metadata(cluster, kind, cluster.namespace) or []
    if kind.is_namespaced and others is not None:
        everywhere = _metadata(cluster, kind, None)
        listed += everywhere or []
        for namespace in others if everywhere is None else ():
            listed += _metadata(cluster, kind, namespace) or []
    found = []
    for each in {each["metadata"]["uid"]: each for each in listed}.values():
        metadata = each["metadata"]
        if not describing.is_applied(each):
            continue
        if kind.name not in describing.WITH_STATE:
            named = {"apiVersion": kind.version, "kind": kind.kind}
            found.append(describing.object_of(each | named))
        elif whole := _read(cluster, kind, metadata.get("namespace"), metadata["name"]):
            found.append(whole)
    return found


def _metadata(cluster: ApiServer, kind: ObjectKind, namespace: str | None) -> list[Manifest] | None:
    """The objects of a kind without their contents. None if they can't be listed."""
    selector = f"!{labels.TOKEN}"
    if kind.name == "Pod" and not namespace:
        selector += f",{_NOT_FROM_A_CONTROLLER}"
    try:
        return cluster.items(kind.path(namespace), accept=_METADATA_ONLY, labelSelector=selector)
    except Rejected:
        if (kind.name, namespace) == ("Pod", cluster.namespace):  # so nothing here can be seen
            raise
    except Unreachable:
        if kind.name == kind.kind:  # a custom kind's own server may be down alone
            raise
    return None


def _read(
    cluster: ApiServer, kind: ObjectKind, namespace: str | None, name: str
) -> AppliedObject | None:
    """An applied object with its present state, or None if it has gone."""
    found = cluster.find(kind.path(namespace, name))
    if not found or not describing.is_applied(found):
        return None
    if kind.name == "Service" and namespace != cluster.namespace:
        return describing.object_of(found)  # its check would run a command in others' Pods
    try:
        cause = trouble_of(cluster.in_namespace(namespace or cluster.namespace), found)
    except Rejected:  # the user may not list its Pods
        cause = None
    return describing.object_of(found, cause)
