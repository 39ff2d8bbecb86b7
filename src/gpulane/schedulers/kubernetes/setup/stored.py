"""The settings that the API server holds: objects, nodes' labels and taints, and the journal."""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import yaml

from gpulane.cluster.changes import POLLING, Setting, StepFailed
from gpulane.schedulers.kubernetes import drains, nodes
from gpulane.schedulers.kubernetes.connection import ApiServer, Conflict, Manifest, Rejected
from gpulane.schedulers.kubernetes.placement import GPU
from gpulane.schedulers.kubernetes.setup import images, objects

CLUSTER = "(cluster)"  # stands for a host in plans and journals: the API server
_PLAIN_JOURNAL_BYTES = 256 * 1024  # a ConfigMap holds 1 MiB
_SETTLING_S = 15


class _BlockDumper(yaml.SafeDumper):
    """Writes a text of several lines as those lines, so that a plan can show which ones change."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


class _OnServer(Setting):
    """A setting that the API server holds."""

    def __init__(self, server: ApiServer, name: str) -> None:
        super().__init__(CLUSTER, name)
        self._server = server


class ApiObject(_OnServer):
    """An object, named by its path in the API. It reads as YAML, without what the server adds."""

    kind = "object"
    is_respelt = True

    def read(self) -> str | None:
        live = self._server.find(self.name)
        if live is None:
            return None
        metadata = {
            k: v for k, v in live["metadata"].items() if k in ("name", "namespace", "labels")
        }
        return as_yaml({k: v for k, v in live.items() if k != "status"} | {"metadata": metadata})

    def write(self, value: str | None) -> None:
        if value is None:
            self._server.delete(self.name)
            return None
        for _ in POLLING.tries(_SETTLING_S):
            try:
                return self._put(yaml.safe_load(value))
            except Rejected as error:
                # A controller may write in between, and a changed policy takes a moment to count.
                if not (isinstance(error, Conflict) or images.POLICY in error.message):
                    raise StepFailed(error.message, fix=error.fix) from error
                message = error.message
        raise StepFailed(message)

    def _put(self, manifest: Manifest) -> None:
        live = self._server.find(self.name)
        if live is None:
            self._server.create(self.name.rpartition("/")[0], manifest)
        else:
            metadata = live["metadata"] | manifest["metadata"]
            self._server.call("PUT", self.name, manifest | {"metadata": metadata})


class OnNode(_OnServer):
    """A part of a node. Its name starts with 'node NAME'."""

    @property
    def node(self) -> str:
        return self.name.split()[1]

    def text_of(self, node: Manifest) -> str | None:
        """Its value on this node."""
        raise NotImplementedError

    def put(self, node: Manifest, value: str | None) -> None:
        """Give the node's manifest this value."""
        raise NotImplementedError

    def read(self) -> str | None:
        node = self._server.find(f"{nodes.NODES}/{self.node}")
        return self.text_of(node) if node else None

    def write(self, value: str | None) -> None:
        edit_node(self._server, self.node, lambda node: self.put(node, value))


class NodeMarks(OnNode):
    """A node's GPU labels and lasting taints, which read as a line each."""

    kind = "node"

    @staticmethod
    def spell(labels: dict[str, str], taints: list[Manifest]) -> str:
        lines = [f"label {name}={labels[name]}\n" for name in objects.LABELS if name in labels]
        for taint in sorted(taints, key=lambda t: (t["key"] != GPU, t["key"], t["effect"])):
            lines.append(f"taint {taint['key']}={taint.get('value', '')}:{taint['effect']}\n")
        return "".join(lines)

    @staticmethod
    def parse(text: str | None) -> tuple[dict[str, str], list[Manifest]]:
        lines = [line.partition(" ") for line in (text or "").splitlines()]
        pairs = (rest.partition("=") for word, _, rest in lines if word == "label")
        taints = [objects.parse_taint(rest) for word, _, rest in lines if word == "taint"]
        return {name: value for name, _, value in pairs}, taints

    def text_of(self, node: Manifest) -> str:
        return self.spell(nodes.labels_of(node), nodes.lasting_taints(node))

    def put(self, node: Manifest, value: str | None) -> None:
        labels, taints = self.parse(value)
        others = {k: v for k, v in nodes.labels_of(node).items() if k not in objects.LABELS}
        node["metadata"]["labels"] = others | labels
        lasting, wanted = nodes.lasting_taints(node), {nodes.taint_text(t): t for t in taints}
        kept = [
            taint
            for taint in nodes.taints_of(node)
            if wanted.pop(nodes.taint_text(taint), None) or taint not in lasting
        ]
        node["spec"]["taints"] = [*kept, *wanted.values()]


