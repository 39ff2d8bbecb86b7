"""Drains, the health check, shares and MIG on the real HTCondor."""

import json
from pathlib import Path
from tempfile import mkdtemp

import pytest

import testbed
from testbed import condor_release, driver, hosts
from testbed.batch import CARDS
from tests.cluster.test_htcondor_setup import (
    FEATURE,
    PLAIN,
    STATIC,
    SiteAdmin,
    needing_consent,
    site,  # noqa: F401
)
from tests.harness import PATIENCE_S, until

pytestmark = pytest.mark.testbed
UUIDS = {host: driver.uuids(host, 2) for host in CARDS}
# In the file that is read last, and with no regard for an earlier list.
OWN_CRON = """\
STARTD_CRON_JOBLIST = OWN
STARTD_CRON_OWN_EXECUTABLE = /bin/sh
STARTD_CRON_OWN_ARGS = "-c 'echo OwnRun = $$'"
STARTD_CRON_OWN_PERIOD = 1s
"""
EVICTING = "PREEMPT = ($(START)) =!= true\n"
AT_RUN_TIME = "ENABLE_RUNTIME_CONFIG = true\nSETTABLE_ATTRS_ADMINISTRATOR = START, OFFLINE_*\n"
# As after get_htcondor, an administrator is known by a token that only root can read.
ONLY_BY_TOKEN = """\
keys=$(condor_config_val SEC_PASSWORD_DIRECTORY)
tokens=$(condor_config_val SEC_TOKEN_SYSTEM_DIRECTORY)
cat >>/etc/condor/gpu2.config <<END
ONLY_BY_TOKEN = 1
STARTD.SEC_ADMINISTRATOR_AUTHENTICATION = REQUIRED
STARTD.SEC_ADMINISTRATOR_AUTHENTICATION_METHODS = IDTOKENS
SEC_CLIENT_AUTHENTICATION_METHODS = FS, CLAIMTOBE, IDTOKENS
END
umask 077; mkdir -p $keys $tokens; head -c 48 /dev/urandom | base64 >$keys/POOL
condor_token_create -identity admin@testbed >$tokens/admin
condor_reconfig -daemon startd
"""
REASON = """RMA "47" $(HOSTNAME) $ENV(HOME); # 100% C:\\x é """ + "'z' " * 100 + "end"


class Gate:
    """A GPU job, which runs until it is ended."""

    def __init__(self, admin, host, gpus=1):
        self._admin, self._folder = admin, Path(mkdtemp(dir=admin.bed.scratch))
        self._folder.chmod(0o777)
        script = f"cd {self._folder}; printenv CUDA_VISIBLE_DEVICES >new; mv new began; "
        script += "until [ -e go ]; do sleep 0.1; done"
        self.id = admin.queue(
            f'executable=/bin/sh\narguments="-c \'{script}\'"\nrequirements=Machine=="{host}"\n'
            f"request_gpus={gpus}\nrequest_memory=100"
        )

    @property
    def has_begun(self):
        return (self._folder / "began").exists()

    def card(self):
        """The start of its first card's UUID, once it runs."""
        until(lambda: self.has_begun, "the job to start")
        return (self._folder / "began").read_text()[:12]

    def end(self):
        (self._folder / "go").touch()
        assert "All jobs done" in self._admin.sh(f"condor_wait -wait {PATIENCE_S} log {self.id}")
        assert "evicted" not in self._admin.read("log")


