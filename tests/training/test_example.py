"""The PyTorch example resumes where nodes share no files, and ends as an uninterrupted run does.

The tutorial's test takes it through time limits and a preemption on Slurm.
"""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from testbed.install import cached
from tests.lightning.environment import TORCH, pytorch_environment
from tests.targets.kubernetes.conftest import fresh_space

pytestmark = pytest.mark.timeout(900)

EXAMPLE = Path(__file__).parents[2] / "examples/training"
# A minute to start and train. A busy machine may need more allocations, and gets them.
LIMITS = ["--time", "6m", "--grace", "5m", "--resume", "10"]
# Too slow to end until it has been stopped once, and then quick.
TRAINING = (
    "exec python3 -m torch.distributed.run train.py "
    "--pause $(($(cat metrics.jsonl 2>/dev/null | wc -l) < 1))"
)


def steps_resumed_from(log):
    return [int(step) for step in re.findall(r"from step (\d+) on 2 x cpu", log)]


@pytest.fixture(scope="module")
def uninterrupted():
    """The last line of a run under plain torchrun, which has the hash of its weights."""

    def train(folder):
        shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
        argv = [
            pytorch_environment() / "bin/torchrun",
            "--standalone",
            "--nproc-per-node=2",
            "train.py",
        ]
        env = os.environ | {"PYTHONPATH": "src"}
        (folder / "log").write_bytes(subprocess.check_output(argv, cwd=folder, env=env))

    sources = sorted([*EXAMPLE.rglob("*.py"), *EXAMPLE.rglob("*.csv")])
    digest = hashlib.sha256(TORCH.encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    log = cached(f"training-{digest[:12]}", train) / "log"
    last = log.read_text().splitlines()[-1]
    assert re.fullmatch(r"(9\d|100)% right, weights \w{16}", last)
    return last


@pytest.fixture
def researcher(user):
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    return user


def resumes_once(user, uninterrupted, *flags):
    project = ["--input", ".", "--data", "dataset/", "--gpus", "2"]
    job = user.submit(*project, *LIMITS, *flags, "--output", "weights.pt", "-c", TRAINING)
    waiting = user.start("wait", job)
    assert waiting.wait(800) == 0, user.gpulane("logs", job)
    log = user.gpulane("logs", job).stdout
    assert steps_resumed_from(log)[-1] > 0, log
    assert log.splitlines()[-1] == uninterrupted


@pytest.mark.testbed
def test_no_thread_of_gloo_is_left_to_abort_the_exit(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    script = "import os, train; train.main(); os.system(f'cat /proc/{os.getpid()}/task/*/comm')"
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    output = subprocess.check_output(
        [pytorch_environment() / "bin/python", "-c", script, "--steps=2"],
        cwd=tmp_path,
        env=os.environ | alone | {"PYTHONPATH": "src"},
        text=True,
    )
    assert "python" in output.split() and "gloo" not in output


@pytest.mark.pool("htcondor", gpu1="T4,T4")
def test_on_htcondor(uninterrupted, researcher):
    path = f"PATH={pytorch_environment()}/bin:/usr/bin:/bin"
    resumes_once(researcher, uninterrupted, "--env", path, "--env", "PYTHONPATH=src")


@pytest.mark.pool("kubernetes", bare=False)
def test_on_kubernetes(uninterrupted, researcher, bed):
    """The test image has Python 3.11, and gets PyTorch and its libraries from the node."""
    [packages] = pytorch_environment().glob("lib/*/site-packages")
    [libraries] = Path("/usr/lib").glob("*-linux-gnu")
    flags = ["--mount", f"{packages}:/packages:ro", "--mount", f"{libraries}:/libraries:ro"]
    flags += ["--env", "PYTHONPATH=/packages:src", "--env", "LD_LIBRARY_PATH=/libraries"]
    with fresh_space(bed) as space:
        space.name_as_target(researcher)
        resumes_once(
            researcher, uninterrupted, "--on", "k8s", "--image", bed.env["TEST_IMAGE"], *flags
        )
