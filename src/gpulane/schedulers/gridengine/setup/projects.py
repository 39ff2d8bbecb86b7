"""Keep advance reservations off a drained host, as quota sets don't apply to them.

Each drain has a project of its quota set's name, which the host requires and nobody may use. The
host's own `user_lists` can't serve: with a reservation there, setting it crashes 8.1.9's qmaster.
"""

from __future__ import annotations

from shlex import join, quote

from gpulane.schedulers.gridengine.drains import OWN_NAME

NAMES = "qconf -sprjl 2>/dev/null || :"  # it fails if there are none
LEFT_OPEN = "it has projects of its own, so jobs of advance reservations can still start there"
# The project's access list has no members, or it would be a way round quotas on other projects.
_CREATE = """\
draft=$(mktemp); trap 'rm -f "$draft"' EXIT
printf 'name %s\\ntype ACL\\nfshare 0\\noticket 0\\nentries NONE\\n' "$name" >"$draft"
qconf -su "$name" >/dev/null 2>&1 || qconf -Au "$draft"
printf 'name %s\\noticket 0\\nfshare 0\\nacl %s\\nxacl NONE\\n' "$name" "$name" >"$draft"
qconf -Aprj "$draft"
"""


def is_ours(name: str) -> bool:
    return bool(OWN_NAME.match(name))


def left_open_warning(host: str, spelt: str) -> str:
    """What to tell the admin about a drain of a host with projects of its own."""
    return f"{host}: {LEFT_OPEN}. To stop them too, run: qmod -d '*@{spelt}'"


def closing_script(name: str, host: str) -> str:
    """A script that makes the project, and has the host require it.

    Any one of a host's projects admits a job. So where the site has given it some, the script only
    prints LEFT_OPEN.
    """
    listing = f"SGE_SINGLE_LINE=1 qconf -se {quote(host)} | sed -n 's/^projects *//p'"
    has_others = f"{listing} | tr -s ', ' '\\n\\n' | grep -Eqv '^(NONE$|$|{OWN_NAME.pattern})'"
    create = f'if ! qconf -sprj "$name" >/dev/null 2>&1; then\n{_CREATE}fi'
    require = f'qconf -aattr exechost projects "$name" {quote(host)}'
    steps = f"name={quote(name)}\n{create}\n{require}"
    return f"if {has_others}; then echo '{LEFT_OPEN}'; else\n{steps}\nfi"


def opening_script(name: str, host: str) -> str:
    """A script that undoes `closing_script`, as far as that has run."""
    free = join(["qconf", "-dattr", "exechost", "projects", name, host])
    return (
        f"name={quote(name)}\n"
        f'! qconf -sprj "$name" >/dev/null 2>&1 || {{ {free}; qconf -dprj "$name"; }}\n'
        '! qconf -su "$name" >/dev/null 2>&1 || qconf -dul "$name"'
    )
