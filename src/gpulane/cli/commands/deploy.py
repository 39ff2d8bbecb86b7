"""`gpulane deploy`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from msgspec import structs

from gpulane.cli.arguments import named_value
from gpulane.cli.commands.deployments import add_place, add_waiting, confirm_gpus, wait_for
from gpulane.cli.output import client_for, print_json, say
from gpulane.errors import BadInput, GpulaneError

if TYPE_CHECKING:
    from gpulane.schedulers.kubernetes.deployments.reports import Deployed

_SETTINGS = {
    "name": ("NAME", "The deployment's name. If it exists, it is updated"),
    "image": ("IMAGE", "The container image"),
    "command": ("TEXT", "Shell text to run (default: the words after --, or the image's own)"),
    "gpus": ("N", "GPUs for each replica, a positive whole number (default: 1)"),
    "replicas": ("N", "The number of replicas (default: 1)"),
    "port": ("PORT", "The port that it serves. A replica is ready once that is open"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(takes_command=True)
    parser.usage = "gpulane deploy (FILE | --name NAME --image IMAGE) [options] [-- COMMAND...]"
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="Kubernetes YAML, or - for standard input"
    )
    for name, (metavar, help) in _SETTINGS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=help)
    parser.add_argument("--env", action="append", metavar="NAME=VALUE", help="Repeatable")
    parser.add_argument(
        "--check-gpu", action="store_true", help="Confirm that each container sees its GPUs"
    )
    parser.add_argument(
        "--force", action="store_true", help="Deploy even if no node can run it now"
    )
    parser.add_argument("--dry-run", action="store_true", help="Print the manifest and stop")
    add_waiting(parser)
    add_place(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.check_gpu and arguments.no_wait:
        raise BadInput("--check-gpu needs running Pods, so it can't go with --no-wait")
    sent = _send(arguments)
    for notice in sent.notices:
        say(f"notice: {notice}")
    for each in sent.replaced:
        if each.diff:
            verb = "would replace" if arguments.dry_run else "replaced"
            say(f"{verb} the {each.object}:\n{each.diff.rstrip()}")
    if arguments.dry_run:
        if arguments.json:
            print_json(sent)
        else:
            print(sent.manifest, end="")
        say("dry run: nothing was changed")
        return 0
    say(f"sent {', '.join(sent.objects)}")
    client, final, seen, is_ok = client_for(arguments), [], [], True
    for deployment in sent.deployments:
        deployments = client.deployments(arguments.on, deployment.namespace)
        final.append(wait_for(deployments, deployment, arguments, force=arguments.force))
        if arguments.check_gpu:
            sightings = deployments.gpus(deployment.name)
            seen += sightings
            is_ok &= confirm_gpus(deployments, deployment.name, sightings, say)
    if arguments.json:
        print_json(structs.asdict(sent) | {"deployments": final, "gpus": seen})
    else:
        print("".join(f"{deployment.name}\n" for deployment in final), end="")
    return 0 if is_ok else 1


def _send(arguments: argparse.Namespace) -> Deployed:
    """Apply the file, or create the Deployment that the flags describe."""
    given: dict[str, Any] = {
        name: value
        for name in (*_SETTINGS, "env")
        if (value := getattr(arguments, name)) is not None
    }
    if arguments.trailing:
        if "command" in given:
            raise BadInput("the command is given twice", fix="Use --command or --, not both.")
        given["command"] = arguments.trailing
    if arguments.file and given:
        raise BadInput(f"--{next(iter(given))} can't go with a file", fix="Set it in the file.")
    if not arguments.file and not {"name", "image"} <= given.keys():
        raise BadInput("give a file, or --name and --image", fix="See 'gpulane deploy --help'.")
    env = dict(named_value(text, "--env", "MODE=fast") for text in given.pop("env", ()))
    deployments = client_for(arguments).deployments(arguments.on, arguments.namespace)
    manner = {"force": arguments.force, "dry_run": arguments.dry_run}
    if arguments.file:
        return deployments.apply(arguments.file, **manner)
    try:
        return deployments.create(**given, env=env, **manner)
    except GpulaneError as error:
        error.where = f"--{error.where}" if error.where in _SETTINGS else error.where
        raise
