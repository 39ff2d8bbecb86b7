"""Read the pool's machines from condor_status."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpulane.gpu.card import Gpu, Holder, Host
from gpulane.gpu.drain import Drain
from gpulane.schedulers.htcondor import discovery, drain_records
from gpulane.schedulers.htcondor.drain_records import DRAIN_MARK, DrainRecord
from gpulane.targets.capacity import with_state

_PLAIN = "Machine,TotalCpus,TotalMemory,TotalDisk,HasContainer,Start,IS_GLIDEIN,GLIDEIN_Site"
_OF_GPU_SLOTS = (
    "SlotType|State|RemoteUser|JobId|(Assigned|Detected|Offline|Total|TotalSlot)GPUs|"
    "Draining|DrainReason|Requirements|"
    "(GPU|CUDA|MIG)[a-z0-9_]+"  # which has gpulane's own too
)
_HAS_GPUS = "(TotalGPUs > 0 || size(OfflineGPUs) > 0)"
# The names of the cards' own ads can't be known beforehand, so those slots are asked for whole.
SLOTS_SCRIPT = f"""\
ads=$(condor_status -long -constraint '{_HAS_GPUS}' && echo &&
    condor_status -long -attributes {_PLAIN} \\
        -constraint 'SlotID == 1 && DynamicSlot =!= true && {_HAS_GPUS} =!= true') || exit
printf '%s\\n' "$ads" | grep -iE '^(({_PLAIN.replace(",", "|")}|{_OF_GPU_SLOTS}) = |$)'"""
_OFFLINE = "the administrator has taken it offline"
_OFFLINE_SETTING = "OFFLINE_MACHINE_RESOURCE_GPUs"
LEAVING = "its startd is shutting down"
FALSE_START = "its START is false"
ROLLOUT = Drain(by="rollout", reason="an apply or a revert is changing it")
_CHANGING = ("Matched", "Preempting")
_TAKEN = ("Claimed", *_CHANGING)

Ad = dict[str, str]  # values as written, by name in lower case


def hosts(output: str, *, as_if_open: bool = False) -> list[Host]:
    """The machines in the output of SLOTS_SCRIPT, with the state of each GPU.

    `as_if_open` overlooks that a slot takes no jobs now, since a job may wait for it.
    """
    return [_host(name, own, as_if_open) for name, own in sorted(by_machine(output).items())]


def by_machine(output: str) -> dict[str, list[Ad]]:
    """The slots in condor_status's long output, by the name of their machine."""
    slots: dict[str, list[Ad]] = {}
    for ad in ads(output):
        slots.setdefault(text(ad, "machine"), []).append(ad)
    return slots


def fixed(slots: Sequence[Ad]) -> list[Ad]:
    """The slots that the configuration makes, without those that were split off for jobs."""
    return [ad for ad in slots if text(ad, "slottype") != "Dynamic"]


def gpu_ids(slots: Sequence[Ad]) -> list[str]:
    """The id of each of a machine's GPUs, offline ones too. A list made by hand is not detected."""
    return _ids(slots, "detectedgpus") or sorted(_ids(slots, "assignedgpus", "offlinegpus"))


def offline_ids(slots: Sequence[Ad]) -> list[str]:
    return _ids(slots, "offlinegpus")


def shares_of(slots: Sequence[Ad]) -> Counter[str]:
    """By id, how many jobs may share each card: the slots have it once for each share.

    DetectedGPUs can't tell, as it has repeats also where the startd has dropped them.
    """
    return Counter(id for ad in fixed(slots) for id in _listed(ad))


def drains_of(slots: Sequence[Ad]) -> list[DrainRecord]:
    """The machine's drains by 'gpulane node drain' and by the health check."""
    lines = (text(ad, drain_records.ATTRIBUTE.lower()) for ad in fixed(slots))
    records = dict.fromkeys(drain_records.records_in(";".join(lines)))
    return [record for record in records if record.by != drain_records.WISH]


