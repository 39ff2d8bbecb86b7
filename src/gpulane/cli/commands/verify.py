"""`gpulane verify`: test a target's GPUs through jobs."""

from __future__ import annotations

import argparse

from gpulane.cli import check_report as reporting
from gpulane.cli.arguments import add_target
from gpulane.cli.deep_flags import add_deep
from gpulane.cli.output import client_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_target(parser)
    add("--image", help="Also test in this image")
    add("--host", action="append", default=[], help="Only these hosts: a name, pattern or list")
    add("--strict", action="store_true", help="Also fail on weak isolation or an untested GPU")
    add(
        "--timeout",
        default="10m",
        metavar="TIME",
        help="How long to wait for busy GPUs (default: 10m)",
    )
    add("--drain", metavar="FILE", help="Drain what is broken; FILE is the cluster file")
    add_deep(parser)
    add(
        "--max-jobs",
        type=int,
        default=32,
        metavar="N",
        help="The most tasks queued or running at once (default: 32)",
    )
    reporting.add_size(parser)
    add("--all", action="store_true", help="Print the checks that pass too")
    reporting.add_outputs(parser)


def run(arguments: argparse.Namespace) -> int:
    from gpulane.checks.verify.run import verify

    reporting.check_outputs(arguments)
    with reporting.progress(unit="GPU tests done") as show:
        report = verify(
            client_for(arguments),
            arguments.on,
            image=arguments.image,
            hosts=[name for names in arguments.host for name in names.split(",")],
            strict=arguments.strict,
            timeout=arguments.timeout,
            max_jobs=arguments.max_jobs,
            size=arguments.size,
            deep=arguments.deep,
            burn=arguments.burn,
            drain=arguments.drain,
            on_progress=show,
        )
    return reporting.deliver(report, arguments, shows_all=arguments.all)
