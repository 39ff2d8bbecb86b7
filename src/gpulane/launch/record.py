"""Reads the launcher's record: lines of `TASK ATTEMPT KEY VALUE`, only ever appended.

This is the record's one reader in Python, and sh/record.sh is the one in shell.

| Key | Value | Says |
| --- | --- | --- |
| claim | POSITION LANE TIME UUID,... | the embedded queue is about to start the attempt |
| start | TIME HOST | the attempt began |
| gpus | UUID,... | its GPUs |
| script | SHA-256 | the state of a script that it runs in place |
| use | RANK,MIB,TICKS,MIB | on this node so far: peak memory, CPU time and peak address space |
| gpu_use | RANK,MIB,PERCENT,GPUS | likewise its peak GPU memory, mean GPU use and the GPUs used |
| cpu | RANK,TICKS | the CPU time with which its command ended there |
| timeout | | its time limit was reached |
| joined | RANK HOST UUID,... | this one of its several nodes has begun |
| node | CODE HOST UUID,... | its command failed on this one of its nodes |
| left | RANK CODE | its command has ended on that node |
| error | text | the launcher could not run the command |
| lacks | text | the command succeeded, but its outputs could not be delivered |
| warning | text | something was amiss with its files, such as a missing output |
| outputs | BYTES | it left outputs |
| wrote | FILES BYTES NAME | what else it wrote, and the largest of that |
| carried | BYTES | its folder is packed, and waits on the node for the unit's end |
| piece | LENGTH | a part of that archive has come in the stream |
| sent | LENGTH | the length of all the parts |
| stranded | | its folder is packed, and could not be handed in |
| cancelled | | the user has cancelled the task, and `exit` follows |
| exit | CODE TIME | the task has ended |
| retry | CODE TIME | the attempt failed, and another follows |
| resume | CODE TIME | the attempt reached its time limit, and another follows |
| requeue | | that one waits for a new allocation |
| resumed | COUNT | it reached its time limit, and has had all its further allocations |
| stopped | CODE TIME | the scheduler ended the attempt, and knows why |
| log | | only in a stream: what follows is this attempt's output |

Under the embedded queue, which keeps the times itself, `start` has no value and `exit` no TIME.
"""

from __future__ import annotations

import re

from msgspec import Struct
from msgspec.structs import replace

from gpulane.job.reason import ReasonCode
from gpulane.job.task import GPULANE_FAILURE, TIME_LIMIT, NodeShare, OtherFiles, Task, joined
from gpulane.launch.shell import part
from gpulane.launch.use import USE_KEYS, NodeUse, give_use, take_note

Note = tuple[int, int, str, str]  # one line: the task, the attempt, the key and the value
_NOTE = re.compile(r"(?m)^([0-9]{1,18}) ([0-9]{1,18})(?: ([^ \n]*)(?: (.*))?)?\n")
_OUT_OF_TIME = "it reached its time limit"


class Claim(Struct, frozen=True):
    """The value of a `claim` note."""

    position: int
    lane: int
    time: int
    gpus: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.position} {self.lane} {self.time} {','.join(self.gpus)}"

    @classmethod
    def parse(cls, value: str) -> Claim | None:
        """None if the value is malformed, as when a full disk has cut it short."""
        *numbers, uuids = value.split(" ")
        if len(numbers) != 3 or not all(map(_is_number, numbers)):
            return None
        position, lane, time = map(int, numbers)
        return cls(position, lane, time, _uuids(uuids))


