"""Decide where a batch's runs work and write, and give the job's keys for that."""

from __future__ import annotations

import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from gpulane import BadInput, Client
from hydra_plugins.gpulane_launcher._archive import inside

_TAKEN_KEYS = ("command", "commands", "array", "sweep", "workdir", "args", "file")


class BatchLayout:
    """The places of one batch. Making it creates the batch's own folder, in the sweep's.

    Where the target doesn't share this machine's files the batch `is_away`. Each of the sweep's
    folders then lies in a task's folder under one of `names`, which is its path from `root` here.
    """

    def __init__(
        self, client: Client, keys: dict[str, Any], master: DictConfig, runs: Sequence[DictConfig]
    ) -> None:
        for key in _TAKEN_KEYS:
            if key in keys:
                raise BadInput(f"the sweep itself sets '{key}'", where=key)
        self._own = keys
        self._keys = client.target(keys.get("on")).defaults | keys
        self.is_away = client.shared_folder(keys.get("on")) is None
        self.has_folder = self.is_away or any(map(self._keys.get, ("inputs", "data", "outputs")))
        self._has_own_python = not (self._keys.get("python") or self._keys.get("image"))

        sweep = os.path.realpath(str(master.hydra.sweep.dir))
        self._folders = sorted({sweep, *(os.path.realpath(sweep_folder(run)) for run in runs)})
        self.root = os.getcwd()
        if not all(map(inside, self._folders)):
            self.root = os.path.commonpath([*map(os.path.dirname, self._folders)])
        self.names = [os.path.relpath(each, self.root) for each in self._folders]

        if self.has_folder:
            _keep_out_of_snapshots(sweep)
        os.makedirs(f"{sweep}/.gpulane", exist_ok=True)
        self.folder = tempfile.mkdtemp(prefix="", dir=f"{sweep}/.gpulane")
        self.archive = f"{self.folder}/runs.pyz"
        self._descriptor = os.open(self.folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def open_own(self, name: str, flags: int) -> int:
        """Open a file of the batch's private folder, and not of one that was put in its place."""
        return os.open(name, flags, dir_fd=self._descriptor)

    def as_seen(self, folder: str) -> str:
        """A folder of the sweep as a task names it."""
        if self.is_away:
            return os.path.relpath(os.path.realpath(folder), self.root)
        return os.path.abspath(folder) if self.has_folder else folder

    def redirect(self, run: DictConfig) -> None:
        """Have a run that starts in a folder of its own still write to the sweep's."""
        if self.has_folder:
            with open_dict(run):
                run.hydra.sweep.dir = self.as_seen(sweep_folder(run)).replace("${", r"\${")

    def plan(self) -> dict[str, object]:
        """What a task must know of its surroundings."""
        return {
            "results": self.as_seen(self.folder),
            "folder": None if self.has_folder else os.getcwd(),
            "is_away": self.is_away,
            "other_python": self._has_own_python and self.is_away and sys.executable,
        }

    def job_keys(self) -> dict[str, Any]:
        """The user's keys, with the command and the files that the runs need."""
        keys: dict[str, Any] = self._own | {"workdir": "."}
        archive, env = self.archive, keys.get("env", {})
        if self.has_folder:
            keys["inputs"] = self._list("inputs") or ["."]
        if self.is_away:
            keys["data"] = [*self._list("data"), archive]
            archive = inside(archive) or os.path.basename(archive)
        elif self._keys.get("image"):
            for folder in self._folders:
                os.makedirs(folder, exist_ok=True)
            keys["mounts"] = [*self._list("mounts"), *(f"{each}:{each}" for each in self._folders)]
        if self._keys.get("python") and not self._keys.get("image") and isinstance(env, dict):
            keys["env"] = {"UV_PYTHON": "{}.{}".format(*sys.version_info)} | env
        is_this_python = self._has_own_python and not self.is_away
        return keys | {"command": [sys.executable if is_this_python else "python3", archive]}

    def _list(self, key: str) -> list[Any]:
        value = self._keys.get(key) or []
        return value if isinstance(value, list) else [value]


def sweep_folder(run: DictConfig) -> str:
    """`hydra.sweep.dir`, which may differ from run to run."""
    hydra = HydraConfig.instance()
    before = hydra.cfg
    hydra.set_config(run)  # for ${hydra:...}
    try:
        return str(run.hydra.sweep.dir)
    finally:
        hydra.cfg = before
        OmegaConf.set_readonly(run.hydra, False)


def _keep_out_of_snapshots(sweep: str) -> None:
    """Have git ignore a new sweep's folder, or its checkpoints would be inputs of later jobs."""
    os.makedirs(sweep, exist_ok=True)
    if inside(sweep) not in (None, ".") and set(os.listdir(sweep)) <= {"multirun.yaml"}:
        with open(f"{sweep}/.gitignore", "w") as file:
            file.write("*\n")