class NodeAdmin(SiteAdmin):
    def with_health(self, **health):
        file = self.file(PLAIN)
        return self.write(file.name, json.dumps(json.loads(file.read_text()) | {"health": health}))

    def node(self, action, *words, **options):
        return self.gpulane("node", action, self.folder / "c.yaml", *words, **options)

    def drains(self):
        """Each drain's host, drainer and card, as the collector shows them."""
        nodes = json.loads(self.node("list", "--json").stdout)
        return {(n["host"], d["by"], d["gpu"]): d["reason"] for n in nodes for d in n["drains"]}

    def start_log(self, host):
        return self.on(host, 'cat "$(condor_config_val STARTD_LOG)"')

    def claim_limits(self, host):
        """The seconds for which a claim takes jobs, without a GPU and with one."""
        limit = self.on(host, "condor_config_val -startd CLAIM_WORKLIFE").strip()
        self.write("ads", 'Name = "a"\nGPUs = 0\n\nName = "b"\nGPUs = 1\n')
        return self.sh(f"condor_status -ads ads -af '({limit})'").split()

    def await_checks(self, host):
        """Wait until a check has begun and ended. The startd runs one at a time."""
        before = self.start_log(host).count("job GPULANE_HEALTH started")
        until(lambda: self.start_log(host).count("job GPULANE_HEALTH started") >= before + 2)

    def await_rejection(self, job):
        until(lambda: self.sh(f"condor_q {job.id} -af LastRejMatchTime").strip().isdigit())
        assert not job.has_begun

    def set_fault(self, host, fault=None):
        hosts.describe_gpus(self.bed, host, CARDS[host], fault)

    def traces(self):
        return self.on(
            "gpu1",
            "find /etc/condor /var/lib/gpulane/drains /usr/local/libexec/gpulane* /run/metrics/*;"
            "condor_config_val -startd STARTD_CRON_JOBLIST START CLAIM_WORKLIFE",
        )


@pytest.fixture
def admin(site):  # noqa: F811
    with NodeAdmin(Path(mkdtemp(dir=site.workdir)), site) as someone:
        someone.set_fault("gpu1")
        yield someone


def test_the_health_check_takes_out_a_broken_card_within_its_cap_and_harms_no_job(admin):
    admin.reshape(FEATURE + OWN_CRON + EVICTING, f"{FEATURE}CLAIM_WORKLIFE = 7200\n")
    healthy, broken = UUIDS["gpu1"]
    before, pids = admin.traces(), [admin.pid(host) for host in CARDS]
    here, elsewhere = Gate(admin, "gpu1"), Gate(admin, "gpu2")
    assert (here.card(), elsewhere.card()) == (healthy[:12], UUIDS["gpu2"][0][:12])
    keys = {"max_drained": 1, "prometheus": "/run/metrics/gpus.prom"}
    file = admin.with_health(period="2s", **keys)
    assert "gpu2, the site's CLAIM_WORKLIFE" in admin.cluster("apply", "--yes", file=file).stdout
    assert [admin.claim_limits(host) for host in CARDS] == [["1200", "2"], ["7200", "7200"]]
    assert admin.steps(file=file) == admin.steps(file=admin.file(PLAIN)) == []
    until(lambda: "gpulane_health" in admin.on("gpu1", "cat /run/metrics/gpus.prom"), "metrics")
    own_run = admin.slots("OwnRun", "gpu1")
    until(lambda: admin.slots("OwnRun", "gpu1") != own_run, "the site's own cron job")
    assert admin.drains() == {}

    sound = len(admin.start_log("gpu1"))
    admin.set_fault("gpu1", "dead-gpu")
    since = len(admin.start_log("gpu1"))
    [(drain, reason)] = until(admin.drains, "the drain").items()
    assert drain == ("gpu1", "health", broken) and "CUDA_ERROR_LAUNCH_FAILED" in reason
    log = admin.start_log("gpu1")
    offline = log.index("is now marked offline", sound)
    assert log[since:offline].count("job GPULANE_HEALTH started") <= 2
    waiting = Gate(admin, "gpu1")
    admin.await_rejection(waiting)
    card = admin.json("gpus")["hosts"][0]["gpus"][1]
    assert card["state"] == "unhealthy" and reason in card["holder"]
    assert "CUDA_ERROR_LAUNCH_FAILED" in admin.node("return", "gpu1", code=1).stderr

    admin.set_fault("gpu2", "wrong-result")
    admin.await_checks("gpu2")
    assert list(admin.drains()) == [drain]  # the cap is full
    admin.set_fault("gpu2")
    admin.set_fault("gpu1")
    admin.node("return", "gpu1")
    assert waiting.card() == broken[:12]

    for host in CARDS:
        admin.set_fault(host, "driver-mismatch")
    until(admin.drains, "the drain")
    for host in CARDS:
        admin.await_checks(host)
    [((host, by, gpu), reason)] = admin.drains().items()
    assert (by, gpu) == ("health", None) and "mismatch" in reason.lower()
    admin.cluster("apply", "--yes", file=admin.with_health(period="1h", **keys))
    for each in CARDS:
        admin.set_fault(each)
    admin.node("return", host)

    admin.set_fault("gpu1", "wrong-result")
    waiting.end()
    assert list(until(admin.drains, "the check after the job")) == [drain]
    admin.cluster("revert", "--yes", file=file)
    assert list(admin.drains()) == [drain]  # the card is still broken
    admin.set_fault("gpu1")
    admin.node("return", "gpu1")
    here.end()
    elsewhere.end()
    assert (admin.traces(), [admin.pid(host) for host in CARDS]) == (before, pids)


