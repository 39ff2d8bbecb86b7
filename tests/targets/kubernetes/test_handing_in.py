"""A task's folder leaves its Pod though the task is killed, or its file Pod is out of reach."""

import json

import pytest

from tests.harness import until

# These mostly wait. The argument gives them a second cluster, which runs beside the first.
pytestmark = pytest.mark.pool("kubernetes", bare=False)

GO = "echo up; until [ -e /tmp/go ]; do sleep 0.2; done"
WAITS = "files wait for the job's file Pod"


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_killed_task_s_checkpoint_comes_back_and_goes_to_its_retry(user, space, is_cut_off):
    user.write("given", "input\n")
    script = """cat state given; echo $GPULANE_ATTEMPT >>state; touch junk more; echo up
    [ $GPULANE_ATTEMPT = 2 ] || sleep 600"""
    runner = user.start("run", "--input=given", "--output=state", "--discard=junk", "-c", script)
    space.until_printed("up")
    if is_cut_off:
        space.cut_off(True)
    space.kill_task()
    errors = runner.communicate(timeout=120)[1]
    assert (runner.returncode, user.read("state")) == (137, "1\n")
    assert "wrote more" in errors and "never left" not in errors
    assert [file["path"] for file in user.json("files", "last")] == ["more", "state"]
    user.gpulane("retry", "last")
    user.gpulane("wait", "last")
    assert user.read("state") == "1\n2\n"


def test_what_is_killed_with_its_image_s_own_folder_is_said_to_be_lost(user, space):
    main = {"name": "main", "workingDir": "/usr/lib"}
    native = {"kubernetes": json.dumps({"spec": {"containers": [main]}})}
    user.write("job.yaml", json.dumps({"command": ": >a; echo up; sleep 600", "native": native}))
    job = user.submit("job.yaml")
    space.until_printed("up")
    space.kill_task()
    user.gpulane("wait", job, code=137)
    assert "never left its Pod" in user.status(job)["reason"]


def test_a_task_that_has_lost_its_file_pod_keeps_its_files_for_a_command(user, space):
    script = f"{GO}; echo 1 >model; echo 2 >more"
    with_claim = user.submit("--output", "model", "-c", script)
    space.name_as_target(user, "--storage-class", "none")
    without = user.submit("--output", "model", "-c", script)
    space.until_printed("up", times=2)
    space.kubectl("delete", "pods", "-l=!job-name")
    space.in_task("touch /tmp/go")
    space.until_printed(WAITS, times=2)
    user.gpulane("wait", with_claim, without)
    for job in (with_claim, without):
        [task] = user.status(job)["tasks"]
        assert (task["attempt"], task["reason"]) == (1, None)
        user.gpulane("fetch", job, "--all", "--to", job)
        assert (user.read(f"{job}/model"), user.read(f"{job}/more")) == ("1\n", "2\n")


@pytest.mark.parametrize("comes_back", [False, True])
def test_what_a_cut_off_attempt_wrote_joins_the_files_of_earlier_ones(user, space, comes_back):
    script = f"echo 1 | tee first >last; {GO}; rm first; echo 2 >last"
    job = user.submit("--output", "last", "-c", script)
    space.until_printed("up")
    space.suspend(True)
    until(lambda: not space.get("pods", "-l=job-name"), "the first Pod to go")
    space.cut_off(True)
    space.suspend(False)
    space.until_printed("up")
    space.in_task("touch /tmp/go")
    if comes_back:
        space.until_printed(WAITS)
        space.cut_off(False)
        space.await_jobs("Complete")
    user.gpulane("wait", job)
    user.gpulane("fetch", job, "--all")
    assert (user.read("first"), user.read("last")) == ("1\n", "2\n")


def test_a_pack_that_is_evicted_while_a_folder_waits_repeats_no_task(user, space):
    script = f"echo $GPULANE_TASK.$GPULANE_ATTEMPT | tee out; [ $GPULANE_TASK = 1 ] || {{ {GO}; }}"
    job = user.submit("--array", "2", "--pack", "2", "--output", "out", "-c", script)
    space.until_printed("up")
    space.cut_off(True)
    space.in_task("touch /tmp/go")
    space.until_printed(WAITS)
    noted = "readlink /files/jobs/*/logs/1.0.next || :"
    until(lambda: user.status(job) and space.in_file_pod(noted) == "1 0\n", "a command to take it")
    space.evict("-l=job-name")
    space.cut_off(False)
    user.gpulane("wait", job)
    assert user.gpulane("logs", job).stdout.count("0.") == 1
    assert user.read(f"gpulane-out/{job}/0/out") == "0.1\n"


def test_a_drain_of_both_pods_loses_no_checkpoint_if_a_command_sees_it(user, space):
    script = (
        "cat state; echo $GPULANE_ATTEMPT >>state; echo up; [ $GPULANE_ATTEMPT = 2 ] || sleep 600"
    )
    job = user.submit("--output", "state", "-c", script)
    user.until_output(job, "up")
    space.kubectl("delete", "pods", "-l=!job-name")
    space.evict("-l=job-name")
    user.gpulane("wait", job)
    assert user.read("state") == "1\n2\n"
