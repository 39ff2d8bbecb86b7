"""Read a job's resources from Snakemake, and learn where each came from."""

from __future__ import annotations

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
    defaults = workflow.resource_settings._parsed_default_resources

    def is_defaulted(name: str) -> bool:
        rules = [each.rule for each in jobs if name in set(each.rule.resources)]
        return all(rule.resources[name] == defaults[name] for rule in rules)

    defaulted = {name for name in defaults if is_defaulted(name)}
    # Snakemake keeps the text of a user's default, and not that of its own formulas.
    guessed = {name for name in defaulted if defaults[name].raw is None}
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
