"""Tells the launcher about a DIRAC worker. The hooks are in hooks.sh."""

from __future__ import annotations

from msgspec.structs import replace

from gpulane.gpu.catalogue import is_known_word
from gpulane.launch.script import launcher
from gpulane.launch.shell import script_beside
from gpulane.launch.site import Run, Site
from gpulane.schedulers.dirac import sandbox
from gpulane.schedulers.dirac.request import has_grid_files
from gpulane.schedulers.dirac.settings import DiracSettings

_CVMFS_APPTAINER = "/cvmfs/oasis.opensciencegrid.org/mis/apptainer/bin/apptainer"


def launch_script(run: Run, settings: DiracSettings, workdir: str | None) -> str:
    """The text of launch.sh.

    The logs are files, since DIRAC mangles binary output and drops an unfinished last line.
    """
    job = run.job
    runtimes = ["apptainer", "singularity", _CVMFS_APPTAINER, "podman", "docker"]
    if settings.apptainer:
        runtimes.insert(0, settings.apptainer)
    most_bytes = None if settings.grid_storage else sandbox.usable_bytes(settings.max_sandbox)
    site = Site(
        folder=".gpulane",
        workdir=workdir,
        carries=True,
        hooks=tuple(script_beside(__file__, name) for name in ("element.sh", "hooks.sh")),
        parameters={
            "input_folder": sandbox.FOLDER,
            "has_grid_files": has_grid_files(job),
            "most_bytes": most_bytes,
            "gpus": job.gpus.count,
            "hands_over": job.hand_over,
        },
        runtimes=tuple(runtimes),
    )
    if any(settings.tag_map.has_word(m) and not is_known_word(m) for m in job.gpus.models):
        # Its tag has placed the job, and the driver needn't know the site's word.
        job = replace(job, gpus=replace(job.gpus, models=()))
    return launcher(replace(run, job=job), site)
