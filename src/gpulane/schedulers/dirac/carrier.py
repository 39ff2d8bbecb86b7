"""How files travel on DIRAC: out in an input sandbox, and back in an output sandbox at the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.job.task import Task
from gpulane.schedulers.dirac import sandbox, status
from gpulane.schedulers.dirac.format.write import can_share_a_file
from gpulane.schedulers.dirac.handle import DiracHandle
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.carrier import Archives
from gpulane.targets.batch.handle import Part, PartState, split
from gpulane.targets.batch.merge import Records
from gpulane.targets.batch.target import BatchTarget
from gpulane.targets.contract import Submission
from gpulane.targets.files.disk import Disk

if TYPE_CHECKING:
    from gpulane.schedulers.dirac.target import DiracTarget


class Sandboxes(Archives[DiracHandle]):
    """Each poll unpacks the sandboxes of ended jobs as a launcher on a shared disk would write."""

    target: DiracTarget

    def __init__(self, target: BatchTarget[DiracHandle]) -> None:
        super().__init__(target)
        self._told: set[tuple[str, int]] = set()  # tasks that the user knows to have no sandbox

    def parametric_sets(self, submission: Submission, folder: str) -> list[Part]:
        """Divide the units among JDL files. In a retry, each set's earlier files must fit too."""
        run, settings = submission.run, self.target.settings
        if not can_share_a_file(run.job.native.get("dirac", ()), run.job):
            return split(run.units, 1)
        if run.round == 1 or run.units == 1:
            return split(run.units, settings.max_parametric)
        job, tasks = self._before_retry(submission)
        sizes: Counter[int] = Counter()
        for disk, some in self.disks(job, tasks):
            for entry in disk.entries(run.job, some):
                sizes[entry.task] += entry.size + sandbox.ENTRY_BYTES
        shared = self.target.transport.run(sandbox.shared_size_script(folder)).text
        room = sandbox.usable_bytes(settings.max_sandbox)
        room -= sum(int(line.split()[0]) << 10 for line in shared.splitlines())
        return sandbox.split_by_size(run, settings.max_parametric, sizes, room)

    def prepare(self, submission: Submission, handle: DiracHandle) -> None:
        super().prepare(submission, handle)
        if submission.run.round == 1:
            self._fill(submission, handle)
            return
        job, tasks = self._before_retry(submission)
        unreturned = self._collect_late(job, tasks)
        Disk.through(self.target.transport, handle.folder).pack(submission.run.job, tasks)
        self._fill(submission, handle)
        self.target.ask(status.closing_script(handle.folder, unreturned))

    def records(
        self, job: StoredJob, handle: DiracHandle, output: str, states: Sequence[PartState]
    ) -> Records:
        return replace(super().records(job, handle, output, states), arrive_at_end=True)

    def pull_logs(self, job: StoredJob, tasks: Sequence[Task]) -> None:
        self._collect_late(job, tasks)
        super().pull_logs(job, [task for task in tasks if task.has_ended])

    def disks(self, job: StoredJob, tasks: Sequence[Task]) -> Iterator[tuple[Disk, Sequence[Task]]]:
        self._collect_late(job, tasks)
        return super().disks(job, tasks)

    def tidy(self, job: StoredJob) -> None:
        self.target.transport.run(sandbox.clearing_script(self.target.folder_of(job)))
        super().tidy(job)

    def _fill(self, submission: Submission, handle: DiracHandle) -> None:
        """Make the input sandboxes. A retry whose earlier files don't fit needs --force."""
        target, run = self.target, submission.run
        most_mib = target.settings.max_sandbox
        [reply] = target.ask(
            sandbox.filling_script(handle.folder, run, handle.extra.sets, most_mib)
        )
        too_big = [int(name.removesuffix(".tar")) for name in reply.text.split()]
        if not too_big:
            return
        problem = (
            f"the files of {sandbox.listed(too_big)} don't fit beside the inputs in DIRAC's "
            f"sandbox of {most_mib} MiB"
        )
        if not submission.force:
            target.ask(sandbox.clearing_script(handle.folder))
            raise Refused(
                f"{problem}, so the next attempt can't have them",
                fix=f"'gpulane retry --force {run.id}' starts it from the inputs alone. "
                f"'gpulane fetch {run.id} --all' first saves what it may overwrite.",
            )
        target.on_notice(f"warning: {problem}, so the next attempt starts without them")

    def _collect_late(self, job: StoredJob, tasks: Sequence[Task]) -> list[Task]:
        """Collect for the tasks that ended with no record, and give those that have no sandbox.

        A job that DIRAC stops is reported as ended before its sandbox is there.
        """
        stopped = {task.index: task for task in tasks if task.has_ended and not task.started}
        if not stopped:
            return []
        target = self.target
        run, handle = target.run_of(job), target.handle_of(job)
        by_id: dict[str, list[Task]] = {}
        for part in handle.parts:
            own = [stopped[task] for task in sandbox.tasks_of(run, part) if task in stopped]
            if part.id and own:
                by_id[part.id] = own
        ids = target.ask(status.collecting_script(handle, list(by_id)))[0].text.split()
        missing = [task for id in ids for task in by_id[id]]
        if untold := {(job.id, task.index) for task in missing} - self._told:
            self._told |= untold
            target.on_notice(
                f"DIRAC has no log and no files of {sandbox.listed(task for _, task in untold)} of "
                f"job {job.id}. A task that is killed sends them once it has stopped, if it had "
                "started, and the server purges them after some weeks"
            )
        return missing

    def _before_retry(self, submission: Submission) -> tuple[StoredJob, list[Task]]:
        """The job and the tasks of a retry, as the round before left them."""
        store = self.target.store
        job = store.find(submission.run.id)
        return job, [store.task(job, index) for index, _ in submission.run.again]
