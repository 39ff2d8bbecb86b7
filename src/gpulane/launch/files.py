"""Writes the shell that keeps a task's folder, and reads the list of what the task wrote.

The list, work/TASK.wrote, has a line for each entry: `KIND FLAG ATTEMPT SIZE TIME PATH//`, with
`>SOURCE//` after it for a link or an alias. FLAG is `o` for an output, and otherwise `-`. KIND is
an `EntryKind`, or `g` for a file of an earlier attempt that the task has deleted.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import chain
from shlex import join, quote

from msgspec import Struct

from gpulane.job.model import PLACEHOLDER, Job
from gpulane.job.task import Task
from gpulane.launch.command import sweep_variable
from gpulane.launch.shell import assign, function, part, path_word
from gpulane.launch.site import Followed, Run, Site

_NEVER_NEEDED = ("**/__pycache__",)
_ENTRY = re.compile(rb"([fdlai]) ([o-]) (\d+) (\d+) (-?\d+\.\d+) (.+?)(?://>(.*))?", re.DOTALL)


class EntryKind(str, Enum):
    """What an entry of a task's list is. The value is its letter there."""

    FILE = "f"
    EMPTY_FOLDER = "d"
    LINK = "l"
    ALIAS = "a"  # a name that a link gives to a file
    INPUT = "i"  # unchanged, in a folder that is an output; only followers take it


class Entry(Struct, frozen=True, kw_only=True):
    """Something that a task wrote."""

    task: int
    path: str
    kind: EntryKind
    is_output: bool
    attempt: int  # the last that wrote it
    size: int
    modified: str  # Unix time, with all the digits that the node's file system gave
    source: str  # what a link or an alias leads to, and otherwise the path itself
    # Any task may have written it, to a `..` that they share. `task` only says whose folder has it.
    is_shared: bool = False

    @property
    def has_content(self) -> bool:
        """Whether it is a file, under its own name or an alias."""
        return self.kind in (EntryKind.FILE, EntryKind.ALIAS)

    @property
    def version(self) -> str:
        """Differs between two contents of one path."""
        own = f"{self.size} {self.modified}"
        return own if self.source == self.path else f"{own} {os.fsencode(self.source).hex()}"


def read_list(task: int, text: bytes, *, is_alone: bool = True) -> Iterator[Entry]:
    """The entries of a list, without any whose path would lead out of the folder.

    `is_alone` says that the job has no other task.
    """
    holds_shared = not is_alone and text.startswith(b"adopted//\n")
    for line in text.split(b"//\n"):
        if not (found := _ENTRY.fullmatch(line)):
            continue
        letter, flag, attempt, size, modified, path = map(os.fsdecode, found.groups()[:6])
        kind = EntryKind(letter)
        source = path if found[7] is None else os.fsdecode(found[7])
        if _is_inside(path) and (kind is EntryKind.LINK or _is_inside(source)):
            yield Entry(
                task=task,
                path=path,
                kind=kind,
                is_output=flag == "o",
                attempt=int(attempt),
                size=int(size),
                modified=modified,
                source=source,
                is_shared=holds_shared and path.partition("/")[0] == "written-outside",
            )


def listing_script(job: Job, folder: str, tasks: Iterable[Task], mark: str, *, adopts: bool) -> str:
    """A script that prints each task's list, and `mark` after it. It unpacks arrived archives.

    With `adopts`, task 0 first gets what any task wrote to `..`.
    """
    printer = "_gl_adopt_and_print_list" if adopts else "_gl_print_list"
    return _visiting(job, folder, tasks, join([printer, mark]))


def packing_script(job: Job, folder: str, tasks: Iterable[Task]) -> str:
    """A script that makes retry/TASK.tar of each of these ended tasks that has files."""
    return _visiting(job, folder, tasks, "_gl_pack_for_retry")


def gathering(run: Run, folder: str) -> str:
    """A script that makes `followed` in the job's folder. Run it where the earlier jobs' lie."""
    lines = [assign(dir=folder), *_folder_functions(run.job), *_chain_functions(run), "_gl_gather"]
    return "\n".join(lines)


def launcher_lines(run: Run, site: Site) -> Iterator[str]:
    """What the launcher needs for the job's files. A job that runs in place needs little."""
    if site.workdir is None or run.follows:
        yield from _folder_functions(run.job)
    if run.follows:
        yield from _chain_functions(run)
    if run.scripts:
        yield part("scripts.sh")
    if run.python:
        yield part("python.sh")
    if site.workdir is None:
        yield from _staging(run, site)
    if site.carries and not site.streams:  # even a job that runs in place has logs to fit
        yield part("fit.sh")


