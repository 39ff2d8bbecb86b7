"""Drains in a node's Reason, the health check's hooks and shards, on a model of Slurm."""

import os
import shutil
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane import render_cluster
from gpulane.client.cluster.api import open_setup
from gpulane.cluster.health.rules import Fault
from gpulane.cluster.health.script import PATH
from gpulane.cluster.health.section import HealthSection
from gpulane.cluster.mig.cutting import CardCuts
from gpulane.config.text import read_text
from gpulane.errors import Refused
from gpulane.schedulers.slurm.records import parse_records
from gpulane.schedulers.slurm.setup import cards, health_check, hooks, slices
from gpulane.schedulers.slurm.setup.config import SlurmConf, shares_in
from gpulane.schedulers.slurm.setup.reasons import Mark, NodeReason
from tests.cluster.slurm_model import ALL, FOLDER, GRES, MAIN, SlurmModel
from tests.harness import until

HOOK = f"{FOLDER}/{hooks.HOOK}"
NODES = """\
GresTypes=gpu
NodeName=n[1-2] Gres=gpu:t4:2
NodeName=cpu1
PartitionName=all Nodes=ALL
"""
CARDS = "NodeName=n[1-2] Name=gpu Type=t4 File=/dev/nvidia[0-1]\n"
NHC = "HealthCheckProgram=/usr/sbin/nhc  # ours\nHealthCheckInterval=600\n"
PIECES = [" ", "; ", "\\", '"', "é", "x", "(by health)", "gpulane: ", "[a@1]", "Comment=", " : "]
TEXTS = st.lists(st.sampled_from([*PIECES, "; drained: "]), min_size=1).map("".join)
REASONS = TEXTS.map(str.strip).filter(bool)


@pytest.fixture
def model(monkeypatch, tmp_path):
    def make(more="", own=(), nodes=NODES, cards=CARDS):
        files = {MAIN: nodes + more, GRES: cards}
        served = "configless" in more
        return SlurmModel(
            monkeypatch, tmp_path, files, {h: {} if served else dict(files) for h in own}
        )

    return make


def content(health="{}", keys="", more=""):
    said = f"health: {health}\n" if health else ""
    return f'{said}nodes: {{g: {{hosts: "n[1-2]", gpus: "T4:2", {keys}}}, {more}}}'


def updated(reason):
    """The node once Slurm has taken an update, as scontrol shows it."""
    state, said = (word.partition("=")[2] for word in reason.update())
    [node] = parse_records(f"NodeName=n State=IDLE+{state} Reason={said[1:-1]} [root@1] Comment=c")
    return NodeReason(node.states, node.reason)


@given(st.lists(st.builds(Mark, st.just("command"), st.sampled_from([None, "GPU-1"]), REASONS)))
def test_any_reasons_come_back_exactly_and_leave_anothers(marks):
    reason = NodeReason({"IDLE", "DRAIN"}, "NHC: Comment=x; drained: (by command)")
    reason.marks = marks
    stored = updated(reason)
    assert (stored.marks, stored.theirs) == (marks, reason.theirs)
    stored.marks = []
    assert updated(stored).theirs == reason.theirs


@pytest.mark.parametrize(
    ("states", "reason", "lifted"),
    [
        ("DRAIN", "gpulane: x (by health) : Not responding", ["State=UNDRAIN"]),
        ("DOWN DRAIN", "gpulane: x (by health)", ["State=RESUME"]),
        ("DRAIN", "gpulane: x (by health), RMA 7", ["State=DRAIN", 'Reason="RMA 7"']),
        ("DOWN", "RMA", ["State=DRAIN", 'Reason="RMA"']),
        ("FAIL", "fan", ["State=FAIL", 'Reason="fan"']),
        ("DOWN", "Not responding", ["State=UNDRAIN", 'Reason="Not responding"']),
    ],
)
def test_a_lift_leaves_what_was_not_ours(states, reason, lifted):
    found = NodeReason(states.split(), reason)
    found.marks.append(Mark("command", None, "y"))
    state, said = (word.partition("=")[2] for word in found.update())
    found = NodeReason([*states.split(), state], said[1:-1])
    found.marks = []
    assert found.update() == lifted


