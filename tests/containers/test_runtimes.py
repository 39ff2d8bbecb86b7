import json

import pytest

from tests.harness import until

pytestmark = pytest.mark.parametrize(
    "runtime",
    [
        pytest.param(name, marks=pytest.mark.pool(name))
        for name in ("docker", "podman", "apptainer")
    ],
)
# The cards that CUDA itself offers, by UUID.
CUDA_SEES = """
import ctypes, uuid
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    raise SystemExit
count, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
if not cuda.cuInit(0):
    cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    cuda.cuDeviceGetUuid(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
MEET = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["PET_NODE_RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(9).decode())
    raise SystemExit(3)
while (peer := socket.socket()).connect_ex(address):
    time.sleep(0.05)
peer.send(b"rank " + os.environ["PET_NODE_RANK"].encode())
time.sleep(600)
"""
SAVES = """
import signal, sys, time
def save(number, _):
    print("saving")
    time.sleep(0.5)
    import decimal  # from the image, which must still be there
    print("saved")
    sys.exit(0)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, save)
open("ready", "w").close()
time.sleep(600)
"""
# The clock's first sleep lasts until the program is ready.
SLEEP = """#!/bin/sh
[ "$1" = 77 ] || exec /bin/sleep "$@"
until rm "$READY"; do /bin/sleep 0.1; done
"""


@pytest.fixture
def image(user, runtime):
    return ["--image", user.bed.env["TEST_IMAGE"]]


def processes(user):
    return user.bed.admin("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_container_gets_exactly_the_task_s_gpus(user, image, count):
    user.until_state(user.submit("--", "sleep", "600"), "running")
    seen = user.gpulane("run", *image, "--gpus", count, "--", "python3", "-c", CUDA_SEES).stdout
    everything = [gpu["uuid"] for gpu in user.json("gpus")["hosts"][0]["gpus"]]
    assert seen.split() == user.status("last")["tasks"][0]["gpus"] == everything[1 : 1 + count]


def test_files_belong_to_the_user_and_the_exit_code_passes(user, image):
    user.gpulane("run", *image, "--sweep", "a-b=6", "-c", "echo made >file; exit {{a-b}}", code=6)
    assert user.popen(["stat", "-c", "%U", "file"]).communicate()[0] == f"{user.bed.user}\n"


def test_only_the_job_s_variables_go_in_and_as_text(user, image):
    text = "a,B=c\n$(id) `id` 'q' \"q\" \\"
    flags = ["--env", f"TEXT={text}", "--env", "PATH=/usr/bin:/bin:/odd", "--pass-env", "KEY"]
    flags += ["--sweep", "a.b='$(id), \"'", "--env", "RUN={{a.b}}{{task}}"]
    script = "import json, os, sys; print(json.dumps([sys.argv[1], dict(os.environ)]))"
    env = {"KEY": "secret", "OTHER": "host"}
    done = user.gpulane("run", *image, *flags, "--", "python3", "-c", script, text, env=env)
    argument, inside = json.loads(done.stdout)
    assert argument == inside["TEXT"] == text
    assert (inside["KEY"], inside.get("OTHER"), inside["GPULANE_TASK"]) == ("secret", None, "0")
    assert inside["PATH"].endswith(":/odd")
    assert (inside["a_b"], inside["RUN"]) == ('$(id), "', '$(id), "0')


def test_mounts_inputs_and_outputs(user, image):
    user.write('big, "data"/set.txt', "rows")
    user.write("note.txt", "input")
    user.write("set/a", "shared")
    first = user.submit("--output", "made", "-c", "printf before >made")
    flags = ["--mount", 'big, "data":/data:ro', "--input", "note.txt", "--output", "result"]
    flags += ["--data", "set", "--data", "made", "--after", first]
    script = "cat /data/set.txt note.txt set/a made >result; ! touch /data/new && ! touch set/new"
    user.gpulane("run", *image, *flags, "-c", script)
    assert user.read("result") == "rowsinputsharedbefore"


@pytest.mark.parametrize("how", ["cancel", "time limit"])
def test_the_container_ends_with_its_task_and_values_stay_out_of_listings(user, image, how):
    limit = ["--time", "8s"] if how == "time limit" else []
    script = "trap '' TERM; echo up; sleep 654321"
    job = user.submit(*image, *limit, "--env", "DOCKER_PASSWORD=hush-hush", "-c", script)
    if how == "cancel":
        user.until_output(job, "up")
        assert "sleep 654321" in processes(user) and "hush-hush" not in processes(user)
        user.gpulane("cancel", job)
    user.gpulane("wait", job, code=124 if limit else 130)
    until(lambda: "sleep 654321" not in processes(user), "the container to end")


def test_the_warning_reaches_a_program_under_a_shell_once_and_lets_it_finish(user, image):
    user.write("train.py", SAVES)
    user.write("bin/sleep", SLEEP)
    home = user.popen(["sh", "-c", "chmod +x bin/sleep; pwd"]).communicate()[0].strip()
    env = {"PATH": f"{home}/bin:{user.bed.env['PATH']}", "READY": f"{home}/ready"}
    for name, rest in (("TERM", ""), ("USR1", "next\n")):
        flags = ["--time", "177s", "--grace", "100s", "--signal", name]
        script = "python3 train.py | tee log; echo next"
        done = user.gpulane("run", *image, *flags, "-c", script, env=env, code=124)
        assert done.stdout == f"saving\nsaved\n{rest}"


def test_simulated_nodes_meet_from_containers_that_end_with_the_task(user, image):
    user.write("meet.py", MEET)
    nodes = ["--simulate", "T4:1", "--nodes", 2]
    done = user.gpulane("run", *image, *nodes, "--", "python3", "meet.py", code=3)
    assert done.stdout == "rank 1\n"
    until(lambda: "meet.py" not in processes(user), "the other node's container to end")


def test_a_registry_image_is_pulled(user, runtime):
    assert (
        user.gpulane(
            "run", "--image", user.bed.env["TEST_REGISTRY_IMAGE"], "--", "echo", "hi"
        ).stdout
        == "hi\n"
    )


def test_a_missing_runtime_is_refused(user, runtime):
    other = "podman" if runtime == "docker" else "docker"
    assert other in user.gpulane("submit", "--image", "x", "--runtime", other, code=2).stderr


def test_a_shell_in_a_container(user, image):
    done = user.shell(
        'test -e /etc/debian_version || echo "in=$GPULANE_GPU_UUIDS"; exit 3\n', *image
    )
    assert "in=GPU-" in done.stdout and done.returncode == 3


def test_with_no_command_the_image_s_own_runs(user, runtime):
    base = user.bed.env["TEST_IMAGE"]
    if runtime == "apptainer":
        user.write("own.def", f"Bootstrap: localimage\nFrom: {base}\n%runscript\necho own\n")
        name = user.gpulane("image", "build", "own.def").stdout.strip()
    else:
        user.write("Dockerfile", f'FROM {base}\nENTRYPOINT ["echo", "own"]\nCMD []\n')
        name = "localhost/own:1"
        builder = user.popen([runtime, "build", "--network", "none", "-t", name, "."])
        assert builder.communicate() and builder.returncode == 0
    assert user.gpulane("run", "--image", name).stdout == "own\n"
    assert user.gpulane("run", "--image", name, "--", "echo", "mine").stdout == "mine\n"
