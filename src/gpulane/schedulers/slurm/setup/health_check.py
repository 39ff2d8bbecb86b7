"""Slurm's part of the health check, as it runs on a node. It needs only Python 3.6."""

import glob
import os
import re
import subprocess
from contextlib import suppress
from typing import TYPE_CHECKING

from gpulane.cluster.health import on_node, state
from gpulane.schedulers.slurm.gres import used_items
from gpulane.schedulers.slurm.hostlist import expanded
from gpulane.schedulers.slurm.setup.reasons import Mark, NodeReason, reason_in

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

AFTER_JOB = "after-job"  # the argument that the epilog gives
_SERVED = "/run/slurm/conf/slurm.conf"  # where a configless slurmd has the controller's files
_COUNT = re.compile(r"(?:^|,)gpu(?::[^,(]*)?:(\d+)(?=[(,]|$)")
_SLICE = re.compile(r"\dg\.\d+gb")


class SlurmOnNode(on_node.SchedulerOnNode):
    """Asks slurmctld about this node, and reads its gres.conf."""

    def __init__(self, settings: "dict[str, Any]") -> None:
        self._settings = settings
        self._name = os.environ.get("SLURMD_NODENAME") or self.host
        self.host = _short(self._name)
        configs = filter(os.path.exists, [os.environ.get("SLURM_CONF", ""), _SERVED])
        config = next(configs, settings["config"])
        self._gres_path = os.path.join(os.path.dirname(config), "gres.conf")
        self._environment = {"PATH": os.environ.get("PATH", os.defpath), "SLURM_CONF": config}
        self._shown = ""  # the node's line, as last seen
        self._added: list[Mark] = []

    def is_in_rollout(self) -> bool:
        with suppress(OSError, subprocess.SubprocessError):
            return _reason(self._node()).is_rollouts
        return False

    def gpus_in_jobs(self) -> "set[str] | None":
        node = self._node(is_fresh=True)
        if _field(node, "CPUAlloc") == "0":
            return set()
        if not re.search(r"(^|,)gpu\b", _field(node, "Gres")):  # any job may use any card
            return None
        used = [_field(node, "GresUsed")]
        # Older releases show a shared card as free once one of its jobs has ended.
        if re.search(r"(shard|mps)[^,]*\(IDX:", used[0]):
            used += self._gres_of_jobs()
        items = used_items(",".join(used))
        return self._files({index for _, _, indices in items for index in indices})

    def freed_gpus(self) -> "set[str]":
        """The cards of the job that has just ended, as far as no other job has them."""
        indices = set(map(int, re.findall(r"\d+", os.environ.get("SLURM_JOB_GPUS", ""))))
        in_jobs, own = self.gpus_in_jobs(), self._files(indices)
        return set() if own is None or in_jobs is None else own - in_jobs

    def unused_gpus(self) -> "set[str]":
        """The cards that gres.conf leaves out, as it does a broken one."""
        named = {file for files in self._declared() for file in files}
        present = set(glob.glob("/dev/nvidia[0-9]*"))
        return present - named if present & named else set()

    def drained_hosts(self) -> "list[str]":
        return [
            _short(_field(node, "NodeName"))
            for node in self._scontrol("show", "nodes").splitlines()
            if any(mark.by == "health" for mark in _reason(node).marks)
        ]

    def drain(self, faults: "list[on_node.Fault]") -> None:
        """Add each card's first fault, unless the node is out of service for another cause.

        After a reboot it is down as not responding, which Slurm ends as soon as slurmd registers.
        """
        reason = _reason(self._node(is_fresh=True))
        blamed = [mark.gpu for mark in reason.marks if mark.by == "health"]
        self._added = []
        if not blamed and (reason.marks or not (reason.theirs is None or reason.is_passing)):
            return
        for fault in faults:
            if fault.gpu not in blamed:
                blamed.append(fault.gpu)
                self._added.append(Mark("health", fault.gpu, fault.reason))
        if self._added:
            reason.marks += self._added
            self._update(reason)

    def take_back(self) -> None:
        reason = _reason(self._node(is_fresh=True))
        kept = [mark for mark in reason.marks if mark not in self._added]
        if kept != reason.marks:
            reason.marks = kept
            self._update(reason)

    def _files(self, indices: "set[int]") -> "set[str] | None":
        """The device files of the cards with these indices of Slurm's. None if they may be any.

        An index counts the GPUs that Slurm offers: in gres.conf's order, by file, or in PCI order
        under AutoDetect or Links=. It is also what a job that isn't confined has in
        CUDA_VISIBLE_DEVICES, where it counts all the cards in PCI order.
        """
        if not indices:
            return set()
        declared, cards = self._declared(), self._in_pci_order()
        listed = [min(files, key=len) for files in declared]  # a slice's caps have longer names
        orders = [listed, sorted(listed, key=_number)] if listed else []
        if not (_SLICE.search(_field(self._node(), "Gres")) or any(f[1:] for f in declared)):
            offered = [file for file in cards if file in listed] or cards
            if len(offered) != (len(listed) or self._count()):
                return None
            orders += [offered, cards]
        if not orders or any(max(indices) >= len(order) for order in orders):
            return None
        return {order[index] for order in orders for index in indices}

    def _in_pci_order(self) -> "list[str]":
        """The cards' device files, as the last check saw them: the driver may be hung by now."""
        cards = state.last_saved(self._settings, self.host).get("cards", ())
        return [card["file"] for card in sorted(cards, key=lambda card: card["address"] or "")]

    def _count(self) -> int:
        """The node's GPUs, as Slurm counts them. 0 until the controller has answered."""
        return sum(map(int, _COUNT.findall(_field(self._shown, "Gres"))))

    def _declared(self) -> "list[list[str]]":
        """The device files of each GPU in gres.conf. Empty if AutoDetect finds any others."""
        found = []
        for words in _statements(self._gres_path):
            is_own = self.host in map(_short, expanded(words.get("nodename", self.host)))
            if is_own and words.get("name", "").lower() == "gpu":
                found += [[file] for file in expanded(words.get("file", ""))]
                found += filter(None, [list(expanded(words.get("multiplefiles", "")))])
        if len(found) < self._count():
            return []
        return [list(map(os.path.realpath, files)) for files in found]

    def _gres_of_jobs(self) -> "Iterator[str]":
        active = "--states=running,suspended,configuring,stopped"
        for job in self._run("squeue", "-a", "-h", "-w", self._name, active, "-o", "%A").split():
            shown = self._scontrol("show", "job", job)
            for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", shown):
                if self._name in expanded(nodes):
                    yield gres

    def _node(self, *, is_fresh: bool = False) -> str:
        if is_fresh or not self._shown:
            self._shown = self._scontrol("show", "node", self._name)
        return self._shown

    def _update(self, reason: NodeReason) -> None:
        self._run("scontrol", "update", f"NodeName={self._name}", *reason.update())

    def _scontrol(self, *words: str) -> str:
        return self._run("scontrol", "--all", "--details", "--oneliner", *words)

    def _run(self, *words: str) -> str:
        # As bytes, since Python 3.6 takes a hook's locale for ASCII.
        argv = [word.encode("utf-8", "surrogateescape") for word in words]
        output = subprocess.check_output(argv, env=self._environment, timeout=5)
        return output.decode("utf-8", "surrogateescape")


