"""The syntax of #SBATCH lines: which lines count, and the options on them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import accumulate, dropwhile, takewhile
from typing import NamedTuple

from gpulane.config.value import Value
from gpulane.formats import batch_script
from gpulane.formats.batch_script import directive_words
from gpulane.formats.reader import Reading, brief
from gpulane.formats.shell_words import word_list

# The long name of each option that has a letter.
LONG_NAMES = dict(
    pair.split(":")
    for pair in word_list(
        """A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir
        d:dependency e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses
        M:clusters m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet
        q:qos S:core-spec s:oversubscribe t:time v:verbose W:wait w:nodelist x:exclude"""
    )
)
# These take a value only after an equals sign, if at all.
_SWITCHES = word_list(
    """consolidate-segments contiguous exclusive get-user-env hold ignore-pbs nice no-kill
    no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue
    resv-ports spread-job spread-segments stepmgr test-only use-min-nodes verbose wait x11
    container-mount-home no-container-mount-home container-remap-root no-container-remap-root
    container-entrypoint no-container-entrypoint container-writable container-readonly"""
)
_VALUED = word_list(
    """acctg-freq batch bb bbf cluster-constraint comment container container-id container-env
    container-image container-mounts container-name container-save container-workdir
    cores-per-socket cpu-freq cpus-per-gpu deadline delay-boot export export-file extra gid
    gpu-bind gpu-freq gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint
    kill-on-invalid-dep mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu
    mincpus network ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode
    power prefer priority profile reservation segment signal sockets-per-node switches
    thread-spec threads-per-core time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey
    wrap"""
) + tuple(name for name in LONG_NAMES.values() if name not in _SWITCHES)
# For the name of a partition, a feature or a resource.
NAMED_FOR_GPUS = re.compile(r"(?<!no)(?<!non)(?<!no[-_])gpu", re.IGNORECASE)
_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "tasks": "ntasks"}
_MOST_WORDS = 1000
_FOREIGN_REACH = 100  # sbatch looks for #PBS and #BSUB until it has passed this many other lines
_KNOWN = sorted(_SWITCHES + _VALUED)
_NEAR_MARKER = re.compile(r"\s*#?!?(?:#\s?)?([A-Za-z]{5,7})\s+-{1,2}[A-Za-z]")


class SbatchOption(NamedTuple):
    """One option of an #SBATCH line."""

    name: str  # the long one, in full
    value: str | None
    where: str

    @property
    def text(self) -> str:
        """The option as one argument of sbatch."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    @property
    def given(self) -> Value:
        """The value with its place, for parsing."""
        return Value(self.value or "", self.where)


# The options that no step of the reader has taken yet, by long name.
OptionsLeft = dict[str, SbatchOption]


def _is_misspelt_marker(line: str) -> bool:
    """Whether the line was meant as a directive. `##SBATCH` and `# SBATCH` are turned off."""
    found = _NEAR_MARKER.match(line)
    if not found or line.startswith("#SBATCH") or re.match(r"\s*#[#\s]", line):
        return False
    word = found[1].upper()
    if "#" not in line[: found.start(1)]:
        return found[1] == "SBATCH"
    return bool(get_close_matches(word, ["SBATCH"], cutoff=0.8))


def read_options(reading: Reading) -> Iterator[SbatchOption]:
    """The file's options, in order. Raises BadInput for a word that sbatch would refuse."""
    lines = batch_script.directives(reading, "#SBATCH", _is_misspelt_marker)
    words = [word for line in lines for word in _words(reading, line)]
    if len(words) > _MOST_WORDS:
        raise words[_MOST_WORDS].error(f"the directives are over the limit of {_MOST_WORDS} words")
    words.reverse()
    while words:
        word = words.pop()
        text = str(word.data)
        if text.lower() in ("hetjob", "packjob", ":"):
            reading.obstruct_away(
                word.where,
                "this is a heterogeneous job, and only its first part was read",
                "Run it on Slurm, or as one job per part.",
            )
            return
        if text.startswith("--") and len(text) > 2:
            yield _long_option(reading, word, words)
        elif text.startswith("-") and len(text) > 1:
            yield from _short_options(reading, word, words)
        else:
            fix = "Quote a value that holds spaces, and put none around '='."
            if text.startswith(("\u2013", "\u2014", "\u2212")):
                fix = "Type the dashes again as plain hyphens."
            raise word.error(f"'{brief(text)}' is not an option, and sbatch would refuse it", fix)


