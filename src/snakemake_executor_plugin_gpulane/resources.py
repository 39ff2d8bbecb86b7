"""Turn a Snakemake job's resources into the keys of a gpulane job."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import gpulane
from snakemake_executor_plugin_gpulane.slurm_resources import (
    SLURM_RESOURCES,
    gpus_in,
    sbatch_options,
)

PREFIX = "gpulane_"
_GPU_COUNTS = ("gpu", "gpus", "nvidia_gpu")
_KNOWN = (
    *(*_GPU_COUNTS, "gpu_model", "gpu_manufacturer", "amd_gpu", "cpus_per_task", "runtime"),
    *("mem", "mem_mb", "mem_mib", "disk", "disk_mb", "disk_mib", "tmpdir", *SLURM_RESOURCES),
)
# Where the name of a flag is not its key.
_KEY_OF = {
    **{f"gpu_{part}": f"gpus.{part}" for part in ("model", "memory")},
    **{part: f"gpus.{part}" for part in ("capability", "cuda", "share")},
    **{name: f"{name}s" for name in ("input", "output", "mount", "host", "port")},
}
_LISTS = ("gpus", "gpus.model", "env", "pass_env", "native", "hosts", "mounts", "after", "ports")
_FILES = ("inputs", "data", "discard")
_SNAKEMAKE_S_OWN = ("command", "commands", "array", "sweep", "outputs", "workdir", "nodes")
_RESOURCE_OF_FLAG = {
    "time": "runtime",
    "memory": "mem",
    "disk": "disk",
    "force": f"{PREFIX}force=1",
    **{flag: PREFIX + flag.replace("-", "_") for flag in ("gpu-memory", "grace", "resume")},
}


@dataclass
class Needs:
    """What one Snakemake job asks for."""

    threads: int
    values: dict[str, Any]  # the resources whose values are known
    defaulted: Container[str] = ()  # those that come from --default-resources, not from the rule
    guessed: Container[str] = ()  # those that Snakemake has made up
    limited: Container[str] = ()  # those that --resources limits
    warnings: list[str] = field(default_factory=list)


def job_keys(needs: Needs, target: gpulane.TargetInfo, *, has_folder: bool) -> dict[str, Any]:
    """The keys for `Client.submit`. What they leave out is added to `needs.warnings`."""
    values, own = needs.values, _own_keys(needs, has_folder)
    keys: dict[str, Any] = _gpus(needs, own)
    count = int(keys["gpus.count"])
    keys |= _amounts(needs, target, count)
    if target.scheduler == "slurm":
        options = sbatch_options(values, count > 0)
        if count and values.get("nodes", 1) != 1 and not gpus_in(values)[0]:
            # A total, as in the Slurm plug-in. gpulane's own count is for each node.
            total = ":".join(filter(None, (keys.pop("gpus.model", None), str(count))))
            options, keys["gpus.count"] = [f"--gpus={total}", *options], 0
        if options:
            native = _mapping(own.pop("native", {}), "native")
            keys["native"] = native | {"slurm": [*options, *listed(native.get("slurm"))]}
    else:
        needs.warnings += _not_for(target, values)
    needs.warnings += [
        f"the resource {name} means nothing to gpulane, so {target.name} isn't asked for it"
        for name in values
        if name not in _KNOWN and name not in needs.limited and not name.startswith(("_", PREFIX))
    ]
    return keys | own


def listed(value: object) -> list[Any]:
    """A key that takes one value or a list, as a list."""
    return [] if not value else list(value) if isinstance(value, list | tuple) else [value]


def in_rule_s_terms(advice: str) -> str:
    """gpulane's advice with resources for its flags. Snakemake has another --force."""
    advice = advice.replace("add --simulate ", "set GPULANE_SIMULATE=").replace("--gpus 0", "gpu=0")
    flags = rf"--({'|'.join(_RESOURCE_OF_FLAG)})(?![\w-])"
    return re.sub(flags, lambda found: _RESOURCE_OF_FLAG[found[1]], advice)


def _own_keys(needs: Needs, has_folder: bool) -> dict[str, Any]:
    """The keys that are given as resources named gpulane_KEY."""
    keys = {}
    for resource, value in needs.values.items():
        name = resource.removeprefix(PREFIX)
        if name in (resource, "on"):
            continue
        key = _KEY_OF.get(name, name)
        if key in _SNAKEMAKE_S_OWN or key in ("file", "args"):
            raise gpulane.Refused(f"{resource} can't be set: Snakemake decides what a job runs")
        if key in _FILES and not has_folder:
            raise gpulane.Refused(
                f"{resource} can't be set: this job runs in the workflow's folder"
            )
        value = _parsed(resource, str(value)) if key in (*_LISTS, *_FILES) else value
        if key == "force":
            value = str(value).lower() not in ("0", "false", "no")
        keys[key] = _mapping(value, key) if key in ("env", "native") else value
    return keys


