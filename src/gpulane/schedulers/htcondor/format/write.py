"""Write an HTCondor submit file, and spell values as it takes them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.formats import batch_script, script, template
from gpulane.formats.writer import Writing, card_name_words
from gpulane.gpu.card import GpuRequest, version_text
from gpulane.gpu.catalogue import is_known_word, model_pattern
from gpulane.gpu.match import least_reported_mib
from gpulane.job.directives import Streams
from gpulane.job.model import Job

# Runs its arguments as the lines of a script, since a submit file's values hold no line breaks.
RUN_LINES = 'eval "set --; $(printf "%s\\n" "$@")"'
_CAN_SAY = (
    *("gpus.model", "gpus.memory", "gpus.capability", "gpus.cuda", "time", "inputs", "outputs"),
    *("disk", "workdir", "pass_env", "max_parallel", "retries"),
)
_CONSTRAINT = re.compile(r"\s*(requirements|require_gpus)\s*=\s*(.*)", re.IGNORECASE | re.DOTALL)
_ENVIRONMENT = re.compile(r'\s*environment\s*=\s*"(.*)"\s*', re.IGNORECASE)
_ITEM = re.compile(r"[\w.+:/@=%-]+")
# A queue variable of one of these names would be taken for a command.
_TAKEN_NAME = re.compile(
    r"(?:input|output|error|log|executable|arguments|args|env|environment|universe|rank|priority"
    r"|prio|hold|queue|in|from|matching|process|procid|cluster|clusterid|step|row|itemindex|node"
    r"|dollar|description|requirements|getenv|iwd|initialdir|shell|notification|manifest|std.*"
    r"|(?:request|require|transfer|max|gpus|batch|job|container|docker|image|on|when|stream)_.*)",
    re.IGNORECASE,
)


def escaped(text: str) -> str:
    """Escape text so that condor_submit takes none of it for a macro."""
    if re.search(r"[\n\r]", text):
        raise Refused(f"a submit file's value can't hold a line break: {text!r}")
    parts = (re.sub(r"\$(?=\$*\w*\()", "$(DOLLAR)", part) for part in text.split("$$("))
    return "$$(DOLLARDOLLAR)(".join(parts)


def size(mib: int) -> str:
    return f"{mib}MB" if mib % 1024 else f"{mib // 1024}GB"


def classad_string(text: str) -> str:
    """Quote a string as a submit file does, where a backslash escapes only a quote."""
    if text.endswith("\\"):
        raise Refused(f"a string in a submit file can't end with a backslash: {text!r}")
    return '"' + text.replace('"', '\\"') + '"'


def argument(word: str) -> str:
    """Quote one word for use inside the double quotes of `arguments` or `environment`."""
    if not word or re.search(r"[\s']", word):
        word = "'" + word.replace("'", "''") + "'"
    return word.replace('"', '""')


def site_word_pattern(word: str) -> str:
    """A pattern, in lower case, for the names that hold a site's own word for a card."""
    parts = re.findall(r"[a-z0-9]+", word.lower()) or [".^"]
    return f"(^|[^a-z0-9]){'[^a-z0-9]*'.join(parts)}([^a-z0-9]|$)"


def name_pattern(models: Sequence[str]) -> str:
    """A pattern for the DeviceName of these models. It holds no quote, space or backslash."""
    usual = model_pattern(models)
    own = (m for m in models if not (is_known_word(m) and re.search(usual, m.lower())))
    return "|".join([usual, *map(site_word_pattern, own)])