def kept_back(slots: Sequence[Ad]) -> list[str]:
    """The ids of the cards that the site's own configuration keeps offline."""
    ours = {id for record in drains_of(slots) for id in record.ids}
    return [id for id in offline_ids(slots) if id not in ours]


def drain_reason(slots: Sequence[Ad]) -> str | None:
    """The reason of a condor_drain that is in force, which may be empty."""
    return next((text(ad, "drainreason") for ad in slots if ad.get("draining") == "true"), None)


def is_leaving(slots: Sequence[Ad]) -> bool:
    """Whether the startd exits once its jobs have ended, as after condor_off -peaceful."""
    is_closed = bool(slots) and all(ad.get("requirements") == "false" for ad in fixed(slots))
    return is_closed and drain_reason(slots) is None


def closure(slots: Sequence[Ad]) -> str | None:
    """Why the machine takes no jobs, if that is not gpulane's doing."""
    if (reason := drain_reason(slots)) is not None:
        return f"condor_drain: {reason or 'no reason given'}"
    if is_leaving(slots):
        return LEAVING
    if slots and all(is_false(ad.get("start", "")) for ad in fixed(slots)):
        return FALSE_START
    return None


def is_false(start: str) -> bool:
    """Whether START is false as it stands, also where a term of ours was added to that."""
    return bool(
        re.fullmatch(r"\(*false\)*( && [^|]*| && \(\(target\.requestgpus.*)?", start.lower())
    )


def all_drains(
    slots: Sequence[Ad], records: Sequence[DrainRecord], why_closed: str | None
) -> tuple[Drain, ...]:
    """Our drains and those of others. `why_closed` is why they keep the whole host out, if so."""
    theirs = [
        Drain(by="other", reason=f"{id} is in {_OFFLINE_SETTING}", gpu=id, is_whole=False)
        for id in kept_back(slots)
        if id.startswith(("GPU-", "MIG-"))
    ]
    if why_closed:
        theirs.append(Drain(by="other", reason=why_closed))
    return (*map(drain_of, records), *theirs)


def drain_of(record: DrainRecord) -> Drain:
    return Drain(
        by="command" if record.by == "command" else "health",
        reason=record.reason,
        gpu=record.gpu,
        is_whole=not record.ids,
    )


def _shown_drains(slots: Sequence[Ad]) -> tuple[Drain, ...]:
    """The drains that the slots show. A roll-out's covers the site's own START."""
    if any(DRAIN_MARK in ad.get("start", "") for ad in slots):
        return (*all_drains(slots, drains_of(slots), None), ROLLOUT)
    # Until its job has started or left, a slot refuses others, as one that shuts down does.
    is_passing = is_leaving(slots) and all(text(ad, "state") in _CHANGING for ad in fixed(slots))
    return all_drains(slots, drains_of(slots), None if is_passing else closure(slots))


def _host(name: str, slots: list[Ad], as_if_open: bool) -> Host:
    whole = {key: value for ad in slots for key, value in ad.items()}
    total = amount(whole, "totalgpus") or 0
    ids = gpu_ids(slots) or [f"CUDA{number}" for number in range(total)]
    host = discovery.described(ids, [f"{key} = {value}" for key, value in whole.items()])
    holders = [(id, holder) for ad in slots if (holder := _holder(ad)) for id in _listed(ad)]
    troubles = {}
    in_slots = [amount(ad, "totalslotgpus") for ad in fixed(slots)]
    if None not in in_slots and sum(filter(None, in_slots)) < total and gpu_ids(slots):
        assigned = _ids(slots, "assignedgpus")
        troubles = {id: "no slot offers it" for id in ids if id not in assigned}
    closable = [] if as_if_open else fixed(slots)
    drains = {id: why for ad in closable if (why := _why_closed(ad)) for id in _listed(ad)}
    shown = () if as_if_open else _shown_drains(slots)
    for drain in shown:
        if drain.by == "other" and drain.is_whole and drain.reason != FALSE_START:
            drains = dict.fromkeys(ids, drain.reason)
    drains |= dict.fromkeys(offline_ids(slots), _OFFLINE)
    for record in drains_of(slots):
        covered = [id for id in ids if id in record.ids or not record.ids]
        # A static slot takes no jobs while one of its cards is drained.
        static = (_listed(ad) for ad in slots if text(ad, "slottype") == "Static")
        covered += [id for own in static if set(own) & set(record.ids) for id in own]
        for id in covered:
            if as_if_open:
                drains.pop(id, None)
            else:
                drains[id] = f"drained: {record.reason}"
    shares = shares_of(slots)
    # Where a MIG card is listed for its slices, fewer cards than ids are left.
    names = ids if len(ids) == len(host.gpus) else [id for id in ids if not id.startswith("MIG-")]
    return replace(
        host,
        host=name,
        gpus=tuple(
            _as_it_is(replace(gpu, shares=shares[id] or 1), id, holders, troubles, drains)
            for gpu, id in zip(host.gpus, names, strict=True)
        ),
        drains=shown,
        cpus=amount(whole, "totalcpus"),
        memory_mib=amount(whole, "totalmemory"),
    )