def _parsed(resource: str, text: str) -> Any:
    """Read a list or a mapping, which a resource can only hold as text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise gpulane.BadInput(f"{resource} is not a YAML list or mapping") from None


def _mapping(value: Any, key: str) -> dict[str, Any]:
    """A mapping, which may also be written as the flag takes it: NAME=VALUE, or a list of such."""
    if isinstance(value, dict):
        return value
    mapping: dict[str, Any] = {}
    for item in listed(value):
        name, equals, text = str(item).partition("=")
        if not equals:
            raise gpulane.BadInput(f"{PREFIX}{key} takes NAME=VALUE, or a YAML mapping")
        mapping[name] = [*mapping.get(name, ()), text] if key == "native" else text
    return mapping


def _gpus(needs: Needs, own: dict[str, Any]) -> dict[str, Any]:
    """The `gpus.` keys. Those among `own` are taken out of it."""
    values = needs.values
    asked = [_count_and_model(name, values[name]) for name in _GPU_COUNTS if name in values]
    if (by_slurm := gpus_in(values))[0]:
        asked.append(by_slurm)
    terms = {key: own.pop(key) for key in list(own) if key.startswith("gpus.")}
    if isinstance(whole := own.pop("gpus", None), dict):
        terms |= {f"gpus.{part}": value for part, value in whole.items()}
        whole = terms.pop("gpus.count", None if asked else 1)
    if whole is not None:
        asked = [_count_and_model(f"{PREFIX}gpus", whole)]
    count, model = max(asked, key=lambda each: each[0], default=(0, None))
    # A rule that describes a card wants one. A default only describes the cards of those that do.
    described = ["gpu_model", *(PREFIX + name for name, key in _KEY_OF.items() if "." in key)]
    if not asked and any(values.get(name) and name not in needs.defaulted for name in described):
        count = 1
    maker = str(values.get("gpu_manufacturer") or "nvidia")
    if values.get("amd_gpu") or (count and maker.lower() != "nvidia"):
        culprit = "amd_gpu" if values.get("amd_gpu") else f"gpu_manufacturer={maker}"
        raise gpulane.Refused(f"{culprit} can't be honoured: gpulane has only NVIDIA's GPUs")
    if not count:
        return {"gpus.count": 0}
    model = model or values.get("gpu_model")
    return {"gpus.count": count, **({"gpus.model": str(model)} if model else {}), **terms}


def _count_and_model(name: str, value: object) -> tuple[int, str | None]:
    """Read COUNT, MODEL:COUNT or MODEL."""
    text = str(int(value) if isinstance(value, int) else value).strip("'\" ") or "0"
    model, _, count = text.rpartition(":")
    if count.isdecimal():
        return int(count), model or None
    if model or not text[0].isalnum():
        raise gpulane.BadInput(
            f"{name}={value} is not a number of GPUs", fix="Write 2 or 'A100:2'."
        )
    return 1, text


def _amounts(needs: Needs, target: gpulane.TargetInfo, gpus: int) -> dict[str, Any]:
    """The keys for CPUs, memory, disk and time."""
    keys: dict[str, Any] = {}
    per_gpu = gpus * _whole(needs, "cpus_per_gpu")
    # One thread is what a rule has if it says nothing, so that is left to the target.
    cpus = _whole(needs, "cpus_per_task") or per_gpu or (needs.threads if needs.threads > 1 else 0)
    if cpus > 0:  # a negative number is for sites that refuse to be asked
        keys["cpus"] = cpus
    # Snakemake's guess spares a job a site's default, which may be a whole node's memory.
    takes_guess = target.scheduler != "local" and "memory" not in target.defaults
    if (per_cpu := _whole(needs, "mem_mb_per_cpu")) > 0:
        keys["memory"] = _size(per_cpu * max(cpus, 1))
    elif (mb := _whole(needs, "mem_mb")) > 0 and (takes_guess or "mem_mb" not in needs.guessed):
        keys["memory"] = _size(mb)
    if (mb := _whole(needs, "disk_mb")) > 0 and "disk_mb" not in needs.guessed:
        keys["disk"] = _size(mb)
    if (minutes := _whole(needs, "runtime")) > 0:
        keys["time"] = f"{minutes}m"
    return keys


def _size(mb: int) -> str:
    """Snakemake's MB are a million bytes. It keeps `mem` and `mem_mib` as `mem_mb` too."""
    return f"{ceil(mb * 10**6 / 2**20)}MiB"


def _whole(needs: Needs, name: str) -> int:
    try:
        return int(needs.values.get(name, 0))
    except ValueError:
        raise gpulane.BadInput(f"{name}={needs.values[name]} is not a whole number") from None


def _not_for(target: gpulane.TargetInfo, values: dict[str, Any]) -> list[str]:
    """A warning for each of the Slurm plug-in's resources that only Slurm can honour."""
    warnings = []
    for name in SLURM_RESOURCES:
        if not values.get(name) or name in ("mem_mb_per_cpu", "cpus_per_gpu"):
            continue
        has_gpus = gpus_in({name: values[name]})[0]
        if name == "gres" and has_gpus and "," not in values[name]:
            continue
        but = ", but for its GPUs" if has_gpus else ""
        warnings.append(
            f"the resource {name} is for Slurm, and has no effect on {target.name}{but}"
        )
    return warnings
