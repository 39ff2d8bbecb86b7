"""An attempt's use of its nodes: the sampler's part of a launcher, and the reading of its notes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from shlex import join

from msgspec import Struct

from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.launch.shell import assign, function, part

USE_KEYS = ("use", "cpu", "gpu_use")
SAMPLED_AFTER_S = 0.5  # as in sh/sampler.sh
_TICKS_PER_S = 100  # in /proc, whatever the kernel's own rate


class NodeUse(Struct):
    """What the notes say of one node so far. None stands for what is not known."""

    memory_mib: int | None = None
    address_space_mib: int | None = None
    sampled_ticks: int | None = None
    final_ticks: int | None = None  # of the processes that the launcher has waited for
    gpu_memory_mib: int | None = None
    gpu_use: int | None = None
    gpus_used: int | None = None


def take_note(nodes: dict[int, NodeUse], key: str, value: str) -> None:
    """Takes a note with one of `USE_KEYS` into the figures by rank, unless it is malformed."""
    words = value.split(",")
    if not words[0] or not all(len(word) < 16 and (word or "0").isdecimal() for word in words):
        return
    figures = [int(word) if word else None for word in words[1:]]
    node = nodes.setdefault(int(words[0]), NodeUse())
    if key == "use" and len(figures) == 3:
        node.memory_mib, node.sampled_ticks = _most([node.memory_mib, figures[0]]), figures[1]
        node.address_space_mib = figures[2]
    elif key == "cpu" and len(figures) == 1:
        node.final_ticks = figures[0]
    elif key == "gpu_use" and len(figures) == 3:
        node.gpu_memory_mib = _most([node.gpu_memory_mib, figures[0]])
        node.gpu_use, node.gpus_used = figures[1:]


def give_use(task: Task, by_rank: dict[int, NodeUse]) -> None:
    """Sets the task's figures. Each is that of its hungriest node, as a request is for each node.

    Only the GPUs' use is a mean.
    """
    nodes = by_rank.values()
    task.peak_memory_mib = _most(node.memory_mib for node in nodes)
    task.peak_address_space_mib = _most(node.address_space_mib for node in nodes)
    ticks = _most(each for node in nodes for each in (node.sampled_ticks, node.final_ticks))
    task.cpu_time_s = None if ticks is None else ticks / _TICKS_PER_S
    task.peak_gpu_memory_mib = _most(node.gpu_memory_mib for node in nodes)
    task.gpus_used = _most(node.gpus_used for node in nodes)
    if uses := [node.gpu_use for node in nodes if node.gpu_use is not None]:
        task.mean_gpu_use = round(sum(uses) / len(uses))


def sampler_lines(job: Job, *, simulated: bool) -> Iterator[str]:
    """Lines that define `_gl_sample`."""
    yield part("use.sh")
    yield assign(use_awk=part("use.awk"), samples_gpus=not simulated, shares_gpus=job.gpus.share)


def lone_sampler(job: Job, *, simulated: bool, reader: Sequence[str]) -> str:
    """A script that samples one attempt from outside its launcher, and prints the notes.

    Its arguments are the task, the attempt, the mark, the UUIDs, the launcher's process id and
    the node's rank. Where nvidia-smi is missing, `reader` gets the UUIDs and its arguments.
    """
    return "\n".join(
        [
            part("attempt.sh"),
            *sampler_lines(job, simulated=simulated),
            "command -v nvidia-smi >/dev/null ||",
            function("_gl_ask_driver", [f'{join(reader)} "$_gl_uuids" "$@"']),
            function("gpulane_note", ['echo "$gpulane_task $gpulane_attempt $1 $2"']),
            assign(newline="\n"),
            "gpulane_task=$1 gpulane_attempt=$2 _gl_tree=$3 _gl_uuids=$4 _gl_lane=$5",
            '_gl_mark $((_gl_tree + 1)); _gl_sample "$5" "$6" </dev/null; exit\n',
        ]
    )


def _most(figures: Iterable[int | None]) -> int | None:
    return max((figure for figure in figures if figure is not None), default=None)
