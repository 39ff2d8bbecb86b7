"""The parts of drains and of the health check's Pod that need no Kubernetes."""

import ast
import inspect
import json
import os
from copy import deepcopy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.gpu.card import Holder
from gpulane.schedulers.kubernetes import drains, nodes, survey
from gpulane.schedulers.kubernetes.setup import images, rendering
from gpulane.schedulers.kubernetes.setup.in_pod import driver, pod_resources, watch
from gpulane.schedulers.kubernetes.setup.stored import as_yaml, from_yaml
from tests.cluster.support import one_group, read

UUID = "GPU-08ffd07d-0d3d-18a0-f050-ef05ef59ec2b"
BLAMES = st.lists(st.tuples(st.sampled_from([None, UUID]), st.text(min_size=1)), min_size=1)


@settings(max_examples=40)
@given(BLAMES, BLAMES)
def test_reasons_come_back_exactly_and_a_lift_leaves_all_else(commands, checks):
    metadata = {"labels": {"a": "b"}, "annotations": {"c": "d"}}
    start = {"metadata": metadata, "spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}}
    node = deepcopy(start)
    drains.put(node, drains.BY_COMMAND, commands)
    drains.put(node, drains.BY_HEALTH, checks)
    assert drains.blames(node, drains.BY_COMMAND) == commands
    drains.put(node, drains.BY_COMMAND, [])
    assert drains.blames(node, drains.BY_HEALTH) == checks
    drains.put(node, drains.BY_HEALTH, [])
    assert node == start


@pytest.mark.parametrize("note", ["", "{", "7", '[{"reason": "x"}]', '["x"]', "[]"])
def test_a_taint_counts_whatever_its_annotation_holds(note):
    node = {"metadata": {"annotations": {drains.BY_COMMAND: note}}, "spec": {}}
    assert drains.reasons(node) == ""
    node["spec"]["taints"] = [{"key": drains.BY_COMMAND, "effect": "NoSchedule"}]
    assert drains.reasons(node) == "it has the taint gpulane/node-drain"


@settings(max_examples=60)
@given(st.lists(st.text(), min_size=2, max_size=4).map("\n".join))
def test_any_text_survives_an_objects_yaml(text):
    assert from_yaml(as_yaml({"data": text})) == {"data": text}


def field(number, *parts):
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
    return bytes([number << 3 | 2, *size]) + data


@pytest.mark.parametrize(
    ("resource", "device", "cards"),
    [
        ("nvidia.com/gpu.shared", f"{UUID}::3", {UUID}),
        ("nvidia.com/mig-1g.5gb", f"MIG{UUID[3:]}", {f"MIG{UUID[3:]}"}),
        ("nvidia.com/gpu", "nvidia11/vgpu0", {"/dev/nvidia11"}),
        ("nvidia.com/mig-1g.5gb", f"MIG-{UUID}/1/0", {pod_resources.UNKNOWN}),
        ("nvidia.com/hostdev", "0000:3b:00.2", set()),
        ("amd.com/gpu", UUID, set()),
    ],
)
@settings(max_examples=5)
@given(name=st.text("ab-", max_size=253))
def test_the_kubelets_answer_names_each_pods_cards(name, resource, device, cards):
    cpu = bytes([3 << 3, 0x85, 0x01])  # a number, where it isn't packed
    container = field(3, field(1, "c"), cpu, field(2, field(1, resource), field(2, device)))
    answer = field(1, field(1, "idle")) + field(1, field(1, name), field(2, "ns"), container)
    assert pod_resources.cards_in(answer) == {(f"ns/{name}".encode(), card) for card in cards}


def test_a_claim_for_a_gpu_spares_every_card(monkeypatch):
    answer = field(1, field(1, "p"), field(3, field(5, field(4, field(2, "gpu.nvidia.com")))))
    monkeypatch.setattr(pod_resources, "_call", lambda _: answer)
    monkeypatch.setattr(pod_resources, "_socket_path", str)
    monkeypatch.setenv("NODE_NAME", "gpu1.example.org")
    cluster = watch.scheduler({"cards": {"gpu1": 2}})
    assert (cluster.host, cluster.gpus_in_jobs()) == ("gpu1", None)


def test_the_kubelets_socket_is_found_wherever_its_folder_is(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "HOST", str(tmp_path))
    monkeypatch.setattr(pod_resources, "_MOUNTS", tmp_path / "mounts")
    token = f"pods/{UUID[4:]}/volumes/kubernetes.io~projected/kube-api-access-x"
    lines = (f"tmpfs {tmp_path}/{top}/{token} tmpfs rw 0 0\n" for top in ("old", "nvme/k8s"))
    (tmp_path / "mounts").write_text("".join(lines))
    with pytest.raises(OSError, match="no socket"):
        pod_resources.held_cards()
    socket = tmp_path / "nvme/k8s/pod-resources/kubelet.sock"
    socket.parent.mkdir(parents=True)
    socket.touch()
    assert pod_resources._socket_path() == str(socket)


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("", "/usr/lib/x86_64-linux-gnu"),
        ("/run/nvidia/driver", "/usr/lib64"),
        ("/home/kubernetes/bin/nvidia", "/lib64"),
    ],
)
def test_the_nodes_driver_is_found_and_followed_through_an_upgrade(
    tmp_path, monkeypatch, root, folder
):
    host, links = tmp_path / "host", tmp_path / "links"
    found = driver._found
    monkeypatch.setattr(driver, "HOST", str(host))
    monkeypatch.setattr(driver, "LINKS", str(links))
    monkeypatch.setattr(driver, "_found", lambda top, *rest: found(top, *rest) if top else [])
    assert not driver.link_driver()
    libraries = host / f"{root}{folder}".lstrip("/")
    libraries.mkdir(parents=True)
    (libraries / "libc.so.6").touch()
    (host / "usr/lib/i386-linux-gnu").mkdir(parents=True)
    (host / "usr/lib/i386-linux-gnu/libnvidia-ml.so.1").write_text("for 32 bits")
    for version in ("550.1", "580.2"):
        for old in libraries.glob("libnvidia*"):
            old.unlink()
        (libraries / f"libnvidia-ml.so.{version}").write_text(version)
        inside = folder if "run" in root else root + folder
        (libraries / "libnvidia-ml.so.1").symlink_to(f"{inside}/libnvidia-ml.so.{version}")
        assert driver.link_driver() and (links / "libnvidia-ml.so.1").read_text() == version
        assert {*os.listdir(links)} == {"libnvidia-ml.so.1", f"libnvidia-ml.so.{version}"}


