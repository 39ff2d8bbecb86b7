"""What a job's tasks wrote, and which of it exists nowhere else."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from gpulane.client.context import Context
from gpulane.client.reports import TaskFile
from gpulane.errors import BadInput
from gpulane.job.task import Task
from gpulane.launch.files import Entry, EntryKind
from gpulane.launch.site import Run
from gpulane.store.copies import Copies, Copy
from gpulane.store.stored import StoredJob
from gpulane.targets.contract import AnyTarget
from gpulane.targets.files.disk import Disk

_TASKS_AT_ONCE = 500
_CHUNK_BYTES = 1 << 18


class FolderListing(Struct, frozen=True, kw_only=True):
    """What some tasks wrote, all on one disk."""

    disk: Disk
    tasks: dict[int, Task]
    entries: list[Entry]
    left_inputs: list[Entry]  # unchanged, in folders that are outputs
    copies: dict[tuple[int, str], list[Copy]]

    def copies_of(self, entry: Entry) -> list[Copy]:
        """The copies ever made of this file, of any version and whatever has become of them."""
        return self.copies.get((entry.task, entry.path), [])

    def intact_copies(self) -> dict[tuple[int, str], str]:
        """By task and path, a place that holds each file as it is now, perhaps under an alias."""
        return {
            (entry.task, entry.source): copy.place
            for entry in sorted(self.entries, key=lambda entry: entry.kind == EntryKind.FILE)
            for copy in self.copies_of(entry)
            if copy.version == entry.version and copy.is_intact()
        }


def runs_in_place(run: Run, target: AnyTarget) -> bool:
    """Whether the job is known to give its tasks no folders."""
    return not run.job.self_contained and (target.shares_files or run.has_remote_workdir)


def listings(context: Context, job: StoredJob, only: int | None = None) -> Iterator[FolderListing]:
    """List the folders of every task that may have begun, or of one, some tasks at a time."""
    if only is not None:
        job.check_task(only)
    store, run, target = context.store, context.store.run(job), context.target(job.target)
    if runs_in_place(run, target):
        return
    copies = Copies(store.database, job.id)
    every = store.tasks(job) if only is None else [store.task(job, only)]
    begun = (task for task in every if task.state != "pending" or task.started or task.attempt > 1)
    while batch := list(islice(begun, _TASKS_AT_ONCE)):
        for disk, tasks in target.disks(job, batch):
            listed = disk.lists(run.job, tasks, adopts=job.has_ended)
            listed.sort(key=lambda entry: (entry.task, entry.path))
            yield FolderListing(
                disk=disk,
                tasks={task.index: task for task in tasks},
                entries=[entry for entry in listed if entry.kind != EntryKind.INPUT],
                left_inputs=[entry for entry in listed if entry.kind == EntryKind.INPUT],
                copies=copies.of(batch[0].index, batch[-1].index),
            )


def files(context: Context, job: StoredJob, only: int | None = None) -> list[TaskFile]:
    """The files and links of every task, or of one. If there are none, the user is told why."""
    found = []
    for listing in listings(context, job, only):
        copies = listing.intact_copies()
        tasks = {t.index: t for t in context.store.with_attempts(job, listing.tasks.values())}
        aliases = {
            (entry.task, entry.path): entry
            for entry in listing.entries
            if entry.kind == EntryKind.ALIAS
        }
        for entry in listing.entries:
            if entry.kind not in (EntryKind.FILE, EntryKind.LINK):
                continue
            if entry.is_shared and only is not None:
                continue
            is_link = entry.kind == EntryKind.LINK
            entry = aliases.get((entry.task, entry.path), entry)  # has the size of a link's file
            found.append(
                TaskFile(
                    task=None if entry.is_shared else entry.task,
                    path=entry.path,
                    size=entry.size if entry.has_content else 0,
                    attempt=None if entry.is_shared else _writer_of(entry, tasks[entry.task]),
                    modified=float(entry.modified),
                    is_output=entry.is_output,
                    link=entry.source if is_link else None,
                    folder=listing.disk.place(entry.task),
                    copy=copies.get((entry.task, entry.source)) if entry.has_content else None,
                )
            )
    if not found:
        context.notify(f"job {job.id} {_why_no_files(context, job)}")
    return sorted(found, key=lambda file: job.size if file.task is None else file.task)


def _writer_of(entry: Entry, task: Task) -> int:
    """The attempt that last wrote the file.

    One that was killed leaves no list, and its files are later put down to the attempt after it.
    That may be waiting still, or have been cancelled before it began.
    """
    begun = [attempt for attempt in task.attempts if attempt.attempt <= entry.attempt]
    if not begun or entry.attempt > task.attempt:
        return entry.attempt
    last = begun[-1]
    is_from_later = last.ended and int(float(entry.modified)) > last.ended
    return entry.attempt if is_from_later else last.attempt


def _why_no_files(context: Context, job: StoredJob) -> str:
    run = context.store.run(job)
    if runs_in_place(run, context.target(job.target)):
        return f"runs in place, in {run.job.workdir}"
    if job.has_ended:
        return "keeps no files"
    return f"is still {job.state}, and no file of it can be reached yet"


def only_copies(context: Context, job: StoredJob) -> Iterator[Entry]:
    """The files that would be gone for good with the job."""
    for listing in listings(context, job):
        copies = listing.intact_copies()
        for entry in listing.entries:
            if entry.kind == EntryKind.FILE and (entry.task, entry.path) not in copies:
                yield entry


def locate(context: Context, job: StoredJob, task: int | None, path: str) -> tuple[Disk, Entry]:
    """Where a file that the task wrote is. Any other path is refused, as is a link that leaves.

    With no task, it is one of the files that any task may have written.
    """
    for listing in listings(context, job, task or 0):
        for entry in listing.entries:
            if entry.path == path and entry.has_content and entry.is_shared == (task is None):
                return listing.disk, entry
    owner = f"job {job.id}" if task is None else f"task {task} of job {job.id}"
    raise BadInput(f"{owner} has no output '{path}'")


def content_of(disk: Disk, entry: Entry) -> Iterator[bytes]:
    """A file's content, in chunks."""
    with disk.reading([f"{entry.task}/{entry.source}"]) as stream:
        for member in stream:
            content = stream.extractfile(member) if member.isfile() else None
            while content and (chunk := content.read(_CHUNK_BYTES)):
                yield chunk
