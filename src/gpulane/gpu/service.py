"""Whether a host and its cards are in service, from a target's list of hosts."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpulane.gpu.card import Gpu, Host
from gpulane.gpu.drain import Drain, is_among

# Worst first. Someone has taken out what is drained. What is down is broken or silent.
Service = Literal["down", "drained", "partly in service", "in service"]


class HostService(Struct, frozen=True):
    """A host's state, and each reason why it or one of its cards gets no jobs."""

    state: Service
    drains: tuple[Drain, ...]


def card_service(gpu: Gpu) -> Service:
    if gpu.state != "unhealthy":
        return "in service"
    return "drained" if gpu.drained else "down"


def host_service(host: Host) -> HostService:
    """A host is down or drained once none of its cards is in service."""
    states = {card_service(gpu) for gpu in host.gpus}
    if host.trouble:
        states = {"drained" if host.drained else "down"}
    state: Service
    if states <= {"in service"}:
        state = "in service"
    elif "in service" in states:
        state = "partly in service"
    else:
        state = "down" if "down" in states else "drained"
    return HostService(state, () if state == "in service" else _all_reasons(host))


def _all_reasons(host: Host) -> tuple[Drain, ...]:
    """The host's drains, and what is wrong with each card that those don't account for."""
    drains = list(host.drains)
    is_whole = any(drain.is_whole for drain in drains)
    if host.trouble and not is_whole:
        drains.append(Drain(by="other", reason=host.trouble, is_down=not host.drained))
    blamed = [drain.gpu for drain in drains if drain.gpu]
    for gpu in host.gpus:
        is_blamed = any(is_among(uuid, blamed) for uuid in (gpu.uuid, gpu.parent) if uuid)
        if gpu.state == "unhealthy" and not (is_whole or is_blamed):
            reason = gpu.holder or "it is unhealthy"
            drains.append(Drain(by="other", reason=reason, gpu=gpu.uuid, is_whole=False))
    return tuple(dict.fromkeys(drains))
