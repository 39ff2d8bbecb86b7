"""Run one batch of a sweep as a job, and give Hydra what each run returned."""

from __future__ import annotations

import codecs
import copy
import logging
import os
import pickle
import re
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict

import gpulane
from hydra_plugins.gpulane_launcher._archive import overrides_of, write_archive
from hydra_plugins.gpulane_launcher._layout import BatchLayout, sweep_folder
from hydra_plugins.gpulane_launcher._task import claim
from hydra_plugins.gpulane_launcher._values import rows_of

log = logging.getLogger(__package__)


class LaunchFailed(CompactHydraException):
    """The job was refused, or its target or files can't be reached. Hydra shows no traceback."""


class RunFailed(CompactHydraException):
    """A run ended without an exception that could be brought back."""


class RunTraceback(Exception):
    """The cause of a run's exception here. Its text is the traceback from the node."""


def launch(
    context: HydraContext,
    function: TaskFunction,
    master: DictConfig,
    overrides: Sequence[Sequence[str]],
    first: int,
) -> list[JobReturn]:
    """Submit the runs, numbered from `first`, and wait for them all. Ctrl-C cancels them."""
    setup_globals()
    configure_log(master.hydra.hydra_logging, master.hydra.verbose)
    if not overrides:
        return []
    sweep_folder(master)  # fixes ${now:...} for all runs
    runs = [context.config_loader.load_sweep_config(master, list(each)) for each in overrides]
    for number, run in enumerate(runs, first):
        with open_dict(run):
            run.hydra.job.num = number
        if "CUDA_VISIBLE_DEVICES" in run.hydra.job.env_set:
            raise LaunchFailed(
                "hydra.job.env_set: gpulane sets CUDA_VISIBLE_DEVICES for each run\n"
                "  Remove it, also from env_copy, and ask for GPUs with hydra.launcher.gpus."
            )
    try:
        with gpulane.Client(on_notice=_notice) as client:
            return _HydraBatch(client, master, runs).run(context, function)
    except gpulane.GpulaneError as error:
        if (error.where or "").split(".")[0] in master.hydra.launcher:
            error.where = f"hydra.launcher.{error.where}"
        error.fix = error.fix and in_hydra_s_terms(error.fix)
        raise LaunchFailed(f"gpulane: {error}") from error


