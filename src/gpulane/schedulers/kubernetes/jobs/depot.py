"""A job's depot: its folder in a file Pod, as the client sees it through exec.

    inputs.tar, data.tar            for the tasks to fetch
    tasks/TASK.tar                  the task's folder, as its last attempt handed it in
    work/TASK/                      that folder, once a client has had it unpacked
    logs/ROUND.UNIT.NUMBER.POD.log  what one Pod printed; .part until that Pod has closed it

Release 0.1 gave each job a whole file Pod, with TASK.tar and ROUND.UNIT.NUMBER.log at its top.
"""

from __future__ import annotations

import fcntl
import logging
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from shlex import quote
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpulane.drafts import replacing
from gpulane.errors import Refused, Unreachable
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.jobs.file_pod import (
    CONTAINER,
    PORT,
    START_PATIENCE_S,
    DeadFilePod,
    FilePod,
    has_ended,
    needs_file_pod,
)
from gpulane.schedulers.kubernetes.jobs.job_manifest import script
from gpulane.schedulers.kubernetes.pod_exec import execute, run_script
from gpulane.store.folder import JobFolder
from gpulane.transport.log import for_log

_LOG = logging.getLogger(__name__)
# The seconds for a file Pod to start, and for a node to open to it. See `needs_file_pod`.
_PATIENCE_IF_NEEDED, _PATIENCE_IF_OPTIONAL = (START_PATIENCE_S, 1800), (120, 15)
_OBJECTS, _STATE = "depot.json", "depot-state.json"
_HOPELESS_S = 60  # for this long after a failed start, a dead file Pod is not waited for
_CHUNK_BYTES = 1 << 18
_LOG_NAME = re.compile(r"(?:logs/)?(\d+)\.(\d+)\.(\d+)(?:\.(.+))?\.(log|part)")
_ARCHIVE = re.compile(r"(?:tasks/)?(\d+)\.tar")
_FOLDER = re.compile(r"work/(\d+)")
# Tells file_pod.sh that a client has come, so that the Pod isn't idle.
_VISIT = "touch /dev/shm/visited 2>/dev/null\n"
# In these scripts, $depot is the depot and $busy the mark that keeps its file Pod running.
_MOVE_IN = """[ -e "$busy" ] || mkdir "$busy" || { [ ! -w /files ] || echo closing; exit 1; }
mkdir -p "$depot/tasks" "$depot/logs" && ln -sfn "$key" "$depot/key"
"""
_LIST = """cd "$depot" 2>/dev/null || exit 0
find . -maxdepth 2 \\( -type f -o -path './work/*' \\) -exec stat -c '%s %n' {} + 2>/dev/null
echo "$(free_bytes) ./free"; [ ! -d work ] || echo "$(($(du -sk work | cut -f1) * 1024)) ./work"
"""
# After a failure the rest is still read, or the client would block before it hears why.
_RECEIVE = """cd "$0"; dd bs=256k count="$2" iflag=count_bytes,fullblock 2>/dev/null |
{ cat >draft || cat >/dev/null; }
[ "$(stat -c %s draft)" -eq "$2" ] && mv draft "$1" || { rm -f draft; exit 1; }"""

OnTransfer = Callable[[str, int, int], None]


class DepotState(msgspec.Struct, frozen=True, kw_only=True):
    """What this job store knows of the depot."""

    round: int = 0  # the last that used it; 0 for a depot of release 0.1
    # busy: tasks may call. idle: it only keeps files. gone: all that it held is here, or cleaned.
    stage: Literal["busy", "idle", "gone"] = "busy"
    key: str = ""  # what the tasks must say to be served
    address: str = ""  # the one that the tasks have been told
    archives: tuple[str, ...] = ()  # what each task's Pod fetches first
    had_files: bool = False  # from an earlier round, when this one began
    may_stay: bool = False  # whether the file Pod may wait for a further job
    failed_start: float = 0  # when a new file Pod last died as it started, in Unix time


