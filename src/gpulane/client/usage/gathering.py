"""Choose each target's source of GPU time, and add up what those give."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from math import ceil

from gpulane.backoff import Backoff
from gpulane.client import submissions, target_name
from gpulane.client.context import Context, On
from gpulane.client.monitor import poll_targets
from gpulane.client.usage.cards import CardIndex, Weights
from gpulane.client.usage.own_jobs import OwnJobs
from gpulane.client.usage.report import UsageReport, UsageSource
from gpulane.client.usage.tally import Tally
from gpulane.errors import BadInput, Refused, StoreError, Unreachable, did_you_mean
from gpulane.gpu.card import Host
from gpulane.job.units import counted, seconds_of
from gpulane.store import usage
from gpulane.store.home import user_name
from gpulane.store.usage import GpuTime, JobTime, Period
from gpulane.targets.accounts import Accounts, NoAccounts
from gpulane.targets.contract import AnyTarget

GROUPINGS = ("user", "name", "model", "target", "day")
Moment = str | float | datetime  # a date, or how long ago
_SETTLING_S = 45
_ONLY_OWN = "the job store, which has only your own jobs through gpulane"


def gather(
    context: Context, on: On, since: Moment, until: Moment | None, by: Sequence[str], *, own: bool
) -> dict[str, UsageReport]:
    """See `Client.usage_reports`."""
    groupings = list(dict.fromkeys([by] if isinstance(by, str) else by))
    for grouping in groupings:
        if grouping not in GROUPINGS:
            fix = did_you_mean(grouping, list(GROUPINGS))
            raise BadInput(f"usage can't be given by '{grouping}'", fix=fix)
    now = time.time()
    period = Period(_unix_time(since, now), now if until is None else _unix_time(until, now))
    if period.since >= min(now, period.until):
        raise BadInput("the period is empty", fix="Let it start before now, and before its end.")
    targets = _targets(context, on, period)
    problems = _catch_up(context, targets)
    period = Period(period.since, time.time() if until is None else min(period.until, time.time()))
    try:
        # An empty name gives a file that no other process sees, and that goes when it is closed.
        with closing(sqlite3.connect("")) as scratch:
            gathering = _Gathering(context, scratch, targets, problems, period, groupings)
            sources = gathering.read(own=own)
            return {
                each: UsageReport(gathering.tally.rows(each), sources, period.since, period.until)
                for each in groupings
            }
    except sqlite3.OperationalError as error:
        fix = "Set TMPDIR to a folder with room."
        raise StoreError(f"the hours can't be added up: {error}", fix=fix) from error


class _Gathering:
    """Reports in the making. A target that is no longer named has None in `targets`."""

    def __init__(
        self,
        context: Context,
        scratch: sqlite3.Connection,
        targets: Mapping[str, AnyTarget | None],
        problems: dict[str, str],
        period: Period,
        groupings: Sequence[str],
    ) -> None:
        self.tally = Tally(scratch, period)
        self._context, self._scratch, self._targets = context, scratch, targets
        self._period, self._groupings = period, groupings
        self._problems = problems  # by target: why its figures may be wrong
        self._adopted: set[int] = set()  # gone targets' jobs that some accounts have counted

    def read(self, *, own: bool) -> list[UsageSource]:
        """Count every target's GPU time, and say where it came from."""
        sites: dict[tuple[str, str], tuple[Accounts, list[str]]] = {}
        from_store: dict[str, str | None] = {}  # with the reason, where there might be accounts
        for name, target in self._targets.items():
            try:
                if target and not own and (accounts := target.accounts()):
                    site = target.entry.scheduler, accounts.site
                    sites.setdefault(site, (accounts, []))[1].append(name)
                else:
                    from_store[name] = None if target else "It is no longer one of your targets"
            except (NoAccounts, Unreachable) as error:
                from_store[name] = self._without_accounts(name, error)
        texts = {}
        for accounts, names in sites.values():
            try:
                with self.tally.all_or_nothing():
                    texts[names[0]] = self._read_accounts(accounts, names)
                texts |= dict.fromkeys(names[1:], f"the same accounts as {names[0]}, counted once")
            except (NoAccounts, Unreachable) as error:
                from_store |= {name: self._without_accounts(name, error) for name in names}
        texts |= {name: self._read_store(name, reason) for name, reason in from_store.items()}
        for name, problem in self._problems.items():
            self._context.notify(f"warning: the figures of {name} may be wrong: {problem}")
        return [
            UsageSource(
                name,
                "store" if name in from_store else "accounts",
                texts[name],
                stale=name in self._problems,
            )
            for name in self._targets
        ]

    def _without_accounts(self, name: str, error: NoAccounts | Unreachable) -> str:
        if isinstance(error, NoAccounts):
            return str(error)
        self._problems[name] = error.message
        return "Its accounts can't be reached"

    def _read_accounts(self, accounts: Accounts, names: Sequence[str]) -> str:
        cards = self._cards(names)
        gone = [name for name, target in self._targets.items() if not target]
        stored = partial(self._stored, [*names, *gone])
        own_jobs = OwnJobs(self._scratch, stored, self._period, cards, gone)

        def take(held: GpuTime) -> None:
            if not (seconds := held.seconds_in(self._period)):
                return
            weights, target = cards.weights(held), names[0]
            # The store can't tell a native script's shard from a card, nor see a suspension.
            gpus = ceil(held.gpus) * sum(weight for _, weight in weights)
            if job := own_jobs.find(held, gpus * seconds):
                held.name, target = job.name, job.target
                held.use = held.use if job.use is None else job.use
                weights = tuple((model or job.model, weight) for model, weight in weights)
            self._count(held, weights, target, simulated=False)

        left_out = accounts.read(self._period, take)
        for each in own_jobs.unaccounted():
            self._count_stored(each, cards, accounts.user)
        self._adopted |= own_jobs.adopted()
        lacks = f". They leave out {'; '.join(left_out)}" if left_out else ""
        return f"{accounts.title}, of all users{lacks}"

    def _read_store(self, name: str, reason: str | None) -> str:
        cards, user, endless = self._cards([name]), user_name(), 0
        for each in self._stored([name]):
            endless += 0 if each.time else each.attempts
            self._count_stored(each, cards, user)
        lacks = f"It leaves out {counted(endless, 'attempt')} with no end on record"
        return ". ".join(filter(None, (_ONLY_OWN, reason, (endless and lacks) or None)))

    def _stored(self, names: Sequence[str]) -> Iterator[JobTime]:
        times = usage.times(self._context.store.database, names, self._period)
        return (each for each in times if each.job not in self._adopted)

    def _count_stored(self, stored: JobTime, cards: CardIndex, user: str) -> None:
        if held := stored.time:
            held.user = user
            self._count(held, cards.weights(held), stored.target, simulated=stored.simulated)

    def _count(self, held: GpuTime, weights: Weights, target: str, *, simulated: bool) -> None:
        if not (seconds := held.gpus * held.seconds_in(self._period)):
            return
        for model, weight in weights:
            names = {"user": held.user, "name": held.name, "model": model, "target": target}
            for by in self._groupings:
                if by == "day":
                    self.tally.add_by_day(held, held.gpus * weight, simulated)
                else:
                    self.tally.add(by, names[by] or None, seconds * weight, held.use, simulated)

    def _cards(self, names: Sequence[str]) -> CardIndex:
        targets = {name: target for name in names if (target := self._targets[name])}

        def hosts() -> list[Host]:
            found = []
            for name, target in targets.items():
                try:
                    with suppress(Refused):  # a site may hide its hosts
                        found += target.hosts()
                except Unreachable as error:
                    lack = f"{name} doesn't list its cards, so their models and shares are unknown"
                    self._context.notify(f"warning: {lack}: {error.message}")
            return found

        gives_shares = any(target.gives_shares for target in targets.values())
        return CardIndex(hosts, names_models="model" in self._groupings, gives_shares=gives_shares)


