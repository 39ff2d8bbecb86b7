"""Read a DIRAC JDL file."""

from __future__ import annotations

import os
import re
import shlex

from msgspec.structs import replace

from gpulane.config import limits
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.formats import template
from gpulane.formats.inspection import inspect_command
from gpulane.formats.reader import ARRAY_RIVALS, NUMBER, Reading, brief
from gpulane.formats.shell_words import word_list
from gpulane.formats.surroundings import Surroundings
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms, Streams
from gpulane.job.keys import GPU_KEYS
from gpulane.schedulers.dirac.format.syntax import Attribute, read_attributes
from gpulane.schedulers.dirac.format.write import GPU_TAG, jdl_text, unescaped

# The attributes whose letter case is checked, by their names in lower case.
_NAMES = {
    name.lower(): name
    for name in word_list(
        """Executable Arguments JobName Tags Tag NumberOfProcessors MinNumberOfProcessors
        MaxNumberOfProcessors MinRAM MaxRAM CPUTime InputSandbox OutputSandbox StdOutput
        StdError Site Parameters ParameterStart ParameterStep ParameterFactor InputData
        OutputData"""
    )
}
_BOOKKEEPING = ("JobType", "JobGroup", "LogLevel", "Type")
# The task works these out for itself. The others need their values at submission.
_RUN = ("Executable", "Arguments", "StdOutput", "StdError", "OutputSandbox")
_PARAMETER = re.compile(r"%(?:([snj])|\(([^()%]+)\)s)")
_PLAIN_ARGUMENTS = re.compile(r"[\w\0 \t@%+=:,./-]*")
_REMOTE = re.compile(r"(?:LFN|SB):", re.IGNORECASE)
_JOB_ID = template.hole("JOBID")  # DIRAC sets it, and `surroundings` does elsewhere
_ARCHIVE = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$")
# The launcher itself can't do without the worker's values of these.
_OF_THE_WORKER = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_REGROUPING = ("array", *ARRAY_RIVALS)  # with these a grid job is no longer one of the file's
_MOST_RAM_IN_GB = 128
_MOST_VALUES = 2_000_000


def read(reading: Reading) -> None:
    reading.check_saved_form(bom="which DIRAC takes for part of the job")
    _JdlReader(reading).read()
    inspect_command(reading)


def restated(text: Text) -> str:
    """The same attributes in the syntax that DIRAC reads safely."""
    found = read_attributes(Reading(text, "dirac"))
    return jdl_text([attribute.text for attribute in found.values()])


def surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    """DIRAC's variables for the job's id, unless DIRAC will set them itself."""
    names = () if is_home else ("JOBID", "DIRACJOBID")
    return Surroundings(dict.fromkeys(names, '"$GPULANE_JOB"'), names)


