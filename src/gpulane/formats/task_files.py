"""Handle a native job's files as its own scheduler would: its program, inputs and streams.

Paths here are templates.
"""

from __future__ import annotations

import os
import shlex

from msgspec.structs import replace

from gpulane.formats import script, template
from gpulane.formats.template import as_glob, is_outside, shell_word
from gpulane.job.directives import NativeTerms, Streams
from gpulane.job.model import Job

SUBMIT_FOLDER = "."  # as a job's `folder`: it runs where it was submitted, if its node sees that
# A program from here is the node's own, and one that was sent might not run there.
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/", "/opt/", "/cvmfs/")
# The script writes straight to its files, as under the scheduler. The log gets a copy.
_START_COPYING = """\
while sleep 0.5 >/dev/null 2>&1; do _gpulane_copy; done &
_gpulane_copier=$!"""
# After a bare `wait`, bash may yet report the kill, in the task's log.
_FINISH_COPYING = """\
{ kill -s KILL "$_gpulane_copier"; wait "$_gpulane_copier" || :; wait; } 2>/dev/null
_gpulane_copy"""
# The launcher passes the scheduler's signals to the process that this names.
_NOTE_PID = '{ echo $$ >"${_gpulane_pid_file:-/dev/null}"; } 2>/dev/null'
_MOVE_CONTENTS = """\
for _gpulane_file in {folder}/* {folder}/.[!.]*; do
  [ ! -e "$_gpulane_file" ] || mv -f -- "$_gpulane_file" .
done"""
_MOVE_FILE = """\
_gpulane_file={path}
[ -e "${{_gpulane_file##*/}}" ] || [ ! -e "$_gpulane_file" ] || mv -- "$_gpulane_file" ."""


def with_input(job: Job, path: str) -> Job:
    """Add each task's `path` to the inputs. A hole that only a running task can fill is a `*`."""

    def of_task(task: int) -> str:
        values = {"GPULANE_TASK": str(task), **job.values(task)}
        return template.rendered(path, str, lambda name: values.get(name, "*"))

    paths = map(of_task, range(job.tasks if template.holes(path) else 1))
    return replace(job, inputs=tuple(dict.fromkeys((*job.inputs, *paths))))


def input_moves(terms: NativeTerms) -> list[str]:
    """Lines that bring inputs to the top of the task's own folder."""
    lines = []
    for path in terms.flat_inputs:
        # One from outside the job's folder has arrived under its base name already.
        is_from_outside = path.startswith(("/", "../"))
        if path.endswith("/") and os.path.normpath(path) != ".":
            folder = os.path.basename(path.rstrip("/")) if is_from_outside else path
            lines.append(_MOVE_CONTENTS.format(folder=shell_word(folder)))
        elif not is_from_outside and ("/" in path.removeprefix("./") or template.holes(path)):
            lines.append(_MOVE_FILE.format(path=shell_word(path)))
    return lines


def without_folder(terms: NativeTerms) -> NativeTerms:
    """The terms for a task that can't start in its `folder`, but is sent its input from there."""
    if not terms.folder:
        return terms
    stdin = terms.streams.stdin and os.path.join(terms.folder, terms.streams.stdin)
    return replace(terms, folder=None, streams=replace(terms.streams, stdin=stdin))


def with_interpreter(job: Job, program: str) -> Job:
    """Start a script that lacks its executable bit through its interpreter."""
    path = os.path.join(job.workdir, program)
    if template.holes(path) or not os.path.isfile(path) or os.access(path, os.X_OK):
        return job
    try:
        with open(path, errors="replace") as file:
            first = file.readline(256)
    except OSError:
        return job
    words = first[2:].strip().split(None, 1) if first.startswith("#!") else ["sh"]
    if isinstance(job.command, tuple):
        return replace(job, command=(*words, *job.command))
    return _started_by(job, program, shlex.join([*words, _as_typed(program)]))


def with_program(job: Job, program: str) -> tuple[Job, list[str]]:
    """The job with its program among the inputs, and lines that make that ready to run."""
    is_absolute = program.startswith("/")
    is_the_nodes = program.startswith(_SYSTEM_FOLDERS) or not os.path.isfile(program)
    if is_absolute and is_the_nodes and program not in job.inputs:
        return job, []
    inside = os.path.relpath(program, job.workdir) if is_absolute else program
    names = dict.fromkeys((inside, os.path.basename(program)))
    copies = [shell_word(f"./{name}") for name in names if not name.startswith("../")]
    lines = [f"[ ! -f {copy} ] || chmod +x {copy}" for copy in copies]
    if not is_absolute:
        return with_input(job, program), lines
    # The original comes first, since it may look for the files beside it.
    candidates = " ".join([shlex.quote(program), *copies])
    test = "-x" if job.self_contained else "-f"
    lines += [
        f'for _gpulane_program in {candidates}; do [ ! {test} "$_gpulane_program" ] || break; done',
        "export _gpulane_program",
    ]
    return _started_by(with_input(job, program), program, '"$_gpulane_program"'), lines


