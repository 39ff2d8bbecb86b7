"""Words for many cards at once, as sites name their GPU types: volta, tesla, ampere80, gpu."""

from __future__ import annotations

import re
from functools import lru_cache

from msgspec import Struct

from gpulane.gpu import known_cards
from gpulane.gpu.card import Version
from gpulane.gpu.names import BRANDS, Model, models, words


class Family(Struct, frozen=True):
    """The cards that a word stands for."""

    members: tuple[Model, ...]  # none where any card will do
    size_gb: int | None = None
    capabilities: tuple[Version, Version] | None = None  # of an architecture, least and most

    @property
    def names(self) -> list[str]:
        """Each member's name, as a job would ask for it."""
        size = f"-{self.size_gb}GB" if self.size_gb else ""
        return [model.name + size for model in self.members]


@lru_cache(maxsize=256)
def family(word: str) -> Family | None:
    """The architecture or product line that the word names, maybe in one size. None if neither."""
    closed = "".join(words(word))
    if re.fullmatch("(nvidia|gpus?|cuda){1,2}", closed):
        return Family(())
    kinds = "|".join([*known_cards.ARCHITECTURES, *known_cards.PRODUCT_LINES, "tesla"])
    found = re.fullmatch(rf"{BRANDS}(?P<kind>{kinds})(gpu)?((?P<gb>\d{{1,3}})(gi?b?)?)?", closed)
    if not found:
        return None
    kind, size_gb = found["kind"], int(found["gb"]) if found["gb"] else None
    members = tuple(
        model
        for model in dict.fromkeys(models().values())
        if _belongs(model, kind) and size_gb in (None, *(size.gb for size in model.sizes))
    )
    return Family(members, size_gb, known_cards.ARCHITECTURES.get(kind)) if members else None


def _belongs(model: Model, kind: str) -> bool:
    if kind in known_cards.ARCHITECTURES:
        least, most = known_cards.ARCHITECTURES[kind]
        return least <= tuple(map(int, model.capability.split("."))) <= most
    if kind == "tesla":
        return model.data_centre
    return not model.data_centre and bool(re.match(known_cards.PRODUCT_LINES[kind], model.name))
