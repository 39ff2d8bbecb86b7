"""The submit file of one round. Users' text goes in the launcher alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from gpulane.errors import Refused
from gpulane.job.model import Job
from gpulane.job.units import time_text
from gpulane.launch import image
from gpulane.launch.site import Run
from gpulane.schedulers.htcondor import allocations, gate, native, streams, units
from gpulane.schedulers.htcondor.config import ScheddConfig
from gpulane.schedulers.htcondor.events import DELIBERATE_HOLDS
from gpulane.schedulers.htcondor.format import per_task
from gpulane.schedulers.htcondor.format.command import is_true
from gpulane.schedulers.htcondor.format.write import classad_string, escaped, require_gpus, size
from gpulane.schedulers.htcondor.images import Container
from gpulane.targets.files.cache import archive_names

_STARTS = "$$([NumJobStarts ?: 0])"  # filled in each time that the job is matched
_MACHINE_VACATE_S = "(isInteger(TARGET.MachineMaxVacateTime) ? TARGET.MachineMaxVacateTime : 600)"
_VACATE_S = f"$$([min({{MY.JobMaxVacateTime ?: {_MACHINE_VACATE_S}, {_MACHINE_VACATE_S}}})])"
# What is sent lies on the node twice. DiskUsage is what an earlier start has needed.
_SENT_MIB = "(TransferInputSizeMB + (MY.GpulaneFollowedMB ?: 0))"
_SCRATCH_MIB = 1024
# Apptainer keeps a registry image's layers in the scratch folder, unpacks them there, and packs
# them again. NVIDIA's own images are the largest in common use.
_IMAGE_MIB, _NVIDIA_IMAGE_MIB = 20 << 10, 48 << 10
_PROCESS = re.compile(r"\$\((?:Process|ProcId)\)", re.IGNORECASE)
_JOINS = {
    "requirements": " && ",
    "require_gpus": " && ",
    "periodic_remove": " || ",
    "periodic_release": " || ",
    "transfer_input_files": ", ",
}
_HOST_NAMES = ("TARGET.Machine", 'split(TARGET.Machine, ".")[0]')
_GPU_JOB_MEMORY_MIB = 2048
_MOST_IDLE = 5000
_RELEASE_PATIENCE_S = 1800
_STARTS_OF_A_BAD_IMAGE = 3


def label(run: Run) -> str:
    """The label that tells this round's jobs from all others in the queue."""
    return f"{run.token}.{run.round}"


def event_log(round: int) -> str:
    return f"events.{round}.log"


def submit_file(
    run: Run, container: Container | None, config: ScheddConfig, most_disk_mib: int | None = None
) -> str:
    """The file's text. `most_disk_mib` is the disk of the pool's largest machine, if known."""
    own = [
        *_batch_name(run),
        f'MY.GpulaneJob = "{label(run)}"',
        *_files(run, config),
        *(container.lines() if container else ()),
        *_resources(run, config),
        *_disk(run, container, config, most_disk_mib),
        *(gate.WAITING_LINES if run.job.after else ()),
        *_pace(run, config),
        f"periodic_remove = {_hopeless(run.job, config, container)}",
    ]
    pairs = [(name, value) for name, _, value in (line.partition(" = ") for line in own)]
    # A job has one `log`, so the user's gets the same events as DAGMan's would.
    given = [("dagman_log" if n.lower() == "log" else n, value) for n, value in _native(run.job)]
    given = [(name, value) for name, value in given if name.lower() not in native.STREAMING]
    queue = f"queue {run.units}"
    if any(_PROCESS.search(value) for _, value in given) and (run.again or run.job.pack > 1):
        # The job's own lines mean a task by $(Process), and here that counts something else.
        given = [(name, _PROCESS.sub(f"$({per_task.TASK})", value)) for name, value in given]
        queue = per_task.queue([run.starts_of(unit)[0][0] for unit in range(run.units)])
    lines = [*_merged([*pairs, *given]), queue]
    return "".join(f"{line}\n" for line in lines)


