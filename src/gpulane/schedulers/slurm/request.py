"""Spell a placed job as sbatch's options."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote

from msgspec import Struct
from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.job.model import Job
from gpulane.launch.script import KILL_DELAY_S
from gpulane.launch.site import Run
from gpulane.schedulers.slurm.format import write
from gpulane.schedulers.slurm.format.options import LONG_NAMES, further_directives
from gpulane.schedulers.slurm.placement import SlurmPlacement
from gpulane.targets.batch.array import Array, Command
from gpulane.targets.batch.handle import LOG
from gpulane.targets.batch.spool import Place

Options = dict[str, str | None]  # by long name; None for a switch

_IN_THE_COMMAND = "'gpulane logs' gives the output, or redirect it in the command."
# The options that gpulane needs for itself: the advice, and the key that leaves each to a file.
_RESERVED = {
    "array": ("Use 'array' or 'sweep'.", "array"),
    "chdir": ("Use 'workdir'.", "streams"),
    "error": (_IN_THE_COMMAND, "streams"),
    "output": (_IN_THE_COMMAND, "streams"),
    "input": ("Redirect it in the command.", "streams"),
    "quiet": ("Leave it out.", ""),
    "test-only": ("Use --dry-run.", ""),
    "wait": ("Use 'gpulane run'.", ""),
    "wrap": ("Use 'command'.", ""),
}
# Slurm refuses these beside ours, so ours makes way.
_RIVALS = {
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "cpus-per-task": ("cpus-per-gpu",),
    "ntasks-per-node": ("ntasks", "ntasks-per-gpu"),
    "nodelist": ("nodefile",),
}
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_SHORT_S = 3600


class Spelling(Struct, frozen=True):
    """One way to ask for a job."""

    placement: SlurmPlacement
    gpu_option: str  # one of settings.GPU_OPTIONS
    options: Options  # gpulane's, with the job's own over them


def native_options(job: Job) -> Options:
    """The job's own sbatch options. Refuses those that gpulane needs for itself."""
    options: Options = {}
    for text in job.native.get("slurm", ()):
        found = re.fullmatch(r"--([\w-]+)(?:[= ](.*))?|-([A-Za-z]) ?(.+)?", text.strip())
        if not found or "\r" in text or (found[3] and found[3] not in LONG_NAMES):
            raise Refused(
                f"'native' holds {text!r}, which is not one option of sbatch",
                fix='Give each on its own, as in: native: {slurm: ["--account=lab", "--hold"]}.',
            )
        name = found[1] or LONG_NAMES[found[3]]
        # sbatch takes abbreviations.
        name = "clusters" if len(name) > 6 and "clusters".startswith(name) else name
        for reserved, (fix, key) in _RESERVED.items():
            if reserved.startswith(name) and not job.is_written(key):
                raise Refused(f"'native' can't hold --{reserved}: gpulane needs it", fix=fix)
        options[name] = found[2] if found[1] else found[4]
    return options


def requeues(job: Job, native: Options) -> bool:
    """Whether further attempts get allocations of their own. Refuses a `resume` that can't."""
    if not (obstacle := obstacle_to_requeue(native)):
        return job.outlasts_allocations
    if job.resume:
        raise Refused(f"'resume' can't be honoured beside {obstacle}", fix="Do without one.")
    return False


def obstacle_to_requeue(native: Options) -> str | None:
    """The option that keeps the job from queueing itself again, if it has one."""
    if any(len(name) > 3 and "no-requeue".startswith(name) for name in native):
        return "--no-requeue"
    return "--container-image, as the image can't reach Slurm" if is_in_pyxis(native) else None


def asks_for_gpus(native: Options) -> bool:
    """Whether the job's own options ask for GPUs, or for a part of one."""
    resources = f"{native.get('gres')},{native.get('tres-per-task')}"
    is_listed = re.search(r"(?:^|[,/:])(?:gpu|shard|mps)(?:[:=,]|$)", resources)
    return bool(is_listed) or not native.keys().isdisjoint(_GPU_OPTIONS)


def spellings(
    run: Run,
    placements: Sequence[SlurmPlacement],
    settings: Options,
    native: Options,
    gpu_option: str | None,
) -> list[Spelling]:
    """The ways to ask for a job, the usual one first. `gpu_option` is the target's setting."""
    job, found = run.job, dict[str, Spelling]()
    # --gpus is a total, which Slurm may spread unevenly.
    is_on_one_node = job.nodes == 1 and "ntasks" not in native
    usual = ("gres", "gpus", "gpus-per-node") if is_on_one_node else ("gres", "gpus-per-node")
    if gpu_option == "gpus" and not is_on_one_node:
        gpu_option = "gpus-per-node"
    if "gpus-per-task" in native:  # with a type there, Slurm 22.05 shows the ranks no GPU
        placements = sorted(placements, key=lambda placement: placement.gres_type is not None)
    for option in (gpu_option,) if gpu_option else usual:
        for placement in placements:
            options = _resources(run, placement, option, settings, native)
            found.setdefault(repr(options), Spelling(placement, option, options))
    return list(found.values())


