"""Read the GPU terms of `requirements`, `require_gpus` and the gpus_minimum commands."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import Any

from gpulane.config.value import Value
from gpulane.formats.reader import NUMBER, Reading, brief, rounded_up
from gpulane.gpu.card import unpack_cuda
from gpulane.job.units import parse_version
from gpulane.schedulers.htcondor.format.expressions import number, operands, unquoted

GpuTerm = tuple[str, dict[str, Any]]  # a job key, and fields of GpuRequest

LIMIT_COMMANDS = {
    "gpus_minimum_memory": "gpus.memory",
    "gpus_minimum_capability": "gpus.capability",
    "gpus_maximum_capability": "gpus.capability",
    "gpus_minimum_runtime": "gpus.cuda",
}
BOX_FACTOR = " * 0.9"  # after a size, marks it as the one on the box
_PROPERTIES = "capability|globalmemorymb|devicename|driverversion|maxsupportedversion"
_ATTRIBUTE = re.compile(rf"(?:target\.|my\.)?(?:cuda0?|gpus?_)?({_PROPERTIES})", re.IGNORECASE)
_ABOUT_GPUS = re.compile(r"\b(?:cuda[0-9]*[a-z]|gpus_|totalgpus|gpus\b)", re.IGNORECASE)
_COMPARISON = re.compile(r"(=\?=|==|>=|<=|>|<)")
_MIRRORED = {">=": "<=", "<=": ">=", ">": "<", "<": ">"}
_STRING = r'"(?:[^"\\]|\\.)*"'
_REGEXP = re.compile(rf'regexp\s*\(\s*({_STRING})\s*,\s*([\w.]+)\s*(?:,\s*"\w*"\s*)?\)', re.I)
_MEMBER = re.compile(rf"stringListI?Member\s*\(\s*([\w.]+)\s*,\s*({_STRING})\s*\)", re.I)


def size_mib(text: str, per_mib: int = 1) -> int | None:
    """Parse a size, where `per_mib` without a unit make a MiB. None if it isn't constant."""
    if found := re.fullmatch(rf"({NUMBER})\s*([kmgt])(?:i?b)?", text, re.IGNORECASE):
        return rounded_up(Fraction(found[1]) * 1024 ** "kmgt".index(found[2].lower()) / 1024)
    value = number(text)
    return None if value is None or value < 0 else math.ceil(value / per_mib)


def read_limit(reading: Reading, command: str, value: Value) -> None:
    """Read one of the `LIMIT_COMMANDS`. It is kept for HTCondor too."""
    reading.keep(f"{command} = {value.data}", value.where, LIMIT_COMMANDS[command])
    if not reading.job.gpus.count:
        _warn_unrequested(reading, command, value.where)
    elif command == "gpus_minimum_memory":
        if (mib := size_mib(value.text())) is None:
            raise value.error(f"'{brief(value.text())}' is not a size", "Write it as in 16GB.")
        _apply(reading, ("gpus.memory", {"memory_mib": mib or None}), value.where)
    elif command == "gpus_minimum_runtime":
        is_packed = re.fullmatch(r"[0-9]{4,5}", value.text())
        cuda = unpack_cuda(int(value.text())) if is_packed else value.parsed(parse_version)
        _apply(reading, ("gpus.cuda", {"cuda": cuda}), value.where)
    else:
        field = "min_capability" if "minimum" in command else "max_capability"
        dotted = Value(re.sub(r"^sm_([0-9]+)([0-9])$", r"\1.\2", value.text()), value.where)
        _apply(reading, ("gpus.capability", {field: dotted.parsed(parse_version)}), value.where)


def read_constraint(reading: Reading, command: str, expression: str, where: str) -> None:
    """Read the terms that && joins. Each is kept for HTCondor, and sets a key if it can."""
    for term in operands(expression, "&&"):
        if not reading.job.gpus.count and (command == "require_gpus" or _ABOUT_GPUS.search(term)):
            _warn_unrequested(reading, command, where)
        finding = _gpu_term(term) if reading.job.gpus.count and len(term) < 4096 else None
        if finding:
            _apply(reading, finding, where)
            reading.keep(f"{command} = {term}", where, finding[0])
        else:
            reading.keep(f"{command} = {term}", where)


