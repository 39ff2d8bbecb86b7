"""What goes wrong on any batch scheduler, made to happen on the real ones."""

from types import SimpleNamespace

import pytest

from tests.harness import UNTIL_TOLD, until
from tests.targets.batch.pools import Spy, native, wait_for_file

WORDS = {
    "slurm": {
        "submit": "sbatch",
        "query": "squeue",
        "others": ["sinfo", "scontrol", "sacct"],
        "remove": ["scancel"],
        # A node refuses a job that comes back within the second in which it was stopped.
        "requeue": "scontrol requeue {id}; [ $(squeue -ho %t -j {id}) != PD ] || "
        "(sleep 1 && scontrol update job={id} StartTime=now)",
        "hold": "--hold",
        "release": ["scontrol", "release"],
        "rerun": "--requeue",
        "listing": ["squeue", "--noheader"],
        "spooled": ["squeue", "--noheader"],
        "plain": ["sbatch", "--hold", "--wrap=:"],
        "forget": "rm -rf slurm/controller/*",
    },
    "gridengine": {
        "submit": "qsub",
        "query": "qstat",
        "others": ["qconf", "qselect", "qacct"],
        "remove": ["qdel"],
        "requeue": "qmod -rj {id}",
        "hold": "-h",
        "release": ["qrls"],
        "rerun": "-r y",
        "listing": ["qstat"],
        # An ended job leaves the listing before it leaves the spool, and ids go on from its own.
        "spooled": ["qstat", "-j", "*"],
        "plain": ["qsub", "-h", "-b", "y", "true"],
        "forget": "echo 0 >gridengine/qmaster/jobseqnum",
    },
}


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.pool(name)) for name in WORDS])
def its(request):
    return SimpleNamespace(name=request.param, **WORDS[request.param])


def with_native(user, its, option, command):
    user.write("job.yaml", f"native: {{{its.name}: ['{option}']}}\n")
    return ["job.yaml", "-c", command]


# Slurm gets a pool of its own: 22.05 goes on counting the GPU of a job that ends in the restart.
RESTARTED = pytest.mark.parametrize(
    "scheduler",
    [
        pytest.param("slurm", marks=pytest.mark.pool("slurm", config="# restarted")),
        pytest.param("gridengine", marks=pytest.mark.pool("gridengine")),
    ],
)


@RESTARTED
def test_a_job_outlasts_a_restart_of_the_controller(user, scheduler):
    script = f"echo up; {wait_for_file(user, 'go')}; echo result >out.txt"
    job = user.submit("--output", "out.txt", "-c", script)
    user.until_output(job, "up")
    user.bed.pool.stop_controller()
    try:
        waiter, status, hosts = (
            user.start("wait", job),
            user.start("status", job),
            user.start("gpus"),
        )
        assert "trying again" in waiter.stderr.readline()
        assert "running" in status.communicate()[0]
        assert hosts.wait(120) == 3
        user.write("go", "")
    finally:
        user.bed.pool.start_controller()
    assert waiter.wait(180) == 0
    assert user.read("out.txt") == "result\n"


@RESTARTED
def test_a_job_that_has_one_of_our_old_ids_is_left_alone(request, user, scheduler):
    its = SimpleNamespace(name=scheduler, **WORDS[scheduler])
    held = with_native(user, its, its.hold, "true")

    def remove_all():
        user.bed.run([*its.remove, "-u", user.bed.user])

    def count_from_one_again():
        remove_all()
        until(lambda: not user.bed.run(its.spooled).stdout, "the queue to empty")
        user.bed.pool.stop_controller()
        user.bed.admin(f"cd {user.bed.dir} && {its.forget}")
        user.bed.pool.start_controller()

    request.addfinalizer(remove_all)
    count_from_one_again()
    old = [user.submit(*held) for _ in range(3)]
    ids = [user.status(job)["native_id"] for job in old]
    count_from_one_again()
    native(user, *its.plain)
    new = user.submit(*held)
    native(user, *its.plain)
    assert user.status(new)["native_id"] == ids[1]
    follower = user.submit("--after", old[2], "--", "touch", "ran")
    user.gpulane("cancel", *old[:2])
    user.until_state(follower, "cancelled")
    assert "another job has its id" in user.until_state(old[2], "lost")["reason"]
    states = [job["state"] for job in user.json("status")]
    assert states == ["cancelled", "cancelled", "lost", "pending", "cancelled"]
    assert {line.split()[0] for line in native(user, *its.listing).splitlines()} >= set(ids)


def test_following_a_job_reads_the_same_however_long_its_chain(user, its):
    spy = Spy(user, "xargs")  # once for each job whose records are read
    job = user.submit(*with_native(user, its, its.hold, "true"))
    reads = []
    for _ in range(5):
        job = user.submit("--after", job, "--", "true")
        reads.append(len(spy.calls()))
    assert reads == [1, 2, 2, 2, 2]


def test_a_client_that_is_killed_while_submitting_leaves_one_tracked_job(user, its):
    spy = Spy(user, its.submit, after=f'echo sent >>"$log"; {wait_for_file(user, "go")}')
    client = user.start("submit", "-c", "echo ran >>runs")
    spy.until("sent")
    client.kill()
    user.write("go", "")
    [job] = user.json("status")
    user.gpulane("wait", job["id"])
    assert (user.read("runs"), spy.calls()) == ("ran\n", [its.submit, "sent"])


