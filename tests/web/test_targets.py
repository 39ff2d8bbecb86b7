"""The console against each real scheduler, and against ones that refuse or have died."""

import html
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.harness import until
from tests.targets.kubernetes.conftest import fresh_space
from tests.web.figures import command_figures, page_figures
from tests.web.hurried import open_hurried_console
from tests.web.visitor import Visitor

# For each scheduler: a model that the pool has two cards of, and its words for a job that waits.
POOLS = {
    "slurm": ("T4", "GPUs that fit: 2, of which free: 0"),
    "gridengine": ("T4", "only 0 of the resource gpu is free"),
    "htcondor": ("T4", "GPUs that fit: 2, of which free: 0"),
    "kubernetes": ("A100", "Insufficient nvidia.com/gpu"),
    "dirac": ("", "no pilot has asked for it"),
}
FAILS_ONCE = (
    'echo "attempt $GPULANE_ATTEMPT on $GPULANE_GPU_UUIDS"; '
    "[ $GPULANE_ATTEMPT = 2 ] || { echo unlucky >&2; exit 7; }; "
    "sleep 1; "  # times may be whole seconds, and the job must have some GPU hours
    r"cat in.txt >out.bin; printf '\0\377' >>out.bin"
)
WRITTEN = "grüß\n".encode() + b"\0\xff"


@pytest.fixture
def console(user):
    with Visitor(*open_hurried_console(user)) as visitor:
        yield visitor


def submit(console, **fields):
    """Send the form, and give the new job's id."""
    page = console.post("/jobs/new", fields)
    found = re.search(r"Submitted job (\d+)", page.text)
    assert found, page.text
    return found[1]


def downloads(console, page, name):
    """What each link to this file gives to save."""
    links = {html.unescape(link) for link in re.findall(r'href="([^"]*)"', page.html)}
    answers = [console.fetch(link) for link in links if name in link]
    return {each.content for each in answers if "content-disposition" in each.headers}


@pytest.mark.parametrize(
    "scheduler", [pytest.param(name, marks=pytest.mark.pool(name)) for name in POOLS]
)
def test_a_job_is_submitted_waits_is_retried_and_gives_its_files(user, console, scheduler):
    model, why_it_waits = POOLS[scheduler]
    user.write("in.txt", "grüß\n")
    fields = {"on": scheduler, "gpus.model": model}
    holder = submit(console, **fields, command="sleep 600", array="2")
    until(lambda: user.status(holder)["counts"].get("running") == 2, "both cards to be held")
    files = {"inputs": "in.txt", "outputs": "out.bin"}
    job = submit(console, **fields, **files, name="twice", command=FAILS_ONCE)
    path = f"/jobs/{job}"

    assert "Why it waits" in console.until(path, why_it_waits).text
    assert "twice pending" in console.get("/jobs").text
    console.post(f"/jobs/{holder}/cancel")
    console.until(path, "exited with code 7")
    assert "unlucky" in console.until(path, "End of the log.").text

    assert "will run again" in console.post(f"{path}/retry").text
    assert "will run again" not in console.post(f"{path}/retry").text  # as by a double click
    console.until(path, "twice succeeded")
    [task] = user.status(job)["tasks"]
    assert [each["exit_code"] for each in task["attempts"]] == [7, 0]
    for each in task["attempts"]:
        log = console.fetch(f"{path}/log/out", attempt=each["attempt"])
        assert log.text == f"attempt {each['attempt']} on {each['gpus'][0]}\n"
    assert until(lambda: downloads(console, console.get(path), "out.bin")) == {WRITTEN}
    console.post(f"{path}/fetch")
    assert (user.folder / "out.bin").read_bytes() == WRITTEN

    def hours_agree():  # accounts may gain a job's end between the two readings
        console.post("/health/hours")
        page = console.until("/health", "Added up")
        words = shlex.split(re.search("as by gpulane (.*) Add up again", page.text)[1])
        return page_figures(page, "day") == command_figures(user, *words)

    until(hours_agree, "Health to show the hours of the command")


@contextmanager
def dead(user, namespace):
    user.bed.pool.stop_controller()
    try:
        yield
    finally:
        user.bed.pool.start_controller()


