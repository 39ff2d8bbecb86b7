"""Scripts for the submit host that end single tasks.

A launcher gets its list of cancelled tasks from attributes of its job's ad, which HTCondor also
gives the jobs that it has yet to make. One that runs is told through the way in.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from shlex import quote

from gpulane.job.spans import Spans
from gpulane.launch import cancelling
from gpulane.schedulers.htcondor import way_in
from gpulane.schedulers.htcondor.handle import HTCondorHandle

DONE = "gpulane-listed"


def noting(handle: HTCondorHandle, tasks: Spans) -> str:
    """Adds an attribute, under a name of its own so that no other is overwritten."""
    value = quote('"' + cancelling.list_text(tasks).replace("\n", ",") + '"')
    name = f"GpulaneCancelled{os.urandom(4).hex()}"
    ours = quote(f'GpulaneJob == "{handle.extra.label}"')
    query = f"-constraint {ours} -af ClusterId"
    return (
        f"found=$(condor_q {query}) || exit\n"
        f'[ -n "$found" ] || found=$(condor_q -factory {query}) || exit\n'
        f'for id in $(echo "$found" | uniq); do condor_qedit "$id" {name} {value} || exit; done'
    )


def telling(handle: HTCondorHandle, unit: int, round: int, tasks: Spans) -> str:
    """Adds the tasks to the list of a unit that runs, and then prints DONE."""
    adding = f"{cancelling.adding(tasks, round)} && echo {DONE}"
    return f"{{\n{way_in.entering(handle, unit, adding, has_terminal=False)}\n}} </dev/null"


def listing(handle: HTCondorHandle, units: Iterable[int], *, only_running: bool = False) -> str:
    """Prints a line with the ProcId of each of these units that is in the queue."""
    running = " && JobStatus == 2" if only_running else ""
    return f"condor_q -constraint {quote(_constraint(handle, units) + running)} -af ProcId"


def removing(handle: HTCondorHandle, units: Iterable[int]) -> str:
    return f"condor_rm -constraint {quote(_constraint(handle, units))}"


def _constraint(handle: HTCondorHandle, units: Iterable[int]) -> str:
    units = list(units)
    terms = (
        f"ClusterId == {part.id} && ProcId >= {first} && ProcId < {end}"
        for part in handle.parts
        if part.id
        for first, end in part.indices_of(units)
    )
    return f'GpulaneJob == "{handle.extra.label}" && ({" || ".join(terms) or "false"})'
