"""The kinds of object that a cluster has, by its own list."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from msgspec import Struct

from gpulane.errors import BadInput, GpulaneError, did_you_mean
from gpulane.schedulers.kubernetes.connection import ApiServer, path_segment

AT_ONCE = 8  # requests
_REFERENCE = re.compile(r"([A-Za-z][\w.-]*)/(.+)")
_KNOWN: WeakKeyDictionary[ApiServer, list[ObjectKind]] = WeakKeyDictionary()


class ObjectKind(Struct, frozen=True):
    """A kind of object, and where the server keeps those."""

    version: str  # such as apps/v1
    kind: str
    resource: str  # such as deployments
    is_namespaced: bool

    @property
    def name(self) -> str:
        return name_of(self.version, self.kind)

    @property
    def other_names(self) -> set[str]:
        """Its names as kubectl takes them, such as job, jobs and job.batch."""
        group, words = self.version.rpartition("/")[0], {self.kind.lower(), self.resource}
        return words | {f"{word}.{group}" for word in words}

    def path(self, namespace: str | None, name: str = "") -> str:
        """Where one is, or the list of them. With no namespace, that of the whole cluster."""
        steps = [_base(self.version)]
        if namespace and self.is_namespaced:
            steps += ["namespaces", path_segment(namespace)]
        return "/".join(filter(None, [*steps, self.resource, name and path_segment(name)]))


def name_of(version: str, kind: str) -> str:
    """A kind's name. A custom kind's includes its group, since two groups may use one word."""
    group = version.rpartition("/")[0]
    return f"{kind}.{group}" if "." in group and not group.endswith(".k8s.io") else kind


def split(reference: str) -> tuple[str | None, str]:
    """The kind and the name in KIND/NAME. The kind is None for a deployment, or a bare name."""
    if not (found := _REFERENCE.fullmatch(reference)):
        return None, reference
    return None if found[1].lower() in ("deployment", "deployments") else found[1], found[2]


def discover(cluster: ApiServer) -> list[ObjectKind]:
    """Ask for the kinds that can be applied and listed, each in its preferred version."""
    groups = cluster.call("GET", "/apis").get("groups") or ()
    versions = [each["groupVersion"] for group in groups for each in group["versions"]]
    found = {each.name: each for each in _kinds_in(cluster, "v1")}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for batch in pool.map(partial(_kinds_if_served, cluster), versions):
            for each in batch:
                found.setdefault(each.name, each)
    _KNOWN[cluster] = list(found.values())
    return _KNOWN[cluster]


def named(cluster: ApiServer, word: str) -> ObjectKind:
    """The kind that a word such as Pod, pod or pods means."""
    if found := _match(_KNOWN.get(cluster) or _kinds_in(cluster, "v1"), word):
        return found
    if found := _match(known := discover(cluster), word):
        return found
    fix = did_you_mean(word, sorted(each.name.lower() for each in known))
    raise BadInput(f"the cluster has no kind '{word}'", fix=fix)


def _match(known: list[ObjectKind], word: str) -> ObjectKind | None:
    exact = [each for each in known if each.name.lower() == word.lower()]
    loose = [each for each in known if word.lower() in each.other_names]
    return next(iter(exact + loose), None)


def _kinds_in(cluster: ApiServer, version: str) -> list[ObjectKind]:
    return [
        ObjectKind(version, each["kind"], each["name"], each["namespaced"])
        for each in cluster.call("GET", _base(version)).get("resources") or ()
        if "/" not in each["name"] and {"list", "patch"} <= set(each.get("verbs") or ())
    ]


def _kinds_if_served(cluster: ApiServer, version: str) -> list[ObjectKind]:
    """As `_kinds_in`, but none for an add-on, such as the metrics server, that is down."""
    with suppress(GpulaneError):
        return _kinds_in(cluster, version)
    return []


def _base(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"
