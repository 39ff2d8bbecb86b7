"""Drains, the health check, shards and MIG slices on one real Slurm."""

import json
from pathlib import Path
from tempfile import mkdtemp

import pytest

from gpulane.cluster.health.script import PATH
from testbed import driver
from testbed.admin import RESTART
from testbed.batch import CARDS
from testbed.hosts import DESCRIPTION, describe_gpus
from tests.cluster.test_slurm_sites import NODES, Admin, reshapeable_pool
from tests.harness import until

pytestmark = [pytest.mark.testbed, pytest.mark.xdist_group("slurm-upkeep")]
MAIN = """\
GresTypes=gpu
NodeName=gpu1 CPUs=8 RealMemory=16384 Gres=gpu:t4:2
NodeName=gpu2 CPUs=8 RealMemory=16384 Gres=gpu:a100:2
PartitionName=gpu Nodes=ALL Default=YES
"""
GRES = """\
NodeName=gpu1 Name=gpu Type=t4 File=/dev/nvidia[0-1]
NodeName=gpu2 Name=gpu Type=a100 File=/dev/nvidia[0-1]
"""
# Each host has a /run of its own.
SITE_HOOK = '#!/bin/sh\necho "$0 $# $SLURMD_NODENAME $(/usr/bin/env | grep -c ^PATH=)" >>/run/ran\n'
ODD = 'it\'s "$(x)"; # \\ | é [a@1] Comment=x (by health)'
METRICS = "/run/health.prom"
NHC = "NHC: /tmp is full"


class Keeper(Admin):
    def site(self, more="", health=None):
        for host in NODES:
            describe_gpus(self.bed, host, CARDS[host])
            self.bed.admin("rm -rf /run/ran /var/lib/gpulane-health/*", host=host)
        self.reshape(MAIN + more, {"gres.conf": GRES})
        self.adopt()
        self.content |= {} if health is None else {"health": health}
        return list(self.content["nodes"].values())

    def node(self, action, *words, **options):
        return self.gpulane("node", action, self.words("plan")[2], *words, **options)

    def drains(self, host):
        nodes = json.loads(self.node("list", "--json").stdout)
        found = next(node for node in nodes if node["host"] == host)
        return [(drain["by"], drain["reason"]) for drain in found["drains"]]

    def reason(self, host):
        return self.nodes()[host].reason

    def ran(self, host, name):
        """What the site's script of this name has noted, each time that it ran."""
        lines = self.bed.admin("cat /run/ran 2>/dev/null || :", host=host).splitlines()
        return [line for line in lines if line.startswith(f"/etc/slurm/{name} ")]

    def check(self, *hosts):
        """Run the check once on each, at the same moment, as Slurm's hook does."""
        for process in [self.bed.popen([PATH], root=True, host=host) for host in hosts]:
            process.communicate(timeout=180)

    def until_idle(self):
        until(lambda: all(n.states == {"IDLE"} for n in self.nodes().values()), "epilogs to end")

    def start_job(self, host, gres):
        """A job that ends well once the file `end` is there."""
        loop = "echo up; until [ -e end ]; do sleep 0.1; done; echo done"
        job = self.popen(["srun", "-w", host, f"--gres={gres}", "sh", "-c", loop])
        assert job.stdout.readline() == "up\n"
        return job

    def end_jobs(self, jobs):
        end = self.write("end", "")
        assert all(job.stdout.read() == "done\n" and job.wait() == 0 for job in jobs)
        end.unlink()


@pytest.fixture(scope="module")
def pool():
    yield from reshapeable_pool(mig=True)


@pytest.fixture
def admin(pool):
    with Keeper(Path(mkdtemp(dir=pool.workdir)), pool) as someone:
        yield someone


