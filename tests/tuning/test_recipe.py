"""The example that tunes with Optuna, on simulated GPUs."""

import re
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/tuning"
# The first trial ends only once all the others have begun, which a loop of batches never allows.
UNEVEN = """
import os, signal, time, gpulane, optuna
from tune import optimize

def train(number):
    open(f"began-{number}", "w").write(os.environ["GPULANE_GPU_UUIDS"])
    while number == 0 and not os.path.exists("began-5"):
        time.sleep(0.02)
    if number == 1:
        raise MemoryError
    if number == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return float("nan") if number == 3 else number

study = optuna.create_study()
with gpulane.Executor(max_workers=2) as executor:
    optimize(study, executor, train, lambda trial: {"number": trial.number}, trials=6, workers=2)
print("ended", *(f"{trial.state.name}:{trial.value}" for trial in study.trials))
"""
pytestmark = pytest.mark.long


def python(user, *words):
    process = user.popen([sys.executable, *words], env={"PYTHONPATH": str(EXAMPLE)})
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    return output


def test_the_example_finds_a_low_loss(user):
    output = python(user, EXAMPLE / "tune.py", "--workers", "2", "--trials", "40")
    assert float(re.search(r"best: (\S+) with .*'lr'", output)[1]) < 1


def test_no_gpu_waits_for_a_slow_trial_and_no_failure_ends_the_study(user):
    states = python(user, "-c", UNEVEN).splitlines()[-1].split()[1:]
    assert states == ["COMPLETE:0.0", *["FAIL:None"] * 3, "COMPLETE:4.0", "COMPLETE:5.0"]
    assert user.read("began-0") not in [user.read(f"began-{number}") for number in range(1, 6)]
