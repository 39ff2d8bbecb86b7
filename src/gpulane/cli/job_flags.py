"""A flag for each key of the job file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Collection

from gpulane.cli.arguments import add_job, add_json, add_target, named_value
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.job.keys import KEYS, RETRY_KEYS
from gpulane.job.sweep_values import split_values

# Each flag's key and metavar.
_SINGLE = {
    "--name": ("name", "NAME"),
    "--command": ("command", "TEXT"),
    "--commands": ("commands", "FILE"),
    "--setup": ("setup", "TEXT"),
    "--gpus": ("gpus", "[MODEL:]N"),
    "--gpu-model": ("gpus.model", "MODEL,..."),
    "--gpu-memory": ("gpus.memory", "SIZE"),
    "--capability": ("gpus.capability", "X.Y[..X.Y]"),
    "--cuda": ("gpus.cuda", "X.Y"),
    "--cpus": ("cpus", "N"),
    "--memory": ("memory", "SIZE"),
    "--disk": ("disk", "SIZE"),
    "--time": ("time", "TIME"),
    "--grace": ("grace", "TIME"),
    "--signal": ("signal", "NAME"),
    "--python": ("python", "FILE"),
    "--image": ("image", "IMAGE"),
    "--runtime": ("runtime", "NAME"),
    "--workdir": ("workdir", "FOLDER"),
    "--array": ("array", "N"),
    "--max-parallel": ("max_parallel", "N"),
    "--pack": ("pack", "N|auto"),
    "--retries": ("retries", "N"),
    "--resume": ("resume", "N"),
    "--nodes": ("nodes", "N"),
}


def _split(texts: list[str]) -> list[str]:
    return [part for text in texts for part in text.split(",")]


def _grouped(
    flag: str, example: str, split: Callable[[str], list[str]] = lambda text: [text]
) -> Callable[[list[str]], object]:
    """A reader of NAME=VALUE texts that lists each name's values, as `split` finds them."""

    def read(texts: list[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name, value in (named_value(text, flag, example) for text in texts):
            groups.setdefault(name, []).extend(Value(value, flag).parsed(split))
        return groups

    return read


# Each flag's key and metavar, and what makes the key's value from all that were given.
_REPEATED: dict[str, tuple[str, str, Callable[[list[str]], object]]] = {
    "--input": ("inputs", "PATH", list),
    "--data": ("data", "PATH", list),
    "--output": ("outputs", "PATH", list),
    "--discard": ("discard", "PATH", list),
    "--mount": ("mounts", "MOUNT", list),
    "--env": (
        "env",
        "NAME=VALUE",
        lambda texts: dict(named_value(t, "--env", "MODE=fast") for t in texts),
    ),
    "--pass-env": ("pass_env", "NAME", _split),
    "--sweep": ("sweep", "NAME=A,B,...", _grouped("--sweep", "lr=0.1,0.01", split_values)),
    "--after": ("after", "ID", _split),
    "--port": ("ports", "PORT", _split),
    "--host": ("hosts", "HOST", _split),
    "--native": (
        "native",
        "SCHEDULER=OPTION",
        _grouped("--native", "SCHEDULER=--account=lab"),
    ),
}
_HELP = {
    "gpus": "GPUs per task (default: 1), such as 2 or A100:2",
    "command": "Shell text to run",
    "sweep": "A task per combination, as in lr=0.1,0.01 or 'seed=range(5)'",
}


def add_job_flags(parser: argparse.ArgumentParser, *, from_job: bool = False) -> None:
    """Add what describes a job: a file or a job's id, a flag for each key, and a command."""
    parser.usage = f"%(prog)s {'ID' if from_job else '[FILE]'} [options] [-- COMMAND...]"
    parser.set_defaults(takes_command=True, file=None)
    if from_job:
        add_job(parser, ignores_simulate=False)
    else:
        parser.add_argument(
            "file", nargs="?", metavar="FILE", help="A job file of any supported format"
        )
    parser.add_argument(
        "--args",
        nargs=argparse.REMAINDER,
        help="Pass the rest of the line to the file's own script, as its arguments",
    )
    _add_keys(parser, "the job (each flag overrides its key)", (*KEYS, "gpus"))


def add_resource_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a retry. The others are taken too, so that it can say what to do instead."""
    parser.usage = "%(prog)s ID [options]"
    parser.set_defaults(takes_command=True, file=None, args=None)
    _add_keys(parser, "other resources", (*RETRY_KEYS, "gpus"))


def _add_keys(parser: argparse.ArgumentParser, title: str, shown: Collection[str]) -> None:
    def help(key: str, more: str = "") -> str:
        return (_HELP.get(key) or KEYS[key].help) + more if key in shown else argparse.SUPPRESS

    group = parser.add_argument_group(title)
    for flag, (key, metavar) in _SINGLE.items():
        names = ("-c", flag) if key == "command" else (flag,)
        group.add_argument(*names, dest=key, metavar=metavar, help=help(key))
    group.add_argument(
        "--share", dest="gpus.share", action="store_const", const="true", help=help("gpus.share")
    )
    for flag, (key, metavar, _) in _REPEATED.items():
        group.add_argument(
            flag, dest=key, metavar=metavar, action="append", help=help(key, "; repeatable")
        )


def add_submit_flags(parser: argparse.ArgumentParser, *, from_job: bool = False) -> None:
    add_job_flags(parser, from_job=from_job)
    add_target(parser)
    add_json(parser)
    parser.add_argument("--dry-run", action="store_true", help="Print the request and send nothing")
    parser.add_argument(
        "--force",
        action="store_true",
        help="Submit to a cluster even if no host can meet the request now",
    )


def job_keys(arguments: argparse.Namespace) -> dict[str, Value]:
    """The keys that the flags set. Each value knows its flag, which an error then names."""
    given = vars(arguments)
    keys = {
        key: Value(given[key], flag) for flag, (key, _) in _SINGLE.items() if given[key] is not None
    }
    if given["gpus.share"]:
        keys["gpus.share"] = Value("true", "--share")
    for flag, (key, _, read) in _REPEATED.items():
        if given[key]:
            keys[key] = Value.of(read(given[key]), flag)
    if arguments.args is not None:
        # A -- among them is the script's, unless it comes first.
        dashes = ["--"] if arguments.args and arguments.trailing is not None else []
        words = [*arguments.args, *dashes, *(arguments.trailing or ())]
        keys["args"] = Value.of(words, "--args")
    elif arguments.trailing:
        if "command" in keys:
            raise BadInput("give the command either with --command or after --, not both")
        keys["command"] = Value.of(arguments.trailing, "the command")
    if arguments.file not in (None, "-") and not os.path.exists(arguments.file):
        advice = f"To run a program, put it after --, as in: -- {arguments.file}"
        raise BadInput("there is no such job file", where=arguments.file, fix=advice)
    return keys
