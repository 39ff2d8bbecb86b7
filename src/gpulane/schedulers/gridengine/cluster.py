"""Read qconf and qstat: the site's resources, its queues and the GPUs behind them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

from msgspec import Struct
from msgspec.structs import replace

from gpulane.cluster.hosts import short_name
from gpulane.errors import Refused, Unreachable, did_you_mean
from gpulane.gpu.card import Gpu, Holder, Host
from gpulane.gpu.catalogue import from_label, identify
from gpulane.gpu.drain import Drain, Drainer
from gpulane.schedulers.gridengine import drains, marks
from gpulane.schedulers.gridengine.settings import GridEngineSettings
from gpulane.targets.batch.cards import UNNAMED
from gpulane.targets.capacity import with_state
from gpulane.targets.settings import CardNames

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

COMPLEXES = "qconf -sc"
QUEUES = "qstat -f -F -r -xml -s rs -u '*'"
GPU_COUNTS = (
    *("gpu", "gpus", "ngpus", "num_gpu", "num_gpus", "gpu_card", "gpu_cards"),
    *("nvidia_gpus", "cuda"),
)
_GPU_MODELS = ("gpu_model", "gpu_type", "gputype", "gpu_name", "cuda.0.name")
_GPU_MEMORIES = ("gpu_memory", "gpu_mem", "gpu_ram", "gpumem", "cuda.0.totalMem")
_GPU_CAPABILITIES = ("gpu_capability", "gpu_compute_capability", "gpu_cc", "gpu_c")
_MEMORIES = ("m_mem_free", "mem_free", "mem", "rmem", "ram", "h_rss", "virtual_free", "h_vmem")
_TROUBLES = {
    "u": "can't be reached",
    "E": "is in an error state",
    "d": "is disabled",
    "s": "is suspended",
    "D": "is disabled by its calendar",
    "C": "is suspended by its calendar",
}


class Complex(Struct, frozen=True):
    """A resource that the site has defined: one line of `qconf -sc`."""

    name: str
    shortcut: str
    type: str
    requestable: str  # YES, NO or FORCED
    consumable: str  # NO; YES for each slot; JOB or HOST for once
    default: float = 0  # what a consumable takes for a job that doesn't ask

    @property
    def is_per_slot(self) -> bool:
        return self.consumable == "YES"


class Instance(Struct, frozen=True, kw_only=True):
    """A queue on one host."""

    name: str  # QUEUE@HOST
    host: Host  # what this queue offers of it, as if idle and well
    holders: tuple[Holder, ...]  # one for each GPU that is taken
    trouble: str | None
    is_drained: bool = False  # the trouble is only that it is disabled or drained
    is_off_hours: bool = False  # the trouble is only that its calendar has closed it
    drains: tuple[Drain, ...] = ()
    forced: tuple[tuple[str, str], ...]  # what a job must ask for to run here, with its value here
    most_time_s: int | None


class GridEngineCluster(Struct, frozen=True):
    """A site's resources and queue instances, and which resources stand for GPUs and memory."""

    complexes: dict[str, Complex]
    gpu: Complex | None
    memory: Complex | None
    instances: list[Instance]
    closed: list[Instance] = []  # those that access lists keep from this user

    def hosts(self) -> list[Host]:
        """Each host as it is now. Sites have queues for the day and for the night on one host."""
        return [_as_it_is(instance) for instance in self._widest(prefers_open=True)]

    def all_hosts(self) -> list[Host]:
        """The hosts, and with `no_access` those whose GPUs are only in closed queues."""
        hosts = {host.host or "": host for host in self.hosts()}
        usable = {name for name, host in hosts.items() if host.gpus}
        offering = [one for one in self.closed if one.host.gpus and one.host.host not in usable]
        for host in replace(self, instances=offering).hosts():
            names = (queue_of(one.name) for one in offering if one.host.host == host.host)
            hosts[host.host or ""] = replace(host, no_access=f"no access to {', '.join(names)}")
        return [hosts[name] for name in sorted(hosts)]

    def idle_hosts(self) -> list[Host]:
        return [instance.host for instance in self._widest()]

    def with_gpus_only_in(self, names: Container[str]) -> GridEngineCluster:
        """Take the GPUs from all queue instances but these, which qselect has named.

        On a full host, qstat doesn't show that a queue allows no GPUs.
        """
        instances = [
            one if one.name in names else replace(one, host=replace(one.host, gpus=()), holders=())
            for one in self.instances
        ]
        return replace(self, instances=instances)

    def usable_after_drains(self, usable: Iterable[str]) -> set[str]:
        """The queue instances that qselect says the user may use, and those that a drain hides.

        Our drains close a host to all, so its queues are judged by their other hosts, if any.
        """
        names = set(usable)
        hidden = {
            one.name
            for one in self.instances
            if any(drain.by in ("command", "rollout") for drain in one.drains)
        }
        others = {one.name for one in self.instances} - hidden
        barred = {queue_of(name) for name in others} - {queue_of(name) for name in names}
        return names | {name for name in hidden if queue_of(name) not in barred}

    def _widest(self, *, prefers_open: bool = False) -> list[Instance]:
        """For each host, the queue that offers most of it.

        With `prefers_open`, one that its calendar has closed gives way to any with as many GPUs.
        """

        def rank(one: Instance) -> tuple[int, bool, int, bool]:
            gives_way = prefers_open and one.is_off_hours
            return len(one.host.gpus), not gives_way, one.host.cpus or 0, not one.trouble

        ranked = sorted(self.instances, key=rank)
        best = {instance.host.host or "": instance for instance in ranked}
        return [best[name] for name in sorted(best)]


