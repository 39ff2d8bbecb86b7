import pytest

from tests.contract.sites import IN_POOLS
from tests.harness import UNTIL_TOLD, until

# Task 0 crashes once. The others run until they are told to stop, and save their work then.
CRASH_OR_WAIT = f"""\
if [ "$GPULANE_TASK" = 0 ]; then [ -e step ] && exec cp step out; echo 0 >step; exit 3; fi
trap 'echo "$GPULANE_TASK" >out; echo saved; exit 0' TERM
echo up; {UNTIL_TOLD}"""


def on_all_but(*spared):
    """Plain Slurm has tests/targets/test_one_of_many.py, and is here reached over SSH."""
    pools = [each for each in IN_POOLS if each.values[0] not in ("slurm", *spared)]
    return pytest.mark.parametrize("site", ["local", "toyq", *pools], indirect=True)


def states(site, job):
    return [task["state"] for task in site.status(job)["tasks"]]


def until_up(site, job, task):
    if site.scheduler != "dirac":  # the grid returns logs only at the end
        until(lambda: site.gpulane("logs", job, "--task", task).stdout, "the task's first words")


@pytest.mark.long
@on_all_but("dirac")
def test_one_task_is_cancelled_or_retried_and_the_others_go_on(site):
    job = site.submit("--array", "4", "--max-parallel", "2", "--output", "out", "-c", CRASH_OR_WAIT)
    until(lambda: states(site, job) == ["failed", "running", "running", "pending"])
    until_up(site, job, "1")
    done = site.gpulane("cancel", job, "--task", "0-1", "--task", "3")
    assert "tasks 1,3: cancelled" in done.stderr and "task 0: ended already" in done.stderr
    assert states(site, job) == ["failed", "cancelled", "running", "cancelled"]

    if site.scheduler in ("kubernetes", "toyq"):
        assert "gpulane wait" in site.gpulane("retry", job, "--task", "0", code=2).stderr
        site.gpulane("cancel", job, "--task", "2")
        site.gpulane("retry", job, "--task", "0")
    else:
        site.gpulane("retry", job, "--task", "0")
        until(lambda: states(site, job) == ["succeeded", "cancelled", "running", "cancelled"])
        site.gpulane("cancel", job, "--task", "2")

    tasks = site.json("wait", job, code=130)["tasks"]
    assert [[each["state"] for each in task["attempts"]] for task in tasks] == [
        ["failed", "succeeded"],
        ["cancelled"],
        ["cancelled"],
        [],
    ]
    assert [task["reason_code"] for task in tasks[1:]] == ["cancelled"] * 3
    assert site.read(f"gpulane-out/{job}/0/out") == "0\n"
    assert site.read(f"gpulane-out/{job}/1/out") == "1\n"
    assert site.gpulane("logs", job, "--task", "1").stdout == "up\nsaved\n"


@pytest.mark.parametrize("site", [s for s in IN_POOLS if s.values[0] == "dirac"], indirect=True)
def test_one_task_on_the_grid_is_cancelled_and_retried_whichever_starts_first(site):
    """The grid has two pilots with a GPU, and DIRAC gives each a waiting job at random."""
    script = '[ "$GPULANE_ATTEMPT" != 1 ] || exec sleep 600; echo "$GPULANE_TASK" >out'
    job = site.submit("--array", "3", "--output", "out", "-c", script)
    until(lambda: sorted(states(site, job)) == ["pending", "running", "running"])
    waiting, first, second = sorted(range(3), key=states(site, job).__getitem__)

    assert ": cancelled" in site.gpulane("cancel", job, "--task", f"{first},{waiting}").stderr
    found = states(site, job)
    assert [found[first], found[second], found[waiting]] == ["cancelled", "running", "cancelled"]
    assert "gpulane wait" in site.gpulane("retry", job, "--task", str(first), code=2).stderr
    site.gpulane("cancel", job, "--task", str(second))
    site.gpulane("retry", job, "--task", str(first))

    tasks = site.json("wait", job, code=130)["tasks"]
    assert [[each["state"] for each in tasks[n]["attempts"]] for n in (first, second, waiting)] == [
        ["cancelled", "succeeded"],
        ["cancelled"],
        [],
    ]
    assert [tasks[n]["reason_code"] for n in (second, waiting)] == ["cancelled"] * 2
    assert site.read(f"gpulane-out/{job}/{first}/out") == f"{first}\n"
    assert "ended already" in site.gpulane("cancel", job, "--task", str(first)).stderr


@pytest.mark.long
@on_all_but("box")  # which has no packs
def test_a_pack_goes_on_without_its_cancelled_tasks(site):
    script = 'echo "task $GPULANE_TASK"; [ "$GPULANE_TASK" != 0 ] || sleep 600'
    flags = ["--array", "3", "--pack", "3", "--retries", "1"]
    one_at_once = ["--max-parallel", "1"] if site.scheduler == "local" else []
    job = site.submit(*flags, *one_at_once, "-c", script)
    until_up(site, job, "0")
    if site.scheduler == "dirac":
        assert "tasks 0-2" in site.gpulane("cancel", job, "--task", "1", code=2).stderr
        assert "cancelled" not in states(site, job)
        return
    site.gpulane("cancel", job, "--task", "0,1")
    tasks = site.json("wait", job, code=130)["tasks"]
    assert [(task["state"], len(task["attempts"])) for task in tasks] == [
        ("cancelled", 1),
        ("cancelled", 0),
        ("succeeded", 1),
    ]
    assert site.gpulane("logs", job).stdout == "task 0\ntask 2\n"
