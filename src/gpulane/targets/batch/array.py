"""Plan and explain jobs for a scheduler that has job arrays, and whose nodes share its files."""

from __future__ import annotations

import posixpath
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from shlex import quote
from typing import ClassVar, Generic

from msgspec import Struct
from msgspec.structs import replace

from gpulane.formats.contract import ArraySyntax
from gpulane.formats.numbering import Numbering, as_ranges
from gpulane.gpu.card import Host
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.launch.script import launcher
from gpulane.launch.site import Run, Site
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.cards import availability
from gpulane.targets.batch.carrier import H
from gpulane.targets.batch.handle import PREVIOUS, SUBMITTED, Part, split
from gpulane.targets.batch.spool import Place
from gpulane.targets.batch.target import BatchRequest, BatchTarget
from gpulane.targets.contract import Submission
from gpulane.targets.packing import with_workers

Command = tuple[str, ...]


class Array(Struct, frozen=True, kw_only=True):
    """One part of a job, as its submit command must ask for it."""

    script: str  # the batch script's name in the job's folder, or its path
    first: int  # the unit of its first element, which the script must be given
    count: int  # its elements
    # Their indices, as directives list them. None where the native file's own directive says all.
    indices: str | None
    limit: int | None = None  # the most elements that may run at once
    after: tuple[str, ...] = ()  # ids that must end first; the launcher checks that they succeeded
    # Those of them that have workers, whose spares are cancelled though all has gone well.
    after_workers: tuple[str, ...] = ()
    previous: str | None = None  # the id of the part before, if that must end first too
    is_held: bool = False  # it must wait for the release command
    is_last: bool = True


class ArrayPlan(Struct, Generic[H], frozen=True, kw_only=True):
    """One round of a job in a scheduler's own terms."""

    handle: H  # with the scheduler's own fields, if it has any
    site: Site  # for the launcher
    # The batch script. It runs launch.sh in the job's folder, for the unit of its element.
    script: str
    submit_command: Callable[[Array], Command]
    shell_command: Command = ()  # runs launch.sh on a terminal, if the target supports `shell`
    array_size: int | None = None  # the site's cap on the elements of one array
    # In place of the target's `release`. An empty one is for a job that its user holds.
    release: Command | None = None
    warnings: tuple[str, ...] = ()


class ArrayTarget(BatchTarget[H]):
    """Sends each round as one array, or as several where the site caps their size.

    Several are sent held and then released, so that all run or none does. Under `max_parallel`
    each waits for the one before, since a scheduler limits each array by itself.
    """

    script_suffix: ClassVar[str] = "sh"
    array_syntax: ClassVar[ArraySyntax] = ArraySyntax("")  # for `Array.indices`
    # The command that lets held jobs go, given their ids with commas between. Without one, arrays
    # are sent unheld.
    release: ClassVar[Command] = ()

    @abstractmethod
    def plan_arrays(self, submission: Submission, place: Place) -> ArrayPlan[H]:
        """Put `place.run` in the scheduler's terms. It may `ask`, but must change nothing.

        Raises Refused for a job that the site can't run.
        """

    def survey_for(self, handle: H) -> tuple[list[Host], list[str]]:
        """For a job that waits: the hosts, and the scheduler's own reasons as sentences."""
        return self.hosts(), []

    def may_requeue(self, job: Job) -> bool:
        """Whether this job's launchers can get new allocations, which workers need."""
        return False

    def unit_running(self, job: StoredJob, task: Task) -> int:
        """The unit in which a running task is."""
        run = self.run_of(job)
        if not run.job.workers:
            return run.unit_of(task.index) or 0
        claim = f"{self.folder_of(job)}/claims/{run.round}/{run.position_of(task.index)}"
        return int(self.ask(f"readlink {quote(claim)}")[0].text.rpartition(".")[2])

    def packed(self, job: Job, tasks: int) -> Job:
        if tasks == 1 or self.may_requeue(job):
            return with_workers(job, tasks, self.hosts)
        self.on_notice(
            f"warning: 'pack.auto' on {self.entry.name}: the job can't be queued again when its "
            "time is up, so the tasks are spread evenly beforehand"
        )
        return super().packed(job, tasks)

    def tidy(self, job: StoredJob) -> None:
        handle = self.handle_of(job)
        if self.run_of(job).job.workers and job.has_ended and handle.open_ids:
            states = self.parse_queue(self.ask(self.queue_script([handle]))[0].text)
            if any(state.id in handle.ids and state.phase == "pending" for state in states):
                self._cancel_all(handle)
        super().tidy(job)

    def plan(self, submission: Submission) -> BatchRequest[H]:
        self.refuse_after_in_shell(submission)
        place = self.spool.place(submission)
        run, plan = place.run, self.plan_arrays(submission, place)
        script, written = f"job.{run.round}.{self.script_suffix}", run.job.as_written
        parts = own_parts(run, plan.array_size, self.array_syntax) or split(
            run.units, plan.array_size
        )
        release = self.release if plan.release is None else plan.release
        is_held = bool(release) and len(parts) > 1
        release = (*release, SUBMITTED) if is_held else ()
        submit_folder, output_folders = _own_folders(place)
        if run.interactive:
            files, commands = {}, [plan.shell_command]
        else:
            after = [id for job in submission.after for id in self.handle_of(job).queued_ids]
            path = f"{place.folder}/{script}" if submit_folder else script
            asked = arrays(run, parts, path, after, is_held, self.array_syntax.lowest)
            worked = [job for job in submission.after if self.run_of(job).job.workers]
            spared = tuple(id for job in worked for id in self.handle_of(job).queued_ids)
            asked = [replace(array, after_workers=spared) for array in asked]
            files, commands = {script: plan.script}, list(map(plan.submit_command, asked))
            if release:
                commands.append(release)
        if written and written.script:
            files["script"] = written.script
        handle = replace(plan.handle, script=script, parts=parts, release=release)
        return BatchRequest(
            files=files | {run.launcher_name: launcher(run, plan.site)},
            commands=tuple(commands),
            warnings=plan.warnings,
            handle=self.placed(handle, submission, place),
            submit_folder=submit_folder,
            output_folders=output_folders,
        )

    def explain(self, job: StoredJob) -> list[str]:
        if job.has_ended:
            return self.scheduler_log(job)
        handle = self.handle_of(job)
        if "pending" not in job.counts or not handle.queued_ids:
            return []
        hosts, reasons = self.survey_for(handle)
        return availability(self.run_of(job).job, hosts, is_judged=handle.is_judged) + reasons


