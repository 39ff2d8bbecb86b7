"""The starter method that tells each job its GPUs."""

from __future__ import annotations

import re
from collections.abc import Collection
from importlib.resources import files
from shlex import quote

from gpulane.cluster.setup import HEADER
from gpulane.schedulers.gridengine.cluster import Complex
from gpulane.schedulers.gridengine.setup.health import node

StarterSettings = dict[str, str]


def settings_for(
    gpu: Complex | None,
    queues: Collection[str],
    *,
    rsmap: bool,
    slices: bool = False,
    health: bool = False,
) -> StarterSettings:
    """What the script must know of the site. Without a consumable, a slot stands for a GPU."""
    return {
        "resource": gpu.name if gpu else "",
        "per": "job" if gpu and not gpu.is_per_slot else "slot",
        "default": f"{gpu.default:g}" if gpu else "1",
        "queue": " ".join(sorted(queues)),
        "rsmap": "yes" if rsmap else "no",
        "slices": "yes" if slices else "no",
        "record": f"{node.SPOOL}/{node.RECORD}" if health else "",
    }


def script(settings: StarterSettings) -> str:
    head = "".join(f"_gpulane_{name}={quote(value)}\n" for name, value in settings.items())
    body = (files(__package__) / "starter.sh").read_text()
    return f"#!/bin/bash\n# {HEADER}\n{head}\n{body}"


def brought_to(settings: StarterSettings, queues: set[str], present: str | None) -> str:
    """The script for a host on which it starts the jobs of these queues.

    One that any gpulane wrote stays as it is worded, if its settings mean the same for them. One
    that knows of slices or of the health check goes on doing so, for other hosts that share it.
    """

    def meaning(values: StarterSettings) -> dict[str, object]:
        named = queues & set(values.get("queue", "").split())
        return {"default": "0", "slices": "no", "record": "", **values, "queue": named}

    head = (present or "").partition("\n\n")[0]
    found = dict(re.findall(r"(?m)^_(?:gl|gpulane)_(\w+)='?(.*?)'?$", head))
    if found.get("slices") == "yes":
        settings = settings | {"slices": "yes"}
    settings = settings | {"record": settings["record"] or found.get("record", "")}
    return present if present and meaning(found) == meaning(settings) else script(settings)
