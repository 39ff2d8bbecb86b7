"""A worker: takes calls from its client, and has a child process run them.

It runs none of the user's code and has no threads. So it outlives a call that crashes, starts the
next child within the same allocation, and notices the client's end whatever a call is doing.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import select
import signal
import sys
import time
from _socket import AF_UNIX, socket, socketpair
from contextlib import suppress
from math import inf
from typing import Any

from . import calls, wire
from .wire import Letter, PrivateFolder

_KILL_DELAY_S = 5
_TIME_TO_EXIT_S = 30  # for a child's atexit handlers, which may upload a run's metrics
_STOP_LAG_S = 1  # a scheduler signals a job's processes one by one
_LAST_WORDS_S = 3
_IDLE_MARGIN_S = 20  # the client ends an idle worker, unless it is suspended or out of reach
_STOPPED = 143


class _ClientGone(Exception):
    pass


class _SocketPost:
    """Letters on a socket, for a client on this host."""

    def __init__(self, folder: PrivateFolder) -> None:
        peer = socket(AF_UNIX)
        try:
            peer.connect(f"/proc/self/fd/{folder.descriptor}/socket")
        except (FileNotFoundError, ConnectionError):
            raise _ClientGone from None
        self._socket = peer.detach()  # a child closes it, and must not do so again
        self.descriptors = [self._socket]
        self._stream = open(self._socket, "rb", closefd=False)  # noqa: SIM115

    def send(self, letter: Letter) -> None:
        if letter.kind != wire.BEGAN:  # the socket itself tells the client what went unread
            try:
                wire.send(self._socket, letter)
            except OSError:
                raise _ClientGone from None

    def receive(self, ready: list[int]) -> Letter | None:
        if self._socket not in ready:
            return None
        with suppress(OSError):
            if letter := wire.receive(self._stream):
                return letter
        raise _ClientGone

    def rest_s(self, is_busy: bool) -> float:
        return inf


class _FolderPost:
    """Letters as files, which a relay carries. Each stays until the client's next one has come."""

    descriptors: list[int] = []

    def __init__(self, folder: PrivateFolder, worker: int, patience_s: float) -> None:
        self._folder, self._worker, self._patience_s = folder, worker, patience_s
        self._posted: list[str] = []
        self._active = self._checked = time.monotonic()
        self._taken = 0
        self._check_lease()

    def send(self, letter: Letter) -> None:
        try:
            self._posted.append(self._folder.post(letter))
        except OSError as error:
            self._check_lease()
            if letter.kind != wire.RESULT:
                raise
            why = f"its result could not be written to the spool: {error.strerror}"
            self.send(letter._replace(kind=wire.DIED, body=why.encode()))
        self._active = time.monotonic()

    def receive(self, ready: list[int]) -> Letter | None:
        if time.monotonic() - self._checked >= wire.BEAT_S:
            self._check_lease()
        with suppress(OSError):
            for letter, name in self._folder.letters():
                if letter.worker == self._worker and letter.kind >= wire.CALL:
                    letter = letter._replace(body=self._folder.get(name))
                    self._folder.remove(name)
                    if letter.number > self._taken:
                        self._taken = letter.number
                        while self._posted:
                            self._folder.remove(self._posted.pop())
                        return letter
        return None

    def rest_s(self, is_busy: bool) -> float:
        return wire.BEAT_S if is_busy else wire.pause_s(time.monotonic() - self._active)

    def _check_lease(self) -> None:
        self._checked = time.monotonic()
        try:
            if self._folder.silence_s() > self._patience_s:
                raise _ClientGone
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise _ClientGone from None


