"""This machine as a target."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.gpu.match import fitting
from gpulane.gpu.visible import within
from gpulane.job.model import Job
from gpulane.job.reason import ReasonCode
from gpulane.job.task import Task
from gpulane.launch import image
from gpulane.launch.script import launcher
from gpulane.launch.site import PythonWay, Run, Site
from gpulane.schedulers.local.connection import QueueFiles, connect, connect_or_start
from gpulane.schedulers.local.handle import LocalHandle
from gpulane.schedulers.local.machine import machine, without_gpus
from gpulane.schedulers.local.placement import uuids_of
from gpulane.schedulers.local.settings import LocalSettings
from gpulane.store.home import this_host
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry
from gpulane.targets.capacity import require_capacity
from gpulane.targets.contract import Receipt, Request, Submission, Target

if TYPE_CHECKING:
    from gpulane.transport.line import ScriptLine
    from gpulane.transport.shell import Transport

RUNTIMES = ("docker", "podman", "apptainer", "singularity")
_LOG_LATENCY_S = 0.2
_RESTARTS = 5
_HOW_TO_IGNORE = (
    "If that program may share the card, run 'gpulane targets add {} --scheduler local "
    "--ignore NAME --replace' with the target's other settings, then cancel this job and submit "
    "it again."
)


class LocalRequest(Request, frozen=True, kw_only=True):
    handle: LocalHandle


class LocalTarget(Target[LocalHandle, LocalRequest]):
    """The client's side of the embedded queue.

    Nothing is sent. The queue takes accepted jobs from the store, and writes its news there.
    """

    handle_type = LocalHandle
    settings: LocalSettings

    def __init__(self, entry: TargetEntry, settings: LocalSettings, store: Store) -> None:
        if sys.platform != "linux":
            raise Refused(
                "this machine can't run jobs, since the embedded queue needs Linux",
                fix="Pick a target with --on or GPULANE_TARGET. For a Linux machine with GPUs: "
                "gpulane targets add box --scheduler local --ssh HOST",
            )
        if settings.setup or settings.spool:
            raise BadInput(f"{entry.name} has no 'ssh', so it takes neither 'setup' nor 'spool'")
        super().__init__(entry, settings, store)

    @property
    def shares_files(self) -> bool:
        return True

    @property
    def builds_python(self) -> PythonWay:
        return "beside"

    def workdir_of(self, run: Run) -> str | None:
        """Where the job runs in place. None gives each task a folder of its own."""
        return None if run.job.self_contained else run.job.workdir

    def hosts(self) -> list[Host]:
        from gpulane.schedulers.local.holders import with_holders

        return [with_holders(self._visible(), self.store)]

    def plan(self, submission: Submission) -> LocalRequest:
        run, job = submission.run, submission.run.job
        host = self._visible() if job.gpus.count else without_gpus()
        require_capacity(replace(job, nodes=1), [host], _advice(job, host))  # nodes are its copies
        if run.interactive and job.nodes > 1:
            raise Refused(f"{self.entry.name} can't honour 'nodes': a shell runs on one node")
        cards = fitting(job.gpus, host)
        site = Site(
            folder=submission.folder.path,
            workdir=self.workdir_of(run),
            started_by="queue",
            umask=_umask(),
            runtimes=RUNTIMES,
            simulated=host.simulated,
        )
        _check_installed(job, self.entry.name, submission.folder.path)
        warnings = []
        if job.gpus.share and any(card.exclusive for card in cards):
            warnings.append("cards in exclusive mode are not shared: a task gets one to itself")
        for other in submission.after:
            if (elsewhere := self.handle_of(other).host) != this_host():
                problem = f"can't honour 'after': job {other.id} is on {elsewhere}"
                raise Refused(f"{self.entry.name} {problem}")
        files = {run.launcher_name: launcher(run, site)}
        if run.interactive:
            from gpulane.schedulers.local.shell import placeholder

            files = {
                "shell.sh": files["launch.sh"],
                "launch.sh": launcher(placeholder(submission), replace(site, workdir="/")),
            }
        handle = LocalHandle(host=this_host(), cards=list(uuids_of(cards)))
        return LocalRequest(files=files, warnings=tuple(warnings), handle=handle)

    def submit(self, submission: Submission, request: LocalRequest) -> Receipt:
        if submission.run.has_inputs:
            from gpulane.targets.files.cache import Cache

            Cache(self.store.path).provide(submission)
        if submission.run.job.python:
            from gpulane.targets.python.environments import provide_here

            provide_here(submission, self.store.path, self.on_notice)
        if submission.run.round == 1:
            submission.folder.save_environment()
        return Receipt(handle=request.handle, simulated=bool(self.settings.simulate))

    def recover(self, job: StoredJob, run: Run) -> Receipt | None:
        return None  # the queue takes only the jobs that the store has as accepted

    def accepted(self, job: StoredJob) -> None:
        self._wake_queue()

    def poll(self, jobs: Sequence[StoredJob]) -> list[Progress]:
        """Make sure that the queue is running. It writes the news to the store itself."""
        if self._has_own(jobs):
            self._wake_queue()
        return []

    def changes(self, jobs: Sequence[StoredJob]) -> Generator[bool, None, None]:
        """Follow the queue's saves. No poll is ever due, since this keeps the queue running."""
        if not self._has_own(jobs):
            yield from super().changes(jobs)
        for _ in range(_RESTARTS):
            with closing(connect_or_start(self._files)) as connection:
                yield False
                while connection.wait(_LOG_LATENCY_S):
                    yield False
        raise Unreachable(f"the queue keeps stopping: see {self._files.log}")

    def cancel(self, job: StoredJob) -> None:
        if self._has_own([job]):
            self._wake_queue()

    def cancel_tasks(self, job: StoredJob, tasks: Sequence[Task]) -> bool:
        self.cancel(job)  # the queue finds them in the store, and ends those that wait too
        return False

    def may_overlap(self, job: StoredJob) -> bool:
        return self._has_own([job])

    def explain(self, job: StoredJob) -> list[str]:
        if job.has_ended:
            return []
        if self._has_own([job]):
            advice = _HOW_TO_IGNORE.format(self.entry.name)
            return [advice] if job.reason_code is ReasonCode.GPUS_IN_USE else []
        return [
            f"It is in the queue of {self.handle_of(job).host}. If that has stopped, any gpulane "
            "command there resumes it."
        ]

    def shell(self, job: StoredJob, submission: Submission, request: LocalRequest) -> int:
        from gpulane.schedulers.local.shell import attach

        return attach(self, job, submission, request)

    def enter(
        self, job: StoredJob, task: Task, node: int, script: str, terminal: os.terminal_size | None
    ) -> ScriptLine:
        from gpulane.transport.line import to_program

        if not self._has_own([job]):
            raise Refused(f"job {job.id} runs on {self.handle_of(job).host}", fix="Log in there.")
        there = f'cd "$0" || exit\n{script}'
        return to_program(["/bin/sh", "-c", there, self.folder_of(job)], terminal)

    def common_folder(self) -> tuple[Transport, str]:
        from gpulane.transport.shell import Transport

        return Transport(), self.store.path

    def queue_pid(self) -> int | None:
        """The id of the queue's process, if it is running."""
        if not (connection := connect(self._files)):
            return None
        connection.close()
        return connection.pid

    def stop_queue(self) -> int | None:
        """End the queue's process, and give the id that it had. Running tasks carry on."""
        if not (connection := connect(self._files)):
            return None
        with closing(connection):
            connection.stop_queue()
        return connection.pid

    @property
    def _files(self) -> QueueFiles:
        return QueueFiles(self.store.path)

    def _wake_queue(self) -> None:
        """Have the queue read the store, and start it if need be."""
        connect_or_start(self._files).close()

    def _has_own(self, jobs: Sequence[StoredJob]) -> bool:
        """Whether any job is this host's. Hosts that share a home folder share the store."""
        return any(self.handle_of(job).host == this_host() for job in jobs)

    def _visible(self) -> Host:
        """This machine, with only the GPUs that the submitter's CUDA_VISIBLE_DEVICES shows."""
        host = machine(self.settings.simulate)
        return replace(host, gpus=tuple(within(host.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))))


