"""Test a drained node's cards before its drains are lifted. Jobs may still run there."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from gpulane.checks.probe.judging import judge_deep
from gpulane.checks.probe.run import DEEP_TESTS, Options
from gpulane.cluster import proof
from gpulane.cluster.changes import StepFailed
from gpulane.cluster.health.live import faults_on
from gpulane.cluster.node_control import NodeControl
from gpulane.cluster.proof import NodeDevice
from gpulane.gpu.drain import Drain, is_among
from gpulane.job.units import counted


def try_cards(
    control: NodeControl, host: str, lifted: Sequence[Drain], kept: Sequence[Drain], asked: Options
) -> list[str]:
    """Test the cards that lifting these drains gives back, and say how it went. Raises StepFailed.

    `kept` are the host's other drains. A deep test that caused a drain is run again.
    """
    setup, run = control.setup, partial(control.run_on, host)
    group = setup.nodes[host]
    if group.compute_mode == "prohibited" or (group.says("gpus") and not group.gpus):
        return ["it has no GPU to try"]
    blamed = [drain.gpu for drain in lifted if drain.gpu]
    # The scheduler may count the very cards that are to return among those that it doesn't use.
    out = [*setup.unused_gpus(host), *(drain.gpu for drain in kept if drain.gpu)]
    out = list({gpu[:12]: gpu for gpu in out if not is_among(gpu, blamed)}.values())
    if faults := faults_on(control, host, out):
        raise StepFailed("; ".join(fault.reason for fault in faults))
    devices = proof.devices_on(run)
    gone = [gpu for gpu in out if not any(device.is_among([gpu]) for device in devices)]
    proof.require_all(devices, group, len(gone))
    chosen = [device for device in _returning(devices, lifted, kept) if not device.is_among(out)]
    for device in chosen:
        if device.is_held and device.is_among(blamed):
            raise StepFailed(f"{device.uuid} can't be tried while a process uses it or its memory")
    causes = {test for drain in lifted for test in _deep_causes(drain)}
    deep = tuple(test for test in DEEP_TESTS if test in causes or test in asked.deep)
    suspects = [device.uuid for device in chosen if device.is_among(blamed)]
    others = [device for device in chosen if not (device.is_held or device.uuid in suspects)]
    are_others_deep = bool(others and deep) and _needs_all(lifted, chosen, asked)
    # A job may have been given a card that it hasn't opened yet.
    may_disturb = are_others_deep or any(device.is_exclusive for device in others)
    if may_disturb and (jobs := setup.busy([host]).get(host)):
        if are_others_deep:
            raise StepFailed(f"the deep tests need the host to be idle, and {jobs}")
        others = [device for device in others if not device.is_exclusive]
    idle = [*suspects, *(device.uuid for device in others)]
    if deep and not are_others_deep:
        proof.compute(run, idle[len(suspects) :], replace(asked, deep=()))
    tested = suspects if deep and not are_others_deep else idle
    records = proof.compute(run, tested, replace(asked, deep=deep))
    lines = [f"{counted(len(idle), 'GPU')} computed"]
    if held := len(chosen) - len(idle):
        lines[0] += f", and {held} that jobs may use went untried"
    for found in judge_deep(records, deep):
        text = f"{found.test} on {found.gpu}: {found.message}"
        is_owed = found.test in causes and is_among(found.gpu or "", blamed)
        if found.status == "fail" or (found.status == "skip" and is_owed):
            raise StepFailed(text.rstrip("."))
        lines.append(text)
    return lines


def _deep_causes(drain: Drain) -> list[str]:
    return re.findall(r"\bdeep\.(\w+)", drain.reason)


def _needs_all(lifted: Sequence[Drain], chosen: Sequence[NodeDevice], asked: Options) -> bool:
    """Whether the deep tests must also run on cards that no drain blames."""
    for drain in lifted:
        is_placed = drain.gpu and any(device.is_among([drain.gpu]) for device in chosen)
        if (causes := _deep_causes(drain)) and ("copy" in causes or not is_placed):
            return True
    return bool(asked.deep)


def _returning(
    devices: list[NodeDevice], lifted: Sequence[Drain], kept: Sequence[Drain]
) -> list[NodeDevice]:
    """The devices to try: those that are blamed, or all if the whole host comes back."""
    blamed = [drain.gpu for drain in lifted if drain.gpu]
    is_host_back = any(d.is_whole for d in lifted) and not any(d.is_whole and d.gpu for d in kept)
    is_replaced = not all(any(device.is_among([gpu]) for device in devices) for gpu in blamed)
    if is_host_back or is_replaced or not lifted:
        return devices
    return [device for device in devices if device.is_among(blamed)]
