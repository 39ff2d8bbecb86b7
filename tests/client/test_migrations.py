import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from gpulane.errors import StoreError
from gpulane.job.reason import ReasonCode
from gpulane.store import migrations, older
from gpulane.store.database import VERSION
from gpulane.store.jobs import Store
from tests.harness import is_alive

SIZE = 2000
RECORDS = {
    "1.0": "0 1 start 10 a\n0 1 gpus GPU-1\n0 1 retry 3 20\n0 2 start 21 a\n0 2 exit 4 30\n",
    "1.1": "1 1 start 10 b\n1 2 start 15 c\n1 2 stopped 143 18\n\xff not a note\n",
    "2.0": "0 3 start 40 b\n",
}


def query(folder, statement, *arguments):
    with closing(sqlite3.connect(folder / "jobs.db")) as database, database:
        return database.execute(statement, arguments).fetchall()


def dump(folder):
    with closing(sqlite3.connect(folder / "jobs.db")) as database:
        return [*database.execute("PRAGMA user_version"), *database.iterdump()]


@pytest.fixture(params=[1, 2])
def old(request, tmp_path):
    """A folder with a store of that version. Its job is in round 2, and is being cancelled."""
    job = {
        "id": "1",
        "token": "f",
        "target": {"name": "hpc", "scheduler": "slurm"},
        "size": SIZE,
        "submitted": 35,
        "round": 2,
        "is_accepted": True,
        "is_cancelled": True,
        "state": "running",
        "counts": {"running": 2, "failed": SIZE - 2},
        "revision": 7,
    }
    timed_out = {"state": "failed", "exit_code": 124, "reason": "it reached its time limit"}
    tasks = [{"index": index, "state": "running", "attempt": 3} for index in (0, 1)]
    tasks += [{"index": index, "started": 0.1 + 0.2, **timed_out} for index in range(2, SIZE)]
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database, database:
        for step in migrations._STEPS[: request.param]:
            database.executescript(";\n".join(step))
        database.execute(f"PRAGMA application_id = {0x67706C6E}")
        database.execute(f"PRAGMA user_version = {request.param}")
        add_job = "INSERT INTO jobs (id, state, body) VALUES (1, 'running', ?)"
        database.execute(add_job, [json.dumps(job).encode()])
        rows = [(t["index"], t["state"], t["index"] % 7 + 1, json.dumps(t).encode()) for t in tasks]
        database.executemany("INSERT INTO tasks VALUES (1, ?, ?, ?, ?)", rows)
    records = tmp_path / "jobs" / "1-f" / "records"
    records.mkdir(parents=True)
    for name, text in RECORDS.items():
        (records / name).write_bytes(text.encode("latin-1"))
    (records.parent / "run.1.json").touch()
    os.utime(records.parent / "run.1.json", (5, 5))
    return tmp_path


def assert_opens_whole(folder):
    with closing(Store(str(folder))) as store:
        [job] = store.matching(state="running", target="hpc", name="", ids=range(9), limit=9)
        assert job.submitted == 5 and store.active_ids(only_cancelled=True) == {"1"}
        first, second, *others = store.with_attempts(job, store.tasks(job))
        assert len(store.tasks_changed(job, 6)) == SIZE // 7
    assert [(a.state, a.exit_code, a.host, a.gpus, a.started, a.ended) for a in first.attempts] == [
        ("failed", 3, "a", ("GPU-1",), 10, 20),
        ("failed", 4, "a", (), 21, 30),
        ("running", None, None, (), None, None),
    ]
    ends = [(attempt.state, attempt.ended) for attempt in second.attempts]
    assert ends == [("lost", None), ("cancelled", 18), ("running", None)]
    facts = {(task.started, task.reason_code, len(task.attempts)) for task in others}
    assert facts == {(0.1 + 0.2, ReasonCode.TIME_LIMIT, 1)}
    assert query(folder, "PRAGMA user_version") == [(VERSION,)]


