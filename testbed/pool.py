"""What every pool provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from testbed.driver import DEEP_FAULTS

if TYPE_CHECKING:
    from testbed.bed import Bed

DRIVER_FAULTS = (
    "dead-gpu",
    "wrong-result",
    "lost-gpu",
    "missing-gpu",
    "driver-mismatch",
    "no-uvm",
    *DEEP_FAULTS,
)


class Pool(ABC):
    hostname = "node1"
    """The name of the first host, where commands run."""

    faults: tuple[str, ...] = DRIVER_FAULTS
    """The values of --fault that the pool can show."""

    sites: Mapping[str, str] = MappingProxyType({})
    """The values of --site, each with a line on how such a site differs from the plain pool."""

    cgroups = False
    """Whether the pool gets control groups of its own, as container daemons need."""

    def __init__(self, bed: Bed) -> None:
        self.bed = bed

    @abstractmethod
    def install(self) -> None:
        """Fetch or build what the pool needs. The namespaces do not exist yet."""

    @abstractmethod
    def start(self) -> None:
        """Start the daemons, add to `bed.env` and return once jobs can run."""

    def clear(self) -> None:  # noqa: B027 - a runtime has no queue
        """Return once no earlier job is queued or holds a GPU.

        A job's result is known a moment before its scheduler lets go of it.
        """
