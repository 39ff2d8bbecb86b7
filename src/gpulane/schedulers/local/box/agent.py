"""The program on the box. Each call does there what the target `local` does, and then exits.

Usage: python -I -m gpulane.schedulers.local.box.agent ROOT METHOD [FILE]. The method's arguments
come as JSON, on the input or in FILE. Each method is safe to repeat, so a client whose connection
broke calls again. Any exit code but 0 has the client install this release afresh.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import closing, suppress
from typing import Any, get_type_hints

import msgspec

from gpulane.errors import BadInput, GpulaneError, Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.job.spans import Spans, united
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.schedulers.local.box.messages import (
    REFUSALS,
    AgentAnswer,
    JobNews,
    Order,
    encoded,
    name_of,
)
from gpulane.schedulers.local.connection import QueueFiles, connect_or_start, older_queue_replaced
from gpulane.schedulers.local.settings import LocalSettings
from gpulane.schedulers.local.target import LocalRequest, LocalTarget
from gpulane.store.attempts import AttemptRows
from gpulane.store.database import VERSION
from gpulane.store.folder import JobFolder
from gpulane.store.jobs import Store
from gpulane.store.stored import StoredJob, TargetEntry
from gpulane.targets.capacity import OverCapacity
from gpulane.targets.contract import Submission
from gpulane.targets.settings import read_settings


class _OnTheBox(LocalTarget):
    """The target `local`, for jobs whose client has chosen where they run."""

    workdir: str | None = None

    def workdir_of(self, run: Run) -> str | None:
        return self.workdir


class Agent:
    """The calls that a client can make. A job's row here is linked to its folder in the spool."""

    def __init__(self, state: str, notices: list[str]) -> None:
        with older_queue_replaced(state, VERSION):
            self._store = Store(state)
        self._notices = notices

    def hosts(self, entry: TargetEntry) -> list[Host]:
        return self._target(entry).hosts()

    def plan(self, order: Order) -> LocalRequest:
        _require_intact()  # a damaged part of the launcher would raise nothing
        target = self._target(order.entry)
        target.workdir = order.workdir
        return target.plan(self._submission(order))

    def accept(self, order: Order, request: LocalRequest) -> StoredJob:
        """Put a round in the queue, unless it is there already."""
        store, run = self._store, order.run
        self._forget_cleaned()
        with store.database.transaction():
            job = self.find(name_of(order.folder)) or self._add(order)
            if not job.is_accepted or job.round < run.round:
                receipt = self._target(order.entry).submit(self._submission(order), request)
                store.save_run(job, run)
                if run.round > job.round:
                    store.reopen(job, run)
                job.is_accepted, job.simulated = True, receipt.simulated
                job.handle = msgspec.to_builtins(receipt.handle)
                store.save(job)
        self._wake_queue()
        return job

    def news(self, revisions: dict[str, int]) -> dict[str, JobNews]:
        """What has become of these jobs since these revisions. One that is unknown is left out."""
        if any(job and not job.has_ended for job in map(self.find, revisions)):
            self._wake_queue()  # as after a restart of the machine
        found = {}
        for name, revision in revisions.items():
            if job := self.find(name):
                tasks = self._store.tasks_changed(job, revision)
                repeated = [task.index for task in tasks if task.attempt > 1]
                earlier = AttemptRows(self._store.database, job.id).earlier(repeated)
                found[name] = JobNews(job, tasks, earlier)
        return found

    def find(self, name: str) -> StoredJob | None:
        try:
            return self._store.find(name)
        except BadInput:
            return None

    def cancel(self, name: str) -> None:
        if job := self.find(name):
            with self._store.editing(job.id) as job:
                job.is_cancelled |= not job.has_ended
            self._wake_queue()

    def cancel_tasks(self, name: str, round: int, tasks: Spans) -> None:
        if job := self.find(name):
            with self._store.editing(job.id) as job:
                job.cancelled_tasks[round] = united([*job.cancelled_tasks.get(round, []), *tasks])
            self._wake_queue()

    def explain(self, name: str) -> list[str]:
        job = self.find(name)
        return self._target(job.target).explain(job) if job else []

    def shell(self, order: Order, request: LocalRequest) -> None:
        """Run a shell on this terminal, and exit with its code."""
        store, target = self._store, self._target(order.entry)
        target.on_notice = lambda message: print(f"gpulane: {message}", file=sys.stderr)
        signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))
        with store.database.transaction():
            job = self._add(order)
            store.save_run(job, order.run)
        try:
            code = target.shell(job, self._submission(order), request)
        except KeyboardInterrupt:
            code = 128 + signal.SIGINT
        except GpulaneError as error:
            target.on_notice(str(error))
            code = 125
        finally:
            if (job := store.find(job.id)).is_accepted:
                self.cancel(name_of(order.folder))
                with closing(target.changes([job])) as changes:
                    while not store.find(job.id).has_ended:
                        next(changes)
            self._forget(job)
        sys.exit(code)

    def take_over(self) -> None:
        """Have this release's queue follow that of another. Running tasks carry on."""
        if self._target(TargetEntry(name="local", scheduler="local")).stop_queue():
            self._wake_queue()

    def _target(self, entry: TargetEntry) -> _OnTheBox:
        target = _OnTheBox(entry, read_settings(LocalSettings, entry.options), self._store)
        target.on_notice = self._notices.append
        return target

    def _wake_queue(self) -> None:
        connect_or_start(QueueFiles(self._store.path)).close()

    def _submission(self, order: Order) -> Submission:
        after = tuple(filter(None, map(self.find, order.after)))
        folder = JobFolder(order.folder)
        return Submission(run=order.run, folder=folder, after=after, force=order.force)

    def _add(self, order: Order) -> StoredJob:
        """Give a new job its row, and the link by which the queue finds its folder."""
        run, after = order.run, self._submission(order).after
        if run.round > 1 or len(after) < len(order.after):
            lost = "this job" if run.round > 1 else "a job that this one follows"
            raise Refused(f"{order.entry.name} no longer knows {lost}", fix="Submit it anew.")
        job = StoredJob(
            token=run.token,
            name=name_of(order.folder),
            target=order.entry,
            submitted=time.time(),
            size=run.job.tasks,
            after=tuple(other.id for other in after),
        )
        job = self._store.add(job)
        link = self._store.folder(job).path
        os.makedirs(os.path.dirname(link), exist_ok=True)
        with suppress(FileExistsError):  # from a call that was cut short
            os.symlink(order.folder, link)
        return job

    def _forget_cleaned(self) -> None:
        """Drop the ended jobs whose folders are gone, so that `clean` needs no call."""
        with suppress(FileNotFoundError), os.scandir(f"{self._store.path}/jobs") as links:
            for link in [link for link in links if not os.path.exists(link)]:
                job = self._store.get(link.name.partition("-")[0])
                if job and job.has_ended and link.name.endswith(job.token):
                    self._forget(job)

    def _forget(self, job: StoredJob) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._store.folder(job).path)
        self._store.remove(job)


