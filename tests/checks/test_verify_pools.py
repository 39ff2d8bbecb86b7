"""Verify against the real schedulers and runtimes, healthy and under each fault."""

import json
import signal
from contextlib import contextmanager

import pytest

from testbed import hosts
from testbed.batch import CARDS
from testbed.driver import uuids
from tests.harness import until

pool = pytest.mark.pool
POOLS = {
    "slurm": pool("slurm"),
    "htcondor": pool("htcondor"),
    "gridengine": pool("gridengine"),
}
FIRST, LAST = uuids("gpu2", 2)


def verify(user, *words, code=0):
    report = user.json("verify", "--size=100", *words, code=code)
    assert report["ok"] == (code == 0)
    assert user.json("status") == []
    return report


def having(report, status):
    return {(c["id"], c["host"]) for c in report["checks"] if c["status"] == status}


def check_of(report, name, status="fail"):
    [check] = [c for c in report["checks"] if (c["id"], c["status"]) == (name, status)]
    return check


@contextmanager
def broken(bed, fault):
    """What `testbed/run --fault` does to a batch pool, without starting another."""
    bed.admin("mkdir /run/uvm; cp -a /dev/nvidia-uvm* /run/uvm", host="gpu2")
    hosts.describe_gpus(bed, "gpu2", CARDS["gpu2"], fault)
    try:
        yield
    finally:
        hosts.describe_gpus(bed, "gpu2", CARDS["gpu2"])
        bed.admin("mv /run/uvm/* /dev; rmdir /run/uvm", host="gpu2")


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in POOLS.items()])
def test_a_healthy_batch_pool(user, bed, name):
    report = verify(user, "--image", bed.env["TEST_IMAGE"])
    assert report["summary"].startswith("4 of 4 GPUs proved on 2 hosts, bare and in a container")
    proved = {
        (way + c, h) for way in ("", "container.") for c in ("count", "distinct") for h in CARDS
    }
    assert having(report, "pass") >= proved and not having(report, "skip")
    assert having(report, "warn") >= {("isolation", "gpu1"), ("isolation", "gpu2")}
    assert {cell["gpu"] for cell in report["grid"]} == {*uuids("gpu1", 2), FIRST, LAST}


@pytest.mark.parametrize(
    ("fault", "check", "gpu", "said"),
    [
        *(
            pytest.param(
                "dead-gpu", "compute", LAST, "LAUNCH_FAILED", marks=mark, id=f"dead-{name}"
            )
            for name, mark in POOLS.items()
        ),
        pytest.param("wrong-result", "compute", LAST, "wrong result", marks=POOLS["slurm"]),
        pytest.param(
            "missing-gpu", "advertised", None, "advertised, 1 found", marks=POOLS["slurm"]
        ),
        pytest.param("driver-mismatch", "driver", None, "old kernel module", marks=POOLS["slurm"]),
        pytest.param("no-uvm", "driver", None, "nvidia-uvm", marks=POOLS["slurm"]),
    ],
)
def test_a_fault_is_traced_to_its_host_and_cause(user, bed, fault, check, gpu, said):
    with broken(bed, fault):
        report = verify(user, code=1)
    found = check_of(report, check)
    assert (found["host"], found["gpu"]) == ("gpu2", gpu) and said in found["message"]
    assert having(report, "fail") <= {(check, "gpu2"), ("count", "gpu2")}
    assert [cell["status"] for cell in report["grid"] if cell["host"] == "gpu2"].count("fail")


@pool("slurm", fault="shared-gpu")
def test_two_jobs_on_one_card(user):
    report = verify(user, code=1)
    assert having(report, "fail") == {("distinct", "gpu2")}
    assert check_of(report, "distinct")["gpu"] == FIRST


@pool("gridengine", assign_gpus=False)
def test_a_scheduler_that_only_counts(user):
    report = verify(user, "--host=gpu1", code=1)
    assert having(report, "fail") == {("distinct", "gpu1")}
    assert "RSMAP" in check_of(report, "count", "warn")["fix"]


@POOLS["slurm"]
def test_a_busy_card_is_awaited_and_strict_fails_what_is_only_warned_of(user):
    hog = user.submit("--gpus=A100:1", "--", "sleep", "600")
    user.until_state(hog, "running")
    process = user.start("verify", "--size=100", "--host=gpu2", "--strict", "--json")
    assert any("1 of 2" in line for line in process.stderr)
    user.gpulane("cancel", hog)
    report = json.loads(process.communicate()[0])
    assert having(report, "fail") == {("no-gpu", "gpu2"), ("isolation", "gpu2")}
    assert report["summary"].startswith("2 of 2 GPUs proved on 1 host")


