"""`gpulane files`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.placer import shown
from gpulane.client.reports import TaskFile
from gpulane.job.units import bytes_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_json(parser)
    parser.add_argument("--task", type=int, metavar="N", help="Only this task's files")


def run(arguments: argparse.Namespace) -> None:
    client = client_for(arguments)
    files = client.files(arguments.job, task=arguments.task)
    if arguments.json:
        print_json(files)
    elif files:
        print_table(("TASK", "PATH", "SIZE", "ATTEMPT", "OUTPUT", "COPY HERE"), map(_row, files))
        folders = list(dict.fromkeys(file.folder for file in files))
        say(f"they are in {folders[0]}" + (" and the other tasks' folders" if folders[1:] else ""))


def _row(file: TaskFile) -> tuple[object, ...]:
    return (
        file.task,
        file.path if file.link is None else f"{file.path} -> {file.link}",
        bytes_text(file.size),
        file.attempt,
        "yes" if file.is_output else None,
        file.copy and shown(file.copy),
    )
