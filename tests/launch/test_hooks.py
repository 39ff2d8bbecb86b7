"""The hooks: when they run, and that each scheduler's fit the launcher that they are put in."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.job.model import AsWritten, Job
from gpulane.launch.script import launcher
from gpulane.launch.shell import part
from gpulane.launch.site import Followed, Predecessor, Run, Site
from gpulane.schedulers.dirac import node as dirac
from gpulane.schedulers.dirac.settings import DiracSettings
from gpulane.schedulers.gridengine import node as gridengine
from gpulane.schedulers.htcondor import node as htcondor
from gpulane.schedulers.htcondor.config import ScheddConfig
from gpulane.schedulers.kubernetes.jobs import job_manifest
from gpulane.schedulers.slurm import node as slurm
from gpulane.schedulers.slurm.placement import SlurmPlacement
from gpulane.schedulers.slurm.request import Spelling

NONE = GpuRequest(count=0)
DEFINITION = re.compile(r"^(\w+)\(\) [{(]", re.MULTILINE)
HOOKS = DEFINITION.findall(part("hooks.sh"))
EARLIER = Followed(id="6", folder="/6", tasks=1, shape="files", submitted=0, wanted=("a",))
SHARED = Site(folder="/job", after=(Predecessor(id="6", folder="/6", round=1, count=1),))
WAY = Spelling(SlurmPlacement(), "gres", {})
LAUNCHERS = {
    "local": lambda run: launcher(run, Site(folder="/job", started_by="queue")),
    "slurm": lambda run: launcher(run, slurm.launch_site(SHARED, run.job, WAY, {})),
    "gridengine": lambda run: launcher(run, gridengine.launch_site(SHARED, run, "0", None, [])),
    "htcondor": lambda run: htcondor.launch_script(run, None, None, ScheddConfig()),
    "dirac": lambda run: dirac.launch_script(run, DiracSettings(), None),
    "kubernetes": lambda run: job_manifest.scripts(run, has_depot=True)["launch.sh"],
}


def fullest(scheduler):
    """A launcher with as many parts as one job can have. Half get the parts for a container."""
    image = "example.org/image" if scheduler in ("local", "slurm", "dirac") else None
    nodes = 2 if scheduler in ("local", "slurm") else 1
    job = Job(
        command="true", image=image, time_s=5, outputs=("*.pt",), rows=({"x": "1"},), nodes=nodes
    )
    return LAUNCHERS[scheduler](Run(id="7", token="t", job=job, follows=(EARLIER,), has_data=True))


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
@pytest.mark.parametrize("scheduler", [*LAUNCHERS, "as written", "direct"])
def test_each_scheduler_s_launcher_is_posix_sh(scheduler):
    # Left out: variables that only some jobs use, and files that exist only on the node.
    check = ["shellcheck", "--shell=sh", "--severity=warning", "--exclude=SC2034,SC1090", "-"]
    script = AsWritten(file_name="job", keys=("streams",), script="true")
    written = Run(id="7", token="t", job=Job(command="true", as_written=script, hand_over=False))
    text = fullest(scheduler) if scheduler in LAUNCHERS else LAUNCHERS["slurm"](written)
    if scheduler == "direct":
        large = Run(id="7", token="t", job=Job(command="true", array=100))
        text = launcher(large, Site(folder="/job", workdir="/", started_by="queue"))
    done = subprocess.run(check, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("scheduler", LAUNCHERS)
def test_only_hooks_are_defined_twice_and_every_function_that_is_called_exists(scheduler):
    text = fullest(scheduler)
    defined = Counter(DEFINITION.findall(text))
    assert {name for name, count in defined.items() if count > 1} <= {*HOOKS}
    commands = re.sub(r"\$\(\(.*\)\)", "", text)  # arithmetic names variables without a $
    called = re.findall(r"(?:^|[;&|(!]) *(gpulane_\w+)(?:[ )]|$)", commands, re.MULTILINE)
    assert {*called} <= {*defined}


def test_the_docs_describe_every_hook_and_every_public_name():
    page = (Path(__file__).parents[2] / "docs/launcher.md").read_text()
    public = {*re.findall(r"\bgpulane_\w+", "".join(map(fullest, LAUNCHERS)))}
    assert {*re.findall(r"`(gpulane_\w+)", page)} == public
    assert re.findall(r"^\| `(\w+)", page.split("## ")[2], re.MULTILINE) == HOOKS


def test_hooks_run_in_their_order_with_their_parameters_and_leave_the_task_s_environment(node):
    trace = node.root / "it's a $trace"
    untraced = ("offered_gpus", "on_each_node", "new_allocation", "on_record")
    untraced += ("on_warning", "is_spared", "dismiss_units")
    traced = [name for name in HOOKS if name not in untraced]
    hooks = [f'{name}() {{ echo {name} >>"$_hook_trace"; }}' for name in traced]
    site = {"hooks": tuple(hooks), "parameters": {"trace": str(trace)}}
    unit = node.unit("env; : >made", site | {"workdir": None, "carries": True}, gpus=NONE)
    assert unit.run() == 0
    assert trace.read_text().split() == traced
    assert not re.search(r"^(_gl_|gpulane_|_hook_)", unit.output(), re.MULTILINE)
