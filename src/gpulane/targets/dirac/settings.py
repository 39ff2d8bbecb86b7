"""A DIRAC target's own settings, and the tags that they give a job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from gpulane.errors import BadInput
from gpulane.gpu.card import GpuRequest
from gpulane.job.units import parse_size

OPTIONS = {
    "site": "The sites that may run jobs, with commas between (default: any)",
    "gpu_tag": "The tag of the GPU queues, as the site spells it (default: gpu)",
    "tags": "Further tags for every job, with commas between",
    "tag_map": "Tags for GPU models, sizes and counts: A100=gpu_a100,40GB=gpu_big,2=gpu_pair",
    "apptainer": "Apptainer's full path on the workers, if not on PATH or at its place on CVMFS",
    "max_parametric": "The server's MaxParametricJobs (default: 20)",
    "max_sandbox": "The server's MaxSandboxSizeMiB, as a size (default: 10MiB)",
    "grid_storage": "yes if your VO has grid storage for results above that size (default: no)",
    "allow_pass_env": "yes to accept that the server keeps the values of pass_env (default: no)",
}
_NAME = r"[\w.:+-]+"
_YES_OR_NO = "(?i)yes|no|true|false"


class Settings(Struct, frozen=True, kw_only=True):
    sites: tuple[str, ...]
    gpu_tag: str
    tags: tuple[str, ...]
    tags_by_count: dict[int, str]
    tags_by_mib: dict[int, str]
    tags_by_model: dict[str, str]
    apptainer: str | None
    max_parametric: int
    max_sandbox_mib: int
    has_grid_storage: bool

    def mapped_tags(self, request: GpuRequest) -> Iterator[str]:
        """A queue must have all of a job's tags, so of several models only one can be named."""
        models = [model for model in map(_plain, request.models) if model in self.tags_by_model]
        sizes = [mib for mib in self.tags_by_mib if mib >= (request.memory_mib or float("inf"))]
        if request.count in self.tags_by_count:
            yield self.tags_by_count[request.count]
        if models:
            yield self.tags_by_model[models[0]]
        if sizes:
            yield self.tags_by_mib[min(sizes)]


def read(options: Mapping[str, str]) -> Settings:
    def matching(key: str, pattern: str, default: str) -> str:
        value = options.get(key, default).strip()
        if not re.fullmatch(pattern, value, re.ASCII):
            raise BadInput(f"the target's '{key}' can't be {value!r}", fix=f"{OPTIONS[key]}.")
        return value

    def listed(key: str, item: str) -> tuple[str, ...]:
        return tuple(re.findall(item, matching(key, rf"({item}(, *{item})*)?", "")))

    matching("allow_pass_env", _YES_OR_NO, "no")
    mapping = dict(pair.split("=") for pair in listed("tag_map", rf"\w[\w. -]*={_NAME}"))
    sizes = [key for key in mapping if re.fullmatch(r"[\d.]+ ?[GM]i?B", key, re.IGNORECASE)]
    counts = [key for key in mapping if key.isdecimal() and len(key) < 3]  # 4090 is a model
    return Settings(
        sites=listed("site", _NAME),
        gpu_tag=matching("gpu_tag", _NAME, "gpu"),
        tags=listed("tags", _NAME),
        tags_by_count={int(key): mapping[key] for key in counts},
        tags_by_mib={parse_size(key): mapping[key] for key in sizes},
        tags_by_model={_plain(key): mapping[key] for key in mapping.keys() - {*sizes, *counts}},
        apptainer=matching("apptainer", r"(/\S*/(apptainer|singularity))?", "") or None,
        max_parametric=int(matching("max_parametric", r"[1-9]\d{0,5}", "20")),
        max_sandbox_mib=parse_size(options.get("max_sandbox", "10MiB")),
        has_grid_storage=matching("grid_storage", _YES_OR_NO, "no")[0] in "yYtT",
    )


def _plain(model: str) -> str:
    return re.sub(r"[\W_]", "", model).lower()
