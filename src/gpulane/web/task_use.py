"""Set what an attempt used beside what it asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpulane.gpu.card import Gpu
from gpulane.job.model import Job
from gpulane.job.task import Attempt, Task
from gpulane.job.units import bytes_text
from gpulane.store.most_used import MEASURABLE_S
from gpulane.web.rendering import duration, run_time_s

_NEARLY_ALL = 90  # percent


class UseFigure(Struct, frozen=True):
    """One resource. None stands for what was not measured, or not asked for."""

    label: str
    used: str | None
    asked: str | None
    percent: float | None  # of what was asked for
    is_tight: bool = False  # the task is close to a limit that would end it


def use_of(job: Job, task: Task, number: int, cards: Mapping[str, Gpu]) -> list[UseFigure]:
    """The figures of one attempt of the task, which asked for `job`. Empty until it begins."""
    attempt = next((each for each in task.attempts if each.attempt == number), None)
    if not attempt:
        return []
    is_latest = number == task.attempt
    length_s = run_time_s(attempt)
    cpus = None
    if attempt.cpu_time_s is not None and length_s and length_s >= MEASURABLE_S:
        cpus = attempt.cpu_time_s / length_s
    memory_mib = job.asked_memory_mib
    figures = [
        _figure("Time", length_s, job.asked_time_s, duration),
        _figure("Memory, peak", attempt.peak_memory_mib, memory_mib, _size),
    ]
    if is_latest and task.peak_address_space_mib:  # which is what such a node limits
        figures.append(
            _figure("Address space, peak", task.peak_address_space_mib, memory_mib, _size)
        )
    figures.append(_figure("CPUs, mean", cpus, job.cpus, _count, is_limit=False))
    if job.gpus.count or attempt.gpus:
        figures.append(_gpu_memory(job, attempt, cards))
        busy = attempt.mean_gpu_use
        figures.append(UseFigure("GPU use, mean", None if busy is None else f"{busy}%", None, busy))
    if is_latest and job.gpus.count > 1:
        figures.append(_figure("GPUs used", task.gpus_used, job.gpus.count, _count, is_limit=False))
    return figures


def _gpu_memory(job: Job, attempt: Attempt, cards: Mapping[str, Gpu]) -> UseFigure:
    """Against the request, which the card may exceed. With none, against the card if it's known."""
    label, used = "GPU memory, peak", attempt.peak_gpu_memory_mib
    if job.gpus.memory_mib:
        return _figure(label, used, job.gpus.memory_mib, _size, is_limit=job.gpus.share)
    sizes = {cards[uuid].memory_mib if uuid in cards else None for uuid in attempt.gpus}
    card_mib = sizes.pop() if len(sizes) == 1 and used is not None else None
    figure = _figure(label, used, card_mib, _size)
    return replace(figure, asked=figure.asked and f"the card's {figure.asked}")


def _figure(
    label: str,
    used: float | None,
    asked: float | None,
    spell: Callable[[float], str],
    *,
    is_limit: bool = True,
) -> UseFigure:
    percent = 100 * used / asked if used is not None and asked else None
    return UseFigure(
        label,
        used=None if used is None else spell(used),
        asked=spell(asked) if asked else None,
        percent=percent,
        is_tight=is_limit and (percent or 0) >= _NEARLY_ALL,
    )


def _size(mib: float) -> str:
    return bytes_text(mib * 2**20)


def _count(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0")
