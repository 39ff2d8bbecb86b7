"""Read the resources of Snakemake's Slurm plug-in as the sbatch options that it would send."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any

import gpulane

_OPTION_OF = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "slurm_cluster": "clusters",
    "clusters": "clusters",
    "cluster": "clusters",
    "constraint": "constraint",
    "qos": "qos",
    "gres": "gres",
    "nodes": "nodes",
    "tasks": "ntasks",
    "tasks_per_node": "ntasks-per-node",
    "tasks_per_gpu": "ntasks-per-gpu",
    "mem_mb_per_cpu": "mem-per-cpu",
    "cpus_per_gpu": "cpus-per-gpu",
}
SLURM_RESOURCES = (*_OPTION_OF, "slurm_extra", "mpi")
_GRES = re.compile(r"gpu(?::(?!\d+$)([^:]+))?(?::(\d+))?")


def sbatch_options(resources: Mapping[str, Any], has_gpus: bool) -> list[str]:
    """One option an item, as the key `native` takes them."""
    given = {name: resources[name] for name in _OPTION_OF if _is_set(resources.get(name))}
    if "slurm_account" in given:  # of several, the plug-in sends the first
        given["slurm_account"] = str(given["slurm_account"]).replace(",", " ").split()[0]
    if not has_gpus:
        given.pop("tasks_per_gpu", None)
        given.pop("cpus_per_gpu", None)
    elif not resources.get("mpi"):
        tasks = given.pop("tasks", None)
        if tasks and "tasks_per_gpu" not in resources:
            given["tasks_per_gpu"] = tasks
    if resources.get("cpus_per_task"):
        given.pop("cpus_per_gpu", None)
    options = [f"--{_OPTION_OF[name]}={value}" for name, value in given.items()]
    return [*options, *_split(str(resources.get("slurm_extra", "")))]


def gpus_in(resources: Mapping[str, Any]) -> tuple[int, str | None]:
    """The number and the type of the GPUs that `gres` or `slurm_extra` asks for."""
    wanted = str(resources.get("gres", "")).split(",")
    for option in _split(str(resources.get("slurm_extra", ""))):
        if found := re.fullmatch(r"--gres[= ](.+)", option):
            wanted += found[1].split(",")
        elif found := re.fullmatch(r"(?:--gpus(?:-per-node|-per-task)?[= ]|-G ?)(.+)", option):
            wanted.append(f"gpu:{found[1]}")
    for text in reversed(wanted):
        if found := _GRES.fullmatch(text):
            return int(found[2] or 1), found[1]
    return 0, None


def _is_set(value: object) -> bool:
    return value > 0 if isinstance(value, int) else bool(str(value or "").strip(", "))


def _split(extra: str) -> list[str]:
    """The options in `slurm_extra`, which profiles often put in a further pair of quotes."""
    try:
        words = shlex.split(extra)
        if len(words) == 1 and extra.lstrip()[0] in "'\"" and re.search(r"\s-", words[0]):
            words = shlex.split(words[0])
    except ValueError as error:
        raise gpulane.BadInput(f"slurm_extra can't be read: {str(error).lower()}") from None
    options: list[str] = []
    for word in words:
        if word.startswith("-") or not options:
            options.append(word)
        else:
            options[-1] += f" {word}"
    return options
