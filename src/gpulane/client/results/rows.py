"""Make a row for each task, with its values, its metrics and what is wrong with them."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal, TextIO

from msgspec import Struct

from gpulane.client.context import Context
from gpulane.client.plain_text import write_csv
from gpulane.client.results.finding import Candidate, Finder, Lack
from gpulane.client.results.metrics import FileMetrics, Metric, number_in, read_metrics
from gpulane.errors import BadInput, GpulaneError, did_you_mean
from gpulane.job.task import State, Task
from gpulane.store.stored import StoredJob

_OWN_COLUMNS = ("task", "state", "note")
_NAMES_LISTED = 60
_UNSUCCESSFUL = {"failed": "failed", "cancelled": "was cancelled", "lost": "was lost"}


class TaskResult(Struct, frozen=True, kw_only=True):
    """One task's values, and the metrics that it wrote."""

    task: int
    state: State
    params: dict[str, str]
    metrics: dict[str, Metric]
    file: str | None  # that they are from, as the task would name it
    problems: tuple[str, ...]  # codes for what is wrong with the row
    note: str | None  # the same in words, with any further remarks

    @property
    def is_doubtful(self) -> bool:
        """Whether something is wrong with its task or its file, rather than with a number."""
        return any(problem != "not_finite" for problem in self.problems)

    @property
    def is_final(self) -> bool:
        """Whether its metrics are those of a task that has succeeded, with no doubt about them."""
        return self.state == "succeeded" and not self.is_doubtful


class ResultColumn(Struct, frozen=True):
    """A value or a metric, under a heading that no other column has."""

    heading: str
    group: Literal["params", "metrics"]
    name: str

    def cell(self, row: TaskResult) -> Metric:
        return (row.params if self.group == "params" else row.metrics).get(self.name)

    def is_echo(self, rows: Sequence[TaskResult]) -> bool:
        """Whether it is a metric that only repeats the value of its name."""
        if self.group == "params" or not (rows and self.name in rows[0].params):
            return False
        return all(
            (given := row.params.get(self.name)) is not None
            and row.metrics[self.name] in (given, number_in(given))
            for row in rows
            if row.metrics.get(self.name) is not None
        )


def results(context: Context, stored: StoredJob, pattern: str | None) -> list[TaskResult]:
    """A row for each task, in order."""
    store = context.store
    job, tasks = store.run(stored).job, list(store.with_attempts(stored, store.tasks(stored)))
    found = list(Finder(context, stored, tasks, pattern).find())
    chosen = [(t, files[-1]) for t, files in zip(tasks, found, strict=True) if type(files) is list]
    readings = dict(_readings(context, chosen))
    return [
        _row(task, job.params(task.index), files, readings.get(task.index))
        for task, files in zip(tasks, found, strict=True)
    ]


def _readings(
    context: Context, chosen: Iterable[tuple[Task, Candidate]]
) -> Iterator[tuple[int, FileMetrics]]:
    """What each task's file holds, from one call to each disk. One out of reach is left out."""
    remote: dict[int, dict[str, tuple[Task, Candidate]]] = defaultdict(dict)
    for task, file in chosen:
        if file.disk:
            remote[id(file.disk)][file.name] = task, file
            continue
        try:
            with open(os.path.join(file.folder, file.name), "rb") as content:
                yield task.index, read_metrics(content, is_finished=task.state == "succeeded")
        except OSError as error:
            yield task.index, FileMetrics({}, f"can't be read: {error.strerror}", True)
    for wanted in remote.values():
        _, first = next(iter(wanted.values()))
        assert first.disk
        # tar sends a file with several names once, and drops a name's leading / or ../
        by_member = {_member_name(name): task for name, (task, _) in wanted.items()}
        read: dict[str, FileMetrics] = {}
        try:
            with first.disk.reading(list(wanted), within=first.folder) as stream:
                for member in stream:
                    name = _member_name(member.name)
                    if not (owner := by_member.get(name)):
                        continue
                    if member.isfile() and (data := stream.extractfile(member)):
                        read[name] = read_metrics(data, is_finished=owner.state == "succeeded")
                    if reading := read.get(_member_name(member.linkname or name)):
                        yield owner.index, reading
        except GpulaneError as error:
            context.notify(f"warning: {error.message}")


def _member_name(path: str) -> str:
    return os.path.normpath(f"/{path.lstrip('/')}")