def test_a_broken_card_is_drained_beside_running_jobs_and_the_sites_own_hooks(admin):
    bed = admin.bed
    for name in ("nhc", "epilog.sh"):
        bed.write(f"/usr/local/sbin/{name}", SITE_HOOK.replace("$0", f"/etc/slurm/{name}"), 0o755)
    own = "HealthCheckProgram=/usr/local/sbin/nhc\nHealthCheckInterval=2\n"
    admin.site(f"{own}Epilog=/usr/local/sbin/epilog.sh\n", health={"prometheus": METRICS})
    start = admin.state()
    refusal = admin.cluster("apply", "--hosts", "gpu2", code=2).stderr
    assert "nhc stops running on gpu1" in refusal and "--allow unchecked" in refusal
    assert admin.state() == start
    jobs = [admin.start_job("gpu1", "gpu:1"), admin.start_job("gpu2", "gpu:1")]
    assert admin.drained_by("apply") == []
    admin.cluster("plan", "--exit-code")

    def last_check():
        return bed.admin(f"stat -c %y {METRICS} 2>/dev/null || :", host="gpu2")

    def is_drained():
        ended = last_check()
        if not (reason := admin.reason("gpu2")):
            missed.add(ended)
            assert len(missed) <= 2, "two checks have ended since the card broke"
        return reason

    until(last_check, "the first check")
    describe_gpus(bed, "gpu2", CARDS["gpu2"], "dead-gpu")
    missed = {last_check()}
    until(is_drained, "the drain")
    [(by, reason)] = admin.drains("gpu2")
    assert by == "health" and "fails to compute" in reason and reason in admin.reason("gpu2")
    assert set(admin.ran("gpu2", "nhc")) == {"/etc/slurm/nhc 0 gpu2 0"} and not admin.drains("gpu1")
    waiting = admin.submit("--gpus", "A100:1", "--", "hostname")
    assert "did not compute" in admin.node("return", "gpu2", code=1).stderr
    admin.end_jobs(jobs)
    assert admin.status(waiting)["state"] == "pending" and admin.drains("gpu2") == [(by, reason)]
    until(lambda: "drained" in admin.gpulane("status", waiting).stdout.lower(), "the job's reason")
    until(lambda: admin.ran("gpu1", "epilog.sh"), "the site's epilog")

    describe_gpus(bed, "gpu2", CARDS["gpu2"])
    admin.node("return", "gpu2")
    admin.until_state(waiting, "succeeded")

    # A node without any of the files that only GPU nodes get is not drained by their absence.
    admin.until_idle()
    bed.admin(f"mv {PATH} /usr/local/sbin/epilog.s+ /run")
    assert admin.sh("srun -w gpu1 --gres=gpu:1 hostname") == "gpu1\n"
    admin.until_idle()
    before = len(admin.ran("gpu1", "nhc"))
    until(lambda: len(admin.ran("gpu1", "nhc")) > before, "the site's own check")
    bed.admin(f"mv /run/gpulane-health {PATH}; mv /run/epilog.s+ /usr/local/sbin")

    assert admin.drained_by("revert") == [] and admin.state() == start
    assert not bed.admin(f"ls {PATH} /usr/local/sbin/epilog.s+ 2>/dev/null || :")


def test_each_fault_the_cap_the_check_after_a_job_and_the_drains_of_others(admin):
    bed = admin.bed
    t4, _ = admin.site(health={"period": "12h", "max_drained": 1})
    admin.cluster("apply")

    def resume(*hosts):
        for host in hosts:
            describe_gpus(bed, host, CARDS[host])
            bed.run(["scontrol", "update", f"NodeName={host}", "State=RESUME"], root=True)

    job = admin.start_job("gpu2", "gpu:2")
    describe_gpus(bed, "gpu2", CARDS["gpu2"], "wrong-result")
    admin.check("gpu2")
    assert not admin.reason("gpu2")  # it doesn't compute on a job's cards
    admin.end_jobs([job])
    assert "wrong" in until(lambda: admin.reason("gpu2"), "the check after the job")

    for fault, cause in (
        ("lost-gpu", "is lost"),
        ("missing-gpu", "1 of its 2"),
        ("no-driver", "driver"),
    ):
        resume("gpu2")
        bed.write(DESCRIPTION, driver.describe("gpu2", CARDS["gpu2"], fault), host="gpu2")
        admin.check("gpu2")
        assert cause in admin.reason("gpu2"), fault

    resume("gpu2")
    for host in NODES:
        describe_gpus(bed, host, CARDS[host], "driver-mismatch")
    admin.check(*NODES)
    assert sum("version" in admin.reason(host) for host in NODES) == 1
    unlisted = "can't be listed: nvidia-smi -L fails: Failed to initialize NVML"
    assert unlisted in admin.node("drain", "gpu2", "--gpu=1", "--reason=x", code=2).stderr
    assert unlisted in admin.node("list").stderr
    resume(*NODES)

    bed.admin(["scontrol", "update", "NodeName=gpu2", "State=DRAIN", f"Reason={NHC}"])
    describe_gpus(bed, "gpu2", CARDS["gpu2"], "dead-gpu")
    admin.check("gpu2")
    assert admin.reason("gpu2") == NHC
    describe_gpus(bed, "gpu2", CARDS["gpu2"])
    assert "the host is drained" in admin.node("drain", "gpu2", "--gpu=1", "--reason", ODD).stderr
    bed.admin([RESTART, "slurmctld"])
    until(lambda: "is UP" in admin.sh("scontrol ping"), "slurmctld")
    assert admin.drains("gpu2")[:2] == [("command", ODD), ("other", NHC)]
    assert "Comment=x" in admin.gpulane("gpus").stdout
    assert NHC in admin.node("return", "gpu2", code=1).stderr and admin.reason("gpu2") == NHC
    resume("gpu2")

    # A drain that comes while a roll-out waits outlasts it, and hides none of the roll-out's.
    job = admin.start_job("gpu1", "gpu:1")
    t4["shares"] = 3
    applying = admin.start(*admin.words("apply"))
    assert any("waiting until it is idle" in line for line in applying.stderr)
    assert "apply" in admin.node("return", "gpu1", code=1).stderr
    admin.node("drain", "gpu1", "--reason", "fan")
    admin.end_jobs([job])
    assert applying.wait(180) == 0 and admin.drains("gpu1") == [("command", "fan")]
    admin.node("return", "gpu1")

    jobs = [admin.start_job("gpu1", "shard:3"), admin.start_job("gpu1", "shard:1")]
    assert admin.sh("srun -w gpu1 --gres=shard:1 printenv CUDA_VISIBLE_DEVICES") == "1\n"
    describe_gpus(bed, "gpu1", CARDS["gpu1"], "wrong-result")
    admin.check("gpu1")
    assert not admin.reason("gpu1")  # a job still has a share of that card
    admin.end_jobs(jobs)
    assert "wrong" in until(lambda: admin.reason("gpu1"), "the check after the last job")