def unit_word(run: Run, syntax: ArraySyntax) -> str:
    """A shell word for the unit of an array's element. $1 is the first unit of its part."""
    if own := _own_indices(run):
        return Numbering(syntax.variable, tuple(own)).task_word
    return f'"$(($1 + {syntax.variable} - {syntax.lowest}))"' if run.job.is_array else "0"


def _own_indices(run: Run) -> list[range]:
    """The native indices of this round's units, if the file's array goes as it is written."""
    written = run.job.as_written
    spans = [range(*each) for each in written.indices] if written else []
    if not spans or not run.again:
        return spans
    indices = list(chain(*spans))
    return as_ranges(indices[task] for task, _ in run.again)


def own_parts(run: Run, most: int | None, syntax: ArraySyntax) -> list[Part]:
    """The parts that hold `_own_indices`: one, or as few as the scheduler allows."""
    size, parts = most or run.units, list[Part]()
    for whole in _own_indices(run):
        for span in (whole[at : at + size] for at in range(0, len(whole), size)):
            indices = ((span.start - syntax.lowest, span.stop - syntax.lowest, span.step),)
            last = parts[-1] if parts else Part(0, 0)
            if parts and syntax.takes_lists and last.count + len(span) <= size:
                parts[-1] = Part(last.first, last.count + len(span), None, last.indices + indices)
            else:
                parts.append(Part(last.first + last.count, len(span), None, indices))
    return parts


def _own_folders(place: Place) -> tuple[str | None, tuple[str, ...]]:
    """Where a native script is submitted from, and the folders of its output files."""
    job = place.run.job
    if not job.as_written or not job.is_written("streams"):
        return None, ()
    workdir = place.workdir or job.workdir
    folders = (posixpath.join(workdir, folder) for folder in job.as_written.output_folders)
    return job.as_written.submit_folder or workdir, tuple(folders)


def arrays(
    run: Run, parts: Sequence[Part], script: str, after: Sequence[str], is_held: bool, lowest: int
) -> list[Array]:
    """What to ask for each part. `after` has the scheduler's ids of the jobs before."""
    most = run.job.workers or run.job.max_parallel
    limit = most if most and most < run.units else None
    is_as_written = run.job.is_written("array") and len(parts) == 1 and not run.again
    own = run.job.as_written.max_parallel if run.job.as_written else None
    is_as_written = is_as_written and most == own

    def indices(part: Part) -> str:
        spans = part.indices or [(0, part.count, 1)]
        own = tuple(range(start + lowest, stop + lowest, step) for start, stop, step in spans)
        return Numbering("", own).text

    return [
        Array(
            script=script,
            first=part.first,
            count=part.count,
            indices=None if is_as_written else indices(part),
            limit=limit,
            after=tuple(after),
            previous=PREVIOUS if limit and part.first else None,
            is_held=is_held,
            is_last=part == parts[-1],
        )
        for part in parts
    ]
