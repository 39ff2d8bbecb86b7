"""How files travel on HTCondor: archives by its file transfer, logs and records in streams."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from shlex import quote

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.job.spans import numbers_in
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.schedulers.htcondor import arrivals, streams, units
from gpulane.schedulers.htcondor.handle import HTCondorHandle
from gpulane.schedulers.htcondor.peeking import Peeker
from gpulane.schedulers.htcondor.streams import Start
from gpulane.store.folder import STREAMS
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.carrier import Archives
from gpulane.targets.batch.handle import PartState
from gpulane.targets.batch.merge import Records
from gpulane.targets.batch.target import BatchTarget
from gpulane.targets.contract import Submission
from gpulane.targets.files.disk import Disk
from gpulane.targets.outcome import LostFiles
from gpulane.transport.shell import Transport

_PATIENCE_S = 3600  # packing a large folder prints nothing
_STREAM = re.compile(r"(\d+) stream\.\d+\.(\d+)\.(\d+)\.out$", re.MULTILINE)  # size, unit, start
_UNLOGGED = PartState(id="", phase="pending")


class StreamedFiles(Archives[HTCondorHandle]):
    """Mirrors each launcher's streams, and counts a result only once its archive has arrived."""

    def __init__(self, target: BatchTarget[HTCondorHandle]) -> None:
        super().__init__(target)
        self._peeker = Peeker(target)

    def prepare(self, submission: Submission, handle: HTCondorHandle) -> None:
        super().prepare(submission, handle)
        transport, folder, run = self.target.transport, handle.folder, submission.run
        if not run.interactive:
            packed = _pack_for_retry(transport, folder, run) if run.again else ()
            _run(transport, folder, units.making(folder, run, packed))
        if run.follows:  # A gate gathers their outputs later, but the file must be there already.
            gathering = "true >followed.tar" if submission.after else "/bin/sh ./gather.sh"
            _run(transport, folder, f"cd {quote(folder)} && {gathering}")

    def records_script(self, job: StoredJob, handle: HTCondorHandle) -> str:
        return units.listing(handle.folder, job.round, handle.skipping)

    def has_begun(self, output: str) -> bool:
        return bool(_STREAM.search(output))

    def records(
        self, job: StoredJob, handle: HTCondorHandle, output: str, states: Sequence[PartState]
    ) -> Records:
        sizes = {
            (job.round, int(unit), int(start)): int(size)
            for size, unit, start in _STREAM.findall(output)
        }
        run, folder = self.target.run_of(job), self.target.store.folder(job)
        own = list(filter(handle.owns, states))
        is_queued, by_unit = any(state.is_live for state in own), handle.by_unit(own)
        is_streamed = handle.extra.is_streamed
        if not is_streamed:
            sizes = self._with_peeked(job, handle, sizes, by_unit)
        logged = {unit: by_unit.get(unit, _UNLOGGED) for _, unit, _ in sizes}
        phases = {unit: state.phase for unit, state in logged.items()}
        over = {unit for unit, state in logged.items() if not (is_queued and state.is_live)}
        catch_up = partial(self.target.spool.catch_up, folder, handle)
        mirrored = streams.records(folder, job.token, sizes, phases, over, catch_up)
        home, texts, lost_files = units.arrived(output), {}, {}
        for unit, starts in mirrored.items():
            has_ended = phases[unit] == "ended"
            checked = arrivals.check(
                starts, home, is_pack=units.is_pack(run), is_over=unit in over, has_ended=has_ended
            )
            texts[unit] = checked.record
            cause = logged[unit].reason if unit in over and not has_ended else None
            for attempt, has_exited in checked.without_files.items():
                lost_files[attempt] = LostFiles(has_exited, cause)
        # A task that ran in a folder of the pool's own has nothing to send back.
        lost_files = {} if run.has_remote_workdir else lost_files
        return Records(texts, lost_files, arrive_at_end=not is_streamed)

    def milestones(self, jobs: Sequence[StoredJob]) -> list[int]:
        """The size of each single unit's event log, which grows only a few times."""
        target = self.target
        single = (job for job in jobs if target.run_of(job).units == 1)
        return [streams.size_of(target.handle_of(job).event_log) for job in single]

    def pull_logs(self, job: StoredJob, tasks: Sequence[Task]) -> None:
        target, folder = self.target, self.target.store.folder(job)
        begun = [
            task for task in tasks if task.started or task.attempt > 1 or task.state == "running"
        ]
        runs = (target.run_of(replace(job, round=round)) for round in range(1, job.round + 1))
        starts = dict(each for run in runs for each in streams.starts_of(folder, run, begun))
        target.spool.catch_up(folder, target.handle_of(job), streams.names(starts))
        if not (handle := target.handle_of(job)).extra.is_streamed:
            running = (task.index for task in tasks if task.state == "running")
            for unit in sorted(
                {u for u in map(target.run_of(job).unit_of, running) if u is not None}
            ):
                self._peek(job, handle, unit, is_for_record=False)
        for start, task in starts.items():
            is_last = job.has_ended or (task.has_ended and target.run_of(job).job.pack == 1)
            for stream in STREAMS:
                streams.mirrored(folder, job.token, start, stream, is_last=is_last)

    def disks(self, job: StoredJob, tasks: Sequence[Task]) -> Iterator[tuple[Disk, Sequence[Task]]]:
        folder, run = self.target.folder_of(job), self.target.run_of(job)
        receiving = units.receiving(folder, run, (task.index for task in tasks))
        _run(self.target.transport, folder, receiving)
        yield from super().disks(job, tasks)

    def tidy(self, job: StoredJob) -> None:
        """Also empties the units' folders. Archives that can't be passed on stay where they are."""
        super().tidy(job)
        folder = self.target.folder_of(job)
        script = (
            f"rm -f {quote(folder)}/followed.tar\n{units.emptying(folder, job.token, job.round)}"
        )
        self.target.transport.run(script, patience_s=_PATIENCE_S)

    def _with_peeked(
        self,
        job: StoredJob,
        handle: HTCondorHandle,
        sizes: Mapping[Start, int],
        states: Mapping[int, PartState],
    ) -> dict[Start, int]:
        """`sizes` with the starts that only condor_tail has shown, after a look at new ones."""
        folder, is_pack = self.target.store.folder(job), units.is_pack(self.target.run_of(job))
        under_way = {
            start[1] for start in streams.mirrored_starts(folder, job.round) if not sizes.get(start)
        }
        for unit, state in states.items():
            if state.phase == "running" and (is_pack or unit not in under_way):
                self._peek(job, handle, unit, is_for_record=True)
        settled = numbers_in(handle.settled)
        seen = (
            start for start in streams.mirrored_starts(folder, job.round) if start[1] not in settled
        )
        return {**dict.fromkeys(seen, 0), **sizes}

    def _peek(
        self, job: StoredJob, handle: HTCondorHandle, unit: int, *, is_for_record: bool
    ) -> None:
        """Mirror what a running unit has printed. Its first line tells which start that is."""
        folder, run = self.target.store.folder(job), self.target.run_of(job)
        for stream in STREAMS[:1] if is_for_record else STREAMS:
            printed = self._peeker.look((handle.ids[0], unit), stream, is_hurried=is_for_record)
            if start := streams.start_that_printed(run, unit, printed):
                streams.mirrored(folder, job.token, start, stream, is_last=False).feed([printed])


def _pack_for_retry(transport: Transport, folder: str, run: Run) -> set[int]:
    """Make an archive of each retried task that has a folder, and give those tasks."""
    if run.overlaps:  # the units of other tasks may yet need their archives
        _run(transport, folder, units.receiving_all(folder, run.token))
    else:
        _run(transport, folder, units.emptying(folder, run.token, run.round - 1))
    listed = transport.run(f"cd {quote(folder)} && ls work tasks | grep -v '[.].*[.]'").text
    kept = set(map(int, re.findall(r"^(\d+)(?:\.tar)?$", listed, re.MULTILINE)))
    tasks = [
        Task(index=index, attempt=attempt - 1, state="failed")
        for index, attempt in run.again
        if index in kept
    ]
    Disk.through(transport, folder).pack(run.job, tasks)
    return {task.index for task in tasks}


def _run(transport: Transport, folder: str, script: str) -> None:
    reply = transport.run(script, patience_s=_PATIENCE_S)
    if reply.code:
        where = f"{folder} on {transport.place}"
        raise Refused(f"the job's files can't be put in place in {where}: {reply.complaint}")
