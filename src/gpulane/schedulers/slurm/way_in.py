"""The way into a running job: a further step in its allocation."""

from __future__ import annotations

from shlex import quote

from gpulane.job.model import Job
from gpulane.launch.shell import assignments, script_beside
from gpulane.schedulers.slurm.handle import SlurmHandle


def entering(
    handle: SlurmHandle, job: Job, unit: int, node: int, script: str, *, has_terminal: bool
) -> str:
    """A script for the submit host, which runs this one on a node of the unit. See way_in.sh."""
    part = next(part for part in handle.parts if unit in part.units)
    # The launcher of a job that is not spread runs on the first node alone.
    is_plain = node > 0 and not job.spread
    folder = job.workdir if is_plain and job.workdir else handle.folder
    there = f"cd {quote(folder)} || cd {quote(handle.folder)} || exit\n"
    if is_plain:
        there += "gpulane_is_plain=1\n"
    if not has_terminal:  # an unbuffered step writes to a terminal, which programs would adorn
        script = f"{{\n{script}\n}} | cat"
    settings = {
        "id": part.id,
        "index": part.indices_of([unit])[0][0],
        "own": f"/{handle.folder.rpartition('/')[2]}/{handle.script}",
        "clusters": handle.clusters,
        "node": node,
        "streams": "--pty" if has_terminal else "--unbuffered",
        "script": there + script,
    }
    return f"{assignments('_gpulane_', settings)}\n{script_beside(__file__, 'way_in.sh')}"
