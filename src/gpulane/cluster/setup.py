"""The contract for a scheduler's set-up, and the means to find the installed ones."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from shlex import quote
from typing import Any, ClassVar, Protocol, TypeVar

from msgspec import Struct

from gpulane.cluster.changes import (
    Action,
    Change,
    Consequence,
    Phase,
    Rolling,
    Setting,
    Stage,
    StepFailed,
)
from gpulane.cluster.hosts import short_name
from gpulane.cluster.journal import Journal
from gpulane.cluster.machine import HostFile, Machine
from gpulane.cluster.model import Cloud, Cluster
from gpulane.cluster.node_control import NodeControl
from gpulane.cluster.survey import SiteSurvey
from gpulane.config.kinds import Key, keys_of
from gpulane.errors import BadInput, Refused, Unreachable, did_you_mean
from gpulane.gpu.card import Host

T = TypeVar("T")

JOURNALS = "/var/lib/gpulane/journals"
# Every rendered file has this near its top, which is how a later render knows it may replace it.
HEADER = "Written by gpulane from the cluster file. Change that file, not this one."
_HOSTS_AT_ONCE = 16


class Outage(Struct, frozen=True):
    """Why the scheduler gives a node no jobs, where that is not our own drain."""

    reason: str
    is_down: bool = False  # it is off or doesn't answer, and not only drained


class Setup:
    """How one scheduler is given its GPUs. On its own it configures nothing and drains nothing.

    The class describes the scheduler's share of the cluster file, and renders files from it.
    An instance serves one plan, apply or revert. It says what should change, and the roll-out
    does the rest: it drains, keeps the journal, writes, restarts, proves and resumes.

    Most subclasses need only `sections`, `render`, `stages` and `journalled_hosts`. A hook that
    reaches a host may raise StepFailed or Unreachable, as `Machine` does. A roll-out calls the
    hooks for several hosts at once, from threads.
    """

    # Its keys at the top of the file, each of the kind `section(STRUCT)`. See `Cluster.section`.
    sections: ClassVar[Mapping[str, Key]] = {}
    group_keys: ClassVar[type[Struct] | None] = None  # its further keys of a group; see `Group.own`
    clouds: ClassVar[Mapping[str, Cloud]] = {}  # further values of `provision`; see `cloud_stages`
    enforces_images: ClassVar[bool] = False  # else the file's `images` is refused
    keeps_cpus: ClassVar[bool] = False  # else a group's `reserved_cpus` is refused...
    instead_of_kept_cpus: ClassVar[str | None] = None  # ...with this advice
    can_drain: ClassVar[bool] = False  # whether `open_intakes`, `close` and `reopen` work
    node_control: ClassVar[type[NodeControl] | None] = None  # else `gpulane node` is refused
    checks_health: ClassVar[bool] = False  # else the file's `health` is refused
    offers_slices: ClassVar[bool] = False  # else a group's `mig` is refused; see `Group.offered`
    shares_cards: ClassVar[bool] = False  # else a group's `shares` is refused
    confirms_every_drain: ClassVar[bool] = False  # else `confirm` is only for `Stage.confirms`
    services: ClassVar[tuple[str, ...]] = ()  # systemd units that must wait for the GPUs at boot
    kept_variables: ClassVar[tuple[str, ...]] = ()  # what its commands need to have through sudo
    guide: ClassVar[str] = ""  # Markdown, on how to use the rendered files by hand

    def __init__(self, cluster: Cluster, chosen: Sequence[str] = ()) -> None:
        """`chosen` limits the work to some hosts, for a trial."""
        self.cluster = cluster
        self.warnings: list[str] = []  # hooks may add to them, and the plan shows them
        self.consequences: list[Consequence] = []  # the same; the plan begins with them
        self.outages: dict[str, Outage] = {}  # what `out_of_service` gave, before any other hook
        self.skipped: dict[str, str] = {}  # the hosts that are down, each with the reason
        # The nodes whose cards are cut anew, drained, just before their stage of a first Rolling.
        self.recut: set[str] = set()  # known before `stages` or `revert_stages` is called
        wanted = set(map(short_name, chosen))
        self.is_trial = bool(wanted)
        self.nodes = {  # the hosts to work on, each with its group; skipped ones are taken out
            host: group
            for group in cluster.groups
            for host in group.hosts
            if not group.cloud and (not wanted or short_name(host) in wanted)
        }
        self.gpu_nodes = {host: group for host, group in self.nodes.items() if group.gpus}
        # A controller that is a node too is spelt as that node is, so that it has one journal.
        controller = cluster.access.controller or os.uname().nodename
        twins = (host for host in self.nodes if short_name(host) == short_name(controller))
        self.controller = next(twins, controller)
        self._machines: dict[str, Machine] = {}
        self._journals: dict[str, Journal] = {}

    # Hooks on the file. They reach no host.

    @classmethod
    def check(cls, cluster: Cluster) -> Iterable[str]:
        """Give warnings about the file, or raise Refused if this scheduler can't do what it says.

        `Cluster.places` and `Group.refusal` give the line.
        """
        return ()

    @classmethod
    def keys_in_groups(cls) -> dict[str, Key]:
        return keys_of(cls.group_keys) if cls.group_keys else {}

    @classmethod
    def render(cls, cluster: Cluster) -> dict[str, str]:
        """The scheduler's files, by their paths in the output folder. Each must hold HEADER."""
        return {}

    @classmethod
    def guides(cls, cluster: Cluster) -> dict[str, str]:
        """Its sections of the rendered README, in Markdown, by their titles."""
        return {"Configure the scheduler": cls.guide} if cluster.gpu_groups else {}

    # The hook for a draft.

    @classmethod
    def survey(cls, hosts: Sequence[Host], target: Any) -> SiteSurvey:
        """The site as it is, in its own names, so that the draft of it plans no change.

        `target` is this scheduler's Target, with the rights of an ordinary user, and `hosts` are
        what it lists. For a draft of this node or a saved report, `target` is None.
        """
        return SiteSurvey(hosts=list(hosts))

    # Hooks for an apply.

    def stages(self) -> list[Phase]:
        """What the live scheduler lacks, for `self.nodes`, in the order to carry it out.

        It only reads, and adds to `consequences`. What the file doesn't say stays as it is:
        defaults are for a site that has no GPUs yet. Raises Refused if the site can't be brought
        to what the file says.
        """
        return []

    def out_of_service(self) -> dict[str, Outage]:
        """Those of `self.nodes` that are down, or that someone else has drained."""
        return {}

    def drain_at_once(self) -> int | None:
        """The most nodes to drain together. None leaves it to the roll-out."""
        return self.cluster.rollout.drain_at_once

    def cloud_stages(self, *, destroy: bool) -> list[Stage]:
        """What gives its `clouds` the file's workers, or with `destroy` removes them."""
        return []

    def restart(self, host: str, service: str) -> Action:
        """The action that restarts a service, so that changed settings count.

        Its name must be 'restart SERVICE', from which a revert makes the action again.
        """
        command = f"{self.cluster.access.restart} {quote(service)}"

        def run() -> None:
            try:
                self.machine(host).run(f"{command} </dev/null")
            except StepFailed as error:
                message = f"'{command}' failed on {host}: {error.message}"
                raise StepFailed(
                    message, fix="See its log there, or check access.restart."
                ) from None

        return Action(host=host, name=f"restart {service}", effect="restart", run=run)

    def confirm(self, host: str) -> None:
        """Raise StepFailed unless the scheduler offers the GPUs of a host in `Stage.confirms`.

        The host is still drained.
        """

    def unused_gpus(self, host: str) -> list[str]:
        """The cards that the site keeps from jobs, by the start of their UUIDs."""
        return []

    def has_login(self, host: str) -> bool:
        """Whether a roll-out may log in to the node. Else `node_control` runs its proof there."""
        return True

    def release_cards(self, host: str) -> None:
        """Stop the scheduler's own programs that hold a drained node's cards, before a new cut."""

    # Hooks for draining. An intake is what lets jobs onto a host: its daemon, say, or a queue.

    def drain_warnings(self, hosts: Iterable[str]) -> Iterable[str]:
        """The plan's warnings about jobs that a drain of these hosts won't keep out."""
        return ()

    def open_intakes(self, host: str) -> list[str]:
        """The names of the intakes that a drain must close. Empty if the host takes no jobs."""
        return []

    def close(self, host: str, intakes: list[str]) -> None:
        """Close these intakes, so that no more jobs start. Running jobs must carry on."""

    def reopen(self, host: str, intakes: list[str]) -> str | None:
        """Undo `close`, and never another's drain. Give the reason if the host stays drained.

        Jobs may still run there, as a roll-out gives up a busy host for one that has become idle.
        After an interrupted run, some of the intakes may be open already.
        """
        return None

    def busy(self, hosts: Sequence[str]) -> dict[str, str]:
        """For those of these hosts that aren't idle, what runs there, in words.

        It is asked often and of many hosts, drained or not. One that turns out to be down may be
        added to `skipped`.
        """

        def look(host: str) -> str:
            query = "nvidia-smi --query-compute-apps=pid --format=csv,noheader"
            try:
                words = self.machine(host).attempt(query).text.split()
            except Unreachable as error:
                self.skipped[host] = error.message
                return "it doesn't answer"
            pids = ", ".join(filter(str.isdigit, words))
            return pids and f"processes {pids} use its GPUs"

        return {host: text for host, text in on_each(hosts, look).items() if text}

    def drain_keeper(self, host: str) -> str:
        """The host whose journal remembers that this one was drained."""
        return self.controller

    # Hooks for the journal and a revert.

    def journalled_hosts(self) -> list[str]:
        """Every host on which `stages` may change a setting. A revert looks only at these."""
        return []

    def journal_store(self, host: str) -> Setting:
        """Where a host's journal is kept."""
        path = f"{JOURNALS}/{self.cluster.scheduler}-{short_name(host)}.json"
        return HostFile(self.machine(host), path, 0o600)

    def setting(self, host: str, kind: str, name: str) -> Setting:
        """The setting that a journal's entry names. Raises Refused for an unknown kind."""
        if kind != HostFile.kind:
            raise Refused(f"the journal of {host} holds a '{kind}', which this gpulane can't undo")
        return HostFile(self.machine(host), name)

    def undone_for_nodes(self, setting: Setting, now: str | None, undone: str | None) -> str | None:
        """The value `now`, with only the part about `self.nodes` as it is in `undone`.

        A revert that leaves out some hosts asks this of each setting.
        """
        return undone if setting.host in self.nodes or not self.is_trial else now

    def revert_stages(self, changes: list[Change]) -> list[Phase]:
        """The order in which to make a revert's changes, with the drains and restarts they need.

        It may add to `consequences`. After an interrupted run some restarts may be owed, even if
        there are no changes.
        """
        stages = {}
        for host in self.journalled_hosts():
            own = [change for change in changes if change.setting.host == host]
            names = self.journal(host).content.restarts
            restarts = [self.restart(host, name.removeprefix("restart ")) for name in names]
            if own or any(map(self.owes, restarts)):
                drains = [host] if restarts and host in self.nodes else []
                stages[host] = Stage(changes=own, actions=restarts, drains=drains)
        rolling = Rolling(stages={host: stage for host, stage in stages.items() if stage.drains})
        return [*(stage for stage in stages.values() if not stage.drains), rolling]

    # For hooks to use.

    def machine(self, host: str) -> Machine:
        """The means to run scripts on a host, or in WORKSPACE."""
        if host not in self._machines:
            made = Machine(host, self.cluster.access, self.kept_variables)
            self._machines.setdefault(host, made)
        return self._machines[host]

    def journal(self, host: str) -> Journal:
        """A host's journal, which is read once. Raises Refused if it is damaged or too new."""
        if host not in self._journals:
            self._journals.setdefault(host, Journal(self.journal_store(host)))
        return self._journals[host]

    def skip(self, host: str, reason: str) -> None:
        """Leave a node that is down out of the plan."""
        self.skipped[host] = reason
        del self.nodes[host]
        self.gpu_nodes.pop(host, None)

    def heard_hosts(self) -> list[str]:
        """The hosts whose journals have been read."""
        return list(self._journals)

    def owes(self, action: Action) -> bool:
        """Whether an interrupted apply or revert still has this action to run."""
        content = self.journal(action.host).content
        return action.name in (*content.pending, *content.due)


