"""Follow the jobs of a submit file that went as it is. HTCondor itself moves their files."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from gpulane.job.spans import numbers_in
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.schedulers.htcondor import gate, streams
from gpulane.schedulers.htcondor.handle import HTCondorHandle
from gpulane.schedulers.htcondor.peeking import Peeker
from gpulane.schedulers.htcondor.verbatim import history, request
from gpulane.schedulers.htcondor.verbatim.endangered import Endangered
from gpulane.schedulers.htcondor.verbatim.history import JobId, Start
from gpulane.schedulers.htcondor.verbatim.saving import SavedFiles
from gpulane.store.folder import Stream
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.carrier import Carrier
from gpulane.targets.batch.handle import PartState
from gpulane.targets.batch.merge import Records
from gpulane.targets.batch.target import BatchTarget
from gpulane.targets.contract import Submission
from gpulane.targets.files.disk import Disk

_BEGUN = "begun"
_CLOCK_SLACK_S = 10  # between the submit host and a file server


class OwnTransfers(Carrier[HTCondorHandle]):
    """Makes records of the event log, and logs of the files that the submit file names.

    All of these are on this host, as only a target without SSH sends a file as it is.
    """

    nodes_see_folder = False

    def __init__(self, target: BatchTarget[HTCondorHandle]) -> None:
        super().__init__(target)
        self._peeker = Peeker(target)
        self._read: tuple[tuple[str, int], dict[JobId, list[Start]]] = ("", 0), {}

    def prepare(self, submission: Submission, handle: HTCondorHandle) -> None:
        shutil.rmtree(f"{handle.folder}/work/0", ignore_errors=True)  # links to an earlier round's
        run, endangered = submission.run, Endangered(submission.run.job.workdir, self._last_cluster)
        saved = SavedFiles(handle.folder, self.target.on_notice)
        saved.settle(0)  # what an earlier round has left
        for commands in request.commands_of_each(run, handle.extra.firsts):
            endangered.add_job(commands)
        saved.save(run, endangered, force=submission.force)

    def keep_replaced(self, handle: HTCondorHandle) -> None:
        """Once no job runs, keep the copies of the files that were replaced, and drop the rest."""
        log = ""
        with suppress(OSError):
            log = Path(handle.event_log).read_text(errors="replace")
        began = history.first_return(log)
        SavedFiles(handle.folder, self.target.on_notice).settle(began and began - _CLOCK_SLACK_S)

    def records_script(self, job: StoredJob, handle: HTCondorHandle) -> str:
        return f"! grep -qs '^001 ' {quote(handle.event_log)} || echo {_BEGUN}"

    def has_begun(self, output: str) -> bool:
        return output.strip() == _BEGUN

    def records(
        self, job: StoredJob, handle: HTCondorHandle, output: str, states: Sequence[PartState]
    ) -> Records:
        run, settled = self.target.run_of(job), numbers_in(handle.settled)
        units = (each for each in self._units(run, handle) if each[0] not in settled)
        return Records({unit: history.record(*run.start_at(unit), own) for unit, _, own in units})

    def pull_logs(self, job: StoredJob, tasks: Sequence[Task]) -> None:
        self._copy_logs(job, {task.index for task in tasks})

    def disks(self, job: StoredJob, tasks: Sequence[Task]) -> Iterator[tuple[Disk, Sequence[Task]]]:
        if job.has_ended:
            self._collect(job)
        yield from super().disks(job, tasks)

    def tidy(self, job: StoredJob) -> None:
        """Copy the logs before another job writes to their files, and remove gpulane's own."""
        for path in self._copy_logs(job, None):
            with suppress(OSError):
                os.unlink(path)
        self._collect(job)
        if job.has_ended:
            self.keep_replaced(self.target.handle_of(job))

    def _last_cluster(self) -> int:
        script = "condor_q -allusers -af ClusterId; condor_history -limit 1 -af ClusterId"
        return max(
            map(int, filter(str.isdecimal, self.target.ask_accounts(script).split())), default=0
        )

    def _collect(self, job: StoredJob) -> None:
        if self.target.run_of(job).job.outputs:
            folder = quote(self.target.folder_of(job))
            self.target.transport.run(f"cd {folder} && /bin/sh ./{gate.COLLECTING}")

    def _units(self, run: Run, handle: HTCondorHandle) -> Iterator[tuple[int, JobId, list[Start]]]:
        """Each unit that the event log speaks of, with its job's id and its starts."""
        state = handle.event_log, streams.size_of(handle.event_log)
        if state[1] and state != self._read[0]:
            self._read = state, history.starts(Path(state[0]).read_text(errors="replace"))
        parts = {part.id: part for part in handle.parts}
        for id, own in self._read[1].items() if state[1] else ():
            if (part := parts.get(id[0])) and id[1] < part.count:
                yield part.first + id[1], id, own

    def _copy_logs(self, job: StoredJob, only: set[int] | None) -> list[str]:
        """Bring the logs of these tasks, or of all, up to date. Gives gpulane's own spare files."""
        run, handle = self.target.run_of(job), self.target.handle_of(job)
        folder, spare = self.target.store.folder(job), []
        for unit, id, own in self._units(run, handle):
            task, first = run.start_at(unit)
            if only is not None and task not in only:
                continue
            files = request.stream_files(run, handle.folder, task, id, handle.extra.firsts)
            for stream, path, is_spare in files:
                if own:  # HTCondor empties the file for each start
                    log = folder.log(task, first + len(own) - 1, stream)
                    self._copy(own[-1], id, stream, path, log)
                if is_spare:
                    spare.append(path)
        return spare

    def _copy(self, start: Start, id: JobId, stream: Stream, path: str, log: str) -> None:
        """Add to a log what its file has gained, or else what the running job has printed."""
        changed = os.path.getmtime(path) if os.path.isfile(path) and os.path.getsize(path) else 0
        if start.ended and changed > start.ended + _CLOCK_SLACK_S:
            if not os.path.exists(log):
                _write(log, 0, f"gpulane: {path} has changed since the task ended\n".encode())
        elif changed >= start.began - (_CLOCK_SLACK_S if start.ended else 1):
            with suppress(OSError), open(path, "rb") as file:
                at = file.seek(streams.size_of(log))
                while block := file.read(1 << 20):
                    at += _write(log, at, block)
        elif not start.ended and (printed := self._peeker.look(id, stream)):
            _write(log, 0, printed)
        elif start.ended:
            _write(log, 0, b"")


def _write(path: str, offset: int, data: bytes) -> int:
    """Write bytes at their place, where other clients can only write the same."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        return file.write(data)
