"""Write an sbatch script, and spell values as Slurm takes them."""

from __future__ import annotations

import re

from gpulane.errors import Refused
from gpulane.formats import batch_script, script
from gpulane.formats.writer import Writing

_CAN_SAY = (
    *("gpus.model", "time", "grace", "runtime", "mounts", "workdir", "pass_env", "max_parallel"),
    "nodes",
)
_LONGEST_SIGNAL_S = 65535


def quote(value: str) -> str:
    """A value as it must stand on an #SBATCH line."""
    if re.search(r"[\n\r]", value):
        raise Refused(f"an #SBATCH line can't hold a line break: {value!r}")
    if re.fullmatch(r"[\w@%+=:,./|&*\[\]-]+", value):
        return value
    return '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'


def directive_text(option: str) -> str:
    """What follows #SBATCH for one option, given as one argument: `--comment=a b`."""
    found = re.fullmatch(r"(--[\w-]+)[= ](.*)|(-\w) ?(.+)", option, re.DOTALL)
    if not found:
        return quote(option)
    return f"{found[1]}={quote(found[2])}" if found[1] else f"{found[3]} {quote(found[4])}"


def time_text(seconds: int) -> str:
    """Spell a time as [DAYS-]HH:MM:00, rounded up to whole minutes as Slurm would."""
    hours, minutes = divmod(-(-seconds // 60), 60)
    days, hours = divmod(hours, 24)
    clock = f"{hours:02}:{minutes:02}:00"
    return f"{days}-{clock}" if days else clock


def size_text(mib: int) -> str:
    return f"{mib // 1024}G" if mib % 1024 == 0 else f"{mib}M"


def gres_text(count: int, gres_type: str | None = None) -> str:
    return f"gpu:{gres_type}:{count}" if gres_type else f"gpu:{count}"


def write(writing: Writing) -> str:
    """The job as an sbatch script."""
    job = writing.job
    writing.can_say(_CAN_SAY)
    tokens = {"GPULANE_JOB": "%j"}
    if job.is_array:
        tokens = {"GPULANE_JOB": "%A", **writing.numbering.tokens("%a")}
    named, rest = batch_script.file_directives(writing.streams, tokens, r"[%\\\n\r]")
    name = job.name and writing.respelt("name", job.name, _one_line(job.name), "on a line")
    options = {  # one whose value is false is left out
        "job-name": name,
        **_resources(writing),
        "array": _array(writing),
        "chdir": job.workdir != "." and job.workdir,
        "input": named.stdin,
        "output": named.stdout,
        "error": named.stderr != named.stdout and named.stderr,
        "open-mode": named.append and named.stdout and "append",
    }
    directives = [f"--{key}={quote(str(value))}" for key, value in options.items() if value]
    first, work = batch_script.interpreter_and_work(job, rest)
    if job.image:
        writing.image_name()  # for its warning
    job_id = '"$SLURM_ARRAY_JOB_ID"' if job.is_array else '"$SLURM_JOB_ID"'
    if job.nodes > 1 and job.spread:
        first, work = "#!/bin/bash", _on_each_node(script.contained(job))
    body = script.body(
        job, task=writing.numbering.task_word, job_id=job_id, streams=rest, work=work
    )
    body = batch_script.ending_directives(body, ("#SBATCH", "#SLURM"), "sbatch")
    # sbatch obeys these two schedulers' directives even below the first command.
    if re.search(r"(?m)^#(?:PBS|BSUB)", body) and "--ignore-pbs" not in writing.native:
        directives.append("--ignore-pbs")
    directives += map(directive_text, writing.native)
    return batch_script.assemble(first, "#SBATCH", directives or ["--nodes=1"], body)


def _one_line(text: str) -> str:
    return re.sub(r"[\n\r]", " ", text)


def _resources(writing: Writing) -> dict[str, object]:
    """The options for resources, by long name. One whose value is false is not needed."""
    job = writing.job
    if job.time_s and job.time_s % 60:
        writing.warn("time", "is rounded up to a whole minute")
    if job.grace_s and job.grace_s > _LONGEST_SIGNAL_S:
        writing.warn("grace", f"is cut to Slurm's longest, {_LONGEST_SIGNAL_S} seconds")
    count = 0 if job.is_written("gpus.count") else job.gpus.count
    return {
        "nodes": job.nodes > 1 and not job.is_written("nodes") and job.nodes,
        "ntasks-per-node": job.nodes > 1 and job.spread and job.cpus and 1,
        "gres": count and gres_text(count, _gres_type(writing)),
        "cpus-per-task": job.cpus,
        "mem": job.memory_mib and size_text(job.memory_mib),
        "time": job.time_s and time_text(job.time_s),
        "signal": job.grace_s and f"B:TERM@{min(job.grace_s, _LONGEST_SIGNAL_S)}",
    }


def _gres_type(writing: Writing) -> str | None:
    """The likely GRES type of the job's card, if it names exactly one."""
    models = writing.job.gpus.models
    if len(models) > 1:
        writing.warn(
            "gpus.model", "is left out: --gres takes one type. Try the site's --constraint"
        )
    if len(models) != 1:
        return None
    gres_type = re.sub(r"[^a-z0-9._-]+", "_", models[0].lower())
    reason = "the usual form of a GRES type: see the site's own with sinfo -o %G"
    return writing.respelt("gpus.model", models[0], gres_type, reason)


def _array(writing: Writing) -> str | None:
    job = writing.job
    if not job.is_array:
        return None
    return writing.numbering.text + (f"%{job.max_parallel}" if job.max_parallel else "")


def _on_each_node(work: str) -> str:
    """A command that runs `work` once on each node."""
    if "GPULANE_NODE_RANK" in work:
        work = f'export GPULANE_NODE_RANK="$SLURM_NODEID"\n{work}'
    return f"srun --ntasks-per-node=1 {script.as_one_command(work)}"
