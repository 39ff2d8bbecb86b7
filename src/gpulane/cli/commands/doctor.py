"""`gpulane doctor`: check this node."""

from __future__ import annotations

import argparse

from gpulane.cli import check_report as reporting
from gpulane.cli.deep_flags import add_deep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--compute", action="store_true", help="Test the GPUs even if a scheduler manages the node")
    add("--image", help="Also compute in this image, with each container runtime")
    add(
        "--timeout",
        default="60s",
        metavar="TIME",
        help="The time limit of each call that may hang (default: 60s)",
    )
    reporting.add_size(parser)
    add_deep(parser)
    reporting.add_outputs(parser)


def run(arguments: argparse.Namespace) -> int:
    from gpulane.checks.doctor.run import doctor

    reporting.check_outputs(arguments)
    with reporting.progress(unit=None) as show:
        report = doctor(
            compute=arguments.compute,
            image=arguments.image,
            timeout=arguments.timeout,
            size=arguments.size,
            deep=arguments.deep,
            burn=arguments.burn,
            on_progress=show,
        )
    return reporting.deliver(report, arguments, shows_all=True)
