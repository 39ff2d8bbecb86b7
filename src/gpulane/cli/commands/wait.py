"""`gpulane wait`."""

from __future__ import annotations

import argparse

from gpulane.cli.following import Follower, with_all_tasks
from gpulane.cli.output import client_for, print_json
from gpulane.cli.parsing import add_job, add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser, "+")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    client = client_for(arguments)
    known = [client.status(job, tasks=False, refresh=False) for job in arguments.job]
    jobs = [
        Follower(client, job, keeps_stdout_clear=arguments.json).wait(with_output=False)
        for job in known
    ]
    if arguments.json:
        whole = [with_all_tasks(client, job) for job in jobs]
        print_json(whole if len(whole) > 1 else whole[0])
    return next((job.code for job in jobs if job.code), 0)
