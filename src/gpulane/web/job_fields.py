"""The fields of New job, and how a job's keys are read from them and written into them."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from gpulane.config.document import load_mapping
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.job.sweep_values import split_values
from gpulane.schedulers.registry import schedulers
from gpulane.web.forms import Field, assignments, lines, words


def _sweep(text: str) -> dict[str, list[str]]:
    """Read lines of NAME=A,B,..."""
    return {name: split_values(values, strips=True) for name, values in assignments(text).items()}


def _arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise BadInput("a quote or a backslash is left open") from None


def _other_keys(text: str) -> dict[str, Value]:
    return load_mapping(Text(content=text, origin="keys"), "runtime: podman")


FORM = (
    Field("on", "Target"),
    Field("force", "Submit even if no host can meet the request today", kind="flag"),
    Field("workdir", "Folder", "Paths in the job start from here", kind="code"),
    Field("name", "Name", example="train"),
    Field("command", "Command", "Runs in a shell", "python train.py", "box"),
    Field("setup", "Set-up", "Shell lines that run first", "module load cuda", "box"),
    Field("gpus.count", "GPUs", example="1", kind="number"),
    Field("gpus.model", "Model", example="A100, H100"),
    Field("gpus.memory", "GPU memory", example="40GB"),
    Field("gpus.capability", "Compute capability", example="8.0"),
    Field("gpus.cuda", "CUDA version", example="12.2"),
    Field("gpus.share", "Share the card with other tasks", kind="flag", read=lambda _: "true"),
    Field("cpus", "CPUs", kind="number"),
    Field("memory", "Host memory", example="32GB"),
    Field("disk", "Scratch space", example="50GB"),
    Field("time", "Time limit", example="2h"),
    Field("grace", "Grace", "A signal this early", "2m"),
    Field("signal", "Signal", "What grace sends", "TERM"),
    Field("resume", "Resume", "How often to go on after the time limit", kind="number"),
    Field("python", "Python", "The file that its environment is built from", "uv.lock", "code"),
    Field("nodes", "Nodes", example="1", kind="number"),
    Field("image", "Image", "A registry name, a .sif file or a folder", kind="code"),
    Field("inputs", "Inputs", "One path to a line", "train.py", "box", lines),
    Field("data", "Data", "Inputs that are only read, one to a line", "dataset/", "box", lines),
    Field("outputs", "Outputs", "One path to a line", "model.pt", "box", lines),
    Field("discard", "Discard", "Scratch files that need not be kept", "tmp/", "box", lines),
    Field("mounts", "Mounts", "One to a line", "/data:/data:ro", "box", lines),
    Field("env", "Environment", "One NAME=VALUE to a line", "MODE=fast", "box", assignments),
    Field("pass_env", "Secrets", "Names of the console's own variables", kind="code", read=words),
    Field("sweep", "Sweep", "A task for each combination", "lr=0.1,0.01", "box", _sweep),
    Field("array", "Tasks", "Instead of a sweep", kind="number"),
    Field("max_parallel", "At once", "At most", kind="number"),
    Field("pack", "Pack", "Tasks per scheduler job, or auto"),
    Field("retries", "Retries", example="0", kind="number"),
    Field("after", "After", "Jobs that must succeed first", read=words),
    Field("hosts", "Hosts", "Any of these", read=words),
    Field(
        "native",
        "Scheduler options",
        "For the target's scheduler, one to a line",
        "--account=lab",
        "box",
        lines,
    ),
)
PASTE = (
    *FORM,
    Field(
        "pasted",
        "Job file",
        f"For gpulane or any of: {', '.join(each.title for each in schedulers() if each.format)}",
        "gpus: 1\ncommand: nvidia-smi",
        "file",
    ),
    Field("args", "Arguments", "For the file's script", kind="code", read=_arguments),
    Field("keys", "Other keys", "As in a job file", "runtime: podman", "box", _other_keys),
)
_BY_NAME = {field.name: field for field in PASTE}


def typed_keys(keys: Mapping[str, Any], scheduler: str) -> tuple[dict[str, str], dict[str, Any]]:
    """The text of the fields that can hold these keys exactly, and the keys that none can."""
    typed, left = {}, {}
    for key, value in keys.items():
        own = value[scheduler] if key == "native" and [*value] == [scheduler] else value
        if text := _text_for(key, Value.of(own, key).plain()):
            typed[key] = text
        else:
            left[key] = value
    return typed, left


def _text_for(key: str, value: Any) -> str | None:
    """Text that passes through a browser's field, and then reads as this value."""
    if not (field := _BY_NAME.get(key)):
        return None
    if key == "gpus.model" and isinstance(value, list):
        value = ", ".join(value)
    # A value of another shape than the field's can't be written.
    with suppress(BadInput, TypeError, AttributeError):
        text = _WRITERS.get(field.read, "".join)(value)
        is_kept = "\r" not in text and (field.kind == "box" or "\n" not in text)
        if is_kept and field.read(text.strip()) == value:
            return text
    return None


def _sweep_text(sweep: Mapping[str, list[str]]) -> str:
    """Write what `_sweep` reads, with quotes round each value that would otherwise change."""

    def spelt(value: str) -> str:
        with suppress(BadInput):
            if value and split_values(f"{value},", strips=True) == [value, ""]:
                return value
        return f"'{value}'" if '"' in value else f'"{value}"'

    return "\n".join(f"{name}={','.join(map(spelt, values))}" for name, values in sweep.items())


# For each of the fields' readers, the function that writes what it reads.
_WRITERS: dict[object, Callable[[Any], str]] = {
    lines: "\n".join,
    words: " ".join,
    assignments: lambda named: "\n".join(f"{name}={text}" for name, text in named.items()),
    _sweep: _sweep_text,
    _arguments: shlex.join,
}
