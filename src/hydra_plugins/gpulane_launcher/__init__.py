"""`hydra/launcher=gpulane`.

Every Hydra app imports this module, whichever launcher it uses. So it imports nothing of gpulane,
and the work is in modules whose names start with an underscore, which Hydra's scan passes over.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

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


class GpulaneLauncher(OrderedDict[object, object], Launcher):
    """Submits each batch of a sweep as one job, with a task for each run.

    Hydra passes its config as keywords, and YAML reads the key of `on: hpc` as True. OrderedDict
    is here for its constructor, which unlike one written in Python takes such a keyword.
    """

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._app = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hydra_plugins.gpulane_launcher._batch import launch

        return launch(*self._app, job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpulane",
    provider="gpulane",
    node={
        "_target_": f"{__name__}.GpulaneLauncher",
        "gpus": dict.fromkeys(_GPU_KEYS),
        **dict.fromkeys(_KEYS),
    },
)
