"""Reading and changing Deployments' manifests, without a cluster."""

import base64
import ipaddress
import re
import shlex
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpulane import BadInput
from gpulane.config.text import decode
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.deployments import (
    causes,
    describing,
    fields,
    manifests,
    ports,
    replacing,
)
from gpulane.schedulers.kubernetes.format.write import manifest_text
from tests.web.deploying import manifest, text

LINE = st.text("ab $()'\"\\=é", max_size=12).map(str.strip)


def made(command="run", port=8000, env=None, image="a:1"):
    settings = {"gpus": 1, "replicas": 1, "port": port, "env": env or {}}
    return manifests.from_settings("web", image, command, **settings).manifest


def read(source):
    return manifests.from_yaml(decode(source.encode(), "YAML"))


def main_of(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def changed(deployment, **changes):
    result, old = deepcopy(deployment), fields.settings_of(deployment)
    fields.change(result, old, replace(old, **changes))
    return result


@given(LINE, LINE, LINE, LINE)
def test_settings_come_back_as_they_were_given(command, value, new_command, new_value):
    deployment = made(command, env={"A": value})
    settings = fields.settings_of(deployment)
    assert (settings.command, settings.env) == (command, {"A": value})
    assert changed(deployment) == deployment
    edited = changed(deployment, command=new_command, env={"A": new_value})
    assert fields.settings_of(edited) == replace(
        settings, command=new_command, env={"A": new_value}
    )


@given(st.lists(st.text('ab "$*;', max_size=5), min_size=1, max_size=4))
def test_a_program_with_arguments_gets_no_shell_that_it_doesn_t_need(words):
    edited = changed(made(["serve"]), command=shlex.join(["run", *words]))
    assert main_of(edited)["command"] == main_of(made(["run", *words]))["command"]


def test_shell_syntax_gets_a_shell():
    for line in ("a && b", "A=1 run", "run $HOME", "run 'open"):
        assert main_of(changed(made(["serve"]), command=line))["command"] == ["/bin/sh", "-c", line]


def test_variables_that_a_line_can_t_hold_are_kept_and_can_t_be_shadowed():
    deployment = made(env={"A": "1"})
    others = [{"name": "B", "value": "$(A)"}, {"name": "C", "value": "x\ny"}]
    main_of(deployment)["env"] += others
    assert fields.settings_of(deployment).env == {"A": "1"}
    assert main_of(changed(deployment, env={}))["env"] == others
    with pytest.raises(BadInput, match="B is set already"):
        changed(deployment, env={"B": "2"})


@pytest.mark.parametrize(
    "part", [{"command": [], "args": ["--model"]}, {"args": ["$(MODEL)"]}, {"resources": {}}]
)
def test_a_container_that_the_settings_would_misdescribe_has_none(part):
    deployment = made()
    main_of(deployment).update(part)
    assert fields.settings_of(deployment) is None


def test_probes_follow_the_port_and_the_affinity_follows_the_image():
    deployment = made(image="cuda-ppc64le")
    main_of(deployment)["livenessProbe"] = {"httpGet": {"port": 8000}}
    placement.place(deployment["spec"]["template"]["spec"], None, None)
    edited = str(changed(deployment, port=9000, image="cuda-arm64"))
    assert "8000" not in edited and edited.count("9000") == 3
    assert "ppc64le" not in edited and "['arm64']" in edited and "s390x" in edited
    with pytest.raises(BadInput, match="livenessProbe"):
        changed(deployment, port=None)


@given(st.ip_addresses() | st.sampled_from(["127.0.0.1", "::1", "::"]), st.integers(1, 65535))
def test_listening_ports_are_read_from_the_kernel_s_table(address, port):
    address = ipaddress.ip_address(address)
    packed = address.packed
    digits = b"".join(packed[at : at + 4][::-1] for at in range(0, len(packed), 4)).hex().upper()
    table = f"   0: {digits}:{port:04X} 00000000:0000 0A 0\n   1: {digits}:0001 0100007F:1 01 0\n"
    is_loopback = (getattr(address, "ipv4_mapped", None) or address).is_loopback
    assert ports.parse(table) == {port: not is_loopback}


def test_a_secret_s_diff_names_what_changes_and_shows_no_value():
    def secret(**data):
        metadata = {"name": "key", "annotations": {"a-tool/copy": str(data)}}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}

    before, after = secret(a="hush1", b="hush2", c="hush3"), secret(a="hush1", b="hush4", d="hush5")
    diff = replacing.replacement(before, after).diff
    assert "hush" not in diff + manifests.Draft(after).text
    assert [line[:4] for line in diff.splitlines() if line[4] == ":"] == [
        *("   a", "-  b", "-  c", "+  b", "+  d")
    ]


