"""The client: everything that the commands and the console do to jobs, targets and GPUs.

Modules that only some methods need are imported there, which keeps `gpulane run` quick.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from itertools import islice
from math import inf
from typing import IO, TYPE_CHECKING, overload

from msgspec.structs import replace

from gpulane.client import submissions, target_name
from gpulane.client.context import Context, On, Resources, info_of, print_notice
from gpulane.client.describing import JobFile, describe
from gpulane.client.logs import LogCursor
from gpulane.client.monitor import Monitor, poll_or_raise, poll_targets, request_cancel
from gpulane.client.reports import (
    DryRun,
    Explanation,
    JobStatus,
    LogChunk,
    Shown,
    TargetInfo,
    TaskFile,
    TimedOut,
    shown,
    status_of,
)
from gpulane.client.targets_file import NamedTarget
from gpulane.config.value import Value
from gpulane.errors import BadInput, Refused, StoreError, did_you_mean
from gpulane.gpu.card import Host
from gpulane.job.description import Description, checked, with_defaults
from gpulane.job.model import Job
from gpulane.job.spans import Spans, TaskChoice, chosen
from gpulane.job.task import STATES, State, Task
from gpulane.job.units import seconds_of
from gpulane.store.folder import STREAMS, Stream
from gpulane.store.home import Home
from gpulane.store.jobs import Store
from gpulane.store.params import reported
from gpulane.store.stored import StoredJob, TargetEntry
from gpulane.targets.contract import AnyTarget, SiteAdvice

if TYPE_CHECKING:
    from gpulane.client.editable import EditableJob
    from gpulane.client.forwarding import Forwarding
    from gpulane.client.results.rows import TaskResult
    from gpulane.client.usage.gathering import Moment
    from gpulane.client.usage.report import UsageReport
    from gpulane.cluster.survey import SiteSurvey
    from gpulane.schedulers.kubernetes.deployments.api import Deployments
    from gpulane.schedulers.local.target import LocalTarget

JobId = str | int  # or a job's name, or "last"
Source = JobFile | Description  # gpulane's own checks describe their jobs without a file
_CANCEL_PATIENCE_S = 60
_LAST_ID = 2**62
_TASKS_AT_ONCE = 2000


class Client:
    """Submits, follows and manages jobs. Any method may be called from any thread.

    `home` and `simulate` stand for GPULANE_HOME and GPULANE_SIMULATE. `on_notice` gets warnings,
    which otherwise go to standard error. `on_transfer` gets a label, the bytes done and in all.
    During a wait, both may be called from the client's own threads.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        simulate: str | None = None,
        on_notice: Callable[[str], None] | None = None,
        on_transfer: Callable[[str, int, int], None] | None = None,
    ) -> None:
        callbacks = on_notice or print_notice, on_transfer or (lambda *_: None)
        self._new_resources = partial(Resources, Home.find(home), simulate, *callbacks)
        self._monitors: dict[int, Monitor] = {}  # by process id
        self._deployments: list[Callable[[], Deployments | None]] = []  # weak references

    @property
    def _monitor(self) -> Monitor:
        """This process's own. After a fork, the parent's has lost its threads and may be locked."""
        pid = os.getpid()
        if pid not in self._monitors:
            self._monitors.setdefault(pid, Monitor(self._new_resources()))
        return self._monitors[pid]

    @property
    def _resources(self) -> Resources:
        return self._monitor.resources

    def close(self) -> None:
        """End the client's threads, and close the store and the connections. Jobs go on.

        Waits in other threads raise ClientClosed, as do later calls. Other calls may finish.
        """
        self._resources.close()
        self._monitor.close()
        for reference in self._deployments.copy():
            if deployments := reference():
                deployments.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def notify(self, message: str) -> None:
        """Pass a message to `on_notice`, as the client's own warnings are."""
        self._resources.notify(message)

    # Starting jobs.

    def show(self, file: Source | int = None, *, on: On = None, **keys: object) -> Shown:
        """The job as gpulane reads it. Here and below, `keys` override the file's keys.

        A number, or text that names no file, stands for a job, as in `submitted`.
        """
        if isinstance(file, int) or (isinstance(file, str) and not _is_a_file(file)):
            with self._resources.context() as context:
                job = _job_to_show(context, str(file), keys)
            return self.submitted(job)
        with self._resources.context() as context:
            described = _describe(context, file, keys, on, runs=False)
        return shown(checked(described, needs_command=described.format == "gpulane"))

    def dry_run(
        self, file: Source = None, *, on: On = None, force: bool = False, **keys: object
    ) -> DryRun:
        """The request that `submit` would send."""
        with self._resources.context() as context:
            described = _describe(context, file, keys, on)
            return submissions.dry_run(submissions.prepare(context, described, on, force=force))

    def submit(
        self, file: Source = None, *, on: On = None, force: bool = False, **keys: object
    ) -> str:
        """Submit a job and give its id. `force` submits what no host can meet today."""
        with self._resources.context() as context:
            described = _describe(context, file, keys, on)
            prepared = submissions.prepare(context, described, on, force=force)
            return submissions.submit(context, prepared).id

    def run(
        self, file: Source = None, *, on: On = None, force: bool = False, **keys: object
    ) -> JobStatus:
        """Submit a job and wait for it. KeyboardInterrupt cancels it."""
        job = self.submit(file, on=on, force=force, **keys)
        try:
            with self._own_ports(job):
                return self.wait(job)
        except KeyboardInterrupt:
            self.cancel(job)
            raise

    def shell(
        self, file: Source = None, *, on: On = None, force: bool = False, **keys: object
    ) -> int:
        """Run a shell, or the job's command, on this terminal with GPUs. Gives its exit code."""
        with self._resources.context() as context:
            described = _describe(context, file, keys, on)
            return submissions.shell(context, self._monitor, described, on, force)

    def retry(
        self, job: JobId, *, tasks: TaskChoice | None = None, force: bool = False, **keys: object
    ) -> JobStatus:
        """Run again, under the same id, the tasks that didn't succeed. `keys` are resources.

        `tasks` names the only ones to take, as 3, [3, 5] or "3,5-7". The others may still run.
        """
        spans = None if tasks is None else chosen(tasks)
        with self._resources.context() as context:
            stored = _current(context, job)
            return status_of(submissions.retry(context, stored, keys, force=force, tasks=spans))

    def rerun(self, job: JobId, *, on: On = None, force: bool = False, **keys: object) -> str:
        """Submit the job anew with today's files, by default to its target. Gives the new id."""
        with self._resources.context() as context:
            prepared = submissions.prepare_rerun(context, _known(context, job), on, keys, force)
            return submissions.submit(context, prepared).id

    def dry_rerun(
        self, job: JobId, *, on: On = None, force: bool = False, **keys: object
    ) -> DryRun:
        """The request that `rerun` would send."""
        with self._resources.context() as context:
            stored = _known(context, job)
            return submissions.dry_run(submissions.prepare_rerun(context, stored, on, keys, force))

    def editable(self, job: JobId) -> EditableJob:
        """The file, keys and target with which `submit` makes the job anew, as `rerun` does."""
        from gpulane.client.editable import editable

        with self._resources.context() as context:
            return editable(context, _known(context, job))

    # Looking at jobs. Without `refresh`, a job is taken as last known.

    def status(self, job: JobId, *, tasks: bool | int = True, refresh: bool = True) -> JobStatus:
        """The job as it is now. If its target doesn't answer, it is as last known, and `stale`.

        `tasks` may be a number: so many are listed, running and failed ones chosen first.
        """
        with self._resources.context() as context:
            if not refresh:
                return status_of(_known(context, job), context.store, tasks)
            stored = _recovered(context, job)
            stale = _poll_with_notices(context, [stored])
            return status_of(context.store.find(stored.id), context.store, tasks, stale=bool(stale))

    def jobs(self, limit: int | None = None) -> list[JobStatus]:
        """The newest jobs and all that are active, oldest first and without their tasks."""
        with self._resources.context() as context:
            store = context.store
            submissions.recover_abandoned(context, store.newest(limit))
            stale = _poll_with_notices(context, store.active())
            return [status_of(job, stale=job.id in stale) for job in store.newest(limit)]

    def refresh(self, on: str | None = None) -> None:
        """Ask one target about all its active jobs, in one query, and store the answer.

        It also asks whether the submissions that got no answer have arrived.
        """
        name = target_name(on)
        with self._resources.context() as context:
            errors = submissions.recover_abandoned(context, [], lambda job: job.target.name == name)
            if not (jobs := _active_on(context, name)):
                context.named(name)  # refuses a misspelt name; jobs outlive their target's entry
            poll_or_raise(context, jobs)
            if errors:
                raise errors[0]

    def find_jobs(
        self,
        *,
        state: str | None = None,
        target: str | None = None,
        name: str | None = None,
        start: JobId | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> list[JobStatus]:
        """Jobs as last known and without their tasks, newest first unless `reverse` is given.

        `name` is any part of a job's name. `start` is the id to begin at.
        """
        if reverse:
            ids = range(1 if start is None else int(start), _LAST_ID)
        else:
            ids = range(_LAST_ID if start is None else int(start), 0, -1)
        with self._resources.context() as context:
            found = context.store.matching(
                state=state or "",
                target=target or "",
                name=name or "",
                ids=ids,
                limit=_LAST_ID if limit is None else limit,
            )
        return [status_of(job) for job in found]

    def tasks(
        self,
        job: JobId,
        *,
        state: State | None = None,
        start: int | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Iterator[Task]:
        """The job's tasks as last known, read bit by bit so that many take no memory.

        They come by index, upwards unless `reverse` is given. `start` is the index to begin at.
        """
        if state not in (None, *STATES):
            raise BadInput(f"unknown state '{state}'", fix=did_you_mean(str(state), [*STATES]))
        with self._resources.context() as context:
            store, stored = context.store, _known(context, job)
        if reverse:
            last = stored.size - 1
            indices = range(last if start is None else min(start, last), -1, -1)
        else:
            indices = range(max(start or 0, 0), stored.size)
        found = _tasks_among(store, stored, indices, state, stored.size if limit is None else limit)
        return reported(store, stored, found)

    def latest_tasks(self, job: JobId, limit: int) -> list[Task]:
        """The tasks that changed last and those that are running, up to `limit` of each."""
        with self._resources.context() as context:
            store, stored = context.store, _known(context, job)
            tasks = (*store.latest_tasks(stored, limit), *store.tasks_in(stored, "running", limit))
            return list(reported(store, stored, {task.index: task for task in tasks}.values()))

    def definition(self, job: JobId, *, task: int | None = None, attempt: int | None = None) -> Job:
        """What the job asks for. A retry may change that, so it can be had for one `task`.

        That is for the task's latest attempt, unless `attempt` names another.
        """
        with self._resources.context() as context:
            store, stored = context.store, _known(context, job)
            if task is None:
                return store.run(stored).job
            stored.check_task(task)
            return store.run_with(stored, task, attempt or store.task(stored, task).attempt).job

    def followed(self, job: JobId) -> list[str]:
        """The ids of the jobs in its `after`, also of those that had ended at its submission."""
        from gpulane.client.submitted import followed

        with self._resources.context() as context:
            return followed(context, _known(context, job))

    def submitted(self, job: JobId) -> Shown:
        """The job as it was given, with the git commit and the changes that it came from."""
        from gpulane.client.submitted import as_submitted

        with self._resources.context() as context:
            return as_submitted(context, _known(context, job))

    def script(self, job: JobId) -> str | None:
        """The text of the job's native file, without what gpulane put around it. Else None."""
        from gpulane.client.submitted import own_script

        with self._resources.context() as context:
            return own_script(context, _known(context, job))

    def diff(self, job: JobId, *, round: int = 1) -> bytes:
        """The uncommitted changes that the job came from, for `git apply`. A retry is round 2."""
        from gpulane.client.submitted import diff_of

        with self._resources.context() as context:
            return diff_of(context, _known(context, job), round)

    def results(
        self,
        job: JobId,
        *,
        file: str | os.PathLike[str] | None = None,
        sort: str | None = None,
        descending: bool = False,
        refresh: bool = True,
    ) -> list[TaskResult]:
        """Each task's values and the metrics in its `file`, which by default is the obvious one.

        `sort` names a metric or a value. With a minus before it, the largest comes first.
        """
        from gpulane.client.results.rows import ranked, results

        with self._resources.context() as context:
            stored = _recovered(context, job) if refresh else _known(context, job)
            _poll_with_notices(context, [stored] if refresh else [])
            pattern = None if file is None else os.fspath(file)
            rows = results(context, context.store.find(stored.id), pattern)
        return ranked(rows, sort or "task", descending=descending)

    def why(self, job: JobId, *, refresh: bool = True) -> Explanation:
        """Why the job waits or failed, and what would change that."""
        from gpulane.client.why import explain

        with self._resources.context() as context:
            return explain(context, _current(context, job) if refresh else _known(context, job))

    # Waiting and cancelling.

    @overload
    def wait(  # type: ignore[overload-overlap]  # a str is an iterable too
        self,
        job: JobId,
        *,
        timeout: float | str | None = None,
        first: bool = False,
        tasks: bool | int = True,
        on_status: Callable[[JobStatus], None] | None = None,
        on_output: Callable[[LogChunk], None] | None = None,
    ) -> JobStatus: ...

    @overload
    def wait(
        self,
        job: Iterable[JobId],
        *,
        timeout: float | str | None = None,
        first: bool = False,
        tasks: bool | int = True,
        on_status: Callable[[JobStatus], None] | None = None,
        on_output: Callable[[LogChunk], None] | None = None,
    ) -> list[JobStatus]: ...

    def wait(
        self,
        job: JobId | Iterable[JobId],
        *,
        timeout: float | str | None = None,
        first: bool = False,
        tasks: bool | int = True,
        on_status: Callable[[JobStatus], None] | None = None,
        on_output: Callable[[LogChunk], None] | None = None,
    ) -> JobStatus | list[JobStatus]:
        """Wait for the job's end, and bring its outputs back unless that has been done.

        Given several jobs, it waits for all, or with `first` for any, and gives those that have
        ended. After `timeout` it raises TimedOut, and the jobs go on. The callbacks are called in
        this thread, and `on_status` hears of a job's end once its outputs are here.
        """
        deadline = inf if timeout is None else time.monotonic() + seconds_of(timeout)
        given = job if isinstance(job, Iterable) and not isinstance(job, str) else [job]
        with self._resources.context() as context:
            store = context.store
            wanted = [_recovered(context, each, alone=True) for each in given]
        latest = {each.id: each for each in wanted}
        logs = {each.id: LogCursor(store.folder(each), each) for each in wanted if on_output}
        with closing(self._monitor.watch(wanted, logs=logs, deadline=deadline)) as steps:
            for news in steps:
                for stored in news:
                    latest[stored.id] = stored
                    if on_output:
                        for chunk in logs[stored.id].read_new():
                            on_output(chunk)
                    if stored.has_ended:
                        self._deliver(store, stored, deadline)
                    if on_status:
                        on_status(status_of(stored))
                if first and any(stored.has_ended for stored in news):
                    break
        statuses = [status_of(latest[each.id], store, tasks) for each in wanted]
        ended = [status for status in statuses if status.has_ended]
        if len(ended) < len(statuses) and not (first and ended):
            raise TimedOut(statuses)
        return ended if given is job else ended[0]

    def cancel(
        self, *jobs: JobId, tasks: TaskChoice | None = None, wait: bool = True
    ) -> list[JobStatus]:
        """Cancel the jobs, and with `wait` give their tasks up to a minute to end.

        `tasks` names those of one job to cancel alone, as 3, [3, 5] or "3,5-7". Its status then
        lists these.
        """
        if tasks is not None:
            if len(jobs) != 1:
                raise BadInput("tasks can be named for one job only")
            return [self._cancel_tasks(jobs[0], chosen(tasks), wait)]
        with self._resources.context() as context:
            store = context.store
            known = [(_recovered if wait else _known)(context, job) for job in jobs]
            if wait:
                poll_or_raise(context, known)
            # Newest first, or a job would start on the GPUs that an older one has just left.
            newest_first = sorted(known, key=lambda stored: -int(stored.id))
            asked = [request_cancel(context, stored) for stored in newest_first]
        if wait:
            for _ in self._monitor.watch(asked, deadline=time.monotonic() + _CANCEL_PATIENCE_S):
                pass
        return [status_of(store.find(stored.id)) for stored in known]

    def _cancel_tasks(self, job: JobId, tasks: Spans, wait: bool) -> JobStatus:
        from gpulane.client import single_tasks

        with self._resources.context() as context:
            store, stored = context.store, _current(context, job)
            single_tasks.cancel(context, stored, tasks)
        if wait:
            deadline = time.monotonic() + _CANCEL_PATIENCE_S
            single_tasks.await_ends(self._monitor, store, store.find(stored.id), tasks, deadline)
        stored = store.find(stored.id)
        named = store.with_attempts(stored, single_tasks.named(store, stored, tasks))
        return replace(status_of(stored), tasks=tuple(named))

    # Into a running job.

    def exec(
        self,
        job: JobId,
        command: str | Sequence[str] = (),
        *,
        task: int | None = None,
        node: int = 0,
        input: bytes | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
    ) -> int:
        """Run a command beside a running task, as the task's own was run. Gives its exit code.

        A string is shell, and no command is a shell. It has this process's streams, but for those
        that are given. KeyboardInterrupt ends only the command.
        """
        from gpulane.client.beside import execute
        from gpulane.client.visit import check_way_in, running_task

        with self._resources.context() as context:
            check_way_in(context, _known(context, job), "exec", task, node)
            stored = _current(context, job)
            running = running_task(context, stored, task)
            return execute(
                context, stored, running, node, command, input=input, stdout=stdout, stderr=stderr
            )

    def forward(
        self, job: JobId, *ports: int | str, task: int | None = None, node: int = 0
    ) -> Forwarding:
        """Bring a task's ports to 127.0.0.1, in the background and once it runs.

        Each is PORT or "LOCAL:PORT". With none, it takes the job's `ports`.
        """
        from gpulane.client.forwarding import start

        with self._resources.context() as context:
            return start(context, self._resources, _known(context, job), ports, task, node)

    def _own_ports(self, job: JobId) -> AbstractContextManager[object]:
        """For `run`: forwards the job's `ports`, which in an array are those of its first task."""
        with self._resources.context() as context:
            stored = _known(context, job)
            if not (ports := context.store.run(stored).job.ports):
                return nullcontext()
        from gpulane.client.forwarding import Forwarding

        return Forwarding(self._resources, stored, dict.fromkeys(ports), 0, 0, is_aside=True)

    # Logs and files.

    def logs(
        self,
        job: JobId,
        *,
        task: int | None = None,
        node: int | None = None,
        follow: bool = False,
        refresh: bool = True,
    ) -> Iterator[LogChunk]:
        """What the tasks have written, in every attempt. With `follow`, until they end."""
        with self._resources.context() as context:
            stored = _current(context, job) if refresh else _known(context, job)
            cursor = LogCursor(context.store.folder(stored), stored, task, node)
            if not follow:
                yield from cursor.read_all(context, stored)
                return
        with closing(self._monitor.watch([stored], logs={stored.id: cursor})) as steps:
            for _ in steps:
                yield from cursor.read_new()
                if cursor.has_read_all:
                    return

    def log_file(
        self,
        job: JobId,
        *,
        task: int = 0,
        attempt: int | None = None,
        stream: Stream = "out",
        node: int | None = None,
        pull: bool = True,
    ) -> str:
        """The path of one log on this machine, by default the latest attempt's.

        With `pull`, all of the task's logs are first copied from the target. The file is absent
        until the attempt has begun. Of a task on several nodes, each `node` has its own logs.
        """
        if stream not in STREAMS:
            raise BadInput("a task's logs are 'out' and 'err'")
        with self._resources.context() as context:
            stored = _known(context, job)
            stored.check_task(task)
            if node is not None:
                stored.check_node(node)
            known = context.store.task(stored, task)
            if pull and (known.state != "pending" or known.attempt > 1):
                context.target(stored.target).pull_logs(stored, [known])
            folder = context.store.folder(stored)
            return folder.node_log(task, attempt or known.attempt, stream, node)

    def files(self, job: JobId, *, task: int | None = None, refresh: bool = True) -> list[TaskFile]:
        """What the tasks have written so far, and where it is."""
        from gpulane.client.written import files

        with self._resources.context() as context:
            return files(context, _current(context, job) if refresh else _known(context, job), task)

    def read_file(self, job: JobId, path: str, *, task: int | None = 0) -> Iterator[bytes]:
        """The content of one of the `files`, in pieces. Nothing is saved here."""
        from gpulane.client.written import content_of, locate

        with self._resources.context() as context:
            yield from content_of(*locate(context, _known(context, job), task, path))

    def fetch(
        self,
        job: JobId,
        to: str | os.PathLike[str] | None = None,
        *,
        patterns: str | Sequence[str] = (),
        all: bool = False,
        task: int | None = None,
        merge: bool = False,
    ) -> list[str]:
        """Bring back the outputs, or what `patterns` match, or `all`. Gives the files' paths.

        With `merge`, the files of an array's tasks go into one folder.
        """
        from gpulane.client.outputs import fetch

        with self._resources.context() as context:
            return fetch(
                context,
                _current(context, job),
                os.fspath(to or ""),
                patterns=[patterns] if isinstance(patterns, str) else patterns,
                everything=all,
                only=task,
                merge=merge,
            )

    def clean(
        self,
        *jobs: JobId,
        older_than: float | str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> list[str]:
        """Forget these ended jobs, or all, with their logs. Gives the ids of those removed.

        A job that holds the only copy of a file stays, unless `force` is given.
        """
        from gpulane.client.cleanup import clean

        if not jobs:
            self.jobs(limit=0)
        with self._resources.context() as context:
            ids = [_recovered(context, job).id for job in jobs]
            active = context.store.active() if ids else []
            involved = [job for job in active if {job.id, *job.after, *job.takes_from} & {*ids}]
            _poll_with_notices(context, involved)
            named = [context.store.find(id) for id in ids]
            return clean(context, named, older_than, force=force, dry_run=dry_run)

    def forget(self, job: JobId) -> None:
        """Delete one job that is known to have ended, with all its files, and nothing else."""
        from gpulane.client.cleanup import forget

        with self._resources.context() as context:
            forget(context, _known(context, job))

    # Targets.

    def target(self, on: On = None) -> TargetInfo:
        """The target of this name, or the default one."""
        with self._resources.context() as context:
            return info_of(context.named(on))

    def targets(self) -> list[TargetInfo]:
        """The schedulers found on this host, and the named targets."""
        with self._resources.context() as context:
            return [info_of(named, context.as_used(named)) for named in context.all_named()]

    def shared_folder(self, on: On = None) -> str | None:
        """A folder here that the target's tasks see at the same path. None if they see none."""
        with self._resources.context() as context:
            shares_files = context.target(context.named(on).entry).shares_files
            return context.store.path if shares_files else None

    def gpus(self, on: On = None, *, refresh: bool = True, holders: bool = True) -> list[Host]:
        """The target's hosts with their GPUs, and who holds them.

        With `holders=False` they are named only where that costs the scheduler no further query.
        """
        with self._resources.context() as context:
            named = context.named(on)
            if refresh:
                poll_targets(context, _active_on(context, named.entry.name))
            target = _with_its_defaults(context, named)
            return target.hosts_with_holders() if holders else target.hosts()

    def usage(
        self,
        on: On = None,
        *,
        since: Moment = "30d",
        until: Moment | None = None,
        by: str = "user",
        own: bool = False,
    ) -> UsageReport:
        """GPU hours by "user", "name", "model", "target" or "day", over every attempt.

        Without `on`, it covers the default target and all on which your jobs ran. `since` and
        `until` are dates, or how long ago. `own` reads only the job store, and no accounts.
        """
        return self.usage_reports(on, since=since, until=until, by=[by], own=own)[by]

    def usage_reports(
        self,
        on: On = None,
        *,
        by: Sequence[str],
        since: Moment = "30d",
        until: Moment | None = None,
        own: bool = False,
    ) -> dict[str, UsageReport]:
        """As `usage`, for each of several groupings, from one reading of the accounts."""
        from gpulane.client.usage.gathering import gather

        with self._resources.context() as context:
            return gather(context, on, since, until, by, own=own)

    def _survey(self, on: On, look: Callable[[list[Host], AnyTarget], SiteSurvey]) -> SiteSurvey:
        """Call `look` with the target's hosts and the target itself, for a cluster's draft."""
        with self._resources.context() as context:
            target = _with_its_defaults(context, context.named(on))
            try:
                hosts = target.hosts()
            except Refused:  # a site may hide its hosts, and still show its configuration
                if (survey := look([], target)).hosts:
                    return survey
                raise
            return look(hosts, target)

    def deployments(self, on: str | None = None, namespace: str | None = None) -> Deployments:
        """The long-running services of a Kubernetes target, in its namespace or this one."""
        import weakref

        from gpulane.schedulers.kubernetes.deployments.api import deployments_on

        with self._resources.context() as context:
            deployments = deployments_on(
                on,
                namespace,
                resolve=lambda name: context.named(name).entry,
                named=[named.entry for named in context.targets_file.named()],
                notify=context.notify,
            )
        self._deployments.append(weakref.ref(deployments, self._deployments.remove))
        return deployments

    def add_target(
        self,
        name: str,
        scheduler: str,
        *,
        defaults: Mapping[str, object] | None = None,
        replace: bool = False,
        **options: object,
    ) -> None:
        """Name a target. `defaults` holds job file keys.

        If another target has the name, it is refused unless `replace` is given.
        """
        settings = {"scheduler": scheduler, **options}
        if defaults:
            settings["defaults"] = defaults
        values = {key: Value.of(value, key) for key, value in settings.items()}
        with self._resources.context() as context:
            context.targets_file.add(name, values, context.target, replace=replace)

    def try_target(self, on: On = None) -> list[SiteAdvice] | None:
        """Try a target's site out, queueing nothing, and give what its settings lack.

        None says that its scheduler offers no way to find out.
        """
        with self._resources.context() as context:
            named = context.named(on)
            defaults = with_defaults(Description(), named.defaults).job
            return context.target(named.entry).try_out(defaults)

    def remove_target(self, name: str) -> None:
        """Forget a named target. Its jobs stay tracked."""
        with self._resources.context() as context:
            context.targets_file.remove(name)

    def queue_pid(self) -> int | None:
        """The embedded queue's process id, or None if it isn't running."""
        with self._resources.context() as context:
            return _local(context).queue_pid()

    def stop_queue(self) -> int | None:
        """Stop the queue and give the id that it had. Running tasks carry on."""
        with self._resources.context() as context:
            return _local(context).stop_queue()

    def _deliver(self, store: Store, job: StoredJob, deadline: float) -> None:
        """Bring back an ended job's outputs, if it names any that are not here yet."""
        try:
            is_due = not job.is_delivered and store.run(job).job.outputs
        except StoreError:  # a job whose folder was deleted still has an end to report
            return
        if is_due:
            from gpulane.client.outputs import deliver

            self._monitor.through_outage(partial(deliver, job=job), deadline)


def _describe(
    context: Context, file: Source, keys: Mapping[str, object], on: On, *, runs: bool = True
) -> Description:
    if isinstance(file, Description):
        return file

    def ask(argv: Sequence[str]) -> str | None:
        return context.target(context.named(on).entry).query(argv)

    bound_for = context.named(on).entry.scheduler if runs and file is not None else None
    return describe(file, keys, ask, bound_for)


def _is_a_file(name: str) -> bool:
    """Whether the name can be read as a file. A folder often has the name of a job."""
    return name == "-" or (os.path.exists(name) and not os.path.isdir(name))


def _job_to_show(context: Context, name: str, keys: Mapping[str, object]) -> str:
    """The id of the job that a name which is no file's stands for."""
    try:
        job = context.store.find(name).id
    except BadInput:
        fix = f"'gpulane status' lists your jobs. To show a program, put it after --: -- {name}"
        raise BadInput("there is no such job file, and no such job", where=name, fix=fix) from None
    if keys:
        fix = f"'gpulane rerun {job} --dry-run' takes them."
        raise BadInput(f"job {job} is shown as it was submitted, so it takes no keys", fix=fix)
    return job


def _known(context: Context, job: JobId) -> StoredJob:
    """The job as the store has it. Its target is asked only if its submission was cut short."""
    stored = context.store.find(str(job))
    return stored if stored.is_accepted else _recovered(context, stored.id)


def _recovered(context: Context, job: JobId, *, alone: bool = False) -> StoredJob:
    """The job, once any submission to its target whose client died has been settled.

    With `alone`, other jobs' submissions are left, since settling them may take long.
    """
    stored = context.store.find(str(job))
    submissions.recover_abandoned(
        context,
        [stored],
        lambda other: other.id == stored.id if alone else other.target.name == stored.target.name,
    )
    return context.store.find_accepted(stored.id)


def _current(context: Context, job: JobId) -> StoredJob:
    """The job after a poll. Raises Unreachable."""
    stored = _recovered(context, job)
    poll_or_raise(context, [stored])
    return context.store.find(stored.id)


def _with_its_defaults(context: Context, named: NamedTarget) -> AnyTarget:
    target = context.target(named.entry)
    target.defaults = with_defaults(Description(), named.defaults).job
    return target


def _active_on(context: Context, name: str) -> list[StoredJob]:
    return [job for job in context.store.active() if job.target.name == name]


def _poll_with_notices(context: Context, jobs: Iterable[StoredJob]) -> set[str]:
    """Poll, and tell the user of each target that didn't answer. Gives those targets' jobs."""
    errors = poll_targets(context, jobs)
    for message in dict.fromkeys(map(str, errors.values())):
        context.notify(message)
    return set(errors)


def _tasks_among(
    store: Store, job: StoredJob, indices: range, state: State | None, limit: int
) -> Iterator[Task]:
    """The first tasks at these indices, which may run downwards, that are in this state."""
    if state:
        limit = min(limit, job.counts.get(state, 0))
        while limit > 0 and indices:
            found = store.indices_in(job, state, indices, min(limit, _TASKS_AT_ONCE))
            yield from (store.task(job, index) for index in found)
            limit -= len(found)
            indices = indices[indices.index(found[-1]) + 1 :] if found else range(0)
    elif indices.step > 0:
        yield from store.tasks(job, indices.start, indices.start + limit)
    else:
        yield from (store.task(job, index) for index in islice(indices, limit))


def _local(context: Context) -> LocalTarget:
    from gpulane.schedulers.local.target import LocalTarget

    target = context.target(TargetEntry(name="local", scheduler="local"))
    assert isinstance(target, LocalTarget)
    return target
