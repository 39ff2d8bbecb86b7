"""The port at which a task's ranks meet."""

import socket
import subprocess

import pytest

from gpulane.launch.shell import part

SHOW = 'echo "$MASTER_PORT $PET_MASTER_PORT"'
# Each task waits for the other, so they surely run side by side.
MEET = f"{SHOW} >>ports; until [ $(wc -l <ports) = 2 ]; do sleep 0.05; done"


def side_by_side(user, *flags):
    user.gpulane("run", "--gpus", "T4:1", "--array", "2", *flags, "-c", MEET)
    first, second = (line.split() for line in user.read("ports").splitlines())
    assert first[0] == first[1] != second[0] == second[1]


def test_tasks_side_by_side_have_their_own(user):
    side_by_side(user)


@pytest.mark.pool("slurm")
def test_so_do_a_cluster_s_tasks_but_not_its_own_files(user):
    user.write("job.sbatch", f"#!/bin/sh\n#SBATCH --mem=100M\n{SHOW}\n")
    job = user.submit("job.sbatch")
    side_by_side(user, "--memory", "100MB")
    user.gpulane("wait", job)
    assert user.gpulane("logs", job).stdout.split() == []


def test_a_port_that_the_user_chose_stays_but_not_that_of_a_submitting_task(user):
    around = {"MASTER_PORT": "8", "PET_MASTER_PORT": "8", "_gpulane_port": "8"}

    def ports(*flags):
        return user.gpulane("run", *flags, "-c", SHOW, env=around).stdout.split()

    assert ports("--env", "MASTER_PORT=7") == ports("--env", "PET_MASTER_PORT=7") == ["7", "7"]
    assert ports("--env", "MASTER_PORT=7", "--env", "PET_MASTER_PORT=9") == ["7", "9"]
    first, second = ports()
    assert first == second and int(first) >= 10000


def test_a_chosen_port_is_followed_from_task_to_task_in_one_launcher(user):
    sweep = ["--sweep", "MASTER_PORT=range(100)", "--max-parallel", "1"]
    user.gpulane("run", *sweep, "-c", f"{SHOW} >>ports")
    assert user.read("ports").splitlines() == [f"{port} {port}" for port in range(100)]


def test_a_port_that_is_in_use_is_passed_over():
    choose = '_gl_choose_port "" check; echo "$_gl_port"'
    script = f"{part('attempt.sh')}\n{choose}; read -r line; {choose}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script], **pipes) as shell:
        first = int(shell.stdout.readline())
        with socket.create_server(("127.0.0.1", first)):
            assert int(shell.communicate("\n")[0]) != first
