"""Read the launcher's record: lines of `TASK ATTEMPT KEY VALUE`, only ever appended.

| Key | Value | Says |
| --- | --- | --- |
| start | TIME HOST | the attempt began |
| gpus | UUID,... | its GPUs |
| timeout | | its time limit was reached |
| error | text | the launcher could not run the command |
| warning | text | something was amiss, such as a missing output |
| script | SHA-256 | the state of a script that it runs in place |
| outputs | BYTES | it left outputs |
| wrote | FILES BYTES NAME | what else it wrote, and the largest of that |
| exit | CODE TIME | the task has ended |
| retry | CODE TIME | the attempt failed, and another follows |
| stopped | CODE TIME | the scheduler ended the attempt, and knows why |
"""

from __future__ import annotations

from msgspec import Struct

from gpulane.job.task import GPULANE_FAILURE, TIME_LIMIT, OtherFiles, Task, joined


class Attempt(Struct, kw_only=True):
    """What the record says of one attempt so far."""

    task: int
    number: int
    has_started: bool = False
    started: float | None = None
    ended: float | None = None
    host: str | None = None
    gpus: tuple[str, ...] = ()
    exit_code: int | None = None  # set once the task has ended
    was_stopped: bool = False
    stopped: float | None = None
    timed_out: bool = False
    has_outputs: bool = False
    other_files: OtherFiles | None = None
    error: str | None = None
    warning: str | None = None

    def note(self, key: str, value: str) -> None:
        first, _, rest = value.partition(" ")
        if key == "start":
            self.has_started = True
            if first.isdecimal():
                self.started, self.host = float(first), rest or None
        elif key == "gpus":
            self.gpus = tuple(filter(None, value.split(",")))
        elif key == "exit" and first.isdecimal():
            self.exit_code, self.ended = int(first), float(rest) if rest.isdecimal() else None
        elif key == "stopped" and rest.isdecimal():
            self.stopped = float(rest)
        elif key == "wrote" and (size := rest.partition(" "))[0].isdecimal() and first.isdecimal():
            self.other_files = OtherFiles(int(first), int(size[0]), size[2] or None)
        elif key == "error":
            self.error = value
        elif key == "warning":
            self.warning = joined(self.warning, value)
        self.was_stopped |= key == "stopped"
        self.timed_out |= key == "timeout"
        self.has_outputs |= key == "outputs"

    def as_task(self) -> Task:
        """The task as far as the record knows: running, unless it has ended by itself."""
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
        if self.exit_code is not None:
            task.ended, task.exit_code, task.reason = self.ended, self.exit_code, self.warning
            if self.timed_out:
                task.exit_code, task.reason = TIME_LIMIT, "it reached its time limit"
            elif self.error:
                task.exit_code, task.reason = GPULANE_FAILURE, self.error
            task.state = "failed" if task.exit_code else "succeeded"
        return task


def notes(text: str) -> list[tuple[int, int, str, str]]:
    """Each whole, well-formed line as its task, attempt, key and value."""
    found = []
    for line in text.split("\n")[:-1]:
        task, attempt, key, value, *_ = *line.split(" ", 3), "", "", ""
        if task.isdecimal() and attempt.isdecimal():
            found.append((int(task), int(attempt), key, value))
    return found


def latest_attempts(text: str) -> dict[int, Attempt]:
    """The newest attempt of each task that the record names."""
    latest: dict[int, Attempt] = {}
    for task, number, key, value in notes(text):
        if task not in latest or latest[task].number < number:
            latest[task] = Attempt(task=task, number=number)
        if latest[task].number == number:
            latest[task].note(key, value)
    return latest
