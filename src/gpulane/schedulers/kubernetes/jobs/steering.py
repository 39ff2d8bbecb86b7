"""Give a task's Pod its GPUs, and steer it to nodes that fit. A manifest's own terms stay."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from gpulane.config.value import Value
from gpulane.job.model import Job
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import card_labels, devices, gpu_choice, placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.format.claims import Claims
from gpulane.schedulers.kubernetes.gpu_choice import GpuChoice
from gpulane.schedulers.kubernetes.jobs import labels, native
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey

_CLAIM = "gpulane-gpus"


class Steering(Struct, frozen=True, kw_only=True):
    """How a job's Pods get their GPUs on one cluster."""

    survey: ClusterSurvey
    force: bool = False
    gpus: GpuChoice | None = None  # None where the user's own terms ask for them
    count: int = 0  # for the task's container


def decide(
    job: Job, settings: KubernetesSettings, survey: ClusterSurvey, *, force: bool
) -> Steering:
    """Choose how to ask for the job's GPUs. Raises Refused if no node can ever run it."""
    extras = native.extras(job)
    if is_left_as_written(job) or (_gpu_claims(job) and not job.as_written):
        return Steering(survey=survey, force=force)
    count = job.gpus.count
    if job.as_written and count:  # A manifest's count is that of all its containers.
        helpers = [each for each in extras.pod.get("containers", ()) if each is not extras.main]
        count = max(count - placement.gpu_count({"containers": helpers}), 1)
    given = (*placement.gpus_of(extras.main), extras.gpu_resource, settings.gpu_resource)
    asked = replace(job, gpus=replace(job.gpus, count=count))
    choice = gpu_choice.choose(asked, survey, next(filter(None, given), None), force=force)
    return Steering(survey=survey, force=force, gpus=choice, count=count)


def is_left_as_written(job: Job) -> bool:
    """Whether the job is a manifest's, and no flag has changed its GPUs."""
    return job.as_written is not None and not job.hand_over


def sharing_nodes(job: Job, steering: Steering) -> list[str]:
    """The nodes on which the job's GPUs would be time-sliced cards. `*` stands for any node."""
    if not job.gpus.count:
        return []
    choice = steering.gpus
    resources = [choice.resource] if choice else [*placement.gpus_of(native.extras(job).main)]
    if any(resource.endswith(placement.SHARED) for resource in resources):
        return ["*"]
    offers = (offer for offer in steering.survey.offers if offer.resource in resources)
    return [offer.host.host for offer in offers if offer.host.host and offer.shares > 1]


def steer(
    run: Run, spec: Manifest, main: Manifest, settings: KubernetesSettings, steering: Steering
) -> None:
    """Complete a Pod's spec, once `native` has had its say in it."""
    job, survey = run.job, steering.survey
    if job.as_written and job.hand_over:
        _drop_claims(spec, main, _gpu_claims(job))
    if steering.gpus and steering.count:
        _ask(run, spec, main, steering.gpus, steering.count)
    if job.hand_over and job.gpus.count:
        placement.tolerate(spec, placement.GPU, *placement.gpus_of(main))
    if settings.runtime_class and job.gpus.count:
        spec.setdefault("runtimeClassName", settings.runtime_class)
    if not job.as_written:
        known = None if steering.force or survey.may_grow else survey.nodes
        is_in_a_cloud = bool(survey.cloud) or card_labels.GKE in (spec.get("nodeSelector") or ())
        placement.place(spec, known, settings.runtime_class, is_in_a_cloud=is_in_a_cloud)
    if job.hosts:
        placement.require(spec, placement.named_nodes(_node_names(job, survey)))
    for container in placement.containers_of(spec):
        if job.hand_over if container is main else not job.as_written:
            placement.hide_gpus(container)


def claim_template(run: Run, steering: Steering) -> Manifest | None:
    """The round's ResourceClaimTemplate, if its Pods claim their GPUs."""
    choice = steering.gpus
    if not (choice and choice.is_claim and steering.count):
        return None
    version = steering.survey.groups.get(devices.GROUP, f"{devices.GROUP}/v1")
    metadata = {"name": labels.round_name(run), "labels": labels.own_labels(run)}
    return devices.claim_template(
        version, metadata, choice.resource, steering.count, choice.selectors
    )


def _ask(run: Run, spec: Manifest, main: Manifest, choice: GpuChoice, count: int) -> None:
    """Have the task's container ask for its GPUs, on the nodes that have such."""
    resources = main["resources"] = main.get("resources") or {}
    if choice.is_claim:
        source = {"name": _CLAIM, "resourceClaimTemplateName": labels.round_name(run)}
        spec["resourceClaims"] = [*spec.get("resourceClaims", ()), source]
        resources["claims"] = [*placement.claims_of(main), {"name": _CLAIM}]
    elif not placement.gpus_of(main):
        resources["limits"] = {choice.resource: count} | (resources.get("limits") or {})
    given = spec.get("nodeSelector") or {}
    if choice.node_selector and given.keys().isdisjoint(choice.node_selector):
        spec["nodeSelector"] = given | choice.node_selector
    elif choice.node_selector:
        tests = ([placement.label_test(k, "In", v)] for k, v in choice.node_selector.items())
        placement.require(spec, placement.all_of([*tests]))
    if choice.nodes:
        placement.require(spec, choice.nodes)


def names_one_card(job: Job, steering: Steering) -> Steering:
    """The same steering by a node selector for one card, which is the only way on Autopilot."""
    assert steering.gpus
    selector = gpu_choice.one_cloud_card(job, steering.survey)
    if not selector:
        return steering
    card = selector.get(card_labels.GKE)
    warning = f"this cluster must be told one kind of card, so the job asks for {card}"
    choice = replace(steering.gpus, nodes=[], node_selector=selector, warnings=(warning,))
    return replace(steering, gpus=choice)


def _gpu_claims(job: Job) -> set[str]:
    """The names of the claims for GPUs that `native` gives the task's container."""
    extras = native.extras(job)
    if not placement.claims_of(extras.main):
        return set()
    objects = [Value.of(draft.manifest, "native") for draft in extras.objects]
    claims = Claims(Value.of(extras.pod, "native"), objects)
    return {name for name, _ in claims.of_container(Value.of(extras.main, "native"))}


def _drop_claims(spec: Manifest, main: Manifest, names: set[str]) -> None:
    """Take these claims from the task's container, and from the Pod unless another uses them."""
    if not names:
        return
    main["resources"]["claims"] = [c for c in placement.claims_of(main) if c["name"] not in names]
    used = {c["name"] for each in placement.containers_of(spec) for c in placement.claims_of(each)}
    spec["resourceClaims"] = [c for c in spec["resourceClaims"] if c["name"] not in names - used]


def _node_names(job: Job, survey: ClusterSurvey) -> list[str]:
    """The job's hosts, and the full names of the known nodes that have those as short names."""
    names = (node["metadata"]["name"] for node in survey.nodes or ())
    in_full = [name for name in names if name.partition(".")[0] in job.hosts]
    return [*dict.fromkeys([*job.hosts, *in_full])]
