"""Further allocations, in a real pool whose hosts share no files."""

import pytest

from tests.harness import until
from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("htcondor")

# The signal comes after eight seconds, and the task then has as long as it needs.
LIMIT = ["--time", "10m", "--grace", "592s"]
BY_TURNS = 'requirements = Machine == (NumJobStarts % 2 == 0 ? "gpu1" : "gpu2")'
AFTER_ONE_START = "requirements = NumJobStarts == 0 || MY.GoOn =?= true"
COUNTING = """\
trap 'echo saved >>made; exit 85' USR1 TERM
echo "$GPULANE_ATTEMPT" | tee -a made
"""


def lines(*commands):
    return [word for line in commands for word in ("--native", f"htcondor={line}")]


def until_it_has_left(user, cluster):
    """Gives the cluster's count of starts, by HTCondor's own commands alone."""
    until(lambda: not native(user, "condor_q", cluster, "-af", "ProcId"), "the job's end")
    return until(lambda: native(user, "condor_history", cluster, "-af", "NumJobStarts")).split()


def attempts(user, job, key, task=0):
    return [attempt[key] for attempt in user.status(job)["tasks"][task]["attempts"]]


def test_tasks_go_on_in_new_allocations_with_their_folders(user):
    """Several jobs share the wait."""
    ssh = user.bed.env["TEST_SSH"]
    user.gpulane("targets", "add", "hpc", "--scheduler", "htcondor", "--no-trial", "--ssh", ssh)
    # A crash, two time limits, and then the end.
    script = f"{COUNTING}case $GPULANE_ATTEMPT in 1) exit 85 ;; 4) exit ;; esac; sleep 600 & wait"
    flags = [*LIMIT, "--signal", "USR1", "--resume", "2", "--retries", "1", "--output", "made"]
    policies = lines(BY_TURNS, "on_exit_hold = ExitCode != 0")
    far = user.submit("--on", "hpc", *flags, *policies, "-c", script)
    taking = ["--on", "hpc", "--gpus", "0", "--after", far, "--input", "made"]
    follower = user.submit(*taking, "--", "cat", "made")

    # Each task of a pack has its own count, and 85 is also the launcher's word for a requeue.
    script = f'{COUNTING}[ "$GPULANE_TASK.$GPULANE_ATTEMPT" != 1.2 ] || exit 85; sleep 600 & wait'
    flags = [*LIMIT, "--gpus", "0", "--resume", "1"]
    pack = user.submit(*flags, "--array", "2", "--pack", "2", "-c", script)
    own_code = user.submit("--time", "1h", "--resume", "1", "--gpus", "0", "-c", "exit 85")
    waiting = user.submit(*flags, *lines(AFTER_ONE_START), "-c", f"{COUNTING}sleep 600 & wait")
    # Held for its time, as when a large folder takes longer to leave than was allowed for.
    # The time counts from before the launcher starts, and its first attempt must have begun.
    late = lines("allowed_job_duration = NumJobStarts == 1 && isUndefined(NumHolds) ? 15 : 4200")
    script = '[ "$GPULANE_ATTEMPT" != 1 ] || sleep 600'
    held = user.submit("--time", "1h", "--resume", "1", "--gpus", "0", *late, "-c", script)
    # Its one retry is spent before its start is killed, with the notes that it has kept.
    script = 'echo "try $GPULANE_ATTEMPT"; [ "$GPULANE_ATTEMPT" = 2 ] || exit 3; sleep 600'
    killed = user.submit("--retries", "1", "--gpus", "0", "-c", script)
    clusters = {job["id"]: job["native_id"] for job in user.json("status")}
    user.until_output(killed, "try 2")
    native(user, "condor_vacate_job", "-fast", clusters[killed])

    assert until_it_has_left(user, clusters[far]) == ["3"]
    user.gpulane("wait", far, follower)
    assert (
        user.read("made") == user.gpulane("logs", follower).stdout == "1\n2\nsaved\n3\nsaved\n4\n"
    )
    assert user.gpulane("logs", far).stdout == "1\n2\n3\n4\n"
    assert attempts(user, far, "exit_code") == [85, 124, 124, 0]
    assert attempts(user, far, "host") == ["gpu1", "gpu1", "gpu2", "gpu1"]

    assert until_it_has_left(user, clusters[pack]) == ["3"]
    assert [attempts(user, pack, "exit_code", task) for task in (0, 1)] == [[124, 124], [124, 85]]
    assert until_it_has_left(user, clusters[own_code]) == ["1"]
    assert attempts(user, own_code, "exit_code") == [85]
    assert until_it_has_left(user, clusters[held]) == ["2"]
    assert user.status(held)["state"] == "succeeded"
    assert until_it_has_left(user, clusters[killed]) == ["2"]
    assert attempts(user, killed, "exit_code") == [3, None, 3]

    until(lambda: user.status(waiting)["tasks"][0]["attempt"] == 2, "the first allocation's end")
    [task] = user.status(waiting)["tasks"]
    assert task["state"] == "pending" and "waits for a new allocation" in task["reason"]
    user.gpulane("fetch", waiting, "--all")
    assert user.read(f"gpulane-out/{waiting}/made") == "1\nsaved\n"
    user.gpulane("cancel", waiting)
    assert user.status(waiting)["state"] == "cancelled"
    assert [(file["path"], file["size"]) for file in user.json("files", waiting)] == [("made", 8)]
