"""Hydra's sweeps on a real Slurm, from its submit host and over SSH."""

import sys

import pytest

from testbed.install import cached, call
from tests.harness import until
from tests.hydra_launcher.sweeping import folder_of, seen, start, sweep

pytestmark = pytest.mark.pool("slurm")


@pytest.fixture
def hpc(user):
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    user.env["XDG_RUNTIME_DIR"] = None
    return "hydra.launcher.on=hpc"


@pytest.fixture(scope="session")
def packages():
    """Folders with Hydra alone, and with its Optuna sweeper, which needs an old Optuna."""

    def install(folder):
        for name, wanted in ("hydra", []), ("sweeper", ["hydra-optuna-sweeper==1.3.0"]):
            pip = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
            call([*pip, "--target", folder / name, "hydra-core==1.3.8", *wanted])
            # The pool's users can't write here, so compile what they will import.
            used = f"import hydra.core.plugins{', optuna' if wanted else ''}"
            environment = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={folder / name}"]
            call([*environment, sys.executable, "-c", used])

    return cached("hydra-core-1.3.8", install)


def test_runs_get_the_cards_that_they_ask_for(user):
    printed = sweep(user, "do=nothing,die", "hydra.launcher.gpus={model:A100}", code=1)
    assert "#1 : do=die failed" in printed
    first, second = user.status("1")["tasks"]
    assert (first["state"], second["state"], first["host"]) == ("succeeded", "failed", "gpu2")
    run = seen(user, 0)
    assert [run["gpus"]] == first["gpus"] and run["cwd"] == str(user.folder)
    assert "SLURM_JOB_ID" in run["env"]


def test_over_ssh_each_folder_comes_back_as_its_run_ends(packages, user, hpc):
    go = user.bed.scratch / f"go-{user.folder.parent.name}"
    setup = f"hydra.launcher.setup='export PYTHONPATH={packages}/hydra'"
    process = start(user, hpc, setup, "do=stray,raise,wait", f"go={go}")
    until(lambda: process.poll() is not None or list(user.folder.glob("runs/*/0/ended")))
    go.touch()
    printed = "".join(process.communicate())
    assert printed.endswith("\nValueError: the loss is nan\n"), printed
    for number in range(3):
        run = seen(user, number)
        assert run["cwd"].startswith(str(user.bed.pool.remote_home))
        assert run["helper"] == "helped" and run["beside"] and run["original"]
        assert (folder_of(user, number) / ".hydra/config.yaml").exists()
    assert "such as stray.txt" in printed and not (user.folder / "gpulane-out").exists()
    assert user.json("fetch", "1", "stray.txt")["files"] and user.json("clean", "1")


def test_hydra_s_optuna_sweeper_gets_the_values_over_ssh(packages, user, hpc):
    elsewhere = user.folder.parent / "elsewhere"
    printed = sweep(
        user,
        *(hpc, f"hydra.launcher.setup='export PYTHONPATH={packages}/hydra'"),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "x=choice(1,3,4)"),
        *("hydra.sweeper.n_jobs=2", f"hydra.sweep.dir={elsewhere}"),
        env={"PYTHONPATH": f"{packages}/sweeper"},
    )
    assert "Best parameters: {'x': 3}" in printed and "warning" not in printed
    assert sorted(path.parent.name for path in elsewhere.glob("*/ended")) == ["0", "1", "2"]
