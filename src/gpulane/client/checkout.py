"""Record the git commit and the uncommitted changes that a job came from.

The record stays in the job's folder on this machine, as git.ROUND.json and git.ROUND.diff. Only
git's plumbing is run: `git diff` would refresh the index, and obey settings that spoil a patch.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulane.store.folder import JobFolder

_PATIENCE_S = 3
_HEAD_START_S = 0.25
_LARGEST_FILE = 8 << 20
_LARGEST_DIFF = 16 << 20
_NAMES_KEPT = 200
_STORING_FILTERS = ("lfs", "annex")  # these would put each changed file in the repository
_SETTINGS = (
    *("core.fsmonitor=", "core.quotePath=false", "protocol.allow=never"),
    *(f"filter.{name}.{key}=" for name in _STORING_FILTERS for key in ("clean", "process")),
    *(f"filter.{name}.required=false" for name in _STORING_FILTERS),
)
_COMPARED = ("--", ".", *(f":(exclude,attr:filter={name})" for name in _STORING_FILTERS))


class Checkout(Struct, frozen=True, kw_only=True):
    """The state of a job's repository when it was submitted."""

    root: str  # the repository's top folder
    commit: str | None = None  # None before the first
    branch: str | None = None  # None where HEAD is detached
    submodules: dict[str, str] = {}  # the commit of each, by its path
    changed: tuple[str, ...] = ()  # the files in the diff
    left_out: tuple[str, ...] = ()  # files that may have changed, and are too large for the diff
    untracked: tuple[str, ...] = ()
    problem: str | None = None  # why the record is not whole
    round: int = 1  # the submission: 2 is the first retry
    retries: tuple[Checkout, ...] = ()  # those of a job in place that found other code

    @property
    def summary(self) -> str:
        """The record in a line."""
        if not self.commit and self.problem:
            return f"not known: {self.problem}"
        branch = f"on {self.branch}" if self.branch else "(detached)"
        changes = ", perhaps with changes to large files" if self.left_out else ""
        return (
            f"{self.commit[:12] if self.commit else 'none yet'} {branch}"
            + (", with uncommitted changes" if self.changed else changes)
            + (f" ({self.problem})" if self.problem else "")
        )


def saved_checkout(folder: JobFolder, rounds: int) -> Checkout | None:
    """The record of a job that has had so many rounds. None if it came from no repository."""
    found = []
    for number in range(1, rounds + 1):
        with suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(folder.read(f"git.{number}.json"), type=Checkout))
    return replace(found[0], retries=tuple(found[1:])) if found else None


def saved_diff(folder: JobFolder, checkout: Checkout) -> bytes:
    return folder.read(f"git.{checkout.round}.diff") if checkout.changed else b""