def _resources(
    run: Run, placement: SlurmPlacement, gpu_option: str, settings: Options, native: Options
) -> Options:
    """The options that sbatch and srun share. `settings` are the target's; `native` ones win."""
    job = run.job
    is_implied = job.nodes == 1 and "ntasks" in native and not job.as_written
    wanted = {
        "job-name": _name(run),
        **settings,
        "partition": placement.partition,
        "nodes": None if is_implied or job.is_written("nodes") else job.nodes,
        # Only where srun starts the command: Lightning, if it finds a count, starts no processes.
        "ntasks-per-node": job.nodes > 1 and job.spread and 1,
        "constraint": placement.feature,
        "cpus-per-task": job.cpus,
        "mem": job.memory_mib and write.size_text(job.memory_mib),
        "time": (wall_s := _wall_time_s(run, placement, native)) and write.time_text(wall_s),
        "nodelist": ",".join(placement.only),
        "exclude": ",".join(placement.excluded),
    }
    ours: Options = {
        name: str(value)
        for name, value in wanted.items()
        if value and native.keys().isdisjoint(_RIVALS.get(name, ()))
    }
    if requeues(job, native):
        ours["requeue"] = None
        if job.is_written("streams"):  # or each allocation would empty the script's output files
            ours["open-mode"] = "append"
    if job.gpus_to_ask_for and not asks_for_gpus(native):
        ours |= _gpus(job.gpus.count, placement, gpu_option)
    merged = ours | native
    if job.as_written and placement.gres_type:
        merged |= _with_type(native, placement.gres_type)
    for name in ours.keys() & native.keys() & {"exclude", "gres"}:
        merged[name] = f"{ours[name]},{native[name]}"
    if "constraint" in ours and (own := native.get("constraint")):
        is_choice = "|" in own and "[" not in own
        merged["constraint"] = f"{ours['constraint']}&" + (f"({own})" if is_choice else own)
    return merged


def _with_type(native: Options, kind: str) -> Options:
    """Those of a script's own options that ask for GPUs with no type, now with this one."""
    typed: Options = {}
    for name, value in native.items():
        if name in _GPU_OPTIONS and (value or "").isdecimal():
            typed[name] = f"{kind}:{value}"
        elif name == "gres":
            typed[name] = re.sub(r"(?<![^,])gpu(?=(:\d+)?(,|$))", f"gpu:{kind}", value or "")
    return typed


def _name(run: Run) -> str:
    """The job's name. An sbatch script's is by default that of its file, as under sbatch."""
    job = run.job
    if job.as_written and not job.name:
        return " ".join(job.as_written.file_name.splitlines())
    return re.sub(r"[^\w.+@=:, -]", "_", job.name or f"gpulane-{run.id}")[:200]


def _gpus(count: int, placement: SlurmPlacement, option: str) -> Options:
    """The option that asks for each node's GPUs."""
    if placement.share:
        return {"gres": placement.share}
    if option == "exclusive":
        return {"exclusive": None}
    if option == "none" or not placement.has_gres:
        return {}
    gres = write.gres_text(count, placement.gres_type)
    return {option: gres if option == "gres" else gres.removeprefix("gpu:")}


def batch_script(job: Job, options: Options, place: Place, unit: str) -> str:
    """The script that sbatch gets. `unit` is a shell word for the unit that it must run.

    A native script's directives stand as they are, and `overrides` has what gpulane changes.
    """
    if "\\" in place.folder:
        raise Refused(
            f"Slurm can't write to {place.folder}, which has a backslash in it",
            fix="Give the target a 'spool' folder.",
        )
    tracking = _tracking(job, place)
    if job.as_written:
        # Here the default name gives way to SBATCH_JOB_NAME.
        tracking |= {} if job.name else {"job-name": options["job-name"]}
        texts = [*words(tracking), *job.native.get("slurm", ())]
    else:
        texts = words(tracking | options | _folder_mount(job, options, place))
    lines = [f"#SBATCH {write.directive_text(text)}" for text in texts]
    if job.as_written and job.as_written.script:
        lines += further_directives(job.as_written.script)
    start = (
        f'export GPULANE_UNIT={unit} GPULANE_BATCH_SCRIPT="$0"',  # it lies in slurmd's spool folder
        f"exec /bin/sh {quote(place.folder)}/{place.run.launcher_name}",
    )
    return "\n".join(["#!/bin/sh", *lines, *start, ""])


