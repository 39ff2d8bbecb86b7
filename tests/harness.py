"""Drive the real `gpulane` command as a user would."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

PROGRAMS = str(Path(sys.executable).parent)
SHARED = Path(__file__).resolve().parents[2] / "shared"
PATIENCE_S = 180
# Waits for a signal. Slurm signals processes one by one, and may end the `sleep` before its shell.
UNTIL_TOLD = "sleep 600 & wait; sleep 2 & wait"
# Types at the first prompt, since a terminal on its way to raw mode drops what is typed ahead.
_ON_A_TERMINAL = """
import os, pty, re, sys
typed, seen = sys.stdin.buffer.read(), b""
pid, terminal = pty.fork()
if not pid:
    os.execv(sys.argv[1], sys.argv[1:])
try:
    while data := os.read(terminal, 4096):
        seen += data
        if typed and re.search(rb"[$#>] ", seen):
            typed = typed[os.write(terminal, typed) :]
except OSError:
    pass
sys.stdout.buffer.write(seen)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def until(condition, what="the condition"):
    """Wait for something that no event announces, and give it."""
    deadline, pause = time.monotonic() + PATIENCE_S, 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(pause)
        # Most conditions run a command, so a long wait would take the CPU from other tests.
        pause = min(pause * 1.5, 1.5)
    return result


@contextmanager
def being_linked(path, link):
    """Keep making and removing a hard link to the file, which changes its ctime."""
    loop = "import os, sys\nwhile True: os.link(*sys.argv[1:]); os.unlink(sys.argv[2])"
    before = os.stat(path).st_ctime_ns
    with subprocess.Popen([sys.executable, "-c", loop, path, link]) as process:
        try:
            until(lambda: os.stat(path).st_ctime_ns != before, "the first link")
            yield
        finally:
            process.kill()


def delete_in_use(folder):
    """Delete a folder in which a launcher may still make or remove a file."""
    until(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists(), "its deletion")


def is_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


class User:
    """Works in `folder`, with a job store of their own. `env` may be changed; None unsets."""

    def __init__(self, root, bed=None):
        self.bed = bed
        self.folder, self.home = root / "my work", root / "home"
        self.folder.mkdir()
        self.env = {
            "GPULANE_HOME": str(self.home),
            "PATH": f"{(bed.env if bed else os.environ)['PATH']}:{PROGRAMS}",
            "CUDA_VISIBLE_DEVICES": None,
        }
        if not bed:
            self.env |= {
                "GPULANE_TARGET": None,
                "GPULANE_SIMULATE": "T4:2,A100-40GB:2",
                "GPULANE_LOCK_DIR": str(root),
            }
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        if (self.home / "jobs.db").exists():
            self._end_all_jobs()

    def _end_all_jobs(self):
        jobs = json.loads(self.gpulane("status", "--json", code=None).stdout or "[]")
        if active := [job["id"] for job in jobs if job["state"] in ("pending", "running")]:
            self.gpulane("cancel", *active, code=None)
        if (self.home / "queue").exists():
            self.gpulane("queue", "stop", code=None)

    def popen(self, argv, env=None, **options):
        changes = self.env | (env or {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**pipes, "text": True, "cwd": self.folder, **options}
        if self.bed:
            process = self.bed.popen(argv, env=changes, **options)
        else:
            merged = {k: v for k, v in (os.environ | changes).items() if v is not None}
            process = subprocess.Popen(list(map(str, argv)), env=merged, **options)
        self._started.append(process)
        return process

    def start(self, *words, **options):
        return self.popen([f"{PROGRAMS}/gpulane", *words], **options)

    def gpulane(self, *words, code=0, input=None, **options):
        """Run a command to its end. Its exit code must be `code`, unless that is None."""
        stdin = {"stdin": subprocess.PIPE} if input is not None else {}
        process = self.start(*words, **stdin, **options)
        output, errors = process.communicate(input, PATIENCE_S)
        assert code in (None, process.returncode), f"exit {process.returncode}\n{output}{errors}"
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def shell(self, typed, *words):
        """Type into `gpulane shell` on a terminal of its own."""
        process = self.popen(
            [sys.executable, "-c", _ON_A_TERMINAL, f"{PROGRAMS}/gpulane", "shell", *words],
            stdin=subprocess.PIPE,
        )
        output, errors = process.communicate(typed, PATIENCE_S)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def json(self, *words, **options):
        return json.loads(self.gpulane("--json", *words, **options).stdout)

    def submit(self, *words, **options):
        return self.gpulane("submit", *words, **options).stdout.strip()

    def status(self, job):
        return self.json("status", job)

    def until_state(self, job, *states):
        def reached():
            status = self.status(job)
            assert status["state"] in (*states, "pending", "running"), status
            return status if status["state"] in states else None

        return until(reached, f"job {job} to be {states}")

    def until_output(self, job, text):
        until(lambda: text in self.gpulane("logs", job).stdout, f"job {job} to print {text!r}")

    def write(self, name, content, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        return path

    def read(self, name):
        return (self.folder / name).read_text()
