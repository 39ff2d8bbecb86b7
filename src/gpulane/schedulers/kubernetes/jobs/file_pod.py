"""A file Pod: a small Pod without a GPU that holds the depots of one job or several.

Only this Pod mounts the claim. Tasks on several nodes couldn't share a common ReadWriteOnce
volume, and a node's local volume would tie them to a node that may have no GPU.

Each job that keeps files there has an annotation on the claim, or without one on the Pod. Both
are removed only while no such annotation is left.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from gpulane.backoff import Backoff
from gpulane.errors import Refused, Unreachable
from gpulane.job.patterns import plain
from gpulane.job.reason import ReasonCode
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import placement, trouble
from gpulane.schedulers.kubernetes.connection import ApiServer, Conflict, Manifest, Rejected
from gpulane.schedulers.kubernetes.format.write import literal, memory_text
from gpulane.schedulers.kubernetes.jobs import labels
from gpulane.schedulers.kubernetes.jobs.job_manifest import script
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.watch import ChangeSignal, watching

PORT, CONTAINER = 7077, "files"
CLAIMS = "persistentvolumeclaims"
START_PATIENCE_S = 300
_IDLE_S = 120  # spares the next job or command the wait for a Pod and a volume
_REMOVAL_PATIENCE_S, _QUOTA_PATIENCE_S = 30, 15
_USUAL_START_S, _USUAL_BINDING_S = 5, 2
_EACH_SECOND = Backoff(1, 1)
_RESOURCES = {"Pod": "pods", "Secret": "secrets", "PersistentVolumeClaim": CLAIMS}
_INHERITED = ("imagePullSecrets", "securityContext", "serviceAccountName")
_HOLDER, _REMINDER = "jobs.gpulane/", "gpulane/reminded"
_LONG_S = 3600


def needs_file_pod(run: Run) -> bool:
    """Whether the job has files, or is a long one that may write some.

    Any other runs wherever it would under kubectl, which keeps no files either. So does a user's
    own manifest, and a job that runs in place or discards its whole folder.
    """
    job = run.job
    keeps_none = job.as_written or run.has_remote_workdir or "." in map(plain, job.discard)
    return job.self_contained or ((job.time_s or 0) >= _LONG_S and not keeps_none)


def claim_spec(settings: KubernetesSettings) -> Manifest:
    """The spec of a file Pod's claim."""
    size = {"requests": {"storage": memory_text(settings.storage)}}
    spec: Manifest = {"accessModes": ["ReadWriteOnce"], "resources": size}
    if settings.storage_class:
        spec["storageClassName"] = settings.storage_class
    return spec


def pod_spec(settings: KubernetesSettings, tasks: Manifest, main: Manifest) -> Manifest:
    """A file Pod's spec without its volume. `tasks` is the spec of the job's own Pods."""
    serving = script("depot.sh") + "serve\n"
    words = ["sh", "-c", script("file_pod.sh"), "sh", str(PORT), str(_IDLE_S), serving]
    container = settings.helper(CONTAINER, [literal(word) for word in words])
    container["volumeMounts"] = [{"name": "files", "mountPath": "/files"}]
    placement.hide_gpus(container)
    if "securityContext" in main:
        container["securityContext"] = main["securityContext"]
    spec: Manifest = {key: tasks[key] for key in _INHERITED if key in tasks} | {
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "tolerations": tasks.get("tolerations", []),
        "containers": [container],
    }
    security = spec.get("securityContext") or {}
    if user := (security | (main.get("securityContext") or {})).get("runAsUser"):
        spec["securityContext"] = {"fsGroup": user} | security  # or only root could fill the claim
    return spec


def off_gpu_nodes(label: str) -> Manifest:
    """A preference for nodes without this label, lest an autoscaler have to keep a costly one."""
    wish = {"weight": 100, "preference": placement.label_test(label, "DoesNotExist")}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}


def manifests(name: str, family: str, spec: Manifest, claim: Manifest | None) -> list[Manifest]:
    """The manifests of the claim, if there is a spec for one, and of the Pod."""
    metadata = {"name": name, "labels": labels.MANAGED | {labels.FAMILY: family}}
    disk = {"persistentVolumeClaim": {"claimName": name}} if claim else {"emptyDir": {}}
    annotations = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"annotations": annotations},
        "spec": spec | {"volumes": [{"name": "files", **disk}]},
    }
    if not claim:
        return [pod]
    volume = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}
    return [volume | {"spec": claim}, pod]


def holders(subject: Manifest) -> list[str]:
    """The tokens of the jobs that keep files in this claim or Pod."""
    keys = subject["metadata"].get("annotations") or ()
    return [key.removeprefix(_HOLDER) for key in keys if key.startswith(_HOLDER)]