def _warn_unrequested(reading: Reading, command: str, where: str) -> None:
    reading.warn(where, f"{command} describes a GPU, but without request_gpus the job gets none")


def _apply(reading: Reading, finding: GpuTerm, where: str) -> None:
    """Set a key of the job's GPUs. Of two bounds, the stricter holds."""
    key, fields = finding
    for field in ("memory_mib", "min_capability", "max_capability", "cuda"):
        if fields.get(field) and (old := getattr(reading.job.gpus, field)):
            fields[field] = (min if field == "max_capability" else max)(old, fields[field])
    reading.set(key, where, **fields)


def _gpu_term(term: str) -> GpuTerm | None:
    """What one term of a constraint asks of the card, or None if no key can say it."""
    choices = [_models(choice) for choice in operands(term, "||")]
    if all(choices):
        return "gpus.model", {"models": tuple(model for models in choices for model in models)}
    name, sign, operand = _comparison(term)
    value = number(operand)
    if value is None or not 0 < value < 10**9:
        return None
    if name == "capability" and value < 100:
        return _capability(sign, value)
    if sign not in (">", ">="):
        return None
    if name == "globalmemorymb":
        if box := re.fullmatch(rf"([0-9]+){re.escape(BOX_FACTOR)}", operand):
            return "gpus.memory", {"memory_mib": int(box[1]), "memory_is_nominal": True}
        return "gpus.memory", {"memory_mib": int(value) + 1 if sign == ">" else math.ceil(value)}
    if name == "maxsupportedversion" and 1000 <= value < 99_000:
        packed = int(value) + 10 if sign == ">" else int(value)
        return "gpus.cuda", {"cuda": unpack_cuda(packed)}
    if name == "driverversion" and value < 99:
        return "gpus.cuda", {"cuda": _version_bound(sign, value)}
    return None


def _capability(sign: str, value: float) -> GpuTerm:
    fields = {}
    if "<" not in sign:
        fields["min_capability"] = _version_bound(sign, value)
    if ">" not in sign:
        fields["max_capability"] = _version_bound(sign, value)
    return "gpus.capability", fields


def _version_bound(sign: str, value: float) -> tuple[int, int]:
    """The nearest version that meets a comparison: 7.1 for `> 7.0`."""
    tenths = round(value * 10) + {">": 1, "<": -1}.get(sign, 0)
    return divmod(tenths, 10)


def _property(text: str) -> str | None:
    """The property of a card that an attribute names, in lower case and without its prefix."""
    found = _ATTRIBUTE.fullmatch(text.strip())
    return found[1].lower() if found else None


def _comparison(term: str) -> tuple[str | None, str, str]:
    """The property, the sign and the other operand, with the property on the left."""
    parts = [part.strip() for part in _COMPARISON.split(term)]
    if len(parts) != 3:
        return None, "", ""
    left, sign, right = parts
    if _property(left):
        return _property(left), sign, right
    return _property(right), _MIRRORED.get(sign, sign), left


def _models(term: str) -> list[str]:
    """The cards that a test of DeviceName allows. Empty if it isn't a plain list of names."""
    name, sign, operand = _comparison(term)
    names = []
    if name == "devicename" and sign in ("==", "=?=") and re.fullmatch(_STRING, operand):
        names = [unquoted(operand)]
    elif (found := _MEMBER.fullmatch(term)) and _property(found[1]) == "devicename":
        names = [part.strip() for part in unquoted(found[2]).split(",")]
    elif (found := _REGEXP.fullmatch(term)) and _property(found[2]) == "devicename":
        pattern = unquoted(found[1]).replace(r"\b.*\b", "-").replace(r"\b", "")
        names = [part.strip("^$.*()") for part in pattern.split("|")]
    return names if all(re.fullmatch(r"\w[\w .-]*", name) for name in names) else []
