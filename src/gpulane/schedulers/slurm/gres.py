"""Read which GPUs a job or a node has in use. The health check runs this in Python 3.6."""

import re
from typing import TYPE_CHECKING

from gpulane.schedulers.slurm.hostlist import expanded

if TYPE_CHECKING:
    from collections.abc import Iterator

_ITEM = re.compile(r"(?:^|,)(gpu|shard|mps)\b((?::\(null\)|:[^:,(]*)*)(?:\(([^)]*)\))?")


def used_items(gres: str) -> "Iterator[tuple[str, int, list[int]]]":
    """The type, the number of whole cards and the indices of the cards in each item of GRES.

    Items look like `gpu:a100:2(IDX:0,3)`, `gpu:2` and `shard:3(0/4,3/4)`.
    """
    for name, words, detail in _ITEM.findall(gres):
        parts = [word for word in words.split(":") if word not in ("", "(null)", "no_consume")]
        count = int(parts.pop()) if parts and parts[-1].isdecimal() else 0
        yield "".join(parts[:1]), count if name == "gpu" else 0, _indices(detail)


def _indices(detail: str) -> "list[int]":
    if re.fullmatch(r"IDX:\d+(-\d+)?(,\d+(-\d+)?)*", detail):
        return list(map(int, expanded(f"[{detail[4:]}]")))
    shares = [] if ":" in detail else detail.split(",")
    return [index for index, share in enumerate(shares) if re.match(r"[1-9]", share)]
