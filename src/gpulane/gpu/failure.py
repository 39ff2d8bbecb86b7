"""Find the error that ended a program in its log, and pass over mere mentions of others.

The error is the last one that is no consequence of another, unless the program went on after it.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from gpulane.gpu.symptoms import Symptom, matching

_LONGEST_LINE, _MOST_LINES = 2000, 4000
# A program that prints more than this many ordinary lines after an error has survived it.
_LINES_AFTER_EXCEPTION, _LINES_AFTER_ERROR = 40, 2
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What launchers put before each line of a rank.
_RANK = re.compile(
    r"(?: *\d{1,5}: |\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?|\(\w+ pid=\d+[^)]*\) ?)+"
)
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w.]*\.)?(?:[A-Z]\w*(?:Error|Exception)|Exception|KeyboardInterrupt)(?::|$| \()"
    r"|terminate called|thread '.*' panicked|panic: "
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct")
_STACK = re.compile(
    r"\s|frame #\d|Exception raised from|[-=*]{5}|\d+ (successful|derived)"
    r"|Failures:$|Root Cause \(|\[\d+\]:$"  # the headings of torchrun's summary
)
_ERROR = re.compile(
    r"(?i)\b(error|fatal|fail(?:ed|ure)|cannot|can't|could not|unable to|not found|no such"
    r"|denied|killed)\b|segmentation fault|illegal instruction|syntax error|unbound variable"
    r"|: No module named"
)
_STARTS_A_LONG_ERROR = re.compile(r"nccl\w+: |docker: |nvidia-container-cli: ")
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
_ECHO = re.compile(r"\++ |\$ |#|>>> |(?:echo|grep|export) |(?i:tip|hint|note|usage|help)\b")
_TABLE = re.compile(r"\s*[|+│]|.*\[Insufficient Permissions\]|[\w .]+(?:  : | : (?:0|N/A)$)")
_NOTICE = re.compile(
    r"\b(?:WARN(?:ING)?|INFO|DEBUG)\b|\w*Warning\b|(?i:^\W*warning\b|: warning:)|^\[?[WI]\d{3,4} "
    r"|^\[W |^[\d :.-]{19,}[WI] |^Exception ignored"
)
_GOES_ON = re.compile(
    r"(?i)\b(?:retrying|will retry|trying again|falling back|fall(?:s|ing)? back to|skipping"
    r"|continuing|ignoring|recovered|(?:reducing|halving|lowering) (?:the )?batch)\b"
    r"|^caught\b|Unable to register cu\w+ factory"
)
_PROGRESS = re.compile(r"(?i)\b(?:epoch|step|iter(?:ation)?)\b\W{0,3}\d|\bloss\W{1,3}\d|\d+%\|")
# What shells and launchers say because a program under them has failed.
_CONSEQUENCE = re.compile(
    r"(?:ChildFailed|CalledProcess|BrokenPipe|ProcessExited|Signal)(?:Error|Exception)|^EOFError"
    r"|(?i:\bexit(?:ed|ing)?\W{1,2}(?:with )?(?:exit |return )?(?:code|status)|\bexitcode\b"
    r"|(?:failed|finished|exits) with (?:exit |return )?(?:code|status))|\bAborted\b|\bFAILED$"
    r"|^\w+(?: \w+){0,3} failed[.!]?$|^make(?:\[\d+\])?: \*\*\*|^(?:srun|slurmstepd\S*|mpirun)\b"
    r"(?!.*(?:execve|oom|Unable to create))|worker \(pid.* exited unexpectedly|See root cause above"
    r"|^Set the environment variable HYDRA_FULL_ERROR|^Error executing job with overrides"
    r"|^terminate called|taking the entire process down|^Fatal Python error: Aborted"
)
# Snakemake's report on a failed rule, which quotes the rule's command, and its form for an error.
_WORKFLOW_FAILED = "\nAt least one job did not complete successfully."
_WORKFLOW_REPORT = re.compile(
    r"(?m)^(?:RuleException:\nCalledProcessError in |Error in rule |Exiting because a job exec)"
)
_WORKFLOW_ERROR = re.compile(r"(?m)^(?:RuleException:\n)?(\w+) in (?:file|rule) .*, line \d+:\n")
_RANK_ENDED = re.compile(r"(?m)^srun: error: ([\w.-]+): tasks? ([\d,-]+): ([A-Za-z ()]+\d{0,3})$")
_ROOT_CAUSE = re.compile(
    r"Root Cause \(first observed failure\):(?:.*\n){1,4}?.*host +: (\S+)\n.*rank +: (\d+).*\n"
    r".*exitcode +: -(\d{1,2})\b"
)
_SIGNAL_CODES = {
    "Aborted": 134,
    "Bus error": 135,
    "Killed": 137,
    "Out Of Memory": 137,
    "Segmentation fault": 139,
}


class FailedRank(Struct, frozen=True):
    """A process of a parallel program, as its launcher reports it."""

    host: str
    ranks: str  # such as 3, or 2-3 for several that ended together
    exit_code: int


class Failure(Struct, frozen=True):
    """What a log says of its program's end."""

    message: str | None = None  # the first line of the error
    symptoms: tuple[Symptom, ...] = ()
    first_rank: FailedRank | None = None