@pytest.mark.parametrize(
    "body",
    [
        "stringData: {pin: 4711}",
        "stringData: x4711",
        "stringData: {a: [x4711]}",
        "stringData: {a: *x4711}",
        "stringData: {a:x4711}",
        "stringdata: {a: x4711}",
        "  stringData: {a: x4711}",
        "data: {a: x4711!}",
        "data: {a: é4711}",
    ],
)
def test_a_malformed_secret_is_refused_by_its_line_without_its_value(body):
    with pytest.raises(BadInput) as refusal:
        read(f"apiVersion: v1\nkind: Secret\nmetadata:\n  name: key\n{body}\n")
    assert refusal.value.where in ("YAML:1", "YAML:5")
    assert "4711" not in f"{refusal.value.message} {refusal.value.fix}"


@given(st.binary(max_size=80), st.text(max_size=10))
def test_a_sound_secret_is_taken_and_not_shown(content, plain):
    values = {"data": {"a.b": base64.encodebytes(content).decode()}, "stringData": {"c": plain}}
    [draft] = read(manifest_text(manifest("Secret", "key", **values)))
    assert draft.manifest["data"] == values["data"] and draft.text.count("(withheld)") == 2


def test_each_object_is_sent_once_and_a_generated_name_is_new_each_time():
    unnamed = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "try-"}}
    notes = [manifest("ConfigMap", "notes", data={"a": value}) for value in "12"]
    kept, first, second = read(text(*notes, unnamed, unnamed))
    assert kept.manifest["data"] == {"a": "2"} and "YAML:1 is ignored" in kept.notices[0]
    assert first.title != second.title and re.fullmatch(r"Pod try-\w{5}", first.title)


def test_a_service_selects_only_labels_that_outlast_an_update():
    web = made()
    web["metadata"]["uid"] = "1"
    web["spec"]["template"]["metadata"]["labels"]["helm.sh/chart"] = "web-1.0"
    assert manifests.service_for(web, 80, 80, "ClusterIP")["spec"]["selector"] == {"app": "web"}


def test_a_service_has_the_protocol_of_its_port():
    web = made()
    web["metadata"]["uid"] = "1"
    main_of(web)["ports"].append({"containerPort": 53, "protocol": "UDP"})
    for port, protocol in {8000: "TCP", 53: "UDP", 9: "TCP"}.items():
        [offered] = manifests.service_for(web, 80, port, "ClusterIP")["spec"]["ports"]
        assert offered["protocol"] == protocol


def test_a_fresh_restart_is_reported_even_if_the_node_has_forgotten_the_run_before():
    def cause(started):
        state = {"state": {"running": {"startedAt": started}}, "lastState": {}}
        status = {"name": "main", "ready": True, "restartCount": 3, **state}
        pod = made()["spec"]["template"]
        pod["status"] = {"phase": "Running", "containerStatuses": [status]}
        return causes.of_pod(None, pod)

    assert cause("2999-01-01T00:00:00Z").cause == "the container main was restarted"
    assert cause("2020-01-01T00:00:00Z") is None


def test_objects_of_jobs_and_set_ups_don_t_count_as_applied():
    def is_applied(name="a", labels=None, manager="gpulane", operation="Apply"):
        writers = [{"manager": manager, "operation": operation}]
        metadata = {"name": name, "labels": labels, "managedFields": writers}
        return describing.is_applied({"metadata": metadata})

    assert is_applied()
    assert not is_applied(manager="kubectl") and not is_applied(operation="Update")
    assert not is_applied(labels={"gpulane/token": "a"}) and not is_applied("gpulane-journal")
