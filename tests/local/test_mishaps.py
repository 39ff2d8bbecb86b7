import os
import sys

from tests.harness import PROGRAMS, delete_in_use, until


def test_a_job_that_a_task_submits_outlives_that_task(user, gate):
    user.write("inner.sh", gate("inner"))
    outer = user.submit("-c", "gpulane submit --gpus 0 --name inner -- sh inner.sh; sleep 600")
    until(lambda: len(user.json("status")) == 2)
    user.until_output("inner", "at inner")
    user.gpulane("cancel", outer)
    user.write("inner", "")
    user.gpulane("wait", "inner")


def test_a_job_whose_folder_is_deleted_ends(user, gate):
    running = user.submit("--gpus", "4", "--array", "2", "-c", gate("go"))
    waiting = user.submit("--", "true")
    user.until_output(running, "at go")
    delete_in_use(user.home / "jobs")
    user.write("go", "")
    for job in (running, waiting):
        assert "deleted" in user.gpulane("wait", job, code=125).stderr
    assert [task["state"] for task in user.status(running)["tasks"]] == ["succeeded", "lost"]
    assert "Submit it anew" in user.gpulane("retry", waiting, code=2).stderr
    user.gpulane("why", waiting)


def test_a_store_that_is_moved_aside_gets_a_new_queue(user):
    user.gpulane("run", "--", "true")
    (user.home / "jobs.db").rename(user.home / "old.db")
    assert user.gpulane("run", "--", "echo", "afresh").stdout == "afresh\n"


def test_a_queue_with_few_cpus_still_runs_a_job_that_fits_the_machine(user, gate):
    cpus = os.sched_getaffinity(0)
    narrow = user.popen(
        [f"{PROGRAMS}/gpulane", "submit", "-c", gate("go")],
        preexec_fn=lambda: os.sched_setaffinity(0, {min(cpus)}),
    )
    assert narrow.wait() == 0
    user.gpulane("run", "--cpus", str(len(cpus)), "--", "true")


def test_only_the_first_in_line_names_who_holds_its_gpus(user, gate, stored):
    holder = user.submit("--gpus", "4", "-c", gate("go"))
    first, second, third = (user.submit("--gpus", "4", "-c", f"echo {n} >>order") for n in "abc")
    assert f"held by job {holder}" in user.status(first)["reason"]
    assert "behind earlier jobs" in user.status(second)["reason"]
    user.gpulane("cancel", first)
    assert [stored(job)[0].reason_code for job in (first, third)] == ["cancelled", "queued"]
    until(lambda: f"held by job {holder}" in (user.status(second)["reason"] or ""))
    user.write("go", "")
    user.gpulane("wait", second, third)
    assert user.read("order") == "b\nc\n"


def test_a_follower_keeps_its_place_and_waits_for_all_before_it(user, gate):
    before = [user.submit("--gpus", "2", "-c", gate(name)) for name in "ab"]
    follower = user.submit("--gpus", "4", "--after", ",".join(before), "-c", "echo 1 >>order")
    later = user.submit("--gpus", "4", "-c", "echo 2 >>order")
    user.write("a", "")
    until(lambda: user.status(follower)["reason"] == f"it follows job {before[1]}")
    user.write("b", "")
    user.gpulane("wait", follower, later)
    assert user.read("order") == "1\n2\n"


def test_a_leftover_with_no_arguments_to_show_is_ended(user):
    # Its first thread has ended, so it looks as a process does in the middle of an exec.
    user.write(
        "headless.py",
        "import ctypes, threading, time\n"
        "threading.Thread(target=time.sleep, args=[600]).start()\n"
        "ctypes.CDLL(None).pthread_exit(0)\n",
    )
    script = (
        f'"{sys.executable}" headless.py & echo $!; '
        'until [ -z "$(tr -d "\\0" </proc/$!/cmdline)" ]; do sleep 0.02; done'
    )
    pid = user.gpulane("run", "-c", script).stdout.strip()
    until(lambda: not os.path.exists(f"/proc/{pid}"))


def test_each_line_of_a_long_file_of_commands_runs_as_its_own_task(user):
    wanted = [0, 1, 1023, 1024, 1025, 2047, 2048, 2099]
    user.write("lines", "".join(f"echo é {n}\n" for n in range(2100)))
    user.submit("--gpus", "4", "--", "sleep", "600")
    user.submit("--commands", "lines")
    [script] = user.home.glob("jobs/2-*/launch.sh")
    head = script.read_text().partition('_gl_main "$@"\n')[0]
    probe = 'for n do _gl_select "$n"; echo "$_gl_line"; done'
    user.write("probe.sh", head + probe)
    shown = user.popen(["sh", "-c", ". ./probe.sh", script, *wanted]).communicate()[0]
    assert shown.splitlines() == [f"echo é {n}" for n in wanted]
