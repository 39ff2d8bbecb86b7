"""The contract for taking a node or a card out of service, and for bringing it back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from gpulane.gpu.drain import Drain, Drainer
from gpulane.transport.shell import Reply

if TYPE_CHECKING:
    from gpulane.cluster.setup import Setup

LIFTABLE: tuple[Drainer, ...] = ("command", "health")  # what `node return` may lift


class NodeState(Struct, frozen=True, kw_only=True):
    """What the scheduler knows of a node."""

    drains: tuple[Drain, ...] = ()
    uuids: tuple[str, ...] | None = None  # of its cards; None leaves it to the node's driver


class NodeControl(ABC):
    """How one scheduler takes nodes and cards out of service, for as long as an admin wants.

    These drains are kept in the scheduler or on the node, so every admin and the health check see
    the same ones, and they last through restarts. They are apart from a roll-out's, to which they
    are someone else's. Running jobs carry on. The methods raise StepFailed or Unreachable, and may
    be called for several hosts at once, from threads.
    """

    drains_cards: ClassVar[bool] = False  # whether one card can be out while the others work

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def states(self, hosts: Sequence[str]) -> dict[str, NodeState]:
        """The state of each of these hosts, in as few queries as the scheduler allows."""

    @abstractmethod
    def drain(self, host: str, drain: Drain) -> None:
        """Add a drain, and return once no further job can start on what it covers.

        It replaces an earlier one by the same drainer for the same `gpu`. Other drains of ours
        stay, and anyone else's is in force again after `lift`.
        """

    @abstractmethod
    def lift(self, host: str, drains: Sequence[Drain]) -> None:
        """Lift these drains, as `states` gave them, and none that has been added since."""

    def require_rights(self, host: str) -> None:
        """Raise unless this user could drain the host. It changes nothing."""
        self.run_on(host, "true", 60)

    def run_on(self, host: str, script: str, patience_s: float) -> Reply:
        """Run a POSIX shell script that may fail, as root on the node with all its cards in sight.

        The node may be drained, and jobs may run on it.
        """
        return self.setup.machine(host).attempt(script, patience_s=patience_s, is_private=True)