def before_attempt(run: Run, site: Site) -> Iterator[str]:
    """Lines that get a task's files ready for an attempt."""
    if site.workdir is None:
        yield "_gl_stage_in"
        return
    workdir = path_word(site.workdir)
    if run.follows:
        yield f"_gl_bring_followed {workdir}"
    for name, digest in run.scripts.items():
        yield f"_gl_check_script {workdir} {quote(name)} {digest}"


def _visiting(job: Job, folder: str, tasks: Iterable[Task], command: str) -> str:
    """A script that runs a command of sh/visit.sh for each task, with that task's patterns."""
    lines = [assign(dir=folder), *_folder_functions(job), part("visit.sh")]
    defined = ""
    for task in tasks:
        patterns = _patterns_of(job, task.index)
        if patterns != defined:
            lines.append(patterns)
            defined = patterns
        stage = "last" if task.has_ended else "live"
        lines.append(f"_gl_visit {task.index} {task.attempt} {stage} {command}")
    return "\n".join(lines)


def _patterns_of(job: Job, task: int) -> str:
    values = {"task": str(task), **job.values(task)}
    return _patterns(job, lambda name: quote(values[name]))


def _folder_functions(job: Job) -> Iterator[str]:
    """Defines what sh/folder.sh has and needs."""
    yield part("folder.sh")
    yield assign(lists_awk=part("lists.awk"))
    yield assign(scan_awk=part("scan.awk"))
    yield assign(moves_inputs=job.moves_inputs, succeeded="")


def _staging(run: Run, site: Site) -> Iterator[str]:
    """Defines what makes a task's own folder, and what becomes of it after the task."""
    yield part("files.sh")
    if site.carries:
        yield part("carry.sh")
    has_data = run.has_data or any(other.shared for other in run.follows)
    shares_data = has_data and not run.job.image  # a container gets it read-only
    if shares_data:
        yield part("data.sh")
    yield assign(has_data=shares_data, carries=site.carries)
    yield assign(is_alone=run.job.tasks == 1)
    yield _patterns(run.job, lambda name: _variable(run.job, name))
    if not run.follows:
        yield "_gl_gather() { :; }; _gl_take_followed() { :; }"


def _chain_functions(run: Run) -> Iterator[str]:
    """Defines what sh/chain.sh has and needs."""
    yield part("chain.sh")
    yield assign(take_awk=part("take.awk"))
    yield function("_gl_each_followed", map(_followed_call, run.follows))
    yield function("_gl_each_expected", chain.from_iterable(map(_expected_calls, run.follows)))
    yield function("_gl_share_data", chain.from_iterable(map(_sharing_calls, run.follows)))


def _followed_call(other: Followed) -> str:
    words = [other.id, other.folder, str(other.tasks), other.shape, f"{other.submitted:.6f}"]
    words += [f"w{path}" for path in other.wanted]
    return f'"$1" {join(words)} || return'


def _expected_calls(other: Followed) -> Iterator[str]:
    for paths, urgency in ((other.needed, "needed"), (other.likely, "likely")):
        for path in paths:
            yield f'"$1" {quote(path)} {other.id} {urgency} || return'


def _sharing_calls(other: Followed) -> Iterator[str]:
    for path in other.shared:
        to_job_folder = "../" * (path.count("/") + 2)  # from the link's place in work/TASK
        link = f"{to_job_folder}followed/data/{other.id}/{path}"
        yield f"_gl_share {other.id} {quote(path)} {quote(link)} || return"


def _patterns(job: Job, value_of: Callable[[str], str]) -> str:
    """Defines `_gl_patterns`, which passes on the job's patterns as sh/lists.awk takes them.

    `value_of` spells a placeholder's value in sh.
    """
    known = {"task", *job.variables}

    def words(role: str, patterns: Iterable[str]) -> Iterator[str]:
        for pattern in patterns:
            start, done = role, 0
            for found in PLACEHOLDER.finditer(pattern):
                if found[1] in known:
                    yield quote(start + pattern[done : found.start()])
                    yield "=" + value_of(found[1])
                    start, done = "+", found.end()
            yield quote(start + pattern[done:])

    arguments = [*words("o", job.outputs), *words("x", (*job.discard, *_NEVER_NEEDED))]
    return function("_gl_patterns", [f'"$@" {" ".join(arguments)}'])


def _variable(job: Job, name: str) -> str:
    return f'"${sweep_variable(name)}"' if name in job.variables else '"$gpulane_task"'


def _is_inside(path: str) -> bool:
    """Whether the path is relative and plain, and so can't lead out of its folder."""
    return "\0" not in path and not {"", ".", ".."} & {*path.split("/")}
