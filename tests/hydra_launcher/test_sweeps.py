"""Real Hydra apps under `hydra/launcher=gpulane`, on simulated GPUs."""

import json
import os
import re
import shlex
import signal
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.client.describing import describe
from gpulane.job.keys import KEYS, TASK_KEYS
from gpulane.job.model import variable_of
from hydra_plugins.gpulane_launcher._values import rows_of
from tests.harness import until
from tests.hydra_launcher.sweeping import folder_of, seen, start, sweep

NAMES = st.sampled_from(["PATH", "LANG", "task", "_", "gpulane_x", "a.b", "a_b", "0", "é", "l.0"])
OVERRIDES = st.builds(
    "{}{}={}".format,
    st.sampled_from(["", "+", "++", "~"]),
    NAMES | st.text("ab_.-/@bash", min_size=1, max_size=4),
    st.text(st.characters(exclude_characters="\0"), max_size=5),
)


def test_each_run_is_as_under_hydra_s_own_launcher(user):
    config = "  launcher: {on: desk, gpus: 2, memory: 1GB}\n"
    user.gpulane("targets", "add", "desk", "--scheduler", "local")
    printed = sweep(user, "x=1,2", "hydra.job.chdir=true", config=config)
    assert "on desk, with simulated GPUs" in printed and printed.count("doing nothing") == 2
    status = user.status("train")
    assert (status["target"], status["counts"]) == ("desk", {"succeeded": 2})
    for number, task in enumerate(status["tasks"]):
        run, folder = seen(user, number), folder_of(user, number)
        assert (run["num"], run["id"], run["cwd"]) == (number, f"1_{number}", str(folder))
        assert run["gpus"].split(",") == task["gpus"] and len(task["gpus"]) == 2
        assert (run["width"], run["env"]["MINE"]) == (2 * number + 2, f"run-{number}")
        assert run["helper"] == "helped" and run["beside"] and run["original"]
        assert run["models"] == ["wide"]
        assert run["argv"] == [f"x={number + 1}", "hydra.job.chdir=true", "hydra.mode=RUN"]
        assert (folder / ".hydra/overrides.yaml").read_text() == f"- x={number + 1}\n"
        assert "doing nothing" in (folder / "train.log").read_text()
        assert (folder / "ended").read_text() == "COMPLETED"
    command = re.search("returned: gpulane (.*)", printed)[1]
    rows = user.json(*shlex.split(command), "--sort", "value")
    assert [(row["params"], row["metrics"]) for row in rows] == [
        ({"x": "2"}, {"value": 1}),
        ({"x": "1"}, {"value": 4}),
    ]
    assert seen(user, 0)["pid"] != seen(user, 1)["pid"]


def test_an_app_that_uses_another_launcher_loads_nothing_of_gpulane(user):
    app = (
        "import hydra, sys\n"
        "@hydra.main(version_base=None)\n"
        "def main(cfg): print(*(m for m in sys.modules if 'gpulane' in m or 'cloudp' in m))\n"
        "main()"
    )
    process = user.popen([sys.executable, "-Werror", user.write("app.py", app)])
    assert process.communicate() == ("hydra_plugins.gpulane_launcher\n", "")


@settings(max_examples=60)
@given(st.lists(st.lists(OVERRIDES, max_size=5), min_size=1, max_size=3))
def test_any_overrides_make_a_sweep_that_sets_no_variable_of_the_system(runs):
    rows = rows_of(runs)
    if rows[0]:
        job = describe(None, {"sweep": rows}).job
        assert job.tasks == len(runs)
        assert not {*map(variable_of, job.variables)} & {*os.environ, "task", "LANG"}


def test_overrides_are_shown_under_their_own_names():
    overrides = ["+optim.lr=1e-3", "db@backup=my", "~tags", "LANG=de", "a_b=[1,2]", "a.b='x=y'"]
    shown = {"optim.lr": "1e-3", "db@backup": "my", "tags": "~", "cfg.LANG": "de"}
    assert rows_of([overrides]) == [shown | {"a_b": "[1,2]", "cfg.a.b": "'x=y'"}]


def test_advice_names_overrides():
    from hydra_plugins.gpulane_launcher._batch import in_hydra_s_terms

    assert in_hydra_s_terms("add --simulate T4:2, --gpus 0 or --force. Raise --time.") == (
        "set GPULANE_SIMULATE=T4:2, hydra.launcher.gpus=0 or +hydra.launcher.force=true. "
        "Raise hydra.launcher.time."
    )


def test_the_config_has_every_key_that_a_sweep_leaves_free():
    from hydra_plugins.gpulane_launcher import _GPU_KEYS, _KEYS

    free = KEYS.keys() - {*TASK_KEYS, "command", "workdir", "ports"}
    assert {*_KEYS, *(f"gpus.{part}" for part in _GPU_KEYS)} == {"on", *free}