def scheduler(settings: "dict[str, Any]") -> SlurmOnNode:
    return SlurmOnNode(settings)


def main(settings: "dict[str, Any]", arguments: "list[str]") -> int:
    slurm = scheduler(settings)
    on_node.check(slurm, settings, slurm.freed_gpus() if arguments == [AFTER_JOB] else None)
    return 0


def _statements(path: str) -> "Iterator[dict[str, str]]":
    """The words of each line of a file and of those that it includes, by lower-case keys."""
    if not os.path.exists(path):
        return
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        text = re.sub(r"\\[ \t]*\n", "", re.sub(r"#.*", "", file.read()))
    for line in text.splitlines():
        included = re.match(r"(?i)include\s+(\S+)", line)
        if included:
            yield from _statements(os.path.join(os.path.dirname(path), included[1]))
        else:
            pairs = re.findall(r'(\w+)\s*=\s*("[^"]*"|\S*)', line)
            yield {key.lower(): value.strip('"') for key, value in pairs}


def _reason(node: str) -> NodeReason:
    return NodeReason(re.findall(r"\w+", _field(node, "State")), reason_in(node.rstrip("\n")))


def _field(node: str, key: str) -> str:
    found = re.search(rf"(?<!\S){key}=(\S*)", node)
    return found[1] if found else ""


def _number(file: str) -> "tuple[int, str]":
    return len(file), file


def _short(name: str) -> str:
    return name.partition(".")[0].lower()