@pytest.mark.parametrize("own", [(), ("n1", "n2", "cpu1")], ids=["mounted", "copied"])
@pytest.mark.parametrize("more", ["", NHC + "HealthCheckNodeState=IDLE\nEpilog=/opt/end.d/*.sh\n"])
def test_the_check_is_installed_without_a_drain_and_taken_away(model, more, own):
    site, wanted = model(more, own), content("{period: 1m}", more="c: {hosts: cpu1}")
    start, checked = site.state(), []

    def require_hook(event):
        for files in (site.files, *site.own.values()):
            assert HOOK in files or event != "restart head" or HOOK not in files[MAIN]
        if event == "restart n1":  # which starts the hook
            checked.append(PATH in site.own.get("n1", site.files))

    site.on_event = require_hook
    site.busy.add("n1")
    site.drained["n2"] = "RMA"
    site.apply(wanted)
    assert not site.ever_drained and {"head", "n1", "n2"} <= set(site.restarts().split())
    assert checked == [True]
    files = site.own.get("n1", site.files)
    conf = SlurmConf(files, MAIN)
    assert conf.setting("HealthCheckInterval") == ("600" if more else "60")
    assert (
        files[HOOK].endswith('exec /usr/sbin/nhc "$@"\n')
        == ("sleep 60" in files[HOOK])
        == bool(more)
    )
    assert [path for path in files if fnmatchcase(path, conf.setting("Epilog"))] == [
        "/opt/end.d/00-gpulane.sh" if more else "/bin/tru+"
    ]
    assert PATH in files and set(site.own.get("cpu1", [])) <= {MAIN, GRES, HOOK}
    applied = site.state()
    assert not site.plan(wanted).steps and not site.plan(content(None)).steps

    site.apply(content("{after_job: false}", more="c: {hosts: cpu1}"))
    assert "tru" not in site.files[MAIN] and not any(map(hooks.is_epilog, files))
    site.revert(last=True)
    assert site.state() == applied
    site.revert()
    assert (site.state(), site.journals, site.drained) == (start, {}, {"n2": "RMA"})


def test_a_trial_reaches_the_other_nodes_later_and_its_revert_keeps_their_hook(model):
    site = model(NHC, ["n1"])
    site.apply(content(), hosts=["n1"], allow=["unchecked"])
    assert site.restarts() == "head n1" and PATH not in site.files
    site.apply(content())
    assert site.restarts() == "head n1 n2" and PATH in site.files
    site.revert(hosts=["n1"])
    assert PATH not in site.own["n1"] and PATH in site.files
    assert all(HOOK in files and HOOK in files[MAIN] for files in (site.files, site.own["n1"]))


def test_the_hook_stays_for_a_node_outside_the_file_that_runs_the_sites_check_through_it(model):
    site = model(NHC)
    with pytest.raises(Refused, match="nhc stops running on cpu1"):
        site.apply(content(), allow=ALL)
    site.apply(content(), allow=["unchecked"])
    site.restart("cpu1", "slurmd")
    assert "slurmd on cpu1 runs the site's" in str(site.revert().warnings)
    assert set(site.files) == {MAIN, GRES, HOOK} and site.files[MAIN] == NODES + NHC


def test_a_configless_site_must_give_the_hook_to_all_that_run_its_check(model):
    site = model(f"{NHC}SlurmctldParameters=enable_configless\n", ["n1", "n2", "cpu1"])
    with pytest.raises(Refused, match="cpu1 would stop running /usr/sbin/nhc"):
        site.plan(content())
    site.on_event = lambda _: [files[HOOK] for files in site.own.values()]
    site.apply(content(more="c: {hosts: cpu1}"))
    assert list(site.own["cpu1"]) == [HOOK]


