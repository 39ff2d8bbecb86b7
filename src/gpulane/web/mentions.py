"""Link the jobs that gpulane's own sentences name.

Only its own turns of phrase count. A scheduler's words and a log's lines name jobs too, by ids
that are not the store's.
"""

from __future__ import annotations

import re

from markupsafe import Markup

from gpulane.client.labels import told_apart
from gpulane.client.reports import JobStatus
from gpulane.errors import BadInput
from gpulane.web.rendering import with_commands
from gpulane.web.visit import Visit

_IDS = r"job \d+(?:(?:,| and job) \d+)*"
_MENTION = re.compile(
    rf"(?<=\d held by ){_IDS}|(?<=\d kept for ){_IDS}"
    rf"|(?<=[Ii]t follows ){_IDS}|(?<=[Ii]t was to follow ){_IDS}"
    rf"|(?<=It waits for ){_IDS}(?= to succeed)"
    r"|\bjob \d+(?=, which it follows| may have written| was submitted, so it stays)"
)
_ONE = re.compile(r"(?:job )?(\d+)")


class JobLinks:
    """Makes the links to other jobs for one page, and reads each job once."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._jobs: dict[str, JobStatus | None] = {}

    def to(self, job_id: str, task: int | None = None) -> Markup:
        """A link such as "job 4 (train)". A job that has been cleaned gets plain words."""
        job = self._find(job_id)
        if not job:
            return Markup("job {}").format(job_id)
        words = f"job {job.id}"
        if job.name:
            words += f" ({told_apart([job.name])[job.name]})"
        if job.size == 1:
            task = None
        if task is not None:
            words += f" task {task}"
        address = self._visit.url(f"/jobs/{job.id}", task=task)
        return Markup('<a href="{}">{}</a>').format(address, words)

    def within(self, message: str) -> Markup:
        """One of gpulane's messages as a page shows it, with a link for each job that it names."""

        def linked(mention: re.Match[str]) -> str:
            return _ONE.sub(lambda one: self.to(one[1]), mention[0])

        # A mention holds no markup, so it reads the same once the message is escaped.
        return Markup(_MENTION.sub(linked, str(with_commands(message))))

    def _find(self, job_id: str) -> JobStatus | None:
        if job_id not in self._jobs:
            try:
                job = self._visit.client.status(job_id, tasks=False, refresh=False)
            except BadInput:
                job = None
            self._jobs[job_id] = job if job and job.id == job_id else None  # not one of that name
        return self._jobs[job_id]
