"""Faults that the driver has written to the kernel log."""

from __future__ import annotations

import re

from msgspec import Struct

from gpulane.diagnosis.node import Node
from gpulane.gpu import symptoms
from gpulane.gpu.symptoms import Symptom

_RESET = "Drain the node and reset the card (nvidia-smi -r). Have it serviced if this returns."
_REBOOT = "Drain and reboot the node. Have the card serviced if this returns."
_LINK = (
    "An NVLink has failed. Drain the node and reset its cards (nvidia-smi -r). If this returns, "
    "have the links and their switches inspected."
)
# The Xid errors for which NVIDIA's catalogue asks for more than restarting the program. Others are
# a program's bug (13, 31, 43), or a memory error that the card has dealt with (63, 92, 94).
_XIDS: dict[int, Symptom | str] = {
    **dict.fromkeys((48, 64, 95, 140, 171, 172), symptoms.BAD_MEMORY),
    **dict.fromkeys((119, 120), symptoms.FIRMWARE_HUNG),
    **dict.fromkeys((46, 62, 109, 110, 143, 156, 158), _RESET),
    **dict.fromkeys((74, 136, 155), _LINK),
    54: "The card lacks its auxiliary power. Switch the node off and check the power cables.",
    78: "The virtual GPU can't start. Give the guest a driver that suits the host's.",
    79: symptoms.OFF_THE_BUS,
    151: "The keys of confidential computing failed to rotate. Restart the virtual machine.",
}
_NVLINK_5 = range(144, 151)  # each line says whether it is fatal
_RECOVERY = 154  # names what the errors before it call for
_UNNUMBERED = (symptoms.OFF_THE_BUS, symptoms.FIRMWARE_HUNG, symptoms.NOT_STARTED)


class LoggedFault(Struct, frozen=True):
    """A line of the log that blames a card."""

    line: str
    address: str | None  # of the card
    advice: Symptom | str


def logged_faults(node: Node) -> list[LoggedFault]:
    """One fault of each card: that it has left the bus, or else its first.

    The later ones are usually consequences of the first.
    """
    first: dict[str | None, LoggedFault] = {}
    for line in node.kernel_log or ():
        if advice := _advice(line):
            place = re.search(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\b", line.lower())
            address = f"{place[0]}.0" if place else None
            earlier = first.get(address)
            if not earlier or (advice is symptoms.OFF_THE_BUS and earlier.advice is not advice):
                first[address] = LoggedFault(line, address, advice)
    return list(first.values())


def _advice(line: str) -> Symptom | str | None:
    """What to do about a line of the log, or None if it blames no card."""
    xid = re.search(r"Xid \([^)]*\): (\d+)", line)
    if not xid:
        return next(iter(symptoms.matching(line, _UNNUMBERED)), None)
    number = int(xid[1])
    if number in _NVLINK_5:
        return None if re.search(r"(?i)\bnon-?fatal\b", line) else _LINK
    if number == _RECOVERY:
        action = re.search(r"\bto 0x\w+ \(([^)]*)\)", line)
        if action and action[1] == "None":
            return None
        return _REBOOT if action and "Reboot" in action[1] else _RESET
    return _XIDS.get(number)


def fault_in_log(node: Node, address: str | None = None) -> LoggedFault | None:
    """The first fault of the card at this PCI address, or of any card."""
    return next((one for one in logged_faults(node) if address in (None, one.address)), None)
