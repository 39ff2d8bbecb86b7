"""Make a run's overrides its task's values, which `status` and `results` show."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from gpulane.job.keys import is_settable
from gpulane.job.model import SWEEP_NAME, variable_of

_LONGEST_VALUE = 1000


def rows_of(runs: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """A row for each run's overrides. All rows have the same names, which may be none."""
    given = [dict(map(_pair, overrides)) for overrides in runs]
    names: dict[str, str] = {}
    variables = {"task", "_", *os.environ}
    for key in dict.fromkeys(key for row in given for key in row):
        name = key if re.fullmatch(SWEEP_NAME, key) else re.sub(r"\W", "_", key, flags=re.ASCII)
        # A task gets each value as a variable too, and `LANG=de` must not set its locale.
        while not _is_free(name, variables):
            name = f"cfg.{name}"
        variables.add(variable_of(name))
        names[key] = name
    return [{name: row.get(key, "") for key, name in names.items()} for row in given]


def _pair(override: str) -> tuple[str, str]:
    """The key and value. That of a deletion is `~`."""
    key, _, value = override.partition("=")
    value = "~" if key.startswith("~") else value[:_LONGEST_VALUE]
    return key.strip().lstrip("+~") or "_", value.encode(errors="replace").decode()


def _is_free(name: str, taken: set[str]) -> bool:
    variable = variable_of(name)
    is_the_system_s = variable.isupper() and len(variable) > 1
    is_valid = bool(re.fullmatch(SWEEP_NAME, name)) and is_settable(variable)
    return is_valid and not is_the_system_s and variable not in taken
