"""A visit: one script that runs beside a task, through its target's way in.

The way in is given only a short, fixed shell, which asks for the script on its input. So the script
shows in no process list on the way, and what is printed before it asks is the way's own.
"""

from __future__ import annotations

import os
import select
from collections.abc import Iterator
from contextlib import suppress

from gpulane.client.context import Context
from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.job.task import Task
from gpulane.launch.guest import Guest
from gpulane.schedulers.registry import supports_of
from gpulane.store.stored import StoredJob
from gpulane.targets.support import refusal
from gpulane.transport.line import ScriptLine, write_all
from gpulane.transport.shell import READ_A_LINE, as_line

_PATIENCE_S = 180  # of silence, before the script has started
_READ_BYTES = 1 << 16
_SAID_BYTES = 2000
_TASKS_NAMED = 8


class NotRunning(Refused):
    """The task's command is not running, though it may be later."""


class HasEnded(Refused):
    """The task will not run again."""


class TaskVisit:
    """A guest's script, once it has started. Raises Refused or Unreachable if it doesn't."""

    def __init__(
        self,
        context: Context,
        job: StoredJob,
        task: Task,
        guest: Guest,
        script: str,
        size: os.terminal_size | None = None,
    ) -> None:
        self.name = task_name(job, task.index)
        self._mark = b"\x1e%d " % guest.mark
        raw = "stty raw -echo; " if size else ""
        asking = f"{raw}printf '\\036%s ask\\n' {guest.mark}; {READ_A_LINE}"
        [(round, _)] = job.by_round([task])
        self.line: ScriptLine = context.target(job.target).enter(
            round, task, guest.node, asking, size
        )
        # What has been read of each stream, and not yet passed on.
        self.unread = {each: b"" for each in (self.line.output, self.line.errors) if each}
        try:
            self._start(job, script)
        except BaseException:
            self.line.close()
            raise

    def read(self, size: int) -> bytes:
        """So many bytes of the output, or fewer at its end."""
        pieces = []
        while size and (piece := self.read_some(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def read_some(self, most: int) -> bytes:
        """Up to so many bytes of the output, or none at its end. Errors are dropped meanwhile."""
        output = self.line.output
        while not self.unread[output]:
            for stream in readable(set(self.unread), None):
                data = read_from(stream)
                if stream == output:
                    self.unread[output] = data
                    if not data:
                        return b""
                elif not data:
                    del self.unread[stream]
        piece, self.unread[output] = self.unread[output][:most], self.unread[output][most:]
        return piece

    def take(self, stream: int, *, all: bool = False) -> tuple[bytes, str | None]:
        """The unread output up to the script's next word, and that word if it has come.

        What may be the start of a word stays unread, unless `all` is given.
        """
        before, mark, rest = self.unread[stream].partition(self._mark)
        word, newline, after = rest.partition(b"\n")
        if newline:
            self.unread[stream] = after
            return before, word.decode(errors="replace").strip()
        at = before.rfind(self._mark[:1], -len(self._mark))
        if mark or all or at < 0 or not self._mark.startswith(before[at:]):
            at = len(before)
        self.unread[stream] = self.unread[stream][at:]
        return before[:at], None

    def _start(self, job: StoredJob, script: str) -> None:
        said, unstarted = bytearray(), set(self.unread)
        for word in self._words(unstarted, said):
            verb, _, text = word.partition(" ")
            if verb == "ask":
                said.clear()
                with suppress(OSError):
                    write_all(self.line.input, as_line(script))
            elif verb == "early":
                raise NotRunning(
                    f"the command of {self.name} is not running just now",
                    fix="Its files may still be on their way, or it has ended. Try again.",
                )
            elif verb == "refused":
                raise Refused(f"{self.name} can't be entered: {text}")
        if unstarted:
            lines = [line.strip() for line in said.decode(errors="replace").splitlines()]
            cause = "; ".join([*filter(None, dict.fromkeys(lines))][-3:]) or "it gave no answer"
            raise Refused(f"{job.target.name} gave no way into {self.name}: {cause}")

    def _words(self, unstarted: set[int], said: bytearray) -> Iterator[str]:
        """The script's words, until each stream has started or ended. The rest goes to `said`."""
        watched = set(unstarted)
        while watched:
            if not (ready := readable(watched, _PATIENCE_S)):
                raise Unreachable(f"{self.name} gave no answer in {_PATIENCE_S} seconds")
            for stream in ready:
                if not (data := read_from(stream)):
                    watched.remove(stream)
                self.unread[stream] += data
                while stream in watched:
                    before, word = self.take(stream)
                    said[:] = (said + before)[-_SAID_BYTES:]
                    if word is None:
                        break
                    if word == "start":
                        watched.remove(stream)
                        unstarted.remove(stream)
                    yield word


def readable(streams: set[int], patience_s: float | None) -> list[int]:
    return select.select(list(streams), [], [], patience_s)[0]


def read_from(stream: int) -> bytes:
    try:
        return os.read(stream, _READ_BYTES)
    except OSError:  # how a terminal ends
        return b""


def task_name(job: StoredJob, index: int) -> str:
    return f"task {index} of job {job.id}" if job.size > 1 else f"job {job.id}"


def check_way_in(
    context: Context, job: StoredJob, feature: str, task: int | None, node: int
) -> None:
    """Refuse a target that has no way in, and a task or a node that the job doesn't have."""
    if (support := supports_of(job.target)[feature]).level == "no":
        error = refusal(job.target.name, feature, support)
        error.fix = f"'gpulane logs {job.id}' shows what it prints."
        raise error
    if task is not None:
        job.check_task(task)
    if not 0 <= node < (nodes := context.store.run(job).job.nodes):
        has = f"the nodes 0 to {nodes - 1}" if nodes > 1 else "only the node 0"
        raise BadInput(f"job {job.id} has no node {node}: it has {has}")


def running_task(context: Context, job: StoredJob, index: int | None) -> Task:
    """The task of this index, or the only one that runs. Raises NotRunning if it's yet to."""
    store = context.store
    if index is None and job.size > 1 and not job.has_ended:
        running = store.tasks_in(job, "running", _TASKS_NAMED)
        if running[1:]:
            names = ", ".join(str(each.index) for each in running)
            more = ", ..." if job.counts["running"] > len(running) else ""
            raise BadInput(
                f"job {job.id} has several running tasks: {names}{more}",
                fix=f"Name one, as in --task {running[0].index}.",
            )
        index = running[0].index if running else None
    if index is None:
        name, state, reason = f"job {job.id}", job.state, job.reason
        task = store.task(job, 0)
    else:
        task = store.task(job, index)
        name, state, reason = task_name(job, index), task.state, task.reason or job.reason
    if task.state == "running":
        return task
    if state in ("pending", "running"):
        raise NotRunning(f"{name} is pending" + (f": {reason}" if reason else ""))
    raise HasEnded(f"{name} has ended ({state})", fix=f"See 'gpulane files {job.id}'.")
