"""Drains, the health check and MIG on a real Grid Engine, whose GPUs worked before gpulane came."""

import re
from pathlib import Path
from tempfile import mkdtemp

import pytest

import testbed
from gpulane.schedulers.gridengine.setup.cell import READ_CELL, SgeCell
from gpulane.schedulers.gridengine.setup.health.node import RUN
from testbed.batch import CARDS
from testbed.hosts import describe_gpus
from tests.cluster.test_gridengine_sites import STATE, GridAdmin
from tests.harness import until

pytestmark = pytest.mark.testbed
EVERYTHING = f"""{STATE}; qconf -sh -ss -sul; qconf -sprjl 2>&1 || :; ls /usr/local/libexec
for host in global $(qconf -sconfl); do qconf -sconf $host; done"""
FILE = """scheduler: gridengine
access: {controller: submit, user: root}
nodes:
  t4: {hosts: gpu1, gpus: "T4:2"}
  a100: {hosts: gpu2, gpus: "A100:2"}
"""
# A global load sensor, and a global epilog that runs as root and asks once for a second run.
SITE_HOOKS = r"""
printf '#!/bin/sh\nwhile read x; do echo begin; echo $HOST:own:$(date +%%s); echo end; done\n' \
    >/usr/local/bin/own-sensor
printf '#!/bin/sh\necho "epilog $(id -un) $*"\n[ "$JOB_NAME$RESTARTED" != again0 ] || exit 99\n' \
    >/usr/local/bin/own-epilog
chmod 755 /usr/local/bin/own-*; mkdir -p /run/conf
configure() {
    qconf -sconf | sed "s#^load_sensor.*#load_sensor $1#; s#^epilog.*#epilog $2#" >/run/conf/global
    qconf -Mconf /run/conf/global
}
"""
REASON = """a "b" 'c' # {d} ; $(touch x) \\ é 日本 %41 <e> & [f], g=h""".ljust(499, "…") + "\\"
JOB = """#!/bin/sh
echo "[$(hostname) $CUDA_VISIBLE_DEVICES]"
until [ -e "$JOB_NAME.go" ]; do sleep 0.2; done
echo unharmed
"""


class Keeper(GridAdmin):
    def nodes(self):
        return {node["host"]: node for node in self.json("node", "list", "file.yaml")}

    def drained(self):
        return {host: n["reason"] for host, n in self.nodes().items() if n["state"] == "drained"}

    def node(self, action, *words, **options):
        return self.gpulane("node", action, "file.yaml", *words, **options)

    def apply(self, text, *words, **options):
        return self.cluster("apply", self.write("file.yaml", text), "--yes", *words, **options)

    def apply_anew(self, text, *words):
        """Apply other settings, and wait until each execd has restarted the check with them."""

        def starts():
            stat = ["stat", "-c", "%y", f"{RUN}/socket"]
            return [self.bed.run(stat, host=host).stdout for host in CARDS]

        earlier = starts()
        self.apply(text, *words)
        until(lambda: all(map(str.__gt__, starts(), earlier)), "the load sensors' restart")

    def job(self, name, options):
        self.write("job.sh", JOB)
        return self.sh(f"qsub -terse -cwd -j y -N {name} -o {name} {options} job.sh").strip()

    def end(self, name):
        self.write(f"{name}.go", "")
        until(lambda: "exit_status" in self.sh(f"qacct -j {name}"), f"{name} to end")
        return (self.folder / name).read_text()

    def fault(self, host, fault):
        describe_gpus(self.bed, host, CARDS[host], fault)

    def await_checks(self, host, count):
        """Wait until this many more checks have ended on a host. Each writes the metrics anew."""
        for _ in range(count):
            self.bed.admin("rm -f /run/gpu.prom", host=host)
            until(
                lambda: not self.bed.run(["ls", "/run/gpu.prom"], host=host).returncode, "a check"
            )

    def reserve(self):
        """The id of a new advance reservation on gpu2, or nothing if it is refused."""
        asking = "qrsub -u researcher -d 600 -l gpu=0,cuda,h=gpu2 2>&1 || :"
        return "".join(re.findall(r"reservation (\d+) has been granted", self.root(asking)))

    def record(self, host):
        return self.bed.run(["cat", f"{RUN}/spool/gpulane-drain"], host=host).stdout


