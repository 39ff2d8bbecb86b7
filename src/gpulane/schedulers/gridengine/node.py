"""Tells the launcher about a Grid Engine node. The hooks are in hooks.sh."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpulane.launch.shell import function, script_beside
from gpulane.launch.site import Run, Site
from gpulane.schedulers.gridengine.cluster import Complex
from gpulane.schedulers.gridengine.placement import GridEnginePlacement
from gpulane.schedulers.gridengine.stopping import cancel_file
from gpulane.targets.batch.handle import SHELL_CODE

_RESERVE_S = 30  # before h_rt's SIGKILL, to list a task's folder and exit


def launch_site(
    site: Site,
    run: Run,
    unit: str,
    gpu: Complex | None,
    sizes_from_one: Sequence[int],
    placement: GridEnginePlacement | None = None,
) -> Site:
    """The site with Grid Engine's hooks.

    `unit` is a shell word for the job's unit. `gpu` is the site's GPU resource, and
    `sizes_from_one` is from `assignment.sizes_from_one`.
    """
    ids_variable = None
    # For any other consumable, this variable holds the amount that was granted.
    if gpu and gpu.type == "RSMAP":
        ids_variable = "SGE_HGR_" + re.sub(r"\W", "_", gpu.name)
    keeps_folder = run.job.is_written("streams")
    return replace(
        site,
        workdir="." if keeps_folder and site.workdir else site.workdir,
        hooks=(
            script_beside(__file__, "hooks.sh"),
            function("find_unit", [f"gpulane_unit={unit}"]),
        ),
        parameters={
            "submit_dir": None if keeps_folder else site.workdir or ".",
            "is_as_written": run.job.as_written is not None,
            "ids_variable": ids_variable,
            "sizes_from_one": " ".join(map(str, sizes_from_one)),
            "cancel_file": cancel_file(run.round),
            "reserve": _RESERVE_S if site.requeues else None,
            "wall_time": placement and placement.wall_time_s,
            "queue_time": placement and placement.most_time_s,
            "code_file": SHELL_CODE,
        },
        forwarded=("JOB_ID", "NSLOTS"),
    )
