"""What formats share whose files are shell scripts with directives in comments."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpulane.config import limits
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.formats import script, template
from gpulane.formats.inspection import inspect_script
from gpulane.formats.numbering import as_ranges, range_arguments
from gpulane.formats.reader import Reading, brief
from gpulane.formats.writer import Writing
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms, Streams
from gpulane.job.keys import is_settable
from gpulane.job.model import Job

_PIECE = re.compile(
    r"""(?P<space>\s+) | (?P<comment>\#) | '(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\.)*)"
      | \\(?P<escaped>.?) | (?P<plain>[^\s\#'"\\]+) | (?P<unclosed>.)""",
    re.VERBOSE,
)
_INDICES = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")

# Reading


def directives(
    reading: Reading, marker: str, is_misspelt: Callable[[str], bool] | None = None
) -> Iterator[Value]:
    """What follows the marker on each directive line above the first command.

    A later one is ignored with a warning, and so is any other line for which `is_misspelt` holds.
    """
    first_command = None
    for number, line in enumerate(reading.text.content.split("\n"), 1):
        where = reading.at(number)
        if line.startswith(marker) and first_command:
            reason = f"it comes after the first command (line {first_command})"
            reading.warn(where, f"'{brief(line)}' is ignored: {reason}")
        elif line.startswith(marker):
            yield Value(line.removeprefix(marker), where)
        elif is_misspelt and is_misspelt(line):
            reading.warn(where, f"'{brief(line)}' is ignored: the line must start with {marker}")
        if not first_command and _is_command(line):
            first_command = number


def directive_words(text: str, where: str, *, always_escapes: bool = False) -> Iterator[Value]:
    """Split a directive into words as a shell would, up to an unquoted #. Nothing is expanded.

    With `always_escapes`, a backslash escapes any character, inside either kind of quotes too.
    A backslash at the end continues nothing, and is dropped.
    """
    pieces: list[str] = []
    text = text.rstrip()
    if (len(text) - len(text.rstrip("\\"))) % 2:
        text = text[:-1]
    for found in _PIECE.finditer(f"{text} "):
        kind = found.lastgroup or ""
        if kind == "unclosed":
            raise BadInput(f"a {found[0]} quote is not closed", where=where)
        if kind == "comment":
            break
        if always_escapes and kind in ("single", "double"):
            pieces.append(re.sub(r"\\(.)", r"\1", found[kind]))
        elif kind == "double":
            pieces.append(re.sub(r'\\([\\"])', r"\1", found[kind]))
        elif kind != "space":
            pieces.append(found[kind])
        elif pieces:
            yield Value("".join(pieces), where)
            pieces = []
    if pieces:
        yield Value("".join(pieces), where)


def read_body(
    reading: Reading, lines: Sequence[str] | None = None, interpreter: str | None = None
) -> None:
    """Make the script the job's command, from its first command on, and look for mistakes in it.

    `lines` replaces the file's lines, and `interpreter` the one that its first line names.
    """
    if lines is None:
        lines = reading.text.content.split("\n")
    start = next((at for at, line in enumerate(lines) if _is_command(line)), None)
    if start is None:
        return
    end = max(at for at, line in enumerate(lines) if line.strip())
    body = "\n".join(lines[start : end + 1])
    inspect_script(reading, body, lambda line: reading.at(start + line + 1))
    first = f"#!{interpreter}" if interpreter else lines[0]
    command = f"{first}\n{body}" if script.own_interpreter(first) else body
    reading.set("command", reading.at(start + 1), command=command)
    reading.note(is_script=True)
    if len(command.encode()) > limits.TEXT_BYTES:
        obstruct = reading.obstruct_away if reading.terms.script_start else reading.obstruct
        obstruct(
            reading.at(start + 1),
            f"the script is over the limit of {limits.TEXT_BYTES:,} bytes",
            "Move its bulk into a file that it runs.",
        )


def start_by_first_line(content: str, otherwise: str = "bash") -> str:
    """For `NativeTerms.script_start`: start a script as its #! line says, or else with a shell."""
    first = content.partition("\n")[0]
    words = first[2:].strip().split(None, 1) if first.startswith("#!") else []
    return f'exec {shlex.join(words or otherwise.split())} "$@"'


def _is_command(line: str) -> bool:
    return line.strip()[:1] not in ("", "#")


def read_variables(reading: Reading, items: Iterable[Value], everything: str | None = None) -> None:
    """Read items of the form NAME=VALUE into `env`, and bare names into `pass_env`.

    `everything` is the place of an option that passes the whole environment, if there is one.
    """
    values: dict[str, Value] = {}
    passed: dict[str, str] = {}
    for item in items:
        name, equals, value = str(item.data).partition("=")
        if equals:
            values[name] = Value(value, item.where)
        elif is_settable(name):
            passed[name] = item.where
    reading.set_environment(values)
    if everything:
        reading.set("pass_env", everything, pass_env=("*",))
    elif passed:
        reading.set("pass_env", next(iter(passed.values())), pass_env=tuple(passed))


def index_range(text: str) -> range | None:
    """The array indices of FIRST[-LAST[:STEP]]. None for other text, or a range with none."""
    found = _INDICES.fullmatch(text)
    if not found:
        return None
    return range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)) or None