def test_what_runs_in_the_pod_is_python_3_6():
    for module in (drains, driver, pod_resources, watch):
        ast.parse(inspect.getsource(module), feature_version=(3, 6))


def test_a_shared_card_is_listed_once_and_is_free_while_a_share_is():
    counts = {"nvidia.com/gpu": "4"}
    metadata = {"name": "n", "labels": {"nvidia.com/gpu.replicas": "2"}}
    node = {"metadata": metadata, "status": {"capacity": counts, "allocatable": counts}}
    [offer] = nodes.offers(node)
    gpus = survey._counted_gpus(node, None, offer, [Holder(text=n) for n in "abc"], True)
    assert [(g.shares, g.state, g.holder) for g in gpus] == [(2, "busy", "a, c"), (2, "free", "b")]


def test_the_rendered_files_hold_the_check_the_configs_and_their_labels():
    top = "health: {}\nimages: [lab/*]\nkubernetes: {exempt_namespaces: []}"
    cluster, _ = read(one_group("gpus: A100-40GB:1; shares: 2; mig: 1g.5gb:7", "kubernetes", top))
    files = rendering.render(cluster)

    def objects(name):
        return list(yaml.safe_load_all(files[f"kubernetes/objects/{name}.yaml"]))

    [configs] = [each["data"] for each in objects("device-plugin") if "data" in each]
    [key] = configs.keys() - {"default"}
    config = yaml.safe_load(configs[key])
    assert config["flags"] == {"migStrategy": "mixed"}
    assert config["sharing"]["timeSlicing"]["resources"] == [
        {"name": "nvidia.com/mig-1g.5gb", "replicas": 2}
    ]
    for label in (f"gpulane/plugin-config={key}", "gpulane/shares=2", "gpulane/health=true"):
        assert label in files["kubernetes/nodes.sh"]
    check = objects("health-check")
    compile("".join(text for each in check for text in each.get("data", {}).values()), "", "exec")
    assert "nvidia.com/" not in json.dumps(check[-1])
    assert images.ImageRules.of(*objects("allowed-images")).allows("python:3.12-slim")
