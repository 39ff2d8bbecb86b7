"""Read a job's logs, once or as they grow."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from itertools import product

from gpulane.client.context import Context
from gpulane.client.reports import LogChunk
from gpulane.job.task import Task
from gpulane.store.folder import STREAMS, JobFolder, Stream
from gpulane.store.stored import StoredJob

_CHUNK_BYTES = 1 << 20
_TASKS_AT_ONCE = 500


class LogCursor:
    """How far the logs of a job, or of its task `only` or one `node`, have been copied and read.

    To follow them, one thread may call `pull` while another calls `read_new`. The output of
    several tasks or nodes is given in whole lines, so that it never mixes within one. That of
    several nodes also has each drawing of a progress bar.
    """

    def __init__(
        self, folder: JobFolder, job: StoredJob, only: int | None = None, node: int | None = None
    ) -> None:
        if node is not None:
            job.check_node(node)
        if only is not None:
            job.check_task(only)
        self.has_read_all = False  # of the task `only`, which has ended
        self._folder, self._job_id, self._only = folder, job.id, only
        self._nodes = job.log_nodes if node is None else [node]
        self._has_several_nodes = len(self._nodes) > 1
        self._keeps_lines_whole = self._has_several_nodes or (job.size > 1 and only is None)
        # The state of pulling.
        self._revision = -1
        self._running: dict[int, Task] = {}
        # What has been pulled, and not yet read.
        self._unread: dict[int, Task] = {}
        self._unread_lock = threading.Lock()
        # The state of reading.
        self._attempts: dict[int, int] = {}  # of tasks yet to succeed: the first that may have more
        self._offsets: dict[str, int] = {}  # by path

    def read_all(self, context: Context, job: StoredJob) -> Iterator[LogChunk]:
        """Pull and read all that there is now, unfinished lines too."""
        for batch in self._pulled(context, job):
            for task in batch:
                yield from self._read_task(task, is_last_read=True)

    def pull(self, context: Context, job: StoredJob) -> None:
        """Copy to the job's folder what is new on the target. After an error, call it again."""
        pulled = {task.index: task for batch in self._pulled(context, job) for task in batch}
        self._revision = job.revision
        self._running = {index: task for index, task in pulled.items() if task.state == "running"}
        with self._unread_lock:
            self._unread |= pulled

    def read_new(self) -> Iterator[LogChunk]:
        """What has been pulled since the last call."""
        with self._unread_lock:
            unread, self._unread = self._unread, {}
        for index, task in sorted(unread.items()):
            yield from self._read_task(task, is_last_read=False)
            self.has_read_all = index == self._only and task.has_ended

    def _pulled(self, context: Context, job: StoredJob) -> Iterator[list[Task]]:
        """The tasks whose logs may have grown, in batches that have just been pulled."""
        if self._only is None:
            changed = {t.index: t for t in context.store.tasks_changed(job, self._revision)}
            tasks = [task for _, task in sorted((self._running | changed).items())]
        else:
            tasks = [context.store.task(job, self._only)]
        for first in range(0, len(tasks), _TASKS_AT_ONCE):
            batch = tasks[first : first + _TASKS_AT_ONCE]
            context.target(job.target).pull_logs(job, batch)
            yield batch

    def _read_task(self, task: Task, *, is_last_read: bool) -> Iterator[LogChunk]:
        for attempt in range(self._attempts.pop(task.index, 1), task.attempt + 1):
            is_final = is_last_read or task.has_ended or attempt < task.attempt
            for node, stream in product(self._nodes, STREAMS):
                if _has_content(self._folder.node_log(task.index, attempt, stream, node)):
                    yield from self._read_file(task.index, attempt, stream, node, is_final)
        if not task.has_ended:
            self._attempts[task.index] = task.attempt
        elif task.state != "succeeded":  # it may be retried while the job runs
            self._attempts[task.index] = task.attempt + 1

    def _read_file(
        self, task: int, attempt: int, stream: Stream, node: int | None, is_final: bool
    ) -> Iterator[LogChunk]:
        """What one log has gained. With `is_final` it will not be read again."""
        path = self._folder.node_log(task, attempt, stream, node)
        shows_bars = self._has_several_nodes and node is not None
        offset = self._offsets.pop(path, 0)
        try:
            with open(path, "rb", buffering=0) as file:
                size = file.seek(0, 2)
                if shows_bars and is_final and 0 < offset == size:
                    file.seek(size - 1)
                    if file.read(1) != b"\n":  # it ends with a bar that has been given already
                        yield LogChunk(task, stream, b"\n", self._job_id, node)
                while offset < size:
                    file.seek(offset)
                    data = file.read(min(_CHUNK_BYTES, size - offset))
                    is_the_end = is_final and offset + len(data) == size
                    if self._keeps_lines_whole and not is_the_end:
                        data = _whole_lines(data, shows_bars)
                    if not data:
                        break
                    offset += len(data)
                    if self._keeps_lines_whole and is_the_end and not data.endswith(b"\n"):
                        data += b"\n"
                    yield LogChunk(task, stream, data, self._job_id, node)
        except FileNotFoundError:
            pass
        if not is_final:
            self._offsets[path] = offset


def _has_content(path: str) -> bool:
    """A quick look, as many logs stay empty. It opens the file, since NFS may cache a `stat`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return os.lseek(descriptor, 0, os.SEEK_END) > 0
    finally:
        os.close(descriptor)


def _whole_lines(data: bytes, shows_bars: bool) -> bytes:
    """The data without its unfinished line, unless that fills a whole chunk.

    A progress bar puts a carriage return before each drawing, or after it.
    """
    end = data.rfind(b"\n") + 1
    if shows_bars:
        end = len(data) if data.startswith(b"\r", end) else max(end, data.rfind(b"\r") + 1)
    lines = data[:end]
    return lines if lines or len(data) < _CHUNK_BYTES else data
