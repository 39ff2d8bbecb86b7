"""Print results to standard output and messages to standard error."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TextIO

import msgspec

from gpulane.client.api import Client
from gpulane.client.plain_text import printable

_PAGE = 2000
_COLOURS = {
    **dict.fromkeys(("succeeded", "free", "pass", "yes"), "32"),
    **dict.fromkeys(("failed", "lost", "unhealthy", "fail", "no"), "31"),
    **dict.fromkeys(("pending", "busy", "warn", "approximate"), "33"),
    **dict.fromkeys(("cancelled", "skip"), "2"),
    "running": "36",
}


def client_for(arguments: argparse.Namespace) -> Client:
    """A client that reports on standard error. --simulate counts only where --on is taken too."""
    simulate = getattr(arguments, "simulate", None) if hasattr(arguments, "on") else None
    return Client(simulate=simulate, on_notice=say, on_transfer=_show_transfer)


def interrupt_on_hangup() -> None:
    """From now on a closed terminal or SIGTERM counts as Ctrl-C, so that the work cleans up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def say(message: str) -> None:
    """Print a message to standard error, after all that has been printed to standard output."""
    with suppress(OSError):
        sys.stdout.flush()
    print(f"gpulane: {printable(message, keep=chr(10))}", file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def print_json(value: object) -> None:
    """Print indented JSON.

    An iterator is printed as a list, bit by bit. It may be a value in a dict, or in a list's dicts.
    """
    sys.stdout.flush()
    for piece in _json_pieces(value, b"\n"):
        sys.stdout.buffer.write(piece)
    sys.stdout.buffer.write(b"\n")


def _json_pieces(value: object, margin: bytes) -> Iterator[bytes]:
    """The value's JSON. `margin` is a newline with the indentation of the value's first line."""
    if isinstance(value, Iterator):
        opening = b"["
        while page := list(islice(value, _PAGE)):
            yield opening + _json(page)[1:-2].replace(b"\n", margin)
            opening = b","
        yield b"[]" if opening == b"[" else margin + b"]"
    elif isinstance(value, dict) and _holds_iterator(value):
        for at, (key, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + margin + b"  " + _json(key) + b": "
            yield from _json_pieces(item, margin + b"  ")
        yield margin + b"}"
    elif isinstance(value, list) and any(map(_holds_iterator, value)):
        for at, item in enumerate(value):
            yield (b"," if at else b"[") + margin + b"  "
            yield from _json_pieces(item, margin + b"  ")
        yield margin + b"]"
    else:
        yield _json(value).replace(b"\n", margin)


def _holds_iterator(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values())


def _json(value: object) -> bytes:
    try:
        return msgspec.json.format(msgspec.json.encode(value))
    except UnicodeEncodeError:  # a file name that isn't UTF-8, which escapes can spell
        import json

        return json.dumps(msgspec.to_builtins(value), indent=2).encode()


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def coloured(word: str, code: str | None = None) -> str:
    """A state in its colour, or any word in the given one, on a terminal."""
    code = code or _COLOURS.get(word)
    is_plain = not code or not is_terminal(sys.stdout) or os.environ.get("NO_COLOR")
    return word if is_plain else f"\033[{code}m{word}\033[0m"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, never cut or wrapped. One with nothing in it is left out."""
    pages, widths, rows = [], [0] * len(headings), iter(rows)
    while page := list(islice(rows, _PAGE)):
        cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in page]
        widths = [max(width, *(len(row[at]) for row in cells)) for at, width in enumerate(widths)]
        pages.append(zlib.compress(msgspec.json.encode(cells), 1))  # there may be a million rows
    columns = {
        at: max(width, len(headings[at])) for at, width in enumerate(widths) if width or not pages
    }
    print(_aligned(headings, columns, "1"))
    for packed in pages:
        cells = msgspec.json.decode(zlib.decompress(packed))
        print("\n".join(_aligned(row, columns) for row in cells))


def _aligned(row: Sequence[str], widths: dict[int, int], colour: str | None = None) -> str:
    """One line of a table. `widths` has the columns to show, by their place in the row."""
    cells = (
        coloured(row[at], colour) + " " * (width - len(row[at])) for at, width in widths.items()
    )
    return "  ".join(cells).rstrip()


def show_live_line(line: str) -> None:
    """Replace the terminal's last line. An empty one clears it."""
    print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)


def _show_transfer(label: str, done: int, total: int) -> None:
    if is_terminal(sys.stderr):
        line = f"{printable(label)}: {done / 2**20:,.1f} of {total / 2**20:,.1f} MiB"
        show_live_line(line if done < total else "")