@pytest.fixture(scope="module")
def pool():
    with testbed.start("gridengine") as bed:
        bed.admin("qconf -au researcher arusers")
        yield bed


@pytest.fixture
def admin(pool):
    with Keeper(Path(mkdtemp(dir=pool.workdir)), pool) as someone:
        someone.write("file.yaml", FILE)
        yield someone
    pool.run(["qdel", "-f", "-u", "*"], root=True)


def health(keys=""):
    return f"{FILE}health: {{period: 1s, prometheus: /run/gpu.prom, {keys}}}\n"


def test_a_drain_keeps_its_reason_and_spares_an_admins(admin):
    start = admin.root(EVERYTHING)
    said = admin.node("drain", "gpu2", "--gpu", "1", "--reason", REASON)
    assert "the host is drained" in said.stderr and admin.drained() == {"gpu2": REASON}
    assert not admin.can_run("-l gpu=1,cuda,h=gpu2", "p") and admin.can_run("-l gpu=1,cuda", "p")
    cards = admin.json("gpus")["hosts"][1]["gpus"]
    assert all(card["drained"] and REASON in card["holder"] for card in cards)
    admin.root("qmod -d cuda.q@gpu2")
    assert "its GPU queues are disabled" in admin.node("return", "gpu2", code=1).stderr
    assert admin.sh("qselect -qs d") == "cuda.q@gpu2\n" and admin.root(EVERYTHING) == start
    admin.root("qmod -e cuda.q@gpu2; quota theirs 'hosts gpu1 to slots=0'")
    assert "the quota set theirs" in admin.node("return", "gpu1", code=1).stderr
    admin.root("qconf -drqs theirs")
    assert admin.drained() == {}


def test_a_drain_holds_for_advance_reservations(admin):
    start, reservation = admin.root(EVERYTHING), admin.reserve()
    job = admin.job("reserved", f"-h -ar {reservation} -l gpu=0,cuda")
    admin.node("drain", "gpu2", "--reason", "a new fan")
    admin.sh(f"qrls {job}")
    admin.job("other", "-l gpu=1,cuda")
    assert admin.cards("other") == "[gpu1 0]\n"  # so the scheduler has seen both
    assert admin.sh("qstat -s p").count("reserved") == 1 and not admin.reserve()
    admin.root("qconf -drqs gpulane_command_gpu2")
    assert "the project gpulane_command_gpu2" in admin.drained()["gpu2"]
    admin.node("return", "gpu2")
    assert "unharmed" in admin.end("reserved") and admin.root(EVERYTHING) == start
    admin.end("other")
    admin.root(f"qrdel {reservation}")


def test_a_drains_project_is_told_from_the_sites_own(admin):
    admin.root(r"""
        printf 'name own\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n' >/run/own
        qconf -Aprj /run/own; qconf -aattr exechost projects own gpu1""")
    admin.node("drain", "gpu2", "--reason", "a new fan")
    cell = SgeCell.parse(admin.root(READ_CELL))
    assert [cell.objects[f"host {host}"]["projects"] for host in CARDS] == ["own", "NONE"]
    # The admin replaces the list, and lifts the drain by hand but for its project.
    admin.root("qconf -rattr exechost projects own gpu2; qconf -drqs gpulane_command_gpu2")
    assert admin.drained() == {}
    admin.root("qconf -rattr exechost projects NONE gpu1 gpu2")
    admin.root("qconf -dprj own,gpulane_command_gpu2; qconf -dul gpulane_command_gpu2")