def _targets(context: Context, on: On, period: Period) -> dict[str, AnyTarget | None]:
    """The target that is named, or else the default one and all on which jobs ran in the period."""
    database = context.store.database
    if on is not None and not isinstance(on, str):
        return {on.name: context.target(context.named(on).entry)}
    targets: dict[str, AnyTarget | None] = {}
    for name in dict.fromkeys(
        [target_name(on), *([] if on else usage.targets_used(database, period))]
    ):
        try:
            targets[name] = context.target(context.named(name).entry)
        except BadInput:  # jobs outlive their target's entry
            is_named = any(each.entry.name == name for each in context.targets_file.named())
            if is_named or name not in usage.targets_used(database, Period(0, time.time())):
                raise
            targets[name] = None
    return targets


def _catch_up(context: Context, targets: Mapping[str, object]) -> dict[str, str]:
    """Poll these targets' unfinished jobs. Gives the trouble with each target that has some."""
    submissions.recover_abandoned(context, [], lambda job: job.target.name in targets)
    jobs = [job for job in context.store.active() if job.target.name in targets]
    troubles: dict[str, str] = {}
    # A task that has left its scheduler without a word may have done so days ago.
    for _ in Backoff(1, 5, share=0.5).tries(_SETTLING_S):
        errors = poll_targets(context, jobs)
        troubles |= {job.target.name: errors[job.id].message for job in jobs if job.id in errors}
        polled = (context.store.get(job.id) for job in jobs if job.id not in errors)
        jobs = [job for job in polled if job and job.is_unsure and not job.has_ended]
        if not jobs:
            break
    troubles |= {job.target.name: f"job {job.id} has tasks whose ends are awaited" for job in jobs}
    stale = "Tasks that were last known to run are counted up to now"
    return {name: f"{trouble}. {stale}" for name, trouble in troubles.items()}


def _unix_time(moment: Moment, now: float) -> float:
    if isinstance(moment, str) and moment[:4].isdecimal() and moment[4:5] == "-":
        try:
            moment = datetime.fromisoformat(moment.replace("Z", "+00:00"))
        except ValueError:
            fix = "Write a date such as 2026-09-01 or 2026-09-01T08:00, or a time such as 30d."
            raise BadInput(f"'{moment}' is not a date", fix=fix) from None
    if isinstance(moment, datetime):
        return max(0, moment.timestamp()) if moment.year >= 1970 else 0
    return now - seconds_of(moment)
