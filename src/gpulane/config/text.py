"""Read a user's text file, whatever its encoding and newlines."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from msgspec import Struct

from gpulane.charset import decoded
from gpulane.config import limits
from gpulane.errors import BadInput

PASTED = "pasted"  # the origin of pasted text that never had a file


class Text(Struct, frozen=True, kw_only=True):
    """Decoded text with plain newlines, and what had to be undone to get it."""

    content: str
    origin: str
    encoding: str = "utf-8"
    had_bom: bool = False
    had_crlf: bool = False
    is_pasted: bool = False  # so a file that is named `origin` has no say on it

    def as_saved(self) -> bytes:
        """The content as bytes, with the file's own newlines and, if it can, encoding."""
        content = self.content.replace("\n", "\r\n") if self.had_crlf else self.content
        is_marked = self.had_bom and self.encoding == "utf-8"
        try:
            return content.encode("utf-8-sig" if is_marked else self.encoding)
        except UnicodeEncodeError:
            return content.encode()


def read_bytes(path: str | os.PathLike[str], limit: int = limits.FILE_BYTES) -> bytes:
    """The file's content, or for "-" standard input's."""
    origin = os.fspath(path)
    with opened(origin) as file:
        data = file.read(limit + 1)
    check_size(len(data), limit, origin)
    return data


def read_text(path: str | os.PathLike[str]) -> Text:
    """The text of a file, or for "-" of standard input. Raises BadInput."""
    return decode(read_bytes(path), os.fspath(path))


@contextmanager
def opened(origin: str) -> Iterator[BinaryIO]:
    """The file, or for "-" standard input. A failure to read it is bad input."""
    try:
        with open(0 if origin == "-" else origin, "rb", closefd=origin != "-") as file:
            yield file
    except OSError as error:
        raise BadInput(f"can't read this file: {error.strerror}", where=origin) from error


def check_size(size: int, limit: int, origin: str) -> None:
    """Refuse a file that is over the limit."""
    if size > limit:
        raise BadInput(f"this file is over the limit of {limit >> 20} MiB", where=origin)


def encode(text: str | bytes) -> bytes:
    """Encode text as the locale does, so that file names match, or else as UTF-8."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return str(text).encode(errors="surrogateescape")


def decode(data: bytes, origin: str, first_line: int = 1) -> Text:
    """Turn bytes into text with plain newlines. Raises BadInput if they are binary.

    `origin` and `first_line` say where they come from, for messages.
    """
    found = decoded(data)
    content = found.text
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + first_line
        raise BadInput("this is not a text file", where=f"{origin}:{line}", fix="Save it as UTF-8.")
    newline = "\r" if "\r" in content and "\n" not in content else "\r\n"
    return Text(
        content=content.removeprefix("\ufeff").replace(newline, "\n"),  # iconv may double the mark
        origin=origin,
        encoding=found.encoding,
        had_bom=found.had_bom,
        had_crlf=newline in content,
    )