def parse_cluster(
    table: str, queues: str, settings: GridEngineSettings, quotas: str = ""
) -> GridEngineCluster:
    """Read COMPLEXES, QUEUES and `drains.QUOTAS`. Each is empty if the site has denied it."""
    rows = [line.split() for line in table.splitlines() if not line.startswith("#")]
    complexes = {row[0]: parse_complex(row) for row in rows if len(row) >= 8}
    if not complexes:  # the usual ones are assumed, and qsub judges
        names = (settings.gpu_resource or GPU_COUNTS[0], settings.memory_resource or "mem_free")
        complexes = {name: Complex(name, name, "INT", "YES", "YES") for name in names}
    gpu = _resource(complexes, settings.gpu_resource, GPU_COUNTS)
    memory = _resource(complexes, settings.memory_resource, _MEMORIES)
    cluster = GridEngineCluster(complexes, gpu, memory or complexes.get("mem_free"), [])
    lists = list(parse_xml(queues).iter("Queue-List")) if queues else []
    held: dict[str, list[Holder]] = {}
    for element in lists:
        name = element.findtext("name", "")
        for key in (name, name.partition("@")[2]):
            held.setdefault(key, []).extend(_holders(element, gpu))
    closing = drains.parse_quotas(quotas)
    instances = [_instance(one, cluster, held, settings.cards, closing) for one in lists]
    return replace(cluster, instances=instances)


def queue_of(instance: str) -> str:
    """The queue in an instance's name, QUEUE@HOST."""
    return instance.partition("@")[0]


def parse_complex(row: Sequence[str]) -> Complex:
    """Read the words of a line of `qconf -sc`."""
    return Complex(row[0], row[1], row[2], row[4], row[5], _amount(row[6]))


def requested(text: str | None) -> float:
    """The amount in a job's request. A bare `-l gpu` shows as TRUE, and counts as 1."""
    return 1 if (text or "").strip().upper() == "TRUE" else _amount(text)


