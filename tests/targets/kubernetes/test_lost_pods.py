"""Logs and results outlast Pods that go before any client has looked."""

import pytest

from tests.harness import until

# These mostly wait. The argument gives them a second cluster, which runs beside the first.
pytestmark = pytest.mark.pool("kubernetes", bare=False)

PACK = """echo $GPULANE_TASK.$GPULANE_ATTEMPT | tee out
case $GPULANE_TASK.$GPULANE_ATTEMPT in 0.*) exit 3;; 2.1) sleep 600;; esac"""
COUNT = """echo attempt $GPULANE_ATTEMPT after $(cat state); echo $GPULANE_ATTEMPT >>state
[ $GPULANE_ATTEMPT = 3 ] || sleep 600"""


def test_a_log_and_files_outlast_all_pods_though_no_client_has_looked(user, space):
    job = user.submit("-c", "echo out; echo err >&2; echo best >best.pt; exit 4")
    space.await_jobs("Failed")
    space.kubectl("delete", "pods", "--all")
    logs = user.gpulane("logs", job)
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")
    status = user.status(job)
    assert (status["exit_code"], status["reason"], len(status["tasks"][0]["gpus"])) == (4, None, 1)
    user.gpulane("fetch", job, "--all")
    assert user.read("best.pt") == "best\n"
    user.gpulane("clean")
    until(lambda: not space.names(), "the job's objects to go")


def test_what_goes_with_a_pod_is_foretold_and_then_said(user, space):
    space.name_as_target(user, "--keep-logs", "never")
    plain = user.gpulane("submit", "--", "echo", "unread")
    own = user.gpulane("submit", "--image", "busybox:stable")
    space.name_as_target(user, "--storage-class", "none")
    unclaimed = user.gpulane("submit", "--gpus", "0", "--output", "a", "-c", "echo a | tee a")
    assert "goes with its Pod" in plain.stderr and "goes with its Pod" in own.stderr
    assert "no volume claim" in unclaimed.stderr
    space.await_jobs("Complete")
    space.kubectl("delete", "pods", "--all")
    for job in (done.stdout.strip() for done in (plain, own, unclaimed)):
        assert "its log is gone" in user.gpulane("logs", job).stderr
        assert "its log is gone" in user.status(job)["tasks"][0]["reason"]
    status = user.status(job)
    assert status["state"] == "failed" and "its files were lost" in status["reason"]


def test_a_suspension_and_an_eviction_each_start_an_attempt_in_the_same_folder(user, space):
    job = user.submit("-c", COUNT)
    space.until_printed("attempt 1")
    space.suspend(True)
    until(lambda: not space.get("pods", "-l=job-name"), "the first Pod to go")
    space.suspend(False)
    space.until_printed("attempt 2")
    space.evict("-l=job-name")
    space.await_jobs("Complete")
    user.gpulane("wait", job)
    logs = user.gpulane("logs", job)
    assert logs.stdout == "attempt 1 after\nattempt 2 after 1\nattempt 3 after 1 2\n"
    [task] = user.status(job)["tasks"]
    assert (task["attempt"], task["reason"]) == (3, None)
    user.gpulane("fetch", job, "state")
    assert user.read("state") == "1\n2\n3\n"


def test_without_a_file_pod_a_suspension_overwrites_no_log_and_repeats_no_pack(user, space):
    space.name_as_target(user, "--keep-logs", "never")
    lone = user.submit("-c", "echo up in $HOSTNAME $GPULANE_POD; sleep 600")
    pack = user.submit("--array", "4", "--pack", "4", "-c", PACK)
    user.until_output(lone, "up in")
    user.until_output(pack, "2.1")
    first = user.gpulane("logs", lone).stdout
    space.suspend(True)
    user.until_state(pack, "failed")
    assert "would repeat tasks" in user.status(pack)["tasks"][3]["reason"]
    until(lambda: not space.get("pods"), "the first Pods to go")
    space.suspend(False)
    until(lambda: user.gpulane("logs", lone).stdout.count("up in") == 2, "a second log")
    assert user.gpulane("logs", lone).stdout.startswith(first)
    assert user.status(lone)["tasks"][0]["attempt"] == 2


def test_a_container_that_is_killed_outright_leaves_its_files_and_its_log_so_far(user, space):
    job = user.submit("-c", "echo half >result; echo early; sleep 600")
    until(lambda: space.in_file_pod("grep -r early /files || :"), "a copy of the log")
    space.kill_task()
    space.await_jobs("Failed")
    space.kubectl("delete", "pods", "-l=job-name")
    logs = user.gpulane("logs", job)
    assert logs.stdout == "early\n" and "the end of its log may be missing" in logs.stderr
    reason = user.status(job)["reason"]
    assert "the end of its log" in reason and "never left its Pod" not in reason
    user.gpulane("fetch", job, "--all")
    assert user.read("result") == "half\n"


