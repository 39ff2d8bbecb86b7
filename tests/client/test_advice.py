"""The smaller request that `status` suggests."""

import shlex

import pytest
from msgspec.structs import replace

from gpulane.client.reports import idle_hints, status_of
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job
from gpulane.job.reason import ReasonCode
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry

GPUS = GpuRequest(count=4, models=("A100",), memory_mib=80 << 10)
GREEDY = Job(command="true", gpus=GPUS, cpus=16, memory_mib=64 << 10, time_s=86400)
MODEST = Task(
    index=0,
    state="succeeded",
    exit_code=0,
    started=1000,
    ended=1000 + 4320,
    peak_memory_mib=5212,
    cpu_time_s=4320 * 3.2,
    peak_gpu_memory_mib=9120,
    mean_gpu_use=22,
    gpus_used=1,
)
ALL = {"--time": "2h", "--memory": "8GB", "--cpus": "5", "--gpus": "A100:1", "--gpu-memory": "12GB"}


@pytest.fixture
def suggested(tmp_path):
    """The flags that are suggested once these tasks have ended, with no task read."""
    store = Store(str(tmp_path))
    store.database.rows("PRAGMA synchronous = OFF")

    def flags(*tasks, earlier=(), **keys):
        entry = TargetEntry(name="t", scheduler="t")
        job = StoredJob(token="0", target=entry, submitted=0, size=len(tasks), is_accepted=True)
        job = store.add(job)
        store.folder(job).create()
        store.save_run(job, Run(id=job.id, token="0", job=replace(GREEDY, **keys)))
        tasks = [replace(task, index=index) for index, task in enumerate(tasks)]
        store.apply(Progress(id=job.id, round=1, tasks=tasks, earlier=list(earlier)))
        hints = status_of(store.find(job.id), store, wanted=False).hints
        words = shlex.split(hints[0].rpartition(": ")[2]) if hints else []
        return dict(zip(words[::2], words[1::2], strict=True))

    return flags


def without(*flags):
    return {flag: value for flag, value in ALL.items() if flag not in flags}


def test_each_request_that_was_far_too_large_gets_a_flag(suggested):
    assert suggested(MODEST) == ALL
    assert suggested(MODEST, grace_s=1800)["--time"] == "3h"
    assert suggested(replace(MODEST, peak_address_space_mib=40 << 10)) == without("--memory")


def test_a_request_that_fits_or_was_never_made_gets_none(suggested):
    assert suggested(MODEST, gpus=GpuRequest(), cpus=8, memory_mib=12 << 10, time_s=10800) == {}
    assert suggested(MODEST, gpus=GpuRequest(), cpus=None, memory_mib=None, time_s=None) == {}


def test_the_hungriest_task_or_attempt_decides(suggested):
    hungry = replace(MODEST, peak_memory_mib=20 << 10, gpus_used=4)
    expected = without("--gpus") | {"--memory": "30GB"}
    assert suggested(MODEST, hungry, MODEST) == expected
    crashed = replace(hungry, state="failed", exit_code=1, ended=1001)
    assert suggested(replace(MODEST, attempt=2), earlier=[crashed]) == expected


@pytest.mark.parametrize(
    ("earlier", "left_out"),
    [
        ({"state": "failed", "exit_code": 124}, ["--time"]),
        ({"state": "cancelled", "exit_code": None, "ended": None}, ["--time"]),
        ({"state": "failed", "reason_code": ReasonCode.OUT_OF_MEMORY}, ["--time", "--memory"]),
    ],
    ids=["resumed", "preempted", "out of memory"],
)
def test_an_attempt_that_was_cut_short_leaves_its_need_unknown(suggested, earlier, left_out):
    flags = suggested(replace(MODEST, attempt=2), earlier=[replace(MODEST, **earlier)])
    assert flags == without(*left_out)


def test_nothing_comes_of_a_job_that_did_not_succeed_or_hardly_ran(suggested):
    for state in ("failed", "cancelled", "lost", "running"):
        assert suggested(MODEST, replace(MODEST, state=state)) == {}
    assert suggested(replace(MODEST, ended=1001)) == {}


def test_a_long_task_that_was_not_measured_counts_and_a_short_one_does_not(suggested):
    unmeasured = Task(index=0, state="succeeded", exit_code=0, started=1000, ended=1000)
    assert suggested(MODEST, unmeasured) == ALL
    assert suggested(MODEST, replace(unmeasured, ended=2000)) == {"--time": "2h"}
    assert suggested(MODEST, nodes=2, spread=False) == {"--time": "2h"}


@pytest.mark.parametrize(("seconds", "advice"), [(13, "start-up alone"), (600, "--gpus 0")])
def test_an_idle_gpu_is_blamed_on_the_program_only_after_start_up(seconds, advice):
    [hint] = idle_hints((replace(MODEST, mean_gpu_use=1, ended=MODEST.started + seconds),))
    assert advice in hint