@pytest.mark.parametrize(
    ("lines", "path"),
    [
        ("Epilog=/etc/end.sh", "/etc/end.s+"),
        ("Epilog=end", f"{FOLDER}/en+"),
        ("Epilog=/a\nepilog = /etc/d/[0-9]?-*", "/etc/d/00-00-gpulane"),
        ("Epilog=/etc/*/end", None),
        ("Epilog=end\nSlurmctldParameters=enable_configless", None),
    ],
)
def test_the_epilog_gets_one_more_match_or_is_refused(lines, path):
    before, wanted = SlurmConf({MAIN: lines}, MAIN), hooks.SlurmHooks(HealthSection(), False)
    if path is None:
        with pytest.raises(Refused, match="can't be added to Epilog="):
            wanted.added_to(before)
        return
    after = wanted.added_to(before)
    assert hooks.epilog_path(after) == path and wanted.added_to(after).texts == after.texts
    assert fnmatchcase(path, os.path.join(FOLDER, after.setting("Epilog")))


def test_the_sites_program_keeps_its_exit_code_and_the_check_follows_it(tmp_path):
    program, check, log = (tmp_path / name for name in ("site's", "check", "log"))
    program.write_text(f'#!/bin/sh\necho "site $SLURMD_NODENAME" >>{log}; exit 3')
    check.write_text(f"#!/bin/sh\necho check >>{log}; exit 1")
    lines = f"HealthCheckProgram={program}\nHealthCheckInterval=60\nPrologEpilogTimeout=20"
    wanted = hooks.SlurmHooks(HealthSection(), True)
    conf = wanted.added_to(SlurmConf({MAIN: lines}, MAIN))

    def run(text, **variables):
        script = text.replace(PATH, str(check)).replace(hooks.TURN, str(tmp_path / "turn"))
        return subprocess.run(["/bin/sh", "-c", script], env=variables).returncode

    program.chmod(0o755), check.chmod(0o755)
    assert run(wanted.hook_text(conf, conf), SLURMD_NODENAME="n1") == 3
    until(lambda: log.read_text() == "site n1\ncheck\n", "the check")
    assert run(wanted.epilog_text(conf)) == 0 and log.read_text().count("check") == 2
    assert "KILL 17 " in wanted.epilog_text(conf)


def test_the_repeated_check_outlasts_a_reconfigure_and_ends_with_the_next_hook(tmp_path):
    check, log, turn, daemon = (tmp_path / name for name in ("check", "log", "turn", "slurmd"))
    check.write_text(f"#!/bin/sh\necho ran >>{log}")
    check.chmod(0o755), log.touch(), daemon.symlink_to(shutil.which("cat"))
    wanted = hooks.SlurmHooks(HealthSection(), True)

    def start_hook(states):
        conf = wanted.added_to(SlurmConf({MAIN: f"HealthCheckNodeState={states}"}, MAIN))
        text = wanted.hook_text(conf, conf).replace(PATH, str(check))
        text = text.replace(hooks.TURN, str(turn)).replace("sleep 300", "sleep 0.05")
        subprocess.run(["sh", "-c", 'sh -c "$0"; :', text])  # its parent ends, as the old slurmd

    with subprocess.Popen([daemon], stdin=subprocess.PIPE):
        start_hook("IDLE")
        until(lambda: len(log.read_text().split()) > 2, "further checks")
        start_hook("ANY")
        running = ["grep", "-qsFf", "-", *Path("/proc").glob("[0-9]*/cmdline")]
        until(lambda: subprocess.run(running, input=bytes(check)).returncode, "their end")


def on_node(tmp_path, monkeypatch, shown, lines="", minors=(0, 1, 2)):
    """The check's Slurm on a node whose cards have these device numbers, in PCI order."""
    cards = [{"file": f"/dev/nvidia{n}", "address": f"0:{at}"} for at, n in enumerate(minors)]
    (tmp_path / "gres.conf").write_text("Include more\nNodeName=n9 Name=gpu File=/dev/nvidia1\n")
    (tmp_path / "more").write_text(lines)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setattr(health_check.state, "last_saved", lambda *_: {"cards": cards[::-1]})
    monkeypatch.setattr(health_check.glob, "glob", lambda _: [f"/dev/nvidia{n}" for n in range(3)])
    node = health_check.SlurmOnNode({"config": str(tmp_path / "slurm.conf")})
    node.asked = []
    node._run = lambda *words: node.asked.append(words) or f"NodeName=n1 CPUAlloc=1 {shown}\n"
    return node