def require_gpus(request: GpuRequest, *, readable: bool = False) -> str | None:
    """The constraint on each card. The readable form matches names less exactly."""
    terms = []
    if request.models:
        words = (r"\b.*\b".join(card_name_words(model)) for model in request.models)
        pattern = rf"\b({'|'.join(words)})\b" if readable else name_pattern(request.models)
        terms.append(f'regexp({classad_string(pattern)}, DeviceName, "i")')
    if least := least_reported_mib(request):
        is_box = readable and least == (request.memory_mib or 0) * 9 // 10
        terms.append(f"GlobalMemoryMb >= {f'{request.memory_mib} * 0.9' if is_box else least}")
    if request.min_capability:
        terms.append(f"Capability >= {version_text(request.min_capability)}")
    if request.max_capability:
        terms.append(f"Capability <= {version_text(request.max_capability)}")
    if request.cuda:
        terms.append(f"MaxSupportedVersion >= {request.cuda[0] * 1000 + request.cuda[1] * 10}")
    return " && ".join(terms) or None


def joined_constraints(lines: Iterable[str]) -> list[str]:
    """The same submit lines, with one each of `requirements`, `require_gpus` and `environment`."""
    others: list[str] = []
    pairs: list[str] = []
    terms: dict[str, list[str]] = {}
    for line in lines:
        if found := _CONSTRAINT.fullmatch(line):
            terms.setdefault(found[1].lower(), []).append(found[2])
        elif found := _ENVIRONMENT.fullmatch(line):
            pairs.append(found[1])
        else:
            others.append(line)
    if pairs:
        others.append(f'environment = "{" ".join(pairs)}"')
    for name, each in terms.items():
        joined = " && ".join(f"({term})" for term in each) if len(each) > 1 else each[0]
        others.append(f"{name} = {joined}")
    return others


def write(writing: Writing) -> str:
    """The job as a submit file.

    Its helpers take `macros`, which spells each hole that condor_submit can fill, and `is_listed`,
    which says that the sweep is in the queue statement rather than in a script.
    """
    writing.take_data_as_inputs()
    writing.spell_out_families(by_capability=True)
    job = writing.job
    writing.can_say(_CAN_SAY)
    is_listed = _can_list_tasks(job)
    macros = {"GPULANE_JOB": "$(Cluster)", "GPULANE_TASK": "$(Process)"}
    macros |= {name: f"$({name})" for name in job.variables if is_listed}
    names = (writing.streams.stdin, writing.streams.stdout, writing.streams.stderr)
    are_named = all(_can_spell(name or "", macros) for name in names)
    streams = writing.streams if are_named else Streams()
    command = [*_command(writing, macros, Streams() if are_named else writing.streams, is_listed)]
    sections = [
        [*_name(writing), *_image(writing)],
        command,
        joined_constraints(
            [*_resources(writing), *filterfalse(_ENVIRONMENT.match, writing.native)]
        ),
        [*_files(writing, macros, command), *_streams(job, streams, macros)],
        [*_queue(job, is_listed)],
    ]
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in sections if lines)


def _can_spell(text: str, macros: dict[str, str]) -> bool:
    """Whether a command's value can hold this template."""
    is_one_line = text == text.strip() and not re.search(r"[\n\r]|\\$|\$\0", text)
    return is_one_line and set(template.holes(text)) <= macros.keys()


def _spelt(text: str, macros: dict[str, str]) -> str:
    return template.rendered(text, escaped, macros.__getitem__)


def _can_list_tasks(job: Job) -> bool:
    """Whether the sweep fits a queue statement, whose items have no quoting."""
    names = [name.lower() for name in job.variables]
    if len(set(names)) < len(names) or any(map(_TAKEN_NAME.fullmatch, names)):
        return False
    columns = [*job.sweep.values(), *(row.values() for row in job.rows)]
    return all(_ITEM.fullmatch(value) for column in columns for value in column)


def _name(writing: Writing) -> Iterator[str]:
    if name := writing.job.name:
        plain = re.sub(r'[\s"\\]+', " ", name).strip()
        yield f"batch_name = {escaped(writing.respelt('name', name, plain, 'as HTCondor needs'))}"


def _image(writing: Writing) -> Iterator[str]:
    if writing.job.image and writing.job.runtime in ("docker", "podman"):
        yield from ("universe = docker", f"docker_image = {escaped(writing.image_name())}")
        if writing.job.command:
            yield "docker_override_entrypoint = true"
    elif writing.job.image:
        yield from ("universe = container", f"container_image = {escaped(writing.image_name())}")