def parse_xml(text: str) -> Element:
    from xml.etree.ElementTree import ParseError, fromstring

    try:
        # Job names may hold control characters, which Grid Engine doesn't escape.
        return fromstring(re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", text.strip()))
    except ParseError as error:
        raise Unreachable(f"qstat's answer can't be read: {text[:200]!r} ({error})") from None


def _resource(
    complexes: dict[str, Complex], named: str | None, usual: Iterable[str]
) -> Complex | None:
    if named and named not in complexes:
        raise Refused(
            f"Grid Engine has no resource '{named}'", fix=did_you_mean(named, list(complexes))
        )
    counted = {name.lower(): one for name, one in complexes.items() if one.consumable != "NO"}
    return complexes[named] if named else next((counted[n] for n in usual if n in counted), None)


def _holders(queue: Element, gpu: Complex | None) -> Iterator[Holder]:
    """The holder of each GPU that the queue's jobs hold."""
    if not gpu:
        return iter(())
    shares: Counter[Holder] = Counter()
    for job in queue.iter("job_list"):
        slots = int(job.findtext("slots", "1")) if gpu.is_per_slot else 1
        id = ".".join(filter(None, map(job.findtext, ("JB_job_number", "tasks"))))
        holder = Holder.of(job.findtext("JB_owner"), id, job.findtext("JB_name"))
        # Cluster Scheduler lets a job ask for its first task alone, with -scope master.
        amounts = [
            requested(request.text) * times
            for tag, times in (("hard_request", slots), ("master_hard_request", 1))
            for request in job.iter(tag)
            if request.get("name") in (gpu.name, gpu.shortcut)
        ]
        shares[holder] += sum(map(round, amounts or [gpu.default * slots]))
    return shares.elements()


def _instance(
    queue: Element,
    cluster: GridEngineCluster,
    held: dict[str, list[Holder]],
    names: CardNames,
    closing: dict[str, list[marks.Mark]],
) -> Instance:
    name = queue.findtext("name", "")
    host = name.partition("@")[2]
    resources = {found.get("name", ""): found for found in queue.iter("resource")}
    values = {key: (found.text or "").strip() for key, found in resources.items()}
    free, holders = 0, []
    if cluster.gpu and (counter := resources.get(cluster.gpu.name)) is not None:
        free = max(0, round(_amount(counter.text)))
        holders = held[name if counter.get("type", "").startswith("q") else host]
    state = queue.findtext("state") or ""
    troubles = [f"{name} {said}" for key, said in _TROUBLES.items() if key in state][:1]
    own = closing.get(short_name(host), []) + marks.parse(values.get(marks.DRAIN, ""))
    found = [Drain(by=cast(Drainer, by), gpu=gpu, reason=reason) for by, gpu, reason in own]
    found += [Drain(by="other", reason=text, is_down="u" in state) for text in troubles]
    if reasons := "; ".join(dict.fromkeys(reason for _, _, reason in own)):
        troubles.append(f"{host} is drained: {reasons}")
    return Instance(
        name=name,
        host=Host(
            host=host,
            gpus=(_card(names.of(host, queue_of(name)), values),) * (free + len(holders)),
            cpus=int(queue.findtext("slots_total") or 0),
            memory_mib=size_mib(values.get("mem_total")),
        ),
        holders=tuple(holders),
        trouble=", and ".join(troubles) or None,
        is_drained=bool(troubles) and not {"u", "E"} & set(state),
        is_off_hours=not own and _TROUBLES.keys() & set(state) in ({"C"}, {"D"}),
        drains=tuple(found),
        forced=tuple(
            (key, value)
            for key, value in sorted(values.items())
            if key in cluster.complexes and cluster.complexes[key].requestable == "FORCED"
        ),
        most_time_s=seconds(values.get("h_rt")),
    )


def _card(told: str | None, values: dict[str, str]) -> Gpu:
    """A queue instance's card: as the target is told, or as its resources describe it."""

    def first(keys: Iterable[str]) -> str | None:
        return next((values[key] for key in keys if values.get(key, "NONE") != "NONE"), None)

    if told:
        return from_label(told)
    # Some sites have a flag for each model instead.
    flags = (key for key, value in values.items() if value == "1.000000" and identify(key))
    name = first(_GPU_MODELS) or next(flags, UNNAMED)
    memory, capability = size_mib(first(_GPU_MEMORIES)), _amount(first(_GPU_CAPABILITIES))
    known = identify(name, memory)
    return Gpu(
        name=name,
        memory_mib=memory or (known.most_mib if known else None),
        capability=f"{capability:.1f}" if 1 <= capability < 30 else from_label(name).capability,
    )


def _as_it_is(instance: Instance) -> Host:
    """The host with its cards' states. They are only counted, so taken ones come first."""
    cards = (replace(gpu, kept_back=instance.is_off_hours) for gpu in instance.host.gpus)
    gpus = (
        with_state(gpu, instance.holders[at:][:1], instance.trouble, drained=instance.is_drained)
        for at, gpu in enumerate(cards)
    )
    return replace(instance.host, gpus=tuple(gpus), drains=instance.drains)


def _amount(text: str | None) -> float:
    found = re.match(r"-?\d+(\.\d+)?", (text or "").strip())
    return float(found[0]) if found else 0


def size_mib(text: str | None) -> int | None:
    """Read a size. A bare number is in GiB, MiB or bytes, whichever could be a card's memory."""
    amount, unit = _amount(text), (text or "")[-1:].upper()
    scales = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}
    bare = 2**10 if amount < 1000 else 1 if amount < 10**6 else 2**-20
    return round(amount * scales.get(unit, bare)) or None


def seconds(text: str | None) -> int | None:
    """Read `[DAYS:]HOURS:MINUTES:SECONDS`. None for `infinity`."""
    if not re.fullmatch(r"\d+(:\d+){0,3}", text or ""):
        return None
    numbers = reversed((text or "").split(":"))
    return sum(int(n) * unit for n, unit in zip(numbers, (1, 60, 3600, 86400), strict=False))
