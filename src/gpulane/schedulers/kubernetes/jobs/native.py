"""What a job's `native` entries say beyond the Pod template."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import cast

from msgspec import Struct

from gpulane.config.text import Text
from gpulane.errors import BadInput
from gpulane.job.model import Job
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.deployments import manifests as services
from gpulane.schedulers.kubernetes.format.write import with_fragments

MAIN = "main"  # the task's container
TTL = "ttlSecondsAfterFinished"


class Extras(Struct, frozen=True):
    """The parts of `native` under the keys `job`, `objects` and `gpu_resource`."""

    metadata: Manifest  # of the Job
    spec: Manifest
    objects: list[services.Draft]  # to apply before the Job
    gpu_resource: str | None  # the name by which to ask for GPUs
    pod: Manifest  # what it says of the Pod's spec

    @property
    def main(self) -> Manifest:
        """What it says of the task's container."""
        containers = self.pod.get("containers") or ()
        return next((each for each in containers if each.get("name") == MAIN), {})


def extras(job: Job) -> Extras:
    return _extras(job.native.get("kubernetes", ()))


@lru_cache(maxsize=32)
def _extras(fragments: tuple[str, ...]) -> Extras:
    given = with_fragments({}, fragments)
    own, objects = given.get("job") or {}, given.get("objects") or []
    parts = [own.get("metadata") or {}, own.get("spec") or {}] if isinstance(own, dict) else [own]
    if not all(isinstance(part, dict) for part in parts) or not isinstance(objects, list):
        raise BadInput(
            "'job' takes a Job's metadata and spec, and 'objects' a list of manifests",
            where="native",
            fix="Write it as in job: {spec: {suspend: true}}.",
        )
    drafts = []
    for each in objects:
        text = Text(content=json.dumps(each, ensure_ascii=False), origin="native")
        drafts += services.from_yaml(text)
    resource = given.get("gpu_resource")
    return Extras(parts[0], parts[1], drafts, resource and str(resource), _pod_spec(given))


def _pod_spec(given: Manifest) -> Manifest:
    """The Pod's spec, checked as far as gpulane reads it. The server checks the rest."""
    spec = given.get("spec") or {}
    keys = ("containers", "initContainers", "tolerations", "resourceClaims", "volumes")
    lists = [spec.get(key) or [] for key in keys] if isinstance(spec, dict) else [spec]
    if not all(isinstance(each, list) and all(isinstance(i, dict) for i in each) for each in lists):
        raise BadInput(
            f"a Pod's spec is a mapping, whose {', '.join(keys)} are lists of mappings",
            where="native",
            fix="Write it as in spec: {containers: [{name: main, tty: true}]}.",
        )
    return cast("Manifest", spec)
