"""Read each task's values, without holding those of a million tasks in memory.

A job with very many rows, commands or values has them once more in its folder, as a line of JSON
each.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from gpulane.drafts import replacing
from gpulane.errors import StoreError
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.store.folder import JobFolder
from gpulane.store.jobs import Store
from gpulane.store.stored import StoredJob

_FILE = "params.jsonl"
_MOST_WITHOUT_FILE = 10_000
_PAGE = 2000
_LINE = msgspec.json.Decoder(dict[str, str])


def save_params(folder: JobFolder, job: Job) -> None:
    """Write the file, if the job needs one."""
    if (
        max(map(len, (job.rows, job.commands, *(job.sweep | job.own_values).values())))
        > _MOST_WITHOUT_FILE
    ):
        with replacing(folder.file(_FILE)) as file:
            file.writelines(msgspec.json.encode(job.params(n)) + b"\n" for n in range(job.tasks))


def reported(store: Store, job: StoredJob, tasks: Iterable[Task]) -> Iterator[Task]:
    """These tasks with their `attempts` and `params`. Those of a damaged folder have no values."""
    remaining = store.with_attempts(job, tasks)
    params_of = None
    while page := list(islice(remaining, _PAGE)):
        try:
            params_of = params_of or _reader(store, job)
            params = params_of([task.index for task in page])
        except (StoreError, OSError, msgspec.DecodeError):
            params = {}
        yield from (replace(task, params=params[task.index]) for task in page) if params else page


def _reader(store: Store, stored: StoredJob) -> Callable[[list[int]], dict[int, dict[str, str]]]:
    """Gives a function for some tasks' values by their indices, if the job has any."""
    if os.path.exists(path := store.folder(stored).file(_FILE)):
        return _ParamsFile(path).read
    job = store.run(stored).job
    if not job.has_params:
        return lambda indices: {}
    return lambda indices: {index: job.params(index) for index in indices}


class _ParamsFile:
    """Reads on from where it last stopped, so that all the pages take one pass."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._index = self._offset = 0

    def read(self, indices: list[int]) -> dict[int, dict[str, str]]:
        index, offset = (self._index, self._offset) if min(indices) >= self._index else (0, 0)
        found = {}
        with open(self._path, "rb") as file:
            file.seek(offset)
            for wanted in sorted(set(indices)):
                found[wanted] = _LINE.decode(next(islice(file, wanted - index, None), b""))
                index = wanted + 1
            self._index, self._offset = index, file.tell()
        return found
