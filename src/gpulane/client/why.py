"""Say in plain words why a job waits or failed, and what would change that."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress

from gpulane.client.context import Context
from gpulane.client.reports import Explanation
from gpulane.errors import GpulaneError, Unreachable
from gpulane.gpu.failure import FailedRank, Failure, find_failure
from gpulane.gpu.program_errors import PROGRAM_ERRORS
from gpulane.job.params_text import failure_text, lookalikes, task_label
from gpulane.job.reason import ReasonCode
from gpulane.job.spans import tasks_text
from gpulane.job.task import GPULANE_FAILURE, TIME_LIMIT, State, Task
from gpulane.job.units import capitalized, time_text
from gpulane.schedulers.checks import all_symptoms
from gpulane.store.folder import STREAMS, JobFolder
from gpulane.store.params import reported
from gpulane.store.stored import StoredJob

_TAIL_BYTES = 256 * 1024
_TAIL_LINES = 10
_LONGEST_QUOTE = 300
_TASKS_NAMED = 10
_KILLED = 137
# The log of a task that ended so holds no cause: an error there was survived, or is the result.
_ENDED_FROM_OUTSIDE = (ReasonCode.TIME_LIMIT, ReasonCode.OUT_OF_MEMORY, ReasonCode.NODE_FAILURE)
# By their numbers on Linux, where tasks run. A Mac has others.
_SIGNALS = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS"),
)
_EXIT_CODES = {
    126: ("The command can't be executed.", "Make it executable, or name its interpreter."),
    127: (
        "The command was not found.",
        "Check its name and PATH where the job runs. After -- each word is one argument: give "
        "shell text with --command.",
    ),
    137: ("That often means that the host ran out of memory.", "Ask for more with --memory."),
}


def explain(context: Context, job: StoredJob) -> Explanation:
    """Gather what the store, the first failed task's log and the target say of the job."""
    reasons, fixes = [_headline(job, job.reason)], []
    log, output, errors = None, "", ""
    has_failed = job.state in ("failed", "lost")
    failed = _failed_tasks(context, job)
    if has_failed and failed:
        task = failed[0]
        with suppress(Unreachable):
            context.target(job.target).pull_logs(job, [task])
        folder = context.store.folder(job)
        node = task.foremost_node if task.nodes else None
        log, output, errors = _last_words(folder, task, node)
        if not log:
            log, output, errors = _last_words(folder, task, None)
        told = _about_the_end(context, job, task, lookalikes(each.params for each in failed))
        written = context.store.run(job).job.as_written
        if job.size > 1 and written and written.shares_output:
            fix = "Put the task's index in the output file's name, to learn each task's own cause."
            told.append(
                ("Its tasks share one output file, so the log's lines may be any task's.", fix)
            )
        elif task.reason_code not in _ENDED_FROM_OUTSIDE:
            failure = _failure_on(folder, task, node)
            if _only_follows(failure) and (origin := _origin(folder, task)):
                node, failure = origin
                log, output, errors = _last_words(folder, task, node)
                told.append((f"The first error is in the log of node {node}.", None))
            told = [*_about_the_rank(failure.first_rank, task), *told, *_about_the_log(failure)]
        if task.reason_code is ReasonCode.FILES and task.exit_code not in (None, GPULANE_FAILURE):
            # A file that is missing after a crash is no cause.
            reasons = [_headline(job, None)]
            told.append((f"So {task.reason}.", None))
        reasons += [reason for reason, _ in told]
        fixes += [fix for _, fix in told if fix]
    reasons += _about_the_others(job, failed, is_first_told=has_failed)
    if job.cancelled_tasks and not job.is_cancelled:
        ended = context.store.tasks_in(job, "cancelled")
        if own := [task.index for task in ended if task.reason_code is ReasonCode.CANCELLED]:
            reasons.append(f"You cancelled {tasks_text(own)}.")
    goes_on = not (job.has_ended or job.is_cancelled)
    if failed and goes_on and context.target(job.target).may_overlap(job):
        fixes.append(f"'gpulane retry {job.id} --task {failed[0].index}' runs that task again now.")
    is_stale = False
    try:
        reasons += context.target(job.target).explain(job)
    except Unreachable as error:
        is_stale = True
        reasons.append(f"{job.target.name} can't be asked for more: {error.message}")
    if job.state == "pending" and not job.after and job.reason_code is not ReasonCode.HELD:
        fixes.append(f"{_where_to_look(context, job)}A smaller request may start sooner.")
    elif job.has_ended and job.state != "succeeded":
        if not any(fix.startswith("'gpulane retry ") for fix in fixes):
            fixes.append(f"'gpulane retry {job.id}' runs again what didn't succeed.")
        if has_failed and failed and context.store.run(job).job.inputs:
            fixes.append(
                "A retry has the files as they were submitted. "
                f"'gpulane rerun {job.id}' takes today's."
            )
    return Explanation(
        stale=is_stale,
        id=job.id,
        state=job.state,
        simulated=job.simulated,
        reasons=tuple(dict.fromkeys(reasons)),
        fixes=tuple(dict.fromkeys(fixes)),
        tasks=tuple(failed),
        log=log,
        log_tail="\n".join((output + errors).splitlines()[-_TAIL_LINES:]) or None,
    )


