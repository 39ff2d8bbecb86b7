"""Sizes, times and versions, as people type them."""

from __future__ import annotations

import re

from gpulane.errors import BadInput
from gpulane.gpu.card import Version

_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)"
_SIZE = re.compile(rf"{_NUMBER}\s*([kmgt])(ib?|b)?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_TIME_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*", re.IGNORECASE)
_VERSION = re.compile(r"([0-9]{1,2})(?:\.([0-9]{1,2}))?")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_LONGEST_S = 3650 * 86400


def parse_size(text: str) -> int:
    """A size in whole MiB, rounded up. Every unit is a power of 1024."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise _unreadable(text, "size", "32GB or 512MB")
    mib = _scale(found[1], 1024 ** "kmgt".index(found[2].lower()), 1024)
    if not mib:
        raise BadInput(f"the size '{text}' must be above zero")
    return mib


def is_box_size(text: str) -> bool:
    """Whether a GPU memory size is in the GB of the box rather than an exact unit."""
    return text.strip().lower().endswith(("g", "gb"))


def parse_time(text: str) -> int:
    """A duration in whole seconds, rounded up."""
    stripped = text.strip()
    if clock := _CLOCK.fullmatch(stripped):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    else:
        parts = _TIME_PART.findall(stripped)
        units = [_SECONDS.get(unit.lower()) for _, unit in parts]
        if not parts or None in units or _TIME_PART.sub("", stripped):
            raise _unreadable(text, "time", "90s, 45m, 2h30m, 3d or 2:30:00")
        total = sum(_scale(number, _SECONDS[unit.lower()]) for number, unit in parts)
    if total > _LONGEST_S:
        raise BadInput(f"the time '{text}' is over ten years")
    return total


def seconds_of(value: float | str) -> float:
    """A time that a caller of the Python API gives: seconds, or text such as "10m"."""
    if isinstance(value, str):
        return parse_time(value)
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= _LONGEST_S
    ):
        raise BadInput(f"{value!r} is not a time", fix="Give seconds, or text such as '10m'.")
    return value


def parse_version(text: str) -> Version:
    found = _VERSION.fullmatch(text.strip())
    if not found:
        raise BadInput(f"'{text}' is not a version", fix="Write major.minor, such as 12.2.")
    return int(found[1]), int(found[2] or 0)


def size_text(mib: int) -> str:
    """A size as `parse_size` reads it, such as 32GB."""
    return f"{mib // 1024}GB" if mib % 1024 == 0 else f"{mib}MB"


def bytes_text(count: float) -> str:
    """A file's size for people, such as 1.5 GiB."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.1f}".removesuffix(".0") + f" {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def time_text(seconds: int) -> str:
    """A time as `parse_time` reads it, such as 2h30m."""
    parts = []
    for unit in "dhms":
        count, seconds = divmod(seconds, _SECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def _scale(number: str, factor: int, divisor: int = 1) -> int:
    """A decimal number times `factor` over `divisor`, rounded up.

    It keeps to whole numbers, since 1.1h in floats rounds up to one second too many.
    """
    whole, _, fraction = number.partition(".")
    return int(-(-int(whole + fraction) * factor // (divisor * 10 ** len(fraction))))


def _unreadable(text: str, kind: str, examples: str) -> BadInput:
    problem = "has no unit" if re.fullmatch(_NUMBER, text.strip()) else f"is not a {kind}"
    return BadInput(f"'{text}' {problem}", fix=f"Write a {kind} such as {examples}.")


def capitalized(text: str) -> str:
    """The text with a capital first letter. Unlike `str.capitalize`, it leaves the rest alone."""
    return text[:1].upper() + text[1:]


def counted(number: int, noun: str) -> str:
    """A number with its noun: 1 GPU, 2 GPUs."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
