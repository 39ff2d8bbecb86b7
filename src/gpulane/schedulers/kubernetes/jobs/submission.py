"""Plan a round, and send it. The Job goes last, so that no GPU waits for anything else."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath

import msgspec

from gpulane.errors import GpulaneError, Refused, Unreachable
from gpulane.job.model import Job
from gpulane.launch.command import own_settings, python_defaults
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import card_labels, devices
from gpulane.schedulers.kubernetes.connection import Address, ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.deployments.secret_values import WITHHELD
from gpulane.schedulers.kubernetes.format.write import manifest_text
from gpulane.schedulers.kubernetes.jobs import (
    disks,
    file_pod_choice,
    job_manifest,
    labels,
    native,
    steering,
)
from gpulane.schedulers.kubernetes.jobs.depot import Depot
from gpulane.schedulers.kubernetes.jobs.file_pod import NoNode, needs_file_pod
from gpulane.schedulers.kubernetes.jobs.file_pod_choice import FilePodChoice, NoFilePod
from gpulane.schedulers.kubernetes.jobs.job_manifest import has_launcher
from gpulane.schedulers.kubernetes.jobs.steering import Steering
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from gpulane.store.folder import JobFolder
from gpulane.targets.contract import Receipt, Request, Submission

_SECRET_BYTES = 1_000_000  # of the 1 MiB that a Secret holds
_HANDLE = "cluster.json"
_TEMPLATES = "resourceclaimtemplates"
_OWN_COMMAND = (
    "the image runs its own command, with no launcher: what it writes outside its mounts goes with "
    "its Pod, as does a log that gpulane hasn't read by then. Its errors are part of its output, "
    "its GPUs go unchecked and unrecorded, and its time limit includes pulling the image"
)
_LATE_TTL = f"{native.TTL} is set once gpulane has read the results, as no file Pod keeps them"
_NO_CLAIM = (
    "the job's files have no volume claim, so they are lost if its file Pod goes before a command "
    "has seen the job end"
)


class KubernetesHandle(msgspec.Struct, frozen=True, kw_only=True):
    """What is stored to find a job again. Its objects are found by their labels."""

    cluster: Address
    force: bool = False  # it waits even for a node that the cluster doesn't have
    has_depot: bool


class KubernetesRequest(Request, frozen=True, kw_only=True):
    """The parts of a request in the form in which they are sent. `files` spells out each one."""

    job: Manifest
    claim_template: Manifest | None
    file_pod: FilePodChoice | None
    scripts: dict[str, str]  # for the Secret, by name


class Fallback(msgspec.Struct, frozen=True):
    """What a job without files has turned out to have to do without, and why."""

    cause: str
    fix: str | None
    has_file_pod: bool  # if so, only the claim is given up


def plan_round(
    settings: KubernetesSettings,
    submission: Submission,
    depot: Depot,
    fallback: Fallback | None = None,
) -> KubernetesRequest:
    """Build the request for the depot's namespace, or raise Refused. It changes nothing."""
    cluster, run, job = depot.cluster, submission.run, submission.run.job
    extras = native.extras(job)
    steered_by = steered(cluster, run, settings, ClusterSurvey.of(cluster), force=submission.force)
    choice, warnings = _choose_file_pod(settings, submission, depot, steered_by, fallback)
    if steered_by.gpus and not fallback:
        warnings += steered_by.gpus.warnings
    has_depot = choice is not None
    if native.TTL in extras.spec and not has_depot:
        warnings.append(_LATE_TTL)
    manifest = job_manifest.job_manifest(run, settings, steered_by, has_depot=has_depot)
    main = job_manifest.main_container(manifest["spec"]["template"]["spec"])
    _require_claims(cluster, job)
    _require_free_name(cluster, run)
    scripts = job_manifest.scripts(run, steered_by, has_depot=has_depot)
    if has_depot and run.has_remote_workdir and not _lies_on_a_volume(job.workdir, main):
        loss = f"the job runs in place, so what it writes in {job.workdir} goes with its Pod"
        if job.resume:
            raise Refused(
                f"Kubernetes can't honour 'resume': {loss}",
                fix="Leave workdir out, or put it on a volume claim with 'mounts'.",
            )
        warnings.append(loss)
    files = {
        "job.yaml": manifest_text(manifest),
        "secret.yaml": _secret_preview(submission, scripts, has_depot),
    }
    if claim_template := steering.claim_template(run, steered_by):
        files["claim.yaml"] = manifest_text(claim_template)
    if extras.objects:
        files["objects.yaml"] = "---\n".join(draft.text for draft in extras.objects)
    if choice:
        files["files.yaml"] = "---\n".join(map(manifest_text, choice.objects))
    return KubernetesRequest(
        files=files | scripts,
        warnings=tuple(warnings),
        job=manifest,
        claim_template=claim_template,
        file_pod=choice,
        scripts=scripts,
    )


