"""The handle of a job on Slurm."""

from __future__ import annotations

from gpulane.targets.batch.handle import BatchHandle


class SlurmHandle(BatchHandle, kw_only=True, omit_defaults=True):
    clusters: str | None = None  # as --clusters takes them, if the job names any
