"""Pass arguments to a job file's script, as the words after its name do with sbatch or qsub."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from gpulane.formats import script
from gpulane.job.description import Description

_USE = re.compile(r"\$\{?[1-9@*#](?![A-Za-z_])|\b(?:getopts|argv|argparse|ARGV)\b")
_SHELL_LINE = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b")


def uses_arguments(text: str) -> bool:
    """Whether a script seems to read its arguments."""
    return bool(_USE.search(text))


def with_arguments(described: Description, words: Sequence[str]) -> Description:
    """Pass `words` to the command: at the end of a list, or to a script as $1, $2 and so on."""
    job = described.job
    if not job.command:
        raise described.error(
            "command", "there is no command to take the arguments", "Put the command after --."
        )
    # This tells `convert` that the file's own text no longer says it all.
    described = replace(described, places=described.places | {"arguments": "the arguments"})
    if described.terms:
        described = replace(described, terms=replace(described.terms, arguments=tuple(words)))
    if isinstance(job.command, tuple):
        return replace(described, job=replace(job, command=(*job.command, *words)))
    first = script.own_interpreter(job.command) or ""
    if first and not _SHELL_LINE.match(first):
        command = f"{script.command_text(job)} {shlex.join(words)}"
    else:
        rest = job.command.removeprefix(first).removeprefix("\n")
        command = f"{first}\nset -- {shlex.join(words)}\n{rest}".removeprefix("\n")
        if not uses_arguments(rest):
            place = described.places.get("command")
            described = described.warn(f'{place}: this has no $1 or "$@" to read the arguments')
    return replace(described, job=replace(job, command=command))
