"""Health's nodes: their states and reasons, as each scheduler tells them to an ordinary user."""

import re
from contextlib import ExitStack

import pytest

from gpulane.gpu.card import Gpu, Holder, Host
from gpulane.gpu.drain import Drain
from gpulane.gpu.service import host_service
from gpulane.schedulers.slurm.nodes import parse_nodes
from gpulane.targets.capacity import with_state
from gpulane.targets.settings import CardNames
from gpulane.web.nodes import NodeTable
from tests.harness import until
from tests.web.visitor import Visitor, _plain, open_console

OURS = "fan <b>rattles</b> | Lüfter; see --on, " + "and so on " * 20 + "to the end"
STARTD = """"$(condor_status -af MyAddress -constraint 'Machine == "gpu1"' | head -n 1)" """
# How the site's admin takes gpu1 out and brings it back, and what the scheduler then says.
THEIRS = {
    "slurm": (
        "scontrol update NodeName=gpu1 State=DRAIN Reason='new rack'",
        "scontrol update NodeName=gpu1 State=RESUME",
        "new rack",
    ),
    "gridengine": ("qmod -d '*@gpu1'", "qmod -e '*@gpu1'", "cuda.q@gpu1 is disabled"),
    "htcondor": (
        f"condor_drain -reason 'new rack' {STARTD}",
        f"condor_drain -cancel {STARTD}",
        "condor_drain: new rack",
    ),
    "kubernetes": (
        "kubectl taint node gpu1 maintenance=rack:NoSchedule",
        "kubectl taint node gpu1 maintenance-",
        "it has the taint maintenance=rack:NoSchedule",
    ),
}


def node_rows(console, **query):
    """The text of each row of nodes."""
    page = console.get("/health", **query)
    tables = "".join(re.findall(r'<table [^>]*class="nodes.*?</table>', page.html, re.S))
    return [
        _plain(row) for row in re.findall(r'<tr [^>]*>\s*<th scope="row".*?</tr>', tables, re.S)
    ]


def cards(user):
    return [gpu for host in user.json("gpus")["hosts"] for gpu in host["gpus"]]


@pytest.mark.parametrize(
    "scheduler", [pytest.param(name, marks=pytest.mark.pool(name)) for name in THEIRS]
)
def test_drains_show_with_their_reasons_whoever_made_them(user, bed, scheduler):
    close, reopen, their_reason = THEIRS[scheduler]
    cluster, host = bed.env["TEST_CLUSTER"], "gpu1" if scheduler == "kubernetes" else "gpu2"

    def as_admin(script):
        if scheduler == "kubernetes":
            bed.pool.kubectl(*script.split()[1:])
        else:
            bed.admin(script)

    with ExitStack() as undo:
        undo.callback(until, lambda: not any(gpu["drained"] for gpu in cards(user)))
        one_card = ["--gpu", "1"] if scheduler == "htcondor" else []  # no other takes out a card
        drained = user.json("node", "drain", cluster, host, *one_card, "--reason", OURS)
        undo.callback(user.gpulane, "node", "return", cluster, host)
        as_admin(close)
        undo.callback(as_admin, reopen)
        until(lambda: their_reason in user.gpulane("gpus").stdout or scheduler == "kubernetes")
        console = undo.enter_context(Visitor(*open_console(user)))
        rows = {row.split()[0]: row for row in until(lambda: node_rows(console))}
        assert f"{OURS} (by an admin, with gpulane)" in rows[host]
        assert rows["gpu1"].startswith("gpu1 drained 2 ") and rows["gpu1"].endswith(their_reason)
        if one_card:
            assert f"{drained[0]['drains'][0]['gpu'][:12]}: {OURS}" in rows[host]
            assert rows[host].startswith("gpu2 partly in service 1 ")
            assert "1 of 4 GPUs in service" in console.get("/health").text
        else:
            assert rows[host].startswith(f"{host} drained")
        assert node_rows(console, node="LÜFTER") == [rows[host]]


@pytest.mark.parametrize(
    ("state", "reason", "service", "drains"),
    [
        ("mixed", "none", "in service", []),
        ("idle~", "none", "in service", []),
        ("draining", "NHC: /tmp | full", "drained", [("other", "NHC: /tmp | full")]),
        (
            "drained",
            "gpulane: Xid 48 (by health, GPU-1a)",
            "drained",
            [("health", "GPU-1a: Xid 48")],
        ),
        (
            "drained*",
            "gpulane: fan (by command); down: Not responding",
            "down",
            [("command", "fan"), ("other", "it is not responding")],
        ),
        (
            "drained",
            "gpulane",
            "drained",
            [("rollout", "a cluster apply or revert is changing it")],
        ),
        ("down*", "Not responding", "down", [("other", "Not responding")]),
        ("down", "no power", "down", [("other", "no power")]),
        ("idle*", "none", "down", [("other", "it is not responding")]),
        ("inval", "gres/gpu count too low", "down", [("other", "gres/gpu count too low")]),
        ("maint", "none", "drained", [("other", "the node is maint")]),
    ],
)
def test_each_of_slurms_states_has_its_service(state, reason, service, drains):
    row = f"g1|gpu|up|infinite|{state}|8|9000|gpu:t4:2|gpu:0|(null)|{reason}|"
    [node] = parse_nodes(row, CardNames())
    found = host_service(node.as_it_is())
    assert (found.state, [(drain.by, drain.text) for drain in found.drains]) == (service, drains)


def node(name, trouble=None, *, drained=False):
    gpu = with_state(Gpu(name="A100"), None, trouble, drained=drained)
    drains = (Drain(by="other", reason=trouble),) if trouble else ()
    return Host(host=name, gpus=(gpu,) * 4, drains=drains)


def test_a_thousand_nodes_come_with_trouble_first_and_each_on_one_page():
    hosts = [node(f"ok{at:03}") for at in range(900)]
    hosts += [node(f"own{at}", f"ticket {at}", drained=True) for at in range(60)]
    hosts += [node(f"rack{at:02}", "no power") for at in range(40)]
    pages = [NodeTable([*hosts, Host(host="cpu")], "", 0)]
    while pages[-1].next:
        pages.append(NodeTable(hosts, "", pages[-1].next))
    rows = [row for page in pages for row in page.rows]
    assert len(pages) == 5 and pages[0].size == 1000 and pages[0].cards["in service"] == 3600
    assert (rows[0].names, rows[0].standing.state) == ("rack[00-39]", "down")
    assert (rows[-1].names, rows[-1].standing.state) == ("ok[000-899]", "in service")
    assert sorted(name for row in rows for name in row.hosts) == sorted(h.host for h in hosts)
    assert [row.names for row in NodeTable(hosts, " OK123", 40).rows] == ["ok123"]
    assert [row.names for row in NodeTable(hosts, "ticket 17", 0).rows] == ["own17"]


def test_a_broken_card_gives_its_own_reason_and_the_others_stay_in_service():
    broken = with_state(Gpu(name="T4", uuid="GPU-0123456789"), None, "it has fallen off the bus")
    busy = with_state(Gpu(name="T4", uuid="GPU-ab"), [Holder(text="job 1")], None)
    [row] = NodeTable([Host(host="a", gpus=(busy, broken))], "", 0).rows
    assert row.standing.state == "partly in service" and not row.standing.has_jobs
    assert row.standing.reasons == (("GPU-01234567: it has fallen off the bus", ""),)
    assert [(cards.state, cards.ids) for cards in row.standing.cards] == [
        ("down", ("GPU-01234567",)),
        ("in service", ()),
    ]
