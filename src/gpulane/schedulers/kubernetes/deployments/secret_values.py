"""Keep a Secret's values out of manifests, diffs and errors."""

from __future__ import annotations

import base64
import re
from copy import deepcopy

from gpulane.config.value import Value
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.format.values import fields, typed

WITHHELD = "(withheld)"
_SECTIONS = ("data", "stringData")
_FIELDS = ("apiVersion", "kind", "metadata", "status", "type", "immutable", *_SECTIONS)


def parts_of(manifest: Manifest) -> list[Manifest]:
    """The mappings that may hold a Secret's values. Some tools copy those to its annotations."""
    if manifest["kind"] != "Secret":
        return []
    parts = *map(manifest.get, _SECTIONS), manifest["metadata"].get("annotations")
    return [part if isinstance(part, dict) else {} for part in parts]


def withheld(manifest: Manifest) -> Manifest:
    """A copy of an object, with none of a Secret's values."""
    shown = deepcopy(manifest)
    for part in parts_of(shown):
        part.update(dict.fromkeys(part, WITHHELD))
    return shown


def check(secret: Value) -> None:
    """Refuse a malformed Secret by its line alone. The server's refusal would quote the value."""
    for name in fields(secret):
        if name not in _FIELDS:
            fix = "Its values go under stringData, or as base64 under data."
            raise secret.error(f"a Secret has no field '{name.partition(':')[0]}'", fix)
    for section in _SECTIONS:
        if misplaced := fields(secret, "metadata").get(section):
            raise misplaced.error(f"{section} is no part of metadata", "Indent it as far as kind.")
        if entries := fields(secret).get(section):
            for key, value in entries.mapping("token: text").items():
                _check_entry(section, key, value)


def _check_entry(section: str, key: str, value: Value) -> None:
    if not re.fullmatch(r"[-.\w]+", key, re.ASCII):
        fix = "Use letters, digits, '-', '_' and '.', then a colon and a space."
        raise value.error("this can't be a key of a Secret", fix)
    if value.is_null:
        return
    if not isinstance(text := typed(value), str):
        raise value.error(f"the value of {key} is not text", "Put it in quotes.")
    if section == "data":
        try:
            base64.b64decode(re.sub("[\r\n]", "", text), validate=True)
        except ValueError:
            fix = "Put plain text under stringData."
            raise value.error(f"the value of {key} is not base64", fix) from None
