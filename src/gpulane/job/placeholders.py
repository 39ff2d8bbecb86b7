"""Check a job's `{{name}}` and `{{task}}`, and expand those in its shell text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpulane.job.model import PLACEHOLDER, Job, variable_of

if TYPE_CHECKING:
    from gpulane.job.description import Description
    from gpulane.job.shell_uses import Limit

_SHELL_LINE = re.compile(r"#!\s*(\S*/)?(env\s+(-S\s*)?)?(ba|da|a)?sh(\s.*)?")
# Where a task's number can't just be written in: there it would join a name or a redirection.
_GLUED = re.compile(r"(\$\{?\w*|\\)\{\{|\}\}[<>]")
_LIKE_A_RANGE = re.compile(r"\d+(-|\.\.|:)\d+(:\d+)?|(choice|interval|glob|sort|shuffle)\(.*\)")
_MOST_WARNINGS = 10
_SAME_FOR_ALL = {
    "name": "'gpulane status ID' shows each task's values.",
    "image": "Submit a job for each image.",
    "python": "Submit a job for each environment.",
    "inputs": "Name the files of all tasks, as in data-*.csv, and choose in the command.",
    "data": "Name the files of all tasks, as in data-*.csv, and choose in the command.",
    "mounts": "Mount the folder above, and choose in the command.",
    "workdir": "Change the folder in 'setup', as in: cd {{name}}",
}


def known_in(text: str, job: Job) -> list[str]:
    """The names of the placeholders in this text for which the job has values."""
    return [name for name in PLACEHOLDER.findall(text) if name == "task" or name in job.variables]


def is_shell(script: str) -> bool:
    """Whether this command is for a POSIX shell, and not for what its #! line names."""
    return not script.startswith("#!") or bool(_SHELL_LINE.fullmatch(script.partition("\n")[0]))


def in_shell(job: Job, key: str, text: str, variable: Callable[[str], str]) -> str:
    """The shell text of this key, with each placeholder reading the variable named for it."""
    if key not in job.expands:
        return text
    from gpulane.job.shell_text import expanded

    return expanded(text, {"task", *job.variables}, variable)


def command_of(job: Job, task: int) -> str:
    """The task's line of `commands`, with its number in it."""
    line = job.commands[task]
    if "commands" not in job.expands or _GLUED.search(line):
        return in_shell(job, "commands", line, lambda _: "GPULANE_TASK")
    return PLACEHOLDER.sub(lambda found: str(task) if found[1] == "task" else found[0], line)


def with_placeholders(described: Description) -> Description:
    """The job with its `expands`, and warnings of likely slips.

    Raises BadInput for a placeholder that can't be filled in, or not as data.
    """
    described = _with_values_apart(described)
    job = described.job
    _check_other_keys(described)
    texts = [(key, text) for key, text in _texts(job) if "{{" in text]
    own = [(key, text) for key, text in texts if is_own(described, key)]
    expands = tuple(dict.fromkeys(key for key, text in own if known_in(text, job)))
    if expands != job.expands:
        described = replace(described, job=replace(job, expands=expands))
    _check_variables(described)
    _check_shell_text(described)
    warnings = [*_likely_slips(described)]
    if job.is_array:
        words = [*job.outputs, *job.discard, *(text for _, text in own)]
        words += job.command if isinstance(job.command, tuple) else ()
        warnings += _unknown_names(job, words)
        left = [text for key, text in texts if not is_own(described, key)]
        left += [job.as_written.script or ""] if job.as_written else []
        warnings += [
            f"{{{{{name}}}}} stays as it is in a scheduler's own file: write "
            f'"${variable_of(name) if name in job.variables else "GPULANE_TASK"}"'
            for name in dict.fromkeys(name for text in left for name in known_in(text, job))
        ]
    return described.warn(*warnings)


def _with_values_apart(described: Description) -> Description:
    """The job with the TEXT of its `[sh, -c, TEXT]` reading from variables what it would run."""
    job = described.job
    words = job.command if isinstance(job.command, tuple) and is_own(described, "command") else ()
    if not (job.variables and words and is_shell(f"#!{words[0]}")):
        return described
    from gpulane.job.shell_text import expanded, holes_in
    from gpulane.job.shell_uses import CODE, INPUT, code_of_interpreters

    if (at := next(code_of_interpreters(words, only_shells=True), INPUT)) == INPUT:
        return described
    variables = {
        name: f"GPULANE_VALUE_{variable_of(name)}"
        for name in known_in(words[at], job)
        if _problem(job, name, CODE)
    }
    holes = holes_in(words[at], variables)
    if not holes or any(_problem(job, hole.name, limit) for hole in holes for limit in hole.limits):
        return described
    settings = (f"{variable}={{{{{name}}}}}" for name, variable in variables.items())
    text = expanded(words[at], variables, variables.__getitem__)
    command = ("env", *settings, *words[:at], text, *words[at + 1 :])
    return replace(described, job=replace(job, command=command))


def left_as_text(job: Job) -> list[tuple[str, str]]:
    """The keys and names of the placeholders that came from a scheduler's own file, and stay."""
    texts = ((key, text) for key, text in _texts(job) if key not in job.expands and "{{" in text)
    return list(dict.fromkeys((key, name) for key, text in texts for name in known_in(text, job)))


def _texts(job: Job) -> Iterator[tuple[str, str]]:
    """The job's shell text and the values of `env`, each with its key as `Job.expands` has it."""
    yield "setup", job.setup or ""
    yield "command", job.command if isinstance(job.command, str) else ""
    yield from (("commands", line) for line in job.commands)
    yield from ((f"env.{name}", value) for name, value in job.env.items())


