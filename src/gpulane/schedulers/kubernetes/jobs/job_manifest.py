"""The Indexed Job that runs one round of a job, with a Pod for each unit."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.formats import template
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job, Mount, variable_of
from gpulane.launch.image import needs_apptainer
from gpulane.launch.script import launcher
from gpulane.launch.shell import script_beside, text_beside
from gpulane.launch.site import Run, Site
from gpulane.schedulers.kubernetes import kueue, nodes, placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.deployments.manifests import shared_memory
from gpulane.schedulers.kubernetes.format.write import (
    literal,
    resources,
    with_fragments,
    with_own_fields,
)
from gpulane.schedulers.kubernetes.jobs import failure_policy, native
from gpulane.schedulers.kubernetes.jobs.labels import (
    FAILURES,
    INDEX,
    MAIN,
    RESTARTS,
    SIDECAR,
    job_labels,
    job_name,
    round_name,
)
from gpulane.schedulers.kubernetes.jobs.steering import (
    Steering,
    decide,
    is_left_as_written,
    sharing_nodes,
    steer,
)
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey

GIVEN, OWN = "/gpulane/job", "/gpulane/run"  # the Secret, and a folder of the Pod's own
LEASE, LEASE_S = f"{OWN}/lease", 60  # a shell's client touches this file at least this often
WAITING = f"{OWN}/waiting"  # exists while a task's folder waits to be handed in
_MOST_UNITS = 100_000  # Kubernetes' limit for a Job whose indexes fail one by one
_PODS_AT_ONCE = 256  # more waiting Pods would only burden the scheduler
_GRACE_S, _KUBERNETES_GRACE_S = 10, 30
_TASK_MARK = "@gpulane-task@"  # written.sh puts the task's index in its place
_HAND_IN_S = 300  # further grace, in which a stopped task's files leave its Pod
# The fields of a Job that only a manifest may set, each with the job key that stands for it.
_OWN_FIELDS = {
    **dict.fromkeys(("name", "generateName"), "name"),
    **dict.fromkeys(("completions", "completionMode"), "array"),
    **dict.fromkeys(("backoffLimit", "backoffLimitPerIndex"), "retries"),
    "parallelism": "max_parallel",
}


def has_launcher(run: Run) -> bool:
    """Whether tasks run under the launcher. An image's own command is known only to the runtime."""
    job = run.job
    return bool(job.command or job.commands or run.interactive or _has_written_command(job))


def _has_written_command(job: Job) -> bool:
    """Whether a manifest's command stays in the Pod, for the kubelet to fill in."""
    return job.is_written("command") and bool(native.extras(job).main.get("command"))


def launcher_retries(run: Run) -> int:
    """How many retries the launcher makes. Under a manifest's own rules, Kubernetes makes them."""
    has_rules = "podFailurePolicy" in native.extras(run.job).spec or run.job.is_written("retries")
    return run.job.retries if has_launcher(run) and not has_rules else 0


def has_tally(run: Run, has_depot: bool) -> bool:
    """Whether the depot counts attempts, and each Pod's sidecar says if another Pod follows."""
    return has_depot and bool(run.job.resume or launcher_retries(run))


def script(name: str) -> str:
    """The text of a file in sh/."""
    return text_beside(__file__, "sh", name)


def scripts(run: Run, steering: Steering | None = None, *, has_depot: bool) -> dict[str, str]:
    """The files that the Secret carries and a dry run may show."""
    if not has_launcher(run):
        return {}
    if run.interactive:  # The Pod's one task only waits, for as long as the client renews a lease.
        hold = f"while sleep {LEASE_S} && rm {LEASE}; do :; done"
        holder = replace(run, job=replace(run.job, command=hold, setup=None), interactive=False)
        shell = {"shell.sh": _launcher(run, steering, has_depot=False)}
        return scripts(holder, steering, has_depot=False) | shell
    names = ["pod.sh", "courier.sh"]
    if "workdir.sh" in _hook_files(run, has_depot):
        names.append("workdir.sh")
    if has_depot:
        names.append("sidecar.sh")
    if _has_written_command(run.job):
        names.append("written.sh")
    return {"launch.sh": _launcher(run, steering, has_depot)} | {
        name: script(name) for name in names
    }


