"""Which words of a shell command are more than data, and which values are safe in each."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence

from msgspec import Struct

HOLE = "\0"  # stands for a placeholder in a word's text
EXPANSION = "\1"  # likewise for anything that the shell expands


class Limit(Struct, frozen=True):
    """The values that are safe in some place. In `fix`, $NAME stands for the value's variable."""

    safe: str | None  # a regular expression, or None if no value is
    place: str
    fix: str


_PLAIN = r"[\w.+:/@-]+"
CODE = Limit(
    r"[\w.+:/@=,%-]*",
    "in text that another shell or program runs as code",
    "Pass it as an argument of its own, or have that code read the variable $NAME.",
)
ARITHMETIC = Limit(
    "-?(0|[1-9][0-9]{0,17})",
    "in the shell's arithmetic, which takes only whole numbers without leading zeros",
    "Compute in your program, or with awk -v.",
)
VARIABLE_NAME = Limit(
    _PLAIN, "in the name or index of a shell variable", "Use it as the variable's value."
)
FORMAT = Limit(
    r"[^%\\]*", "in printf's format", "Put %s there, and the placeholder after the format."
)
PATTERN = Limit(
    r"[^][*?\\]*", "in a pattern within a here-document", "Set a variable to the result beforehand."
)
BRACE_RANGE = Limit(None, "in {A..B}, which the shell reads first", "Use $(seq A B).")
AFTER_DOLLAR = Limit(
    None,
    "in the name of a shell variable",
    "It needs no $ before it. For a dollar sign, write \\$.",
)

# What may stand before a command's program.
_LEAD = re.compile(
    r"[!{]|if|then|elif|else|while|until|do|time|command|builtin|exec|env|nohup|nice|sudo|timeout"
    r"|xargs|srun|-.*|[0-9][0-9.]*[smhd]?|[A-Za-z_]\w*(\[.*\])?\+?=.*",
    re.DOTALL,
)
_SHELL = re.compile(rf"(ba|da|a|k|z|t?c|fi)?sh|{EXPANSION}")  # such as "$SHELL"
_PYTHON = re.compile(r"i?python[0-9.]*")
_INTERPRETER = re.compile(f"{_SHELL.pattern}|{_PYTHON.pattern}")
_TAKES_E = ("perl", "ruby", "node", "Rscript", "R", "julia", "lua")
_RUNS_ITS_WORDS = ("eval", "trap", "alias", "ssh", "watch", "parallel", "tmux", "su", "compgen")
_STARTS_ANOTHER = ("sudo", "srun", "xargs", "timeout", "env")  # whose options may have values
# Programs with an option whose value they give to a shell.
_CODE_OPTIONS = {
    "script": "-[a-z]*c|--command",
    "flock": "-c|--command",
    "runuser": "-c|--command",
    "sg": "-c",
    "gpulane": "-c|--command|--setup",
}
_TAKES_NAMES = ("read", "unset", "mapfile", "readarray", "getopts", "wait", "for", "select")
_DECLARES = ("export", "declare", "typeset", "local", "readonly")
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
INPUT = -1  # stands for the command's standard input, among the positions of its words
ARGUMENTS = "@"  # stands for $1, $2 and so on, among the names of variables
# Variables whose values the shell itself evaluates.
EVALUATED = {"PS4": CODE, "BASH_ENV": CODE, "RANDOM": ARITHMETIC, "OPTIND": ARITHMETIC}


def limits_of(words: Sequence[str]) -> Iterator[tuple[int, Limit]]:
    """The positions of the command's words that are more than data. The words have no quotes."""
    first = _program_at(words)
    for at, word in enumerate(words):
        if re.match(rf"\w*\[[^=]*{HOLE}[^=]*\]\+?=", word) and at <= first:
            yield at, VARIABLE_NAME
        elif at == first and re.match(rf"\w*{HOLE}[\w{HOLE}]*=", word):
            yield at, Limit(None, VARIABLE_NAME.place, "Put 'env' or 'export' before it.")
    if first < len(words):
        yield from _of_program(words, first)
        yield from _values_of("--wrap", words, first)  # as a scheduler's client takes a command
        if any(word in _STARTS_ANOTHER for word in words[:first]):
            for at in range(first + 1, len(words)):
                yield from _of_program(words, at) if words[at] in ("ssh", *_CODE_OPTIONS) else ()
        if words[first] not in ("echo", "printf", "grep", "tee"):
            code = list(code_of_interpreters(words))
            pastes = "xargs" in words and any(re.match("-[Ii]|--replace", word) for word in words)
            yield from ((at, CODE) for at in ([*code, INPUT] if code and pastes else code))


def assignments(words: Sequence[str], functions: Container[str]) -> Iterator[tuple[int, str]]:
    """The positions of the words that give a variable its value, each with that variable."""
    first = _program_at(words)
    program = words[first] if first < len(words) else ""
    rest = range(first + 1, len(words))
    if program in ("for", "select") or (program == "printf" and "-v" in words[first:][:2]):
        yield from ((at, words[first + 1 + (program == "printf")]) for at in rest[2:])
    elif program == "set" or program in functions:
        yield from ((at, ARGUMENTS) for at in rest)
    elif program in ("read", "mapfile", "readarray"):
        yield from ((INPUT, name) for name in (*words[first + 1 :], "REPLY", "MAPFILE"))
    for at, word in enumerate(words if program in _DECLARES else words[:first]):
        if found := re.match(r"(\w+)(\[.*\])?\+?=", word):
            yield at, found[1]


