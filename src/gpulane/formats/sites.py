"""Help for script formats in which each site names its cards, and jobs are given lists of hosts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gpulane.config import limits
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.formats.reader import HINTS_AT_A_GPU, Reading, brief
from gpulane.formats.surroundings import HOSTS
from gpulane.gpu.catalogue import identify

_MOST = 10_000_000
_NAMED_FOR_GPUS = re.compile(r"(?<!no)(?<!non)(?<!no[-_])gpu|cuda|nvidia", re.IGNORECASE)
# Where a gap has been closed in a driver's name, as in NVIDIAA10080GBPCIe.
_CLOSED_GAP = re.compile(r"(?<=[AHV][12]00)(?=[0-9]{2}GB|NVL|PCI|SXM)|(?<=GB)(?=[A-Z])", re.I)
_COPIES = """\
  copy=0 pids= worst=0
  while [ $copy -lt "$copies" ]; do
    %s "$@" &
    copy=$((copy + 1)) pids="$pids $!"
  done
  for pid in $pids; do
    wait "$pid" || { code=$?; [ $code -lt $worst ] || worst=$code; }
  done
  exit $worst"""

# Reading


def continued(lines: Sequence[str], start: int) -> tuple[str, int]:
    """The line at `start` joined to those that its backslashes continue, and the index after."""
    parts, end = [], start
    while lines[end].endswith("\\") and end + 1 < len(lines):
        parts.append(lines[end][:-1])
        end += 1
    return "".join([*parts, lines[end].removesuffix("\\")]), end + 1


def check_length(directives: Iterable[Value]) -> None:
    """Refuse directives that are too long, all together, to be read quickly."""
    length = 0
    for directive in directives:
        length += len(directive.data)
        if length > limits.TEXT_BYTES:
            raise directive.error(
                f"the directives are over the limit of {limits.TEXT_BYTES:,} characters"
            )


def unreadable(name: str, value: Value, kind: str, example: str) -> BadInput:
    """The error for a request whose value is not of its kind, such as "a size"."""
    if found := re.search(r"\$[({]?\w+[)}]?", value.text()):
        return value.error(
            f"{name}: nothing is expanded in a directive, so {brief(found[0])} stays as it is",
            "Write the value here.",
        )
    return value.error(
        f"{name}: '{brief(value.text())}' is not {kind}", f"Write it as in {example}."
    )


def count(name: str, value: Value, least: int = 1) -> int:
    """The whole number that the request of this name gives."""
    if not re.fullmatch(r"[0-9]+", value.text().strip()):
        raise unreadable(name, value, "a whole number", "2")
    return value.whole(least, _MOST)


def card_name(word: str) -> str | None:
    """A site's word as the name of a card in the catalogue, or None if it names none."""
    spellings = (_CLOSED_GAP.sub("_", word), word) if len(word) < 100 else ()
    return next((name for name in spellings if identify(name)), None)


def warn_if_meant_for_gpus(reading: Reading, request: str, where: str) -> None:
    """Warn of a request that speaks of GPUs in a file that asks for none."""
    if "gpus.count" not in reading.places and _NAMED_FOR_GPUS.search(request):
        reading.warn(where, f"{brief(request)} {HINTS_AT_A_GPU}")


# Shell text for a format's surroundings


def host_lines(each: int) -> str:
    """A command that prints each of the job's hosts on `each` lines."""
    return f"printf '%s\\n' {HOSTS} | awk '{{ for (n = 0; n < {each}; n++) print }}'"


def file_word(command: str) -> str:
    """A shell word for the name of a new temporary file, which holds the command's output."""
    return f'"$(file=$(mktemp) && {command} >"$file" && echo "$file")"'


def copies_text(assignment: str) -> str:
    """The end of a stand-in that runs "$@" `$copies` times at once, and exits as the worst did.

    `assignment` gives each its number, from `$copy`, which counts from 0.
    """
    return _COPIES % assignment
