"""Placeholders in running tasks, and where each task's values are shown."""

import json
import os
import subprocess

import pytest

import gpulane
from gpulane.job.params_text import params_text
from gpulane.store import params
from tests.harness import delete_in_use

HOSTILE = "a  'b' \"c\" $(touch ran) `touch ran` \\ * é\n{{task}}"
SHOWING = {
    "sweep": {"optimizer.lr": ["1e-3", HOSTILE], "+batch-size": "010"},
    "env": {"RUN": "{{task}}/{{optimizer.lr}}/$HOME/{{.Id}}"},
    "setup": "early={{+batch-size}}; batch_size=changed",
    "command": "printf '%s|' \"$RUN\" '{{optimizer.lr}}' \"$optimizer_lr\" $early x{{+batch-size}}",
}


def shown(task, value):
    return f"{task}/{value}/$HOME/{{{{.Id}}}}|{value}|{value}|010|x010|"


def outputs_of(client, **keys):
    job = client.wait(client.submit(**keys))
    logs = [b"" for _ in job.tasks]
    for chunk in client.logs(job.id):
        logs[chunk.task] += chunk.data
    assert job.state == "succeeded", logs
    return [log.decode().removesuffix("\n") for log in logs]


def test_placeholders_expand_in_env_setup_and_shell_text(client, user):
    assert outputs_of(client, **SHOWING) == [shown(0, "1e-3"), shown(1, HOSTILE)]
    rows = [{"a.b": HOSTILE, "task": "cola"}]
    listed = {"setup": "a_b=changed", "command": ["printf", "%s|", "{{a.b}}", "{{task}}"]}
    assert outputs_of(client, sweep=rows, **listed) == [f"{HOSTILE}|cola|"]
    lines = ["echo '{{task}}'", "x=a; echo $x{{task}}", "echo {{task}}>&1"]
    assert outputs_of(client, commands=lines) == ["0", "a1", "2"]
    script = "#!/usr/bin/awk -f\nBEGIN {{print {{n}} * 2}}"
    assert outputs_of(client, sweep={"n": 4}, command=script) == ["8"]
    assert not (user.folder / "ran").exists()


def test_many_whole_numbers_are_computed_and_not_listed(client):
    keys = {"sweep": {"n": range(99, -9999, -3), "m": [1, 2]}, "command": "echo {{n}}"}
    launcher = client.dry_run(**keys)
    [line] = [x for x in launcher.files["launch.sh"].split("\n") if "_gl_sweep_n=" in x]
    script = f"gpulane_task=101; {line}; echo $_gl_sweep_n"
    assert subprocess.check_output(["sh", "-c", script]) == b"-51\n"


@pytest.mark.long
def test_a_native_script_keeps_its_braces_and_a_flag_beside_it_expands(client, user):
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -J x\necho '{{lr}} {{task}}' $lr $RUN\n")
    assert "a job file replaces" in gpulane.convert("job.sbatch", "gpulane").warnings[-1]
    keys = {"file": "job.sbatch", "sweep": {"lr": 1}, "env": {"RUN": "r{{lr}}"}}
    assert outputs_of(client, **keys) == ["{{lr}} {{task}} 1 r1"]
    assert any(
        'stays as it is in a scheduler\'s own file: write "$lr"' in n for n in client.notices
    )


@pytest.mark.long
def test_a_targets_default_expands_for_a_native_script_too(client, user):
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -J x\necho $RUN\n")
    client.add_target("mine", "local", defaults={"env": {"RUN": "r{{task}}"}})
    assert outputs_of(client, file="job.sbatch", on="mine") == ["r0"]


def test_a_converted_file_gives_the_same_values_without_gpulane(tmp_path):
    def run(task, **keys):
        text = gpulane.convert(None, "slurm", **keys).text
        env = {"SLURM_ARRAY_TASK_ID": str(task), "PATH": os.environ["PATH"]}
        return subprocess.check_output(["bash", "-c", text], env=env, cwd=tmp_path, text=True)

    assert run(1, **SHOWING) == shown(1, HOSTILE)
    assert run(1, commands=["a", "echo {{task}}"]) == "1\n"
    assert run(0, sweep=[{"a-b": "x y"}], command=["echo", "{{a-b}}"]) == "x y\n"
    assert run(0, sweep={"a.b": 4}, command="#!/usr/bin/awk -f\nBEGIN {print {{a.b}}}") == "4\n"
    for to in ("gridengine", "htcondor", "kubernetes", "dirac", "pbs", "lsf"):
        text = gpulane.convert(
            None, to, **SHOWING | {"sweep": {"optimizer.lr": 1, "+batch-size": 2}}
        )
        assert "optimizer.lr" not in text.text and "{{task}}" not in text.text
    assert "{{optimizer.lr}}" in gpulane.convert(None, "gpulane", **SHOWING).text


