"""The jobs of an Executor's workers: what they run, and how they are started and ended."""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from shlex import join, quote
from typing import Any, Literal

from msgspec.structs import replace

from gpulane.client import submissions
from gpulane.client.api import Client
from gpulane.client.context import Context, On, info_of, print_notice
from gpulane.client.describing import describe, fitted
from gpulane.client.executor.outcomes import WorkerFailed
from gpulane.client.executor.project import CallerProgram
from gpulane.client.reports import JobStatus
from gpulane.errors import BadInput, GpulaneError, Refused
from gpulane.gpu.match import fitting
from gpulane.job.model import Job, Mount
from gpulane.job.units import capitalized
from gpulane.launch.shell import script_beside, text_beside
from gpulane.schedulers.local.settings import is_this_machine
from gpulane.targets.capacity import able_hosts

# How letters reach a worker: through a socket, a folder that all nodes see, a folder of the
# worker's own beside which a relay runs, or as the input and the result of a job for one call.
WorkerWay = Literal["socket", "shared", "own", "once"]
OWN_FOLDER = ".gpulane-executor"
OTHER_PYTHON, NO_PYTHON = 86, 127  # the exit codes of far/boot.py and python.sh
_VERSION = "{}.{}".format(*sys.version_info)
_MOST_ON_A_CLUSTER = 8
_TAIL_BYTES, _TAIL_LINES = 4000, 15
_ENDS = {
    "pending": "the scheduler has put the job back in its queue",
    "running": "the job was stopped",
    "succeeded": "the job has ended",
    "cancelled": "the job was cancelled",
    "lost": "the job is lost",
}
_UNFIT = {
    **dict.fromkeys(("command", "commands", "args"), "its workers run the functions you submit"),
    **dict.fromkeys(("array", "sweep", "pack"), "use its map() for many calls"),
    **dict.fromkeys(("retries", "resume"), "it never runs a call twice"),
    **dict.fromkeys(
        ("initializer", "initargs"), "have the calls use a function with functools.cache"
    ),
    "max_parallel": "use max_workers",
    "ports": "'gpulane forward' reaches a worker's job",
}
# Cancels the jobs on the last line that it has read, should its input end without an empty one.
_GUARD = """\
while read -r line; do jobs=$line; done
[ -z "$1" ] || rm -rf -- "$1"
[ -z "$jobs" ] || exec "$0" -m gpulane cancel $jobs"""


