"""`forward` and `--port`: the relay itself, then through real ways in."""

import os
import random
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import gpulane
from gpulane.client.forwarding import read_ports
from gpulane.launch.shell import part
from gpulane.transport import relay
from gpulane.transport.line import write_all
from testbed.install import cached, call, micromamba
from tests.harness import until
from tests.reach.serving import SERVER, address, ask, end

CELL = Path(__file__).with_name("run_cell.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def near(request):
    """The near end of a relay, whose far end is a process."""
    pipe, python = subprocess.PIPE, sys.executable
    if request.node.get_closest_marker("testbed"):
        python = micromamba("python-3.6", "python=3.6") / "bin/python"
    with subprocess.Popen([python, "-IS", relay.__file__], stdin=pipe, stdout=pipe) as far:
        end = relay.Relay(far.stdout.read, partial(write_all, far.stdin.fileno()))
        reader = threading.Thread(target=end.run)
        reader.start()
        end.far = far
        yield end
        end.stop(far.stdin.close)
        reader.join()


def connected(near, server):
    """The two ends of a connection through the relay."""
    with socket.create_server(("127.0.0.1", 0)) as here:
        client = socket.create_connection(here.getsockname())
        arguments = here.accept()[0], server.getsockname()[1]
    threading.Thread(target=near.carry, args=arguments, daemon=True).start()
    return client, server.accept()[0]


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def send_and_end(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


@pytest.mark.long
def test_a_stalled_connection_holds_up_no_other_and_loses_nothing(near, server):
    data = random.Random(1).randbytes(30_000_000)
    slow, slow_far = connected(near, server)
    quick, quick_far = connected(near, server)
    with slow, slow_far, quick, quick_far, ThreadPoolExecutor() as threads:
        threads.submit(send_and_end, slow_far, data)
        for sender, receiver in (quick_far, quick), (quick, quick_far):
            threads.submit(send_and_end, sender, data)
            assert receiver.makefile("rb").read() == data
        assert slow.makefile("rb").read() == data


@pytest.mark.testbed
def test_the_far_end_runs_on_python_3_6(near, server):
    client, far = connected(near, server)
    with client, far:
        send_and_end(client, b"question")
        assert far.makefile("rb").read() == b"question"
        send_and_end(far, b"answer")
        assert client.makefile("rb").read() == b"answer"


def test_a_server_is_waited_for_and_a_port_without_one_is_named(monkeypatch):
    monkeypatch.setattr(relay, "_SERVER_PATIENCE_S", 0)
    (here, there), refused, port = socket.socketpair(), [], free_port()
    near = relay.Relay(here.makefile("rb").read, here.sendall, refused.append)
    far = relay.Relay(there.makefile("rb").read, there.sendall)
    with here, there, ThreadPoolExecutor() as threads:
        threads.submit(near.run), threads.submit(far.run, may_connect=True)
        client, served = socket.socketpair()
        with client:
            near.carry(served, port)
        assert refused == [port]

        monkeypatch.setattr(relay, "_SERVER_PATIENCE_S", 180)
        client, served = socket.socketpair()
        threads.submit(near.carry, served, port)
        until(lambda: far._streams)
        with client, socket.create_server(("127.0.0.1", port)) as late:
            with late.accept()[0] as connection:
                connection.sendall(b"here")
            assert client.makefile("rb").read() == b"here"
        here.shutdown(socket.SHUT_RDWR)


def test_a_cut_transfer_is_reset_and_a_client_that_left_stops_the_server(near, server):
    client, far = connected(near, server)
    client.close()
    with far, pytest.raises(ConnectionError):
        while True:
            far.sendall(bytes(65536))
    client, far = connected(near, server)
    near.far.kill()
    with client, far, pytest.raises(ConnectionResetError):
        client.recv(1)


def test_the_near_end_opens_no_connection_for_the_task(server):
    server.setblocking(False)
    frames = [relay._HEAD.pack(relay.OPEN, 1, 2), relay._PORT.pack(server.getsockname()[1]), b""]
    end = relay.Relay(lambda size: frames.pop(0), pytest.fail)
    end.run()
    assert not end._streams
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.parametrize("text", ["", "http", "0", "65536", "1:2:3", "-1", "70000:80", "\uff18"])
def test_what_is_no_port_is_refused(text):
    with pytest.raises(gpulane.BadInput, match="is not a port"):
        read_ports([text])


@pytest.mark.parametrize("tool", ["perl", "busybox", "bash"])
def test_one_connection_is_carried_by_what_is_at_hand(tool, server, tmp_path):
    for name in tool, "cat", "grep":
        (tmp_path / name).symlink_to(shutil.which(name) or pytest.skip(f"{name} is not installed"))
    script = f"{part('ports.sh')}carry_one {server.getsockname()[1]}"
    pipe, env = subprocess.PIPE, {"PATH": str(tmp_path)}
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=pipe, stdout=pipe, env=env) as carrier:
        os.write(carrier.stdin.fileno(), b"0")
        with server.accept()[0] as far:
            assert far.recv(1) == b"0"
            far.sendall(b"\0\xff\n")
        assert carrier.stdout.read(3) == b"\0\xff\n"


@pytest.mark.long
def test_forwarding_follows_the_task_into_its_next_attempt(user):
    user.write("server.py", SERVER)
    port = free_port()
    job = user.submit("--retries", "1", "--", sys.executable, "server.py", str(port))
    with gpulane.Client(user.home, on_notice=(notices := []).append) as client:
        with (
            socket.create_server(("127.0.0.1", 0)) as busy,
            pytest.raises(gpulane.BadInput) as error,
        ):
            client.forward(job, f"{busy.getsockname()[1]}:{port}")
        assert "is in use" in str(error.value)
        with client.forward(job, f"0:{port}") as forwarding:
            here = forwarding.ports()[port]
            assert ask(user, here) == "1"
            end(user, here, code=1)
            user.until_output(job, "serving 2")
            until(lambda: "(attempt 2)" in notices[-1])
            assert ask(user, here) == "2"
            end(user, here)
            forwarding.wait()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", here))


def test_run_leaves_a_task_on_this_machine_its_own_port(user):
    user.write("server.py", SERVER)
    port = free_port()
    late = f"until [ -e go ]; do sleep 0.05; done; exec {sys.executable} server.py {port}"
    run = user.start("run", "--port", str(port), "--", "sh", "-c", late)
    assert address(run) == port
    user.write("go", "")
    assert run.stdout.readline() == "serving 1\n"
    end(user, port, code=4)
    assert run.wait(180) == 4


@pytest.mark.pool("docker")
def test_a_container_s_own_network_is_reached_with_or_without_python(user):
    user.write("server.py", SERVER)
    image = user.bed.env["TEST_IMAGE"]
    run = user.start("run", "--image", image, "--port", "80", "--", "python3", "server.py", "80")
    here = address(run)
    assert here != 80  # which only root may have
    assert run.stdout.readline() == "serving 1\n"
    assert ask(user, here, count=5) == "1"
    end(user, here)
    assert run.wait(180) == 0

    mask = ["--mount=/dev/null:/usr/bin/python3"]
    web = "echo hello >page; httpd -f -p 127.0.0.1:8000"
    job = user.submit("--image", image, *mask, "--", "sh", "-c", web)
    here = address(user.start("forward", job, "8000"))
    fetching = ["busybox", "wget", "-qO-", f"http://127.0.0.1:{here}/page"]
    until(lambda: user.popen(fetching).communicate()[0] == "hello\n")


def _install_jupyter(folder):
    call([sys.executable, "-m", "venv", folder])
    call([folder / "bin/pip", "install", "--quiet", "--no-compile", "jupyterlab==4.*"])


@pytest.mark.pool("slurm")
def test_a_notebook_s_cell_runs_on_the_task_s_gpus(user):
    programs = cached("jupyterlab-4", _install_jupyter) / "bin"
    ssh = user.bed.env["TEST_SSH"]
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", ssh)
    lab = [f"{programs}/jupyter-lab", "--no-browser", "--IdentityProvider.token=key"]
    run = user.start("run", "--on", "hpc", "--gpus", "A100:2", "--port", "8888", "--", *lab)
    here = address(run)
    listening = user.bed.run(["ss", "-Hltn", f"sport = :{here}"]).stdout.split()
    assert listening[3::5] == [f"127.0.0.1:{here}"]
    cell = "import os; print(os.environ['GPULANE_GPU_UUIDS'], end='')"
    notebook = user.popen([programs / "python", CELL, str(here), "key", cell])
    printed, errors = notebook.communicate(timeout=180)
    assert printed.split(",") == user.status("last")["tasks"][0]["gpus"], errors
    run.communicate(timeout=180)
    assert run.returncode == 0
