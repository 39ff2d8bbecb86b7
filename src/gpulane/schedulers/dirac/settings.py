"""The settings of a DIRAC target, and the tags that they give a job."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Struct

from gpulane.config.kinds import FLAG, TEXT, Key, Kind, parsed, text, whole
from gpulane.config.value import Value
from gpulane.gpu.card import GpuRequest
from gpulane.job.units import parse_size
from gpulane.targets.settings import BatchSettings

_NAME = r"[A-Za-z0-9_.:+-]+"
_PAIR = rf"\w[\w. -]*={_NAME}"


class TagMap(Struct, frozen=True):
    """The tags that stand for counts of GPUs, sizes and models."""

    by_count: dict[int, str] = {}
    by_mib: dict[int, str] = {}
    by_model: dict[str, str] = {}

    @classmethod
    def read(cls, value: Value) -> TagMap:
        pairs = _listed(_PAIR, "a list of KEY=TAG", "A100=gpu_a100,2=gpu_pair").read(value)
        tags = dict(pair.split("=") for pair in pairs)
        sizes = [key for key in tags if re.fullmatch(r"[\d.]+ ?[GM]i?B", key, re.IGNORECASE)]
        counts = [key for key in tags if key.isdecimal() and len(key) < 3]  # 4090 is a model
        return cls(
            by_count={int(key): tags[key] for key in counts},
            by_mib={parse_size(key): tags[key] for key in sizes},
            by_model={_plain(key): tags[key] for key in tags.keys() - {*sizes, *counts}},
        )

    def has_word(self, model: str) -> bool:
        return _plain(model) in self.by_model

    def tags(self, request: GpuRequest) -> Iterator[str]:
        """The tags for a request. A queue must have them all, so only one model can be named."""
        models = [model for model in map(_plain, request.models) if model in self.by_model]
        sizes = [mib for mib in self.by_mib if mib >= (request.memory_mib or float("inf"))]
        if request.count in self.by_count:
            yield self.by_count[request.count]
        if models:
            yield self.by_model[models[0]]
        if sizes:
            yield self.by_mib[min(sizes)]


def _listed(item: str, what: str, example: str) -> Kind:
    """Items of one shape, with commas between."""
    whole_list = text(rf"({item}(, *{item})*)?", what, example)
    return Kind(lambda value: tuple(re.findall(item, whole_list.read(value))), whole_list.schema)


def _plain(model: str) -> str:
    return re.sub(r"[\W_]", "", model).lower()


class DiracSettings(BatchSettings, frozen=True, kw_only=True):
    spool: Annotated[
        str | None,
        Key(TEXT, "The folder for jobs' files where DIRAC's commands run (over SSH: ~/.gpulane)"),
    ] = None
    site: Annotated[
        tuple[str, ...],
        Key(
            _listed(_NAME, "a list of sites", "LCG.North.org,LCG.South.org"),
            "The sites that may run jobs, with commas between (default: any)",
        ),
    ] = ()
    gpu_tag: Annotated[
        str,
        Key(
            text(_NAME, "a tag", "GPU"),
            "The tag of the GPU queues, as the site spells it (default: gpu)",
        ),
    ] = "gpu"
    tags: Annotated[
        tuple[str, ...],
        Key(
            _listed(_NAME, "a list of tags", "WholeNode,lab"),
            "Further tags for every job, with commas between",
        ),
    ] = ()
    tag_map: Annotated[
        TagMap,
        Key(
            Kind(TagMap.read, TEXT.schema),
            "Tags for GPU models, sizes and counts: A100=gpu_a100,40GB=gpu_big,2=gpu_pair",
        ),
    ] = TagMap()
    apptainer: Annotated[
        str,
        Key(
            text(r"(/\S*/(apptainer|singularity))?", "Apptainer's full path", "/opt/bin/apptainer"),
            "Apptainer's full path on the workers, if not on PATH or at its place on CVMFS",
        ),
    ] = ""
    max_parametric: Annotated[
        int, Key(whole(1, 999_999), "The server's MaxParametricJobs (default: 20)")
    ] = 20
    max_sandbox: Annotated[  # in MiB
        int,
        Key(
            parsed(parse_size, "string"),
            "The server's MaxSandboxSizeMiB, as a size (default: 10MiB)",
        ),
    ] = 10
    grid_storage: Annotated[
        bool, Key(FLAG, "yes if your VO has grid storage for results above that size (default: no)")
    ] = False
    allow_pass_env: Annotated[
        bool, Key(FLAG, "yes to accept that the server keeps the values of pass_env (default: no)")
    ] = False
