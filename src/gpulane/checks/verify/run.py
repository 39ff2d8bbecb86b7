"""Verify a target: choose the hosts, run the trials and gather the report."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from gpulane.checks.probe.run import Deep, Options, checked_options
from gpulane.checks.verify import comparisons, plan
from gpulane.checks.verify.blame import Breakage, faults_of
from gpulane.checks.verify.conductor import Conductor, Track
from gpulane.checks.verify.coverage import Coverage, cells_of
from gpulane.checks.verify.hosts import Listing, subjects_of
from gpulane.checks.verify.jobs import Jobs
from gpulane.checks.verify.subject import Subject, free_gpus
from gpulane.checks.verify.verdicts import judge, judge_deeply
from gpulane.client.api import Client
from gpulane.client.reports import TargetInfo
from gpulane.diagnosis.contract import SchedulerChecks
from gpulane.diagnosis.findings import failed
from gpulane.diagnosis.report import Cell, Check, OnProgress, Report, tally, worst
from gpulane.errors import BadInput, Refused
from gpulane.launch.image import anchored
from gpulane.schedulers.checks import checks_of

if TYPE_CHECKING:
    from gpulane.checks.verify.draining import Draining


def verify(
    client: Client,
    on: str | None = None,
    *,
    image: str | None = None,
    hosts: Sequence[str] = (),
    strict: bool = False,
    timeout: float | str = "10m",
    max_jobs: int = 32,
    size: int = 2048,
    deep: Deep = None,
    burn: float | str | None = None,
    drain: str | os.PathLike[str] | None = None,
    on_progress: OnProgress | None = None,
) -> Report:
    """Test each GPU that the target advertises, or those of `hosts`: bare, and in `image`.

    At most `max_jobs` tasks are queued or running at once. A GPU that no job gets within `timeout`
    is skipped, and the report is then `partial`. `deep` and `burn` ask for the probe's deep tests.
    `drain` is the cluster file, with which to drain what is broken. The jobs are removed in any
    event, also if `on_progress` raises.
    """
    started = time.time()
    asked = checked_options(size, timeout, deep, burn)
    options = Options(size=size, deep=asked.deep, burn_s=asked.burn_s)
    if max_jobs < 1:
        raise BadInput("there must be room for at least one job", where="--max-jobs")
    target = client.target(on)
    scheduler = checks_of(target.scheduler)
    draining = None if drain is None else _draining(drain, target)
    images = _images(client, target, scheduler, image)
    subjects, checks = subjects_of(client, target, scheduler, hosts)
    if draining:
        draining.prepare(subjects, client.notify)
    simulated = any(subject.advertised.simulated for subject in subjects)
    if simulated and options.deep:
        raise Refused("simulated GPUs can't be tested deeply", where="--deep")

    listing, is_deep = Listing(client, target.name), bool(options.deep)
    open_to_us = [subject for subject in subjects if not subject.is_closed]
    tracks = list(_tracks(open_to_us, images, max_jobs, listing, scheduler, deep=is_deep))
    progress = on_progress or (lambda *_: None)
    with Jobs(client, target, scheduler, options, simulated=simulated) as jobs:
        if images[-1]:
            jobs.check_image(images[-1], [subject for subject in open_to_us if subject.usable])
        Conductor(jobs, listing, tracks, max_jobs).run(
            time.monotonic() + asked.timeout_s,
            lambda left: progress(*_progress(open_to_us, images, left, deep=is_deep)),
        )

    listing.name_holders(subjects)
    checks += _checks(subjects, images, options.deep, scheduler, strict=strict)
    grid, faults = _outcomes(subjects, images, options.deep, checks, scheduler)
    coverage = Coverage(subjects, grid)
    checks += coverage.checks(has_failure=worst(checks) == "fail", strict=strict)
    sentences = [coverage.summary(images)]
    if draining:
        checks += draining.drain(faults, is_any_proved=coverage.counts.proved > 0)
        sentences += draining.sentences()
    return Report(
        ok=worst(checks) != "fail",
        checks=tuple(checks),
        summary=" ".join([*sentences, tally(checks)]),
        grid=tuple(grid),
        target=target.name,
        simulated=simulated,
        started=started,
        ended=time.time(),
        partial=coverage.is_partial,
        sampled=coverage.is_sample,
        counts=coverage.counts,
        drained=tuple(draining.drained if draining else ()),
    )


def _draining(file: str | os.PathLike[str], target: TargetInfo) -> Draining:
    from gpulane.checks.verify.draining import Draining  # which loads the cluster file's reader

    return Draining(file, target)


def _images(
    client: Client, target: TargetInfo, scheduler: SchedulerChecks, image: str | None
) -> list[str | None]:
    """The images to run the probe in. None is bare, or where nothing is bare the target's own."""
    if image is not None:
        # Reading it as a job's key checks it. A path is meant from here, not from the job's folder.
        image = anchored(client.show(image=image).job.image or image, os.getcwd())
    elif default := target.defaults.get("image"):
        image = str(default)
    if scheduler.always_in_image:
        return [image]
    return [None, image] if image else [None]


