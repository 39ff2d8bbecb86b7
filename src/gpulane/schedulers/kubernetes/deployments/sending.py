"""Check objects against the cluster, and apply them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpulane.errors import GpulaneError, Refused
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job
from gpulane.schedulers.kubernetes import gpu_choice, placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.deployments import describing, replacing
from gpulane.schedulers.kubernetes.deployments.manifests import Draft
from gpulane.schedulers.kubernetes.deployments.reports import Deployed, Replacement
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey

_FORBIDDEN, _INVALID = 403, 422
_DUMP = re.compile(r"Invalid value: [\w.]*\{.{150,}?\}: ")


def gpu_resource(cluster: ApiServer, settings: KubernetesSettings, count: int, force: bool) -> str:
    """The name under which the cluster offers this many GPUs on one node."""
    job, survey = Job(gpus=GpuRequest(count=count)), ClusterSurvey.of(cluster)
    choice = gpu_choice.choose(job, survey, settings.gpu_resource, force=force)
    if choice.is_claim:
        raise Refused(
            "this cluster gives GPUs only through claims, which these settings can't make",
            fix="Deploy YAML with a Deployment and its ResourceClaimTemplate.",
        )
    return choice.resource


def place(cluster: ApiServer, settings: KubernetesSettings, spec: Manifest, force: bool) -> None:
    """Add to a Pod's spec what its GPUs need, and refuse what no node can ever run."""
    survey = ClusterSurvey.of(cluster)
    known = None if force or survey.may_grow else survey.nodes
    placement.place(spec, known, settings.runtime_class, is_in_a_cloud=bool(survey.cloud))
    for container in placement.containers_of(spec):
        placement.hide_gpus(container)
        for resource, count in placement.gpus_of(container).items():
            gpu_choice.choose(Job(gpus=GpuRequest(count=count)), survey, resource, force=force)


def try_out(
    cluster: ApiServer, drafts: Sequence[Draft], replace: bool | str
) -> tuple[Replacement, ...]:
    """Have the server check each object, so that a refusal leaves nothing behind.

    Gives what they would replace.
    """
    coming = {d.manifest["metadata"]["name"] for d in drafts if d.manifest["kind"] == "Namespace"}
    replaced = []
    for draft in drafts:
        before = None
        try:
            before = _existing(cluster, draft.manifest, is_needed=replace is not True)
            if before or draft.manifest["metadata"].get("namespace") not in coming:
                after = cluster.apply(draft.manifest, dry_run=True)
                if before:
                    replaced.append(replacing.replacement(before, after))
        except Rejected as error:
            if _lacks_only_a_coming_account(error, drafts):
                continue
            error.where = draft.where
            if before and error.code == _INVALID:
                error.message = f"the {draft.title} exists, and {without_dump(error.message)}"
                error.fix = "Correct that, choose another name, or delete the old one first."
            raise
    return tuple(replaced)


def in_use(replaced: Sequence[Replacement]) -> str:
    """Say that these objects exist."""
    titles = ", ".join(each.object for each in replaced)
    return (
        f"the {titles} exists already" if len(replaced) == 1 else f"these exist already: {titles}"
    )


def apply_all(cluster: ApiServer, drafts: Sequence[Draft]) -> list[Manifest]:
    """Apply each in turn. An error names those that were applied before it."""
    stored: list[Manifest] = []
    for draft in drafts:
        try:
            stored.append(cluster.apply(draft.manifest))
        except GpulaneError as error:
            if done := ", ".join(each.title for each in drafts[: len(stored)]):
                error.where = draft.where
                error.fix = f"{error.fix or ''} These were applied before it: {done}.".strip()
            raise
    return stored


def report(
    drafts: Sequence[Draft], replaced: Sequence[Replacement], stored: Sequence[Manifest]
) -> Deployed:
    """What was sent. `stored` has the server's answer to each draft, and is empty in a dry run."""
    pairs = zip(drafts, stored, strict=False)
    return Deployed(
        manifest="---\n".join(draft.text for draft in drafts),
        objects=tuple(draft.title for draft in drafts),
        notices=tuple(dict.fromkeys(notice for draft in drafts for notice in draft.notices)),
        deployments=tuple(describing.deployment_of(found) for d, found in pairs if d.is_deployment),
        replaced=tuple(replaced),
        applied=tuple(map(describing.object_of, stored)),
    )


def without_dump(refusal: str) -> str:
    """A refusal without the copy of a whole spec that the server puts in or after it."""
    return _DUMP.sub("", refusal.partition("\n")[0])


def _lacks_only_a_coming_account(refusal: Rejected, drafts: Sequence[Draft]) -> bool:
    """Whether a Pod was refused for want of a ServiceAccount that is to be applied with it."""
    lacking = re.search(r'serviceaccount "(.*?)" not found', refusal.message)
    return bool(lacking and f"ServiceAccount {lacking[1]}" in (each.title for each in drafts))


def _existing(cluster: ApiServer, manifest: Manifest, *, is_needed: bool) -> Manifest | None:
    """The object that this one would replace. A user may have the right to write, not to read."""
    try:
        return cluster.find(cluster.path_of(manifest))
    except Rejected as error:
        if is_needed or error.code != _FORBIDDEN:
            raise
    return None
