"""Keep users' text intact in the command with which Snakemake starts itself for one job."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins import utils

import gpulane

_TESTED = "snakemake==9.27.2 snakemake-interface-executor-plugins==9.4.0"
_AWKWARD = "it's $(a) {{b}}"


def shell_word(text: str) -> str:
    """The text as one word for the shell, in which gpulane finds no `{{name}}`."""
    return re.sub(r"\{(?=\{)", "{''", shlex.quote(text))


@contextmanager
def shell_quoting() -> Iterator[None]:
    """Have Snakemake quote its arguments with `shell_word`.

    By itself it uses `repr`, so a shell would run the `$(...)` in a wildcard that has an
    apostrophe. It has no hook for this, and its result can't be taken apart again.
    """
    usual = getattr(utils, "format_cli_value", None)
    if usual is None:
        raise _too_new()

    def formatted(value: object, quote: bool = False, base64_encode: bool = False) -> Any:
        if not base64_encode and (isinstance(value, Path) or (quote and isinstance(value, str))):
            return shell_word(str(value))
        return usual(value, quote=quote, base64_encode=base64_encode)

    utils.format_cli_value = formatted
    try:
        if not _quotes_well():
            raise _too_new()
        yield
    finally:
        utils.format_cli_value = usual


def _quotes_well() -> bool:
    try:
        return bool(utils.format_cli_arg("-x", [_AWKWARD]) == f"-x {shell_word(_AWKWARD)}")
    except (AttributeError, TypeError):
        return False


def _too_new() -> gpulane.Refused:
    return gpulane.Refused(
        "this Snakemake writes its jobs' commands in a way that gpulane doesn't know",
        fix=f"Update gpulane, or pip install {_TESTED}",
    )


def members(job: Any) -> list[Any]:
    """The jobs of a group, or the job itself."""
    return list(job.jobs) if job.is_group() else [job]


def with_exact_targets(arguments: str, job: Any) -> str:
    """The job's arguments, naming it by its files if `--target-jobs` would garble a wildcard.

    Snakemake splits that option at commas, and strips quotes from the ends of each value.
    """
    values = [str(value) for each in members(job) for value in each.wildcards_dict.values()]
    if not any("," in value or value != value.strip("'\"") for value in values):
        return arguments
    by_wildcards = utils.encode_target_jobs_cli_args(job.get_target_spec())
    files = [str(file) for each in members(job) for file in each.products()]
    option = utils.format_cli_arg("--target-jobs", by_wildcards)
    if option not in arguments:
        raise _too_new()
    return arguments.replace(option, " ".join(map(shell_word, files)), 1)
