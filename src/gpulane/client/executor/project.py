"""What a worker needs of the caller's program: its search path, and the modules of its own."""

from __future__ import annotations

import linecache
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress

from gpulane.client.executor.far import calls

_INSTALLED = {"site-packages", "dist-packages"}
_MOST_BYTES = 4 << 20  # of one package's source


class CallerProgram:
    """Packs those for a worker, anew whenever the program's path or modules have changed.

    `root` is the folder here for which a task's own stands. `sees_files` says that the worker sees
    this machine's files, and `is_same_python` that it is meant to run this interpreter.
    """

    def __init__(self, root: str, *, sees_files: bool, is_same_python: bool) -> None:
        self._root, self._sees_files, self._is_same_python = root, sees_files, is_same_python
        self._prefixes = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")
        self._state: object = None
        self._seen = {"__main__", "__mp_main__", "gpulane", "cloudpickle"}
        self._sources: dict[str, bytes] = {}
        self._scripts: dict[str, list[str]] = {}
        self._packed = b""

    def packed(self) -> bytes:
        """The same object for as long as nothing has changed."""
        state = list(sys.path), len(calls.code_files), self._sees_files or len(sys.modules)
        if state != self._state:
            packed = self._pack()
            self._state = state
            self._packed = self._packed if packed == self._packed else packed
        return self._packed

    def _pack(self) -> bytes:
        path = []  # a relative entry lies in the task's folder
        for entry in (os.path.abspath(each) for each in sys.path if isinstance(each, str)):
            is_own, within = self._is_own(entry), os.path.relpath(entry, self._root)
            if is_own and within.split("/")[0] != "..":
                path.append(within)
            if self._sees_files and (is_own or self._is_same_python):
                path.append(entry)
        if not self._sees_files:
            path.append(".")
            for name in {name.partition(".")[0] for name in sys.modules.copy()} - self._seen:
                self._seen.add(name)
                self._sources |= self._source_of(name)
        for name in calls.code_files - self._scripts.keys():
            self._scripts[name] = linecache.getlines(name) if self._is_own(name) else []
        scripts = {name: lines for name, lines in self._scripts.items() if lines}
        return pickle.dumps((path, sys.argv, self._sources, scripts))

    def _is_own(self, path: str) -> bool:
        return _INSTALLED.isdisjoint(path.split("/")) and not f"{path}/".startswith(self._prefixes)

    def _source_of(self, name: str) -> dict[str, bytes]:
        """The files of a module or package that is not an installed one, by their names."""
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if not spec or name in sys.stdlib_module_names or spec.name != name:
            return {}
        files = {f"{name}.py": spec.origin} if (spec.origin or "").endswith(".py") else {}
        if (folders := spec.submodule_search_locations) is not None:
            files = {
                f"{name}/{os.path.relpath(path, folder)}": path
                for folder in filter(self._is_own, folders)
                for path in _python_files(folder)
            }
        sources, size = {}, 0
        for relative, path in files.items():
            with suppress(OSError):
                if self._is_own(path):
                    with open(path, "rb") as file:
                        sources[relative] = file.read()
                    if (size := size + len(sources[relative])) > _MOST_BYTES:
                        return {}
        return sources


def _python_files(folder: str) -> Iterator[str]:
    """Those of a package. A folder with no Python file is not entered, as it may be a data set."""
    for parent, folders, files in os.walk(folder):
        found = [os.path.join(parent, name) for name in files if name.endswith(".py")]
        folders[:] = filter(str.isidentifier, folders) if found or parent == folder else []
        yield from found