class NodeLabel(OnNode):
    """A label that a DaemonSet goes by. Its name is 'node NAME label KEY'."""

    kind = "label"

    def text_of(self, node: Manifest) -> str | None:
        value = nodes.labels_of(node).get(self.name.split()[-1])
        return None if value is None else f"{value}\n"

    def put(self, node: Manifest, value: str | None) -> None:
        labels, key = node["metadata"].setdefault("labels", {}), self.name.split()[-1]
        if value is None:
            labels.pop(key, None)
            if key == objects.CHECKED:
                node["metadata"].get("annotations", {}).pop(key, None)
        else:
            labels[key] = value.strip()


class ConfigKey(_OnServer):
    """One file of a device plugin's ConfigMap. Its name is the map's path, a space and the key."""

    kind = "config"

    def read(self) -> str | None:
        path, key = self.name.split()
        text: str | None = (self._server.find(path) or {}).get("data", {}).get(key)
        return text

    def write(self, value: str | None) -> None:
        path, key = self.name.split()
        collection, _, name = path.rpartition("/")
        try:
            if self._server.find(path):
                left = self._server.patch(path, {"data": {key: value}})
                if name == objects.PLUGIN and not left.get("data"):
                    self._server.delete(path)
            elif value is not None:
                head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
                self._server.create(collection, head | {"data": {key: value}})
        except Rejected as error:
            raise StepFailed(error.message, fix=error.fix) from error


class NoJournal(Setting):
    """Stands for the journal of a node that is never logged in to, and so has none."""

    kind = "no journal"

    def read(self) -> None:
        return None

    def write(self, value: str | None) -> None:
        if value is not None:
            raise StepFailed("the cluster file changes nothing on this host", where=self.host)


class JournalMap(_OnServer):
    """The ConfigMap that holds the journal, with gzip once it is large. Its name is its path."""

    kind = "journal"

    def read(self) -> str | None:
        found = self._server.find(self.name) or {}
        if packed := found.get("binaryData", {}).get("journal.json.gz"):
            return gzip.decompress(base64.b64decode(packed)).decode()
        text: str | None = found.get("data", {}).get("journal.json")
        return text

    def write(self, value: str | None) -> None:
        if value is None:
            self._server.delete(self.name)
            return
        *_, namespace, _, name = self.name.split("/")
        body: Manifest = {"data": {"journal.json": value}}
        if len(value) > _PLAIN_JOURNAL_BYTES:
            packed = base64.b64encode(gzip.compress(value.encode(), 6)).decode()
            # The version stays in plain text, so that no reader takes the journal for empty.
            head = json.dumps({"version": json.loads(value)["version"], "in": "journal.json.gz"})
            body = {"data": {"journal.json": head}, "binaryData": {"journal.json.gz": packed}}
        metadata = {"name": name, "namespace": namespace}
        self._server.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata} | body)


def edit_node(server: ApiServer, name: str, edit: Callable[[Manifest], None]) -> Manifest:
    """Change a node's marks and spec in one step, over no one else's change. Gives the node."""
    path = f"{nodes.NODES}/{name}"
    for _ in POLLING.tries(_SETTLING_S):
        node = server.call("GET", path)
        wanted = deepcopy(node)
        edit(wanted)
        if wanted == node:
            return node
        try:
            return server.patch(path, drains.patch_for(node, wanted))
        except Conflict:
            continue
        except Rejected as error:
            raise StepFailed(error.message, where=name, fix=error.fix) from error
    raise StepFailed("others keep changing this node", where=name)


def as_yaml(manifest: Manifest) -> str:
    unshared = json.loads(json.dumps(manifest))  # or YAML would use anchors
    return yaml.dump(unshared, Dumper=_BlockDumper, width=1000)


def from_yaml(text: str | None) -> Any:
    return yaml.safe_load(text) if text else None


def brought_up_to(wanted: Manifest, text: str | None) -> str:
    """An ApiObject's text with all that `wanted` says."""
    return as_yaml(_merged(from_yaml(text) or {}, wanted))


def _merged(live: Any, wanted: Any) -> Any:
    """`wanted`, with the defaults that the server added to `live`. None takes a key out."""
    if isinstance(wanted, dict):
        live = live if isinstance(live, dict) else {}
        merged = live | {key: _merged(live.get(key), value) for key, value in wanted.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(live, list) and isinstance(wanted, list) and len(live) == len(wanted):
        return list(map(_merged, live, wanted))
    return wanted
