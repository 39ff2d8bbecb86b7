"""What a target does with each part of a job. Refusals, warnings and the docs' table follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from gpulane.errors import Refused
from gpulane.job.description import Description
from gpulane.job.model import Job


class Support(Struct, frozen=True):
    """`approximate` warns with the note and `no` refuses with it. With `yes` it is for the docs."""

    level: Literal["yes", "approximate", "no"]
    note: str = ""
    unless: str = ""  # a setting of the target that, if it is yes, turns a refusal into a warning


YES = Support("yes")

FEATURES: dict[str, Callable[[Job], object]] = {
    "gpus.count": lambda job: job.gpus.count > 1,
    "gpus.model": lambda job: job.gpus.models,
    "gpus.memory": lambda job: job.gpus.memory_mib,
    "gpus.capability": lambda job: job.gpus.min_capability or job.gpus.max_capability,
    "gpus.cuda": lambda job: job.gpus.cuda,
    "gpus.share": lambda job: job.gpus.share,
    "cpus": lambda job: job.cpus,
    "memory": lambda job: job.memory_mib,
    "time": lambda job: job.time_s,
    "grace": lambda job: job.grace_s,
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
    "retries": lambda job: job.retries,
    "after": lambda job: job.after,
    "nodes": lambda job: job.nodes > 1,
    "hosts": lambda job: job.hosts,
    "shell": lambda job: False,
}


def all_but(exceptions: Mapping[str, Support]) -> dict[str, Support]:
    return dict.fromkeys(FEATURES, YES) | dict(exceptions)


def with_settings(
    supports: Mapping[str, Support], options: Mapping[str, str]
) -> dict[str, Support]:
    """What a target with these settings supports."""
    return {
        feature: Support("approximate", support.note)
        if options.get(support.unless, "").strip().lower() in ("yes", "true")
        else support
        for feature, support in supports.items()
    }


def refusal(target: str, feature: str, support: Support, where: str | None = None) -> Refused:
    fix = "Do without it, or pick another target with --on."
    if support.unless:
        flag = support.unless.replace("_", "-")
        fix += f" To accept that, use a target made with 'gpulane targets add --{flag} yes'."
    return Refused(f"{target} can't honour '{feature}': {support.note}", where=where, fix=fix)


def check_support(
    described: Description, target: str, supports: Mapping[str, Support]
) -> list[str]:
    """Refuse what the target can't do, and give a warning for what it only approximates."""
    warnings = []
    for feature, is_used in FEATURES.items():
        # A plug-in that predates a feature has not agreed to it.
        support = supports.get(feature, Support("no", "this target doesn't know of it"))
        if not is_used(described.job) or support.level == "yes":
            continue
        if support.level == "no":
            raise refusal(target, feature, support, described.places.get(feature))
        warnings.append(f"'{feature}' on {target}: {support.note}")
    return warnings
