"""Read a Deployment's few common settings, and change them without touching the rest of it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from gpulane.errors import BadInput
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.deployments.describing import main_container
from gpulane.schedulers.kubernetes.deployments.manifests import readiness_probe
from gpulane.schedulers.kubernetes.deployments.reports import DeploymentSettings
from gpulane.schedulers.kubernetes.format.write import literal

_PROBES = ("readinessProbe", "livenessProbe", "startupProbe")
_REFERENCE = re.compile(r"\$\([-.\w]+\)")  # to a variable, which the kubelet expands
_QUOTED = re.compile(r"'[^']*'|\"[^\"$`\\]*\"")
_SHELL_SYNTAX = re.compile(r"[^\w@%+=:,./ -]|^\w+=|^exec ")


def settings_of(deployment: Manifest) -> DeploymentSettings | None:
    """Its settings, or None if they would give a false picture of its container."""
    main = main_container(deployment["spec"]["template"]["spec"])
    words = _words(main)
    has_only_arguments = main.get("args") and not main.get("command")
    if len(placement.gpus_of(main)) != 1 or has_only_arguments or not all(map(_is_plain, words)):
        return None
    words = [_unescaped(word) for word in words]
    return DeploymentSettings(
        image=main["image"],
        command=words[2].strip() if _is_shell_text(words) else shlex.join(words),
        gpus=sum(placement.gpus_of(main).values()),
        replicas=deployment["spec"]["replicas"],
        port=main["ports"][0]["containerPort"] if main.get("ports") else None,
        env={each["name"]: _unescaped(each.get("value", "")) for each in _plain_variables(main)},
    )


def change(deployment: Manifest, old: DeploymentSettings, new: DeploymentSettings) -> None:
    """Write into a Deployment those settings that differ."""
    spec = deployment["spec"]["template"]["spec"]
    main = main_container(spec)
    deployment["spec"]["replicas"] = new.replicas
    if new.image != old.image:
        _drop_architecture(spec, old.image)
        main["image"] = new.image
        if architecture := placement.image_architecture(new.image):
            test = placement.label_test(placement.ARCHITECTURE, "In", architecture)
            placement.require(spec, [test])
    if new.command != old.command:
        _set_command(main, new.command)
    if new.gpus != old.gpus:
        [resource] = placement.gpus_of(main)
        for section in ("requests", "limits"):
            if resource in main["resources"].get(section, ()):
                main["resources"][section][resource] = new.gpus
    if new.port != old.port:
        _set_port(main, new.port)
    if new.env != old.env:
        _set_variables(main, new.env)


def _words(container: Manifest) -> list[str]:
    return [*container.get("command", ()), *container.get("args", ())]


def _is_plain(text: str) -> bool:
    return not _REFERENCE.search(text.replace("$$", " ")) and "\r" not in text


def _unescaped(text: str) -> str:
    return text.replace("$$", "$")


def _is_shell_text(words: Sequence[str]) -> bool:
    return len(words) == 3 and words[1] == "-c" and bool(re.fullmatch(r"(.*/)?(ba)?sh", words[0]))


def _set_command(container: Manifest, text: str) -> None:
    """Keep the container's shell. One that had none gets one only if the text needs it."""
    old = _words(container)
    if not text:
        words = []
    elif _is_shell_text(old):
        words = [*old[:2], text]
    elif old and not _SHELL_SYNTAX.search(_QUOTED.sub("", text)):
        words = shlex.split(text)
    else:
        words = ["/bin/sh", "-c", text]
    container.pop("args", None)
    container["command"] = [literal(word) for word in words]


def _set_port(container: Manifest, port: int | None) -> None:
    """Set its first port, along with the probes that test that."""
    if not container.get("ports"):
        assert port
        container["ports"] = [{"containerPort": port}]
        container.setdefault("readinessProbe", readiness_probe(port))
        return
    first = container["ports"][0]
    for name in _PROBES:
        for kind in ("tcpSocket", "httpGet", "grpc"):
            test = container.get(name, {}).get(kind)
            if not test or test["port"] not in (first["containerPort"], first.get("name")):
                continue
            if port is None and (name, kind) == ("readinessProbe", "tcpSocket"):
                del container[name]
            elif port is None:
                fix = "Keep a port, or remove both in the YAML."
                raise BadInput(f"its {name} tests this port", where="port", fix=fix)
            elif isinstance(test["port"], int):
                test["port"] = port
    if port is None:
        del container["ports"][0]
    else:
        first["containerPort"] = port


def _plain_variables(container: Manifest) -> list[Manifest]:
    """The variables that a line of NAME=VALUE can hold."""
    variables = container.get("env", [])
    names = [each["name"] for each in variables]
    return [
        each
        for each in variables
        if "valueFrom" not in each
        and names.count(each["name"]) == 1
        and _is_plain(value := each.get("value", ""))
        and "\n" not in value
        and all(text == text.strip() for text in (each["name"], value))
    ]


def _set_variables(container: Manifest, values: Mapping[str, str]) -> None:
    """Set the plain variables. The others stay in their places, as they may refer to these."""
    plain, left, variables = _plain_variables(container), dict(values), []
    for each in container.get("env", ()):
        name = each["name"]
        if each not in plain and name in values:
            fix = "Change it in the YAML."
            raise BadInput(f"{name} is set already, to more than plain text", where="env", fix=fix)
        if each not in plain:
            variables.append(each)
        elif name in left:
            variables.append({"name": name, "value": literal(left.pop(name))})
    variables += [{"name": name, "value": literal(value)} for name, value in left.items()]
    container["env"] = variables


def _drop_architecture(spec: Manifest, image: str) -> None:
    """Remove the affinity that an image's name gave the Pod, unless another image gives it too."""
    architecture = placement.image_architecture(image)
    shown = [placement.image_architecture(each["image"]) for each in placement.containers_of(spec)]
    if not architecture or shown.count(architecture) > 1:
        return
    [test] = placement.label_test(placement.ARCHITECTURE, "In", architecture)["matchExpressions"]
    for term in placement.required_terms(spec):
        # A term with no test would match no node, so any architecture takes the test's place.
        tests = [each for each in term.get("matchExpressions", ()) if each != test]
        term["matchExpressions"] = tests or [{"key": placement.ARCHITECTURE, "operator": "Exists"}]
