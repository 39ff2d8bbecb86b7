"""Respell a job's placeholders and names for a file that works without gpulane."""

from __future__ import annotations

import re

from msgspec.structs import replace

from gpulane.formats import script, template
from gpulane.job import placeholders
from gpulane.job.description import Description
from gpulane.job.model import PLACEHOLDER, Job, variable_of


def with_plain_values(described: Description) -> Description:
    """The job with variables' names in its sweep, and no placeholder in `env` or shell text."""
    job = _renamed(described.job)
    if not job.expands:
        return replace(described, job=job)
    env, lines = {}, []
    for name, value in job.env.items():
        if f"env.{name}" not in job.expands:
            env[name] = value
        elif job.command or job.commands:
            word = template.shell_word(template.from_placeholders(value, job.variables))
            lines.append(f"export {name}={word}")
        else:
            problem = f"{name} can't differ from task to task while the image runs its own command"
            raise described.error("env", problem, "Give the command.")
    command = job.command
    if "command" in job.expands and not placeholders.is_shell(str(command)):
        command = script.command_text(job)
    rest = PLACEHOLDER.sub("", f"{job.setup or ''}\n{command}")

    def variable(name: str) -> str:
        """The value's variable, or a copy of it where the script may change that."""
        if name not in job.variables:
            return "GPULANE_TASK"
        if not re.search(rf"(?<![-\w${{/.]){name}\b|(^|[\s;])(\.|source) ", rest):
            return name
        lines.append(f'export sweep_value_{name}="${name}"')
        return f"sweep_value_{name}"

    if isinstance(command, str):
        command = placeholders.in_shell(job, "command", command, variable)
    setup = placeholders.in_shell(job, "setup", job.setup or "", variable)
    job = replace(
        job,
        env=env,
        setup="\n".join([*dict.fromkeys(lines), setup]).strip("\n") or None,
        command=command,
        commands=tuple(placeholders.command_of(job, task) for task in range(len(job.commands))),
        expands=(),
    )
    return replace(described, job=job)


def _renamed(job: Job) -> Job:
    """The job with each name of its sweep replaced by that of its variable."""
    names = {name: variable_of(name) for name in job.variables}
    if all(name == variable for name, variable in names.items()):
        return job

    def respelt(found: re.Match[str]) -> str:
        return f"{{{{{names[found[1]]}}}}}" if found[1] in names else found[0]

    def text(old: str) -> str:
        return PLACEHOLDER.sub(respelt, old)

    def texts(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(text, old))

    command = job.command
    return replace(
        job,
        sweep={names[name]: values for name, values in job.sweep.items()},
        rows=tuple({names[name]: value for name, value in row.items()} for row in job.rows),
        command=texts(command) if isinstance(command, tuple) else command and text(command),
        setup=job.setup and text(job.setup),
        env={name: text(value) for name, value in job.env.items()},
        outputs=texts(job.outputs),
        discard=texts(job.discard),
        native={scheduler: texts(lines) for scheduler, lines in job.native.items()},
    )
