"""Make a drained node's GPUs compute, before it takes jobs again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from gpulane.checks.probe.record import Record, find_records
from gpulane.checks.probe.run import Options, in_turns, script
from gpulane.cluster.changes import StepFailed
from gpulane.cluster.hosts import compress
from gpulane.cluster.model import Group
from gpulane.cluster.setup import Setup, on_each
from gpulane.errors import Refused
from gpulane.job.units import counted
from gpulane.transport.shell import Reply

Run = Callable[[str, float], Reply]  # runs a script on a node, which may be silent for so long

OPTIONS = Options(size=512)
FIX = "Run 'gpulane doctor --compute' there."
_HAS_PYTHON = "command -v python3 || command -v python || ls /usr/libexec/platform-python"
_LISTING_S = 60
_HUNG = f"its driver did not answer within {_LISTING_S} seconds"
_IDLE_MIB = 1024  # more than this in use shows a process that a container hides
_LIST = f"""timeout {_LISTING_S} sh -c 'nvidia-smi -L
    nvidia-smi --query-compute-apps=gpu_uuid --format=csv,noheader
    nvidia-smi --query-gpu=uuid,memory.used,compute_mode --format=csv,noheader,nounits' """


class NodeDevice(Struct, frozen=True):
    """A card or a slice, as its node's driver lists it."""

    uuid: str
    card: str  # its own UUID, or its card's
    is_held: bool  # a process uses that card
    is_exclusive: bool  # a context on it shuts out every other

    def is_among(self, starts: Iterable[str]) -> bool:
        """Whether one of these starts of UUIDs names it or its card."""
        return any(uuid.startswith(tuple(starts)) for uuid in (self.uuid, self.card))


def can_compute(setup: Setup, host: str) -> bool:
    """Whether the file gives the host GPUs that are meant to compute."""
    return host in setup.gpu_nodes and setup.nodes[host].compute_mode != "prohibited"


def require_python(setup: Setup, hosts: Iterable[str]) -> None:
    """Raise Refused if the probe couldn't compute on these hosts, which would so stay drained."""
    provable = [host for host in hosts if can_compute(setup, host) and setup.has_login(host)]
    replies = on_each(provable, lambda host: setup.machine(host).attempt(_HAS_PYTHON))
    if lacking := [host for host, reply in replies.items() if reply.code]:
        raise Refused(
            "a drained node returns only after its GPUs have computed, which needs Python",
            where=compress(lacking),
            fix="Install python3 there.",
        )


def prove(setup: Setup, host: str) -> str:
    """Compute on each card and MIG slice of an idle host, and say so. Raises StepFailed."""
    unused = tuple(setup.unused_gpus(host))

    def run(script: str, patience_s: float) -> Reply:
        if setup.node_control and not setup.has_login(host):
            return setup.node_control(setup).run_on(host, script, patience_s)
        return setup.machine(host).attempt(script, patience_s=patience_s, is_private=True)

    try:
        devices = devices_on(run)
        require_all(devices, setup.nodes[host], len(unused))
        uuids = [device.uuid for device in devices if not device.is_among(unused)]
        compute(run, uuids, OPTIONS)
    except StepFailed as error:
        raise StepFailed(error.message, where=host, fix=FIX) from None
    return f"{counted(len(uuids), 'GPU')} computed"


def listed_uuids(listing: str) -> list[str]:
    """The UUIDs of cards and slices in the output of nvidia-smi -L, in its order."""
    return re.findall(r"\(UUID: ((?:GPU|MIG)-[\w/-]+)\)", listing)


def devices_on(run: Run) -> list[NodeDevice]:
    """A node's slices, and its cards that have none. Raises StepFailed."""
    reply = run(_LIST, _LISTING_S + 30)
    if not (uuids := listed_uuids(reply.text)):
        said = reply.text.strip().partition("\n")[0] or reply.complaint
        raise StepFailed(_HUNG if reply.code == 124 else f"nvidia-smi fails: {said}")
    used = re.findall(r"(?m)^(GPU-[\w-]+), (\d+),", reply.text)
    exclusive = re.findall(r"(?mi)^(GPU-[\w-]+), .*, exclusive", reply.text)
    held = set(re.findall(r"(?m)^(GPU-[\w-]+)$", reply.text))
    held |= {uuid for uuid, mib in used if int(mib) > _IDLE_MIB}
    return [
        NodeDevice(uuid, card, card in held, card in exclusive)
        for uuid, card in cards_of(uuids).items()
    ]


def cards_of(uuids: Sequence[str]) -> dict[str, str]:
    """For each slice and each card that has none, its card. Slices follow their card in `uuids`."""
    cards, card = {}, None
    for uuid, follower in zip(uuids, [*uuids[1:], ""], strict=False):
        card = uuid if uuid.startswith("GPU") else card
        if uuid != card or not follower.startswith("MIG"):
            cards[uuid] = card or uuid
    return cards


def require_all(devices: Sequence[NodeDevice], group: Group, excused: int) -> None:
    """Raise StepFailed if more than `excused` of the group's `gpus` are missing.

    It doesn't count the slices of `mig`, since a revert leaves other ones than the file has.
    """
    lists_slices = any(cards.is_slice for cards in group.gpus)
    found = len({device.uuid if lists_slices else device.card for device in devices})
    if found + excused < group.gpu_count:
        raise StepFailed(f"its driver shows {counted(found, 'GPU')}, not {group.gpu_count}")


def compute(run: Run, uuids: Sequence[str], options: Options) -> list[Record]:
    """Run the probe on these cards and slices. Raises StepFailed unless each computes."""
    turns = in_turns(uuids)
    if not turns:
        return []
    calls = "".join(f"(export CUDA_VISIBLE_DEVICES={','.join(turn)}; probe)\n" for turn in turns)
    patience_s = options.timeout_s * (len(uuids) + 3) + options.deep_patience_s(len(uuids))
    reply = run(f"probe() {{\n{script(options)}\n}}\n{calls}", patience_s)
    records = find_records(reply.text)
    if len(records) < len(turns):
        raise StepFailed(f"the probe gave no result: {reply.complaint}")
    for record, turn in zip(records, turns, strict=False):
        if fault := _fault(record, len(turn)):
            raise StepFailed(fault)
    return records


def _fault(record: Record, wanted: int) -> str | None:
    """Why the record doesn't show that this many GPUs compute."""
    if record.error:
        return f"CUDA doesn't start: {record.error}"
    if not record.python:
        return "its GPUs can't be tried without Python 3.6 or newer"
    for gpu in record.gpus:
        if gpu.status != "computed":
            return f"{gpu.model} {gpu.uuid} did not compute: {gpu.error}"
    return (
        f"CUDA sees {len(record.gpus)} of its {wanted} GPUs" if len(record.gpus) < wanted else None
    )
