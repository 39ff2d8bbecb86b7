import json
import signal
from base64 import b64encode
from uuid import uuid4

import pytest

from tests.contract.sites import IN_POOLS
from tests.harness import until

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$HOME `id` $(id)",
    "x\n#SBATCH --nodes=9\n#$ -l a=b\nqueue 9",
    "",
    "\\n;*[0]%j,é",
]
PRINT_ARGUMENTS = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['TEXT']]))"


def test_run_gives_the_output_and_the_exit_code(site):
    done = site.gpulane("run", "-c", "echo out; echo err >&2; printf unfinished; exit 7", code=7)
    assert done.stdout == "out\nunfinished"
    assert "err\n" in done.stderr

    status = site.status("last")
    assert (status["state"], status["exit_code"]) == ("failed", 7)
    [task] = status["tasks"]
    assert (task["index"], task["state"], task["exit_code"]) == (0, "failed", 7)
    assert task["host"] and len(task["gpus"]) == 1
    assert site.gpulane("logs", status["id"]).stdout == "out\nunfinished"
    assert "code 7" in site.gpulane("why", status["id"]).stdout


def test_a_submitted_job_needs_no_client(site):
    job = site.submit("--setup", "greeting=hello", "-c", 'echo "$greeting $GPULANE_JOB"')
    site.gpulane("wait", job)
    assert site.gpulane("logs", job).stdout == f"hello {job}\n"
    assert site.json("clean")["removed"] == [job]
    assert site.json("status") == []


def test_text_stays_text(site):
    text = "|".join(AWKWARD)
    flags = ["--name", text, "--env", f"TEXT={text}"]
    done = site.gpulane("run", *flags, "--", "python3", "-c", PRINT_ARGUMENTS, *AWKWARD)
    assert json.loads(done.stdout) == [AWKWARD, text]
    assert site.status("last")["name"] == text


def is_beside(site):
    """Whether the target's tasks see the user's own files."""
    return site.env["GPULANE_TARGET"] in ("local", "toyq", "slurm", "gridengine")


def test_a_job_beside_the_user_s_files_has_the_submitter_s_environment_in_every_round(site):
    if not is_beside(site):
        pytest.skip("nothing is inherited there")
    site.write("venv/mytool", '#!/bin/bash\necho "$(greet) $id $LC_ALL"; [ -e fixed ]\n', 0o755)
    activated = {"PATH": f"{site.folder}/venv:{site.env['PATH']}", "id": "7", "LC_ALL": "C.UTF-8"}
    activated["BASH_FUNC_greet%%"] = "() { echo hello\n}"
    assert site.gpulane("run", "--", "mytool", env=activated, code=1).stdout == "hello 7 C.UTF-8\n"
    site.write("fixed", "")
    site.gpulane("retry", "last")
    site.gpulane("wait", "last")
    assert site.gpulane("logs", "last").stdout == "hello 7 C.UTF-8\n" * 2


def test_secrets_travel_but_are_never_printed(site, honours):
    site.env |= {"TOKEN": "s3cret 'value'", "UNRELATED": "stays here"}
    flags = ["--pass-env", "TOKEN", "-c", 'echo "$TOKEN/$UNRELATED"']
    if not honours("pass_env", "--pass-env", "TOKEN"):
        consent = ["--scheduler", site.scheduler, "--allow-pass-env", "yes"]
        site.gpulane("targets", "add", "consenting", *consent)
        flags = ["--on", "consenting", *flags]
    preview = site.gpulane("run", "--dry-run", *flags)
    assert "s3cret" not in preview.stdout + preview.stderr
    inherited = "stays here" if is_beside(site) else ""
    done = site.gpulane("--debug", "run", *flags)
    assert done.stdout == f"s3cret 'value'/{inherited}\n"
    assert "s3cret" not in done.stderr and b64encode(b"s3cret").decode() not in done.stderr


def test_a_dry_run_submits_nothing(site):
    request = site.json("submit", "--dry-run", "--", "echo", "marker")
    assert any("marker" in content for content in request["files"].values())
    assert site.json("status") == []


def test_logs_follow_a_job_and_cancel_ends_it(site):
    job = site.submit("-c", "echo started; sleep 600")
    site.until_state(job, "running")
    follower = site.start("logs", "-f", job)
    if site.scheduler != "dirac":  # the grid returns logs only at the end
        assert follower.stdout.readline() == "started\n"
    site.gpulane("cancel", job)
    site.gpulane("wait", job, code=130)
    assert site.status(job)["state"] == "cancelled"
    assert follower.wait(120) == 0


