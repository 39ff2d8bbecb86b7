import ast
from pathlib import Path

import pytest

import gpulane


def test_every_public_name_can_be_had():
    assert all(getattr(gpulane, name) for name in gpulane.__all__)
    tree = ast.parse(Path(gpulane.__file__).read_text())
    typed = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname]
    assert sorted(typed) == gpulane.__all__
    with pytest.raises(AttributeError):
        _ = gpulane.Store


def test_keys_are_the_job_file_s(client, user):
    job = client.run(
        name="fit",
        command=["sh", "-c", 'echo "$0" | tee out', "{{lr}}"],
        gpus={"memory": "40GB"},
        sweep={"lr": [0.1, 0.2]},
        outputs=["out"],
    )
    assert (job.state, job.code, job.simulated, job.counts) == (
        "succeeded",
        0,
        True,
        {"succeeded": 2},
    )
    assert [(chunk.task, chunk.data) for chunk in client.logs("fit")] == [
        (0, b"0.1\n"),
        (1, b"0.2\n"),
    ]
    assert user.read(f"gpulane-out/{job.id}/1/out") == "0.2\n"


def test_errors_name_the_key(client):
    with pytest.raises(gpulane.BadInput, match="memory: '32' has no unit"):
        client.submit(command="true", memory=32)
    with pytest.raises(gpulane.Refused, match="'nodes'"):
        client.submit(command="true", nodes=100)
    with pytest.raises(gpulane.BadInput, match="without an image"):
        client.submit(command="true", mounts=["/tmp:/elsewhere"])
    with pytest.raises(gpulane.BadInput, match="Did you mean 'slurm'"):
        client.submit(command="true", native={"slrum": ["-x"]})
    with pytest.raises(gpulane.BadInput, match="no job '7'"):
        client.submit(command="true", after=[7])
    assert client.jobs() == []


def test_the_dry_run_is_the_very_launcher(client, user):
    request = client.dry_run(command="echo hi")
    job = client.run(command="echo hi")
    [launcher] = user.home.glob("jobs/*/launch.sh")
    # The folder's name ends in a random token.
    lines = zip(
        request.files["launch.sh"].splitlines(), launcher.read_text().splitlines(), strict=True
    )
    assert [planned[:-14] for planned, sent in lines if planned != sent] == [
        f"_gl_dir={user.home}/jobs/{job.id}-"
    ]


def test_wait_delivers_once_and_fetch_always(client, user):
    job = client.run(command="echo new >out", outputs=["out"]).id
    user.write("out", "edited")
    client.wait(job)
    assert user.read("out") == "edited"
    assert client.fetch(job, to="copy") == [str(user.folder / "copy/out")]


def test_clean_keeps_what_is_still_wanted(client, user):
    unfetched = client.submit(command="touch out", outputs=["out"])
    user.until_state(unfetched, "succeeded")
    done, running = client.run(command="true").id, client.submit(command="sleep 600")
    assert client.clean(older_than="1h") == []
    assert client.clean(dry_run=True) == client.clean() == [done]
    with pytest.raises(gpulane.Refused, match="still"):
        client.clean(running)
    assert client.clean(force=True) == [unfetched]
    assert len(list(user.home.glob("jobs/*"))) == 1
    assert int(client.submit(command="true")) > int(running)


def test_a_job_cancelled_by_its_predecessor_can_be_retried_after_it(client, user):
    first = client.submit(command="until [ -e go ]; do sleep 0.05; done; [ $GPULANE_ATTEMPT = 2 ]")
    second = client.submit(command="true", after=[first])
    user.write("go", "")
    assert client.wait(second).state == "cancelled"
    with pytest.raises(gpulane.Refused, match=f"retry {first}"):
        client.retry(second)
    client.retry(first)
    client.retry(second)
    assert client.wait(second).state == "succeeded"


def test_named_targets_hold_settings_and_defaults(client, user):
    client.add_target(
        "pretend", "local", simulate="L4:1", defaults={"env": {"MODE": "no"}, "time": "1h"}
    )
    assert b"no\n" in [
        chunk.data for chunk in client.logs(client.run(on="pretend", command="echo $MODE").id)
    ]
    assert client.gpus("pretend")[0].gpus[0].name.endswith("L4")
    with pytest.raises(gpulane.BadInput, match="Did you mean 'simulate'"):
        client.add_target("bad", "local", simulated="T4")
    with pytest.raises(gpulane.BadInput, match="no unit"):
        client.add_target("bad", "local", defaults={"time": 5})
    with pytest.raises(gpulane.BadInput, match="Did you mean 'pretend'"):
        client.gpus("pretned")
    client.remove_target("pretend")
    assert "pretend" not in [target.name for target in client.targets()]
    assert client.status("last").target == "pretend"

    user.write("../home/targets.yaml", "version: 2\ntargets: {}\n")
    with pytest.raises(gpulane.BadInput, match=r"targets.yaml:1: .* version 2"):
        client.targets()


def test_any_iterable_is_a_list_and_an_endless_one_is_refused(client):
    sweep = {"lr": (10**-n for n in (1, 2)), "model": {"a": 0, "b": 0, "c": 0}.keys()}
    assert client.show(command="true", sweep=sweep).job.tasks == 6
    with pytest.raises(gpulane.BadInput, match="over the limit"):
        client.show(command="true", sweep={"seed": range(10**12)})


def test_long_logs_of_an_array_come_in_whole_lines(client):
    job = client.run(command="yes 123456 | head -n 200000", array=2)
    chunks = list(client.logs(job.id))
    assert len(chunks) > 2 and all(chunk.data.endswith(b"\n") for chunk in chunks)
    assert sum(len(chunk.data) for chunk in chunks) == 2 * 7 * 200_000


def test_every_attempt_is_reported(client, user):
    job = client.run(command='[ "$GPULANE_ATTEMPT" = 3 ]', retries=1)
    client.retry(job.id)
    [task] = client.wait(job.id).tasks
    ends = [(one.attempt, one.state, one.exit_code) for one in task.attempts]
    assert ends == [(1, "failed", 1), (2, "failed", 1), (3, "succeeded", 0)]
    assert list(client.tasks(job.id)) == client.latest_tasks(job.id, 5) == [task]
    [printed] = user.status(job.id)["tasks"]
    fields = ["attempt", "state", "exit_code", "host", "gpus", "started", "ended"]
    fields += ["peak_memory_mib", "cpu_time_s", "peak_gpu_memory_mib", "mean_gpu_use"]
    assert [list(one) for one in printed["attempts"]] == [fields] * 3
    assert user.gpulane("status", job.id).stdout.count("(an earlier attempt)") == 2


def test_a_client_goes_on_with_a_store_that_has_been_replaced(client, user):
    assert client.jobs() == []
    (user.home / "jobs.db").unlink()
    job = user.submit("--", "true")
    assert client.wait(job).state == "succeeded"