def test_the_sites_epilog_drains_as_before_and_the_checks_removal_does_not(admin):
    # It waits for a file, and then exits with the code in it.
    own = "#!/bin/sh\nuntil [ -s /run/code ]; do sleep 0.1; done; exit $(cat /run/code)\n"
    admin.bed.write("/run/epilog.d/site", own, 0o755, host="gpu1")
    admin.site("Epilog=/run/epilog.d/*\n", health={"period": "12h"})
    admin.cluster("apply")
    admin.sh("srun -w gpu1 --gres=gpu:1 true")
    admin.content["health"]["after_job"] = False
    applying = admin.start(*admin.words("apply"))
    waits = "grep -ls 'completin[g]' /proc/*/cmdline || :"
    until(lambda: applying.poll() is not None or admin.bed.admin(waits, host="gpu1"), "the wait")
    admin.bed.write("/run/code", "0", host="gpu1")
    assert applying.wait(180) == 0
    admin.until_idle()
    assert admin.bed.admin("ls /run/epilog.d", host="gpu1") == "site\n"

    admin.cluster("revert", "--last")
    admin.bed.write("/run/code", "1", host="gpu1")
    admin.sh("srun -w gpu1 --gres=gpu:1 true")
    assert until(lambda: admin.reason("gpu1"), "the drain") == "Epilog error"


def test_shares_and_slices_come_and_go(admin):
    t4, a100 = admin.site()
    start = admin.state()
    t4["shares"] = 4
    a100["mig"] = {1: ["3g.20gb", "1g.5gb:2"]}
    assert "confine: true" in admin.cluster("plan", code=2).stderr
    admin.content["slurm"] = {"confine": True}
    admin.cluster("apply")
    admin.cluster("plan", "--exit-code")
    assert [sorted(gres.replace("shard:t4", "shard").split(",")) for gres in admin.gres()] == [
        ["gpu:t4:2", "shard:8"],
        ["gpu:1g.5gb:2", "gpu:3g.20gb:1", "gpu:a100:1"],
    ]
    applied = admin.state()
    job = admin.start_job("gpu2", "gpu:1g.5gb:1")
    listed = admin.gpulane("run", "--gpus", "1g.5gb:1", "--", "nvidia-smi", "-L").stdout
    assert listed.count("UUID: MIG-") == 1 and "1g.5gb" in listed
    admin.end_jobs([job])
    assert "6 of 6 GPUs proved" in admin.gpulane("verify").stdout

    del a100["mig"]
    assert "'mig' is gone" in admin.cluster("plan", code=2).stderr
    a100["mig"] = {1: ["1g.5gb:3"]}
    admin.cluster("apply")
    assert "gpu:1g.5gb:3" in admin.gres()[1]
    admin.cluster("revert", "--last")
    assert admin.state() == applied
    assert "3g.20gb" in admin.sh("srun --gres=gpu:3g.20gb:1 nvidia-smi -L")
    admin.cluster("revert")
    assert admin.state() == start
    assert "MIG" not in admin.sh("srun -w gpu2 --gres=gpu:a100:2 nvidia-smi -L")
