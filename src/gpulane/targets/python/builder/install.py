"""Install what a recipe asks for, in the current folder of its files, with uv and micromamba."""

import json
import os
import re
import shutil
from contextlib import suppress
from string import Template
from typing import Any
from urllib.parse import quote

from . import indexes
from .running import Unbuildable, run, say
from .tools import Tools

SOURCE = "GPULANE_RECIPE"  # by which requirements name the recipe's files
# These describe the submitter's own environment, or would change what a lock means.
_NOT_INHERITED = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME", "PYTHONPATH", "UV_PROJECT", "UV_WORKING_DIR"),
    *("UV_FROZEN", "UV_LOCKED", "UV_NO_SYNC", "UV_SYSTEM_PYTHON", "UV_PYTHON"),
)
_NO_PYTHON = (
    "This host has no Python that fits{}, and uv could not fetch one. Put one on its PATH, as "
    "'module load' in the target's 'setup' does, or ask for another version."
)


class Installer:
    """`recipe` is a `Recipe.order`, `client` the submitter's settings, `prefix` the result."""

    def __init__(
        self, recipe: "dict[str, Any]", client: "dict[str, str]", prefix: str, tools: str
    ) -> None:
        self._recipe, self._client, self._prefix = recipe, client, prefix
        variables = indexes.for_this_host(client, recipe["variables"])
        for name in _NOT_INHERITED:
            variables.pop(name, None)
        if recipe["names_index"]:
            variables.pop(indexes.DEFAULT, None)
        if variables.get("UV_LINK_MODE") == "symlink":  # it would not outlast uv's cache
            del variables["UV_LINK_MODE"]
        defaults = {
            "UV_COMPILE_BYTECODE": "1",  # tasks can't write it
            "UV_PYTHON_PREFERENCE": "system",
            "UV_HTTP_TIMEOUT": "300",
            "UV_CONCURRENT_INSTALLS": "8",  # login hosts have many cores, and limit threads
            "SETUPTOOLS_SCM_PRETEND_VERSION": "0",  # the repository doesn't travel
            "MAMBA_ROOT_PREFIX": os.path.join(tools, "mamba"),
        }
        own_cache = os.path.expanduser(variables.get("XDG_CACHE_HOME", "~/.cache") + "/uv")
        if not os.path.exists(own_cache) and not indexes.uv_files(variables):
            defaults["UV_CACHE_DIR"] = os.path.join(tools, "downloads")  # which `clean` can free
        if "UV_MANAGED_PYTHON" in variables or "UV_NO_MANAGED_PYTHON" in variables:
            del defaults["UV_PYTHON_PREFERENCE"]
        if recipe["extra_indexes"] and "UV_INDEX" not in variables:
            defaults["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip reads such a file
        if recipe["cuda"] and not shutil.which("nvidia-smi"):  # or conda picks builds for the CPU
            defaults["CONDA_OVERRIDE_CUDA"] = recipe["cuda"]
        fixed = {"UV_PROJECT_ENVIRONMENT": prefix, "NO_COLOR": "1", "GIT_TERMINAL_PROMPT": "0"}
        fixed.update({SOURCE: "file://" + quote(os.getcwd()), "MAMBA_REGISTER_ENVS": "false"})
        self.variables = {**defaults, **variables, **fixed}
        alias = variables.get("CONDA_CHANNEL_ALIAS")
        places = recipe["places"] + ([alias + "/conda-forge"] if alias and recipe["conda"] else [])
        self.tools = Tools(tools, self.variables, places)
        self.uv = ""  # its path, once it is needed

    def install(self) -> None:
        recipe = self._recipe
        conda = self.tools.conda() if recipe["conda"] else None
        if recipe["requirements"] or not conda:
            self.uv = self.tools.uv()
        say("Building it with " + os.path.basename(conda or self.uv))
        if conda:
            self._create_by_conda(conda)
        else:
            self._create()
        try:
            self._install_packages()
        except Unbuildable as error:
            if "Failed to fetch" not in str(error) or not self._leave_out_public_index():
                raise
            say("The public index doesn't answer. Trying without it")
            try:
                self._install_packages()
            except Unbuildable as second:
                raise Unbuildable(f"{error}\nWithout that index:\n{second}") from None

    def _leave_out_public_index(self) -> bool:
        """Keep to the further indexes or the links, as pip does offline. False without any."""
        variables = self.variables
        if indexes.DEFAULT in variables or self._recipe["names_index"]:
            return False
        further = indexes.entries(variables, "UV_EXTRA_INDEX_URL")
        further += [
            Template(each).safe_substitute(variables) for each in self._recipe["extra_indexes"]
        ]
        has_links = "UV_FIND_LINKS" in variables or self._recipe["has_links"]
        if further:
            variables[indexes.DEFAULT] = further[0]
        elif has_links:
            variables[indexes.NO_INDEX] = "1"
        return bool(further or has_links)

    def _install_packages(self) -> None:
        recipe = self._recipe
        if recipe["requirements"]:
            self._install_requirements(recipe["requirements"])
        elif recipe["is_locked"]:
            self._install_lock()
        elif not recipe["conda"]:
            self._install_project()

    def _uv(self, *arguments: str) -> str:
        return run([self.uv, *arguments], self.variables)

    def _python(self) -> "list[str]":
        no_index = ["--no-index"] if indexes.NO_INDEX in self.variables else []
        return ["--python", os.path.join(self._prefix, "bin", "python"), *no_index]

    def _create(self) -> None:
        wanted = self._recipe["version"]
        try:
            self._uv(
                "venv", "--relocatable", self._prefix, *(["--python", wanted] if wanted else [])
            )
        except Unbuildable as error:
            if not re.search("No interpreter|download|ython-build", str(error)):
                raise
            asked = wanted or self._recipe["requires_python"]
            advice = _NO_PYTHON.format(f" '{asked}'" if asked else "")
            raise Unbuildable(f"{error}\n{advice}") from None

    def _create_by_conda(self, program: str) -> None:
        with open("gpulane-conda.yml", "w") as file:
            json.dump(self._recipe["conda"], file)
        is_micro = os.path.basename(program) == "micromamba"
        words = ["create", "--yes"] if is_micro else ["env", "create"]
        variables = dict(self.variables, CONDA_ALWAYS_YES="true")
        if "channels" in self._recipe["conda"]:
            variables.pop("CONDA_CHANNELS", None)
        run([program, *words, "--prefix", self._prefix, "--file", "gpulane-conda.yml"], variables)

    def _own_names(self, option: str) -> "list[str]":
        return [f"{option}={each['name']}" for each in self._recipe["described"]]

    def _selection(self, verb: str) -> "list[str]":
        """What to take of a uv project. Its own packages are left to the snapshot."""
        return [
            "--all-packages",
            *self._recipe["options"],
            *self._own_names(f"--no-{verb}-package"),
        ]

    def _install_requirements(self, path: str) -> None:
        if not self._recipe["resolves_first"]:
            self._uv("pip", "install", "-r", path, *self._python())
            return
        # The dependencies of the own packages, without those packages.
        options = ["--emit-index-url", "--emit-find-links", "--emit-build-options", "--quiet"]
        options += self._own_names("--no-emit-package")
        self._uv("pip", "compile", path, "-o", "gpulane-all.txt", *options, *self._python())
        with open("gpulane-all.txt", "rb") as file:
            pinned = re.sub(rb"(?m)^-e ", b"", file.read())
        with open("gpulane-all.txt", "wb") as file:
            file.write(pinned)
        self._uv("pip", "install", "--no-deps", "-r", "gpulane-all.txt", *self._python())

    def _install_project(self) -> None:
        """Install a project that has no lock.

        uv resolves it for every Python that it allows. A site's mirror or a folder of wheels may
        have the files of only this host's Python, which is all that the job needs.
        """
        sync = ["sync", *self._selection("install"), "--no-editable", *self._python()]
        try:
            self._uv(*sync)
        except Unbuildable as error:
            if "python_full_version" not in str(error):
                raise
            self._allow_only_this_python()
            self._uv(*sync)

    def _allow_only_this_python(self) -> None:
        """Narrow `requires-python` in the build's own copy of the project."""
        python = os.path.join(self._prefix, "bin", "python")
        ask = "import sys; print('%d.%d' % sys.version_info[:2])"
        version = run([python, "-Ic", ask], self.variables)
        say(f"It doesn't resolve for every Python that it allows. Trying {version} alone")
        with open("pyproject.toml", "rb") as file:
            project = file.read()
        narrowed = f'requires-python = "=={version}.*"'.encode()
        with open("pyproject.toml", "wb") as file:
            file.write(re.sub(rb"""requires-python\s*=\s*(["']).*?\1""", narrowed, project))

    def _install_lock(self) -> None:
        self._check_lock()
        try:
            self._uv(
                "sync",
                "--frozen",
                "--no-editable",
                *self._selection("install"),
                *self._python()[:2],
            )
        except Unbuildable as error:
            is_mirrored = any(name in self.variables for name in indexes.PLACES)
            if not re.search("Failed to (download|fetch|read)", str(error)) or not (
                is_mirrored or indexes.uv_files(self.variables)
            ):
                raise
            say("The lock's own addresses don't answer. Trying this host's index, by its hashes")
            pinned = ["--no-editable", "--quiet", "-o", "gpulane-all.txt"]
            try:
                self._uv(
                    "export", "--frozen", *pinned, *self._selection("emit"), *self._python()[:2]
                )
                self._uv("pip", "install", "--no-deps", "-r", "gpulane-all.txt", *self._python())
            except Unbuildable as second:
                raise Unbuildable(f"{error}\nFrom the index that is set here:\n{second}") from None

    def _check_lock(self) -> None:
        """Refuse a lock that its project has outgrown. Another index alone is no such change."""
        bare = {k: v for k, v in self.variables.items() if k not in indexes.PLACES}
        bare.update(XDG_CONFIG_HOME=os.getcwd(), XDG_CONFIG_DIRS=os.getcwd())
        bare.pop("UV_CONFIG_FILE", None)
        check = [self.uv, "lock", "--locked", *self._python()[:2]]
        for variables in (bare, indexes.combined(bare, self._client)):
            with suppress(Unbuildable):
                run([*check, "--offline"], variables, is_shown=False)
                return
        try:
            run(check, self.variables, is_shown=False)
        except Unbuildable as error:
            advice = "uv.lock may be out of date with pyproject.toml. Run 'uv lock'."
            raise Unbuildable(f"{error}\n{advice}") from None
