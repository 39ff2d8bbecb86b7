"""The spool: the folder of jobs' files on the host where a scheduler's commands run."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from shlex import quote
from typing import ParamSpec, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulane.backoff import Backoff
from gpulane.errors import GpulaneError, Refused, Unreachable
from gpulane.job.task import Task
from gpulane.launch import image
from gpulane.launch.site import Run
from gpulane.store.folder import STREAMS, JobFolder
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.handle import BatchHandle
from gpulane.targets.contract import Submission
from gpulane.targets.files import staging
from gpulane.targets.files.cache import Cache, home_of, tree_names
from gpulane.targets.files.disk import Disk
from gpulane.transport.download import OnTransfer, catch_up
from gpulane.transport.shell import Transport

IMAGE = "image.sif"
_DEFAULT = "~/.gpulane"
_AGAIN = Backoff(0.5, 3, share=10)
P = ParamSpec("P")
T = TypeVar("T")


class Place(Struct, frozen=True, kw_only=True):
    """A submission as the scheduler's host will see it."""

    run: Run  # with its image's path there
    folder: str
    workdir: str | None  # None gives each task a folder of its own
    image: str | None = None  # a local file to send


class Spool:
    """Chooses each job's folder, and moves files between it and the local store.

    `path` is the target's setting `spool`, and `state` the store's folder. Without a path or
    SSH, a job's folder in the store serves, and nothing moves.
    """

    def __init__(self, transport: Transport, path: str | None, state: str) -> None:
        self._transport, self._state = transport, state
        self.path = path or (_DEFAULT if transport.is_remote else None)

    @property
    def root(self) -> str:
        """The folder that holds the jobs' folders. It starts with / or ~."""
        return _under("~", self.path) if self.path else self._state

    def place(self, submission: Submission) -> Place:
        """Find the job's folder, working folder and image there. Raises Refused."""
        run, job = submission.run, submission.run.job
        if self._transport.is_remote:
            return self._remote_place(submission)
        if job.image and image.is_path(job.image) and not _is_at_hand(job.image):
            raise Refused(f"the image {job.image} doesn't exist")
        folder = self._folder(submission, os.path.expanduser("~"))
        return Place(run=run, folder=folder, workdir=None if job.self_contained else job.workdir)

    def send(
        self,
        submission: Submission,
        handle: BatchHandle,
        names: Iterable[str],
        on_transfer: OnTransfer,
        on_notice: Callable[[str], None],
    ) -> None:
        """Give the job's folder there these local files, its trees, image and environment."""
        from gpulane.store.tree import Tree
        from gpulane.transport.upload import upload

        local, folder, trees = submission.folder, handle.folder, list(submission.trees)
        cache = self._cache(handle)
        in_use = ("script", "secrets.sh") if submission.joins_others else ()
        files = {name: local.file(name) for name in names if name not in in_use}
        if submission.previous:
            files |= _archives_to_resend(cache, folder, submission)
        if handle.image:
            trees.append(Tree("image", {IMAGE: handle.image}))
        is_remote = self._transport.is_remote
        note = staging.noted(local, folder, self._transport.place if is_remote else None)
        is_anything_sent = trees or submission.recipe or folder != local.path
        environments, found = None, None
        if submission.run.job.python:
            from gpulane.targets.python.environments import Environments

            environments = Environments(home_of(folder), self._transport, self._state)
        with note if is_anything_sent and not submission.previous else nullcontext():
            if folder != local.path:
                finding = environments.finding(submission, folder) if environments else ":"
                found = _transfer(upload, self._transport, files, folder, finding)
            _transfer(cache.keep, folder, trees, self._state, on_transfer if is_remote else None)
            if handle.image:
                _transfer(cache.write, f"ln -sf image/{IMAGE} {quote(f'{folder}/{IMAGE}')}")
            if environments:
                environments.provide(submission, folder, on_notice, found)

    def pack(self, handle: BatchHandle, run: Run) -> None:
        """Make inputs.tar and data.tar in the job's folder there, as far as the run has them."""
        _transfer(self._cache(handle).pack, handle.folder, tree_names(run))

    def drop_archives(self, handle: BatchHandle) -> None:
        """Remove what `pack` made, once the job has ended."""
        self._cache(handle).drop_archives(handle.folder)

    def catch_up(self, local: JobFolder, handle: BatchHandle, names: Sequence[str]) -> None:
        """Append to these files of the local folder what they have gained there."""
        if handle.folder != local.path:
            _transfer(catch_up, self._transport, handle.folder, names, local.path)

    def pull_logs(
        self, job: StoredJob, local: JobFolder, handle: BatchHandle, tasks: Sequence[Task]
    ) -> None:
        """Bring up to date the logs of every attempt of these tasks."""
        names = [
            os.path.relpath(local.node_log(task.index, attempt, stream, node), local.path)
            for task in tasks
            if task.state != "pending" or task.started or task.attempt > 1
            for attempt in range(1, task.attempt + 1)
            for node in job.log_nodes
            for stream in STREAMS
        ]
        self.catch_up(local, handle, names)

    def take_back(self, submission: Submission, handle: BatchHandle) -> None:
        """Remove the folder of a job that was never accepted. A retry's holds earlier results."""
        if submission.run.round == 1:
            with suppress(Unreachable):
                self.remove(submission.folder, handle)

    def move_out_shell_files(self, run: Run, folder: str, notify: Callable[[str], None]) -> None:
        """Move what a shell wrote in a folder of its own to the home, as its job is forgotten."""
        transport = self._transport
        if run.has_inputs and Disk.through(transport, folder).entries(run.job, [Task(index=0)]):
            kept = f"gpulane-out/{os.path.basename(folder)}"
            moving = f"cd && mkdir -p gpulane-out && mv {quote(folder)}/work/0 {quote(kept)}"
            if (reply := transport.run(moving)).code:
                raise GpulaneError(f"the shell's files stay in {folder}/work/0: {reply.complaint}")
            notify(f"what the shell wrote is in {transport.place}:{kept}")

    def remove(self, local: JobFolder, handle: BatchHandle) -> None:
        if handle.folder != local.path:
            self._cache(handle).remove(handle.folder)
        staging.drop_notes(local)

    def _cache(self, handle: BatchHandle) -> Cache:
        return Cache.beside(handle.folder, self._transport)

    def _folder(self, submission: Submission, home: str) -> str:
        if submission.previous:
            return msgspec.convert(submission.previous, BatchHandle).folder
        if not self.path:
            return submission.folder.path
        name = os.path.basename(submission.folder.path)
        return posixpath.join(_under(home, self.path), "jobs", name)

    def _remote_place(self, submission: Submission) -> Place:
        run, job = submission.run, submission.run.job
        home = self._transport.run('printf %s "$HOME"').text
        folder, sent = self._folder(submission, home), None
        workdir = _under(home, job.workdir) if run.has_remote_workdir else None
        workdir = workdir or (home if run.interactive and not run.has_inputs else None)
        if workdir and not self._holds("-d", workdir):
            raise Refused(
                f"there is no folder {workdir} on {self._transport.place}",
                fix="A workdir that starts with / or ~ is a folder there. With a relative one, "
                "the job's files are sent.",
            )
        if job.image and image.is_path(job.image):
            path, sent = self._image(_under(home, job.image), home, folder)
            run = replace(run, job=replace(job, image=path))
        return Place(run=run, folder=folder, workdir=workdir, image=sent)

    def _image(self, path: str, home: str, folder: str) -> tuple[str, str | None]:
        """An image's path there, and the file to send if it is one here."""
        if os.path.isfile(path):
            return f"{folder}/{IMAGE}", path
        # The client has taken ~ for the home folder here.
        at_home = _under(home, path.removeprefix(os.path.expanduser("~/")))
        for there in dict.fromkeys([path, at_home]):
            if there.startswith("/cvmfs/") or self._holds("-e", there):
                return there, None
        raise Refused(
            f"the image {path} is not on {self._transport.place}, and is no file here to send",
            fix="Give a .sif file on either side, a registry name, or a folder's full path there.",
        )

    def _holds(self, test: str, path: str) -> bool:
        return self._transport.run(f"[ {test} {quote(path)} ]").code == 0


