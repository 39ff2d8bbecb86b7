"""What a scheduler's own job file says beyond the job model."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from gpulane.job.model import Job


class Directive(Struct, frozen=True):
    """One request in a native file, spelt as `Job.native` takes it.

    `keys` names the job keys that stand for it on other schedulers. One without keys can't
    carry over. On its own scheduler it is kept in place of its keys, until a flag sets one.
    One without text can't be kept even there.

    Besides the job's keys there are "streams", "environment" and "ranks", which no flag sets.
    """

    text: str
    where: str
    keys: tuple[str, ...] = ()
    label: str | None = None  # how to name it, when `text` isn't what the user wrote
    is_bookkeeping: bool = False  # it changes nothing about the run, so no one is warned
    unless: tuple[str, ...] = ()  # further keys that it gives way to, as a time does to `retries`


class Streams(Struct, frozen=True):
    """The files of the standard streams, as templates (see formats.template)."""

    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    append: bool = False

    @property
    def output_files(self) -> list[str]:
        """The files of standard output and error, or the one that they share."""
        return [path for path in dict.fromkeys((self.stdout, self.stderr)) if path]

    def mapped(self, change: Callable[[str], str]) -> Streams:
        """The same streams with `change` applied to each file's name."""
        paths = (self.stdin, self.stdout, self.stderr)
        stdin, stdout, stderr = (path and change(path) for path in paths)
        return Streams(stdin, stdout, stderr, self.append)


class NativeTerms(Struct, frozen=True, kw_only=True):
    """All that a job lacks to run as its native file would under its own scheduler.

    A reader notes these, and `formats.adaptation` folds them into the job.
    """

    places: dict[str, str] = {}  # as read, to tell which keys were overridden since
    job: Job = Job()  # as read
    directives: tuple[Directive, ...] = ()
    # Shell that runs "$@", a copy of the file and its arguments, as its own scheduler would. Only
    # a format whose target can send a script as it is written gives this.
    script_start: str | None = None
    is_script: bool = False  # the file's own lines are the command
    arguments: tuple[str, ...] = ()
    streams: Streams = Streams()
    per_task: tuple[str, ...] = ()  # the variables in their names that differ between tasks
    folder: str | None = None  # a template, where each task starts in a folder of its own
    indices: tuple[range, ...] = ()  # the array's own numbering
    index_variable: str | None = None  # where a converted file's scheduler gives these same indices
    ranks_per_node: int | None = None  # a rank is one process of a parallel program
    cpus_per_rank: int | None = None
    executable: str | None = None  # a file of the user's that the scheduler makes executable
    container_call: str | None = None  # the words with which the script starts its own image
    flat_inputs: tuple[str, ...] = ()  # templates of inputs that arrive under their base names
    renamed_outputs: tuple[tuple[str, str], ...] = ()  # templates, from and to
    returns_new_files: bool = False  # with no outputs listed, all that a task writes comes back
    obstacle: tuple[str, str, str] | None = None  # why it can't run: message, place and fix
    away_obstacle: tuple[str, str, str] | None = None  # likewise, except on its own scheduler
    away_warnings: tuple[str, ...] = ()  # the reader's warnings that don't hold on that scheduler
