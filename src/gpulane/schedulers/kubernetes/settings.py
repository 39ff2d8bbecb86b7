"""The settings of a Kubernetes target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from gpulane.config.kinds import TEXT, Key, Kind, choice, parsed
from gpulane.job.units import parse_size
from gpulane.targets.settings import TargetSettings

_IMAGE = "python:3.12-slim"
_HELPER_IMAGE = "busybox:stable-musl"  # statically linked, so that it runs inside any image


def _image(default: str) -> Kind:
    """An image's name, where an empty one stands for the default."""
    return Kind(lambda value: value.text() or default, TEXT.schema)


class KubernetesSettings(TargetSettings, frozen=True, kw_only=True):
    kubeconfig: Annotated[
        str | None, Key(TEXT, "The kubeconfig file (default: KUBECONFIG or ~/.kube/config)")
    ] = None
    context: Annotated[
        str | None, Key(TEXT, "The kubeconfig's context (default: its current one)")
    ] = None
    namespace: Annotated[str | None, Key(TEXT, "The namespace (default: the context's)")] = None
    runtime_class: Annotated[
        str | None,
        Key(TEXT, "The RuntimeClass of Pods with GPUs, where NVIDIA's isn't the default"),
    ] = None
    gpu_resource: Annotated[
        str | None,
        Key(TEXT, "The resource or device class by which to ask for GPUs (default: found out)"),
    ] = None
    queue: Annotated[str | None, Key(TEXT, "The LocalQueue of Kueue that jobs go to")] = None
    image: Annotated[
        str, Key(_image(_IMAGE), f"The image of a job that names none (default: {_IMAGE})")
    ] = _IMAGE
    helper_image: Annotated[
        str,
        Key(
            _image(_HELPER_IMAGE), f"A static BusyBox, which moves files (default: {_HELPER_IMAGE})"
        ),
    ] = _HELPER_IMAGE
    storage_class: Annotated[
        str | None,
        Key(
            TEXT,
            "The class of the volume claim for a job's files, or none (default: the cluster's)",
        ),
    ] = None
    storage: Annotated[  # in MiB
        int, Key(parsed(parse_size, "string"), "The size of that claim (default: 10GB)")
    ] = 10 * 1024
    keep_logs: Annotated[
        str,
        Key(
            choice("auto", "always", "never"),
            "Whether a job that names no files gets a file Pod: auto (default), always, never",
        ),
    ] = "auto"

    def helper(self, name: str, command: Sequence[str], most_cpu: str = "1") -> dict[str, Any]:
        """The spec of a small container of `helper_image`. Quotas insist on requests and limits."""
        return {
            "name": name,
            "image": self.helper_image,
            "command": list(command),
            "resources": {
                "requests": {"cpu": "10m", "memory": "32Mi"},
                "limits": {"cpu": most_cpu, "memory": "256Mi"},
            },
        }
