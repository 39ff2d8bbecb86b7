"""Say what a write changes in an object that exists, and hold it back until the user agrees."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Sequence
from copy import deepcopy

import msgspec

from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.deployments import describing, secret_values
from gpulane.schedulers.kubernetes.deployments.reports import Replacement, WouldReplace
from gpulane.schedulers.kubernetes.format.write import manifest_text

_SERVER_FIELDS = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
_TOOL_ANNOTATIONS = (
    "deployment.kubernetes.io/revision",
    "kubectl.kubernetes.io/last-applied-configuration",
)
_NEW_VALUE = "(withheld, a new value)"


def written_part(found: Manifest) -> Manifest:
    """A copy of an object without its status, or what the server and tools note in it."""
    kept = deepcopy(found)
    kept.pop("status", None)
    metadata = kept["metadata"]
    for key in _SERVER_FIELDS:
        metadata.pop(key, None)
    for key in _TOOL_ANNOTATIONS:
        metadata.get("annotations", {}).pop(key, None)
    if not metadata.get("annotations"):
        metadata.pop("annotations", None)
    return {"apiVersion": kept["apiVersion"], "kind": kept["kind"], "metadata": metadata} | kept


def tool_annotations(found: Manifest) -> Manifest:
    """The annotations that `written_part` leaves out."""
    annotations = found["metadata"].get("annotations", {})
    return {key: annotations[key] for key in _TOOL_ANNOTATIONS if key in annotations}


def replacement(before: Manifest, after: Manifest) -> Replacement:
    """The diff between two states of an object."""
    old, new = written_part(before), written_part(after)
    old_shown, new_shown = secret_values.withheld(old), secret_values.withheld(new)
    for was, now, shown in zip(*map(secret_values.parts_of, (old, new, new_shown)), strict=True):
        shown.update({key: _NEW_VALUE for key in now if was.get(key, now[key]) != now[key]})
    old_lines, new_lines = (manifest_text(each).splitlines() for each in (old_shown, new_shown))
    lines = list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[2:]  # no file names
    return Replacement(
        object=f"{before['kind']} {before['metadata']['name']}",
        namespace=before["metadata"].get("namespace"),
        diff="".join(f"{line}\n" for line in lines),
        is_applied=describing.is_applied(before),
    )


def check_consent(replaced: Sequence[Replacement], replace: bool | str, message: str) -> None:
    """Raise WouldReplace unless `replace` is True, or is the consent to these very changes."""
    consent = fingerprint(replaced)
    if replaced and replace not in (True, consent):
        raise WouldReplace(message, tuple(replaced), consent)


def fingerprint(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:20]
