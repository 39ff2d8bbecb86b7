"""Keep advance reservations off a drained host, as quota sets don't apply to them.

Each drain has a project of its quota set's name, which the host requires and no job has. A list of
users can't serve: with a reservation on the host, setting one crashes the qmaster of 8.1.9.
"""

from __future__ import annotations

import re
from shlex import join, quote

NAMES = "qconf -sprjl 2>/dev/null || :"  # it fails if there are none
_OWN = re.compile(r"gpulane_(drain|command|health)_")


def is_ours(name: str) -> bool:
    return bool(_OWN.match(name))


def closing_script(name: str, host: str) -> str:
    """A script that makes the project, and has the host require it."""
    text = f"name {name}\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n"
    return (
        f"""draft=$(mktemp); trap 'rm -f "$draft"' EXIT; printf %s {quote(text)} >"$draft"\n"""
        f'qconf -sprj {quote(name)} >/dev/null 2>&1 || qconf -Aprj "$draft"\n'
        + join(["qconf", "-aattr", "exechost", "projects", name, host])
    )


def opening_script(name: str, host: str) -> str:
    """A script that undoes `closing_script`, as far as that has run."""
    free = join(["qconf", "-dattr", "exechost", "projects", name, host])
    return (
        f"! qconf -sprj {quote(name)} >/dev/null 2>&1 || {{ {free}; qconf -dprj {quote(name)}; }}"
    )
