"""Look inside containers: at their logs, and at the GPUs that they see."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from gpulane.errors import BadInput, GpulaneError, did_you_mean
from gpulane.gpu.card import Gpu
from gpulane.schedulers.kubernetes import placement
from gpulane.schedulers.kubernetes.connection import ApiServer, Manifest
from gpulane.schedulers.kubernetes.deployments import causes
from gpulane.schedulers.kubernetes.deployments.describing import pod_of
from gpulane.schedulers.kubernetes.deployments.reports import GpuSighting
from gpulane.schedulers.kubernetes.pod_exec import execute

_KILLED = 137
# What the kubelet and the runtimes say of an exec in a container that has just ended.
_HAS_ENDED = re.compile(
    r"container not found|stopped container|stopped state|not running|CONTAINER_EXITED|"
    r"no running task|task \w+ not found|not created or running"
)


def log(
    cluster: ApiServer, pod: Manifest, container: str | None, query: dict[str, str]
) -> Iterator[bytes]:
    """A container's output. By default the main one's, or that of the init container before it."""
    known = {each.name: each for each in pod_of(pod).containers}
    if container is None:
        started = [each for each in known.values() if each.is_init and each.has_log]
        main = next(each for each in known.values() if each.is_main)
        container = (started[-1] if started and not main.has_log else main).name
    if container not in known:
        raise BadInput(
            f"the Pod {pod['metadata']['name']} has no container '{container}'",
            fix=did_you_mean(container, list(known)),
        )
    path = cluster.path("pods", pod["metadata"]["name"], "log")
    patience = {"timeout": None} if query["follow"] == "true" else {}
    query = query | {"container": container}
    with cluster.stream("GET", path, params=query, **patience) as response:
        yield from response.iter_bytes()


def sightings(cluster: ApiServer, pods: Sequence[Manifest]) -> list[GpuSighting]:
    """Ask nvidia-smi in each running container that should have GPUs."""
    found = []
    for pod in pods:
        running = {each.name for each in pod_of(pod).containers if each.is_running}
        if "deletionTimestamp" not in pod["metadata"]:
            for container in pod["spec"]["containers"]:
                if container["name"] in running and placement.gpus_of(container):
                    found.append(_sighting(cluster, pod["metadata"]["name"], container))
    return found


def _sighting(cluster: ApiServer, pod: str, container: Manifest) -> GpuSighting:
    """Run nvidia-smi in a container, and compare the GPUs that it lists with those asked for."""
    asked, name = sum(placement.gpus_of(container).values()), container["name"]
    gpus, problem, ending = [], None, None
    try:
        reply = execute(cluster, pod, name, ["nvidia-smi", "-L"])
    except GpulaneError as error:
        if not (ending := _ending(cluster, pod, name, error.message)):
            raise
    else:
        gpus = _listed(reply.text)
        if reply.code:
            # nvidia-smi is killed with the rest of a container that ends under it.
            said = "stopped container" if reply.code == _KILLED else reply.complaint
            ending = _ending(cluster, pod, name, said)
            problem = f"nvidia-smi fails: {reply.complaint}"
        elif len(gpus) != asked:
            problem = f"it asked for {asked} and sees {len(gpus)}"
    return GpuSighting(
        pod=pod,
        container=name,
        ok=not (ending or problem),
        asked=asked,
        gpus=tuple(gpus),
        problem=ending or problem,
        has_ended=bool(ending),
    )


def _listed(text: str) -> list[Gpu]:
    """The GPUs that `nvidia-smi -L` lists, or only their MIG slices if it lists any."""
    listed = re.findall(r"^\s*(?:GPU \d+: )?(.*?)\s+(?:Device +\d+: )?\(UUID: (.*?)\)", text, re.M)
    gpus = [Gpu(name=name, uuid=uuid) for name, uuid in listed]
    return [gpu for gpu in gpus if (gpu.uuid or "").startswith("MIG-")] or gpus


def _ending(cluster: ApiServer, pod: str, container: str, said: str) -> str | None:
    """Why the container has ended, if that is why a command in it failed with these words."""
    if not (now := cluster.find(cluster.path("pods", pod))):
        return "the Pod has gone"
    if not any(each.name == container and each.is_running for each in pod_of(now).containers):
        cause = causes.of_pod(cluster, now)
        return cause.cause if cause else f"the container {container} has ended"
    # The Pod's status lags by a second or so. The runtime's own failures start with OCI.
    is_from_runtime = "OCI runtime exec failed" in said and "nvidia-smi" not in said
    if _HAS_ENDED.search(said) or is_from_runtime:
        return f"the container {container} has ended"
    return None
