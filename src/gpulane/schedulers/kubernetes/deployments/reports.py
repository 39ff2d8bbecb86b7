"""What the deployments API reports and raises."""

from __future__ import annotations

from msgspec import Struct

from gpulane.errors import BadInput, GpulaneError, Refused
from gpulane.gpu.card import Gpu


class Deployment(Struct, frozen=True, kw_only=True):
    """A Deployment, with its counts of replicas."""

    name: str
    namespace: str
    desired: int
    current: int
    ready: int
    available: int
    updated: int  # replicas of the newest revision
    is_complete: bool  # every desired replica is updated and available
    gpus: int  # for each replica
    images: tuple[str, ...]
    ports: tuple[int, ...]
    created: float | None  # Unix time
    reason: str | None = None  # what holds it up; a list gives this only if `is_complete`
    fix: str | None = None
    uid: str = ""  # tells it from a later one of the same name
    is_applied: bool = False  # gpulane applied it


class PodContainer(Struct, frozen=True, kw_only=True):
    """One of a Pod's containers."""

    name: str
    is_init: bool
    is_main: bool  # the first with GPUs, or else the first
    is_running: bool
    has_log: bool  # it has started at least once
    has_previous_log: bool  # of a run before the one that its log shows
    is_at_fault: bool  # the Pod's reason is about it


class DeploymentPod(Struct, frozen=True, kw_only=True):
    """One replica's Pod."""

    name: str
    state: str  # as kubectl shows it: Running, Pending, CrashLoopBackOff, Terminating...
    is_ready: bool
    restarts: int
    host: str | None
    address: str | None
    created: float | None
    gpus: int = 0
    containers: tuple[PodContainer, ...] = ()
    reason: str | None = None  # what is wrong with it
    fix: str | None = None


class Service(Struct, frozen=True, kw_only=True):
    """A Service that reaches a Deployment's Pods."""

    name: str
    type: str
    address: str | None  # inside the cluster
    external_address: str | None
    ports: tuple[str, ...]  # PORT, or PORT:NODE_PORT
    problem: str | None = None  # why its traffic would reach no program


class DeploymentDetails(Struct, frozen=True, kw_only=True):
    """A Deployment with its Pods and Services."""

    deployment: Deployment
    pods: tuple[DeploymentPod, ...]
    services: tuple[Service, ...]


class GpuSighting(Struct, frozen=True, kw_only=True):
    """The GPUs that nvidia-smi lists inside one container."""

    pod: str
    container: str
    ok: bool  # as many as it asked for
    asked: int
    gpus: tuple[Gpu, ...]
    problem: str | None
    has_ended: bool = False  # the container ended before it could be asked


class AppliedObject(Struct, frozen=True, kw_only=True):
    """An object of any kind that gpulane applied."""

    kind: str  # a custom kind has its group too, as in Certificate.cert-manager.io
    name: str
    namespace: str | None  # None for an object of the whole cluster
    uid: str
    created: float | None
    state: str | None = None  # such as Running, or "1 of 2 ready"
    is_well: bool | None = None  # None while it starts, and for a kind with no such state
    gpus: int = 0  # for each of its Pods
    reason: str | None = None  # what is wrong with it
    fix: str | None = None
    is_applied: bool = True  # only a Deployment is ever shown without that
    why_kept: str | None = None  # why `delete` refuses it

    @property
    def reference(self) -> str:
        """Its name as the methods of `Deployments` take it."""
        return f"{self.kind}/{self.name}"


class ObjectDetails(Struct, frozen=True, kw_only=True):
    """An applied object with its Pods."""

    object: AppliedObject
    pods: tuple[DeploymentPod, ...]
    manifest: str  # YAML, without the values of a Secret


class DeploymentSettings(Struct, frozen=True, kw_only=True):
    """What `update` can change: the replicas, and the container with the GPUs."""

    image: str
    command: str  # as shell text; empty for the image's own
    gpus: int
    replicas: int
    port: int | None
    env: dict[str, str]  # only plain values of one line


class EditableObject(Struct, frozen=True, kw_only=True):
    """An object as it is now, to start an edit from."""

    text: str  # YAML
    version: str  # of that text
    settings: DeploymentSettings | None  # None if they can't describe it
    autoscaler: str | None  # the name of what sets its replicas, which `text` then leaves out


class Replacement(Struct, frozen=True, kw_only=True):
    """What a write changes in an object that exists."""

    object: str  # such as "Service web"
    namespace: str | None
    diff: str  # unified, without the values of Secrets; empty if nothing changes
    is_applied: bool  # gpulane had applied the old one


class Deployed(Struct, frozen=True, kw_only=True):
    """What was sent, or in a dry run what would be."""

    manifest: str  # YAML, without the values of Secrets
    objects: tuple[str, ...]  # such as "Service web"
    notices: tuple[str, ...]
    deployments: tuple[Deployment, ...]  # none in a dry run
    replaced: tuple[Replacement, ...] = ()
    applied: tuple[AppliedObject, ...] = ()  # none in a dry run


class NotAvailable(GpulaneError):
    """A deployment exists, but its replicas did not become available."""

    exit_code = 1


class NoSuchObject(BadInput):
    """There is no deployment, or other object, of this name."""


class WouldReplace(Refused):
    """A write would replace something unasked, so nothing was changed.

    To make exactly the changes in `replaced`, call again with `replace=error.consent`.
    """

    def __init__(self, message: str, replaced: tuple[Replacement, ...], consent: str) -> None:
        super().__init__(message)
        self.replaced, self.consent = replaced, consent
