"""What all visits share: the client, the targets' latest answers, and messages for later pages."""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from gpulane.backoff import Backoff
from gpulane.client.api import Client
from gpulane.client.context import print_notice
from gpulane.client.reports import TargetInfo
from gpulane.gpu.card import Host
from gpulane.store.home import Home
from gpulane.web.checkups import Checkups
from gpulane.web.guard import AccessToken
from gpulane.web.hours import GpuHours, HoursChoice
from gpulane.web.questions import Question, Questions
from gpulane.web.usage import Usage

if TYPE_CHECKING:
    from gpulane.schedulers.kubernetes.deployments.api import Deployments

T = TypeVar("T")
Message = tuple[str, str]  # its tone (good, warn or bad) and its text
_HERE_FRESH_S = 1
_CLUSTER_FRESH_S = 5
_HOURS_HERE_FRESH_S = 15
_HOURS_FRESH_S = 600
_HOURS_RETRY_S = 120
_SAMPLING = Backoff(5, 5)
_MOST_MESSAGES = 50
_print_once = lru_cache(maxsize=200)(print_notice)
_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=_print_once)


class Console:
    """The state of one running console. Forms start with the target `on`, or the default one."""

    def __init__(self, on: str | None = None) -> None:
        self.client = Client(on_notice=lambda notice: _listener.get()(notice))
        self.default_target = self.client.target(on).name
        self.access = AccessToken()
        self.questions = Questions()
        self.usage = Usage()
        self.checkups = Checkups(os.path.join(Home.find().state, "health"))
        self.used_namespaces: dict[str, frozenset[str]] = {}  # by target
        self.change_counts: dict[str, int] = {}  # of each target's Deployments and other objects
        self._deployments: dict[tuple[str, str | None], Deployments] = {}
        self._messages: dict[str, list[Message]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def notices_to(self, listener: Callable[[str], None]) -> Iterator[None]:
        """Send this thread's notices from the client to `listener`, not to standard error."""
        earlier = _listener.set(listener)
        try:
            yield
        finally:
            _listener.reset(earlier)

    def targets(self) -> list[TargetInfo]:
        """The targets, with the default one first."""
        question = self.questions.ask(None, "targets", self.client.targets, _CLUSTER_FRESH_S)
        answer = question.answer(60) if question.latest.is_awaited else question.answer()
        if answer.error:
            raise answer.error
        return sorted(answer.value or (), key=lambda target: target.name != self.default_target)

    def ask(
        self, target: str, key: Hashable, work: Callable[[], T], *, pace: float = 1
    ) -> Question[T]:
        """Put a question in the target's line. `pace` stretches the time that it stays fresh."""
        fresh_s = _HERE_FRESH_S if target == "local" else _CLUSTER_FRESH_S
        return self.questions.ask(target, key, work, fresh_s * pace)

    def poll(self, target: str) -> Question[None]:
        """Bring the store up to date with the target's jobs."""
        return self.ask(target, "poll", lambda: self.client.refresh(target))

    def hosts(self, target: str) -> Question[list[Host]]:
        """The target's hosts. Each answer is also a sample for the charts."""

        def look() -> list[Host]:
            hosts = self.client.gpus(target, refresh=False)
            self.usage.record(hosts, time.time())
            return hosts

        return self.ask(target, "hosts", look, pace=2)

    def hours(self, choice: HoursChoice) -> Question[GpuHours]:
        """GPU hours. Accounts may take minutes to read, so this has a line of its own."""

        def add_up() -> GpuHours:
            warnings: list[str] = []
            with self.notices_to(warnings.append):
                return GpuHours.read(self.client, choice, warnings)

        line = "hours", choice.target
        known = self.questions.known(line, choice)
        if choice.target == "local":
            fresh_s = _HOURS_HERE_FRESH_S
        else:
            fresh_s = _HOURS_RETRY_S if known and known.is_stale else _HOURS_FRESH_S
        return self.questions.ask(line, choice, add_up, fresh_s, min(fresh_s, _HOURS_RETRY_S))

    def expire_hours(self, choice: HoursChoice) -> None:
        self.questions.expire(("hours", choice.target))

    @contextmanager
    def deployments(self, on: str, namespace: str | None) -> Iterator[Deployments]:
        """A namespace's Deployments. The connection is kept, unless the block fails."""
        found = self._deployments.get((on, namespace))
        if found is None:
            found = self._deployments[on, namespace] = self.client.deployments(on, namespace)
        try:
            yield found
        except Exception:
            self._deployments.pop((on, namespace), None)  # the next reads renewed credentials
            raise

    def sample_this_machine(self) -> None:
        """Keep the charts of this machine's own cards going while no tab is open."""
        for _ in _SAMPLING.tries():
            hosts = self.hosts("local").answer(60).value or ()
            if not any(gpu.used_mib is not None for host in hosts for gpu in host.gpus):
                return

    def keep(self, messages: list[Message]) -> str:
        """Keep messages for the next page, and give a key for its address.

        The address holds no words of its own, so that no link can put any on a page.
        """
        key = secrets.token_hex(4)
        with self._lock:
            self._messages[key] = messages
            if len(self._messages) > _MOST_MESSAGES:
                del self._messages[next(iter(self._messages))]
        return key

    def messages(self, key: str) -> list[Message]:
        return self._messages.get(key, [])
