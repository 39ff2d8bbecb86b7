"""The commands in CONTRIBUTING.md are those that CI runs, or else are run here."""

import os
import re
import subprocess

import pytest

from tests.docs.reader import ROOT

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
COMMANDS = [
    line.partition("#")[0].strip()
    for block in re.findall(r"(?ms)^```\w*\n(.*?)^```", PAGE)
    for line in block.splitlines()
]
OF_CI = [command for command in COMMANDS if command.startswith(("make ", ".ci/"))]
OTHERS = [
    pytest.param(command, marks=[pytest.mark.testbed] if "testbed" in command else [])
    for command in COMMANDS
    if command not in OF_CI
]


def test_the_make_commands_are_what_ci_runs():
    in_ci = re.findall(r"(?m)^make .*", (ROOT / ".ci/run").read_text())
    assert sorted(OF_CI) == sorted([".ci/run", *in_ci])
    assert os.access(ROOT / ".ci/run", os.X_OK)
    makefile = (ROOT / "Makefile").read_text()
    for command in in_ci:
        assert f"\n{command.removeprefix('make ')}: .venv/installed-dev\n" in makefile


@pytest.mark.parametrize("command", OTHERS)
def test_the_other_commands_run(command):
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d passed|NVIDIA A100", done.stdout), done.stdout


def test_the_folders_and_files_that_it_names_exist():
    paths = re.findall(r"`([\w/]+/|tests/[\w/]+\.py)`", PAGE)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
