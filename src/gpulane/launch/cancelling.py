"""The list of a round's cancelled tasks, which sh/cancel.sh reads on the node."""

from __future__ import annotations

from shlex import quote

from gpulane.errors import Refused
from gpulane.job.spans import Spans


def list_text(tasks: Spans) -> str:
    return "".join(f"{first} {end}\n" for first, end in tasks)


def adding(tasks: Spans, round: int, folder: str = ".") -> str:
    """A script that adds these tasks to the list in a job's folder."""
    return f"printf %s {quote(list_text(tasks))} >>{quote(f'{folder}/.cancelled.{round}')}"


def reads_list(launcher: bytes) -> bool:
    """Whether this launcher does. That of release 0.1 doesn't."""
    return b"\ngpulane_cancel_list=" in launcher


def refusal(job: str, cause: str, instead: str = "") -> Refused:
    """The error for tasks that can't be cancelled without others."""
    return Refused(
        f"these tasks of job {job} can't be cancelled alone: {cause}",
        fix=f"{instead}'gpulane cancel {job}' ends the whole job, and 'gpulane retry {job} "
        "--task N' then starts the tasks that you want.",
    )