def _words(reading: Reading, line: Value) -> Iterator[Value]:
    if re.match(r"""[^"'\\#]*--container-image[= ][^\s"'\\#]+#""", str(line.data)):
        message = "sbatch takes the # in the image's name for a comment: put the name in quotes"
        reading.warn(line.where, message)
    return directive_words(str(line.data), line.where, always_escapes=True)


def further_directives(script: str) -> list[str]:
    """The lines that sbatch obeys in a script beyond `read_options`, to be sent as they are.

    They are the later parts of a heterogeneous job, and directives for PBS and LSF that don't
    make an array.
    """
    lines = script.split("\n")
    head = takewhile(lambda line: line.strip()[:1] in ("", "#"), lines)
    own = (line for line in head if line.startswith("#SBATCH"))
    parts = dropwhile(lambda line: not re.match(r"(?i)#SBATCH\s*(het|pack)job\b", line), own)
    commands = accumulate(line[:1] != "#" for line in lines)
    foreign = [
        line
        for line, passed in zip(lines, commands, strict=True)
        if line.startswith(("#PBS", "#BSUB")) and passed <= _FOREIGN_REACH
    ]
    return [line for line in foreign if not re.search(r"^#PBS.*\s-[tJ]|\[\d", line)] + [*parts]


def _long_option(reading: Reading, word: Value, rest: list[Value]) -> SbatchOption:
    """Read `--name[=value]`, which may be abbreviated. `rest` is a stack of the words left."""
    name, equals, value = str(word.data)[2:].partition("=")
    name = _OLD_NAMES.get(name, name)
    if name not in _KNOWN:
        longer = [known for known in _KNOWN if known.startswith(name)]
        if name and len(longer) == 1:
            name = longer[0]
        elif nearest := get_close_matches(name[:40].lower(), _KNOWN, 1, cutoff=0.8):
            reading.warn(
                word.where, f"--{name} is not one of sbatch's options: is it --{nearest[0]}?"
            )
    if equals:
        return SbatchOption(name, value, word.where)
    follows = bool(rest) and rest[-1].where == word.where and str(rest[-1].data)[:1] != "-"
    if name in _VALUED or (name not in _SWITCHES and follows):
        return SbatchOption(name, _next_value(reading, word, rest), word.where)
    return SbatchOption(name, None, word.where)


def _short_options(reading: Reading, word: Value, rest: list[Value]) -> Iterator[SbatchOption]:
    """Read a run of letters such as `-vN2`, whose last may take a value."""
    letters = str(word.data)[1:]
    for position, letter in enumerate(letters, 1):
        if letter not in LONG_NAMES:
            raise word.error(
                f"sbatch has no option -{letter}", "Write a long option with two dashes."
            )
        if LONG_NAMES[letter] in _VALUED or letters[position - 1 :] == "koff":
            yield SbatchOption(
                LONG_NAMES[letter],
                letters[position:] or _next_value(reading, word, rest),
                word.where,
            )
            return
        yield SbatchOption(LONG_NAMES[letter], None, word.where)


def _next_value(reading: Reading, word: Value, rest: list[Value]) -> str:
    """Pop an option's value. sbatch takes it from the next line too, which is seldom meant."""
    if not rest or (rest[-1].where != word.where and word.where not in reading.unread):
        raise word.error(f"{brief(str(word.data))} needs a value")
    return str(rest.pop().data)