def test_each_tasks_values_are_in_its_status_and_beside_its_outputs(client, user):
    command = "echo x >out; [ {{task}} != 1 ] || echo mine >gpulane-params.json"
    job = client.submit(sweep={"a.b": [1, HOSTILE]}, command=command, outputs="*")
    wanted = [{"a.b": "1"}, {"a.b": HOSTILE}]
    assert [task.params for task in client.wait(job).tasks] == wanted
    assert [task.params for task in client.tasks(job, reverse=True)] == wanted[::-1]
    brought = client.fetch(job, to="again")
    assert len(brought) == 3 and len(client.fetch(job)) == 3
    for root in (f"gpulane-out/{job}", "again"):
        assert json.loads(user.read(f"{root}/0/gpulane-params.json")) == wanted[0]
        assert json.loads(user.read(f"{root}/1/gpulane-params.2.json")) == wanted[1]
        assert user.read(f"{root}/1/gpulane-params.json") == "mine\n"
        assert len([*(user.folder / root).glob("*/*")]) == 5
    other = client.submit(sweep={"a.b": 2}, command="echo y >out", outputs="out")
    client.fetch(client.wait(other).id, to="again")
    assert json.loads(user.read("again/0/gpulane-params.json")) == {"a.b": "2"}
    after = {"after": job, "inputs": f"gpulane-out/{job}", "command": "echo gpulane-out/*/0/*"}
    assert outputs_of(client, **after) == [f"gpulane-out/{job}/0/out"]


@pytest.mark.long
def test_many_commands_are_read_from_their_own_file(client, user, monkeypatch):
    monkeypatch.setattr(params, "_MOST_WITHOUT_FILE", 2)
    monkeypatch.setattr(params, "_PAGE", 2)
    wanted = [{"command": f": {n}\n:"} for n in range(5)]
    job = client.wait(client.submit(commands=[each["command"] for each in wanted])).id
    [run] = user.home.glob("jobs/*/run.1.json")
    run.unlink()
    assert [task.params for task in client.tasks(job)] == wanted
    assert [task.params for task in client.tasks(job, reverse=True)] == wanted[::-1]
    delete_in_use(run.parent)
    assert [task.params for task in client.status(job).tasks] == [{}] * 5


@pytest.mark.long
def test_a_submit_files_items_are_its_tasks_values(client, user):
    user.write("job.sub", "executable = /bin/echo\narguments = $(lr)\nqueue lr in (0.1 0.2)\n")
    tasks = client.wait(client.submit("job.sub")).tasks
    assert [task.params for task in tasks] == [{"lr": "0.1"}, {"lr": "0.2"}]
    items = "queue n, note from (\n1, a b\n2, c\n)\n"
    user.write("job.sub", f"executable = /bin/echo\narguments = $INT(n,%03d) $(note)\n{items}")
    tasks = client.wait(client.submit("job.sub")).tasks
    assert [task.params for task in tasks] == [{"n": "1", "note": "a b"}, {"n": "2", "note": "c"}]


def test_values_are_spelt_on_one_harmless_line():
    text = params_text({"a": "", "b": "x y", "c": "\033[2J\n", "d": "/" + "x" * 999 + "/end"})
    assert text.startswith("a='' b='x y' c='\\x1b[2J\\n' d=/xx") and text.endswith("x/end")
    assert len(text) < 120


@pytest.mark.long
def test_the_commands_name_each_task_by_its_values(user):
    sweep = ["--sweep", 'hidden.sizes="64,64",[1,2]', "--sweep", "code=range(0,4,3)"]
    done = user.gpulane("run", *sweep, "-c", "exit {{code}}", code=3)
    assert "task 1 (hidden.sizes=64,64 code=3) exited with code 3\n" in done.stderr
    assert "task 3 (hidden.sizes=[1,2] code=3) exited with code 3\n" in done.stderr
    why = user.gpulane("why", "last").stdout
    assert "Task 1 (hidden.sizes=64,64 code=3) exited with code 3 on " in why
    assert "Task 3 (hidden.sizes=[1,2] code=3) exited with code 3." in why
    assert user.json("why", "last")["tasks"][1]["params"] == {"hidden.sizes": "[1,2]", "code": "3"}
    [row] = [x for x in user.gpulane("status", "last").stdout.split("\n") if x.startswith("2 ")]
    assert row.endswith("hidden.sizes=[1,2] code=0")

    user.gpulane("run", "--sweep", f"data={'x' * 70}", "--sweep", "n=1,2", "--", "true")
    table = f"In all tasks: data={'x' * 70}\nTASK  STATE      VALUES\n0     succeeded  n=1\n"
    assert table in user.gpulane("status", "last").stdout


@pytest.mark.long
def test_a_command_beside_a_task_has_its_expanded_env(user):
    job = user.submit("--sweep", "a.b=x y", "--env", "RUN={{a.b}}/{{task}}", "--", "sleep", "600")
    user.until_state(job, "running")
    assert user.gpulane("exec", job, "--", "printenv", "RUN").stdout == "x y/0\n"
