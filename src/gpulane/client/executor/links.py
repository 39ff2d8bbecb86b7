"""The client's end of the letters to its workers: a socket, or a line to a relay."""

from __future__ import annotations

import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from shlex import join

from gpulane.backoff import Backoff
from gpulane.client.executor.far import wire
from gpulane.client.executor.far.wire import Letter
from gpulane.errors import GpulaneError, Refused, Unreachable
from gpulane.launch.shell import part, text_beside
from gpulane.transport.line import ScriptLine
from gpulane.transport.shell import Transport

_AGAIN = Backoff(0.5, 5)
_SILENCE_S = 70  # after which a line counts as broken
_START_PATIENCE_S = 180
_READ_BYTES = 1 << 20
_ASKING = b"\x1egpulane relay asks\n"


class NoRelay(Refused):
    """The relay didn't start, though its line was opened."""


class WorkerSocket:
    """One worker's connection."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer, self._stream = peer, peer.makefile("rb")
        self.has_unread = False  # the worker ended before it had read all that was sent

    def send(self, letter: Letter) -> None:
        try:
            wire.send(self._peer.fileno(), letter)
        except OSError:
            self.has_unread = True

    def receive(self) -> Letter | None:
        try:
            return wire.receive(self._stream)
        except OSError as error:
            self.has_unread |= isinstance(error, ConnectionResetError)
            return None

    def close(self) -> None:
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)  # a forked process may have it too
        self._stream.close()
        self._peer.close()


class SocketHub:
    """A socket in a private folder, at which the workers on this host report."""

    def __init__(
        self, path: str, kit: bytes, on_hello: Callable[[Letter, WorkerSocket], None]
    ) -> None:
        self.folder, self._on_hello = path, on_hello
        self._private = wire.make_private(path)
        self._private.put("kit", kit)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"/proc/self/fd/{self._private.descriptor}/socket")
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="gpulane executor", daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError), self._listener:
            while True:
                peer = self._listener.accept()[0]
                peer.settimeout(None)  # whatever default the program has set
                link = WorkerSocket(peer)
                if hello := link.receive():
                    self._on_hello(hello, link)
                else:
                    link.close()

    def close(self) -> None:
        wire.remove_private(self._private, self.folder)
        os.close(self._private.descriptor)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


def relay_words(patience_s: float, *, is_near: bool) -> tuple[str, str]:
    """The words for the relay's Python, before its folder and after. It asks for its own text."""
    reading = (
        f"import os, sys; os.write(1, {_ASKING!r}); "
        "exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
    )
    return join(["-I", "-S", "-c", reading]), f"{patience_s} {'near' if is_near else 'far'}"


def line_to_folder(transport: Transport, folder: str, patience_s: float) -> ScriptLine:
    """Start a relay on the host that has the spool."""
    before, after = relay_words(patience_s, is_near=not transport.is_remote)
    words = f"{before} {join([folder])} {after}"
    if not transport.is_remote:
        return Transport().line(f"exec {join([sys.executable])} {words}")
    lacking = "{ echo it has no Python 3.6 or later >&2; exit 1; }"
    return transport.line(f'{part("ports.sh")}find_python || {lacking}\nexec "$python" {words}')


class _RelayStream:
    """The output of one line. Its errors are kept aside, and a long silence ends it."""

    def __init__(self, line: ScriptLine, unread: bytes) -> None:
        self.line, self.said = line, b""
        self._unread = bytearray(unread)
        self._poll = selectors.DefaultSelector()
        for stream in filter(None, (line.output, line.errors)):
            self._poll.register(stream, selectors.EVENT_READ)

    def read(self, size: int, patience_s: float = _SILENCE_S) -> bytes:
        while len(self._unread) < size and self._fill(patience_s):
            pass
        data = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return data

    def close(self) -> None:
        self._poll.close()
        self.line.close()

    def after(self, mark: bytes) -> bytes:
        """The rest of the line that has this mark. Start-up files may print before it."""
        while b"\n" not in self._unread.partition(mark)[2]:
            if not self._fill(_START_PATIENCE_S):
                last = self.said.decode(errors="replace").strip().rpartition("\n")[2]
                raise NoRelay(last or "it gave no answer")
        line, _, self._unread = self._unread.partition(mark)[2].partition(b"\n")
        return bytes(line)

    def _fill(self, patience_s: float) -> bool:
        while ready := [key.fd for key, _ in self._poll.select(patience_s)]:
            if self.line.errors in ready:
                assert self.line.errors
                if not (data := os.read(self.line.errors, _READ_BYTES)):
                    self._poll.unregister(self.line.errors)
                self.said = (self.said + data)[-2000:]
            else:
                self._unread += (data := os.read(self.line.output, _READ_BYTES))
                return bool(data)
        return False


