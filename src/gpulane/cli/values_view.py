"""Show each task's values in `status ID`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from gpulane.cli.output import print_table
from gpulane.client.reports import JobStatus
from gpulane.job.params_text import params_text, params_texts
from gpulane.job.task import Task

_WIDEST_COLUMN = 60
_COMPARED_AT_ONCE = 2000


def values_fit(job: JobStatus) -> bool:
    """Whether the values are short enough for a column among the others."""
    return all(len(params_text(task.params)) <= _WIDEST_COLUMN for task in job.tasks)


def print_values(job: JobStatus, tasks: Iterable[Task]) -> None:
    """Print the values as a table of their own. Those that all tasks share are said once."""
    shared = {}
    if len(job.tasks) == job.size > 1:
        first = job.tasks[0].params.items()
        shared = {n: v for n, v in first if all(task.params[n] == v for task in job.tasks)}
    if shared:
        print(f"In all tasks: {params_text(shared)}")
    print_table(("TASK", "STATE", "VALUES"), _rows(iter(tasks), shared))


def _rows(tasks: Iterator[Task], shared: Mapping[str, str]) -> Iterator[tuple[object, ...]]:
    while page := list(islice(tasks, _COMPARED_AT_ONCE)):
        own = [{n: v for n, v in task.params.items() if n not in shared} for task in page]
        for task, text in zip(page, params_texts(own), strict=True):
            yield task.index, task.state, text
