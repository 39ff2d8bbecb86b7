"""Read -l and -pe requests, whose names and meaning each site chooses."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from gpulane.config.value import Value
from gpulane.formats.reader import (
    HINTS_AT_A_GPU,
    MIB,
    NUMBER,
    TIME_RIVALS,
    Reading,
    brief,
    rounded_up,
)
from gpulane.job.units import parse_version
from gpulane.schedulers.gridengine.format.options import QsubOption

# The names that sites give to the number of GPUs, and to a card that is asked for by name.
_COUNT = re.compile(r"n?gpus?|num_gpus?|gpu_(?:card|count)s?|(?:gpu_)?cuda|nvidia_gpus?|gpgpu")
_MODEL = re.compile(
    r"(?:nvidia_|tesla_|gpu_|coproc_)?((?:[akpvhlb]|gh|gtx_?|rtx_?a?)[0-9]{2,4}(?:ti|s)?|[tl]4)"
)
_MODEL_NAMES = ("gpu_type", "gputype", "gpu_model", "gpu_name", "cuda_name")
_GPU_MEMORY = ("gpu_memory", "gpu_mem", "gpu_ram", "gpumem", "cuda_memory")
_CAPABILITY = ("gpu_c", "compute_cap", "gpu_compute_capability", "cuda_capability")
_OF_THE_CARD = (*_MODEL_NAMES, *_GPU_MEMORY, *_CAPABILITY)
_MEMORY = (
    *("h_vmem", "s_vmem", "mem_free", "mf", "m_mem_free", "mem", "memory", "rmem", "tmem"),
    *("mem_req", "mem_per_core", "h_data", "h_rss", "virtual_free", "vf", "ram_free"),
)
# Node types of ABCI and TSUBAME, with their GPUs. The value is a number of nodes.
_NODE_TYPES = {
    "rt_f": 4,
    "rt_g.large": 4,
    "rt_g.small": 1,
    "rt_af": 8,
    "rt_ag.small": 1,
    "f_node": 4,
    "h_node": 2,
    "q_node": 1,
    "s_gpu": 1,
    "node_f": 4,
    "node_h": 2,
    "node_q": 1,
    "gpu_1": 1,
}
# A queue or parallel environment that is named for GPUs, perhaps with a model.
_GPU_PLACE = re.compile(r"(?<!no)(?<!non)(?<!no[-_])gpus?(?:[-_](\w+))?", re.IGNORECASE)


class ResourceRequest(NamedTuple):
    """One NAME[=VALUE] of an -l option."""

    name: str
    value: str | None
    where: str

    @property
    def text(self) -> str:
        request = self.name if self.value is None else f"{self.name}={self.value}"
        return f"-l {shlex.quote(request)}"


def requests(options: Iterable[QsubOption]) -> dict[str, ResourceRequest]:
    """The hard requests by their names in lower case. The last of a name counts."""
    found = {}
    for option in options:
        if option.name == "-l" and not option.is_soft:
            for item in filter(None, re.split(r"[,\s]", option.values[0])):
                name, equals, value = item.partition("=")
                found[name.lower()] = ResourceRequest(name, value if equals else None, option.where)
    return found


def asks_for_gpus(name: str) -> bool:
    """Whether a resource of this name is, at some site, a request for GPUs."""
    name = name.lower()
    return bool(_COUNT.fullmatch(name) or _MODEL.fullmatch(name)) or name in _NODE_TYPES


def per_slot_table(qconf_sc: str) -> dict[str, bool]:
    """Whether each resource is counted per slot, by name and shortcut, from `qconf -sc`."""
    table = {}
    for columns in map(str.split, qconf_sc.split("\n")):
        if len(columns) >= 6 and not columns[0].startswith("#"):
            # Queue limits such as h_vmem grow with the slots even when nothing is counted.
            is_limit = columns[5] == "NO" and columns[0].startswith(("h_", "s_"))
            table[columns[0].lower()] = table[columns[1].lower()] = columns[5] == "YES" or is_limit
    return table


class SiteResources:
    """Reads a script's slots and -l requests, guessing their meaning from their names."""

    def __init__(self, reading: Reading, options: list[QsubOption]) -> None:
        self._reading = reading
        self._left = requests(options)
        hard = [option for option in options if not option.is_soft]
        self._environment = next((o for o in reversed(hard) if o.name == "-pe"), None)
        # What can't be read is the site's to judge.
        for name, request in list(self._left.items()):
            if request.where in reading.unread:
                reading.keep(request.text, request.where)
                del self._left[name]
        self._queue = next((o for o in reversed(hard) if o.name == "-q"), None)
        self._slots = 1

    def read(self) -> None:
        """Set the keys that the requests stand for, and keep the rest for Grid Engine."""
        self._read_slots()
        self._read_time()
        self._read_memory()
        self._read_gpu_count()
        self._read_card()
        self._read_image()
        for request in self._left.values():
            is_named = "gpus.count" in self._reading.places or request.name.lower() in _OF_THE_CARD
            if not is_named and re.search("gpu|cuda|nvidia|tesla", request.name, re.IGNORECASE):
                self._reading.warn_away(request.where, f"{brief(request.text)} {HINTS_AT_A_GPU}")
            unless = ("hosts",) if request.name in ("h", "hostname") else ()
            self._reading.keep(request.text, request.where, unless=unless)

    @cached_property
    def _per_slot(self) -> dict[str, bool]:
        """Whether each resource is counted per slot, as far as the site can be asked."""
        return per_slot_table(self._reading.ask(("qconf", "-sc")) or "")

    def _take(self, names: Iterable[str], key: str) -> list[ResourceRequest]:
        """Take the requests of these names, and keep each as written in place of `key`."""
        taken = [self._left.pop(name) for name in names if name in self._left]
        for request in taken:
            self._reading.keep(request.text, request.where, key)
        return taken

    def _read_slots(self) -> None:
        if not (option := self._environment):
            return
        least = re.split(r"[-,]", option.values[1])[0] or "1"
        self._slots = Value(least, option.where).whole(1, 1_000_000)
        self._reading.set("cpus", option.where, cpus=self._slots)
        self._reading.keep(option.text, option.where, "cpus")

    def _read_time(self) -> None:
        if not (request := self._left.pop("h_rt", None) or self._left.pop("s_rt", None)):
            return
        is_hard = request.name.lower() == "h_rt"
        self._reading.keep(
            request.text, request.where, "time", unless=TIME_RIVALS if is_hard else ()
        )
        if seconds := _seconds(request):
            self._reading.set("time", request.where, time_s=seconds)

    def _read_memory(self) -> None:
        """Read the largest of the requests for memory."""
        for request in self._take(_MEMORY, "memory"):
            each = _mib(request)
            is_per_slot = request.name == "mem_per_core" or self._is_per_slot(request, usually=True)
            mib = rounded_up(each * (self._slots if is_per_slot else 1))
            if mib > (self._reading.job.memory_mib or 0):
                self._reading.set("memory", request.where, memory_mib=mib)

    def _is_per_slot(self, request: ResourceRequest, *, usually: bool) -> bool:
        """Whether the site counts this request per slot. If it can't be asked, warn and guess."""
        if self._slots == 1:
            return usually
        if (answer := self._per_slot.get(request.name.lower())) is not None:
            return answer
        self._reading.warn_away(
            request.where,
            f"{request.text} is per slot or per job as the site defines it (see qconf -sc); "
            f"it is read as per {'slot' if usually else 'job'}, with {self._slots} slots",
        )
        return usually

    def _read_gpu_count(self) -> None:
        reading = self._reading
        asked = self._take(list(filter(asks_for_gpus, self._left)), "gpus.count")
        for request in asked:
            if (count := self._count(request)) >= reading.job.gpus.count:
                reading.set("gpus.count", request.where, count=count)
            if count and (model := _MODEL.fullmatch(request.name.lower())):
                reading.set("gpus.model", request.where, models=(request.name[model.start(1) :],))
        if not asked:
            self._guess_gpus_from_place()

    def _guess_gpus_from_place(self) -> None:
        """Take a parallel environment or queue that is named for GPUs as one GPU per slot."""
        reading = self._reading
        for option in (self._environment, self._queue):
            if option and (found := _GPU_PLACE.search(option.values[0].partition("@")[0])):
                reading.set("gpus.count", option.where, count=self._slots)
                if found[1] and _MODEL.fullmatch(found[1].lower()):
                    reading.set("gpus.model", option.where, models=(found[1],))
                reading.warn_away(
                    option.where,
                    f"what {brief(option.text)} gives depends on the site; "
                    "it is read as one GPU per slot",
                )
                break

    def _count(self, request: ResourceRequest) -> int:
        """The GPUs that a request gives each node. It may also set the model or the nodes."""
        value = "true" if request.value is None else request.value.lower()
        if value == "true" and self._environment and _GPU_PLACE.search(self._environment.values[0]):
            return self._slots  # the request only says that the slots are GPUs
        if value in ("true", "false"):
            return _NODE_TYPES.get(request.name.lower(), 1) if value == "true" else 0
        # Some flavours name the device in brackets, and some sites ask by the card's name.
        if not (found := re.fullmatch(rf"({NUMBER})(?:\(.*\))?", value)):
            if not value:
                raise Value("", request.where).error(f"{request.text} needs a value")
            self._reading.set("gpus.model", request.where, models=_choices(request))
            return 1
        number = Fraction(found[1])
        if each := _NODE_TYPES.get(request.name.lower()):
            if number > 1:
                self._reading.set("nodes", request.where, nodes=int(number), spread=False)
                self._reading.keep(request.text, request.where, "gpus.count", "nodes")
            self._reading.warn_away(
                request.where, f"{request.name} is a site's node type, read as {each} GPUs a node"
            )
            return each
        is_per_slot = number.denominator > 1 or self._is_per_slot(request, usually=False)
        return rounded_up(round(number * (self._slots if is_per_slot else 1), 1))

    def _read_card(self) -> None:
        """Read the requests for a card's model, memory and capability."""
        reading = self._reading
        terms = [self._left[name] for name in _OF_THE_CARD if name in self._left]
        if terms and not reading.job.gpus.count:
            reading.warn(terms[0].where, f"{terms[0].text} describes a GPU, but none is requested")
            return
        listed = [
            name for name in _MODEL_NAMES if name in self._left and _choices(self._left[name])
        ]
        for request in self._take(listed, "gpus.model"):
            reading.set("gpus.model", request.where, models=_choices(request))
        for request in self._take(_GPU_MEMORY, "gpus.memory"):
            is_nominal = (request.value or "").upper().endswith(("G", "GB"))
            mib = rounded_up(_mib(request)) or None
            reading.set("gpus.memory", request.where, memory_mib=mib, memory_is_nominal=is_nominal)
        for request in self._take(_CAPABILITY, "gpus.capability"):
            dotted = re.sub(r"^([3-9]|1[0-9])([0-9])$", r"\1.\2", request.value or "")
            version = Value(dotted, request.where).parsed(parse_version)
            reading.set("gpus.capability", request.where, min_capability=version)

    def _read_image(self) -> None:
        request = self._left.get("docker_images")
        if request and (image := (request.value or "").strip("*")):
            self._reading.set("image", request.where, image=image)
            self._take(("docker", "docker_images"), "image")


