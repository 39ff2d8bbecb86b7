"""Take a card's name apart, however a driver, a scheduler or a user spells it."""

from __future__ import annotations

import re
from functools import cache, lru_cache

from msgspec import Struct

from gpulane.gpu import known_cards

# These fragments are POSIX extended regular expressions too.
GAP = "[^a-z0-9.]"
BRANDS = f"((nvidia|tesla|geforce|quadro|grid|gpu){GAP}*)*"
FILLER = "generation|blackwell|edition|mig|shared|dc"
FORMS = f"pcie|sxm[0-9]?|hbm[0-9]e?|server|workstation|max|q|{FILLER}"
_VIRTUAL_UNIT = "[abcq]|cme"  # of virtual GPUs: A10-24Q, or on two of MIG's slices A100-2-10C
SIZE_UNIT = f"(gi?b?|{_VIRTUAL_UNIT})"
TRIMMINGS = f"{FORMS}|nvl|([1-7]{GAP})?[0-9]+{SIZE_UNIT}"

_PROFILE = r"(?<![a-z0-9.])(?:\dc\.)?\dg\.(\d{1,4})gb\b"
_ARCHITECTURE = "|".join(known_cards.ARCHITECTURES)
# How labels differ from the driver's names, as patterns and their replacements.
_RESPELLINGS = (
    (r"(?<=\d)\.(?=\d+gb$)", " "),  # A100.80gb
    (r"(?<=\dgb)\.(?=me|gfx)", "+"),  # mig-1g.10gb.me
    (r"(?<=[ahpv][128]00)(?=\d{2,3}(g|$)|nvl|pci|sxm)|(?<=\dgb)(?=pci|sxm|hbm)", " "),  # h200nvl
    (r"^(?:rtx)?[-_ ]?ada[-_ ]?(\d[05]00)$", r"RTX \1 Ada"),  # ada6000
    (rf"^({_ARCHITECTURE})[-_ ]?(?=[a-z]+[-_ ]?\d)", ""),  # ampere_a100
)


class Size(Struct, frozen=True):
    """One memory size of a model."""

    gb: int  # on the box
    mib: int  # as drivers commonly report it
    most_mib: int  # as those report it that keep least for themselves


class Model(Struct, frozen=True):
    """A model in the catalogue."""

    name: str
    capability: str
    sizes: tuple[Size, ...]  # a bare name stands for the first
    data_centre: bool

    @property
    def needs_series(self) -> bool:
        """Whether its RTX or GTX tells it from another card, and so can't be left out."""
        return not re.match(r"(RTX|GTX?) (?!\d000D?$|TITAN)", self.name)


class Name(Struct, frozen=True):
    """The parts of a name, in lower case."""

    model: Model | None
    stem: tuple[str, ...]  # the words that name the model
    details: tuple[str, ...]  # the words that follow, such as the form and the size
    size_word: str | None  # the detail that gives the size
    size_gb: int | None
    profile: tuple[str, ...]  # of a MIG slice: ("1g.10gb",) or ("1g.10gb", "me")
    profile_gb: int | None


def words(text: str) -> list[str]:
    """The text's words in lower case. A dot doesn't end one, so 1g.10gb stays whole."""
    return re.findall("[a-z0-9.]+", text.encode("ascii", "replace").decode().lower())


def respelt(label: str) -> str:
    """Rewrite a label that a site has made up, such as v100l or A100.80gb, in the usual words."""
    plain = _unbranded(label)
    if known := known_cards.SITE_LABELS.get(plain.replace(" ", "")):
        return known
    if known := known_cards.BOARDS.get(plain):
        return known
    for pattern, replacement in _RESPELLINGS:
        label = re.sub(pattern, replacement, label, flags=re.IGNORECASE | re.ASCII)
    return label


def _unbranded(text: str) -> str:
    """The text's words, less the brands that lead them."""
    return re.sub(f"^{BRANDS}", "", " ".join(words(text)))


@cache
def models() -> dict[str, Model]:
    """The catalogue, by each spelling of each model with its gaps closed."""
    spellings = {}
    for table in (known_cards.DATA_CENTRE, known_cards.DESKTOP):
        for capability, entries in table.items():
            for entry in entries.split(", "):
                model = _model(entry, capability, table is known_cards.DATA_CENTRE)
                parts = words(model.name)
                for suffix in ["", *known_cards.SUFFIXES.get(model.name, "").split()]:
                    spellings["".join(parts) + suffix] = model
                if not model.needs_series:
                    spellings["".join(parts[1:])] = model
    return spellings


@lru_cache(maxsize=1024)
def parse(text: str) -> Name:
    """Split a name into its model, details and MIG profile. An unknown model keeps its words."""
    if model := _one_word_model(text):
        return Name(model, (text.lower(),), (), None, None, (), None)
    plain = re.sub(rf" [1-7](?= \d+({_VIRTUAL_UNIT})$)", "", _unbranded(respelt(text)))
    profile = re.search(_PROFILE, plain)
    parts = plain[: profile.start() if profile else None].split()
    model, length = _find_model(parts)
    details = tuple(word for word in parts[length:] if not re.fullmatch(FILLER, word))
    size_word, size_gb = _find_size(model, details)
    stem = () if profile and parts == ["mig"] else tuple(parts[:length])
    ending = plain[profile.start() :].split() if profile else []
    slice_words = tuple(word for word in ending if word != "shared")
    slice_gb = int(profile[1]) if profile else None
    return Name(model, stem, details, size_word, size_gb, slice_words, slice_gb)


def _one_word_model(text: str) -> Model | None:
    """The data-centre model that is spelt just so, as T4 is.

    This spares `gpulane run` the patterns and the whole catalogue, which take 5 ms to build.
    """
    for capability, entries in known_cards.DATA_CENTRE.items() if text.isalnum() else ():
        for entry in entries.split(", "):
            if entry.partition(" ")[0] == text:
                return _model(entry, capability, data_centre=True)
    return None


def _model(entry: str, capability: str, data_centre: bool) -> Model:
    """Read one entry of `known_cards`."""
    name = " ".join(part for part in entry.split() if ":" not in part)
    # Before Ampere the desktop cards' figures are old drivers'. Newer ones report the whole size.
    reports_all = not data_centre and float(capability) < 8
    sizes = (
        Size(int(gb), int(mib), int(gb) * 1024 if reports_all else int(most or mib))
        for gb, mib, most in re.findall(r"(\d+):(\d+)-?(\d*)", entry)
    )
    return Model(name, capability, tuple(sizes), data_centre)


def _find_model(parts: list[str]) -> tuple[Model | None, int]:
    """The model that the words start with, and how many of them name it."""
    length = len(parts)
    while length > 1 and re.fullmatch(TRIMMINGS, parts[length - 1]):
        length -= 1
    for count in range(min(length, 5), 0, -1):
        # NVIDIA puts the architecture inside one name: RTX PRO 4000 Blackwell SFF.
        model = models().get("".join(word for word in parts[:count] if word != "blackwell"))
        if model and (count == length or (model.data_centre and "." not in "".join(parts))):
            return model, count
    return None, length


def _find_size(model: Model | None, details: tuple[str, ...]) -> tuple[str | None, int | None]:
    """The detail that gives the memory size, and that size in GB."""
    for word in details:
        for gb in [size.gb for size in model.sizes] if model else ():
            if model and word in (str(gb), *known_cards.SIZE_WORDS.get((model.name, gb), ())):
                return word, gb
        if size := re.fullmatch(rf"([1-9]\d{{0,3}}){SIZE_UNIT}", word):
            return word, int(size[1])
    return None, None