def _failed_tasks(context: Context, job: StoredJob) -> list[Task]:
    """The first few tasks that failed or were lost. Those in the job's own state come first."""
    states: tuple[State, ...] = ("lost", "failed") if job.state == "lost" else ("failed", "lost")
    tasks = [task for state in states for task in context.store.tasks_in(job, state, _TASKS_NAMED)]
    return list(reported(context.store, job, tasks[:_TASKS_NAMED]))


def _about_the_others(job: StoredJob, failed: list[Task], *, is_first_told: bool) -> list[str]:
    """A sentence for each of these tasks that has values, and whose end is yet to be told."""
    if not failed or not failed[0].params:
        return []
    untold = failed[1:] if is_first_told and failed[0].exit_code is not None else failed
    whole = lookalikes(task.params for task in failed)
    told = [f"{capitalized(failure_text(task, whole))}." for task in untold]
    if more := job.counts.get("failed", 0) + job.counts.get("lost", 0) - len(failed):
        told.append(f"'gpulane status {job.id}' lists the other {more:,} with their values.")
    return told


def _where_to_look(context: Context, job: StoredJob) -> str:
    """Advice to list the target's GPUs, if the job wants some and the target tells of any."""
    try:
        wants_gpus = context.store.run(job).job.gpus.count
        if not wants_gpus or not any(host.gpus for host in context.target(job.target).hosts()):
            return ""
    except GpulaneError:
        return ""
    pretended = job.target.options.get("simulate")
    flags = ["--on", job.target.name]
    if pretended:
        flags += ["--simulate", pretended]
    return f"'gpulane gpus {shlex.join(flags)}' shows what is free. "


def _headline(job: StoredJob, reason: str | None) -> str:
    verbs = {
        "pending": "is waiting",
        "running": "is running",
        "cancelled": "was cancelled",
        "lost": "was lost",
    }
    counts = ", ".join(f"{count} {state}" for state, count in job.counts.items())
    tally = f" (tasks: {counts})" if job.size > 1 else ""
    cause = f": {reason.rstrip('.')}" if reason else ""
    return f"Job {job.id} {verbs.get(job.state, job.state)}{tally}{cause}."


