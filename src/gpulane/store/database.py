"""Open the SQLite file, check its version and run transactions on it."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from gpulane.errors import StoreError

VERSION = 2  # migrations.py has a step for each
_APPLICATION_ID = 0x67706C6E
_LOCK_PATIENCE_S = 60
_SPARE_BYTES = 192 * 1024  # in the file, and again in its journal
_FEWEST_SPARE_PAGES = 16
IS_CANCELLED = """instr(body, '"is_cancelled":true')"""


class Database:
    """Uses a rollback journal, since WAL is unsafe where hosts share the file over NFS.

    The file keeps free pages and the journal keeps its size, so that small changes, such as a
    task's end or a cancellation, need no new space on a disk that a task has filled.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with self._explained():
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            if not os.path.exists(path):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._connection = sqlite3.connect(path, timeout=_LOCK_PATIENCE_S, isolation_level=None)
            self._opened = os.stat(path)
        self.is_outdated = self.version() < VERSION
        self.rows("PRAGMA journal_mode = PERSIST")
        self.rows(f"PRAGMA journal_size_limit = {_SPARE_BYTES}")

    def close(self) -> None:
        self._connection.close()

    def is_in_place(self) -> bool:
        """False once the file has been deleted, moved aside or replaced."""
        try:
            return os.path.samestat(self._opened, os.stat(self.path))
        except OSError:
            return False

    def rows(self, query: str, *arguments: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(query, arguments).fetchall()

    def write_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        with self._explained():
            self._connection.executemany(query, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        with self._writing():
            yield
            needs_spare_room = self._needs_spare_room()
        if needs_spare_room:
            with suppress(StoreError, OSError):  # the disk is full, which is what the room is for
                self._make_spare_room()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            # Inside, since a Ctrl-C during the wait for the lock is raised once it is ours.
            self.rows("BEGIN IMMEDIATE")
            [(version,)] = self.rows("PRAGMA user_version")
            self._refuse_newer(version)  # it may have been migrated since it was opened
            yield
            self.rows("COMMIT")
        finally:
            self._connection.rollback()

    def _needs_spare_room(self) -> bool:
        [(free_pages,)] = self.rows("PRAGMA freelist_count")
        with suppress(OSError):
            if os.path.getsize(f"{self.path}-journal") < _SPARE_BYTES:
                return True
        return bool(free_pages < _FEWEST_SPARE_PAGES)

    def _make_spare_room(self) -> None:
        self.rows("PRAGMA secure_delete = ON")  # or the freed pages would stay holes in the file
        with self._writing():
            journal = os.open(f"{self.path}-journal", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                os.posix_fallocate(journal, 0, _SPARE_BYTES)
            finally:
                os.close(journal)
            self.rows("INSERT INTO filler VALUES (zeroblob(?))", _SPARE_BYTES)
            self.rows("DELETE FROM filler")

    def version(self) -> int:
        """0 for an empty file. Another program's file, or a newer gpulane's, is refused."""
        [(version, application, tables)] = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        )
        if tables and application != _APPLICATION_ID:
            raise StoreError("this is not a gpulane job store", where=self.path, fix=_MOVE_ASIDE)
        self._refuse_newer(version)
        return int(version) if tables else 0

    def mark_as_current(self) -> None:
        self.rows(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.rows(f"PRAGMA user_version = {VERSION}")

    def _refuse_newer(self, version: int) -> None:
        if version > VERSION:
            raise StoreError(
                f"the job store is of version {version}; this gpulane reads up to {VERSION}",
                where=self.path,
                fix="Upgrade gpulane. The store was left as it is.",
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(
                f"the job store can't be used: {getattr(error, 'strerror', None) or error}",
                where=self.path,
                fix="Check its disk's free space and its permissions, or set GPULANE_HOME.",
            ) from error
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            raise self.damaged(error) from error

    def damaged(self, cause: Exception) -> StoreError:
        return StoreError(f"the job store is damaged: {cause}", where=self.path, fix=_MOVE_ASIDE)


_MOVE_ASIDE = "It was left as it is. Restore it from a backup, or move it aside to start afresh."
