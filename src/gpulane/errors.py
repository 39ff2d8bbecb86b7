"""Failures that gpulane explains: what is wrong, where, and what to do."""

from __future__ import annotations


class GpulaneError(Exception):
    """Base of every error that gpulane raises on purpose."""

    exit_code = 2

    def __init__(self, message: str, *, where: str | None = None, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.fix = fix

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where else ""
        advice = f"\n  {self.fix}" if self.fix else ""
        return f"{place}{self.message}{advice}"


class BadInput(GpulaneError):
    """A file, flag or argument can't be understood."""


class Refused(GpulaneError):
    """The target can't honour the job. Nothing was submitted."""


class Unreachable(GpulaneError):
    """The target did not answer. Nothing follows about its jobs."""

    exit_code = 3


class StoreError(GpulaneError):
    """The job store can't be used. It was left as it is."""


def require_extra(module: str, extra: str) -> None:
    """Refuse unless `module` is installed, with a command that installs the extra that has it.

    The command names the extra's own packages, so it works however gpulane was installed.
    """
    from importlib.util import find_spec

    if find_spec(module):
        return
    import shlex
    from importlib.metadata import requires

    needs = (need.partition(";") for need in requires("gpulane") or ())
    packages = [package for package, _, marker in needs if f"extra == '{extra}'" in marker]
    raise Refused(f"this needs the extra '{extra}': pip install {shlex.join(packages)}")


def did_you_mean(word: str, choices: list[str]) -> str:
    """Advice for a misspelt word: the nearest choice, or else all of them."""
    from difflib import get_close_matches

    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
