"""Read which cards a Pod's node selector and affinity leave it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpulane.gpu.card import Gpu
from gpulane.gpu.catalogue import identify, is_known_word, model_matches
from gpulane.gpu.names import parse
from gpulane.schedulers.kubernetes import card_labels

_MODEL_LABELS = (
    *card_labels.CLOUD_LABELS,
    card_labels.GKE_SLICE,
    *("accelerator", "k8s.amazonaws.com/accelerator"),
    *("gpu.nvidia.com/class", "gpu.nvidia.com/model"),
)
_DISCOVERED = re.compile(r"nvidia\.com/.+\.(product|memory)")


class CardTest(NamedTuple):
    """What one test of a node's label says of its card."""

    models: tuple[str, ...] = ()  # any of these
    memory_mib: int | None = None  # at least

    @property
    def key(self) -> str:
        """The job key that stands for it."""
        return "gpus.model" if self.models else "gpus.memory"


def card_test(label: str, operator: str, values: Sequence[str]) -> CardTest | None:
    """Read a test of a node's label, unless it says nothing of the card that a job can say."""
    discovered = _DISCOVERED.fullmatch(label)
    fact = discovered[1] if discovered else None
    if not values:
        return None
    if operator == "In" and (fact == "product" or label in _MODEL_LABELS):
        return CardTest(models=tuple(values))
    is_memory = fact == "memory" or label in card_labels.MEMORY_LABELS
    if (
        is_memory
        and operator in ("In", "Gt")
        and all(re.fullmatch("[0-9]{1,9}", v) for v in values)
    ):
        return CardTest(memory_mib=min(map(int, values)) + (operator == "Gt") or None)
    return None


def both(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    """The models that are one of the first and also one of the second. Empty stands for any."""
    if not (first and second):
        return (*first, *second)
    found = (_meeting(one, other) for one in first for other in second)
    return tuple(dict.fromkeys(filter(None, found)))


def _meeting(one: str, other: str) -> str | None:
    """The name of the cards that go by both of these names, if any do."""
    for wide, narrow in ((one, other), (other, one)):
        if wide == narrow or model_matches(wide, Gpu(name=narrow)):
            return narrow
    for piece, card in ((one, other), (other, one)):
        if parse(piece).profile and not parse(card).profile:
            if parse(piece).stem:  # It names its card already.
                return piece if parse(piece).model == parse(card).model else None
            return f"{card} {piece}" if identify(card) else piece
    known = [name for name in (one, other) if is_known_word(name)]
    return None if len(known) == 2 else next(iter(known), one)
