"""Long-running GPU services on Kubernetes."""

from __future__ import annotations

import builtins
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from gpulane.config import limits
from gpulane.config.text import Text, decode, read_text
from gpulane.errors import BadInput, Refused, did_you_mean
from gpulane.job.units import seconds_of
from gpulane.schedulers.kubernetes.connection import (
    Address,
    ApiServer,
    Conflict,
    Manifest,
    Rejected,
)
from gpulane.schedulers.kubernetes.deployments import (
    applied,
    causes,
    editing,
    inside,
    manifests,
    ports,
    replacing,
    rollout,
    sending,
)
from gpulane.schedulers.kubernetes.deployments.describing import (
    deployment_of,
    object_of,
    pod_of,
    service_of,
)
from gpulane.schedulers.kubernetes.deployments.manifests import Draft, checked_number
from gpulane.schedulers.kubernetes.deployments.reports import (
    AppliedObject,
    Deployed,
    Deployment,
    DeploymentDetails,
    DeploymentSettings,
    EditableObject,
    GpuSighting,
    NotAvailable,
    ObjectDetails,
    Service,
    WouldReplace,
)
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.watch import ChangeSignal, watching
from gpulane.store.stored import TargetEntry
from gpulane.targets.settings import read_settings

SERVICE_TYPES = ("ClusterIP", "NodePort", "LoadBalancer")
_DELETE_PATIENCE_S = 120