@contextmanager
def refusing(user, namespace):
    bind = ["create", "clusterrolebinding", namespace, "--clusterrole=cluster-admin"]
    user.bed.pool.kubectl("delete", "clusterrolebinding", namespace)
    try:
        until(lambda: user.gpulane("gpus", code=None).returncode, "the rights to be gone")
        yield
    finally:
        user.bed.pool.kubectl(*bind, f"--serviceaccount={namespace}:default")
        until(lambda: not user.gpulane("gpus", code=None).returncode, "the rights to be back")


@pytest.fixture
def namespace(user, scheduler):
    """On Kubernetes: a namespace of the user's own, and rights that a test can take away."""
    if scheduler != "kubernetes":
        yield None
        return
    with fresh_space(user.bed) as space:
        account = f"--serviceaccount={space.name}:default"
        space.kubectl(
            "create", "clusterrolebinding", space.name, "--clusterrole=cluster-admin", account
        )
        config = json.loads(space.kubectl("config", "view", "--flatten", "--minify", "-o=json"))
        config["users"][0]["user"] = {"token": space.kubectl("create", "token", "default").strip()}
        config["contexts"][0]["context"]["namespace"] = space.name
        user.env["KUBECONFIG"] = str(user.write("../kubeconfig", json.dumps(config)))
        yield space.name
        user.gpulane("cancel", "1", code=None)
        space.kubectl("delete", "clusterrolebinding", space.name)


RESTARTED_SLURM = pytest.mark.pool("slurm", config="# restarted")
KUBERNETES = pytest.mark.pool("kubernetes")


@pytest.mark.parametrize(
    ("scheduler", "outage", "words"),
    [
        pytest.param("slurm", dead, "Unable to contact slurm controller", marks=RESTARTED_SLURM),
        pytest.param("kubernetes", dead, "doesn't answer", marks=KUBERNETES),
        pytest.param("kubernetes", refusing, "doesn't let system:service", marks=KUBERNETES),
    ],
    ids=["dead-slurm", "dead-kubernetes", "refusing-kubernetes"],
)
def test_pages_tell_of_an_outage_and_recover(user, namespace, console, scheduler, outage, words):
    first = submit(console, on=scheduler, name="first", command="echo before; sleep 600")
    console.until(f"/jobs/{first}", "Standard output · its last part before")
    console.until("/jobs", "first running")
    console.until("/", "Busy 1")
    form = {"on": scheduler, "name": "second", "command": "echo once"}

    with outage(user, namespace), ThreadPoolExecutor() as tabs:
        sent = tabs.submit(console.post, "/jobs/new", form)
        for path in ("/jobs", f"/jobs/{first}"):
            text = console.until(path, words).text
            assert f"{scheduler}, as last known" in text and "first running" in text
        assert "Free 0 Busy 0" in console.until("/", "Was busy").text
        assert "GPUs in service" not in console.until("/health", "was in service").text
        refusal = sent.result()
        assert refusal.status == 422 and words in refusal.errors()["form-on"]
        assert (refusal.typed("name"), refusal.typed("command")) == ("second", "echo once")

    second = submit(console, **form)
    console.until(f"/jobs/{second}", "second succeeded")
    console.until("/", "Busy 1")
    console.until("/health", "GPUs in service")
    until(lambda: words not in console.get("/jobs").text, "Jobs to recover")
    jobs = [(job["name"], job["state"]) for job in user.json("status")]
    assert sorted(jobs) == [("first", "running"), ("second", "succeeded")]
    assert console.fetch(f"/jobs/{first}/log/out").text == "before\n"


@pytest.mark.pool("slurm")
def test_a_job_whose_receipt_is_lost_is_listed_and_runs_once(user):
    real = user.bed.run(["sh", "-c", "command -v sbatch"]).stdout.strip()
    timeout = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    user.write(
        "bin/sbatch", f'#!/bin/sh\n{real} "$@" >/dev/null; echo {timeout} >&2; exit 1', 0o755
    )
    user.env["PATH"] = f"{user.folder / 'bin'}:{user.env['PATH']}"
    with Visitor(*open_hurried_console(user)) as console:
        page = console.post("/jobs/new", {"name": "unsure", "command": "echo ran >>runs"})
        assert "Jobs will list it once the target answers" in page.text
        assert console.until("/jobs", "unsure succeeded").rows("job") == [1]
    assert user.read("runs") == "ran\n"
