"""Write a job as a gpulane job file."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Mapping
from typing import Any

import yaml

from gpulane.gpu.card import GpuRequest, version_text
from gpulane.job.model import Job
from gpulane.job.sweep_values import is_range
from gpulane.job.units import size_text, time_text

_LONGEST_INLINE_LIST = 80  # characters
# What a job has unless it says otherwise. Saying so all the same overrides a target's default.
_USUAL: dict[str, Any] = {
    "gpus.count": "1",
    "gpus.share": "false",
    "signal": "TERM",
    "grace": "0s",
    "pack": 1,
    "nodes": 1,
    "retries": 0,
    "resume": 0,
    "gpus.model": (),
    **dict.fromkeys(("inputs", "data", "outputs", "discard", "mounts", "pass_env"), ()),
    **dict.fromkeys(("ports", "after", "hosts"), ()),
}


def entries(job: Job) -> dict[str, Any]:
    """The keys that the job sets, with their values as a job file spells them."""
    mounts = [f"{m.source}:{m.destination}{':ro' if m.read_only else ''}" for m in job.mounts]
    values = {
        "name": job.name,
        "setup": job.setup,
        "command": job.command,
        "commands": job.commands,
        **_gpu_entries(job.gpus),
        "cpus": job.cpus,
        "memory": job.memory_mib and size_text(job.memory_mib),
        "disk": job.disk_mib and size_text(job.disk_mib),
        "time": job.time_s and time_text(job.time_s),
        "grace": job.grace_s and time_text(job.grace_s),
        "signal": job.signal != "TERM" and job.signal,
        "python": job.python,
        "image": job.image,
        "runtime": job.runtime,
        "inputs": job.inputs,
        "data": job.data,
        "outputs": job.outputs,
        "discard": job.discard,
        "mounts": mounts,
        "workdir": job.workdir != "." and job.workdir,
        "env": job.env,
        "pass_env": job.pass_env,
        "array": job.array,
        "sweep": job.sweep or job.rows,
        "max_parallel": job.max_parallel,
        "pack": "auto" if job.auto_pack else job.pack > 1 and job.pack,
        "retries": job.retries,
        "resume": job.resume,
        "ports": job.ports,
        "after": job.after,
        "nodes": job.nodes > 1 and job.nodes,
        "hosts": job.hosts,
        "native": job.native,
    }
    return {key: value for key, value in values.items() if value}


def given_entries(job: Job, given: Container[str]) -> dict[str, Any]:
    """As `entries`, but a key at its usual value is there just if it was `given`."""
    own = {key: value for key, value in entries(job).items() if value != _USUAL.get(key)}
    return own | {key: value for key, value in _USUAL.items() if key in given and key not in own}


def job_file_text(job: Job) -> str:
    """The job as YAML that reads back as the same job."""
    return keys_text(entries(job))


def keys_text(keys: Mapping[str, object]) -> str:
    """These keys as YAML."""
    document: dict[str, Any] = {}
    for key, value in keys.items():
        if key.startswith("gpus."):
            document.setdefault("gpus", {})[key.removeprefix("gpus.")] = value
        else:
            document[key] = value
    if [*document.get("gpus", ())] == ["count"]:
        document["gpus"] = document["gpus"]["count"]
    text: str = yaml.serialize(
        _node(document), Dumper=_Dumper, allow_unicode=True, width=sys.maxsize
    )
    return text


def _gpu_entries(gpus: GpuRequest) -> dict[str, Any]:
    least, most = (version_text(v) if v else "" for v in (gpus.min_capability, gpus.max_capability))
    return {
        "gpus.count": str(gpus.count),
        "gpus.model": gpus.models,
        "gpus.memory": gpus.memory_mib and _gpu_memory(gpus.memory_mib, gpus.memory_is_nominal),
        "gpus.capability": f"{least}..{most}" if most else least,
        "gpus.cuda": gpus.cuda and version_text(gpus.cuda),
        "gpus.share": gpus.share and "true",
    }


def _gpu_memory(mib: int, is_nominal: bool) -> str:
    """GB stands for the size on a card's box, and GiB for an exact amount."""
    if not is_nominal:
        return size_text(mib).replace("B", "iB")
    if mib % 1024:
        return f"{mib * 10**9 // 1024 / 10**9:.9f}".rstrip("0") + "GB"
    return size_text(mib)


def _node(value: object, *, is_in_list: bool = False) -> yaml.Node:
    """The value with its YAML style: scripts as blocks, and short lists and rows on one line."""
    if isinstance(value, dict):
        pairs = [(_node(key), _node(item)) for key, item in value.items()]
        return yaml.MappingNode(_Dumper.DEFAULT_MAPPING_TAG, pairs, flow_style=is_in_list)
    if isinstance(value, list | tuple):
        items = [_node(item, is_in_list=True) for item in value]
        is_short = sum(len(f"{item}, ") for item in value) <= _LONGEST_INLINE_LIST
        is_inline = is_short and not any(isinstance(item, dict) for item in value)
        return yaml.SequenceNode(_Dumper.DEFAULT_SEQUENCE_TAG, items, flow_style=is_inline)
    text, style = str(value), None
    if text in ("", "~", "<<") or text.lower() == "null" or re.search("[\x85\u2028\u2029]", text):
        style = '"'  # bare, these would mean no value, a merge or a line break
    elif "\n" in text:
        style = "|"
    elif is_range(text):
        style = '"'
    return yaml.ScalarNode(_Dumper.DEFAULT_SCALAR_TAG, text, style=style)


class _Dumper(yaml.BaseDumper):
    """Knows no types, so it leaves 0.1 and true unquoted. A job file's values are all text."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        """Indent a list under its key."""
        super().increase_indent(flow, indentless=False)

    def analyze_scalar(self, scalar: str) -> yaml.emitter.ScalarAnalysis:
        """Allow a block for a script with tabs or trailing spaces, which PyYAML would escape."""
        analysis: yaml.emitter.ScalarAnalysis = super().analyze_scalar(scalar)
        if "\n" in scalar and not scalar[0].isspace():
            analysis.allow_block = super().analyze_scalar(re.sub("[ \t]", "_", scalar)).allow_block
        return analysis