class _HydraBatch:
    """One job, in which each task is a run."""

    def __init__(self, client: gpulane.Client, master: DictConfig, runs: list[DictConfig]) -> None:
        self._client, self._master, self._runs = client, master, runs
        self._layout = BatchLayout(client, _keys_of(master), master, runs)
        self._job = ""
        self._brought: set[int] = set()
        self._printer = _RunPrinter(runs[0].hydra.job.num)

    def run(self, context: HydraContext, function: TaskFunction) -> list[JobReturn]:
        self._job = job = self._submit(context, function)
        try:
            claim(self._layout.folder, job)
            self._announce()
            status = self._client.wait(job, on_output=self._printer, on_status=self._on_status)
        except KeyboardInterrupt:
            log.warning(f"Cancelling job {job}")
            self._client.cancel(job)
            self._bring_back()
            raise
        self._bring_back()
        if self._layout.has_folder:
            self._tell_of_other_files(status)
        if any(name.endswith(".json") for name in os.listdir(self._layout.folder)):
            values = shlex.quote(self._layout.as_seen(self._layout.folder) + "/{{task}}.json")
            log.info(f"To list what the runs returned: gpulane results {job} --from {values}")
        return [self._returned(task) for task in status.tasks]

    def _submit(self, context: HydraContext, function: TaskFunction) -> str:
        layout, runs = self._layout, self._runs
        try:
            if layout.has_folder:
                runs = copy.deepcopy(runs)
                for run in runs:
                    layout.redirect(run)
            write_archive(layout.archive, context, function, self._master, runs, layout.plan())
            rows = rows_of([overrides_of(run) for run in runs])
            tasks: dict[str, Any] = {"sweep": rows} if rows[0] else {"array": len(rows)}
            return self._client.submit(**layout.job_keys(), **tasks)
        except (gpulane.BadInput, gpulane.Refused):
            shutil.rmtree(layout.folder)
            raise

    def _announce(self) -> None:
        status = self._client.status(self._job, tasks=False, refresh=False)
        simulated = ", with simulated GPUs" if status.simulated else ""
        log.info(
            f"Launching {len(self._runs)} jobs on {status.target}{simulated}, as the tasks of "
            f"gpulane's job {self._job}. Sweep output dir : {sweep_folder(self._master)}"
        )
        for run in self._runs:
            log.info(f"\t{_label(run)}")
        if self._layout.is_away:
            log.info(f"If this program is ended, they go on. Then: {self._fetch_command()}")

    def _fetch_command(self) -> str:
        words = ["gpulane", "fetch", self._job, *self._layout.names, "--merge"]
        is_here = self._layout.root == os.getcwd()
        return shlex.join(words if is_here else [*words, "--to", self._layout.root])

    def _on_status(self, status: gpulane.JobStatus) -> None:
        """Bring the folder of each run as it ends, so that none waits for the slowest."""
        active = status.counts.get("pending", 0) + status.counts.get("running", 0)
        if not self._layout.is_away or not active or status.size - active <= len(self._brought):
            return
        for task in list(self._client.tasks(self._job)):
            if task.has_ended and task.index not in self._brought:
                self._brought.add(task.index)
                with suppress(gpulane.GpulaneError):  # all are asked for again at the end
                    self._fetch(task.index)

    def _bring_back(self) -> None:
        try:
            if self._layout.is_away:
                self._fetch(None)
        except gpulane.GpulaneError as error:
            error.fix = f"Job {self._job} keeps the runs' folders: {self._fetch_command()}"
            raise

    def _fetch(self, task: int | None) -> None:
        layout = self._layout
        with suppress(gpulane.BadInput):  # no run got as far as writing
            self._client.fetch(self._job, layout.root, patterns=layout.names, task=task, merge=True)

    def _tell_of_other_files(self, status: gpulane.JobStatus) -> None:
        """Say where those files are that runs wrote outside their output folders."""
        if any(task.other_files and task.other_files.count for task in status.tasks):
            files = self._client.files(self._job, refresh=False)
            if left := [file.path for file in files if not (file.copy or file.link)]:
                log.warning(
                    f"Job {self._job} keeps what the runs wrote outside their output folders, such "
                    f"as {left[0]}. To bring it: gpulane fetch {self._job} --all"
                )

    def _returned(self, task: gpulane.Task) -> JobReturn:
        """What Hydra's own launcher would give for this run."""
        run, result = self._runs[task.index], self._result(task)
        returned = JobReturn(
            overrides=overrides_of(run),
            working_dir=os.getcwd(),
            task_name=self._master.hydra.job.name,
            cfg=copy.deepcopy(run),
        )
        with flag_override(run.hydra, ["readonly", "struct"], False):
            run.hydra.job.id = f"{self._job}_{task.index}"
            if "subdir" in result:
                folder = os.path.join(sweep_folder(run), result["subdir"])
                run.hydra.runtime.output_dir = os.path.abspath(folder)
                returned.working_dir = folder if result.get("has_moved") else os.getcwd()
        assert returned.cfg is not None
        with flag_override(returned.cfg, ["readonly", "struct"], False):
            del returned.cfg["hydra"]
        returned.hydra_cfg = OmegaConf.masked_copy(run, "hydra")
        returned.hydra_cfg.hydra._set_parent(run)  # as Hydra does, for interpolations
        if task.state == "succeeded" and "value" in result:
            returned.status, returned.return_value = JobStatus.COMPLETED, _value(run, result)
        else:
            returned.status, returned.return_value = JobStatus.FAILED, self._error(task, result)
        return returned

    def _result(self, task: gpulane.Task) -> dict[str, Any]:
        """What the task's last attempt left, which is nothing if it was killed."""
        try:
            with open(f"{task.index}.pickle", "rb", opener=self._layout.open_own) as file:
                result: dict[str, Any] = pickle.load(file)
        except FileNotFoundError:
            return {}
        return result if result["attempt"] == task.attempt else {}

    def _error(self, task: gpulane.Task, result: dict[str, Any]) -> Exception:
        """Report a run's failure, and give the exception for it."""
        reason = task.reason or f"its exit code was {task.exit_code}"
        if task.state == "succeeded":
            reason = "its process exited before the task function returned"
        elif "summary" in result and task.reason_code not in ("time_limit", "cancelled"):
            reason = result["summary"].removeprefix("SystemExit: ").strip()
            reason = f"it called sys.exit({reason})" if reason.isdigit() else reason
        message = (
            f"Run {_label(self._runs[task.index])} failed: {reason}\n"
            f"  Its output: gpulane logs {self._job} --task {task.index}"
        )
        log.error(message)
        error = None
        with suppress(Exception):
            error = pickle.loads(result["error"])
        if not isinstance(error, Exception):
            error = RunFailed(message)
        if "traceback" in result:
            error.__cause__ = RunTraceback(f"on {task.host}\n{result['traceback'].rstrip()}")
        return error


