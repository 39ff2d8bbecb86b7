"""Messages between a client and its workers, on a stream or as files, and the relay between both.

The relay is sent this file's text, and may have Python 3.6.

A worker has one call at a time, and the calls are numbered from 1. Each message about a call has
its number. So either side may repeat a message after an outage, and no call runs twice.
"""

import os
import struct
import sys
import time
from contextlib import suppress
from typing import IO, NamedTuple, Optional

# From a worker, in the order in which those of one number are passed on.
HELLO, BEGAN, LEAVING, RESULT, DIED = range(5)
CALL, END = 5, 6  # to a worker
KIT, PING, CLOSE = 7, 8, 9  # to the relay, which answers the first two with PING
READY = b"\x1egpulane relay in "
BEAT_S = 2

_HEAD = struct.Struct("!4sBQQQ")
_MAGIC = b"glx1"
_PIECE_BYTES = 1 << 16


class Letter(NamedTuple):
    kind: int
    worker: int = 0  # its slot, above 32 random bits that tell a restarted job from its first start
    number: int = 0
    body: bytes = b""


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def send(descriptor: int, letter: Letter) -> None:
    head = _HEAD.pack(_MAGIC, letter.kind, letter.worker, letter.number, len(letter.body))
    for data in (head, letter.body) if len(letter.body) > _PIECE_BYTES else [head + letter.body]:
        write_all(descriptor, data)


def receive(stream: "IO[bytes]") -> "Optional[Letter]":  # noqa: UP045
    """The next letter, or None at the stream's end or at anything that is no whole letter."""
    head = stream.read(_HEAD.size)
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        return None
    _, kind, worker, number, size = _HEAD.unpack(head)
    body = stream.read(size)
    return Letter(kind, worker, number, body) if len(body) == size else None


def pause_s(quiet_s: float) -> float:
    """How long to rest between two looks at a folder in which nothing has happened for a while."""
    return min(max(quiet_s / 20, 0.001), 0.2)


class PrivateFolder:
    """A folder that only its owner can enter. It is held open, so no other can take its place."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def put(self, name: str, content: bytes) -> None:
        draft = "draft." + os.urandom(8).hex()
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(draft, flags, 0o600, dir_fd=self.descriptor), "wb") as file:
                file.write(content)
            os.rename(draft, name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        except OSError:
            self.remove(draft)
            raise

    def get(self, name: str) -> bytes:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, dir_fd=self.descriptor), "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise FileNotFoundError(name)
            return file.read()

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)

    def names(self) -> "list[str]":
        """Opens the folder anew, which makes NFS ask its server rather than its cache."""
        anew = os.open(".", os.O_RDONLY, dir_fd=self.descriptor)
        try:
            return os.listdir(anew)
        finally:
            os.close(anew)

    def post(self, letter: Letter) -> str:
        name = "{0.worker}.{0.number}.{0.kind}".format(letter)  # noqa: UP032
        self.put(name, letter.body)
        return name

    def letters(self) -> "list[tuple[Letter, str]]":
        """Each letter without its body, in order, and its file's name."""
        found = []
        for name in self.names():
            with suppress(ValueError):
                worker, number, kind = map(int, name.split("."))
                found.append((number, kind, worker, name))
        return [(Letter(kind, who, number), name) for number, kind, who, name in sorted(found)]

    def touch(self, name: str) -> float:
        """Date a file by the file server's clock, and give that time."""
        file = os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self.descriptor)
        try:
            os.utime(file)
            return os.fstat(file).st_mtime
        finally:
            os.close(file)

    def silence_s(self) -> float:
        """How long ago a relay last heard from the client. Raises OSError if the folder is gone."""
        lease = os.open("lease", os.O_RDONLY, dir_fd=self.descriptor)
        try:
            return self.touch("clock") - os.fstat(lease).st_mtime
        finally:
            os.close(lease)


