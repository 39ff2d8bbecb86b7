"""Spell a task's values on one line, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from gpulane.job.task import Task

_LONGEST_VALUE = 80
_LONGEST_COMMAND = 240


def params_text(params: Mapping[str, str], whole: Container[str] = ()) -> str:
    """The values as in `lr=0.1 note='a b'`, or the line of a task from `commands`.

    A long one loses its middle, unless it is among those to keep `whole`.
    """
    if params.keys() == {"command"}:
        line = params["command"].strip()
        line = line if params["command"] in whole else _shortened(line, _LONGEST_COMMAND)
        return line if line.isprintable() else repr(line)
    return " ".join(
        f"{name}={_value_text(value if value in whole else _shortened(value, _LONGEST_VALUE))}"
        for name, value in params.items()
    )


def params_texts(every: Sequence[Mapping[str, str]]) -> list[str]:
    """The text of each task's values. None is cut where that would make it look like another."""
    whole = lookalikes(every)
    return [params_text(params, whole) for params in every]


def lookalikes(every: Iterable[Mapping[str, str]]) -> set[str]:
    """Those of the tasks' values that would be cut to the same text as another."""
    pairs = {pair for params in every for pair in params.items()}
    cut = {(name, value): params_text({name: value}) for name, value in pairs}
    counts = Counter(cut.values())
    return {value for (_, value), text in cut.items() if counts[text] > 1}


def task_label(task: Task, whole: Container[str] = ()) -> str:
    """The task's number and any values, as in `task 3 (lr=0.1)`.

    A native array's own index comes first, as in `index 7 (task 3)`, since its author knows that.
    """
    if task.params.keys() == {"index"} and task.params["index"].isdecimal():
        return f"index {task.params['index']} (task {task.index})"
    values = f" ({params_text(task.params, whole)})" if task.params else ""
    return f"task {task.index}{values}"


def failure_text(task: Task, whole: Container[str] = ()) -> str:
    """How a task that failed or was lost has ended, as in `task 3 exited with code 1`."""
    end = "was lost" if task.state == "lost" else "failed"
    if task.exit_code:
        end = f"exited with code {task.exit_code}"
    return f"{task_label(task, whole)} {end}"


def _value_text(text: str) -> str:
    is_plain = text and text.isprintable() and " " not in text and text[0] not in "'\""
    return text if is_plain else repr(text)


def _shortened(text: str, longest: int) -> str:
    """The text without its middle, if it is too long. Paths and commands differ at their ends."""
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"