def _advice(job: Job, host: Host) -> str:
    """What to tell a user whose job this machine can never run."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    advice = "Ask for less, or pick another target with --on."
    if job.gpus.count and not host.gpus:
        advice = (
            "To try gpulane without a GPU, add --simulate T4:2. For a job that needs none, "
            "add --gpus 0."
        )
    if job.gpus.count and visible is not None:
        return f"CUDA_VISIBLE_DEVICES is '{visible}', which hides all other GPUs. {advice}"
    return advice


def _umask() -> int:
    """This process's umask. `os.umask` reads it only by changing it, which threads would see."""
    with open("/proc/self/status") as status:
        return next(
            (int(line.split()[1], 8) for line in status if line.startswith("Umask:")), 0o022
        )


def _check_installed(job: Job, target: str, folder: str) -> None:
    """Refuse a job whose container runtime, image file or mounts are missing here."""
    paths = [("mount's source", mount.source) for mount in job.mounts]
    if job.image:
        from shutil import which

        wanted = image.usable_runtimes(job, RUNTIMES)
        may_be_module = "apptainer" in wanted and "MODULEPATH" in os.environ
        if not (may_be_module or any(map(which, wanted))):
            raise Refused(
                f"{target} can't honour 'image': it needs {' or '.join(wanted)}, which is not "
                "installed",
                fix="Install it, or pick another target with --on.",
            )
        # On a box, an image that is sent will lie in the job's folder.
        if image.is_path(job.image) and os.path.dirname(job.image) != folder:
            paths.append(("image", job.image))
    for role, path in paths:
        if not os.path.exists(path):
            raise Refused(f"the {role} {path} doesn't exist")
