"""The command line of testbed/run."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from testbed import pools
from testbed.bed import start
from testbed.errors import BedError

OWN_FAILURE = 125
SI_KERNEL = 0x80
RELAYED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def main(arguments: list[str]) -> int:
    options, command = _parse(arguments)
    for number in RELAYED:
        signal.signal(number, _abandon_start)
    folder = Path.cwd()
    # The folder may be hidden inside, as all of /tmp is, so what the command names is shown.
    named = [Path(word) for word in command if word.startswith("/")]
    try:
        with start(
            options.name, options.bare, options.fault, site=options.site, share=[folder], show=named
        ) as bed:
            # Away from a terminal the command gets its own group, to hear each signal once.
            apart = not _has_terminal()
            process = bed.popen(
                command, folder, stdin=None, stdout=None, stderr=None, start_new_session=apart
            )
            return _follow(process, os.killpg if apart else os.kill)
    except BedError as error:
        print(f"testbed: {error}", file=sys.stderr)
        return OWN_FAILURE


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="testbed/run",
        usage="%(prog)s NAME [--bare] [--fault FAULT] [--site PROFILE] -- COMMAND...",
        description="Start a real scheduler or runtime with stand-in GPUs, and run COMMAND there.",
    )
    parser.add_argument("name", metavar="NAME", choices=pools.names(), help="one of %(choices)s")
    parser.add_argument("--bare", action="store_true", help="leave out the GPU configuration")
    parser.add_argument("--fault", help="break one thing on purpose, such as dead-gpu")
    parser.add_argument("--site", metavar="PROFILE", help="follow the rules of a kind of site")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    command = arguments[split + 1 :]
    if not command:
        parser.error("give the command after --")
    return options, command


def _abandon_start(number: int, _frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _follow(process: subprocess.Popen[str], relay: Callable[[int, int], None]) -> int:
    """Wait for the command, passing signals on to it, and give its exit code as a shell would."""
    awaited = RELAYED | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while process.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends its keys' signals to the command too; a second would be a double press.
        typed = received.si_code == SI_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo in RELAYED and not typed:
            relay(process.pid, received.si_signo)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
