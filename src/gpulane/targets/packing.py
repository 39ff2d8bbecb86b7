"""Settles `pack: auto` for one round: how many allocations share its tasks, and in which way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.gpu.card import Host
from gpulane.gpu.match import fitting
from gpulane.job.model import Job
from gpulane.targets.capacity import able_hosts

_MOST_AT_ONCE = 16  # unless the job has `max_parallel`
_AT_ONCE_UNSEEN = 4  # where the site doesn't show its hosts
_USUAL_ALLOCATION_S = 4 * 3600  # longer ones wait longer, and many sites allow no more

Hosts = Callable[[], Sequence[Host]]


def with_workers(job: Job, tasks: int, hosts: Hosts) -> Job:
    """The job with workers that claim its tasks. Its `pack` says how many each has time for."""
    if tasks == 1:
        return replace(job, pack=1, workers=0, dealt=0)
    workers = _at_once(job, tasks, hosts)
    return replace(job, pack=max(2, _share(job, tasks, workers)), workers=workers, dealt=0)


def spread_evenly(job: Job, tasks: int, hosts: Hosts) -> Job:
    """The job with its tasks dealt to the allocations beforehand."""
    share = _share(job, tasks, _at_once(job, tasks, hosts))
    units = -(-tasks // share)
    share = -(-tasks // units)
    return replace(job, pack=share, workers=0, dealt=share if share > 1 else 0)


def _share(job: Job, tasks: int, at_once: int) -> int:
    """The tasks of one allocation: an equal part, but no more than fill the usual time."""
    share = -(-tasks // at_once)
    return min(share, max(1, _USUAL_ALLOCATION_S // job.time_s)) if job.time_s else share


def _at_once(job: Job, tasks: int, hosts: Hosts) -> int:
    """How many allocations to have at a time: by default, as many as the hosts have room for."""
    if job.max_parallel or tasks == 1:
        return min(job.max_parallel or 1, tasks)
    try:
        able = able_hosts(job, hosts())
    except Refused:
        able = []
    room = sum(_room(job, host) for host in able) // job.nodes
    return min(room or _AT_ONCE_UNSEEN, _MOST_AT_ONCE, tasks)


def _room(job: Job, host: Host) -> int:
    if job.gpus.count:
        return len(fitting(job.gpus, host)) // job.gpus.count
    return (host.cpus or 0) // (job.cpus or 1)
