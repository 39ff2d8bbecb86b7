import sqlite3
from contextlib import closing

import pytest

from gpulane.errors import StoreError
from gpulane.store import migrations, version1
from gpulane.store.database import VERSION
from gpulane.store.jobs import Store
from tests.harness import is_alive


def query(folder, statement):
    with closing(sqlite3.connect(folder / "jobs.db")) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A folder with an empty store of version 1."""
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "_STEPS", migrations._STEPS[:1])
        Store(str(tmp_path)).database.close()
    query(tmp_path, "PRAGMA user_version = 1")
    return tmp_path


def test_a_migration_that_fails_changes_nothing_and_is_tried_again(old, monkeypatch):
    schema = query(old, "SELECT sql FROM sqlite_master")
    with monkeypatch.context() as patch:
        patch.setattr(version1, "carry_over", lambda store: store.database.rows("nonsense"))
        with pytest.raises(StoreError):
            Store(str(old))
    assert query(old, "SELECT sql FROM sqlite_master") == schema
    assert query(old, "PRAGMA user_version") == [(1,)]
    assert Store(str(old)).database.rows("SELECT * FROM copies") == []
    assert query(old, "PRAGMA user_version") == [(VERSION,)]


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