def is_own(described: Description, key: str) -> bool:
    """Whether this key was written for gpulane, and is not the text of a scheduler's own file."""
    if described.format == "gpulane" and not described.job.as_written:
        return True
    if f"default.{key}" in described.places:  # the target's, with a placeholder
        return True
    if key == "command" and (arguments := described.keys.get("args")):
        return bool(known_in(str(arguments.plain()), described.job))
    key, _, name = key.partition(".")
    given = described.keys.get(key)
    return given is not None and (not name or (isinstance(given.data, dict) and name in given.data))


def _check_other_keys(described: Description) -> None:
    """Refuse a placeholder in a key that is the same for all tasks."""
    job = described.job
    mounts = [f"{mount.source}:{mount.destination}" for mount in job.mounts]
    for key, fix in _SAME_FOR_ALL.items():
        value = mounts if key == "mounts" else getattr(job, key) or ""
        names = known_in(value if isinstance(value, str) else "\0".join(value), job)
        if names and key in described.places and is_own(described, key):
            problem = f"{{{{{names[0]}}}}} can't stand in '{key}', which is the same for all tasks"
            raise described.error(key, problem, fix)


def _check_variables(described: Description) -> None:
    """Refuse a variable of `env` that the sweep would replace, unless it is plainly meant to."""
    job = described.job
    for name in job.variables:
        value = job.env.get(variable := variable_of(name))
        if value is None or PLACEHOLDER.sub(r"{{\1}}", value) == f"{{{{{name}}}}}":
            continue
        if name != variable or f"env.{variable}" in job.expands:
            problem = f"both 'env' and the sweep's '{name}' set the variable {variable}"
            raise described.error("env", problem, "Rename one of them.")


def _check_shell_text(described: Description) -> None:
    """Refuse a placeholder that stands where one of its values would be more than data."""
    job, passed = described.job, set()
    for key, place, name, limit in _limits(described):
        if (name, limit) not in passed:
            if problem := _problem(job, name, limit):
                variable = variable_of(name) if name in job.variables else "GPULANE_TASK"
                fix = limit.fix.replace("$NAME", f"${variable}")
                raise described.error(key, place + problem, fix)
            passed.add((name, limit))


def _limits(described: Description) -> Iterator[tuple[str, str, str, Limit]]:
    """Each limit on a placeholder's values: its key, words for its place, its name and itself."""
    job = described.job
    words = job.command if isinstance(job.command, tuple) and is_own(described, "command") else ()
    if not (job.expands or any(known_in(word, job) for word in words)):
        return
    from gpulane.job.shell_text import holes_in
    from gpulane.job.shell_uses import CODE, INPUT, code_of_interpreters

    for at in code_of_interpreters(words, only_shells=True):
        for name in known_in(words[at], job) if at != INPUT else ():
            yield "command", "", name, CODE
    keys = [key for key in job.expands if key in ("setup", "command")]
    texts = [(key, str(getattr(job, key))) for key in keys]
    if "commands" in job.expands:
        texts += [("commands", line) for line in job.commands if _GLUED.search(line)]
    for key, text in texts:
        if key == "command" and not is_shell(text):
            yield from ((key, "", name, CODE) for name in known_in(text, job))
            continue
        for hole in holes_in(text, {"task", *job.variables}):
            line = text[text.rfind("\n", 0, hole.start) + 1 :].partition("\n")[0].strip()
            place = f"in {key} at `{_brief(line)}`, " if "\n" in text or job.commands else ""
            yield from ((key, place, hole.name, limit) for limit in hole.limits)


def _problem(job: Job, name: str, limit: Limit) -> str | None:
    """Why the placeholder can't stand under this limit, if it can't."""
    if limit.safe is None:
        return f"{{{{{name}}}}} can't stand {limit.place}"
    if name not in job.variables:  # the task's number is safe wherever anything is
        return None
    is_safe = re.compile(limit.safe).fullmatch
    values = job.sweep.get(name) or (row[name] for row in job.rows)
    unsafe = next((value for value in values if not is_safe(value)), None)
    if unsafe is None:
        return None
    return f"{{{{{name}}}}} can't be {_brief(unsafe)!r} {limit.place}"


def _brief(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


def _unknown_names(job: Job, texts: Iterable[str]) -> Iterator[str]:
    known = ["task", *job.variables]
    unknown = {name for text in texts for name in PLACEHOLDER.findall(text)}.difference(known)
    for name in sorted(unknown)[:_MOST_WARNINGS]:
        from difflib import get_close_matches

        advice = "".join(f". Did you mean {{{{{n}}}}}?" for n in get_close_matches(name, known, 1))
        yield f"{{{{{name}}}}} is not in the sweep, and stays as it is{advice}"


def _likely_slips(described: Description) -> Iterator[str]:
    """Warn of one value that looks like several, and of quotes that the user's shell has taken."""
    for name, values in described.job.sweep.items():
        if len(values) == 1 and _LIKE_A_RANGE.fullmatch(values[0]):
            yield (
                f"the sweep's '{name}' has the one value {values[0]}. For several, write A,B,... "
                "or range(START,STOP)"
            )
        elif described.places.get("sweep") == "--sweep" and len(set(values)) < len(values):
            yield (
                f"the sweep's '{name}' repeats a value. If values hold commas, keep their quotes "
                f"""from your shell: --sweep '{name}="1,1","2,2"'"""
            )
