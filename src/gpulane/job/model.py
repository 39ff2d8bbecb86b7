"""The job: one description for every target."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping

from msgspec import Struct

from gpulane.gpu.card import GpuRequest

# A name in a sweep, such as lr, optimizer.lr, batch-size, or Hydra's +model/size and db@backup.
SWEEP_NAME = r"\+{0,2}[A-Za-z_][A-Za-z0-9_]*(?:[-./@][A-Za-z0-9_]+)*"
PLACEHOLDER = re.compile(rf"\{{\{{\s*({SWEEP_NAME})\s*\}}\}}")
# Those that `grace` may send, with their numbers on Linux.
SIGNALS = {
    "TERM": 15,
    "INT": 2,
    "HUP": 1,
    "USR1": 10,
    "USR2": 12,
    "ALRM": 14,
    "URG": 23,
    "XCPU": 24,
}


def variable_of(name: str) -> str:
    """The environment variable that holds the value of a name in a sweep."""
    return name if name.isidentifier() else re.sub(r"\W", "_", name.lstrip("+"))


class Mount(Struct, frozen=True):
    source: str
    destination: str
    read_only: bool = False


class AsWritten(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Marks the job of a native file that is bound for its own scheduler.

    The file's directives are in the job's `native` lines, and the target adds no request to them.
    """

    file_name: str
    # The job keys that those lines ask for. The target neither spells these nor judges them.
    # "streams" says that the scheduler starts it in its own folder, with its own output files.
    keys: tuple[str, ...] = ()
    from_flags: tuple[str, ...] = ()  # those of the lines that are not the file's own
    time_s: int | None = None  # the limit that the file asks for, which the scheduler keeps
    memory_mib: int | None = None  # likewise its memory
    # Where the file itself is sent and no launcher runs: its text, with the flags' lines in it,
    # and the template of each of its commands, from which a retry makes one task's request.
    text: str | None = None
    templates: dict[str, str] = {}
    # The rest is for a file that is a script.
    script: str | None = None  # its whole text, which becomes `script` in the job's folder
    indices: tuple[tuple[int, int, int], ...] = ()  # its array's own: start, stop and step
    max_parallel: int | None = None  # as the array's directive has it
    submit_folder: str | None = None  # where the submit command runs, if that is on this host
    output_folders: tuple[str, ...] = ()  # to make beforehand; relative ones lie in `workdir`
    shares_output: bool = False  # several tasks write to one file, so their logs are mixed

    def is_submitted_from(self, folder: str) -> bool:
        """Whether the submit command runs in this folder of this host."""
        start = self.submit_folder
        return start is not None and os.path.realpath(start) == os.path.realpath(folder)


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A checked job with its units resolved. None means that the job doesn't say.

    `gpus`, `cpus` and `memory_mib` are per task and node. At most one of `array`, `sweep`,
    `rows` and `commands` makes the tasks.
    """

    name: str | None = None
    setup: str | None = None
    command: str | tuple[str, ...] | None = None  # shell text, an argument list, or the image's
    gpus: GpuRequest = GpuRequest()
    cpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    time_s: int | None = None
    grace_s: int | None = None
    signal: str = "TERM"  # what `grace_s` sends, without SIG
    python: str | None = None  # the file from which its Python environment is built
    image: str | None = None
    runtime: str | None = None  # docker, podman or apptainer; None picks one on the node
    inputs: tuple[str, ...] = ()
    data: tuple[str, ...] = ()  # inputs that are only read, and so are shared rather than copied
    outputs: tuple[str, ...] = ()
    discard: tuple[str, ...] = ()  # what a task writes and nobody needs
    mounts: tuple[Mount, ...] = ()
    workdir: str = "."
    env: dict[str, str] = {}
    pass_env: tuple[str, ...] = ()
    array: int | None = None
    sweep: dict[str, tuple[str, ...]] = {}  # a task per combination; the last name varies fastest
    rows: tuple[dict[str, str], ...] = ()  # a task per row, all rows with the same names
    commands: tuple[str, ...] = ()  # a task per line of shell text
    max_parallel: int | None = None
    pack: int = 1
    auto_pack: bool = False  # its target settles `pack`, `workers` and `dealt` for each round
    retries: int = 0
    resume: int = 0  # further allocations for a task that reaches `time_s`
    ports: tuple[int, ...] = ()  # those of the task that `run` forwards
    after: tuple[str, ...] = ()
    nodes: int = 1
    hosts: tuple[str, ...] = ()  # any of these
    native: dict[str, tuple[str, ...]] = {}  # options, by scheduler
    # Set by `checked`: the keys whose text has placeholders to fill in. env.NAME is a variable.
    expands: tuple[str, ...] = ()
    # No key sets these. Readers of native files do.
    # Each task's own index in the file's array, or its values of the file's own variables.
    own_values: dict[str, tuple[str, ...]] = {}
    spread: bool = True  # the command runs on every node, not on the first alone
    hand_over: bool = True  # off, a task sees the GPUs just as the scheduler left them
    moves_inputs: bool = False  # its setup moves inputs, which doesn't make them the task's own
    as_written: AsWritten | None = None
    # Nor these, of which `auto_pack` leads to one.
    workers: int = 0  # so many allocations at a time claim tasks, and each has the time for `pack`
    dealt: int = 0  # the tasks are dealt to packs of this size, rather than cut into runs

    def is_written(self, key: str) -> bool:
        """Whether a native file's own directive asks for this key, on the file's own scheduler."""
        return self.as_written is not None and key in self.as_written.keys

    @property
    def written_time_s(self) -> int | None:
        """The time limit that a native file has left to its own scheduler."""
        return self.as_written.time_s if self.as_written else None

    @property
    def asked_time_s(self) -> int | None:
        """The time limit, whether a key or a native file's own directive gives it."""
        return self.time_s or self.written_time_s

    @property
    def asked_memory_mib(self) -> int | None:
        """The memory, whether a key or a native file's own directive asks for it."""
        return self.memory_mib or (self.as_written.memory_mib if self.as_written else None)

    @property
    def command_nodes(self) -> int:
        """The nodes on which the launcher runs the command."""
        return self.nodes if self.spread else 1

    @property
    def outlasts_allocations(self) -> bool:
        """Whether a task, or a worker, may need more time than one allocation has."""
        return bool(self.workers or (self.time_s and (self.retries or self.resume)))

    @property
    def gpus_to_ask_for(self) -> int:
        """The GPUs that gpulane must ask for on each node: none where a native file has the say."""
        return self.gpus.count if self.hand_over or not self.as_written else 0

    @property
    def tasks(self) -> int:
        """The number of tasks."""
        if self.sweep:
            return math.prod(len(values) for values in self.sweep.values())
        return self.array or len(self.rows) or len(self.commands) or 1

    @property
    def is_array(self) -> bool:
        """Whether the tasks are numbered, even if there is only one."""
        return bool(self.array or self.sweep or self.rows or self.commands)

    @property
    def self_contained(self) -> bool:
        """Whether each task runs in a folder of its own rather than in `workdir`."""
        return bool(self.inputs or self.data or self.outputs)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names whose values differ from task to task."""
        return tuple(self.rows[0] if self.rows else self.sweep)

    @property
    def has_params(self) -> bool:
        return bool(self.variables or self.commands or self.own_values)

    def params(self, task: int) -> dict[str, str]:
        """What sets one task apart: the sweep's values, or its line of `commands`."""
        if self.own_values:
            return {name: values[task] for name, values in self.own_values.items()}
        return {"command": self.commands[task]} if self.commands else dict(self.values(task))

    def values(self, task: int) -> Mapping[str, str]:
        """The sweep's values for one task."""
        if self.rows:
            return self.rows[task]
        chosen = {}
        for name, values in reversed(self.sweep.items()):
            task, position = divmod(task, len(values))
            chosen[name] = values[position]
        return dict(reversed(chosen.items()))
