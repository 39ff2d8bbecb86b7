"""Read YAML into values that keep their spelling and their lines."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import yaml

from gpulane.config import limits
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TOO_DEEP = f"nested deeper than the limit of {limits.NESTING} levels"
_OPEN_RANGE = re.compile(r"range\([-+.,=\w ]{0,200}")
_SYNTAX_FIXES = {
    "cannot start any token": "Indent with spaces, not tabs, and quote text that starts with "
    "%, @ or `.",
    "tab character": "Indent with spaces, not tabs.",
    "mapping values are not allowed": "Check the indentation, and quote text that holds ': '.",
}

Warn = Callable[[str, str], None]  # takes a place and a message


def load_documents(text: Text, warn: Warn | None = None) -> list[Value]:
    """Every document that is not empty. A mapping's value stands at the line of its key.

    A key that is given twice is refused. With `warn` the last one counts, and `warn` is told.
    """
    try:
        return _Builder(text, warn).documents()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, error) from None
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise BadInput(f"not valid YAML: {problem}", where=text.origin) from None


def load_mapping(text: Text, example: str) -> dict[str, Value]:
    """The file's only document, which must be a mapping. An empty file gives an empty one."""
    documents = load_documents(text)
    if len(documents) > 1:
        raise documents[1].error("a second document starts here", "Keep one to a file.")
    return documents[0].mapping(example) if documents else {}


def _syntax_error(text: Text, error: yaml.MarkedYAMLError) -> BadInput:
    """The parser's complaint, with its line and the likeliest fix."""
    mark = error.problem_mark or error.context_mark
    line = min(mark.line, text.content.rstrip().count("\n")) + 1 if mark else 1
    where, problem = f"{text.origin}:{line}", error.problem or "it can't be read"
    if "nesting depth" in problem:  # the parser has a limit too, and may reach it first
        return BadInput(_TOO_DEEP, where=where)
    fix = next((fix for sign, fix in _SYNTAX_FIXES.items() if sign in problem), None)
    if "\xa0" in "".join(text.content.split("\n")[max(0, line - 2) : line]):
        fix = "There is a no-break space here or just above. Type a plain space instead."
    elif text.content.lstrip().startswith("```"):
        fix = "Remove the ``` lines around the text."
    if not fix and error.context and error.context_mark:
        fix = f"This was {error.context} that starts on line {error.context_mark.line + 1}."
    return BadInput(f"not valid YAML: {problem}", where=where, fix=fix)


def _with_whole_ranges(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    """The events with each range(1,5) as one value. Within [] or {}, YAML cuts it at its commas."""
    opened: list[yaml.CollectionStartEvent] = []
    for event in events:
        is_in_flow = opened and opened[-1].flow_style
        if is_in_flow and isinstance(event, yaml.ScalarEvent) and not event.style:
            while _OPEN_RANGE.fullmatch(event.value):
                piece = next(events)
                if not isinstance(piece, yaml.ScalarEvent):
                    yield event
                    event = piece
                    break
                event.value += f",{piece.value}"
                if isinstance(opened[-1], yaml.MappingStartEvent):
                    rest = next(events)  # the piece was taken for a key, and this is its value
                    if getattr(rest, "value", None) != "":
                        raise yaml.YAMLError(f"{event.value} lacks its closing parenthesis")
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(event)
        elif isinstance(event, yaml.CollectionEndEvent):
            opened.pop()
        yield event


class _Builder:
    """Builds values from the parser's events, within the limits on their depth and number.

    PyYAML's own composer has no limits, and recurses on deep input.
    """

    def __init__(self, text: Text, warn: Warn | None) -> None:
        self._origin, self._warn = text.origin, warn
        self._events: Iterator[yaml.Event] = yaml.parse(text.content, Loader=_LOADER)
        if "range(" in text.content:
            self._events = _with_whole_ranges(self._events)
        self._anchors: dict[str, tuple[Value, int, int]] = {}  # each with its size and height
        self._count = 0  # of values so far, with aliases expanded
        self._deepest = 0  # the greatest depth within the value that is being built

    def documents(self) -> list[Value]:
        values = [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        return [value for value in values if not value.is_null]

    def _value(self, event: yaml.Event, depth: int, where: str | None = None) -> Value:
        """The value that starts with this event, which may be an alias or bear an anchor."""
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        where = where or f"{self._origin}:{event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise BadInput(
                    "this alias names no earlier anchor",  # its text may be a password
                    where=where,
                    fix="Quote text that starts with *.",
                )
            value, size, height = self._anchors[event.anchor]
            self._spend(size, depth + height, where)
            return value
        count_before, deepest_before, self._deepest = self._count, self._deepest, 0
        value = self._fresh_value(event, depth, where)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - count_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _fresh_value(self, event: yaml.NodeEvent, depth: int, where: str) -> Value:
        if isinstance(event, yaml.ScalarEvent):
            # Long text weighs more, or aliases of it could fill the memory.
            self._spend(1 + len(event.value) // 64, depth, where)
            return Value(event.value, where, is_bare=not event.style and not event.tag)
        self._spend(1, depth, where)
        if isinstance(event, yaml.SequenceStartEvent):
            return Value([self._value(item, depth + 1) for item in self._children()], where)
        return Value(self._mapping(depth + 1), where)

    def _mapping(self, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for event in self._children():
            key = self._value(event, depth)
            value = self._value(next(self._events), depth, key.where)
            if not isinstance(key.data, str):
                raise key.error("a key must be text", 'Quote text that starts with {: "{{lr}}".')
            if key.data == "<<" and key.is_bare:
                for source in value.items():
                    merged = source.mapping("<<: *defaults") | merged
                continue
            if key.data in own:
                problem, earlier = f"'{key.data}' is given twice", own[key.data].where
                if not self._warn:
                    raise key.error(problem, f"See also {earlier}.")
                self._warn(key.where, f"{problem}, so the one at {earlier} is ignored")
            own[key.data] = value
        return merged | own

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _spend(self, values: int, depth: int, where: str) -> None:
        """Count values at a depth against the limits."""
        self._count += values
        self._deepest = max(self._deepest, depth)
        if depth > limits.NESTING:
            raise BadInput(_TOO_DEEP, where=where)
        if self._count > limits.VALUES:
            raise BadInput(
                f"over the limit of {limits.VALUES:,} values once aliases are expanded", where=where
            )