class RelayLink:
    """A line to a relay, which is opened again whenever it breaks. Raises if the first try fails.

    `connect` starts the relay, and gives its line with what has been read of that already.
    `on_letter` gets each worker's letters, and some again after an outage.
    """

    def __init__(
        self,
        connect: Callable[[], tuple[ScriptLine, bytes]],
        kit: bytes,
        on_letter: Callable[[Letter], None],
    ) -> None:
        self._connect, self._kit, self._on_letter = connect, kit, on_letter
        self._changed = threading.Condition()
        self._latest: dict[int, Letter] = {}  # for each worker, in case it was lost on the way
        self._outbox: SimpleQueue[Letter | None] = SimpleQueue()
        self._asked = self._answered = self.openings = 0
        self._closed = threading.Event()
        self.broken_at: float | None = None
        self.trouble = ""  # why it is broken
        stream = self._open()
        self._reader = threading.Thread(
            target=self._keep, args=[stream], name="gpulane executor", daemon=True
        )
        self._reader.start()

    def send(self, letter: Letter) -> None:
        with self._changed:
            self._latest[letter.worker] = letter
            self._outbox.put(letter)

    def is_answered(self, worker: int) -> None:
        """Note that the worker's last letter needs no repeating."""
        with self._changed:
            self._latest.pop(worker, None)

    def settle(self) -> bool:
        """Wait for all letters that are in the folder now. False if the line is broken."""
        with self._changed:
            self._asked = asked = self._asked + 1
            self._outbox.put(Letter(wire.PING, number=asked))
            self._changed.wait_for(lambda: self._answered >= asked or self.broken_at)
            return self._answered >= asked

    def close(self, *, removes: bool = True) -> None:
        """With `removes` the relay deletes its folder, which ends any worker that is left."""
        with self._changed:
            self._closed.set()
            self._outbox.put(Letter(wire.CLOSE) if removes else None)
        if removes and not self.broken_at:
            self._reader.join(wire.BEAT_S * 5)

    def _open(self) -> _RelayStream:
        line, unread = self._connect()
        stream, source = (
            _RelayStream(line, unread),
            text_beside(__file__, "far", "wire.py").encode(),
        )
        try:
            stream.after(_ASKING[:-1])
            wire.write_all(line.input, b"%d\n%s" % (len(source), source))
            self.folder = os.fsdecode(bytes.fromhex(stream.after(wire.READY).decode()))
            wire.send(line.input, Letter(wire.KIT, body=self._kit))
        except BaseException as error:
            stream.close()
            if isinstance(error, OSError):
                raise Unreachable(f"the line to the workers broke: {error.strerror}") from None
            raise
        with self._changed:
            self._outbox, self.broken_at = SimpleQueue(), None
            self.openings += 1
            for letter in self._latest.values():
                self._outbox.put(letter)
            if self._closed.is_set():
                self._outbox.put(Letter(wire.CLOSE))
            writing = os.dup(line.input), self._outbox
        line.end_input()
        threading.Thread(target=_write, args=writing, name="gpulane executor", daemon=True).start()
        return stream

    def _keep(self, stream: _RelayStream | None) -> None:
        while stream:
            with suppress(OSError):
                while letter := wire.receive(stream):  # type: ignore[arg-type]
                    self._take(letter)
            with self._changed:
                self.broken_at, self.trouble = time.monotonic(), "the connection was lost"
                self._outbox.put(None)
                self._changed.notify_all()
            stream.close()
            stream = self._reopen()

    def _take(self, letter: Letter) -> None:
        if letter.kind != wire.PING:
            self._on_letter(letter)
            return
        with self._changed:
            self._answered = max(self._answered, letter.number)
            self._changed.notify_all()

    def _reopen(self) -> _RelayStream | None:
        began = time.monotonic()
        while not self._closed.wait(_AGAIN.pause_s(time.monotonic() - began)):
            try:
                return self._open()
            except (GpulaneError, OSError) as error:
                self.trouble = getattr(error, "message", str(error))
        return None


def _write(descriptor: int, outbox: SimpleQueue[Letter | None]) -> None:
    """Send the letters, and between them the word that keeps the client's lease."""
    with suppress(OSError):
        while True:
            try:
                letter = outbox.get(timeout=wire.BEAT_S)
            except Empty:
                letter = Letter(wire.PING)
            if not letter:
                break
            wire.send(descriptor, letter)
            if letter.kind == wire.CLOSE:
                break
    os.close(descriptor)
