"""Add, read and update jobs and their tasks."""

from __future__ import annotations

import os
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import msgspec
from msgspec.structs import replace

from gpulane.errors import BadInput, StoreError
from gpulane.job.reason import ReasonCode
from gpulane.job.spans import spans_of
from gpulane.job.task import ACTIVE, Attempt, State, Task
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.store import usage
from gpulane.store.attempts import AttemptRows, completed
from gpulane.store.database import VERSION, Database, folded
from gpulane.store.folder import JobFolder, write_private
from gpulane.store.home import STORE_FILE
from gpulane.store.stored import SEEN_EVERY_S, Progress, StoredJob

_PAGE = 2000  # tasks that are read at once, so that no reader holds up the queue for long
_FEW_ROWS = 100  # whose deletion the journal has room for on a full disk
_TASK_TABLES = {  # with their keys
    "attempts": "task, attempt",
    "copies": "task, path, place",
    "last_seen": "task, attempt",
}
_IS_ACTIVE = "state IN ('pending', 'running')"
_WORST_FIRST: tuple[State, ...] = ("failed", "lost", "cancelled", "succeeded")


class Store:
    """The jobs of one state folder. Any number of threads may use one of these at once."""

    def __init__(self, folder: str) -> None:
        self.path = folder
        self.database = Database(os.path.join(folder, STORE_FILE))
        try:
            if self.database.version() < VERSION:
                from gpulane.store.migrations import migrate

                migrate(self)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Let go of the file. Calls still work, but each then opens it for itself."""
        self.database.close()

    # A job's files.

    def folder(self, job: StoredJob) -> JobFolder:
        return JobFolder(os.path.join(self.path, "jobs", f"{job.id}-{job.token}"))

    def run(self, job: StoredJob) -> Run:
        """The job's description and the tasks of its current round."""
        try:
            with open(self.run_path(job, job.round), "rb") as file:
                return msgspec.json.decode(file.read(), type=Run, dec_hook=Starts.decoded)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StoreError(
                f"the files of job {job.id} are deleted or damaged",
                where=self.folder(job).path,
                fix=f"Submit it anew. 'gpulane clean --force {job.id}' forgets this one.",
            ) from error

    def run_with(self, job: StoredJob, task: int, attempt: int) -> Run:
        """The round to which this attempt of the task belongs."""
        for round in range(job.round, 1, -1):
            run = self.run(replace(job, round=round))
            at = bisect_left(run.again, (task, 0))
            if at < len(run.again) and run.again[at] <= (task, attempt):
                return run
        return self.run(replace(job, round=1))

    def run_path(self, job: StoredJob, round: int) -> str:
        return self.folder(job).file(f"run.{round}.json")

    def save_run(self, job: StoredJob, run: Run) -> None:
        """Write the last of a round's files, and see that all of them outlast a power cut."""
        content = msgspec.json.encode(run, enc_hook=Starts.encoded)
        write_private(self.run_path(job, run.round), content)
        self.folder(job).sync()

    # Reading jobs.

    def next_id(self) -> str:
        """The id that the next job will get. None is ever used twice."""
        used = self.database.rows("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'")
        return str(used[0][0] + 1 if used else 1)

    def get(self, job_id: str) -> StoredJob | None:
        return next(iter(self._jobs("id = ?", int(job_id))), None)

    def find(self, reference: str) -> StoredJob:
        """The job with this id, else the newest with this name. `last` is the newest of all."""
        name = reference.encode(errors="replace").decode()
        number = int(name) if name.isascii() and name.isdecimal() and len(name) < 19 else None
        found = self._jobs("id = ?", number) or self._jobs(
            "state != 'submitting' AND (name = ? OR ?) ORDER BY id DESC LIMIT 1",
            name,
            name == "last",
        )
        if not found:
            raise BadInput(f"there is no job '{name}'", fix="'gpulane status' lists your jobs.")
        return found[0]

    def find_accepted(self, reference: str) -> StoredJob:
        """As `find`, but a job that its target has yet to accept is refused."""
        job = self.find(reference)
        if not job.is_accepted:
            raise BadInput(f"job {job.id} has not reached {job.target.name}")
        return job

    def newest(self, limit: int | None = None) -> list[StoredJob]:
        """The newest jobs and all that are active, oldest first."""
        recent = "SELECT id FROM jobs WHERE state != 'submitting' ORDER BY id DESC LIMIT ?"
        return self._jobs(
            f"id IN ({recent}) OR {_IS_ACTIVE} ORDER BY id", -1 if limit is None else limit
        )

    def matching(
        self, *, state: str, target: str, name: str, ids: range, limit: int
    ) -> list[StoredJob]:
        """The first jobs in `ids`, which may run downwards. An empty filter admits all."""
        if not ids:
            return []
        terms = {"state = ?": state, "target = ?": target, "instr(folded(name), ?)": folded(name)}
        given = {term: value for term, value in terms.items() if value}
        condition = " AND ".join(["state != 'submitting' AND id BETWEEN ? AND ?", *given])
        return self._jobs(
            f"{condition} ORDER BY id {'ASC' if ids.step > 0 else 'DESC'} LIMIT ?",
            *sorted((ids[0], ids[-1])),
            *given.values(),
            limit,
        )

    def active(self) -> list[StoredJob]:
        """The jobs that are pending or running, oldest first."""
        return self._jobs(f"{_IS_ACTIVE} ORDER BY id")

    def active_ids(self, *, only_cancelled: bool = False) -> set[str]:
        """The active jobs' ids. It reads only an index, and is cheap with thousands of jobs."""
        condition = f"{_IS_ACTIVE} AND is_cancelled" if only_cancelled else _IS_ACTIVE
        [(ids,)] = self.database.rows(f"SELECT group_concat(id, ' ') FROM jobs WHERE {condition}")
        return set((ids or "").split())

    def amended(self) -> list[StoredJob]:
        """The active jobs of which single tasks have been cancelled or retried."""
        return self._jobs(f"{_IS_ACTIVE} AND is_amended")

    def unaccepted(self) -> list[StoredJob]:
        """The jobs whose submission is under way, or broke off."""
        return self._jobs("state = 'submitting'")

    def _jobs(self, condition: str, *arguments: object) -> list[StoredJob]:
        rows = self.database.rows(f"SELECT body FROM jobs WHERE {condition}", *arguments)
        try:
            return [msgspec.json.decode(body, type=StoredJob) for (body,) in rows]
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            raise self.database.damaged(error) from error

    # Reading tasks.

    def task(self, job: StoredJob, index: int) -> Task:
        return self._rows(job).latest(range(index, index + 1)).get(index) or _untouched(job, index)

    def tasks(self, job: StoredJob, start: int = 0, stop: int | None = None) -> Iterator[Task]:
        """The tasks in order. They are read a page at a time, so a million need little memory."""
        indices = range(start, job.size if stop is None else min(stop, job.size))
        for page in _pages(indices):
            stored = self._rows(job).latest(page)
            yield from (stored.get(index) or _untouched(job, index) for index in page)

    def with_attempts(self, job: StoredJob, tasks: Iterable[Task]) -> Iterator[Task]:
        """These tasks of the job, each with its `attempts`. It works a page at a time."""
        remaining = iter(tasks)
        while page := list(islice(remaining, _PAGE)):
            earlier: dict[int, list[Attempt]] = defaultdict(list)
            if repeated := [task.index for task in page if task.attempt > 1]:
                for attempt in self._rows(job).earlier(repeated):
                    earlier[attempt.index].append(attempt.as_attempt())
            for task in page:
                attempts = (task.as_attempt(),) if task.has_started else ()
                if task.index in earlier:
                    # The store may have gone on to another attempt since the task was read.
                    before = [one for one in earlier[task.index] if one.attempt < task.attempt]
                    yield replace(task, attempts=(*before, *attempts))
                else:
                    yield replace(task, attempts=attempts) if attempts else task

    def tasks_in(
        self, job: StoredJob, state: State, limit: int = -1, within: range | None = None
    ) -> list[Task]:
        """The first tasks in this state, among those that something has happened to."""
        return self._rows(job).in_state(state, range(job.size) if within is None else within, limit)

    def indices_in(self, job: StoredJob, state: State, within: range, limit: int) -> list[int]:
        """The first indices of `within`, which may run downwards, whose task is in this state."""
        if within and state != job.rest:
            return self._rows(job).indices_in(state, within, limit)
        found: list[int] = []
        while within and len(found) < limit:  # tasks with no row count too
            page, within = within[:_PAGE], within[_PAGE:]
            others = set(self._rows(job).indices_not_in(state, page))
            found += [index for index in page if index not in others]
        return found[:limit]

    def latest_tasks(self, job: StoredJob, limit: int) -> list[Task]:
        """The tasks that changed last."""
        return self._rows(job).changed_last(limit)

    def tasks_changed(self, job: StoredJob, since: int) -> list[Task]:
        """The tasks that changed after revision `since`, up to the job's own."""
        return self._rows(job).changed(since, job.revision)

    def _rows(self, job: StoredJob) -> AttemptRows:
        return AttemptRows(self.database, job.id)

    # Changing jobs.

    def add(self, job: StoredJob) -> StoredJob:
        """Store a new job, and give it back with its id."""
        with self.database.transaction():
            job = replace(job, id=self.next_id(), counts={"pending": job.size})
            self.save(job)
        return job

    def save(self, job: StoredJob) -> None:
        """Write the job's row. Call it in the transaction that read the job, as `editing` does."""
        self.database.rows(
            "INSERT OR REPLACE INTO jobs "
            "(id, name, state, target, submitted, is_cancelled, is_amended, version, body) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            int(job.id),
            job.name,
            job.state if job.is_accepted else "submitting",
            job.target.name,
            job.submitted,
            int(job.is_cancelled),
            int(bool(job.cancelled_tasks or job.taken_over)),
            VERSION,
            msgspec.json.encode(job),
        )

    @contextmanager
    def editing(self, job_id: str) -> Iterator[StoredJob]:
        """The job as it is now, saved when the block ends, with no other writer in between."""
        with self.database.transaction():
            job = self.find(job_id)
            yield job
            self.save(job)

    def apply(self, progress: Progress) -> None:
        """Record news of a job, unless its round is over or it would change a known end."""
        with self.database.transaction():
            job = self.get(progress.id)
            if not job or job.has_ended or progress.round not in (job.round, *job.earlier_rounds):
                return
            before, tasks = msgspec.json.encode(job), progress.tasks
            if job.earlier_rounds:
                tasks = [task for task in tasks if job.round_of(task.index) <= progress.round]
            self._write_tasks(job, tasks)
            for first in range(0, len(progress.earlier), _PAGE):
                self._rows(job).add_earlier(progress.earlier[first : first + _PAGE])
            for attempt in progress.earlier:
                job.most_used.take(attempt)
            if progress.end_rest:
                self._end_rest(job, progress.end_rest, progress)
            if progress.handle is not None and progress.round == job.round:
                job.handle = msgspec.to_builtins(progress.handle)
            elif progress.handle is not None:
                job.earlier_rounds[progress.round] = msgspec.to_builtins(progress.handle)
            reason = progress.reason, progress.reason_code
            if job.earlier_rounds and "running" in job.counts:  # each round has its own
                reason = None, None
            elif job.earlier_rounds and (progress.end_rest or not progress.reason):
                reason = job.reason, job.reason_code
            self._summarise(job, *reason)
            # Each round gives its own news, the oldest first.
            is_first = progress.round == min(job.earlier_rounds, default=job.round)
            job.is_unsure = progress.is_unsure or (job.is_unsure and not is_first)
            has_changed = msgspec.json.encode(job) != before
            is_running = "running" in job.counts and not job.is_unsure
            if is_running and (has_changed or time.time() - job.last_seen >= SEEN_EVERY_S):
                job.last_seen, has_changed = time.time(), True
            if has_changed:
                self.save(job)

    def reopen(self, job: StoredJob, run: Run) -> None:
        """Start the job's next round, beside any that go on. Call it while editing the job."""
        if job.has_ended:
            job.earlier_rounds, job.taken_over, job.is_cancelled = {}, {}, False
        else:
            job.earlier_rounds[job.round] = job.handle
            job.taken_over[run.round] = spans_of(task for task, _ in run.again)
        waiting = (Task(index=task, attempt=number) for task, number in run.again)
        while page := list(islice(waiting, _PAGE)):
            self._write_tasks(job, page)
        job.round, job.ended = run.round, None
        job.nodes = max(job.nodes, run.job.command_nodes)
        job.asked = job.asked.in_common(usage.Asked.of(run.job))
        job.is_delivered = False
        self._summarise(job, None, None)

    def remove(self, job: StoredJob) -> None:
        """Forget all of the job but its GPU time, and delete its folder."""
        try:
            with self.database.transaction():
                usage.keep(self.database, int(job.id))
                for table in _TASK_TABLES:
                    self.database.rows(f"DELETE FROM {table} WHERE job = ?", int(job.id))
                self.database.rows("DELETE FROM jobs WHERE id = ?", int(job.id))
        except StoreError:
            self.folder(job).remove()
            self._delete_rows_slowly(int(job.id))
        self.folder(job).remove()

    def _delete_rows_slowly(self, job_id: int) -> None:
        """Delete a job's rows a few at a time, as on a full disk the journal holds no more."""
        database = self.database
        with database.transaction():
            usage.keep(database, job_id)
            database.rows("DELETE FROM jobs WHERE id = ?", job_id)
        for table, key in _TASK_TABLES.items():
            few = f"SELECT {key} FROM {table} WHERE job = ? LIMIT {_FEW_ROWS}"
            while database.rows(few, job_id):
                with database.transaction():
                    query = f"DELETE FROM {table} WHERE job = ? AND ({key}) IN ({few})"
                    database.rows(query, job_id, job_id)

    def _write_tasks(self, job: StoredJob, tasks: Iterable[Task]) -> None:
        """Write what is new in these tasks, and bring the job's counts and revision up to date."""
        news = {task.index: task for task in tasks if 0 <= task.index < job.size}
        rows, counts = self._rows(job), Counter(job.counts)
        changed, superseded, endless = [], [], []
        for page in _pages(list(news)):
            stored = rows.latest(page)
            for index in page:
                old = stored.get(index) or _untouched(job, index)
                new = _successor(old, news[index])
                if new == old:
                    continue
                if new.attempt > old.attempt and index in stored:
                    superseded.append(old)
                    job.most_used.take(old)
                if new.has_ended:
                    job.most_used.take(new)
                is_over = new.state != "running" and new.ended is None
                if old.state == "running" and (is_over or new.attempt > old.attempt):
                    endless.append(old)
                changed.append(new)
                counts[old.state] -= 1
                counts[new.state] += 1
                job.count_files(old, new)
        if endless:
            usage.note_last_seen(self.database, int(job.id), endless, job.last_seen)
        if superseded:
            rows.supersede(superseded)
        if changed:
            job.counts, job.revision = dict(+counts), job.revision + 1
            rows.write_latest(changed, job.revision)

    def _end_rest(self, job: StoredJob, state: State, news: Progress) -> None:
        """End the round's tasks that are pending or running. Those with no row still get none."""
        reason, code, others = news.reason, news.reason_code, Counter[State]()
        for active in ACTIVE:
            first = 0
            while page := self.tasks_in(job, active, _PAGE, range(first, job.size)):
                own = [task for task in page if job.round_of(task.index) == news.round]
                ended = (replace(t, state=state, reason=reason, reason_code=code) for t in own)
                self._write_tasks(job, ended)
                others[active] += len(page) - len(own)
                first = page[-1].index + 1
        untouched = job.counts.get("pending", 0) - others["pending"]
        if untouched and news.round == job.oldest_round:
            job.rest, job.rest_reason, job.rest_reason_code = state, reason, code
            counts = Counter(job.counts)
            counts["pending"] -= untouched
            counts[state] += untouched
            job.counts = dict(+counts)

    def _summarise(self, job: StoredJob, reason: str | None, code: ReasonCode | None) -> None:
        """Derive the job's state from its tasks'. `reason` is why it waits, if it is active."""
        counts = job.counts
        if any(state in counts for state in ACTIVE):
            has_begun = counts.keys() != {"pending"} and job.round == 1
            job.state = "running" if has_begun or "running" in counts else "pending"
            job.reason, job.reason_code, job.exit_code = reason, code, None
            return
        if job.is_cancelled and "cancelled" in counts:
            job.state = "cancelled"
        else:
            job.state = next(state for state in _WORST_FIRST if state in counts)
        [first] = self.tasks_in(job, job.state, limit=1) or [_untouched(job, 0)]
        job.reason, job.reason_code = first.reason, first.reason_code
        job.exit_code, job.ended = first.exit_code, time.time()


def _untouched(job: StoredJob, index: int) -> Task:
    """A task that has no row."""
    return Task(
        index=index, state=job.rest, reason=job.rest_reason, reason_code=job.rest_reason_code
    )


def _successor(old: Task, news: Task) -> Task:
    """What a task becomes on this news. Neither a past attempt nor an ended one changes it."""
    if news.attempt > old.attempt:
        return news
    if news.attempt < old.attempt or old.has_ended:
        return old
    return completed(news, old) if news.has_ended else news


def _pages(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[first : first + _PAGE] for first in range(0, len(indices), _PAGE))
