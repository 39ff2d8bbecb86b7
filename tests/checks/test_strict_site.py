"""A new user's first day on the strictest Slurm site, from a laptop and with one login."""

import pytest

from gpulane.checks.probe.record import find_records
from gpulane.checks.probe.run import Options, script
from testbed import driver

pytestmark = pytest.mark.pool("slurm", site="strict")


def logins(bed):
    return bed.log("sshd").read_text().count("Accepted keyboard-interactive")


def test_one_code_serves_jobs_bare_and_in_an_image_and_a_strict_verify(user, bed):
    before = logins(bed)
    asks = {"SSH_ASKPASS": bed.env["TEST_ONE_TIME_CODE"], "SSH_ASKPASS_REQUIRE": "force"}
    settings = ["--ssh", bed.env["TEST_SSH"], "--account", "lab", "--default", "time=10m"]
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", *settings, env=asks)
    user.env["GPULANE_TARGET"] = "hpc"

    user.write("probe.sh", script(Options(size=64)))
    image = ["--image", bed.env["TEST_IMAGE"]]
    jobs = {}
    for name, flags in {"any": [], "a100": ["--gpus", "A100:1"], "image": image}.items():
        files = ["--input", "probe.sh", "--output", f"{name}.txt"]
        jobs[name] = user.submit(*flags, *files, "-c", f"sh probe.sh >{name}.txt")
    user.gpulane("wait", *jobs.values())
    for name, job in jobs.items():
        [record] = find_records(user.read(f"{name}.txt"))
        [gpu], [task] = record.gpus, user.status(job)["tasks"]
        assert (gpu.status, [gpu.uuid]) == ("computed", task["gpus"])
        assert gpu.uuid in driver.uuids("gpu2" if name == "a100" else task["host"], 2)

    report = user.json("verify", "--strict", "--size", 64, *image)
    assert report["summary"].startswith("4 of 4 GPUs proved on 2 hosts, bare and in a container")
    passed = {check["id"] for check in report["checks"] if check["status"] == "pass"}
    assert {"isolation", "no-gpu", "distinct", "container.isolation"} <= passed
    assert logins(bed) == before + 1
