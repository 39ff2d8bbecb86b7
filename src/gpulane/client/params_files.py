"""The file of a task's values, which lies beside the outputs that have been brought back."""

from __future__ import annotations

import json
import os
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import count


def params_name(taken: Container[str]) -> str:
    """The file's name: the first that the task has not `taken` for a file of its own."""
    names = (f"gpulane-params{f'.{n}' if n > 1 else ''}.json" for n in count(1))
    return next(name for name in names if name not in taken)


def params_content(params: Mapping[str, str]) -> bytes:
    return json.dumps(params, indent=2).encode() + b"\n"


def holds_params(path: str, params: Mapping[str, str]) -> bool:
    """Whether this is such a file, with these values."""
    content = params_content(params)
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) == len(content):
            with open(path, "rb") as file:
                return file.read() == content
    return False