def _row(
    task: Task, params: dict[str, str], files: list[Candidate] | Lack, reading: FileMetrics | None
) -> TaskResult:
    notes: dict[str, str] = {}  # by problem
    remarks, path = [], None
    metrics = reading.metrics if reading else {}
    if task.state in _UNSUCCESSFUL:
        code = f" with exit code {task.exit_code}" if task.state == "failed" else ""
        notes["failed"] = f"the task {_UNSUCCESSFUL[task.state]}{code if task.exit_code else ''}"
    if isinstance(files, Lack):
        notes[files.problem] = files.note
    elif not reading:
        notes["unreachable"] = f"{files[-1].path} can't be reached"
    else:
        path = files[-1].path
        if reading.is_broken:
            notes["broken"] = f"{path} {reading.remark}"
        elif reading.remark:
            remarks.append(f"{path} {reading.remark}")
        if reading.stopped:
            notes["stopped"] = f"{reading.stopped[0]} ends in empty values, which may be NaN"
        if files[-1].is_earlier:
            notes["earlier_attempt"] = f"{path} is from an earlier attempt"
        if files[-1].neighbour:
            remarks.append(f"job {files[-1].neighbour} may have written {path} too")
        if files[-1].is_outdated:
            notes["unreachable"] = f"{path} is as it was last fetched"
        if (rivals := sum(file.is_earlier == files[-1].is_earlier for file in files)) > 1:
            remarks.append(f"{path} is the newest of {rivals:,} that match")
    if odd := [name for name, value in metrics.items() if not math.isfinite(number_in(value) or 0)]:
        more = f", and {len(odd) - 1:,} more are not finite" if odd[1:] else ""
        notes["not_finite"] = f"{odd[0]} is {spelt(number_in(metrics[odd[0]]))}{more}"
    return TaskResult(
        task=task.index,
        state=task.state,
        params=params,
        metrics=metrics,
        file=path,
        problems=tuple(notes),
        note="; ".join([*notes.values(), *remarks]) or None,
    )


def spelt(value: Metric) -> Metric:
    """The value, or as text one of the numbers that JSON lacks."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def columns_of(rows: Sequence[TaskResult]) -> list[ResultColumn]:
    """The values and then the metrics. A name that is taken gets its group before it."""
    taken, columns = set(_OWN_COLUMNS), []
    groups: tuple[Literal["params", "metrics"], ...] = ("params", "metrics")
    for group in groups:
        for name in dict.fromkeys(name for row in rows for name in getattr(row, group)):
            heading = name
            while heading in taken:
                heading = f"{group}.{heading}"
            taken.add(heading)
            columns.append(ResultColumn(heading, group, name))
    return columns


def write_results(file: TextIO, rows: Sequence[TaskResult]) -> None:
    """Write the rows as CSV, with every column."""
    columns = columns_of(rows)
    write_csv(
        file,
        ["task", "state", *(each.heading for each in columns), "note"],
        ([row.task, row.state, *(spelt(c.cell(row)) for c in columns), row.note] for row in rows),
    )


def column_for(rows: Sequence[TaskResult], key: str) -> ResultColumn | None:
    """The column that a sort key names, if any. A value that is text yields to its namesake."""
    columns = columns_of(rows)
    named = [each for each in columns if key in (each.heading, f"{each.group}.{each.name}")]
    if named and all(number_in(named[0].cell(row)) is None for row in rows):
        named[:0] = [each for each in columns if each.group == "metrics" and each.name == key]
    return named[0] if named else None


def cell_text(cell: Metric) -> str:
    """A value or a metric for people. Empty if there is none."""
    cell = spelt(cell)
    if cell is None:
        return ""
    return f"{cell:.6g}" if isinstance(cell, float) else str(cell)


def ranked(rows: Sequence[TaskResult], key: str, *, descending: bool) -> list[TaskResult]:
    """The rows by one column. By a metric, sound rows come first in either direction."""
    if key.startswith("-"):
        key, descending = key[1:], True
    if key in ("task", "state"):
        return sorted(rows, key=attrgetter(key), reverse=descending)
    if not (column := column_for(rows, key)):
        if not any(row.metrics for row in rows):
            return list(rows)  # it may name a metric that has yet to be written
        known = [*_OWN_COLUMNS[:2], *(each.heading for each in columns_of(rows))]
        advice = did_you_mean(key, known)
        listed = ", ".join(known[:_NAMES_LISTED]) + (", ..." if known[_NAMES_LISTED:] else "")
        raise BadInput(
            f"no metric or value is named '{key}'",
            fix=f"{advice if advice.endswith('?') else ''} Choose from: {listed}.".lstrip(),
        )
    has_numbers = any(number_in(column.cell(row)) is not None for row in rows)

    def size(row: TaskResult) -> tuple[float, str]:
        number = number_in(cell := column.cell(row))
        if number is None:
            return 0, str(cell or "")
        is_nan = math.isnan(number) or (math.isinf(number) and column.group == "metrics")
        return 0 if is_nan else number, ""

    def tier(row: TaskResult) -> tuple[int, int]:
        number = number_in(cell := column.cell(row))
        if column.group == "params":
            return number is None or math.isnan(number), 0
        if cell is None or (number is None and has_numbers):
            return 2, cell is None
        # Another metric's NaN spoils the row too: a diverged run keeps its last good accuracy.
        # Its infinity doesn't, since a gradient's norm has those in sound runs.
        has_nan = any(math.isnan(number_in(value) or 0) for value in row.metrics.values())
        return (0, 2 * row.is_doubtful + has_nan) if math.isfinite(number or 0) else (1, 0)

    return sorted(sorted(rows, key=size, reverse=descending), key=tier)
