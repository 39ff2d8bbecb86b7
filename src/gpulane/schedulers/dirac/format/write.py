"""Write a JDL file, and spell values as DIRAC takes them. Its strings have no escapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from gpulane.errors import Refused
from gpulane.formats import batch_script, script, template
from gpulane.formats.writer import Writing
from gpulane.job.directives import Streams
from gpulane.job.model import PLACEHOLDER, Job, variable_of

# Runs a script that is given with escapes for all that a JDL string can't hold.
RUN_ESCAPED = "-c '. <(IFS= && set -f && printf %b $0)' "
CPU_POWER = 10  # HEPSPEC06 units of a typical core, by which DIRAC scales CPUTime
CPU_TIME_RANGE = (100, 500_000)
GPU_TAG = re.compile(r"(?<!no)(?<!non)gpu", re.IGNORECASE)
_MOST_PARAMETERS = 20
_UNSAFE = re.compile(r'[";\[\]\n\r]|%[snj(]')
_UNSAFE_IN_LIST = re.compile(r'[";\[\]\s,{}]|%[snj(]')
_ITEM = re.compile(r'(?:\{\{\w+\}\}|[^\s",{}])+')
_CAN_SAY = ("time", "runtime", "mounts", "inputs", "outputs")


def jdl_list(items: Iterable[str]) -> str:
    """Spell a list. Raises Refused for an item that it can't hold."""
    listed = list(items)
    for item in listed:
        if found := _UNSAFE_IN_LIST.search(item):
            raise Refused(f"an item of a JDL list can't hold {found[0]!r}: {item!r}")
    return "{" + ", ".join(f'"{item}"' for item in listed) + "}"


def job_name(name: str) -> str:
    """The nearest name that a JDL string can hold."""
    return re.sub(r'[";\[\]\n\r,]|%(?=[snj(])', "_", name).strip()


def cpu_time(seconds: int) -> int:
    """The CPUTime for this much time on the clock, within DIRAC's usual limits."""
    return min(max(seconds * CPU_POWER, CPU_TIME_RANGE[0]), CPU_TIME_RANGE[1])


def merged_attributes(lines: Iterable[str]) -> list[str]:
    """Merge lines into one for each name: tags and sandboxes add up, and else the last counts."""
    values: dict[str, str] = {}
    for line in lines:
        name, _, value = (part.strip() for part in line.strip().removesuffix(";").partition("="))
        if name in values and name in ("Tags", "Tag", "InputSandbox", "OutputSandbox"):
            earlier, later = _ITEM.findall(values[name]), _ITEM.findall(value)
            if set(later) <= set(earlier):
                continue
            unique = {item.lower() if "Tag" in name else item: item for item in earlier + later}
            value = "{" + ", ".join(f'"{item}"' for item in unique.values()) + "}"
        values[name] = value
    return [f"{name} = {value}" for name, value in values.items()]


def for_each_task(lines: Iterable[str], job: Job, tasks: Sequence[int]) -> Iterator[str]:
    """Turn {{name}} and {{task}} in attributes into parameters, with a value for each task."""
    columns: dict[str, list[str]] = {}

    def reference(name: str) -> str:
        values = [job.values(task).get(name, str(task)) for task in tasks]
        if len(values) == 1 and not _UNSAFE.search(values[0]):
            return values[0]
        jdl_list(values)  # refuses what JDL can't hold
        columns[variable_of(name)] = values
        return f"%({variable_of(name)})s"

    for line in lines:
        line = re.sub(rf"= ({PLACEHOLDER.pattern})$", r'= "\1"', line)
        yield template.rendered(template.from_placeholders(line, job.variables), str, reference)
    yield from (f"Parameters.{name} = {jdl_list(values)}" for name, values in columns.items())


