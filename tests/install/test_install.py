"""The package as users get it: built, installed away from the checkout and run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest

from testbed.install import micromamba
from tests.harness import PROGRAMS
from tests.hydra_launcher.sweeping import seen, sweep

REPOSITORY = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv"]
pytestmark = [pytest.mark.testbed, pytest.mark.xdist_group("install")]


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tutorial_command(source):
    """The command that the tutorial gives for installing from a wheel or from git."""
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    [command] = re.findall(rf"(?m)^\| [^|]*{source}[^|]* \| `(pip install .*)` \|$", page)
    return command


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    tracked = run("git", "ls-files", cwd=REPOSITORY / "src").split()
    assert "gpulane/launch/sh/attempt.sh" in tracked
    assert "snakemake_executor_plugin_gpulane/__init__.py" in tracked
    assert set(tracked) <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize(
    ("version", "installer", "source"),
    [
        ("3.10", "pip", "wheel"),
        ("3.10", "uv", "git"),
        ("3.13", "uv", "wheel"),
        ("3.13", "pip", "git"),
    ],
)
def test_a_fresh_install_is_small_and_runs_the_example(
    user, tmp_path, wheel, version, installer, source
):
    programs = tmp_path / "venv/bin"
    python = micromamba(f"python-{version}", f"python={version}") / "bin/python"
    run(python, "-m", "venv", "--without-pip", programs.parent)
    tool = [*UV, "pip", "install", "--python", programs / "python"]
    if installer == "pip":
        tool = [sys.executable, "-m", "pip", "--python", programs / "python", "install"]
    run(*tool, wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}", cwd=tmp_path)
    files = [path for path in programs.parent.glob("lib/python3.??/**/*") if path.is_file()]
    assert 1e6 < sum(path.stat().st_size for path in files) < 25e6

    shutil.copytree(REPOSITORY / "examples/sweep", user.folder, dirs_exist_ok=True)
    env = {name: value for name, value in (os.environ | user.env).items() if value is not None}
    run(programs / "gpulane", "run", "job.yaml", cwd=user.folder, env=env)
    assert len(list(user.folder.glob("gpulane-out/1/*/result.json"))) == 6
    assert "local" in run(programs / "gpulane", "targets", env=env)
    refusal = subprocess.run([programs / "gpulane", "ui"], capture_output=True, text=True, env=env)
    assert "the extra 'web'" in refusal.stderr and refusal.stderr.count("\n") == 1

    # Add the console, in the tutorial's words or else in the refusal's.
    if installer == "pip":
        # After "NAME @", pip 23 takes only a URL that has a host.
        env |= {"WHEEL": str(wheel), "REPOSITORY": f"file://localhost{quote(str(REPOSITORY))}"}
        env |= {"PIP_PYTHON": str(programs / "python"), "PATH": f"{PROGRAMS}:{env['PATH']}"}
        run("bash", "-c", tutorial_command(source), cwd=tmp_path, env=env)
    else:
        run(*tool, *shlex.split(refusal.stderr.partition("pip install")[2]))
    with user.popen([programs / "gpulane", "ui", "--port", "0"]) as console:
        address = console.stdout.readline()
        console.terminate()
        assert "?token=" in address, console.stderr.read()


def test_hydra_finds_the_launcher_in_the_wheel(user, tmp_path, wheel):
    python = tmp_path / "venv/bin/python"
    oldest = micromamba("python-3.10", "python=3.10") / "bin/python"
    run(oldest, "-m", "venv", "--without-pip", python.parents[1])
    run(*UV, "pip", "install", "--python", python, f"{wheel}[hydra]")
    sweep(user, "x=2", python=python, config="  launcher: {on: local}")
    assert seen(user, 0)["width"] == 4
