"""What a plan is made of: settings to change and actions to run, grouped in stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import ClassVar, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from gpulane.backoff import Backoff
from gpulane.errors import GpulaneError

# What must be named in --allow: someone gains access, a name that is in use stops working, or
# workloads are locked out.
Consent = Literal["access", "names", "lockout", "unchecked"]
CONSENTS: tuple[Consent, ...] = get_args(Consent)
POLLING = Backoff(0.1, 30)  # how often to ask a scheduler or a host whether it is ready


class StepFailed(GpulaneError):
    """A change to a cluster failed, or could not be made on every node."""

    exit_code = 1


class Consequence(Struct, frozen=True, kw_only=True):
    """What a plan means for the site's users, in plain words."""

    kind: Consent | Literal["restart", "other"]
    text: str
    affected: int | None = None  # jobs or workloads, where they can be counted
    needs_consent: bool = False  # apply refuses it unless --allow names its kind


class Setting(ABC):
    """Text that lives on a host and can be replaced whole. None means that it doesn't exist."""

    kind: ClassVar[str]  # as journals name the class; see `Setup.setting`
    is_respelt: ClassVar[bool] = False  # it may read back in other words than were written

    def __init__(self, host: str, name: str) -> None:
        self.host = host
        self.name = name

    @abstractmethod
    def read(self) -> str | None:
        """Its value now."""

    @abstractmethod
    def write(self, value: str | None) -> None:
        """Make, replace or with None remove it. Raises StepFailed."""

    def change(self, edit: Callable[[str | None], str | None], layer: int = 0) -> list[Change]:
        """Read the value, and give the change that `edit` makes to it: a list of one or none."""
        before = self.read()
        after = edit(before)
        return [] if after == before else [Change(self, before, after, layer)]


class Change(Struct, frozen=True):
    """A setting's planned change, from the value that the plan saw."""

    setting: Setting
    before: str | None
    after: str | None
    layer: int = 0  # it may depend on lower layers, so a revert undoes those after it
    remarks: tuple[str, ...] = ()  # shown in the plan


class Action(Struct, frozen=True, kw_only=True):
    """Something to run on a host, such as a restart."""

    host: str
    name: str  # as plans show it, and as the journal remembers it
    run: Callable[[], object]
    effect: Literal["restart", "reboot"] | None = None
    remarks: tuple[str, ...] = ()  # shown in the plan
    lasting: str | None = None  # what it leaves that revert can't undo
    is_journalled: bool = True  # so that the next apply runs it, if this one is interrupted


class Stage(Struct, frozen=True, kw_only=True):
    """One step of a roll-out.

    The hosts in `drains` are drained together and become idle. Then the changes are made and the
    actions run. Each drained host is resumed once its GPUs have computed.
    """

    changes: list[Change] = []
    actions: list[Action] = []
    drains: list[str] = []
    confirms: list[str] = []  # hosts that must then offer the GPUs that the file gives them
    obliges: list[Action] = []  # later stages' actions that these changes make necessary

    @property
    def has_work(self) -> bool:
        return bool(self.changes or self.actions)


class Rolling(Struct, frozen=True, kw_only=True):
    """A stage for each of many nodes, taken several at a time as the nodes become idle.

    A node's stage drains that node or none. `shared` is what they need done in one place, such as
    on the controller, as plans show it. `share` gives the next part of that, from all the nodes
    that have been reached so far. It is called between a node's changes and its actions, for one
    node or for several at once, and never twice at a time.
    """

    stages: dict[str, Stage] = {}
    shared: Stage = Stage()
    share: Callable[[Collection[str]], Stage] | None = None
    installs: dict[str, Stage] = {}  # each comes before its node's stage; the plan adds them

    @property
    def hosts(self) -> list[str]:
        return list(self.installs | self.stages)

    def of(self, host: str) -> list[Stage]:
        """A node's stages, in order."""
        return [stages[host] for stages in (self.installs, self.stages) if host in stages]

    def without(self, hosts: Collection[str]) -> Rolling:
        stages, installs = (
            {host: stage for host, stage in table.items() if host not in hosts}
            for table in (self.stages, self.installs)
        )
        return replace(self, stages=stages, installs=installs)


Phase = Stage | Rolling


def flattened(phases: list[Phase]) -> list[Stage]:
    """All the stages, in the order in which a plan shows them."""
    stages = []
    for phase in phases:
        if isinstance(phase, Stage):
            stages.append(phase)
        else:
            stages += [phase.shared, *(stage for host in phase.hosts for stage in phase.of(host))]
    return stages


def drained_by(stages: Iterable[Stage]) -> dict[str, None]:
    """The hosts that these stages drain, each once and in order."""
    return dict.fromkeys(host for stage in stages for host in stage.drains)
