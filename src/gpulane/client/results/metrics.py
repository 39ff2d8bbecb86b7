"""Read a metrics file as training code writes it: JSON, JSON Lines, CSV or TSV.

A file is a series of rows, and a metric is its name's last value. It is read once from start to
end, in little memory.
"""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO

from msgspec import Struct

Metric = float | int | bool | str | None

_BLOCK_BYTES = 1 << 16
_LONGEST_ROW = 64 << 20  # characters
_MOST_METRICS = 10_000
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)", re.I)
_HALF_A_NUMBER = re.compile(r"-|-?[0-9]+(\.|[.0-9]*e[-+]?)")
_PRINTED = re.compile(r"(?:tensor|[aA]rray|np\.\w+)\(\[?([^,\])]+)\]?(,.*)?\)")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+(e[-+]?[0-9]+)?", re.I)
_NOT_MEASURED = frozenset(("", "NA", "N/A", "None", "null"))
_NAME_COLUMNS = ("metric", "name", "key", "tag")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_NEXT_ROW = re.compile(r"\n(?=\{)")


class FileMetrics(Struct, frozen=True):
    """What a file holds. A broken one may still have the metrics from before the damage."""

    metrics: dict[str, Metric] = {}
    remark: str | None = None  # a clause that follows the file's name
    is_broken: bool = False
    stopped: tuple[str, ...] = ()  # metrics that every row had, until the last rows left them empty


class _Damage(Exception):
    """The rest of the file can't be read. Its text follows the file's name."""


def read_metrics(file: IO[bytes], *, is_finished: bool = True) -> FileMetrics:
    """The last value of each metric. Unless `is_finished`, the writer may have stopped mid-line."""
    first = file.read(_BLOCK_BYTES)
    data = chain([first], iter(partial(file.read, _BLOCK_BYTES), b""))
    blocks = codecs.iterdecode(data, json.detect_encoding(first), errors="replace")
    start, rows = next(blocks, ""), _Rows()
    is_json = start.lstrip().startswith(("{", "[")) or _NEXT_ROW.search(start)
    try:
        if is_json:
            _read_json(start, blocks, rows)
        else:
            _read_table(_lines(start, blocks), rows, is_finished)
    except _Damage as damage:
        return FileMetrics({}, str(damage), True)
    except RecursionError:
        return FileMetrics({}, "is nested too deeply", True)
    return rows.reading()


def number_in(value: object) -> float | None:
    """The value as a number, if it is one or spells one, also as 93.5% or tensor(0.5)."""
    if isinstance(value, str):
        text = value.strip()
        text = printed[1] if (printed := _PRINTED.fullmatch(text)) else text
        text = text.removeprefix("[").rstrip("]%").strip()
        return float(text) if _NUMBER.fullmatch(text) else None
    return value if isinstance(value, int | float) else None


class _Rows:
    """The last value of each name, and the lines that were passed over."""

    def __init__(self) -> None:
        self.last: dict[str, Metric] = {}
        self.bad_lines = 0
        self.ends_badly = False  # no good row follows the last bad one
        self.is_cut = False  # its last line is half written
        self._filled: set[str] = set()  # the names that have a value in the latest row
        self._gapped: set[str] = set()  # those that any row has left empty
        self._stopped: set[str] = set()

    def add(self, row: Iterable[tuple[str, Metric]]) -> None:
        self.ends_badly = False
        filled, empty = set[str](), set[str]()
        for name, value in row:
            (empty if value is None else filled).add(name)
            if value is not None or name not in self.last:
                self.last[name] = value
        # A row of another kind, as for validation, has names that the one before it lacks.
        if filled <= self._filled:
            self._stopped |= empty - self._gapped
        self._stopped -= filled
        self._gapped |= empty
        self._filled = filled
        if len(self.last) > _MOST_METRICS:
            raise _Damage(f"has over {_MOST_METRICS:,} names, which is too many for metrics")

    def pass_over(self) -> None:
        self.bad_lines += 1
        self.ends_badly = True

    def reading(self) -> FileMetrics:
        if not self.last:
            if self.is_cut:
                return FileMetrics({}, "is cut short", True)
            what = "is not valid JSON, JSON Lines or CSV" if self.bad_lines else "holds no metrics"
            return FileMetrics({}, what, True)
        if self.ends_badly:
            return FileMetrics(self.last, "has an end that can't be read", True)
        remarks = []
        if self.bad_lines:
            remarks.append("has lines that can't be read")
        if self.is_cut:
            remarks.append("has a half-written last line")
        numbers = (name for name, value in self.last.items() if number_in(value) is not None)
        stopped = tuple(name for name in numbers if name in self._stopped)
        return FileMetrics(self.last, " and ".join(remarks) or None, stopped=stopped)


