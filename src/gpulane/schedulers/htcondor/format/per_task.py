"""Spell a command whose value differs from job to job, so that one queue statement will do."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence

from gpulane.formats import template
from gpulane.schedulers.htcondor.format.write import escaped

TASK = "task_of_job"  # the variable of `queue`


def lines(name: str, values: Mapping[int, str], index: str = TASK) -> list[str]:
    """Lines that give each task its value. The macro `index` holds the task's number.

    Each value is a macro of its own, since the items of a queue statement have no quoting.
    """
    if len(distinct := set(values.values())) == 1:
        return [f"{name} = {distinct.pop()}"]
    stem = re.sub(r"\W", "", name) + f"_{zlib.crc32(name.encode()) % 1000}_of"
    own = [f"{stem}_{task} = {value}" for task, value in values.items()]
    return [*own, f"{name} = $({stem}_$({index}))"]


def queue(tasks: Sequence[int]) -> str:
    """The statement that makes a job for each of these tasks."""
    return f"queue {TASK} in ({' '.join(map(str, tasks))})"


def spelt(text: str, macros: Mapping[str, str]) -> str:
    """A template as a command's value. Its $$(...) are left for HTCondor to fill in."""

    def plain(part: str) -> str:
        return "$$(".join(map(escaped, part.replace("\n", " ").split("$$(")))

    return template.rendered(text, plain, macros.__getitem__)
