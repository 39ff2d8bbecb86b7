"""Bring back what a job's tasks wrote."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path, PurePosixPath

from gpulane.client.context import Context
from gpulane.client.params_files import holds_params, params_content, params_name
from gpulane.client.placer import Placer, move, shown
from gpulane.client.written import FolderListing, listings
from gpulane.errors import BadInput, GpulaneError, Refused
from gpulane.job.patterns import matcher
from gpulane.launch.files import Entry, EntryKind
from gpulane.store.copies import Copies, Copy, signature
from gpulane.store.folder import JobFolder
from gpulane.store.stored import StoredJob
from gpulane.targets.files.disk import Disk

# The most that a lost connection can waste, unless one file is larger.
_BATCH_BYTES, _BATCH_FILES = 256 << 20, 1000
_BLOCK_BYTES = 1 << 20
_READS_OF_A_CHANGING_FILE = 3


def fetch(
    context: Context,
    job: StoredJob,
    to: str | None = None,
    *,
    patterns: Sequence[str] = (),
    everything: bool = False,
    only: int | None = None,
    merge: bool = False,
) -> list[str]:
    """Bring the outputs, or what the patterns match, or everything. Gives the files' paths."""
    matchers = {} if everything else {pattern: matcher([pattern]) for pattern in patterns}
    unmatched = set(matchers)

    def is_wanted(listing: FolderListing, entry: Entry) -> bool:
        matching = [pattern for pattern, matches in matchers.items() if matches(entry.path)]
        unmatched.difference_update(matching)
        return bool(matching) if matchers else everything or entry.is_output

    fetcher = _Fetch(context, job, to, merge=merge)
    paths = fetcher.bring(only, is_wanted)
    if unmatched:
        problem = f"job {job.id} wrote nothing that matches '{min(unmatched)}'"
        if not job.has_ended:
            problem = f"no file of job {job.id} that can be reached now matches '{min(unmatched)}'"
        if unmatched == set(patterns):
            raise BadInput(problem, fix=f"'gpulane files {job.id}' lists what it wrote.")
        context.notify(f"warning: {problem}")
    if fetcher.is_complete and only is None and (everything or not patterns):
        _note_delivery(context, job, everything=everything)
    return paths


def deliver(context: Context, job: StoredJob) -> None:
    """Bring an ended job's outputs, apart from those that have been brought already."""
    fetcher = _Fetch(context, job, None)
    paths = fetcher.bring(None, lambda listing, e: e.is_output and fetcher.is_new(listing, e))
    if fetcher.is_complete:
        _note_delivery(context, job, everything=False)
    if paths[1:]:
        context.notify(f"brought back {len(paths):,} files in {shown(os.path.commonpath(paths))}")
    elif paths:
        context.notify(f"brought back {shown(paths[0])}")


def bring_for_follower(context: Context, job: StoredJob, workdir: str, named: list[str]) -> None:
    """Put an ended job's outputs in the folder where another is about to run in place."""
    fetcher = _Fetch(context, job, None, workdir)
    paths = fetcher.bring(None, lambda listing, entry: entry.is_output)
    for name in named:
        place = os.path.join(workdir, name)
        if os.path.isfile(place) and place not in paths:
            raise Refused(
                f"{shown(place)} is not the output of job {job.id}",
                fix="Move it aside, or do without 'after'.",
            )
    if fetcher.has_diverted:
        raise Refused(
            f"the outputs of job {job.id} are not all in their places in {workdir}",
            fix="Move aside the files that stay, or do without 'after'.",
        )


