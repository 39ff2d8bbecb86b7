"""Read a manifest's fields and quantities."""

from __future__ import annotations

import re
from fractions import Fraction

from gpulane.config.value import Value
from gpulane.formats.reader import NUMBER, brief

_QUANTITY = re.compile(rf"\+?({NUMBER})(?:([KMGTPE])i|([numkMGTPE])|[eE]([-+]?[0-9]{{1,2}}))?")
_DECIMAL = dict(zip("numkMGTPE", (-9, -6, -3, 3, 6, 9, 12, 15, 18), strict=True))
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def fields(value: Value | None, *path: str) -> dict[str, Value]:
    """The mapping at this path, without its empty fields. What isn't there is empty."""
    if value is None or value.is_null:
        return {}
    found = value.mapping("name: value, indented under this line")
    if path:
        return fields(found.get(path[0]), *path[1:])
    return {name: item for name, item in found.items() if not item.is_null}


def listed(value: Value | None) -> list[Value]:
    """The items of a list. One that isn't there is empty."""
    if value is not None and not isinstance(value.data, list):
        raise value.error("expected a list", "Start each item with '- '.")
    return value.items() if value else []


def text_of(mapping: dict[str, Value], name: str) -> str:
    """The text of a field, or "" if it isn't there."""
    return mapping[name].text() if name in mapping else ""


def quantity(value: Value) -> Fraction:
    """Parse a quantity such as 500m or 16Gi."""
    if not (found := _QUANTITY.fullmatch(value.text().strip())):
        raise value.error(
            f"'{brief(value.text())}' is not a Kubernetes quantity",
            "Write it as in 2, 500m or 16Gi.",
        )
    if found[2]:
        return Fraction(found[1]) * Fraction(1024) ** ("KMGTPE".index(found[2]) + 1)
    return Fraction(found[1]) * Fraction(10) ** (_DECIMAL.get(found[3]) or int(found[4] or 0))


def typed(value: Value) -> object:
    """The value as the API server would get it from kubectl."""
    if isinstance(value.data, dict):
        return {name: typed(item) for name, item in value.data.items()}
    if isinstance(value.data, list):
        return [typed(item) for item in value.data]
    text = value.data
    if not value.is_bare:
        return text
    if re.fullmatch(r"0o?[0-7]{1,20}", text):
        return int(text, 8)
    if re.fullmatch(r"0x[0-9a-fA-F]{1,15}", text):
        return int(text, 16)
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(rf"[-+]?{NUMBER}", text):
        return float(text)
    return None if value.is_null else _BOOLEANS.get(text.lower(), text)
