"""Find and end the processes of a task. launch/sh/attempt.sh marks them."""

from __future__ import annotations

import os
import resource
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache

_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36
_KILL_ROUNDS = 8
_PAGE_BYTES = 4096


def mark_of(token: str, task: int, attempt: int) -> int:
    """The attempt's mark, always of 19 digits. The next number marks its time limit's clock."""
    return 10**18 + (int(token, 16) + (attempt * 2**20 + task) * 2) % (8 * 10**18)


def marked(mark: int) -> list[int]:
    """The live processes that bear the mark, as their limit on file locks or in GPULANE_MARK."""
    wanted = f"GPULANE_MARK={mark}\0".encode()
    found = []
    for pid in _pids():
        with suppress(OSError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                is_marked = not _is_zombie(pid)
            else:
                is_marked = wanted in _read(pid, "environ")
            if is_marked:
                found.append(pid)
    return found


def signal_marked(mark: int, signal: int, spared: int | None = None) -> bool:
    """Signal every marked process but the one `spared`, and say whether there was any."""
    pids = [pid for pid in marked(mark) if pid != spared]
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal)
    return bool(pids)


def kill_marked(mark: int, spared: int | None = None) -> None:
    for _ in range(_KILL_ROUNDS):  # some may fork in between
        if not signal_marked(mark, 9, spared):
            return


def is_launcher(pid: int, name: int) -> bool:
    """Whether the process is the lane of this name. Ids are reused, so its arguments tell."""
    try:
        words = _read(pid, "cmdline").split(b"\0")
        return words[-2:-1] == [str(name).encode()] and os.getsid(pid) == pid
    except OSError:
        return False


def find_launcher(name: int) -> int | None:
    return next((pid for pid in _pids() if is_launcher(pid, name)), None)


def program_of(pid: int) -> str | None:
    """The name of the process's program. None where it is hidden, as from inside a container."""
    try:
        command = _read(pid, "cmdline").partition(b"\0")[0].partition(b" -")[0]
    except OSError:
        return None
    return os.path.basename(command.decode(errors="replace")) or None


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def adopt_orphans() -> None:
    """Make what a task leaves behind our children, so that `has_orphans` can tell cheaply."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_orphans(lanes: Collection[int], others: Collection[int]) -> bool:
    """Whether this process has children beside these. True where Linux doesn't say."""
    try:
        listed = os.pread(_list_of_children(os.getpid()), _PAGE_BYTES, 0)
    except OSError:
        return True
    if len(listed) > _PAGE_BYTES // 2:  # one read may not give all
        listed = _read(os.getpid(), f"task/{os.getpid()}/children")
    return bool({*map(int, listed.split())}.difference(lanes, others))


@cache
def _list_of_children(pid: int) -> int:
    """A descriptor that stays open, since the list is read after each task."""
    return os.open(f"/proc/{pid}/task/{pid}/children", os.O_RDONLY)


def shed_mark() -> None:
    """Drop an inherited mark: a queue that a task has started is no part of that task."""
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))


def _is_zombie(pid: int) -> bool:
    """Whether the process has exited. Empty arguments don't tell, as an exec has them too."""
    status = _read(pid, "status")
    return b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
