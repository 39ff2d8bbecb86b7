"""What passes between a client and its agent. Both are one release, so none of it has a version."""

from __future__ import annotations

import os

import msgspec
from msgspec import Struct

from gpulane.errors import BadInput, Refused
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.store.stored import StoredJob, TargetEntry
from gpulane.targets.capacity import OverCapacity

SHELL_ORDER = "shell.json"  # in the job's folder, since the terminal is the agent's input


class Order(Struct, frozen=True, kw_only=True):
    """One round of a job, as the box will see it."""

    entry: TargetEntry  # with the settings that the queue reads
    run: Run
    folder: str
    workdir: str | None  # None gives each task a folder of its own
    after: tuple[str, ...]  # the `name_of` each unfinished job that it follows
    force: bool


class JobNews(Struct, frozen=True):
    """A job as the box's store has it, with the tasks that have changed since some revision."""

    job: StoredJob
    tasks: list[Task]
    earlier: list[Task]


# The kinds of error that the client raises as they are, the narrowest first.
REFUSALS = {kind.__name__: kind for kind in (OverCapacity, Refused, BadInput)}


class AgentAnswer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of a call, or else the parts of its error."""

    result: msgspec.Raw = msgspec.Raw(b"null")
    error: tuple[str, str, str | None, str | None] | None = None  # kind, message, where and fix
    by_key: dict[str, str] = {}  # of an OverCapacity
    notices: list[str] = []


def name_of(folder: str) -> str:
    """A job's name in the box's store, where its id is another: that of its folder."""
    return os.path.basename(folder)


def encoded(message: object) -> bytes:
    return msgspec.json.encode(message, enc_hook=Starts.encoded)