def steered(
    cluster: ApiServer,
    run: Run,
    settings: KubernetesSettings,
    survey: ClusterSurvey,
    *,
    force: bool,
) -> Steering:
    """How the round's Pods get their GPUs, in a form that the cluster admits."""
    found = steering.decide(run.job, settings, survey, force=force)
    may_be_on_gke = survey.cloud == card_labels.GKE or survey.nodes is None
    if may_be_on_gke and found.count:  # Only a refusal tells Autopilot apart.
        refusal = objection(
            cluster, job_manifest.job_manifest(run, settings, found, has_depot=True)
        )
        if refusal and card_labels.GKE in refusal.message:
            return steering.names_one_card(run.job, found)
    return found


def objection(cluster: ApiServer, job: Manifest) -> Rejected | None:
    """Why the server would refuse this Job or its Pods, if it would."""
    template = job["spec"]["template"]
    metadata = template["metadata"] | {"generateName": f"{job['metadata']['name']}-"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return cluster.objection("jobs", job) or cluster.objection("pods", pod)


def _choose_file_pod(
    settings: KubernetesSettings,
    submission: Submission,
    depot: Depot,
    steered_by: Steering,
    fallback: Fallback | None,
) -> tuple[FilePodChoice | None, list[str]]:
    """The job's file Pod, if it gets one, and warnings of what the job may lose."""
    run, job = submission.run, submission.run.job
    if not has_launcher(run):
        return None, [_OWN_COMMAND]
    if run.interactive:
        return None, []
    if run.again and depot.state.round and depot.exists():
        return FilePodChoice(depot.objects, depot.state.may_stay), []
    if settings.keep_logs == "never" and not job.self_contained:
        return None, [_without_file_pod(run, "the target's keep_logs is never")]
    if fallback and not fallback.has_file_pod:
        return None, [_failing_file_pod(run, fallback.cause, fallback.fix)]
    manifest = job_manifest.job_manifest(run, settings, steered_by, has_depot=True)
    tasks = manifest["spec"]["template"]["spec"]
    try:
        choice = file_pod_choice.choose(
            depot.cluster, settings, submission, tasks, steered_by.survey, may_claim=not fallback
        )
    except NoFilePod as error:
        if job.self_contained or settings.keep_logs == "always":
            raise
        return None, [_failing_file_pod(run, error.message, error.fix)]
    if choice.has_claim:
        return choice, []
    return choice, [f"{_NO_CLAIM}, since {fallback.cause}" if fallback else _NO_CLAIM]


def _failing_file_pod(run: Run, cause: str, fix: str | None) -> str:
    """The warning for a job whose file Pod can't be had. Refuses one that could lose files."""
    if needs_file_pod(run) and not run.job.resume:
        raise Refused(
            f"what the job writes can't be kept, since {cause}",
            fix=f"{fix or ''} To run it and keep no files, add --discard ./ or set the "
            "target's keep_logs to never.".lstrip(),
        )
    return _without_file_pod(run, cause)


def _without_file_pod(run: Run, cause: str) -> str:
    """The warning for a job that gets no file Pod. Refuses one that is to resume."""
    if run.job.resume:
        raise Refused(
            "Kubernetes can't honour 'resume' without a file Pod, which takes a task's folder to "
            f"its next Pod. The job has none, since {cause}",
            fix="Use a target whose keep_logs is auto or always, with room for one more Pod.",
        )
    loss = (
        "what a task writes outside its mounts goes with its Pod, as does a log that gpulane "
        "hasn't read by then"
    )
    if run.job.pack > 1:
        loss += ", and an evicted or suspended pack fails"
    return f"{loss}. The job has no file Pod, since {cause}"


def _require_claims(cluster: ApiServer, job: Job) -> None:
    """Refuse a job that mounts a volume claim that doesn't exist."""
    for claim in filter(None, map(job_manifest.claim_of, job.mounts)):
        if not cluster.find(cluster.path("persistentvolumeclaims", claim)):
            raise Refused(
                f"'mounts' names the volume claim '{claim}', which {cluster.namespace} lacks",
                fix="Give a claim's name, or an absolute path on the node.",
            )


def _require_free_name(cluster: ApiServer, run: Run) -> None:
    """Refuse a manifest that keeps its name while another Job has that, as kubectl would."""
    name = labels.job_name(run)
    found = run.job.is_written("name") and cluster.find(cluster.path("jobs", name))
    if found and labels.token_of(found) != run.token:
        remove = "gpulane clean" if labels.is_managed(found) else f"kubectl delete job {name}"
        raise Refused(
            f"{cluster.namespace} has a Job named {name} already, and this one must keep that "
            "name, since its Pods are found by it",
            fix=f"Once that has ended, remove it with '{remove}'.",
        )


def _lies_on_a_volume(folder: str, main: Manifest) -> bool:
    mounts = (mount["mountPath"] for mount in main.get("volumeMounts", ()))
    return any(PurePosixPath(folder).is_relative_to(mount) for mount in mounts)


def send_round(submission: Submission, request: KubernetesRequest, depot: Depot) -> Receipt:
    """Create the round's objects. After a refusal, they are withdrawn again."""
    cluster, run, folder, choice = (
        depot.cluster,
        submission.run,
        submission.folder,
        request.file_pod,
    )
    handle = KubernetesHandle(
        cluster=cluster.address, force=submission.force, has_depot=bool(choice)
    )
    folder.write(_HANDLE, msgspec.json.encode(handle))
    content = _secret_content(submission, request)
    try:
        if run.again:  # A killed `retry` may have left these, and a Job may have the same name.
            for resource in ("jobs", "secrets", _TEMPLATES):
                _delete_own(cluster, resource, run)
        _apply_objects(cluster, run, request.job)
        if choice:
            content["depot"] = _open_depot(depot, choice, "inputs.tar" in content)
        if request.claim_template:
            cluster.create(cluster.path(_TEMPLATES), request.claim_template)
        encoded = {name: base64.b64encode(data).decode() for name, data in content.items()}
        cluster.create(cluster.path("secrets"), _secret(run, data=encoded))
        created = cluster.create(cluster.path("jobs"), request.job)
        if "backoffLimitPerIndex" not in created["spec"]:  # failed tasks would run again
            _delete_own(cluster, "jobs", run)
            raise Refused("this cluster is too old: jobs need Kubernetes 1.29 or newer")
    except Refused:
        with suppress(Unreachable, Refused):
            _withdraw(handle, depot)
        raise
    return _adopt(cluster, run, created, handle)


def redirect(depot: Depot, address: str) -> None:
    """Tell the tasks of their file Pod's new address. That takes a minute or so to reach them."""
    directions = base64.b64encode(depot.directions(address)).decode()
    secret = depot.cluster.path("secrets", labels.round_name(depot.run))
    depot.cluster.patch(secret, {"data": {"depot": directions}})
    depot.note(address=address)


def last_handle(folder: JobFolder) -> KubernetesHandle | None:
    """The handle of the last round that a client began to send, if one did."""
    with suppress(FileNotFoundError):
        return msgspec.json.decode(folder.read(_HANDLE), type=KubernetesHandle)
    return None


def recover_round(handle: KubernetesHandle, depot: Depot) -> Receipt | None:
    """Adopt a round whose client died while sending it, or else withdraw what was sent."""
    cluster, run = depot.cluster, depot.run
    found = _find_own(cluster, "jobs", run)
    if found and labels.round_of(found)[1] != run.round:  # an earlier round's, of the same name
        found = None
    if found and _find_own(cluster, "secrets", run):
        return _adopt(cluster, run, found, handle)
    if found:  # It arrived after an earlier look had cleared its way, and can't start.
        _delete_own(cluster, "jobs", run)
    _withdraw(handle, depot)
    return None


def _find_own(cluster: ApiServer, resource: str, run: Run) -> Manifest | None:
    """The round's Job, Secret or template for claims, unless another's has that name."""
    name = labels.job_name(run) if resource == "jobs" else labels.round_name(run)
    found = None
    if resource != _TEMPLATES:
        found = cluster.find(cluster.path(resource, name))
    elif devices.GROUP in cluster.groups:
        found = next(iter(cluster.visible(resource, fieldSelector=f"metadata.name={name}")), None)
    return found if found and labels.token_of(found) == run.token else None


def _delete_own(cluster: ApiServer, resource: str, run: Run) -> None:
    if found := _find_own(cluster, resource, run):
        cluster.delete_as_seen(cluster.path(resource, found["metadata"]["name"]), found)


def _apply_objects(cluster: ApiServer, run: Run, job: Manifest) -> None:
    """Apply the job's own further objects.

    They stay for good, so they and the Job are tried first, unless their namespace is yet to come.
    """
    objects = [draft.manifest for draft in native.extras(run.job).objects]
    if objects and all(each["kind"] != "Namespace" for each in objects):
        cluster.create(cluster.path("jobs"), job, dry_run=True)
        for each in objects:
            cluster.apply(each, dry_run=True)
    for each in objects:
        cluster.apply(each)


def _open_depot(depot: Depot, choice: FilePodChoice, are_inputs_in_secret: bool) -> bytes:
    """Make the depot ready with all that the tasks need. Gives the line that tells them of it."""
    run, folder = depot.run, depot.folder
    if not depot.state.round:  # One of release 0.1 can't serve today's Pods.
        disks.settle(depot, 0, may_stay=False)
    wanted = {"inputs": run.has_inputs and not are_inputs_in_secret, "data": run.has_data}
    archives = {name: folder.file(f"{name}.tar") for name in wanted if wanted[name]}
    with depot.alone():
        try:
            depot.open(choice.objects, may_stay=choice.may_stay)
        except Refused as error:
            is_claims_fault = not isinstance(error, NoNode)
            raise NoFilePod(error.message, error.fix, may_be_the_claim=is_claims_fault) from error
        disks.supply(depot, archives)
        depot.note(archives=tuple(archives))
    return depot.directions(depot.state.address)


def _adopt(cluster: ApiServer, run: Run, created: Manifest, handle: KubernetesHandle) -> Receipt:
    """Make the Job the owner of its Secret and its template for claims, and give the receipt.

    If that change fails, they stay until `clean`.
    """
    name, uid = created["metadata"]["name"], created["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    has_claims = "resourceClaims" in created["spec"]["template"]["spec"]
    for resource in ("secrets", _TEMPLATES) if has_claims else ("secrets",):
        with suppress(GpulaneError):
            path = cluster.path(resource, labels.round_name(run))
            cluster.patch(path, {"metadata": {"ownerReferences": [owner]}})
    return Receipt(native_id=f"{cluster.namespace}/{name}", handle=handle)


def _withdraw(handle: KubernetesHandle, depot: Depot) -> None:
    """Remove what was made for a round that has no Job. Earlier rounds' files are kept."""
    cluster, run = depot.cluster, depot.run
    for resource in ("secrets", _TEMPLATES):
        with suppress(Rejected):
            _delete_own(cluster, resource, run)
    if handle.has_depot and run.again and depot.state.had_files:
        disks.settle(depot, run.round, may_stay=False)
    elif handle.has_depot and depot.state.round == run.round:
        depot.remove()


def _secret(run: Run, **content: Mapping[str, str]) -> Manifest:
    metadata = {"name": labels.round_name(run), "labels": labels.own_labels(run)}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **content}


def _secret_preview(submission: Submission, scripts: Mapping[str, str], has_depot: bool) -> str:
    """The round's Secret as a dry run shows it, without its values."""
    run, job = submission.run, submission.run.job
    withheld = ["secrets.sh"] if scripts else [*_variables(submission)]
    if has_depot:
        withheld.append("depot")
    if run.has_inputs and not job.self_contained:
        withheld.append("inputs.tar")
    entries = {name: f"(the file {name})" for name in scripts} | dict.fromkeys(withheld, WITHHELD)
    return manifest_text(_secret(run, stringData=entries))


def _variables(submission: Submission) -> dict[str, str]:
    """The task's variables, less those that a manifest sets in the Pod itself."""
    job = submission.run.job
    written = native.extras(job).main.get("env", ()) if job.is_written("env") else ()
    names = {each.get("name") for each in written}
    defaults = {} if has_launcher(submission.run) else python_defaults(job)
    return {
        **defaults,
        **submission.secrets,
        **{k: v for k, v in job.env.items() if k not in names},
    }


def _secret_content(submission: Submission, request: KubernetesRequest) -> dict[str, bytes]:
    """The entries of the round's Secret, apart from the depot's address.

    They are files for the launcher, or else the variables of an image's own command.
    """
    run, folder = submission.run, submission.folder
    variables = _variables(submission)
    if not has_launcher(run):
        return {name: os.fsencode(value) for name, value in variables.items()}
    # The job's own PATH or LD_LIBRARY_PATH must not hide the driver.
    lines = (*own_settings(run.job, variables), "keep_driver_in_reach", "")
    texts = request.scripts | {"secrets.sh": "\n".join(lines)}
    content = {name: os.fsencode(text) for name, text in texts.items()}
    room = _SECRET_BYTES - sum(map(len, content.values()))
    if room < 0:
        raise Refused(
            "the job's commands and variables are over the 1 MiB that Kubernetes can carry",
            fix="Split the job, or put its list in a file under 'inputs' and use 'array'.",
        )
    if run.has_inputs and not run.job.self_contained:
        if os.path.getsize(folder.file("inputs.tar")) <= room:
            content["inputs.tar"] = folder.read("inputs.tar")
        elif not request.file_pod:
            raise Refused(
                "the script that the command names is too large to travel without a file Pod",
                fix="Name it under 'inputs' too.",
            )
    return content
