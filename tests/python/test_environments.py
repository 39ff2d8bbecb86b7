"""`python` on this machine, with real uv and an index of tiny wheels."""

import re
import signal
import sys
from pathlib import Path

import pytest

from testbed import index
from tests.harness import until
from tests.python.projects import CLI, PYPROJECT, UV, builds, call, environments, write_project

pytestmark = pytest.mark.usefixtures("url")
long = pytest.mark.long
SHOW = ["--", "python", "-c", "import alpha; print(alpha.VERSION)"]
# Builds a wheel once the file that GATE names is there.
BACKEND = """
import os, shutil, time
def build_wheel(folder, *_, **__):
    open(os.environ["GATE"] + ".reached", "a").write("once\\n")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.05)
    return os.path.basename(shutil.copy("slow-1.0-py3-none-any.whl", folder))
"""


def blocked(user):
    """The flags of a job that waits until the file `go` exists."""
    return "--after", user.submit("-c", "until [ -e go ]; do sleep 0.05; done")


def output(user, job):
    user.write("go", "")
    user.gpulane("wait", job)
    return user.gpulane("logs", job).stdout


@pytest.fixture
def gate(user):
    """A file for which the build of requirements.txt waits."""
    index.add_wheel(user.folder / "slow", "slow")
    user.write("slow/backend.py", BACKEND)
    user.write("slow/setup.py", "# ext_modules")
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    user.write("slow/pyproject.toml", f'{system}[project]\nname = "slow"\nversion = "1.0"\n')
    user.write("requirements.txt", "./slow\n")
    user.env["GATE"] = str(user.folder.parent / "gate")
    return Path(user.env["GATE"])


@pytest.mark.parametrize("root", ["src/", pytest.param("", marks=long)])
def test_a_locked_project_runs_from_its_snapshot_and_is_built_once(user, wheels, root):
    write_project(user, root)
    index.add_wheel(wheels, "alpha", "1.5")  # newer than the lock
    user.write("env/pyvenv.cfg", "")
    flags = "--python", "uv.lock", "--input", "."
    job = user.submit(*flags, *blocked(user), "--setup", "alpha", "-c", "train; ls -d env || :")
    user.write(f"{root}my_model/cli.py", CLI.format("second"))
    assert output(user, job).startswith("alpha 1.0\nfirst 1.0 0.3.1\n")
    assert "env\n" not in user.gpulane("logs", job).stdout
    again = user.gpulane("run", *flags, "--", "uv", "run", "train")
    assert (again.stdout, builds(again)) == ("second 1.0 0.3.1\n", 0)
    assert len(environments(user.home)) == 1
    assert user.json("files", job) == []


def test_a_failed_build_shows_the_resolver_s_message_and_submits_nothing(user):
    user.write("requirements.txt", "alpha==7\n")
    said = user.gpulane("submit", "--python", "requirements.txt", *SHOW, code=2).stderr
    assert "No solution found" in said
    assert "alpha==7" in said
    assert (user.json("status"), environments(user.home)) == ([], [])


def test_a_project_is_built_from_an_index_that_serves_only_this_python(user, wheels):
    index.add_wheel(wheels, "delta", tag=f"cp3{sys.version_info.minor}-none-any")
    project = PYPROJECT.replace("alpha<2", "delta")
    user.write("pyproject.toml", project)
    assert user.gpulane("run", "--python", "pyproject.toml", "--", "delta").stdout == "delta 1.0\n"
    assert user.read("pyproject.toml") == project


@long
def test_a_stale_lock_is_said_to_be(user):
    write_project(user)
    user.write("pyproject.toml", PYPROJECT.replace("alpha<2", "alpha>=2"))
    said = user.gpulane("submit", "--python", "uv.lock", *SHOW, code=2).stderr
    assert "out of date with pyproject.toml. Run 'uv lock'" in said
    assert user.gpulane("run", "--python", "pyproject.toml", *SHOW).stdout == "2.0\n"


@long
def test_a_lock_is_installed_from_a_mirror_where_its_own_index_is_out_of_reach(user, wheels, url):
    with index.serving(user.popen, wheels) as user.env["UV_DEFAULT_INDEX"]:
        write_project(user)
    user.env |= {"UV_DEFAULT_INDEX": url, "UV_HTTP_RETRIES": "0"}
    done = user.gpulane("run", "--python", "uv.lock[more]", "-c", "train; gamma")
    assert done.stdout == "first 1.0 0.3.1\ngamma 1.0\n"
    assert "runs in place" in done.stderr


@long
@pytest.mark.parametrize(
    ("name", "text"),
    [(".python-version", "3.99\n"), ("pyproject.toml", PYPROJECT.replace(">=3.9", ">=3.99"))],
)
def test_a_python_that_the_host_lacks_is_named(user, name, text):
    user.write("pyproject.toml", PYPROJECT)
    user.write(name, text)
    said = user.gpulane("submit", "--python", "pyproject.toml", *SHOW, code=2).stderr
    assert "This host has no Python that fits '" in said
    assert "3.99" in said


