"""What hosts can run: whether any could ever run a task, why not, and which cards are free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.gpu.card import Gpu, GpuRequest, Holder, Host
from gpulane.gpu.match import describe_gpus, describe_request, fitting, mismatch
from gpulane.job.model import Job
from gpulane.job.units import size_text

FORCE_ADVICE = "Ask for less, or add --force if the pool grows on demand."
RESUME_ADVICE = "A task that saves its work can go on in further allocations, with --resume."
_LISTED_KINDS = 8


class OverCapacity(Refused):
    """No host can run the job. Below its first line, the message lists what the hosts have."""

    by_key: Mapping[str, str] = {}  # what is wrong with each of the job's keys that is to blame


def able_hosts(job: Job, hosts: Sequence[Host]) -> list[Host]:
    """The hosts that could run a task once they are idle."""
    return [
        host
        for host in _allowed(job, hosts)
        if len(fitting(job.gpus, host)) >= job.gpus.count
        and _is_enough(job.cpus, host.cpus)
        and _is_enough(job.memory_mib, host.memory_mib)
    ]


def shortfall(job: Job, hosts: Sequence[Host]) -> str | None:
    """Why the hosts can never run the job, or None if they can."""
    able = able_hosts(job, hosts)
    if len(able) >= job.nodes:
        return None
    if able:
        return f"the job needs {job.nodes} hosts; only {len(able)} can run it"
    if not (hosts := _allowed(job, hosts)):
        return (
            f"there is no host named {' or '.join(job.hosts)}"
            if job.hosts
            else "there are no hosts"
        )
    where = "" if len(hosts) == 1 else " on one host"
    most = max(len(fitting(job.gpus, host)) for host in hosts)
    if most < job.gpus.count:
        return f"the job needs {describe_request(job.gpus)}{where}; {_gpu_lack(job, hosts, most)}"
    if len(hosts) == 1:
        largest_has = "there are"
    else:
        largest_has = "the largest with such GPUs has" if job.gpus.count else "the largest has"
    hosts = [host for host in hosts if len(fitting(job.gpus, host)) >= job.gpus.count]
    if not any(_is_enough(job.cpus, host.cpus) for host in hosts):
        cpus = max(host.cpus or 0 for host in hosts)
        return f"the job needs {job.cpus} CPUs{where}; {largest_has} {cpus}"
    memory = max(host.memory_mib or 0 for host in hosts if _is_enough(job.cpus, host.cpus))
    asked = size_text(job.memory_mib or 0)
    return f"the job needs {asked} of memory{where}; {largest_has} {size_text(memory)}"


def require_capacity(job: Job, hosts: Sequence[Host], fix: str = FORCE_ADVICE) -> None:
    """Refuse a job that the hosts can never run, beside a list of what they have."""
    if problem := shortfall(job, hosts):
        lines = _describe_hosts(hosts, with_gpus=job.gpus.count > 0)
        error = OverCapacity("\n  ".join([problem, *lines]), fix=fix)
        error.by_key = _to_blame(job, hosts)
        raise error


def _to_blame(job: Job, hosts: Sequence[Host]) -> dict[str, str]:
    """The keys that the hosts can't meet even alone, or else the one that tips the balance."""
    bare = Job(gpus=GpuRequest(count=0), hosts=job.hosts)
    found = {}
    if problem := shortfall(bare, hosts):
        if not (job.hosts and hosts):
            return {}
        found["hosts"], bare = problem, replace(bare, hosts=())
    alone = {
        "gpus.count": replace(bare, gpus=GpuRequest(count=job.gpus.count)),
        "cpus": replace(bare, cpus=job.cpus),
        "memory": replace(bare, memory_mib=job.memory_mib),
        "nodes": replace(bare, nodes=job.nodes),
    }
    found |= {key: problem for key, part in alone.items() if (problem := shortfall(part, hosts))}
    found |= _unmet_terms(job.gpus, _allowed(bare, hosts))
    growing = {
        "gpus.count": replace(bare, gpus=job.gpus),
        "cpus": replace(bare, gpus=job.gpus, cpus=job.cpus),
        "memory": replace(job, nodes=1),
        "nodes": job,
    }
    for key, part in growing.items():
        if not found and (problem := shortfall(part, hosts)):
            found[key] = problem
    return found