def state_in(folder: JobFolder) -> DepotState:
    """What a job's folder says of its depot. Release 0.1 noted only its file Pod's manifests."""
    with suppress(FileNotFoundError):
        return msgspec.json.decode(folder.read(_STATE), type=DepotState)
    return DepotState(stage="busy" if os.path.exists(folder.file(_OBJECTS)) else "gone")


class KeptLog(msgspec.Struct, frozen=True):
    """One Pod's log in the depot."""

    path: str
    size: int
    pod: str | None  # its name, which release 0.1 didn't note
    is_closed: bool  # the Pod has sent all of it


class DepotContents(msgspec.Struct, frozen=True):
    """A listing of the depot."""

    sizes: dict[str, int] = {}  # by path, and under "free" the room that is left

    @property
    def free(self) -> int:
        return self.sizes.get("free", 0)

    @property
    def task_bytes(self) -> int:
        """The size of all the tasks' folders."""
        return sum(self.archives().values()) + self.sizes.get("work", 0)

    def archives(self) -> dict[int, int]:
        """The sizes of the packed folders, by task."""
        names = filter(None, map(_ARCHIVE.fullmatch, self.sizes))
        return {int(name[1]): self.sizes[name[0]] for name in names}

    def tasks(self) -> set[int]:
        """The tasks whose folder it holds, packed or not."""
        folders = filter(None, map(_FOLDER.fullmatch, self.sizes))
        return {*self.archives(), *(int(name[1]) for name in folders)}

    def logs(self, round_number: int) -> dict[int, dict[int, KeptLog]]:
        """A round's logs, by unit and by the number of the Pod among its unit's."""
        found: dict[int, dict[int, KeptLog]] = {}
        for name in filter(None, map(_LOG_NAME.fullmatch, self.sizes)):
            if int(name[1]) == round_number:
                log = KeptLog(name[0], self.sizes[name[0]], name[4], name[5] == "log")
                found.setdefault(int(name[2]), {})[int(name[3])] = log
        return found


class FileReceiver:
    """Saves a stream of files, each of which comes after the line `size BYTES`.

    Each reaches its path whole and synced, or not at all. One of size 0 is left out.
    """

    def __init__(self, paths: Sequence[str], on_progress: Callable[[int, int], None]) -> None:
        self.is_complete = False
        self._reader = self._read(paths, on_progress)
        next(self._reader)

    def take(self, data: bytes) -> None:
        self._reader.send(data)

    def close(self) -> None:
        """Drop the file that is still arriving, if there is one."""
        self._reader.close()

    def _read(
        self, paths: Sequence[str], on_progress: Callable[[int, int], None]
    ) -> Generator[None, bytes, None]:
        """Each `yield` gets the next piece of the stream."""
        data = b""
        for path in paths:
            while b"\n" not in data:
                data += yield
            header, _, data = data.partition(b"\n")
            size = int(header.removeprefix(b"size"))
            if not size:
                continue
            with replacing(path) as file:
                while file.tell() < size:
                    if not data:
                        data = yield
                    written = file.write(data[: size - file.tell()])
                    data = data[written:]
                    on_progress(file.tell(), size)
        self.is_complete = True
        while True:
            yield


