"""The Pods of a Deployment or other object: the GPUs that they see, and one container's log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpulane.web.pages.deployments import ChosenNamespace, current
from gpulane.web.questions import LatestAnswer
from gpulane.web.rendering import terminal_text
from gpulane.web.visit import Visit

if TYPE_CHECKING:
    from gpulane import DeploymentPod, Deployments, GpuSighting, PodContainer

_LOG_LINES = 200
_LOG_BYTES = 128 * 1024
_SIGHTING_FRESH_S = 120
_SIGHTING_PATIENCE_S = 0.3


class PodsPanel:
    """The Pods, with the log that the address chooses, or else the one that explains a fault."""

    log_lines = _LOG_LINES

    def __init__(
        self, visit: Visit, place: ChosenNamespace, name: str, pods: Sequence[DeploymentPod]
    ) -> None:
        self.pods, self._name = pods, name
        self.choice = {key: visit.query.get(key) for key in ("pod", "container", "run")}
        self.pod = _chosen_pod(pods, self.choice["pod"])
        self.container = _chosen_container(self.pod, self.choice["container"]) if self.pod else None
        self.is_previous, self.log = False, None
        if self.pod and (container := self.container):
            run = self.choice["run"] or ("previous" if container.is_at_fault else "latest")
            self.is_previous = container.has_previous_log and run == "previous"
            key = self.pod.name, self.pod.restarts, container.name, self.is_previous
            self.log = current(place.ask(key, self._tail, line="logs"))
        self.sightings = self._sightings(place)

    def _tail(self, deployments: Deployments) -> str:
        assert self.pod and self.container
        chunks = deployments.logs(
            self._name,
            pod=self.pod.name,
            container=self.container.name,
            tail=_LOG_LINES,
            previous=self.is_previous,
        )
        kept = b""
        for chunk in chunks:
            kept = (kept + chunk)[-_LOG_BYTES:]
        return terminal_text(kept.decode(errors="replace"))

    def _sightings(self, place: ChosenNamespace) -> LatestAnswer[list[GpuSighting]] | None:
        """Ask which GPUs the containers see. That runs a command in each, so it is done seldom."""
        pods = [pod for pod in self.pods if pod.state == "Running" and pod.gpus]
        if not (key := tuple((pod.name, pod.created, pod.restarts) for pod in pods)):
            return None
        asked = place.ask(key, lambda found: found.gpus(self._name), _SIGHTING_FRESH_S, "sightings")
        return current(asked, _SIGHTING_PATIENCE_S)


def _chosen_pod(pods: Sequence[DeploymentPod], wanted: str | None) -> DeploymentPod | None:
    """Of the Pods with a log: the wanted one, else the newest at fault, else the newest running."""

    def rank(pod: DeploymentPod) -> tuple[bool, bool, bool, float]:
        is_at_fault = any(each.is_at_fault for each in pod.containers)
        return pod.name == wanted, is_at_fault, pod.state == "Running", pod.created or 0

    started = [pod for pod in pods if any(each.has_log for each in pod.containers)]
    return max(started, key=rank, default=None)


def _chosen_container(pod: DeploymentPod, wanted: str | None) -> PodContainer:
    """Of the containers with a log: the wanted one, else that at fault, the main or the last."""
    started = [each for each in reversed(pod.containers) if each.has_log]
    return max(started, key=lambda each: (each.name == wanted, each.is_at_fault, each.is_main))