class Recorder:
    """Asks git about a folder in the background. Outside a repository it starts nothing."""

    def __init__(self, folder: str | None) -> None:
        self._deadline = time.monotonic() + _PATIENCE_S
        self._diff = b""
        self._thread = None
        if folder and (top := _top_above(folder)):
            self._checkout = Checkout(root=_text(top))
            thread = threading.Thread(target=self._record, args=[folder], daemon=True)
            with suppress(RuntimeError):  # at the account's limit, or as Python exits
                thread.start()
                self._thread = thread

    def settle(self) -> None:
        """Give git a moment to finish, before the job can start and change the files."""
        if self._thread:
            self._thread.join(_HEAD_START_S)

    def save(self, folder: JobFolder, round: int = 1) -> None:
        """Keep the record with the job, unless that of its last round says the same."""
        if not self._thread:
            return
        self._thread.join(max(0, self._deadline - time.monotonic()) + 0.5)
        checkout, diff = replace(self._checkout, round=round), self._diff
        if self._thread.is_alive():
            checkout = replace(checkout, problem=f"git took over {_PATIENCE_S} s")
        with suppress(OSError):  # the job runs all the same
            if first := saved_checkout(folder, round - 1):
                last = (first, *first.retries)[-1]
                if (last.commit, last.submodules, saved_diff(folder, last)) == (
                    (checkout.commit, checkout.submodules, diff)
                ):
                    return
            if diff:
                folder.write(f"git.{round}.diff", diff)
            folder.write(f"git.{round}.json", msgspec.json.encode(checkout))

    def _note(self, **fields: object) -> None:
        self._checkout = replace(self._checkout, **fields)

    def _record(self, folder: str) -> None:
        """Fill the record in, the most telling parts first."""
        try:
            # With no commit yet, this prints the top alone.
            said = self._git(folder, "rev-parse", "--show-toplevel", "-q", "--verify", "HEAD")
            top, _, commit = said.partition("\n") if said.count("\n") > 1 else (said[:-1], "", "")
            branch = self._git(top, "symbolic-ref", "-q", "HEAD").strip()
            self._note(
                root=_text(top),
                commit=commit.strip() or None,
                branch=_text(branch.removeprefix("refs/heads/")) or None,
            )
            base = commit or self._git(top, "hash-object", "-t", "tree", "--stdin")
            self._keep(list(self._patches(top, "", base.strip())))
            others = ("--others", "--exclude-standard", "--directory", "--no-empty-directory")
            names = self._git(top, "ls-files", "-z", *others, "--exclude=gpulane-out/")
            self._note(untracked=_some(names.split("\0")[:-1]))
        except _GitFailed as failure:
            self._note(problem=_text(str(failure)))

    def _patches(self, top: str, prefix: str, base: str) -> Iterator[tuple[str, bytes | None]]:
        """Each changed file with its patch, or with None if it is too large. Submodules' too."""
        folder = os.path.join(top, prefix)
        compare = ("diff-index", "--ignore-submodules=all", "--no-renames", base)
        names = self._git(folder, *compare, "--name-only", "-z", *_COMPARED)
        large = [name for name in names.split("\0")[:-1] if _size(folder + name) > _LARGEST_FILE]
        yield from ((prefix + name, None) for name in large)
        if names:
            patch = self._git(
                folder,
                *(*compare, "-p", "--binary", "--no-color", "--no-ext-diff", "--no-textconv"),
                *(f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}", *_COMPARED),
                *(f":(exclude,literal){name}" for name in large),
            )
            for part in f"\n{patch}".removesuffix("\n").split("\ndiff --git ")[1:]:
                both = part.partition("\n")[0]  # a/NAME b/NAME, each in quotes if it is odd
                name = both[: len(both) // 2].strip('"')[2:]
                yield name, os.fsencode(f"diff --git {part}\n")
        if os.path.exists(f"{folder}.gitmodules"):
            for entry in self._git(folder, "ls-files", "-z", "--stage").split("\0"):
                path = prefix + entry.partition("\t")[2]
                if entry.startswith("160000") and os.path.exists(f"{top}/{path}/.git"):
                    own = self._git(f"{top}/{path}", "rev-parse", "HEAD").strip()
                    self._note(submodules=self._checkout.submodules | {_text(path): own})
                    yield from self._patches(top, f"{path}/", own)

    def _keep(self, patches: list[tuple[str, bytes | None]]) -> None:
        """Make the diff of as many of these as fit, the smallest first."""
        sizes: dict[str, int] = {}
        for name, patch in patches:  # a file that became a link has two
            sizes[name] = sizes.get(name, 0) + (len(patch) if patch else _LARGEST_DIFF + 1)
        room, kept = _LARGEST_DIFF, set()
        for name in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[name]) >= 0:
                kept.add(name)
        self._diff = b"".join(patch for name, patch in patches if patch and name in kept)
        self._note(changed=_some(sorted(kept)), left_out=_some(sorted(sizes.keys() - kept)))

    def _git(self, folder: str, *arguments: str) -> str:
        """What git prints. A quiet no, such as for a detached HEAD, is no failure."""
        from gpulane.transport.process import converse

        # A git hook's variables name its own repository, and others change how paths are read.
        environment = {
            name: value
            for name, value in os.environb.items()
            if not name.startswith(b"GIT_") or name.startswith((b"GIT_CONFIG", b"GIT_EXEC_PATH"))
        }
        environment |= {b"GIT_OPTIONAL_LOCKS": b"0", b"GIT_DISCOVERY_ACROSS_FILESYSTEM": b"1"}
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        output = bytearray()

        def take(data: bytes) -> None:
            output.extend(data)
            if time.monotonic() > self._deadline:
                raise TimeoutError

        try:
            argv = ["git", "-C", folder, *settings, *arguments]
            left_s = max(0, self._deadline - time.monotonic())
            code, errors = converse(argv, (), take, left_s, environment)
        except TimeoutError:
            raise _GitFailed(f"git took over {_PATIENCE_S} s") from None
        except OSError as error:
            raise _GitFailed(f"git can't be run: {error.strerror}") from None
        if code and not (code == 1 and "-q" in arguments):
            lines = os.fsdecode(errors).splitlines()
            fatal = [line.removeprefix("fatal: ") for line in lines if line.startswith("fatal: ")]
            raise _GitFailed(f"git failed: {fatal[0][:200] if fatal else f'exit code {code}'}")
        return os.fsdecode(bytes(output))


class _GitFailed(Exception):
    """Git gave no answer. The text says why."""


def _top_above(folder: str) -> str | None:
    """The nearest folder with a .git, from this one upwards."""
    folder = os.path.realpath(folder)
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _size(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


def _text(name: str) -> str:
    """A name as JSON can hold it."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _some(names: list[str]) -> tuple[str, ...]:
    """The first names, and a count of the others."""
    more = [f"(and {len(names) - _NAMES_KEPT:,} more)"] if names[_NAMES_KEPT:] else []
    return (*map(_text, names[:_NAMES_KEPT]), *more)
