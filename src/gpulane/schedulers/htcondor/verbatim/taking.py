"""Decide whether a submit file can go as it is, and write into it what flags override."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.formats import template
from gpulane.formats.reader import Reading
from gpulane.gpu.card import GpuRequest
from gpulane.job.description import Description, with_defaults
from gpulane.job.directives import NativeTerms
from gpulane.job.keys import GPU_KEYS, flatten
from gpulane.job.model import AsWritten, Job
from gpulane.schedulers.htcondor import gate, native, run_time
from gpulane.schedulers.htcondor.events import TIME_HOLDS
from gpulane.schedulers.htcondor.format import gpus, read
from gpulane.schedulers.htcondor.format.command import FOLDER_COMMANDS
from gpulane.schedulers.htcondor.format.macros import macro_key, predefined
from gpulane.schedulers.htcondor.format.statements import Statements
from gpulane.schedulers.htcondor.format.tasks import Tasks
from gpulane.schedulers.htcondor.format.write import escaped, require_gpus, size
from gpulane.schedulers.htcondor.request import host_constraint

Command = tuple[str, str]  # a name and a value. An empty value undoes the file's

# What a line of a submit file can say. Any other key needs the launcher.
_SAYABLE = {
    *("name", "cpus", "memory", "disk", "time", "hosts", "retries", "max_parallel", "native"),
    *("after", *(key for key in GPU_KEYS if key != "gpus.share")),
}
_GPU_FIELDS = {
    "gpus.model": ("models",),
    "gpus.memory": ("memory_mib", "memory_is_nominal"),
    "gpus.capability": ("min_capability", "max_capability"),
    "gpus.cuda": ("cuda",),
}
_JOINS = {"requirements": "&&", "require_gpus": "&&", "periodic_remove": "||"}


def with_fitting_defaults(
    described: Description, defaults: Mapping[str, Value]
) -> Description | None:
    """The job with those of a target's defaults on which its file is silent.

    None if they have variables, which only the launcher can set.
    """
    flat = flatten(defaults)
    if "env" in flat or not described.terms:
        return None
    directives = described.terms.directives
    said = {key for directive in directives for key in directive.keys}
    names = {macro_key(directive.text.partition(" = ")[0]) for directive in directives}
    if any(f"+{name}" in names for name in run_time.published()):
        said.add("time")
    result = with_defaults(described, {key: flat[key] for key in flat if key not in said})
    lines, own = result.job.native.get("htcondor", ()), described.job.native.get("htcondor", ())
    kept = (
        line
        for line in lines
        if line in own or macro_key(line.partition("=")[0].strip()) not in names - _JOINS.keys()
    )
    return replace(
        result, job=replace(result.job, native={**result.job.native, "htcondor": (*kept,)})
    )


def taken(described: Description, *, is_gated: bool) -> Description | None:
    """The file's job with its text in `as_written`, or None if it needs the launcher.

    `described` has the flags and the target's defaults. A job that `is_gated` waits for others.
    """
    file, terms, job = described.source, described.terms, described.job
    if not file or not terms or file.encoding != "utf-8":
        return None
    flagged = {key for key, place in described.places.items() if place != terms.places.get(key)}
    given = native.any_commands(job.native.get("htcondor", ()))
    if given is None or not flagged <= _SAYABLE:
        return None
    try:
        statements = Statements(Reading(file, "htcondor"))
        names = {name for queue in statements.queues for name in queue.macros}
        changes = [*_overrides(job, terms, flagged, names), *_joined(given)]
        if is_gated:  # its inputs may be the outputs of the jobs before it
            changes += [("skip_filechecks", "true"), *_joined([("requirements", gate.READY)])]
        if any(map(native.is_for_tracking, [*names, *(name for name, _ in given)])):
            return None
        if not statements.is_complete or not (text := _with(changes, file, statements)):
            return None
        tasks, templates = _expanded(replace(file, content=text))
    except BadInput:  # beyond the limits on expansion
        return None
    reading = Reading(file, "htcondor")
    tasks.make_tasks(reading)
    is_moved = any(map(templates.get, FOLDER_COMMANDS))
    own = replace(
        reading.job,
        name=job.name or _name(file, templates),
        gpus=job.gpus if job.gpus.count else GpuRequest(count=0),
        time_s=job.time_s if "time" in flagged else None,
        outputs=() if is_moved or tasks.count > 1 else _outputs(job, terms),
        workdir=os.path.abspath("." if is_moved else job.workdir),
        after=job.after,
        hand_over=False,
        as_written=AsWritten(
            file_name=os.path.basename(file.origin), text=text, templates=templates
        ),
    )
    moot = {*terms.away_warnings, *read.launchers_warnings(file)}
    warnings = tuple(warning for warning in described.warnings if warning not in moot)
    return replace(described, job=own, terms=None, warnings=warnings)


def _expanded(file: Text) -> tuple[Tasks, dict[str, str]]:
    """The file's jobs, and the template of each of its commands and macros."""
    reading = Reading(file, "htcondor")
    tasks = Tasks(reading, Statements(reading, keeps_blank_items=True))
    own = {key: macro for key, macro in tasks.macros.items() if key not in predefined()}
    # HTCondor keeps the letter case of an attribute's name.
    names = {key: f"+{m.name[1 - len(key) :]}" if key[0] == "+" else key for key, m in own.items()}
    return tasks, {name: tasks.text(key) for key, name in names.items()}


