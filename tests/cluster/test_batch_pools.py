"""apply and revert on real schedulers that start without any GPU configuration."""

import json
from pathlib import Path
from shlex import quote
from tempfile import mkdtemp

import pytest

import testbed
from testbed.install import apt
from testbed.pools.slurm import Slurm
from tests.harness import User, until

pytestmark = pytest.mark.testbed
STATE = {
    "slurm": "(grep -r . /etc/slurm; ssh root@gpu2 grep -r . /etc/slurm) | sort; "
    "sinfo -N -o '%N %G %t'",
    "gridengine": "qconf -sc; qconf -sq '*.q'; qconf -se gpu1 | head -n 3; qconf -shgrpl; "
    "qselect -qs d; ls /usr/local/libexec 2>/dev/null | grep gpulane",
    "htcondor": "ls /etc/condor/config.d; condor_status -compact -af Machine TotalGPUs",
}


class Admin(User):
    def cluster(self, action, *words, file=None, **options):
        return self.gpulane(
            "cluster", action, file or self.bed.env["TEST_CLUSTER"], *words, **options
        )

    def steps(self, *words, **options):
        return json.loads(self.cluster("plan", "--json", *words, **options).stdout)["steps"]

    def sh(self, script):
        return self.bed.run(["sh", "-c", script], cwd=self.folder).stdout

    def state(self):
        return self.sh(f"{STATE[self.bed.name]}; ls /var/lib/gpulane/journals")

    def variant(self, old, new):
        text = Path(self.bed.env["TEST_CLUSTER"]).read_text()
        assert old in text
        return self.write("variant.yaml", text.replace(old, new))


@pytest.fixture(scope="module", params=list(STATE))
def bare(request):
    apt("sudo")
    with testbed.start(request.param, bare=True) as bed:
        yield bed


@pytest.fixture
def admin(bare):
    with Admin(Path(mkdtemp(dir=bare.workdir)), bare) as someone:
        yield someone


def test_from_bare_to_verified_and_back(admin):
    start = admin.state()
    assert not any(host["gpus"] for host in admin.json("gpus")["hosts"])
    assert admin.steps() and admin.state() == start

    admin.cluster("apply", "--yes", "--hosts", "gpu1")
    hosts = admin.json("gpus")["hosts"]
    assert {host["host"]: len(host["gpus"]) for host in hosts if host["gpus"]} == {"gpu1": 2}
    assert admin.steps("--hosts", "gpu1") == []

    admin.cluster("apply", "--yes")
    assert admin.json("verify", "--size=100")["ok"]
    assert admin.steps() == []
    draft = admin.gpulane("cluster", "init").stdout
    assert f"scheduler: {admin.bed.name}" in draft and '"a100' in draft.lower()
    PARTICULARS[admin.bed.name](admin)

    admin.cluster("revert", "--yes")
    assert admin.state() == start


def grid_engine_assigns_devices_to_plain_jobs(admin):
    admin.bed.pool.clear()  # verify's jobs give up their slots a moment after their results
    queues = admin.sh("qstat -f | awk '/@/ { print $1, $3 }' | sort").split("\n")
    assert queues[:-1] == [
        f"{q}@gpu{n} 0/0/{s}" for q, s in (("all.q", 6), ("cuda.q", 8)) for n in (1, 2)
    ]
    admin.write("job.sh", '#!/bin/sh\necho "[$CUDA_VISIBLE_DEVICES] $1"\nexec sleep "$2"\n')

    def start(name, options, seconds):
        job = admin.sh(
            f"qsub -terse -cwd -j y -o {name} -l h=gpu1 {options} job.sh 'a  b' {seconds}"
        )
        log = admin.folder / name
        return job.strip(), until(lambda: log.exists() and log.read_text(), name)

    first, second = (start(name, "-l gpu=1,cuda", 600) for name in ("first", "second"))
    assert (first[1], second[1], start("none", "", 0)[1]) == (
        "[0] a  b\n",
        "[1] a  b\n",
        "[] a  b\n",
    )
    admin.sh(f"qdel {first[0]}")
    assert start("third", "-l gpu=1,cuda", 0)[1] == "[0] a  b\n"
    admin.sh(f"qdel {second[0]}")
    assert admin.sh("qrsh -now no -l gpu=2,cuda,h=gpu2 'echo $CUDA_VISIBLE_DEVICES'") == "0,1\n"


def slurm_takes_typed_requests_and_sudo_serves_for_root(admin):
    assert (
        admin.sh("srun --gres=gpu:a100:2 printenv SLURMD_NODENAME CUDA_VISIBLE_DEVICES")
        == "gpu2\n0,1\n"
    )
    bed = admin.bed
    bed.admin(
        "cat >>~researcher/.ssh/config",
        "Host gpu1 gpu2\n  User root\n  Port 2222\n  HostKeyAlias submit\n",
    )
    here = admin.variant("controller: submit, user: root, ", "")
    assert "sudo" in admin.cluster("plan", file=here, code=2).stderr
    bed.write("/etc/sudoers.d/admin", f"{bed.user} ALL=NOPASSWD: ALL\n", 0o440)
    assert admin.steps(file=here) == []


