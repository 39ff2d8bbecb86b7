"""The job file's keys: what each means, how it is read and its JSON Schema."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from gpulane.config import limits
from gpulane.config.kinds import FLAG, Key, Kind, whole
from gpulane.config.value import Value
from gpulane.errors import did_you_mean
from gpulane.job import units
from gpulane.job.model import SIGNALS, SWEEP_NAME, Mount, variable_of
from gpulane.job.sweep_values import is_range, range_values

Fields = dict[str, Any]  # what a key reads as: fields of Job, or of GpuRequest for a `gpus.` key
RUNTIMES = ("docker", "podman", "apptainer")
TASK_KEYS = ("array", "sweep", "commands")  # each makes the tasks, so a job has at most one
GPU_KEYS = tuple(
    f"gpus.{part}" for part in ("count", "model", "memory", "capability", "cuda", "share")
)
# What a retry may change: the resources, and no file or command.
RETRY_KEYS = (
    *(*GPU_KEYS, "cpus", "memory", "disk", "nodes", "hosts", "native", "max_parallel"),
    *("time", "grace", "signal", "resume", "retries"),
)
FILE_VERSION = 4

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OWNED_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_OWNED_PREFIXES = ("GPULANE_JOB", "GPULANE_TASK", "GPULANE_ATTEMPT", "GPULANE_GPU_", "GPULANE_MARK")
# A job's variables share a shell with the launcher, its hooks and generated scripts. Those keep
# their own names to these prefixes.
_SHELL_PREFIXES = ("_gl_", "_gpulane_", "_hook_", "gpulane_")
# A task's shell sets these itself, so they can't hold a sweep's values.
_OF_THE_SHELL = re.compile(
    "IFS|(OLD)?PWD|E?UID|PPID|GROUPS|S?RANDOM|SECONDS|LINENO|OPTIND|SHLVL|SHELLOPTS|_"
    "|BASH(OPTS|PID|_.*)?|FUNCNAME|PIPESTATUS|PS[124]|GPULANE_(NODE|PYTHON).*"
)
_OTHER_SPELLINGS = {
    "gpu": "gpus",
    "cmd": "command",
    "run": "command",
    "script": "command",
    "mem": "memory",
    "walltime": "time",
    "timeout": "time",
    "container": "image",
    "environment": "env",
    "volumes": "mounts",
    "port": "ports",
    "requeue": "resume",
    "venv": "python",
    "conda": "python",
    "gpus.type": "model",
    "gpus.vram": "memory",
}


def flatten(entries: Mapping[str, Value]) -> dict[str, Value]:
    """The keys that have a value, with `gpus` split into `gpus.count` and so on.

    An unknown key or a newer `version` is refused.
    """
    flat: dict[str, Value] = {}
    for name, value in entries.items():
        if name == "version":
            check_version(value, FILE_VERSION)
        elif name == "gpus":
            if not value.is_null:
                flat |= _gpu_entries(value)
        else:
            flat[name] = value
    for name, value in flat.items():
        if name not in KEYS:
            raise value.error(f"unknown key '{name}'", _nearest_key(name))
    return {name: value for name, value in flat.items() if not value.is_null}


def check_version(value: Value, newest: int) -> None:
    """Refuse a file whose `version` is newer than this gpulane reads."""
    if value.whole(1, 1_000_000) > newest:
        raise value.error(
            f"this file is of version {value.data}; this gpulane reads up to version {newest}",
            "Upgrade gpulane.",
        )


def is_settable(name: str) -> bool:
    """Whether a job may set this environment variable."""
    if (
        name in _OWNED_VARIABLES
        or name.startswith(_OWNED_PREFIXES)
        or name.startswith(_SHELL_PREFIXES)
    ):
        return False
    return bool(_VARIABLE.fullmatch(name))


def _nearest_key(name: str) -> str:
    """Advice for an unknown key."""
    gpu_parts = [key.removeprefix("gpus.") for key in KEYS if key.startswith("gpus.")]
    if name.lower() in _OTHER_SPELLINGS:
        return f"Did you mean '{_OTHER_SPELLINGS[name.lower()]}'?"
    if name.startswith("gpus."):
        return did_you_mean(name.removeprefix("gpus."), gpu_parts)
    if (part := re.sub(r"^gpus?[-_]", "", name.lower())) in gpu_parts:
        return f"It belongs under gpus, as in 'gpus: {{{part}: ...}}'."
    return did_you_mean(name, ["gpus", "version", *(key for key in KEYS if "." not in key)])


def _gpu_entries(value: Value) -> dict[str, Value]:
    """The `gpus.` keys in the long form, or in COUNT, MODEL or MODEL:COUNT."""
    if isinstance(value.data, dict):
        return {f"gpus.{name}": part for name, part in value.data.items()}
    models, colon, count = value.word().strip().rpartition(":")
    if not colon and not re.fullmatch(r"[-+]?[0-9.,_]+", count):
        models, count = count, "1"
    entries = {"gpus.count": Value(count, value.where)}
    if models or colon:
        entries["gpus.model"] = Value(models, value.where)
    return entries


def _gpu_count(value: Value) -> int:
    if re.fullmatch(r"0?[.,][0-9]+", value.text().strip()):
        raise value.error(
            f"'{value.data}' is not a whole number of GPUs",
            "To use part of a card, give 'gpus: {memory: 4GB, share: true}'.",
        )
    return value.whole(0, limits.GPUS)


def _models(value: Value) -> tuple[str, ...]:
    models = [model.strip() for item in value.items() for model in item.word().split(",")]
    for model in models:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._+()/-]{0,99}", model):
            raise value.error(f"'{model}' is not the name of a card", "Write it as in A100:2.")
    return tuple(models)


def _gpu_memory(value: Value) -> Fields:
    mib = value.parsed(units.parse_size)
    return {"memory_mib": mib, "memory_is_nominal": units.is_box_size(value.text())}


def _capability(value: Value) -> Fields:
    """Read LEAST, LEAST..MOST or ..MOST."""
    low, _, high = value.word().partition("..")
    least, most = (
        Value(end, value.where).parsed(units.parse_version) if end.strip() else None
        for end in (low, high)
    )
    if not (least or most) or (least and most and least > most):
        raise value.error(f"no capability lies in '{value.data}'", "Write a range as 7.0..8.9.")
    if least and least[0] > 20:
        raise value.error(f"'{low}' is not a capability", "Write it with its dot, as in 8.0.")
    return {"min_capability": least, "max_capability": most}


def _command(value: Value) -> Fields:
    if not isinstance(value.data, list):
        return {"command": value.word(), "commands": ()}
    if not value.data:
        raise value.error("the command is an empty list")
    value.data[0].word()  # the program must have a name; its arguments may be empty
    return {"command": tuple(item.text() for item in value.data), "commands": ()}


def _commands(value: Value) -> Fields:
    """Read a list of commands, or the file of them that the value names."""
    if isinstance(value.data, list):
        lines = [item.word() for item in value.data]
    else:
        path = value.word()
        if path != "-" and not os.path.exists(path):
            raise value.error(f"the file of commands '{path}' doesn't exist")
        from gpulane.job.commands_file import read_commands

        lines = read_commands(path)
    if not lines:
        raise value.error("there are no commands to run")
    return _tasks(commands=tuple(lines)) | {"command": None}


def _tasks(**source: object) -> Fields:
    """Set one source of tasks and clear the others, so that a flag replaces a file's."""
    return {"array": None, "sweep": {}, "rows": (), "commands": (), "own_values": {}} | source


