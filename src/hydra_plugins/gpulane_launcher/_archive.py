"""Pack an app and its runs as one file that Python can start."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import io
import json
import linecache
import marshal
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import cast

import cloudpickle  # type: ignore[import-untyped]
from hydra.core.singleton import Singleton
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from gpulane import BadInput
from hydra_plugins.gpulane_launcher import _task

_OF_AN_ENVIRONMENT = re.compile(r"/lib(64)?/python\d|/(site|dist)-packages(/|$)")
_OF_THE_SWEEP = re.compile(r"[+~]*hydra[./](launcher|sweeper|mode)\b")
_lines_of = cache(linecache.getlines)  # the script may be edited before a later batch


def write_archive(
    path: str,
    context: HydraContext,
    function: TaskFunction,
    master: DictConfig,
    runs: Sequence[DictConfig],
    plan: Mapping[str, object],
) -> None:
    """`plan` tells a task of its surroundings. What it must know of this program is added."""

    def as_seen(path: str) -> str:
        return (not plan["folder"] and inside(path)) or os.path.abspath(path)

    main = sys.modules["__main__"]
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    lines = _lines_of(script) if script else []
    program = {
        "versions": _task.versions(),
        "script": script and as_seen(script),
        "sources": {script: lines} if script else {},
        "imports": _imports("".join(lines), main.__package__),
        "module": spec and spec.name,
        "path": [as_seen(each) for each in sys.path if not _OF_AN_ENVIRONMENT.search(each)],
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.write(_task.__file__, "__main__.py")
        for source in Path(cloudpickle.__file__).parent.glob("*.py"):
            archive.write(source, f"cloudpickle/{source.name}")
        archive.writestr("plan.json", json.dumps({**plan, **program}))
        with _plug_ins_by_value():
            app = _by_name(function), context, Singleton.get_state(), _script_s_names()
            archive.writestr("app", _pickled(app))
            for task, config in enumerate(runs):
                archive.writestr(f"runs/{task}", _pickled((config, _arguments(master, config))))


def overrides_of(config: DictConfig, kind: str = "task") -> list[str]:
    """The overrides as they were typed, with their interpolations."""
    return cast(list[str], OmegaConf.to_container(config.hydra.overrides[kind]))


def inside(path: str) -> str | None:
    """The path from the current folder, if it lies in that."""
    relative = os.path.relpath(os.path.realpath(path))
    return None if relative.split("/")[0] == ".." else relative


class _NamingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name of each function's file, for tracebacks. cloudpickle would drop it."""

    def reducer_override(self, value: object) -> object:
        if inspect.iscode(value):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    try:
        _NamingPickler(content := io.BytesIO()).dump(value)
        return content.getvalue()
    except Exception as error:
        raise BadInput(
            f"the app can't be sent to its runs: {error}",
            fix="The task function, a callback or a resolver uses that object. Make it inside the "
            "function, or in a module that the script imports.",
        ) from error


def _by_name(function: TaskFunction) -> object:
    """The module and name of a function that a task can import, or else the function.

    pickle would not find it, since `hydra.main` has put a wrapper under its name.
    """
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    wrapper = getattr(sys.modules.get(module), name, None)
    is_importable = module != "__main__" and getattr(wrapper, "__wrapped__", None) is function
    return (module, name) if is_importable else function


def _imports(source: str, package: str | None) -> list[str]:
    """The modules that the script has imported, in its order.

    Its functions need not refer to one that only registers models, environments or the like.
    """
    nodes = ast.walk(ast.parse(source))
    statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    names = []
    for node in sorted(statements, key=lambda node: node.lineno):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif package or not node.level:
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return [name for name in dict.fromkeys(names) if sys.modules.get(name)]


def _script_s_names() -> dict[str, object]:
    """The script's own classes and functions, which a config may name as `__main__.NAME`."""
    names: dict[str, object] = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == "__main__":
            with suppress(Exception):  # no run need use it
                cloudpickle.dumps(value)
                names[name] = value
    return names


def _arguments(master: DictConfig, run: DictConfig) -> list[str]:
    """The command line of this run alone. Lightning starts its further ranks with it."""
    of_sweep = {"-m", "--multirun", *overrides_of(master), *overrides_of(master, "hydra")}
    flags = [word for word in sys.argv[1:] if word not in of_sweep]
    kept = [each for each in overrides_of(run, "hydra") if not _OF_THE_SWEEP.match(each)]
    return [*flags, *overrides_of(run), *kept, "hydra.mode=RUN"]


@contextmanager
def _plug_ins_by_value() -> Iterator[None]:
    """Hydra's state holds classes of every plug-in here, and a node may lack those."""
    registered = cloudpickle.list_registry_pickle_by_value()
    package = sys.modules["hydra_plugins"]
    cloudpickle.register_pickle_by_value(package)
    try:
        yield
    finally:
        if package.__name__ not in registered:
            cloudpickle.unregister_pickle_by_value(package)