def _command(
    writing: Writing, macros: dict[str, str], streams: Streams, is_listed: bool
) -> Iterator[str]:
    """The commands that say what runs. `streams` are those that a script must redirect."""
    job = writing.job
    # A value with a line break can only be set by a script.
    environment = {name: text for name, text in job.env.items() if not re.search(r"[\n\r]", text)}
    rest = replace(job, env={n: v for n, v in job.env.items() if n not in environment})
    text = ""
    words = script.command_words(job)
    needs_shell = job.setup or rest.env or not is_listed or streams != Streams()
    if words and not needs_shell and all(_can_spell(f"'{word}'", macros) for word in words):
        yield from _program(job, [_spelt(word, macros) for word in words])
    elif job.command or job.commands:
        text = script.values_and_streams(rest, streams, with_sweep=not is_listed)
        if writing.script_name:
            first, work = batch_script.interpreter_and_work(replace(job, image=None), streams)
            text += work
            first = first if script.own_interpreter(job.command) else f"#!{_shell(job, text)}"
            writing.script = f"{first}\n{text}\n"
            yield f"executable = {writing.script_name}"
        else:
            text += script.work(job)
            yield from _script(job, text)
    yield from _environment(writing, environment, macros, text)


def _environment(
    writing: Writing, values: dict[str, str], macros: dict[str, str], script_text: str
) -> Iterator[str]:
    """The commands that set `values`, the task's own variables and those that are passed."""
    job = writing.job
    shown = [name for name in macros if name in script_text or name in job.variables]
    if job.is_array:
        shown.append("GPULANE_TASK")
    pairs = [f"{name}={argument(escaped(value))}" for name, value in values.items()]
    pairs += [f"{name}={macros[name]}" for name in dict.fromkeys(shown)]
    pairs += [found[1] for found in map(_ENVIRONMENT.match, writing.native) if found]
    if pairs:
        yield f'environment = "{" ".join(pairs)}"'
    if job.pass_env:
        yield f"getenv = {'true' if '*' in job.pass_env else ', '.join(job.pass_env)}"


def _program(job: Job, words: Sequence[str]) -> Iterator[str]:
    """`executable` and `arguments`, for words that are escaped already."""
    # HTCondor doesn't look along PATH.
    if not re.fullmatch(r"[\w.-]*/[\w./+-]+", words[0]):
        words = ["/usr/bin/env", *words]
    # The executable alone is not looked for in initialdir.
    yield f"executable = {escaped(os.path.normpath(os.path.join(job.workdir, words[0])))}"
    if words[0].startswith("/"):
        yield "transfer_executable = false"
    if words[1:]:
        yield f'arguments = "{" ".join(map(argument, words[1:]))}"'


def _shell(job: Job, text: str) -> str:
    """The shell for a script: bash, unless an image might lack it and sh will do."""
    return f"/bin/{script.shell_for(text) if job.image else 'bash'}"


def _script(job: Job, text: str) -> Iterator[str]:
    """`executable` and `arguments` that run shell text, with an argument for each line."""
    shell = _shell(job, text)
    if "\r" in text:
        raise Refused("a submit file's value can't hold a carriage return")
    if "\n" not in text:
        yield from _program(job, [shell, "-c", escaped(text)])
        return
    *start, arguments = _program(job, [shell, "-c", escaped(RUN_LINES), "job"])
    # In quotes, a line can't be taken for a comment or lose its indentation.
    quoted = (escaped(line).replace("'", "''").replace('"', '""') for line in text.split("\n"))
    yield from start
    yield " \\\n    ".join([arguments.removesuffix('"'), *(f"'{line}'" for line in quoted)]) + '"'


