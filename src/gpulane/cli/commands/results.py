"""`gpulane results`."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.labels import told_apart
from gpulane.client.plain_text import printable
from gpulane.client.results.rows import (
    ResultColumn,
    TaskResult,
    cell_text,
    column_for,
    columns_of,
    spelt,
    write_results,
)
from gpulane.errors import BadInput, Unreachable, did_you_mean

_METRICS_SHOWN = 40
Cell = Callable[[ResultColumn, TaskResult], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument(
        "--from",
        dest="file",
        metavar="FILE",
        help="Each task's metrics file. It may hold {{task}}, a value's {{name}} and wildcards",
    )
    parser.add_argument(
        "--sort", metavar="KEY", help="By this metric or value, smallest first; -KEY for largest"
    )
    parser.add_argument("--desc", "--descending", action="store_true", help="Largest first")
    parser.add_argument(
        "--metrics",
        action="append",
        metavar="NAME,...",
        help="Only these metrics, which may hold wildcards; repeatable",
    )
    parser.add_argument("--csv", action="store_true", help="Print CSV")
    add_json(parser)
    parser.set_defaults(takes_dashed_value="--sort")


def run(arguments: argparse.Namespace) -> int:
    if arguments.csv and arguments.json:
        raise BadInput("give either --csv or --json, not both")
    rows = client_for(arguments).results(
        arguments.job, file=arguments.file, sort=arguments.sort, descending=arguments.desc
    )
    key = column_for(rows, arguments.sort.removeprefix("-")) if arguments.sort else None
    if arguments.metrics:
        rows = _narrowed(rows, ",".join(arguments.metrics).split(","), key)
    if arguments.json:
        print_json(
            replace(row, metrics={name: spelt(value) for name, value in row.metrics.items()})
            for row in rows
        )
    elif arguments.csv:
        write_results(sys.stdout, rows)
    else:
        _print_tables(rows, key, is_narrowed=bool(arguments.metrics))
    return Unreachable.exit_code if any("unreachable" in row.problems for row in rows) else 0


def _narrowed(
    rows: list[TaskResult], patterns: list[str], key: ResultColumn | None
) -> list[TaskResult]:
    """The rows with only the metrics that match, and the one that they are sorted by."""
    names = [column.name for column in columns_of(rows) if column.group == "metrics"]
    kept = [key.name] if key and key.group == "metrics" else []
    for pattern in patterns:
        matching = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if names and not matching:
            raise BadInput(f"no metric matches '{pattern}'", fix=did_you_mean(pattern, names))
        kept += matching
    return [
        replace(row, metrics={name: row.metrics[name] for name in kept if name in row.metrics})
        for row in rows
    ]


def _print_tables(
    rows: Sequence[TaskResult], key: ResultColumn | None, *, is_narrowed: bool
) -> None:
    """Print one table, and further ones for the metrics that don't fit beside it."""
    columns = columns_of(rows)
    params = [each for each in columns if each.group == "params"]
    metrics = [each for each in columns if each.group == "metrics" and not each.is_echo(rows)]
    metrics.sort(key=lambda each: each != key)
    shown = metrics if is_narrowed else metrics[:_METRICS_SHOWN]
    cell = _cells_of(rows, shown)
    first, *further = _blocks(rows, params, shown, cell)
    print_table(
        ["TASK", "STATE", *(printable(each.heading) for each in first), "NOTE"],
        ([row.task, row.state, *(cell(each, row) for each in first), row.note] for row in rows),
    )
    for block in further:
        print()
        print_table(
            ["TASK", *(printable(each.heading) for each in block)],
            ([row.task, *(cell(each, row) for each in block)] for row in rows),
        )
    if any(row.metrics and not row.is_final for row in rows):
        say("* marks metrics that may not be final: see the task's note")
    if unlisted := len(metrics) - len(shown):
        say(f"--metrics, --csv and --json give the other {unlisted:,} metrics")


def _blocks(
    rows: Sequence[TaskResult], params: list[ResultColumn], metrics: list[ResultColumn], cell: Cell
) -> Iterator[list[ResultColumn]]:
    """The columns in groups that fit the terminal. The first has the values and a metric."""

    def width(column: ResultColumn) -> int:
        return 2 + max(len(column.heading), *(len(cell(column, row)) for row in rows[:1000]))

    room = shutil.get_terminal_size((160, 24)).columns
    block = [*params, *metrics[:1]]
    used = len("TASK  succeeded") + sum(map(width, block))
    used += min(room // 4, max(len(row.note or "") for row in rows))
    for column in metrics[1:]:
        if used + width(column) > room:
            yield block
            block, used = [], len("TASK")
        block.append(column)
        used += width(column)
    yield block


def _cells_of(rows: Sequence[TaskResult], metrics: list[ResultColumn]) -> Cell:
    """What gives a cell's text. A long metric is cut to where it differs from the others."""
    labels = {}
    for metric in metrics:
        values = map(metric.cell, rows)
        labels[metric] = told_apart(value for value in values if isinstance(value, str))

    def cell(column: ResultColumn, row: TaskResult) -> str:
        value = column.cell(row)
        if column.group == "params":
            return str(value)
        if value is None:
            return "-"
        text = labels[column][value] if isinstance(value, str) else cell_text(value)
        return text if row.is_final else f"{text}*"

    return cell
