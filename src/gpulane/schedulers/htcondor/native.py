"""Fit a job's own submit lines in with gpulane's."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpulane.errors import Refused

_LINE = re.compile(r"[ \t]*(\+?[A-Za-z_][\w.]*)[ \t]*=[ \t]*([^\n\r\0]*?)(?<!\\)[ \t]*", re.ASCII)
_KEYWORDS = ("queue", "iterate", "include", "use", "if", "elif", "else", "endif", "warning")
# Commands that the launcher depends on, by the job's key that does their work.
_TAKEN = {
    "command": "executable transfer_executable shell arguments args cmd input stdin",
    "workdir": "initialdir initial_dir iwd remote_initialdir",
    "inputs": "should_transfer_files preserve_relative_paths transfer_input_remaps",
    "outputs": "output error stdout stderr out err transfer_output "
    "transfer_error transfer_output_files transfer_output_remaps when_to_transfer_output "
    "output_destination output_directory",
    "max_parallel": "max_materialize",
    "retries": "checkpoint_exit_code",
}
STREAMING = ("stream_output", "stream_error")
_OF_THE_LOG = ("dagman_log", "log_xml", "ulog_format_options", "userlog", "userlogusexml")


def commands(lines: Iterable[str]) -> list[tuple[str, str]]:
    """Each line's name and value. Anything but one plain command is refused."""
    found = []
    for line in lines:
        parts = _LINE.fullmatch(line)
        if not parts or parts[1].lower() in _KEYWORDS or parts[2].endswith("\\"):
            raise Refused(
                f"native.htcondor can't take {line!r}",
                fix="Give each submit command as one item of the form 'name = value'.",
            )
        _check(parts[1], parts[2])
        found.append((parts[1], parts[2]))
    return found


def any_commands(lines: Iterable[str]) -> list[tuple[str, str]] | None:
    """As `commands`, for a job with no launcher. None if any is not one plain command."""
    found = [_LINE.fullmatch(line) for line in lines]
    pairs = [(parts[1], parts[2]) for parts in found if parts and not parts[2].endswith("\\")]
    is_plain = len(pairs) == len(found) and all(n.lower() not in _KEYWORDS for n, _ in pairs)
    return pairs if is_plain else None


def is_for_tracking(name: str) -> bool:
    """Whether this command would change the label or the event log by which a job is followed."""
    plain = re.sub(r"^(\+|my\.)", "", name.lower())
    return plain in _OF_THE_LOG or plain.startswith(("gpulane", "dagmannodes"))


def variables(given: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """The names that an `environment` command sets."""
    values = " ".join(value for name, value in given if name.lower() == "environment")
    return tuple(re.findall(r'(?:^|[\s";])([A-Za-z_]\w*)=', values, re.ASCII))


def stop_signals(given: Iterable[tuple[str, str]]) -> list[str]:
    """The signals by which these commands have HTCondor stop a job, as sh's `trap` names them."""
    values = (value for name, value in given if name.lower().endswith("kill_sig"))
    found = (re.fullmatch(r"(?:SIG)?([A-Z0-9]+)", value.upper()) for value in values)
    return [each[1] for each in found if each and each[1] not in ("KILL", "9")]


def is_reserved(name: str) -> bool:
    """Whether gpulane's own submit file needs this command for itself."""
    return name in _OF_THE_LOG or any(name in names.split() for names in _TAKEN.values())


def _check(name: str, value: str) -> None:
    plain = re.sub(r"^(\+|my\.)", "", name.lower())
    for key, names in _TAKEN.items():
        if plain in names.split():
            raise Refused(f"native.htcondor can't set {name}", fix=f"Use the job's own '{key}'.")
    if is_for_tracking(name):
        raise Refused(f"native.htcondor can't set {name}: gpulane follows the job by it")
    if plain == "universe" and value.lower() not in ("vanilla", "container", "docker"):
        raise Refused(f"native.htcondor can't set {name}: gpulane has no {value} universe")
    if plain == "transfer_input_files":
        for path in filter(None, map(str.strip, value.split(","))):
            if "://" not in path and not path.startswith("/"):
                raise Refused(
                    f"native.htcondor's {name} takes URLs and full paths, not {path!r}",
                    fix="Use the job's own 'inputs'.",
                )