class _Child:
    """The process that runs the calls. It has a process group, which dies with the worker."""

    def __init__(self, surroundings: bytes, inherited: list[int]) -> None:
        near, far = (end.detach() for end in socketpair())
        tripwire, self._lifeline = os.pipe()
        self.pid, self.descriptor, self.calls = os.fork(), near, 0
        if not self.pid:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for descriptor in near, self._lifeline, *inherited:
                os.close(descriptor)
            # The kernel sends this signal to the group when the pipe's other end closes.
            fcntl.fcntl(tripwire, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(tripwire, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
            fcntl.fcntl(tripwire, fcntl.F_SETFL, os.O_ASYNC)
            raise _InChild(far, surroundings)
        os.close(far)
        os.close(tripwire)
        self._stream = open(near, "rb")  # noqa: SIM115

    def answer(self) -> Letter | None:
        with suppress(OSError):
            return wire.receive(self._stream)
        return None

    def end(self, patience_s: float) -> int:
        """Let it exit, and kill the rest of its group. Gives its code, negative for a signal."""
        self._stream.close()
        began = time.monotonic()
        while (waited_s := time.monotonic() - began) < patience_s:
            if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            time.sleep(wire.pause_s(waited_s))
        for kill in os.killpg, os.kill:
            with suppress(OSError):
                kill(self.pid, signal.SIGKILL)
        os.close(self._lifeline)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class _InChild(BaseException):
    """Takes a new child out of the worker's frames, so that it ends as any program does."""


class _Supervisor:
    def __init__(self, post: _SocketPost | _FolderPost, worker: int, orders: Any) -> None:
        self._post, self._worker, self._orders = post, worker, orders
        self._surroundings = b""
        self._child: _Child | None = None
        self._number = 0
        self._is_stopping = self._has_left = False
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        signal.set_wakeup_fd(self._bell)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))

    def serve(self, *, lingers: bool) -> int:
        """`lingers` is for a relay that ends with the task, and needs time for the last letters."""
        self._tell(wire.HELLO, str(_age_s()).encode())
        while letter := self._next_call():
            self._number = letter.number
            self._tell(wire.BEGAN)
            self._pass_on(letter)
            del letter  # which may be large
            kind, body = self._outcome()
            if self._is_stopping:
                self._tell(wire.LEAVING)
                if kind == wire.RESULT:  # otherwise the job's end says why
                    self._tell(kind, body)
                break
            self._tell(kind, body)
            del body
            if self._child and self._child.calls == self._orders["calls"]:
                self.end_child(_TIME_TO_EXIT_S)
        deadline = time.monotonic() + _LAST_WORDS_S
        while lingers and self._has_left and time.monotonic() < deadline:
            if self._post.receive([]):
                break
            time.sleep(0.05)
        self.end_child(_TIME_TO_EXIT_S)
        return _STOPPED if self._is_stopping else 0

    def end_child(self, patience_s: float) -> int:
        child, self._child = self._child, None
        return child.end(patience_s) if child else 0

    def _tell(self, kind: int, body: bytes = b"") -> None:
        self._has_left |= kind == wire.LEAVING
        self._post.send(Letter(kind, self._worker, self._number, body))

    def _wait(self, most_s: float) -> list[int]:
        watched = [self._alarm, *self._post.descriptors]
        watched += [self._child.descriptor] if self._child else []
        ready = select.select(watched, [], [], min(max(most_s, 0), 3600))[0]
        if self._alarm in ready:
            os.read(self._alarm, 512)
        return ready

    def _next_call(self) -> Letter | None:
        """None once the client or the scheduler has said to end."""
        deadline = time.monotonic() + self._orders["idle"] + _IDLE_MARGIN_S
        while not self._is_stopping and (left_s := deadline - time.monotonic()) > 0:
            if not self._child:
                inherited = [self._alarm, self._bell, *self._post.descriptors]
                self._child = _Child(self._surroundings, inherited)
            ready = self._wait(min(self._post.rest_s(False), left_s))
            if self._child.descriptor in ready:
                self.end_child(0)
                time.sleep(_STOP_LAG_S)
            elif not self._is_stopping and (letter := self._post.receive(ready)):
                return letter if letter.kind == wire.CALL else None
        self._tell(wire.LEAVING)
        return None

    def _pass_on(self, call: Letter) -> None:
        assert self._child
        self._surroundings = calls.next_part(io.BytesIO(call.body)) or self._surroundings
        self._child.calls += 1
        with suppress(OSError):
            wire.send(self._child.descriptor, call)

    def _outcome(self) -> tuple[int, bytes]:
        """Wait for the child. Gives RESULT with the call's outcome, or DIED with the reason."""
        child, limit_s, grace_s = self._child, self._orders["time"], self._orders["grace"]
        assert child
        deadline, is_late = time.monotonic() + (limit_s or inf) - (grace_s or 0), False
        while True:
            ready = self._wait(min(self._post.rest_s(True), deadline - time.monotonic()))
            if child.descriptor in ready:
                break
            self._post.receive(ready)  # raises once the client has gone
            if time.monotonic() >= deadline:
                if is_late:
                    self.end_child(0)
                    break
                deadline, is_late = deadline + (grace_s or _KILL_DELAY_S), True
                name = self._orders["signal"]
                (os.killpg if name == "TERM" else os.kill)(child.pid, getattr(signal, "SIG" + name))
        answer = child.answer() if self._child else None
        # A SystemExit from a handler of the signal to stop would end the client without a word.
        if answer and answer.number and not (is_late or self._is_stopping):
            self._wait(_STOP_LAG_S)
        if answer and not (answer.number and (is_late or self._is_stopping)):
            return wire.RESULT, answer.body
        code = self.end_child(_KILL_DELAY_S)
        if is_late:
            return wire.DIED, f"it reached its time limit of {limit_s} s".encode()
        if code in (-signal.SIGTERM, -signal.SIGKILL) and not self._is_stopping:
            self._wait(_STOP_LAG_S)
        return wire.DIED, _fate(code).encode()


def _fate(code: int) -> str:
    if code >= 0:
        return f"its process exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"its process was killed by {name}{hint}"


def _age_s() -> float:
    """For how long this process has run, which takes in the job's `setup`."""
    with suppress(OSError), open("/proc/self/stat", "rb") as stat:
        ticks = int(stat.read().rpartition(b")")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return 0


def main(descriptor: int, path: str, way: str, slot: int, orders: Any) -> int:
    """Serve until told to end, and give the exit code. `way` says how the folder is reached."""
    folder, supervisor = PrivateFolder(descriptor), None
    if way == "once":
        if os.environ.get("GPULANE_ATTEMPT", "1") != "1":
            sys.exit("gpulane: the job was started again, and its call may have run already")
        folder.put("result", calls.CallRunner().run(io.BytesIO(folder.get("call"))))
        return 0
    worker = slot << 32 | int.from_bytes(os.urandom(4), "big")
    try:
        if way == "socket":
            supervisor = _Supervisor(_SocketPost(folder), worker, orders)
        else:
            supervisor = _Supervisor(
                _FolderPost(folder, worker, orders["patience"]), worker, orders
            )
        code = supervisor.serve(lingers=way == "own")
    except _InChild as start:
        channel, surroundings = start.args
    except _ClientGone:
        print("gpulane: this worker's Executor has gone", file=sys.stderr)
        # A child that is idle exits by itself. One that is cut short makes the job a failed one.
        return int(bool(supervisor and supervisor.end_child(_STOP_LAG_S)))
    else:
        if way == "own":
            wire.remove_private(folder, path)
        os._exit(code)  # it has nothing to tidy, and its client waits
    os.close(descriptor)
    calls.serve(channel, surroundings)
    return 0
