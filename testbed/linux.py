"""The system calls that Python 3.10 and Debian 12's mount command lack."""

import ctypes
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NEW_MOUNT, NEW_CGROUP, NEW_UTS, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE, SHARED = 1, 32, 0x1000, 0x4000, 1 << 18, 1 << 20

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_CWD, _AT_EMPTY_PATH, _CLONE_TREE, _FROM_EMPTY_PATH = -100, 0x1000, 1, 4
_ATTRIBUTE_IDMAP, _DETACH, _PARENT_DEATH_SIGNAL = 0x100000, 2, 1
_ALL_IDS = 2**32 - 1

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | str | bytes | Path) -> int:
    result: int = getattr(_libc, name)(
        *(ctypes.c_long(a) if isinstance(a, int) else os.fsencode(a) for a in arguments)
    )
    if result < 0:
        number = ctypes.get_errno()
        subjects = " ".join(str(a) for a in arguments if isinstance(a, str | Path))
        raise OSError(number, f"{name} {subjects}: {os.strerror(number)}")
    return result


def unshare(kinds: int) -> None:
    _call("unshare", kinds)


def die_with_parent() -> None:
    _call("prctl", _PARENT_DEATH_SIGNAL, signal.SIGKILL)


def mount(source: str | Path, target: Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    _call("mount", source, target, kind, flags, data)


def bind(source: Path, target: Path, writable: bool = True) -> None:
    mount(source, target, flags=BIND)
    if not writable:
        mount("", target, flags=BIND | REMOUNT | READ_ONLY)


def bind_mapped(source: Path, target: Path, id_map: int, writable: bool) -> None:
    """Bind a folder so that its owners appear as the user namespace `id_map` maps them."""
    tree = _call("syscall", _OPEN_TREE, _AT_CWD, source, _CLONE_TREE | os.O_CLOEXEC)
    wanted = struct.pack("4Q", _ATTRIBUTE_IDMAP | (0 if writable else READ_ONLY), 0, 0, id_map)
    _call("syscall", _MOUNT_SETATTR, tree, "", _AT_EMPTY_PATH, wanted, len(wanted))
    _call("syscall", _MOVE_MOUNT, tree, "", _AT_CWD, target, _FROM_EMPTY_PATH)
    os.close(tree)


def change_root(folder: Path) -> None:
    os.chdir(folder)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _DETACH)
    os.chdir("/")


def swapping_id_map(uid: int, gid: int, other: int) -> int:
    """Open a user namespace that swaps an owner's ids with `other` and keeps all the rest."""
    child = os.fork()
    if child == 0:
        try:
            unshare(NEW_USER)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    if not os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
        raise OSError("this kernel does not allow user namespaces")
    try:
        Path(f"/proc/{child}/uid_map").write_text(_swap(uid, other))
        Path(f"/proc/{child}/gid_map").write_text(_swap(gid, other))
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _swap(first: int, second: int) -> str:
    low, high = sorted((first, second))
    ranges = {
        (0, 0, low),
        (low, high, 1),
        (low + 1, low + 1, high - low - 1),
        (high, low, 1),
        (high + 1, high + 1, _ALL_IDS - high - 1),
    }
    return "".join(f"{inner} {outer} {count}\n" for inner, outer, count in ranges if count > 0)


@contextmanager
def children_in(pid: int) -> Iterator[None]:
    """Make this thread's new children in another process's PID namespace.

    nsenter would put a process in between, which passes on no signal.
    """
    with open("/proc/self/ns/pid") as own, open(f"/proc/{pid}/ns/pid") as other:
        _call("setns", other.fileno(), NEW_PID)
        try:
            yield
        finally:
            _call("setns", own.fileno(), NEW_PID)


@contextmanager
def on_network_of(pid: int) -> Iterator[None]:
    """Have the sockets that this thread opens in the block lie on that process's network."""
    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{pid}/ns/net") as other:
        _call("setns", other.fileno(), NEW_NET)
        try:
            yield
        finally:
            _call("setns", own.fileno(), NEW_NET)
