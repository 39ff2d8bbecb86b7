"""Which card a name stands for, and whether it is the model that a job asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from gpulane.gpu import known_cards
from gpulane.gpu.card import Gpu
from gpulane.gpu.families import Family, family
from gpulane.gpu.names import (
    BRANDS,
    FORMS,
    GAP,
    SIZE_UNIT,
    TRIMMINGS,
    Model,
    Name,
    models,
    parse,
    respelt,
    words,
)

_ANYTHING_BUT_A_SLICE = f"({GAP}[^.]*)?"  # only a slice has a dot in its name
_ANY_TRIMMINGS = f"({GAP}+({TRIMMINGS}))*"
_NO_SIZE = f"({GAP}+({FORMS}))*"
_ANY_BUILD = f"({GAP}+({TRIMMINGS}|laptop|embedded|gpu|with|design|oem))*"


class Card(Struct, frozen=True):
    """A model in one size, or a MIG profile."""

    name: str  # canonical: T4, A100-40GB, RTX 2080 Ti, 1g.10gb
    size_gb: int  # on the box
    memory_mib: int  # as drivers commonly report it
    capability: str | None  # unknown for a slice that doesn't name its card
    most_mib: int  # as the drivers report it that keep least for themselves


def cards() -> list[Card]:
    """Every whole card in the catalogue."""
    distinct = dict.fromkeys(models().values())
    return [_card(model, size.gb) for model in distinct for size in model.sizes]


def identify(name: str, memory_mib: int | None = None) -> Card | None:
    """The card behind a driver's name, a Slurm GRES type or a Kubernetes label.

    Where the name leaves the size open, the reported memory decides, or else it is the usual one.
    """
    parts = parse(name)
    model = parts.model
    if parts.profile_gb:
        mib = known_cards.SLICE_MIB.get(parts.profile_gb) or _likely_mib(parts.profile_gb)
        capability = model.capability if model else None
        return Card("+".join(parts.profile), parts.profile_gb, mib, capability, mib)
    if model is None:
        return None
    nearest = min(model.sizes, key=lambda size: abs(size.mib - memory_mib) if memory_mib else 0)
    return _card(model, parts.size_gb or nearest.gb)


def is_known_word(word: str) -> bool:
    """Whether the catalogue can tell which cards the word stands for.

    It can for a model, a MIG profile or a family, but not where a site has added a part of its
    own, as in a100_ib.
    """
    name = parse(word)
    if family(word) or (name.profile and not name.stem):
        return True
    return name.model is not None and all(
        detail == name.size_word or re.fullmatch(TRIMMINGS, detail) for detail in name.details
    )


def from_label(label: str) -> Gpu:
    """A GPU named by a scheduler's label, with the catalogue's memory and capability.

    Its memory is the most that it may report, so that a card that may fit isn't refused.
    """
    card = identify(label)
    if card is None:
        kin = family(label)
        capabilities = {model.capability for model in kin.members} if kin else set()
        return Gpu(name=label, capability=capabilities.pop() if len(capabilities) == 1 else None)
    return Gpu(name=label, memory_mib=card.most_mib, capability=card.capability)


def is_slice(gpu: Gpu) -> bool:
    """Whether the GPU is a MIG slice, by its parent, its UUID or its name."""
    return bool(gpu.parent or (gpu.uuid or "").startswith("MIG-") or parse(gpu.name).profile)


def model_matches(model: str, gpu: Gpu) -> bool:
    """Whether the GPU is this model, by its name and, where that gives no size, its memory."""
    if (kin := family(model)) and not kin.members:
        return True
    name, parts = respelt(gpu.name), parse(gpu.name)
    if is_slice(gpu):
        if not parts.profile:
            return False
    elif gpu.memory_mib and not parts.size_gb and (card := identify(name, gpu.memory_mib)):
        name += f" {card.size_gb}GB"
    return _compiled(model).search(name) is not None


def model_pattern(models: Iterable[str]) -> str:
    """A POSIX extended regular expression, and PCRE, for the names of any of these models.

    Apply it ignoring case. It holds no quote, space, backslash or capital, whatever the models do.
    """
    choices = []
    for model in models:
        kin = family(model)
        if kin and not kin.members:
            return ".*"
        choices += [_literal(words(model)), *_members(kin)] if kin else [_choice(parse(model))]
    if not choices:
        return ".*"
    either = "|".join(dict.fromkeys(choices))
    for board, card in known_cards.BOARDS.items():
        if re.fullmatch(either, card.lower()):
            either += f"|{_literal(board.split())}"
    return f"^{GAP}*{BRANDS}({either}){GAP}*$"


def _likely_mib(size_gb: int) -> int:
    """What a card of this size probably reports, where the catalogue has no figure."""
    return size_gb * 1024 * 92 // 100


def _card(model: Model, size_gb: int) -> Card:
    sizes = {size.gb: (size.mib, size.most_mib) for size in model.sizes}
    name = model.name if list(sizes) == [size_gb] else f"{model.name}-{size_gb}GB"
    mib, most_mib = sizes.get(size_gb) or (_likely_mib(size_gb), size_gb * 1024)
    return Card(name, size_gb, mib, model.capability, most_mib)


@lru_cache(maxsize=256)
def _compiled(model: str) -> re.Pattern[str]:
    return re.compile(model_pattern([model]), re.IGNORECASE | re.ASCII)


def _literal(words: Iterable[str]) -> str:
    """A pattern for these words, with or without gaps between them."""
    return f"{GAP}*".join(word.replace(".", "[.]") for word in words)


def _members(kin: Family) -> list[str]:
    """Patterns for the names of a family's cards."""
    if kin.size_gb:
        return [_choice(parse(name)) for name in kin.names]
    patterns = []
    for data_centre, ending in ((True, _ANYTHING_BUT_A_SLICE), (False, _ANY_BUILD)):
        stems = [_stem(parse(one.name)) for one in kin.members if one.data_centre == data_centre]
        if stems:
            patterns.append(f"({'|'.join(stems)}){ending}")
    return patterns