class _Role(Enum):
    EXCEPTION = auto()
    ERROR = auto()  # any other line that reports one
    CONSEQUENCE = auto()
    STACK = auto()  # a part of a traceback, or an indented line
    NOTICE = auto()  # a warning, which may explain a later error
    MENTION = auto()  # an echoed command, a row of a table, or a blank line
    GOES_ON = auto()  # says that the program has dealt with an error
    ORDINARY = auto()


class _Line(Struct, frozen=True):
    rank: str
    text: str
    role: _Role


def find_failure(output: str, errors: str, known: Sequence[Symptom]) -> Failure:
    """The error that ended a program, from the ends of its standard output and error."""
    if errors.rstrip().endswith(_WORKFLOW_FAILED):
        errors = _WORKFLOW_ERROR.sub(r"\1: ", _WORKFLOW_REPORT.split(errors)[0])
    streams = [_lines(errors, known), _lines(output, known)]
    ends = [(lines, at) for lines in streams if (at := _last_error(lines)) is not None]
    first_rank = _first_failed_rank(errors) or _first_failed_rank(output)
    # NCCL calls its errors warnings, and a program that uses it directly may say no more.
    ends = ends or [
        (lines, len(lines) - 1) for lines in streams if lines and "NCCL WARN" in lines[-1].text
    ]
    if not ends:
        return Failure(first_rank=first_rank)
    # The streams have no common order. An exception says most, and a consequence least.
    lines, at = min(ends, key=lambda end: end[0][end[1]].role.value)
    found = _symptoms_of(_error_text(lines, at), known)
    if lines[at].role is not _Role.CONSEQUENCE:
        found = [one for one in found if not one.is_consequence]
    earlier = [
        line.text
        for stream in streams
        for line in stream
        if line.role not in (_Role.MENTION, _Role.STACK)
    ]
    causes = [one for vague in found for one in _symptoms_of(earlier, vague.explained_by)]
    specific = [one for one in found if not (one.explained_by or one.is_consequence)]
    message = lines[at].text if lines[at].role is not _Role.CONSEQUENCE or found else None
    return Failure(message, tuple(dict.fromkeys(specific or causes or found)), first_rank)


def _first_failed_rank(log: str) -> FailedRank | None:
    """The rank whose failure ended the last parallel step that failed, as its launcher tells it.

    Those that were then terminated or killed come after it. torchrun is asked only about signals,
    which leave no other trace.
    """
    for host, rank, number in _ROOT_CAUSE.findall(log):
        if int(number) != signal.SIGTERM:
            return FailedRank(host, rank, 128 + int(number))
    ends: dict[tuple[str, str], str] = {}
    for host, ranks, said in reversed(_RANK_ENDED.findall(log)):
        if (host, ranks) in ends:  # a rank ends once, so this was an earlier step
            break
        ends[host, ranks] = said
    for (host, ranks), said in reversed(ends.items()):
        number = said.rpartition(" ")[2]
        code = int(number) if number.isdecimal() else _SIGNAL_CODES.get(said.partition(" (")[0])
        if code:
            return FailedRank(host, ranks, code)
    return None


def _symptoms_of(texts: Sequence[str], known: Sequence[Symptom]) -> list[Symptom]:
    return list(dict.fromkeys(one for text in texts for one in matching(text, known)))


