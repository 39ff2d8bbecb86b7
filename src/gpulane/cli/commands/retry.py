"""`gpulane retry`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json, add_tasks
from gpulane.cli.job_flags import add_resource_flags, job_keys
from gpulane.cli.job_view import place_of, tally, without_tasks
from gpulane.cli.output import client_for, print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_tasks(parser)
    add_resource_flags(parser)
    add_json(parser)
    parser.add_argument(
        "--force", action="store_true", help="Submit even if no host can meet the request now"
    )


def run(arguments: argparse.Namespace) -> None:
    job = client_for(arguments).retry(
        arguments.job, tasks=arguments.task, force=arguments.force, **job_keys(arguments)
    )
    verb = "has tasks" if arguments.task else "is"
    say(f"job {job.id} {verb} queued again on {place_of(job)} (tasks: {tally(job)})")
    if arguments.json:
        print_json(without_tasks(job))
    else:
        print(job.id)