def _sweep(value: Value) -> Fields:
    example = "sweep: {lr: [0.1, 0.01]}"
    if isinstance(value.data, list):
        rows = [_row(row.mapping(example)) for row in value.data]
        for row, item in zip(rows, value.data, strict=True):
            if not row or row.keys() != rows[0].keys():
                raise item.error("every row of a sweep must give the same names")
        for first in value.data[:1]:
            _check_sweep_names(first.mapping(example))
        return _tasks(rows=tuple(rows))
    _check_sweep_names(value.mapping(example))
    sweep = {}
    for name, values in value.mapping(example).items():
        if values.is_null or not values.items():
            raise values.error(f"the sweep has no values for '{name}'", f"For example: {example}")
        texts: list[str] = []
        for item in values.items():
            texts += item.parsed(range_values) if _is_range(item) else [item.text()]
            if len(texts) > limits.TASKS:
                raise values.error(f"'{name}' is over the limit of {limits.TASKS:,} values")
        sweep[name] = tuple(texts)
    return _tasks(sweep=sweep)


def _is_range(value: Value) -> bool:
    return value.is_bare and is_range(value.text())


def _row(values: Mapping[str, Value]) -> dict[str, str]:
    for value in filter(_is_range, values.values()):
        raise value.error(
            "a row has one value for each name, and no range", "For text, use quotes."
        )
    return {name: value.text() for name, value in values.items()}


