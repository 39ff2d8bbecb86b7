"""Keep what was typed into a form until it is submitted, in files that only the user can read.

A browser's own storage belongs to a port, which another user's server may have next, and a new
console may have another. So it holds only what has yet to arrive here, and each tab's own text
while that tab is open. Both are encrypted with `key`.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct

from gpulane.drafts import replacing

KEPT_S = 7 * 24 * 3600


class Unsent(Struct, frozen=True):
    """The fields of one form that were changed. With no values, it says that the form was sent."""

    form: str = ""  # the browser's name for it
    at: int = 0  # of the last change, by the browser's clock
    values: dict[str, str] = {}
    action: str = ""  # where it would have been posted


class UnsentForms:
    """A file for each form. All of the user's consoles share them."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._lock = threading.Lock()
        for path in self._folder.glob("*.json"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > KEPT_S:
                    path.unlink()

    @cached_property
    def key(self) -> str:
        """A secret that outlasts the console. It admits nobody, and no browser ever sends it."""
        path, key = self._folder / "key", secrets.token_hex(32)
        with self._lock, suppress(OSError):  # a full disk must not take the pages down
            if path.exists():
                return path.read_text()
            self._write(path, key.encode())
        return key

    def of(self, form: str) -> Unsent:
        try:
            return msgspec.json.decode(self._path(form).read_bytes(), type=Unsent)
        except (OSError, msgspec.DecodeError):
            return Unsent(form)

    def keep(self, unsent: Unsent) -> None:
        """Replace what is kept of the form, unless that is later. Being sent outranks a change."""
        with self._lock:
            kept = self.of(unsent.form)
            if (unsent.at, not unsent.values) > (kept.at, not kept.values):
                self._write(self._path(unsent.form), msgspec.json.encode(unsent))

    def _path(self, form: str) -> Path:
        return self._folder / f"{hashlib.sha256(form.encode()).hexdigest()[:32]}.json"

    def _write(self, path: Path, content: bytes) -> None:
        os.makedirs(self._folder.parent, 0o700, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        with replacing(str(path), sync=False) as file:
            file.write(content)


def read_unsent(text: str) -> Unsent | None:
    """What a browser has posted as `unsent`, or None if that is no such thing."""
    try:
        return msgspec.json.decode(text, type=Unsent)
    except msgspec.DecodeError:
        return None
