"""A unit's folder on the submit host, units/ROUND.UNIT, through which its tasks' files travel.

HTCondor sends the folder to each start of the unit, and adds to it whenever a start ends in an
orderly way: by itself, or by an eviction, a hold or a removal. Until then it may be an empty file.

| File | Is |
| --- | --- |
| TASK.ATTEMPT.BYTES.tar | a task's folder. It is whole if it has that size |
| TASK.ATTEMPT.home | a mark: that archive has been passed on, as tasks/TASK.tar |
| START.notes | that start's attempts, and how they ended |
| START.out | its stream, which also tells that of a start that was killed: see `keeps_streams` |
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from shlex import quote

from gpulane.launch.record import shell_reader
from gpulane.launch.shell import script_beside
from gpulane.launch.site import Run

# HTCondor holds a job that is evicted before it has this folder, so it arrives as input, empty.
OUTGOING = "outgoing"


def folder(round: int, unit: int | str) -> str:
    return f"units/{round}.{unit}"


def is_pack(run: Run) -> bool:
    return min(run.job.pack, run.count) > 1


def keeps_streams(run: Run) -> bool:
    """Whether a start is sent the earlier ones' output, as each may end several attempts."""
    return is_pack(run) or run.job.retries > 0


def submit_lines(run: Run) -> Iterator[str]:
    yield "when_to_transfer_output = ON_EXIT_OR_EVICT"
    yield "MY.SpoolOnEvict = false"  # the schedd's spool is deleted with a job that is removed
    yield "want_graceful_removal = true"
    yield f"transfer_input_files = {OUTGOING}, {folder(run.round, '$(Process)')}"
    yield f"transfer_output_files = {OUTGOING}/"


def making(job_folder: str, run: Run, packed: Container[int]) -> str:
    """A script that makes the round's folders, and gives them the archives of these tasks."""
    maker = "make_folders" if keeps_streams(run) else "make_placeholders"
    return "\n".join(
        [
            library(job_folder),
            f"mkdir -p {OUTGOING} tasks units && {maker} {run.round} {run.units} || exit",
            *(
                f"send_again {folder(run.round, run.unit_of(task) or 0)} {task} {attempt - 1} "
                "|| exit"
                for task, attempt in run.again
                if task in packed
            ),
        ]
    )


def listing(job_folder: str, round: int, skipping: str) -> str:
    """A script that lists what has come of the units that have begun. `skipping` is awk."""
    begun = f'$1 == "stream" && $2 == {round} && !($3 in skip)'
    return f"{library(job_folder)}\nls | awk -F . {quote(f'{skipping} {begun}')} | list_arrivals"


def arrived(listed: str) -> set[tuple[int, int]]:
    """From the output of `listing`: each task and attempt whose archive has come whole."""
    found = re.findall(r"^(\d+) (\d+) units/", listed, re.MULTILINE)
    return {(int(task), int(attempt)) for task, attempt in found}


def receiving(job_folder: str, run: Run, tasks: Iterable[int]) -> str:
    """A script that passes on what has arrived for these tasks, for a `Disk` to unpack."""
    units = sorted({unit for unit in map(run.unit_of, tasks) if unit is not None})
    names = " ".join(folder(run.round, unit) for unit in units)
    return f"{library(job_folder)}\necho {names} | receive {quote(run.token)}"


def receiving_all(job_folder: str, token: str) -> str:
    return f"{library(job_folder)}\nall_units | receive {quote(token)}"


def emptying(job_folder: str, token: str, round: int) -> str:
    """As `receiving_all`, for a round that has ended, whose units need their archives no more."""
    return f"{library(job_folder)}\nempty_units {quote(token)} {round}"


def library(job_folder: str) -> str:
    """Enters the job's folder, if it is still there, and defines the functions of sh/units.sh."""
    functions = shell_reader() + script_beside(__file__, "sh", "units.sh")
    return f"umask 077\ncd {quote(job_folder)} 2>/dev/null || exit 0\n{functions}"
