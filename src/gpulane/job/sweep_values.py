"""Read a sweep's values: a list with commas, as in `--sweep`, and `range(START,STOP,STEP)`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpulane.config import limits
from gpulane.errors import BadInput

_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_QUOTED_VALUE = re.compile(rf"\s*({_QUOTED})\s*(?=,|\Z)", re.DOTALL)
# A quote counts only where a value may start, so that an apostrophe is text.
_MARK = re.compile(rf"(?<=[\[({{,:= ])(?:{_QUOTED})|[\[\](){{}},]", re.DOTALL)
_BRACKET = re.compile(r"[\[({,]")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9_]{0,29})(\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][-+]?\d\d?)?")
_RANGE_FIX = "Write range(STOP), range(START,STOP) or range(START,STOP,STEP). STOP is left out."


def split_values(text: str, *, strips: bool = False) -> list[str]:
    """The values in A,B,... with their ranges spelt out. Raises BadInput.

    A comma within quotes or brackets belongs to its value. Quotes around a whole value go, and
    brackets stay. With `strips`, so does the space around a value that has no quotes.
    """
    values: list[str] = []
    at = 0
    while at <= len(text):
        if quoted := _QUOTED_VALUE.match(text, at):
            values.append(_unquoted(quoted[1]))
            end = quoted.end()
        else:
            end = _bare_end(text, at)
            bare = text[at:end]
            if bare.lstrip().startswith(("'", '"')):
                raise BadInput(
                    f"the quote that opens {text[at : at + 40].strip()} doesn't close at a comma",
                    fix="Put the whole value in quotes. For a quote within it, use the other kind.",
                )
            values += range_values(bare) if is_range(bare) else [bare.strip() if strips else bare]
        if len(values) > limits.TASKS:
            raise BadInput(f"this is over the limit of {limits.TASKS:,} values")
        at = end + 1
    return values


def _unquoted(text: str) -> str:
    """The text within quotes. As in Hydra, a backslash is special only before such a quote."""
    return re.sub(rf"(\\+)(?={text[0]}|\Z)", lambda run: run[1][: len(run[1]) // 2], text[1:-1])


def _bare_end(text: str, at: int) -> int:
    """Where the value ends that starts here: at the first comma outside brackets."""
    start = at
    opened: list[str] = []
    while found := (_MARK if opened else _BRACKET).search(text, at):
        at, mark = found.end(), found[0]
        if mark == "," and not opened:
            return found.start()
        if mark in _CLOSERS:
            opened.append(mark)
        elif mark == _CLOSERS[opened[-1]]:
            opened.pop()
    if opened and "," in text[start:]:
        raise BadInput(
            f"the {opened[0]} in {text[start : start + 40]} is never closed",
            fix="Close it, or put the value in quotes.",
        )
    return len(text)


def is_range(text: str) -> bool:
    """Whether this text, if it has no quotes, is meant as a range."""
    return text.lstrip().startswith("range(")


def range_values(text: str) -> Iterator[str]:
    """The numbers of a range, worked out in decimal. Raises BadInput before it gives any.

    They are whole if all its arguments are, and otherwise have a point, as Python's floats do.
    """
    from decimal import Decimal
    from fractions import Fraction

    text = text.strip()
    arguments = _range_arguments(text)
    numbers = [Decimal(argument) for argument in arguments]
    places = max(0, *(-int(number.as_tuple().exponent) for number in numbers))
    start, stop, step = (int(Fraction(number) * 10**places) for number in numbers)
    if not step:
        raise BadInput(f"{text} has a step of zero", fix=_RANGE_FIX)
    count = -((start - stop) // step)
    if count <= 0:
        fix = "To count down, give a negative step." if stop < start and step > 0 else _RANGE_FIX
        raise BadInput(f"{text} holds no value", fix=fix)
    if count > limits.TASKS:
        raise BadInput(f"{text} has {count:,} values, over the limit of {limits.TASKS:,} tasks")
    if not re.search("[.eE]", "".join(arguments)):
        return map(str, range(start, stop, step))
    return (_decimal_text(scaled, places) for scaled in range(start, stop, step))


def _range_arguments(text: str) -> tuple[str, str, str]:
    """The start, stop and step as they are written, by position or by name."""
    parts = [part.strip() for part in text.removeprefix("range(").removesuffix(")").split(",")]
    is_stop_first = sum("=" not in part for part in parts) == 1 and "stop" not in text
    order = ("stop", "step", "") if is_stop_first else ("start", "stop", "step")
    given = {}
    for position, part in zip(order, parts, strict=False):
        name, _, number = part.rpartition("=")
        given[name.strip() or position] = number.strip()
    is_whole = text.endswith(")") and len(given) == len(parts) and "stop" in given
    if not (is_whole and given.keys() <= {"start", "stop", "step"}) or not all(
        map(_NUMBER.fullmatch, given.values())
    ):
        raise BadInput(
            f"{text[:60]} is not a range of numbers", fix=f"{_RANGE_FIX} For text, use quotes."
        )
    return given.get("start", "0"), given["stop"], given.get("step", "1")


def _decimal_text(scaled: int, places: int) -> str:
    whole, fraction = divmod(abs(scaled), 10**places)
    return f"{'-' if scaled < 0 else ''}{whole}.{str(fraction).zfill(places).rstrip('0') or 0}"
