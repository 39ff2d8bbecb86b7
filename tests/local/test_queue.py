import os
import signal

import pytest

from tests.harness import User, is_alive, until

DEVICES = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
# A child, one in a session of its own with no parent and no environment, and a deaf one.
SCATTER = """
sleep 600 & echo $! >>pids
(env -i setsid sleep 600 & echo $! >>pids)
(trap '' TERM; exec sleep 600) & echo $! >>pids
echo scattered
"""


def test_the_smallest_card_that_fits_is_taken(user):
    user.env["GPULANE_SIMULATE"] = "A100-80GB,T4,A10"
    assert user.gpulane("run", *DEVICES).stdout == "1\n"
    assert user.gpulane("run", "--gpu-memory", "24GB", *DEVICES).stdout == "2\n"
    assert user.gpulane("run", "--gpus", "2", *DEVICES).stdout == "1,2\n"


def test_an_inherited_cuda_visible_devices_is_kept_to(user):
    user.env["CUDA_VISIBLE_DEVICES"] = "1,3"
    assert user.gpulane("run", "--gpus", "2", *DEVICES).stdout == "1,3\n"
    assert "'1,3'" in user.gpulane("submit", "--gpus", "3", *DEVICES, code=2).stderr


@pytest.mark.long
def test_a_small_job_fills_a_gap_but_does_not_starve_a_large_one(user, gate):
    first = user.submit("-c", gate("first"))
    large = user.submit("--gpus", "4", "-c", gate("large"))
    filler = user.submit("-c", gate("filler"))
    user.until_state(filler, "running")
    user.write("first", "")
    user.gpulane("wait", first)

    late = user.submit("--", "true")
    assert f"kept for job {large}" in user.status(late)["reason"]
    user.write("filler", "")
    user.until_state(large, "running")
    assert user.status(late)["state"] == "pending"
    user.write("large", "")
    user.gpulane("wait", late)


@pytest.mark.parametrize("resource", ["CPUs", "memory"])
def test_cpus_and_memory_are_accounted_for(user, gate, resource):
    [host] = user.json("gpus")["hosts"]
    whole = (
        ["--cpus", host["cpus"]] if resource == "CPUs" else ["--memory", f"{host['memory_mib']}MB"]
    )
    user.submit(*whole, "-c", gate("done"))
    second = user.submit(*whole, "--", "true")
    assert resource in user.status(second)["reason"]
    user.write("done", "")
    user.gpulane("wait", second)
    assert resource in user.gpulane("submit", whole[0], f"9{whole[1]}", "-c", ":", code=2).stderr


def test_cancel_ends_the_whole_tree(user):
    job = user.submit("-c", SCATTER + "sleep 600")
    user.until_output(job, "scattered")
    pids = user.read("pids").split()
    assert [is_alive(pid) for pid in pids] == [True] * 3
    assert user.json("cancel", job)["state"] == "cancelled"
    assert not any(map(is_alive, pids))


def test_what_a_task_leaves_behind_is_ended(user):
    user.gpulane("run", "-c", SCATTER)
    until(lambda: not any(map(is_alive, user.read("pids").split())), "the leftovers to end")


def test_cancelling_a_million_pending_tasks(user, gate):
    job = user.submit("--array", "1000000", "-c", gate("never"))
    assert user.json("cancel", job)["counts"] == {"cancelled": 1_000_000}


def test_a_closed_terminal_does_not_cancel(user, gate):
    runner = user.start("run", "-c", gate("go") + "; exit 9", start_new_session=True)
    assert runner.stdout.readline() == "at go\n"
    os.killpg(runner.pid, signal.SIGHUP)
    runner.wait()
    user.write("go", "")
    user.gpulane("wait", "last", code=9)


def test_a_program_under_a_shell_has_its_grace_to_save(user):
    user.write("train.sh", "trap 'sleep 1; echo saved >checkpoint; exit' TERM; sleep 600 & wait")
    flags = ["--time", "60s", "--grace", "57s", "--output", "checkpoint"]
    user.gpulane("run", *flags, "-c", "sh train.sh; echo unreached", code=124)
    assert user.read("checkpoint") == "saved\n"


def test_a_retry_finds_its_checkpoint(user):
    script = "[ -e checkpoint ] && echo resumed >result || { touch checkpoint; exit 1; }"
    user.gpulane("run", "--retries", "1", "--output", "result", "-c", script)
    assert user.read("result") == "resumed\n"


