"""The file of a task's values, which lies beside the outputs that have been brought back."""

from __future__ import annotations

import json
import os
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import count

from gpulane.drafts import replacing


def write_params(folder: str, params: Mapping[str, str], taken: Container[str]) -> None:
    """Write the file, under the first name that is free and not `taken` by the task."""
    for number in count(1):
        name = "gpulane-params.json" if number == 1 else f"gpulane-params.{number}.json"
        path = os.path.join(folder, name)
        if name in taken:
            continue
        if not os.path.lexists(path):
            with replacing(path, mode=0o666, sync=False) as file:
                file.write(_content(params))
            return
        if holds_params(path, params):
            return


def holds_params(path: str, params: Mapping[str, str]) -> bool:
    """Whether this is the file as `write_params` left it."""
    content = _content(params)
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) == len(content):
            with open(path, "rb") as file:
                return file.read() == content
    return False


def _content(params: Mapping[str, str]) -> bytes:
    return json.dumps(params, indent=2).encode() + b"\n"
