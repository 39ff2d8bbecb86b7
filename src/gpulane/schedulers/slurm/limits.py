"""Slurm's limits on the number of jobs, against which each task of an array counts."""

from __future__ import annotations

import re
from shlex import quote

from msgspec import Struct

STALL = "sleeping and retrying"  # what sbatch says at MaxJobCount
# SubmitJob is in the name of each QoS or account limit.
REFUSAL = f"{STALL}|SubmitJob|MaxJobCount|Resource temporarily unavailable"
QUERY = "scontrol show config"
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