def is_paced(run: Run, config: ScheddConfig) -> bool:
    """Whether HTCondor makes the array's jobs as it goes, which it calls late materialization."""
    is_asked_for = any(name.lower().endswith("max_idle") for name, _ in _native(run.job))
    return is_asked_for or any(_pace(run, config))


def is_streamed(job: Job, config: ScheddConfig) -> bool:
    """Whether HTCondor sends the launcher's output home while it runs."""
    own = (value for name, value in _native(job) if name.lower() in native.STREAMING)
    return config.allows_streaming and all(map(is_true, own))


def time_warnings(seconds: int | None, config: ScheddConfig, *, is_sure: bool) -> Iterator[str]:
    """Warn of a time beyond the site's longest step, or refuse it if that step `is_sure`."""
    for attribute in config.time_attributes:
        if attribute.steps and (seconds or 0) > (longest := attribute.steps[-1])[0]:
            problem = (
                f"the job may take {time_text(seconds or 0)}, and the site's longest "
                f"{attribute.name}, {longest[1]}, is {time_text(longest[0])}"
            )
            if is_sure:
                fix = "Ask for less 'time' and add --resume, make the pack smaller, or add --force."
                raise Refused(problem, fix=fix)
            yield f"{problem}, so the site may end it sooner"


def host_constraint(hosts: Iterable[str]) -> str:
    named = (f"{field} == {classad_string(host)}" for host in hosts for field in _HOST_NAMES)
    return escaped(" || ".join(named))


def _native(job: Job) -> list[tuple[str, str]]:
    return native.commands(job.native.get("htcondor", ()))


def _merged(commands: Iterable[tuple[str, str]]) -> Iterator[str]:
    """One line for each command. Some add up; of the others the last counts, as in HTCondor."""
    values: dict[str, list[str]] = {}
    for name, value in commands:
        if name.lower() in _JOINS:
            values.setdefault(name.lower(), []).extend(filter(None, [value]))
        else:
            values[name] = [value]
    for name, each in values.items():
        is_expression = each[1:] and name != "transfer_input_files"
        terms = (f"({term})" if is_expression else term for term in each)
        yield f"{name} = {_JOINS.get(name, '').join(terms)}"


def _batch_name(run: Run) -> Iterator[str]:
    if not run.job.as_written:
        name = re.sub(r"[^\w.+-]+", "_", run.job.name or "", flags=re.ASCII)[:40]
        yield f"batch_name = gpulane-{run.id}-{name}" if name else f"batch_name = gpulane-{run.id}"
    elif name := re.sub(r'[\s"\\]+', " ", run.job.name or "").strip():
        yield f"batch_name = {escaped(name)}"


def _files(run: Run, config: ScheddConfig) -> Iterator[str]:
    yield f"executable = {run.launcher_name}"
    if run.interactive:
        # HTCondor's sshd runs this in place of a login shell.
        yield "environment = \"SSH_ORIGINAL_COMMAND='exec /bin/sh ./launch.sh'\""
        yield from ("transfer_input_files = launch.sh", 'transfer_output_files = ""')
        yield "when_to_transfer_output = ON_EXIT"
    else:
        yield f"arguments = $(Process) {_STARTS} {_VACATE_S}"
        # A file for each start, since HTCondor empties a stream's file when it starts a job again.
        if units.keeps_streams(run):
            yield f"output = {units.folder(run.round, '$(Process)')}/{_STARTS}.out"
        else:
            yield f"output = {streams.name(run.round, '$(Process)', _STARTS, 'out')}"
        yield f"error = {streams.name(run.round, '$(Process)', _STARTS, 'err')}"
        if is_streamed(run.job, config):
            yield from (f"{name} = true" for name in native.STREAMING)
        yield from units.submit_lines(run)
    yield f"log = {event_log(run.round)}"
    yield "should_transfer_files = YES"
    sent = archive_names(run)
    if run.follows:
        sent.append("followed.tar")
    if run.has_secrets:
        sent.append("secrets.sh")
    yield from (f"transfer_input_files = {name}" for name in sent)