def htcondor_keeps_cpus_for_gpu_jobs(admin):
    reserving = admin.variant("cpus: 8\n", "cpus: 8\nreserved_cpus: 2\n")
    admin.cluster("apply", "--yes", "--hosts", "gpu1", file=reserving)

    def submit(cpus, gpus):
        keys = f'request_cpus={cpus}\nrequest_gpus={gpus}\nrequirements=Machine=="gpu1"'
        admin.write("job", f"executable=/bin/true\nlog=log\n{keys}\nqueue\n")
        return admin.sh("condor_submit -terse job").split()[0]

    greedy = submit(7, 0)
    for job in (submit(6, 0), submit(8, 1)):
        assert "All jobs done" in admin.sh(f"condor_wait -wait 100 log {job}")
    assert admin.sh(f"condor_q -af JobStatus {greedy}; condor_rm {greedy}").split()[0] == "1"


PARTICULARS = {
    "gridengine": grid_engine_assigns_devices_to_plain_jobs,
    "slurm": slurm_takes_typed_requests_and_sudo_serves_for_root,
    "htcondor": htcondor_keeps_cpus_for_gpu_jobs,
}


def test_a_disruptive_step_waits_for_the_running_job(admin):
    """On Grid Engine only a revert is disruptive."""
    name = admin.bed.name
    if name == "slurm":  # unlike the other host, this one has a copy of the files
        copy = "cp -a /etc/slurm /run/own; mount --bind /run/own /etc/slurm"
        admin.bed.admin(copy, host="gpu2")
    start = admin.state()
    if name == "gridengine":
        admin.cluster("apply", "--yes")
    gate = Path(mkdtemp(dir=admin.bed.scratch))
    gate.chmod(0o777)
    wait = f"touch {gate}/began; until [ -e {gate}/go ]; do sleep 0.2; done"
    last_node = ["--host=gpu2"] * (name == "slurm")
    job = admin.submit("--gpus", "0", *last_node, "--", "sh", "-c", wait)
    until((gate / "began").exists, "the job to begin")

    action = "revert" if name == "gridengine" else "apply"
    words = ("cluster", action, admin.bed.env["TEST_CLUSTER"], "--yes")
    killed = admin.start(*words)
    assert any("waiting until it is idle" in line for line in killed.stderr)
    killed.kill()
    rerun = admin.start(*words)
    assert any("waiting until it is idle" in line for line in rerun.stderr)
    assert admin.status(job)["state"] == "running"
    if name == "slurm":  # the first batch is done, and back at work
        assert admin.sh("srun --gres=gpu:t4:1 printenv SLURMD_NODENAME") == "gpu1\n"

    (gate / "go").touch()
    assert rerun.wait(180) == 0, rerun.stderr.read()
    admin.gpulane("wait", job)
    if action == "apply":
        assert admin.steps() == []
        admin.cluster("revert", "--yes")
    assert admin.state() == start


def test_slurm_confines_a_job_to_its_own_devices(monkeypatch):
    monkeypatch.setattr(Slurm, "cgroups", True)
    with testbed.start("slurm", bare=True) as bed, Admin(bed.workdir, bed) as admin:
        admin.cluster("apply", "--yes", file=admin.variant("confine: false", "confine: true"))
        script = "for n in 0 1; do (: </dev/nvidia$n) 2>&1; done | grep -c 'not permitted'"
        closed = [admin.sh(f"srun --gres=gpu:{n} sh -c {quote(script)}") for n in (0, 1, 2)]
    assert closed == ["2\n", "1\n", "0\n"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.pool(n)) for n in STATE])
def test_the_rendered_files_of_a_healthy_pool_leave_nothing_to_plan(user, bed, name):
    user.gpulane("cluster", "plan", bed.env["TEST_CLUSTER"], "--exit-code")


@pytest.mark.pool("htcondor")
def test_htcondors_other_forms_give_the_same_settings(user, bed):
    user.gpulane("cluster", "render", bed.env["TEST_CLUSTER"], "--out", ".")
    user.write("site", "STARTD_CRON_JOBLIST = OWN\nSTARTD_DETECT_GPUS =\n")
    names = (
        "MACHINE_RESOURCE_INVENTORY_GPUs STARTD_CRON_JOBLIST STARTD_CRON_GPUs_MONITOR_METRICS "
        "STARTD_CRON_GPUs_MONITOR_CONDITION ENVIRONMENT_FOR_AssignedGPUs SLOT_TYPE_1_PARTITIONABLE"
    )

    def ask(files, first="", names=names):
        script = f"cat {files} >all; {first} CONDOR_CONFIG=all condor_config_val {names}"
        return bed.run(["sh", "-c", script], cwd=user.folder).stdout

    plain, switched = ask("site htcondor/t4/90-*"), "htcondor/t4/switched.conf"
    assert "condor_gpu_discovery" in plain and "OWN GPUs_MONITOR" in plain
    assert ask("site", ". htcondor/t4/exports.env;") == plain
    for value in ("1", "true", "on", "YES", "2", "yes please", '"', "$(", "a:b", "-1", "é"):
        assert ask(f"site {switched}", f"WANT_GPU_FEATURES={quote(value)}") == plain
    finders = "STARTD_DETECT_GPUS MACHINE_RESOURCE_INVENTORY_GPUs SLOT_TYPE_1"
    assert "-properties" in ask("/dev/null", names=finders)
    for off in ("", *(f"WANT_GPU_FEATURES={word}" for word in ("", "0", "false", "No", "OFF"))):
        assert ask(switched, off, finders).split() == ["100%"]
