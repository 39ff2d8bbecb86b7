"""`gpulane show`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator

from gpulane.cli.arguments import add_json, add_target
from gpulane.cli.job_flags import add_job_flags, job_keys
from gpulane.cli.output import client_for, is_terminal, print_json, say, warn
from gpulane.client.checkout import Checkout
from gpulane.client.plain_text import printable
from gpulane.client.reports import Shown
from gpulane.errors import BadInput
from gpulane.job.schema import job_schema

_DIFF_LINES_SHOWN = 100
_LONGEST_LINE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    parser.usage = "%(prog)s [FILE | ID] [options] [-- COMMAND...]"
    add_target(parser)
    add_json(parser)
    parser.add_argument(
        "--job", metavar="ID", help="Show this job, even if a file has the same name"
    )
    parser.add_argument(
        "--diff", action="store_true", help="Print only a job's uncommitted changes, for git apply"
    )
    parser.add_argument(
        "--round",
        type=int,
        metavar="N",
        help="With --diff: a retry's changes. The first retry is 2",
    )
    parser.add_argument(
        "--schema", action="store_true", help="Print the job file's JSON Schema instead"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.schema:
        print_json(job_schema())
        return
    client, named = client_for(arguments), arguments.file
    arguments.file = None  # it may be no file
    keys, job = job_keys(arguments), arguments.job or named
    if arguments.job and (named or keys):
        raise BadInput("--job takes no file and no flag that changes the job")
    if arguments.round is not None and not arguments.diff:
        raise BadInput("--round needs --diff")
    if arguments.diff:
        if not job or keys or arguments.json:
            raise BadInput("--diff takes a job, and nothing else", fix="gpulane show last --diff")
        _print_diff(client.diff(job, round=1 if arguments.round is None else arguments.round))
        return
    shown = client.submitted(job) if arguments.job else client.show(named, on=arguments.on, **keys)
    if arguments.json:
        print_json(shown)
    elif shown.id:
        _print_job(shown)
    else:
        warn(shown.warnings)
        print(f"# Read as a {shown.format} file: {_tasks(shown)}")
        print(printable(shown.text, keep="\n\t"), end="")


def _tasks(shown: Shown) -> str:
    return f"{shown.job.tasks:,} tasks" if shown.job.tasks > 1 else "1 task"


def _print_diff(diff: bytes) -> None:
    if not diff:
        say("there were no uncommitted changes")
    elif is_terminal(sys.stdout):
        print(printable(diff.decode(errors="replace"), keep="\n\t"), end="")
    else:
        sys.stdout.buffer.write(diff)


def _print_job(shown: Shown) -> None:
    """Print a file that can be submitted again. Comments come last, since #! must be first."""
    text = shown.text if shown.text.endswith("\n") else f"{shown.text}\n"
    if is_terminal(sys.stdout):
        print(printable(text, keep="\n\t"), end="")
    else:
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    comments = "".join(
        f"# {printable(line, keep=chr(9))}".rstrip() + "\n" for line in _about(shown)
    )
    is_json = text.lstrip().startswith("{")  # which has no comments
    print(f"\n{comments}", end="", file=sys.stderr if is_json else sys.stdout)


def _about(shown: Shown) -> Iterator[str]:
    yield f"Job {shown.id} as it was submitted to {shown.target}: {_tasks(shown)}"
    yield f"Folder: {shown.folder}"
    if shown.keys:
        yield f"Flags gave it these keys too: {json.dumps(shown.keys, ensure_ascii=False)}"
    if not shown.git:
        return
    yield from _about_checkout(shown.git, shown)
    for retry in shown.git.retries:
        advice = f"; 'gpulane show {shown.id} --diff --round {retry.round}' prints those"
        yield f"Retry {retry.round - 1} ran at {retry.summary}{advice if retry.changed else ''}"
    lines = (shown.diff or "").split("\n")[:-1]
    if lines:
        yield f"Uncommitted changes, which 'gpulane show {shown.id} --diff' prints for git apply:"
    for line in lines[:_DIFF_LINES_SHOWN]:
        yield f"| {line[:_LONGEST_LINE]}".rstrip("\\")  # some formats would join the next line
    if more := len(lines[_DIFF_LINES_SHOWN:]):
        yield f"| ... and {more:,} more lines"


def _about_checkout(git: Checkout, shown: Shown) -> Iterator[str]:
    if git.root != os.path.normpath(shown.folder or ""):
        yield f"Repository: {git.root}"
    summary = git.summary
    yield f"Commit: {summary.replace(git.commit[:12], git.commit, 1) if git.commit else summary}"
    for path, commit in git.submodules.items():
        yield f"Submodule {path}: {commit}"
    if git.untracked:
        yield f"Untracked, and so not recorded: {', '.join(git.untracked)}"
    if git.left_out:
        yield f"Too large for the diff: {', '.join(git.left_out)}"
