"""Carry out one run of a sweep. This is the `__main__.py` of the archive that each task starts.

The node needs Hydra and nothing of gpulane. The syntax suits Python 3.6, so that an old
interpreter gets as far as saying that it won't do.
"""

import importlib
import json
import linecache
import os
import pickle
import sys
import traceback
import types
import zipfile
from contextlib import suppress
from typing import Any


def versions() -> str:
    """What must be the same on both sides, for pickled functions and configs to load."""
    found = [f"Python {sys.version_info[0]}.{sys.version_info[1]}"]
    for name in ("hydra", "omegaconf"):
        try:
            release = importlib.import_module(name).__version__
            found.append(f"{name} {'.'.join(release.split('.')[:2])}")
        except (ImportError, AttributeError):
            found.append(f"no {name}")
    return ", ".join(found)


def main() -> int:
    """Run this task's run, and leave its result. Gives the exit code."""
    archive, task = zipfile.ZipFile(sys.argv[0]), os.environ["GPULANE_TASK"]
    plan = json.loads(archive.read("plan.json"))
    path = os.path.abspath(sys.path.pop(0))
    plan["rerun"] = _rerun_s_folder(plan)
    place = os.path.abspath(os.path.join(plan["results"], plan["rerun"], task))
    result = {"attempt": int(os.environ["GPULANE_ATTEMPT"])}  # type: dict[str, Any]
    code, plain = 0, None
    try:
        _check_versions(plan)
        os.chdir(plan["folder"] or ".")  # `setup` may have left it
        sys.path.insert(0, path)
        importlib.import_module("cloudpickle")  # the client's own, which made the pickles
        sys.path[:1] = map(os.path.abspath, plan["path"])
        value = _run(archive, plan, task, result)
        plain = result["plain"] = _plain(value)
        result["value"] = _pickled(value)
    except BaseException as error:
        own = error.code if isinstance(error, SystemExit) else 1
        code = own if isinstance(own, int) else int(own is not None)
        if code:
            result["traceback"] = _traceback(error)
            result["summary"] = f"{type(error).__name__}: {error}"
            result["error"] = _pickled(error)
            sys.stderr.write(result["traceback"])
        else:
            result["value"] = _pickled(None)
    if os.environ.get("GPULANE_NODE_RANK", "0") == "0" and os.getpid() == _PROCESS:
        if plain is not None:  # for `gpulane results`
            metrics = plain if isinstance(plain, dict) else {"value": plain}
            _write(place + ".json", json.dumps(metrics).encode())
        _write(place + ".pickle", pickle.dumps(result, protocol=4))
    return code


def _rerun_s_folder(plan: "dict[str, Any]") -> str:
    """The name of a folder for this job alone, if it is a rerun that would write over the sweep."""
    job = os.environ["GPULANE_JOB"]
    return "" if plan["is_away"] or claim(plan["results"], job) else f"rerun-{job}"


def claim(folder: str, job: str) -> bool:
    """Whether the batch with this folder is the job's. It belongs to the first that asks."""
    owners = [name for name in os.listdir(folder) if name.startswith("job-")]
    if not owners:
        open(os.path.join(folder, f"job-{job}"), "a").close()
    return not owners or f"job-{job}" in owners


def _check_versions(plan: "dict[str, Any]") -> None:
    """Go on only in an environment like the client's. That one itself is tried, if it is here."""
    if versions() == plan["versions"]:
        return
    other = plan["other_python"]
    if other and os.access(other, os.X_OK) and sys.argv[1:] != ["again"]:
        os.execv(other, [other, sys.argv[0], "again"])
    raise SystemExit(
        f"the sweep was started with {plan['versions']}, but {sys.executable} on "
        f"{os.uname().nodename} has {versions()}.\n"
        "  Give hydra.launcher.python a file with your requirements, or have "
        "hydra.launcher.setup or .image put a matching python3 on PATH."
    )


