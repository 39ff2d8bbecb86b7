"""Drain a host by a quota set of our own, which leaves `qmod -d` to the site's admins."""

from __future__ import annotations

import re
from shlex import quote

from msgspec import Struct

from gpulane.backoff import Backoff
from gpulane.cluster.hosts import short_name
from gpulane.schedulers.gridengine import marks
from gpulane.schedulers.gridengine.cluster import parse_xml, seconds
from gpulane.schedulers.gridengine.drains import ROLLOUT_QUOTA

READ_STATES = f"qstat -f -F {marks.DRAIN} -u '*' -s rs -xml"
REPORTS = Backoff(0.2, 5)  # how often to look for a host's next load report
_ROLLOUT = "gpulane cluster apply or revert is at work on this host"


class InstanceState(Struct, frozen=True):
    """How a queue is on one host."""

    name: str  # QUEUE@HOST
    letters: str  # as qstat shows them: u if the host is silent, d if an admin has disabled it
    jobs: tuple[str, ...]
    is_reserved: bool  # an advance reservation holds slots now
    reported: str  # what the health check's load sensor says of the host, if it has one


def parse_states(output: str) -> dict[str, list[InstanceState]]:
    """Read the output of READ_STATES, by host."""
    states: dict[str, list[InstanceState]] = {}
    for queue in parse_xml(output).iter("Queue-List"):
        name = queue.findtext("name", "")
        state = InstanceState(
            name,
            queue.findtext("state") or "",
            tuple(job.findtext("JB_job_number", "") for job in queue.iter("job_list")),
            bool(int(queue.findtext("slots_resv") or 0)),
            queue.findtext(f"resource[@name='{marks.DRAIN}']") or "",
        )
        states.setdefault(short_name(name.partition("@")[2]), []).append(state)
    return states


def quota_name(host: str, *more: str) -> str:
    return ROLLOUT_QUOTA + "_".join([short_name(host), *more]).replace(".", "_")


def quota(name: str, host: str, description: str = _ROLLOUT) -> str:
    """The quota set that lets no job start on a host."""
    return (
        f'name {name}\ndescription "{description}"\nenabled TRUE\nlimit.1 hosts {host} to slots=0\n'
    )


def reports_patience_s(configurations: str) -> int:
    """How long a change on a host may take to show in its load values."""
    times = re.findall(r"(?m)^load_report_time +(\S+)", configurations)
    return 4 * max((seconds(time) or 0 for time in times), default=40) + 60


def outdating_script(host: str) -> str:
    """A script that sets a host's attribute to what it is.

    That gives its queues a new version, so the qmaster drops the orders of a scheduling run that
    began before the quota set was there.
    """
    return (
        f"now=$(qconf -se {quote(host)} | sed -n 's/^load_scaling *//p')\n"
        f'qconf -rattr exechost load_scaling "$now" {quote(host)}'
    )
