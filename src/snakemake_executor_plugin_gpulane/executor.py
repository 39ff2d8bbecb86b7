"""Snakemake's executor: each of its jobs, or groups of jobs, becomes one gpulane job."""

from __future__ import annotations

import glob
import os
import re
import sys
import threading
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins import utils
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import SharedFSUsage

import gpulane
from snakemake_executor_plugin_gpulane.command import shell_quoting, shell_word, with_exact_targets
from snakemake_executor_plugin_gpulane.reading import all_defaults, needs_of
from snakemake_executor_plugin_gpulane.resources import PREFIX, in_rule_s_terms, job_keys, listed
from snakemake_executor_plugin_gpulane.tracker import JobTracker

_LEAST_VERSION = (9, 17)


class WorkflowExecutor(RemoteExecutor):  # type: ignore[misc]
    """Submits in Snakemake's own thread, and has a further thread wait for each job."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        # The base class starts a thread, so all that may refuse the workflow comes before it.
        self.workflow, self.logger = workflow, logger
        self._warned: set[str] = set()
        self._news = threading.Event()
        self._failures: dict[str, tuple[str, list[str]] | None] = {}  # of the jobs that have ended
        self._most_cpus: dict[str, int] = {}  # by target
        self._cores, self._has_image = 1, False  # of the job whose command is being made
        storage = workflow.storage_settings
        self._has_folders = not (
            storage.assume_common_workdir or SharedFSUsage.SOURCES in storage.shared_fs_usage
        )
        try:
            self._client = gpulane.Client(on_notice=self._notify)
            self._check_workflow()
        except gpulane.GpulaneError as error:
            raise WorkflowError(f"gpulane: {error}") from None
        self._tracker = JobTracker(self._client)
        super().__init__(workflow, logger)

    def _notify(self, message: str) -> None:
        """Show one of gpulane's messages. Every job of a rule would repeat the same warnings."""
        if message not in self._warned:
            self.logger.warning(f"gpulane: {message}")
        if message.startswith("warning:"):
            self._warned.add(message)

    # What can't work is refused at the start.

    def _check_workflow(self) -> None:
        from snakemake import __version__

        if tuple(map(int, __version__.split(".")[:2])) < _LEAST_VERSION:
            least = ".".join(map(str, _LEAST_VERSION))
            raise gpulane.Refused(f"this executor needs Snakemake {least} or later")
        with shell_quoting():  # refuses a Snakemake that it has no hold on
            pass
        remote = self.workflow.remote_execution_settings
        if remote.immediate_submit:
            raise gpulane.Refused("--immediate-submit is not supported", fix="Leave it out.")
        if remote.jobscript:
            self._notify(f"warning: --jobscript has no effect; use the resource {PREFIX}setup")
        target = self._target(None)
        rules = {job.rule for job in self.workflow.dag.needrun_jobs() if not job.is_local}
        if any(f"{PREFIX}on" not in set(rule.resources) for rule in rules):
            self._check_files(target)

    def _target(self, name: object) -> gpulane.TargetInfo:
        default = getattr(self.workflow.executor_settings, "on", None)
        return self._client.target(str(name) if name else default or None)

    def _check_files(self, target: gpulane.TargetInfo) -> None:
        """Refuse a target on which jobs would not find the workflow's files."""
        if self._has_folders and any(path.startswith("../") for path in self._sources):
            raise gpulane.Refused(
                f"{min(self._sources)} lies outside the working folder, so it can't go with a job",
                fix="Run Snakemake in a folder that holds all of the workflow.",
            )
        if (
            self.workflow.storage_settings.shared_fs_usage
            and not getattr(self.workflow.executor_settings, "shared_files", False)
            and self._client.shared_folder(target.name) is None
        ):
            raise gpulane.Refused(
                f"jobs on {target.name} don't see this machine's files, which Snakemake needs",
                fix="Run Snakemake on a host that shares its files with the nodes. Or keep the "
                "data in a storage plug-in: add --shared-fs-usage none, --default-storage-provider "
                f"and --default-storage-prefix, and give the jobs a Snakemake with {PREFIX}python "
                f"or {PREFIX}image. If the nodes do see this folder and this Python at the same "
                "paths, add --gpulane-shared-files.",
            )

    @cached_property
    def _sources(self) -> list[str]:
        """The workflow's own files: its rules, scripts, configuration and what git tracks."""
        paths = {*self.workflow.dag.get_sources(), *self.workflow.overwrite_configfiles}
        return sorted({os.path.relpath(path) for path in paths if os.path.isfile(path)})

    # Submitting.

    def run_job(self, job: Any) -> None:
        try:
            status = self._tracker.submit(*self._request(job))
        except gpulane.GpulaneError as error:
            error.fix = error.fix and in_rule_s_terms(error.fix)
            self.report_job_error(SubmittedJobInfo(job), msg=f"gpulane: {error}")
            return
        place = status.target + (f" as {status.native_id}" if status.native_id else "")
        place += " (simulated)" if status.simulated else ""
        subject = "Group" if job.is_group() else f"Job {job.jobid}"
        self.logger.info(f"{subject} ({status.name}) is gpulane job {status.id}, on {place}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=status.id))
        threading.Thread(target=self._follow, args=[status.id], daemon=True).start()

    def _request(self, job: Any) -> tuple[str, dict[str, Any]]:
        """The job's target and keys."""
        remote = self.workflow.remote_execution_settings
        needs = needs_of(job, self.workflow)
        target = self._target(needs.values.get(f"{PREFIX}on"))
        self._check_files(target)
        if target.scheduler == "local":
            needs.threads = self._threads_on(target, needs.threads)
        keys = job_keys(needs, target, has_folder=self._has_folders)
        for warning in needs.warnings:
            self._notify(f"warning: {warning}")
        keys.setdefault("name", self._name_of(job))
        if self._has_folders:
            keys["inputs"] = [*map(glob.escape, self._sources), *_given("inputs", keys, target)]
            keys["discard"] = [".snakemake", *_given("discard", keys, target)]
            if remote.container_image != type(remote).container_image:
                keys.setdefault("image", remote.container_image)
        else:
            keys["workdir"] = self.workflow.workdir_init
        if variables := self.envvars():
            os.environ.update(variables)  # a storage plug-in's secrets may have come as flags
            keys["pass_env"] = [*variables, *_given("pass_env", keys, target)]
        self._cores, self._has_image = needs.threads, bool(_given("image", keys, target))
        with shell_quoting():
            return target.name, keys | {"command": self.format_job_exec(job)}

    def _name_of(self, job: Any) -> str:
        """The rule's name, or a group's with its rules', unless --jobname gives another."""
        if not self.jobname.startswith("snakejob."):
            return str(self.get_jobname(job))
        return re.sub(r"^[0-9a-f-]{36}_", "", job.name)  # a pipe's group is named by a UUID

    def _threads_on(self, target: gpulane.TargetInfo, threads: int) -> int:
        """On a single machine, scale a rule's threads down to its CPUs, as Snakemake would."""
        if threads > 1 and target.name not in self._most_cpus:
            try:
                hosts = self._client.gpus(target.name, refresh=False)
            except gpulane.Unreachable:  # the submission will wait for it
                return threads
            self._most_cpus[target.name] = max(host.cpus or sys.maxsize for host in hosts)
        most = self._most_cpus.get(target.name, sys.maxsize)
        if threads > most:
            self._notify(f"warning: {target.name} has {most} CPUs, so no rule gets more threads")
        return min(threads, most)

    # The command, which the base class puts together from these.

    def get_job_exec_prefix(self, job: Any) -> str:
        # A target's default `inputs` would otherwise put the job in a folder of its own.
        return "" if self._has_folders else f"cd {shell_word(self.workflow.workdir_init)}"

    def get_python_executable(self) -> str:
        is_shared = super().get_python_executable() == sys.executable and not self._has_image
        return f"exec {shell_word(sys.executable) if is_shared else 'python3'}"

    @property
    def cores(self) -> int:
        """What `{threads}` is capped at. A user's --cores stays, as rules may compute with it."""
        return max(self._cores, 1) if isinstance(cores := super().cores, str) else int(cores)

    def get_job_args(self, job: Any) -> str:
        # --resources caps what a rule sees, and how many of a group's jobs run at once.
        amounts = self.get_resource_declarations_dict(job)
        limits = [f"{k}={amounts[k]}" for k in self.workflow.global_resources if k in amounts]
        arguments = with_exact_targets(super().get_job_args(job), job)
        threads = "" if self._cores == job.threads else f"--max-threads {self._cores}"
        return f"{arguments} {utils.format_cli_arg('--resources', limits)} {threads}"

    def additional_general_args(self) -> str:
        # Only this overrules a rule's `retries`. Otherwise a job would make the next attempts
        # itself, with the memory and time of the first.
        no_retries = "--preemptible-rules --preemptible-retries 0"
        defaults = utils.format_cli_arg("--default-resources", all_defaults(self.workflow))
        return f"{defaults} {no_retries}" + (" --directory ." if self._has_folders else "")

    # Following.

    def _follow(self, id: str) -> None:
        try:
            has_succeeded = self._tracker.wait(id).state == "succeeded"
            self._failures[id] = None if has_succeeded else self._tracker.explain(id)
        except gpulane.GpulaneError as error:
            self._failures[id] = f"gpulane: {error}", []
        except Exception as error:  # or Snakemake would wait for ever
            self.workflow.scheduler.executor_error_callback(error)
        self._news.set()

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        for info in active_jobs:
            if info.external_jobid not in self._failures or self._tracker.is_closed:
                yield info
            elif failure := self._failures.pop(info.external_jobid):
                self.report_job_error(info, msg=failure[0], aux_logs=failure[1])
            else:
                self.report_job_success(info)

    async def sleep(self) -> None:
        """Block until a job ends. Nothing else runs in this thread's event loop."""
        if not self._tracker.is_closed:
            self._news.wait()
            self._news.clear()

    def print_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        if job_info.job.is_group():  # whose report leaves the message out
            self.logger.error(f"Error in group {self._name_of(job_info.job)}: {msg}")
        job_info.job.log_error(msg, **details)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """Cancel all jobs. `active_jobs` lacks those that are being checked or submitted."""
        self._tracker.close()

    def shutdown(self) -> None:
        self._tracker.close()
        self._news.set()
        super().shutdown()


def _given(key: str, keys: dict[str, Any], target: gpulane.TargetInfo) -> list[Any]:
    """A key's values from the rule, or else from the target's defaults."""
    return listed(keys.get(key) or target.defaults.get(key))