def can_share_a_file(lines: Sequence[str], job: Job) -> bool:
    """Whether a list of parameters can hold each value that these attributes take from a task."""
    names = {name for line in lines for name in PLACEHOLDER.findall(line)} & {*job.variables}
    values = (job.values(task)[name] for name in names for task in range(job.tasks))
    return not any(map(_UNSAFE_IN_LIST.search, values))


def jdl_text(attributes: Iterable[str]) -> str:
    """A whole JDL file with these attributes."""
    return "[\n" + "".join(f"  {attribute};\n" for attribute in attributes) + "]\n"


def escaped(text: str) -> str:
    """The arguments with which bash runs this script."""

    def escape(found: re.Match[str]) -> str:
        # DIRAC drops a string's line breaks, and any line that starts with #.
        return "\n\\n" if found[0] == "\n" else f"\\x{ord(found[0]):02x}"

    text = f"\n{text}" if "\n" in text else text
    return RUN_ESCAPED + "'" + re.sub(r"""["';\[\]\\%\x01-\x1f]| (?=\n)""", escape, text) + "'"


def unescaped(arguments: str) -> str | None:
    """The script in arguments that `escaped` made, or None for any others."""

    def character(found: re.Match[str]) -> str:
        return chr(int(found[1], 16)) if found[1] else "\n"

    if not (found := re.fullmatch(rf"{re.escape(RUN_ESCAPED)}'([^'\0]*)'(?: \0.*)?", arguments)):
        return None
    text = re.sub(r"\\(?:n|x(?!00)([0-7][0-9a-f]))", character, found[1]).removeprefix("\n")
    return text.replace("export GPULANE_TASK=$1 && set --\n", "", 1)


def write(writing: Writing) -> str:
    """The job as a JDL file."""
    writing.take_data_as_inputs()
    job = writing.job
    writing.can_say(_CAN_SAY)
    names = [writing.streams.stdout or "std.out", writing.streams.stderr or "std.err"]
    spelt = [_spelt(name, job) for name in names if "/" not in name]
    are_named = len(set(filter(None, spelt))) == 2
    stdout, stderr = map(str, spelt) if are_named else ("std.out", "std.err")
    rest = Streams(writing.streams.stdin) if are_named else _without_folders(writing.streams)
    outputs = [template.from_placeholders(path, job.variables) for path in job.outputs]
    outputs += [name for name in (rest.stdout, rest.stderr) if name]
    attributes = [
        *_name(writing),
        *_command(writing, rest),
        f'StdOutput = "{stdout}"',
        f'StdError = "{stderr}"',
        *_inputs(writing),
        _outputs(writing, [stdout, stderr], outputs),
        *_resources(writing),
        *_parameters(writing),
    ]
    native = for_each_task(writing.native, job, range(job.tasks))
    return jdl_text(merged_attributes([*attributes, *native]))


def _without_folders(streams: Streams) -> Streams:
    """The streams with base names for their output, since a worker has no user's folders."""
    stdout, stderr = (name and name.rpartition("/")[2] for name in (streams.stdout, streams.stderr))
    return Streams(streams.stdin, stdout, stderr)


def _spelt(text: str, job: Job) -> str | None:
    """Spell a template with DIRAC's own symbols. None if a list can't hold it."""
    symbols = {"GPULANE_JOB": "%j", "GPULANE_TASK": "%s" if job.is_array else "0"}
    literal = template.rendered(text, str, lambda _: "_")
    if _UNSAFE_IN_LIST.search(literal) or not set(template.holes(text)) <= symbols.keys():
        return None
    return template.filled(text, symbols)


def _name(writing: Writing) -> Iterator[str]:
    if name := writing.job.name:
        yield f'JobName = "{writing.respelt("name", name, job_name(name), "as JDL needs")}"'


