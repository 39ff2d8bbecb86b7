"""The job that every kind of site must run: it computes on one GPU, with an input and an output."""

import json
from importlib.resources import files

PROBE = files("gpulane.checks.probe").joinpath("gpu_probe.py").read_text()


def run_main_job(user, *flags, **options):
    user.write("probe.py", PROBE)
    command = ["--input", "probe.py", "--output", "result", "-c", "python3 probe.py >result"]
    user.gpulane("run", *flags, *command, **options)
    computed = json.loads(user.read("result").partition(" ")[2])["gpus"]
    [task] = user.status("last")["tasks"]
    assert [gpu["uuid"] for gpu in computed] == task["gpus"] and len(computed) == 1