def relay(
    context: Context, job: StoredJob, is_wanted: Callable[[str], bool]
) -> tuple[dict[str, str], list[str]]:
    """Copy an ended job's wanted outputs to its folder here, for a follower on another target.

    Gives each one's path by its name for the follower, and the names of the inputs that the job
    left unchanged among its outputs.
    """
    left_inputs: list[str] = []
    is_array, folder = context.store.run(job).job.is_array, context.store.folder(job)
    files: dict[str, str] = {}
    for listing in listings(context, job):
        names = {
            entry: f"gpulane-out/{job.id}/{entry.task}/{entry.path}" if is_array else entry.path
            for entry in listing.entries
            if entry.is_output and entry.has_content
        }
        if not is_array:
            left_inputs += [entry.path for entry in listing.left_inputs]
        wanted = [entry for entry, name in names.items() if is_wanted(name)]
        places = {entry: _relay_place(folder, listing.disk, entry) for entry in wanted}
        files |= {names[entry]: place for entry, place in places.items()}
        for batch in _batches([entry for entry in wanted if not os.path.exists(places[entry])]):
            with tempfile.TemporaryDirectory(dir=folder.path) as drafts:
                for entry, draft in _receive(listing.disk, batch, drafts).items():
                    move(draft, places[entry])
    return files, left_inputs


def _relay_place(folder: JobFolder, disk: Disk, entry: Entry) -> str:
    """Where a file lies here. A copy is named by a hash, since a Mac takes A and a for one name."""
    if not disk.host:
        return f"{disk.folder}/work/{entry.task}/{entry.source}"
    return folder.file("relayed", str(entry.task), sha256(os.fsencode(entry.source)).hexdigest())


def _note_delivery(context: Context, job: StoredJob, *, everything: bool) -> None:
    """Record that an ended job's outputs, or all its files, are here, unless it was retried."""
    if job.has_ended:
        with context.store.editing(job.id) as current:
            if current.round == job.round:
                current.is_delivered = True
                if everything:
                    current.fetched_round = job.round