def _about_the_end(
    context: Context, job: StoredJob, task: Task, whole: set[str]
) -> list[tuple[str, str | None]]:
    """What the task's exit code means: sentences, each with any advice. `whole` isn't cut."""
    if task.exit_code is None:
        return []
    who = capitalized(task_label(task, whole)) if job.size > 1 or task.params else "It"
    where = f" on {task.host}" if task.host else ""
    is_timed_out = task.exit_code == TIME_LIMIT and task.reason_code is ReasonCode.TIME_LIMIT
    if is_timed_out and (limit := (asked := context.store.run(job).job).time_s):
        if asked.grace_s:
            when = f"{time_text(asked.grace_s)} before its limit of {time_text(limit)}"
            fix = (
                f"'gpulane retry {job.id}' goes on in the same folder, "
                "and takes --time and --resume."
            )
            return [(f"{who} was told to stop{where}, {when}.", fix)]
        fix = "Raise --time, or save a checkpoint on SIGTERM and add --grace and --resume."
        return [(f"{who} ran{where} for all of its {time_text(limit)}.", fix)]
    cause = _signal_clause(task.exit_code)
    attempt = f" in attempt {task.attempt}" if task.attempt > 1 else ""
    told: list[tuple[str, str | None]] = [
        (f"{who} exited with code {task.exit_code}{where}{attempt}{cause}.", None)
    ]
    if task.exit_code in _EXIT_CODES:
        told.append(_EXIT_CODES[task.exit_code])
    if task.exit_code == _KILLED and task.peak_memory_mib is not None:
        most = context.store.run(job).job.memory_mib
        request = f", and had asked for {most:,} MiB" if most else ""
        held = f"held {task.peak_memory_mib:,} MiB of memory{request}"
        told.append((f"At the highest of its samples it {held}.", None))
    return told


def _signal_clause(code: int) -> str:
    if not 0 < code - 128 <= len(_SIGNALS):
        return ""
    return f", as a program does that is ended by SIG{_SIGNALS[code - 129]}"


def _about_the_rank(rank: FailedRank | None, task: Task) -> list[tuple[str, str | None]]:
    """Names the rank that failed first, unless the task's own host and exit code are its."""
    if not rank or (rank.host, rank.exit_code) == (task.host, task.exit_code):
        return []
    where = "" if rank.host == "localhost" else f" on {rank.host}"
    code = f"{rank.exit_code}{_signal_clause(rank.exit_code)}"
    told: list[tuple[str, str | None]] = [
        (f"Rank {rank.ranks}{where} failed first, with code {code}.", None)
    ]
    return [*told, _EXIT_CODES[rank.exit_code]] if rank.exit_code in _EXIT_CODES else told


def _about_the_log(failure: Failure) -> list[tuple[str, str | None]]:
    """What the log says of the task's end: sentences, each with any advice."""
    told: list[tuple[str, str | None]] = [(one.cause, one.fix) for one in failure.symptoms]
    if message := failure.message:
        is_cut = len(message) > _LONGEST_QUOTE
        quote = f"{message[:_LONGEST_QUOTE]}..." if is_cut else message
        told.append((f"The log says: {quote.strip()}", None))
    return told


def _failure_on(folder: JobFolder, task: Task, node: int | None) -> Failure:
    """What ended the task, by its logs or by those of one of its nodes."""
    _, output, errors = _last_words(folder, task, node)
    if node is not None:  # the scheduler says there that it killed the node's command
        errors += _last_words(folder, task, None)[2]
    return find_failure(output, errors, [*all_symptoms(), *PROGRAM_ERRORS])


def _only_follows(failure: Failure) -> bool:
    """Whether it is one that another process's failure brings about, as a lost peer is."""
    return bool(failure.symptoms) and all(one.is_consequence for one in failure.symptoms)


def _origin(folder: JobFolder, task: Task) -> tuple[int, Failure] | None:
    """A node with an error of its own, which may have exited after those that lost it."""
    for node in task.nodes:
        failure = _failure_on(folder, task, node.rank)
        if node.exit_code != 0 and failure.message and not _only_follows(failure):
            return node.rank, failure
    return None


def _last_words(folder: JobFolder, task: Task, node: int | None) -> tuple[str | None, str, str]:
    """The path of the log that says most, and the ends of the output and the errors."""
    out, err = (folder.node_log(task.index, task.attempt, stream, node) for stream in STREAMS)
    output, errors = _tail(out), _tail(err)
    return err if errors else out if output else None, output, errors


def _tail(path: str) -> str:
    if not os.path.exists(path) or not (size := os.path.getsize(path)):
        return ""
    with open(path, "rb") as file:
        file.seek(max(0, size - _TAIL_BYTES))
        return file.read().decode(errors="replace").rstrip("\n") + "\n"
