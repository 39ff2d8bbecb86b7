"""Give a submit command's value for all of a file's jobs, as one template where possible."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from gpulane.formats import template
from gpulane.formats.reader import Reading
from gpulane.job.keys import is_settable
from gpulane.schedulers.htcondor.format.macros import Expansion, Macro, NeedsValues
from gpulane.schedulers.htcondor.format.statements import QueueStatement, Statements

PROCESS = {"GPULANE_JOB": "$(Cluster)", "GPULANE_TASK": "$(Process)"}  # by hole
_PLAIN = re.compile(r"""[^\s"',;=\\]+""")


class Tasks:
    """The jobs of all queue statements, each of which becomes a task.

    Where a value differs between them, its template has a hole, and `columns` has that variable's
    value in each task. Those become the sweep.
    """

    def __init__(self, reading: Reading, statements: Statements) -> None:
        self._statements = statements
        self._queues = [queue for queue in statements.queues if queue.items and queue.repeat]
        self.where = statements.queues[0].where
        if not self._queues:
            reading.obstruct(self.where, "this file queues no jobs", "Check its queue statement.")
            first = statements.queues[0]
            self._queues = [first._replace(items={0: [""] * len(first.names)}, repeat=1)]
        self.count = sum(len(queue.items) * queue.repeat for queue in self._queues)
        self.columns: dict[str, list[str]] = {}
        self.macros: dict[str, Macro] = {}
        for queue in self._queues:
            self.macros |= queue.macros
            self.macros |= {name: Macro(name, "", queue.where) for name in queue.names}
        self.item_names = {name for queue in self._queues for name in queue.names}

    def make_tasks(self, reading: Reading) -> None:
        """Give the reading its tasks, which are known by their items if those tell them apart."""
        reading.set_columns(self.columns, self.count, self.where)
        names = list(dict.fromkeys(name for queue in self._queues for name in queue.names))
        if names and self.columns and self.columns.keys() != set(names):
            if any(queue.repeat > 1 for queue in self._queues):
                names.append("step")
            rows = [tuple(live.get(name, "") for name in names) for _, live in self._jobs()]
            if len(set(rows)) == len(rows):
                values = dict(zip(names, zip(*rows, strict=True), strict=True))
                reading.job = replace(reading.job, own_values=values)

    def distinct(self, key: str) -> list[str]:
        """The different values that the jobs have for a command, in order."""
        shared = self.shared(key)
        if shared is not None and "\0" not in shared.replace(template.JOB, ""):
            return [shared]
        return list(dict.fromkeys(self.each(key)))

    def text(self, key: str) -> str:
        """A template for a command's value."""
        shared = self.shared(key)
        return self.column(key, self.each(key)) if shared is None else self._adopted(shared)

    def words(self, key: str, split: Callable[[str], list[str]]) -> list[str] | None:
        """A template for each word of a command's value. None if their number varies."""
        if self.has_plain_template(key):
            return split(self.text(key))
        rows = [split(value) for value in self.each(key)]
        if len(set(map(len, rows))) > 1:
            return None
        positions = enumerate(zip(*rows, strict=True), 1)
        return [self.column(f"{key}_{number}", list(values)) for number, values in positions]

    def computed(self, key: str, function: Callable[[str], str], name: str) -> str:
        """A template for `function` of each job's value."""
        return self.column(name, [function(value) for value in self.each(key)])

    def shared(self, key: str) -> str | None:
        """The template that all jobs have, if they have one."""
        if self.count == 1:
            return self.each(key)[0]
        budget, templates = self._statements.budget, set()
        for queue in self._queues:
            budget.spend(1, queue.where)
            expansion = Expansion(queue.macros, self._holes(queue), budget, is_shared=True)
            try:
                templates.add(expansion.of(key) or "")
            except NeedsValues:
                return None
        return templates.pop() if len(templates) == 1 else None

    def each(self, key: str) -> list[str]:
        """Each job's value for a command."""
        budget = self._statements.budget
        budget.spend(self.count * 2, self.macros[key].where)
        return [Expansion(macros, live, budget).of(key) or "" for macros, live in self._jobs()]

    def _holes(self, queue: QueueStatement) -> dict[str, str]:
        """Templates for the macros that vary among a queue statement's jobs."""
        live = dict.fromkeys(("process", "procid"), template.TASK)
        names = ("step", "row", "itemindex", *queue.names)
        live |= {name: template.hole(_variable(name)) for name in names}
        if len(self._queues) == 1 and not queue.names:
            live["step"] = template.TASK
        return self._statements.built_in | live

    def _jobs(self) -> Iterator[tuple[Mapping[str, Macro], dict[str, str]]]:
        """For each job, its macros and its own values, such as $(Process) and its item."""
        process = 0
        for queue in self._queues:
            for row, values in queue.items.items():
                live = self._statements.built_in | {"row": str(row), "itemindex": str(row)}
                named = dict(zip(queue.names, values, strict=True))
                for step in range(queue.repeat):
                    numbers = {"process": str(process), "procid": str(process), "step": str(step)}
                    own = live | numbers
                    yield queue.macros, own | self._expanded(named, queue, own)
                    process += 1

    def _expanded(
        self, named: dict[str, str], queue: QueueStatement, live: dict[str, str]
    ) -> dict[str, str]:
        """Expand the macros in a job's items."""
        if not any("$" in value for value in named.values()):
            return named
        expansion = Expansion(queue.macros, live | {"cluster": "1"}, self._statements.budget)
        return {name: expansion.text(value, queue.where) for name, value in named.items()}

    def _live_values(self, variable: str) -> list[str]:
        """Each job's value for the variable of an item, step or row."""
        names = {_variable(name): name for name in ("step", "row", "itemindex", *self.item_names)}
        self._statements.budget.spend(self.count, self.where)
        return [live[names[variable]] for _, live in self._jobs()]

    def _own_holes(self, text: str) -> list[str]:
        """The holes of a template other than the job's and the task's number."""
        names = dict.fromkeys(template.holes(text))
        return [name for name in names if template.hole(name) not in (template.TASK, template.JOB)]

    def has_plain_template(self, key: str) -> bool:
        """Whether the jobs share a template that splits into words as their values would."""
        if (text := self.shared(key)) is None:
            return False
        columns = (self.columns.get(n) or self._live_values(n) for n in self._own_holes(text))
        return all(_PLAIN.fullmatch(value) for column in columns for value in column)

    def _adopted(self, text: str) -> str:
        """Add a column for each hole of a shared template, and give the template back."""
        for name in self._own_holes(text):
            if name not in self.columns:
                self.columns[name] = self._live_values(name)
        return text

    def column(self, name: str, values: list[str]) -> str:
        """A template for these values, one for each job. If they differ, they become a column."""
        if len(set(values)) == 1:
            return values[0]
        # The job's id is known only when it runs, so it stays a hole between the parts.
        parts = [value.split(template.JOB) for value in values]
        width = max(map(len, parts))
        if width > 1 and all(len(part) == width for part in parts):
            columns = enumerate(zip(*parts, strict=True), 1)
            return template.JOB.join(self.column(f"{name}_{n}", list(part)) for n, part in columns)
        variable = _variable(f"job_{name.lower()}")
        while variable in self.columns:
            variable += "_"
        self.columns[variable] = ["0".join(part) for part in parts]
        return template.hole(variable)


def _variable(name: str) -> str:
    """The shell variable that stands for an item."""
    variable = re.sub(r"[^a-z0-9_]", "_", name)
    return variable if is_settable(variable) and variable != "task" else f"item_{variable}"
