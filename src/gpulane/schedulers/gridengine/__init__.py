"""Grid Engine."""

from __future__ import annotations

from shutil import which
from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.gridengine.settings import GridEngineSettings
from gpulane.targets.support import CUDA_CHECKED_ON_NODE, DISK_NOT_RESERVED, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.formats.contract import Format
    from gpulane.schedulers.gridengine.target import GridEngineTarget

_SUPPORTS = {
    **honoured("gpus.count", "gpus.model", "gpus.memory", "gpus.capability"),
    **honoured("cpus", "memory", "time", "grace", "signal", "resume", "image", "runtime"),
    "disk": DISK_NOT_RESERVED,
    **honoured("inputs", "data", "outputs", "discard", "mounts", "pass_env", "python"),
    **honoured("array", "max_parallel", "pack", "pack.auto", "retries", "after", "hosts", "shell"),
    "gpus.cuda": CUDA_CHECKED_ON_NODE,
    "gpus.share": Support("no", "Grid Engine gives each job whole GPUs"),
    **dict.fromkeys(("exec", "ports"), Support("no", "Grid Engine has no way into a batch job")),
    "nodes": Support("no", "how a job reaches its other hosts differs from site to site"),
}


def _is_present() -> bool:
    return bool(which("qsub") and which("qconf"))  # other schedulers have a qsub too


def _target() -> type[GridEngineTarget]:
    from gpulane.schedulers.gridengine.target import GridEngineTarget

    return GridEngineTarget


def _format() -> Format:
    from gpulane.schedulers.gridengine.format import FORMAT

    return FORMAT


def _setup() -> type[Setup]:
    from gpulane.schedulers.gridengine.setup.changes import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.gridengine.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="gridengine",
    title="Grid Engine",
    target=TargetSpec(
        load=_target, supports=_SUPPORTS, settings=GridEngineSettings, is_present=_is_present
    ),
    format=_format,
    setup=_setup,
    checks=_checks,
)
