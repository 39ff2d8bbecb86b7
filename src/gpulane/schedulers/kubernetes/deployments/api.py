"""Long-running GPU services on Kubernetes."""

from __future__ import annotations

import builtins
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress

from gpulane.config import limits
from gpulane.config.text import decode, read_text
from gpulane.config.value import Value
from gpulane.errors import BadInput, GpulaneError, Refused, did_you_mean
from gpulane.gpu.card import Gpu, GpuRequest
from gpulane.job.model import Job
from gpulane.job.units import seconds_of
from gpulane.launch.image import needs_apptainer
from gpulane.schedulers.kubernetes import gpu_choice, placement
from gpulane.schedulers.kubernetes.connection import Address, ApiServer, Manifest, Rejected
from gpulane.schedulers.kubernetes.deployments import manifests as services
from gpulane.schedulers.kubernetes.deployments import rollout
from gpulane.schedulers.kubernetes.deployments.reports import (
    Deployed,
    Deployment,
    DeploymentDetails,
    GpuSighting,
    Service,
    deployment_of,
    pod_of,
    service_of,
)
from gpulane.schedulers.kubernetes.pod_exec import execute
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from gpulane.schedulers.kubernetes.watch import ChangeSignal, watching
from gpulane.store.stored import TargetEntry
from gpulane.targets.settings import read_settings

SERVICE_TYPES = ("ClusterIP", "NodePort", "LoadBalancer")
_MOST_GPUS, _MOST_REPLICAS, _LAST_PORT = 1024, 10_000, 65_535
_DELETE_PATIENCE_S = 120


class NotAvailable(GpulaneError):
    """A deployment exists, but its replicas did not become available."""

    exit_code = 1


