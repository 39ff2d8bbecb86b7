"""`gpulane status`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable, Iterator

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.job_view import all_tasks, place_of, tally, with_all_tasks, without_tasks
from gpulane.cli.output import client_for, coloured, print_json, print_table, say
from gpulane.cli.values_view import print_values, values_fit
from gpulane.client.api import Client
from gpulane.client.plain_text import printable
from gpulane.client.reports import JobStatus
from gpulane.errors import Unreachable
from gpulane.job.params_text import params_text
from gpulane.job.task import Attempt, Task
from gpulane.job.units import time_text

_JOBS_LISTED = 20
_TASKS_LISTED = 200
_JOB_HEADINGS = ("ID", "NAME", "TARGET", "STATE", "EXIT", "TASKS", "SUBMITTED", "REASON")
_NODE_HEADINGS = ("TASK", "NODE", "HOST", "GPUS", "EXIT")
_TASK_HEADINGS = (
    *("TASK", "STATE", "EXIT", "ATTEMPT", "HOST", "GPUS", "TIME"),
    *("PEAK MEMORY", "CPU TIME", "PEAK GPU MEMORY", "MEAN GPU USE", "VALUES", "REASON"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser, "?")
    add_json(parser)
    parser.add_argument("--on", metavar="TARGET", help="List only this target's jobs")
    parser.add_argument("-a", "--all", action="store_true", help="List every job, or every task")


def run(arguments: argparse.Namespace) -> int:
    client = client_for(arguments)
    jobs = _list(client, arguments) if arguments.job is None else [_show(client, arguments)]
    return Unreachable.exit_code if any(job.stale for job in jobs) else 0


def _list(client: Client, arguments: argparse.Namespace) -> list[JobStatus]:
    """Print the jobs, and give them."""
    jobs = client.jobs(None if arguments.all or arguments.json or arguments.on else _JOBS_LISTED)
    jobs = [job for job in jobs if arguments.on in (None, job.target)]
    if arguments.json:
        print_json([without_tasks(job) for job in jobs])
    elif jobs:
        print_table(_JOB_HEADINGS, map(_job_row, jobs))
        if not arguments.all and len(jobs) >= _JOBS_LISTED:
            say("--all lists older jobs too")
    else:
        say("no jobs yet. Try: gpulane run -- nvidia-smi")
    return jobs


def _show(client: Client, arguments: argparse.Namespace) -> JobStatus:
    """Print one job with its tasks, and give it."""
    job = client.status(arguments.job, tasks=_TASKS_LISTED)
    if arguments.json:
        print_json(with_all_tasks(client, job))
        return job
    _print_heading(job)
    tasks = all_tasks(client, job) if arguments.all else job.tasks
    print_table(_TASK_HEADINGS, _task_rows(tasks, job))
    if not values_fit(job):
        print()
        print_values(job, all_tasks(client, job) if arguments.all else job.tasks)
    if any(task.nodes for task in job.tasks):
        print()
        print_table(
            _NODE_HEADINGS, _node_rows(all_tasks(client, job) if arguments.all else job.tasks)
        )
    for hint in job.hints:
        print(f"\nHint: {hint}")
    if not arguments.all and (unlisted := job.size - len(job.tasks)):
        say(f"--all lists the other {unlisted:,} tasks")
    return job


def _job_row(job: JobStatus) -> tuple[object, ...]:
    return (
        job.id,
        job.name,
        place_of(job),
        job.state,
        job.exit_code,
        tally(job) if job.size > 1 else None,
        time.strftime("%b %d %H:%M", time.localtime(job.submitted)),
        "as last known" if job.stale else job.reason,
    )


def _print_heading(job: JobStatus) -> None:
    name = f" ({printable(job.name)})" if job.name else ""
    native = f" as {job.native_id}" if job.native_id else ""
    stale = " (as last known)" if job.stale else ""
    print(f"Job {job.id}{name} on {place_of(job)}{native}: {coloured(job.state)}{stale}")
    if job.reason:
        print(f"Reason: {printable(job.reason)}")
    if job.git:
        retried = "".join(f"; retried at {retry.summary}" for retry in job.git.retries[-1:])
        print(f"Commit: {printable(job.git.summary + retried)}")
    if job.size > 1:
        print(f"Tasks: {tally(job)}")
    print()


def _task_rows(tasks: Iterable[Task], job: JobStatus) -> Iterator[tuple[object, ...]]:
    """A row for each task, after one for each of its earlier attempts."""
    shows_values = values_fit(job)
    for task in tasks:
        for earlier in task.attempts:
            if earlier.attempt < task.attempt:
                yield (*_attempt_cells(task, earlier), None, "(an earlier attempt)")
        values = params_text(task.params) if shows_values and task.params else None
        reason = task.reason if task.reason != job.reason else None
        yield (*_attempt_cells(task, task), values, reason)


def _node_rows(tasks: Iterable[Task]) -> Iterator[tuple[object, ...]]:
    """A row for each node of each task's latest attempt."""
    for task in tasks:
        for node in task.nodes:
            yield task.index, node.rank, node.host, _short(node.gpus), node.exit_code


def _short(uuids: Iterable[str]) -> str:
    return ",".join(uuid[:12] for uuid in uuids)


def _attempt_cells(task: Task, one: Task | Attempt) -> tuple[object, ...]:
    until = one.ended or (time.time() if one.state == "running" else None)
    return (
        task.index,
        one.state,
        one.exit_code,
        one.attempt if task.attempt > 1 else None,
        one.host,
        _short(one.gpus),
        time_text(max(0, round(until - one.started))) if until and one.started else None,
        None if one.peak_memory_mib is None else f"{one.peak_memory_mib:,} MiB",
        None if one.cpu_time_s is None else _cpu_time_text(one.cpu_time_s),
        None if one.peak_gpu_memory_mib is None else f"{one.peak_gpu_memory_mib:,} MiB",
        None if one.mean_gpu_use is None else f"{one.mean_gpu_use}%",
    )


def _cpu_time_text(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else time_text(round(seconds))
