"""Choose the hosts to test, and follow their state while the jobs run."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpulane.checks.verify.subject import UNKNOWN, Subject
from gpulane.client.api import Client
from gpulane.client.reports import TargetInfo
from gpulane.cluster.hosts import short_name
from gpulane.diagnosis.contract import SchedulerChecks
from gpulane.diagnosis.findings import advice_on, failed
from gpulane.diagnosis.report import Check
from gpulane.errors import BadInput, Refused, Unreachable, did_you_mean
from gpulane.gpu.card import Host
from gpulane.schedulers.registry import target_spec
from gpulane.targets.capacity import with_state

_LISTING_AGE_S = 5


def subjects_of(
    client: Client, target: TargetInfo, scheduler: SchedulerChecks, wanted: Sequence[str]
) -> tuple[list[Subject], list[Check]]:
    """The hosts to test, and the failures that show before any job runs."""
    try:
        listed = client.gpus(target.name)
    except Refused as refusal:
        client.notify(f"warning: {refusal.message}, so only a sample is tested")
        return _unlisted(target, wanted), []
    except Unreachable as error:
        if not scheduler.is_embedded or "ssh" in target.options:
            raise
        broken = failed("driver", error.message, advice_on(error.message, "Run 'gpulane doctor'."))
        return [], [replace(broken, host=os.uname().nodename)]
    is_grid = scheduler.site_setting is not None
    no_gpu = failed("advertised", "No GPU is advertised", scheduler.to_advertise)
    subjects, checks = [], []
    for host in _chosen(listed, wanted) if wanted else listed:
        if host.uncounted:
            subjects.append(_uncounted(host))
        elif host.gpus or is_grid:
            whole = scheduler.share_setting is not None
            subjects.append(Subject(advertised=host, is_site=is_grid, gives_whole_cards=whole))
        elif wanted:
            checks.append(replace(no_gpu, host=host.host))
    if not (subjects or checks):
        checks.append(no_gpu)
    return subjects, checks


def _uncounted(host: Host) -> Subject:
    """A host whose GPUs jobs must find. While it is out of service, one unknown card stands in."""
    if host.trouble:
        host = replace(host, gpus=(with_state(UNKNOWN, None, host.trouble, drained=host.drained),))
    return Subject(advertised=host, is_site=True, is_named_host=True)


def _unlisted(target: TargetInfo, wanted: Sequence[str]) -> list[Subject]:
    """What to sample where the site hides its hosts: each that is named, or else the site."""
    if patterns := [name for name in wanted if {*name} & {*"*?["}]:
        message = f"'{patterns[0]}' can't be matched, as the target hides its hosts"
        raise BadInput(message, where="--host", fix="Give each host's name.")
    hides_shares = target_spec(target.scheduler).load().gives_shares
    return [
        Subject(
            advertised=Host(host=name, gpus=()),
            is_site=True,
            is_named_host=bool(wanted),
            hides_shares=hides_shares,
        )
        for name in dict.fromkeys(wanted or [target.name])
    ]


def _chosen(listed: list[Host], wanted: Sequence[str]) -> list[Host]:
    """The hosts that match any of the patterns. Raises BadInput for one that matches none."""

    def is_named(host: Host, pattern: str) -> bool:
        name = host.host or ""
        return fnmatchcase(name, pattern) or fnmatchcase(short_name(name), pattern.lower())

    for pattern in wanted:
        if not any(is_named(host, pattern) for host in listed):
            advice = did_you_mean(pattern, [host.host for host in listed if host.host])
            raise BadInput(f"the target has no host '{pattern}'", where="--host", fix=advice)
    return [host for host in listed if any(is_named(host, pattern) for pattern in wanted)]


class Listing:
    """The hosts as they are now, from one query for all that wait for a busy card."""

    def __init__(self, client: Client, target: str) -> None:
        self._client, self._target = client, target
        self._hosts: dict[str | None, Host] = {}
        self._taken = -float("inf")

    def of(self, subject: Subject) -> Host:
        """The host, as listed since its last job ended: that job may have held its cards."""
        if self._taken < max(time.monotonic() - _LISTING_AGE_S, subject.last_job_ended):
            with suppress(Unreachable, Refused):
                listed = self._client.gpus(self._target, holders=False)
                self._hosts = {host.host: host for host in listed}
            self._taken = time.monotonic()
        return self._hosts.get(subject.name, subject.now)

    def name_holders(self, subjects: Sequence[Subject]) -> None:
        """For the report, learn which jobs have the cards that were awaited and are still busy."""
        awaited = {one.name: one for one in subjects if one.latest and "busy" in _states(one.now)}
        with suppress(Unreachable, Refused):
            for host in self._client.gpus(self._target) if awaited else ():
                subject = awaited.get(host.host or "")
                if subject and _states(host) == _states(subject.now):
                    subject.latest = host


def _states(host: Host) -> list[str | None]:
    return [gpu.state for gpu in host.gpus]
