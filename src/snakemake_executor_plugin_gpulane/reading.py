"""Read a job's resources from Snakemake, and learn where each came from."""

from __future__ import annotations

import inspect
from typing import Any

import gpulane
from snakemake_executor_plugin_gpulane.command import members
from snakemake_executor_plugin_gpulane.resources import PREFIX, Needs

_UNKNOWN = "<TBD>"  # a function of a file that doesn't exist yet
_ESSENTIAL = ("gpu", "gpus", "nvidia_gpu", "gres", f"{PREFIX}gpus", f"{PREFIX}on")
# The job itself finds its `tmpdir`, and the others repeat `mem_mb` and `disk_mb`.
_NEEDLESS = ("tmpdir", "mem", "mem_mib", "disk", "disk_mib")


def needs_of(job: Any, workflow: Any) -> Needs:
    """What the job asks for in this attempt."""
    jobs = members(job)
    defaults = workflow.resource_settings.default_resources or {}

    def is_defaulted(name: str) -> bool:
        rules = [each.rule for each in jobs if name in set(each.rule.resources)]
        return all(rule.resources[name] == defaults[name] for rule in rules)

    defaulted = {name for name in defaults if is_defaulted(name)}
    guessed = {name for name in defaulted if is_guess(defaults[name])}
    needs = Needs(
        threads=job.threads,
        values={name: value for name, value in job.resources.items() if value != _UNKNOWN},
        defaulted=defaulted,
        guessed=guessed,
        limited=set(workflow.global_resources),
    )
    for each in jobs:
        for name, value in each.resources.items():
            if value != _UNKNOWN or name in _NEEDLESS or name in guessed:
                continue
            problem = f"the resource {name} of rule {each.name} depends on a file not yet made"
            if name in _ESSENTIAL:
                raise gpulane.Refused(problem, fix="Give it a value, or take it out of its group.")
            needs.warnings.append(f"{problem}, so it isn't asked for")
    return needs


def is_guess(default: Any) -> bool:
    """Whether a default resource is one of Snakemake's own formulas, and not the user's.

    What can't be told apart, as under a later Snakemake, counts as the user's and is asked for.
    """
    from snakemake.resources import Resources

    own = getattr(Resources, "DEFAULTS", {}).get("full", {})
    return _formula(default) in {f"{name}={text}" for name, text in own.items()}


def all_defaults(workflow: Any) -> list[str]:
    """The words of --default-resources, if Snakemake would keep one of them from its jobs.

    It loses `mem=EXPRESSION`, so a rule would see its guess and not what the job was given.
    """
    defaults = workflow.resource_settings.default_resources or {}
    passed = getattr(defaults, "args", None)
    formulas = [_formula(each) for each in defaults.values() if not is_guess(each)]
    lost = [
        text
        for text in formulas
        if text.startswith(("mem=", "disk=")) and passed is not None and text not in passed
    ]
    return [*(passed or ()), *lost] if lost else []


def _formula(default: Any) -> str:
    """NAME=EXPRESSION as it was given, which only the resource's function still has, or nothing."""
    try:
        names = inspect.getclosurevars(inspect.unwrap(default._evaluator)).nonlocals
        return f"{names['name']}={names['value']}"
    except (AttributeError, KeyError, TypeError):
        return ""
