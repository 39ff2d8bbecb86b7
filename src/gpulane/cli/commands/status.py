"""`gpulane status`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable

import msgspec

from gpulane.cli.following import all_tasks, place_of, size_of, tally, with_all_tasks
from gpulane.cli.output import client_for, coloured, print_json, print_table, printable, say
from gpulane.cli.parsing import add_job, add_json
from gpulane.client.reports import JobStatus
from gpulane.errors import Unreachable
from gpulane.job.task import Task
from gpulane.job.units import time_text

_JOBS_LISTED = 20
_TASKS_LISTED = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser, "?")
    add_json(parser)
    parser.add_argument("--on", metavar="TARGET", help="List only this target's jobs")
    parser.add_argument("-a", "--all", action="store_true", help="List every job, or every task")


def run(arguments: argparse.Namespace) -> int:
    client = client_for(arguments)
    if arguments.job is not None:
        job = client.status(arguments.job, tasks=_TASKS_LISTED)
        jobs = [job]
        if arguments.json:
            print_json(with_all_tasks(client, job))
        else:
            _print_job(job, all_tasks(client, job) if arguments.all else job.tasks)
            if not arguments.all and (unlisted := size_of(job) - len(job.tasks)):
                say(f"--all lists the other {unlisted:,} tasks")
    else:
        jobs = client.jobs(
            None if arguments.all or arguments.json or arguments.on else _JOBS_LISTED
        )
        jobs = [job for job in jobs if arguments.on in (None, job.target)]
        (
            print_json([without_tasks(job) for job in jobs])
            if arguments.json
            else _print_jobs(jobs, arguments.all)
        )
    return Unreachable.exit_code if any(job.stale for job in jobs) else 0


def without_tasks(job: JobStatus) -> dict[str, object]:
    return {key: value for key, value in msgspec.structs.asdict(job).items() if key != "tasks"}


def _print_jobs(jobs: list[JobStatus], is_complete: bool) -> None:
    if not jobs:
        say("no jobs yet. Try: gpulane run -- nvidia-smi")
        return
    rows = (
        (
            job.id,
            job.name,
            place_of(job),
            job.state,
            job.exit_code,
            tally(job) if size_of(job) > 1 else None,
            time.strftime("%b %d %H:%M", time.localtime(job.submitted)),
            "as last known" if job.stale else job.reason,
        )
        for job in jobs
    )
    print_table(("ID", "NAME", "TARGET", "STATE", "EXIT", "TASKS", "SUBMITTED", "REASON"), rows)
    if not is_complete and len(jobs) >= _JOBS_LISTED:
        say("--all lists older jobs too")


def _print_job(job: JobStatus, tasks: Iterable[Task]) -> None:
    name = f" ({printable(job.name)})" if job.name else ""
    native = f" as {job.native_id}" if job.native_id else ""
    print(
        f"Job {job.id}{name} on {place_of(job)}{native}: "
        f"{coloured(job.state)}{' (as last known)' * job.stale}"
    )
    if job.reason:
        print(f"Reason: {printable(job.reason)}")
    if size_of(job) > 1:
        print(f"Tasks: {tally(job)}")
    print()
    headings = (
        "TASK",
        "STATE",
        "EXIT",
        "ATTEMPT",
        "HOST",
        "GPUS",
        "TIME",
        "PEAK GPU MEMORY",
        "MEAN USE",
        "REASON",
    )
    print_table(headings, (_task_row(task, job) for task in tasks))
    for hint in job.hints:
        print(f"\nHint: {hint}")


def _task_row(task: Task, job: JobStatus) -> tuple[object, ...]:
    until = task.ended or (time.time() if task.state == "running" else None)
    return (
        task.index,
        task.state,
        task.exit_code,
        task.attempt if task.attempt > 1 else None,
        task.host,
        ",".join(uuid[:12] for uuid in task.gpus),
        time_text(max(0, round(until - task.started))) if until and task.started else None,
        None if task.peak_gpu_memory_mib is None else f"{task.peak_gpu_memory_mib:,} MiB",
        None if task.mean_gpu_use is None else f"{task.mean_gpu_use}%",
        task.reason if task.reason != job.reason else None,
    )