def _read_json(text: str, blocks: Iterator[str], rows: _Rows) -> None:
    """Read objects that follow each other, on any number of lines, or one list of them."""
    decode = json.JSONDecoder().raw_decode
    opening = re.match(r"\s*\[(?=\s*[{\]])", text)
    at, is_in_list, is_all = opening.end() if opening else 0, bool(opening), False
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if is_in_list and text.startswith("]", at):
            at, is_in_list = at + 1, False
            continue
        try:
            row, end = decode(text, at)
        except ValueError as error:
            row, end = None, getattr(error, "pos", at)
        if isinstance(row, dict):
            rows.add(_flattened(row))
            at = end
            continue
        following = None if is_in_list else _NEXT_ROW.search(text, at)
        # Only a fault that has a line's end after it can't be due to the block's end.
        if following and (is_all or text.find("\n", end) >= 0):
            rows.pass_over()
            at = following.end()
        elif not is_all:
            more = _more(blocks, len(text) - at)
            text, at, is_all = text[at:] + more, 0, not more
        elif is_in_list:
            raise _Damage("is not a whole JSON list of objects")
        else:
            if text.startswith("{", at) and "\n" not in text[at:]:
                rows.is_cut = True
            elif at < len(text):
                rows.pass_over()
            return


def _more(blocks: Iterator[str], held: int) -> str:
    """About as much text again as is held, so that a long row is parsed only a few times."""
    if held > _LONGEST_ROW:
        raise _Damage(f"has a row of over {_LONGEST_ROW >> 20} MiB")
    return "".join(islice(blocks, 1 + held // _BLOCK_BYTES))


def _flattened(row: dict[str, object], prefix: str = "") -> Iterator[tuple[str, Metric]]:
    """The row's values under dotted names. A list gives its last value, or its rows in turn."""
    for key, value in row.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, list):
            items = value if value and isinstance(value[-1], dict) else value[-1:]
            is_history = all(isinstance(other, list) for other in row.values())
            for item in items:
                is_plain = is_history or isinstance(item, dict)
                yield from _flattened({name if is_plain else f"{name}.last": item})
        elif isinstance(value, int) and value.bit_length() > 63:
            yield name, str(value)
        elif value is None or isinstance(value, float | int | str):
            yield name, value


def _lines(text: str, blocks: Iterator[str]) -> Iterator[str]:
    """The lines with their ends, which the last may lack."""
    while True:
        more = _more(blocks, len(text.rpartition("\n")[2]))
        lines = io.StringIO(text, newline="").readlines()
        text = (lines.pop() if more and lines else "") + more
        yield from lines
        if not more:
            return


def _read_table(lines: Iterator[str], rows: _Rows, is_finished: bool) -> None:
    """Read CSV with commas, tabs or semicolons."""
    head = list(islice(lines, 50))
    if any("\0" in line for line in head):
        raise _Damage("is not a text file")
    delimiter, start = _layout(head)
    is_whole = True

    def watched() -> Iterator[str]:
        nonlocal is_whole
        for line in chain(head[start:], lines):
            is_whole = line.endswith(("\n", "\r"))
            yield line

    table = ([cell.strip() for cell in row] for row in csv.reader(watched(), delimiter=delimiter))
    try:
        if not (first := next(filter(any, table), None)):
            return
        header = _header(first)
        if header.is_implied:
            table = chain([first], table)  # type: ignore[assignment]
        for cells in table:
            is_short = len(cells) < len(header.names)
            if not any(cells):  # a row of NaN, if it has a cell for each column
                if is_whole and not is_short:
                    rows.add(header.named(cells))
                continue
            is_partial = is_short or _HALF_A_NUMBER.fullmatch(cells[-1])
            if not is_whole and (is_partial or (any(rows.last.values()) and not is_finished)):
                rows.is_cut = True
            elif header.is_replaced_by(cells):
                header = _header(cells)
            elif is_short and cells[0].startswith("#"):
                continue
            elif any(cells[len(header.names) :]) or (is_short and not _has_number(cells)):
                rows.pass_over()
            else:
                rows.add(header.named(cells))
    except csv.Error as error:
        raise _Damage(f"is not valid CSV: {error}") from None
    rows.last = {name: _typed(str(cell), delimiter) for name, cell in rows.last.items() if cell}
    if rows.last and all(number_in(value) is None for value in rows.last.values()):
        raise _Damage("is neither JSON nor a table with a number in it")


def _layout(head: list[str]) -> tuple[str, int]:
    """The delimiter, and the header's line, which titles and comments may come before."""
    plain = [at for at, line in enumerate(head) if line.strip(",;\t\r\n ") and line[0] != "#"]
    for at in plain:
        bare = re.sub(r'"[^"]*"', "", head[at])
        delimiter = "\t" if "\t" in bare else ";" if ";" in bare else ","
        cells = [cell.strip() for cell in bare.split(delimiter)]
        below = [cell.strip() for cell in "".join(head[at + 1 : at + 2]).split(delimiter)]
        is_above_names = not all(cells) and all(below) and not _has_number(below)
        is_title = (is_above_names or not any(cells[1:])) and '"' not in head[at]
        if len(cells) > 1 and not is_title and not bare.startswith("sep="):
            # NumPy writes the header as a comment.
            is_commented = at and head[at - 1][0] == "#" and _has_number(cells[:1])
            return delimiter, at - bool(is_commented)
    return ",", plain[0] if plain else len(head)


class _Header(Struct, frozen=True):
    """A table's column names. In a long table, one column names each row's metric."""

    names: list[str]
    name_at: int | None = None
    value_at: int = 0
    is_implied: bool = False  # the first line is data

    def named(self, cells: list[str]) -> Iterator[tuple[str, str | None]]:
        names = self.names
        if self.name_at is not None and self.name_at < len(cells):
            names = [*names]
            names[self.value_at], names[self.name_at] = cells[self.name_at], ""
        pairs = zip(names, cells, strict=False)
        return ((name, None if cell in _NOT_MEASURED else cell) for name, cell in pairs if name)

    def is_replaced_by(self, cells: list[str]) -> bool:
        """Whether the line is a header too, as a program that is started again writes one."""
        return cells[0] in self.names and not _has_number(cells) and cells[-1] not in _NOT_MEASURED


def _header(cells: list[str]) -> _Header:
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    if numbers == [True]:
        return _Header(["value"], is_implied=True)
    if numbers == [False, True]:  # name,value on each line. pandas puts ",0" above them
        return _Header(["", "value"], 0, 1, is_implied=True)
    if all(numbers):
        raise _Damage("has no line that names its columns")
    names: dict[str, None] = {}
    for at, name in enumerate([cells[0].lstrip("# "), *cells[1:]]):
        names[f"{name}.{at + 1}" if name and name in names else name or " " * (at + 1)] = None
    columns = [name.strip() for name in names]
    lowered = [name.lower() for name in columns]
    naming = [at for at, name in enumerate(lowered) if name in _NAME_COLUMNS]
    if naming and "value" in lowered:
        return _Header(columns, naming[0], lowered.index("value"))
    return _Header(columns)


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))


def _typed(cell: str, delimiter: str) -> Metric:
    """A cell as the number that it spells, also as PyTorch and NumPy print one, or as text."""
    text = printed[1] if (printed := _PRINTED.fullmatch(cell)) else cell
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) and not text.isdecimal() else cell