def on_each(hosts: Iterable[str], look: Callable[[str], T]) -> dict[str, T]:
    """Call `look` for several hosts at once, and give its results by host."""
    names = list(hosts)
    pool = ThreadPoolExecutor(_HOSTS_AT_ONCE)
    try:
        return dict(zip(names, pool.map(look, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


class SetupDescriptor(Protocol):
    """What is needed here of a scheduler's descriptor, whose class lies in a higher layer."""

    @property
    def title(self) -> str: ...

    @property
    def setup(self) -> Callable[[], type[Setup]] | None: ...


class Setups:
    """The set-ups of the installed schedulers, each imported only when it is asked for.

    `describe` gives the descriptor for one of `names`, or raises BadInput.
    """

    def __init__(self, names: Sequence[str], describe: Callable[[str], SetupDescriptor]) -> None:
        self.names = names  # of all schedulers, with a set-up or not
        self.describe = describe

    def named(self, name: str) -> type[Setup]:
        """The set-up of this scheduler. Raises BadInput if it has none, or that can't be loaded."""
        if name not in self.names:
            raise BadInput(f"unknown scheduler '{name}'", fix=did_you_mean(name, self.offered()))
        descriptor = self.describe(name)
        if descriptor.setup is None:
            fix = f"Choose from: {', '.join(self.offered())}."
            raise BadInput(f"gpulane can't set up {descriptor.title}", fix=fix)
        try:
            return descriptor.setup()
        except Exception as error:  # another package's code may raise anything
            raise BadInput(f"the set-up for '{name}' can't be loaded: {error}") from error

    def offered(self) -> list[str]:
        """The names of the schedulers that have a set-up. It imports none of them."""
        names = []
        for name in self.names:
            with suppress(BadInput):  # a broken plug-in must not stop work on other schedulers
                if self.describe(name).setup:
                    names.append(name)
        return names

    def load_all(self) -> dict[str, type[Setup]]:
        """Every set-up that loads, by its scheduler's name."""
        loaded = {}
        for name in self.names:
            with suppress(BadInput):
                loaded[name] = self.named(name)
        return loaded
