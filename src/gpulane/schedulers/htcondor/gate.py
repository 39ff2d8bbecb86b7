"""The gate: a small job on the submit host that carries out `after`, with no client alive.

The waiting job matches no machine until the gate, which reads the event logs of the jobs before
it, edits one attribute. Unlike a hold, that also covers jobs that HTCondor has yet to make.
"""

from __future__ import annotations

from collections.abc import Sequence
from shlex import quote

from gpulane.launch import files
from gpulane.launch.shell import script_beside
from gpulane.launch.site import Run
from gpulane.schedulers.htcondor import units
from gpulane.schedulers.htcondor.format.write import escaped

READY = "MY.GpulaneReady"
WAITING_LINES = (f"{READY} = false", f"requirements = {READY}")
COLLECTING = "collect.sh"  # gives a job that had no launcher a folder with its outputs
_OPEN = "insist edit GpulaneReady true\ncondor_reschedule\nexit 0\n"
# The files are hard links. GNU tar ends with 1 if another follower links one while it is read.
_PACKING = """\
tar -cf followed.part -C followed . || { [ $? = 1 ] && tar --version | grep -q GNU; } || exit
mv followed.part followed.tar"""


def script(follower: Run, earlier: Sequence[tuple[Run, str]]) -> str:
    """The gate's script. `earlier` has each job to follow, with the path of its event log."""
    calls = "".join(f"follow {run.id} {quote(log)} {run.units}\n" for run, log in earlier)
    if follower.follows:
        calls += "take_outputs\n"
    return f"#!/bin/sh\n{script_beside(__file__, 'sh', 'gate.sh')}\n{calls}{_OPEN}"


def gathering(run: Run, folder: str) -> str:
    """The text of gather.sh, which packs the outputs that the job takes as followed.tar."""
    lines = ["umask 077"]
    for other in run.follows:
        token = other.folder.rpartition("-")[2]
        collecting = f"[ ! -f {COLLECTING} ] || /bin/sh ./{COLLECTING}"
        lines.append(f"(cd {quote(other.folder)} && {{ {collecting}; }}) 2>/dev/null")
        lines.append(f"(\n{units.receiving_all(other.folder, token)}\n) || exit")
    lines += [f"{files.gathering(run, folder)} && cd {quote(folder)} || exit", _PACKING]
    return "".join(f"{line}\n" for line in lines)


def submit_file(run: Run, folder: str, label: str) -> str:
    """The gate's submit file. `label` is the waiting job's, and $(follower) its cluster."""
    waiting = f'GpulaneJob == \\"{label}\\" && !GpulaneReady'
    lines = [
        "universe = scheduler",
        f"batch_name = gpulane-{run.id}-after",
        "executable = /bin/sh",
        f"initialdir = {escaped(folder)}",
        f"arguments = after.sh {label}",
        "getenv = PATH, HOME, CONDOR_CONFIG, _CONDOR_*",
        "MY.GpulaneFollower = $(follower)",
        "# Without its gate the job would wait for ever, so it goes if the gate leaves first.",
        f'MY.OtherJobRemoveRequirements = "{waiting}"',
        "on_exit_remove = ExitCode =?= 0",
        "queue",
    ]
    return "".join(f"{line}\n" for line in lines)
