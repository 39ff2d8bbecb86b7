"""Tells the launcher about a Slurm node. The hooks are in hooks.sh."""

from __future__ import annotations

import re

from msgspec.structs import replace

from gpulane.job.model import Job
from gpulane.launch.shell import script_beside
from gpulane.launch.site import Site
from gpulane.schedulers.slurm import request

_RESERVE_S = 30  # before Slurm's limit, to list a task's folder and ask for a new allocation


def _reserve_s(job: Job) -> int:
    return min(_RESERVE_S, job.time_s // 20) if job.time_s else _RESERVE_S


def _warning_signal(job: Job, native: request.Options) -> dict[str, str | int | bool | None]:
    """The hooks' parameters for a script's own --signal, where it has several attempts."""
    found = re.fullmatch(r"(?:([RB]+):)?(?:SIG)?(\w+)(?:@(\d+))?", native.get("signal") or "")
    if not (found and job.as_written and job.time_s):
        return dict.fromkeys(("signal", "signal_after", "signals_script", "warned_for"))
    lead_s = int(found[3] or 60)
    has_several = job.pack > 1 or (job.retries and not request.requeues(job, native))
    return {
        "signal": found[2] if has_several else None,
        "signal_after": max(0, job.time_s - lead_s),
        "signals_script": "B" in (found[1] or ""),
        "warned_for": lead_s if job.resume else None,
    }


def launch_site(site: Site, job: Job, way: request.Spelling, native: request.Options) -> Site:
    """The site with Slurm's hooks, for a job that is asked for in this way."""
    keeps_folder = job.is_written("streams")
    if keeps_folder and site.workdir and request.is_in_pyxis(native):
        site = replace(site, workdir=".")  # wherever Pyxis has started it
    # A whole node comes with all its GPUs, of which a job that asks for some gets just those.
    has_own = request.asks_for_gpus(native) or ("exclusive" in native and not job.gpus.count)
    requeues = request.requeues(job, native)
    return replace(
        site,
        requeues=requeues,
        hooks=(script_beside(__file__, "hooks.sh"),),
        parameters={
            "submit_dir": None if keeps_folder else site.workdir or ".",
            "is_as_written": job.as_written is not None,
            "adds_variables": bool(job.env or job.variables),
            **_warning_signal(job, native),
            "assigns_gpus": way.placement.has_gres and way.gpu_option != "none",
            "nodes": job.nodes,
            "spreads": job.spread,
            "reserve": _reserve_s(job) if requeues else None,
        },
        forwarded=("SLURM_JOB_ID",),
        leaves_gpus=has_own or bool(way.placement.share),
        checks_model=not way.placement.is_site_word,
    )
