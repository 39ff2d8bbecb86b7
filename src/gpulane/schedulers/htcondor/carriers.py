"""Give each job to the carrier of its kind: with the launcher, or a submit file as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpulane.job.task import Task
from gpulane.schedulers.htcondor.carrier import StreamedFiles
from gpulane.schedulers.htcondor.handle import HTCondorHandle
from gpulane.schedulers.htcondor.verbatim.carrier import OwnTransfers
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.carrier import Carrier
from gpulane.targets.batch.handle import PartState
from gpulane.targets.batch.merge import Records
from gpulane.targets.batch.target import BatchTarget
from gpulane.targets.contract import Submission
from gpulane.targets.files.disk import Disk


class EitherCarrier(Carrier[HTCondorHandle]):
    nodes_see_folder = False

    def __init__(self, target: BatchTarget[HTCondorHandle]) -> None:
        super().__init__(target)
        self._streamed, self._own = StreamedFiles(target), OwnTransfers(target)

    def _for(self, handle: HTCondorHandle) -> Carrier[HTCondorHandle]:
        return self._own if handle.extra.is_verbatim else self._streamed

    def _of(self, job: StoredJob) -> Carrier[HTCondorHandle]:
        return self._for(self.target.handle_of(job))

    def prepare(self, submission: Submission, handle: HTCondorHandle) -> None:
        self._for(handle).prepare(submission, handle)

    def records_script(self, job: StoredJob, handle: HTCondorHandle) -> str:
        return self._for(handle).records_script(job, handle)

    def has_begun(self, output: str) -> bool:
        return self._streamed.has_begun(output) or self._own.has_begun(output)

    def records(
        self, job: StoredJob, handle: HTCondorHandle, output: str, states: Sequence[PartState]
    ) -> Records:
        return self._for(handle).records(job, handle, output, states)

    def milestones(self, jobs: Sequence[StoredJob]) -> list[int]:
        return self._streamed.milestones(jobs)  # both go by the event log

    def pull_logs(self, job: StoredJob, tasks: Sequence[Task]) -> None:
        self._of(job).pull_logs(job, tasks)

    def disks(self, job: StoredJob, tasks: Sequence[Task]) -> Iterator[tuple[Disk, Sequence[Task]]]:
        return self._of(job).disks(job, tasks)

    def tidy(self, job: StoredJob) -> None:
        self._of(job).tidy(job)
