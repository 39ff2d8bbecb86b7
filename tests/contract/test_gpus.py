from itertools import combinations

import pytest

from tests.harness import until

REPORT = 'echo "$CUDA_VISIBLE_DEVICES/$GPULANE_GPU_UUIDS/$CUDA_DEVICE_ORDER"'
TIMED = (
    "import os, time; a = time.time(); time.sleep(2); print(os.environ['GPULANE_GPU_UUIDS'], "
    "a, time.time())"
)


def cards(site):
    return [gpu for host in site.json("gpus")["hosts"] for gpu in host["gpus"]]


def test_a_task_gets_as_many_gpus_as_it_asked_for(site, honours):
    count = 2 if site.scheduler != "dirac" and honours("gpus.count", "--gpus", "2") else 1
    devices, uuids, order = site.gpulane("run", "--gpus", count, "-c", REPORT).stdout.split("/")
    assert len(set(map(int, devices.split(",")))) == count
    assert uuids.split(",") == site.status("last")["tasks"][0]["gpus"]
    assert len(uuids.split(",")) == count and all(len(uuid) == 40 for uuid in uuids.split(","))
    assert order == "PCI_BUS_ID\n"


def test_a_task_that_asks_for_no_gpu_sees_none(site):
    script = 'echo "${CUDA_VISIBLE_DEVICES-unset}/$GPULANE_GPU_UUIDS"'
    assert site.gpulane("run", "--gpus", "0", "-c", script).stdout == "/\n"


def test_tasks_that_run_at_once_hold_different_gpus(site):
    lines = site.gpulane("run", "--array", "5", "--", "python3", "-c", TIMED).stdout.splitlines()
    spans = [(uuid, float(start), float(end)) for uuid, start, end in map(str.split, lines)]
    assert len(spans) == 5
    for (uuid, start, end), (other, other_start, other_end) in combinations(spans, 2):
        assert uuid != other or end <= other_start or other_end <= start


@pytest.mark.parametrize(
    ("feature", "flags"),
    [
        ("gpus.model", ["--gpus", "A100:1"]),
        ("gpus.memory", ["--gpu-memory", "40GB"]),
        ("gpus.capability", ["--capability", "8.0", "--cuda", "12.0"]),
    ],
    ids=["model", "memory", "capability"],
)
def test_a_task_gets_a_card_that_fits_or_fails_before_its_command(site, honours, feature, flags):
    if not honours(feature, *flags):
        return
    if site.scheduler == "dirac":  # its only cards are T4, and it can't place by any of these
        done = site.gpulane("run", *flags, "--", "echo", "ran", code=125)
        assert done.stdout == "" and "warning" in done.stderr and "T4" in done.stderr
    elif site.scheduler == "local":
        assert site.gpulane("run", *flags, "-c", REPORT).stdout.startswith("2/")
    else:
        script = 'nvidia-smi --query-gpu=name --format=csv,noheader -i "$GPULANE_GPU_UUIDS"'
        assert "A100" in site.gpulane("run", *flags, "-c", script).stdout


def test_what_no_host_can_meet_is_refused_beside_what_there_is(site):
    if site.scheduler == "dirac":  # the grid doesn't say what its hosts have
        assert "warning" in site.gpulane("submit", "--dry-run", "--gpus", "9", "-c", ":").stderr
        return
    refusal = site.gpulane("submit", "--gpus", "9", "--", "true", code=2).stderr
    assert "9 GPUs" in refusal and "A100" in refusal
    assert site.json("status") == []


def test_gpus_and_why_show_what_is_taken(site, honours):
    if site.scheduler == "dirac":
        assert "GRID.SURF.nl" in site.gpulane("gpus").stdout
        return
    holder = site.submit("--gpus", "A100:2", "--", "sleep", "600")
    site.until_state(holder, "running")

    def states():
        return [gpu["state"] for gpu in cards(site) if "A100" in gpu["name"].upper()]

    until(lambda: states() == ["busy"] * 2, "the scheduler to list both cards as taken")
    waiter = site.submit("--gpus", "A100:1", "--", "true")
    until(lambda: "GPU" in " ".join(site.json("why", waiter)["reasons"]), "the GPUs to be named")
    assert site.status(waiter)["state"] == "pending"
    site.gpulane("cancel", waiter)
    assert site.status(waiter)["state"] == "cancelled"


def test_sharing_a_card(site, honours):
    flags = ["--gpu-memory", "4GB", "--share"]
    if honours("gpus.share", *flags):
        lines = site.gpulane("run", *flags, "--array", "2", "--", "python3", "-c", TIMED).stdout
        assert len({line.split()[0] for line in lines.splitlines()}) == 1


def test_a_task_runs_on_the_host_that_it_names(site, honours):
    if honours("hosts", "--host", "somewhere"):
        host = site.json("gpus")["hosts"][-1]["host"]
        site.gpulane("run", "--host", host, "--cpus", "1", "--memory", "1GB", "--", "true")
        assert site.status("last")["tasks"][0]["host"] == host