def test_every_attempt_is_kept_across_retries_and_rounds(user, stored):
    job = user.submit("--array", "20", "--retries", "1", "-c", "exit $((3 - GPULANE_ATTEMPT))")
    user.gpulane("wait", job, code=1)
    submitted = stored(job)[0].submitted
    user.gpulane("retry", job)
    user.gpulane("wait", job)
    job, tasks = stored(job)
    assert job.submitted == submitted and len(tasks) == 20
    for task in tasks:
        assert [(a.attempt, a.exit_code) for a in task.attempts] == [(1, 2), (2, 1), (3, 0)]
        assert all(attempt.host and len(attempt.gpus) == 1 for attempt in task.attempts)
        times = [time for attempt in task.attempts for time in (attempt.started, attempt.ended)]
        assert times == sorted(times)


def test_each_job_has_its_own_submitter_s_environment_and_umask(user):
    user.gpulane("run", "--", "true", env={"WHO": "first"})
    env = {"WHO": "second", "BASH_FUNC_greet%%": '() { echo "hello $WHO"; }'}
    assert (
        user.gpulane("run", "-c", "greet; umask", env=env, umask=0o027).stdout
        == "hello second\n0027\n"
    )


def test_a_list_command_is_never_a_shell_builtin(user):
    assert user.gpulane("run", "--", "echo", r"a\nb").stdout == "a\\nb\n"
    assert "nonesuch: command not found" in user.gpulane("run", "--", "nonesuch", code=127).stderr
    assert "not found" in user.gpulane("why", "last").stdout


def test_a_failing_setup_stops_the_task(user):
    assert (
        user.gpulane("run", "--setup", "(exit 4)\ntrue", "--", "echo", "ran", code=4).stdout == ""
    )


def test_a_command_may_name_its_interpreter(user):
    assert user.gpulane("run", "-c", "#!/usr/bin/env python3\nprint(6 * 7)").stdout == "42\n"


def test_binary_and_large_output_arrives_unchanged(user):
    data = os.urandom(3 << 20)
    user.write("data", data)
    assert user.gpulane("run", "--", "cat", "data", text=False).stdout == data


@pytest.mark.parametrize("flags", [["--dry-run"], ["--on=nowhere"], ["--help"]])
def test_only_a_job_for_this_machine_starts_the_queue(user, flags):
    user.gpulane("status")
    user.gpulane("submit", *flags, "--", "true", code=None)
    assert not (user.home / "queue").exists()


@pytest.mark.long
def test_the_queue_exits_when_idle(user):
    assert user.json("queue", "status") == {"pid": None}
    user.gpulane("run", "--", "true")
    pid = user.json("queue", "status")["pid"]
    until(lambda: not is_alive(pid), "the queue to exit")
    user.gpulane("run", "--", "true")


def test_two_queues_take_turns_on_one_card(user, gate, tmp_path):
    (tmp_path / "other").mkdir()
    with User(tmp_path / "other") as other:
        user.env["GPULANE_SIMULATE"] = "T4"
        other.env |= {name: user.env[name] for name in ("GPULANE_SIMULATE", "GPULANE_LOCK_DIR")}
        order = f'echo "$who" >>"{user.folder}/order"'
        sweep = user.submit("--array", "3", "--env", "who=sweep", "-c", f"{gate('go')}; {order}")
        user.until_state(sweep, "running")
        single = other.submit("--env", "who=single", "-c", order)
        assert "another gpulane queue" in other.status(single)["reason"]
        assert other.json("gpus")["hosts"][0]["gpus"][0]["state"] == "busy"
        user.write("go", "")
        other.gpulane("wait", single)
        user.gpulane("wait", sweep)
    assert user.read("order").split() == ["sweep", "single", "sweep", "sweep"]


def test_cancelling_a_shell_s_job_ends_the_shell(user):
    shell = user.start("shell", "-c", "echo in; sleep 600")
    assert shell.stdout.readline() == "in\n"
    user.gpulane("cancel", "last", code=None)
    assert shell.wait(60) == 128 + signal.SIGTERM


def test_a_killed_shell_gives_its_gpus_back(user):
    shell = user.start("shell", "--gpus", "4", "-c", "echo $$; exec sleep 600")
    pid = shell.stdout.readline().strip()
    shell.kill()
    user.gpulane("run", "--gpus", "4", "--", "true")
    assert not is_alive(pid)


def test_refusing_a_job_without_gpus_doesnt_say_that_the_machine_has_none(user):
    said = user.gpulane("submit", "--gpus", "0", "--memory", "900TB", "--", "true", code=2).stderr
    assert "GiB of memory" in said and "GPUs" not in said