def files_run(words: Sequence[str]) -> Iterator[str]:
    """The names of the files that the command may run as scripts."""
    program, *rest = words[_program_at(words) :] or [""]
    name = program.rpartition("/")[2]
    if name in (".", "source") or _INTERPRETER.fullmatch(name):
        name = next((word for word in rest if word[:1] != "-"), "").rpartition("/")[2]
    elif "/" not in program:
        return
    yield name


def files_written(words: Sequence[str]) -> Sequence[str]:
    """The files to which the command copies its input."""
    first = _program_at(words)
    return words[first + 1 :] if "tee" in words[first:][:1] else ()


def _program_at(words: Sequence[str]) -> int:
    return next((at for at, word in enumerate(words) if not _LEAD.fullmatch(word)), len(words))


def limits_in_test(words: Sequence[str]) -> Iterator[tuple[int, Limit]]:
    """As `limits_of`, for the words between bash's [[ and ]]."""
    for at, word in enumerate(words[:-1]):
        if at and word in _COMPARISONS:
            yield from ((at - 1, ARITHMETIC), (at + 1, ARITHMETIC))
        elif word == "-v":
            yield at + 1, VARIABLE_NAME


def _of_program(words: Sequence[str], first: int) -> Iterator[tuple[int, Limit]]:
    """The limits that the program at this position sets on its arguments."""
    program, rest = words[first].rpartition("/")[2], range(first + 1, len(words))
    options = "".join(words[at] for at in rest if re.fullmatch(r"-\w+", words[at]))
    if program in _RUNS_ITS_WORDS:
        yield from ((at, CODE) for at in (*rest, INPUT))
    elif option := _CODE_OPTIONS.get(program):
        yield from _values_of(option, words, first)
    elif program == "let" or (program in _DECLARES and "i" in options):
        yield from ((at, ARITHMETIC) for at in rest)
    elif program in _DECLARES:
        for at in rest:
            name, _, value = words[at].partition("=")
            if HOLE in name or (re.search("[aAn]", options) and value != EXPANSION):
                yield at, VARIABLE_NAME
    elif program in _TAKES_NAMES:
        yield from (
            (at, VARIABLE_NAME) for at in (rest[:1] if program in _TAKES_NAMES[-2:] else rest)
        )
    elif program in ("printf", "test", "["):
        named = [at + 1 for at in rest[:-1] if words[at] == "-v"]
        yield from ((at, VARIABLE_NAME) for at in named)
        if program == "printf":
            operands = [at for at in rest if at not in named and words[at] not in ("-v", "--")]
            yield from ((at, FORMAT) for at in operands[:1])
    elif program in (".", "source") and rest and words[rest[0]] in (EXPANSION, "/dev/stdin"):
        yield from ((rest[0], CODE), (INPUT, CODE))
    elif re.fullmatch("[gmn]?awk|sed", program):
        given = [at + 1 for at in rest[:-1] if re.fullmatch("-[a-zE]*e", words[at])]
        operands = [at for at in rest if words[at][:1] != "-" and words[at - 1] not in ("-v", "-F")]
        yield from ((at, CODE) for at in given or (operands[:1] if "f" not in options else ()))


def _values_of(option: str, words: Sequence[str], first: int) -> Iterator[tuple[int, Limit]]:
    """The values of an option that takes code."""
    for at in range(first + 1, len(words)):
        if re.fullmatch(option, words[at - 1]) or re.match(f"({option})=", words[at]):
            yield at, CODE


def code_of_interpreters(words: Sequence[str], *, only_shells: bool = False) -> Iterator[int]:
    """The positions of what any shell or interpreter in the command runs, as after `sh -c`.

    It may stand anywhere, since many programs start another.
    """
    for start, word in enumerate(words):
        program = word.rpartition("/")[2]
        if _SHELL.fullmatch(program):
            flag, with_value = "-[a-z]*c[a-z]*", "[-+][a-z]*[oO]|--rcfile|--init-file"
        elif _PYTHON.fullmatch(program) and not only_shells:
            flag, with_value = "-[A-Za-z]*c", "-[WX]"
        elif program in _TAKES_E and not only_shells:
            flag, with_value = "-[a-z]*[eE]|--eval", "-I"
        else:
            continue
        at = start + 1
        while at < len(words) and re.match("[-+].", words[at]):
            at += 2 if re.fullmatch(with_value, words[at]) else 1
        options, operand = words[start + 1 : at], words[at] if at < len(words) else "-"
        if program == EXPANSION and not (start == 0 and options == ["-c"]):
            continue
        if any(re.fullmatch(flag, option) for option in options) or operand == EXPANSION:
            yield from range(at, len(words))[:1]
        elif operand in ("-", "/dev/stdin") or "-s" in options:
            yield INPUT