class Depot:
    """The depot of one job, as its round `run` uses it. The depot need not exist.

    Without `may_delete`, waking it raises DeadFilePod rather than replace that Pod.
    """

    def __init__(
        self,
        cluster: ApiServer,
        run: Run,
        folder: JobFolder,
        notify: Callable[[str], None],
        on_transfer: OnTransfer,
        *,
        may_delete: bool = True,
    ) -> None:
        self.cluster, self.run, self.folder = cluster, run, folder
        self.on_transfer = on_transfer
        self._notify, self._may_delete = notify, may_delete

    @property
    def state(self) -> DepotState:
        return state_in(self.folder)

    @property
    def objects(self) -> list[Manifest]:
        """The manifests of its file Pod."""
        return msgspec.json.decode(self.folder.read(_OBJECTS), type=list[Manifest])

    @cached_property
    def pod(self) -> FilePod:
        return FilePod(self.cluster, self.objects, may_delete=self._may_delete)

    @property
    def path(self) -> str:
        """Its folder in the file Pod."""
        return f"/files/jobs/{self.run.token}" if self.state.round else "/files"

    @property
    def place(self) -> str:
        """Its file Pod, as people are told of it."""
        return f"{self.cluster.namespace}/{self.pod.name}"

    def directions(self, address: str) -> bytes:
        """The line that tells a task's Pod of the depot."""
        state = self.state
        words = [address, str(PORT), self.run.token, state.key, *state.archives]
        return f"{' '.join(words)}\n".encode()

    def exists(self) -> bool:
        return self.state.stage != "gone" and self.pod.is_held_by(self.run.token)

    def note(self, **changes: object) -> None:
        """Change these fields of its state."""
        self.folder.write(_STATE, msgspec.json.encode(replace(self.state, **changes)))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other clients from opening or emptying the depot during the block."""
        with open(self.folder.file("depot.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def open(self, objects: Sequence[Manifest], *, may_stay: bool) -> None:
        """Make it ready for this round's tasks, in a file Pod that is started if need be."""
        patience = _PATIENCE_IF_NEEDED if needs_file_pod(self.run) else _PATIENCE_IF_OPTIONAL
        key, token = self.state.key or os.urandom(16).hex(), self.run.token
        had_files = self.exists()
        if not had_files:
            self.note(stage="gone", address="")
            self.folder.write(_OBJECTS, msgspec.json.encode(objects))
            self.pod = FilePod(self.cluster, objects)
        self.note(
            round=self.run.round, stage="busy", key=key, had_files=had_files, may_stay=may_stay
        )
        for is_last in (False, True):  # An idle Pod may be just ending.
            self.pod.hold(token)
            running = self.pod.start(self._notify, *patience)
            said = bytearray()
            try:
                complaint = self.run_script(_MOVE_IN, said.extend, key)
            except (Refused, Unreachable):
                if is_last:
                    raise
                continue
            if not complaint:
                self.note(address=running["status"]["podIP"])
                return
            if said:  # that it is closing
                self.pod.stop(running)
        raise Refused(
            f"the file Pod {self.pod.name} can't write to its volume: {complaint}",
            fix="Clean jobs that have ended, or check the target's storage_class.",
        )

    def wake(self, patience_s: float = START_PATIENCE_S) -> bool:
        """Start its file Pod if that has ended, and say whether the depot still exists.

        Raises Refused if the Pod doesn't start, or has just been replaced in vain.
        """
        if not self.exists():
            return False
        try:
            self.pod.start(self._notify, patience_s)
        except DeadFilePod as error:
            if 0 <= time.time() - self.state.failed_start < _HOPELESS_S:  # so the job can end
                raise Refused(error.message) from None
            raise
        except Refused:
            if (pod := self.pod.find()) and has_ended(pod):
                self.note(failed_start=time.time())
            raise
        return True

    def contents(self) -> DepotContents:
        rows = (line.split(" ./") for line in self._ask(_LIST).splitlines())
        return DepotContents(
            {row[1]: int(row[0]) for row in rows if row[1:] and row[0].isdecimal()}
        )

    def last_attempt(self, task: int) -> int:
        """The attempt of this task whose files it holds, or 0."""
        answer = self._ask(f'readlink "$depot/tasks/{task}.attempt" || :').strip()
        return int(answer) if answer.isdecimal() else 0

    def advance(self, unit: int, position: int, exit_code: int) -> None:
        """Note where a unit's next Pod begins, as its Pod does after each task."""
        name = f"{self.run.round}.{unit}"
        self._ask(
            f'cd "$depot" || exit; set -- $(readlink logs/{name}.next) 0 0\n'
            f'[ "$1" -ge {position} ] || advance {name} {position} $(($2 ? $2 : {exit_code}))'
        )

    def send(self, path: str, name: str, label: str) -> None:
        """Copy a file into the depot under `name`. `label` says what it is, for people."""
        size = os.path.getsize(path)

        def chunks() -> Iterator[bytes]:
            with open(path, "rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
                    self.on_transfer(label, file.tell(), size)

        command = ["sh", "-c", _RECEIVE, self.path, name, str(size)]
        reply = execute(self.cluster, self.pod.name, CONTAINER, command, stdin=chunks())
        if reply.code:
            raise Refused(
                f"the {label} can't be stored in the cluster: {reply.complaint}",
                fix="Raise the target's 'storage', or keep large data on a claim in 'mounts'.",
            )

    def fetch_log(self, log: KeptLog, path: str) -> None:
        """Copy a log to this path. An empty one makes no file."""
        name = quote(log.path)
        self._fetch([f"echo size {log.size} && head -c {log.size} {name}"], [path], "log")

    def bring(self, tasks: Sequence[int]) -> None:
        """Copy these tasks' folders into the job's folder here, as archives."""
        verb = "recall" if self.state.round else "get"
        paths = [self.folder.archive(task) for task in tasks]
        self._fetch([f"{verb} {task}" for task in tasks], paths, "files")

    def drop(self, tasks: Sequence[int]) -> None:
        """Delete these tasks' folders, which have been brought here."""
        steps = (f"rm -f {task}.tar tasks/{task}.tar; drop_folder {task}" for task in tasks)
        if tasks:
            self._ask("\n".join(['cd "$depot" || exit', *steps]))

    def rest(self) -> None:
        """Keep the tasks' folders alone, and let the file Pod end."""
        self._ask('cd "$depot" && rm -rf key logs ./*.tar tasks/*.draft.* "$busy"')
        self.note(stage="idle")

    def remove(self, *, may_stay: bool = False) -> bool:
        """Delete it with all that it holds, and say whether its file Pod goes too."""
        if not os.path.exists(self.folder.file(_OBJECTS)):
            return False
        token = self.run.token
        has_moved_in = self.state.round and self.state.address
        if has_moved_in and (may_stay or self.pod.is_shared(token)):
            with suppress(Refused):  # If its Pod can't start, it goes with the claim.
                if self.wake():
                    self._ask('chmod -R u+rwx "$depot" 2>/dev/null; rm -rf "$depot" "$busy"')
        is_removed = self.pod.release(token, may_stay=may_stay)
        with suppress(OSError):  # A full disk here must not block `clean`.
            self.note(stage="gone")
        return is_removed

    def run_script(self, text: str, sink: Callable[[bytes], None], key: str = "") -> str | None:
        """Run a script in the file Pod, and give its complaint if it fails.

        It may use the functions of depot.sh. `key` becomes $key, and stays out of the debug log.
        """
        variables = f"depot={self.path} busy=/files/busy/{self.run.token} key={key}\n"
        prelude = _VISIT + variables + script("depot.sh")
        return run_script(self.cluster, self.pod.name, CONTAINER, text, sink, prelude=prelude)

    def _ask(self, text: str) -> str:
        """The short output of a script. Raises Unreachable if it fails."""
        answer = bytearray()
        if complaint := self.run_script(text, answer.extend):
            raise Unreachable(f"the file Pod {self.pod.name} fails: {complaint}")
        said = answer.decode(errors="replace")
        _LOG.debug("the file Pod answers:\n%s", for_log(said))
        return said

    def _fetch(self, commands: Sequence[str], paths: Sequence[str], label: str) -> None:
        """Save what each command prints, a file's size and then its content, at its path."""
        if not commands:
            return
        text = "\n".join(['cd "$depot" || exit', *(f"{each} || exit" for each in commands)])
        with closing(FileReceiver(paths, partial(self.on_transfer, label))) as receiver:
            complaint = self.run_script(text, receiver.take)
        if complaint or not receiver.is_complete:
            problem = f"the {label} did not arrive whole from the Pod {self.pod.name}"
            raise Unreachable(f"{problem}: {complaint}" if complaint else problem)
