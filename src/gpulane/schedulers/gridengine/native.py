"""The qsub options that a job gives itself."""

from __future__ import annotations

import re
import shlex

from gpulane.errors import Refused
from gpulane.job.model import Job

_IN_THE_COMMAND = "'gpulane logs' gives the output, or redirect it in the command."
_RESERVED = {
    "-t": "Use 'array' or 'sweep'.",
    "-tc": "Use 'max_parallel'.",
    "-wd": "Use 'workdir'.",
    "-o": _IN_THE_COMMAND,
    "-e": _IN_THE_COMMAND,
    "-i": "Redirect it in the command.",
    "-S": "Start the command with a #! line.",
    "-sync": "Use 'gpulane run'.",
    "-verify": "Use --dry-run.",
    **dict.fromkeys(("-b", "-C", "-clear", "-@", "-sc", "-dc", "-help"), "Leave it out."),
}


# The key that leaves each of those to a script that goes as it is written.
_LEFT_BY = {
    **dict.fromkeys(("-t", "-tc"), "array"),
    **dict.fromkeys(("-wd", "-o", "-e", "-i"), "streams"),
    **dict.fromkeys(("-S", "-clear", "-@", "-sc", "-dc"), "environment"),
}


class Native:
    """A job's own qsub options. Its queues are kept apart, as they narrow gpulane's choice."""

    def __init__(self, job: Job) -> None:
        options = [option for text in job.native.get("gridengine", ()) for option in _options(text)]
        for name, *_ in options:
            if name in _RESERVED and not _is_left_to_file(job, name):
                raise Refused(f"'native' can't hold {name}: gpulane needs it", fix=_RESERVED[name])
        self.options: list[list[str]] = []
        self.queues: list[str] = []
        self.resources: set[str] = set()
        is_soft = False
        for name, *values in options:
            if name in ("-soft", "-hard"):
                is_soft = name == "-soft"
                continue
            items = re.split(r"[,\s]+", " ".join(values))
            if name == "-q" and not is_soft:
                self.queues += items
                continue
            if name == "-l" and not is_soft:
                self.resources |= {item.partition("=")[0] for item in items}
            # On a #$ line of its own, -soft would hold for nothing.
            is_wish = is_soft and name in ("-l", "-q")
            self.options.append(["-soft", name, *values, "-hard"] if is_wish else [name, *values])

    def has(self, name: str) -> bool:
        return any(option[0] == name for option in self.options)

    @property
    def slots(self) -> int | None:
        """The most slots that the job's own -pe may bring, if it has one."""
        counts = [re.findall(r"\d+", option[-1]) for option in self.options if option[0] == "-pe"]
        return max(map(int, counts[-1]), default=1) if counts else None


def _is_left_to_file(job: Job, name: str) -> bool:
    return job.is_written(_LEFT_BY.get(name, ""))


def _options(text: str) -> list[list[str]]:
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    if not words or not words[0].startswith("-") or re.search(r"[\n\r]", text):
        raise Refused(
            f"'native' holds {text!r}, which is not an option of qsub",
            fix='Give each on its own, as in: native: {gridengine: ["-P lab", "-l scratch=9G"]}.',
        )
    options: list[list[str]] = []
    for word in words:
        if not options or re.fullmatch(r"-[A-Za-z@_]+", word):
            options.append([])
        options[-1].append(word)
    return options