def _choice(name: Name) -> str:
    """The pattern for the names of one model or MIG profile."""
    card = _stem(name) + _details(name) if name.stem else ""
    if not name.profile:
        return card or "(.^)"  # a model without a name matches nothing
    start = f"{card}{GAP}+" if card else f"(.*{GAP})?"
    return f"{start}{_literal(name.profile)}({GAP}+shared)?"


def _stem(name: Name) -> str:
    """The pattern for the words that name the model."""
    model = name.model
    text = " ".join(words(model.name) if model else name.stem)
    # Labels may close or open a gap between a word and a number: rtx2080ti.
    first, *rest = re.split(r" |(?<=[a-z]{3})(?=\d)|(?<=\d)(?=[a-z]{2})", text)
    if model and not model.needs_series:
        rest = [f"(blackwell{GAP}*)?sff" if word == "sff" else word for word in rest]
        return f"({first}{GAP}*)?" + f"{GAP}*".join(rest)
    suffixes = known_cards.SUFFIXES.get(model.name) if model else None
    return _literal([first, *rest]) + (f"({suffixes.replace(' ', '|')})?" if suffixes else "")


def _details(name: Name) -> str:
    """The pattern for what follows the model: each detail asked for, among any others."""
    model = name.model
    others = _ANYTHING_BUT_A_SLICE if model and model.data_centre else _ANY_TRIMMINGS
    asked = [_detail(name, word) for word in name.details]
    forms = [_detail(name, word) for word in name.details if word != name.size_word]
    sizes = [size.gb for size in model.sizes] if model else []
    if name.size_word is None or sizes == [name.size_gb]:
        return _among(forms, others)
    size = _detail(name, name.size_word)
    choices = [_among(order, others) for order in (asked, [size, *forms], [*forms, size])]
    # A name without a size is the usual one, but a desktop card's name seldom has one.
    shows_size = model and model.data_centre and model.name not in known_cards.NAMED_WITHOUT_SIZE
    if name.size_gb in (sizes[:1] if shows_size else sizes):
        choices.append(_among(forms, _NO_SIZE))
    return f"({'|'.join(dict.fromkeys(choices))})"


def _detail(name: Name, word: str) -> str:
    """The pattern for one detail and its synonyms."""
    model = name.model.name if name.model else ""
    if word == name.size_word and name.size_gb:
        synonyms = known_cards.SIZE_WORDS.get((model, name.size_gb), ())
        return f"({'|'.join([f'([1-7]{GAP})?{name.size_gb}{SIZE_UNIT}?', *synonyms])})"
    if model == "H100" and word in ("sxm", "sxm5"):
        return "(sxm5?|hbm3)"  # the driver calls it H100 80GB HBM3
    return "sxm[0-9]?" if word == "sxm" else _literal([word])


def _among(details: list[str], others: str) -> str:
    """A pattern for these details in order, with `others` allowed around each."""
    return others + "".join(f"{GAP}+{detail}{others}" for detail in details)
