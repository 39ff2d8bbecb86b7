"""HTCondor."""

from __future__ import annotations

from shutil import which
from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.htcondor.settings import HTCondorSettings
from gpulane.targets.support import SPREAD_EVENLY, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.formats.contract import Format
    from gpulane.schedulers.htcondor.target import HTCondorTarget

_SUPPORTS = {
    **honoured("gpus.count", "gpus.model", "gpus.memory", "gpus.capability", "gpus.cuda"),
    **honoured("cpus", "memory", "disk", "time", "grace", "image", "runtime"),
    **honoured("inputs", "data", "outputs", "discard", "pass_env"),
    **honoured("array", "max_parallel", "pack", "retries", "after", "hosts"),
    "pack.auto": SPREAD_EVENLY,
    **honoured("resume", "signal", "python"),
    "gpus.share": Support("no", "HTCondor gives each job cards of its own"),
    "mounts": Support("yes", "with an image, the execute host needs a runtime on PATH"),
    "shell": Support("yes", "what it writes in its scratch folder goes when it ends"),
    **dict.fromkeys(("exec", "ports"), Support("yes", "where the site allows condor_ssh_to_job")),
    "nodes": Support("no", "gpulane doesn't use HTCondor's parallel universe"),
}


def _target() -> type[HTCondorTarget]:
    from gpulane.schedulers.htcondor.target import HTCondorTarget

    return HTCondorTarget


def _format() -> Format:
    from gpulane.schedulers.htcondor.format import FORMAT

    return FORMAT


def _setup() -> type[Setup]:
    from gpulane.schedulers.htcondor.setup.changes import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.htcondor.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="htcondor",
    title="HTCondor",
    target=TargetSpec(
        load=_target,
        supports=_SUPPORTS,
        settings=HTCondorSettings,
        is_present=lambda: bool(which("condor_submit")),
    ),
    format=_format,
    setup=_setup,
    checks=_checks,
)
