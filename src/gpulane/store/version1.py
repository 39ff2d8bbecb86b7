"""Carry what a store of version 1 knew of its jobs' files over to version 2.

Its folders need no change: inputs.tar and tasks/TASK.tar are archives that have yet to be unpacked.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from gpulane.errors import StoreError
from gpulane.store.stored import StoredJob

if TYPE_CHECKING:
    from gpulane.store.copies import Copy
    from gpulane.store.jobs import Store


def carry_over(store: Store) -> None:
    """Note where outputs were brought, so that `clean` knows of those copies."""
    for job in store.newest():
        if job.has_outputs:
            from gpulane.store.copies import Copies

            with suppress(StoreError, OSError):  # the job then counts as holding the only copies
                Copies(store.database, job.id).add(_copies(store, job))


def _copies(store: Store, job: StoredJob) -> Iterator[Copy]:
    import tarfile

    from gpulane.store.copies import Copy, signature

    described, folder = store.run(job).job, store.folder(job)
    for task in (task for task in store.tasks(job) if task.has_outputs):
        base = described.workdir
        if described.is_array:
            base = os.path.join(base, "gpulane-out", job.id, str(task.index))
        with suppress(tarfile.TarError, OSError), tarfile.open(folder.archive(task.index)) as tar:
            for member in (member for member in tar if member.isfile()):
                path = os.path.normpath(member.name)
                place = os.path.join(base, path)
                is_intact = _is_as_brought(place, member.size, member.mtime)
                if is_intact or job.is_delivered:
                    yield Copy(
                        task=task.index,
                        path=path,
                        version=f"{member.size} {member.mtime}.000000000",
                        place=place,
                        signature=signature(place) if is_intact else "changed since",
                    )


def _is_as_brought(path: str, size: int, modified: float) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return (found.st_size, found.st_mtime) == (size, modified)
