"""Grid Engine's objects as settings, and the order in which a set of them can be changed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from shlex import join

from gpulane.cluster.changes import Change, Setting, Stage, StepFailed
from gpulane.cluster.machine import Machine, exact_text
from gpulane.schedulers.gridengine import marks
from gpulane.schedulers.gridengine.cluster import parse_complex
from gpulane.schedulers.gridengine.setup import draining, objects, projects
from gpulane.schedulers.gridengine.setup.cell import READ_CONFIGURATIONS, SENSORS

ONE_LINE = "export SGE_SINGLE_LINE=1 LC_ALL=C"
_LETTERS = {"complex": "c", "host": "e", "hostgroup": "hgrp", "queue": "q", "quota": "rqs"}
_LETTERS[SENSORS] = "conf"
_MISSING = "does not exist|No cluster queue|not an exec|No resource quota set"


class QconfObject(Setting):
    """A complex, host, host group, queue or quota set, read and written through qconf.

    Its name is a kind and the object's own name: 'queue all.q', or 'complex' alone.
    """

    kind = "qconf"
    is_respelt = True

    def __init__(self, machine: Machine, name: str) -> None:
        super().__init__(machine.host, name)
        self._machine = machine
        self._type, *self._own = name.split()
        self._letters = _LETTERS[self._type]

    def read(self) -> str | None:
        fields = self._fields()
        return None if fields is None else objects.settable(self._type, fields)

    def _fields(self) -> objects.Fields | None:
        show = join(["qconf", f"-s{self._letters}", *self._own])
        reply = self._machine.attempt(f"{ONE_LINE}; {show}")
        if self._own and (reply.code or not reply.text) and re.search(_MISSING, reply.complaint):
            return None
        if reply.code:
            raise StepFailed(f"{show}: {reply.complaint}", where=self.host)
        return objects.parse(exact_text(reply))

    def write(self, value: str | None) -> None:
        present = self._fields()
        exists = present is not None
        has_slots = self._type == "complex" and marks.SLOTS in (present or {})
        if has_slots and marks.SLOTS not in (value or ""):
            self._await_last_report()
        if self._type == "host" and present and value:
            value = _with_drains(value, present)
        if value is None and exists:
            self._machine.run(join(["qconf", f"-d{self._letters}", *self._own]))
        elif value is not None:
            load = f'qconf -{"M" if exists else "A"}{self._letters} "$draft"'
            if self._type == "quota":
                value = "{\n" + re.sub(r"(?m)^limit\.\d+", "limit", value) + "}\n"
                load += f" {join(self._own)}" if exists else ""  # or it would replace all the sets
            script = f"""draft=$(mktemp); trap 'rm -f "$draft"' EXIT; cat >"$draft"; {load}"""
            self._machine.run(script, value.encode(errors="surrogateescape"))

    def _await_last_report(self) -> None:
        """Wait until no host reports the health check's values, as their rows can't go before."""
        patience_s = draining.reports_patience_s(self._machine.run(READ_CONFIGURATIONS))
        query = f"qhost -F {marks.SLOTS}"
        draining.REPORTS.until(lambda: marks.SLOTS not in self._machine.run(query), patience_s)


def staged(changes: list[Change], drains: Iterable[str] = ()) -> list[Stage]:
    """Stages for these changes, in their order but for the complex's.

    A complex must exist before an object names it, and can go only once none does. So where some
    come and others go, those that come get a stage of their own.
    """
    others = [change for change in changes if change.setting.name != "complex"]
    table = next((change for change in changes if change.setting.name == "complex"), None)
    if not table or not _must_come_last(table):
        return [Stage(changes=[table, *others] if table else others, drains=list(drains))]
    rows = objects.parse(table.after or "") | objects.parse(table.before or "")
    both = objects.settable("complex", rows)
    first = [] if both == table.before else [Change(table.setting, table.before, both, table.layer)]
    last = Change(table.setting, both, table.after, table.layer)
    return [Stage(changes=first), Stage(changes=[*others, last], drains=list(drains))]


def by_references(changes: Iterable[Change]) -> list[Change]:
    """The changes in an order in which no object names one that doesn't exist."""

    def rank(change: Change) -> int:
        is_group = change.setting.name.startswith("hostgroup ")
        if change.setting.name.startswith(f"{SENSORS} "):  # its drains need the quota set till then
            return -1
        if change.before is None:
            return 0 if is_group else 1
        if change.after is None or change.setting.name == "complex":
            return 3 if change.setting.name.startswith("queue ") else 4
        return 2

    return sorted(changes, key=rank)


def _with_drains(host: str, present: objects.Fields) -> str:
    """A host's new text, with the projects by which it is drained now."""
    fields = objects.parse(host)
    closing = list(filter(projects.is_ours, objects.words(present.get("projects", ""))))
    if closing:
        fields["projects"] = " ".join([*objects.words(fields.get("projects", "")), *closing])
    return objects.spelt(fields)


def _must_come_last(table: Change) -> bool:
    """Whether a complex goes, or gets a default request that the old values would turn away."""
    before, after = (
        {
            name: parse_complex([name, *row.split()])
            for name, row in objects.parse(text or "").items()
        }
        for text in (table.before, table.after)
    )
    return any(
        name not in after or after[name].default > old.default for name, old in before.items()
    )
