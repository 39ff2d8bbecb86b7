"""Write a job as a gpulane job file."""

from __future__ import annotations

import json
import re
from typing import Any

from gpulane.gpu.card import GpuRequest, version_text
from gpulane.job.model import Job
from gpulane.job.units import size_text, time_text

_BARE = re.compile(r"[A-Za-z0-9_./$(][A-Za-z0-9_ ./$()=+@%:,\"'{}\[\]*<>|&;~^!?\\-]*")
_FLOW_SIGNS = re.compile(r"[:,{}\[\]?]")
_PRINTABLE = "\x20-\x7e\xa0-\u2027\u202a-\ud7ff\ue000-\ufefe\uff00-\ufffd\U00010000-\U0010ffff"
_WIDTH = 100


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
        "time": job.time_s and time_text(job.time_s),
        "grace": job.grace_s and time_text(job.grace_s),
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
        "pack": job.pack > 1 and job.pack,
        "retries": job.retries,
        "after": job.after,
        "nodes": job.nodes > 1 and job.nodes,
        "hosts": job.hosts,
        "native": job.native,
    }
    return {key: value for key, value in values.items() if value}


def job_file_text(job: Job) -> str:
    document: dict[str, Any] = {}
    for key, value in entries(job).items():
        if key.startswith("gpus."):
            document.setdefault("gpus", {})[key.removeprefix("gpus.")] = value
        else:
            document[key] = value
    if len(document["gpus"]) == 1:
        document["gpus"] = document["gpus"]["count"]
    return "".join(_entry(key, value, "") for key, value in document.items())


def _gpu_entries(gpus: GpuRequest) -> dict[str, Any]:
    least, most = (version_text(v) if v else "" for v in (gpus.min_capability, gpus.max_capability))
    memory = gpus.memory_mib and size_text(gpus.memory_mib)
    if memory and not gpus.memory_is_nominal:
        memory = memory.replace("B", "iB")
    elif gpus.memory_mib and gpus.memory_mib % 1024:
        memory = f"{gpus.memory_mib * 10**9 // 1024 / 10**9:.9f}".rstrip("0") + "GB"
    return {
        "gpus.count": str(gpus.count),
        "gpus.model": gpus.models,
        "gpus.memory": memory,
        "gpus.capability": f"{least}..{most}" if most else least,
        "gpus.cuda": gpus.cuda and version_text(gpus.cuda),
        "gpus.share": gpus.share and "true",
    }


def _entry(key: str, value: Any, indent: str) -> str:
    start = f"{indent}{_scalar(key)}:"
    if isinstance(value, dict):
        return f"{start}\n" + "".join(_entry(*item, f"{indent}  ") for item in value.items())
    if isinstance(value, list | tuple):
        line = f"{start} {_flow(value)}"
        if len(line) <= _WIDTH and not any(isinstance(item, dict) for item in value):
            return f"{line}\n"
        return f"{start}\n" + "".join(f"{indent}  - {_flow(item)}\n" for item in value)
    text = str(value)
    if "\n" in text and re.fullmatch(rf"[!-~][\t\n{_PRINTABLE}]*", text) and text[-2:] != "\n\n":
        lines = text.removesuffix("\n").split("\n")
        block = "".join(f"{indent}  {line}\n" if line else "\n" for line in lines)
        return f"{start} {'|' if text.endswith(chr(10)) else '|-'}\n{block}"
    return f"{start} {_scalar(text)}\n"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(item)}" for k, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return _quoted(value) if _FLOW_SIGNS.search(value) else _scalar(value)


def _scalar(text: str) -> str:
    is_bare = _BARE.fullmatch(text) and ": " not in text and not text.endswith((" ", ":"))
    return text if is_bare and text.lower() != "null" else _quoted(text)


def _quoted(text: str) -> str:
    # A JSON string is a YAML string, once the characters that YAML bars are escaped too.
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(f"[^{_PRINTABLE}]", lambda found: f"\\u{ord(found[0]):04x}", quoted)
