"""The embedded queue's descriptor."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.local.settings import LocalSettings
from gpulane.targets.support import DISK_NOT_RESERVED, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.job.model import Job
    from gpulane.schedulers.local.target import LocalTarget

_MOST_SIMULATED_NODES = 64


def _why_not_simulated(job: Job) -> str | None:
    if not job.spread:
        return "this machine is a single node, and a script that starts its own ranks needs more"
    if job.nodes > _MOST_SIMULATED_NODES:
        return f"this machine is a single node, and simulates at most {_MOST_SIMULATED_NODES}"
    return None


_SUPPORTS = {
    **honoured(
        "gpus.count", "gpus.model", "gpus.memory", "gpus.capability", "gpus.cuda", "gpus.share"
    ),
    **honoured("time", "grace", "signal", "resume", "python", "image", "runtime"),
    **honoured("inputs", "data", "outputs", "discard", "mounts", "pass_env"),
    **honoured("exec", "ports"),
    **honoured("array", "max_parallel", "retries", "after", "hosts", "shell"),
    "cpus": Support("yes", "counted, not confined"),
    "memory": Support("yes", "counted, not confined"),
    "disk": DISK_NOT_RESERVED,
    "pack": Support("yes", "there is no overhead to save, so tasks run one by one"),
    "pack.auto": Support("yes", "a free GPU always takes the next task"),
    "nodes": Support(
        "no",
        "one machine can only simulate several nodes",
        unless="simulate",
        advice="To debug it on simulated nodes, add --simulate T4:2.",
        obstacle=_why_not_simulated,
    ),
}


def _target() -> type[LocalTarget]:
    from gpulane.schedulers.local.target import LocalTarget

    return LocalTarget


def _setup() -> type[Setup]:
    from gpulane.schedulers.local.setup import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.local.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="local",
    title="the embedded queue",
    target=TargetSpec(
        load=_target,
        supports=_SUPPORTS,
        settings=LocalSettings,
        is_present=lambda: sys.platform == "linux",
    ),
    setup=_setup,
    checks=_checks,
)
