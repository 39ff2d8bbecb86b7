"""The queue on the stand-in driver, so that the real NVML code is what finds and watches cards."""

import os
import time

import pytest

from tests.harness import until

DEVICES = ("--", "printenv", "CUDA_VISIBLE_DEVICES")


def test_with_no_gpu_the_refusal_mentions_simulate(user, cards):
    cards(fault="no-driver")
    assert "--simulate" in user.gpulane("run", "--", "true", code=125).stderr
    assert user.json("run", "--gpus", "0", "--", "true")["simulated"] is False


def test_a_broken_driver_is_unreachable(user, cards):
    cards("T4", fault="driver-mismatch")
    assert "Reboot" in user.gpulane("submit", "--", "true", code=3).stderr


def test_a_card_that_another_program_uses_is_avoided_and_waited_for(user, cards):
    cards("T4 process=1:300", "T4 graphics=1:100")
    assert user.gpulane("run", *DEVICES).stdout == "1\n"
    both = user.submit("--gpus", "2", *DEVICES)
    assert "another program" in user.status(both)["reason"]
    assert user.gpulane("run", *DEVICES).stdout == "1\n"  # nothing is kept for it meanwhile
    cards("T4", "T4")
    user.gpulane("wait", both)


def test_a_desktop_that_holds_a_compute_context_leaves_the_card_free(user, cards):
    window, renderer = "process=1:40 graphics=1:40", "process=1:4000 graphics=1:4000"
    cards(f"T4 {renderer}", f"T4 {window} mode=exclusive", f"T4 {window}")
    assert user.gpulane("run", *DEVICES).stdout == "2\n"
    states = [gpu["state"] for gpu in user.json("gpus")["hosts"][0]["gpus"]]
    assert states == ["busy", "busy", "free"]


def test_a_program_can_be_ignored_by_the_name_that_why_gives(user, cards):
    server = user.popen(["sleep", "infinity"])
    cards(f"T4 process={server.pid}:300")
    job = user.submit(*DEVICES)
    told = user.gpulane("why", job).stdout
    assert f"(sleep {server.pid})" in told
    assert "--ignore NAME" in told
    user.gpulane("targets", "add", "local", "--scheduler", "local", "--ignore", "ollama,sleep")
    user.gpulane("cancel", job)
    assert user.gpulane("run", *DEVICES).stdout == "0\n"


def test_the_smallest_slice_that_fits_is_taken(user, cards):
    cards("A100-40GB mig=3g.20gb,2g.10gb,1g.5gb", "A100-40GB")
    uuids = {gpu["name"].split()[-1]: gpu["uuid"] for gpu in user.json("gpus")["hosts"][0]["gpus"]}
    assert user.gpulane("run", "--gpu-memory", "8GB", *DEVICES).stdout == uuids["2g.10gb"] + "\n"
    assert (
        user.gpulane("run", "--gpu-memory", "30GB", *DEVICES).stdout
        == uuids["A100-SXM4-40GB"] + "\n"
    )


def test_cards_are_shared_up_to_their_memory_unless_exclusive(user, cards, gate):
    cards("T4", "T4 mode=exclusive")
    job = user.submit("--array", "4", "--gpu-memory", "6GB", "--share", "-c", gate("go"))
    tasks = user.until_state(job, "running")["tasks"]
    assert [task["state"] for task in tasks] == ["running"] * 3 + ["pending"]
    assert tasks[0]["gpus"] == tasks[1]["gpus"] != tasks[2]["gpus"]


@pytest.mark.parametrize("reader", ["nvidia-smi", pytest.param("NVML", marks=pytest.mark.long)])
def test_status_shows_peak_memory_and_use_and_hints_at_an_idle_gpu(user, cards, gate, reader):
    cards("T4 used=1234 use=0", "T4 used=9000 use=80")
    if reader == "NVML":
        folders = user.env["PATH"].split(":")
        user.env["PATH"] = ":".join(f for f in folders if not os.path.exists(f"{f}/nvidia-smi"))
    job = user.submit("--array", "2", "-c", f"sleep 2; {gate('go')}")
    until(lambda: all(t["peak_gpu_memory_mib"] for t in user.status(job)["tasks"]), "samples")
    until(lambda: time.time() > max(t["started"] for t in user.status(job)["tasks"]) + 2, "2 s")
    assert "idle" not in user.gpulane("status", job).stdout  # they may still be starting up
    user.write("go", "")
    said = user.gpulane("wait", job).stderr
    assert "1 of 2 tasks left the GPU idle" in said and "start-up alone may explain" in said
    tasks = user.status(job)["tasks"]
    assert [(t["peak_gpu_memory_mib"], t["mean_gpu_use"]) for t in tasks] == [(1234, 0), (9000, 80)]
    assert "9,000 MiB" in user.gpulane("status", job).stdout
