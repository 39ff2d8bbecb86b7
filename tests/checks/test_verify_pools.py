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


@contextmanager
def returned(user, file, host):
    try:
        yield
    finally:
        user.gpulane("node", "return", file, host)


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in POOLS.items()])
def test_a_healthy_batch_pool(user, bed, name):
    report = verify(user, "--image", bed.env["TEST_IMAGE"])
    assert not report["partial"]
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
def test_two_jobs_on_one_card_drain_nothing(user, bed):
    report = verify(user, "--drain", bed.env["TEST_CLUSTER"], code=1)
    assert report["drained"] == []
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
def test_a_node_that_is_down_fails_unless_it_comes_back_at_once(user, bed):
    bed.admin("scontrol update nodename=gpu2 state=down reason='new fan'")
    try:
        report = verify(user, "--host=gpu2", code=1)
        process = user.start("verify", "--size=100", "--json")
        assert any("0 of 2" in line for line in process.stderr)
    finally:
        bed.admin("scontrol update nodename=gpu2 state=resume")
    assert report["counts"]["failed"] == 2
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
def test_a_busy_card_on_a_drained_host_is_not_awaited(user, bed, close, reopen):
    hog = user.submit("--gpus=2", "--host=gpu2", "--", "sleep", "600")
    user.until_state(hog, "running")
    bed.admin(close)
    try:
        report = user.json("verify", "--size=100", "--host=gpu2", code=1)
    finally:
        bed.admin(reopen)
    assert having(report, "fail") == {("advertised", "gpu2")} and report["counts"]["drained"] == 2
    drained = [check["message"] for check in report["checks"] if check["status"] == "fail"]
    assert ["still holds it" in message for message in drained] == [True, True]
    assert user.status(hog)["state"] == "running"


@POOLS["slurm"]
def test_neither_the_timeout_nor_ctrl_c_leaves_a_job(user, bed):
    hog = user.submit("--gpus=A100:2", "--", "sleep", "600")
    user.until_state(hog, "running")
    report = user.json("verify", "--size=100", "--host=gpu2", "--timeout=2s", code=1)
    assert report["summary"].startswith("0 of 2")
    computed = [check["message"] for check in report["checks"] if check["id"] == "compute"]
    assert [f" of {bed.user})" in message for message in computed] == [True, True]
    process = user.start("verify", "--size=100", "--host=gpu2")
    until(lambda: bed.run(["squeue", "-h", "-t", "pending"]).stdout, "verify's jobs")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert not bed.run(["squeue", "-h", "-t", "pending"]).stdout
    assert [job["id"] for job in user.json("status")] == [hog]


@pool("kubernetes")
def test_kubernetes_proves_a_card_that_comes_free_late(user, bed):
    image = ["--image", bed.env["TEST_IMAGE"]]
    hog = user.submit("--gpus=1", *image, "--", "sleep", "600")
    user.until_state(hog, "running")
    process = user.start("verify", "--size=100", *image, "--json")
    assert any("1 of 2" in line for line in process.stderr)
    until(lambda: len(bed.pool.kubectl("get", "jobs", "-o=name").split()) == 1, "verify to wait")
    user.gpulane("cancel", hog)
    report = json.loads(process.communicate()[0])
    user.gpulane("clean", hog)
    assert report["summary"].startswith("2 of 2 GPUs proved")
    assert having(report, "pass") >= {(name, "gpu1") for name in ("count", "no-gpu")}
    # The cancelled Pod may go so slowly that no two trials overlap.
    assert ("distinct", "gpu1") in having(report, "pass") | having(report, "skip")
    assert "every GPU" in check_of(report, "isolation", "warn")["message"]
    assert not bed.pool.kubectl("get", "jobs", "--output=name")


@pool("kubernetes")
def test_an_image_that_cannot_be_pulled_is_no_failed_card(user, bed):
    report = verify(user, "--image=absent/image:1", "--drain", bed.env["TEST_CLUSTER"], code=1)
    assert having(report, "fail") == {("job", "gpu1")} and report["drained"] == []
    assert "can't be pulled" in check_of(report, "job")["message"]
    assert report["partial"] and [cell["outcome"] for cell in report["grid"]] == ["untested"] * 2


@pool("kubernetes", fault="dead-gpu")
def test_a_dead_gpu_on_kubernetes_is_drained(user, bed):
    words = ["--image", bed.env["TEST_IMAGE"], "--drain", bed.env["TEST_CLUSTER"]]
    try:
        check = check_of(verify(user, *words, code=1), "compute")
        after = verify(user, *words, code=1)
    finally:
        bed.pool.kubectl("taint", "node", "gpu1", "gpulane/node-drain-")
    assert (check["host"], check["gpu"]) == ("gpu1", uuids("gpu1", 2)[1])
    assert after["counts"]["drained"] == 2 and having(after, "fail") == {("advertised", "gpu1")}


@pool("dirac")
def test_a_grid_is_sampled(user):
    report = verify(user)
    assert "proved in a sample of 1 site" in report["summary"]
    assert report["partial"] and report["sampled"]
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