class _RunPrinter:
    """Prints the runs' output. On a terminal each line has its run's number."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def __call__(self, chunk: gpulane.LogChunk) -> None:
        stream = sys.stderr if chunk.stream == "err" else sys.stdout
        text = self._decoders[chunk.task, chunk.stream].decode(chunk.data)
        if stream.isatty():
            label = f"\033[2m[#{self._first + chunk.task}]\033[0m "
            text = "".join(label + line for line in text.splitlines(keepends=True))
        print(text, end="", file=stream, flush=True)


def in_hydra_s_terms(advice: str) -> str:
    """gpulane's advice with overrides for its flags, which an app doesn't take."""
    advice = advice.replace("add --simulate ", "set GPULANE_SIMULATE=")
    advice = re.sub(r"--force(?![\w-])", "+hydra.launcher.force=true", advice)
    advice = re.sub(r"--(gpus|cpus|memory|disk|time) (?=\d)", r"hydra.launcher.\1=", advice)
    return re.sub(r"--(gpus|cpus|memory|disk|time|on)(?![\w=-])", r"hydra.launcher.\1", advice)


def _keys_of(master: DictConfig) -> dict[str, Any]:
    """The launcher's keys that have a value. A bare `on` in YAML has become True."""
    given = cast(dict[object, Any], OmegaConf.to_container(master.hydra.launcher, resolve=True))
    keys = {"name": master.hydra.job.name, "on": given.pop(True, None)}
    keys |= {str(key): value for key, value in given.items() if value is not None}
    return {key: value for key, value in keys.items() if not key.startswith("_")}


def _value(run: DictConfig, result: dict[str, Any]) -> Any:
    """A run's return value, or its numbers and text if it can't be loaded here."""
    try:
        return pickle.loads(result["value"])
    except Exception as error:
        problem = f"loaded here ({error})" if result["value"] else "pickled"
        log.warning(
            f"Run {_label(run)} returned what can't be {problem}, so only its numbers and text "
            "are passed on"
        )
        return result["plain"]


def _label(run: DictConfig) -> str:
    return f"#{run.hydra.job.num} : {' '.join(filter_overrides(overrides_of(run)))}"


def _notice(message: str) -> None:
    """Log the client's notices, but for those on the launcher's own archive and patterns."""
    if not re.search(r"arrives as runs\.pyz$|^warning: .*job \d+ .* matches '", message):
        log.warning(f"gpulane: {message}")