def test_a_drains_project_lets_nobody_in(admin):
    for host in CARDS:
        admin.node("drain", host, "--reason", "a new fan")
        assert not admin.can_run(f"-P gpulane_command_{host}")
        assert [one["no_access"] for one in admin.json("gpus")["hosts"]] == [None, None]
    admin.gpulane("cancel", admin.submit("--", "true"))  # it waits, as under qsub
    admin.node("return", *CARDS)
    admin.root(r"""
        mkdir -p /run/conf; qconf -sconf >/run/conf/global; qconf -au nobody staff,guests
        printf 'name lab\noticket 0\nfshare 0\nacl staff guests\nxacl NONE\n' >/run/conf/lab
        sed -i 's/^enforce_project.*/enforce_project true/' /run/conf/global
        qconf -Aprj /run/conf/lab; qconf -Mconf /run/conf/global""")
    admin.node("drain", "gpu2", "--reason", "a new fan")
    admin.root("qconf -au researcher guests")
    assert admin.can_run("-P lab") and not admin.can_run("-P gpulane_command_gpu2")
    admin.node("return", "gpu2")
    admin.root("qconf -aattr exechost projects lab gpu2")
    assert "qmod -d '*@gpu2'" in admin.node("drain", "gpu2", "--reason", "a new fan").stderr
    assert admin.root("qconf -sprjl") == "lab\n"
    admin.node("return", "gpu2")
    sliced = admin.write("sliced.yaml", FILE.replace('"A100:2"', '"A100-40GB:2", mig: [3g.20gb]'))
    assert sum("qmod -d '*@gpu2'" in text for text in admin.plan(sliced)["warnings"]) == 1
    admin.root("""
        qconf -dattr exechost projects lab gpu2
        sed -i 's/^enforce_project.*/enforce_project false/' /run/conf/global
        qconf -Mconf /run/conf/global; qconf -dprj lab; qconf -dul staff,guests""")


