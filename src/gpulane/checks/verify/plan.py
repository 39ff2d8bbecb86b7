"""Which jobs to run on a host, each chosen in the light of those before it.

No job can name its card. So one-GPU jobs are started together, and each keeps its card until the
others have theirs: that reaches every card, and shows any that is given out twice.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from gpulane.checks.verify.subject import Subject, free_gpus, is_among
from gpulane.checks.verify.trial import Trial, most_at_once
from gpulane.gpu.card import Host

# Each trial is asked for once the one before has ended. None means to ask again in a while.
Trials = Iterator[Trial | None]
HOLD_S = 30
LONG_HOLD_S = 120  # for a scheduler that is slow to start the next job
_SAMPLE = 2
_SAMPLE_HOLD_S = 10  # a grid shows logs late, so its jobs always hold for the whole time
_FRUITLESS_TRIES = 2
_RETURN_S = 10


def without_gpus(images: Sequence[str | None], *, greedy_too: bool) -> Trials:
    """A job that asks for no GPU in each image, and perhaps one that claims them all anyway."""
    for image in images:
        yield Trial(image=image, gpus=0, is_optional=True)
        if greedy_too:
            yield Trial(image=image, gpus=0, is_optional=True, is_greedy=True)


def sample(images: Sequence[str | None], most_tasks: int) -> Trials:
    """A few one-GPU tasks in each image, for a site whose machines are unknown."""
    tasks = min(_SAMPLE, most_tasks)
    return (Trial(image=image, gpus=1, tasks=tasks, hold_s=_SAMPLE_HOLD_S) for image in images)


def with_gpus(
    subject: Subject, images: Sequence[str | None], most_tasks: int, as_now: Callable[[], Host]
) -> Trials:
    """The trials that reach each of a host's GPUs in each image.

    First come one-GPU tasks together, and a job with all free GPUs. Tasks that didn't overlap are
    held once more, for longer. Last come the GPUs that were busy. `as_now` gives the host's state.
    """
    free = len(free_gpus(subject.advertised))
    tasks = min(free or len(subject.usable), most_tasks)
    for image in images:
        yield _together(image, tasks, HOLD_S)
        if subject.is_broken(None):
            return
        if free > 1 and not (subject.has_slices or subject.is_broken(image)):
            yield Trial(image=image, gpus=free, is_optional=True)
    for image in images:
        ran = [one for one in subject.with_gpus(image) if one.record and one.trial.gpus == 1]
        if ran and tasks > 1 and most_at_once(ran) < tasks and not _has_fault(subject, image):
            yield _together(image, tasks, LONG_HOLD_S)
    yield from _once_free(subject, images, most_tasks, as_now)


def once_in_service(subject: Subject, as_now: Callable[[], Host], trials: Trials) -> Trials:
    """The trials, after a short wait for a host that is out of service. None if it stays out.

    A host that was just resumed counts as down until its scheduler has heard from it.
    """
    until = time.monotonic() + _RETURN_S
    while not subject.usable and time.monotonic() < until:
        yield None
        host = as_now()
        if not subject.usable and any(gpu.state != "unhealthy" for gpu in host.gpus):
            subject.advertised = host
    if subject.usable:
        yield from trials


def _once_free(
    subject: Subject, images: Sequence[str | None], most_tasks: int, as_now: Callable[[], Host]
) -> Trials:
    """Trials for the cards that were busy, as they come free. No proved card is held meanwhile."""
    tries = dict.fromkeys(images, _FRUITLESS_TRIES)
    while True:
        unfinished = [image for image in images if tries[image] and _missing(subject, image)]
        if not unfinished:
            return
        yield None
        for image in unfinished:
            reached, free = {*subject.reached(image)}, free_gpus(as_now())
            has_new = any(gpu.uuid and not is_among(gpu, reached) for gpu in free)
            if not free or len(free) > len(reached) or has_new:
                # Where nothing is ever free, the only way in is to queue.
                tasks = min(len(free) or _missing(subject, image), most_tasks)
                yield _together(image, tasks, HOLD_S)
                if len(subject.reached(image)) == len(reached):
                    tries[image] -= 1


def _together(image: str | None, tasks: int, hold_s: int) -> Trial:
    """One-GPU tasks that keep their cards until all have one."""
    return Trial(image=image, gpus=1, tasks=tasks, hold_s=hold_s if tasks > 1 else 0)


def _missing(subject: Subject, image: str | None) -> int:
    """How many GPUs further trials could still reach."""
    if _has_fault(subject, image):
        return 0
    return max(0, len(subject.usable) - len(subject.reached(image)))


def _has_fault(subject: Subject, image: str | None) -> bool:
    """Whether a fault has shown that more jobs would only show again."""
    has_failure = any(one.failure for one in subject.with_gpus(image))
    return bool(has_failure or subject.short(image) or subject.shared(image))
