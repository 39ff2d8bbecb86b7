"""Show which nodes are in service, drain them, and bring them back once their cards pass."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from gpulane.checks.probe.run import Options
from gpulane.cluster import proof
from gpulane.cluster.changes import StepFailed
from gpulane.cluster.health.live import note_return
from gpulane.cluster.hosts import by_text
from gpulane.cluster.node_control import LIFTABLE, NodeControl, NodeState
from gpulane.cluster.returning import try_cards
from gpulane.cluster.setup import Setup, on_each
from gpulane.errors import BadInput, GpulaneError, Refused, Unreachable
from gpulane.gpu.drain import Drain, is_among

InService = Literal["in_service", "drained"]
LONGEST_REASON = 500
WARNING = "warning: "  # how a warning begins among the lines of progress
_LISTING_S = 15


class CardStatus(Struct, frozen=True):
    """Whether a card or a slice gets jobs."""

    uuid: str
    state: InService


class NodeStatus(Struct, frozen=True, kw_only=True):
    """Whether a node gets jobs. It is drained if none of its cards does."""

    host: str
    state: InService
    reason: str | None  # those of `drains`, together
    gpus: tuple[CardStatus, ...]  # empty if the node doesn't tell
    drains: tuple[Drain, ...]


class _KnownCards(Struct, frozen=True):
    """The UUIDs that are known of a host."""

    uuids: list[str]
    failure: str | None  # why the host itself told of none


def control_of(setup: Setup) -> NodeControl:
    """The means to drain the set-up's nodes. Raises Refused if its scheduler has none."""
    if not setup.node_control:
        raise Refused(
            f"gpulane can't drain the nodes of {setup.cluster.scheduler}",
            where=setup.cluster.places["scheduler"],
        )
    return setup.node_control(setup)


def hosts_of(setup: Setup) -> list[str]:
    """The hosts that were chosen by name, or else all that may have GPUs."""
    return [
        host
        for host, group in setup.nodes.items()
        if setup.is_trial or group.gpus or not group.says("gpus")
    ]


