"""Read and edit the text of Grid Engine's objects, as qconf prints it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import count, filterfalse

from gpulane.cluster.hosts import short_name
from gpulane.schedulers.gridengine.setup import projects

Fields = dict[str, str]  # an object's attributes, or the rows of the complex, by name
_REPORTED = ("load_values", "processors")  # what a host says of itself, and nobody sets


def parse(text: str) -> Fields:
    """The `name value` lines of an object, or the rows of the complex.

    A quota set's rules, which are all called `limit`, become `limit.1`, `limit.2` and so on.
    """
    rows = (line.split(None, 1) for line in re.sub(r"\\\n\s*", "", text).splitlines())
    rules = count(1)
    is_quota = text.lstrip().startswith("{")
    return {
        f"limit.{next(rules)}" if is_quota and row[0] == "limit" else row[0]: " ".join(
            row[1].split()
        )
        for row in rows
        if len(row) > 1 and row[0][0] != "#"
    }


def spelt(fields: Mapping[str, str]) -> str:
    """The reverse of `parse`."""
    return "".join(f"{name} {value}\n" for name, value in fields.items())


def undrained(host: Fields) -> Fields:
    """A host without the projects of our drains, which are no part of the site's policy."""
    required = words(host.get("projects", ""))
    if not any(map(projects.is_ours, required)):
        return host
    return host | {"projects": " ".join(filterfalse(projects.is_ours, required)) or "NONE"}


def settable(kind: str, fields: Fields) -> str:
    """An object of this kind as plans and journals have it, which is without any drain."""
    if kind == "host":
        fields = {name: value for name, value in undrained(fields).items() if name not in _REPORTED}
    return spelt(dict(sorted(fields.items())) if kind == "complex" else fields)


def meaning(text: str | None) -> dict[str, object] | None:
    """What is equal for two spellings of an object: qconf orders lists as it likes."""
    if text is None:
        return None
    return {
        name: {host: sorted(words(value)) for host, value in _by_host(attribute).items()}
        for name, attribute in parse(text).items()
    }


def words(listed: str) -> list[str]:
    """The items of a list."""
    return [word for word in re.split(r"[\s,]+", listed) if word and word.upper() != "NONE"]


def values_of(listed: str) -> Fields:
    """A list of `name=value`, by name. An RSMAP's value holds its ids, in brackets."""
    return dict(re.findall(r"([^\s,=]+)=((?:\([^)]*\)|[^\s,])*)", listed))


def with_values(listed: str, values: Mapping[str, str | None]) -> str:
    """A list of `name=value`, with these in it. None takes a name out."""
    present = values_of(listed)
    if all(present.get(name) == value for name, value in values.items()):
        return listed
    pairs = {**present, **values}.items()
    return ",".join(f"{name}={value}" for name, value in pairs if value is not None) or "NONE"


def amount(value: str | None) -> int:
    """The whole number that a consumable's value starts with, or 0."""
    found = re.match(r"\d+", value or "")
    return int(found[0]) if found else 0


def with_members(listed: str, members: Iterable[str]) -> str:
    """A host list with these members in it, whatever their domains."""
    known = set(map(member_key, words(listed)))
    missing = [member for member in members if member_key(member) not in known]
    return " ".join(words(listed) + missing) if missing else listed


def member_key(name: str) -> str:
    """What a host or a host group is compared by."""
    return name if name.startswith("@") else short_name(name)


def default_of(attribute: str) -> str:
    """A queue attribute's value without its overrides: 4 of `4,[gpu1=8]`."""
    return re.split(r",\s*\[", attribute, maxsplit=1)[0]


@lru_cache(maxsize=1024)
def overrides_of(attribute: str) -> Mapping[str, tuple[str, str]]:
    """A queue attribute's overrides, as name and value, by `member_key`."""
    rest = attribute[len(default_of(attribute)) :]
    found = re.findall(r"\[([^=\]]+)=(.*?)\](?=\s*,\s*\[|\s*$)", rest)
    return {member_key(name): (name, value) for name, value in found}


def joined(default: str, overrides: Iterable[tuple[str, str]]) -> str:
    """The queue attribute that has this default and these overrides."""
    return ",".join([default, *(f"[{name}={value}]" for name, value in overrides)])


def with_override(attribute: str, host: str, value: str | None) -> str:
    """A queue attribute in which this host has this value of its own, or with None has none."""
    overrides, key = dict(overrides_of(attribute)), member_key(host)
    name, present = overrides.get(key, (host, None))
    if value == present:
        return attribute
    if value is None:
        del overrides[key]
    else:
        overrides[key] = name, value
    return joined(default_of(attribute), overrides.values())


def renamed(text: str, old: str, new: str) -> str:
    """The text with a new name wherever the old one stands whole."""
    return re.sub(rf"(?<![\w.@/-]){re.escape(old)}(?![\w.-])", lambda _: new, text)


def _by_host(attribute: str) -> Fields:
    own = {key: value for key, (_, value) in overrides_of(attribute).items()}
    return {"": default_of(attribute), **own}
