"""The JDL of one round. JDL has no escapes, so users' text stays out of it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpulane.errors import Refused
from gpulane.job.model import PLACEHOLDER, Job
from gpulane.launch import image
from gpulane.launch.site import Run
from gpulane.schedulers.dirac import sandbox
from gpulane.schedulers.dirac.format.write import (
    CPU_POWER,
    GPU_TAG,
    cpu_time,
    for_each_task,
    jdl_list,
    jdl_text,
    merged_attributes,
)
from gpulane.schedulers.dirac.settings import DiracSettings
from gpulane.targets.batch.handle import Part

_STRING = r'"[^";\[\]\n\r\0]*"'
_VALUE = rf"(?:{_STRING}|[\w.+-]+)"
_ATTRIBUTE = re.compile(
    rf"\s*([A-Za-z_][\w.]*) *= *({_VALUE}|\{{ *(?:{_VALUE}(?: *, *{_VALUE})*)? *\}}) *;?\s*",
    re.ASCII,
)
_TAKEN = {
    "command": "Executable|Arguments",
    "outputs": "OutputSandbox|StdOutput|StdError",
    "sweep": r"Parameter(s|Start|Step|Factor)(\..*)?",
}
_OF_GRID_FILES = ("InputSandbox", "InputData", "OutputData")
_AS_READ = re.compile(r"([A-Za-z_][\w.-]*) = ([^\n\r\0]*)", re.ASCII)  # by the reader of JDL
_PLAIN_GROUP = re.compile(r'"?(\w[\w.+-]{0,31})"?', re.ASCII)


def label(run: Run) -> str:
    """What tells this round's jobs from all others on the server."""
    return f"gpulane-{run.token}.{run.round}"


def group(run: Run) -> str:
    """The JobGroup by which the round's jobs are asked for: the job's own, or else its label."""
    own = _PLAIN_GROUP.fullmatch(_native(run.job).get("JobGroup", ""))
    return own[1] if own else label(run)


def check(job: Job, settings: DiracSettings) -> Iterator[str]:
    """Refuses what can't work on a grid, and yields warnings."""
    if job.image and image.is_path(job.image) and not job.image.startswith("/cvmfs/"):
        raise Refused(
            f"dirac can't honour 'image': the grid's workers can't see {job.image}",
            fix="Publish it on CVMFS ('gpulane image build --sandbox'), or give a registry name.",
        )
    names = [
        n for n, text in _native(job).items() if n in _OF_GRID_FILES or PLACEHOLDER.search(text)
    ]
    if job.pack > 1 and names:
        raise Refused(f"dirac can't honour 'pack' beside {min(names)}, which is for one task")
    if (own := _native(job).get("JobGroup")) and not _PLAIN_GROUP.fullmatch(own):
        yield f"JobGroup = {own} is replaced, since gpulane can follow jobs only by a plain name"
    if job.outputs and not settings.grid_storage:
        yield (
            f"'outputs' on dirac: above {settings.max_sandbox} MiB they are left behind and "
            "the task fails, unless the target has 'grid_storage'"
        )
    if job.time_s and cpu_time(job.time_s) < job.time_s * CPU_POWER:
        yield "'time' is above DIRAC's usual cap on CPUTime, so the queue may end the job sooner"


def has_grid_files(job: Job) -> bool:
    """Whether the job's own attributes have DIRAC deliver or upload files."""
    return any(name in _OF_GRID_FILES for name in _native(job))


def jdl(run: Run, part: Part, settings: DiracSettings) -> str:
    name = re.sub(r"[^\w.+-]+", "_", run.job.name or f"gpulane-{run.id}", flags=re.ASCII)[:100]
    native = _native(run.job)
    own = [
        *([f'JobName = "{name}"'] if run.job.name or not run.job.as_written else []),
        'Executable = "launch.sh"',
        f'Arguments = "{"%s" if part.count > 1 else part.first}"',
        f"InputSandbox = {jdl_list(sandbox.names(run, part))}",
        'StdOutput = ".gpulane.out"',
        'StdError = ".gpulane.err"',
        'OutputSandbox = {".gpulane/tasks/*", ".gpulane/records/*"}',
        *_needs(run, settings, native),
    ]
    if part.count > 1:
        own += [f"Parameters = {part.count}", f"ParameterStart = {part.first}", "ParameterStep = 1"]
    tasks = [run.starts_of(unit)[0][0] for unit in part.units]
    given = for_each_task(run.job.native.get("dirac", ()), run.job, tasks)
    tracking = [f'JobGroup = "{group(run)}"']
    if group(run) != label(run):
        tracking.append(f'GpulaneJob = "{label(run)}"')
    return jdl_text(merged_attributes([*own, *given, *tracking]))


def _needs(run: Run, settings: DiracSettings, native: dict[str, str]) -> Iterator[str]:
    job, tags = run.job, list(settings.tags)
    if job.gpus_to_ask_for:
        tags = [*settings.tag_map.tags(job.gpus), *tags]
        if not GPU_TAG.search(native.get("Tags", "") + native.get("Tag", "")):
            tags.insert(0, settings.gpu_tag)
    if tags:
        yield f"Tags = {jdl_list(dict.fromkeys(tags))}"
    if settings.site:
        yield f"Site = {jdl_list(settings.site)}"
    if job.cpus:
        yield f"NumberOfProcessors = {job.cpus}"
    if job.memory_mib:
        yield f"MinRAM = {job.memory_mib}"
    if run.unit_time_s:
        yield f"CPUTime = {cpu_time(run.unit_time_s)}"


def _native(job: Job) -> dict[str, str]:
    """The job's own attributes by name. Refuses those that gpulane needs for itself."""
    lines = job.native.get("dirac", ())
    for line in lines:
        found = _ATTRIBUTE.fullmatch(line) or (job.as_written and _AS_READ.fullmatch(line))
        if not found:
            raise Refused(
                f"native.dirac can't take {line!r}",
                fix="Give each attribute as one item, 'Name = value'. A JDL string can't hold "
                'a line break or any of ";[].',
            )
        name, value = found.groups()
        taken = [key for key, pattern in _TAKEN.items() if re.fullmatch(pattern, name)]
        plain = PLACEHOLDER.sub("_", value)
        items = re.findall(r'[^\s",{}]+', plain) if name == "InputSandbox" else []
        taken += ["inputs" for item in items if not item.startswith(("LFN:", "lfn:", "SB:"))]
        if taken:
            raise Refused(f"native.dirac can't set {name}", fix=f"Use the job's own '{taken[0]}'.")
    return {
        n: value for n, _, value in (line.partition(" = ") for line in merged_attributes(lines))
    }