class RecordedAttempt(Struct, kw_only=True):
    """What the record says of one attempt so far."""

    task: int
    number: int
    has_started: bool = False
    started: float | None = None
    ended: float | None = None
    host: str | None = None
    gpus: tuple[str, ...] = ()
    exit_code: int | None = None  # set once the task has ended
    retried_code: int | None = None  # set instead if another attempt is to follow
    follows: int | None = None  # the exit code of the last, if this one needs a new allocation
    resumed: int = 0  # how often, if that was all that it may be
    was_stopped: bool = False
    is_cancelled: bool = False
    stopped: float | None = None
    is_superseded: bool = False  # a later attempt at the task is known
    timed_out: bool = False
    has_outputs: bool = False
    other_files: OtherFiles | None = None
    is_carried: bool = False
    streamed_length: int = 0  # of the pieces so far
    is_streamed: bool = False  # all of them have come
    is_stranded: bool = False
    error: str | None = None
    error_code: ReasonCode = ReasonCode.START_FAILED
    warning: str | None = None
    failed_node: str | None = None  # the first of its nodes on which the command failed
    nodes: dict[int, NodeShare] = {}  # by rank, where it has several
    use: dict[int, NodeUse] = {}  # by rank

    @property
    def awaits_allocation(self) -> bool:
        return self.follows is not None and not self.has_started

    def note(self, key: str, value: str) -> None:
        """Takes in one note of this attempt. Unknown keys and malformed values are ignored."""
        first, _, rest = value.partition(" ")
        if key == "start":
            self.has_started = True
            if _is_number(first):
                self.started, self.host = float(first), rest or None
        elif key == "gpus":
            self.gpus = _uuids(value)
        elif key == "exit" and _is_number(first):
            self.exit_code, self.ended = int(first), _time(rest)
        elif key in ("retry", "resume") and _is_number(first):
            self.retried_code, self.ended = int(first), _time(rest)
        elif key == "resumed" and _is_number(value):
            self.resumed = int(value)
        elif key == "cancelled":  # which needs no `start` before it
            self.is_cancelled = self.has_started = True
        elif key == "stopped":
            self.was_stopped, self.stopped = True, _time(rest)
        elif key == "node" and not self.failed_node:
            host, _, uuids = rest.partition(" ")
            if _is_number(first) and host:
                self.failed_node, self.host, self.gpus = host, host, _uuids(uuids)
        elif key == "joined" and _is_number(first):
            host, _, uuids = rest.partition(" ")
            self.nodes[int(first)] = NodeShare(int(first), host, _uuids(uuids))
        elif key == "left" and _is_number(first) and _is_number(rest):
            if node := self.nodes.get(int(first)):
                self.nodes[node.rank] = replace(node, exit_code=int(rest))
        elif key == "timeout":
            self.timed_out = True
        elif key == "outputs":
            self.has_outputs = True
        elif key == "wrote":
            size, _, largest = rest.partition(" ")
            if _is_number(first) and _is_number(size):
                self.other_files = OtherFiles(int(first), int(size), largest or None)
        elif key == "carried":
            self.is_carried = True
        elif key == "piece" and _is_number(value):
            self.streamed_length += int(value)
        elif key == "sent":
            self.is_streamed = value == str(self.streamed_length)
        elif key == "stranded":
            self.is_stranded = True
        elif key == "error":
            self.error, self.error_code = value, ReasonCode.START_FAILED
        elif key == "lacks":
            self.error, self.error_code = value, ReasonCode.FILES
        elif key == "warning":
            self.warning = joined(self.warning, value)
        elif key in USE_KEYS:
            take_note(self.use, key, value)

    def as_task(self) -> Task:
        """The attempt as a task.

        A superseded attempt has always ended. The latest is running until it has an `exit`: after
        `retry` the next is about to start, and after `stopped` only the scheduler knows more.
        """
        if self.awaits_allocation:
            cause = (
                _OUT_OF_TIME
                if self.follows == TIME_LIMIT
                else f"it failed with code {self.follows}"
            )
            reason = f"{cause}, and waits for a new allocation"
            return Task(
                index=self.task, attempt=self.number, reason=reason, reason_code=ReasonCode.QUEUED
            )
        task = Task(
            index=self.task,
            attempt=self.number,
            state="running",
            host=self.host,
            gpus=self.gpus,
            started=self.started,
            has_outputs=self.has_outputs,
            other_files=self.other_files,
        )
        if self.nodes:
            task.nodes = tuple(self.nodes[rank] for rank in sorted(self.nodes))
        if self.use:
            give_use(task, self.use)
        if self.exit_code is not None and self.is_cancelled:
            task.state, task.reason_code = "cancelled", ReasonCode.CANCELLED
            task.ended = self.ended if self.started else None
        elif self.exit_code is not None:
            self._end(task, self.exit_code)
        elif not self.is_superseded:
            return task
        elif self.retried_code is not None:
            self._end(task, self.retried_code)
        elif self.was_stopped:
            task.state, task.ended = "cancelled", self.stopped
            task.reason = "the scheduler stopped it and queued it again"
            task.reason_code = ReasonCode.REMOVED
        else:
            task.state = "lost"
            task.reason = "it was started again with no result on record"
            task.reason_code = ReasonCode.VANISHED
        return task

    def _end(self, task: Task, code: int) -> None:
        """Gives the task the result of an attempt that ended by itself with this code."""
        task.ended, task.exit_code = self.ended, code
        if self.timed_out:
            task.exit_code = TIME_LIMIT
            task.reason, task.reason_code = out_of_time(self.resumed), ReasonCode.TIME_LIMIT
            if self.exit_code is not None and self.retried_code is not None:
                task.reason = joined(f"{task.reason}, and got no new allocation", self.warning)
                task.reason = joined(task.reason, self.warning)
        elif self.error:
            task.exit_code = GPULANE_FAILURE
            task.reason, task.reason_code = self.error, self.error_code
        elif self.warning or self.failed_node:
            # The crash comes first, since it is why an output is missing.
            crash = "its command failed" if code else None
            if code and self.failed_node:
                crash = f"node {self.failed_node} failed first, with code {code}"
            task.reason = joined(crash, self.warning)
            task.reason_code = ReasonCode.FILES if self.warning else ReasonCode.OTHER
        task.state = "failed" if task.exit_code else "succeeded"