def _choices(request: ResourceRequest) -> tuple[str, ...]:
    """The cards in a list such as `A100|V100`. Empty for an expression with ! or &."""
    if re.search(r"[!&]", request.value or ""):
        return ()
    return tuple(filter(None, (part.strip("*()") for part in (request.value or "").split("|"))))


def _mib(request: ResourceRequest) -> Fraction:
    """Parse a size. Upper-case units are binary, and lower-case ones decimal. 0 is no limit."""
    if (request.value or "").lower() == "infinity":
        return Fraction(0)
    if not (found := re.fullmatch(rf"({NUMBER})(?:([kmgtKMGT])[bB]?)?", request.value or "")):
        raise Value("", request.where).error(
            f"{brief(request.text)} is not a size", "Write it as in 16G."
        )
    unit = found[2] or " "
    base = Fraction(1024 if unit.isupper() else 1000)
    return Fraction(found[1]) * base ** " kmgt".index(unit.lower()) / MIB


def _seconds(request: ResourceRequest) -> int | None:
    """Parse SECONDS or HOURS:MINUTES:SECONDS. None is no limit."""
    text = request.value or ""
    if text.lower() == "infinity":
        return None
    fields = text.split(":")
    if len(fields) not in (1, 3) or not all(re.fullmatch(f"(?:{NUMBER})?", f) for f in fields):
        raise Value("", request.where).error(
            f"{brief(request.text)} is not a time", "Write seconds, or hours:minutes:seconds."
        )
    return rounded_up(sum(Fraction(f or 0) * 60**at for at, f in enumerate(reversed(fields))))
