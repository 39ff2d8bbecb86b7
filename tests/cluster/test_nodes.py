"""`node list`, `drain` and `return` on the stand-in driver, with drains that are kept in memory."""

import pytest
from msgspec.structs import replace

from gpulane.cluster import proof
from gpulane.cluster.changes import StepFailed
from gpulane.cluster.health import script
from gpulane.cluster.node_control import NodeControl, NodeState
from gpulane.cluster.nodes import Nodes
from gpulane.cluster.setup import Setup
from gpulane.errors import BadInput, Refused
from gpulane.gpu.drain import Drain
from gpulane.transport.shell import Reply
from testbed import driver
from testbed.driver.fixture import StandIn
from tests.cluster.support import read

FIRST, SECOND = driver.uuids("node", 2)
FILE = "scheduler: local\nnodes: {g: {hosts: node, gpus: 'A100-40GB:2'}}"


class Site:
    def __init__(self, folder, drains_cards):
        self.node, self.drains, self.said = StandIn(folder / "gpus"), [], []
        self.node.has("A100-40GB", "A100-40GB")
        site, self.jobs = self, {}

        class Control(NodeControl):
            def states(self, hosts):
                return {host: NodeState(drains=tuple(site.drains)) for host in hosts}

            def drain(self, host, drain):
                site.drains.append(drain)

            def lift(self, host, drains):
                site.drains = [drain for drain in site.drains if drain not in drains]

            def run_on(self, host, script, patience_s):
                done = site.node.run("sh", stdin=script)
                return Reply(done.returncode, done.stdout.encode(), done.stderr)

        Control.drains_cards = drains_cards
        setup = type("Scheduler", (Setup,), {"node_control": Control, "busy": lambda *_: site.jobs})
        self.nodes = Nodes(setup(read(FILE)[0]), self.said.append)

    def bring_back(self, gpu=None):
        self.nodes.bring_back(gpu, replace(proof.OPTIONS, size=32, burn_s=0.2))

    def states(self):
        (status,) = self.nodes.statuses()
        return [status.state, *(gpu.state for gpu in status.gpus)]


@pytest.fixture(autouse=True)
def _scratch_root(tmp_path, monkeypatch):
    """Have the health check keep its notes in a folder of the test's."""
    for name in ("dev", "run"):
        (tmp_path / name).mkdir()
    usual = script.settings_of
    monkeypatch.setattr(script, "settings_of", lambda c: usual(c) | {"root": str(tmp_path)})


@pytest.fixture
def hosts_only(tmp_path):
    return Site(tmp_path, drains_cards=False)


@pytest.fixture
def cards_too(tmp_path):
    return Site(tmp_path, drains_cards=True)


@pytest.mark.parametrize("name", [SECOND, SECOND[:9].lower(), "1"])
def test_one_card_is_drained_by_its_uuid_its_start_or_its_index(cards_too, name):
    cards_too.nodes.drain(" fan\n rattles ", name)
    assert cards_too.drains == [
        Drain(by="command", reason="fan rattles", gpu=SECOND, is_whole=False)
    ]
    assert cards_too.states() == ["in_service", "in_service", "drained"]


def test_the_host_is_drained_where_a_card_cannot_be_and_that_is_said(hosts_only):
    hosts_only.nodes.drain("fan", "1")
    assert hosts_only.states() == ["drained"] * 3
    assert "can't take out one card" in hosts_only.said[0]


@pytest.mark.parametrize(
    ("reason", "gpu"), [("", None), ("a\x1b[0m", None), ("x", "GPU-"), ("x", "2")]
)
def test_a_bad_reason_or_card_drains_nothing(cards_too, reason, gpu):
    with pytest.raises(BadInput):
        cards_too.nodes.drain(reason, gpu)
    assert cards_too.drains == []


@pytest.mark.parametrize(
    "fault", ["dead-gpu", "wrong-result", "lost-gpu", "missing-gpu", "driver-mismatch", "no-uvm"]
)
def test_a_broken_node_returns_only_after_its_repair(hosts_only, fault):
    hosts_only.nodes.drain("odd noise")
    hosts_only.node.has("A100-40GB", "A100-40GB", fault=fault)
    with pytest.raises(StepFailed, match="it stays drained"):
        hosts_only.bring_back()
    assert hosts_only.states()[0] == "drained"
    hosts_only.node.has("A100-40GB", "A100-40GB")
    hosts_only.bring_back()
    assert hosts_only.states() == ["in_service"] * 3


