"""The settings of a Kubernetes target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from gpulane.errors import BadInput
from gpulane.job.units import parse_size
from gpulane.job.value import Value

_IMAGE = "python:3.12-slim"
_HELPER_IMAGE = "busybox:stable-musl"  # statically linked, so that it runs inside any image
_STORAGE = "10GB"
_KEEP_LOGS = ("auto", "always", "never")

OPTIONS = {
    "kubeconfig": "The kubeconfig file (default: KUBECONFIG or ~/.kube/config)",
    "context": "The kubeconfig's context (default: its current one)",
    "namespace": "The namespace (default: the context's)",
    "runtime_class": "The RuntimeClass of Pods with GPUs, where NVIDIA's isn't the default",
    "image": f"The image of a job that names none (default: {_IMAGE})",
    "helper_image": f"A static BusyBox, which moves files (default: {_HELPER_IMAGE})",
    "storage_class": "For the claim that holds a job's files, or none (default: the cluster's)",
    "storage": f"The size of that claim (default: {_STORAGE})",
    "keep_logs": "Whether a job that names no files gets a file Pod: auto (default), always, never",
}


class Settings(Struct, frozen=True, kw_only=True):
    runtime_class: str | None
    image: str
    helper_image: str
    storage_class: str | None
    storage_mib: int
    keep_logs: str

    @classmethod
    def of(cls, options: Mapping[str, str]) -> Settings:
        if (keep_logs := options.get("keep_logs", "auto")) not in _KEEP_LOGS:
            fix = f"Choose from: {', '.join(_KEEP_LOGS)}."
            raise BadInput(f"keep_logs can't be '{keep_logs}'", fix=fix)
        return cls(
            runtime_class=options.get("runtime_class"),
            image=options.get("image") or _IMAGE,
            helper_image=options.get("helper_image") or _HELPER_IMAGE,
            storage_class=options.get("storage_class"),
            storage_mib=Value(options.get("storage", _STORAGE), "storage").parsed(parse_size),
            keep_logs=keep_logs,
        )

    def helper(self, name: str, command: Sequence[str], most_cpu: str = "1") -> dict[str, Any]:
        """A small container of ours. Quotas insist on requests and limits."""
        return {
            "name": name,
            "image": self.helper_image,
            "command": list(command),
            "resources": {
                "requests": {"cpu": "10m", "memory": "32Mi"},
                "limits": {"cpu": most_cpu, "memory": "256Mi"},
            },
        }