def _check_sweep_names(entries: Mapping[str, Value]) -> None:
    """Refuse names that can't each have an environment variable of their own."""
    taken: dict[str, str] = {}
    for name, place in entries.items():
        if not re.fullmatch(SWEEP_NAME, name):
            raise place.error(
                f"'{name}' can't be a name in a sweep",
                "Start with a letter, and join words with _ . - or /, as in optimizer.lr.",
            )
        variable = _variable(variable_of(name), place)
        if _OF_THE_SHELL.fullmatch(variable):
            raise place.error(
                f"the sweep's '{name}' would replace the task's own variable {variable}",
                "Give it another name. To vary that very variable, set it in 'env' to {{NAME}}.",
            )
        if taken.setdefault(variable, name) != name:
            raise place.error(
                f"both '{taken[variable]}' and '{name}' would be the variable {variable}",
                "Rename one of them.",
            )


def _variables(value: Value, example: str) -> dict[str, str]:
    return {_variable(name, item): item.text() for name, item in value.mapping(example).items()}


def _variable(name: str, place: Value) -> str:
    """The name, if a job may set a variable of that name."""
    if not _VARIABLE.fullmatch(name):
        raise place.error(
            f"'{name}' can't name an environment variable",
            "Use letters, digits and underscores, and don't start with a digit.",
        )
    if name.startswith(_SHELL_PREFIXES):
        raise place.error(f"gpulane keeps names like {name} for its own scripts", "Rename it.")
    if not is_settable(name):
        raise place.error(f"gpulane sets {name} for each task", "Remove it from the job.")
    return name


def _pack(value: Value) -> Fields:
    if value.text().strip().lower() == "auto":
        return {"pack": limits.TASKS, "auto_pack": True}
    if value.text().strip().isalpha():
        raise value.error(f"'{value.data}' is not a pack", "Give a number of tasks, or auto.")
    return {"pack": _TASK_COUNT.read(value), "auto_pack": False, "workers": 0, "dealt": 0}


def _passed_variable(value: Value) -> str:
    return "*" if value.text() == "*" else _variable(value.text(), value)


def _mount(value: Value) -> Mount:
    parts = value.word().split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not parts[0] or not parts[-1].startswith("/"):
        raise value.error(
            f"'{value.data}' is not a mount",
            "Write SOURCE:DESTINATION or SOURCE:DESTINATION:ro, with an absolute destination.",
        )
    return Mount(parts[0], parts[-1], read_only=mode == "ro")


def _in_the_folder(value: Value, role: str) -> tuple[str, ...]:
    """Read paths or patterns that must lie within a task's folder."""
    for item in value.items():
        if item.word().startswith("/") or ".." in item.word().split("/"):
            raise item.error(
                f"{role} '{item.data}' lies outside the task's folder",
                "Give a relative path without '..'. Use a mount to write elsewhere.",
            )
    return _words(value)


def _runtime(value: Value) -> str:
    if value.text() not in RUNTIMES:
        raise value.error(
            f"unknown runtime '{value.data}'", did_you_mean(value.text(), [*RUNTIMES])
        )
    return value.text()