class Nodes:
    """The GPU nodes of a set-up, or the hosts that were chosen for it. `say` hears of each step."""

    def __init__(self, setup: Setup, say: Callable[[str], None] = lambda _: None) -> None:
        self._setup, self._control, self._hosts = setup, control_of(setup), hosts_of(setup)
        self._listener, self._speaking = say, threading.Lock()

    def statuses(self) -> list[NodeStatus]:
        states = self._control.states(self._hosts)
        known = on_each(self._hosts, lambda host: self._known_cards(host, states[host]))
        for host, cards in known.items():
            if cards.failure and not _is_down(states[host]):
                self._say(f"{host}: its cards can't be listed: {cards.failure}")
        return [_status(host, states[host].drains, known[host].uuids) for host in self._hosts]

    def drain(self, reason: str, gpu: str | None = None) -> None:
        """Drain each host, or that card of it. Raises BadInput or StepFailed."""
        reason = _one_line(reason)
        states = self._control.states(self._hosts) if gpu is not None else {}

        def drain(host: str) -> None:
            uuid = None if gpu is None else self._named(host, states[host], gpu)
            is_whole = not (uuid and self._control.drains_cards)
            self._control.drain(
                host, Drain(by="command", reason=reason, gpu=uuid, is_whole=is_whole)
            )
            made = self._control.states([host])[host].drains if uuid and not is_whole else ()
            if uuid and (is_whole or any(one.is_whole and one.gpu == uuid for one in made)):
                scheduler = self._setup.cluster.scheduler
                self._say(f"{host}: {scheduler} can't take out one card, so the host is drained")

        known = len(self._setup.warnings)
        self._on_all(drain)
        for warning in self._setup.warnings[known:]:
            self._say(WARNING + warning)

    def bring_back(self, gpu: str | None, options: Options) -> None:
        """Lift each host's drains, or that card's, if the cards pass. Raises StepFailed."""
        states = self._control.states(self._hosts)

        def bring_back(host: str) -> None:
            drains = states[host].drains
            uuid = None if gpu is None else self._named(host, states[host], gpu)
            meant = [d for d in drains if not uuid or (d.gpu and is_among(d.gpu, [uuid]))]
            if lifted := [drain for drain in meant if drain.by in LIFTABLE]:
                self._lift(host, lifted, [d for d in drains if d not in lifted], options)
            elif not drains and self._setup.cluster.health:
                # The cap may have spared it, and only a return makes the check forget its Xids.
                self._lift(host, [], [], options)
            elif not drains:
                self._say(f"{host}: it is in service already")
            barring = [d for d in drains if d not in lifted and (d.is_whole or d in meant)]
            if barring and (uuid or any(drain.is_whole for drain in barring)):
                raise _still_drained(barring)

        self._on_all(bring_back)

    def _lift(self, host: str, lifted: list[Drain], kept: list[Drain], options: Options) -> None:
        try:
            lines = try_cards(self._control, host, lifted, kept, options)
        except StepFailed as error:
            outcome = "it stays drained" if lifted else "it is in service, and fails"
            raise StepFailed(f"{outcome}: {error.message}", fix=proof.FIX) from None
        for line in lines:
            self._say(f"{host}: {line}")
        note_return(self._control, host)
        if lifted:
            self._control.lift(host, lifted)

    def _say(self, message: str) -> None:
        with self._speaking:
            self._listener(message)

    def _on_all(self, work: Callable[[str], None]) -> None:
        """Do the work on each host. One that fails doesn't stop the others."""

        def attempt(host: str) -> GpulaneError | None:
            try:
                work(host)
            except GpulaneError as error:
                return error
            return None

        errors = {host: error for host, error in on_each(self._hosts, attempt).items() if error}
        if len(errors) > 1:
            messages = by_text({host: error.message for host, error in errors.items()})
            raise StepFailed("\n".join(f"{hosts}: {text}" for text, hosts in messages.items()))
        for host, error in errors.items():
            error.where = error.where or host
            raise error

    def _known_cards(self, host: str, state: NodeState) -> _KnownCards:
        """The host's cards and slices, as far as anyone can tell, and then those that are lost."""
        uuids, failure = list(state.uuids or ()), None
        if state.uuids is None and _is_down(state):
            failure = "it is down"
        elif state.uuids is None:
            try:
                reply = self._control.run_on(host, "timeout 10 nvidia-smi -L", _LISTING_S)
                uuids = proof.listed_uuids(reply.text)
                if reply.code and not uuids:
                    failure = f"nvidia-smi -L fails: {reply.complaint}"
            except Unreachable as error:
                failure = error.message
        blamed = (drain.gpu for drain in state.drains if drain.gpu)
        lost = [gpu for gpu in dict.fromkeys(blamed) if not is_among(gpu, uuids)]
        return _KnownCards(uuids + lost, failure)

    def _named(self, host: str, state: NodeState, name: str) -> str:
        """The UUID of the one card that an index or the start of a UUID names. Raises BadInput."""
        known = self._known_cards(host, state)
        uuids = known.uuids
        # With no listing, an index would count the blamed cards alone.
        cards = [] if known.failure else [uuid for uuid in uuids if uuid.startswith("GPU-")]
        if re.fullmatch(r"[0-9]{1,3}", name):
            found = cards[int(name) : int(name) + 1]
        else:
            # The scheduler may know only the start of a lost card's UUID.
            found = [uuid for uuid in uuids if name and is_among(name.lower(), [uuid.lower()])]
        if not found and known.failure:
            message = f"the cards of {host} can't be listed: {known.failure}"
            raise BadInput(message, where="--gpu", fix="Leave out --gpu.")
        if len(found) != 1:
            fix = f"It has {', '.join(uuids)}." if uuids else "Leave out --gpu."
            amount = "several cards" if found else "no card"
            raise BadInput(f"'{name}' names {amount} of {host}", where="--gpu", fix=fix)
        return found[0]


def _is_down(state: NodeState) -> bool:
    return any(drain.is_down for drain in state.drains)


def _one_line(reason: str) -> str:
    """The reason as every scheduler can keep it. Raises BadInput."""
    line = " ".join(reason.split())
    if not line or not line.isprintable() or len(line) > LONGEST_REASON:
        message = f"the reason must be from 1 to {LONGEST_REASON} printable characters"
        raise BadInput(message, where="--reason")
    return line


def _still_drained(drains: Sequence[Drain]) -> StepFailed:
    """The error for a node that these drains keep out of service."""
    fixes = {
        "other": "gpulane lifts only its own drains.",
        "rollout": "Finish the apply or the revert that drained it.",
    }
    reasons = "; ".join(dict.fromkeys(drain.reason for drain in drains))
    fix = fixes.get(drains[0].by, "Leave out --gpu to lift all of gpulane's drains.")
    return StepFailed(f"it stays out of service: {reasons}", fix=fix)


def _status(host: str, drains: Sequence[Drain], uuids: Sequence[str]) -> NodeStatus:
    is_whole = any(drain.is_whole for drain in drains)
    out = [drain.gpu for drain in drains if drain.gpu]
    gpus = []
    for uuid, card in proof.cards_of(uuids).items():
        is_drained = is_whole or is_among(uuid, out) or is_among(card, out)
        gpus.append(CardStatus(uuid, "drained" if is_drained else "in_service"))
    is_out = is_whole or (bool(gpus) and all(gpu.state == "drained" for gpu in gpus))
    return NodeStatus(
        host=host,
        state="drained" if is_out else "in_service",
        reason="; ".join(dict.fromkeys(drain.reason for drain in drains)) or None,
        gpus=tuple(gpus),
        drains=tuple(drains),
    )
