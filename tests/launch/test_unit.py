"""The launcher as a scheduler starts it: packs, retries, limits, signals and requeues."""

import os
import signal

import pytest

from gpulane.gpu.card import GpuRequest
from tests.harness import PATIENCE_S, is_alive, until

NONE = GpuRequest(count=0)


def test_a_unit_runs_its_own_tasks_and_ends_with_the_first_failure(node):
    script = 'echo "task $GPULANE_TASK"; exit $((GPULANE_TASK % 3 * 7))'
    unit = node.unit(script, gpus=NONE, array=8, pack=3)
    assert (unit.run(1), unit.run(2)) == (7, 7)
    assert {task: one.exit_code for task, one in unit.attempts(1).items()} == {3: 0, 4: 7, 5: 14}
    assert list(unit.attempts(2)) == [6, 7]
    assert unit.output(5) == "task 5\n"


def test_a_script_is_run_by_the_program_that_it_names(node):
    unit = node.unit('#!/usr/bin/awk -f\nBEGIN { print "it\'s $1"; exit 3 }\n', gpus=NONE)
    assert (unit.run(), unit.output()) == (3, "it's $1\n")


def test_retries_run_out(node):
    unit = node.unit('echo "$GPULANE_ATTEMPT"; exit 3', gpus=NONE, retries=2)
    assert unit.run() == 3
    assert (unit.task().attempt, unit.task().exit_code) == (3, 3)
    assert [unit.output(0, attempt) for attempt in (1, 2, 3, 4)] == ["1\n", "2\n", "3\n", ""]


@pytest.mark.long
def test_the_time_limit_ends_one_task_and_spares_the_next(node):
    script = "[ $GPULANE_TASK = 1 ] || { trap 'echo saved; exit 0' TERM; sleep 600 & wait; }"
    unit = node.unit(script, gpus=NONE, array=2, pack=2, time_s=60, grace_s=58)
    assert unit.run() == 124
    assert (unit.task(0).exit_code, unit.task(1).exit_code) == (124, 0)
    assert unit.output() == "saved\n"


def test_what_a_task_leaves_behind_is_killed(node):
    unit = node.unit("setsid env -i sleep 600 & echo $!", gpus=NONE)
    assert unit.run() == 0
    until(lambda: not is_alive(int(unit.output())), "the stray process to end")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_stopped_unit_records_no_result_and_carries_on_when_requeued(node, send):
    script = (
        'case $GPULANE_TASK.$GPULANE_ATTEMPT in 0.*) exit 5 ;; 1.1) trap "exit 0" TERM; '
        "echo up; while :; do sleep 0.1; done ;; esac; echo done"
    )
    unit = node.unit(script, gpus=NONE, array=3, pack=3)
    process = unit.start()
    unit.until_output(1)
    send(process.pid, signal.SIGTERM)
    assert process.wait(PATIENCE_S) == 143
    stopped = unit.attempts()
    assert stopped[1].was_stopped and stopped[1].exit_code is None and 2 not in stopped

    assert unit.run() == 5  # or a job that follows this one would start
    assert [(one.number, one.exit_code) for one in unit.attempts().values()] == [
        (1, 5),
        (2, 0),
        (1, 0),
    ]
    assert (unit.output(1, 1), unit.output(1, 2)) == ("up\n", "done\n")


def test_a_warning_signal_doesn_t_become_the_exit_code(node):
    unit = node.unit("echo up; until [ -e go ]; do sleep 0.05; done; exit 9", gpus=NONE)
    process = unit.start()
    unit.until_output()
    process.send_signal(signal.SIGUSR1)
    (node.root / "go").touch()
    assert process.wait(PATIENCE_S) == 9


def test_a_task_that_is_killed_alone_has_failed(node):
    unit = node.unit("kill -9 $$", gpus=NONE)
    assert unit.run() == 137
    assert (unit.task().state, unit.task().exit_code) == ("failed", 137)


def test_a_hook_s_problem_fails_every_task_before_its_command(node):
    site = {"hooks": ("before_unit() { gpulane_problem='no scratch disk'; }",)}
    unit = node.unit("echo ran", site, gpus=NONE, array=2, pack=2)
    assert unit.run() == 125
    assert [(unit.task(n).reason, unit.output(n)) for n in (0, 1)] == [("no scratch disk", "")] * 2


def test_a_task_whose_start_can_t_be_recorded_doesn_t_run(node):
    unit = node.unit("touch ran", gpus=NONE)
    os.rmdir(unit.folder.file("records"))
    assert unit.run() != 0
    assert not (node.root / "ran").exists()


@pytest.mark.parametrize("node", ["bash"], indirect=True)
@pytest.mark.long
def test_a_signal_at_the_moment_of_the_command_s_end_holds_nothing_up(node):
    """Bash may then forget the command, and wait for the clock instead."""
    command = ("sh", "-c", "sleep 0.02; kill -s USR1 $PPID")
    unit = node.unit(command, gpus=NONE, array=8, pack=8, time_s=3600)
    unit.run()
    assert all(attempt.exit_code is not None for attempt in unit.attempts().values())
    assert len(unit.attempts()) == 8