def _hook_files(run: Run, has_depot: bool) -> list[str]:
    """The files in sh/ that make up the launcher's hooks."""
    names = ["hooks.sh"]
    if has_depot:
        names.append("courier.sh")
    if has_tally(run, has_depot):
        names.append("tally.sh")
    if has_depot and not run.has_remote_workdir:
        names += ["carry.sh"] if _brings_files(run) else ["carry.sh", "workdir.sh"]
    return names


def _brings_files(run: Run) -> bool:
    """Whether its tasks run in a folder of their own, whatever the image's working folder is."""
    return run.job.self_contained or run.has_inputs


def _launcher(run: Run, steering: Steering | None, has_depot: bool) -> str:
    """The text of the launcher in a task's Pod.

    `env` is left to secrets.sh, and `pack` to pod.sh, which sends each task's log in turn.
    """
    job, names = run.job, _hook_files(run, has_depot)
    is_untouched = is_left_as_written(job)
    if is_untouched:
        job = replace(job, gpus=GpuRequest(count=_sure_gpus(job)))
    if _has_written_command(job) and not (job.command or run.interactive):
        job = replace(job, command=(f"{OWN}/sh", f"{GIVEN}/written.sh"))
    workdir: str | None = "."  # the image's own working folder
    if run.has_remote_workdir:
        workdir = job.workdir
    elif has_depot or _brings_files(run):
        workdir = None
    site = Site(
        folder=OWN,
        workdir=workdir,
        carries="carry.sh" in names,
        streams=True,
        requeues="tally.sh" in names,
        checks_model=not (steering and steering.gpus and steering.gpus.is_by_site_word),
        hooks=tuple(script_beside(__file__, "sh", name) for name in names),
        parameters={
            "finds_gpus": run.job.gpus.count > 0 and (job.hand_over or is_untouched),
            "grace_s": _grace_s(run.job),
            "needs_gpus": job.gpus.count > 0,
            "sharing_nodes": " ".join(sharing_nodes(run.job, steering)) if steering else None,
            "is_as_written": is_untouched,
            "hides_index": bool(job.as_written)
            and (job.is_written("max_parallel") or not job.is_array),
            "carries": "carry.sh" in names,
            "uses_workdir": "workdir.sh" in names,
            "is_later_round": bool(run.again),
            "task_count": run.count,
            "has_outputs": bool(job.outputs),
            "tallies": "tally.sh" in names,
            **(_tally_parameters(run) if "tally.sh" in names else {}),
        },
    )
    job = replace(job, image=None, env={}, pack=1, retries=launcher_retries(run))
    return launcher(replace(run, job=job, has_secrets=True), site)


def _tally_parameters(run: Run) -> dict[str, int | None]:
    """What sh/tally.sh is told."""
    deadline = native.extras(run.job).pod.get("activeDeadlineSeconds")
    return {
        "retries": launcher_retries(run),
        "resume": run.job.resume,
        "time": run.job.time_s,
        "deadline": deadline if run.job.time_s and isinstance(deadline, int) else None,
        "new_pod": failure_policy.NEW_POD,
        "last_pod": failure_policy.LAST_POD,
    }


def _sure_gpus(job: Job) -> int:
    """The GPUs that a manifest's main container asks for, by names that can mean nothing else."""
    asked = placement.gpus_of(native.extras(job).main).items()
    return sum(n for name, n in asked if name.startswith((placement.GPU, placement.MIG_PREFIX)))


def claim_of(mount: Mount) -> str | None:
    """The volume claim that a mount names: the first part of a source that is not absolute."""
    return None if mount.source.startswith("/") else mount.source.partition("/")[0]


