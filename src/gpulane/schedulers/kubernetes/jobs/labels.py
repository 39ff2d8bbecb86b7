"""The names and labels by which a job's objects are found again."""

from __future__ import annotations

from collections.abc import Sequence

from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes.connection import Manifest
from gpulane.schedulers.kubernetes.format.write import object_name
from gpulane.schedulers.kubernetes.jobs import native

MAIN = native.MAIN
SIDECAR = "gpulane-sidecar"  # runs sidecar.sh beside it
TOKEN, ROUND = "gpulane/token", "gpulane/round"
# The annotations in which Kubernetes gives a Pod its unit, and counts that unit's earlier Pods.
INDEX = "batch.kubernetes.io/job-completion-index"
RESTARTS = "batch.kubernetes.io/job-index-ignored-failure-count"
FAILURES = "batch.kubernetes.io/job-index-failure-count"
FAMILY = "gpulane/files"  # the label of file Pods and their claims
MANAGED = {"app.kubernetes.io/managed-by": "gpulane"}
_MOST_TOKENS = 50


def stem(run: Run) -> str:
    """The start of the names of a job's objects."""
    return f"{object_name(run.job.name or 'gpulane', 24)}-{run.id}-{run.token[:6]}"


def round_name(run: Run) -> str:
    """The name of the round's Secret, and of its template for claims."""
    return f"{stem(run)}-r{run.round}" if run.round > 1 else stem(run)


def job_name(run: Run) -> str:
    """The name of the round's Job. A manifest whose Pods are found by its name keeps that."""
    if run.job.is_written("name"):
        return str(native.extras(run.job).metadata["name"])
    return round_name(run)


def own_labels(run: Run) -> dict[str, str]:
    """The labels of every object that belongs to one job."""
    return MANAGED | {TOKEN: run.token}


def is_managed(subject: Manifest) -> bool:
    """Whether gpulane made this object."""
    return bool(MANAGED.items() <= (subject["metadata"].get("labels") or {}).items())


def token_of(subject: Manifest) -> str | None:
    token: str | None = (subject["metadata"].get("labels") or {}).get(TOKEN)
    return token


def job_labels(run: Run) -> dict[str, str]:
    """The labels of the round's Job and its Pods."""
    return own_labels(run) | {ROUND: str(run.round)}


def selector(tokens: Sequence[str]) -> str:
    """A label selector for the Jobs and task Pods of at least these jobs."""
    return f"{ROUND},{TOKEN} in ({','.join(tokens)})" if len(tokens) <= _MOST_TOKENS else ROUND


def round_of(subject: Manifest) -> tuple[str, int]:
    """The token and the round of a Job or a task's Pod."""
    labels = subject["metadata"]["labels"]
    return labels.get(TOKEN, ""), int(labels[ROUND])


def number(pod: Manifest, annotation: str) -> int:
    """One of the counts in a Pod's annotations, or 0."""
    return int(pod["metadata"].get("annotations", {}).get(annotation, 0))
