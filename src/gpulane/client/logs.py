"""Read a job's logs, once or as they grow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from gpulane.client.context import Context
from gpulane.client.reports import LogChunk
from gpulane.client.tracking import patiently
from gpulane.job.task import Task
from gpulane.store.folder import STREAMS, Stream
from gpulane.store.stored import StoredJob

_CHUNK_BYTES = 1 << 20
_TASKS_AT_ONCE = 500


class LogReader:
    """Each call to `read` gives what is new. Several tasks' lines are never mixed mid-line."""

    def __init__(
        self, context: Context, job: StoredJob, only: int | None = None, *, is_patient: bool = False
    ) -> None:
        if only is not None:
            job.check_task(only)
        self._context = context
        self._folder = context.store.folder(job)
        self._only = only
        self._is_patient = is_patient
        self._keeps_lines_whole = job.size > 1 and only is None
        self._revision = -1
        self._growing: dict[int, Task] = {}
        self._attempts: dict[int, int] = {}  # of growing tasks: the first that may have more
        self._offsets: dict[str, int] = {}

    def read(self, job: StoredJob, *, to_the_end: bool = False) -> Iterator[LogChunk]:
        """`to_the_end` is for a last call: it gives unfinished lines too."""
        tasks = iter(self._news(job))
        while batch := list(islice(tasks, _TASKS_AT_ONCE)):
            pull = partial(self._context.target(job.target).pull_logs, job, batch)
            patiently(self._context, pull) if self._is_patient else pull()
            for task in batch:
                yield from self._read_task(task, to_the_end)
        self._revision = job.revision

    def _news(self, job: StoredJob) -> Iterable[Task]:
        store = self._context.store
        if self._only is not None:
            task = store.task(job, self._only)
            is_spent = task.has_ended and self._revision >= 0 and task.index not in self._growing
            return [] if is_spent else [task]
        changed = {task.index: task for task in store.tasks_changed(job, self._revision)}
        return [task for _, task in sorted((self._growing | changed).items())]

    def _read_task(self, task: Task, to_the_end: bool) -> Iterator[LogChunk]:
        for attempt in range(self._attempts.pop(task.index, 1), task.attempt + 1):
            is_final = to_the_end or task.has_ended or attempt < task.attempt
            for stream in STREAMS:
                yield from self._read_file(task.index, attempt, stream, is_final)
        self._growing.pop(task.index, None)
        if not task.has_ended:
            self._attempts[task.index] = task.attempt
            if task.state == "running" or self._only is not None:
                self._growing[task.index] = task

    def _read_file(
        self, task: int, attempt: int, stream: Stream, is_final: bool
    ) -> Iterator[LogChunk]:
        path = self._folder.log(task, attempt, stream)
        offset = self._offsets.pop(path, 0)
        try:
            with open(path, "rb", buffering=0) as file:
                size = file.seek(0, 2)
                while offset < size:
                    file.seek(offset)
                    data = file.read(min(_CHUNK_BYTES, size - offset))
                    if self._keeps_lines_whole and not (is_final and offset + len(data) == size):
                        lines = data[: data.rfind(b"\n") + 1]
                        data = lines if lines or len(data) < _CHUNK_BYTES else data
                    if not data:
                        break
                    offset += len(data)
                    is_last = self._keeps_lines_whole and is_final and offset == size
                    yield LogChunk(
                        task, stream, data + b"\n" * (is_last and not data.endswith(b"\n"))
                    )
        except FileNotFoundError:
            pass
        if not is_final:
            self._offsets[path] = offset