DETECTED = "AutoDetect=nvml\n"
SLICE = "Name=gpu MultipleFiles=/dev/nvidia2,/dev/caps/gi1"
CONTINUED = "NodeName=n[1-2] Name=gpu \\\n File=/dev/nvidia[0,2]"


@pytest.mark.parametrize(
    ("gres", "used", "lines", "minors", "spared", "unused"),
    [
        ("t4:3", "gpu:t4:1(IDX:1)", "Name=gpu File=/dev/nvidia[0-2]", "012", "1", ""),
        ("3", "gpu:(null):2(IDX:0,2)", f"{DETECTED}Name=gpu File=/dev/nvidia0", "012", "02", ""),
        ("t4:3,shard:12", "gpu:0(IDX:N/A),shard:t4:3(0/4,3/4,0/4)", "", "012", "1", ""),
        ("2", "gpu:1(IDX:1)", CONTINUED, "012", "12", "1"),
        ("1g.5gb:1", "gpu:1(IDX:0)", SLICE, "012", "2", "01"),
        ("1g.5gb:3", "gpu:1g.5gb:1(IDX:0)", DETECTED, "012", None, ""),
        ("a100:3(S:0,1)", "gpu:a100:1(IDX:0)", DETECTED, "201", "2", ""),
        ("3", "gpu:1(IDX:0)", "Name=gpu File=/dev/nvidia[0-2]", "201", "02", ""),
        ("2", "gpu:1(IDX:1)", f"{DETECTED}Name=gpu File=/dev/nvidia[0,2]", "012", "12", "1"),
        ("2", "gpu:1(IDX:1)", DETECTED, "012", None, ""),
        ("3", "gpu:1(IDX:1)", DETECTED, "", None, ""),
    ],
)
def test_the_cards_of_jobs_and_those_left_out_are_known(
    tmp_path, monkeypatch, gres, used, lines, minors, spared, unused
):
    def files(numbers):
        return numbers if numbers is None else {f"/dev/nvidia{n}" for n in numbers}

    node = on_node(tmp_path, monkeypatch, f"Gres=gpu:{gres} GresUsed={used}", lines, minors)
    assert (node.gpus_in_jobs(), node.unused_gpus()) == (files(spared), files(unused))


@pytest.mark.parametrize(("reason", "drains"), [("Not responding", True), ("RMA", False)])
def test_a_node_that_boots_broken_is_drained_before_it_registers(
    tmp_path, monkeypatch, reason, drains
):
    node = on_node(tmp_path, monkeypatch, f"State=DOWN+NOT_RESPONDING Reason={reason} [slurm@1]")
    node.drain([Fault("ecc", None, "ECC errors")])
    assert ("State=DRAIN" in node.asked[-1]) == drains


@pytest.mark.parametrize("more", ["", DETECTED])
def test_the_driver_is_asked_only_where_a_card_is_left_out(model, monkeypatch, more):
    site, files = model(cards=more + CARDS), ["/dev/nvidia0", "/dev/nvidia1"]
    site.cards["n1"] = [(number, "Tesla T4") for number in range(3)]
    monkeypatch.setattr(cards, "device_files", lambda _: files)
    setup = open_setup(read_text(site.saved(content(None))), [])
    assert setup.unused_gpus("n1") == []
    files.append("/dev/nvidia2")
    assert setup.unused_gpus("n1") == ["GPU-2"]


