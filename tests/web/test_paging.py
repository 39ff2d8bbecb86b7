from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane import Client
from gpulane.job.task import Task
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry
from gpulane.web.paging import job_page, task_page

STATES = st.sampled_from(["pending", "running", "succeeded", "failed"])


def add(store, states, target="local", **fields):
    entry = TargetEntry(name=target, scheduler="local")
    fields = {"is_accepted": True, **fields}
    job = store.add(StoredJob(token="t", target=entry, submitted=0, size=len(states), **fields))
    tasks = [Task(index=index, state=state) for index, state in enumerate(states)]
    if job.is_accepted:
        store.apply(Progress(id=job.id, round=1, tasks=tasks))
    return job


def walk(page_from, key):
    """Every item by paging onward. Paging back from each page must give the one before."""
    pages = [page_from(None, None)]
    assert not pages[0].has_previous
    while pages[-1].has_next:
        pages.append(page_from(key(pages[-1].items[-1]), None))
        assert page_from(None, key(pages[-1].items[0])) == pages[-2]
    return [key(item) for page in pages for item in page.items]


@settings(max_examples=30)
@given(st.lists(STATES, min_size=1, max_size=20), st.none() | STATES, st.integers(1, 4))
def test_paging_gives_each_task_once(states, wanted, size):
    with TemporaryDirectory() as home, Client(home) as client:
        job = add(Store(home), states).id
        found = walk(
            lambda a, b: task_page(client, job, size, state=wanted, after=a, before=b),
            lambda task: task.index,
        )
    assert found == [index for index, state in enumerate(states) if wanted in (None, state)]


@settings(max_examples=20)
@given(
    st.lists(st.tuples(STATES, st.sampled_from("ab")), max_size=8),
    st.just("") | STATES,
    st.sampled_from(["", "a"]),
)
def test_paging_gives_each_job_once(jobs, state, target):
    with TemporaryDirectory() as home, Client(home) as client:
        store = Store(home)
        for own_state, own_target in jobs:
            add(store, [own_state], own_target)
        add(store, ["pending"], is_accepted=False)
        found = walk(
            lambda a, b: job_page(
                client, 2, state=state, target=target, older_than=a, newer_than=b
            ),
            lambda job: int(job.id),
        )
    matching = [n for n, job in enumerate(jobs, 1) if {state, target} <= {"", *job}]
    assert found == matching[::-1]