def test_a_broken_card_goes_out_of_service_and_comes_back_after_the_repair(admin):
    own = "/usr/local/bin/own-sensor 'root@/usr/local/bin/own-epilog a,b $job_name'"
    admin.root(f"{SITE_HOOKS}configure {own}")
    start = admin.root(EVERYTHING)
    admin.job("far", "-l gpu=1,cuda,h=gpu1")
    assert admin.cards("far") == "[gpu1 0]\n"
    admin.apply(health())
    assert admin.plan("file.yaml")["steps"] == [] == admin.plan(admin.write("f", FILE))["steps"]
    admin.job("near", "-l gpu=1,cuda,h=gpu2")
    assert admin.cards("near") == "[gpu2 0]\n"
    admin.await_checks("gpu2", 1)
    assert admin.drained() == {}

    reservation = admin.reserve()
    admin.fault("gpu2", "dead-gpu")
    admin.await_checks("gpu2", 2)
    assert "gpulane health GPU-" in admin.record("gpu2")
    reason = until(admin.drained, "the load report")["gpu2"]
    assert "CUDA_ERROR" in reason and reason in admin.sh("qhost -F gpulane_drain")
    assert [gpu["uuid"] for gpu in admin.nodes()["gpu2"]["gpus"]][1] in admin.record("gpu2")
    admin.job("later", "-l gpu=1,cuda,h=gpu2")
    admin.job("again", "-l gpu=1,cuda")
    # No quota stops a reservation's jobs, so they meet the prolog as any do before a load report.
    reserved = f"-ar {reservation} -l gpu=0,cuda"
    said = admin.sh(f"qrsh {reserved} hostname 2>&1; echo $?")
    assert said.startswith("gpulane: the GPU health check has drained") and said.endswith("\n1\n")
    assert admin.sh(f"qlogin {reserved} 2>&1; echo $?").endswith("\n1\n")
    admin.job("booked", reserved)
    assert admin.cards("again") == "[gpu1 1]\n"
    admin.write("again.go", "")
    until(lambda: (admin.folder / "again").read_text().count("epilog root a,b again") == 2)
    assert "it stays drained" in admin.node("return", "gpu2", code=1).stderr
    assert admin.end("near") == "[gpu2 0]\nunharmed\nepilog root a,b near\n"
    until(lambda: int(admin.sh("cat booked | grep -c drained")) > 1, "its second try")
    assert "[" not in admin.read("booked")

    # The drain outlasts the repair and a restart of the execd.
    admin.fault("gpu2", None)
    admin.bed.pool.stop_execd("gpu2")
    until(lambda: "doesn't answer" in admin.drained()["gpu2"], "gpu2 to be down")
    admin.bed.pool.start_execd("gpu2")
    admin.await_checks("gpu2", 2)
    until(lambda: admin.drained() == {"gpu2": reason}, "gpu2 to be up")
    assert "[" not in admin.sh("cat later")  # its first load report may lack the sensor's values
    admin.node("return", "gpu2")
    assert admin.cards("later").endswith("[gpu2 0]\n") and admin.drained() == {}
    assert admin.cards("booked").endswith("[gpu2 ]\n")
    admin.root(f"qrdel -f {reservation}")
    site = admin.sh("qconf -se gpu2 | grep -o 'own=[0-9]*'")
    until(lambda: admin.sh("qconf -se gpu2 | grep -o 'own=[0-9]*'") > site, "the site's sensor")
    admin.end("later")

    # With no period to speak of, the epilog finds the fault before the next job gets the card.
    admin.apply_anew(health().replace("1s", "12h"))
    admin.job("hooked", "-l gpu=1,cuda,h=gpu1")
    assert admin.cards("hooked") == "[gpu1 1]\n"
    admin.job("both", "-l gpu=2,cuda,h=gpu2")
    assert admin.cards("both") == "[gpu2 0,1]\n"
    admin.job("next", "-l gpu=2,cuda,h=gpu2")
    admin.fault("gpu2", "wrong-result")
    admin.end("both")
    assert "wrong" in admin.drained()["gpu2"]

    # A revert lifts no drain, and leaves our epilog for as long as a job may need it.
    assert "gpu2 stays drained" in admin.cluster("revert", "file.yaml", "--yes").stderr
    assert "wrong" in admin.drained()["gpu2"] and not (admin.folder / "next").exists()
    assert admin.end("hooked") == "[gpu1 1]\nunharmed\nepilog root a,b hooked\n"
    assert "unharmed" in admin.end("far")
    admin.fault("gpu2", None)
    admin.node("return", "gpu2")
    admin.root("rm /usr/local/libexec/gpulane-job-hook")
    assert "unharmed" in admin.end("next") and admin.root(EVERYTHING) == start
    assert admin.sh("qselect -qs E") == ""
    admin.root(f"{SITE_HOOKS}configure none none")