def make_private(path: str) -> PrivateFolder:
    """Make or open a folder. Raises OSError unless it is this user's alone."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    found = os.fstat(descriptor)
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(path + " is not a private folder of this user")
    return PrivateFolder(descriptor)


def remove_private(folder: PrivateFolder, path: str) -> None:
    for _ in range(3):  # a worker may still be writing
        with suppress(OSError):
            for name in folder.names():
                folder.remove(name)
            os.rmdir(path)
            return


class _FolderRelay:
    """Carries letters between its own streams and a folder, and keeps the client's lease there."""

    def __init__(self, path: str, patience_s: float, is_near: bool) -> None:
        import threading

        self._path, self._folder = path, make_private(path)
        self._patience_s, self._is_near = patience_s, is_near
        self._stirred = threading.Event()
        self._heard = self._active = time.monotonic()
        self._ping, self._is_open = 0, True
        self._undelivered: "list[Letter]" = []  # noqa: UP037
        self._folder.touch("lease")
        write_all(1, READY + os.fsencode(path).hex().encode() + b"\n")
        self._keeper = threading.Thread(target=self._keep_lease, daemon=True)
        self._keeper.start()
        threading.Thread(target=self._pass_out, daemon=True).start()

    def read(self, size: int) -> bytes:
        """Reads in pieces, since a long upload must count as word from the client."""
        pieces = []
        while size:
            piece = os.read(0, min(size, _PIECE_BYTES))
            if not piece:
                break
            pieces.append(piece)
            size, self._heard = size - len(piece), time.monotonic()
        return b"".join(pieces)

    def pass_in(self) -> None:
        while True:
            letter = receive(self)  # type: ignore[arg-type]
            if not letter or letter.kind == CLOSE:
                break
            if letter.kind == KIT:
                self._folder.put("kit", letter.body)
            if letter.kind in (KIT, PING):
                self._ping = letter.number or self._ping
            else:
                self._deliver(letter)
            self._stirred.set()
        self._is_open = False
        if letter or self._is_near:
            remove_private(self._folder, self._path)
        else:  # the client may come back through another relay
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            self._keeper.join()

    def _deliver(self, letter: Letter) -> None:
        self._active = time.monotonic()
        try:
            self._folder.post(letter)
        except OSError as error:  # a full disk, say
            if letter.kind == CALL:
                why = "its call could not be written to {}: {}".format(self._path, error.strerror)  # noqa: UP032
                self._undelivered.append(letter._replace(kind=DIED, body=why.encode()))

    def _keep_lease(self) -> None:
        """A client on this host is there for as long as its line is, even while it is suspended."""
        while self._is_near or time.monotonic() - self._heard < self._patience_s + 5 * BEAT_S:
            if self._is_near or time.monotonic() - self._heard < 2 * BEAT_S:
                with suppress(OSError):
                    self._folder.touch("lease")
            time.sleep(BEAT_S)
        with suppress(OSError):
            if self._folder.silence_s() > self._patience_s:
                remove_private(self._folder, self._path)
        os._exit(0)

    def _pass_out(self) -> None:
        """A PING follows all that was in the folder when the client's came."""
        passed: "set[str]" = set()  # noqa: UP037
        answered, beat = 0, time.monotonic()
        while self._is_open:
            ping = self._ping
            with suppress(OSError):
                found = [each for each in self._folder.letters() if each[0].kind < CALL]
                for letter, name in found:
                    if name not in passed:
                        with suppress(FileNotFoundError):
                            send(1, letter._replace(body=self._folder.get(name)))
                            passed.add(name)
                        self._active = time.monotonic()
                passed.intersection_update(name for _, name in found)
                while self._undelivered:
                    send(1, self._undelivered.pop())
                if ping != answered or time.monotonic() - beat > BEAT_S:
                    send(1, Letter(PING, number=ping))
                    answered, beat = ping, time.monotonic()
            self._stirred.wait(pause_s(time.monotonic() - self._active))
            self._stirred.clear()


if __name__ == "__main__":
    try:
        where = os.path.abspath(os.path.expanduser(sys.argv[1]))
        _FolderRelay(where, float(sys.argv[2]), sys.argv[3] == "near").pass_in()
    except OSError as failure:
        sys.exit(str(failure))
