"""Open the SQLite file, check its version and run transactions on it."""

from __future__ import annotations

import os
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from gpulane.errors import StoreError

VERSION = 6  # migrations.py has a step for each
_APPLICATION_ID = 0x67706C6E
_LOCK_PATIENCE_S = 60
_MOST_IDLE_CONNECTIONS = 4
_SPARE_BYTES = 192 * 1024  # in the file, and again in its journal
_FEWEST_SPARE_PAGES = 16
_MOVE_ASIDE = "It was left as it is. Restore it from a backup, or move it aside to start afresh."


def folded(text: str | None) -> str:
    """The text without regard to case, or to how its letters are composed. SQL has it too."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text or "").casefold())


class _ThreadState(threading.local):
    connection: sqlite3.Connection | None = None  # the one that this thread has borrowed
    is_in_transaction = False


class Database:
    """The store's SQLite file. Any number of threads may use one of these at once.

    A thread borrows a connection for one statement or one transaction. So it sees no other
    thread's unfinished changes, and holds nothing when it ends.

    The file has a rollback journal, since WAL is unsafe where hosts share it over NFS. It keeps
    free pages and the journal keeps its size, so that small changes, such as a task's end or a
    cancellation, need no new space on a disk that a task has filled.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._thread = _ThreadState()
        self._idle: list[sqlite3.Connection] = []
        self._is_closed = False
        self._idle_lock = threading.Lock()
        # Threads queue here to write. Waiting for SQLite's own lock means sleeping and retrying.
        self._writer_lock = threading.Lock()
        with self._explained():
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            if not os.path.exists(path):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._opened = os.stat(path)

    def close(self) -> None:
        """Close the connections. A call in progress, or a later one, closes its own as it ends."""
        with self._idle_lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().close()

    def is_in_place(self) -> bool:
        """False once the file has been deleted, moved aside or replaced."""
        try:
            return os.path.samestat(self._opened, os.stat(self.path))
        except OSError:
            return False

    def rows(self, query: str, *arguments: object) -> list[Any]:
        """Run one statement, and give all of its rows."""
        with self._borrowed() as connection, self._explained():
            return connection.execute(query, arguments).fetchall()

    def snapshot(self, query: str, arguments: Mapping[str, object]) -> Iterator[Any]:
        """A query's rows, however many. They are copied first, so that no writer waits long."""
        with closing(self._connect()) as connection, self._explained():
            connection.execute(f"CREATE TEMP TABLE snapshot AS {query}", arguments)
            yield from connection.execute("SELECT * FROM temp.snapshot")

    def write_many(
        self, query: str, rows: Iterable[Sequence[object] | Mapping[str, object]]
    ) -> None:
        """Run one statement for each row of arguments."""
        with self._borrowed() as connection, self._explained():
            connection.executemany(query, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make this thread's statements in the block one change, with no other writer in between.

        Inside another transaction, the block is simply part of that one.
        """
        with self._borrowed() as connection:
            if self._thread.is_in_transaction:
                yield
                return
            with self._writing(connection):
                yield
                needs_spare_room = self._needs_spare_room()
            if needs_spare_room:
                with suppress(StoreError, OSError):  # the disk is full, which the room is for
                    self._make_spare_room(connection)

    def version(self) -> int:
        """The store's version: 0 for an empty file. A newer or a foreign file is refused."""
        with self._borrowed() as connection, self._explained():
            return self._check_version(connection)

    def mark_as_current(self) -> None:
        self.rows(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.rows(f"PRAGMA user_version = {VERSION}")

    def damaged(self, cause: Exception) -> StoreError:
        return StoreError(f"the job store is damaged: {cause}", where=self.path, fix=_MOVE_ASIDE)

    @contextmanager
    def _borrowed(self) -> Iterator[sqlite3.Connection]:
        """The connection that this thread has, or else one that it has until the block ends."""
        if self._thread.connection:
            # On a full disk SQLite may roll back by itself. If that error was caught, each further
            # statement would be committed on its own.
            if self._thread.is_in_transaction and not self._thread.connection.in_transaction:
                raise self._unusable("a change to it was rolled back")
            yield self._thread.connection
            return
        with self._idle_lock:
            idle = self._idle.pop() if self._idle else None
        connection = idle or self._connect()
        try:
            self._thread.connection = connection
            yield connection
        finally:
            self._thread.connection = None
            with self._idle_lock:
                if self._is_closed or len(self._idle) >= _MOST_IDLE_CONNECTIONS:
                    connection.close()
                else:
                    self._idle.append(connection)

    def _connect(self) -> sqlite3.Connection:
        if not self.is_in_place():  # or two connections would see two stores
            raise StoreError(
                "the job store was deleted or replaced while it was open",
                where=self.path,
                fix="Run the command again.",
            )
        with self._explained():
            connection = sqlite3.connect(
                self.path, timeout=_LOCK_PATIENCE_S, isolation_level=None, check_same_thread=False
            )
            try:
                self._check_version(connection)  # first, as the journal's mode may change a file
                connection.execute("PRAGMA journal_mode = PERSIST")
                connection.execute(f"PRAGMA journal_size_limit = {_SPARE_BYTES}")
                connection.create_function("folded", 1, folded)
            except BaseException:
                connection.close()
                raise
        return connection

    @contextmanager
    def _writing(self, connection: sqlite3.Connection) -> Iterator[None]:
        with self._writer_lock:
            try:
                # Inside, since a Ctrl-C during the wait for the lock is raised once it is ours.
                self.rows("BEGIN IMMEDIATE")
                self._thread.is_in_transaction = True
                [(version,)] = self.rows("PRAGMA user_version")
                self._refuse_newer(version)  # it may have been migrated since it was opened
                yield
                self.rows("COMMIT")
            finally:
                self._thread.is_in_transaction = False
                connection.rollback()

    def _needs_spare_room(self) -> bool:
        [(free_pages,)] = self.rows("PRAGMA freelist_count")
        with suppress(OSError):
            if os.path.getsize(f"{self.path}-journal") < _SPARE_BYTES:
                return True
        return bool(free_pages < _FEWEST_SPARE_PAGES)

    def _make_spare_room(self, connection: sqlite3.Connection) -> None:
        """Grow the journal, and add free pages to the file."""
        self.rows("PRAGMA secure_delete = ON")  # or the freed pages would stay holes in the file
        with self._writing(connection):
            journal = os.open(f"{self.path}-journal", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                size = os.fstat(journal).st_size
                os.pwrite(journal, bytes(max(0, _SPARE_BYTES - size)), size)
            finally:
                os.close(journal)
            self.rows("INSERT INTO filler VALUES (zeroblob(?))", _SPARE_BYTES)
            self.rows("DELETE FROM filler")

    def _check_version(self, connection: sqlite3.Connection) -> int:
        [(version, application, tables)] = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        )
        if tables and application != _APPLICATION_ID:
            raise StoreError("this is not a gpulane job store", where=self.path, fix=_MOVE_ASIDE)
        self._refuse_newer(version)
        return int(version) if tables else 0

    def _refuse_newer(self, version: int) -> None:
        if version > VERSION:
            raise StoreError(
                f"the job store is of version {version}; this gpulane reads up to {VERSION}",
                where=self.path,
                fix="Upgrade gpulane. The store was left as it is.",
            )

    def _unusable(self, cause: object) -> StoreError:
        return StoreError(
            f"the job store can't be used: {cause}",
            where=self.path,
            fix="Check its disk's free space and its permissions, or set GPULANE_HOME.",
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the errors of SQLite and of the system into a StoreError that says what to do."""
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise self._unusable(getattr(error, "strerror", None) or error) from error
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            raise self.damaged(error) from error