class WorkerJobs:
    """Made from an Executor's arguments. Raises BadInput or Refused for keys that can't work."""

    def __init__(
        self, on: On, keys: Mapping[str, object], *, simulate: str | None, force: bool
    ) -> None:
        for key, why in _UNFIT.items():
            if keys.get(key) is not None:
                raise BadInput(f"an Executor takes no '{key}'", fix=f"{capitalized(why)}.")
        self._told: set[str] = set()
        self.client = Client(simulate=simulate, on_notice=self.notify)
        self._force, self._environment = force, dict(os.environ)
        if self._environment.get("GPULANE_HOME"):  # it may be relative
            self._environment["GPULANE_HOME"] = self.client._resources.home.state
        self._token = os.urandom(8).hex()
        self.orders: dict[str, Any] = {}
        self._active: set[str] = set()
        self._guard: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        try:
            with self.context() as context:
                self._settle(context, on, keys)
        except BaseException:
            self.client.close()
            raise

    def _settle(self, context: Context, on: On, keys: Mapping[str, object]) -> None:
        named = context.named(on)
        self.on, target = info_of(named), context.target(named.entry)
        self.common = target.common_folder()
        self.way: WorkerWay = "own" if self.on.supports["exec"] != "no" else "once"
        if self.common:
            self.way = "socket" if is_this_machine(named.entry) else "shared"
        if self.way == "socket":
            from gpulane.schedulers.local.connection import start_ahead

            start_ahead(context.home.state)
        defaults = {key: value for key, value in named.defaults.items() if key not in _UNFIT}
        given = {"name": "executor", **{k: v for k, v in keys.items() if v is not None}}
        described = fitted(describe(None, given | {"command": ":"}), target, defaults)
        job = described.job
        if job.nodes > 1:
            raise described.error("nodes", "an Executor runs each call on one node")
        is_theirs = not (target.shares_files or job.self_contained) and job.workdir[0] in "/~"
        root = os.path.abspath("." if is_theirs else os.path.expanduser(job.workdir))
        if target.shares_files or job.self_contained:
            job = replace(job, workdir=root)
        job = replace(job, after=tuple(context.store.find(each).id for each in job.after))
        self.job, self._described, self._is_in_theirs = job, described, is_theirs
        # The embedded queue has no allocations to outlast, so the worker times each call itself.
        self.times_calls = named.entry.scheduler == "local"
        self._has_chosen = bool(job.python or job.image or "PATH" in job.env)
        self._is_same_python = target.shares_files and not self._has_chosen
        self.surroundings = CallerProgram(
            root,
            sees_files=target.shares_files and not job.image,
            is_same_python=self._is_same_python and not job.setup,
        )
        submissions.prepare(context, replace(described, job=job), self.on, force=self._force)

    def context(self) -> Context:
        return self.client._resources.context()

    def notify(self, message: str) -> None:
        """Say it once, though each worker's job may give cause."""
        if message not in self._told:
            self._told.add(message)
            print_notice(message)

    def usual_workers(self) -> int:
        """As many as the target can run at once, but on a cluster only a few."""
        job, hosts = self.job, []
        with suppress(GpulaneError), self.context() as context:  # a site may hide its hosts
            hosts = context.target(context.named(self.on).entry).hosts()
        count = 0
        for host in able_hosts(job, hosts):
            cards, room = fitting(job.gpus, host), [(host.cpus or 1) // (job.cpus or 1)]
            if job.gpus.count:
                each = job.gpus.share and job.gpus.memory_mib
                shares = sum((card.memory_mib or 0) // each if each else 1 for card in cards)
                is_bound_by_cpus = host.cpus and (job.cpus or shares > len(cards))
                room = [shares // job.gpus.count, *(room if is_bound_by_cpus else ())]
            if job.memory_mib and host.memory_mib:
                room.append(host.memory_mib // job.memory_mib)
            count += min(room)
        if self.times_calls:
            return count or 1
        return min(count or _MOST_ON_A_CLUSTER, _MOST_ON_A_CLUSTER)

    @cached_property
    def kit(self) -> bytes:
        """What far/boot.py loads."""
        modules = [
            *((f"cloudpickle.{name}",) * 2 for name in ("cloudpickle", "cloudpickle_fast")),
            ("cloudpickle", "cloudpickle"),
            ("_gpulane", f"{__package__}.far"),
            *((f"_gpulane.{n}", f"{__package__}.far.{n}") for n in ("wire", "calls", "worker")),
        ]
        loaders: list[Any] = [getattr(find_spec(here), "loader", None) for _, here in modules]
        compiled = [
            (there, loader.get_code(here), "." not in there)
            for (there, here), loader in zip(modules, loaders, strict=True)
            if loader
        ]
        job = self.job
        timing = {"time": job.time_s, "grace": job.grace_s, "signal": job.signal}
        orders = self.orders | (timing if self.times_calls else dict.fromkeys(timing))
        return marshal.dumps((compiled, orders))

    def python_line(self, *arguments: str) -> str:
        """Shell that becomes the worker's Python with these words, which are shell too."""
        first = [sys.executable] if self._is_same_python else []
        first += [] if self._has_chosen else [f"python{_VERSION}"]
        finding = join(["_gpulane_find_python", *first])
        running = " ".join(['exec "$_gpulane_python"', *arguments])
        return f"{script_beside(__file__, 'python.sh')}{finding}\n{running}"

    def own_folder(self, way: WorkerWay) -> str:
        """A shell word for the folder of a worker that shares none with the others."""
        if way == "own" and self._is_in_theirs:
            return f'"/tmp/{OWN_FOLDER}-{self._token}-$GPULANE_JOB"'
        start = "${_gpulane_start:-$PWD}" if self.job.setup else "$PWD"
        return f'"{start}/{OWN_FOLDER}"'

    def submit(self, way: WorkerWay, slot: int, folder: str) -> str:
        """Start a worker. `folder` is the Executor's, or with "once" an input with the call."""
        if way == "once" and self._is_in_theirs:
            raise Refused(
                f"calls reach {self.on.name} as inputs, so they can't run in {self.job.workdir}",
                fix="Leave out 'workdir'.",
            )
        described = replace(self._described, job=self._worker_job(way, slot, folder))
        with self.context() as context:
            prepared = submissions.prepare(
                context, described, self.on, force=self._force, takes_defaults=False
            )
            prepared.warnings = [each for each in prepared.warnings if OWN_FOLDER not in each]
            id = submissions.submit(context, prepared).id
        self._tell_guard(add=id, folder=folder if way == "socket" else "")
        return id

    def _worker_job(self, way: WorkerWay, slot: int, folder: str) -> Job:
        job, is_common = self.job, way in ("socket", "shared")
        boot = text_beside(__file__, "far", "boot.py").split('"""\n')[1].lstrip()
        tag, patience = sys.implementation.cache_tag, str(self.orders["patience"])
        words = map(quote, ["-c", boot, tag, way, str(slot), patience])
        where = quote(folder) if is_common else self.own_folder(way)
        job = replace(job, command=self.python_line(*words, where))
        if job.setup:  # it may change the folder, and choose a Python
            before = '_gpulane_python_before="$(command -v python3)$(command -v python)"'
            job = replace(job, setup=f'export _gpulane_start="$PWD" {before}\n{job.setup}')
        if self.times_calls:
            job = replace(job, time_s=None, grace_s=None, signal="TERM")
        if is_common and job.image:
            return replace(job, mounts=(*job.mounts, Mount(folder, folder)))
        if way == "own" and not self._is_in_theirs:
            return replace(job, discard=(*job.discard, OWN_FOLDER))
        return replace(job, inputs=(*job.inputs, folder)) if way == "once" else job

    def usable_s(self, id: str) -> int | None:
        """For how long a running worker on a cluster may last, by `time` or the site's limit."""
        if self.times_calls:
            return None
        if self.job.time_s:
            return self.job.time_s - (self.job.grace_s or 0)
        with suppress(GpulaneError), self.context() as context:
            return context.target(context.named(self.on).entry).given_time_s(context.store.find(id))
        return None

    def cancel(self, id: str) -> None:
        with suppress(GpulaneError):  # without its client, a worker ends by itself
            self.client.cancel(id, wait=False)

    def has_ended(self, id: str) -> None:
        self._tell_guard(drop=id)

    def take_outcome(self, id: str) -> bytes:
        """Read the outcome from the folder of a job for one call, and delete it there."""
        from gpulane.client.written import content_of, locate

        def take(context: Context) -> bytes:
            disk, entry = locate(context, context.store.find(id), 0, f"{OWN_FOLDER}/result")
            outcome = b"".join(content_of(disk, entry))
            with suppress(GpulaneError):
                work = quote(f"{disk.folder}/work/0")
                disk.shell(f"rm -rf {work}/{OWN_FOLDER} {work}.wrote", lambda _: None)
                with context.store.editing(id) as stored:
                    if stored.other_files.count == 1:  # so there is nothing left to hint at
                        stored.fetched_round = stored.round
            return outcome

        return self.client._monitor.through_outage(take)

    def forget_if_blank(self, status: JobStatus) -> None:
        """Remove the job of a worker that was never needed, unless it printed or wrote."""
        with suppress(GpulaneError):
            [task] = status.tasks
            wrote = (
                status.hints or task.has_outputs or (task.other_files and task.other_files.count)
            )
            if not (wrote or self._log_tail(status.id)):
                self.client.forget(status.id)

    def failure(self, id: str, what: str, status: JobStatus | None = None) -> WorkerFailed:
        """The error for what befell a worker, with its job's end if it has one, and its log's."""
        tail, fix = self._log_tail(id), f"'gpulane logs {id}' shows all that it printed."
        if status and status.exit_code == OTHER_PYTHON:
            found = tail.rpartition("gpulane: this is ")[2] or "another Python"
            what += f": it has {found}, and this program has Python {_VERSION}"
            tail, fix = (
                "",
                f"Functions travel only within one version. Give the workers Python {_VERSION} "
                f"with image=, setup=, or python= and env={{'UV_PYTHON': '{_VERSION}'}}. Or run "
                "this program in theirs.",
            )
        elif status:
            code = f"exit code {status.exit_code}" if status.exit_code else None
            reason = next((task.reason for task in status.tasks if task.reason), status.reason)
            said = [
                _ENDS.get(status.state, "the job has failed"),
                code,
                status.has_ended and reason,
            ]
            what += ": " + ", ".join(each for each in said if each)
        ending = "".join(f"\n    {line}" for line in tail.splitlines())
        error = WorkerFailed(what + (f"\n  Its log ends:{ending}" if ending else ""), fix=fix)
        error.job = id
        return error

    def _log_tail(self, id: str) -> str:
        """The end of its errors, or of its output if there are none."""
        for stream in "err", "out":
            with suppress(GpulaneError, OSError):
                path = self.client.log_file(id, stream=stream, pull=stream == "err")
                with open(path, "rb") as log:
                    log.seek(max(os.path.getsize(path) - _TAIL_BYTES, 0))
                    if text := log.read().decode(errors="replace").strip():
                        return "\n".join(text.splitlines()[-_TAIL_LINES:])
        return ""

    def _tell_guard(self, *, add: str = "", drop: str = "", folder: str = "") -> None:
        """The guard is a process that outlives a client which is killed, to cancel its jobs."""
        with self._lock:
            self._active = (self._active | {add}) - {drop, ""}
            if add and not self._guard:
                self._guard = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD, sys.executable, folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    cwd="/",
                    env=self._environment,
                    start_new_session=True,
                )
            if self._guard and self._guard.stdin:
                with suppress(OSError, ValueError):
                    self._guard.stdin.write(f"{' '.join(self._active)}\n".encode())

    def release_guard(self) -> None:
        """It then cancels the jobs that are still active, unless a fork still holds it."""
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()

    def close(self) -> None:
        self.release_guard()
        if self._guard and not self._active:
            self._guard.terminate()
            self._guard.wait()
        self.client.close()
