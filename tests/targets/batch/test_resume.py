"""Tasks that outlast an allocation, on the schedulers whose nodes share files."""

import re

import pytest

from tests.harness import UNTIL_TOLD, until
from tests.targets.batch.pools import hurrying, native

POOLS = [pytest.param(name, marks=pytest.mark.pool(name)) for name in ("slurm", "gridengine")]
# Each allocation adds a line. The last ends at once, and the others wait for their warning.
STEPS = """\
echo "${{SLURM_RESTART_COUNT:-${{RESTARTED:-0}}}}" >>"{file}"
[ "$(wc -l <"{file}")" -lt {allocations} ] || exit 0
trap 'echo saved; exit 0' {signal}; sleep 600 & wait
"""
SOON = ["--time", "67s", "--grace", "60s", "--gpus", "0"]
HEADS = {
    "slurm": "#!/bin/sh\n#SBATCH --time=1 --signal=B:USR1@25 -o own.log\n",
    "gridengine": "#!/bin/sh\n#$ -cwd -S /bin/sh -l h_rt=7 -o own.log\n",
}


def steps(allocations, signal="TERM", file="steps"):
    return STEPS.format(allocations=allocations, signal=signal, file=file)


def ends(user, job, task=0):
    return [each["exit_code"] for each in user.status(job)["tasks"][task]["attempts"]]


@pytest.mark.parametrize("scheduler", POOLS)
def test_tasks_go_on_in_new_allocations_with_no_client(user, scheduler):
    """One test for all kinds of job, as each requeue takes many seconds."""
    is_slurm = scheduler == "slurm"
    kept = ["--output", "steps"]
    plain = user.submit(*SOON, *kept, "--resume", "5", "--signal", "USR1", "-c", steps(3, "USR1"))
    follower = user.submit("--gpus", "0", "--after", plain, "--input", "steps", "--", "wc", "steps")
    spent = user.submit(*SOON, *kept, "--resume", "1", "--array", "2", "-c", steps(3))
    crash = '[ "$GPULANE_ATTEMPT" != 1 ] || exit 3\n'
    # Without `resume`, a time limit takes a retry too.
    retried = user.submit(*SOON, "--retries", "2", *kept, "-c", crash + steps(2))
    own_signal = "USR1" if is_slurm else "TERM"
    user.write("own.sh", f"{HEADS[scheduler]}echo begun\n{steps(2, own_signal, 'own.steps')}")
    own = user.submit("own.sh", "--resume", "1")
    if is_slurm:
        script = steps(2, file="steps.$GPULANE_NODE_RANK")
        spread = user.submit(*SOON, "--nodes", "2", "--resume", "1", "-c", script)
        saves = f"srun sh -c \"trap 'sleep 1; echo saved' TERM; {UNTIL_TOLD}\""
        user.write("steps.sh", f"#!/bin/sh\n#SBATCH --time=2 -o /dev/null\n{saves} >>saved\n")
        for nodes in (1, 2):
            user.submit("steps.sh", "--grace", "105s", "--nodes", nodes)

    hurry = hurrying(user) if is_slurm else lambda: None
    queue = ["squeue", "-h"] if is_slurm else ["qstat"]
    until(lambda: hurry() or not native(user, *queue), "the queue to empty")

    user.gpulane("wait", plain, follower, retried, own)
    assert ends(user, plain) == [124, 124, 0]
    assert user.gpulane("logs", plain).stdout == "saved\n" * 2
    assert user.gpulane("logs", follower).stdout.split()[0] == "3"
    user.gpulane("fetch", plain, "--to", "plain")
    assert user.read("plain/steps").split() == ["0", "1", "2" if is_slurm else "1"]
    assert ends(user, retried) == [3, 124, 0]
    assert ends(user, own) == [124, 0]
    for log in (user.read("own.log"), user.gpulane("logs", own).stdout):
        # Slurm may get to tell of the requeue before the launcher has left.
        assert re.sub("slurmstepd.*\n", "", log) == "begun\nsaved\nbegun\n"
    if is_slurm:
        assert ends(user, spread) == [124, 0]
        assert user.read("steps.0") == user.read("steps.1") == "0\n1\n"
        assert user.read("saved") == "saved\n" * 3

    assert [ends(user, spent, task) for task in (0, 1)] == [[124, 124]] * 2
    assert "in all 2 allocations" in user.status(spent)["reason"]
    user.gpulane("retry", spent)
    user.gpulane("wait", spent)


@pytest.mark.pool("slurm")
def test_a_task_that_waits_for_its_next_allocation_says_so_and_can_be_cancelled(user):
    job = user.submit(*SOON, "--resume", "1", "--output", "steps", "-c", steps(2))
    until(lambda: "BeginTime" in native(user, "squeue", "-ho", "%r"), "the requeue")
    native(user, "scontrol", "hold", user.status(job)["native_id"])
    [task] = user.status(job)["tasks"]
    assert (task["state"], task["attempt"]) == ("pending", 2)
    assert task["reason"] == "it reached its time limit, and waits for a new allocation"
    user.gpulane("fetch", job)
    assert user.read("steps") == "0\n"

    assert user.json("cancel", job)["state"] == "cancelled"
    assert not native(user, "squeue", "-h")
    user.gpulane("retry", job)
    user.gpulane("wait", job)
    assert ends(user, job) == [124, 0]
    assert user.read("steps") == "0\n0\n"