def _signal(value: Value) -> str:
    name = value.word().upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise value.error(
            f"'{value.data}' is not a signal that can warn a task",
            f"Name one of {', '.join(SIGNALS)}.",
        )
    return name


def _ports(value: Value) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(_PORT.read, value.items())))


def _image(value: Value) -> str:
    if value.word().startswith("-"):
        raise value.error(f"'{value.data}' is not an image", "Write a path as ./NAME.")
    return value.word()


def _time_limit(value: Value) -> int:
    if not (seconds := value.parsed(units.parse_time)):
        raise value.error("the time limit must be above zero", "Leave it out for no limit.")
    return seconds


def _hosts(value: Value) -> tuple[str, ...]:
    hosts = [host.strip() for item in value.items() for host in item.word().split(",")]
    for host in hosts:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", host):
            raise value.error(f"'{host}' is not a host name")
    return tuple(hosts)


def _native(value: Value) -> dict[str, tuple[str, ...]]:
    options = value.mapping('native: {SCHEDULER: ["--account=lab"]}')
    return {name: _words(lines) for name, lines in options.items()}


def _words(value: Value) -> tuple[str, ...]:
    return tuple(item.word() for item in value.items())


def _field(name: str, kind: Kind, help: str) -> Key:
    """A key that sets the one field of this name."""
    return Key(Kind(lambda value: {name: kind.read(value)}, kind.schema), help)