@POOLS["slurm"]
def test_a_node_out_of_service_fails_unless_it_comes_back_at_once(user, bed):
    bed.admin("scontrol update nodename=gpu2 state=drain reason='new fan'")
    try:
        report = verify(user, "--host=gpu2", code=1)
        process = user.start("verify", "--size=100", "--json")
        assert any("0 of 2" in line for line in process.stderr)
    finally:
        bed.admin("scontrol update nodename=gpu2 state=undrain")
    assert all("new fan" in c["message"] for c in report["checks"] if c["status"] == "fail")
    assert json.loads(process.communicate()[0])["summary"].startswith("4 of 4 GPUs proved")


@pytest.mark.parametrize(
    ("close", "reopen"),
    [
        pytest.param(
            "scontrol update nodename=gpu2 state=drain reason=fan",
            "scontrol update nodename=gpu2 state=undrain",
            marks=POOLS["slurm"],
            id="slurm",
        ),
        pytest.param(
            "qmod -d '*@gpu2'", "qmod -e '*@gpu2'", marks=POOLS["gridengine"], id="gridengine"
        ),
    ],
)
def test_a_busy_card_on_a_host_out_of_service_is_not_awaited(user, bed, close, reopen):
    hog = user.submit("--gpus=2", "--host=gpu2", "--", "sleep", "600")
    user.until_state(hog, "running")
    bed.admin(close)
    try:
        report = user.json("verify", "--size=100", "--host=gpu2", code=1)
    finally:
        bed.admin(reopen)
    failures = [check for check in report["checks"] if check["status"] == "fail"]
    assert [check["id"] for check in failures] == ["advertised"] * 2
    assert all("still holds it" in check["message"] for check in failures)
    assert user.status(hog)["state"] == "running"


@POOLS["slurm"]
def test_neither_the_timeout_nor_ctrl_c_leaves_a_job(user, bed):
    hog = user.submit("--gpus=A100:2", "--", "sleep", "600")
    user.until_state(hog, "running")
    report = user.json("verify", "--size=100", "--host=gpu2", "--timeout=2s", code=1)
    assert report["summary"].startswith("0 of 2")
    computed = [check["message"] for check in report["checks"] if check["id"] == "compute"]
    assert ["busy" in message for message in computed] == [True, True]
    process = user.start("verify", "--size=100", "--host=gpu2")
    until(lambda: bed.run(["squeue", "-h", "-t", "pending"]).stdout, "verify's jobs")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert not bed.run(["squeue", "-h", "-t", "pending"]).stdout
    assert [job["id"] for job in user.json("status")] == [hog]


@pool("kubernetes")
def test_kubernetes(user, bed):
    report = verify(user, "--image", bed.env["TEST_IMAGE"])
    assert report["summary"].startswith("2 of 2 GPUs proved")
    assert having(report, "pass") >= {(name, "gpu1") for name in ("count", "distinct", "no-gpu")}
    assert "every GPU" in check_of(report, "isolation", "warn")["message"]
    assert not bed.pool.kubectl("get", "jobs", "--output=name")


@pool("kubernetes", fault="dead-gpu")
def test_a_dead_gpu_on_kubernetes(user, bed):
    check = check_of(verify(user, "--image", bed.env["TEST_IMAGE"], code=1), "compute")
    assert (check["host"], check["gpu"]) == ("gpu1", uuids("gpu1", 2)[1])


@pool("dirac")
def test_a_grid_is_sampled(user):
    report = verify(user)
    assert "proved in a sample of 1 site" in report["summary"]
    assert ("compute", "GRID.SURF.nl") in having(report, "pass")
    assert "sample" in check_of(report, "advertised", "skip")["message"]


@pool("docker")
def test_this_machine_bare_and_in_docker(user, bed):
    report = verify(user, "--image", bed.env["TEST_IMAGE"])
    assert report["summary"].startswith("4 of 4 GPUs proved")
    assert "enforced" in check_of(report, "container.isolation", "pass")["message"]
    assert "rests on" in check_of(report, "isolation", "warn")["message"]


@pool("slurm", site="private")
def test_a_site_that_hides_its_nodes_is_sampled(user):
    report = verify(user, "--host", "gpu2")
    assert report["summary"].startswith("2 of 2 GPUs proved in a sample of 1 host")
    assert {cell["model"] for cell in report["grid"]} == {"NVIDIA A100-SXM4-40GB"}
    assert "hides its hosts" in user.gpulane("verify", "--host", "gpu*", code=2).stderr