def _unmet_terms(request: GpuRequest, hosts: Sequence[Host]) -> dict[str, str]:
    """The terms of the request that not one card meets."""
    from gpulane.gpu.catalogue import identify

    cards = [(gpu, host) for host in hosts for gpu in host.gpus]
    cards.sort(key=lambda card: card[0].memory_mib or 0, reverse=True)
    if not (cards and request.count):
        return {}
    terms = {
        "gpus.memory": ("memory_mib", "memory_is_nominal"),
        "gpus.capability": ("min_capability", "max_capability"),
        "gpus.cuda": ("cuda",),
    }
    found = {}
    for key, fields in terms.items():
        alone = GpuRequest(**{field: getattr(request, field) for field in fields})
        if all(reasons := [mismatch(alone, gpu, host) for gpu, host in cards]):
            found[key] = f"not even the {cards[0][0].name} will do: {reasons[0]}"
    # A card of unknown name may be any model.
    by_model = GpuRequest(models=request.models)
    if all(identify(gpu.name) and mismatch(by_model, gpu, host) for gpu, host in cards):
        found["gpus.model"] = f"no host has a card of the model {' or '.join(request.models)}"
    return found


def _describe_hosts(hosts: Sequence[Host], *, with_gpus: bool) -> list[str]:
    """A line for each kind of host. For a job without GPUs, a target may leave its own out."""
    kinds: dict[str, list[str]] = {}
    for host in hosts:
        parts = [describe_gpus(host.gpus)] if with_gpus else []
        if with_gpus and host.cuda and host.gpus:
            parts.append(f"CUDA {host.cuda}")
        if host.cpus:
            parts.append(f"{host.cpus} CPUs")
        if host.memory_mib:
            parts.append(f"{host.memory_mib / 1024:.0f} GiB of memory")
        kind = ", ".join(parts) + (" (simulated GPUs)" if with_gpus and host.simulated else "")
        kinds.setdefault(kind, []).append(host.host or "a host")
    lines = [
        f"{names[0]} and {len(names) - 1} more have {kind}"
        if names[1:]
        else f"{names[0]} has {kind}"
        for kind, names in kinds.items()
    ]
    more = ["'gpulane gpus' lists the rest."] if lines[_LISTED_KINDS:] else []
    return lines[:_LISTED_KINDS] + more


def with_state(
    gpu: Gpu, holder: str | Sequence[Holder] | None, trouble: str | None, *, drained: bool = False
) -> Gpu:
    """The card as free, busy or unhealthy. `holder` is the jobs on it, or else mere words.

    `trouble` is why no job can get it, if so, and `drained` says that someone means that. Trouble
    outranks a holder, since no job can get the card once the holder has ended either.
    """
    if holder is not None and not isinstance(holder, str):
        gpu = replace(gpu, holders=tuple(dict.fromkeys(holder)))
        holder = ", ".join(each.text for each in gpu.holders) or None
    if trouble:
        verb = "hold" if gpu.holders[1:] else "holds"
        still = f", and {holder} still {verb} it" if holder else ""
        return replace(gpu, state="unhealthy", holder=trouble + still, drained=drained)
    return replace(gpu, state="busy" if holder else "free", holder=holder)


def _gpu_lack(job: Job, hosts: Sequence[Host], most: int) -> str:
    if most:
        return f"the largest has {most}" if len(hosts) > 1 else f"only {most} can serve it"
    cards = [(gpu, host) for host in hosts for gpu in host.gpus]
    if not cards:
        return "there are none"
    gpu, host = max(cards, key=lambda card: card[0].memory_mib or 0)
    return f"not even the {gpu.name} will do: {mismatch(job.gpus, gpu, host) or gpu.holder}"


def _allowed(job: Job, hosts: Sequence[Host]) -> list[Host]:
    """The hosts that the job's `hosts` allows, by their full names or their short ones."""
    if not job.hosts:
        return list(hosts)
    from gpulane.cluster.hosts import short_name

    named = {name.lower() for name in job.hosts}
    return [
        host
        for host in hosts
        if host.host and not named.isdisjoint((host.host.lower(), short_name(host.host)))
    ]


def _is_enough(asked: int | None, present: int | None) -> bool:
    return asked is None or present is None or asked <= present
