"""A task goes from Pod to Pod with its folder and its counts, with no client running."""

import json
import re

import pytest

from tests.harness import until

# These mostly wait for the Job's controller, which pauses 10 s before a unit's second Pod, 20 s
# before its third, and so on. The argument gives them a second cluster, beside the first.
pytestmark = pytest.mark.pool("kubernetes", bare=False)

SAVES = """trap 'echo $GPULANE_TASK.$GPULANE_ATTEMPT >>state; exit 0' USR1
echo $GPULANE_TASK.$GPULANE_ATTEMPT after $(cat state 2>/dev/null)
"""
LIMIT = ["--gpus", "0", "--time", "38s", "--grace", "30s", "--signal", "USR1"]


def attempts(user, job):
    tasks = user.status(job)["tasks"]
    return [[(a["attempt"], a["state"], a["exit_code"]) for a in t["attempts"]] for t in tasks]


def write_manifest(user):
    """A Job with a deadline, in an image without a shell, which ends once it finds its file."""
    program = "import os, time\nif not os.path.exists('a'): open('a', 'w').close(); time.sleep(600)"
    main = {"name": "a", "image": "localhost/shell-less:1", "command": ["python3", "-Sc", program]}
    spec = {"activeDeadlineSeconds": 6, "template": {"spec": {"containers": [main]}}}
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": spec}
    return user.write("job.json", json.dumps(manifest))


def test_time_limits_crashes_and_kills_are_counted_apart_from_pod_to_pod(user, space):
    """The jobs run side by side, so that their pauses overlap."""
    counts = ["--resume", "1", "--retries", "1", "--output", "state"]
    script = "echo $GPULANE_ATTEMPT >>state; echo up $(cat state); sleep 600"
    killed = user.submit("--gpus", "0", "--time", "1h", *counts, "-c", script)
    selector = f"job-name={space.get('jobs')[0]['metadata']['name']}"
    space.until_printed("up 1")
    space.kill_task(selector)
    # 75 is the code by which the sidecar asks for a new Pod.
    script = (
        "case $GPULANE_TASK.$GPULANE_ATTEMPT in 0.* | 1.1) exit 75;; 1.2) sleep 600 & wait; esac"
    )
    script = f"{SAVES}{script}; echo end >>state"
    pack = user.submit(*LIMIT, *counts, "--array", "3", "--pack", "3", "-c", script)
    endless = user.submit(*LIMIT, *counts, "-c", f"{SAVES}sleep 600 & wait")
    written = user.submit("--resume", "1", write_manifest(user))
    space.until_printed("up 1 2")
    space.kill_task(selector)
    ends = "jobs", "-o=jsonpath={.items[*].status.conditions[*].type}"
    until(lambda: len(re.findall(r"\b(Complete|Failed)\b", space.kubectl("get", *ends))) == 4)
    assert len(space.get("pods", "-l=job-name")) == 4 * 2

    assert attempts(user, killed) == [[(1, "failed", 137), (2, "failed", 137)]]
    assert attempts(user, written) == [[(1, "failed", 124), (2, "succeeded", 0)]]
    assert attempts(user, endless) == [[(1, "failed", 124), (2, "failed", 124)]]
    assert user.status(endless)["reason"] == "it reached its time limit in all 2 allocations"
    assert attempts(user, pack) == [
        [(1, "failed", 75), (2, "failed", 75)],
        [(1, "failed", 75), (2, "failed", 124), (3, "succeeded", 0)],
        [(1, "succeeded", 0)],
    ]
    logs = ["0.1 after", "0.2 after", "1.1 after", "1.2 after", "1.3 after 1.2", "2.1 after"]
    printed = user.gpulane("logs", pack)
    assert (printed.stdout.splitlines(), printed.stderr) == (logs, "")
    for job, state in ((killed, "1\n2\n"), (endless, "0.1\n0.2\n")):
        user.gpulane("fetch", job, "--to", job)
        assert user.read(f"{job}/state") == state


def test_between_pods_a_task_is_pending_and_has_its_files_and_can_be_cancelled(user, space):
    job = user.submit(*LIMIT, "--resume", "5", "-c", f"{SAVES}sleep 600 & wait")
    space.until_printed("0.1 after")
    space.create("v1", "ResourceQuota", "none", spec={"hard": {"pods": "1"}})  # so none follows
    until(lambda: space.get("pods", "--field-selector=status.phase=Failed"), "the Pod to end")
    [task] = user.status(job)["tasks"]
    assert (task["state"], task["attempt"], task["host"]) == ("pending", 2, None)
    assert task["reason"].startswith("it reached its time limit, and waits")
    assert [file["path"] for file in user.json("files", job)] == ["state"]
    user.gpulane("fetch", job, "state", "--to", "early")
    user.gpulane("cancel", job)
    user.until_state(job, "cancelled")
    assert attempts(user, job) == [[(1, "failed", 124)]]
    user.gpulane("fetch", job, "state", "--to", "late")
    assert user.read("early/state") == user.read("late/state") == "0.1\n"


def test_resume_is_refused_where_no_folder_would_last(user, space):
    def refusal(*words):
        flags = ["--dry-run", "--time", "1h", "--grace", "1m"]
        return user.gpulane("submit", *flags, *words, code=None).stderr

    own = ["--image", "busybox:stable"]
    assert "'resume' while the image runs its own command" in refusal("--resume", "1", *own)
    assert "'signal' while the image runs its own command" in refusal("--signal", "USR1", *own)
    assert "'resume': the job runs in place" in refusal(
        "--resume=1", "--workdir=/srv", "--", "true"
    )
    space.name_as_target(user, "--keep-logs", "never")
    said = refusal("--resume", "1", "--", "true")
    assert "'resume' without a file Pod" in said and "keep_logs is auto" in said