class _Fetch:
    """Copies a job's files to the folder `to`, or else to its workdir or the one given.

    An array's tasks get a folder each, unless `merge` is given.
    """

    def __init__(
        self,
        context: Context,
        job: StoredJob,
        to: str | None,
        workdir: str = "",
        *,
        merge: bool = False,
    ) -> None:
        self._context, self._job = context, job
        self._described = described = context.store.run(job).job
        base = os.path.abspath(to or workdir or described.workdir)
        own = os.path.join(base, "gpulane-out", job.id)
        self._by_task = described.is_array and not merge
        self._root = own if self._by_task and not to else base
        has_params = described.has_params
        self._writes_params = has_params and self._by_task and not workdir
        self._copies = Copies(context.store.database, job.id)
        submitted_ns = context.store.folder(job).submitted_ns()
        self._placer = Placer(self._root, own, submitted_ns, described.outputs, self._copies)
        self._paths: list[str] = []
        self._done = self._total = 0
        self.is_complete = True  # nothing that the tasks are known to have left was missing

    @property
    def has_diverted(self) -> bool:
        return self._placer.has_diverted

    def is_new(self, listing: FolderListing, entry: Entry) -> bool:
        """Whether this version has yet to be brought here, whatever has become of it since."""
        return not any(
            copy.version == entry.version and copy.place.startswith(os.path.join(self._root, ""))
            for copy in listing.copies_of(entry)
        )

    def bring(
        self, only: int | None, is_wanted: Callable[[FolderListing, Entry], bool]
    ) -> list[str]:
        """Bring the wanted files of every task, or of one. Gives their paths here."""
        try:
            for listing in listings(self._context, self._job, only):
                entries = (e for e in listing.entries if only is None or not e.is_shared)
                self._bring(listing, [e for e in entries if is_wanted(listing, e)])
        except OSError as error:
            raise GpulaneError(
                f"the files can't be written to {self._root}: {error.strerror or error}",
                fix=f"Job {self._job.id} keeps them. 'gpulane fetch --to FOLDER' puts them "
                "elsewhere.",
            ) from error
        finally:
            for notice in self._placer.notices():
                self._context.notify(notice)
        return self._paths

    def _bring(self, listing: FolderListing, entries: list[Entry]) -> None:
        self._report_links(entries)
        self._report_losses(listing)
        missing = []
        for entry in entries:
            if entry.kind == EntryKind.EMPTY_FOLDER:
                self._placer.make_folder(self._name(entry))
            elif entry.has_content and self._is_in_place(listing, entry):
                self._paths.append(self._path(entry))
            elif entry.has_content:
                missing.append(entry)
        self._total += sum(entry.size for entry in missing)
        for batch in _batches(missing):
            for reads_left in reversed(range(_READS_OF_A_CHANGING_FILE)):
                batch = self._bring_batch(listing, batch, is_last_read=not reads_left)
                if not batch:
                    break
        if missing:
            self._context.on_transfer("Fetching", self._total, self._total)
        if self._writes_params:
            own = (entry for entry in entries if entry.has_content and not entry.is_shared)
            self._write_params(listing, {entry.task for entry in own})

    def _write_params(self, listing: FolderListing, tasks: set[int]) -> None:
        """Put the values of these tasks beside their files."""
        own: dict[int, set[str]] = {task: set() for task in tasks}
        for entry in listing.entries:
            own.get(entry.task, set()).add(entry.path.partition("/")[0])
        if not own or not os.path.isdir(self._root):
            return
        with tempfile.TemporaryDirectory(prefix=".gpulane-", dir=self._root) as drafts:
            for task, names in own.items():
                draft = Path(drafts, "params")
                draft.write_bytes(params_content(self._described.params(task)))
                self._placer.place(str(draft), f"{task}/{params_name(names)}", lambda _: False)

    def _bring_batch(
        self, listing: FolderListing, batch: list[Entry], *, is_last_read: bool
    ) -> list[Entry]:
        """Bring these files. Gives the newer versions of those that changed meanwhile."""
        os.makedirs(self._root, exist_ok=True)
        again, made = [], []
        with tempfile.TemporaryDirectory(prefix=".gpulane-", dir=self._root) as folder:
            drafts = _receive(listing.disk, batch, folder, self._advance)
            now = self._listed_again(listing, batch)
            try:
                for entry in batch:
                    newer = now.get((entry.task, entry.path), entry)
                    if newer.version != entry.version and not is_last_read:
                        again.append(newer)
                    elif entry in drafts:
                        made.append(self._place(listing, entry, drafts[entry], newer))
                    else:
                        self.is_complete = False
                        place = listing.disk.place(entry.task)
                        self._context.notify(f"warning: {entry.path} is gone from {place}")
            finally:
                self._copies.add(made)
        return again

    def _listed_again(
        self, listing: FolderListing, batch: list[Entry]
    ) -> dict[tuple[int, str], Entry]:
        """The files of the batch's running tasks as they are now, by task and path."""
        tasks = [listing.tasks[index] for index in {entry.task for entry in batch}]
        running = [task for task in tasks if not task.has_ended]
        latest = listing.disk.entries(self._described, running) if running else []
        return {(entry.task, entry.path): entry for entry in latest if entry.has_content}

    def _advance(self, size: int) -> None:
        self._done += size
        self._context.on_transfer("Fetching", min(self._done, self._total), self._total)

    def _place(self, listing: FolderListing, entry: Entry, draft: str, newer: Entry) -> Copy:
        """Put a draft in its place. `newer` is the file's entry from after it was read."""
        is_whole = newer.version == entry.version
        if not is_whole:
            self._context.notify(
                f"warning: the task keeps writing to {entry.path}, so this copy may be incomplete"
            )
        place = self._placer.place(draft, self._name(entry), partial(self._is_ours, listing, entry))
        self._paths.append(place)
        return Copy(
            task=entry.task,
            path=entry.path,
            version=entry.version if is_whole else "",
            place=place,
            signature=signature(place),
        )

    def _is_ours(self, listing: FolderListing, entry: Entry, path: str) -> bool:
        """Whether the file is an untouched copy from this job, or from one earlier in its chain."""
        if any(copy.place == path and copy.is_intact() for copy in listing.copies_of(entry)):
            return True
        if self._writes_params and holds_params(path, self._described.params(entry.task)):
            return True
        return not self._earlier_stages.isdisjoint(self._copies.jobs_at(path))

    @cached_property
    def _earlier_stages(self) -> set[str]:
        """The ids of the jobs that this one takes outputs from, directly or through others."""
        found, ahead = set(), [*self._job.takes_from]
        while ahead:
            if (other := ahead.pop()) not in found:
                found.add(other)
                if earlier := self._context.store.get(other):
                    ahead += earlier.takes_from
        return found

    def _is_in_place(self, listing: FolderListing, entry: Entry) -> bool:
        """Whether an untouched copy of this version is where the file belongs."""
        path = self._path(entry)
        return any(
            (copy.version, copy.place) == (entry.version, path) and copy.is_intact()
            for copy in listing.copies_of(entry)
        )

    def _report_losses(self, listing: FolderListing) -> None:
        """Warn of tasks that are known to have left outputs, and now have none."""
        found = {entry.task for entry in listing.entries if entry.is_output}
        lacking = [i for i, task in listing.tasks.items() if task.has_outputs and i not in found]
        if lacking:
            self.is_complete = False
            more = f", as are those of {len(lacking) - 1:,} more tasks" if lacking[1:] else ""
            place = listing.disk.place(lacking[0])
            self._context.notify(f"warning: the outputs in {place} are gone{more}")

    def _report_links(self, entries: list[Entry]) -> None:
        """Tell of the links that lead to none of the task's files, and so are not brought."""
        aliases = (entry for entry in entries if entry.kind == EntryKind.ALIAS)
        followed = {
            (e.task, str(path)) for e in aliases for path in PurePosixPath(e.path, "_").parents
        }
        links = [
            e for e in entries if e.kind == EntryKind.LINK and (e.task, e.path) not in followed
        ]
        if links:
            first = f"{links[0].path} -> {links[0].source or 'nothing'}"
            self._context.notify(
                f"{len(links):,} links are left out, such as {first}"
                if links[1:]
                else f"the link {first} is left out"
            )

    def _name(self, entry: Entry) -> str:
        return f"{entry.task}/{entry.path}" if self._by_task and not entry.is_shared else entry.path

    def _path(self, entry: Entry) -> str:
        return os.path.join(self._root, self._name(entry))


