"""`gpulane shell`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_target
from gpulane.cli.job_flags import add_job_flags, job_keys
from gpulane.cli.output import client_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add_target(parser)
    parser.add_argument(
        "--force", action="store_true", help="Wait even if no host can meet the request now"
    )


def run(arguments: argparse.Namespace) -> int:
    return client_for(arguments).shell(
        arguments.file, on=arguments.on, force=arguments.force, **job_keys(arguments)
    )