def sent_file(run: Run) -> str:
    """The file in the job's local folder that says that a round may have reached its target."""
    return f"sent.{run.round}.json"


def _transfer(transfer: Callable[P, T], *arguments: P.args, **keys: P.kwargs) -> T:
    """Make a transfer, and again if the connection is lost, since it often comes straight back."""
    return _AGAIN.through_outage(partial(transfer, *arguments, **keys), within_s=3)


def _under(home: str, path: str) -> str:
    """The full path, with ~ and relative paths taken from the home folder."""
    return posixpath.normpath(
        posixpath.join(home, "." + path[1:] if path[:2] in ("~", "~/") else path)
    )


def _archives_to_resend(cache: Cache, folder: str, submission: Submission) -> dict[str, str]:
    """For a retry: the local archives of trees that are damaged there. Refuses it if one lacks."""
    archives = {}
    for name in cache.damaged(folder, tree_names(submission.run)):
        archives[f"{name}.tar"] = path = submission.folder.file(f"{name}.tar")
        if folder == submission.folder.path or not os.path.exists(path):
            raise cache.lost(submission.run, name)
    return archives


def _is_at_hand(path: str) -> bool:
    """Whether an image exists. One on CVMFS is trusted, since login hosts often lack CVMFS."""
    return path.startswith("/cvmfs/") or os.path.exists(path)
