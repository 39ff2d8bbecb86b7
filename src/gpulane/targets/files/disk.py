"""List and read the files that tasks wrote, on any disk where a shell can be run."""

from __future__ import annotations

import os
import tarfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from shlex import quote

from msgspec import Struct

from gpulane.errors import GpulaneError
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.launch import files
from gpulane.launch.files import Entry, EntryKind
from gpulane.transport.shell import Transport, new_mark

Sink = Callable[[bytes], None]
# Runs a script and gives its output to the sink. If the script fails, it gives the complaint.
Shell = Callable[[str, Sink], str | None]

_PATIENCE_S = 3600  # unpacking a large folder prints nothing


class Disk(Struct, frozen=True, kw_only=True):
    """A job's folder on a disk that can be reached."""

    folder: str
    shell: Shell
    host: str = ""  # where that is, for people. Empty for this machine

    @classmethod
    def through(cls, transport: Transport, folder: str) -> Disk:
        def shell(script: str, sink: Sink) -> str | None:
            reply = transport.run(script, sink=sink, patience_s=_PATIENCE_S)
            return reply.complaint if reply.code else None

        return cls(folder=folder, shell=shell, host=transport.place if transport.is_remote else "")

    @classmethod
    def here(cls, folder: str) -> Disk:
        return cls.through(Transport(), folder)

    def place(self, task: int) -> str:
        """Where a task's folder is, as scp would name it."""
        path = f"{self.folder}/work/{task}"
        return f"{self.host}:{path}" if self.host else path

    def entries(self, job: Job, tasks: Sequence[Task]) -> list[Entry]:
        """What these tasks have written so far. Archives that have arrived are unpacked first."""
        return [entry for entry in self.lists(job, tasks) if entry.kind is not EntryKind.INPUT]

    def lists(self, job: Job, tasks: Sequence[Task], *, adopts: bool = False) -> list[Entry]:
        """The tasks' whole lists. With `adopts`, task 0 first gets what any wrote to `..`."""
        mark, output = new_mark(), bytearray()
        script = files.listing_script(job, self.folder, tasks, mark, adopts=adopts)
        self._run(script, output.extend)
        lists = zip(tasks, bytes(output).split(mark.encode()), strict=False)
        return [
            entry
            for task, text in lists
            for entry in files.read_list(task.index, text, is_alone=job.tasks == 1)
        ]

    def pack(self, job: Job, tasks: Sequence[Task]) -> None:
        """Make retry/TASK.tar of each of these ended tasks that has files, for its next attempt."""
        self._run(files.packing_script(job, self.folder, tasks), lambda data: None)

    @contextmanager
    def reading(self, names: Sequence[str], within: str = "") -> Iterator[tarfile.TarFile]:
        """A stream of the files with these names under work/. One that is gone is left out.

        Given another folder as `within`, the names start from there, and links are followed.
        """
        listed = " ".join(quote(os.path.join(".", name)) for name in names)
        tar = "tar -h" if within else "tar"
        script = (
            f"cd {quote(within or f'{self.folder}/work')} || exit\n"
            f"printf '%s\\0' {listed} | TAR_OPTIONS=--no-unquote xargs -0 {tar} -cf -"
        )
        reader, writer = os.pipe()
        errors: list[BaseException] = []

        def send() -> None:
            try:
                with suppress(BrokenPipeError), open(writer, "wb") as pipe:
                    self.shell(script, lambda data: pipe.writelines([data]))
            except BaseException as error:
                errors.append(error)

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        try:
            # xargs may start tar more than once, so the end of one archive is not the stream's.
            with (
                open(reader, "rb") as pipe,
                tarfile.open(fileobj=pipe, mode="r|", ignore_zeros=True, bufsize=1 << 18) as stream,
            ):
                yield stream
        except tarfile.TarError as error:
            sender.join()
            errors.append(GpulaneError(f"files can't be read from {self._where}: {error}"))
        sender.join()
        if errors:
            raise errors[0]

    @property
    def _where(self) -> str:
        return f"{self.folder} on {self.host}" if self.host else self.folder

    def _run(self, script: str, sink: Sink) -> None:
        if complaint := self.shell(script, sink):
            raise GpulaneError(
                f"the tasks' files in {self._where} can't be read: {complaint}",
                fix="Check that disk's free space and your quota. The files stay there.",
            )
