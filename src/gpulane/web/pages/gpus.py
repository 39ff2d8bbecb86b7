"""The GPUs page: every target's hosts and cards."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from msgspec.structs import replace
from starlette.responses import Response

from gpulane.client.api import Client
from gpulane.client.reports import JobStatus
from gpulane.cluster.hosts import short_name
from gpulane.gpu.card import Gpu, Holder, Host
from gpulane.web.mentions import JobLinks
from gpulane.web.visit import Visit, route

_DETAILED_UP_TO = 64  # a target with more cards shows each as a small square
_MOST_READ = 200  # running jobs, and running tasks of each


def show(visit: Visit) -> Response:
    console = visit.console
    targets = console.targets()
    questions = [console.hosts(target.name) for target in targets]
    for target in targets:
        console.poll(target.name)
    panels = []
    machines: dict[Hashable, Host] = {}  # several targets may lead to one cluster
    for target, question in zip(targets, questions, strict=True):
        answer = question.answer()
        hosts = [host for host in answer.value or () if host.gpus]
        if not answer.is_current:
            hosts = [replace(host, gpus=tuple(map(_as_last_known, host.gpus))) for host in hosts]
        states = _states(hosts)
        machines |= {_identity(target.scheduler, host): host for host in hosts}
        # A cluster names its holders in its own terms, if at all.
        own = _jobs_by_host(visit.client, target.name) if target.scheduler != "local" else {}
        panels.append(
            {"target": target, "answer": answer, "hosts": hosts, "states": states, "own": own}
        )
    return visit.render(
        "gpus.html",
        panels=panels,
        totals=_states(machines.values()),
        chart=console.usage.chart,
        short_name=short_name,
        links=JobLinks(visit),
        job_behind=job_behind,
        detailed_up_to=_DETAILED_UP_TO,
    )


def job_behind(holder: Holder, jobs: Iterable[JobStatus]) -> JobStatus | None:
    """Which of the user's jobs on a host the holder is. A cluster names it by an id of its own."""
    if not holder.job:
        return None
    # An array's element has its index after the id, and a namespace comes before a name.
    ids = {re.sub(r"^(\d+)[_.+].*", r"\1", holder.job), f"{holder.user}/{holder.job}"}
    return next((job for job in jobs if ids & {*(job.native_id or "").split(",")}), None)


def _jobs_by_host(client: Client, target: str) -> dict[str, list[JobStatus]]:
    """The newest jobs that run on each of the target's hosts, by its short name."""
    found = defaultdict(list)
    for job in client.find_jobs(state="running", target=target, limit=_MOST_READ):
        tasks = client.tasks(job.id, state="running", limit=_MOST_READ)
        for host in {short_name(task.host) for task in tasks if task.host}:
            found[host].append(job)
    return dict(found)


def _as_last_known(gpu: Gpu) -> Gpu:
    """The card with an unknown state, and in words the one that it had."""
    words = ": ".join(filter(None, [gpu.state, gpu.holder]))
    return replace(gpu, state=None, holder=f"Was {words}" if words else None)


def _states(hosts: Iterable[Host]) -> Counter[str]:
    return Counter(gpu.state or "unknown" for host in hosts for gpu in host.gpus)


def _identity(scheduler: str, host: Host) -> Hashable:
    """Equal for one host as two targets list it."""
    cards = tuple(gpu.uuid or gpu.name for gpu in host.gpus)
    return scheduler, host.host, host.cpus, host.memory_mib, cards


ROUTES = [route("/", show)]