def job_manifest(
    run: Run, settings: KubernetesSettings, steering: Steering | None, *, has_depot: bool
) -> Manifest:
    """The round's Job. Without `steering`, it is for a cluster of which nothing is known."""
    job, extras = run.job, native.extras(run.job)
    _check(run, settings, has_depot)
    steering = steering or decide(job, settings, ClusterSurvey(), force=False)
    template = with_fragments(_template(run, settings, has_depot), job.native.get("kubernetes", ()))
    spec = template["spec"]
    main = main_container(spec)
    if has_launcher(run):
        _put_launcher_first(run, main, has_depot)
    steer(run, spec, main, settings, steering)
    if has_depot:
        _match_sidecar(spec, main)
    # Only the file Pod can tell a pack's next Pod which tasks must not run again.
    rules = [failure_policy.REPLACE_IF_EVICTED] if job.pack == 1 or has_depot else []
    further_pods = job.retries - launcher_retries(run)
    if has_tally(run, has_depot):  # A Pod that is killed takes its launcher with it.
        rules.append(failure_policy.on_sidecar_exit(failure_policy.LAST_POD, "FailIndex"))
        further_pods = job.retries * job.pack
    own = {
        "completionMode": "Indexed",
        "completions": run.units,
        "parallelism": min(job.max_parallel or _PODS_AT_ONCE, run.units),
        "backoffLimitPerIndex": further_pods,
    }
    manifest = with_own_fields(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": job_name(run), "labels": job_labels(run)},
            "spec": {field: value for field, value in own.items() if field not in extras.spec}
            | {"podFailurePolicy": {"rules": rules}, "template": template},
        }
    )
    if has_tally(run, has_depot):  # before a manifest's own rules, since this is no failure
        asked = failure_policy.on_sidecar_exit(failure_policy.NEW_POD, "Ignore")
        manifest["spec"]["podFailurePolicy"]["rules"].insert(0, asked)
    if not has_depot:  # It would take the results with it, so it is set once they have been read.
        manifest["spec"].pop(native.TTL, None)
    if settings.queue:
        manifest["metadata"]["labels"].setdefault(kueue.QUEUE, settings.queue)
    # A namespace's default queue takes Jobs that name none.
    is_queued = (
        kueue.QUEUE in manifest["metadata"]["labels"] or kueue.GROUP in steering.survey.groups
    )
    if is_queued and not job.is_written("max_parallel"):
        kueue.allow_fewer_pods(manifest)
    return manifest


def _put_launcher_first(run: Run, main: Manifest, has_depot: bool) -> None:
    """Have the container start sh/pod.sh, which gets a manifest's own command as arguments."""
    if not _has_written_command(run.job):
        if main["command"] != _command(run) or main.get("args"):
            raise Refused("the command is given twice: in the job, and under 'native'")
        return
    shell = [f"{OWN}/busybox", "sh"] if has_depot else ["/bin/sh"]  # The image may have none.
    main["command"] = [*shell, *_command(run)[1:], *main["command"]]
    if run.again or run.job.pack > 1:  # The Pod's index is then not its task's.
        variables = [{"name": "JOB_COMPLETION_INDEX", "value": _TASK_MARK}]
        for each in main["env"]:
            is_index = INDEX in str(each.get("valueFrom")) and each["name"] != "GPULANE_UNIT"
            variables.append({"name": each["name"], "value": _TASK_MARK} if is_index else each)
        main["env"] = variables


def _match_sidecar(spec: Manifest, main: Manifest) -> None:
    """Give the sidecar the task's rights, and keep it from lowering the Pod's class of service."""
    sidecar = spec["initContainers"][0]
    placement.hide_gpus(sidecar)
    if "securityContext" in main:
        sidecar.setdefault("securityContext", main["securityContext"])
    if all(_is_guaranteed(each) for each in placement.containers_of(spec) if each is not sidecar):
        sidecar["resources"]["requests"] = dict(sidecar["resources"]["limits"])


def _is_guaranteed(container: Manifest) -> bool:
    """Whether the container has limits of CPU and memory, and asks for all of those."""
    given = container.get("resources") or {}
    limits = given.get("limits") or {}
    requests = limits | (given.get("requests") or {})
    return all(
        name in limits and nodes.amount(limits[name]) == nodes.amount(requests[name])
        for name in ("cpu", "memory")
    )


def main_container(spec: Manifest) -> Manifest:
    """The container of a Pod's spec in which the task runs."""
    found: Manifest = next(each for each in spec["containers"] if each.get("name") == MAIN)
    return found