def _lines(log: str, known: Sequence[Symptom]) -> list[_Line]:
    lines = []
    is_ignoring = False
    for whole in _COLOUR.sub("", log).splitlines()[-_MOST_LINES:]:
        rank = found[0] if (found := _RANK.match(whole)) else ""
        text = whole[len(rank) :][:_LONGEST_LINE].rstrip()
        role = _role(text, known)
        # Python reports, and survives, the exceptions of destructors as it exits.
        if text.startswith("Exception ignored"):
            is_ignoring = True
        elif is_ignoring and role is not _Role.STACK:
            is_ignoring, role = False, _Role.MENTION if role is _Role.EXCEPTION else role
        lines.append(_Line(rank.strip(), text, role))
    return lines


def _role(text: str, known: Sequence[Symptom]) -> _Role:
    is_exception = _EXCEPTION.match(text) or text.startswith("  what():")
    if not is_exception:
        if not text or _ECHO.match(text):
            return _Role.MENTION
        if _STACK.match(text) or _TRACEBACK.search(text) or _CHAIN.match(text):
            return _Role.STACK
        if _NOTICE.search(text):
            return _Role.NOTICE
        if _GOES_ON.search(text):
            return _Role.GOES_ON
    unquoted = _QUOTED.sub("", text)
    if not (is_exception or _ERROR.search(unquoted)):
        text = unquoted  # a line that is no error may quote one
    found = matching(text, known)
    if _CONSEQUENCE.search(text) and not found:
        return _Role.CONSEQUENCE
    if found and all(one.is_consequence for one in found):
        return _Role.CONSEQUENCE
    if is_exception:
        return _Role.EXCEPTION
    if _TABLE.match(text) and not (_ERROR.search(text) and text[0].isalpha()):
        return _Role.MENTION
    return _Role.ERROR if found or _ERROR.search(text) else _Role.ORDINARY


def _last_error(lines: Sequence[_Line]) -> int | None:
    """The position of the error that ended the program, or else of its first consequence."""
    error = consequence = None
    after = progress = 0
    for at in reversed(range(len(lines))):
        line = lines[at]
        if line.role is _Role.GOES_ON or after > _LINES_AFTER_EXCEPTION:
            break
        if line.role is _Role.EXCEPTION:
            # Other ranks may print a little more before they are stopped.
            if progress > (2 if consequence is None else _LINES_AFTER_EXCEPTION):
                break
            if error is None or not _stands_apart(lines, at, error):
                return at
            break
        if line.role is _Role.ERROR and error is None:
            if after <= _LINES_AFTER_ERROR and not progress:
                error = at
        elif line.role is _Role.CONSEQUENCE and error is None and not progress:
            consequence = at
        elif line.role in (_Role.ORDINARY, _Role.NOTICE):
            is_progress = bool(_PROGRESS.search(line.text))
            progress += is_progress
            after += is_progress or line.role is _Role.ORDINARY
    return consequence if error is None else error


def _stands_apart(lines: Sequence[_Line], exception: int, error: int) -> bool:
    """Whether the program worked on between an exception and a later line of error."""
    return any(_PROGRESS.search(line.text) for line in lines[exception + 1 : error])


def _error_text(lines: Sequence[_Line], at: int) -> list[str]:
    """The lines that belong to an error: its own, what follows, and the exceptions behind it."""
    last = lines[at]
    texts = [last.text]
    is_in_traceback = False
    for line in lines[at + 1 :]:
        if line.role is _Role.STACK and _TRACEBACK.search(line.text):
            is_in_traceback = True
        is_source = is_in_traceback and line.role is _Role.STACK
        if line.role not in (_Role.MENTION, _Role.NOTICE) and not is_source:
            texts.append(line.text)
    if last.role is _Role.ERROR:
        # NCCL and the container runtimes spread one error over a few lines.
        before = (line.text for line in lines[max(at - 3, 0) : at])
        return [*texts, *filter(_STARTS_A_LONG_ERROR.match, before)]
    is_chained = False
    for line in reversed(lines[:at]):
        if line.role is _Role.GOES_ON or (
            line.role is _Role.ORDINARY and _PROGRESS.search(line.text)
        ):
            break
        if _CHAIN.match(line.text):
            is_chained = True
        elif line.role in (_Role.EXCEPTION, _Role.ERROR) and (is_chained or line.rank != last.rank):
            if line.role is _Role.EXCEPTION or is_chained:
                texts.append(line.text)
            is_chained = is_chained and line.role is not _Role.EXCEPTION
    return texts
