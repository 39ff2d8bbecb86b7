"""Find the quota sets that keep all jobs off a host, which is how gpulane drains one."""

from __future__ import annotations

import re

from gpulane.cluster.hosts import short_name
from gpulane.schedulers.gridengine import marks

QUOTAS = "qconf -srqs 2>/dev/null || :"  # it fails if there are none
ROLLOUT_QUOTA = "gpulane_drain_"  # how the names of a roll-out's quota sets begin
OWN_NAME = re.compile(r"gpulane_(drain|command|health)_")  # of a drain's quota set or project
_CLOSING = re.compile(r"(?:name \S+ )?(?:users \{?\*\}? )?hosts \{?([^\s{}]+)\}? to slots=0")


def parse_quotas(output: str) -> dict[str, list[marks.Mark]]:
    """Read the output of QUOTAS: the drains, by the hosts' short names.

    Only a set's first rule surely holds, as each job falls under the first that matches.
    """
    found: dict[str, list[marks.Mark]] = {}
    for block in re.split(r"(?m)^\{$", re.sub(r"\\\n\s*", "", output)):
        fields = dict(reversed(re.findall(r"(?m)^ *(\w+) +(.*?) *$", block)))
        rule = _CLOSING.fullmatch(fields.get("limit", ""))
        if not rule or fields.get("enabled") != "TRUE" or "!" in rule[1]:
            continue
        name, said = fields["name"], fields.get("description", "NONE").strip('"')
        drains = marks.parse(said)
        if name.startswith(ROLLOUT_QUOTA):
            drains = [("rollout", None, said)]
        elif not drains:
            reason = f"the quota set {name} allows it no slots"
            drains = [("other", None, reason if said == "NONE" else f"{reason}: {said}")]
        for host in rule[1].split(","):
            found.setdefault(short_name(host), []).extend(drains)
    return found