def out_of_time(resumed: int = 0) -> str:
    """The reason of an attempt that reached its time limit, after the last of so many resumes."""
    return f"{_OUT_OF_TIME} in all {resumed + 1} allocations" if resumed else _OUT_OF_TIME


def notes(text: str) -> list[Note]:
    """Each whole, well-formed line of a record."""
    found = _NOTE.findall(text)
    return [(int(task), int(attempt), key, value) for task, attempt, key, value in found]


def line_of(task: int, attempt: int, key: str, value: str) -> str:
    """A note as the record spells it."""
    return f"{task} {attempt} {key} {value}\n"


def all_attempts(text: str) -> dict[int, list[RecordedAttempt]]:
    """Every attempt of each task that the record names, oldest first.

    All but a task's last are superseded. That one may be yet to start, in a new allocation.
    """
    attempts: dict[int, list[RecordedAttempt]] = {}
    for task, number, key, value in notes(text):
        own = attempts.setdefault(task, [])
        if not own or own[-1].number < number:
            if own and own[-1].awaits_allocation:  # a scheduler's hooks may skip numbers
                own.pop()
            if own:
                own[-1].is_superseded = True
            own.append(RecordedAttempt(task=task, number=number))
        if (attempt := own[-1]).number != number:
            continue
        attempt.note(key, value)
        if key == "requeue" and attempt.retried_code is not None:
            attempt.is_superseded = True
            own.append(RecordedAttempt(task=task, number=number + 1, follows=attempt.retried_code))
    return attempts


def latest_attempts(text: str) -> dict[int, RecordedAttempt]:
    """The newest attempt of each task that the record names."""
    return {task: attempts[-1] for task, attempts in all_attempts(text).items()}


def ended_tasks(text: str) -> int:
    """How many `exit` notes there are. It only searches, so it may be asked many times a second."""
    return len(re.findall(r" exit \d+(?: \d+)?\n", text))


def shell_reader() -> str:
    """Defines the functions of sh/record.sh, for a script that runs outside the launcher."""
    return part("record.sh")


def _is_number(text: str) -> bool:
    """Whether the text is a whole number that fits the job store's 64 bits."""
    return text.isdecimal() and len(text) <= 19 and int(text) < 2**63


def _uuids(listed: str) -> tuple[str, ...]:
    return tuple(filter(None, listed.split(",")))


def _time(text: str) -> float | None:
    return float(text) if _is_number(text) else None
