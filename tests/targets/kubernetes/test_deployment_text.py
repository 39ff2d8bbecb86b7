"""Reading and changing Deployments' manifests, without a cluster."""

import ipaddress
import shlex
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpulane import BadInput
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.deployments import (
    describing,
    fields,
    manifests,
    ports,
    replacing,
)

LINE = st.text("ab $()'\"\\=é", max_size=12).map(str.strip)


def made(command="run", port=8000, env=None, image="a:1"):
    settings = {"gpus": 1, "replicas": 1, "port": port, "env": env or {}}
    return manifests.from_settings("web", image, command, **settings).manifest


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
    for text in ("a && b", "A=1 run", "run $HOME", "run 'open"):
        assert main_of(changed(made(["serve"]), command=text))["command"] == ["/bin/sh", "-c", text]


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


def test_objects_of_jobs_and_set_ups_don_t_count_as_applied():
    def is_applied(name="a", labels=None, manager="gpulane", operation="Apply"):
        writers = [{"manager": manager, "operation": operation}]
        metadata = {"name": name, "labels": labels, "managedFields": writers}
        return describing.is_applied({"metadata": metadata})

    assert is_applied()
    assert not is_applied(manager="kubectl") and not is_applied(operation="Update")
    assert not is_applied(labels={"gpulane/token": "a"}) and not is_applied("gpulane-journal")
