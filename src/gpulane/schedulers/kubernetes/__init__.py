"""Kubernetes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpulane.schedulers.descriptor import Scheduler, TargetSpec
from gpulane.schedulers.kubernetes import kubeconfig
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.targets.support import SPREAD_EVENLY, Support, honoured

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup
    from gpulane.diagnosis.contract import SchedulerChecks
    from gpulane.formats.contract import Format
    from gpulane.schedulers.kubernetes.jobs.target import KubernetesTarget

_BY_LABELS = Support("yes", "by the nodes' labels or a claim, and checked on the node")

_SUPPORTS = {
    **honoured("gpus.count"),
    **honoured("cpus", "memory", "disk", "time", "grace", "signal", "image"),
    **honoured("inputs", "data", "outputs", "discard", "pass_env"),
    **honoured("exec", "ports"),
    **honoured("array", "max_parallel", "pack", "retries", "hosts"),
    "pack.auto": SPREAD_EVENLY,
    **dict.fromkeys(("gpus.model", "gpus.memory", "gpus.capability", "gpus.cuda"), _BY_LABELS),
    "gpus.share": Support("no", "only the admin can share cards, by time-slicing or MIG"),
    "resume": Support("yes", "in a new Pod, through the job's file Pod"),
    "python": Support("yes", "built in the task, which must reach the package index"),
    "runtime": Support("approximate", "the cluster's own runtime runs the image"),
    "mounts": Support("yes", "a volume claim's name, or an absolute path on the node"),
    "after": Support("no", "a Job can't wait for another without a client or a controller"),
    "shell": Support("yes", "what a shell writes outside its mounts goes with its Pod"),
    "nodes": Support("no", "a Job can't start its Pods on several nodes together"),
}


def _target() -> type[KubernetesTarget]:
    from gpulane.schedulers.kubernetes.jobs.target import KubernetesTarget

    return KubernetesTarget


def _format() -> Format:
    from gpulane.schedulers.kubernetes.format import FORMAT

    return FORMAT


def _setup() -> type[Setup]:
    from gpulane.schedulers.kubernetes.setup.changes import SETUP

    return SETUP


def _checks() -> SchedulerChecks:
    from gpulane.schedulers.kubernetes.checks import CHECKS

    return CHECKS


SCHEDULER = Scheduler(
    name="kubernetes",
    title="Kubernetes",
    target=TargetSpec(
        load=_target,
        supports=_SUPPORTS,
        settings=KubernetesSettings,
        is_present=kubeconfig.is_configured,
    ),
    format=_format,
    setup=_setup,
    checks=_checks,
)
