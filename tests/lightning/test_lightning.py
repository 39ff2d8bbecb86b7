"""Real Lightning trains on two devices, from the same command here and on Slurm."""

import sys
from pathlib import Path

import pytest

from testbed.install import cached, call

pytestmark = pytest.mark.pool("slurm")

TRAIN = Path(__file__).with_name("train.py")
TRAINED = ["rank 0 of 2: 3.0", "rank 1 of 2: 3.0"]
SBATCH = """\
#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
srun python train.py 2 1
"""


def _install(folder):
    call([sys.executable, "-m", "venv", folder])
    # Compiling all of PyTorch takes a minute. One training compiles the part that is used.
    pip = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
    call([*pip, "torch==2.13.0", "lightning==2.6.6"])
    call(["env", "-u", "PYTHONDONTWRITEBYTECODE", folder / "bin/python", TRAIN, "1", "1"])


@pytest.fixture(scope="module")
def programs():
    return cached("lightning-2.6.6", _install) / "bin"


@pytest.fixture
def trainer(programs, user):
    """A user who has activated an environment with Lightning."""
    user.env["PATH"] = f"{programs}:{user.env['PATH']}"
    user.write("train.py", TRAIN.read_text())
    user.write("train.sbatch", SBATCH)
    return user


def trained(user, *words):
    printed = user.gpulane("run", *words).stdout.splitlines()
    return sorted(line for line in printed if line.startswith("rank "))


@pytest.mark.parametrize("where", [["--on", "local", "--simulate", "T4:2"], ["--on", "slurm"]])
@pytest.mark.parametrize(
    "what", [["--gpus", "2", "--", "python", "train.py", "2", "1"], ["train.sbatch"]]
)
def test_two_devices_train_together(trainer, where, what):
    assert trained(trainer, *where, *what) == TRAINED


def test_two_trainings_run_side_by_side(trainer):
    where = ["--on", "local", "--simulate", "T4:4", "--gpus", "2", "--array", "2"]
    assert trained(trainer, *where, "--", "python", "train.py", "2", "2") == sorted(TRAINED * 2)
