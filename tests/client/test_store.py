import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane.job.task import STATES, Task
from gpulane.store.database import VERSION
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry

TASKS = st.builds(
    Task, index=st.integers(0, 3), state=st.sampled_from(STATES), attempt=st.integers(1, 3)
)
NEWS = st.tuples(
    st.lists(TASKS, max_size=4), st.sampled_from([None, None, None, "cancelled", "lost"])
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(str(tmp_path_factory.mktemp("store")))
    store.database.rows("PRAGMA synchronous = OFF")
    return store


@given(st.lists(NEWS, max_size=8))
def test_counts_agree_with_tasks_and_an_ended_attempt_never_changes(store, news):
    entry = TargetEntry(name="t", scheduler="t")
    job = store.add(StoredJob(token="0", target=entry, submitted=0, size=4, is_accepted=True))
    before = list(store.tasks(job))
    for tasks, end_rest in news:
        store.apply(Progress(id=job.id, round=1, tasks=tasks, end_rest=end_rest))
        job = store.find(job.id)
        after = list(store.tasks(job))
        assert job.counts == Counter(task.state for task in after)
        assert job.has_ended == all(task.has_ended for task in after)
        for old, new in zip(before, after, strict=True):
            assert new.attempt > old.attempt or new == old or not old.has_ended
        before = after


def make_newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {VERSION + 1}")


def make_foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE recipes (name)")


def spoil_a_row(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE jobs SET body = x'7b'")


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (make_newer, "Upgrade gpulane"),
        (make_foreign, "not a gpulane job store"),
        (spoil_a_row, "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 99), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
    ],
)
def test_a_store_that_cannot_be_used_is_explained_and_left_alone(user, spoil, told):
    user.gpulane("run", "--", "true")
    user.gpulane("queue", "stop")
    path = user.home / "jobs.db"
    spoil(path)
    spoilt = path.read_bytes()
    errors = user.gpulane("status", code=2).stderr
    assert told in errors and str(path) in errors and "Traceback" not in errors
    assert path.read_bytes() == spoilt


def test_ctrl_c_while_taking_the_lock_leaves_no_transaction_open(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    rows = store.database.rows

    def interrupted(query):
        rows(query)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(store.database, "rows", interrupted)
        with pytest.raises(KeyboardInterrupt), store.database.transaction():
            pass
    entry = TargetEntry(name="t", scheduler="t")
    job = store.add(StoredJob(token="0", target=entry, submitted=0, size=1))
    assert Store(str(tmp_path)).get(job.id) == job