def _receive(
    disk: Disk, batch: list[Entry], folder: str, advance: Callable[[int], None] = lambda size: None
) -> dict[Entry, str]:
    """Copy the files that still exist into the folder. Gives the path of each one's draft."""
    wanted: dict[str, list[Entry]] = {}
    for entry in batch:
        wanted.setdefault(f"{entry.task}/{entry.source}", []).append(entry)
    drafts: dict[Entry, str] = {}
    received: dict[str, str] = {}
    with disk.reading(list(wanted)) as stream:
        for member in stream:
            # tar sends a file with several names once.
            name = os.path.normpath(member.name)
            content = os.path.normpath(member.linkname) if member.islnk() else name
            for entry in wanted.get(name, ()):
                draft = os.path.join(folder, str(len(drafts)))
                if content in received:
                    drafts[entry] = shutil.copy2(received[content], draft)
                elif member.isfile():
                    _write(stream, member, draft, advance)
                    drafts[entry] = received[name] = draft
    return drafts


def _write(
    stream: tarfile.TarFile, member: tarfile.TarInfo, draft: str, advance: Callable[[int], None]
) -> None:
    content, mode = stream.extractfile(member), member.mode & 0o777 | 0o600
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        while content and (block := content.read(_BLOCK_BYTES)):
            advance(file.write(block))
    os.utime(draft, (member.mtime, member.mtime))


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """The entries in groups of limited size and number, one for each transfer."""
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        if batch and (size + entry.size > _BATCH_BYTES or len(batch) == _BATCH_FILES):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.size
    if batch:
        yield batch
