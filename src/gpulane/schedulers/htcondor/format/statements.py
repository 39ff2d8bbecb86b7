"""Run through a submit file's assignments, conditionals and includes to its queue statements."""

from __future__ import annotations

import glob
import operator
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpulane.config import limits
from gpulane.config.text import Text, read_text
from gpulane.errors import BadInput
from gpulane.formats import template
from gpulane.formats.reader import Reading, brief
from gpulane.schedulers.htcondor.format.expressions import number
from gpulane.schedulers.htcondor.format.macros import (
    Budget,
    Expansion,
    Macro,
    check_size,
    macro_key,
    predefined,
)

Lines = Iterator[tuple[str, str]]  # each with its place

VERSION = (25, 0, 0)  # what `if version` compares with
_ASSIGNMENT = re.compile(r"(\+?[\w.-]+)\s*(@?)=(.*)", re.DOTALL)
_KEYWORD = re.compile(r"(queue|if|elif|else|endif|include|use|error|warning)\b\s*(.*)", re.I | re.S)
_FOREACH = re.compile(r"(?:^|\s)(in|from|matching)(?=[\s(\[]|$)", re.IGNORECASE)
_SLICE = re.compile(r"\[(-?[0-9]{0,9}):(-?[0-9]{0,9})(?::([0-9]{0,9}))?\]")
_INCLUDE_DEPTH = 8
_COMPARISONS: dict[str, Callable[[tuple[int, ...], tuple[int, ...]], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


class QueueStatement(NamedTuple):
    """One queue statement, with the macros as they stood there."""

    macros: dict[str, Macro]
    names: tuple[str, ...]  # of its variables
    items: dict[int, list[str]]  # a value for each name, by the item's place in its list
    repeat: int  # jobs for each item
    where: str


class Statements:
    """Runs through a submit file when it is made, and collects its `queues`."""

    def __init__(self, reading: Reading, *, keeps_blank_items: bool = False) -> None:
        """HTCondor itself makes a job of a blank line in a `queue from` file."""
        self._keeps_blank_items = keeps_blank_items
        self.queues: list[QueueStatement] = []
        self.budget = Budget()
        self.is_complete = True  # the file itself says which jobs there are
        self.texts: list[str] = []  # of the file, and of those that it includes
        self._reading = reading
        self._macros = {n: Macro(n, text, reading.text.origin) for n, text in predefined().items()}
        self._tasks = 0
        self.built_in = {
            **dict.fromkeys(("cluster", "clusterid"), template.JOB),
            "submit_file": reading.text.origin,
            "submit_time": str(int(time.time())),
        }
        self._run(reading.text, 0)
        if not self.queues:
            where = reading.at(reading.text.content.rstrip().count("\n") + 1)
            reading.warn(where, "there is no queue statement, without which HTCondor runs nothing")
            self._queue("", where, iter(()))
            self.is_complete = False

    def _expanded(self, text: str, where: str) -> str:
        """Expand a condition, path or queue statement, which is done before any job exists."""
        live = self.built_in | {"cluster": "1", "clusterid": "1"}
        return Expansion(self._macros, live, self.budget).text(text, where).strip()

    def _run(self, text: Text, depth: int) -> None:
        """Carry out the statements of one file, which is `depth` includes deep."""
        self.texts.append(text.content)
        lines = _logical_lines(text)
        branches: list[tuple[str, str]] = []  # "on", "waiting" or "done", and the place of the if
        for line, where in lines:
            self.budget.spend(1, where)
            is_on = not branches or branches[-1][0] == "on"
            if not line or line.startswith("#"):
                continue
            if found := _ASSIGNMENT.fullmatch(line):
                value = _block(lines, found[3].strip(), where) if found[2] else found[3].strip()
                if is_on:
                    self._assign(Macro(found[1], value, where))
            elif not (found := _KEYWORD.fullmatch(line)):
                if is_on:
                    raise BadInput(
                        f"'{brief(line)}' is not a line of a submit file",
                        where=where,
                        fix="Write 'name = value' or 'queue', or start a comment with #.",
                    )
            elif (keyword := found[1].lower()) in ("if", "elif", "else", "endif"):
                self._branch(branches, keyword, found[2], where)
            elif is_on and keyword == "queue":
                self._queue(found[2], where, lines)
            elif is_on:
                self._special(keyword, found[2], where, depth)
        if branches:
            raise BadInput("this if has no endif", where=branches[-1][1])

    def _assign(self, macro: Macro) -> None:
        """Define a macro. A reference to itself means its earlier value."""
        key = macro_key(macro.name)
        own = re.compile(rf"(?<!\$)\$\({re.escape(key)}(?::([^()]*))?\)", re.IGNORECASE)
        if "$(" in macro.value and (uses := len(own.findall(macro.value))):
            old = self._macros.get(key)
            size = uses * len(old.value if old else "")
            check_size(size, macro.where)
            self.budget.spend(size // 256, macro.where)
            value = own.sub(lambda found: old.value if old else found[1] or "", macro.value)
            macro = macro._replace(value=value.strip())
        self._macros[key] = macro

    def _branch(self, branches: list[tuple[str, str]], keyword: str, test: str, where: str) -> None:
        """Update the stack of open conditionals for an if, elif, else or endif."""
        if keyword == "if":
            is_on = not branches or branches[-1][0] == "on"
            branches.append(("waiting" if is_on else "done", where))
        elif not branches:
            raise BadInput(f"this {keyword} has no if", where=where)
        state, start = branches.pop()
        if keyword == "endif":
            return
        if state != "waiting":
            state = "done"
        elif keyword == "else" or self._holds(self._expanded(test, where), where):
            state = "on"
        branches.append((state, start))

    def _holds(self, test: str, where: str) -> bool:
        """Whether the condition of an if or elif is true."""
        is_negated = test.startswith("!")
        test = test.removeprefix("!").strip().lower()
        version = re.fullmatch(
            r"version\s*([<>=!]=|[<>])\s*([0-9]{1,4}(?:\.[0-9]{1,4}){0,2})", test
        )
        if found := re.fullmatch(r"defined(?:\s+(.*))?", test):
            macro = self._macros.get(found[1] or "")
            is_name = bool(re.fullmatch(r"[a-z_][\w.]*", found[1] or "a"))
            return is_negated != (bool(macro and macro.value) or not is_name)
        if version:
            asked = tuple(map(int, version[2].split(".")))
            ours = VERSION[: len(asked)]
            return is_negated != _COMPARISONS[version[1]](ours, asked)
        value = number({"yes": "1", "no": "0", "": "0"}.get(test, test))
        if value is None:
            raise BadInput(
                f"'{brief(test)}' is not a condition that a submit file can test",
                where=where,
                fix="Use 'defined NAME', 'version >= 9.0', a number, true or false.",
            )
        return is_negated != bool(value)

    def _special(self, keyword: str, rest: str, where: str, depth: int) -> None:
        """Carry out `include`, `use`, `error` or `warning`."""
        options, colon, operand = rest.partition(":")
        operand = self._expanded(operand, where)
        if not colon:
            raise BadInput(f"{keyword} needs a colon, as in '{keyword} : ...'", where=where)
        if keyword == "error":
            raise BadInput(f"the file stops itself: {brief(operand)}", where=where)
        if keyword == "warning":
            self._reading.warn(where, brief(operand))
        elif keyword == "use":
            self._reading.keep(f"use {options.strip()} : {operand}", where)
        elif "command" in options.lower() or operand.endswith("|"):
            raise _never_runs(where)
        elif depth >= _INCLUDE_DEPTH:
            raise BadInput(f"includes nest deeper than the limit of {depth}", where=where)
        elif text := self._file(operand, where, is_optional="ifexist" in options.lower()):
            self._run(text, depth + 1)

    def _file(self, path: str, where: str, *, is_optional: bool = False) -> Text | None:
        """Read a file from here or beside the submit file. A missing one stops the job running."""
        beside = os.path.join(os.path.dirname(self._reading.text.origin), path)
        if found := next(filter(os.path.isfile, (path, beside)), None):
            text = read_text(found)
            self.budget.spend(100 + len(text.content) // 16, where)
            return text
        if not is_optional:
            message = f"'{brief(path)}' is not a file here, so the job was read without it"
            self.is_complete = False
            self._reading.obstruct(where, message, "Run gpulane in the folder that holds it.")
        return None

    def _queue(self, arguments: str, where: str, lines: Lines) -> None:
        """Add a queue statement, whose list of items may go on in `lines`."""
        head, *foreach = _FOREACH.split(self._expanded(arguments, where), maxsplit=1)
        names: tuple[str, ...] = ()
        items: dict[int, list[str]] = {0: []}
        if foreach:
            start = re.search(r"[A-Za-z_]|$", head)
            cut = start.start() if start else 0
            head, names = head[:cut], tuple(re.findall(r"[^\s,]+", head[cut:].lower())) or ("item",)
            rows = self._items(foreach[0].lower(), foreach[1].strip(), where, lines)
            self.budget.spend(len(rows) * (len(names) // 4), where)
            items = {index: _fields(row, len(names)) for index, row in rows}
        repeat = number(head.strip() or "1")
        if repeat is None or repeat < 0:
            raise BadInput(
                f"'{brief(head)}' is not a number of jobs",
                where=where,
                fix="Write 'queue 5', 'queue x in (a, b)' or 'queue x from FILE'.",
            )
        self._tasks += int(repeat) * len(items)
        if self._tasks > limits.TASKS:
            raise BadInput(
                f"{self._tasks:,} jobs are over the limit of {limits.TASKS:,}", where=where
            )
        self.budget.spend(len(self._macros), where)
        self.queues.append(QueueStatement(dict(self._macros), names, items, int(repeat), where))

    def _items(self, kind: str, source: str, where: str, lines: Lines) -> list[tuple[int, str]]:
        """The items of `in`, `from` or `matching`, each with its place in the whole list."""
        only = re.match(r"(files|dirs|any)\b\s*", source, re.I) if kind == "matching" else None
        source = source[only.end() :] if only else source
        chosen = slice(None)
        if found := _SLICE.match(source):
            start, stop, step = (int(n) if n and n != "-" else None for n in found.groups())
            chosen, source = slice(start, stop, step or None), source[found.end() :].strip()
        if source.startswith("("):
            rows = _bracketed(source[1:], lines, where)
        elif kind != "from":
            rows = [source]
        elif source.endswith("|"):
            raise _never_runs(where)
        elif source == "-":
            message = "this line takes its items from standard input, which gpulane doesn't read"
            self.is_complete = False
            self._reading.obstruct(where, message, "Save them in a file, and name that file.")
            return [(0, "")]
        elif text := self._file(source, where):
            listed = text.content.removesuffix("\n").split("\n") if text.content else []
            rows = [row for row in map(str.strip, listed) if row or self._keeps_blank_items]
        else:
            return [(0, "")]
        if kind != "from":
            rows = re.findall(r"[^\s,]+", " ".join(rows))
        if kind == "matching":
            rows = self._matches(rows, only[1].lower() if only else "any", where)
        return list(enumerate(rows))[chosen]

    def _matches(self, patterns: list[str], only: str, where: str) -> list[str]:
        """The paths that these patterns match. `only` is "files", "dirs" or "any"."""
        test = {"files": os.path.isfile, "dirs": os.path.isdir}.get(only, os.path.exists)
        paths: list[str] = []
        for pattern in patterns:
            if pattern.count("/") > limits.NESTING:
                raise BadInput("this pattern is too deep", where=where)
            found = sorted(filter(test, glob.glob(pattern)))
            self.budget.spend(100 + len(found), where)
            paths += [os.path.join(path, "") if os.path.isdir(path) else path for path in found]
        return list(dict.fromkeys(paths))


def _logical_lines(text: Text) -> Lines:
    """The lines, with those that end in a backslash joined to the next."""
    parts: list[str] = []
    where = text.origin
    for line_number, line in enumerate(map(str.strip, text.content.split("\n")), 1):
        if not parts:
            where = f"{text.origin}:{line_number}"
        if line.startswith("#") and parts:
            continue
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\") or line.startswith("#"):
            yield "".join(parts).strip(), where
            parts = []
    if parts:
        yield "".join(parts).strip(), where


def _block(lines: Lines, mark: str, where: str) -> str:
    """The lines of a `name @=MARK` value, up to @MARK."""
    body: list[str] = []
    for line, _ in lines:
        if line == f"@{mark}":
            return "\n".join(body)
        body.append(line)
    raise BadInput(f"this value has no closing @{brief(mark)}", where=where)


def _bracketed(first: str, lines: Lines, where: str) -> list[str]:
    """The rows of a list in brackets. `first` is what follows the opening one."""
    if first.endswith(")"):
        return [first[:-1].strip()] if first[:-1].strip() else []
    rows = [first.strip()]
    for line, _ in lines:
        if line.startswith(")"):
            return [row for row in rows if row and not row.startswith("#")]
        rows.append(line)
    raise BadInput("this list has no closing bracket", where=where, fix="Put ) on a line alone.")


def _fields(row: str, count: int) -> list[str]:
    """Split a row into `count` values. The last takes the rest of the row."""
    fields = re.split(r"[ \t]*,[ \t]*|[ \t]+", row, maxsplit=count - 1) if count > 1 else [row]
    return fields + [""] * (count - len(fields))


def _never_runs(where: str) -> BadInput:
    return BadInput(
        "this line runs a command, and gpulane runs nothing while it reads a file",
        where=where,
        fix="Save the command's output in a file, and name that file.",
    )
