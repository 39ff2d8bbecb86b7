"""Cancel single tasks. An Indexed Job can't drop an index, and replaces a Pod that is deleted.

So the list of cancelled tasks goes in the round's Secret, where each launcher reads it. The Pod of
such a task ends as a success, lest a manifest's limit on failures end the other tasks.
"""

from __future__ import annotations

import base64
import time
from collections.abc import Sequence
from contextlib import suppress

from gpulane.errors import Refused, Unreachable
from gpulane.job.task import Task
from gpulane.launch import cancelling
from gpulane.schedulers.kubernetes.jobs import labels, native
from gpulane.schedulers.kubernetes.jobs.job_manifest import has_launcher
from gpulane.schedulers.kubernetes.jobs.observation import Observation


def reads_list(seen: Observation) -> bool:
    return has_launcher(seen.run) and cancelling.reads_list(seen.depot.folder.read("launch.sh"))


def write_list(seen: Observation) -> None:
    """Put all the round's cancelled tasks in its Secret."""
    if "successPolicy" in native.extras(seen.run.job).spec:
        raise cancelling.refusal(seen.job.id, "its successPolicy would count them as successes")
    text = cancelling.list_text(seen.job.cancelled_tasks[seen.run.round])
    secret = seen.cluster.path("secrets", labels.round_name(seen.run))
    if seen.manifest:
        seen.cluster.patch(
            secret, {"data": {"cancelled": base64.b64encode(text.encode()).decode()}}
        )


def hurry(seen: Observation, tasks: Sequence[Task]) -> None:
    """Have these tasks' Pods get the list now, as they do on any change, and not in a minute."""
    change = {"metadata": {"annotations": {"gpulane/cancelled": str(time.time())}}}
    for unit in {seen.run.unit_of(task.index) or 0 for task in tasks}:
        for pod in seen.pods.get(unit, []):
            if pod.host and not pod.has_ended:
                with suppress(Refused):
                    seen.cluster.patch(seen.cluster.path("pods", pod.name), change)


def delete_pods(seen: Observation, tasks: Sequence[Task]) -> None:
    """For tasks with no launcher to tell. Refuses unless the Job would just let their Pods go."""
    spec = (seen.manifest or {}).get("spec", {})
    is_final = (
        spec.get("backoffLimitPerIndex") == 0
        and "podFailurePolicy" not in native.extras(seen.run.job).spec
        and "maxFailedIndexes" not in spec
        and spec.get("backoffLimit", 0) >= seen.run.units
    )
    pods = [seen.pods.get(seen.run.unit_of(task.index) or 0, []) for task in tasks]
    if seen.run.job.pack > 1 or not is_final:
        cause = "Kubernetes would replace their Pods, or count them against the whole Job"
        raise cancelling.refusal(seen.job.id, cause)
    if not all(own and not own[-1].is_stopped for own in pods):
        cause = "Kubernetes has yet to make their Pods, and those run the image's own command"
        raise cancelling.refusal(seen.job.id, cause, "Try again once they have started. Or else ")
    for *_, pod in pods:
        if not pod.has_ended:
            with suppress(Unreachable, OSError):
                seen.pull_logs(pod.unit)
            seen.cluster.delete(seen.cluster.path("pods", pod.name))
