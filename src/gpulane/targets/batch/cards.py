"""What is known of the cards of a scheduler that only counts or labels them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpulane.gpu.card import Gpu, GpuRequest, Host
from gpulane.gpu.catalogue import identify
from gpulane.gpu.match import describe_request, fitting
from gpulane.job.model import Job
from gpulane.targets.capacity import FORCE_ADVICE, able_hosts, require_capacity, shortfall
from gpulane.targets.settings import NAMING_ADVICE

UNNAMED = "GPU"


def vetted(job: Job, hosts: Sequence[Host], *, force: bool) -> tuple[list[Host], list[str]]:
    """The hosts with only the cards that the job should get, and warnings. Raises Refused.

    Cards that are known to fit are preferred to those of which too little is known.
    """
    request = job.gpus
    any_model = replace(job, gpus=replace(request, models=()))
    fit = [replace(host, gpus=tuple(fitting(request, host))) for host in hosts]
    sure = [
        replace(host, gpus=tuple(gpu for gpu in host.gpus if not _unknown(request, gpu)))
        for host in fit
    ]
    if not shortfall(job, sure):
        return able_hosts(job, sure), []
    if shortfall(job, fit):  # a card with no name, or one of the site's own, may be any model
        fit = [
            replace(own, gpus=(*own.gpus, *_unidentified(any_model.gpus, host, own.gpus)))
            for own, host in zip(fit, hosts, strict=True)
        ]
    if not shortfall(any_model, fit):
        unknown = (_unknown(request, gpu) for host in fit for gpu in host.gpus)
        warning = (
            f"'{next(filter(None, unknown), 'gpus.model')}' can't steer the job, as the scheduler "
            "doesn't say what its cards are: a task that gets a card that doesn't fit fails "
            f"before its command. {NAMING_ADVICE}"
        )
        return able_hosts(any_model, fit), [warning]
    if force:
        return [], [f"no host can run this job today: {shortfall(job, hosts)}"]
    # A label such as a100 is taken for the smallest card of that name.
    is_about_cards = not shortfall(replace(job, gpus=GpuRequest(count=request.count)), hosts)
    doubt = f"\n  Are the cards not as listed? {NAMING_ADVICE}" if is_about_cards else ""
    require_capacity(job, hosts, FORCE_ADVICE + doubt)
    return able_hosts(job, fit), []


def steered(job: Job) -> Job:
    """The job with the GPUs that gpulane must find hosts for.

    A native file asks for its own. If a flag says what they must be like, a host needs one such.
    """
    if job.gpus_to_ask_for:
        return job
    if job.gpus.has_terms:
        return replace(job, gpus=replace(job.gpus, count=1))
    return replace(job, gpus=GpuRequest(count=0))


def called_by(models: Sequence[str], words: Iterable[str]) -> str | None:
    """The first of a site's own words that is one of the job's models, in any case."""
    wanted = {model.lower() for model in models}
    return next((word for word in words if word.lower() in wanted), None)


def availability(job: Job, hosts: Sequence[Host], *, is_judged: bool = True) -> list[str]:
    """A sentence on how the GPUs that a waiting job could use are occupied.

    Unless the job `is_judged`, the scheduler may know better than the hosts show.
    """
    if problem := shortfall(job, hosts):
        return [f"No host can run it as things stand: {problem}."] if is_judged else []
    if not job.gpus.count:
        return []
    cards = [fitting(job.gpus, host) for host in able_hosts(job, hosts)]
    free = [sum(gpu.state == "free" for gpu in own) for own in cards]
    if not is_judged:
        which = "that fit" if job.gpus.has_terms else "of any kind"
        return [f"GPUs {which}: {sum(map(len, cards))}, of which free: {sum(free)}."]
    return [
        f"It needs {describe_request(job.gpus)} on one host. GPUs that fit: "
        f"{sum(map(len, cards))}, of which free: {sum(free)}, at most {max(free)} on one host."
    ]


def _unidentified(request: GpuRequest, host: Host, known: Sequence[Gpu]) -> list[Gpu]:
    """The host's further cards that fit the request, and whose model the catalogue can't tell."""
    return [gpu for gpu in fitting(request, host) if gpu not in known and not identify(gpu.name)]


def _unknown(request: GpuRequest, gpu: Gpu) -> str | None:
    """The part of the request that the card can't be judged by."""
    if request.memory_mib and not gpu.memory_mib:
        return "gpus.memory"
    if (request.min_capability or request.max_capability) and not gpu.capability:
        return "gpus.capability"
    return None