def index_ranges(listed: Value, example: str) -> list[range]:
    """The indices of a list of such ranges, in order and each once. Raises BadInput."""
    spans = []
    for item in str(listed.data).split(","):
        span = index_range(item)
        if not span:
            raise listed.error(
                f"'{brief(item)}' is not a range of array indices", f"Write it as in {example}."
            )
        spans.append(span)
    if len(spans) == 1 or sum(map(len, spans)) > limits.TASKS:  # too many to list, and refused
        return spans
    return as_ranges(sorted({index for span in spans for index in span}))


def set_indices(reading: Reading, indices: Sequence[range], where: str) -> None:
    """Make the job an array with a task for each of these indices."""
    count = sum(map(len, indices))
    reading.set("array", where, array=count)
    if count <= limits.TASKS and indices[-1][-1] != count - 1:  # they aren't the tasks' numbers
        own = tuple(str(index) for span in indices for index in span)
        reading.job = replace(reading.job, own_values={"index": own})
    reading.note(indices=tuple(indices))


# Shell words for a format's surroundings


def index_word(indices: Sequence[range], terms: NativeTerms) -> str:
    """A shell word for the native array index of the task numbered GPULANE_TASK."""
    if terms.index_variable:
        return f"${terms.index_variable}"
    if len(indices) > 1:
        ranges = range_arguments(indices)
        walk = 'while [ $n -ge "$3" ]; do n=$((n - $3)); shift 3; done; echo $(($1 + n * $2))'
        return f"$(n=$GPULANE_TASK; set -- {ranges}; {walk})"
    start, step = indices[0].start, indices[0].step
    steps = "GPULANE_TASK" if step == 1 else f"GPULANE_TASK * {step}"
    return "$GPULANE_TASK" if (start, step) == (0, 1) else f"$(({steps} + {start}))"


def submit_folder_word(job: Job) -> str:
    """A shell word for the folder that the job was submitted from."""
    starts_there = job.workdir == "." and not job.self_contained
    return '"$PWD"' if starts_there else shlex.quote(os.getcwd())


def name_word(described: Description) -> str:
    """A shell word for the job's name, which is its file's unless it has one."""
    origin = described.source.origin if described.source else "job"
    return shlex.quote(described.job.name or os.path.basename(origin))


# Writing


def file_directives(
    streams: Streams, tokens: Mapping[str, str], unsafe: str
) -> tuple[Streams, Streams]:
    """Split the streams into those that directives name and those that the script redirects.

    `tokens` spells the holes that a directive can fill, and `unsafe` is a pattern for what it
    can't hold. Directives name all the streams or none.
    """
    for path in (streams.stdin, streams.stdout, streams.stderr):
        if path and (re.search(unsafe, path) or not set(template.holes(path)) <= tokens.keys()):
            return Streams(), streams
    return streams.mapped(lambda path: template.filled(path, tokens)), Streams()


def interpreter_and_work(job: Job, streams: Streams) -> tuple[str, str]:
    """The script's first line, and the work as text for that interpreter."""
    first = script.own_interpreter(job.command)
    if not first or job.image:
        return "#!/bin/bash", script.contained(job)
    rest = replace(job, command=str(job.command).partition("\n")[2])
    needs_shell = job.setup or job.env or job.is_array or streams != Streams()
    if re.fullmatch(r"#! ?(?:/usr)?/bin/bash +--?[a-z]+ *", first) or not needs_shell:
        return first, script.work(rest)
    return "#!/bin/bash", script.work(job)


def interpreter_and_body(
    writing: Writing, streams: Streams, *, task: str, job_id: str
) -> tuple[str, str]:
    """The script's first line, and all that follows its directives.

    That text redirects `streams`, and says `setup`, `command`, `env`, `sweep`, `image`, `runtime`
    and `mounts`. `task` is a shell word for the task's number from 0, and `job_id` for the job's.
    """
    job = writing.job
    if job.image:
        writing.image_name()  # for its warning
    first, work = interpreter_and_work(job, streams)
    return first, script.body(job, task=task, job_id=job_id, streams=streams, work=work)


def ending_directives(body: str, markers: Sequence[str], reader: str) -> str:
    """The body behind a command, if `reader` would take its opening comments for directives."""
    has_marker = any(line.startswith(tuple(markers)) for line in body.split("\n"))
    if has_marker and body.lstrip().startswith("#"):
        return f"true  # {reader} reads no directives below this line\n{body}"
    return body


def hidden(body: str, marker: str) -> str:
    """The same shell text with no line that starts with `marker`, even in a here-document.

    This is for a scheduler that obeys directives anywhere in a file.
    """
    if f"\n{marker}" not in f"\n{body}":
        return body
    return "eval " + shlex.quote(body).replace(f"\n{marker}", f"\n''{marker}")


def clock_text(seconds: int) -> str:
    """Spell a time as HH:MM:SS, with as many hours as it takes."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def assemble(first: str, marker: str, directives: Sequence[str], body: str) -> str:
    """The whole file: its first line, each directive behind the marker, and the body."""
    lines = [first, *(f"{marker} {directive}" for directive in directives), "", body]
    return "\n".join(lines) + "\n"
