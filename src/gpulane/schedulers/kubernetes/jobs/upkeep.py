"""Act on what a look at a job has found: delete what must go, and keep its file Pod running.

Each step is safe to repeat, and is due again at the next look if a client dies before it.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gpulane.errors import Refused, Unreachable
from gpulane.job.task import Task
from gpulane.schedulers.kubernetes.connection import Conflict, Manifest, Rejected
from gpulane.schedulers.kubernetes.jobs import disks, file_pod, labels, native, submission
from gpulane.schedulers.kubernetes.jobs.depot import Depot
from gpulane.schedulers.kubernetes.jobs.observation import Observation, Removal
from gpulane.store.stored import StoredJob

_FILE_POD_CHECK_S = 10


def remove(seen: Observation, removals: Iterable[Removal]) -> None:
    """Delete these Pods or the Job.

    Each verdict is saved first, so that no client takes the deletion for a stranger's.
    """
    for removal in removals:
        pod = removal.pod
        if removal.verdict:
            seen.save_verdict(removal.verdict, pod.unit if pod else None)
        if pod:
            seen.cluster.delete(seen.cluster.path("pods", pod.name))
        else:
            delete_job(seen)


def delete_job(seen: Observation) -> None:
    """Save the logs of a Job's Pods, and delete it. Another Job of its name is spared."""
    for unit in seen.pods:
        with suppress(Unreachable, OSError):
            seen.pull_logs(unit)
    if seen.manifest:
        path = seen.cluster.path("jobs", seen.manifest["metadata"]["name"])
        with suppress(Conflict):
            seen.cluster.delete_as_seen(path, seen.manifest)


def set_lifetime(depot: Depot) -> None:
    """Give an ended Job the time to live that was held back until its results had been read."""
    seconds = native.extras(depot.run.job).spec.get(native.TTL)
    if seconds is not None:
        path = depot.cluster.path("jobs", labels.job_name(depot.run))
        with suppress(Rejected):
            depot.cluster.patch(path, {"spec": {native.TTL: seconds}})


def close_depot(job: StoredJob, depot: Depot) -> None:
    """Empty the depot of an ended job.

    The file Pod may wait for the next job, unless this one was cut short.
    """
    if depot.state.stage == "busy":
        has_run_its_course = job.exit_code is not None and not job.is_cancelled
        is_removed = disks.settle(depot, job.round, may_stay=has_run_its_course)
        if is_removed and job.is_cancelled:
            depot.pod.await_removal()


def lost_files(job: StoredJob, depot: Depot, tasks: Sequence[Task]) -> str | None:
    """A warning if these tasks' files are neither here nor in the depot any more."""
    if depot.exists():
        return None
    lost = [t for t in tasks if disks.has_files(t) and not disks.is_here(depot.folder, t.index)]
    if not lost:
        return None
    more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
    return (
        f"the files of task {lost[0].index}{more} of job {job.id} were lost with {depot.pod.name}"
    )


def discard(depot: Depot) -> None:
    """Delete the objects of all a job's rounds, and its depot."""
    cluster, selector = depot.cluster, f"{labels.TOKEN}={depot.run.token}"
    owned = {r: cluster.items(cluster.path(r), labelSelector=selector) for r in ("jobs", "secrets")}
    templates = "resourceclaimtemplates"
    owned[templates] = cluster.visible(templates, labelSelector=selector)
    for resource, objects in owned.items():
        for each in objects:
            with suppress(Conflict):
                cluster.delete_as_seen(cluster.path(resource, each["metadata"]["name"]), each)
    depot.remove()


class FilePodKeeper:
    """Sees that the file Pods of running jobs run, at the address that their tasks were told.

    Only a file Pod with a claim can be brought back. Each is looked up once in ten seconds.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, Manifest | None]] = {}  # when, and how, by its place

    def needs_repair(self, depot: Depot) -> bool:
        if depot.state.round != depot.run.round or not depot.pod.has_claim:
            return False
        last = self._seen.get(depot.place)
        if last and time.monotonic() - last[0] <= _FILE_POD_CHECK_S:
            return bool(_new_address(depot, last[1]))
        self._note(depot, None)
        with suppress(Refused):
            pod = self._note(depot, depot.pod.find())
            if not pod or file_pod.has_ended(pod):
                return depot.exists()
            return bool(_new_address(depot, pod))
        return False

    def repair(self, depot: Depot) -> None:
        """Start a lost file Pod again from its claim, and tell the tasks where it is."""
        if not depot.pod.has_claim:
            return
        pod = None
        with suppress(Refused):
            depot.wake(_FILE_POD_CHECK_S)
            pod = depot.pod.find()
            if depot.state.round == depot.run.round and (address := _new_address(depot, pod)):
                submission.redirect(depot, address)
        self._note(depot, pod)

    def _note(self, depot: Depot, pod: Manifest | None) -> Manifest | None:
        self._seen[depot.place] = time.monotonic(), pod
        return pod


def _new_address(depot: Depot, pod: Manifest | None) -> str | None:
    """The file Pod's address, if it runs at another than the tasks were told."""
    if pod and file_pod.is_running(pod) and pod["status"]["podIP"] != depot.state.address:
        return str(pod["status"]["podIP"])
    return None
