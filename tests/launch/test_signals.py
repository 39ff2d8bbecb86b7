"""A native script gets its scheduler's signals as if no launcher stood between them."""

import os
import signal

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.job.model import AsWritten
from tests.harness import PATIENCE_S, until

NAMES = ["USR1", "USR2", "XCPU", "ALRM", "RTMIN+1", "QUIT", "INT", "HUP", "TERM"]
TRAPS = "".join(f"trap 'echo {name}' {name}\n" for name in NAMES)
LISTEN = f"{TRAPS}ulimit -c 0; echo up; until [ -e done ]; do sleep 0.05 & wait; done 2>/dev/null"


def written(node, command):
    mark = AsWritten(file_name="job")
    return node.unit(command, gpus=GpuRequest(count=0), hand_over=False, as_written=mark)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the launcher", "to all"])
def test_each_signal_arrives_once(node, send):
    unit = written(node, LISTEN)
    launcher = unit.start()
    unit.until_output()
    witness = until(lambda: idle_children(launcher.pid), "the witness")
    for name in NAMES:
        number = signal.SIGRTMIN + 1 if "+" in name else signal.Signals[f"SIG{name}"]
        send(launcher.pid, number)
        until(lambda name=name: name in unit.output().split(), name)
        if send is os.killpg:  # which ends the witness, and the launcher starts another
            witness = until(lambda old=witness: idle_children(launcher.pid) - old, "a new witness")
    (node.root / "done").touch()
    launcher.wait(PATIENCE_S)
    assert unit.output().split() == ["up", *NAMES]


def idle_children(pid):
    """The launcher's children that are a long sleep."""
    with open(f"/proc/{pid}/task/{pid}/children") as listed:
        return set(filter(is_long_sleep, listed.read().split()))


def is_long_sleep(pid):
    try:
        with open(f"/proc/{pid}/cmdline") as words:
            return words.read().split("\0")[:2] == ["sleep", "1000000000"]
    except OSError:
        return False


def test_the_processes_that_a_stopped_script_leaves_are_told_too(node):
    unit = written(node, """sh -c 'trap "echo saved; exit" TERM; echo up; sleep 600 & wait'; :""")
    launcher = unit.start()
    unit.until_output()
    launcher.terminate()
    assert launcher.wait(PATIENCE_S) == 143
    assert unit.output() == "up\nsaved\n" and unit.attempts()[0].was_stopped
