"""A running pool: its folders and environment, and the way to run commands in it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from testbed import admin, cgroups, linux, pools
from testbed.errors import BedError
from testbed.install import CACHE, SYSTEM_PATH, apt, make_folder
from testbed.rootfs import UID, check_shareable

USER = "researcher"
NETWORK = "10.77.0"
REPOSITORY = Path(__file__).resolve().parent.parent
NOT_INHERITED = ("XDG_", "TMPDIR", "SSH_", "DOCKER_", "SLURM_", "SGE_", "_CONDOR_", "STANDIN_")

Argv = Sequence[str | Path]
Changes = Mapping[str, str | None] | None


@contextmanager
def start(
    name: str,
    bare: bool = False,
    fault: str | None = None,
    *,
    site: str | None = None,
    share: Sequence[Path] = (),
    show: Sequence[Path] = (),
    **options: object,
) -> Iterator["Bed"]:
    """Run a pool for the length of a `with` block.

    The user may write to the folders in `share` and read the paths in `show`, which keep their
    names inside. Any further options go to the pool's class.
    """
    bed = Bed(name, bare, fault, site, options)
    for folder in share:
        check_shareable(folder.resolve())
    apt("iproute2")
    bed.pool.install()
    try:
        bed._open(share, show)
        admin.write_cluster_file(bed)
        bed.pool.start()
        yield bed
    finally:
        bed._close()


class Bed:
    user = USER
    uid = UID
    dir: Path
    """For the pool's own files. It and the folders below have the same path inside and outside."""
    workdir: Path
    """Where the user's commands start. What root writes there from outside is the user's."""
    home: Path
    scratch: Path
    """Like `workdir`, but seen by every host even where the pool shares no other files."""

    def __init__(
        self, name: str, bare: bool, fault: str | None, site: str | None, options: dict[str, object]
    ):
        kind = pools.find(name)
        if fault is not None and fault not in kind.faults:
            offer = f"It has {', '.join(kind.faults)}." if kind.faults else "It has none."
            raise BedError(f"the {name} pool has no fault {fault!r}. {offer}")
        if site is not None and site not in kind.sites:
            offer = "".join(f"\n  {known}: {line}" for known, line in kind.sites.items())
            raise BedError(f"the {name} pool has no site {site!r}. It has:{offer or ' none'}")
        if os.geteuid() != 0:
            raise BedError("the testbed makes namespaces, so it needs root. Run it with sudo.")
        self.name, self.bare, self.fault, self.site = name, bare, fault, site
        self.env: dict[str, str] = {}
        self.hosts: dict[str, int] = {}
        """The id of a process on each host."""
        self.mounts: list[Path] = []
        self._keeper: subprocess.Popen[str] | None = None
        self._processes: list[subprocess.Popen[str]] = []
        self._pool_path = SYSTEM_PATH
        self._daemons: dict[str, subprocess.Popen[str]] = {}
        self._groups: list[cgroups.Group] = []
        self.pool: Any = kind(self, **options)

    def popen(
        self,
        argv: Argv,
        cwd: str | Path | None = None,
        env: Changes = None,
        root: bool = False,
        host: str | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Start a command as the user, or as root, on the first host or the one named.

        `env` changes `bed.env`, and a value of None unsets. Options go to `subprocess.Popen`;
        unless they say otherwise, input is empty and output is piped as text. The process is the
        command itself, so signals reach it.
        """
        pid = self.hosts[host or self.pool.hostname]
        command = ["/usr/bin/nsenter", f"--target={pid}", "--mount", "--net", "--uts", "--ipc"]
        command += ["--cgroup", f"--wdns={cwd or ('/' if root or host else self.workdir)}", "--"]
        if not root:
            command += ["/usr/bin/setpriv", f"--reuid={UID}", f"--regid={UID}", "--init-groups"]
        elif self._groups:
            joins = "".join(f"echo 0 >'{g.folder}/cgroup.procs' && " for g in self._groups)
            command = ["/bin/sh", "-c", joins + 'exec "$@"', "sh", *command]
        changed = {**(self._root_env() if root else self.env), **(env or {})}
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        settings: dict[str, Any] = {**streams, "text": True, "umask": 0o022, **options}
        with linux.children_in(pid):
            process = subprocess.Popen(
                [*command, *map(str, argv)],
                env={name: value for name, value in changed.items() if value is not None},
                **settings,
            )
        _let_user_reopen(process)
        self._processes = [*(p for p in self._processes if p.returncode is None), process]
        return process

    def run(
        self,
        argv: Argv,
        cwd: str | Path | None = None,
        env: Changes = None,
        input: str | None = None,
        timeout: float = 300,
        root: bool = False,
        host: str | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end, as `popen` would start it."""
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        with self.popen(argv, cwd, env, root, host, stdin=stdin, errors="replace") as process:
            try:
                output, errors = process.communicate(input, timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)

    def admin(
        self,
        argv: Argv | str,
        input: str | None = None,
        host: str | None = None,
        env: Changes = None,
    ) -> str:
        """Run a set-up command, or a shell script, as root. Give its output; a failure raises."""
        words = ["sh", "-ec", argv] if isinstance(argv, str) else argv
        done = self.run(words, env=env, input=input, root=True, host=host)
        if done.returncode:
            raise BedError(f"{' '.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def write(
        self, path: str | Path, text: str, mode: int = 0o644, host: str | None = None
    ) -> None:
        """Write a file inside, such as one under /etc. This machine's own copy is untouched."""
        self.admin(["install", "-D", f"--mode={mode:o}", "/dev/stdin", path], text, host)

    def log(self, name: str) -> Path:
        return self.dir / "log" / f"{name}.log"

    def daemon(
        self, name: str, argv: Argv, env: Changes = None, host: str | None = None, root: bool = True
    ) -> subprocess.Popen[str]:
        """Start a program that stays in the foreground, with its output in `bed.log(name)`."""
        with self.log(name).open("a") as log:
            self._daemons[name] = self.popen(
                argv, "/", env, root, host, stdout=log, stderr=log, start_new_session=True
            )
        return self._daemons[name]

    def wait_for(self, what: str, ready: Callable[[], object], timeout: float = 180) -> None:
        """Wait until `ready()` is true. If a daemon fails or time runs out, show the logs' ends."""
        deadline, pause = time.monotonic() + timeout, 0.02
        while not ready():
            for name, daemon in self._daemons.items():
                if daemon.returncode is None and (daemon.poll() or 0) > 0:
                    raise BedError(
                        f"{name} failed while we waited for {what}.\n{self._log_tails()}"
                    )
            if time.monotonic() > deadline:
                raise BedError(f"waited {timeout:g} s in vain for {what}.\n{self._log_tails()}")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.4)

    def add_to_path(self, folder: Path) -> None:
        self.env["PATH"] = f"{folder}:{self.env['PATH']}"
        self._pool_path = f"{folder}:{self._pool_path}"

    def _root_env(self) -> dict[str, str]:
        """What the pool set, and nothing of the caller's, which daemons would hand to jobs."""
        own = {
            name: value for name, value in self.env.items() if self._inherited.get(name) != value
        }
        kept = {
            name: own[name] for name in own if not name.startswith(("GPULANE_", "TEST_", "XDG_"))
        }
        return kept | {"PATH": self._pool_path, "HOME": "/root", "USER": "root", "LOGNAME": "root"}

    def _log_tails(self) -> str:
        logs = sorted(path for path in (self.dir / "log").rglob("*") if path.is_file())
        tails = {log: log.read_text(errors="replace").splitlines()[-12:] for log in logs}
        return "\n".join(
            "\n".join([f"--- {log.relative_to(self.dir)}", *tail])
            for log, tail in tails.items()
            if tail
        )

    def _open(self, share: Sequence[Path], show: Sequence[Path]) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="", dir=make_folder(CACHE / "beds")))
        make_folder(self.dir)
        make_folder(self.dir / "log")
        own = make_folder(self.dir / "user", 0o700)
        self.workdir, self.home = make_folder(own / "work"), make_folder(own / "home")
        self.scratch = make_folder(self.dir / "scratch", 0o1777)
        self._start_keeper([own, self.scratch, *share], [*_callers_tools(), *show])
        self._inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
        self.env = self._inherited | {
            "PATH": ":".join(dict.fromkeys([*os.get_exec_path(), *SYSTEM_PATH.split(":")])),
            "HOME": str(self.home),
            "USER": USER,
            "LOGNAME": USER,
            "SHELL": "/bin/bash",
            "GPULANE_HOME": str(make_folder(own / "gpulane")),
            "GPULANE_TARGET": self.name,
        }
        self.admin(f"""
            ip link set lo up
            ip link add br0 address 02:00:00:00:00:01 type bridge
            ip address add {NETWORK}.1/24 dev br0
            ip link set br0 up
            rm -f /etc/hosts /etc/resolv.conf
            printf '127.0.0.1 localhost\\n{NETWORK}.1 {self.pool.hostname}\\n' >/etc/hosts
            : >/etc/resolv.conf
            echo '{USER}:*:{UID}:{UID}::{self.home}:/bin/bash' >>/etc/passwd
            echo '{USER}:x:{UID}:' >>/etc/group
        """)

    def _start_keeper(self, share: list[Path], show: list[Path]) -> None:
        cgroup = f"gpulane-testbed-{self.dir.name}" if self.pool.cgroups else None
        self._groups = cgroups.plan(cgroup) if cgroup else []
        plan = {
            "state": str(self.dir),
            "hostname": self.pool.hostname,
            "cgroup": cgroup,
            "share": [os.path.realpath(path) for path in share],
            "show": [os.path.realpath(path) for path in show if os.path.exists(path)],
        }
        self._keeper = keeper = subprocess.Popen(
            [sys.executable, "-B", "-m", "testbed.keeper"],
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert keeper.stdin and keeper.stdout
        print(json.dumps(plan), file=keeper.stdin, flush=True)
        answer = json.loads(keeper.stdout.readline() or '{"error": "see the message above"}')
        if answer["error"]:
            raise BedError(f"could not make the pool's namespaces: {answer['error']}")
        self.hosts[self.pool.hostname] = answer["pid"]
        self.mounts = [Path(path) for path in answer["mounts"]]

    def _close(self) -> None:
        if self._keeper is None:
            return
        # A PID namespace ends only when its members are reaped, and these are our children.
        for process in self._processes:
            process.kill()
        assert self._keeper.stdin and self._keeper.stdout
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        for process in [*self._processes, self._keeper]:
            process.wait(60)


def _callers_tools() -> list[Path]:
    """Where the caller's Python and programs are, which may be under /root or /tmp."""
    lists = [os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")]
    folders = [Path(entry) for entry in ":".join(lists).split(":") if entry.startswith("/")]
    pythons = [folder / "python3" for folder in folders]
    environments = [folder.parent for folder in folders if (folder.parent / "pyvenv.cfg").exists()]
    return [REPOSITORY, Path(sys.prefix), Path(sys.base_prefix), *folders, *pythons, *environments]


def _let_user_reopen(process: subprocess.Popen[str]) -> None:
    """Make `>/dev/stderr` work for the user: a pipe is closed to all but root, who made it."""
    for number, stream in enumerate((process.stdin, process.stdout, process.stderr)):
        with suppress(OSError):
            descriptor = stream.fileno() if stream else number
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:"):
                os.fchmod(descriptor, 0o666)