def _tracks(
    subjects: list[Subject],
    images: list[str | None],
    max_jobs: int,
    listing: Listing,
    scheduler: SchedulerChecks,
    *,
    deep: bool,
) -> Iterator[Track]:
    """For each host, its trials with GPUs and those without. Hosts with a free GPU go first."""
    for subject in sorted(subjects, key=lambda subject: not free_gpus(subject.advertised)):
        if subject.is_site:
            if subject.takes_jobs:
                yield Track(subject, plan.sample(subject, images, max_jobs, deep=deep))
            continue
        as_now = partial(listing.of, subject)
        for trials in (
            plan.with_gpus(subject, images, max_jobs, as_now, deep=deep),
            plan.without_gpus(subject, images, greedy_too=bool(scheduler.greedy_native)),
        ):
            yield Track(subject, plan.once_in_service(subject, as_now, trials))


def _progress(
    subjects: list[Subject], images: list[str | None], left: list[Track], *, deep: bool
) -> tuple[str, int, int]:
    """A label for what is going on, the GPU tests done, and their number in all."""
    total = sum(len(subject.usable) for subject in subjects) * (len(images) + deep)
    results = (gpu for one in subjects for image in images for gpu in one.reached(image).values())
    done = sum(gpu.status != "busy" for gpu in results)
    for subject in subjects:
        done += len({uuid for one in subject.sightings if one.trial.is_deep for uuid in one.uuids})
    testing = [track for track in left if track.submitted and track.submitted.has_started]
    names = list(dict.fromkeys(track.subject.name for track in testing or left))
    listed = ", ".join(names[:3])
    if len(names) > 3:
        listed += f" and {len(names) - 3} more"
    label = f"{'testing' if testing else 'waiting for'} {listed}" if left else "finishing"
    return label, done, max(done, total)


def _checks(
    subjects: list[Subject],
    images: list[str | None],
    deep: Sequence[str],
    scheduler: SchedulerChecks,
    *,
    strict: bool,
) -> list[Check]:
    """The checks on each host, and those that compare them."""
    checks = [
        one for subject in subjects for one in judge(subject, images, scheduler, strict=strict)
    ]
    if subjects and all(subject.lacks_cards for subject in subjects):
        checks.append(failed("advertised", "No GPU is advertised", scheduler.to_advertise))
    if deep:
        checks += judge_deeply(subjects, images[0], deep)
    return [*checks, *comparisons.driver_drift(subjects), *comparisons.speed(subjects, images)]


def _outcomes(
    subjects: list[Subject],
    images: list[str | None],
    deep: Sequence[str],
    checks: list[Check],
    scheduler: SchedulerChecks,
) -> tuple[list[Cell], list[Breakage]]:
    """The grid, and what is broken."""
    by_host = defaultdict(list)
    for check in checks:
        by_host[check.host].append(check)
    grid: list[Cell] = []
    faults = []
    for subject in subjects:
        own = by_host[subject.name]
        found = faults_of(subject, images, own, is_bare=not scheduler.always_in_image)
        grid += cells_of(subject, images, deep, own, found)
        faults += found
    return grid, faults