def _as_typed(program: str) -> str:
    return program if program.startswith("/") else f"./{program}"


def _started_by(job: Job, program: str, words: str) -> Job:
    """The job with these shell words in place of the program's name in its command."""
    command = script.command_text(job)
    if command.startswith("eval "):
        words = shlex.quote(words)
    return replace(job, command=command.replace(shlex.quote(_as_typed(program)), words, 1))


def wrapped(job: Job, terms: NativeTerms, *, shares_files: bool) -> Job:
    """The job with its setup and command inside a script that handles streams and outputs."""
    given = terms.streams
    streams = replace(given, stdout=_if_a_file(given.stdout), stderr=_if_a_file(given.stderr))
    is_away = job.self_contained or not shares_files
    if terms.returns_new_files and is_away and not job.outputs:
        job = replace(job, outputs=("*",))
    if not (streams.stdin or streams.output_files or terms.renamed_outputs):
        return job

    old_names = {as_glob(old, job.variables) for old, _ in terms.renamed_outputs}
    outputs = [path for path in job.outputs if path not in old_names]
    if is_away:
        written = [*streams.output_files, *(new for _, new in terms.renamed_outputs)]
        outputs += [as_glob(path, job.variables) for path in written if not is_outside(path)]
    work = f"{_NOTE_PID}\n{script.work(job)}" if job.as_written else script.work(job)
    command = _wrapper(work, streams, terms.renamed_outputs)
    return replace(
        job, setup=None, command=command, commands=(), outputs=tuple(dict.fromkeys(outputs))
    )


def _if_a_file(path: str | None) -> str | None:
    """None for a device such as /dev/stdout, which the log already is."""
    is_device = path and path.startswith(("/dev/", "/proc/")) and path != "/dev/null"
    return None if is_device else path


def _wrapper(work: str, streams: Streams, renames: tuple[tuple[str, str], ...]) -> str:
    """A script that runs `work` in a child shell, and outlives it to rename and copy its output."""
    lines = []
    if streams.stdin:
        lines.append(f"exec <{shell_word(streams.stdin)} || exit")
    if streams.output_files:
        lines += [*_openings(streams), _START_COPYING]
    lines += [
        f"_gpulane_work() {{\ncat {script.here_document(work)}\n}}",
        "trap : TERM INT HUP USR1 USR2",
        f'"${{BASH:-sh}}" -c "$(_gpulane_work)" gpulane{_descriptors(streams)}',
        "_gpulane_status=$?",
        *(_rename(old, new) for old, new in renames),
    ]
    if streams.output_files:
        lines.append(_FINISH_COPYING)
    return "\n".join([*lines, "exit $_gpulane_status"])


def _openings(streams: Streams) -> list[str]:
    """Open each file for the command to write (5 and 6) and for the log's copy (7 and 8)."""
    lines, copies = [], []
    for path in streams.output_files:
        is_stdout = path == streams.stdout
        log, writer, reader = (1, 5, 7) if is_stdout else (2, 6, 8)
        word = shell_word(path)
        create = f"true >>{word}" if streams.append else f"true >{word}"
        skip_old_text = f"; cat <&{reader} >/dev/null" if streams.append else ""
        # A cluster's folder for logs may not exist here, which is no reason to fail.
        lines += [
            f'if mkdir -p -- "$(dirname -- {word})" && {create}; then',
            f"  exec {writer}>>{word} {reader}<{word}{skip_old_text}",
            "else",
            "  echo 'gpulane: that output goes to the log alone' >&2",
            f"  exec {writer}>&{log} {reader}</dev/null",
            "fi",
        ]
        copies.append(f"cat <&{reader};" if is_stdout else f"cat <&{reader} >&2;")
    return [*lines, f"_gpulane_copy() {{ {' '.join(copies)} }}"]


def _descriptors(streams: Streams) -> str:
    """The redirections that give the command the files that `_openings` opened."""
    text = " >&5" if streams.stdout else ""
    if streams.stderr:
        text += " 2>&5" if streams.stderr == streams.stdout else " 2>&6"
    return f"{text} 5>&- 6>&- 7<&- 8<&-" if text else ""


def _rename(old: str, new: str) -> str:
    source, target = shell_word(old), shell_word(new)
    move = f'mkdir -p -- "$(dirname -- {target})" && mv -f -- {source} {target}'
    return f"[ ! -e {source} ] || {{ {move}; }}"