def test_ctrl_c_cancels(site):
    runner = site.start("run", "--", "sleep", "600")
    until(lambda: site.json("status"), "the job to be listed")
    site.until_state("last", "running")
    runner.send_signal(signal.SIGINT)
    assert runner.wait(120) == 130
    site.until_state("last", "cancelled")


@pytest.mark.long
def test_the_time_limit_warns_and_then_ends_the_job(site, honours):
    flags = ["--time", "9s", "--grace", "4s"]
    if honours("time", *flags) and honours("grace", *flags):
        script = "trap 'echo saved' TERM; while :; do sleep 1; done"
        assert "saved" in site.gpulane("run", *flags, "-c", script, code=124).stdout
        assert "time limit" in site.status("last")["reason"]
        assert site.status("last")["reason_code"] == "time_limit"


def test_retries_stop_at_the_first_success(site, honours):
    if honours("retries", "--retries", "3"):
        script = 'echo "try $GPULANE_ATTEMPT"; [ "$GPULANE_ATTEMPT" = 2 ]'
        assert site.gpulane("run", "--retries", "3", "-c", script).stdout == "try 1\ntry 2\n"
        attempts = site.status("last")["tasks"][0]["attempts"]
        ends = [(each["attempt"], each["state"], each["exit_code"]) for each in attempts]
        assert ends == [(1, "failed", 1), (2, "succeeded", 0)]
        assert all(each["host"] and each["gpus"] for each in attempts)
        times = [each[key] for each in attempts for key in ("started", "ended")]
        assert times == sorted(times)


def test_after_waits_for_success_and_drops_the_job_on_failure(site, honours):
    go = (site.bed.scratch if site.bed else site.folder) / f"go-{uuid4()}"
    good = site.submit("--env", f"GO={go}", "-c", 'until [ -e "$GO" ]; do sleep 0.1; done; sleep 2')
    if not honours("after", "--after", good):
        return
    bad = site.submit("--after", good, "-c", "exit 1")
    never = site.submit("--after", bad, "--", "echo", "ran")
    go.touch()
    site.gpulane("wait", bad, code=1)
    assert site.status(bad)["tasks"][0]["started"] >= int(site.status(good)["tasks"][0]["ended"])
    site.gpulane("wait", never, code=130)
    assert site.gpulane("logs", never).stdout == ""
    assert bad in site.status(never)["reason"]


@pytest.mark.parametrize(
    "site", [*IN_POOLS, pytest.param("local", marks=pytest.mark.pool("apptainer"))], indirect=True
)
def test_a_container_gets_the_task_s_gpus_and_variables(site):
    flags = ["--image", site.bed.env["TEST_IMAGE"], "--env", "TEXT=a,b=$(id)"]
    script = 'echo "$TEXT"; test ! -e /etc/debian_version && nvidia-smi -L'
    lines = site.gpulane("run", *flags, "-c", script).stdout.splitlines()
    assert lines[0] == "a,b=$(id)"
    assert any(site.status("last")["tasks"][0]["gpus"][0] in line for line in lines[1:])


def test_shell_runs_on_a_gpu(site, honours):
    if honours("shell"):
        done = site.shell('echo "have=$GPULANE_GPU_UUIDS"; exit 5\n')
        assert "have=GPU-" in done.stdout
        assert done.returncode == 5
        assert site.json("status") == []


def test_several_nodes_meet(site, honours):
    if honours("nodes", "--nodes", "2"):
        script = 'echo "$GPULANE_NODE_RANK $(uname -n) $MASTER_ADDR:$MASTER_PORT"'
        printed = site.gpulane("run", "--nodes", "2", "-c", script).stdout.splitlines()
        rows = [line.split() for line in site.gpulane("logs", "last").stdout.splitlines()]
        assert sorted(printed) == [" ".join(row[2:]) for row in rows]
        assert [row[:3] for row in rows] == [["[node", "0]", "0"], ["[node", "1]", "1"]]
        status = site.status("last")
        nodes = status["tasks"][0]["nodes"]
        assert [(node["rank"], node["exit_code"]) for node in nodes] == [(0, 0), (1, 0)]
        assert nodes[0]["host"] != nodes[1]["host"] and nodes[0]["gpus"] != nodes[1]["gpus"]
        assert status["simulated"] or [row[3] for row in rows] == [node["host"] for node in nodes]
        assert rows[0][4] == rows[1][4]
        assert rows[0][4].startswith("127.0.0.1:" if status["simulated"] else rows[0][3])
        assert site.gpulane("logs", "last", "--node", "1").stdout.split() == rows[1][2:]