def _check(run: Run, settings: KubernetesSettings, has_depot: bool) -> None:
    """Refuses what Kubernetes can't honour."""
    job = run.job
    if job.image and needs_apptainer(job.image):
        raise Refused(
            f"Kubernetes can't honour 'image': {job.image} is not in a registry",
            fix="Push it to a registry, and give that name.",
        )
    if run.units > _MOST_UNITS:
        raise Refused(
            f"Kubernetes can't honour 'array': a Job has at most {_MOST_UNITS:,} Pods",
            fix=f"Add --pack {-(-run.count // _MOST_UNITS)}.",
        )
    if run.has_remote_workdir and run.has_inputs:
        raise Refused(
            "Kubernetes can't honour 'workdir' for a job whose script is sent along",
            fix="Leave workdir out, or name the script by its path in the image.",
        )
    _check_native(job, settings, has_depot)
    if not has_launcher(run):
        _check_without_launcher(run)


def _check_native(job: Job, settings: KubernetesSettings, has_depot: bool) -> None:
    """Refuses fields of the Job that gpulane needs, or that would break a pack."""
    extras = native.extras(job)
    for field in sorted(_OWN_FIELDS.keys() & {*extras.metadata, *extras.spec}):
        if field.startswith("completion") or not job.is_written(_OWN_FIELDS[field]):
            raise Refused(
                f"'native' can't set the Job's {field}", fix=f"Use '{_OWN_FIELDS[field]}'."
            )
    if "template" in extras.spec:
        raise Refused(
            "'native' can't set the Job's template",
            fix="Give its parts without 'job', as in spec: {priorityClassName: low}.",
        )
    if job.pack > 1 and (policies := extras.spec.keys() & {"podFailurePolicy", "successPolicy"}):
        raise Refused(f"Kubernetes can't honour 'pack' under a {min(policies)}, which counts Pods")
    is_queued = settings.queue or kueue.QUEUE in (extras.metadata.get("labels") or ())
    if job.pack > 1 and (is_queued or extras.spec.get("suspend")) and not has_depot:
        raise Refused(
            "Kubernetes can't honour 'pack' without a file Pod in a Job that a queue may suspend, "
            "since finished tasks would run again",
            fix="Do without 'pack'.",
        )


def _check_without_launcher(run: Run) -> None:
    """Refuses the keys that only the launcher can honour."""
    job = run.job
    needs_launcher = {
        "setup": job.setup,
        "inputs": job.inputs,
        "data": job.data,
        "outputs": job.outputs,
        "sweep": not all(_is_index(job, n) for n in job.variables),
        "pack": job.pack > 1,
        "resume": job.resume,
        "signal": job.signal != "TERM",
        "retry": run.again and job.is_array,
    }
    keys = [key for key, is_used in needs_launcher.items() if is_used]
    if keys:
        raise Refused(
            f"Kubernetes can't honour '{keys[0]}' while the image runs its own command",
            fix="Give the command.",
        )


def _is_index(job: Job, name: str) -> bool:
    """Whether the variable only counts the tasks, as one from a native Indexed Job does."""
    return all(job.values(task)[name] == str(task) for task in range(job.tasks))


def _command(run: Run) -> list[str]:
    """The command that starts sh/pod.sh. Kubernetes fills in each $(NAME)."""
    place = ["$(GPULANE_UNIT)", "$(GPULANE_RESTARTS)", "$(GPULANE_FAILURES)"]
    words = [run.round, *place, run.job.pack, run.count]
    return ["/bin/sh", f"{GIVEN}/pod.sh", *map(str, words)]


def _grace_s(job: Job) -> int:
    """The seconds that a task has between SIGTERM and SIGKILL."""
    if job.grace_s or not job.as_written:
        return job.grace_s or _GRACE_S
    given = native.extras(job).pod.get("terminationGracePeriodSeconds")
    return given if isinstance(given, int) else _KUBERNETES_GRACE_S


def _template(run: Run, settings: KubernetesSettings, has_depot: bool) -> Manifest:
    """The Pod's template, before `native` is applied. A manifest's gets none of our defaults."""
    job = run.job
    pairs = [] if job.as_written else [shared_memory(job.memory_mib)]
    pairs += map(_volume, job.mounts, range(len(job.mounts)))
    main = {
        "name": MAIN,
        "image": (job.image or settings.image).removeprefix("docker://"),
        "resources": resources(job),
        "volumeMounts": [mount for _, mount in pairs],
    }
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _grace_s(job),
        "containers": [main],
        "volumes": [volume for volume, _ in pairs],
    }
    if not job.as_written:
        spec["enableServiceLinks"] = False
    if has_launcher(run):
        _add_launcher(run, spec, main, settings, has_depot)
    else:
        _add_own_command(run, spec, main)
    return {"metadata": {"labels": job_labels(run)}, "spec": spec}


