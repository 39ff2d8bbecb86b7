"""Write the pieces of a shell script."""

from __future__ import annotations

import os
from collections.abc import Iterable
from shlex import quote


def part(name: str) -> str:
    """The text of a file in launch/sh."""
    return text_beside(__file__, "sh", name)


def text_beside(module: str, *names: str) -> str:
    """The text of a script that is installed beside a module, whose `__file__` this takes."""
    with open(os.path.join(os.path.dirname(module), *names)) as file:
        return file.read()


def function(name: str, lines: Iterable[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines if line) or "    :\n"
    return f"{name}() {{\n{body}}}"


def assign(**values: object) -> str:
    """Plain values as the launcher's variables. False is the empty text."""
    texts = {
        name: ("1" if value else "") if isinstance(value, bool) else str(value)
        for name, value in values.items()
    }
    return " ".join(f"_gl_{name}={quote(text)}" for name, text in texts.items())
