"""Submit, follow and cancel gpulane jobs, and sit out the times when a target doesn't answer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import gpulane
from snakemake_executor_plugin_gpulane.resources import in_rule_s_terms

_SUBMIT_PATIENCE_S = 1800
_LONGEST_PAUSE_S = 30
_STUCK = ("held", "suspended", "no_host", "gpus_in_use")


class JobTracker:
    """The jobs of one run of Snakemake that have not been seen to end."""

    def __init__(self, client: gpulane.Client) -> None:
        self._client = client
        self._active: dict[str, str] = {}  # their targets, by id
        self._sending: Callable[[], list[str]] | None = None  # finds a job whose id is yet to come
        self._closed = threading.Event()

    def submit(self, on: str, keys: dict[str, Any]) -> gpulane.JobStatus:
        """Submit a job once, however often its request has to be sent."""
        began = time.time()
        self._sending = lambda: self._arrived(on, keys, began)
        try:
            id = self._client.submit(on=on, **keys)
        except gpulane.Unreachable as error:
            self._client.notify(f"{error.message}; trying again")
            id = self._submit_again(on, keys, began)
        self._active[id], self._sending = on, None
        return self._client.status(id, tasks=False, refresh=False)

    def _submit_again(self, on: str, keys: dict[str, Any], began: float) -> str:
        """A request that got no answer may have arrived, or may yet, so look before and after."""
        while True:
            time.sleep(min(max(1, (time.time() - began) / 4), _LONGEST_PAUSE_S))
            try:
                self._client.refresh(on)
                if not self._arrived(on, keys, began):
                    self._client.submit(on=on, **keys)
                    self._client.refresh(on)
                first, *copies = self._arrived(on, keys, began)
                self._client.cancel(*copies)
                return first
            except gpulane.Unreachable:
                if time.time() - began > _SUBMIT_PATIENCE_S:
                    raise

    def _arrived(self, on: str, keys: dict[str, Any], began: float) -> list[str]:
        """The jobs with these keys that were submitted since `began`, oldest first."""
        recent = self._client.find_jobs(target=on, name=keys["name"], limit=1000)
        return [
            job.id
            for job in reversed(recent)
            if job.submitted >= began and self._client.definition(job.id).command == keys["command"]
        ]

    def wait(self, id: str) -> gpulane.JobStatus:
        """Wait for the job's end. The client makes one query for all the threads that call this."""
        told = set()

        def tell_if_stuck(status: gpulane.JobStatus) -> None:
            if status.reason_code in _STUCK and status.reason_code not in told:
                told.add(status.reason_code)
                self._client.notify(f"job {id} ({status.name}) waits: {status.reason}")

        while True:
            try:
                status = self._client.wait(id, tasks=False, on_status=tell_if_stuck)
            except (gpulane.Unreachable, gpulane.StoreError) as error:  # the job may be running
                self._client.notify(f"{error.message}; still waiting for job {id}")
                self._closed.wait(_LONGEST_PAUSE_S)
            else:
                self._active.pop(id, None)
                return status

    def explain(self, id: str) -> tuple[str, list[str]]:
        """Why the job didn't succeed, and its logs."""
        why = self._client.why(id, refresh=False)
        # Only Snakemake can run the job again.
        fixes = [in_rule_s_terms(fix) for fix in why.fixes if "gpulane retry" not in fix]
        logs = [self._client.log_file(id, stream=each, pull=False) for each in ("err", "out")]
        text = "gpulane: " + "\n        ".join([*why.reasons, *fixes])
        return text, [log for log in logs if os.path.exists(log) and os.path.getsize(log)]

    def close(self) -> None:
        """Cancel the jobs that are left, and end every wait."""
        if self._closed.is_set():
            return
        self._closed.set()
        left = self._active.copy()
        left |= dict.fromkeys(self._sending() if self._sending else (), "")
        for target in set(left.values()):
            ids = [id for id, on in left.items() if on == target]
            try:
                self._client.cancel(*ids)
            except gpulane.GpulaneError as error:
                self._client.notify(
                    f"{error.message}; end the jobs later with 'gpulane cancel {' '.join(ids)}'"
                )
        self._client.close()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()
