"""Spell a placed job as qsub's options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from shlex import join, quote

from gpulane.errors import Refused
from gpulane.launch.site import Run
from gpulane.schedulers.gridengine import queue
from gpulane.schedulers.gridengine.format import write
from gpulane.schedulers.gridengine.native import Native
from gpulane.schedulers.gridengine.placement import GridEnginePlacement
from gpulane.targets.batch.array import Array, Command
from gpulane.targets.batch.handle import LOG
from gpulane.targets.batch.spool import Place


def tag(run: Run) -> str:
    """The context that marks the round's jobs."""
    return f"gpulane={run.token}.{run.round}"


def resources(
    run: Run,
    placement: GridEnginePlacement,
    queues: Sequence[str],
    project: str | None,
    native: Native,
) -> list[list[str]]:
    """The options that qsub and qrsh share. The job's own come last, and so win."""
    job = run.job
    unnamed = job.as_written.file_name if job.as_written else f"gpulane-{run.id}"
    wanted = {
        "-N": [write.job_name(job.name or unnamed)],
        "-P": [project or ""],
        "-q": [",".join(placement.instances or queues)],
        "-pe": [placement.pe or "", str(job.cpus)],
    }
    ours = [[name, *values] for name, values in wanted.items() if values[0]]
    ours = [option for option in ours if option[0] == "-q" or not native.has(option[0])]
    ours += [["-l", f"{name}={value}"] for name, value in placement.resources.items()]
    return sorted(ours + native.options, key=lambda option: option != ["-clear"])


def batch_script(run: Run, options: list[list[str]], place: Place) -> str:
    """The script that qsub gets. Its argument is the first unit of its part.

    It reads the same in sh and csh, since a native script's own shell runs it.
    """
    folder, written = place.folder, run.job.as_written
    if found := re.search(r"\$(HOME|USER|JOB_ID|JOB_NAME|HOSTNAME|TASK_ID)", folder):
        raise Refused(
            f"Grid Engine would expand {found[0]} in the job's folder {folder}",
            fix="Give the target a 'spool' folder without it; ~ stands for your home.",
        )
    tracking = [["-ac", tag(run)]]
    if not run.job.is_written("streams"):
        tracking += [["-cwd"], ["-o", LOG], ["-j", "y"]]
    elif not run.job.is_written("workdir") and not (
        written and written.is_submitted_from(run.job.workdir)
    ):
        tracking.append(["-wd", place.workdir or run.job.workdir])
    if not written:
        tracking.append(["-S", "/bin/sh"])
    return "\n".join(
        [
            "#!/bin/sh",
            *("#$ " + " ".join(map(write.quote, option)) for option in options + tracking),
            write.without_directives(f'exec /bin/sh {quote(folder)}/{run.launcher_name} "$1"\n'),
        ]
    )


def submit_command(run: Run, native: Native, array: Array) -> Command:
    options = []
    if run.job.is_array and array.indices:
        options += ["-t", array.indices]
    if array.limit and array.indices:
        options += ["-tc", str(array.limit)]
    if array.is_held:
        options.append("-h")
    holds = [*array.after]
    if array.previous:
        holds.append(array.previous)
    holds += [option[-1] for option in native.options if option[0] == "-hold_jid"]
    if not native.has("-now"):
        holds.append(f"{queue.TOKEN_HOLD}{run.token}")
    if holds:
        options += ["-hold_jid", ",".join(holds)]
    return ("qsub", "-terse", *options, array.script, str(array.first))


def trial_script(options: list[list[str]]) -> str:
    """A script that asks if any queue could run such a job. qsub's `-w v` submits nothing."""
    words = (word for option in options for word in option)
    return f"{join(['qsub', *words, '-w', 'v', '-b', 'y', 'true'])} 2>&1 && echo taken || :"


def shell_command(options: list[list[str]]) -> Command:
    words = (word for option in options for word in option)
    return ("qrsh", "-now", "no", "-pty", "y", "-cwd", "-v", "TERM", *words, "/bin/sh", "launch.sh")
