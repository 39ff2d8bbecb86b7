"""Suggest a smaller request for a job that took far less than it asked for."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from gpulane.errors import StoreError
from gpulane.job.model import Job
from gpulane.job.units import bytes_text, counted, size_text, time_text
from gpulane.store.jobs import Store
from gpulane.store.most_used import MEASURABLE_S, MostUsed
from gpulane.store.stored import StoredJob

_HEADROOM = 1.5
_GPU_HEADROOM = 1.25
_SPARE_MIB = 256  # at least, for what samples miss
_LEAST_SAVING_MIB = 512
_TIME_STEPS_S = (300, 900, 3600)  # each for times of up to six of it


def request_hints(stored: StoredJob, store: Store) -> tuple[str, ...]:
    """A hint with flags to paste, if the job has succeeded and half of some request would do."""
    if stored.state != "succeeded" or stored.most_used.time_s < MEASURABLE_S:
        return ()
    try:
        run = store.run(stored)
    except StoreError:
        return ()
    if run.interactive or not (savings := list(_savings(run.job, stored.most_used))):
        return ()
    *others, last = (took for took, _ in savings)
    took = f"{', '.join(others)} and {last}" if others else last
    who = f"Job {stored.id} took" if stored.size == 1 else f"No task of job {stored.id} took over"
    doubt = " That was on simulated GPUs, and real ones may change it." if stored.simulated else ""
    flags = " ".join(flag for _, flag in savings)
    return (f"{who} {took}.{doubt} A smaller request may start sooner: {flags}",)


def _savings(job: Job, most: MostUsed) -> Iterator[tuple[str, str]]:
    """For each request that was far too large: what was taken of it, and the flag for less."""
    yield from _less_time(job, most)
    if job.nodes > 1 and not job.spread:  # only its first node was measured
        return
    asked = job.asked_memory_mib
    if asked and most.memory_mib and "memory" not in most.unsure:
        enough = _round_size(most.memory_mib, _HEADROOM)
        if enough <= min(asked / 2, asked - _LEAST_SAVING_MIB):
            took = f"{_size(most.memory_mib)} of its {_size(asked)} of memory"
            yield took, f"--memory {size_text(enough)}"
    if job.cpus and most.cpus is not None and "cpus" not in most.unsure:
        enough = max(1, job.gpus.count, math.ceil(most.cpus * _HEADROOM))
        if enough <= job.cpus / 2:
            yield f"{most.cpus:.1f} of its {job.cpus} CPUs on average", f"--cpus {enough}"
    yield from _less_gpu(job, most)


def _less_time(job: Job, most: MostUsed) -> Iterator[tuple[str, str]]:
    asked = job.asked_time_s
    if not asked or "time" in most.unsure:
        return
    needed = most.time_s * _HEADROOM + (job.grace_s or 0)
    step = next((step for step in _TIME_STEPS_S if needed <= 6 * step), _TIME_STEPS_S[-1])
    if (enough := math.ceil(needed / step) * step) <= asked / 2:
        took = f"{time_text(round(most.time_s))} of its {time_text(asked)}"
        yield took, f"--time {time_text(enough)}"


def _less_gpu(job: Job, most: MostUsed) -> Iterator[tuple[str, str]]:
    request = job.gpus
    if most.gpus and most.gpus < request.count and "gpus" not in most.unsure:
        model = f"{request.models[0]}:" if len(request.models) == 1 else ""
        took = f"{most.gpus} of its {counted(request.count, 'GPU')}"
        yield took, f"--gpus {shlex.quote(f'{model}{most.gpus}')}"
    if request.memory_mib and most.gpu_memory_mib and "gpu_memory" not in most.unsure:
        enough = _round_size(most.gpu_memory_mib, _GPU_HEADROOM)
        if enough <= request.memory_mib / 2:
            took = f"{_size(most.gpu_memory_mib)} of its {_size(request.memory_mib)} of GPU memory"
            yield took, f"--gpu-memory {size_text(enough)}"


def _round_size(peak_mib: int, headroom: float) -> int:
    """A peak with room to spare, rounded up to half a GiB or to whole ones."""
    needed = max(peak_mib * headroom, peak_mib + _SPARE_MIB)
    return 512 if needed <= 512 else math.ceil(needed / 1024) * 1024


def _size(mib: int) -> str:
    return bytes_text(mib << 20)
