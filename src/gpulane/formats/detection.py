"""Tell a job file's format from its content, and read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from gpulane.config.text import Text
from gpulane.errors import BadInput
from gpulane.job.description import Description, read_job_file

if TYPE_CHECKING:
    from gpulane.formats.contract import Ask, NamedFormat

_FIRST_LINE = r"(?m)^([ \t]*)(?!#|//|---|%[A-Z]|\s)(.+)"
# The three words also start statements of an HTCondor submit file, as in "include : file".
_YAML_KEY = r"""(?!(?:include|error|warning)\b)["']?[\w./-]+["']?[ \t]*:(?:\s|$)|\{"""
# Schedulers that are worth naming when no installed format reads their scripts, by marker.
_MOST_UNREAD = 10
_UNREAD_SCHEDULERS = {"COBALT": "Cobalt", "OAR": "OAR", "PJM": "PJM"}


def read_any(
    text: Text,
    installed: Callable[[], Sequence[NamedFormat]],
    ask: Ask | None = None,
    bound_for: str | None = None,
) -> Description:
    """Read a job file of any format. Raises BadInput if it is none, or is faulty.

    `installed` gives the formats. That takes time, so it is not called for a valid gpulane file.
    `ask` is for a reader whose file's meaning depends on the site. `bound_for` names the scheduler
    that will run the job, which is left to judge what can't be read in a script of its own.
    """
    first = re.search(_FIRST_LINE, text.content)
    if first and re.match(_YAML_KEY, first[2]):
        try:
            return read_job_file(text)
        except BadInput:
            named = _most_alike(text, first, installed(), is_yaml=True)
            if named is None:
                raise
        return _read_native(text, named, ask)

    formats = installed()
    # Directives above the first command count for more than look-alikes in the script's body.
    head = text.content[: first.start()] if first else ""
    named = (
        _with_most_directives(head, formats)
        or _with_most_directives(text.content, formats)
        or _most_alike(text, first, formats, is_yaml=False)
    )
    if named and named.name == bound_for:
        return _read_at_home(text, named, ask)
    if named:
        return _read_native(text, named, ask)
    _refuse_if_script(text, formats)
    return read_job_file(text)


def _read_at_home(text: Text, named: NamedFormat, ask: Ask | None) -> Description:
    """Read a file again without each line that its reader refuses, if the reader can do without."""
    errors: dict[str, BadInput] = {}
    while True:
        try:
            described = _read_native(text, named, ask, unread=errors)
            break
        except BadInput as error:
            if not error.where or error.where in errors or len(errors) == _MOST_UNREAD:
                raise
            errors[error.where] = error
    left = f"; the line goes to {named.title} as it is"
    return described.warn(*(f"{where}: {error.message}{left}" for where, error in errors.items()))


def _read_native(
    text: Text, named: NamedFormat, ask: Ask | None, unread: Collection[str] = ()
) -> Description:
    from gpulane.formats.reader import Reading

    if named.format.read is None:
        raise BadInput(
            f"this is a file for {named.title}, which gpulane can't read", where=text.origin
        )
    reading = Reading(text, named.name, ask, unread)
    named.format.read(reading)
    return reading.description()


def _with_most_directives(content: str, formats: Sequence[NamedFormat]) -> NamedFormat | None:
    """The format that has the most directives in `content`, if any has one.

    A script may be written for two schedulers. It is better read for one that jobs can be sent to,
    where all its directives are honoured, unless those are only a few stray lines.
    """
    best, most = None, 0
    for marker, named in _by_marker(formats):
        pattern = named.format.directive or rf"{re.escape(marker)}[ \t]"
        count = len(re.findall(f"^(?:{pattern})", content, re.MULTILINE))
        if named.has_target:
            count *= 2
        if count > most:
            best, most = named, count
    return best


def _by_marker(formats: Sequence[NamedFormat]) -> list[tuple[str, NamedFormat]]:
    """The formats that have directives. The longest marker, least likely by chance, is first."""
    marked = [(named.format.marker, named) for named in formats if named.format.marker]
    return sorted(marked, key=lambda pair: -len(pair[0]))


def _most_alike(
    text: Text, first: re.Match[str] | None, formats: Sequence[NamedFormat], *, is_yaml: bool
) -> NamedFormat | None:
    """The format whose `recognise` is surest of the file. `first` matches its first real line."""
    from gpulane.formats.contract import Likeness, UnknownFile

    indent, line = first.groups() if first else ("", "")
    file = UnknownFile(content=text.content, first_line=line, indent=indent, is_yaml=is_yaml)
    best, highest = None, Likeness.NONE
    for named in formats:
        likeness = named.format.recognise(file) if named.format.recognise else Likeness.NONE
        if likeness > highest:
            best, highest = named, likeness
    return best


def _refuse_if_script(text: Text, formats: Sequence[NamedFormat]) -> None:
    """Say how to run a script that no format claims, rather than why it isn't YAML."""
    fix = f"Give its needs as flags: gpulane run --gpus 1 -- bash {text.origin}"
    if found := re.search(rf"(?m)^#({'|'.join(_UNREAD_SCHEDULERS)})[ \t]+-", text.content):
        line = text.content.count("\n", 0, found.start()) + 1
        raise BadInput(
            f"this is a script for {_UNREAD_SCHEDULERS[found[1]]}, whose directives gpulane "
            "doesn't read",
            where=f"{text.origin}:{line}",
            fix=fix,
        )
    if not text.content.startswith("#!") and not text.origin.endswith((".sh", ".py")):
        return
    if "python" in text.content.partition("\n")[0] or text.origin.endswith(".py"):
        fix = fix.replace("-- bash", "-- python")
    *others, last = [marker for marker, _ in _by_marker(formats)] or ["known"]
    markers = f"{', '.join(others)} or {last}" if others else last
    raise BadInput(
        f"this is a script with no {markers} directives, not a job file", where=text.origin, fix=fix
    )