@long
def test_requirements_with_includes_local_wheels_and_the_project_itself(user):
    write_project(user)
    index.add_wheel(user.folder / "my wheels", "delta")
    index.add_wheel(user.folder / "links", "epsilon")
    index.add_wheel(user.folder / "links", "epsilon", "2a1")
    user.write("req/pins.txt", "beta==1.0  # a comment\n--find-links links\n--pre\n")
    local = "./my wheels/delta-1.0-py3-none-any.whl ; python_version > '3'"
    user.write("req/all.txt", f"-c pins.txt\n-e .[more]\n{local}\nepsilon\n")
    flags = "--python", "req/all.txt", "--output", "out"
    done = user.gpulane("run", *flags, "-c", "train && gamma && delta && epsilon")
    assert done.stdout == "first 1.0 0.3.1\ngamma 1.0\ndelta 1.0\nepsilon 2a1\n"


@long
def test_hashes_are_checked_beside_an_editable_project(user):
    write_project(user)
    exported = call(user, UV, "export")
    user.write("requirements.txt", exported)
    assert (
        user.gpulane("run", "--python", "requirements.txt", "--", "train").stdout
        == "first 1.0 0.3.1\n"
    )
    user.write("requirements.txt", re.sub(r"sha256:\w+", f"sha256:{'0' * 64}", exported))
    assert (
        "Hash mismatch"
        in user.gpulane("submit", "--python", "requirements.txt", *SHOW, code=2).stderr
    )


@long
def test_workspace_members_and_a_dependency_outside_workdir_come_from_the_snapshot(user):
    def package(folder, name, more=""):
        system = '[build-system]\nrequires = ["absent"]\nbuild-backend = "absent"\n'
        user.write(
            f"{folder}/pyproject.toml", f'{system}[project]\nname = "{name}"\nversion = "1"\n{more}'
        )
        return user.write(f"{folder}/src/{name}/__init__.py", f"print('{name}')")

    sources = 'member = {workspace = true}\nlib = {path = "../lib"}\n'
    tables = f'[tool.uv.workspace]\nmembers = ["packages/*"]\n[tool.uv.sources]\n{sources}'
    modules = [
        package(".", "top", f'dependencies = ["member", "lib"]\n{tables}'),
        package("packages/member", "member", 'dependencies = ["gamma"]'),
        package("../lib", "lib"),
    ]
    call(user, UV, "lock")
    script = user.write("scripts/run.py", "import top, member, lib, gamma")
    job = user.submit(
        "--python", "uv.lock", "--input", "scripts", *blocked(user), "--", "python", script
    )
    for module in modules:
        module.write_text("print('edited')")
    assert output(user, job) == "top\nmember\nlib\n"


@long
def test_a_project_that_only_its_backend_knows_keeps_its_scripts_and_not_its_copy(user):
    files = {
        "old/__init__.py": "def main(): print('copy')",
        "old-4.0.dist-info/entry_points.txt": "[console_scripts]\nold = old:main\n",
    }
    index.add_wheel(user.folder, "old", "4.0", ["gamma"], files)
    copying = "shutil.copy('old-4.0-py3-none-any.whl', to).rpartition('/')[2]"
    user.write("backend.py", f"import shutil\ndef build_wheel(to, *_, **__): return {copying}")
    user.write("setup.py", "")
    user.write(
        "pyproject.toml",
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    )
    user.write("old/__init__.py", "def main(): print('snapshot')")
    user.write("requirements.txt", "-e .")
    done = user.gpulane("run", "--python", "requirements.txt", "--input", ".", "-c", "old; gamma")
    assert done.stdout == "snapshot\ngamma 1.0\n"
    assert not [*environments(user.home)[0].glob("content/lib/*/site-packages/old")]


@long
def test_two_submissions_at_once_build_once_and_clean_spares_their_build(user, gate):
    flags = "run", "--python", "requirements.txt", "--", "slow"
    user.gpulane("run", "--python", user.write("other.txt", "beta"), "--", "true")
    first = user.start(*flags)
    until(gate.with_suffix(".reached").exists)
    second = user.start(*flags)
    assert any("Waiting for another submission" in line for line in second.stderr)
    assert "removed a Python environment" in user.gpulane("clean").stderr
    gate.touch()
    assert [each.communicate()[0] for each in (first, second)] == ["slow 1.0\n"] * 2
    assert gate.with_suffix(".reached").read_text() == "once\n"
    assert len(environments(user.home)) == 1


@long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_cut_short_is_not_taken_for_whole(user, gate, number):
    flags = "--python", "requirements.txt", "--", "slow"
    first = user.start("submit", *flags)
    until(gate.with_suffix(".reached").exists)
    first.send_signal(number)
    first.wait()
    if number == signal.SIGKILL:  # the builder notices, and clears up
        until(lambda: not environments(user.home))
    gate.touch()
    assert user.json("status") == []
    done = user.gpulane("run", *flags)
    assert (done.stdout, builds(done)) == ("slow 1.0\n", 1)
    user.gpulane("clean")
    assert environments(user.home) == []


