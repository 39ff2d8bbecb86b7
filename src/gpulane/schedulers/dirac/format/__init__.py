"""The format of DIRAC's JDL files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpulane.formats.contract import Format, Likeness, UnknownFile

if TYPE_CHECKING:
    from gpulane.config.text import Text
    from gpulane.formats.reader import Reading
    from gpulane.formats.surroundings import Surroundings
    from gpulane.formats.writer import Writing
    from gpulane.job.description import Description
    from gpulane.job.directives import NativeTerms

# An opening bracket, or an attribute with its semicolon.
_START = r"\[\s*(?:$|[#/]|[\w.]+\s*=)|[\w.]+\s*=[^\n]*;"


def _recognise(file: UnknownFile) -> Likeness:
    content = file.content
    if file.is_yaml or content.startswith("#!") or "=" not in content:
        return Likeness.NONE
    if re.match(_START, file.first_line):
        return Likeness.FAIR
    if re.search(r"(?im)^[ \t]*executable[ \t]*=", content) and re.search(r'"[ \t]*;', content):
        return Likeness.FAIR
    return Likeness.NONE


def _read(reading: Reading) -> None:
    from gpulane.schedulers.dirac.format.read import read

    read(reading)


def _surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    from gpulane.schedulers.dirac.format.read import surroundings

    return surroundings(described, terms, is_home)


def _write(writing: Writing) -> str:
    from gpulane.schedulers.dirac.format.write import write

    return write(writing)


def _merge_native(lines: Sequence[str]) -> list[str]:
    from gpulane.schedulers.dirac.format.write import merged_attributes

    return merged_attributes(lines)


def _restate(text: Text) -> str:
    from gpulane.schedulers.dirac.format.read import restated

    return restated(text)


FORMAT = Format(
    recognise=_recognise,
    read=_read,
    surroundings=_surroundings,
    write=_write,
    merge_native=_merge_native,
    fills_native=True,
    restate=_restate,
    streams="returned",
    needs_outputs_listed=True,
)
