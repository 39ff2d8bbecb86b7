"""What a target does with each part of a job. Refusals, warnings and the docs' table follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from gpulane.errors import BadInput, Refused, did_you_mean

if TYPE_CHECKING:
    from gpulane.job.description import Description
    from gpulane.job.model import Job
    from gpulane.targets.settings import TargetSettings


class Support(Struct, frozen=True):
    """`approximate` warns with the note and `no` refuses with it. With `yes` it is for the docs."""

    level: Literal["yes", "approximate", "no"]
    note: str = ""
    unless: str = ""  # a setting of the target that, if it is yes, turns a refusal into a warning
    advice: str = ""  # how to give that setting, where it is no plain yes
    obstacle: Callable[[Job], str | None] | None = None  # says why a job is refused even so


YES = Support("yes")
CUDA_CHECKED_ON_NODE = Support(
    "approximate", "the scheduler doesn't know the drivers, so a task checks it on its node"
)
DISK_NOT_RESERVED = Support("approximate", "no space is set aside: a task uses what is free")
SPREAD_EVENLY = Support(
    "approximate", "its nodes share no files, so the tasks are spread evenly beforehand"
)

FEATURES: dict[str, Callable[[Job], object]] = {
    "gpus.count": lambda job: job.gpus.count > 1,
    "gpus.model": lambda job: job.gpus.models,
    "gpus.memory": lambda job: job.gpus.memory_mib,
    "gpus.capability": lambda job: job.gpus.min_capability or job.gpus.max_capability,
    "gpus.cuda": lambda job: job.gpus.cuda,
    "gpus.share": lambda job: job.gpus.share,
    "cpus": lambda job: job.cpus,
    "memory": lambda job: job.memory_mib,
    "disk": lambda job: job.disk_mib,
    "time": lambda job: job.time_s,
    "grace": lambda job: job.grace_s,
    "signal": lambda job: job.signal != "TERM",
    "python": lambda job: job.python,
    "image": lambda job: job.image,
    "runtime": lambda job: job.runtime and job.image,
    "inputs": lambda job: job.inputs,
    "data": lambda job: job.data,
    "outputs": lambda job: job.outputs,
    "discard": lambda job: job.discard,
    "mounts": lambda job: job.mounts,
    "pass_env": lambda job: job.pass_env,
    "array": lambda job: job.tasks > 1,
    "max_parallel": lambda job: job.max_parallel and job.max_parallel < job.tasks,
    "pack": lambda job: job.pack > 1,
    "pack.auto": lambda job: job.auto_pack and job.tasks > 1,
    "retries": lambda job: job.retries,
    "resume": lambda job: job.resume,
    "after": lambda job: job.after,
    "nodes": lambda job: job.nodes > 1,
    "hosts": lambda job: job.hosts,
    "ports": lambda job: job.ports,  # and the command `forward`
    "shell": lambda job: False,
    "exec": lambda job: False,
}


_NOT_NAMED = Support("no", "this target doesn't offer it")


def honoured(*features: str) -> dict[str, Support]:
    """Declare that a target honours these features in full."""
    return dict.fromkeys(features, YES)


def in_effect(declared: Mapping[str, Support], settings: TargetSettings) -> dict[str, Support]:
    """What a target with these settings does with every feature. One it doesn't name is refused."""
    for feature in declared.keys() - FEATURES.keys():
        advice = did_you_mean(feature, list(FEATURES))
        raise BadInput(f"the plug-in declares an unknown feature '{feature}'", fix=advice)
    supports = {feature: declared.get(feature, _NOT_NAMED) for feature in FEATURES}
    for feature, support in supports.items():
        if support.unless and getattr(settings, support.unless):
            supports[feature] = Support("approximate", support.note, obstacle=support.obstacle)
    return supports


def refusal(target: str, feature: str, support: Support, where: str | None = None) -> Refused:
    fix = "Do without it, or pick another target with --on."
    if support.advice:
        fix += f" {support.advice}"
    elif support.unless:
        flag = support.unless.replace("_", "-")
        fix += f" To accept that, use a target made with 'gpulane targets add --{flag} yes'."
    return Refused(f"{target} can't honour '{feature}': {support.note}", where=where, fix=fix)


def check_support(
    described: Description, target: str, supports: Mapping[str, Support]
) -> list[str]:
    """Refuse what the target can't do, and give a warning for what it only approximates."""
    warnings = []
    for feature, is_used in FEATURES.items():
        support = supports[feature]
        is_ours = is_used(described.job) and not described.job.is_written(feature)
        if is_ours and support.obstacle and (obstacle := support.obstacle(described.job)):
            support = Support("no", obstacle)
        if not is_ours or support.level == "yes":
            continue
        if support.level == "no":
            raise refusal(target, feature, support, described.places.get(feature))
        warnings.append(f"'{feature}' on {target}: {support.note}")
    return warnings