@pool("slurm", site="no-gres")
def test_a_site_that_counts_no_gpus_is_tested_host_by_host(user):
    report = verify(user)
    assert report["summary"].startswith("4 of 4 GPUs proved on 2 hosts") and not report["partial"]


@POOLS["htcondor"]
def test_a_card_that_only_a_deep_test_fails_is_drained_alone(user, bed):
    file = bed.env["TEST_CLUSTER"]
    with returned(user, file, "gpu2"), broken(bed, "bad-memory"):
        report = verify(user, "--host=gpu2", "--deep=memory,copy", "--drain", file, code=1)
        until(lambda: "drained" in user.gpulane("gpus").stdout, "the collector to hear of it")
        after = verify(user, "--host=gpu2", code=1)
    assert ("deep.copy", "gpu2") in having(report, "pass")
    [drained] = report["drained"]
    assert (drained["gpu"], drained["is_whole"]) == (LAST, False)
    assert drained["reason"].startswith("verify: deep.memory: ")
    assert after["summary"].startswith("1 of 2 GPUs proved on 1 host. The proof is partial: 1 dr")
    assert "deep.memory" in check_of(after, "advertised", "fail")["message"]


@POOLS["gridengine"]
def test_a_queue_that_its_calendar_has_closed_is_no_fault(user, bed):
    bed.admin(r"""
        printf 'calendar_name off\nyear NONE\nweek mon-sun=off\n' >/run/off
        qconf -sq cuda.q | sed 's/^qname.*/qname night.q/' >/run/night
        qconf -Acal /run/off; qconf -rattr queue calendar off cuda.q@gpu1""")
    try:
        report = verify(user)
        bed.admin("qconf -Aq /run/night; qconf -rattr queue slots 4 night.q@gpu1")
        until(lambda: "drained" not in user.gpulane("gpus").stdout, "the night's queue to serve")
    finally:
        bed.admin(
            "qconf -purge queue calendar cuda.q@gpu1; qconf -dcal off; qconf -dq night.q || :"
        )
    assert report["partial"] and report["counts"]["drained"] == report["counts"]["proved"] == 2
    assert ("advertised", "gpu1") in having(report, "skip")


@POOLS["gridengine"]
def test_a_drain_that_reservations_pass_says_so(user, bed):
    file = bed.env["TEST_CLUSTER"]
    bed.admin(r"""
        printf 'name lab\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n' >/run/lab
        qconf -Aprj /run/lab; qconf -aattr exechost projects lab gpu2""")
    user.gpulane("targets", "add", "lab", "--scheduler=gridengine", "--project=lab", "--no-trial")
    try:
        with returned(user, file, "gpu2"), broken(bed, "dead-gpu"):
            report = verify(user, "--on=lab", "--host=gpu2", "--drain", file, code=1)
    finally:
        bed.admin("qconf -dattr exechost projects lab gpu2; qconf -dprj lab")
    assert "qmod -d '*@gpu2'" in check_of(report, "drain", "warn")["message"]


@POOLS["slurm"]
def test_drains_keep_to_the_cap_and_need_the_right_file(user, bed):
    text = bed.run(["cat", bed.env["TEST_CLUSTER"]]).stdout
    refusals = {
        "scheduler: htcondor\nnodes: {g: {hosts: gpu1, gpus: T4}}": "this file is for htcondor",
        text.replace("hosts: gpu", "hosts: other"): "none of the hosts",
        text.replace("user: root, ", ""): "can't be drained",
    }
    for content, said in refusals.items():
        assert (
            said in user.gpulane("verify", "--drain", user.write("c.yaml", content), code=2).stderr
        )
    assert not user.json("status")

    file = user.write("c.yaml", text + "health: {max_drained: 1}\n")
    with returned(user, file, "gpu1"), broken(bed, "missing-gpu"):
        hosts.describe_gpus(bed, "gpu1", CARDS["gpu1"], "wrong-result")
        try:
            first = verify(user, "--drain", file, code=1)
            second = verify(user, "--drain", file, code=1)
        finally:
            hosts.describe_gpus(bed, "gpu1", CARDS["gpu1"])
        nodes = user.json("node", "list", file)
    assert [node["state"] for node in nodes] == ["drained", "in_service"]
    assert "wrong result" in nodes[0]["reason"] and "Drained now: gpu1." in first["summary"]
    for report in (first, second):
        assert "the cap of 1 node" in check_of(report, "drain")["message"]
    assert second["drained"] == [] and second["counts"]["drained"] == 2


@pool("slurm", site="shared-gpus")
def test_a_card_that_shard_jobs_keep_busy_is_proved_through_a_shard(user, bed):
    words = ["--parsable", "--output=/dev/null", "--gres=shard:1", "--mem=100", "--wrap=sleep 600"]
    hog = bed.run(["sbatch", "--nodelist=gpu2", *words]).stdout.strip()
    try:
        until(lambda: "busy" in user.gpulane("gpus").stdout, "the shard's job")
        report = verify(user, "--host=gpu2")
    finally:
        bed.run(["scancel", hog])
    assert [(cell["outcome"], cell["shares"]) for cell in report["grid"]] == [("proved", 4)] * 2
    assert "than shares" in check_of(report, "distinct", "pass")["message"]