def test_a_job_whose_id_got_lost_on_the_way_is_found(user, its):
    Spy(user, its.submit, before="exec >/dev/null", after="echo timed out >&2; code=1")
    user.gpulane("submit", *with_native(user, its, its.hold, "echo ran"), code=3)
    [job] = user.json("status")
    assert job["state"] == "pending" and "held" in job["reason"]
    native(user, *its.release, job["native_id"])
    user.gpulane("wait", job["id"])


def test_a_job_that_is_removed_behind_our_back_is_cancelled(user, its):
    running = user.submit("-c", "echo up; sleep 600")
    waiting = user.submit(*with_native(user, its, its.hold, "true"))
    user.until_output(running, "up")
    for job in (waiting, running):
        native(user, *its.remove, user.status(job)["native_id"])
    user.json("status")
    for job in (running, waiting):
        assert "not by gpulane" in user.until_state(job, "cancelled")["reason"]


def test_a_requeued_task_is_a_new_attempt_and_keeps_its_logs_and_folder(user, its):
    user.write("given", "")
    script = (
        'cat given && echo "$GPULANE_ATTEMPT" >>state; echo "try $GPULANE_ATTEMPT"; '
        '[ "$GPULANE_ATTEMPT" = 2 ] || sleep 600'
    )
    files = ["--input", "given", "--output", "state"]
    job = user.submit(*with_native(user, its, its.rerun, script), *files)
    user.until_output(job, "try 1")
    requeue, nudge = (its.requeue.format(id=user.status(job)["native_id"]) + ";").split(";")[:2]
    user.bed.admin(requeue)

    def has_ended():
        user.bed.run(["sh", "-c", nudge], root=True)  # Slurm would wait for two minutes
        return user.status(job)["state"] not in ("pending", "running")

    until(has_ended, "the second attempt")
    assert user.status(job)["state"] == "succeeded"
    assert user.gpulane("logs", job).stdout == "try 1\ntry 2\n"
    user.gpulane("wait", job)
    assert user.read("state") == "1\n2\n"
    assert [(file["path"], file["attempt"]) for file in user.json("files", job)] == [("state", 2)]


def test_a_thousand_tasks_take_one_call_and_a_poll_of_all_jobs_takes_one(user, its):
    spy = Spy(user, its.submit, its.query, *its.others)
    held = with_native(user, its, its.hold, "true")
    jobs = [user.submit("--array", "1000", *held)]
    assert spy.calls().count(its.submit) == 1
    jobs += [user.submit(*held), user.submit("--array", "3", *held)]
    spy.calls()
    assert [job["state"] for job in user.json("status")] == ["pending"] * 3
    assert spy.calls() == [its.query]
    user.gpulane("cancel", *jobs)
    assert {task["state"] for task in user.status(jobs[0])["tasks"]} == {"cancelled"}


def test_a_failure_drops_the_jobs_that_follow_with_no_client_alive(user, its):
    first = user.submit(
        "--array", "2", "-c", f"{wait_for_file(user, 'go')}; exit $((GPULANE_TASK * 100))"
    )
    second = user.submit("--after", first, "--", "touch", "ran")
    third = user.submit("--after", second, "--", "touch", "ran")
    user.write("go", "")
    until(lambda: not native(user, *its.listing), "the queue to empty")
    assert f"job {second}," in user.status(third)["reason"]
    assert f"job {first}," in user.status(second)["reason"]
    assert [job["state"] for job in user.json("status")] == ["failed", "cancelled", "cancelled"]
    assert not (user.folder / "ran").exists()


def test_a_spool_folder_with_an_awkward_name_holds_the_job(user, its):
    spool = user.folder / "it's 100%j $PATH #1"
    user.gpulane("targets", "add", "own", "--scheduler", its.name, "--spool", spool)
    done = user.gpulane("run", "--on", "own", "--output", "where", "-c", "echo hi; pwd >where")
    assert done.stdout == "hi\n" and user.read("where").startswith(f"{spool}/jobs/")
    user.gpulane("clean")
    assert list((spool / "jobs").iterdir()) == []


def test_the_scheduler_s_refusal_leaves_no_job(user, its):
    option = {"slurm": "--constraint=nonesuch", "gridengine": "-l nonesuch=1"}[its.name]
    refusal = user.gpulane("submit", *with_native(user, its, option, "true"), code=2).stderr
    assert "refused the job" in refusal
    assert user.json("status") == []


def test_a_cancelled_task_saves_its_work_and_the_next_never_starts(user, its):
    script = f"trap 'echo saved >state; exit 1' TERM; echo up; {UNTIL_TOLD}"
    job = user.submit("--array", "2", "--max-parallel", "1", "--output", "state", "-c", script)
    user.until_output(job, "up")
    user.gpulane("cancel", job)
    user.gpulane("wait", job, code=130)
    assert user.read(f"gpulane-out/{job}/0/state") == "saved\n"
    assert user.gpulane("logs", job).stdout == "up\n"