@pytest.mark.long
def test_a_run_that_fails_stops_no_other_and_is_reported(user):
    does = "do=raise,die,own_error,exit,raise_then_die,lock,spawn"
    printed = sweep(user, does, "x=7", "hydra.launcher.retries=1", code=1)
    tasks = user.status("1")["tasks"]
    assert [task["exit_code"] for task in tasks] == [1, 137, 1, 7, 137, 0, 0]
    for report in (
        "#0 : do=raise x=7 failed: ValueError: the loss is nan",
        "#1 : do=die x=7 failed: its exit code was 137",
        "#2 : do=own_error x=7 failed: OwnError: 1 and 2",
        "#3 : do=exit x=7 failed: it called sys.exit(7)",
        "#4 : do=raise_then_die x=7 failed: its exit code was 137",
        "#5 : do=lock x=7 returned what can't be pickled",
        "the child says 14",
    ):
        assert report in printed
    last = printed[printed.index("Error executing job") :]
    assert 'train.py", line' in last and 'raise ValueError("the loss is nan")' in last
    assert last.endswith("\nValueError: the loss is nan\n")
    assert (folder_of(user, 0) / "ended").read_text() == "FAILED"
    assert "the loss is nan" in user.gpulane("why", "1").stdout


@pytest.mark.long
def test_nothing_is_unpickled_from_a_folder_that_took_the_batch_s_place(user):
    process = start(user, "do=wait")
    until(lambda: list(user.folder.glob("runs/*/0/seen.json")))
    (folder,) = user.folder.glob("runs/*/.gpulane/*")
    folder.rename(user.folder / "moved")
    folder.mkdir()
    user.write("go", "")
    assert "#0 : do=wait failed" in "".join(process.communicate())
    assert (folder / "0.pickle").exists()


@pytest.mark.long
def test_ctrl_c_cancels_the_runs(user):
    process = start(user, "do=wait", "x=1,2", "hydra.launcher.max_parallel=1")
    until(lambda: list(user.folder.glob("runs/*/0/seen.json")))
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT
    assert user.status("1")["counts"] == {"cancelled": 2}


@pytest.mark.long
def test_the_runs_outlive_their_client_and_keep_the_script_and_config_of_their_day(user):
    process = start(user, "do=wait", "x=1,2", "hydra.launcher.max_parallel=1")
    until(lambda: list(user.folder.glob("runs/*/0/seen.json")))
    process.kill()
    user.write("train.py", "broken(")
    user.write("conf/config.yaml", "broken: [")
    user.write("go", "")
    user.gpulane("wait", "1")
    first = seen(user, 1)
    assert first["width"] == 4

    user.gpulane("rerun", "1")
    user.gpulane("wait", "2")
    again = json.loads(next(user.folder.glob("runs/*/rerun-2/1/seen.json")).read_text())
    assert (seen(user, 1), again["id"]) == (first, "2_1")


@pytest.mark.long
def test_with_inputs_a_run_works_in_a_snapshot_and_writes_to_the_sweep_s_folder(user):
    printed = sweep(user, "do=stray", "hydra.launcher.inputs=.", "hydra.launcher.gpus.model=A100")
    run = seen(user, 0)
    assert run["cwd"].startswith(str(user.home)) and run["beside"] and run["original"]
    assert "such as stray.txt. To bring it: gpulane fetch 1 --all" in printed
    assert (
        "seen.json"
        not in user.gpulane("--json", "run", "--dry-run", "--input", ".", "--", "true").stdout
    )


@pytest.mark.long
def test_a_node_with_other_versions_says_which(user):
    user.write("old/omegaconf.py", "__version__ = '2.0.6'")
    printed = sweep(user, "hydra.launcher.setup='export PYTHONPATH=old'", code=1)
    assert re.search(r"started with Python 3.*hydra 1\.3.* has .*omegaconf 2\.0\.\n", printed)
    assert "Traceback" not in printed


@pytest.mark.long
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.launcher.time=5", "hydra.launcher.time: '5' has no unit"),
        ("+hydra.launcher.mem=5GB", "Did you mean 'memory'?"),
        ("+hydra.launcher.array=5", "hydra.launcher.array: the sweep itself sets 'array'"),
        ("+hydra.job.env_set.CUDA_VISIBLE_DEVICES=0", "gpulane sets CUDA_VISIBLE_DEVICES"),
    ],
)
def test_bad_settings_are_refused_without_a_traceback(user, override, message):
    printed = sweep(user, override, code=1)
    assert message in printed and "Traceback" not in printed
    assert not list(user.folder.glob("runs/*/.gpulane/*"))