@long
def test_retry_keeps_its_environment_and_clean_drops_the_unused(user):
    user.write("requirements.txt", "alpha==1.0")
    user.gpulane("run", "--python", "requirements.txt", "-c", "alpha; test -e go", code=1)
    user.write("requirements.txt", "alpha==2.0")
    assert user.gpulane("run", "--python", "requirements.txt", *SHOW).stdout == "2.0\n"
    user.gpulane("clean", "2")
    assert len(environments(user.home)) == 1
    user.write("go", "")
    user.gpulane("retry", "1")
    assert output(user, "1").endswith("alpha 1.0\n")
    user.gpulane("clean")
    assert environments(user.home) == []


@long
def test_a_long_home_with_spaces_and_the_submitter_s_own_variables(user):
    user.home = user.folder.parent / ("a b'c " + "x" * 240)
    user.env |= {"GPULANE_HOME": str(user.home), "VIRTUAL_ENV": "/gone", "CONDA_PREFIX": "/gone"}
    user.write("requirements.txt", "alpha")
    script = (
        'alpha; test "$VIRTUAL_ENV$CONDA_PREFIX" = "$(python -c "import sys; print(sys.prefix)")"'
    )
    done = user.gpulane(
        "run", "--python", "requirements.txt", "--env", "PYTHONHOME=/gone", "-c", script
    )
    assert done.stdout == "alpha 2.0\n"


@long
def test_what_a_task_installs_reaches_no_later_job(user):
    user.write("requirements.txt", "alpha")
    flags = "run", "--python", "requirements.txt", "-c"
    done = user.gpulane(*flags, "pip freeze; pip install gamma; uv pip install gamma || :")
    assert "alpha==2.0" in done.stdout
    assert "jobs share this environment" in done.stderr
    assert (
        "No module named 'gamma'" in user.gpulane(*flags, "python -c 'import gamma'", code=1).stderr
    )


@long
def test_credentials_open_the_index_and_are_neither_shown_nor_kept(user, wheels):
    with index.serving(user.popen, wheels, "me:s3cr3t-word") as url:
        settings = user.write(
            "../pip.conf", f"[global]\nindex-url = {url.replace('//', '//me:s3cr3t-word@')}"
        )
        user.env |= {"UV_DEFAULT_INDEX": None, "PIP_CONFIG_FILE": str(settings)}
        user.write("requirements.txt", "alpha")
        said = [user.gpulane("--debug", "run", "--python", "requirements.txt", *SHOW)]
        said.append(user.gpulane("submit", "--dry-run", "--python", "requirements.txt", *SHOW))
        user.write("requirements.txt", "absent")
        said.append(user.gpulane("submit", "--python", "requirements.txt", *SHOW, code=2))
    assert said[0].stdout == "2.0\n"
    assert not any("s3cr3t" in each.stdout + each.stderr for each in said)
    kept = (path for path in user.home.rglob("*") if path.is_file() and path.name != "uv")
    assert not any(b"s3cr3t" in path.read_bytes() for path in kept)


def test_a_dry_run_builds_nothing_and_says_what_it_would(user, wheels):
    user.write("requirements.txt", "alpha")
    said = user.gpulane("submit", "--dry-run", "--python", "requirements.txt", *SHOW).stderr
    assert "python: built from requirements.txt" in said
    assert not (user.home / "cache").exists()
    assert not (wheels / "requests").exists()
    refusal = user.gpulane("submit", "--python", "requirements.txt", "--image", "x", *SHOW, code=2)
    assert "can't honour 'python' with 'image'" in refusal.stderr


def test_a_target_s_default_says_where_it_is_from_and_gives_way_to_an_image(user, toyq):
    user.gpulane("targets", "add", "own", "--scheduler", "toyq", "--default", "python=uv.lock")
    flags = "submit", "--dry-run", "--on", "own"
    assert re.search(r"\.yaml:\d+: 'python' names", user.gpulane(*flags, *SHOW, code=2).stderr)
    assert "python:" not in user.gpulane(*flags, "--image", "x", *SHOW).stderr


@pytest.mark.parametrize(
    "install", [".pth", *(pytest.param(each, marks=long) for each in ("finder", "PYTHONPATH"))]
)
def test_an_editable_install_lets_no_later_edit_reach_a_queued_job(user, install):
    prefix, source = user.folder.parent / "venv", user.folder / "src"
    call(user, UV, "venv", "--python", sys.executable, prefix)
    [packages] = prefix.glob("lib/*/site-packages")
    if install == ".pth":
        (packages / "_mine.pth").write_text(f"{source}\n")
    elif install == "finder":
        mapping = f"MAPPING: dict[str, str] = {{'mine': {str(source / 'mine')!r}}}\n"
        (packages / "__editable___mine_1_finder.py").write_text(mapping)
    else:
        user.env["PYTHONPATH"] = str(source)
    user.env |= {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{user.env['PATH']}"}
    user.write(".gitignore", "_version.py\n" * (install != "PYTHONPATH"))
    user.write("src/mine/_version.py", "")
    user.write("src/mine/__init__.py", "from . import _version; print('first')")
    job = user.submit("--input", ".", *blocked(user), "--", "python", "-c", "import mine")
    user.write("src/mine/__init__.py", "print('second')")
    assert output(user, job) == "first\n"
