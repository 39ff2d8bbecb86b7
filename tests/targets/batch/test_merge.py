"""The scheduler's view and the records together, in orders that are hard to bring about."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane import backoff
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.store.stored import StoredJob, TargetEntry
from gpulane.targets.batch import pace, records
from gpulane.targets.batch.handle import (
    AT_MAX_PARALLEL,
    BatchHandle,
    Part,
    PartState,
    array_indices,
    numbers_in,
    spans_of,
)
from gpulane.targets.batch.merge import Merge, Records
from gpulane.targets.batch.workers import WorkersMerge
from gpulane.targets.outcome import LostFiles

STARTED = "0 1 start 1000 gpu1\n"
STOPPED = STARTED + "0 1 stopped 143 1010\n"
LAG_S = 20


class Followed:
    """A job that is polled with given answers."""

    def __init__(self, parts=(("5", 1),), cancelled=False, **keys):
        self.run = Run(id="1", token="t", job=Job(**keys))
        firsts = [sum(count for _, count in parts[:at]) for at in range(len(parts))]
        parts = [Part(first, count, id) for first, (id, count) in zip(firsts, parts, strict=True)]
        self.job = StoredJob(
            token="t",
            target=TargetEntry(name="x", scheduler="x"),
            submitted=0,
            size=self.run.count,
            is_cancelled=cancelled,
        )
        self.handle = BatchHandle(folder="/", parts=parts)
        self.tasks, self.account_reads = {}, 0

    def known(self, index):
        return self.tasks.get(index, Task(index=index))

    def poll(self, phase, record, now=100, accounts=None, lost_files=()):
        def history():
            self.account_reads += 1
            return [PartState(id="5", phase=accounts)] if accounts else []

        arrived = Records({0: record} if record else {}, dict(lost_files))
        kind = WorkersMerge if self.run.job.workers else Merge
        merge = kind(self.job, self.handle, self.run, arrived, self.known)
        merge.take([PartState(id="5", phase=phase)] if phase else [])
        merge.take_missing(history, now, LAG_S)
        progress = merge.progress()
        self.handle, self.earlier = progress.handle, progress.earlier
        self.rest = progress.end_rest, progress.reason
        self.tasks |= {task.index: task for task in progress.tasks}
        return self.known(0).state, self.known(0).exit_code


@pytest.mark.parametrize("phase", [None, "running", "pending", "removed", "time_limit"])
def test_a_result_on_record_beats_the_scheduler_and_a_cancel(phase):
    assert Followed(cancelled=True).poll(phase, STARTED + "0 1 exit 3 1001\n") == ("failed", 3)


@pytest.mark.parametrize(
    ("phase", "end"),
    [
        ("time_limit", ("failed", 124)),
        ("out_of_memory", ("failed", 137)),
        ("node_failure", ("lost", None)),
        ("removed", ("cancelled", None)),
        ("running", ("running", None)),
        ("pending", ("pending", None)),
    ],
)
def test_the_scheduler_or_its_accounts_explain_a_stop(phase, end):
    assert Followed().poll(phase, STOPPED) == end
    if end[0] not in ("running", "pending"):
        assert Followed().poll(None, STOPPED, accounts=phase) == end


def test_accounts_that_still_tell_of_a_preemption_yield_to_the_queue():
    job = Followed()
    assert job.poll("ended", STOPPED, accounts="removed") == ("running", None)
    assert job.poll("ended", STOPPED, now=100 + LAG_S, accounts="removed") == ("lost", None)


def test_a_late_record_is_waited_for_without_reading_the_accounts_again():
    job = Followed()
    assert job.poll("ended", STARTED) == ("running", None)
    assert job.poll(None, STARTED + "0 1 exit 1", now=110) == ("running", None)
    assert job.poll(None, STARTED + "0 1 exit 12 1001\n", now=119) == ("failed", 12)
    assert job.account_reads == 1


@pytest.mark.parametrize("record", ["", STARTED, STOPPED])
def test_with_no_record_and_no_explanation_a_task_is_lost_in_the_end(record):
    job = Followed(time_s=3600)
    assert job.poll("ended", record)[0] in ("pending", "running")
    assert job.poll(None, record, now=100 + LAG_S) == ("lost", None)


def test_a_stop_at_the_limit_is_the_limit_even_once_the_scheduler_has_forgotten():
    job = Followed(time_s=11)
    job.poll(None, STOPPED)
    assert job.poll(None, STOPPED, now=200) == ("failed", 124)


def test_a_start_between_the_two_looks_is_no_requeue_but_a_later_wait_is():
    job = Followed()
    assert job.poll("pending", STARTED) == ("running", None)
    assert job.poll("pending", STARTED) == ("pending", None)
    assert job.poll("running", STARTED + "0 2 start 1100 gpu2\n") == ("running", None)
    assert job.known(0).attempt == 2
    assert [(task.attempt, task.state, task.host) for task in job.earlier] == [(1, "lost", "gpu1")]


def test_an_earlier_attempt_whose_files_never_arrived_is_no_success():
    job, again = Followed(), "0 2 start 1100 gpu2\n0 2 exit 0 1101\n"
    lost = {(0, 1): LostFiles(has_exited=True)}
    record = STARTED + "0 1 exit 0 1001\n" + again
    assert job.poll("ended", record, lost_files=lost) == ("succeeded", 0)
    assert [(task.state, task.reason_code) for task in job.earlier] == [("lost", "files")]


@pytest.mark.parametrize(
    ("phase", "record", "first", "rest"),
    [
        ("out_of_memory", STARTED, ("failed", 137), "cancelled"),
        ("node_failure", STARTED, ("lost", None), "cancelled"),
        (None, STARTED + "0 1 exit 125 1001\n", ("failed", 125), "cancelled"),
        ("failed", "", ("pending", None), "failed"),
        (None, "", ("pending", None), "lost"),
    ],
)
def test_tasks_that_no_worker_took_end_with_the_last_worker(phase, record, first, rest):
    job = Followed(parts=[("5", 3)], array=9, workers=1, pack=9)
    job.poll("running", record)
    assert job.rest[0] is None
    assert job.poll(phase, record) == first or not phase
    if not phase:
        assert job.rest[0] is None  # its record may be late
        assert job.poll(phase, record, now=100 + LAG_S) == first
    assert job.rest[0] == rest
    assert job.rest[1].startswith("no worker was left") == (rest == "cancelled")
    assert list(job.tasks) == ([0] if record else [])


@pytest.mark.parametrize(("most", "start"), [(None, "all its workers"), (1, "as many of its")])
def test_waiting_spares_blame_max_parallel_only_if_the_job_has_it(most, start):
    job = Followed(parts=[("5", 3)], array=9, workers=1, pack=9, max_parallel=most)
    merge = WorkersMerge(job.job, job.handle, job.run, Records(), job.known)
    merge.take([PartState(id="5", phase="pending", reason=AT_MAX_PARALLEL)])
    assert merge.progress().reason.startswith(start)


def test_the_rest_of_a_pack_gets_no_exit_code():
    job = Followed(array=2, pack=2)
    assert job.poll("time_limit", STOPPED) == ("failed", 124)
    assert (job.known(1).state, job.known(1).exit_code) == ("cancelled", None)


def test_a_part_that_never_arrived_is_lost_while_the_others_run():
    job = Followed(parts=(("5", 1), (None, 1)), array=2)
    assert job.poll("running", STARTED) == ("running", None)
    assert job.known(1).state == "lost"


def test_only_this_round_s_unsettled_records_are_read(tmp_path):
    (tmp_path / "records").mkdir()
    texts = {"2.0": "settled\n", "2.1": "whole\nhalf", "2.10": "", "2.11": "x\n", "1.1": "old\n"}
    for name, text in texts.items():
        (tmp_path / "records" / name).write_text(text)
    handle = BatchHandle(folder=str(tmp_path), script="", parts=[], settled=[(0, 1), (2, 10)])
    output = subprocess.check_output(["sh", "-c", records.reading(handle, 2)], text=True)
    assert records.by_unit(output) == {1: "whole\nhalf", 10: "", 11: "x\n"}


@given(st.sets(st.integers(0, 60), min_size=1))
def test_spans_and_array_ranges_keep_their_numbers(numbers):
    spans = spans_of(numbers)
    assert numbers_in(spans) == numbers
    text = ",".join(f"{first + 1}-{end}:1" for first, end in spans)
    assert array_indices(f"[{text}%3]", base=1) == sorted(numbers)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_hour_s_wait_asks_the_scheduler_about_twice_a_minute(monkeypatch, is_remote):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(pace, "time", clock := Clock())
    monkeypatch.setattr(backoff, "time", clock)
    steps = pace.steps(list, 30, is_remote, clock.sleep)
    queries = 0
    while clock.now < 3600:
        queries += next(steps)
    assert 100 < queries < 160
