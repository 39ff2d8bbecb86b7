"""`gpulane clean`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.output import client_for, print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no ID, it looks at every ended job. It keeps a job that an active job follows,\n"
        "and without --force one that holds the only copy of a file."
    )
    add_job(parser, "*")
    add_json(parser)
    parser.add_argument(
        "--older-than",
        metavar="TIME",
        help="Only jobs that ended at least this long ago, such as 7d",
    )
    parser.add_argument(
        "--force", action="store_true", help="Also delete jobs with the only copy of a file"
    )
    parser.add_argument("--dry-run", action="store_true", help="Only list the jobs to be deleted")


def run(arguments: argparse.Namespace) -> None:
    removed = client_for(arguments).clean(
        *arguments.job,
        older_than=arguments.older_than,
        force=arguments.force,
        dry_run=arguments.dry_run,
    )
    if arguments.json:
        print_json({"removed": removed, "dry_run": arguments.dry_run})
        return
    verb = "would remove" if arguments.dry_run else "removed"
    noun = "job" if len(removed) == 1 else "jobs"
    say(f"{verb} {noun} {', '.join(removed)}" if removed else f"{verb} no jobs")