def _run(
    archive: zipfile.ZipFile, plan: "dict[str, Any]", task: str, result: "dict[str, Any]"
) -> Any:
    """Give the run's return value or raise its error. Notes its folder in `result`."""
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.plugins import Plugins
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobStatus, run_job
    from omegaconf import open_dict, read_write

    for name in plan["imports"]:
        try:
            importlib.import_module(name)
        except ImportError as error:  # perhaps only the sweep's start needs it
            print(f"gpulane: warning: the script's import of {name}: {error}", file=sys.stderr)
    function, context, state, names = pickle.loads(archive.read("app"))
    _stand_in_for_script(plan, function, names)
    if isinstance(function, tuple):
        function = getattr(importlib.import_module(function[0]), function[1]).__wrapped__
    state["instances"][Plugins] = Plugins.instance()  # a later scan would store configs twice
    Singleton.set_state(state)
    config, sys.argv[1:] = pickle.loads(archive.read(f"runs/{task}"))
    with open_dict(config):
        config.hydra.job.id = f"{os.environ['GPULANE_JOB']}_{task}"
        if not plan["folder"]:
            config.hydra.runtime.cwd = os.getcwd()
    HydraConfig.instance().set_config(config)
    result["subdir"] = subdir = str(config.hydra.sweep.subdir)
    folder = os.path.normpath(os.path.join(str(config.hydra.sweep.dir), subdir))
    if plan["is_away"] and folder.split("/")[0] in ("", ".."):
        raise SystemExit(f"hydra.sweep.subdir leads to {folder}, from where nothing comes back")
    if plan["rerun"]:
        if os.path.normpath(subdir).split("/")[0] in ("", ".."):
            raise SystemExit(f"a rerun would write over {folder}. Start the sweep again.")
        own = os.path.join(str(config.hydra.sweep.dir), plan["rerun"])
        with read_write(config.hydra):
            config.hydra.sweep.dir = own.replace("${", r"\${")
        print(f"gpulane: this rerun writes to {os.path.join(own, subdir)}", file=sys.stderr)
    start = os.getcwd()
    returned = run_job(
        task_function=function,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    result["has_moved"] = returned.working_dir != start
    if returned.status != JobStatus.COMPLETED:
        raise returned._return_value
    return returned.return_value


def _stand_in_for_script(plan: "dict[str, Any]", function: Any, names: "dict[str, Any]") -> None:
    """Make `__main__` the user's script, without running it.

    pickle looks there for the script's classes, and what starts further processes for its file.
    """
    script = types.ModuleType("__main__")
    vars(script).update(names)
    if plan["script"]:
        script.__file__ = sys.argv[0] = os.path.abspath(plan["script"])
        for each in (function, *names.values()):
            for member in (each, *(vars(each).values() if isinstance(each, type) else ())):
                scope = member.__globals__ if isinstance(member, types.FunctionType) else {}
                if scope.get("__name__") == "__main__":
                    scope["__file__"] = script.__file__
    for name, lines in plan["sources"].items():  # as they were, whatever is edited later
        linecache.cache[name] = (0, None, lines, name)
    if plan["module"]:
        from importlib.machinery import ModuleSpec

        script.__spec__ = ModuleSpec(plan["module"], None)
    sys.modules["__main__"] = script


def _traceback(error: BaseException) -> str:
    """The error's traceback from the user's function on. An exit with a message has only that."""
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return error.code + "\n"
    first = step = error.__traceback__
    while step:
        if step.tb_frame.f_globals.get("__name__") == "hydra.core.utils":
            first = step.tb_next
        step = step.tb_next
    return "".join(traceback.format_exception(type(error), error, first))


def _plain(value: Any) -> Any:
    """The value as numbers, text, lists and mappings, with None for all else.

    It serves a client that can't load the value itself, such as a tensor on a GPU.
    """
    if isinstance(value, (str, int)):
        return json.loads(json.dumps(value))
    with suppress(Exception):
        if hasattr(value, "items"):
            return {str(key): _plain(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [_plain(item) for item in value]
        return float(value)
    return None


def _pickled(value: object) -> bytes:
    """The value's pickle, or nothing if it has none."""
    with suppress(Exception):
        return bytes(sys.modules["cloudpickle"].dumps(value))
    return b""


def _write(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(path + ".draft", "wb") as file:
        file.write(content)
    os.replace(path + ".draft", path)


_PROCESS = os.getpid()  # a child that the run forks may come back through `main` too

if __name__ == "__main__":
    sys.exit(main())
