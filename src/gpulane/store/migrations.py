"""Bring a store up to today's version. A new store goes through every step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpulane.store import version1
from gpulane.store.database import IS_CANCELLED

if TYPE_CHECKING:
    from gpulane.store.jobs import Store

_VERSION_1 = (
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT,
        state TEXT NOT NULL,  -- 'submitting' until the target has the job
        body BLOB NOT NULL    -- a StoredJob as JSON
    )""",
    "CREATE INDEX jobs_by_state ON jobs (state)",
    f"CREATE INDEX jobs_cancelled ON jobs (state) WHERE {IS_CANCELLED}",
    """CREATE TABLE tasks (   -- a task has no row until something happens to it
        job INTEGER NOT NULL,
        task INTEGER NOT NULL,
        state TEXT NOT NULL,
        revision INTEGER NOT NULL,
        body BLOB NOT NULL,   -- a Task as JSON
        PRIMARY KEY (job, task)
    ) WITHOUT ROWID""",
    "CREATE INDEX tasks_by_revision ON tasks (job, revision)",
    "CREATE INDEX tasks_by_state ON tasks (job, state, task)",
)
_VERSION_2 = (
    # The store version of the row's writer. A process of version 1 that is still running names no
    # columns when it saves a job, so this one also stops it from writing.
    "ALTER TABLE jobs ADD COLUMN version INTEGER NOT NULL DEFAULT 1",
    "CREATE TABLE filler (bytes BLOB)",  # for making free pages; it stays empty
    """CREATE TABLE copies (  -- a file that a task wrote, and where a copy of it was put
        job INTEGER,
        task INTEGER,
        path BLOB,
        version TEXT,
        place BLOB,
        signature TEXT,
        PRIMARY KEY (job, task, path, place)
    ) WITHOUT ROWID""",
    "CREATE INDEX copies_by_place ON copies (place)",
)


def migrate(store: Store) -> None:
    """Run the steps that the store lacks, in one transaction.

    A rollback doesn't undo what a step did in the jobs' folders, so that must be safe to repeat.
    """
    database = store.database
    with database.transaction():
        for step in _STEPS[database.version() :]:
            step(store)
        database.mark_as_current()


def _to_version_1(store: Store) -> None:
    for statement in _VERSION_1:
        store.database.rows(statement)


def _to_version_2(store: Store) -> None:
    for statement in _VERSION_2:
        store.database.rows(statement)
    version1.carry_over(store)


_STEPS = (_to_version_1, _to_version_2)
