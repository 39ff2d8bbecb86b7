"""Single tasks under the embedded queue, which also stands for the store's part on any target."""

from contextlib import closing

import pytest

import gpulane
from tests.harness import until

pytestmark = pytest.mark.long

# A task fails while its file `bad.N` exists, and else runs until `go.N` does.
GATED = (
    'echo "$GPULANE_TASK" >>starts; [ ! -e "bad.$GPULANE_TASK" ] || exit 3'
    '; until [ -e "go.$GPULANE_TASK" ]; do sleep 0.02; done'
)


def states(client, job):
    return [task.state for task in client.status(job).tasks]


def reach(client, job, *wanted):
    until(lambda: states(client, job) == list(wanted), f"the states {wanted}")


def touch(user, *names):
    for name in names:
        user.write(name, "")


def test_tasks_are_retried_one_by_one_while_the_job_runs_and_the_queue_restarts(client, user):
    touch(user, "bad.0", "bad.1")
    job = client.submit(command=GATED, array=3)
    follower = client.submit(command="true", after=[job])
    reach(client, job, "failed", "failed", "running")
    assert f"retry {job} --task 0" in client.why(job).fixes[0]
    for name in ("bad.0", "bad.1"):
        (user.folder / name).unlink()
    client.retry(job, tasks=0, gpus=2)
    reach(client, job, "running", "failed", "running")
    client.stop_queue()
    client.retry(job, tasks="0-2")
    assert client.notices[-1] == "not run again: tasks 0,2 (running)"
    reach(client, job, "running", "running", "running")
    touch(user, "go.2")
    reach(client, job, "running", "running", "succeeded")
    client.stop_queue()
    touch(user, "go.0", "go.1")
    done = client.wait(job)
    assert (done.state, client.wait(follower).state) == ("succeeded", "succeeded")
    assert [(task.attempt, len(task.gpus)) for task in done.tasks] == [(2, 2), (2, 1), (1, 1)]
    assert sorted(user.read("starts").split()) == ["0", "0", "1", "1", "2"]


def test_a_cancelled_task_frees_its_place_and_can_be_retried_before_its_old_turn(client, user):
    job = client.submit(command=GATED, array=5, max_parallel=1, retries=2)
    until(lambda: (user.folder / "starts").exists())
    [status] = client.cancel(job, tasks=[0, "2-3"])
    assert [task.index for task in status.tasks] == [0, 2, 3]
    assert {task.reason_code for task in status.tasks} == {"cancelled"}
    reach(client, job, "cancelled", "running", "cancelled", "cancelled", "pending")
    client.stop_queue()
    client.retry(job, tasks=3)
    assert states(client, job)[3] == "pending"  # under max_parallel
    touch(user, "go.1", "go.3", "go.4")
    done = client.wait(job)
    assert (done.state, done.counts) == ("cancelled", {"succeeded": 3, "cancelled": 2})
    assert user.read("starts").split() == ["0", "1", "3", "4"]
    assert "You cancelled tasks 0,2." in client.why(job).reasons


def test_a_follower_of_the_logs_gets_each_attempt_once(client, user):
    script = '[ $GPULANE_TASK = 1 ] && exec sleep 600; echo "try $GPULANE_ATTEMPT"; exit 1'
    job = client.submit(command=script, array=2)
    reach(client, job, "failed", "running")
    with closing(client.logs(job, follow=True)) as chunks:
        assert next(chunks).data == b"try 1\n"
        client.retry(job, tasks=0)
        assert next(chunks).data == b"try 2\n"
    client.cancel(job)


def test_a_retry_after_the_end_leaves_other_failures_and_all_results(client):
    job = client.run(command="[ $GPULANE_TASK = 0 -o $GPULANE_ATTEMPT = 2 ]", array=3).id
    with pytest.raises(gpulane.Refused, match=r"task 0 \(succeeded\)"):
        client.retry(job, tasks=0)
    client.retry(job, tasks=2)
    assert [task.state for task in client.wait(job).tasks] == ["succeeded", "failed", "succeeded"]
    assert [task.state for task in client.cancel(job, tasks="0-1")[0].tasks] == [
        "succeeded",
        "failed",
    ]
    client.retry(job)
    assert [task.attempt for task in client.wait(job).tasks] == [1, 2, 2]


def test_a_task_keeps_its_own_flags_until_it_is_retried_with_others(client, user):
    user.write("job.sh", "#!/bin/sh\n#SBATCH --array=0-1 --gres=gpu:1\nfalse\n")
    job = client.run(user.folder / "job.sh").id
    for keys in ({"gpus": 2}, {}, {"time": "1h"}):
        client.retry(job, tasks=1, **keys)
        assert len(client.wait(job).tasks[1].gpus) == 2
    assert not any("earlier retry" in notice for notice in client.notices)
    client.retry(job)
    assert any("earlier retry of task 1 don't hold" in notice for notice in client.notices)
    assert [len(task.gpus) for task in client.wait(job).tasks] == [1, 1]


def test_a_follower_whose_tasks_are_all_cancelled_stays_ended_and_bad_names_change_nothing(
    client, user
):
    first = client.submit(command=GATED, array=2)
    second = client.submit(command=GATED, array=2, after=[first])
    with pytest.raises(gpulane.BadInput, match="no task 2"):
        client.cancel(first, tasks="0-2")
    with pytest.raises(gpulane.BadInput, match="one job"):
        client.cancel(first, second, tasks=0)
    assert client.cancel(second, tasks=range(2))[0].state == "cancelled"
    touch(user, "go.0", "go.1")
    assert client.wait(first).state == "succeeded"
    assert client.run(command="true").state == "succeeded"
    assert sorted(user.read("starts").split()) == ["0", "1"]


def test_cancelling_the_job_ends_all_its_rounds(client, user):
    touch(user, "bad.0")
    job = client.submit(command=GATED, array=4, max_parallel=2)
    reach(client, job, "failed", "running", "running", "pending")
    (user.folder / "bad.0").unlink()
    client.retry(job, tasks=0, max_parallel=3)
    reach(client, job, "running", "running", "running", "pending")
    assert client.cancel(job)[0].counts == {"cancelled": 4}