def _is_taken(slot: Ad) -> bool:
    return text(slot, "state") in _TAKEN and text(slot, "slottype") != "Partitionable"


def _listed(slot: Ad) -> list[str]:
    """The ids of a slot's cards, each as often as it has them."""
    known = _ids([slot], "assignedgpus")
    return [id for id in re.findall(r"[\w./-]+", slot.get("assignedgpus", "")) if id in known]


def _holder(slot: Ad) -> Holder | None:
    """Who has a slot, if anyone. A claim outlasts its job for a while."""
    if text(slot, "state") == "Owner" and not _why_closed(slot):
        return Holder(text="its machine's owner (state Owner)")
    if not _is_taken(slot):
        return None
    user = text(slot, "remoteuser").partition("@")[0] or None
    if "jobid" in slot:
        return Holder.of(user, text(slot, "jobid"))
    return Holder(user=user, text=user or "a claim")


def _why_closed(slot: Ad) -> str | None:
    """Why a slot takes no jobs, if so."""
    if DRAIN_MARK in slot.get("start", ""):
        return f"its host is {DRAIN_MARK}"
    if slot.get("start") in ("false", f"(false) && MY.{drain_records.ALLOWS}"):
        return "its slot takes no jobs (START is false)"
    return "its slot takes no jobs (state Drained)" if text(slot, "state") == "Drained" else None


def _as_it_is(
    gpu: Gpu,
    own: str,
    holders: Sequence[tuple[str, Holder]],
    troubles: dict[str, str],
    drains: dict[str, str],
) -> Gpu:
    """The card with its state. A shared one is free while any of its shares is."""

    def is_it(id: str) -> bool:
        """Whether an id names this card: its own, its UUID, or the first part of that."""
        return id == own or (gpu.uuid or "").startswith(id)

    taken = [holder for id, holder in holders if is_it(id)]
    trouble, drain = (next((by[id] for id in by if is_it(id)), None) for by in (troubles, drains))
    gpu = with_state(gpu, taken, drain or trouble, drained=bool(drain))
    gpu = replace(gpu, kept_back=drain == _OFFLINE)
    return replace(gpu, state="free") if gpu.state == "busy" and len(taken) < gpu.shares else gpu


def ads(output: str) -> list[Ad]:
    return [ad for ad in map(_ad, output.split("\n\n")) if "machine" in ad]


def _ad(lines: str) -> Ad:
    pairs = re.findall(r"^(\w+) =(.*)", lines, re.MULTILINE)
    return {name.lower(): value.strip() for name, value in pairs}


def text(ad: Ad, name: str) -> str:
    return re.sub(r"\\([\\\"])", r"\1", ad.get(name, "").removeprefix('"').removesuffix('"'))


def _ids(slots: Sequence[Ad], *names: str) -> list[str]:
    lists = (ad.get(name, "") for name in names for ad in slots)
    return list(dict.fromkeys(id for each in lists for id in discovery.ids_in(each)))


def amount(ad: Ad, name: str) -> int | None:
    found = re.match(r"\d+", ad.get(name, ""))
    return int(found[0]) if found else None