class Deployments:
    """The Deployments of one namespace. Get it from `Client.deployments`.

    Numbers may be given as text. The `where` of an error about an argument is its name.

    Where a method says so, `name` may also be KIND/NAME, for any other object that gpulane applied.
    `replace` is True to replace what exists, False to raise WouldReplace, or that error's consent.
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
        replace: bool | str = True,
        force: bool = False,
        dry_run: bool = False,
    ) -> Deployed:
        """Create a Deployment, or with `replace` update the one of that name. It doesn't wait.

        A command that is text runs in a shell. `force` sends what no node can run today.
        """
        count = checked_number(gpus, "gpus")
        draft = manifests.from_settings(
            manifests.checked_name(name),
            manifests.checked_image(image),
            command,
            gpus=count,
            replicas=checked_number(replicas, "replicas"),
            port=manifests.checked_port(port),
            env=env or {},
            resource=sending.gpu_resource(self._cluster, self._settings, count, force),
        )
        try:
            return self._send([draft], replace, force, dry_run)
        except WouldReplace as error:
            error.where = "name"
            raise

    def apply(
        self,
        file: str | os.PathLike[str] | None = None,
        *,
        text: str | None = None,
        replace: bool | str = True,
        force: bool = False,
        dry_run: bool = False,
    ) -> Deployed:
        """Create or update every object of a YAML file, or of YAML text. It doesn't wait."""
        if (file is None) == (text is None):
            raise BadInput("give either a file or text")
        source = read_text(file) if file else _pasted(text or "")
        drafts = manifests.from_yaml(source)
        for draft in drafts:
            applied.make_findable(draft.manifest)
        return self._send(drafts, replace, force, dry_run)

    def editable(self, name: str) -> EditableObject:
        """A deployment or KIND/NAME as it is now, for `update` or `edit`."""
        return editing.editable(self._cluster, applied.find(self._cluster, name))

    def update(
        self,
        name: str,
        *,
        since: DeploymentSettings | None = None,
        replace: bool | str = False,
        force: bool = False,
        dry_run: bool = False,
        **settings: object,
    ) -> Deployed:
        """Change some of a Deployment's settings, and keep all else. It doesn't wait.

        With `since`, only those that differ from it are changed, and one that someone else has
        changed too needs `replace`.
        """
        change = editing.by_settings(self._cluster, self._settings, settings, since, force)
        return editing.rewrite(self._cluster, name, change, replace, dry_run)

    def edit(
        self,
        name: str,
        text: str,
        *,
        since: str | None = None,
        replace: bool | str = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> Deployed:
        """Store this YAML in place of a deployment or KIND/NAME. It doesn't wait.

        `since` is the version that was edited. If it has changed since, this needs `replace`.
        """
        change = editing.by_text(self._cluster, self._settings, _pasted(text), since, force)
        return editing.rewrite(self._cluster, name, change, replace, dry_run)

    def wait(
        self,
        name: str,
        *,
        timeout: float | str = "10m",
        force: bool = False,
        on_progress: Callable[[Deployment], None] | None = None,
    ) -> Deployment:
        """Wait until every replica is updated and available, or raise NotAvailable.

        `timeout` is in seconds, or text such as "10m". It gives up earlier where waiting can't
        help. With `force`, it also waits for a node that the cluster doesn't have yet.
        """
        timeout_s = seconds_of(timeout)
        deadline, told = time.monotonic() + timeout_s, None
        cause_of = partial(causes.of_pod, self._cluster, may_grow=force)
        with closing(rollout.follow(self._cluster, name)) as updates:
            while True:
                found, pods = next(updates)
                hindrance = rollout.hindrance(self._cluster, found, pods, cause_of)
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
        """Every Deployment of the namespace. One that is only up between crashes has a reason."""
        cluster, listed = self._cluster, []
        deployments = cluster.items(cluster.path("deployments"))
        pods = cluster.visible("pods", labelSelector="pod-template-hash") if deployments else []
        for found in deployments:
            hindrance = None
            if rollout.is_complete(found):  # the others' counts show that something is wrong
                cause_of = partial(causes.of_pod, cluster)
                hindrance = rollout.hindrance(cluster, found, rollout.own(found, pods), cause_of)
            listed.append(deployment_of(found, hindrance))
        return listed

    def objects(self, *, elsewhere: Iterable[str] | None = None) -> builtins.list[AppliedObject]:
        """The objects of every kind that gpulane applied in the namespace, or to the whole cluster.

        With `elsewhere`, also those in all other namespaces. A user who may not list across the
        cluster gets those in the namespaces that it names.
        """
        return applied.search(self._cluster, elsewhere)

    def refresh(self, objects: Sequence[AppliedObject]) -> builtins.list[AppliedObject]:
        """These objects with their present states. It is far cheaper than `objects`."""
        return applied.refresh(self._cluster, objects)

    def namespaces(self) -> builtins.list[str]:
        """The cluster's namespaces, or only this one for a user who may not list them."""
        with suppress(Rejected):
            return [each["metadata"]["name"] for each in self._cluster.items("/api/v1/namespaces")]
        return [self.namespace]

    def details(self, name: str) -> DeploymentDetails:
        """A Deployment with what holds it up, its Pods, and the Services that reach them."""
        cluster = self._cluster
        found = rollout.find(cluster, name)
        pods = rollout.pods_of(cluster, found)
        known = {pod["metadata"]["uid"]: causes.of_pod(cluster, pod) for pod in pods}

        def cause_of(pod: Manifest) -> causes.PodTrouble | None:
            return known[pod["metadata"]["uid"]]

        labels = found["spec"]["template"]["metadata"].get("labels", {}).items()
        reaching = [
            service_of(service, ports.problem_of(cluster, service, pods))
            for service in cluster.visible("services")
            if (selector := service["spec"].get("selector")) and selector.items() <= labels
        ]
        return DeploymentDetails(
            deployment=deployment_of(found, rollout.hindrance(cluster, found, pods, cause_of)),
            pods=tuple(pod_of(pod, cause_of(pod)) for pod in pods),
            services=tuple(reaching),
        )

    def object_details(self, name: str) -> ObjectDetails:
        """KIND/NAME with what is wrong with it, its Pods and its manifest."""
        cluster = self._cluster
        found = applied.find(cluster, name)
        pods = [pod_of(p, causes.of_pod(cluster, p)) for p in rollout.pods_of(cluster, found)]
        return ObjectDetails(
            object=object_of(found, applied.trouble_of(cluster, found)),
            pods=tuple(pods),
            manifest=Draft(replacing.written_part(found)).text,
        )

    def gpus(self, name: str) -> builtins.list[GpuSighting]:
        """Ask nvidia-smi in each running container with GPUs, of a deployment or KIND/NAME."""
        return inside.sightings(self._cluster, self._pods(name))

    def logs(
        self,
        name: str,
        *,
        pod: str | None = None,
        container: str | None = None,
        tail: int | str | None = None,
        follow: bool = False,
        previous: bool = False,
    ) -> Iterator[bytes]:
        """The output of a container of a deployment or KIND/NAME.

        By default it is the GPU container's, in the newest running Pod. With `previous` it is that
        of the run before the last restart.
        """
        pods = self._pods(name)
        names = [each["metadata"]["name"] for each in pods]
        pods = [each for each in pods if pod in (None, each["metadata"]["name"])]
        if not pods:
            fix = did_you_mean(pod or "", names) if names else None
            raise BadInput(f"{name} has no Pod {pod or 'now'}", fix=fix)
        chosen = max(pods, key=lambda p: (pod_of(p).state == "Running", pod_of(p).created))
        query = {"follow": str(follow).lower(), "previous": str(previous).lower()}
        if tail is not None:
            query["tailLines"] = str(checked_number(tail, "tail"))
        yield from inside.log(self._cluster, chosen, container, query)

    def scale(self, name: str, replicas: int | str) -> Deployment:
        """Set the number of replicas. It doesn't wait."""
        changes = {"spec": {"replicas": checked_number(replicas, "replicas")}}
        name = rollout.find(self._cluster, name)["metadata"]["name"]
        self._cluster.patch(self._cluster.path("deployments", name, "scale"), changes)
        return deployment_of(rollout.find(self._cluster, name))

    def expose(
        self,
        name: str,
        port: int | str | None = None,
        *,
        target_port: int | str | None = None,
        type: str = "ClusterIP",
        replace: bool | str = True,
    ) -> Service:
        """Give it a Service of the same name, which is deleted with it."""
        if type not in SERVICE_TYPES:
            fix = f"Choose from: {', '.join(SERVICE_TYPES)}."
            raise BadInput(f"'{type}' is not a type of Service", where="type", fix=fix)
        cluster = self._cluster
        found = rollout.find(cluster, name)
        name = found["metadata"]["name"]
        declared = next(iter(deployment_of(found).ports), None)
        if not (outer := manifests.checked_port(port) or declared):
            raise BadInput(f"{name} declares no port", where="port", fix="Say which to expose.")
        inner = checked_number(target_port or declared or outer, "target_port")
        manifest = manifests.service_for(found, outer, inner, type)
        owners = manifest["metadata"]["ownerReferences"]
        other = cluster.find(cluster.path("services", name))
        if other and other["metadata"].get("ownerReferences") != owners:
            fix = "Edit that Service, or delete it first."
            message = f"there is already a Service '{name}', which gpulane didn't make for it"
            raise Refused(message, fix=fix)
        replaced = sending.try_out(cluster, [Draft(manifest)], replace)
        replacing.check_consent(replaced, replace, sending.in_use(replaced))
        stored = cluster.apply(manifest)
        for each in replaced if replace is True else ():
            if each.diff:
                self._notify(f"replaced the {each.object}:\n{each.diff.rstrip()}")
        return service_of(stored, ports.problem_of(cluster, stored, self._pods(name)))

    def delete(self, name: str, *, wait: bool = True, uid: str | None = None) -> None:
        """Delete a deployment or KIND/NAME. With `wait`, wait up to two minutes for its Pods.

        With `uid`, refuse a later object of the same name.
        """
        cluster = self._cluster
        found = applied.find(cluster, name)
        if why := object_of(found).why_kept:
            raise Refused(f"gpulane keeps {name}: {why}", fix="Use kubectl for that.")
        pods = {pod["metadata"]["uid"] for pod in rollout.pods_of(cluster, found)} if wait else ()
        seen = {"metadata": {"uid": uid or found["metadata"]["uid"]}}
        try:
            cluster.delete_as_seen(cluster.path_of(found), seen)
        except Conflict:
            raise Refused(f"{name} was deleted and made anew meanwhile, so it stays") from None
        if finalizers := ", ".join(found["metadata"].get("finalizers", ())):
            self._notify(f"the cluster keeps {name} while it is in use ({finalizers})")
        if not pods:
            return
        changed = ChangeSignal()
        if found["kind"] == "Pod":
            which = {"fieldSelector": f"metadata.name={found['metadata']['name']}"}
        else:
            which = {"labelSelector": rollout.selector(found)}
        with watching(cluster, "pods", changed, **which) as watch:
            for _ in rollout.EACH_SECOND.tries(_DELETE_PATIENCE_S, sleep=changed.await_next):
                if not (left := [pod for pod in watch.items() if pod["metadata"]["uid"] in pods]):
                    return
        self._notify(f"{len(left)} Pods of {name} are still ending")

    def _pods(self, name: str) -> builtins.list[Manifest]:
        return rollout.pods_of(self._cluster, applied.find(self._cluster, name))

    def _send(
        self, drafts: Sequence[Draft], replace: bool | str, force: bool, dry_run: bool
    ) -> Deployed:
        """Have the server check all these objects, and then apply them unless in a dry run."""
        for draft in drafts:
            if draft.is_deployment:
                spec = draft.manifest["spec"]["template"]["spec"]
                try:
                    sending.place(self._cluster, self._settings, spec, force)
                except Refused as error:
                    error.where = draft.where
                    raise
        replaced = sending.try_out(self._cluster, drafts, replace)
        replacing.check_consent(replaced, replace, sending.in_use(replaced))
        stored = [] if dry_run else sending.apply_all(self._cluster, drafts)
        return sending.report(drafts, replaced, stored)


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


def _pasted(text: str) -> Text:
    if len(text) > limits.FILE_BYTES:
        raise BadInput(f"this text is over the limit of {limits.FILE_BYTES >> 20} MiB")
    return decode(text.encode(errors="replace"), "YAML")
