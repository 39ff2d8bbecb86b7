"""`hydra/launcher=gpulane`.

Every Hydra app imports this module, whichever launcher it uses. So it imports nothing of gpulane,
and the work is in modules whose names start with an underscore, which Hydra's scan passes over.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from hydra.types import HydraContext, TaskFunction
    from omegaconf import DictConfig

# The job's keys that a sweep leaves to the user. Listed, they need no + on the command line.
_KEYS = (
    *("on", "name", "setup", "cpus", "memory", "disk", "time", "grace", "signal", "python"),
    *("image", "runtime", "inputs", "data", "outputs", "discard", "mounts", "env", "pass_env"),
    *("max_parallel", "pack", "retries", "resume", "after", "nodes", "hosts", "native"),
)
_GPU_KEYS = ("count", "model", "memory", "capability", "cuda", "share")


class GpulaneLauncher(Launcher):
    """Submits each batch of a sweep as one job, with a task for each run."""

    def __init__(self, **keys: Any) -> None:
        """`keys` are read later from the config, with their interpolations resolved."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._app = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hydra_plugins.gpulane_launcher._batch import launch

        return launch(*self._app, job_overrides, initial_job_idx)


class BareOn:
    """A callback that mends `on: hpc`, whose key YAML reads as true.

    Hydra could not pass that key to the launcher. An `on` from the command line wins.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        from omegaconf import open_dict

        launcher = config.hydra.launcher
        if True in launcher:
            with open_dict(launcher):
                target = launcher.pop(True)
            launcher.on = launcher.on or target

    def _ignore(self, **_: Any) -> None:
        pass

    on_run_start = on_run_end = on_multirun_end = on_job_start = on_job_end = _ignore


ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpulane",
    package="hydra",
    provider="gpulane",
    node={
        "launcher": {
            "_target_": f"{__name__}.GpulaneLauncher",
            "gpus": dict.fromkeys(_GPU_KEYS),
            **dict.fromkeys(_KEYS),
        },
        "callbacks": {"gpulane": {"_target_": f"{__name__}.BareOn"}},
    },
)
