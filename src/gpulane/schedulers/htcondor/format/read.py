"""Read an HTCondor submit file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial

from gpulane.config import limits
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.formats import template
from gpulane.formats.inspection import inspect_command
from gpulane.formats.reader import ARRAY_RIVALS, TIME_RIVALS, Reading, brief
from gpulane.formats.surroundings import Surroundings
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms
from gpulane.schedulers.htcondor import native, run_time
from gpulane.schedulers.htcondor.format import gpus, match, per_task
from gpulane.schedulers.htcondor.format.command import COMMANDS, CommandReader, is_true
from gpulane.schedulers.htcondor.format.expressions import number, unquoted
from gpulane.schedulers.htcondor.format.macros import REFERENCE, predefined
from gpulane.schedulers.htcondor.format.statements import Statements
from gpulane.schedulers.htcondor.format.tasks import PROCESS, Tasks

_AMOUNTS = ("request_gpus", "request_cpus", "request_memory")
_REQUESTS = (*_AMOUNTS, "require_gpus", "requirements")
# Real commands that would otherwise be taken for misspellings.
_LOOK_ALIKES = ("request_disk", "request_gpumemory", "retry_request_memory")
# Time limits in seconds: HTCondor's own, and then those of some sites.
_SECONDS = (
    *("allowed_execute_duration", "allowed_job_duration"),
    *("+maxruntime", "+requestruntime", "+requestwalltime"),
)
_MOST_UNLIKE_JOBS = 20_000
# A command stays one even when the file uses its value as a macro too.
_COMMAND = re.compile(
    r"\+|request_|periodic_|on_exit_|accounting_group|notif|(?:log|rank|priority|x509userproxy)$"
)


def read(reading: Reading) -> None:
    """Read the submit file: expand it, read the commands that keys can hold, keep the rest."""
    _read(reading, reading)


def launchers_warnings(file: Text) -> set[str]:
    """Those of a file's warnings that tell of no mistake, but of what the launcher can't do."""
    mistakes, launchers = Reading(file, "htcondor"), Reading(file, "htcondor")
    _read(mistakes, launchers)
    return set(launchers.description().warnings)


def spellings(resource: str) -> tuple[str, ...]:
    """The keys of the commands that ask for an amount of a resource, the usual one first."""
    return f"request_{resource}", f"request{resource}", f"+request{resource}"


def _read(reading: Reading, launchers: Reading) -> None:
    """`launchers` is told what the job runs, and what only the launcher has trouble with."""
    reading.check_saved_form(bom="which condor_submit refuses")
    statements = Statements(reading)
    commands = _SubmitFileReader(reading, launchers, Tasks(reading, statements))
    commands.read()
    inspect_command(reading)
    used = re.compile(rf"{REFERENCE.pattern}\s*([\w.]+)|\bdefined\s+([\w.]+)", re.IGNORECASE)
    names = (found[2] or found[3] for text in statements.texts for found in used.finditer(text))
    commands.keep_the_rest({*map(str.lower, names), *predefined()})


def surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    """HTCondor's scratch folder, and a variable for each $$(NAME) in the file."""
    scratch = {} if is_home else {"_CONDOR_SCRATCH_DIR": '"$PWD"'}
    return Surroundings(scratch | match.variables(described.job, terms), tuple(scratch))


