"""`gpulane deployments`."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from gpulane.cli.arguments import add_json
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.plain_text import printable
from gpulane.errors import GpulaneError
from gpulane.job.units import parse_time
from gpulane.schedulers.kubernetes.deployments import kinds
from gpulane.schedulers.kubernetes.deployments.reports import NotAvailable

if TYPE_CHECKING:
    from gpulane.schedulers.kubernetes.deployments.api import Deployments
    from gpulane.schedulers.kubernetes.deployments.reports import (
        AppliedObject,
        Deployment,
        DeploymentPod,
        GpuSighting,
        PodContainer,
        Service,
    )

Action = Callable[["Deployments", argparse.Namespace], int | None]
_LINES_TOLD = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_place(parser)
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(metavar="ACTION")

    def add(name: str, action: Action, help: str) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = actions.add_parser(name, help=help, description=f"{help}.")
        added.set_defaults(action=action)
        if action in (_scale, _expose):
            added.add_argument("name", metavar="NAME")
        elif action not in (_list, _objects):
            added.add_argument("name", metavar="NAME", help="Or KIND/NAME, as 'objects' lists it")
        add_place(added, default=argparse.SUPPRESS)
        return added

    add("list", _list, "List the namespace's deployments (the default)")
    objects = add("objects", _objects, "List the objects of any kind that gpulane applied")
    objects.add_argument("-A", "--all-namespaces", action="store_true", help="In every namespace")
    add("details", _details, "Show a deployment, its Pods and Services, and any problems")
    add("gpus", _gpus, "Confirm that a deployment's containers see their GPUs")
    logs = add("logs", _logs, "Print the output of one of a deployment's Pods")
    logs.add_argument("-f", "--follow", action="store_true", help="Keep printing")
    logs.add_argument("--pod", help="This Pod (default: the newest that runs)")
    logs.add_argument("--container", help="This container (default: the one with GPUs)")
    logs.add_argument("--tail", metavar="N", help="Only the last lines")
    logs.add_argument("--previous", action="store_true", help="The run before the last restart")
    scale = add("scale", _scale, "Set a deployment's number of replicas")
    scale.add_argument("replicas", metavar="REPLICAS")
    add_waiting(scale)
    expose = add("expose", _expose, "Give a deployment a Service")
    expose.add_argument("--port", help="The Service's port (default: the container's)")
    expose.add_argument("--target-port", metavar="PORT", help="The container's port")
    expose.add_argument("--type", default="ClusterIP", help="ClusterIP, NodePort or LoadBalancer")
    delete = add("delete", _delete, "Delete a deployment, its Pods and the Service from 'expose'")
    delete.add_argument("--no-wait", action="store_true", help="Don't wait for its Pods to go")


def run(arguments: argparse.Namespace) -> int | None:
    action: Action = arguments.action
    return action(client_for(arguments).deployments(arguments.on, arguments.namespace), arguments)


def add_place(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument("--on", metavar="TARGET", default=default, help="The Kubernetes target")
    parser.add_argument(
        "-n", "--namespace", default=default, help="The namespace (default: the target's)"
    )
    add_json(parser)


def add_waiting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-wait", action="store_true", help="Don't wait for the replicas")
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        type=parse_time,
        default="10m",
        help="How long to wait (default: 10m)",
    )


def wait_for(
    deployments: Deployments, sent: Deployment, arguments: argparse.Namespace, force: bool = False
) -> Deployment:
    """Wait for the replicas, unless --no-wait is given, and say how they are coming on."""
    told = ""

    def tell(now: Deployment) -> None:
        nonlocal told
        line = f"{now.name}: {now.available} of {now.desired} available"
        if now.updated < now.current:
            line += f", {now.updated} updated"
        if now.reason:
            line += f": {now.reason}"
        if line != told:
            told = line
            say(line)

    if arguments.no_wait:
        return sent
    try:
        return deployments.wait(sent.name, timeout=arguments.timeout, force=force, on_progress=tell)
    except NotAvailable:
        with suppress(GpulaneError):  # the failure itself matters more
            _tell_log(deployments, sent.name)
        raise


def _tell_log(deployments: Deployments, name: str) -> None:
    """Show the end of the log of the container that is at fault."""
    for pod, container in _at_fault(deployments.details(name).pods)[:1]:
        which = {"pod": pod.name, "container": container.name}
        previous = container.has_previous_log
        chunks = deployments.logs(name, **which, tail=_LINES_TOLD, follow=False, previous=previous)
        if text := b"".join(chunks).decode(errors="replace").rstrip():
            say(f"the log of {container.name} in {pod.name} ends:\n{text}")


def _at_fault(pods: Sequence[DeploymentPod]) -> list[tuple[DeploymentPod, PodContainer]]:
    """The containers that are at fault and have a log, newest Pod first."""
    pods = sorted(pods, key=lambda pod: -(pod.created or 0))
    return [(pod, c) for pod in pods for c in pod.containers if c.is_at_fault and c.has_log]


def confirm_gpus(
    deployments: Deployments,
    name: str,
    sightings: Sequence[GpuSighting],
    tell: Callable[[str], None],
) -> bool:
    """Tell what each container sees. Gives whether all see their GPUs."""
    for each in sightings:
        cards = ", ".join(f"{gpu.name} ({gpu.uuid})" for gpu in each.gpus)
        tell(printable(f"{each.pod} sees {cards}" if each.ok else f"{each.pod}: {each.problem}"))
    if not sightings:
        say(f"{name} has no running container that asks for a GPU")
        for reason in dict.fromkeys(pod.reason for pod in _pods(deployments, name) if pod.reason):
            say(reason)
    elif not all(each.ok or each.has_ended for each in sightings):
        say("If NVIDIA's runtime isn't the cluster's default, set the target's runtime_class.")
    return bool(sightings) and all(each.ok for each in sightings)


def _pods(deployments: Deployments, name: str) -> Sequence[DeploymentPod]:
    return (
        deployments.object_details(name) if kinds.split(name)[0] else deployments.details(name)
    ).pods


def _objects(deployments: Deployments, arguments: argparse.Namespace) -> None:
    found = deployments.objects(elsewhere=() if arguments.all_namespaces else None)
    if arguments.json:
        print_json(found)
    elif found:
        _print_objects(found)
    else:
        say(f"gpulane has applied nothing in the namespace {deployments.namespace}")


def _print_objects(found: Sequence[AppliedObject]) -> None:
    print_table(
        ("OBJECT", "NAMESPACE", "STATE", "GPUS", "REASON"),
        ((o.reference, o.namespace, o.state, o.gpus or None, o.reason) for o in found),
    )


def _list(deployments: Deployments, arguments: argparse.Namespace) -> None:
    found = deployments.list()
    if arguments.json:
        print_json(found)
    elif found:
        _print_deployments(found)
        for each in found:
            if each.reason:
                say(f"warning: {each.name} is not steady: {each.reason}")
    else:
        say(f"there are no deployments in the namespace {deployments.namespace}")


def _print_deployments(found: Sequence[Deployment]) -> None:
    print_table(
        ("NAME", "DESIRED", "CURRENT", "READY", "AVAILABLE", "GPUS", "IMAGE"),
        (
            (d.name, d.desired, d.current, d.ready, d.available, d.gpus, ", ".join(d.images))
            for d in found
        ),
    )


def _print_services(found: Sequence[Service]) -> None:
    print_table(
        ("SERVICE", "TYPE", "ADDRESS", "EXTERNAL", "PORTS"),
        ((s.name, s.type, s.address, s.external_address, ", ".join(s.ports)) for s in found),
    )
    for service in found:
        if service.problem:
            say(f"warning: the Service {service.name}: {service.problem}")


def _details(deployments: Deployments, arguments: argparse.Namespace) -> None:
    if kinds.split(arguments.name)[0]:
        _object_details(deployments, arguments)
        return
    details = deployments.details(arguments.name)
    if arguments.json:
        print_json(details)
        return
    _print_deployments([details.deployment])
    _print_pods(details.pods)
    if details.services:
        print()
        _print_services(details.services)
    if reason := details.deployment.reason:
        print("\n" + printable(f"Held up: {reason}. {details.deployment.fix or ''}".strip()))
    _print_log_command(details.pods, arguments)


def _object_details(deployments: Deployments, arguments: argparse.Namespace) -> None:
    details = deployments.object_details(arguments.name)
    if arguments.json:
        print_json(details)
        return
    _print_objects([details.object])
    _print_pods(details.pods)
    _print_log_command(details.pods, arguments)


def _print_pods(pods: Sequence[DeploymentPod]) -> None:
    if pods:
        print()
        print_table(
            ("POD", "STATE", "READY", "RESTARTS", "HOST", "ADDRESS"),
            (
                (p.name, p.state, "yes" if p.is_ready else "no", p.restarts, p.host, p.address)
                for p in pods
            ),
        )


def _print_log_command(pods: Sequence[DeploymentPod], arguments: argparse.Namespace) -> None:
    for pod, container in _at_fault(pods)[:1]:
        words = ["gpulane", "deployments", "logs", arguments.name]
        words += ["--pod", pod.name, "--container", container.name]
        if container.has_previous_log:
            words.append("--previous")
        for flag in ("on", "namespace"):
            if value := getattr(arguments, flag):
                words += [f"--{flag}", value]
        print(f"Its log: {shlex.join(words)}")


def _gpus(deployments: Deployments, arguments: argparse.Namespace) -> int:
    sightings = deployments.gpus(arguments.name)
    if arguments.json:
        print_json(sightings)
    tell = say if arguments.json else print
    return 0 if confirm_gpus(deployments, arguments.name, sightings, tell) else 1


def _logs(deployments: Deployments, arguments: argparse.Namespace) -> None:
    flags = ("pod", "container", "tail", "follow", "previous")
    choices = {name: getattr(arguments, name) for name in flags}
    chunks = deployments.logs(arguments.name, **choices)
    if arguments.json:
        print_json({"text": b"".join(chunks).decode(errors="replace")})
        return
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _scale(deployments: Deployments, arguments: argparse.Namespace) -> None:
    scaled = wait_for(deployments, deployments.scale(arguments.name, arguments.replicas), arguments)
    if arguments.json:
        print_json(scaled)
    else:
        _print_deployments([scaled])


def _expose(deployments: Deployments, arguments: argparse.Namespace) -> None:
    service = deployments.expose(
        arguments.name, arguments.port, target_port=arguments.target_port, type=arguments.type
    )
    if arguments.json:
        print_json(service)
    else:
        _print_services([service])


def _delete(deployments: Deployments, arguments: argparse.Namespace) -> None:
    deployments.delete(arguments.name, wait=not arguments.no_wait)
    if arguments.json:
        print_json({"deleted": arguments.name})
    else:
        say(f"deleted {arguments.name}")
