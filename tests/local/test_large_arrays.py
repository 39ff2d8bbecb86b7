"""Arrays that are large enough for the launcher to start their commands without a subshell."""

import os
import re
import shutil
import signal
import sys

import pytest

from gpulane.schedulers.local import processes
from tests.harness import is_alive, until

MANY = ("--array", "100")
VARYING = "GPULANE_JOB|GPULANE_MARK|.*MASTER_PORT|_gpulane_port|OLDPWD|SHLVL|_"


def in_task(number, script):
    """Flags for a large array on one lane, in which only this task does anything."""
    return *MANY, "--gpus", "4", "-c", f'[ "$GPULANE_TASK" = {number} ] || exit 0; {script}'


def log(user, job, task, stream="out"):
    [path] = user.home.glob(f"jobs/{job}-*/tasks/{task}.1.{stream}")
    return path.read_text()


@pytest.mark.parametrize("shell", ["sh", pytest.param("bash", marks=pytest.mark.long)])
def test_a_task_starts_just_as_one_of_a_small_array_does(user, shell):
    if shell == "bash":  # which the queue picks for a submitter with exported functions
        user.env["BASH_FUNC_sh%%"] = "() { :; }"
    show = "/usr/bin/env; /bin/ls /proc/$$/fd; /bin/cat /proc/$$/cmdline -; umask; "
    show += '/bin/grep -c "locks  *$GPULANE_MARK " /proc/$$/limits; /bin/grep SigI /proc/$$/status'
    flags = ["--gpus", "4", "--env", "ODD=$(a) 'b\" *", "--env", "PATH=/nowhere:/bin"]
    if shell == "sh":
        flags += ["--env", "OWN=of {{task}}"]
    seen = []
    for job, size in enumerate(("4", "100"), 1):
        user.gpulane("run", "--array", size, *flags, "--", "sh", "-c", show, "{{task}} *")
        lines = re.sub(f"(?m)^({VARYING})=.*", r"\1", log(user, job, 3)).splitlines()
        seen.append({*lines} - {"_", "SHLVL"})
    assert seen[0] == seen[1]
    assert {"ODD=$(a) 'b\" *", "GPULANE_TASK=3", "CUDA_VISIBLE_DEVICES=0,1,2,3"} <= seen[1]
    assert "_gl_spawn" in next(user.home.glob("jobs/2-*/launch.sh")).read_text()


def test_each_task_runs_its_own_program_and_never_the_shell_s_built_in(user):
    user.write("echo", '#!/bin/sh\nprintf "mine $1"; exit 7\n')
    (user.folder / "echo").chmod(0o755)
    user.env["PATH"] = f"{user.folder}:{user.env.get('PATH', os.environ['PATH'])}"
    values = ["--sweep", f"n={','.join(map(str, range(25)))}", "--sweep", "p=echo,cd,expr,absent"]
    job = user.submit(*values, "--", "{{p}}", "{{n}}")
    tasks = user.json("wait", job, code=7)["tasks"]
    assert [task["exit_code"] for task in tasks[4:]] == [7, 127, 0, 127] * 24
    assert (log(user, job, 96), log(user, job, 98)) == ("mine 24", "24\n")
    assert log(user, job, 99, "err") == "absent: command not found\n"


@pytest.mark.long
def test_exec_figures_and_cancel_concern_the_task_and_not_its_launcher(user):
    burn = f"{sys.executable} -S -c 'import time\nwhile time.process_time() < 1: pass'"
    stubborn = "trap '' TERM; echo up $PPID $$; exec sleep 600"
    script = f"case $GPULANE_TASK in 3) {burn} ;; 12) {stubborn} ;; esac"
    job = user.submit(*MANY, "--gpus", "4", "--env", "A=b", "-c", script)
    user.until_output(job, "up")
    lane, task = map(int, log(user, job, 12).split()[1:])
    said = user.gpulane("exec", job, "--", "sh", "-c", "echo $GPULANE_TASK $A $PWD").stdout
    assert said == f"12 b {user.folder}\n"
    until(lambda: user.status(job)["tasks"][12]["peak_memory_mib"], "a sample")
    assert user.status(job)["tasks"][12]["cpu_time_s"] < 0.9
    assert user.json("cancel", job)["counts"] == {"succeeded": 12, "cancelled": 88}
    until(lambda: not is_alive(task) and not is_alive(lane))
    assert "12 1 exit 137" in next(user.home.glob("jobs/*/records/*")).read_text()
    assert not list(user.home.glob("jobs/*/running.*"))


def test_leftovers_are_killed_and_the_lane_goes_on(user):
    script = f"setsid env -i {shutil.which('sleep')} 600 & echo $! $GPULANE_MARK"
    pid, mark = map(int, user.gpulane("run", *in_task(50, script)).stdout.split())
    until(lambda: not is_alive(pid))
    assert not processes.marked(mark)


@pytest.mark.long
def test_tasks_fail_with_the_reason_once_their_folder_is_gone(user):
    (user.folder / "brief").mkdir()
    job = user.submit("--workdir", "brief", *in_task(97, 'rmdir "$PWD"'))
    status = user.json("wait", job, code=125)
    assert status["counts"] == {"succeeded": 98, "failed": 2}
    assert "there is no folder" in status["tasks"][99]["reason"]


@pytest.mark.long
def test_a_killed_launcher_or_queue_costs_no_other_task(user, gate):
    script = "echo $GPULANE_TASK >>ran; case $GPULANE_TASK in 30) kill -9 $PPID ;; "
    script += f"60) {gate('go')}; exit 3 ;; esac"
    job = user.submit(*MANY, "--gpus", "4", "-c", script)
    user.until_output(job, "at go")
    os.kill(user.json("queue", "status")["pid"], signal.SIGKILL)
    user.write("go", "")
    status = user.json("wait", job, code=3)
    assert status["counts"] == {"succeeded": 98, "failed": 1, "lost": 1}
    assert user.read("ran").split() == [str(number) for number in range(100)]


@pytest.mark.long
def test_killing_the_queue_amid_short_tasks_repeats_none_and_shares_no_card(user):
    script = 'card=$GPULANE_GPU_UUIDS; mkdir "$card" && echo $GPULANE_TASK >>ran; rmdir "$card"'
    user.write("ran", "")
    job = user.submit("--array", "400", "-c", script)
    for count in (50, 150, 250):
        if not (queue := user.json("queue", "status")["pid"]):  # all have ended meanwhile
            break
        until(lambda count=count: len(user.read("ran").split()) >= count)
        os.kill(queue, signal.SIGKILL)
        until(lambda queue=queue: not is_alive(queue))
        user.status(job)
    user.gpulane("wait", job)
    assert sorted(map(int, user.read("ran").split())) == list(range(400))
