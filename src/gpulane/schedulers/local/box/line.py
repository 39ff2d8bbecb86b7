"""Call the agent on a box, and install it there when it is missing or broken."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from shlex import quote
from typing import Any

import msgspec

from gpulane.errors import Unreachable
from gpulane.launch.shell import path_word, text_beside
from gpulane.schedulers.local.box import release
from gpulane.schedulers.local.box.messages import REFUSALS, AgentAnswer, encoded
from gpulane.targets.capacity import OverCapacity
from gpulane.transport.shell import Reply, ShellSession, Transport

# Tasks inherit the agent's environment, and a login shell has what the user has set up there.
_LOGIN = ShellSession(logs_in=True)
_AGENT = '"$release/bin/python" -I -m gpulane.schedulers.local.box.agent "$root"'
_OLDEST = (3, 10)
_INSTALL_PATIENCE_S = 600
_UNFIT = 3  # as in installer.py


class NotInstalled(Unreachable):
    """The box answers, but gpulane can't be made to run there."""


class AgentLine:
    """The agent of this release in `root`, a folder on the box that may start with ~."""

    def __init__(self, transport: Transport, root: str, notify: Callable[[str], None]) -> None:
        self._transport, self._root, self._notify = transport, root, notify

    def call(self, method: str, kind: Any, *arguments: object, installs: bool = True) -> Any:
        """Call a method of `Agent`, and read its result as this type.

        Without `installs`, a release that is missing is installed for this one call.
        """
        reply = self._try(method, arguments)
        if reply.code and not installs:
            with self._passing() as line:
                return line.call(method, kind, *arguments)
        if reply.code:
            self._install(stamp=reply.text.partition("\n")[0])
            reply = self._try(method, arguments)
        if reply.code:
            last_words = reply.errors.strip().rpartition("\n")[2]
            raise NotInstalled(f"gpulane fails on {self._transport.place}: {last_words}")
        answer = msgspec.json.decode(reply.output.partition(b"\n")[2], type=AgentAnswer)
        for notice in answer.notices:
            self._notify(notice)
        if answer.error:
            name, message, where, fix = answer.error
            if name in REFUSALS:
                refusal = REFUSALS[name](message, where=where, fix=fix)
                if isinstance(refusal, OverCapacity):
                    refusal.by_key = answer.by_key
                raise refusal
            raise Unreachable(f"on {self._transport.place}, {message}", where=where, fix=fix)
        return msgspec.json.decode(answer.result, type=kind)

    def on_terminal(self, method: str, file: str) -> int:
        """Call a method on the user's terminal, with the arguments in this file there."""
        script = f"{self._places}; exec {_AGENT} {method} {quote(file)}"
        return self._transport.on_terminal(script, _LOGIN)

    def store_version(self) -> str:
        """Text that changes with each write to the box's store: SQLite's own counter."""
        store = path_word(f"{self._root}/state/jobs.db")
        return self._transport.run(f"od -An -tx1 -j24 -N4 {store}").text

    @property
    def _places(self) -> str:
        """Sets $root and $release. Hosts that share a home folder may differ in their Python."""
        name = release.release_name()
        return f'root={path_word(self._root)}; release="$root/releases/{name}@$(uname -n)"'

    def _try(self, method: str, arguments: tuple[object, ...]) -> Reply:
        """Run the agent. The first line of the output is the stamp of the install that ran."""
        script = (
            f'{self._places}; stamp=; read -r stamp 2>/dev/null <"$release/stamp"; echo "$stamp"\n'
            f"exec {_AGENT} {method}"
        )
        return self._transport.run(script, feed=[encoded(arguments)], session=_LOGIN)

    @contextmanager
    def _passing(self) -> Iterator[AgentLine]:
        """A line to a root that lasts as long as the block."""
        folder = f"~/.gpulane-{os.urandom(6).hex()}"
        try:
            yield AgentLine(self._transport, f"{folder}/box", lambda notice: None)
        finally:
            with suppress(Unreachable):
                self._transport.run(f"rm -rf {path_word(folder)}")

    def _install(self, stamp: str) -> None:
        """Install this release, unless another client has since the one with this stamp ran."""
        place, installer = self._transport.place, quote(text_beside(__file__, "installer.py"))
        python, failures = self._python(installer), list[str]()
        self._notify(f"installing gpulane {release.release_name()} in {place}:{self._root}")
        script = (
            f"{self._places}\n{quote(python.program)} -I -c {installer} "
            f'"$root" "$release" {quote(stamp)} {quote(release.MSGSPEC)}'
        )
        for archive in release.archives(python, failures):
            reply = self._transport.run(
                script, feed=[archive], patience_s=_INSTALL_PATIENCE_S, session=_LOGIN
            )
            if not reply.code:
                return
            if reply.code != _UNFIT:
                raise NotInstalled(
                    f"gpulane can't be installed on {place}: {reply.complaint}",
                    fix="Check your quota there, or give the target another 'spool' folder.",
                )
            failures.append(f"on {place}, {reply.complaint}")
        raise NotInstalled(
            f"gpulane can't be installed on {place}, for want of msgspec for Python "
            f"{python.version} on {python.machine}: {'; '.join(failures)}",
            fix="Let pip or uv on either machine reach an index, or name a folder with that wheel "
            "in PIP_FIND_LINKS.",
        )

    def _python(self, installer: str) -> release.BoxPython:
        """The first Python there that will do. The client's own version needs no download."""
        minors = dict.fromkeys(
            [f".{sys.version_info[1]}", "", *(f".{n}" for n in range(20, 9, -1))]
        )
        is_new = f"import sys; sys.exit(sys.version_info < {_OLDEST})"
        script = f"""
            [ "$(uname -s)" = Linux ] || {{ echo "it runs $(uname -s)" >&2; exit 1; }}
            for python in {" ".join(f"python3{minor}" for minor in minors)} python; do
                command -v "$python" >/dev/null || continue
                if ! "$python" -c {quote(is_new)} 2>/dev/null; then
                    echo "$python is $("$python" -V 2>&1 | head -n 1)" >&2
                elif said=$("$python" -I -c {installer} 2>&1); then
                    printf '%s\\n' "$said" | tail -n 1
                    exit
                else
                    echo "$python says $(printf '%s\\n' "$said" | tail -n 1)" >&2
                fi
            done
            exit 1"""
        reply = self._transport.run(script, session=_LOGIN)
        if reply.code:
            raise NotInstalled(
                f"{self._transport.place} needs Linux and Python {_OLDEST[0]}.{_OLDEST[1]} or "
                f"later, but {reply.complaint if reply.errors else 'no Python is on its PATH'}",
                fix="Install one there. The target's 'setup' can put it on PATH.",
            )
        return msgspec.json.decode(reply.output, type=release.BoxPython)
