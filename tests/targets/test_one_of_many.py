"""Single tasks of what only batch schedulers have: native arrays, workers and several nodes."""

import pytest

from tests.harness import until
from tests.release import released

# The element 5 crashes once, and the others run until `go` exists.
BODY = """\
echo "$INDEX" >>starts
[ "$INDEX" != 5 ] || [ -e crashed ] || { touch crashed; exit 3; }
until [ -e go ]; do sleep 0.2; done
"""
ARRAYS = {
    "slurm": "#SBATCH --array=3-9:2%2\nINDEX=$SLURM_ARRAY_TASK_ID",
    "gridengine": "#$ -cwd -t 3-9:2 -tc 2\nINDEX=$SGE_TASK_ID",
}


def in_pools(*names):
    return [pytest.param(name, marks=pytest.mark.pool(name)) for name in names]


def reach(user, job, *wanted):
    until(lambda: [t["state"] for t in user.status(job)["tasks"]] == [*wanted], f"states {wanted}")


def until_begun(user, index):
    """A task counts as running before its command has done anything."""
    until(lambda: index in user.read("starts").split(), f"the element {index} to begin")


def ends(user, job, code):
    return [task["state"] for task in user.json("wait", job, code=code)["tasks"]]


@pytest.mark.parametrize("scheduler", in_pools(*ARRAYS))
def test_a_native_array_keeps_its_own_indices(user, scheduler):
    user.write("job.sh", f"#!/bin/sh\n{ARRAYS[scheduler]}\n{BODY}")
    job = user.submit("job.sh")
    reach(user, job, "running", "failed", "running", "pending")
    until_begun(user, "7")
    user.gpulane("cancel", job, "--task", "2-3")
    assert "max_parallel" in user.gpulane("retry", job, "--task", "1").stderr
    assert "only some tasks" in user.gpulane("submit", "--after", job, "--", "true", code=2).stderr
    user.write("go", "")
    assert ends(user, job, 130) == ["succeeded", "succeeded", "cancelled", "cancelled"]
    assert sorted(user.read("starts").split()) == ["3", "5", "5", "7"]


@pytest.mark.pool("slurm")
def test_a_worker_goes_on_and_a_retry_runs_beside_it(user):
    script = f"INDEX=$((GPULANE_TASK + 5))\n{BODY}"
    job = user.submit("--array", "4", "--pack", "auto", "--max-parallel", "1", "-c", script)
    reach(user, job, "failed", "running", "pending", "pending")
    until_begun(user, "6")
    user.gpulane("retry", job, "--task", "0")
    user.gpulane("cancel", job, "--task", "1,2")
    reach(user, job, "running", "cancelled", "cancelled", "running")
    for task in "03":
        assert (
            user.gpulane("exec", job, "--task", task, "--", "printenv", "GPULANE_TASK").stdout
            == f"{task}\n"
        )
    user.write("go", "")
    assert ends(user, job, 130) == ["succeeded", "cancelled", "cancelled", "succeeded"]
    assert sorted(user.read("starts").split()) == ["5", "5", "6", "8"]


@pytest.mark.pool("slurm")
def test_each_node_of_a_packed_task_saves_its_work(user):
    saving = "trap 'sleep $GPULANE_NODE_RANK; echo saved; exit 1' TERM; echo up; sleep 600 & wait"
    script = f"[ $GPULANE_TASK = 1 ] || {{ {saving}; }}"
    job = user.submit("--array", "2", "--pack", "2", "--nodes", "2", "-c", script)
    until(lambda: user.gpulane("logs", job).stdout.count("up") == 2)
    user.gpulane("cancel", job, "--task", "0")
    assert ends(user, job, 130) == ["cancelled", "succeeded"]
    assert user.gpulane("logs", job).stdout.count("saved") == 2


@pytest.mark.pool("slurm")
def test_the_first_release_s_array_loses_one_task_and_its_pack_is_refused(user):
    old, flags = released(user), ["--gpus", "0", "--array", "2", "--", "sleep", "600"]
    array, pack = old("submit", *flags), old("submit", "--pack", "2", *flags)
    assert "earlier release" in user.gpulane("cancel", pack, "--task", "1", code=2).stderr
    user.gpulane("cancel", array, "--task", "1")
    user.gpulane("retry", array, "--task", "1")
    reach(user, array, "running", "running")
    reach(user, pack, "running", "pending")


@pytest.mark.pool("htcondor")
def test_a_submit_file_that_went_as_it_is_loses_one_job(user):
    user.write(
        "job.sub", "executable = /bin/sleep\narguments = 600\nmax_materialize = 2\nqueue 4\n"
    )
    job = user.submit("job.sub")
    reach(user, job, "running", "running", "pending", "pending")
    assert "yet to make" in user.gpulane("cancel", job, "--task", "0,3", code=2).stderr
    task = user.json("cancel", job, "--task", "1")
    assert task["counts"]["cancelled"] == 1
    first, second, *_ = user.status(job)["tasks"]
    assert (first["state"], second["reason_code"]) == ("running", "cancelled")


@pytest.mark.pool("htcondor")
def test_a_task_whose_job_htcondor_has_yet_to_make_is_skipped(user):
    script = "[ $GPULANE_TASK = 2 ] || sleep 600"
    job = user.submit("--array", "3", "--max-parallel", "1", "-c", script)
    user.gpulane("cancel", job, "--task", "0-1")
    assert ends(user, job, 130) == ["cancelled", "cancelled", "succeeded"]
