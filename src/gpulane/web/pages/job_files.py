"""A task's files on its job's page: their list, a look at one, and downloads."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from math import inf
from typing import TypeVar
from urllib.parse import quote, unquote_to_bytes

from msgspec import Struct
from starlette.responses import Response

from gpulane.client.api import Client
from gpulane.client.plain_text import printable
from gpulane.client.reports import JobStatus, TaskFile
from gpulane.errors import Refused
from gpulane.job.task import Task
from gpulane.job.units import bytes_text
from gpulane.web.console import Console
from gpulane.web.job_address import job_in, task_in
from gpulane.web.paging import NumberedPage, numbered_page
from gpulane.web.previews import IMAGE_BYTES, FilePreview, preview_of, start_of
from gpulane.web.questions import LatestAnswer, Question
from gpulane.web.visit import Visit, download, route

T = TypeVar("T")
PAGE_SIZE = 20
MOST_LISTED = 5000
_HERE_FRESH_S = 3
_CLUSTER_FRESH_S = 30
_LINE = "files"  # questions about files wait in a line of their own, so as not to hold up polls


class ListedFile(Struct, frozen=True):
    """A file or a link that a task wrote, as the page offers it."""

    file: TaskFile
    name: str  # its path for an address: percent-encoded, since it may not be UTF-8

    @property
    def label(self) -> str:
        return _label(self.file.path)

    @property
    def link_label(self) -> str:
        return _label(self.file.link or "")

    @property
    def has_content(self) -> bool:
        """False for a link that leads to a folder, nowhere, or out of the task's folder."""
        return self.file.link is None or self.file.size > 0


class FileListing(Struct, frozen=True):
    """The first of a task's files by name, outputs first, and how many it has in all."""

    files: dict[str, ListedFile]
    count: int


class FileStart(Struct, frozen=True):
    """A look at one version of a file."""

    file: TaskFile
    preview: FilePreview


class FilesPanel(Struct, frozen=True):
    """What the job's page shows of a task's files."""

    listing: LatestAnswer[FileListing]
    page: NumberedPage[ListedFile]
    opened: ListedFile | None
    start: LatestAnswer[FileStart] | None


def panel_of(visit: Visit, job: JobStatus, task: Task) -> FilesPanel | None:
    """None if the task is known to have no files."""
    has_none = task.other_files is not None and not (task.has_outputs or task.other_files.count)
    if (task.has_ended and has_none) or not (task.attempts or task.state == "lost"):
        return None
    listing = _listing(visit, job, task).answer()
    files = listing.value.files if listing.value else {}
    if listing.value and not files:
        return None
    opened = files.get(visit.query.get("file", ""))
    return FilesPanel(
        listing,
        numbered_page([*files.values()], PAGE_SIZE, visit.number("files")),
        opened,
        _preview(visit, job, opened.file).answer() if opened and opened.has_content else None,
    )


def listing_of(client: Client, job: str, task: int) -> FileListing:
    files = sorted(client.files(job, task=task, refresh=False), key=lambda file: not file.is_output)
    listed = [ListedFile(file, quote(os.fsencode(file.path))) for file in files[:MOST_LISTED]]
    return FileListing({each.name: each for each in listed}, len(files))


def least_rest_s(job: JobStatus) -> float:
    """The shortest time between two looks at the files of a job that goes on."""
    return _HERE_FRESH_S if job.target == "local" else _CLUSTER_FRESH_S


def download_file(visit: Visit) -> Response:
    path, start, rest = _opened(visit)
    return download(_label(os.path.basename(path)), chain([start], rest))


def image(visit: Visit) -> Response:
    """A file for an <img>, in which no script runs. Opened by itself, it is only saved."""
    path, content, rest = _opened(visit)
    if not (image_type := preview_of(path, content).image_type):
        raise Refused(f"{_label(path)} is not an image")
    while len(content) <= IMAGE_BYTES and (chunk := next(rest, None)) is not None:
        content += chunk
    if len(content) > IMAGE_BYTES:
        raise Refused(f"{_label(path)} is over the limit of {bytes_text(IMAGE_BYTES)} for images")
    response = download(_label(os.path.basename(path)), iter([content]))
    response.headers["Content-Type"] = image_type
    return response


def _opened(visit: Visit) -> tuple[str, bytes, Iterator[bytes]]:
    """The path of the file in the address, its start and its rest.

    The start is read here, since a failure must come before the response has begun.
    """
    job = job_in(visit)
    task, _ = task_in(visit, job)
    path = os.fsdecode(unquote_to_bytes(visit.query.get("name", "")))
    chunks = visit.client.read_file(job.id, path, task=task.index)
    return path, start_of(chunks), chunks


def _listing(visit: Visit, job: JobStatus, task: Task) -> Question[FileListing]:
    """Ask for the task's files. The key changes at its end, so that a listing follows that."""
    console = visit.console

    def work() -> FileListing:
        with console.notices_to(lambda notice: None):  # or each listing would say "no files"
            return listing_of(console.client, job.id, task.index)

    key = "list", job.id, task.index, task.attempt, task.has_ended
    return _ask(console, job, key, work, is_settled=task.has_ended)


def _preview(visit: Visit, job: JobStatus, file: TaskFile) -> Question[FileStart]:
    """Ask for the file's start, and again once a listing has shown another version of it."""
    console = visit.console

    def work() -> FileStart:
        start = start_of(console.client.read_file(job.id, file.path, task=file.task))
        return FileStart(file, preview_of(file.path, start))

    key = "start", job.id, file.task, file.path
    last = console.questions.known((job.target, _LINE), key)
    return _ask(console, job, key, work, is_settled=last and last.file == file)


def _ask(
    console: Console, job: JobStatus, key: Hashable, work: Callable[[], T], *, is_settled: bool
) -> Question[T]:
    """Put a question about files, whose answer lasts for good if it `is_settled`."""
    rest_s = least_rest_s(job)
    fresh_s = inf if is_settled else rest_s
    return console.questions.ask((job.target, _LINE), key, work, fresh_s, rest_s)


def _label(path: str) -> str:
    """The path with escapes for control characters, and for bytes that aren't UTF-8."""
    return printable(os.fsencode(path).decode(errors="backslashreplace"))


ROUTES = [
    route("/jobs/{job}/output", download_file),
    route("/jobs/{job}/image", image),
]