def _command(writing: Writing, streams: Streams) -> Iterator[str]:
    """Executable and Arguments: a plain command as it is, and any other through bash."""
    job = writing.job
    if job.image:
        writing.image_name()  # for its warning
    first, work = "", script.contained(job)
    if writing.script_name:
        first, work = batch_script.interpreter_and_work(job, streams)
    text = script.body(job, task="$1 && set --", job_id='"$JOBID"', streams=streams, work=work)
    program, _, arguments = text.partition(" ")
    if not script.is_plain_command(text) or _UNSAFE.search(text) or script.own_interpreter(first):
        # DIRAC makes only its Executable executable.
        if own := _own_program(job):
            text = f"chmod +x {own}\n{text}"
        task_number = "%s" if job.is_array else ""
        program, arguments = "/bin/bash", f"{escaped(text)} {task_number}".rstrip()
        if writing.script_name:
            writing.script = f"{first}\n{text}\n"
            program, arguments = writing.script_name, task_number
    elif "/" not in program:
        program, arguments = "/usr/bin/env", text
    yield f'Executable = "{program.removeprefix("./")}"'
    if arguments:
        yield f'Arguments = "{arguments}"'


def _own_program(job: Job) -> str | None:
    """The name of the program, if the command starts with ./NAME."""
    first = script.command_text(job).partition(" ")[0]
    return first[2:] if re.fullmatch(r"\./[\w.+-]+", first) else None


def _inputs(writing: Writing) -> Iterator[str]:
    """InputSandbox: the inputs, and the scripts that the job runs."""
    job = writing.job
    own = _own_program(job)
    given = [writing.script and writing.script_name, own, *script.named_scripts(job)]
    given += [path.rstrip("/") for path in job.inputs]
    paths = list(dict.fromkeys(filter(None, given)))
    kept = [path for path in paths if not _UNSAFE_IN_LIST.search(path)]
    if len(kept) < len(paths):
        writing.warn("inputs", "with spaces, commas, quotes or brackets can't be listed")
    if any("/" in path for path in kept):
        writing.warn("inputs", "arrive under their base names, without their folders")
    if kept:
        yield f"InputSandbox = {jdl_list(kept)}"


def _outputs(writing: Writing, streams: list[str], templates: list[str]) -> str:
    """OutputSandbox: the files of the streams, and the outputs that it can list."""

    def spelt(text: str) -> str | None:
        """Spell a path, with a * for each value that only the script knows."""
        known = {name: "*" for name in template.holes(text) if not name.startswith("GPULANE_")}
        return _spelt(template.filled(text, known), writing.job)

    paths = [spelt(text) for text in templates]
    if None in paths:
        writing.warn("outputs", "with spaces, commas, quotes or brackets can't be listed")
    items = dict.fromkeys([*streams, *filter(None, paths)])
    return "OutputSandbox = {" + ", ".join(f'"{item}"' for item in items) + "}"


def _resources(writing: Writing) -> Iterator[str]:
    job = writing.job
    if job.gpus.count and not job.is_written("gpus.count"):
        yield 'Tags = {"gpu"}'
    if job.gpus.count > 1:
        writing.warn("gpus.count", "is left to the site: DIRAC's gpu tag carries no count")
    if job.cpus:
        yield f"NumberOfProcessors = {job.cpus}"
    if job.memory_mib:
        yield f"MinRAM = {job.memory_mib}"
    if job.time_s:
        yield f"CPUTime = {cpu_time(job.time_s)}"
        writing.warn(
            "time", f"is approximate: CPUTime is scaled by a core's power, here {CPU_POWER}"
        )


def _parameters(writing: Writing) -> Iterator[str]:
    """The attributes that make a job for each task, whose parameter is the task's number."""
    job = writing.job
    if job.is_array:
        yield from (f"Parameters = {job.tasks}", "ParameterStart = 0", "ParameterStep = 1")
    if job.tasks > _MOST_PARAMETERS:
        key = "array" if job.array else "commands" if job.commands else "sweep"
        writing.warn(key, f"has more tasks than the {_MOST_PARAMETERS} that DIRAC takes by default")
