"""`gpulane fetch`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.output import client_for, print_json, say
from gpulane.client.plain_text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(mixes_words=True)
    add_job(parser)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="Paths in a task's folder, such as 'checkpoints/*.pt' (default: the outputs)",
    )
    add_json(parser)
    parser.add_argument("-a", "--all", action="store_true", help="Every file that the tasks wrote")
    parser.add_argument("--task", type=int, metavar="N", help="Only this task's files")
    parser.add_argument(
        "--to", metavar="FOLDER", help="Where to put them (default: the job's workdir)"
    )
    parser.add_argument(
        "--merge", action="store_true", help="Put the files of an array's tasks in one folder"
    )


def run(arguments: argparse.Namespace) -> None:
    client = client_for(arguments)
    paths = client.fetch(
        arguments.job,
        arguments.to,
        patterns=arguments.patterns,
        all=arguments.all,
        task=arguments.task,
        merge=arguments.merge,
    )
    job = client.status(arguments.job, tasks=False, refresh=False)
    if arguments.json:
        print_json({"id": job.id, "state": job.state, "simulated": job.simulated, "files": paths})
    else:
        print("".join(f"{printable(path)}\n" for path in paths), end="")
    if not job.has_ended:
        say(f"job {job.id} is still {job.state}, so more may come")
    elif not paths and arguments.all:
        say(f"job {job.id} keeps no files")
    elif not paths:
        say(f"job {job.id} left no outputs. 'gpulane files {job.id}' lists all that it wrote.")
