"""A remote target behind a real sshd."""

import os
import sys
from contextlib import contextmanager

import pytest

from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("slurm")

# Ends the shared connection once, in the middle of a transfer.
DROPPING_CLIENT = """
import os, subprocess, sys, gpulane
dropped = set()
def on_transfer(label, done, total):
    if label not in dropped and done > total / 4:
        dropped.add(label)
        socket = f"ControlPath=/tmp/gpulane-ssh-{os.getuid()}/%C"
        subprocess.run(["ssh", "-o", socket, "-O", "exit", sys.argv[1]], check=True)
client = gpulane.Client(on_transfer=on_transfer)
print(client.run(command="cp data copy", inputs=["data"], outputs=["copy"]).state, len(dropped))
"""
MEASURING_CLIENT = """
import gpulane
sent = [0]
client = gpulane.Client(on_transfer=lambda label, done, total: sent.append(done))
print(client.run(command="sh check.sh", inputs=["data"]).state, sent[-1])
"""
KILLED_CLIENT = """
import os, gpulane
def on_transfer(label, done, total):
    if label == "Sending data":
        os.kill(os.getpid(), 9)
gpulane.Client(on_transfer=on_transfer).submit(command="true", inputs=["notes"], data=["set"])
"""
GREETING = "echo Welcome; printf 'no newline'\n"
PLAIN = GREETING + "export SHELL=/bin/sh\n"  # on a first terminal, zsh and fish set themselves up
START_UP = {
    "bash": (".bashrc", GREETING + "trap 'echo Bye' EXIT; [[ $- == *i* ]] || return\n"),
    "zsh": (".zshenv", PLAIN + "zshexit() { echo Bye; }; [ -f ~/none ] && . ~/none\n"),
    "fish": (".config/fish/config.fish", PLAIN + "function b -e fish_exit; echo Bye; end\n"),
    # sh alone is on its PATH, so that /etc/profile must supply the rest.
    "tcsh": (
        ".cshrc",
        GREETING + "mkdir -p ~/bin; ln -sf /bin/sh /bin/bash ~/bin\n"
        "if ($?SSH_CLIENT) set path = (~/bin)\n",
    ),
}


@pytest.fixture
def remote(user):
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    user.env |= {"GPULANE_TARGET": "hpc", "XDG_RUNTIME_DIR": None}
    return user


def python(user, code, *arguments):
    return native(user, sys.executable, "-c", code, *arguments).split()


def logins(bed):
    return bed.log("sshd").read_text().count("Accepted publickey")


def hang_up(user):
    script = 'for s in /tmp/gpulane-ssh-$(id -u)/*; do ssh -S "$s" -O exit "$TEST_SSH"; done; :'
    native(user, "sh", "-c", script)


@contextmanager
def login_shell(user, shell, start_up_file, text):
    edit = "sed -i '/^visitor:/s|:/bin/[a-z]*$|:/bin/{}|' /etc/passwd"
    path = user.bed.pool.remote_home / start_up_file
    user.bed.write(path, text)
    user.bed.admin(edit.format(shell))
    hang_up(user)
    try:
        yield
    finally:
        user.bed.admin(edit.format("bash"))
        user.bed.admin(["rm", path])
        hang_up(user)


def test_one_login_serves_command_after_command(remote):
    hang_up(remote)
    before = logins(remote.bed)
    remote.gpulane("gpus")
    remote.gpulane("wait", remote.submit("--", "true"))
    assert logins(remote.bed) == before + 1


@pytest.mark.parametrize("shell", START_UP)
def test_any_login_shell_and_whatever_it_prints(remote, shell):
    with login_shell(remote, shell, *START_UP[shell]):
        done = remote.gpulane("run", "--output", "a!b", "-c", "echo 'hi!'; echo x >'a!b'")
        assert (done.stdout, remote.read("a!b")) == ("hi!\n", "x\n")
        assert remote.shell("exit 7\n").returncode == 7


