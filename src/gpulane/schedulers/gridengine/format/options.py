"""The syntax of #$ lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gpulane.config.value import Value
from gpulane.formats.batch_script import directive_words
from gpulane.formats.reader import Reading, brief
from gpulane.formats.shell_words import word_list

# How many values each of qsub's options takes.
_VALUE_COUNTS = {
    **dict.fromkeys(word_list("-clear -cwd -h -hard -notify -soft -terse -V -verify"), 0),
    **dict.fromkeys(
        word_list(
            """-@ -A -a -ac -ar -b -C -c -ckpt -dc -display -dl -e -hold_jid -hold_jid_ad -i -j -jc
            -js -jsv -l -M -m -masterl -masterq -N -now -o -P -p -q -R -r -S -sc -shell -sync -t
            -tc -v -w -wd"""
        ),
        1,
    ),
    "-pe": 2,
}
_TAKE_LISTS = ("-l", "-v", "-q", "-M", "-hold_jid", "-ac", "-m")


class QsubOption(NamedTuple):
    """One option of a #$ line."""

    name: str
    values: tuple[str, ...]
    where: str
    is_soft: bool = False  # it is a wish that follows -soft, not a demand

    @property
    def text(self) -> str:
        """The option as shell words for qsub."""
        words = shlex.join((self.name, *self.values))
        return f"-soft {words} -hard" if self.is_soft else words

    @property
    def given(self) -> Value:
        """The last value with its place, for parsing."""
        return Value(self.values[-1] if self.values else "", self.where)


def is_directive(line: str) -> bool:
    return line.startswith("#$")


def read_options(reading: Reading) -> list[QsubOption]:
    """The file's options in order, from anywhere in it, with -clear and -soft applied."""
    found: list[QsubOption] = []
    for number, line in enumerate(reading.text.content.split("\n"), 1):
        where = reading.at(number)
        if not is_directive(line):
            if re.match(r"\s+#\$\s*-\w|\$#\s+-\w", line):
                reading.warn(where, f"'{brief(line)}' is ignored: the line must start with #$")
            continue
        is_soft = False  # qsub reads each line afresh
        for option in _line_options(reading, line[2:], where):
            if option.name == "-clear":
                found = [option]  # it also clears the site's defaults
            elif option.name in ("-soft", "-hard"):
                is_soft = option.name == "-soft"
            else:
                found.append(option._replace(is_soft=is_soft and option.name in ("-l", "-q")))
    return found


def _line_options(reading: Reading, line: str, where: str) -> Iterator[QsubOption]:
    """The options in what follows #$ on one line."""
    if not line.lstrip().startswith(("-", "\u2013", "#")) and line.strip():
        reading.warn(where, f"qsub takes '#${brief(line)}' for a directive, and refuses it")
        return
    words = [str(word.data) for word in directive_words(line, where)][::-1]
    while words:
        name = words.pop()
        if not re.fullmatch(r"-[\w@-]+", name):
            raise Value(name, where).error(
                f"'{brief(name)}' is not an option, and qsub would refuse it",
                "Start an option with a plain hyphen, and quote a value that holds spaces.",
            )
        if len(words) < _VALUE_COUNTS.get(name, 0):
            raise Value(name, where).error(f"{name} needs a value")
        yield QsubOption(name, _pop_values(name, words), where)


def _pop_values(name: str, words: list[str]) -> tuple[str, ...]:
    """Take an option's values off the stack of the words that follow it."""
    values = [words.pop() for _ in range(_VALUE_COUNTS.get(name, 0))]
    # A list may have spaces around its commas, and an unknown option takes what follows it.
    if name in _TAKE_LISTS or name not in _VALUE_COUNTS:
        while words and not words[-1].startswith("-"):
            values.append(words.pop())
    if name in _TAKE_LISTS and len(values) > 1:
        return (",".join(filter(None, (value.strip(",") for value in values))),)
    return tuple(values)
