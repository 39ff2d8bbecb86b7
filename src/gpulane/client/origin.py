"""A job as its user gave it, before a target's defaults and adaptation went into it.

`rerun` starts from that, and so does a retry of a native file with other resources.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.job.description import Description
from gpulane.job.model import Job
from gpulane.store.folder import JobFolder

_FILE = "origin.json"
_FIRST = "origin.1.json"  # once a retry has given the job other resources


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds `job` and `places` for gpulane's own format, and the rest for a native file."""

    job: Job | None = None  # without its rows and commands, which the job's run has
    places: dict[str, str] = {}
    path: bytes = b""  # of the file, as it was named
    text: Text | None = None
    keys: dict[str, object] = {}  # those that override the file's
    defaults: dict[str, object] = {}  # the target's
    folder: bytes = b""  # the current folder, on which the file's meaning depends

    @classmethod
    def of(
        cls, described: Description, defaults: Mapping[str, Value], after: Sequence[str]
    ) -> Origin:
        """`after` has the ids of the jobs that it follows, since names and `last` move on."""
        if not (described.terms and described.source):
            job = replace(described.job, rows=(), commands=(), after=tuple(after))
            places = {
                key: place.encode(errors="replace").decode()
                for key, place in described.places.items()
            }
            return cls(job=job, places=places)
        folder = b""
        with suppress(FileNotFoundError):
            folder = os.getcwdb()
        keys = plain(described.keys)
        return cls(
            path=os.fsencode(described.source.origin),
            text=replace(described.source, origin=""),
            keys=keys | {"after": list(after)} if "after" in keys else keys,
            defaults=plain(defaults),
            folder=folder,
        )

    @classmethod
    def saved_in(cls, folder: JobFolder, name: str = _FILE) -> Origin | None:
        """None for a job of 0.1.0."""
        try:
            return msgspec.json.decode(folder.read(name), type=cls)
        except FileNotFoundError:
            return None

    @classmethod
    def first_in(cls, folder: JobFolder) -> Origin | None:
        """As it was before any retry."""
        return cls.saved_in(folder, _FIRST) or cls.saved_in(folder)

    def save(self, folder: JobFolder) -> None:
        if os.path.exists(folder.file(_FILE)) and not os.path.exists(folder.file(_FIRST)):
            folder.write(_FIRST, folder.read(_FILE))
        folder.write(_FILE, msgspec.json.encode(self))

    @property
    def file(self) -> Text | None:
        """The native file as it was submitted."""
        return self.text and replace(self.text, origin=os.fsdecode(self.path))


def plain(keys: Mapping[str, Value]) -> dict[str, object]:
    """The keys that have a value, without their places."""
    return {key: value.plain() for key, value in keys.items() if not value.is_null}