class _JdlReader:
    """Reads the attributes that it understands out of `_left`, and keeps the rest for DIRAC."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._left = read_attributes(reading)
        self._columns: dict[str, list[str]] = {}  # by shell variable
        self._holes = {"j": _JOB_ID}  # the template for each of %j, %s, %n and ".NAME"

    def read(self) -> None:
        reading = self._reading
        self._read_parameters()
        if (name := self._left.pop("JobName", None)) and name.given.text().strip():
            # One job holds all the parameters, so its name has none.
            plain = template.rendered(self._template(name.given.text()), str, lambda _: "")
            is_cut = plain != name.given.text()
            reading.set("name", name.where, name=(plain.strip(" _-.") or None) if is_cut else plain)
            reading.keep(self._line(name), name.where, "name", unless=_REGROUPING)
        for tags in (self._left.pop(each) for each in ("Tags", "Tag") if each in self._left):
            self._read_tags(tags)
        self._read_processors()
        self._read_memory()
        self._read_environment()
        self._read_command(*self._read_inputs())
        self._read_outputs()
        for attribute in self._left.values():
            self._keep(attribute)

    def _keep(self, attribute: Attribute) -> None:
        """Keep an attribute for DIRAC, with its parameters as placeholders."""
        name, where = attribute.name, attribute.where
        if _NAMES.get(name.lower(), name) != name:
            message = (
                f"{name} is ignored: DIRAC minds letter case, and knows {_NAMES[name.lower()]}"
            )
            self._reading.warn(where, message)
        elif name.lower() in ("numberofgpus", "gpunumber", "gpus"):
            self._reading.warn(where, f"DIRAC ignores {name} in a job: only a tag asks for a GPU")
        self._reading.keep(
            self._line(attribute),
            where,
            label=attribute.text,
            is_bookkeeping=name in _BOOKKEEPING,
            unless=("time",) if name == "CPUTime" else (),
        )

    def _line(self, attribute: Attribute) -> str:
        """An attribute as it is written, with its parameters as placeholders."""
        text = template.filled(self._template(attribute.text), {"JOBID": "%j"})
        return template.to_placeholders(text, self._reading.job.variables) or attribute.text

    def _template(self, text: str) -> str:
        """The template for a value with %s, %n, %j or %(NAME)s."""

        def replacement(found: re.Match[str]) -> str:
            return self._holes.get(found[1] or f".{found[2]}", found[0])

        return _PARAMETER.sub(replacement, text)

    def _read_parameters(self) -> None:
        """Make a task for each parameter, and a sweep variable for each sequence in use."""
        if not (plain := self._left.get("Parameters")):
            for name, attribute in self._left.items():
                if name.startswith("Parameters."):
                    self._reading.warn(attribute.where, f"{name} needs Parameters = N beside it")
            return
        count = len(plain.values) if plain.is_list else plain.given.whole(1, limits.TASKS)
        pattern = re.compile(r"Parameter(?:s|Start|Step|Factor)(\.[\w-]+)?")
        suffixes = dict.fromkeys(m[1] or "" for m in map(pattern.fullmatch, self._left) if m)
        if not count or count * len(suffixes) > _MOST_VALUES:
            raise plain.given.error(f"a job must have from 1 to {_MOST_VALUES:,} parameter values")
        used = "".join(attribute.spelling for attribute in self._left.values())
        for suffix in suffixes:
            values = self._sequence(suffix, count)
            variable = "parameter" + re.sub(r"[.-]", "_", suffix)
            if not suffix and values == [str(task) for task in range(count)]:
                self._holes["s"] = template.TASK
            elif (f"%({suffix[1:]})s" if suffix else "%s") in used:
                self._columns[variable] = values
                self._holes[suffix or "s"] = template.hole(variable)
        width = len(str(count - 1))
        self._holes["n"] = template.hole(template.padded("GPULANE_TASK", width))
        if width > 1 and any("%n" in a.spelling for n, a in self._left.items() if n not in _RUN):
            self._columns["number"] = [f"{task:0{width}}" for task in range(count)]
            self._holes["n"] = template.hole("number")
        self._reading.set_columns(self._columns, count, plain.where)

    def _sequence(self, suffix: str, count: int) -> list[str]:
        """The values of `Parameters` with this suffix: a list, or a start, step and factor."""
        listed = self._left.pop(f"Parameters{suffix}", None)
        start = self._take_number(f"ParameterStart{suffix}", 1)
        step = self._take_number(f"ParameterStep{suffix}", 0)
        factor = self._take_number(f"ParameterFactor{suffix}", 1)
        if listed and (listed.is_list or suffix):
            if len(listed.values) != count:
                raise listed.given.error(f"{listed.name} must be a list of {count} values")
            return list(listed.values)
        has_fractions = isinstance(step, float) or isinstance(factor, float)
        values = [float(start) if has_fractions else start]
        while len(values) < count:
            values.append(values[-1] * factor + step)
            if abs(values[-1]) > 1e100:
                where = listed.where if listed else self._reading.text.origin
                raise Value("", where).error("the parameters grow without bound")
        return list(map(str, values))

    def _take_number(self, name: str, default: int) -> float:
        attribute = self._left.pop(name, None)
        return _number(attribute.given) if attribute else default

    def _take_template(self, name: str, default: str) -> str:
        attribute = self._left.pop(name, None)
        return self._template(attribute.given.text()) if attribute else default

    def _read_tags(self, given: Attribute) -> None:
        """Read the tags that ask for a GPU or for CPUs, and keep the attribute for DIRAC.

        Each kind of tag is also kept by itself, for when a flag replaces another kind.
        """
        reading, where = self._reading, given.where
        kinds: dict[tuple[str, ...], list[str]] = {}
        for tag in given.items:
            keys: tuple[str, ...] = ()
            if GPU_TAG.search(tag):
                keys = ("gpus.count",)
                reading.set("gpus.count", where, count=1)
            elif found := re.fullmatch(r"([1-9][0-9]{0,8})Processors|MultiProcessor", tag):
                keys = ("cpus",)
                if found[1]:
                    reading.set("cpus", where, cpus=int(found[1]))
            kinds.setdefault(keys, []).append(tag)
        if len(kinds) > 1:
            reading.keep(self._line(given), where, *(key for keys in kinds for key in keys))
        for keys, tags in kinds.items():
            part = given._replace(spelling=_list_text(tags)) if len(kinds) > 1 else given
            reading.keep(self._line(part), where, *keys, label=part.text)

    def _read_processors(self) -> None:
        if exact := self._left.pop("NumberOfProcessors", None):
            self._reading.set("cpus", exact.where, cpus=exact.given.whole(1, 100_000))
            self._reading.keep(exact.text, exact.where, "cpus")
        for name in ("MinNumberOfProcessors", "MaxNumberOfProcessors"):
            if bound := self._left.pop(name, None):
                if not exact and name.startswith("Min"):
                    self._reading.set("cpus", bound.where, cpus=bound.given.whole(1, 100_000))
                self._reading.keep(bound.text, bound.where, "cpus")

    def _read_memory(self) -> None:
        if least := self._left.pop("MinRAM", None):
            if mib := least.given.whole(0, 2**40):
                self._reading.set("memory", least.where, memory_mib=mib)
            self._reading.keep(least.text, least.where, "memory")
        elif most := self._left.pop("MaxRAM", None):
            amount = most.given.whole(1, 2**40)
            unit, mib = ("GB", amount * 1024) if amount <= _MOST_RAM_IN_GB else ("MB", amount)
            self._reading.set("memory", most.where, memory_mib=mib)
            self._reading.keep(most.text, most.where, "memory")
            self._reading.warn_away(
                most.where,
                f"MaxRAM is in GB or MB as DIRAC's release decides; it is read as {unit}",
            )

    def _read_environment(self) -> None:
        if not (given := self._left.pop("ExecutionEnvironment", None)):
            return
        reading, values = self._reading, {}
        for name, _, text in (item.partition("=") for item in given.values):
            if name.endswith("_VISIBLE_DEVICES"):
                reading.warn_away(
                    given.where, f"{name} is not overwritten: it names the job's own GPUs"
                )
            else:
                parts = template.rendered(self._template(text), _decoded, template.hole)
                values[name] = Value(parts, given.where)
        reading.set_environment(values)
        if values.keys().isdisjoint(_OF_THE_WORKER):
            reading.keep(
                self._line(given), given.where, "environment", unless=(*GPU_KEYS, *_REGROUPING)
            )

    def _read_inputs(self) -> tuple[list[str], list[str]]:
        """Read the input sandbox. Gives its local files' paths, and its grid files."""
        if not (sandbox := self._left.pop("InputSandbox", None)):
            return [], []
        remote = [item for item in sandbox.items if _REMOTE.match(item)]
        if remote:
            self._keep(sandbox._replace(spelling=_list_text(remote)))
        templates = [self._template(item) for item in sandbox.items if not _REMOTE.match(item)]
        paths = [path for item in templates for path in self._paths(item, sandbox)]
        if paths:
            self._reading.look_beside_file(paths[0], sandbox.where)
        self._reading.set_inputs(paths, sandbox.where)
        self._reading.note(flat_inputs=tuple(item.rstrip("/") for item in templates))
        for item in filter(_ARCHIVE.search, templates):  # DIRAC unpacks these
            name = f"./{os.path.basename(item)}"
            word = name if re.fullmatch(r"[\w./*?+-]+", name) else template.shell_word(name)
            self._add_setup(f'for _gpulane_file in {word}; do tar -xf "$_gpulane_file"; done')
        return paths, remote

    def _add_setup(self, line: str) -> None:
        job = self._reading.job
        self._reading.job = replace(job, setup=f"{job.setup}\n{line}" if job.setup else line)

    def _paths(self, text: str, sandbox: Attribute) -> list[str]:
        """Each task's path for one template of the input sandbox."""
        if "\0" not in text:
            return [text]
        job = self._reading.job
        if _JOB_ID in text or job.tasks * len(sandbox.values) > _MOST_VALUES:
            raise sandbox.given.error("these input files can't be listed before the job runs")
        values = ({"GPULANE_TASK": str(task), **job.values(task)} for task in range(job.tasks))
        return [template.filled(text, each) for each in values]

    def _read_command(self, inputs: list[str], remote: list[str]) -> None:
        """Read Executable and Arguments. A program among the `inputs` is the user's own."""
        reading = self._reading
        program, arguments = self._left.pop("Executable", None), self._left.pop("Arguments", None)
        if not program:
            for name, other in self._left.items():
                if name.lower() == "executable":
                    message = f"DIRAC minds letter case, and doesn't know {name}"
                    raise other.given.error(message, "Write Executable.")
            return
        path, _, more = self._template(program.given.word()).strip().partition(" ")
        text = f"{more} {self._template(arguments.given.text()) if arguments else ''}".strip()
        name = os.path.basename(path)
        if own := next((given for given in inputs if os.path.basename(given) == name), None):
            path = f"./{name}"
            reading.note(executable=own)
        elif "$" in path:  # DIRAC expands the worker's variables in it
            path = re.sub(r"\$\{?([A-Za-z_]\w*)\}?", lambda found: template.hole(found[1]), path)
        elif not path.startswith("/") and self._may_arrive(path, inputs, remote):
            path = f"./{path.removeprefix('./')}"
            word = template.shell_word(path)
            self._add_setup(f"[ ! -f {word} ] || chmod +x {word}")
        elif "/" not in path and re.search(r"\.[a-z]+$", path):
            path = f"./{path}"
        self._set_command(path, text, program.where)

    def _may_arrive(self, program: str, inputs: list[str], remote: list[str]) -> bool:
        """Whether the program comes from grid storage, or looks like a path into an archive."""
        is_packed = any(map(_ARCHIVE.search, [*inputs, *remote])) and re.search(
            r"/|\.[a-z]+$", program
        )
        return bool(is_packed) or any(item.endswith(f"/{program}") for item in remote)

    def _set_command(self, path: str, text: str, where: str) -> None:
        """Set the command, as a list if it needs no shell. DIRAC hands the arguments to one."""
        reading = self._reading
        values = (value for column in self._columns.values() for value in column)
        if script := unescaped(text):
            reading.set("command", where, command=script)
        elif _PLAIN_ARGUMENTS.fullmatch(text) and all(v and shlex.quote(v) == v for v in values):
            words = text.split()
            is_search = path == "/usr/bin/env" and words and not re.match(r"-|.*=", words[0])
            reading.set_command(words if is_search else [path, *words], where)
        elif "\0" in text:
            reading.set("command", where, command=f"eval {template.shell_word(f'{path} {text}')}")
        else:
            reading.set("command", where, command=f"{template.shell_command([path])} {text}")

    def _read_outputs(self) -> None:
        sandbox = self._left.pop("OutputSandbox", None)
        outputs = [self._template(item) for item in sandbox.items] if sandbox else []
        stdout = self._take_template("StdOutput", "std.out")
        stderr = self._take_template("StdError", "std.err")
        # The streams come back as files only if the sandbox lists them.
        kept = [name if name in outputs else None for name in (stdout, stderr)]
        self._reading.note(streams=Streams(None, kept[0], kept[1]))
        if sandbox:
            self._reading.set_outputs([name for name in outputs if name not in kept], sandbox.where)


def _decoded(text: str) -> str:
    from urllib.parse import unquote

    return unquote(text).replace("\0", "")


def _number(value: Value) -> float:
    """Parse a number, which stays whole if it is written so."""
    text = value.text().strip()
    if not re.fullmatch(rf"[-+]?{NUMBER}(?:[eE][-+]?[0-9]{{1,2}})?", text):
        raise value.error(f"'{brief(text)}' is not a number")
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _list_text(items: list[str]) -> str:
    return "{" + ", ".join(f'"{item}"' for item in items) + "}"
