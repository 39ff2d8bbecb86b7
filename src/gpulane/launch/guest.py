"""Writes the scripts that run a guest: a command beside a running task. See sh/guest.sh."""

from __future__ import annotations

import os
from collections.abc import Sequence
from shlex import join, quote

from msgspec import Struct, field

from gpulane.launch.command import keeps_setup, setup_text
from gpulane.launch.shell import assign, function, part
from gpulane.launch.site import Run

_START_PATIENCE_S = 20  # for a running task's command to start
_STREAM_PATIENCE_S = 2  # its client tries again
# The relay needs only the task's network, so any Python of the node's will do, outside a container.
_RELAY_ON_NODE = """\
[ "/proc/$_gl_process/ns/net" -ef "/proc/$$/ns/net" ] || return 0
case $_gl_used in docker | podman) return 0 ;; esac
find_python $(for _gl_pid in $(_gl_marked "$_gl_tree"); do readlink "/proc/$_gl_pid/exe"; done |
    grep '/python[0-9.]*$') || return 0
_gl_relay() { carry_all "$_gl_guest_relay"; }
_gl_host _gl_relay"""


def _new_mark() -> int:
    return 10**18 + int.from_bytes(os.urandom(7), "big")


class Guest(Struct, frozen=True, kw_only=True):
    """One command beside one task. Each method gives a script for the job's folder on the node."""

    task: int
    node: int = 0
    terminal: str | None = None  # the value of TERM, if the command has a terminal
    mark: int = field(default_factory=_new_mark)  # of its processes, and of its words to the client

    def command(self, run: Run, words: str | Sequence[str]) -> str:
        """Runs words, or shell text, as the task's command was run. With none, it runs a shell."""
        shell = '"$(command -v bash || echo sh)"'
        if not run.job.image:
            shell = '"$(command -v "${SHELL:-bash}" || command -v bash || echo sh)"'
        is_text = isinstance(words, str) and words
        setup = part("setup_take.sh") if keeps_setup(run) else setup_text(run.job)
        if words and not is_text and not setup:
            return self._script(f"_gl_exec {join(words)}")
        # Where no launcher runs, no setup has.
        setup = f'[ -z "${{GPULANE_JOB-}}" ] || {{ {setup}:\n}} </dev/null >&2\n'
        text = f"{setup}{words}" if is_text else f"{setup}exec {join(words) or shell}"
        return self._script(f"_gl_exec_shell {quote(text)}")

    def relay(self, source: str) -> str:
        """Runs this Python on its streams, where the task's ports can be reached. See ports.sh."""
        text = quote(part("ports.sh") + 'carry_all "$1"')
        return self._script(
            f'_gl_exec sh -c {text} sh "$_gl_guest_relay"',
            before=part("ports.sh") + assign(guest_relay=source),
            first=_RELAY_ON_NODE,
            is_stream=True,
        )

    def connection(self, port: int) -> str:
        """Joins its streams to one of the task's ports."""
        text = quote(f"{part('ports.sh')}carry_one {port}")
        return self._script(f"_gl_exec sh -c {text}", is_stream=True)

    def stop(self, *, kills: bool) -> str:
        """Interrupts the processes of this guest, or kills them."""
        sending = "_gl_kill_guest" if kills else "_gl_interrupt_guest"
        sending += "; _gl_say start; _gl_say start >&2"
        return f"{part('attempt.sh')}{part('guest.sh')}{assign(guest_mark=self.mark)}\n{sending}"

    def _script(
        self, command: str, *, before: str = "", first: str = "", is_stream: bool = False
    ) -> str:
        """`first` runs before any container is entered. A stream's output has no closing mark."""
        settings = assign(
            guest_task=self.task,
            guest_node=self.node,
            guest_mark=self.mark,
            guest_terminal=self.terminal,
            guest_is_stream=is_stream,
            guest_patience=_STREAM_PATIENCE_S if is_stream else _START_PATIENCE_S,
        )
        lines = [
            part("attempt.sh"),
            part("guest.sh"),
            settings,
            before,
            function("_gl_guest_first", [first]),
            function("_gl_guest_command", [command]),
            "_gl_guest_main",
        ]
        return "\n".join(lines)


def network_script() -> str:
    """A script that prints what tells this host's network from others, where Linux says."""
    return part("ports.sh") + "network"