def is_running(pod: Manifest) -> bool:
    return bool(trouble.condition(pod, "Ready")) and "deletionTimestamp" not in pod["metadata"]


def has_ended(pod: Manifest) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _lacks_a_node(pod: Manifest, found: trouble.Trouble) -> bool:
    """Whether the scheduler has no node for the Pod, and doesn't blame its volume."""
    is_unplaced = trouble.condition(pod, "PodScheduled", "False")
    is_volume_blamed = "volume" in found.cause.lower() or trouble.lacks_a_volume(pod)
    return bool(is_unplaced) and not is_volume_blamed


def _is_room_coming(pod: Manifest, found: trouble.Trouble) -> bool:
    """Whether the nodes are only busy, or an autoscaler is adding one."""
    is_busy = "No preemption victims" in str(trouble.condition(pod, "PodScheduled", "False"))
    return is_busy or found.code == ReasonCode.STARTING


class DeadFilePod(Unreachable):
    """A file Pod can't start until its dead predecessor is deleted, which the caller forbade."""


class NoNode(Refused):
    """No node takes a file Pod, for a reason other than its claim."""


class FilePod:
    """A file Pod with its claim, if it has one. Any of several clients may start or remove it.

    `objects` are its manifests, with the Pod's last. `may_delete` lets `start` replace a dead Pod.
    """

    def __init__(
        self, cluster: ApiServer, objects: Sequence[Manifest], *, may_delete: bool = True
    ) -> None:
        self._cluster, self._objects, self._may_delete = cluster, objects, may_delete
        self.name: str = objects[-1]["metadata"]["name"]
        self.has_claim = any(_RESOURCES[each["kind"]] == CLAIMS for each in objects)
        self._storage = cluster.path(CLAIMS if self.has_claim else "pods", self.name)

    def find(self) -> Manifest | None:
        return self._ours(self._cluster.path("pods", self.name))

    def is_held_by(self, token: str) -> bool:
        """Whether the job's files still exist."""
        found = self._ours(self._storage)
        if not found or (not self.has_claim and not is_running(found)):
            return False
        return token in holders(found) or labels.token_of(found) == token

    def is_shared(self, token: str) -> bool:
        """Whether another job keeps files here."""
        found = self._ours(self._storage)
        return bool(found and set(holders(found)) - {token})

    def hold(self, token: str) -> None:
        """Create the claim or the Pod if it is missing, and keep others from removing it."""
        mark, first = {_HOLDER + token: "keeps files here"}, self._objects[0]
        annotations = first["metadata"].get("annotations", {}) | mark
        # A patch just after its creation would clash with the binding of a claim, and delay that.
        marked = first | {"metadata": first["metadata"] | {"annotations": annotations}}
        while not self._create(marked):
            try:
                found = self._cluster.patch(self._storage, {"metadata": {"annotations": mark}})
                if "deletionTimestamp" not in found["metadata"]:
                    return
            except Rejected as error:
                if error.code != 404:
                    raise

    def release(self, token: str, *, may_stay: bool = False) -> bool:
        """Take back a job's hold, and say whether that was the end of the Pod and its claim.

        With `may_stay` they are left for the next job.
        """
        while found := self._ours(self._storage):
            try:
                if token in holders(found):
                    note = {"metadata": {"annotations": {_HOLDER + token: None}}}
                    found = self._cluster.patch(self._storage, note)
                if may_stay or holders(found) or labels.token_of(found) not in (None, token):
                    return False
                pod = self.find()
                self._cluster.delete_as_seen(self._storage, found, "resourceVersion")
                if pod and self.has_claim:
                    self.stop(pod)
                return True
            except Rejected as error:
                if error.code not in (404, 409):
                    raise
        if self.has_claim and (pod := self.find()):
            self.stop(pod)
        return True

    def stop(self, pod: Manifest, grace_s: int = 1) -> None:
        """Delete this very Pod, and not one that another client has started since."""
        with suppress(Conflict):
            path = self._cluster.path("pods", self.name)
            self._cluster.delete_as_seen(path, pod, gracePeriodSeconds=grace_s)

    def start(
        self,
        notify: Callable[[str], None],
        patience_s: float = START_PATIENCE_S,
        node_patience_s: float | None = None,
    ) -> Manifest:
        """Create the Pod unless it runs, and give it once it does. Raises Refused if it won't.

        `node_patience_s` counts instead of `patience_s` while no node is open to the Pod.
        """
        if (pod := self.find()) and is_running(pod):
            return pod
        for manifest in self._objects:
            if _RESOURCES[manifest["kind"]] != CLAIMS:
                self._create(manifest)
        if node_patience_s is None:
            node_patience_s = patience_s
        began, told, is_unplaced = time.monotonic(), None, False
        deadline = began + patience_s
        for pods in self._sightings("pods", node_patience_s + patience_s):
            if not pods or has_ended(pods[0]):
                break
            if is_running(pods[0]):
                return pods[0]
            found, now = trouble.of_pod_in(self._cluster, pods[0]), time.monotonic()
            if trouble.lacks_a_volume(pods[0]) and now - began > _USUAL_BINDING_S:
                found = self._see_to_claim() or found
            is_unplaced = bool(found and _lacks_a_node(pods[0], found))
            if found and found.is_permanent:
                told = found.cause
                break
            if found and found.cause != told and now - began > _USUAL_START_S:
                told = found.cause
                notify(f"the job's file Pod waits: {told}")
            if is_unplaced and node_patience_s > patience_s:
                deadline = now + patience_s  # It is yet to start once it has a node.
            is_shut_out = is_unplaced and not (found and _is_room_coming(pods[0], found))
            if now > (began + node_patience_s if is_shut_out else deadline):
                break
        problem = (
            f"the Pod that holds the job's files doesn't start: {told or 'no reason is given'}"
        )
        if is_unplaced:
            raise NoNode(problem, fix="Try again when a node can take it.")
        raise Refused(
            problem, fix="Check the target's helper_image and storage_class, which may be none."
        )

    def await_removal(self) -> None:
        """Wait a while for the deleted Pod to go."""
        self._settled("pods")

    def _see_to_claim(self) -> trouble.Trouble | None:
        """Say why the claim has no volume, or if it has one, remind the scheduler of that.

        The scheduler can miss a binding that comes while it tries the Pod. It then leaves the Pod
        for five minutes, unless the claim changes.
        """
        claim = self._ours(self._storage)
        if claim and claim.get("status", {}).get("phase") != "Bound":
            return trouble.of_claim(trouble.events_of(self._cluster, claim))
        if claim:
            note = {"metadata": {"annotations": {_REMINDER: str(int(time.time()))}}}
            with suppress(Rejected):
                self._cluster.patch(self._storage, note)
        return None

    def _ours(self, path: str) -> Manifest | None:
        """The object at this path, unless it is missing or not gpulane's."""
        found = self._cluster.find(path)
        return found if found and labels.is_managed(found) else None

    def _create(self, manifest: Manifest) -> bool:
        """Create the Pod or its claim, in place of a dead one. False if a sound one exists."""
        resource = _RESOURCES[manifest["kind"]]
        if not self._make_way(manifest["kind"]):
            return False
        for _ in _EACH_SECOND.tries(_QUOTA_PATIENCE_S):
            try:
                self._cluster.create(self._cluster.path(resource), manifest)
                return True
            except Conflict:  # another client was quicker
                return False
            except Rejected as error:  # A quota still counts what has just been deleted.
                if "exceeded quota" not in error.message:
                    raise
                refusal = error
        raise refusal

    def _make_way(self, kind: str) -> bool:
        """Wait out or delete a dead object of this kind and name. False if a sound one is there."""
        resource = _RESOURCES[kind]
        found = self._cluster.find(self._cluster.path(resource, self.name))
        if found and not labels.is_managed(found):
            raise Refused(f"the {kind} {self.name} exists, and is not gpulane's")
        if found and "deletionTimestamp" in found["metadata"]:
            found = self._settled(resource)
        is_stuck = bool(found and "deletionTimestamp" in found["metadata"])
        if found and resource == "pods" and (is_stuck or has_ended(found)):
            if not self._may_delete:
                raise DeadFilePod(f"the file Pod {self.name} has ended")
            self.stop(found, grace_s=0)
        elif is_stuck:
            raise Refused(f"the {kind} {self.name} is still being deleted")
        elif found:
            return False
        return True

    def _settled(self, resource: str) -> Manifest | None:
        """Its object of this kind, once any deletion has had time to finish."""
        found: list[Manifest] = []
        with suppress(Rejected):
            for found in self._sightings(resource, _REMOVAL_PATIENCE_S):
                if not found or "deletionTimestamp" not in found[0]["metadata"]:
                    break
        return found[0] if found else None

    def _sightings(self, resource: str, patience_s: float) -> Iterator[list[Manifest]]:
        """Its object of this kind in a list, or an empty one, on each change and each second."""
        changed, selector = ChangeSignal(), f"metadata.name={self.name}"
        with watching(self._cluster, resource, changed, fieldSelector=selector) as watch:
            for _ in _EACH_SECOND.tries(patience_s, sleep=changed.await_next):
                yield watch.items()
