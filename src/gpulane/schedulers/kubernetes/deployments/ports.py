"""Which ports a Pod listens on, and whether a Service leads to one of them."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence, Set
from weakref import WeakKeyDictionary

from gpulane.errors import GpulaneError
from gpulane.schedulers.kubernetes import placement, trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.pod_exec import execute

OpenPorts = dict[int, bool]  # each port, and whether it is open to more than the Pod itself

_LISTENER = re.compile(r"^ *\d+: ([0-9A-F]+):([0-9A-F]{4}) \S+ 0A ", re.MULTILINE)
# 127.0.0.0/8, the same within IPv6, and ::1, as a little-endian kernel prints them.
_LOOPBACK = re.compile(r"(0{16}FFFF0000)?[0-9A-F]{6}7F|0{24}01000000")
# Looking runs a command in the Pod, so it is repeated soon only while a port is awaited.
_AWAITED_FRESH_S, _FRESH_S = 10, 120
_Looks = dict[str, tuple[float, OpenPorts | None]]
_LOOKS: WeakKeyDictionary[ApiServer, _Looks] = WeakKeyDictionary()


def parse(tables: str) -> OpenPorts:
    """The listening ports in the text of /proc/net/tcp and tcp6."""
    found: OpenPorts = {}
    for address, digits in _LISTENER.findall(tables):
        port = int(digits, 16)
        found[port] = found.get(port, False) or not _LOOPBACK.fullmatch(address)
    return found


def listening(cluster: ApiServer, pod: Manifest, wanted: Set[int]) -> OpenPorts | None:
    """A Pod's TCP ports, or those of another replica. None if gpulane can't look inside it."""
    owner, *_ = pod["metadata"].get("ownerReferences") or [pod["metadata"]]
    looks, now = _LOOKS.setdefault(cluster, {}), time.monotonic()
    at, found = looks.get(owner["uid"], (float("-inf"), None))
    is_awaited = found is not None and not all(map(found.get, wanted))
    if now - at > (_AWAITED_FRESH_S if is_awaited else _FRESH_S):
        found = _look(cluster, pod)
        looks[owner["uid"]] = now, found
    return found


def closed(port: int, open_ports: OpenPorts | None) -> str:
    """Say that a port can't be reached, and what is open in its place."""
    if open_ports and port in open_ports:
        return f"port {port} is open only on the Pod's own loopback address"
    others = [str(each) for each in sorted(open_ports or ()) if open_ports and open_ports[each]]
    instead = f", but the Pod listens on {', '.join(others)}" if others else ""
    return f"nothing listens on port {port}{instead}"


def problem_of(
    cluster: ApiServer, service: Manifest, pods: Sequence[Manifest] | None = None
) -> str | None:
    """Why a Service's traffic would reach no program in these Pods, or in all that it selects."""
    if not (selector := service["spec"].get("selector")):
        return None
    if pods is None:
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        try:
            pods = cluster.items(cluster.path("pods"), labelSelector=labels)
        except Rejected:
            return None
        if not pods:
            return f"no Pod has the labels that it selects: {labels}"
    staying = [each for each in pods if "deletionTimestamp" not in each["metadata"]]
    if not (pod := next((each for each in staying if trouble.condition(each, "Ready")), None)):
        return None
    declared = [p for each in placement.containers_of(pod["spec"]) for p in each.get("ports", ())]
    numbers = {each.get("name"): each["containerPort"] for each in declared}
    offered = service["spec"].get("ports", ())  # a headless Service may have none
    targets = [each["targetPort"] for each in offered if each["protocol"] == "TCP"]
    for target in targets:
        if isinstance(target, str) and target not in numbers:
            return f"it leads to the port named {target}, which no container declares"
    wanted = {numbers.get(target, target) for target in targets}
    open_ports = listening(cluster, pod, wanted) if wanted else None
    for port in sorted(wanted):
        if open_ports is not None and not open_ports.get(port):
            return f"its traffic is lost: {closed(port, open_ports)}"
        if open_ports is None and declared and all(p["containerPort"] != port for p in declared):
            return f"it leads to port {port}, which no container declares"
    return None


def _look(cluster: ApiServer, pod: Manifest) -> OpenPorts | None:
    """Read the kernel's tables in the first container that can. A Pod's containers share them."""
    command = ["cat", "/proc/net/tcp", "/proc/net/tcp6"]
    for status in trouble.container_statuses(pod):
        if "running" in status["state"]:
            try:
                tables = execute(cluster, pod["metadata"]["name"], status["name"], command).text
            except GpulaneError:
                return None
            if "local_address" in tables:
                return parse(tables)
    return None
