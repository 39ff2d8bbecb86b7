"""Read the pool's machines from condor_status."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpulane.gpu.card import Gpu, Host
from gpulane.schedulers.htcondor import discovery
from gpulane.targets.capacity import with_state

_PLAIN = "Machine,TotalCpus,TotalMemory,TotalDisk,HasContainer,Start,IS_GLIDEIN,GLIDEIN_Site"
_OF_GPU_SLOTS = (
    "SlotType|State|RemoteUser|JobId|(Assigned|Detected|Offline)GPUs|(GPU|CUDA)[a-z0-9_]+"
)
# The names of the cards' own ads can't be known beforehand, so those slots are asked for whole.
SLOTS_SCRIPT = f"""\
ads=$(condor_status -long -constraint 'TotalGPUs > 0' && echo &&
    condor_status -long -attributes {_PLAIN} \\
        -constraint 'SlotID == 1 && DynamicSlot =!= true && (TotalGPUs > 0) =!= true') || exit
printf '%s\\n' "$ads" | grep -iE '^(({_PLAIN.replace(",", "|")}|{_OF_GPU_SLOTS}) = |$)'"""
_TAKEN = ("Claimed", "Matched", "Preempting")

Ad = dict[str, str]  # values as written, by name in lower case


def hosts(output: str) -> list[Host]:
    """The machines in the output of SLOTS_SCRIPT, with the state of each GPU."""
    slots: dict[str, list[Ad]] = {}
    for ad in ads(output):
        slots.setdefault(_text(ad, "machine"), []).append(ad)
    return [_host(name, own) for name, own in sorted(slots.items())]


def _host(name: str, slots: list[Ad]) -> Host:
    whole = {key: value for ad in slots for key, value in ad.items()}
    report = [f"{key} = {value}" for key, value in whole.items()]
    host = next((host for _, host in discovery.read(report)), Host())
    holders = dict(pair for ad in slots for pair in _holders(ad))
    offline = _ids(whole, "offlinegpus")
    return replace(
        host,
        host=name,
        gpus=tuple(_as_it_is(gpu, at, holders, offline) for at, gpu in enumerate(host.gpus)),
        cpus=amount(whole, "totalcpus"),
        memory_mib=amount(whole, "totalmemory"),
    )


def _holders(slot: Ad) -> Iterator[tuple[str, str]]:
    """The id of each card that a slot keeps from other jobs, with who or what holds it."""
    state, holder = _text(slot, "state"), None
    if state in _TAKEN and _text(slot, "slottype") != "Partitionable":
        job = f", HTCondor job {_text(slot, 'jobid')}" if "jobid" in slot else ""
        holder = (_text(slot, "remoteuser") or "a claim") + job
    elif state in ("Owner", "Drained"):
        holder = f"its slot takes no jobs (state {state})"
    return ((id, holder) for id in _ids(slot, "assignedgpus") if holder)


def _as_it_is(gpu: Gpu, position: int, holders: dict[str, str], offline: list[str]) -> Gpu:
    def is_this(id: str) -> bool:
        """Whether an id names this card: by its index, its UUID, or the first part of that."""
        return id == f"CUDA{position}" or (gpu.uuid or "").startswith(id)

    trouble = "the administrator has taken it offline" if any(map(is_this, offline)) else None
    holder = next((holder for id, holder in holders.items() if is_this(id)), None)
    return with_state(gpu, holder, trouble)


def ads(output: str) -> list[Ad]:
    return [ad for ad in map(_ad, output.split("\n\n")) if "machine" in ad]


def _ad(text: str) -> Ad:
    pairs = re.findall(r"^(\w+) =(.*)", text, re.MULTILINE)
    return {name.lower(): value.strip() for name, value in pairs}


def _text(ad: Ad, name: str) -> str:
    return ad.get(name, "").strip('"')


def _ids(ad: Ad, name: str) -> list[str]:
    return re.findall(r"\b(?:GPU-|MIG-|CUDA)[\w/-]+", ad.get(name, ""))


def amount(ad: Ad, name: str) -> int | None:
    found = re.match(r"\d+", ad.get(name, ""))
    return int(found[0]) if found else None
