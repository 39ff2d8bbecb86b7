"""Spell users' text so that it drives no terminal and no spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TextIO

_PLAIN_NUMBER = r"[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]+)?"


def printable(text: str, keep: str = "") -> str:
    """The text with control characters spelt out, so that a name can't drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def write_csv(file: TextIO, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table as CSV, with no cell that a spreadsheet takes for a formula."""
    import csv

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, headings))
    writer.writerows(map(_inert, row) for row in rows)


def _inert(value: object) -> str:
    text = "" if value is None else printable(str(value), keep="\n")
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not re.fullmatch(_PLAIN_NUMBER, text) else text