def test_the_cap_holds_when_all_hosts_fail_at_once(admin):
    """They count by their shared spool folder, without rights, and then by qhost."""
    admin.root("qconf -dconf gpu1")  # so that it has no configuration of its own
    start = admin.root(EVERYTHING)
    # No folder is there for the third host, as if each had a spool of its own.
    apart = health("max_drained: 1").replace("hosts: gpu1", "hosts: [gpu1, gpu3]")

    def only_one_is_drained(fault):
        for host in CARDS:
            admin.fault(host, fault)
        until(lambda: any("gpulane health" in admin.record(host) for host in CARDS), "a drain")
        for host in CARDS:
            admin.await_checks(host, 2)
        (host,) = [host for host in CARDS if "gpulane health" in admin.record(host)]
        reason = until(lambda: admin.nodes()[host]["reason"], "the load report")
        for each in CARDS:
            admin.fault(each, None)
        for each in CARDS:
            admin.await_checks(each, 1)
        admin.node("return", host)
        return reason

    admin.root("qconf -ds gpu1,gpu2; qconf -dh gpu1,gpu2")
    assert "couldn't keep to its cap" in admin.apply(apart, "--hosts", "gpu[1-2]", code=2).stderr
    admin.apply(health())
    assert "mismatch" in only_one_is_drained("driver-mismatch").lower()
    admin.root("qconf -as gpu1,gpu2; qconf -ah gpu1,gpu2")
    admin.apply_anew(apart, "--hosts", "gpu[1-2]")
    spools = {"gpu1": "gpu2", "gpu2": "gpu1"}
    for host, other in spools.items():
        admin.bed.admin(f"mount -t tmpfs tmpfs {RUN}/spool/../{other}", host=host)
    assert "1 of" in only_one_is_drained("missing-gpu")
    for host, other in spools.items():
        admin.bed.admin(f"umount {RUN}/spool/../{other}", host=host)

    admin.cluster("revert", admin.write("file.yaml", FILE), "--yes", "--hosts", "gpu1")
    assert "gpulane" not in admin.root("qconf -sconf gpu1 -sq cuda.q@gpu1 | grep -v starter")
    admin.await_checks("gpu2", 1)
    admin.cluster("revert", "file.yaml", "--yes")
    assert admin.root(EVERYTHING) == start


def test_slices_are_offered_once_the_host_is_idle_and_each_job_gets_its_own(admin):
    start, text = admin.root(EVERYTHING), health().replace('"A100:2"', '"A100:2", mig: LAYOUT')
    admin.job("whole", "-l gpu=1,cuda,h=gpu2")
    assert admin.cards("whole") == "[gpu2 0]\n"
    file = admin.write("file.yaml", text.replace("LAYOUT", '"2g.10gb:3"'))
    reservation = admin.reserve()
    apply = admin.start("cluster", "apply", file, "--yes")
    assert any("gpu2: waiting until it is idle" in line for line in apply.stderr)
    # A reservation that has begun is served, and no other gets in after it.
    assert admin.sh(f"qrsh -ar {reservation} -l gpu=0,cuda hostname") == "gpu2\n"
    admin.root(f"qrdel {reservation}")
    until(lambda: "gpulane_drain_gpu2" in admin.root("qconf -se gpu2"), "the host to be closed")
    assert not admin.reserve()
    assert "MIG" not in admin.bed.admin("nvidia-smi -L", host="gpu2")
    assert "apply or revert" in admin.node("return", "gpu2", code=1).stderr
    admin.node("drain", "gpu2", "--reason", "a new fan")
    admin.end("whole")
    assert apply.wait(180) == 0, apply.stderr.read()
    assert admin.drained() == {"gpu2": "a new fan"} and admin.plan(file)["steps"] == []
    assert not admin.reserve()  # although the host's settings have been written
    admin.node("return", "gpu2")

    admin.job("five", "-l gpu=5,cuda")
    five = admin.cards("five").strip("[]\n").split()[1].split(",")
    show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    sixth = admin.gpulane("run", "--gpus", "2g.10gb:1", "--", *show).stdout.strip()
    assert len({*five, sixth}) == 6 and all(id.startswith("MIG-") for id in (*five, sixth))
    admin.end("five")

    # Only the layout changes, and not the count.
    admin.apply(text.replace("LAYOUT", '"1g.5gb:3"'))
    assert [gpu["name"] for gpu in admin.json("gpus")["hosts"][1]["gpus"]] == ["1g.5gb"] * 6
    admin.cluster("revert", file, "--yes", "--last")
    assert "gpu=6,gpu_model=2g.10gb" in admin.root("qconf -se gpu2")
    admin.await_checks("gpu2", 1)
    assert admin.record("gpu2") == ""
    admin.cluster("revert", file, "--yes")
    assert admin.root(EVERYTHING) == start
    assert "MIG" not in admin.bed.admin("nvidia-smi -L", host="gpu2")