def _resources(writing: Writing) -> Iterator[str]:
    job, gpus = writing.job, writing.job.gpus
    if gpus.count and not job.is_written("gpus.count"):
        yield f"request_gpus = {gpus.count}"
    if constraint := require_gpus(gpus, readable=True):
        yield f"require_gpus = {constraint}"
    models = ", ".join("-".join(card_name_words(model)) for model in gpus.models)
    writing.respelt("gpus.model", ", ".join(gpus.models), models, "to match the driver's names")
    if gpus.memory_is_nominal and " * 0.9" not in (constraint or ""):
        least = least_reported_mib(gpus)
        writing.warn(
            "gpus.memory", f"is written as {least} MiB, the least that such a card reports"
        )
    if job.cpus:
        yield f"request_cpus = {job.cpus}"
    if mib := job.memory_mib:
        yield f"request_memory = {size(mib)}"
    if job.disk_mib:
        yield f"request_disk = {size(job.disk_mib)}"
    if job.time_s:
        yield f"allowed_execute_duration = {job.time_s}"
    if job.retries:
        yield f"max_retries = {job.retries}"
    if job.max_parallel:
        yield f"max_materialize = {job.max_parallel}"


def _files(writing: Writing, macros: dict[str, str], command: list[str]) -> Iterator[str]:
    """The commands that send inputs and scripts, and bring outputs back."""
    job = writing.job
    if job.workdir != ".":
        yield f"initialdir = {escaped(job.workdir)}"
    if job.self_contained:
        yield "should_transfer_files = YES"
    scripts = [name for name in script.named_scripts(job) if f"executable = {name}" not in command]
    paths = dict.fromkeys([*(path.rstrip("/") or "/" for path in job.inputs), *scripts])
    inputs = _listed(writing, "inputs", list(paths), macros)
    templates = [template.from_placeholders(path, job.variables) for path in job.outputs]
    outputs = _listed(writing, "outputs", [path.rstrip("/") for path in templates], macros)
    if inputs:
        yield f"transfer_input_files = {', '.join(inputs)}"
    if outputs and len(outputs) == len(job.outputs):
        yield f"transfer_output_files = {', '.join(outputs)}"
    if any("/" in path for path in inputs + outputs):
        yield "preserve_relative_paths = true"
    if job.is_array and not all("\0" in path for path in templates):
        writing.warn(
            "outputs", "of all tasks come back to one folder, and may overwrite each other"
        )


def _listed(writing: Writing, key: str, paths: list[str], macros: dict[str, str]) -> list[str]:
    """Spell the paths that a transfer list can hold, with a warning if it leaves any out."""
    kept = [path for path in paths if _can_spell(path, macros) and not re.search(r'[,*?"]', path)]
    if len(kept) < len(paths):
        instead = "; every new file comes back instead" if key == "outputs" else ""
        writing.warn(key, f"with a pattern, a comma or a quote can't be listed{instead}")
    return [_spelt(path, macros) for path in kept]


def _streams(job: Job, streams: Streams, macros: dict[str, str]) -> Iterator[str]:
    """The commands for the streams' files and the log, with usual names by default."""
    stem = "job.$(Cluster)" + (".$(Process)" if job.is_array else "")
    if streams.stdin:
        yield f"input = {_spelt(streams.stdin, macros)}"
    yield f"output = {_spelt(streams.stdout, macros) if streams.stdout else f'{stem}.out'}"
    yield f"error = {_spelt(streams.stderr, macros) if streams.stderr else f'{stem}.err'}"
    if not any(re.match(r"log\s*=", line, re.I) for line in job.native.get("htcondor", ())):
        yield "log = job.$(Cluster).log"


def _queue(job: Job, is_listed: bool) -> Iterator[str]:
    """The queue statement, with the sweep's values if they can be listed."""
    if not (job.variables and is_listed):
        yield f"queue {job.tasks}" if job.tasks > 1 else "queue"
        return
    yield f"queue {', '.join(job.variables)} from ("
    yield from (f"    {', '.join(job.values(task).values())}" for task in range(job.tasks))
    yield ")"