def test_drains_outlast_claims_restarts_and_roll_outs_and_leave_the_admins_own(admin):
    theirs, ours = UUIDS["gpu1"]
    kept_back = f"OFFLINE_MACHINE_RESOURCE_GPUs = {theirs[:12]}\n"
    admin.reshape(FEATURE + kept_back, f"{FEATURE}{STATIC}{EVICTING}SLOT_TYPE_1_START = true\n")
    admin.file(PLAIN)
    running = Gate(admin, "gpu1")
    running.card()
    follower = Gate(admin, "gpu1")
    admin.node("drain", "gpu1", "--gpu", "1", "--reason", REASON)
    assert admin.drains()["gpu1", "command", ours] == REASON
    assert f"{ours[:12]}: {REASON}" in admin.slots("GpulaneDrainReason")
    running.end()  # its claim would now serve the follower
    until(lambda: admin.slots("State", "gpu1") == ["Unclaimed"], "the claim to end")
    assert not follower.has_begun
    admin.node("return", "gpu1")
    assert (follower.card(), list(admin.drains())) == (ours[:12], [("gpu1", "other", theirs[:12])])
    follower.end()

    # A static slot whose card is offline keeps a startd from starting.
    drained, other = UUIDS["gpu2"]
    admin.node("drain", "gpu2", "--gpu", drained, "--reason", "fan")
    file = admin.file(PLAIN, a100={"discovery": "-extra"})
    assert "gpu2: 1 GPU computed" in admin.cluster("apply", "--yes", file=file).stderr
    assert admin.slots("GPUs OfflineGPUs", "gpu2") == [f"{n} {drained[:12]}" for n in (0, 1)]
    assert admin.steps(file=file) == []
    running = Gate(admin, "gpu2")
    assert running.card() == other[:12]
    admin.node("drain", "gpu2", "--reason", "BIOS")
    job = admin.json("submit", "--gpus", "A100:1", "--", "true")["id"]
    assert "BIOS" in admin.gpulane("why", job).stdout
    admin.gpulane("cancel", job)
    running.end()
    admin.bed.admin(["condor_drain", "-reason", "theirs", admin.slots("MyAddress", "gpu2")[0]])
    assert "condor_drain: theirs" in admin.node("return", "gpu2", code=1).stderr
    assert admin.slots("DrainReason GPUs GpulaneDrains", "gpu2") == ["theirs 1 undefined"] * 2
    assert admin.own_files() == ["99-gpulane-gpu2.conf"]

    admin.on("gpu1", f"echo STARTD.{kept_back.strip()} >>/etc/condor/gpu1.config")
    refusal = admin.node("drain", "gpu1", "--gpu", "1", "--reason", "x", code=1).stderr
    assert "a later setting overrules" in refusal
    assert admin.own_files() == ["99-gpulane-gpu2.conf"]


