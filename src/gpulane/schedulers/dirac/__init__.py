"""The DIRAC grid."""

from __future__ import annotations

from shutil import which
from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.dirac.settings import DiracSettings
from gpulane.targets.support import DISK_NOT_RESERVED, SPREAD_EVENLY, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.formats.contract import Format
    from gpulane.schedulers.dirac.target import DiracTarget

_BY_TAG = Support(
    "approximate",
    "DIRAC places it only if the target's 'tag_map' has a tag for it; a worker that falls short "
    "fails the task before its command",
)
_ON_THE_WORKER = Support(
    "approximate", "DIRAC can't place by it; a worker that falls short fails the task at once"
)
SECRETS_KEPT = "the values stay in the server's sandbox store, even after 'gpulane clean'"
_SUPPORTS = {
    **honoured("cpus", "memory", "time", "grace", "signal", "runtime"),
    "resume": Support("no", "a job on the grid can't queue itself again with its files"),
    "disk": DISK_NOT_RESERVED,
    **honoured("discard", "mounts"),
    **honoured("array", "pack", "retries"),
    "pack.auto": SPREAD_EVENLY,
    "gpus.count": _BY_TAG,
    "gpus.model": _BY_TAG,
    "gpus.memory": _BY_TAG,
    "gpus.capability": _ON_THE_WORKER,
    "gpus.cuda": _ON_THE_WORKER,
    "gpus.share": Support("no", "each site decides who shares a card"),
    "image": Support("yes", "on CVMFS or in a registry"),
    "inputs": Support("yes", "up to the sandbox's limit, usually 10 MiB"),
    "data": Support("yes", "in the sandbox, with the inputs"),
    "outputs": Support("yes", "above the sandbox's limit they need grid storage"),
    "pass_env": Support("no", SECRETS_KEPT, unless="allow_pass_env"),
    "max_parallel": Support("no", "DIRAC has no limit on one job's tasks"),
    "after": Support("no", "DIRAC has no dependencies between jobs"),
    **dict.fromkeys(("exec", "ports"), Support("no", "a grid worker takes no connections")),
    "nodes": Support("no", "a grid job gets one worker"),
    "hosts": Support("no", "DIRAC places by site, which is the target's setting 'site'"),
    "shell": Support("no", "the grid has no interactive mode"),
}


def _target() -> type[DiracTarget]:
    from gpulane.schedulers.dirac.target import DiracTarget

    return DiracTarget


def _format() -> Format:
    from gpulane.schedulers.dirac.format import FORMAT

    return FORMAT


def _setup() -> type[Setup]:
    from gpulane.schedulers.dirac.setup.changes import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.dirac.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="dirac",
    title="DIRAC",
    target=TargetSpec(
        load=_target,
        supports=_SUPPORTS,
        settings=DiracSettings,
        is_present=lambda: bool(which("dirac-wms-job-submit")),
    ),
    format=_format,
    setup=_setup,
    checks=_checks,
)
