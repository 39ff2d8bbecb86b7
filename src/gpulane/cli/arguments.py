"""Argument parsing, and the options that many commands share."""

from __future__ import annotations

import argparse
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from gpulane.cli.catalog import COMMANDS
from gpulane.errors import BadInput, did_you_mean


class Parser(argparse.ArgumentParser):
    """A parser that takes --debug, and raises BadInput in place of exiting."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"allow_abbrev": False, "formatter_class": _Formatter, **settings})
        self.add_argument(
            "--debug",
            action="store_true",
            default=argparse.SUPPRESS,
            help="Show what is sent to schedulers, their replies, and tracebacks",
        )

    def error(self, message: str) -> NoReturn:
        raise BadInput(message, fix=f"See '{self.prog} --help'.")

    def reject(self, strays: list[str], advice: str) -> NoReturn:
        """Refuse words that were left over. `advice` is for one that is no option."""
        flag = strays[0].partition("=")[0]
        if not flag.startswith("--"):
            raise BadInput(f"unexpected argument '{strays[0]}'", fix=advice)
        raise BadInput(f"unknown option {flag}", fix=did_you_mean(flag, self.flags()))

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Help in 100 columns."""

    def __init__(self, prog: str) -> None:
        # A set width spares argparse from importing shutil to ask the terminal.
        super().__init__(prog, max_help_position=30, width=100)


def load(name: str) -> ModuleType:
    """A command's module, which has `add_arguments(parser)` and `run(arguments)`."""
    return import_module(f"gpulane.cli.commands.{name}")


def parser_for(name: str) -> Parser:
    parser = Parser(prog=f"gpulane {name}", description=f"{COMMANDS[name]}.")
    load(name).add_arguments(parser)
    return parser


def complete() -> None:
    """Answer the shell's request for completions, and exit."""
    import argcomplete

    parser = Parser(prog="gpulane")
    commands = parser.add_subparsers()
    for name, summary in COMMANDS.items():
        load(name).add_arguments(commands.add_parser(name, help=summary))
    argcomplete.autocomplete(parser, always_complete_options=False)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="Print JSON")


def add_target(
    parser: argparse.ArgumentParser, help: str = "The target (default: GPULANE_TARGET or local)"
) -> None:
    on = parser.add_argument("--on", metavar="TARGET", help=help)
    on.completer = _target_names  # type: ignore[attr-defined]
    parser.add_argument(
        "--simulate",
        metavar="GPUS",
        help="Pretend that this machine has GPUs, such as T4:2,A100-40GB:2",
    )


def add_job(
    parser: argparse.ArgumentParser, nargs: str | None = None, *, ignores_simulate: bool = True
) -> None:
    settings: dict[str, Any] = {"nargs": nargs} if nargs else {}
    job = parser.add_argument("job", metavar="ID", help="A job's id or name, or 'last'", **settings)
    job.completer = _job_ids  # type: ignore[attr-defined]
    if ignores_simulate:  # it has no effect, but a script may pass it to every command
        parser.add_argument("--simulate", help=argparse.SUPPRESS)


def add_task_and_node(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", type=int, metavar="N", help="This task, from 0 (default: the one that runs)"
    )
    parser.add_argument(
        "--node", type=int, default=0, metavar="N", help="On the task's node of this rank, from 0"
    )


def add_tasks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", action="append", metavar="N", help="Only these tasks, from 0, such as 3 or 3,5-7"
    )


def named_value(text: str, flag: str, example: str) -> tuple[str, str]:
    """Split a flag's NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"'{text}' has no '='", where=flag, fix=f"For example: {flag} {example}")
    return name, value


def _job_ids(**_: object) -> dict[str, str]:
    """The completions of an ID, each with its description."""
    from gpulane.client.api import Client

    client = Client()
    jobs = client.find_jobs(limit=50)
    jobs += [job for state in ("pending", "running") for job in client.find_jobs(state=state)]
    return {job.id: f"{job.name or ''} ({job.state})" for job in jobs}


def _target_names(**_: object) -> list[str]:
    from gpulane.client.api import Client

    return [target.name for target in Client().targets()]