class _SubmitFileReader:
    """Reads the commands that it understands out of `_left`, and keeps the rest for HTCondor."""

    def __init__(self, reading: Reading, launchers: Reading, tasks: Tasks) -> None:
        self._reading, self._launchers, self._tasks = reading, launchers, tasks
        self._left = {key: macro for key, macro in tasks.macros.items() if key not in COMMANDS}
        self._rivals: dict[str, str] = {}  # for a request that is an expression, its job key

    def read(self) -> None:
        self._read_amount("gpus.count", "count", "gpus", _whole)
        self._read_amount("cpus", "cpus", "cpus", _whole)
        self._read_amount("memory", "memory_mib", "memory", gpus.size_mib)
        self._read_amount("disk", "disk_mib", "disk", partial(gpus.size_mib, per_mib=1024))
        for command in gpus.LIMIT_COMMANDS:
            if value := self._take(command):
                gpus.read_limit(self._reading, command, value)
        for command in ("require_gpus", "requirements"):
            if not self._keep_if_unlike(command) and (value := self._take(command)):
                gpus.read_constraint(self._reading, command, str(value.data), value.where)
        self._read_time()
        self._read_image()
        self._read_name()
        self._read_count("retries", 0, limits.RETRIES, "max_retries")
        self._read_count("max_parallel", 1, limits.TASKS, "max_materialize")
        self._read_universe()
        CommandReader(self._launchers, self._tasks).read()

    def keep_the_rest(self, macros: set[str]) -> None:
        """Keep the commands that are left. `macros` are names that the file only refers to."""
        for key, macro in list(self._left.items()):
            is_macro = key in macros or key in self._tasks.item_names
            if is_macro and not _COMMAND.match(key):
                continue
            if self._is_typo(key, macro.where) or self._keep_if_unlike(key):
                continue
            if value := self._take(key):
                text = str(value.data)
                if key == "log" and not text.startswith("/"):
                    text = os.path.abspath(os.path.join(self._reading.job.workdir, text))
                label = f"{macro.name} = {macro.value or value.data}"
                line = "" if native.is_reserved(key) else f"{macro.name} = {text}"
                unless = (self._rivals[key],) if key in self._rivals else ()
                if unless and key not in spellings("gpus"):  # so that no default replaces it
                    self._reading.keep(line, value.where, *unless)
                self._reading.keep(line, value.where, label=label, unless=unless)

    def _keep_if_unlike(self, key: str) -> bool:
        """Keep a command with each job's own value, if they differ by more than their number."""
        macro, tasks = self._left.get(key), self._tasks
        if not macro or key == "log" or native.is_reserved(key) or tasks.count > _MOST_UNLIKE_JOBS:
            return False
        if self._as_one(key) is not None or len(tasks.distinct(key)) == 1:
            return False
        del self._left[key]
        *values, choice = self._for_each_job(macro.name, key)
        for line in values:
            self._reading.keep(line, macro.where, is_bookkeeping=True)
        self._reading.keep(choice, macro.where, label=f"each job's own {macro.name}")
        return True

    def _for_each_job(self, name: str, key: str) -> list[str]:
        values = (per_task.spelt(text, PROCESS) for text in self._tasks.each(key))
        return per_task.lines(name, dict(enumerate(values)), "Process")

    def _as_one(self, key: str) -> str | None:
        """A command's template, if the jobs differ in it by no more than their number."""
        text = self._tasks.shared(key)
        return text if text is not None and set(template.holes(text)) <= PROCESS.keys() else None

    def _is_typo(self, key: str, where: str) -> bool:
        """Whether this is a near miss of a request, in which case it is warned of."""
        is_amount = key.replace("_", "") in [name.replace("_", "") for name in _AMOUNTS]
        if is_amount or key in _LOOK_ALIKES:
            return False
        if not key.startswith(("re", "gpu", "get")) or len(key) > 40:
            return False
        known = [*_REQUESTS, *gpus.LIMIT_COMMANDS, "getenv"]
        if nearest := get_close_matches(key, known, 1, cutoff=0.84):
            self._reading.warn(where, f"{key} is not a submit command: write {nearest[0]}")
        return bool(nearest)

    def _take(self, *keys: str) -> Value | None:
        """Take the first of these commands that has a value, as a submit file would spell it.

        The job can't run if its tasks differ in that value by more than their number.
        """
        for key in keys:
            if not (macro := self._left.pop(key, None)):
                continue
            if (text := self._as_one(key)) is None:
                text, *others = self._tasks.distinct(key)
                if others:
                    self._launchers.obstruct(
                        macro.where,
                        f"the jobs differ in {macro.name}, but a job's tasks must be alike",
                        "Submit each kind of job from a file of its own.",
                    )
            if text:
                return Value(per_task.spelt(text, PROCESS), macro.where)
        return None

    def _read_amount(
        self, key: str, field: str, resource: str, parse: Callable[[str], int | None]
    ) -> None:
        """Read request_RESOURCE into a key and its field, and keep it as written for HTCondor."""
        if not (name := next((name for name in spellings(resource) if name in self._left), None)):
            return
        macro, texts = self._left[name], self._tasks.distinct(name)
        where, amounts = macro.where, [parse(text or "0") for text in texts]
        if None in amounts:
            if resource == "gpus" and texts[0].lower() != "undefined":
                self._reading.obstruct_away(
                    where,
                    f"request_gpus is not a number: '{brief(texts[0].replace(chr(0), ''))}'",
                    "Give a whole number, with any comment on a line of its own.",
                )
            elif "#" in texts[0]:
                self._reading.warn(where, "a comment must have a line of its own in a submit file")
            self._rivals[name] = key
            return
        del self._left[name]
        most = max(filter(None, amounts), default=0)
        if most or resource == "gpus":
            self._reading.set(key, where, **{field: most})
        if len(texts) == 1:
            self._reading.keep(f"{macro.name} = {texts[0]}", where, key)
        elif self._tasks.count <= _MOST_UNLIKE_JOBS:
            # Flags that regroup the tasks leave each with the most.
            for line in self._for_each_job(macro.name, name):
                self._reading.keep(line, where, key, unless=("array", *ARRAY_RIVALS))
        if len(set(amounts)) > 1:
            message = f"the jobs differ in {name}: each gets the most, {most}"
            self._reading.warn_away(where, message)

    def _read_time(self) -> None:
        for key in (*_SECONDS, "+jobflavour"):
            if key not in self._left:
                continue
            macro, text = self._left[key], self._tasks.distinct(key)
            flavour = run_time.published()["jobflavour"].seconds(unquoted(text[0]))
            seconds = _whole(text[0]) if key in _SECONDS else flavour
            if seconds and len(text) == 1:
                self._reading.set("time", macro.where, time_s=seconds)
                rivals = () if key[0] == "+" else TIME_RIVALS  # only the file knows its site's
                self._reading.keep(f"{macro.name} = {text[0]}", macro.where, "time", unless=rivals)
                del self._left[key]
                return

    def _read_image(self) -> None:
        if value := self._take("docker_override_entrypoint"):
            line = f"docker_override_entrypoint = {value.data}"
            self._reading.keep(line, value.where, is_bookkeeping=is_true(value.text()))
        if value := self._take("container_image", "docker_image"):
            self._reading.set("image", value.where, image=unquoted(value.text()))
        elif value := self._take("+singularityimage"):
            self._reading.set("image", value.where, image=unquoted(value.text()))
            self._reading.keep(f"+SingularityImage = {value.data}", value.where, "image")

    def _read_name(self) -> None:
        for key in ("batch_name", "jobbatchname", "+jobbatchname"):
            if macro := self._left.pop(key, None):
                name = template.rendered(self._tasks.distinct(key)[0], str, lambda _: "")
                if unquoted(name).strip():
                    self._reading.set("name", macro.where, name=unquoted(name))

    def _read_count(self, key: str, least: int, most: int, command: str) -> None:
        value = self._take(command)
        if value and re.search(r"[A-Za-z(*+]", value.text()):  # an expression
            self._reading.keep(f"{command} = {value.data}", value.where)
        elif value:
            self._reading.set(key, value.where, **{key: value.whole(least, most)})

    def _read_universe(self) -> None:
        value = self._take("universe")
        universe = value.text().lower() if value else "vanilla"
        if value and universe == "parallel" and (count := self._take("machine_count")):
            self._reading.set("nodes", count.where, nodes=count.whole(1, limits.TASKS))
        elif value and universe not in ("vanilla", "docker", "container", "standard"):
            self._reading.keep(f"universe = {universe}", value.where)


def _whole(text: str) -> int | None:
    """A constant expression, rounded up. None if it is negative or not constant."""
    value = number(unquoted(text))
    return None if value is None or value < 0 else math.ceil(value)
