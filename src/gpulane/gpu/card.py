"""What a host has, and what a job asks of it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpulane.gpu.drain import Drain

Version = tuple[int, int]


def version_text(version: Version) -> str:
    """A version as people write it, such as 8.6."""
    return f"{version[0]}.{version[1]}"


def unpack_cuda(packed: int) -> Version:
    """Split the single number that CUDA gives as its version: 12040 is 12.4."""
    return packed // 1000, packed % 1000 // 10


class Holder(Struct, frozen=True, kw_only=True):
    """A job that holds a card. None stands for what the scheduler doesn't tell."""

    user: str | None = None  # or a namespace, where jobs have no user
    job: str | None = None  # the scheduler's own id
    name: str | None = None
    text: str  # all that in a few words

    @classmethod
    def of(cls, user: str | None, job: str, name: str | None = None) -> Holder:
        """A scheduler's job, in the usual words: "job 12 (train) of kim"."""
        text = f"job {job}" + (f" ({name})" if name else "") + (f" of {user}" if user else "")
        return cls(user=user, job=job, name=name, text=text)


class Gpu(Struct, frozen=True, kw_only=True):
    """A card or a MIG slice. None stands for what the source doesn't tell."""

    name: str
    memory_mib: int | None = None
    uuid: str | None = None
    capability: str | None = None
    index: int | None = None  # in PCI order; a slice has none
    parent: str | None = None  # the UUID of a slice's card
    exclusive: bool = False  # the compute mode admits one process at a time
    shares: int = 1  # how many jobs the site means to share this card
    state: Literal["free", "busy", "unhealthy"] | None = None
    holder: str | None = None  # who holds it, or what is wrong with it
    holders: tuple[Holder, ...] = ()  # the jobs on it, as far as they can be seen
    drained: bool = False  # it is unhealthy only as someone has taken it out of service
    kept_back: bool = False  # that is the site's own configuration or calendar, and no drain
    held_by: tuple[tuple[str, int], ...] = ()  # your own tasks on it, as job id and task index
    used_mib: int | None = None
    utilization: int | None = None  # percent


class Host(Struct, frozen=True, kw_only=True):
    """One machine and its GPUs. `cuda` is the newest CUDA version that its driver runs."""

    host: str | None = None
    driver: str | None = None
    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()
    cpus: int | None = None
    memory_mib: int | None = None
    simulated: bool = False
    uncounted: bool = False  # it is likely to have GPUs, which its scheduler doesn't count
    trouble: str | None = None  # why an uncounted host is out of service
    drained: bool = False  # that is only as someone has taken it out
    drains: tuple[Drain, ...] = ()  # why it or its cards are out, as far as the scheduler tells
    no_access: str | None = None  # why this user's jobs can't run there, though it is in service


class GpuRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The GPUs that one task needs on one host."""

    count: int = 1
    models: tuple[str, ...] = ()  # any of these, as written
    memory_mib: int | None = None  # at least, on each, as asked: 40GB is 40960
    memory_is_nominal: bool = False  # the size on the box, which cards report a little under
    min_capability: Version | None = None
    max_capability: Version | None = None
    cuda: Version | None = None
    share: bool = False  # other sharing tasks may use the rest of the card's memory

    @property
    def has_terms(self) -> bool:
        """Whether it says more than a number."""
        return self != GpuRequest(count=self.count)
