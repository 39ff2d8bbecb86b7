"""`pack: auto` on the schedulers whose nodes share files."""

import re

import pytest

from tests.harness import until
from tests.targets.batch.pools import hurrying, native, wait_for_file

POOLS = [pytest.param(name, marks=pytest.mark.pool(name)) for name in ("slurm", "gridengine")]
WORKER = "${SLURM_ARRAY_JOB_ID:-$JOB_ID}${SLURM_ARRAY_TASK_ID:+_}${SGE_TASK_ID:+.}"
WORKER += "${SLURM_ARRAY_TASK_ID-}${SGE_TASK_ID-}"
LISTING = {"slurm": ("squeue", "-h"), "gridengine": ("qstat",)}


def ran(user):
    """Each start of a task so far, as its number and its worker's id."""
    path = user.folder / "ran"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(int(task), worker) for task, worker in map(str.split, lines)]


@pytest.mark.parametrize("scheduler", POOLS)
def test_killed_workers_take_their_own_tasks_alone_and_spares_go_on(user, scheduler):
    hangs = '[ $GPULANE_ATTEMPT != 1 ] || [ $GPULANE_TASK -gt 1 ] || { touch "up.$GPULANE_TASK"; '
    script = f"echo $GPULANE_TASK {WORKER} >>ran; {hangs}sleep 600; }}"
    job = user.submit("--pack", "auto", "--max-parallel", "2", "--array", "9", "-c", script)
    until(lambda: len(list(user.folder.glob("up.*"))) == 2, "both workers to have a task")
    first = dict(ran(user))
    if scheduler == "slurm":
        until(lambda: user.status(job)["counts"].get("running") == 2, "the tasks to show")
        inside = user.gpulane("exec", job, "--task", "1", "--", "printenv", "GPULANE_TASK")
        assert inside.stdout == "1\n"
    native(user, "scancel" if scheduler == "slurm" else "qdel", *first.values())
    until(lambda: len(ran(user)) == 9, "the spares to run the rest, with no client")
    user.until_state(job, "cancelled", "lost")
    states = [task["state"] for task in user.status(job)["tasks"]]
    assert set(states[:2]) <= {"cancelled", "lost"}
    assert states[2:] == ["succeeded"] * 7
    assert sorted(task for task, _ in ran(user)) == list(range(9))

    [launcher] = user.home.glob(f"jobs/{job}-*/launch.sh")
    for_late_spares = launcher.read_text()
    user.gpulane("retry", job)
    assert launcher.read_text() == for_late_spares
    user.gpulane("wait", job)
    assert sorted(task for task, _ in ran(user)[9:]) == [0, 1]


@pytest.mark.parametrize("scheduler", POOLS)
def test_a_follower_starts_though_the_spares_were_dismissed(user, scheduler):
    script = f"{wait_for_file(user, 'go')}; echo $GPULANE_TASK {WORKER} >>ran"
    job = user.submit("--pack", "auto", "--max-parallel", "1", "--array", "5", "-c", script)
    follower = user.submit("--gpus", "0", "--after", job, "-c", "wc -l <ran >counted")
    user.write("go", "")
    until(lambda: (user.folder / "counted").exists(), "the follower, with no client")
    user.gpulane("wait", job, follower)
    assert (user.folder / "counted").read_text().split() == ["5"]
    assert len({worker for _, worker in ran(user)}) == 1


@pytest.mark.parametrize("scheduler", POOLS)
def test_workers_whose_time_is_up_are_followed_by_others(user, scheduler):
    """Each allocation holds one task, and there are more tasks than workers and spares."""
    limit = "slurm=--time=10" if scheduler == "slurm" else "gridengine=-l h_rt=600"
    flags = ["--time", "10m", "--resume", "1", "--native", limit, "--gpus", "0"]
    script = f"echo $GPULANE_TASK {WORKER}/$PPID >>ran"
    job = user.submit(*flags, "--pack", "auto", "--max-parallel", "2", "--array", "5", "-c", script)
    hurry = hurrying(user) if scheduler == "slurm" else lambda: None
    until(lambda: hurry() or len(ran(user)) == 5, "all tasks to run, with no client")
    user.gpulane("wait", job)
    assert len({worker for _, worker in ran(user)}) == 5
    assert [len(task["attempts"]) for task in user.status(job)["tasks"]] == [1] * 5
    id = user.status(job)["native_id"]
    is_listed = re.compile(rf"^ *{id}[ _]", re.MULTILINE).search
    until(lambda: not is_listed(native(user, *LISTING[scheduler])), "the last worker to leave")