def test_a_task_that_is_evicted_while_it_hands_in_does_not_run_again(user, space):
    script = """echo $GPULANE_TASK.$GPULANE_ATTEMPT | tee out; [ $GPULANE_TASK = 0 ] || exit 0
    until [ -e /tmp/go ]; do sleep 0.2; done"""
    job = user.submit("--array", "2", "--pack", "2", "--output", "out", "-c", script)
    space.until_printed("0.1")
    listener = space.in_file_pod("pidof nc").strip()
    space.in_file_pod(f"kill -s STOP {listener}")
    space.in_task("touch /tmp/go; until [ -e /gpulane/run/tasks/0.tar ]; do sleep 0.2; done")
    space.in_task("kill 1")  # as the kubelet is about to
    space.evict("-l=job-name")
    space.in_file_pod(f"kill -s CONT {listener}")
    user.gpulane("wait", job)
    assert user.gpulane("logs", job).stdout == "0.1\n1.2\n"
    assert user.read(f"gpulane-out/{job}/0/out") == "0.1\n"


def test_jobs_in_a_row_share_a_file_pod_under_a_quota(user, space):
    hard = {"pods": "3", "persistentvolumeclaims": "1"}
    space.create("v1", "ResourceQuota", "few", spec={"hard": hard})
    space.wait("--for=jsonpath={.status.hard}", "quota/few")
    jobs = [user.submit("--output", f"{n}", "-c", f"echo {n} >{n}") for n in range(4)]
    space.await_jobs("Complete")
    assert len(space.get("pods", "--field-selector=status.phase=Running")) == 1
    user.gpulane("wait", jobs[0])
    user.gpulane("clean", jobs[0])
    for job in jobs[1:]:
        user.gpulane("wait", job)
    assert [user.read(f"{n}") for n in range(4)] == ["0\n", "1\n", "2\n", "3\n"]
    until(lambda: not space.names("pvc") and not space.get("pods", "-l=!job-name"), "them to go")


def test_cancel_and_clean_spare_another_s_job_of_the_same_name(user, space):
    job = user.submit("--gpus", "9", "--force", "--", "true")
    [sent] = space.get("jobs")
    name, main = sent["metadata"]["name"], {"name": "main", "image": "busybox:stable"}
    space.kubectl("delete", "job", name, "--cascade=foreground")
    template = {"spec": {"restartPolicy": "Never", "containers": [main]}}
    space.create("batch/v1", "Job", name, spec={"suspend": True, "template": template})
    space.create("v1", "Secret", name)
    user.gpulane("cancel", job, code=None)
    user.gpulane("clean", job)
    until(lambda: space.names() == [f"job.batch/{name}", f"secret/{name}"], "ours alone to go")


def test_an_evicted_pack_carries_on_after_its_finished_tasks(user, space):
    flags = ["--array", "4", "--pack", "4", "--output", "out", "-c", PACK]
    unseen, followed = user.submit(*flags), user.submit(*flags)
    waiter = user.start("wait", followed)
    space.until_printed("2.1\n", times=2)
    space.evict("-l=job-name")
    space.kubectl("wait", "--for=condition=Failed", "jobs", "--all", "--timeout=120s")
    user.gpulane("wait", unseen, code=3)
    assert waiter.wait(120) == 3
    for job in (unseen, followed):
        assert user.gpulane("logs", job).stdout == "0.1\n1.1\n2.1\n2.2\n3.2\n"
        assert [task["exit_code"] for task in user.status(job)["tasks"]] == [3, 0, 0, 0]
        outputs = [user.read(f"gpulane-out/{job}/{task}/out") for task in range(4)]
        assert outputs == ["0.1\n", "1.1\n", "2.2\n", "3.2\n"]


def test_without_room_for_a_file_pod_an_evicted_pack_fails_rather_than_repeats(user, space):
    space.create("v1", "ResourceQuota", "few", spec={"hard": {"pods": "1"}})
    space.wait("--for=jsonpath={.status.hard}", "quota/few")
    said = user.gpulane("submit", "--time", "1h", "-c", "echo 1 >result", code=2).stderr
    assert "can't be kept, since the quota few limits pods" in said and "--discard" in said
    assert not space.get("jobs")
    # None of these has files that a file Pod would keep.
    main = "{name: a, image: 'busybox:stable', command: [date]}"
    pod = f"{{apiVersion: v1, kind: Pod, metadata: {{name: a}}, spec: {{containers: [{main}]}}}}"
    user.write("pod.yaml", pod)
    for words in (["pod.yaml"], ["--workdir=/tmp", "-c", "date"], ["--discard=.", "-c", "date"]):
        assert "has no file Pod" in user.gpulane("submit", "--dry-run", "--time=1h", *words).stderr
    runner = user.start("run", "--array", "4", "--pack", "4", "-c", PACK)
    assert [runner.stdout.readline() for _ in range(3)] == ["0.1\n", "1.1\n", "2.1\n"]
    space.evict("-l=job-name")
    output, errors = runner.communicate(timeout=120)
    assert (runner.returncode, output) == (3, "") and "the quota few limits pods" in errors
    states = [task["state"] for task in user.status("last")["tasks"]]
    assert states[:3] == ["failed", "succeeded", "failed"] and states[3] in ("failed", "lost")


def test_only_a_short_job_without_files_runs_though_its_file_pod_cannot(user, space):
    space.name_as_target(user, "--helper-image", "No/Such:1")
    said = user.gpulane("submit", "--time", "2d", "-c", "echo 1 >result", code=2).stderr
    assert "No/Such:1" in said and "keep_logs to never" in said and not space.get("jobs")
    done = user.gpulane("run", "--array", "2", "--pack", "2", "--", "echo", "ran")
    assert done.stdout == "ran\nran\n" and "No/Such:1" in done.stderr
