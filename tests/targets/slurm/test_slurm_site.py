"""A current Slurm as large sites run it: slurmdbd, QoS limits and preemption."""

import pytest

from tests.harness import UNTIL_TOLD, until
from tests.targets.batch.pools import hurrying, native

pytestmark = pytest.mark.pool(
    "slurm",
    suite="trixie",
    min_job_age=2,
    config="PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
    "PartitionName=urgent Nodes=ALL PriorityTier=9 Hidden=YES\n"
    "PartitionName=gentle Nodes=ALL GraceTime=10\n"
    "PartitionName=harsh Nodes=ALL PreemptMode=CANCEL",
)

# It saves its work and ends well, which must not pass for the task's result.
SAVING = f"""\
[ "$GPULANE_ATTEMPT" = 1 ] || exec cat state
trap 'echo saved; echo again >state; exit 0' TERM; echo up; {UNTIL_TOLD}
"""
# One node dies at once, and the other needs more than the pool's KillWait of 5 seconds.
SAVING_SLOWLY = f"""\
[ "$GPULANE_ATTEMPT" = 1 ] || exit 0
[ "$GPULANE_NODE_RANK" = 1 ] || trap 'trap "" TERM; sleep 7; echo saved; exit 0' TERM
echo up; {UNTIL_TOLD}
"""


def on(user, *settings):
    user.gpulane("targets", "add", "own", "--scheduler", "slurm", *settings)
    user.env["GPULANE_TARGET"] = "own"


def test_preemption_gives_a_new_attempt_where_the_site_requeues(user):
    """One test for all kinds of job, as each preemption takes many seconds."""

    def submit(partition, *flags, script=SAVING):
        user.write("job.yaml", f"native: {{slurm: [-p {partition}]}}\n")
        return user.submit("job.yaml", *flags, "--output", "state", "-c", script)

    user.write("step.sh", SAVING.replace("exit 0", "exit 1"))
    user.write(
        "job.sbatch", "#!/bin/sh\n#SBATCH -p gentle -w gpu2 --gpus=1 -e errors\nsrun sh step.sh\n"
    )
    user.write("calm.sh", SAVING)
    user.write("calm.sbatch", "#!/bin/sh\n#SBATCH -p gentle -e calm.err\nsrun sh calm.sh\n")
    plain, dropped = submit("gpu", "--host", "gpu1"), submit("harsh", "--gpus", "0")
    nodes = {plain: 1, submit("gentle", "--nodes", "2"): 2, user.submit("job.sbatch"): 1}
    nodes[calm := user.submit("calm.sbatch")] = 1
    # It has no step, so it hears no warning, and what it ends with is its result.
    asking = "until squeue -hj $SLURM_JOB_ID -O PreemptTime | grep -q '[0-9]'; do sleep 1; done"
    done = submit("gentle", "--gpus", "0", script=f"sleep 2; echo up; {asking}; touch state")
    slow = submit("gentle", "--nodes", "2", "--gpus", "0", script=SAVING_SLOWLY)
    for job, count in (nodes | {dropped: 1, done: 1, slow: 2}).items():
        user.until_output(job, "up\n" if count == 1 else "[node 0] up\n[node 1] up\n")
    # This one is preempted as soon as its step has begun.
    user.write("brief.sh", SAVING.replace("echo up;", f"echo up; touch '{user.folder}/begun';"))
    preempting = "srun -p urgent -N2 --exclusive --gres=gpu:2 true"
    urgent = user.popen(["sh", "-c", f"until [ -e begun ]; do sleep 0.05; done; {preempting}"])
    nodes[stepping := submit("gentle", "--gpus", "0", script="srun sh brief.sh")] = 1
    assert "preempted" in user.until_state(dropped, "cancelled")["reason"]
    assert urgent.wait(120) == 0

    hurry = hurrying(user)

    def have_ended():
        hurry()
        return not {job["state"] for job in user.json("status")} & {"pending", "running"}

    until(have_ended, "the second attempts")
    for job, count in nodes.items():
        status = user.status(job)
        assert status["state"] == "succeeded", status
        for only in [[]] if count == 1 else [["--node", 0], ["--node", 1]]:
            assert user.gpulane("logs", job, *only).stdout.split() == ["up", "saved", "again"]
    assert user.gpulane("logs", slow, "--node", 0).stdout == "up\nsaved\n"
    assert user.until_state(done, "succeeded")["tasks"][0]["attempt"] == 1
    for job in (slow, calm, stepping):
        attempts = user.status(job)["tasks"][0]["attempts"]
        assert [each["state"] for each in attempts] == ["cancelled", "succeeded"]


def test_only_tasks_that_may_have_had_a_step_ask_if_they_were_preempted(user):
    spy = f'#!/bin/sh\necho "$*" >>"{user.folder}/asked"\nPATH=${{PATH#*:}} exec squeue "$@"\n'
    user.write("bin/squeue", spy, 0o755)
    user.env["PATH"] = f"{user.folder}/bin:{user.env['PATH']}"
    script = '[ "$GPULANE_TASK" != 3 ] || srun true'
    user.gpulane("run", "--gpus", "0", "--array", "20", "--pack", "20", "-c", script)
    assert 0 < user.read("asked").count("PreemptTime") < 10


def test_the_accounts_explain_what_slurm_has_forgotten(user):
    user.write("job.yaml", "native: {slurm: [--hold]}\ncommand: 'true'\n")
    jobs = [user.submit("job.yaml"), user.submit("job.yaml", "--array", "3")]
    native(user, "scancel", "--me")
    until(lambda: not native(user, "squeue", "-h", "-t", "all"), "the jobs to age out")
    for job in jobs:
        assert "cancelled in Slurm" in user.until_state(job, "cancelled")["reason"]


def test_a_qos_s_limits_are_explained(user):
    user.bed.admin(f"""
        sacctmgr -i add qos small MaxTRESPerUser=gres/gpu=1 MaxSubmitJobsPerUser=4 MaxWall=5
        sacctmgr -i modify user {user.bed.user} set qos+=small
    """)
    on(user, "--account", "lab", "--qos", "small")
    until(lambda: not user.popen(["sbatch", "--test-only", "-qsmall", "--wrap=:"]).wait(), "it")
    assert "'pack'" in user.gpulane("submit", "--array", "5", "--", "true", code=2).stderr
    workers = ["--pack", "auto", "--array", "9", "--time", "3m"]
    assert "--max-parallel 2" in user.gpulane("submit", *workers, "--", "true", code=2).stderr
    user.gpulane("run", *workers, "--max-parallel", "1", "--", "true")  # within MaxWall
    until(lambda: not native(user, "squeue", "-h"), "the workers to leave")
    job = user.submit("--array", "2", "--time", "5m", "--", "sleep", "600")
    user.until_state(job, "running")
    until(lambda: "reached a limit" in user.gpulane("why", job).stdout, "the second to be held up")
    assert sorted(task["state"] for task in user.status(job)["tasks"]) == ["pending", "running"]


def test_an_account_that_is_not_the_user_s_is_refused_with_advice(user):
    on(user, "--account", "other")
    assert "sshare" in user.gpulane("submit", "--", "true", code=2).stderr
