"""The launcher's list of cancelled tasks."""

import subprocess

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.launch.cancelling import adding
from tests.harness import PATIENCE_S, is_alive

NONE = GpuRequest(count=0)


def cancel(unit, *spans):
    subprocess.run(["sh", "-c", adding(list(spans), 1, unit.folder.path)], check=True)


def test_listed_tasks_never_start_even_in_a_unit_that_is_started_again(node):
    unit = node.unit("echo $GPULANE_TASK", gpus=NONE, array=12, pack=4)
    cancel(unit, (1, 3), (10, 12))
    assert (unit.run(), unit.run()) == (143, 143)
    tasks = [unit.task(index) for index in range(4)]
    assert [task.state for task in tasks] == ["succeeded", "cancelled", "cancelled", "succeeded"]
    assert [task.has_started for task in tasks] == [True, False, False, True]
    assert [unit.output(index) for index in range(4)] == ["0\n", "", "", "3\n"]


@pytest.mark.long
def test_a_running_task_saves_and_is_then_killed_and_not_retried(node):
    deaf = "trap 'echo saved' TERM; echo $$; while :; do sleep 0.1; done"
    script = f"[ $GPULANE_TASK = 1 ] || {{ {deaf}; }}"
    unit = node.unit(script, gpus=NONE, array=2, pack=2, retries=2, time_s=600, grace_s=1)
    process = unit.start()
    pid = int(unit.until_output())
    cancel(unit, (0, 1))
    assert process.wait(PATIENCE_S) == 143
    assert (unit.task(0).state, unit.task(0).attempt) == ("cancelled", 1)
    assert unit.output() == f"{pid}\nsaved\n" and not is_alive(pid)
    assert unit.task(1).state == "succeeded"