def test_a_running_job_of_version_4_can_have_single_tasks_cancelled(tmp_path):
    job = {"id": "1", "token": "f", "target": {"name": "a", "scheduler": "local"}, "size": 2}
    body = json.dumps(job | {"submitted": 1, "is_accepted": True}).encode()
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database, database:
        for step in migrations._STEPS[:4]:
            database.executescript(";\n".join(step))
        database.executescript(f"PRAGMA application_id = {0x67706C6E}; PRAGMA user_version = 4")
        database.execute("INSERT INTO jobs (id, state, body) VALUES (1, 'pending', ?)", [body])
    with closing(Store(str(tmp_path))) as store:
        assert store.amended() == []
        with store.editing("1") as stored:
            stored.cancelled_tasks[1] = [(1, 2)]
        assert [each.has_cancelled(1) for each in store.amended()] == [True]


def test_a_migration_that_fails_changes_nothing_and_is_tried_again(old, monkeypatch):
    before = dump(old)
    with monkeypatch.context() as patch:
        patch.setattr(older, "_recover_attempts", lambda store, _: store.database.rows("nonsense"))
        with pytest.raises(StoreError):
            Store(str(old))
    assert dump(old) == before
    assert_opens_whole(old)


def test_a_migration_that_is_killed_after_it_has_written_to_the_file_loses_nothing(old):
    before, content = dump(old), (old / "jobs.db").read_bytes()
    script = """
import os, sys
from gpulane.store import database, jobs, migrations
migrate = migrations.migrate
migrations.migrate = lambda store: store.database.rows("PRAGMA cache_size = 5") or migrate(store)
database.Database.mark_as_current = lambda self: os.kill(os.getpid(), 9)
jobs.Store(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, old]).returncode == -signal.SIGKILL
    assert (old / "jobs.db").read_bytes() != content
    assert dump(old) == before
    assert_opens_whole(old)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_a_migration_that_runs_out_of_room_loses_nothing(old, share):
    """A limit on the size of files makes writes fail, to the journal or to the store."""
    before, limits = dump(old), resource.getrlimit(resource.RLIMIT_FSIZE)
    room = int((old / "jobs.db").stat().st_size * share)
    with pytest.raises(StoreError, match="can't be used"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            Store(str(old))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert dump(old) == before
    assert_opens_whole(old)


def test_nothing_is_written_after_sqlite_has_rolled_a_transaction_back(tmp_path):
    with closing(Store(str(tmp_path))) as store:
        database = store.database
        database.rows("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="rolled back"), database.transaction():
            with suppress(StoreError):
                database.rows("INSERT INTO filler VALUES (zeroblob(1000000))")
            database.rows("INSERT INTO filler VALUES (1)")
        assert database.rows("SELECT * FROM filler") == []


def test_a_damaged_row_holds_up_no_other(old):
    query(old, "INSERT INTO jobs (id, state, body) VALUES (20, 'failed', x'7b')")
    query(old, "UPDATE tasks SET body = x'7b' WHERE task = 5")
    with closing(Store(str(old))) as store:
        assert store.task(store.find("1"), 5).state == "failed"
        with pytest.raises(StoreError, match="damaged"):
            store.find("20")


def test_a_process_from_before_a_migration_can_write_no_more(old):
    store = Store(str(old))
    with pytest.raises(sqlite3.OperationalError):  # as version 1 saves a job
        query(old, "INSERT OR REPLACE INTO jobs VALUES (1, NULL, 'pending', x'7b7d')")
    query(old, f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(StoreError, match="reads up to"), store.database.transaction():
        pass


def test_a_queue_from_before_an_upgrade_is_replaced_once_and_its_tasks_carry_on(user):
    script = "echo up; until [ -e go ]; do sleep 0.02; done; echo $GPULANE_TASK >>ran"
    job = user.submit("--gpus", "4", "--array", "2", "-c", script)
    user.until_output(job, "up")
    before = user.json("queue", "status")["pid"]
    [noted] = user.home.glob("queue/*/version.*")
    noted.unlink()
    after = user.json("queue", "status")["pid"]
    assert after not in (None, before) and not is_alive(before)
    assert user.json("queue", "status")["pid"] == after
    user.write("go", "")
    user.gpulane("wait", job)
    assert user.read("ran") == "0\n1\n"
