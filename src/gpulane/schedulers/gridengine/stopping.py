"""Give a cancelled job a SIGTERM, through a file in its folder, before qdel's SIGKILL.

qsub's -notify is of no use: it also sends SIGUSR1 before a suspension, which kills most programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from shlex import quote

from gpulane.launch.record import shell_reader
from gpulane.targets.batch import records
from gpulane.targets.batch.handle import BatchHandle

_PATIENCE_S = 15


def asking(handle: BatchHandle, round: int) -> str:
    """A script that asks a round's tasks to stop, and waits a while until they have."""
    touching = f"touch {quote(f'{handle.folder}/{cancel_file(round)}')} || exit 0\n"
    return touching + _waiting(records.reading(handle, round))


def awaiting(handle: BatchHandle, round: int, units: Sequence[int]) -> str:
    """A script that waits a while until these units run no task."""
    names = " ".join(f"{round}.{unit}" for unit in units)
    return _waiting(f"cd {quote(handle.folder)}/records && echo {names} | xargs cat 2>/dev/null")


def _waiting(reading: str) -> str:
    return (
        f"{shell_reader()}waited=0\n"
        f"while ({reading}) | gpulane_any_task_runs; do\n"
        f"    [ $((waited += 1)) -le {_PATIENCE_S} ] || break\n"
        "    sleep 1\n"
        "done"
    )


def cancel_file(round: int) -> str:
    """The name of the file in the job's folder that hooks.sh watches for."""
    return f"cancelled.{round}"