def _name(file: Text, templates: dict[str, str]) -> str:
    program = templates.get("executable", "")
    return os.path.basename(program if program and "\0" not in program else file.origin)[:40]


def _outputs(job: Job, terms: NativeTerms) -> tuple[str, ...]:
    """The names under which the listed outputs arrive, for the jobs that follow this one."""
    renames = dict(terms.renamed_outputs)
    names = (renames.get(name, name) for name in job.outputs)
    return tuple(n for n in names if not (template.is_outside(n) or re.search(r"[\0*]|/$", n)))


def _overrides(job: Job, terms: NativeTerms, flagged: set[str], names: set[str]) -> list[Command]:
    """The commands for the keys that flags have set. `names` are those of the file's own."""
    amounts = {
        "gpus.count": ("gpus", str(job.gpus.count)),
        "cpus": ("cpus", str(job.cpus or "")),
        "memory": ("memory", size(job.memory_mib) if job.memory_mib else ""),
        "disk": ("disk", size(job.disk_mib) if job.disk_mib else ""),
    }
    plain = {
        "name": ("batch_name", escaped(job.name or "")),
        "retries": ("max_retries", str(job.retries or "")),
        "max_parallel": ("max_materialize", str(job.max_parallel or "")),
    }
    commands = [plain[key] for key in plain if key in flagged]
    for resource, value in (amounts[key] for key in amounts if key in flagged):
        commands += [(name, "") for name in read.spellings(resource)[1:] if name in names]
        commands.append((f"request_{resource}", value))
    if "name" in flagged:
        commands += [(name, "") for name in ("jobbatchname", "+jobbatchname") if name in names]
    commands += _for_the_cards(job.gpus, terms, flagged, names)
    if "hosts" in flagged and job.hosts:
        commands += _joined([("requirements", host_constraint(job.hosts))])
    if "time" in flagged:
        commands += _for_the_time(job.time_s, names)
    return commands


def _for_the_cards(
    request: GpuRequest, terms: NativeTerms, flagged: set[str], names: set[str]
) -> Iterator[Command]:
    """Take out the file's terms on what flags say of the cards, and put in the flags' own."""
    replaced = flagged & _GPU_FIELDS.keys()
    gone = set(_GPU_FIELDS) if "gpus.count" in flagged and not request.count else replaced
    for name, key in gpus.LIMIT_COMMANDS.items():
        if key in gone and name in names:
            yield name, ""
    for name in ("require_gpus", "requirements"):
        own = [d for d in terms.directives if d.text.startswith(f"{name} = ")]
        kept = [d.text.partition(" = ")[2] for d in own if gone.isdisjoint(d.keys)]
        if len(kept) < len(own):
            yield name, " && ".join(f"({term})" for term in kept)
    fields = {field: getattr(request, field) for key in replaced for field in _GPU_FIELDS[key]}
    if request.count and (constraint := require_gpus(GpuRequest(**fields))):
        yield from _joined([("require_gpus", escaped(constraint))])


def _for_the_time(seconds: int | None, names: set[str]) -> Iterator[Command]:
    """HTCondor's own limit, and a new value for each attribute by which the file told the site."""
    if "allowed_job_duration" in names:
        yield "allowed_job_duration", ""
    yield "allowed_execute_duration", str(seconds or "")
    for key, attribute in run_time.published().items():
        if f"+{key}" in names:
            name, _, value = attribute.line(seconds or 0).partition(" = ")
            yield name, value if seconds else ""
    if seconds:  # HTCondor only holds a job at its limit
        codes = ", ".join(map(str, TIME_HOLDS))
        held = f"JobStatus == 5 && member(HoldReasonCode, {{{codes}}})"
        yield from _joined([("periodic_remove", held)])


def _joined(commands: list[Command]) -> Iterator[Command]:
    """The same commands, but for those that add to the file's value rather than replace it."""
    for name, value in commands:
        if sign := _JOINS.get(key := name.lower()):
            yield key, f"($({key}:{'true' if sign == '&&' else 'false'})) {sign} ({value})"
        else:
            yield name, value


def _with(changes: list[Command], file: Text, statements: Statements) -> str | None:
    """The file's text with these commands before each queue statement, if all are in that text."""
    if not changes:
        return file.content
    places = [queue.where.rpartition(":") for queue in statements.queues]
    if any(origin != file.origin for origin, _, _ in places):
        return None
    replaced = {macro_key(name) for name, _ in changes} - _JOINS.keys()
    added = [f"{name} = {value}".rstrip() for name, value in changes if value or name in _JOINS]
    undone = [f"{name} =" for name, value in changes if not value and name not in _JOINS]
    lines = file.content.split("\n")
    # A plain line that a flag replaces is blanked, so that condor_submit's line numbers hold.
    for queue in statements.queues:
        for macro in (queue.macros[key] for key in replaced & queue.macros.keys()):
            origin, _, number = macro.where.rpartition(":")
            if origin == file.origin and re.fullmatch(
                r"[^=@]*=.*(?<![\\\s])\s*", lines[int(number) - 1]
            ):
                lines[int(number) - 1] = ""
    for _, _, number in reversed(places):
        lines[int(number) - 1 : int(number) - 1] = [*undone, *added]
    return "\n".join(lines)