def overrides(job: Job, options: Options, native: Options, place: Place) -> Options:
    """For a native script: what flags and settings add, which goes on sbatch's command line."""
    if not job.as_written:
        return {}
    flagged = native_options(replace(job, native={"slurm": job.as_written.from_flags}))
    added = {k: v for k, v in options.items() if k in flagged or (k, v) not in native.items()}
    if not job.name and "job-name" not in flagged:
        added.pop("job-name", None)
    workdir, start = place.workdir or job.workdir, job.as_written.submit_folder
    is_elsewhere = start and not job.as_written.is_submitted_from(workdir)
    if is_elsewhere and not job.is_written("workdir"):
        added["chdir"] = workdir
    return added | _folder_mount(job, native, place)


def _tracking(job: Job, place: Place) -> Options:
    """The options that gpulane needs for its own sake."""
    options: Options = {}
    if not job.is_written("streams"):
        options |= {"output": f"{place.folder.replace('%', '%%')}/{LOG}", "open-mode": "append"}
    if job.after or not job.as_written:
        options["kill-on-invalid-dep"] = "yes"
    return options


def is_in_pyxis(native: Options) -> bool:
    """Whether Pyxis starts the batch script, and so the launcher, in a container."""
    return "container-image" in native or "container-name" in native


def _folder_mount(job: Job, native: Options, place: Place) -> Options:
    """Under Pyxis: the mounts, with those that the launcher needs."""
    if not is_in_pyxis(native):
        return {}
    # A task's own folder has links into the cache, which lies beside the jobs' folders.
    folders = [
        place.folder if place.workdir else posixpath.dirname(posixpath.dirname(place.folder))
    ]
    if place.workdir and not job.is_written("streams"):
        folders.append(place.workdir)
    mounts = (native.get("container-mounts"), *(f"{folder}:{folder}" for folder in folders))
    return {"container-mounts": ",".join(filter(None, mounts))}


def words(options: Mapping[str, str | None]) -> list[str]:
    return [
        f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()
    ]


def is_held(native: Options) -> bool:
    """Whether the job's own options hold it. sbatch takes abbreviations."""
    return any(len(name) > 1 and "hold".startswith(name) for name in native)


def submit_command(run: Run, native: Options, start: Command, array: Array) -> Command:
    """`start` is sbatch, with any words before it and any options of the whole round."""
    options: Options = {}
    # The last goes unheld, since Slurm doesn't check that a held job fits any node.
    if array.is_held and not array.is_last:
        options["hold"] = None
    if run.job.is_array and array.indices:
        options["array"] = array.indices + (f"%{array.limit}" if array.limit else "")
    if waits := list(_waits(array)):
        if "?" in (native.get("dependency") or ""):
            raise Refused(
                "'after' can't be honoured beside a --dependency with '?': Slurm would take "
                "either for enough",
                fix="Run 'gpulane wait' first.",
            )
        options["dependency"] = ",".join(filter(None, [*waits, native.get("dependency")]))
    return (*start, "--parsable", *words(options), array.script, str(array.first))


def _waits(array: Array) -> Iterator[str]:
    if plain := [id for id in array.after if id not in array.after_workers]:
        yield f"afterok:{':'.join(plain)}"
    if array.after_workers:
        yield f"afterany:{':'.join(array.after_workers)}"
    if array.previous:
        yield f"afterany:{array.previous}"


def shell_command(options: Options, folder: str) -> Command:
    return ("srun", "--pty", *words(options), "/bin/sh", f"{folder}/launch.sh")


def needed_time_s(run: Run, native: Options) -> int | None:
    """The least time that one allocation must have."""
    return run.least_time_s if requeues(run.job, native) else run.unit_time_s


def _wall_time_s(run: Run, placement: SlurmPlacement, native: Options) -> int | None:
    """The --time to ask for: a unit's time, and a margin between each two attempts.

    A single attempt gets none, since people ask for exactly what their QoS allows. If Slurm's
    clock wins, its SIGTERM still leaves the launcher time to note the end.
    """
    if not (needed := needed_time_s(run, native)) or not run.job.time_s:
        return None
    whole = max(needed, run.allocation_time_s or 0)
    wanted = whole + (whole // run.job.time_s - 1) * 2 * KILL_DELAY_S
    if requeues(run.job, native) and not run.job.resume and needed < _SHORT_S:
        wanted += 60  # or the time that a requeue takes would be a large part of the attempt's
    return max(needed, min(wanted, placement.most_time_s or wanted))
