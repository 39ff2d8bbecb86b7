"""Read the GPUs that a Pod claims through Dynamic Resource Allocation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpulane.config import limits
from gpulane.config.value import Value
from gpulane.formats.reader import MIB, rounded_up
from gpulane.gpu.catalogue import identify
from gpulane.schedulers.kubernetes.format.values import fields, listed, quantity, text_of

_REFERENCES = {"resourceClaimTemplateName": "ResourceClaimTemplate"}
_REFERENCES["resourceClaimName"] = "ResourceClaim"
_TEXT = r"""["']([^"']*)["']"""
_ANY_ATTRIBUTE = r"""device\.(?:attributes|capacity)\[["'][^"']*["']\]\."""
_NAME_TEST = re.compile(
    rf"{_ANY_ATTRIBUTE}(productName|profile)(?:\.lowerAscii\(\))?\s*"
    rf"(?:==\s*{_TEXT}|\.(?:matches|contains|startsWith)\({_TEXT}\)|in\s*\[(.*)\])"
)
_MEMORY_TEST = re.compile(
    rf"{_ANY_ATTRIBUTE}memory\.(?:compareTo\(quantity\({_TEXT}\)\)\s*>=?\s*0"
    rf"|isGreaterThan\(quantity\({_TEXT}\)\))"
)
_TYPE_TEST = re.compile(rf"device\.driver\s*==\s*{_TEXT}|{_ANY_ATTRIBUTE}type\s*==\s*{_TEXT}")


class Claimed(NamedTuple):
    """The GPUs of one request in a claim."""

    gpus: int
    model_tests: tuple[tuple[str, ...], ...] = ()  # each test lets any of its models pass
    memory_mib: int | None = None
    is_understood: bool = True  # the fields above say all that the file does


class Claims:
    """The claims of one Pod's spec, read with the objects that stand beside it in the file."""

    def __init__(self, spec: Value | None, documents: Iterable[Value]) -> None:
        entries = listed(fields(spec).get("resourceClaims"))
        self.entries = {text_of(fields(entry), "name"): entry for entry in entries}
        self._objects = {
            (text_of(fields(each), "kind"), text_of(fields(each, "metadata"), "name")): each
            for each in documents
        }

    def source(self, name: str) -> Value | None:
        """The claim or the template that the Pod's claim of this name refers to, if it is here."""
        return self._objects.get(self._reference(name))

    def of_container(self, container: Value) -> dict[tuple[str, str], Claimed]:
        """The GPUs that a container uses, by claim and request. Containers may share those."""
        found = {}
        for use in map(fields, listed(fields(container, "resources").get("claims"))):
            name, only = text_of(use, "name"), text_of(use, "request")
            for request, claimed in self._requests(name).items():
                if only in ("", request) or not request:
                    found[name, request] = claimed
        return found

    def _reference(self, name: str) -> tuple[str, str]:
        entry = fields(self.entries.get(name))
        entry |= fields(entry.get("source"))  # as it was spelt until Kubernetes 1.31
        given = ((kind, text_of(entry, key)) for key, kind in _REFERENCES.items() if key in entry)
        return next(given, ("", ""))

    def _requests(self, name: str) -> dict[str, Claimed]:
        """A claim's requests for GPUs, by name. One that lies elsewhere is judged by its own."""
        kind, reference = self._reference(name)
        if not (source := self.source(name)):
            is_for_gpus = hints_at_gpus(f"{name} {reference}")
            return {"": Claimed(1, is_understood=False)} if is_for_gpus else {}
        spec = (
            fields(source, "spec", "spec") if kind.endswith("Template") else fields(source, "spec")
        )
        if "resourceClassName" in spec:  # of the first design, which had no requests
            return {"": Claimed(1)} if hints_at_gpus(text_of(spec, "resourceClassName")) else {}
        devices = fields(spec.get("devices"))
        found = {}
        for request in map(fields, listed(devices.get("requests"))):
            if claimed := _claimed(request):
                is_understood = claimed.is_understood and devices.keys() == {"requests"}
                found[text_of(request, "name")] = claimed._replace(is_understood=is_understood)
        return found


def hints_at_gpus(names: str) -> bool:
    """Whether a word in these names of claims or device classes speaks of a GPU."""
    words = re.findall("[a-z0-9]+", names.lower())
    return any(
        "gpu" in word or word in ("mig", "cuda") or (not word.isdecimal() and identify(word))
        for word in words
        if not word.startswith("gpudirect")
    )


def _claimed(request: dict[str, Value]) -> Claimed | None:
    """What a request asks for, if that is GPUs. Of several alternatives the first is read."""
    alternatives = listed(request.get("firstAvailable"))
    asked = fields(next(iter(alternatives), request.get("exactly"))) or request
    if not hints_at_gpus(text_of(asked, "deviceClassName")):
        return None
    count = asked["count"].whole(0, limits.GPUS) if "count" in asked else 1
    is_exact = len(alternatives) < 2 and text_of(asked, "allocationMode") != "All"
    claimed = Claimed(count or 1, is_understood=is_exact)
    for selector in listed(asked.get("selectors")):
        expression = text_of(fields(selector, "cel"), "expression")
        for test in expression.split("&&"):
            claimed = _with_test(claimed, test.strip(), selector.where)
    return claimed


def _with_test(claimed: Claimed, test: str, where: str) -> Claimed:
    """The claim, narrowed by one test in CEL if that is of a form that a job can say."""
    choices = [
        _NAME_TEST.fullmatch(part.strip(" \n()") + ")" * _open(part)) for part in test.split("||")
    ]
    if all(choices):
        models = tuple(model for found in choices if found for model in _models(found))
        if models and all(map(identify, models)):
            return claimed._replace(model_tests=(*claimed.model_tests, models))
    elif found := _MEMORY_TEST.fullmatch(test):
        mib = rounded_up(quantity(Value(found[1] or found[2] or "", where)) / MIB)
        return claimed._replace(memory_mib=max(mib, claimed.memory_mib or 0) or None)
    elif _TYPE_TEST.fullmatch(test):
        return claimed
    return claimed._replace(is_understood=False)


def _open(test: str) -> int:
    """How many brackets a test leaves open once those at its ends are taken off."""
    inside = test.strip(" \n()")
    return max(inside.count("(") - inside.count(")"), 0)


def _models(test: re.Match[str]) -> list[str]:
    if test[4] is not None:
        return re.findall(_TEXT, test[4])
    return [re.sub(r"^\^?(\.\*)?|(\.\*)?\$?$", "", test[2] or test[3] or "")]
