"""Run one command, and turn whatever goes wrong into a message and an exit code."""

from __future__ import annotations

import argparse
import io
import os
import sys

from gpulane.cli.arguments import load, parser_for
from gpulane.cli.catalog import COMMANDS
from gpulane.errors import BadInput, GpulaneError, did_you_mean

_OWN_FAILURE = 125
_PIPE_CLOSED = 141
_GIVE_THE_JOBS_CODE = ("run", "wait", "shell", "exec")
_FLAGS_WITH_VALUES = ("--on", "--simulate")


def run_command(words: list[str]) -> int:
    """Run the command that the words name, and give its exit code."""
    arguments = argparse.Namespace(debug=False, json=False, trailing=None, command_name=None)
    _mend_streams()
    try:
        name = parse_command(words, arguments)
        if arguments.debug:
            _log_to_standard_error()
        code: int = load(name).run(arguments) or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if arguments.debug:
            import traceback

            traceback.print_exc()
        explained = _explained(error)
        from gpulane.cli.output import say

        say(str(explained))
        gives_the_jobs_code = arguments.command_name in _GIVE_THE_JOBS_CODE
        return _OWN_FAILURE if gives_the_jobs_code else explained.exit_code


def _log_to_standard_error() -> None:
    """Print gpulane's debug log. Other libraries' logs stay off, since they may hold secrets."""
    import logging

    from gpulane.client.plain_text import printable

    class Printable(logging.Formatter):
        """Spells out control characters, so that a reply can't drive the terminal."""

        def format(self, record: logging.LogRecord) -> str:
            return printable(super().format(record), keep="\n\t")

    handler = logging.StreamHandler()
    handler.setFormatter(Printable("%(asctime)s.%(msecs)03d %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("gpulane")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


def _mend_streams() -> None:
    """Make standard output and error safe to print to.

    A caller may have closed them, or have a locale that can't spell a job's name.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    elif sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def parse_command(words: list[str], arguments: argparse.Namespace) -> str:
    """Fill `arguments`, and give the command's name."""
    name, words = _split_off_command(words)
    arguments.command_name = name
    _parse(name, words, arguments)
    return name


def _split_off_command(words: list[str]) -> tuple[str, list[str]]:
    """The command's name, and the other words. Options may stand before the command too."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        at += 2 if words[at] in _FLAGS_WITH_VALUES else 1
    if at >= len(words):
        raise BadInput("no command was given", fix="See 'gpulane --help'.")
    if words[at] not in COMMANDS:
        raise BadInput(f"unknown command '{words[at]}'", fix=did_you_mean(words[at], [*COMMANDS]))
    return words[at], [*words[:at], *words[at + 1 :]]


def _parse(name: str, words: list[str], arguments: argparse.Namespace) -> None:
    """Fill `arguments` from a command's words.

    A command that sets the default `takes_command` gets the words after -- as `trailing`. One that
    sets `takes_dashed_value` names a flag whose value may start with a dash.
    """
    parser = parser_for(name)
    advice = f"See 'gpulane {name} --help'."
    if parser.get_default("takes_command"):
        example = parser.get_default("example") or "-- python train.py"
        advice = f"Put the command after --, as in: gpulane {name} {example}"
        if "--" in words:
            at = words.index("--")
            words, arguments.trailing = words[:at], words[at + 1 :]
    if flag := parser.get_default("takes_dashed_value"):
        for at in reversed(range(len(words) - 1)):
            if words[at] == flag and not words[at + 1].startswith("--"):
                words = [*words[:at], f"{flag}={words[at + 1]}", *words[at + 2 :]]
    is_mixed = parser.get_default("mixes_words")  # flags may stand between its other words
    parse = parser.parse_known_intermixed_args if is_mixed else parser.parse_known_args
    _, strays = parse(words, arguments)
    if strays:
        parser.reject(strays, advice)


def _explained(error: Exception) -> GpulaneError:
    """Any error as one that can be shown without a traceback."""
    if isinstance(error, GpulaneError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return GpulaneError(error.strerror, where=error.filename and os.fsdecode(error.filename))
    problem = f"unexpected {type(error).__name__}: {error}"
    return GpulaneError(problem, fix="This is a fault in gpulane. --debug shows where.")
