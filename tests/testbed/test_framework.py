"""The runner and the namespaces, shown on the lightest pool."""

import glob
import os
import pty
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import testbed
from testbed import cgroups, hosts, install

pytestmark = pytest.mark.testbed

RUN = [sys.executable, str(Path(testbed.__file__).with_name("run"))]
WAITER = "trap 'echo heard; exit 7' INT; echo $GPULANE_HOME; while :; do sleep 1 & wait; done"


@pytest.fixture(scope="module")
def bed():
    with testbed.start("apptainer") as started:
        yield started


def runner(*arguments, **options):
    return subprocess.run(
        [*RUN, *arguments], capture_output=True, text=True, timeout=200, **options
    )


def members(namespace):
    found = []
    for link in glob.glob("/proc/[0-9]*/ns/pid"):
        try:
            if os.readlink(link) == namespace:
                found.append(link)
        except OSError:
            continue
    return found


def test_the_command_is_an_ordinary_user_who_owns_roots_private_folder(tmp_path):
    tmp_path.chmod(0o700)
    (tmp_path / "given").write_text("from outside\n")
    (tmp_path / "given").chmod(0o600)
    script = 'id -un; cat given -; "$0" -c "import pytest" && touch made >/dev/stderr; exit 9'
    done = runner(
        "apptainer", "--", "sh", "-c", script, sys.executable, cwd=tmp_path, input="typed"
    )
    assert (done.returncode, done.stdout) == (9, "researcher\nfrom outside\ntyped")
    assert (tmp_path / "made").stat().st_uid == tmp_path.stat().st_uid == 0
    assert tmp_path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("arguments", "cwd", "code", "words"),
    [
        (["pbs", "--", "true"], "/", 2, "slurm"),
        (["slurm"], "/", 2, "after --"),
        (["docker", "--fault", "shared-gpu", "--", "true"], "/", 125, "It has dead-gpu"),
        (["slurm", "--bare", "--fault", "shared-gpu", "--", "true"], "/", 125, "--bare omits"),
        (["slurm", "--", "true"], "/var", 125, "system folder"),
    ],
)
def test_refusals(arguments, cwd, code, words):
    done = runner(*arguments, cwd=cwd)
    assert done.returncode == code
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_ctrl_c_on_a_terminal_reaches_the_command_once(tmp_path):
    keyboard, terminal = pty.openpty()
    command = [
        "setsid",
        "--ctty",
        *RUN,
        "apptainer",
        "--",
        "sh",
        "-c",
        f"[ -t 0 ] || exit; {WAITER}",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdin=terminal, stdout=subprocess.PIPE) as process:
        home = Path(process.stdout.readline().decode().strip())
        os.write(keyboard, b"\x03")
        assert process.communicate(timeout=60)[0] == b"heard\n"
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 7
    assert not home.parent.parent.exists()


def test_a_killed_runner_leaves_nothing_behind(tmp_path):
    script = "docker run -d $TEST_IMAGE sleep 600 >&2; readlink /proc/self/ns/pid; " + WAITER
    command = [*RUN, "docker", "--", "sh", "-c", script]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, **options) as process:
        namespace = process.stdout.readline().strip()
        state = Path(process.stdout.readline().strip()).parent.parent
        # Path.glob would fail if another pool's group went away during the search.
        name = f"gpulane-testbed-{state.name}"
        groups = [Path(top, name) for top, folders, _ in os.walk(cgroups.ROOT) if name in folders]
        assert members(namespace) and state.exists() and groups
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while members(namespace) or any(path.exists() for path in [state, *groups]):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_signals_reach_the_command_itself(bed):
    with bed.popen(["sh", "-c", WAITER]) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 7


def test_run_takes_a_folder_changes_to_the_environment_and_a_deadline(bed):
    (bed.workdir / "inner").mkdir()
    script = 'echo "$PWD $A ${GPULANE_TARGET-unset}" >seen'
    bed.run(["sh", "-c", script], cwd=bed.workdir / "inner", env={"A": "b", "GPULANE_TARGET": None})
    assert (bed.workdir / "inner/seen").read_text() == f"{bed.workdir}/inner b unset\n"
    with pytest.raises(subprocess.TimeoutExpired):
        bed.run(["sleep", "600"], timeout=0.2)


def test_roots_writes_stay_inside(bed):
    for folder in ("/etc", "/tmp", "/dev/shm", "/usr/bin"):
        path = Path(folder, f"written-in-{bed.dir.name}")
        bed.write(path, "private")
        assert bed.run(["cat", path]).stdout == "private"
        assert not path.exists()
    assert bed.run(["test", "-w", "/proc/sys/vm/swappiness"], root=True).returncode == 1
    assert bed.admin(["ip", "route", "show", "default"]) == ""


def test_a_further_host_has_its_own_name_and_temporary_folders(bed):
    hosts.add_host(bed, "other")
    bed.run(["touch", "/tmp/a", "/run/lock/a", "/dev/shm/a", "a"])
    script = f"hostname; ls /tmp/a /run/lock/a /dev/shm/a {bed.workdir}/a"
    assert bed.run(["sh", "-c", script], host="other").stdout == f"other\n{bed.workdir}/a\n"


def test_a_failed_daemon_ends_the_wait_and_shows_its_log(bed):
    bed.daemon("broken", ["sh", "-c", "echo no such setting; exit 1"])
    with pytest.raises(testbed.BedError, match=r"(?s)broken failed.*no such setting"):
        bed.wait_for("nothing", lambda: False)


def test_a_build_happens_once_and_again_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "CACHE", tmp_path)
    builds = []

    def build(folder):
        builds.append(list(folder.iterdir()))
        (folder / "part").touch()
        if len(builds) == 1:
            raise testbed.BedError("interrupted")

    with pytest.raises(testbed.BedError):
        install.cached("tool", build)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: install.cached("tool", build), range(4))) == {
            tmp_path / "tool"
        }
    assert builds == [[], []]
