"""Which GPUs fit a request, and why the others don't."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cache

from gpulane.gpu.card import Gpu, GpuRequest, Host, Version, version_text
from gpulane.gpu.catalogue import cards, identify, is_slice, model_matches
from gpulane.gpu.names import parse

# ECC and the driver keep up to 9% of the size on the box: CUDA gives a 16 GB T4 as 14,917 MiB.
_LEAST_PERCENT_OF_BOX = 90


def least_reported_mib(request: GpuRequest) -> int | None:
    """The memory that a card must report to fit the request."""
    asked = request.memory_mib
    if asked is None or not request.memory_is_nominal:
        return asked
    next_smaller = max((size for size in _box_sizes_mib() if size < asked), default=0)
    return max(asked * _LEAST_PERCENT_OF_BOX // 100, next_smaller + 1)


def mismatch(request: GpuRequest, gpu: Gpu, host: Host) -> str | None:
    """Why the GPU doesn't fit, as a clause about it. What isn't known doesn't count against it."""
    if request.models and not any(model_matches(model, gpu) for model in request.models):
        what = "is a MIG slice, not" if is_slice(gpu) else "is not"
        return f"it {what} {' or '.join(request.models)}"
    if request.count > 1 and is_slice(gpu):
        return "it is a MIG slice, and a process can use only one of those"
    least = least_reported_mib(request)
    if least and (memory := _memory_mib(gpu)) and memory < least and not _is_sold_as(request, gpu):
        return f"it has {memory:,} MiB of memory, less than {_memory_text(request)}"
    if (request.min_capability or request.max_capability) and (has := _capability(gpu)):
        if request.min_capability and has < request.min_capability:
            bound = version_text(request.min_capability)
            return f"its capability is {version_text(has)}, below {bound}"
        if request.max_capability and has > request.max_capability:
            bound = version_text(request.max_capability)
            return f"its capability is {version_text(has)}, above {bound}"
    if request.cuda and (cuda := _version(host.cuda)) and cuda < request.cuda:
        return f"its driver runs CUDA up to {host.cuda}, not {version_text(request.cuda)}"
    return None


def fitting(request: GpuRequest, host: Host) -> list[Gpu]:
    """The healthy GPUs that fit, smallest first, and otherwise in the host's order."""
    gpus = [
        gpu
        for gpu in host.gpus
        if gpu.state != "unhealthy" and mismatch(request, gpu, host) is None
    ]
    return sorted(gpus, key=lambda gpu: _memory_mib(gpu) or float("inf"))


def describe_request(request: GpuRequest) -> str:
    """A request in words, such as "2 GPUs of 40 GB with capability 8.0 or more"."""
    if request.count == 0:
        return "no GPU"
    words = [str(request.count), " or ".join(request.models)]
    words.append("GPU" if request.count == 1 else "GPUs")
    if request.memory_mib:
        words.append(f"of {_memory_text(request)}")
    needs = [_capability_text(request)] if request.min_capability or request.max_capability else []
    if request.cuda:
        needs.append(f"a driver for CUDA {version_text(request.cuda)}")
    if needs:
        words.append(f"with {' and '.join(needs)}")
    return " ".join(filter(None, words))


def describe_gpus(gpus: Iterable[Gpu]) -> str:
    """GPUs in words, such as "2 x Tesla T4 (15 GiB), 1 x NVIDIA L4 (22 GiB, unhealthy)"."""
    kinds = Counter(_kind_text(gpu) for gpu in gpus)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPUs"


@cache
def _box_sizes_mib() -> frozenset[int]:
    """The advertised size of every card in the catalogue."""
    return frozenset(card.size_gb * 1024 for card in cards())


def _is_sold_as(request: GpuRequest, gpu: Gpu) -> bool:
    """Whether a MIG slice's profile names the size asked for: 1g.18gb reports only 16,384 MiB."""
    size_mib = (parse(gpu.name).profile_gb or 0) * 1024
    return request.memory_is_nominal and size_mib >= (request.memory_mib or 0)


def _memory_mib(gpu: Gpu) -> int | None:
    """The GPU's memory as reported, or else the most that such a card reports."""
    if gpu.memory_mib:
        return gpu.memory_mib
    card = identify(gpu.name)
    return card.most_mib if card else None


def _capability(gpu: Gpu) -> Version | None:
    """The GPU's compute capability as reported, or else from the catalogue."""
    if gpu.capability:
        return _version(gpu.capability)
    card = identify(gpu.name)
    return _version(card.capability) if card else None


def _version(text: str | None) -> Version | None:
    """The major and minor number of a version, or None if it has none."""
    major, minor = f"{text or ''}.0".split(".")[:2]
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None


def _memory_text(request: GpuRequest) -> str:
    mib = request.memory_mib or 0
    if request.memory_is_nominal:
        return f"{mib / 1024:.4g} GB"
    return f"{mib:,} MiB" if mib % 1024 else f"{mib // 1024} GiB"


def _capability_text(request: GpuRequest) -> str:
    low = request.min_capability and version_text(request.min_capability)
    high = request.max_capability and version_text(request.max_capability)
    if low and high:
        return f"capability {low}" if low == high else f"capability {low} to {high}"
    return f"capability {low} or more" if low else f"capability {high} or less"


def _kind_text(gpu: Gpu) -> str:
    notes = [f"{gpu.memory_mib / 1024:.0f} GiB"] if gpu.memory_mib else []
    if gpu.state == "unhealthy":
        notes.append("unhealthy")
    return f"{gpu.name} ({', '.join(notes)})" if notes else gpu.name