class Deployments:
    """The Deployments of one namespace. Get it from `Client.deployments`.

    Numbers may be given as text. The `where` of an error about an argument is its name.
    """

    def __init__(
        self, entry: TargetEntry, namespace: str | None, notify: Callable[[str], None]
    ) -> None:
        self._settings = read_settings(KubernetesSettings, entry.options)
        self._notify = notify
        self._cluster = ApiServer(Address.of(self._settings, namespace))
        self.target: str = entry.name
        self.namespace: str = self._cluster.namespace

    def close(self) -> None:
        """End its connections to the cluster. A later call makes new ones."""
        self._cluster.close()

    def create(
        self,
        name: str,
        image: str,
        command: str | Sequence[str] | None = None,
        *,
        gpus: int | str = 1,
        replicas: int | str = 1,
        port: int | str | None = None,
        env: Mapping[str, str] | None = None,
        replace: bool = True,
        force: bool = False,
        dry_run: bool = False,
    ) -> Deployed:
        """Create a Deployment, or with `replace` update the one of that name. It doesn't wait.

        A command that is text runs in a shell. `force` sends what no node can run today.
        """
        count = _whole(gpus, "gpus", 1, _MOST_GPUS)
        draft = services.from_settings(
            services.checked_name(name),
            _checked_image(image),
            command,
            gpus=count,
            resource=self._gpu_resource(count, force),
            replicas=_whole(replicas, "replicas", 0, _MOST_REPLICAS),
            port=None if port in (None, "") else _whole(port, "port", 1, _LAST_PORT),
            env=env or {},
        )
        if not replace and self._cluster.find(self._cluster.path("deployments", name)):
            raise Refused(f"there is already a deployment '{name}'", where="name")
        return self._send([draft], force, dry_run)

    def apply(
        self,
        file: str | os.PathLike[str] | None = None,
        *,
        text: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> Deployed:
        """Create or update every object of a YAML file, or of YAML text. It doesn't wait."""
        if (file is None) == (text is None):
            raise BadInput("give either a file or text")
        if len(text or "") > limits.FILE_BYTES:
            raise BadInput(f"this text is over the limit of {limits.FILE_BYTES >> 20} MiB")
        source = read_text(file) if file else decode((text or "").encode(errors="replace"), "YAML")
        return self._send(services.from_yaml(source), force, dry_run)

    def wait(
        self,
        name: str,
        *,
        timeout: float | str = "10m",
        force: bool = False,
        on_progress: Callable[[Deployment], None] | None = None,
    ) -> Deployment:
        """Wait until every replica is updated and available, or raise NotAvailable.

        `timeout` is in seconds, or text such as "10m". It gives up earlier on what waiting can't
        mend. With `force`, a lack of nodes may mend.
        """
        timeout_s = seconds_of(timeout)
        deadline, told = time.monotonic() + timeout_s, None
        with closing(rollout.follow(self._cluster, name)) as updates:
            while True:
                found, pods = next(updates)
                hindrance = rollout.hindrance(self._cluster, found, pods, may_grow=force)
                now = deployment_of(found, hindrance)
                if on_progress and now != told:
                    told = now
                    on_progress(now)
                if now.is_complete:
                    return now
                if (hindrance and hindrance.is_permanent) or time.monotonic() > deadline:
                    cause = now.reason or f"its Pods were not ready within {timeout_s:g} s"
                    stays = f"It stays until 'gpulane deployments delete {name}'."
                    raise NotAvailable(
                        f"{name} has {now.available} of {now.desired} replicas available: {cause}",
                        fix=f"{now.fix or 'See its logs.'} {stays}",
                    )

    def list(self) -> builtins.list[Deployment]:
        """Every Deployment of the namespace."""
        return [*map(deployment_of, self._cluster.items(self._cluster.path("deployments")))]

    def details(self, name: str) -> DeploymentDetails:
        """A Deployment with what holds it up, its Pods, and the Services that reach them."""
        cluster = self._cluster
        found = rollout.find(cluster, name)
        pods = rollout.pods_of(cluster, found)
        labels = found["spec"]["template"]["metadata"].get("labels", {}).items()
        reaching = []
        with suppress(Rejected):
            for service in cluster.items(cluster.path("services")):
                if (selector := service["spec"].get("selector")) and selector.items() <= labels:
                    reaching.append(service_of(service))
        return DeploymentDetails(
            deployment=deployment_of(found, rollout.hindrance(cluster, found, pods)),
            pods=tuple(map(pod_of, pods)),
            services=tuple(reaching),
        )

    def gpus(self, name: str) -> builtins.list[GpuSighting]:
        """Ask nvidia-smi in each running container that should have GPUs."""
        return [
            _sighting(self._cluster, pod["metadata"]["name"], container)
            for pod in rollout.pods_of(self._cluster, rollout.find(self._cluster, name))
            if pod_of(pod).state == "Running"
            for container in pod["spec"]["containers"]
            if placement.gpus_of(container)
        ]

    def logs(
        self,
        name: str,
        *,
        pod: str | None = None,
        container: str | None = None,
        tail: int | str | None = None,
        follow: bool = False,
    ) -> Iterator[bytes]:
        """A container's output: by default the GPU container's, in the newest running Pod."""
        pods = rollout.pods_of(self._cluster, rollout.find(self._cluster, name))
        names = [each["metadata"]["name"] for each in pods]
        pods = [each for each in pods if pod in (None, each["metadata"]["name"])]
        if not pods:
            fix = did_you_mean(pod or "", names) if names else None
            raise BadInput(f"{name} has no Pod {pod or 'now'}", fix=fix)
        chosen = max(pods, key=lambda p: (pod_of(p).state == "Running", pod_of(p).created))
        main = max(chosen["spec"]["containers"], key=lambda each: bool(placement.gpus_of(each)))
        query = {"container": container or main["name"], "follow": str(follow).lower()}
        if tail is not None:
            query["tailLines"] = str(_whole(tail, "tail", 0, 10**9))
        path = self._cluster.path("pods", chosen["metadata"]["name"], "log")
        patience = {"timeout": None} if follow else {}
        with self._cluster.stream("GET", path, params=query, **patience) as response:
            yield from response.iter_bytes()

    def scale(self, name: str, replicas: int | str) -> Deployment:
        """Set the number of replicas. It doesn't wait."""
        changes = {"spec": {"replicas": _whole(replicas, "replicas", 0, _MOST_REPLICAS)}}
        rollout.find(self._cluster, name)
        self._cluster.patch(self._cluster.path("deployments", name, "scale"), changes)
        return deployment_of(rollout.find(self._cluster, name))

    def expose(
        self,
        name: str,
        port: int | str | None = None,
        *,
        target_port: int | str | None = None,
        type: str = "ClusterIP",
    ) -> Service:
        """Give it a Service of the same name, which is deleted with it."""
        if type not in SERVICE_TYPES:
            fix = f"Choose from: {', '.join(SERVICE_TYPES)}."
            raise BadInput(f"'{type}' is not a type of Service", where="type", fix=fix)
        found = rollout.find(self._cluster, name)
        declared = next(iter(deployment_of(found).ports), None)
        if port in (None, ""):
            port = declared
        if port is None:
            raise BadInput(f"{name} declares no port", where="port", fix="Say which to expose.")
        outer = _whole(port, "port", 1, _LAST_PORT)
        inner = _whole(target_port or declared or outer, "target_port", 1, _LAST_PORT)
        manifest = services.service_for(found, outer, inner, type)
        other = self._cluster.find(self._cluster.path("services", name))
        if (
            other
            and other["metadata"].get("ownerReferences") != manifest["metadata"]["ownerReferences"]
        ):
            raise Refused(f"there is already a Service '{name}', which gpulane didn't make for it")
        return service_of(self._cluster.apply(manifest))

    def delete(self, name: str, *, wait: bool = True) -> None:
        """Delete it, and with `wait` see for up to two minutes that its Pods have gone."""
        found = rollout.find(self._cluster, name)
        self._cluster.delete(self._cluster.path("deployments", name))
        if not wait:
            return
        changed, selector = ChangeSignal(), rollout.selector(found)
        with watching(self._cluster, "pods", changed, labelSelector=selector) as pods:
            for _ in rollout.EACH_SECOND.tries(_DELETE_PATIENCE_S, sleep=changed.await_next):
                if not (left := rollout.own(found, pods.items())):
                    return
        self._notify(f"{len(left)} Pods of {name} are still ending")

    def _gpu_resource(self, count: int, force: bool) -> str:
        """The name under which the cluster offers this many GPUs on one node."""
        job, survey = Job(gpus=GpuRequest(count=count)), ClusterSurvey.of(self._cluster)
        choice = gpu_choice.choose(job, survey, self._settings.gpu_resource, force=force)
        if choice.is_claim:
            raise Refused(
                "this cluster gives GPUs only through claims, which these flags can't make",
                fix="Deploy a file with a Deployment and its ResourceClaimTemplate.",
            )
        return choice.resource

    def _send(self, drafts: Sequence[services.Draft], force: bool, dry_run: bool) -> Deployed:
        """Have the server check all these objects, and then apply them unless in a dry run."""
        survey = ClusterSurvey.of(self._cluster)
        created = {
            d.manifest["metadata"]["name"] for d in drafts if d.manifest["kind"] == "Namespace"
        }
        for draft in drafts:  # all are tried first, so that a refusal leaves nothing behind
            try:
                if draft.is_deployment:
                    self._place(draft.manifest["spec"]["template"]["spec"], survey, force)
                if draft.manifest["metadata"].get("namespace") not in created:
                    self._cluster.apply(draft.manifest, dry_run=True)
            except Refused as error:
                error.where = draft.where
                raise
        sent = [] if dry_run else [(each, self._cluster.apply(each.manifest)) for each in drafts]
        return Deployed(
            manifest="---\n".join(draft.text for draft in drafts),
            objects=tuple(draft.title for draft in drafts),
            notices=tuple(dict.fromkeys(notice for draft in drafts for notice in draft.notices)),
            deployments=tuple(deployment_of(found) for draft, found in sent if draft.is_deployment),
        )

    def _place(self, spec: Manifest, survey: ClusterSurvey, force: bool) -> None:
        """Add to a Pod's spec what its GPUs need, and refuse what no node can ever run."""
        known = None if force or survey.may_grow else survey.nodes
        placement.place(spec, known, self._settings.runtime_class, is_in_a_cloud=bool(survey.cloud))
        for container in placement.containers_of(spec):
            placement.hide_gpus(container)
            for resource, count in placement.gpus_of(container).items():
                gpu_choice.choose(Job(gpus=GpuRequest(count=count)), survey, resource, force=force)


def deployments_on(
    on: str | None,
    namespace: str | None,
    *,
    resolve: Callable[[str | None], TargetEntry],
    named: Sequence[TargetEntry],
    notify: Callable[[str], None],
) -> Deployments:
    """The Deployments of the target that the user means.

    `resolve` finds a target by its name, or the default one. `named` are the user's own targets.
    """
    return Deployments(_chosen_target(on, resolve, named), namespace, notify)


def _chosen_target(
    on: str | None, resolve: Callable[[str | None], TargetEntry], named: Sequence[TargetEntry]
) -> TargetEntry:
    """The one named, or the default target if that is a cluster, or else the only cluster."""
    entry = resolve(on)
    if entry.scheduler == "kubernetes":
        return entry
    if on:
        raise Refused(f"deployments need Kubernetes, and {on} is {entry.scheduler}")
    clusters = [entry for entry in named if entry.scheduler == "kubernetes"]
    if len(clusters) > 1:
        choices = ", ".join(entry.name for entry in clusters)
        raise BadInput("there are several clusters", fix=f"Pick one with --on: {choices}.")
    return clusters[0] if clusters else resolve("kubernetes")


def _whole(value: object, name: str, least: int, most: int) -> int:
    return Value.of(value, name).whole(least, most)


def _checked_image(image: str) -> str:
    if needs_apptainer(image) or not re.fullmatch(r"\w[\w./:@-]*", image):
        fix = "Give its name in a registry, such as nvidia/cuda:12.4.1-base-ubuntu22.04."
        raise BadInput(
            f"'{image}' is not an image that Kubernetes can pull", where="image", fix=fix
        )
    return image.removeprefix("docker://")


def _sighting(cluster: ApiServer, pod: str, container: Manifest) -> GpuSighting:
    """Run nvidia-smi in a container, and compare the GPUs that it lists with those asked for."""
    reply = execute(cluster, pod, container["name"], ["nvidia-smi", "-L"])
    listed = re.findall(
        r"^\s*(?:GPU \d+: )?(.*?)\s+(?:Device +\d+: )?\(UUID: (.*?)\)", reply.text, re.M
    )
    gpus = [Gpu(name=name, uuid=uuid) for name, uuid in listed]
    gpus = [gpu for gpu in gpus if (gpu.uuid or "").startswith("MIG-")] or gpus
    asked, problem = sum(placement.gpus_of(container).values()), None
    if reply.code:
        problem = f"nvidia-smi fails: {reply.complaint}"
    elif len(gpus) != asked:
        problem = f"it asked for {asked} and sees {len(gpus)}"
    return GpuSighting(
        pod=pod,
        container=container["name"],
        ok=not problem,
        asked=asked,
        gpus=tuple(gpus),
        problem=problem,
    )
