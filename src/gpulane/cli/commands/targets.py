"""`gpulane targets`."""

from __future__ import annotations

import argparse
import shlex

from gpulane.cli.arguments import add_json, named_value
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.api import Client
from gpulane.client.reports import TargetInfo
from gpulane.config.kinds import keys_of
from gpulane.errors import BadInput, Unreachable
from gpulane.schedulers.registry import names_with_targets, schedulers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(metavar="ACTION")
    add = actions.add_parser("add", help="Add a target under a name")
    add.set_defaults(action=_add)
    add.add_argument("name", metavar="NAME")
    add.add_argument("--scheduler", required=True, help=", ".join(names_with_targets()))
    add.add_argument("--replace", action="store_true", help="Replace the target of this name")
    add.add_argument(
        "--no-trial", action="store_true", help="Don't check that the site would accept a job"
    )
    add.add_argument(
        "--default",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="A default for its jobs, such as time=2h or env.MODE=fast; repeatable",
    )
    for option, helps in _options().items():
        text = "; ".join(f"{help} ({', '.join(names)})" for help, names in helps.items())
        add.add_argument(
            f"--{option.replace('_', '-')}",
            dest=f"option.{option}",
            metavar="VALUE",
            help=text.replace("%", "%%"),
        )
    remove = actions.add_parser("remove", help="Remove a named target. Its jobs stay tracked")
    remove.set_defaults(action=_remove)
    remove.add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _options() -> dict[str, dict[str, list[str]]]:
    """For each setting, its help texts and the schedulers that give each."""
    options: dict[str, dict[str, list[str]]] = {}
    for scheduler in schedulers():
        if scheduler.target:
            for option, key in keys_of(scheduler.target.settings).items():
                options.setdefault(option, {}).setdefault(key.help, []).append(scheduler.name)
    return options


def _list(arguments: argparse.Namespace) -> None:
    targets = client_for(arguments).targets()
    if arguments.json:
        print_json(targets)
        return
    print_table(("NAME", "SCHEDULER", "SETTINGS", "REFUSES", "APPROXIMATES"), map(_row, targets))


def _row(target: TargetInfo) -> tuple[str, ...]:
    settings = " ".join(
        f"{key}={value}" for key, value in {**target.options, **target.defaults}.items()
    )
    refused, approximated = (
        ", ".join(feature for feature, level in target.supports.items() if level == wanted)
        for wanted in ("no", "approximate")
    )
    return target.name, target.scheduler, settings, refused, approximated


def _add(arguments: argparse.Namespace) -> None:
    options = {
        name.removeprefix("option."): value
        for name, value in vars(arguments).items()
        if name.startswith("option.") and value is not None
    }
    defaults = _defaults(arguments.default)
    client = client_for(arguments)
    client.add_target(
        arguments.name, arguments.scheduler, defaults=defaults, replace=arguments.replace, **options
    )
    say(f"added. Use it with --on {arguments.name}")
    if not arguments.no_trial:
        _try_out(client, arguments.name)


def _try_out(client: Client, name: str) -> None:
    """Say what the site needs. The target stays even if the site can't be reached just now."""
    try:
        advice = client.try_target(name)
    except Unreachable as error:
        say(f"warning: the site was not tried out: {error.message}")
        return
    for each in advice or ():
        say(each.finding)
    if flags := [word for each in advice or () for word in each.flags]:
        say(f"run this command again with: --replace {shlex.join(flags)}")
    elif advice == []:
        say("the site takes a trial job with these settings. Nothing was queued")


def _defaults(texts: list[str]) -> dict[str, object]:
    """Read the --default flags. A repeated key makes a list, and KEY.PART a mapping."""
    given: dict[str, list[str]] = {}
    for key, value in (named_value(text, "--default", "time=2h") for text in texts):
        given.setdefault(key, []).append(value)
    defaults: dict[str, object] = {}
    groups: dict[str, dict[str, object]] = {}
    for key, values in given.items():
        group, dot, part = key.partition(".")
        if dot and group in given:
            problem = f"'{group}' is given both whole and as '{key}'"
            raise BadInput(problem, where="--default", fix=f"Give each part as {group}.PART=VALUE.")
        setting = values if len(values) > 1 else values[0]
        if dot:
            defaults[group] = groups.setdefault(group, {})
            groups[group][part or key] = setting
        else:
            defaults[key] = setting
    return defaults


def _remove(arguments: argparse.Namespace) -> None:
    client_for(arguments).remove_target(arguments.name)
    say(f"removed {arguments.name}")
