"""`gpulane cancel`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json, add_tasks
from gpulane.cli.job_view import tally, without_tasks
from gpulane.cli.output import client_for, print_json, say
from gpulane.client.reports import JobStatus
from gpulane.job.spans import tasks_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser, "+")
    add_tasks(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    jobs = client_for(arguments).cancel(*arguments.job, tasks=arguments.task)
    for job in jobs:
        if arguments.task:
            _tell_of_tasks(job)
        elif not job.has_ended:
            say(f"job {job.id} is being cancelled")
        elif job.state == "cancelled":
            say(f"job {job.id} is cancelled")
        else:
            say(f"job {job.id} had ended already, as {job.state}")
    if arguments.json:
        reports = [job if arguments.task else without_tasks(job) for job in jobs]
        print_json(reports if len(reports) > 1 else reports[0])


def _tell_of_tasks(job: JobStatus) -> None:
    by_fate: dict[str, list[int]] = {}
    for task in job.tasks or ():
        fate = f"ended already, as {task.state}" if task.has_ended else "being cancelled"
        fate = "cancelled" if task.state == "cancelled" else fate
        by_fate.setdefault(fate, []).append(task.index)
    for fate, indices in by_fate.items():
        say(f"{tasks_text(indices)}: {fate}")
    say(f"job {job.id} {'has ended' if job.has_ended else 'goes on'} (tasks: {tally(job)})")