def _require_intact() -> None:
    from gpulane.schedulers.local.box.release import release_name

    if not os.path.basename(sys.prefix).startswith(release_name()):
        sys.exit(f"the files in {sys.prefix} are damaged")


def _called(agent: Agent, method: str, given: bytes) -> Any:
    """Call a method, with its arguments read as the types that it declares."""
    function = getattr(agent, method)
    kinds = [kind for name, kind in get_type_hints(function).items() if name != "return"]
    arguments = msgspec.json.decode(given, type=list[msgspec.Raw])
    return function(
        *(
            msgspec.json.decode(each, type=kind, dec_hook=Starts.decoded)
            for each, kind in zip(arguments, kinds, strict=True)
        )
    )


def main(root: str, method: str, *file: str) -> None:
    with suppress(OSError):
        os.utime(sys.prefix)  # the installer keeps the releases that were used last
    notices: list[str] = []
    with open(file[0] if file else 0, "rb") as source:
        given = source.read()
    try:
        result = _called(Agent(os.path.join(root, "state"), notices), method, given)
        answer = AgentAnswer(result=msgspec.Raw(encoded(result)), notices=notices)
    except (GpulaneError, OSError) as failure:
        _require_intact()
        error = failure if isinstance(failure, GpulaneError) else Unreachable(str(failure))
        if file:
            sys.exit(f"gpulane: {error}")
        kind = next((name for name, each in REFUSALS.items() if isinstance(error, each)), "")
        answer = AgentAnswer(
            error=(kind, error.message, error.where, error.fix),
            by_key=dict(error.by_key) if isinstance(error, OverCapacity) else {},
        )
    sys.stdout.buffer.write(encoded(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
