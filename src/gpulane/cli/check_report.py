"""Show the progress and the report of `doctor` and `verify`, and write its files."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpulane.cli.arguments import add_json
from gpulane.cli.output import (
    coloured,
    interrupt_on_hangup,
    is_terminal,
    print_json,
    print_table,
    say,
    show_live_line,
)
from gpulane.client.plain_text import printable
from gpulane.diagnosis.report import WORST_FIRST, Check, OnProgress, Report, by_host, short_id
from gpulane.errors import BadInput

_BAR = 20
_WIDEST = 100


def add_size(parser: argparse.ArgumentParser) -> None:
    text = "Rows of the probe's matrix (default: 2048)"
    parser.add_argument("--size", type=int, default=2048, metavar="N", help=text)


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    parser.add_argument("--junit", metavar="FILE", help="Also write JUnit XML")
    parser.add_argument("--html", metavar="FILE", help="Also write a self-contained page")
    text = "Also write metrics, for node_exporter's textfile collector"
    parser.add_argument("--prometheus", metavar="FILE", help=text)


def check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse a report file that can't be written, before the work would be wasted.

    The metrics say from now on that this run has not completed, in case it never does.
    """
    if arguments.prometheus is not None:
        from gpulane.checks.prometheus import write_begun

        write_begun(arguments.prometheus, arguments.command_name)
    for flag, path in (("--junit", arguments.junit), ("--html", arguments.html)):
        if path is None:
            continue
        place = path if os.path.exists(path) else os.path.dirname(path) or "."
        if not path or os.path.isdir(path) or not os.access(place, os.W_OK):
            fix = "Name a file in a folder that you may write to."
            raise BadInput(f"'{path}' can't be written", where=flag, fix=fix)


@contextmanager
def progress(*, unit: str | None) -> Iterator[OnProgress]:
    """Give a callback that shows a live line on a terminal, and elsewhere each further `unit`.

    Meanwhile a closed terminal or SIGTERM counts as Ctrl-C, so that the work cleans up.
    """
    is_live, told = is_terminal(sys.stderr), -1

    def show(label: str, done: int, total: int) -> None:
        nonlocal told
        text = f"{done} of {total} {unit}; {label}" if unit else label
        if is_live:
            bar = ("#" * (_BAR * done // max(1, total))).ljust(_BAR, ".")
            line = f"[{bar}] {printable(text)}"[: shutil.get_terminal_size().columns - 1]
            show_live_line(line)
        elif unit and total and done != told:
            say(text)
        told = done

    interrupt_on_hangup()
    try:
        yield show
    finally:
        if is_live:
            show_live_line("")


def deliver(report: Report, arguments: argparse.Namespace, *, shows_all: bool) -> int:
    """Print the report, write its files and give the exit code."""
    if arguments.prometheus:
        from gpulane.checks.prometheus import write_report

        write_report(arguments.prometheus, arguments.command_name, report)
    if arguments.junit:
        from gpulane.checks.junit import junit_xml

        _write(arguments.junit, junit_xml(report))
    if arguments.html:
        from gpulane.checks.page import html_page

        _write(arguments.html, html_page(report))
    if arguments.json:
        print_json(report)
        return 0 if report.ok else 1
    if report.target and report.grid:
        _print_grid(report)
    # Whether isolation is enforced is news either way.
    shown = [c for c in report.checks if shows_all or c.status != "pass" or "isolation" in c.id]
    if not shows_all:
        shown.sort(key=lambda check: WORST_FIRST.index(check.status))
    _print_checks(shown, names_hosts=bool(report.target))
    if report.summary not in (check.message for check in shown):
        if shown:
            print()
        print(printable(report.summary))
    return 0 if report.ok else 1


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(text)


def _print_grid(report: Report) -> None:
    """Print a row for each host, with a cell for each of its GPUs."""
    hosts = by_host(report.grid)
    most = max(map(len, hosts.values()))
    rows = [
        [
            host,
            ", ".join(dict.fromkeys(cell.model for cell in cells)),
            *(cell.word for cell in cells),
            *[None] * (most - len(cells)),
        ]
        for host, cells in hosts.items()
    ]
    print_table(["HOST", "MODEL", "GPUS", *[""] * (most - 1)], rows)
    print()


def _print_checks(checks: Iterable[Check], *, names_hosts: bool) -> None:
    """Print the findings. One that holds for several hosts or GPUs is printed once."""
    places: dict[tuple[str, str, str, str | None], list[str]] = {}
    for check in checks:
        place = " ".join(filter(None, (check.host if names_hosts else None, short_id(check.gpu))))
        places.setdefault((check.status, check.id, check.message, check.fix), []).append(place)
    width = max((len(name) for _, name, _, _ in places), default=0)
    room = max(40, min(shutil.get_terminal_size().columns, _WIDEST) - width - 8)
    for (status, name, message, fix), found in places.items():
        where = ", ".join(filter(None, dict.fromkeys(found)))
        texts = [f"{where}: {message}" if where else message, *([f"Fix: {fix}"] if fix else [])]
        lines = [line for text in texts for line in _wrapped(printable(text), room)]
        print(f"{coloured(status)}  {name:<{width}}  " + f"\n{'':{width + 8}}".join(lines))


def _wrapped(text: str, room: int) -> list[str]:
    """The text's lines on a terminal. In a pipe it stays on one line, for grep."""
    if not is_terminal(sys.stdout):
        return [text]
    return textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
