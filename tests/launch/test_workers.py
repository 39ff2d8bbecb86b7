"""Launchers that claim their tasks."""

import os
import signal
import time

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.launch.record import all_attempts
from tests.harness import PATIENCE_S, until

AGAIN = 85
HOOKS = f"""
before_unit() {{ gpulane_ends_at=${{ENDS_AT-}} gpulane_problem=${{PROBLEM-}}; }}
new_allocation() {{ gpulane_status={AGAIN}; }}
dismiss_units() {{ echo "$@" >>"$gpulane_folder/dismissed"; }}
"""
SITE = {"hooks": (HOOKS,), "requeues": True}
NOTING = "echo $GPULANE_TASK >>ran; "
SECOND_HANGS = NOTING + "[ $GPULANE_TASK.$GPULANE_ATTEMPT != 1.1 ] || { echo up; sleep 600; }"


def workers(node, script, tasks, **keys):
    return node.unit(script, SITE, array=tasks, workers=2, pack=2, gpus=GpuRequest(count=0), **keys)


def ran(node):
    return [int(line) for line in (node.root / "ran").read_text().split()]


def codes(unit, number=0):
    record = all_attempts(unit.folder.read(f"records/1.{number}").decode())
    return {task: [each.as_task().exit_code for each in own] for task, own in record.items()}


def ending_in(seconds):
    return {"ENDS_AT": str(int(time.time()) + seconds)}


def test_workers_side_by_side_run_each_task_once_and_dismiss_the_spare(node):
    unit = workers(node, NOTING + "exit $((GPULANE_TASK == 7))", 20)
    started = [unit.start(number) for number in range(3)]
    assert sorted(process.wait(PATIENCE_S) for process in started) == [0, 0, 1]
    assert sorted(ran(node)) == list(range(20))
    assert codes(unit, 0) | codes(unit, 1) | codes(unit, 2) == {n: [n == 7] for n in range(20)}
    assert unit.folder.read("dismissed").split()[-1] == b"3"


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.long
def test_a_task_stays_with_its_worker_when_that_is_killed(node, stop):
    unit = workers(node, SECOND_HANGS, 4)
    first = unit.start(0)
    unit.until_output(1)
    os.killpg(first.pid, stop)
    first.wait(PATIENCE_S)
    assert ran(node) == [0, 1]
    assert unit.run(1) == 0
    assert ran(node) == [0, 1, 2, 3]
    assert unit.folder.read("dismissed") == b"2 3\n"  # the first may come back for its task

    assert unit.run(0) == 0
    assert ran(node)[4:] == [1]
    assert codes(unit, 0) == {0: [0], 1: [None, 0]}


def test_a_worker_takes_no_task_that_its_time_may_not_hold(node):
    unit = workers(node, NOTING, 3, time_s=3600, resume=1)
    assert unit.run(0, **ending_in(3600)) == AGAIN
    assert ran(node) == [0]
    assert unit.run(1, **ending_in(3700)) == 0
    assert ran(node) == [0, 1, 2]
    assert unit.folder.read("dismissed") == b"0 2\n"
    assert (unit.run(0), ran(node)) == (0, [0, 1, 2])


@pytest.mark.long
@pytest.mark.parametrize(("node", "time_s"), [("dash", None), ("bash", 3600)], indirect=["node"])
def test_a_task_that_the_allocation_cuts_short_gets_one_of_its_own(node, time_s):
    # The clock rings at once for the second task alone.
    clock = "sleep() { [ $gpulane_task = 1 ] && [ $1 -gt 99 ] || command sleep $1; }"
    script = NOTING + "[ $GPULANE_TASK != 1 ] || sleep 600"
    unit = node.unit(
        script,
        SITE | {"hooks": (HOOKS, clock)},
        array=3,
        workers=1,
        pack=2,
        gpus=GpuRequest(count=0),
        time_s=time_s,
    )
    assert unit.run(**ending_in(1000)) == AGAIN
    assert codes(unit) == {0: [0], 1: [124, None]}
    assert unit.run(**ending_in(1000)) == 124
    assert codes(unit) == {0: [0], 1: [124, 124], 2: [0]}


def test_a_retry_with_no_time_of_its_own_moves_once_half_the_allocation_is_gone(node):
    slow = f"date() {{ echo $(($(command date +%s) + 300 * $(cat {node.root}/ran | wc -l))); }}"
    (node.root / "ran").touch()
    site = SITE | {"hooks": (HOOKS, slow)}
    keys = {"array": 2, "workers": 1, "pack": 2, "gpus": GpuRequest(count=0), "retries": 3}
    unit = node.unit(NOTING + "false", site, **keys)
    assert unit.run(**ending_in(1000)) == AGAIN
    assert codes(unit) == {0: [1, 1, None]}


def test_a_node_that_can_run_nothing_fails_one_task_alone(node):
    unit = workers(node, NOTING, 3)
    assert unit.run(0, PROBLEM="no GPU") == 125
    assert (unit.run(1), codes(unit, 0), ran(node)) == (0, {0: [125]}, [1, 2])


def test_a_worker_that_cannot_claim_says_so_and_skips_nothing(node, capfd):
    full = "ln() { echo 'No space left on device' >&2; false; }"
    unit = node.unit(NOTING, SITE | {"hooks": (HOOKS, full)}, array=3, workers=1, pack=2)
    assert unit.run() == 125
    until(lambda: "No space left" in capfd.readouterr().err, "the worker's complaint")
    assert not (node.root / "ran").exists()
