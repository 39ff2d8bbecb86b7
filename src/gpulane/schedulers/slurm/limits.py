"""Slurm's limits: on the number of jobs, which each task of an array is, and on their time."""

from __future__ import annotations

import re
from collections.abc import Mapping
from shlex import quote

from msgspec import Struct

from gpulane.schedulers.slurm.nodes import seconds

STALL = "sleeping and retrying"  # what sbatch says at MaxJobCount
# SubmitJob is in the name of each QoS or account limit.
REFUSAL = f"{STALL}|SubmitJob|MaxJobCount|Resource temporarily unavailable"
QUERY = "scontrol show config"
TIMES = """\
sacctmgr -nP show qos format=name,maxwall
sacctmgr -nP show associations user="$(id -un)" format=account,maxwall,defaultqos,qos"""
_USUAL_ARRAY_SIZE = 1001


class Limits(Struct, frozen=True):
    array_size: int
    job_count: int | None
    largest_index: int | None


def parse_limits(config: str) -> Limits:
    """Read the limits in the output of QUERY."""
    sizes = re.findall(r"(?:^MaxArraySize *= |max_array_tasks=)(\d+)", config, re.MULTILINE)
    count = re.search(r"^MaxJobCount *= (\d+)", config, re.MULTILINE)
    size = min(map(int, sizes), default=_USUAL_ARRAY_SIZE)
    bound = re.search(r"^MaxArraySize *= (\d+)", config, re.MULTILINE)
    return Limits(size or 1, int(count[1]) if count else None, int(bound[1]) - 1 if bound else None)


def most_time_s(times: str, policies: str, options: Mapping[str, str | None]) -> int | None:
    """The least time limit that a QoS or an account may set for a job with these options.

    Slurm takes a longer job, even in a trial, and never starts it. `times` is the output of
    TIMES, and `policies` that of `nodes.POLICIES`.
    """
    rows = [line.split("|") for line in times.splitlines()]
    own = [row for row in rows if len(row) == 4 and options.get("account") in (None, row[0])]
    usual = (name for row in own for name in (row[2] or row[3]).split(","))
    names = {options["qos"]} if options.get("qos") else set(usual)
    chosen = (options.get("partition") or "").split(",")
    for partition, qos in re.findall(r"PartitionName=(\S+).* QoS=(\S+)", policies):
        if partition in chosen or not any(chosen):
            names.add(qos)
    walls = [row[1] for row in (*own, *(row for row in rows if len(row) == 2 and row[0] in names))]
    return min(filter(None, map(seconds, walls)), default=None)


def room_script(batch_script: str, most: int) -> str:
    """Prints the size, up to `most`, of the largest array of this script that Slurm takes now.

    It bisects with trial submissions, which know every limit and all the jobs that count.
    """
    return f"""\
fits=0 too_many={most + 1} size={most}
while [ "$size" -gt "$fits" ]; do
    if printf %s {quote(batch_script)} | sbatch --test-only --array="0-$((size - 1))" 2>&1 |
        grep -Eq {quote(REFUSAL)}; then too_many=$size; else fits=$size; fi
    size=$(((fits + too_many) / 2))
done
echo "$fits"
"""