def test_settings_at_run_time_outlast_a_drain_and_a_card_needs_the_condor_users_rights(admin):
    admin.reshape(FEATURE + AT_RUN_TIME, FEATURE)
    admin.file(PLAIN)
    theirs, ours = (uuid[:12] for uuid in UUIDS["gpu1"])

    def set_at_run_time(line):
        admin.on("gpu1", f"condor_config_val -startd -rset '{line}'; condor_reconfig")

    admin.node("drain", "gpu1", "--gpu", ours, "--reason", "fan")
    set_at_run_time("START = false")
    until(lambda: "its START is false" in admin.drains().values(), "their START")
    set_at_run_time("START = true")
    set_at_run_time(f"OFFLINE_MACHINE_RESOURCE_GPUs = {theirs}")
    until(lambda: admin.slots("OfflineGPUs", "gpu1") == [theirs], "their offline card")
    job = Gate(admin, "gpu1")
    until(lambda: "not satisfied" in admin.start_log("gpu1") or job.has_begun, "a match")
    assert not job.has_begun

    admin.bed.admin(ONLY_BY_TOKEN, host="gpu2")
    until(lambda: admin.on("gpu2", "condor_config_val -startd ONLY_BY_TOKEN").strip() == "1")
    assert "the host is drained" in admin.node("drain", "gpu2", "--gpu=0", "--reason=fan").stderr
    admin.node("return", "gpu2")
    file = admin.with_health()
    assert "may not reconfigure" in admin.cluster("plan", file=file, code=2).stderr


def test_a_card_is_cut_with_its_drain(admin):
    admin.reshape(FEATURE, f"{FEATURE}OFFLINE_MACHINE_RESOURCE_GPUs =\n")
    cut = {"mig": {"0": ["3g.20gb", "1g.5gb:2"]}}
    file = admin.file(PLAIN, a100=cut)
    card, whole = UUIDS["gpu2"]
    admin.queue(f'executable=/bin/true\nhold=true\nrequest_gpus=1\nrequire_gpus=id=="{card[:12]}"')
    assert needing_consent(admin.plan(PLAIN, a100=cut)) == {("names", 1)}
    admin.node("drain", "gpu2", "--gpu", card, "--reason", "fan")
    admin.cluster("apply", "--yes", "--allow", "names", file=file)
    assert admin.slots("GPUs", "gpu2") == ["1"] and admin.steps(file=file) == []
    assert "3 GPUs computed" in admin.node("return", "gpu2").stderr
    given = admin.gpulane("run", "--gpus", "1g.5gb:1", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert given.stdout.startswith("MIG-")
    admin.cluster("revert", "--yes", file=file)
    assert admin.slots("AssignedGPUs", "gpu2") == [f"{card[:12]},{whole[:12]}"]

    if " 23." in admin.sh("condor_version"):
        admin.on("gpu1", "condor_off -fast -daemon startd")
        until(lambda: admin.pid("gpu1") == "0", "the startd to stop")
        assert "Upgrade to 24.0" in admin.refusal(PLAIN, t4={"shares": 2})


@pytest.mark.skipif(condor_release.SUITE == "trixie", reason="HTCondor 23.9 can't share a card")
def test_cards_are_shared_where_the_release_can():
    with (
        testbed.start("htcondor") as bed,
        NodeAdmin(Path(mkdtemp(dir=bed.workdir)), bed) as admin,
    ):
        file = admin.file(PLAIN, t4={"shares": 2})
        admin.cluster("apply", "--yes", file=file)
        assert admin.drafted()["gpu1"]["shares"] == 2
        assert "2 of 2 GPUs proved" in admin.gpulane("verify", "--host", "gpu1").stdout
        jobs = [Gate(admin, "gpu1") for _ in range(3)]
        assert len({job.card() for job in jobs}) == 2
        admin.node("drain", "gpu1", "--gpu", "0", "--reason", "fan")
        assert admin.steps(file=file) == []
        for job in jobs:
            job.end()
        until(lambda: admin.slots("GPUs", "gpu1") == ["2"], "the other card's shares")
        admin.node("return", "gpu1")
        assert admin.slots("GPUs", "gpu1") == ["4"]
        admin.cluster("apply", "--yes", file=admin.file(PLAIN, t4={"shares": 1}))
        assert admin.slots("GPUs", "gpu1") == ["2"]