def _add_launcher(
    run: Run, spec: Manifest, main: Manifest, settings: KubernetesSettings, has_depot: bool
) -> None:
    """Has the main container run the launcher, from the job's Secret."""
    mounts: list[Manifest] = [
        {"name": "gpulane-run", "mountPath": OWN},
        {"name": "gpulane-job", "mountPath": GIVEN, "readOnly": True},
    ]
    main["command"] = _command(run)
    main["env"] = _from_fields(
        {
            "GPULANE_UNIT": f"metadata.annotations['{INDEX}']",
            "GPULANE_RESTARTS": f"metadata.annotations['{RESTARTS}']",
            "GPULANE_FAILURES": f"metadata.annotations['{FAILURES}']",
            "GPULANE_HOST": "spec.nodeName",
            "GPULANE_POD": "metadata.name",
        }
    )
    if run.job.resume:
        main["env"].append({"name": "GPULANE_RESUME", "value": str(run.job.resume)})
    main["volumeMounts"] += mounts
    spec["volumes"] += [
        {"name": "gpulane-run", "emptyDir": {}},
        {"name": "gpulane-job", "secret": {"secretName": round_name(run)}},
    ]
    if has_depot:
        spec["terminationGracePeriodSeconds"] += _HAND_IN_S
        sidecar = _sidecar(settings) | {"volumeMounts": mounts}
        if launcher_retries(run):  # A task's own end is then final.
            sidecar["command"] = [*sidecar["command"], str(failure_policy.LAST_POD)]
        if _has_written_command(run.job):  # The hook holds that back until its BusyBox is there.
            wait = ["sh", "-c", f"until [ -e {OWN}/busybox ]; do sleep 0.05; done"]
            sidecar["lifecycle"] = {"postStart": {"exec": {"command": wait}}}
        spec["initContainers"] = [sidecar]


def _sidecar(settings: KubernetesSettings) -> Manifest:
    """The container that runs sh/sidecar.sh.

    It is unready while a folder waits, which a client sees without reading every Pod's log.
    """
    sidecar = settings.helper(SIDECAR, ["sh", f"{GIVEN}/sidecar.sh"], most_cpu="250m")
    probe = {"command": ["test", "!", "-e", WAITING]}
    return sidecar | {
        "restartPolicy": "Always",
        "readinessProbe": {"exec": probe, "failureThreshold": 1, "timeoutSeconds": 10},
    }


def _add_own_command(run: Run, spec: Manifest, main: Manifest) -> None:
    """Has Kubernetes do the launcher's work for an image that runs its own command."""
    job = run.job
    variables = {"GPULANE_JOB": run.id}
    if not job.as_written:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    main["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    counters = ("GPULANE_TASK", *map(variable_of, job.variables))
    main["env"] += _from_fields(dict.fromkeys(counters, f"metadata.annotations['{INDEX}']"))
    for name, value in job.env.items():
        if f"env.{name}" in job.expands:  # each placeholder here is the task's number
            text = template.from_placeholders(value, job.variables)
            text = template.rendered(text, literal, lambda _: "$(GPULANE_TASK)")
            main["env"].append({"name": name, "value": text})
    main["envFrom"] = [{"secretRef": {"name": round_name(run)}}]
    if run.has_remote_workdir:
        main["workingDir"] = job.workdir
    if job.time_s:
        spec["activeDeadlineSeconds"] = job.time_s - (job.grace_s or 0)


def _from_fields(paths: Mapping[str, str]) -> list[Manifest]:
    """Variables that each take their value from a field of the Pod."""
    return [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": p}}} for n, p in paths.items()]


def _volume(mount: Mount, number: int) -> tuple[Manifest, Manifest]:
    """A mount as the Pod's volume, and as the container's use of it."""
    volume: Manifest = {"name": f"gpulane-data-{number}"}
    use = volume | {"mountPath": mount.destination, "readOnly": mount.read_only}
    if not (claim := claim_of(mount)):
        return volume | {"hostPath": {"path": mount.source}}, use
    inside = mount.source.partition("/")[2].strip("/")
    if inside:
        use["subPath"] = inside
    return volume | {"persistentVolumeClaim": {"claimName": claim}}, use
