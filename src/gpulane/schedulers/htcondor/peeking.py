"""Read a running job's output with condor_tail, where HTCondor doesn't stream it home."""

from __future__ import annotations

import time
from contextlib import suppress

from gpulane.errors import Unreachable
from gpulane.schedulers.htcondor.handle import HTCondorHandle
from gpulane.store.folder import Stream
from gpulane.targets.batch.target import BatchTarget

# condor_tail gives only a file's end, which can be placed only if it is the whole file.
_MOST_BYTES = 64 << 20
_BYTES_A_SECOND = 256 << 10  # so a long log is read less often
_LEAST_PAUSE_S = 2
_LOOKS_AT_ONCE = 16
_PATIENCE_S, _HURRIED_S = 30, 2  # it waits some seconds for a job that has just started
_TIMED_OUT = 124


class Peeker:
    """Paces its looks, since each is work for the schedd that a site without streaming guards."""

    def __init__(self, target: BatchTarget[HTCondorHandle]) -> None:
        self._target = target
        self._next: dict[tuple[str, int, Stream], float] = {}
        self._spent = 0.0  # the looks made, less one for each half second since
        self._last = time.monotonic()

    def look(self, id: tuple[str, int], stream: Stream, *, is_hurried: bool = False) -> bytes:
        """All that a job's stream holds so far, or nothing if that can't be had just now."""
        now, key = time.monotonic(), (*id, stream)
        self._spent, self._last = max(0, self._spent - 2 * (now - self._last)), now
        if now < self._next.get(key, 0) or self._spent >= _LOOKS_AT_ONCE:
            return b""
        self._spent += _LOOKS_AT_ONCE / 4 if is_hurried else 1
        patience_s = _HURRIED_S if is_hurried else _PATIENCE_S
        which = "-no-stdout -stderr " if stream == "err" else ""
        limit = f"$(command -v timeout >/dev/null && echo timeout {patience_s})"
        script = f"{limit} condor_tail {which}-maxbytes {_MOST_BYTES} {id[0]}.{id[1]}"
        printed, pause_s = b"", 60.0  # for a site that doesn't let its nodes be reached
        with suppress(Unreachable):
            if not (reply := self._target.transport.run(script)).code:
                printed = reply.output
                # With many jobs, each waits longer, so that all have their turn.
                pause_s = max(_LEAST_PAUSE_S, len(self._next) / 2) + len(printed) / _BYTES_A_SECOND
            elif is_hurried and reply.code == _TIMED_OUT:
                pause_s = 0
        self._next[key] = time.monotonic() + pause_s
        return printed if len(printed) < _MOST_BYTES else b""