def _one_or_more(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


# Parts of the JSON Schema.
_TEXT = {"type": "string"}
_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_NUMERAL = {"type": ["string", "number"]}
_SIZE = {"type": "string", "pattern": r"^[0-9.]+ *[KMGTkmgt][Ii]?[Bb]?$"}
_TIME = {
    "type": "string",
    "pattern": r"^(([0-9]+-)?[0-9]+:[0-9]{2}:[0-9]{2}|([0-9.]+ *[A-Za-z]+ *)+)$",
}
_TEXTS = _one_or_more(_TEXT)
_NAMED = {"type": "object", "propertyNames": {"pattern": f"^{_VARIABLE.pattern}$"}}
_ROW = _NAMED | {"additionalProperties": _SCALAR}

_SWEPT = {"type": "object", "propertyNames": {"pattern": f"^{SWEEP_NAME}$"}}

_SWEEP = {
    "anyOf": [
        _SWEPT | {"additionalProperties": _one_or_more(_SCALAR)},
        {"type": "array", "items": _SWEPT | {"additionalProperties": _SCALAR}},
    ]
}
_TASK_COUNT = whole(1, limits.TASKS)
_PORT = whole(1, 65_535)

KEYS = {
    "name": _field("name", Kind(Value.word, _NUMERAL), "The job's name"),
    "setup": _field(
        "setup",
        Kind(lambda value: "\n".join(item.text() for item in value.items()), _TEXTS),
        "Shell lines that run first, in the command's shell",
    ),
    "command": Key(
        Kind(_command, _one_or_more(_SCALAR)), "Shell text, or a list that runs as it is"
    ),
    "commands": Key(Kind(_commands, _TEXTS), "A file of one command per line, each a task"),
    "gpus.count": _field("count", Kind(_gpu_count, whole(0, limits.GPUS).schema), "GPUs per task"),
    "gpus.model": _field(
        "models", Kind(_models, _one_or_more(_NUMERAL)), "Run only on these GPU models"
    ),
    "gpus.memory": Key(Kind(_gpu_memory, _SIZE), "The least memory on each GPU"),
    "gpus.capability": Key(Kind(_capability, _NUMERAL), "The least compute capability, or a range"),
    "gpus.cuda": _field(
        "cuda",
        Kind(lambda value: value.parsed(units.parse_version), _NUMERAL),
        "A CUDA version that the driver must run",
    ),
    "gpus.share": _field("share", FLAG, "Share the card with other small tasks"),
    "cpus": _field("cpus", whole(1, 100_000), "CPUs per task"),
    "memory": _field(
        "memory_mib",
        Kind(lambda value: value.parsed(units.parse_size), _SIZE),
        "Host memory per task",
    ),
    "disk": _field(
        "disk_mib",
        Kind(lambda value: value.parsed(units.parse_size), _SIZE),
        "Scratch space per task, on schedulers that allocate it",
    ),
    "time": _field("time_s", Kind(_time_limit, _TIME), "The time limit of each attempt"),
    "grace": _field(
        "grace_s",
        Kind(lambda value: value.parsed(units.parse_time), _TIME),
        "Signal the task this long before its time limit, so that it can save",
    ),
    "signal": _field("signal", Kind(_signal, _TEXT), "The signal that grace sends (default: TERM)"),
    "python": _field(
        "python",
        Kind(Value.word, _TEXT),
        "A uv.lock, pyproject.toml, requirements.txt or environment.yml to run in",
    ),
    "image": _field("image", Kind(_image, _TEXT), "A registry name, a .sif file or a folder"),
    "runtime": _field("runtime", Kind(_runtime, {"enum": list(RUNTIMES)}), "The container runtime"),
    "inputs": _field(
        "inputs", Kind(_words, _TEXTS), "Files and folders to copy to each task's folder"
    ),
    "data": _field(
        "data",
        Kind(_words, _TEXTS),
        "Inputs that are only read, stored once and shared by all tasks and jobs",
    ),
    "outputs": _field(
        "outputs",
        Kind(lambda value: _in_the_folder(value, "the output"), _TEXTS),
        "Files and folders to bring back when the job ends",
    ),
    "discard": _field(
        "discard",
        Kind(lambda value: _in_the_folder(value, "the pattern"), _TEXTS),
        "Files and folders to delete when a task ends, such as scratch files",
    ),
    "mounts": _field(
        "mounts",
        Kind(lambda value: tuple(map(_mount, value.items())), _TEXTS),
        "Folders that a container sees, as SOURCE:DESTINATION[:ro]",
    ),
    "workdir": _field("workdir", Kind(Value.word, _TEXT), "The folder that the job works from"),
    "env": _field(
        "env",
        Kind(lambda value: _variables(value, "env: {MODE: fast}"), _ROW),
        "Environment variables",
    ),
    "pass_env": _field(
        "pass_env",
        Kind(lambda value: tuple(map(_passed_variable, value.items())), _TEXTS),
        "Variables to copy from your environment. Their values are never printed",
    ),
    "array": Key(
        Kind(lambda value: _tasks(array=_TASK_COUNT.read(value)), _TASK_COUNT.schema),
        "The number of tasks",
    ),
    "sweep": Key(Kind(_sweep, _SWEEP), "A task per combination of values, or per row of a list"),
    "max_parallel": _field("max_parallel", _TASK_COUNT, "The most tasks that run at once"),
    "pack": Key(
        Kind(_pack, {"anyOf": [_TASK_COUNT.schema, {"const": "auto"}]}),
        "How many tasks run in turn in one scheduler job, or auto to take the next when free",
    ),
    "retries": _field(
        "retries", whole(0, limits.RETRIES), "How often a failed task is tried again"
    ),
    "resume": _field(
        "resume",
        whole(0, limits.RETRIES),
        "How often to queue a task again when it reaches its time limit",
    ),
    "ports": _field(
        "ports",
        Kind(_ports, _one_or_more(_PORT.schema)),
        "A port of the task that 'run' forwards to this machine",
    ),
    "after": _field(
        "after",
        Kind(_words, _one_or_more({"type": ["string", "integer"]})),
        "Jobs that must succeed first",
    ),
    "nodes": _field("nodes", whole(1, 100_000), "Hosts per task"),
    "hosts": _field("hosts", Kind(_hosts, _TEXTS), "Run only on these hosts"),
    "native": _field(
        "native",
        Kind(_native, {"type": "object", "additionalProperties": _TEXTS}),
        "Options passed to one scheduler alone",
    ),
}
