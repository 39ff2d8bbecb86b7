"""`exec` under the embedded queue, and on Slurm and HTCondor for what only a scheduler shows."""

import io
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import gpulane
from tests.harness import PROGRAMS, is_alive, until

WAIT = "echo up; until [ -e stop ]; do sleep 0.1; done"
SHOW = 'echo "task $GPULANE_TASK on $CUDA_VISIBLE_DEVICES with $lr"'
SLEEP = ["sh", "-c", "echo $$; exec sleep 600"]
# Opens a shell on a terminal of 30 by 90, and types each line once the text before it has shown.
_TYPIST = """
import fcntl, os, pty, re, select, struct, sys, termios
pid, terminal = pty.fork()
if not pid:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 30, 90, 0, 0))
    os.execv(sys.argv[1], sys.argv[1:])
steps = [
    (b"", b"echo A$((1+1)) $(stty size) $GPULANE_JOB\\r"),
    (b"A2 30 90", b"sh -c 'echo B$((1+1)); exec sleep 600'\\r"),
    (b"B2", b"\\x03"),
    (b"^C", b"exit 9\\r"),
]
seen = b""
try:
    while select.select([terminal], [], [], 120)[0] and (data := os.read(terminal, 4096)):
        seen += data
        if steps and steps[0][0] in seen and re.search(rb"[$#>] ", seen):
            os.write(terminal, steps.pop(0)[1])
except OSError:
    pass
sys.stdout.buffer.write(seen)
os.close(terminal)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def running(user, *flags, script=WAIT):
    job = user.submit(*flags, "--", "sh", "-c", script)
    user.until_output(job, "up")
    return job


def check_terminal(user, job):
    typist = user.popen([sys.executable, "-c", _TYPIST, f"{PROGRAMS}/gpulane", "exec", job])
    output, errors = typist.communicate(timeout=180)
    assert typist.returncode == 9, output + errors
    assert f"A2 30 90 {job}\n" in output
    assert "\x1e" not in output


def check_interrupt(user, job):
    script = "trap 'echo told; exit 1' INT; echo up; while :; do sleep 0.1; done"
    guest = user.start("exec", job, "--", "sh", "-c", script)
    assert guest.stdout.readline() == "up\n"
    guest.send_signal(signal.SIGINT)
    assert guest.communicate(timeout=180)[0] == "told\n"
    assert guest.returncode == 130
    assert user.status(job)["state"] == "running"


@pytest.mark.pool("apptainer")
def test_ctrl_c_reaches_a_command_under_apptainer_once_and_leaves_it_its_image(user):
    # The pipe gets a byte for each signal. A handler would take two quick ones for one.
    program = """if True:
        import os, select, signal, time
        heard, told = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(told)
        signal.signal(signal.SIGINT, lambda *_: None)
        print("up", flush=True)
        select.select([heard], [], [])
        time.sleep(0.5)
        import fractions  # from the image
        print(len(os.read(heard, 9)))"""
    job = running(user, "--image", user.bed.env["TEST_IMAGE"])
    for _ in range(3):
        guest = user.start("exec", job, "--", "python3", "-c", program)
        assert guest.stdout.readline() == "up\n"
        guest.send_signal(signal.SIGINT)
        assert guest.communicate(timeout=180)[0] == "1\n"


def test_loading_the_launcher_replaces_none_of_a_guest_s_functions():
    parts = Path(gpulane.__file__).with_name("launch").glob("sh/*.sh")
    defined = {path.name: set(re.findall(r"(?m)^(\w+)\(\)", path.read_text())) for path in parts}
    own = defined.pop("guest.sh") | defined.pop("ports.sh")
    assert len(own) > 10
    assert not own & set().union(*defined.values())


@pytest.mark.long
def test_a_terminal_and_ctrl_c_reach_only_the_command(user):
    job = running(user)
    check_terminal(user, job)
    check_interrupt(user, job)


@pytest.mark.long
def test_each_task_of_an_array_is_entered_as_itself(user):
    job = user.submit("--gpus", "2", "--sweep", "lr=1,2,3", "--", "sh", "-c", f"{SHOW}; {WAIT}")
    until(lambda: user.status(job)["counts"].get("running") == 2)
    said = user.gpulane("exec", job, "--", "true", code=125).stderr
    assert "several running tasks: 0, 1" in said
    assert "--task 0" in said
    seen = user.gpulane("exec", job, "--task", "1", "--", "sh", "-c", SHOW).stdout
    assert seen == "task 1 on 2,3 with 2\n"
    for flags, words in [
        (("--task", "2"), "task 2 of job 1 is pending"),
        (("--task", "3"), "task 3"),
        (("--node", "1"), "has no node 1"),
    ]:
        assert words in user.gpulane("exec", job, *flags, "--", "true", code=125).stderr


def test_the_command_ends_with_the_task_and_leaves_nothing(user):
    job = running(user, "--setup", "export A=b")
    left = user.gpulane("exec", job, "--", "sh", "-c", "setsid sleep 600 & echo $!").stdout
    assert not is_alive(int(left))
    guest = user.start("exec", job, "--", *SLEEP)
    pid = int(guest.stdout.readline())
    user.write("stop", "")
    user.gpulane("wait", job)
    assert not is_alive(pid)
    assert "has ended, and the command with it" in guest.communicate(timeout=180)[1]
    assert guest.returncode == 125
    until(lambda: not list(user.home.glob("jobs/*/running.*")), "the launcher to tidy up")


@pytest.mark.long
def test_a_closed_pipe_ends_the_command(user):
    guest = user.start(
        "exec",
        running(user),
        "--",
        "sh",
        "-c",
        "trap '' PIPE; echo $$; head -c 9000000 /dev/zero; sleep 600",
    )
    pid = int(guest.stdout.readline())
    guest.stdout.close()
    guest.wait(180)
    until(lambda: not is_alive(pid))


@pytest.mark.long
def test_no_process_list_shows_a_secret(user):
    user.env["SECRET"] = secret = f"hush-{id(user)}"
    job = running(user, "--pass-env", "SECRET")
    guest = user.start(
        "exec", job, "--", "sh", "-c", "echo $SECRET; sleep 600", env={"SECRET": None}
    )
    assert guest.stdout.readline() == f"{secret}\n"
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            assert secret.encode() not in (process / "cmdline").read_bytes()


def test_python_gives_input_and_takes_output(user, monkeypatch):
    setup = 'mkdir sub; cd sub; umask 027; unset GONE; export A="a\n\'b"; twice() { echo "$1$1"; }'
    job = running(user, "--env", "GONE=1", "--setup", f"{setup}; set -Cux")
    show = 'twice "$A${GONE-}" >&2; echo "${PWD##*/}" $(umask); cat; exit 3'
    output, errors, data = io.BytesIO(), io.BytesIO(), bytes(range(256)) * 4000 + b"\x1e1"
    with gpulane.Client(user.home) as client:
        code = client.exec(job, show, input=data, stdout=output, stderr=errors)
        assert (code, output.getvalue()) == (3, b"sub 0027\n" + data)
        assert errors.getvalue() == b"a\n'ba\n'b\n"
        assert client.exec(job, ["no-such-program"], input=b"", stderr=errors) == 127
    [kept] = user.home.glob("jobs/*/running.*.setup")
    assert kept.stat().st_mode & 0o777 == 0o600


@pytest.mark.pool("slurm")
def test_slurm_over_ssh_gives_a_terminal_and_each_node(user):
    ssh = user.bed.env["TEST_SSH"]
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", ssh)
    job = running(user, "--on", "hpc", "--nodes", "2", "--gpus", "1")
    check_terminal(user, job)
    check_interrupt(user, job)
    show = ["sh", "-c", "echo $GPULANE_NODE_RANK $(hostname) $CUDA_VISIBLE_DEVICES"]
    assert user.gpulane("exec", job, "--node", "1", "--", *show).stdout == "1 gpu2 0\n"


@pytest.mark.pool("slurm")
def test_an_sbatch_array_s_own_element_is_entered(user):
    user.write("a.sbatch", f"#!/bin/sh\n#SBATCH --array=3,7 --gres=gpu:t4:1\n{WAIT}\n")
    job = user.submit("a.sbatch")
    until(lambda: user.status(job)["counts"].get("running") == 2)
    show = ["sh", "-c", "echo $SLURM_ARRAY_TASK_ID $PWD; echo error >&2"]
    ran = user.gpulane("exec", job, "--task", "1", "--", *show)
    assert (ran.stdout, ran.stderr) == (f"7 {user.folder}\n", "error\n")


@pytest.mark.pool("htcondor")
def test_a_submit_file_s_job_is_entered_on_a_terminal(user):
    user.write("wait.sh", f"#!/bin/sh\n{WAIT}\n", 0o755)
    image = f"container_image = {user.bed.env['TEST_IMAGE']}"
    user.write("a.sub", f'executable = wait.sh\nenvironment = "GPULANE_JOB=1"\n{image}\nqueue\n')
    job = user.submit("a.sub")
    user.until_state(job, "running")
    check_terminal(user, job)
    inside = "[ ! -e /etc/debian_version ] && echo in && touch stop && sleep 600"
    done = user.gpulane("exec", job, "--", "sh", "-c", inside, code=125)
    assert done.stdout == "in\n", done.stderr
    user.gpulane("wait", job)


@pytest.mark.parametrize(
    "runtime",
    [
        pytest.param(name, marks=pytest.mark.pool(name))
        for name in ("docker", "podman", "apptainer", "htcondor")
    ],
)
def test_the_command_runs_in_the_task_s_container(user, runtime):
    show = (
        'echo "$(ls -d /bin/busybox /etc/debian_version 2>/dev/null) $PWD $A $CUDA_VISIBLE_DEVICES"'
    )
    image = user.bed.env["TEST_IMAGE"]
    setup = "mkdir once; export A=$A$$"
    job = running(
        user, "--image", image, "--env", "A=b", "--setup", setup, script=f"{show}; {WAIT}"
    )
    seen = user.gpulane("exec", job, "--", "sh", "-c", show).stdout
    assert seen.startswith("/bin/busybox /")
    assert user.gpulane("logs", job).stdout == f"{seen}up\n"
    if runtime != "htcondor":  # whose submit file's test has a terminal
        check_terminal(user, job)
        check_interrupt(user, job)


@pytest.mark.pool("htcondor")
def test_a_site_that_has_turned_its_way_in_off_is_named(user):
    with user.bed.pool.configured("ENABLE_SSH_TO_JOB = false\n"):
        said = user.gpulane("submit", "--port", "8888", "--", "true", code=2).stderr
        assert "can't honour 'ports': the site has ENABLE_SSH_TO_JOB off" in said
        said = user.gpulane("exec", running(user), "--", "true", code=125).stderr
        assert "gave no way into job 1" in said
        assert "ENABLE_SSH_TO_JOB" in said