def test_a_card_that_computes_but_breaks_a_health_rule_stays_out(hosts_only):
    hosts_only.nodes.drain("odd noise")
    hosts_only.node.has("A100-40GB", "A100-40GB ecc=2 process=7:100")
    with pytest.raises(StepFailed, match="ECC"):
        hosts_only.bring_back()


def test_one_card_returns_while_a_broken_one_stays_out(cards_too):
    cards_too.nodes.drain("first", "0")
    cards_too.nodes.drain("second", "1")
    cards_too.node.has("A100-40GB", "A100-40GB", fault="lost-gpu")
    cards_too.bring_back("0")
    assert cards_too.states() == ["in_service", "in_service", "drained"]
    with pytest.raises(StepFailed):
        cards_too.bring_back()


def test_a_card_that_a_job_uses_is_spared_unless_it_is_the_blamed_one(hosts_only):
    hosts_only.nodes.drain("wrong sums", "1")
    hosts_only.node.has("A100-40GB", "A100-40GB process=7:100")
    with pytest.raises(StepFailed, match="while a process uses it"):
        hosts_only.bring_back()
    hosts_only.node.has("A100-40GB process=7:100 fault=dead-gpu", "A100-40GB")
    hosts_only.bring_back()
    assert "node: 1 GPU computed, and 1 that jobs may use went untried" in hosts_only.said


def test_a_card_that_a_job_may_not_have_opened_yet_is_not_taken_from_it(hosts_only):
    hosts_only.nodes.drain("verify: deep.copy: a bit has changed", "1")
    hosts_only.jobs = {"node": "1 job runs there"}
    with pytest.raises(StepFailed, match="need the host to be idle"):
        hosts_only.bring_back()
    hosts_only.drains = [Drain(by="command", reason="fan", gpu=SECOND)]
    hosts_only.node.has("A100-40GB mode=exclusive", "A100-40GB mode=exclusive")
    hosts_only.bring_back()
    assert "node: 1 GPU computed, and 1 that jobs may use went untried" in hosts_only.said


def test_a_card_s_replacement_is_tried(cards_too):
    cards_too.drains.append(Drain(by="health", reason="lost", gpu="GPU-0ld", is_whole=False))
    cards_too.node.has("A100-40GB", "A100-40GB", fault="wrong-result")
    with pytest.raises(StepFailed, match="wrong result"):
        cards_too.bring_back()
    cards_too.node.has("A100-40GB", "A100-40GB")
    cards_too.bring_back()
    assert cards_too.drains == []


def test_each_slice_of_a_blamed_card_is_tried(cards_too):
    cards_too.node.has("A100-40GB", "A100-40GB mig=3g.20gb,1g.5gb")
    cards_too.nodes.drain("check", "1")
    assert cards_too.states() == ["in_service", "in_service", "drained", "drained"]
    cards_too.bring_back()
    assert "node: 2 GPUs computed" in cards_too.said


def test_the_deep_test_that_caused_a_drain_must_pass(cards_too):
    cards_too.nodes.drain("verify: deep.memory: a bit is stuck", "1")
    cards_too.node.has("A100-40GB", "A100-40GB", fault="bad-memory")
    with pytest.raises(StepFailed, match="memory"):
        cards_too.bring_back()


def test_that_test_takes_no_memory_of_the_other_cards_which_jobs_may_have(hosts_only):
    hosts_only.nodes.drain("verify: deep.memory: a bit is stuck", "1")
    hosts_only.bring_back()
    tested = [line.split()[3] for line in hosts_only.said if line.startswith("node: memory on")]
    assert tested == [f"{SECOND}:"] and "node: 2 GPUs computed" in hosts_only.said


@pytest.mark.parametrize("by", ["other", "rollout"])
def test_another_s_drain_is_never_lifted(hosts_only, by):
    theirs = Drain(by=by, reason="RMA 4711")
    hosts_only.drains.append(theirs)
    hosts_only.nodes.drain("mine")
    with pytest.raises(StepFailed, match="RMA 4711"):
        hosts_only.bring_back()
    assert hosts_only.drains == [theirs]


def test_a_scheduler_that_cannot_drain_is_refused():
    with pytest.raises(Refused, match="can't drain"):
        Nodes(Setup(read(FILE)[0]))