def test_a_failure_to_link_the_slices_is_one_line(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("no library")
    env = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(["sh", "-c", slices.LINKER_TEXT], env=env, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "can't be linked: OSError" in line


def test_shards_come_change_and_go_only_on_drained_nodes(model):
    nodes = NODES.replace("=gpu\n", "=gpu,mps\n").replace("t4:2", "t4:2,mps:200")
    site = model(nodes=nodes, cards=f"{CARDS}Name=mps Count=200\n")
    start = site.state()
    assert not site.plan(content(None)).steps
    with pytest.raises(Refused, match="--allow names"):
        site.apply(content(None, "shares: 4"))
    for shares, gres in ((4, "gpu:t4:2,shard:8"), (2, "gpu:t4:2,shard:4"), (1, "gpu:t4:2")):
        site.ever_drained.clear()
        site.apply(content(None, f"shares: {shares}"), allow=ALL if shares == 4 else [])
        assert (site.nodes["n1"]["gres"], site.ever_drained) == (gres, {"n1", "n2"})
        assert site.files[GRES] == CARDS and not site.plan(site.draft()).steps
    site.revert()
    assert site.state() == start


def test_jobs_that_need_more_shards_than_are_left_need_consent(model):
    site = model(nodes=NODES.replace("=gpu\n", "=gpu,shard\n").replace("t4:2", "t4:2,shard:8"))
    site.queue = ["1|PD|all|||1|N/A|gres/shard:6|N/A|N/A|"]
    for shares, kind in ((2, "lockout"), (1, "names")):
        found = site.plan(content(None, f"shares: {shares}")).consequences
        assert (kind, 1) in [(one.kind, one.affected) for one in found if one.needs_consent]


def test_slurm_shows_a_multiple_of_1024_shards_with_a_suffix():
    assert shares_in("gpu:a100:8(S:0-1),shard:a100:1K(S:0-1)") == {"shard": 1024}


def test_under_autodetect_slices_get_no_lines_and_keep_the_sites_types(model, monkeypatch):
    nodes = "GresTypes=gpu\nNodeName=n1 Gres=gpu:a100:2\nNodeName=n2 Gres=gpu:a100_3g.20gb:4\n"
    cards = "AutoDetect=nvml\nNodeName=n1 Name=gpu Type=a100 File=/dev/nvidia[0-1]\n"
    site, cuts = model(nodes=nodes, cards=cards), ["card 0: off\ncard 1: off\n"]
    monkeypatch.setattr(CardCuts, "read", lambda _: cuts[-1])
    monkeypatch.setattr(CardCuts, "write", lambda _, text: cuts.append(text))
    monkeypatch.setattr(CardCuts, "require_restorable", lambda *_: None)
    wanted = "nodes: {g: {hosts: n1, gpus: 'a100:2', mig: {1: [3g.20gb, '1g.5gb:2']}}}"
    site.apply(wanted)
    assert site.nodes["n1"]["gres"] == "gpu:a100:1,gpu:a100_3g.20gb:1,gpu:1g.5gb:2"
    assert site.files[GRES] == "AutoDetect=nvml\n" and site.events.count("undrain n1") == 1
    assert not site.plan(wanted).steps
    site.apply("nodes: {g: {hosts: n1, gpus: 'a100:2', mig: off}}")
    assert site.nodes["n1"]["gres"] == "gpu:a100:2" and cuts[-1] == cuts[0]


def test_render_has_the_check_the_shards_and_the_slices(model):
    more = "m: {hosts: m1, gpus: 'A100-40GB:2', mig: {1: ['3g.20gb:2']}}"
    files = render_cluster(model().saved(content(keys="shares: 2", more=more))).files
    lines = files["slurm/slurm-gpus.conf"]
    assert "Gres=gpu:t4:2,shard:4" in lines and "Gres=gpu:a100_40gb:1,gpu:3g.20gb:2" in lines
    assert f"HealthCheckProgram=/etc/slurm/{hooks.HOOK}\n" in lines
    assert files["slurm/gres.conf"].count("MultipleFiles=/dev/nvidia1,") == 2
    names = ("health", "health-hook", "epilog", "mig-links")
    assert all(files[f"slurm/gpulane-{name}"].startswith("#!/bin/sh") for name in names)