def _resources(run: Run, config: ScheddConfig) -> Iterator[str]:
    job = run.job
    if job.gpus.count and not job.is_written("gpus.count"):
        yield f"request_gpus = {job.gpus.count}"
    if job.gpus.count and (constraint := require_gpus(job.gpus)):
        yield f"require_gpus = {escaped(constraint)}"
    if job.cpus:
        yield f"request_cpus = {job.cpus}"
    # HTCondor's own default doesn't allow for CUDA.
    if job.memory_mib or (job.gpus.count and not (config.has_default_memory or job.as_written)):
        yield f"request_memory = {job.memory_mib or _GPU_JOB_MEMORY_MIB}"
    if job.hosts:
        yield f"requirements = {host_constraint(job.hosts)}"
    yield from allocations.submit_lines(run, config)
    if job.grace_s:
        yield f"job_max_vacate_time = {job.grace_s + allocations.OVERHEAD_S}"


def _disk(
    run: Run, container: Container | None, config: ScheddConfig, most_mib: int | None
) -> Iterator[str]:
    """The request for scratch space: the job's own, or else room for its inputs and its image."""
    job = run.job
    is_sent = run.has_inputs or run.follows or job.python or (container and container.is_sent)
    if job.disk_mib and not is_sent:
        yield f"request_disk = {size(job.disk_mib)}"
    elif job.disk_mib:
        yield f"request_disk = 1024 * max({{{job.disk_mib}, 2 * {_SENT_MIB}}})"
    elif not job.as_written:
        image_mib = _image_room_mib(container, most_mib)
        ours = f"1024 * ({_SCRATCH_MIB + image_mib} + 2 * {_SENT_MIB}), DiskUsage"
        if not config.default_disk:
            yield f"request_disk = max({{{ours}}})"
        elif is_sent or image_mib:
            yield f"request_disk = max({{{ours}, {config.default_disk}}})"


def _image_room_mib(container: Container | None, most_mib: int | None) -> int:
    """A guess at what an image needs, but never so much that no machine could take the job."""
    if not container or container.needs_docker or image.is_path(container.reference):
        return 0
    room = _NVIDIA_IMAGE_MIB if "nvcr.io/" in container.reference else _IMAGE_MIB
    return min(room, most_mib // 2) if most_mib else room


def _pace(run: Run, config: ScheddConfig) -> Iterator[str]:
    """The line that has HTCondor make an array's jobs as it goes, if the job needs one."""
    limit = run.job.max_parallel
    if limit and limit < run.units:
        key, line = "max_parallel", f"max_materialize = {min(limit, config.most_at_once)}"
    elif run.units > config.most_at_once:
        # Idle jobs that fill the user's share of the queue would keep out those that they wait for.
        idle = min(_MOST_IDLE, config.most_at_once, max(1, config.most_queued // 4))
        key, line = "array", f"max_idle = {idle}"
    else:
        return
    if not config.makes_jobs_late:
        raise Refused(
            f"htcondor can't honour '{key}': this site has turned off late materialization",
            fix=f"Use 'pack' to make at most {limit or config.most_at_once} jobs of the tasks.",
        )
    yield line


def _hopeless(job: Job, config: ScheddConfig, container: Container | None) -> str:
    """The expression by which HTCondor gives up a job that would stay in its queue for ever."""
    deliberate = ", ".join(map(str, DELIBERATE_HOLDS))
    held = f"JobStatus == 5 && !member(HoldReasonCode, {{{deliberate}}})"
    if config.releases_holds or any(n.lower() == "periodic_release" for n, _ in _native(job)):
        held += f" && time() - EnteredCurrentStatus > {_RELEASE_PATIENCE_S}"
    if not (container and container.by_htcondor):
        return held
    # Some versions answer an image that can't start by trying again, without end.
    return (
        f"{held} || JobStatus == 1"
        f" && NumShadowStarts - NumJobCompletions >= {_STARTS_OF_A_BAD_IMAGE}"
        ' && regexp("^Error from .*(singularity|container|image)", VacateReason ?: "", "i")'
    )
