"""Slurm."""

from __future__ import annotations

from shutil import which
from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.slurm.settings import SlurmSettings
from gpulane.targets.support import CUDA_CHECKED_ON_NODE, DISK_NOT_RESERVED, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.formats.contract import Format
    from gpulane.schedulers.slurm.target import SlurmTarget

_SUPPORTS = {
    **honoured("gpus.count", "gpus.model", "gpus.memory", "gpus.capability"),
    **honoured("cpus", "memory", "time", "grace", "signal", "resume", "image", "runtime"),
    "disk": DISK_NOT_RESERVED,
    **honoured("inputs", "data", "outputs", "discard", "mounts", "pass_env", "python"),
    **honoured("pack.auto", "exec", "ports"),
    **honoured("array", "max_parallel", "pack", "retries", "after", "nodes", "hosts", "shell"),
    "gpus.cuda": CUDA_CHECKED_ON_NODE,
    "gpus.share": Support(
        "no", "Slurm shares a card only where the site offers shards or MPS", unless="share_gpus"
    ),
}


def _target() -> type[SlurmTarget]:
    from gpulane.schedulers.slurm.target import SlurmTarget

    return SlurmTarget


def _format() -> Format:
    from gpulane.schedulers.slurm.format import FORMAT

    return FORMAT


def _setup() -> type[Setup]:
    from gpulane.schedulers.slurm.setup.changes import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.slurm.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="slurm",
    title="Slurm",
    target=TargetSpec(
        load=_target,
        supports=_SUPPORTS,
        settings=SlurmSettings,
        is_present=lambda: bool(which("sbatch")),
    ),
    format=_format,
    setup=_setup,
    checks=_checks,
)
