"""`gpulane deployments`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpulane.cli.arguments import add_json
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.plain_text import printable
from gpulane.job.units import parse_time

if TYPE_CHECKING:
    from gpulane.schedulers.kubernetes.deployments.api import Deployments
    from gpulane.schedulers.kubernetes.deployments.reports import Deployment, GpuSighting, Service

Action = Callable[["Deployments", argparse.Namespace], int | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_place(parser)
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(metavar="ACTION")

    def add(name: str, action: Action, help: str) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = actions.add_parser(name, help=help, description=f"{help}.")
        added.set_defaults(action=action)
        if action is not _list:
            added.add_argument("name", metavar="NAME")
        add_place(added, default=argparse.SUPPRESS)
        return added

    add("list", _list, "List the namespace's deployments (the default)")
    add("details", _details, "Show one with its Pods and Services, and what holds it up")
    add("gpus", _gpus, "Confirm that each of its containers sees its GPUs")
    logs = add("logs", _logs, "Print the output of one of its Pods")
    logs.add_argument("-f", "--follow", action="store_true", help="Keep printing")
    logs.add_argument("--pod", help="This Pod (default: the newest that runs)")
    logs.add_argument("--container", help="This container (default: the one with GPUs)")
    logs.add_argument("--tail", metavar="N", help="Only the last lines")
    scale = add("scale", _scale, "Set the number of its replicas")
    scale.add_argument("replicas", metavar="REPLICAS")
    add_waiting(scale)
    expose = add("expose", _expose, "Give it a Service")
    expose.add_argument("--port", help="The Service's port (default: the container's)")
    expose.add_argument("--target-port", metavar="PORT", help="The container's port")
    expose.add_argument("--type", default="ClusterIP", help="ClusterIP, NodePort or LoadBalancer")
    delete = add("delete", _delete, "Delete it, with its Pods and the Service from 'expose'")
    delete.add_argument("--no-wait", action="store_true", help="Don't wait for its Pods to go")


def run(arguments: argparse.Namespace) -> int | None:
    action: Action = arguments.action
    return action(client_for(arguments).deployments(arguments.on, arguments.namespace), arguments)


def add_place(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument("--on", metavar="TARGET", default=default, help="The Kubernetes target")
    parser.add_argument("-n", "--namespace", default=default, help="In place of the target's")
    add_json(parser)


def add_waiting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-wait", action="store_true", help="Don't wait for the replicas")
    parser.add_argument(
        "--timeout", metavar="TIME", type=parse_time, default="10m", help="To wait (default: 10m)"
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
    return deployments.wait(sent.name, timeout=arguments.timeout, force=force, on_progress=tell)


def confirm_gpus(name: str, sightings: Sequence[GpuSighting], tell: Callable[[str], None]) -> bool:
    """Tell what each container sees. Gives whether all see their GPUs."""
    for each in sightings:
        cards = ", ".join(f"{gpu.name} ({gpu.uuid})" for gpu in each.gpus)
        tell(printable(f"{each.pod} sees {cards}" if each.ok else f"{each.pod}: {each.problem}"))
    if not sightings:
        say(f"{name} has no running container that asks for a GPU")
    elif not all(each.ok for each in sightings):
        say("If NVIDIA's runtime isn't the cluster's default, set the target's runtime_class.")
    return bool(sightings) and all(each.ok for each in sightings)


def _list(deployments: Deployments, arguments: argparse.Namespace) -> None:
    found = deployments.list()
    if arguments.json:
        print_json(found)
    elif found:
        _print_deployments(found)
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


def _details(deployments: Deployments, arguments: argparse.Namespace) -> None:
    details = deployments.details(arguments.name)
    if arguments.json:
        print_json(details)
        return
    _print_deployments([details.deployment])
    if details.pods:
        print()
        print_table(
            ("POD", "STATE", "READY", "RESTARTS", "HOST", "ADDRESS"),
            (
                (p.name, p.state, "yes" if p.is_ready else "no", p.restarts, p.host, p.address)
                for p in details.pods
            ),
        )
    if details.services:
        print()
        _print_services(details.services)
    if reason := details.deployment.reason:
        print("\n" + printable(f"Held up: {reason}. {details.deployment.fix or ''}".strip()))


def _gpus(deployments: Deployments, arguments: argparse.Namespace) -> int:
    sightings = deployments.gpus(arguments.name)
    if arguments.json:
        print_json(sightings)
    return 0 if confirm_gpus(arguments.name, sightings, say if arguments.json else print) else 1


def _logs(deployments: Deployments, arguments: argparse.Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("pod", "container", "tail", "follow")}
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
