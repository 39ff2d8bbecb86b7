"""`gpulane usage`: GPU hours, and how busy the cards were."""

from __future__ import annotations

import argparse
import sys
import time

from gpulane.cli.arguments import add_json, add_target
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.plain_text import write_csv
from gpulane.client.usage.gathering import GROUPINGS
from gpulane.client.usage.report import UsageReport, UsageRow, totals
from gpulane.errors import BadInput, Unreachable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "Only this target (default: the default one, and all that you have used)")
    parser.add_argument(
        "--since",
        default="30d",
        metavar="TIME",
        help="From this long ago, or this date (default: 30d)",
    )
    parser.add_argument("--until", metavar="TIME", help="Up to this long ago, or this date's start")
    parser.add_argument(
        "--by", choices=GROUPINGS, default="user", help="What to group by (default: user)"
    )
    parser.add_argument(
        "--own", action="store_true", help="Only your own jobs through gpulane, from the job store"
    )
    parser.add_argument("--csv", action="store_true", help="Print CSV")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.csv and arguments.json:
        raise BadInput("give either --csv or --json, not both")
    arguments.simulate = None  # each job has noted for itself whether its GPUs were simulated
    report = client_for(arguments).usage(
        arguments.on,
        since=arguments.since,
        until=arguments.until,
        by=arguments.by,
        own=arguments.own,
    )
    if arguments.json:
        print_json(iter(report))
    elif arguments.csv:
        fields = UsageRow.__struct_fields__
        write_csv(sys.stdout, fields, ([getattr(row, field) for field in fields] for row in report))
    else:
        _print(report, arguments.by)
    for source in report.sources:
        say(f"{source.target}: from {source.text}.")
    return Unreachable.exit_code if any(source.stale for source in report.sources) else 0


def _print(report: UsageReport, by: str) -> None:
    period = f"from {_minute(report.since)} to {_minute(report.until)}"
    if not report:
        print(f"No GPU hours {period}.")
        return

    def cells(row: UsageRow) -> tuple[str | None, ...]:
        note = "simulated GPUs" if row.simulated else None
        return row.name or "(unknown)", row.hours_text, row.use_text or "-", note

    print_table((by.upper(), "GPU HOURS", "MEAN GPU USE", "NOTE"), map(cells, report))
    kinds = {False: "GPU hours", True: "simulated GPU hours"}
    sums = (f"{total.hours_text} {kinds[total.simulated]}" for total in totals(report))
    print(f"\n{' and '.join(sums)} {period}.")


def _minute(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