def test_what_a_shell_writes_beside_its_script_is_kept(remote):
    remote.write("make.sh", "echo kept >made")
    assert "what the shell wrote" in remote.shell("", "--", "sh", "make.sh").stdout
    [made] = remote.bed.pool.remote_home.glob("gpulane-out/*/made")
    assert made.read_text() == "kept\n"


def test_unchanged_inputs_stay_where_they_are(remote):
    remote.write("data", os.urandom(2 << 20))
    remote.write("check.sh", "true")
    assert int(python(remote, MEASURING_CLIENT)[1]) > 2 << 20
    remote.write("check.sh", "test $(wc -c <data) = 2097152")
    state, sent = python(remote, MEASURING_CLIENT)
    assert state == "succeeded" and int(sent) < 20_000


def test_a_connection_that_drops_in_each_transfer_loses_nothing(remote):
    data = remote.write("data", os.urandom(24 << 20)).read_bytes()
    remote.gpulane("gpus")
    before = logins(remote.bed)
    assert python(remote, DROPPING_CLIENT, remote.bed.env["TEST_SSH"]) == ["succeeded", "2"]
    assert logins(remote.bed) == before + 2
    assert (remote.folder / "copy").read_bytes() == data
    assert len(remote.json("status")) == 1


def test_clean_leaves_no_input_there_even_of_a_killed_submission(remote):
    def copies():
        search = ["grep", "-rl", "PATIENT-4711", f"{remote.bed.pool.remote_home}/.gpulane"]
        return remote.bed.run(search, root=True).stdout

    remote.write("notes", "PATIENT-4711")
    remote.write("set/x", "PATIENT-4711")
    native(remote, "sh", "-c", '! "$0" -c "$1"', sys.executable, KILLED_CLIENT)
    assert copies()
    look = "true >set/x || touch set/y || cat set/x; false"
    remote.gpulane("run", "--data", "set", "-c", look, code=1)
    remote.write("set/x", "edited")
    remote.gpulane("retry", "last")
    remote.gpulane("wait", "last", code=1)
    assert remote.gpulane("logs", "last").stdout == "PATIENT-4711" * 2
    remote.gpulane("clean")
    assert not copies()


def test_a_host_that_refuses_the_login_is_unreachable(user):
    stranger = f"nobody@{user.bed.env['TEST_SSH']}"
    user.gpulane("targets", "add", "other", "--scheduler", "slurm", "--ssh", stranger)
    errors = user.gpulane("submit", "--on", "other", "--", "true", code=3).stderr
    assert "Permission denied" in errors
    assert user.json("status") == []


def test_a_workdir_with_a_tilde_or_a_slash_is_the_cluster_s(remote):
    home = remote.bed.pool.remote_home
    native(remote, "ssh", remote.bed.env["TEST_SSH"], "mkdir -p 'my project'")
    for workdir in ("~/my project", home / "my project"):
        done = remote.gpulane("run", "--workdir", workdir, "--", "pwd")
        assert done.stdout == f"{home}/my project\n"
    assert "no folder" in remote.gpulane("submit", "--workdir", "~/no", "--", "pwd", code=2).stderr


def test_a_local_image_is_sent_and_clean_removes_the_job_there(remote):
    native(remote, "cp", remote.bed.env["TEST_IMAGE"], "own.sif")
    done = remote.gpulane("run", "--image", "own.sif", "-c", 'echo "$APPTAINER_CONTAINER"')
    sent = done.stdout.strip()
    assert sent.startswith(f"{remote.bed.pool.remote_home}/.gpulane/jobs/")
    remote.gpulane("clean")
    assert remote.bed.run(["test", "-e", os.path.dirname(sent)], root=True).returncode == 1
    assert "no.sif" in remote.gpulane("submit", "--image", "no.sif", "--", "true", code=2).stderr
