"""`--image` where the runtime is a module or enroot, and where one device serves all cards."""

import json

import pytest

from testbed import driver, modules
from tests.containers.test_runtimes import CUDA_SEES, processes
from tests.harness import UNTIL_TOLD, until

pool = pytest.mark.pool
pyxis = pool("slurm", site="pyxis")
TEXT = "a,B=c\n$(id) `id` 'q' \"q\" \\ *\n"
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1], os.getcwd(), dict(os.environ)]))"


def on(*pools):
    marks = [pytest.param(name, marks=pool(name, site=site)) for name, site in pools]
    return pytest.mark.parametrize("name", marks, ids=["-".join(pair) for pair in pools])


@pytest.fixture
def image(user):
    return ["--image", user.bed.env["TEST_IMAGE"]]


def output(user, job, code=0, task=0):
    user.gpulane("wait", job, code=code)
    return user.gpulane("logs", job, "--task", task).stdout


@on(
    ("slurm", "apptainer-module"),
    ("gridengine", "apptainer-module"),
    ("slurm", "pyxis"),
    ("docker", "one-gpu-device"),
    ("podman", "one-gpu-device"),
)
def test_containers_side_by_side_get_their_own_cards_and_only_the_job_s_variables(
    user, image, name
):
    user.write("sees.py", CUDA_SEES)
    meet = 'touch "at.$GPULANE_TASK"; until [ -e at.0 ] && [ -e at.1 ]; do sleep 0.1; done'
    pair = user.submit(*image, "--gpus", "T4:1", "--array", 2, "-c", f"{meet}; python3 sees.py")
    none = user.submit(*image, "--gpus", 0, "--", "python3", "sees.py")
    flags = ["--gpus", 0, "--env", f"TEXT={TEXT}"]
    shown = user.submit(*image, *flags, "--", "python3", "-c", SHOW, TEXT, env={"OTHER": "host"})

    seen = [output(user, pair, task=task).split() for task in (0, 1)]
    assert seen == [task["gpus"] for task in user.status(pair)["tasks"]]
    assert len(seen[0]) == 1 and seen[0] != seen[1]
    assert output(user, none) == ""
    argument, folder, inside = json.loads(output(user, shown))
    assert (argument, inside["TEXT"], folder) == (TEXT, TEXT, str(user.folder))
    assert not {"OTHER", "LOADEDMODULES", "MODULEPATH", "APPTAINER_MODULE_ROOT"} & {*inside}
    assert "/opt/apps" not in inside["PATH"]
    assert user.gpulane("logs", shown).stderr == ""


@on(("docker", "one-gpu-device"), ("podman", "one-gpu-device"))
def test_doctor_says_that_containers_get_every_card(user, image, name):
    checks = {check["id"]: check for check in user.json("doctor", *image)["checks"]}
    assert checks[name]["status"] == checks[f"{name}.compute"]["status"] == "pass"
    assert "every card" in checks[name]["message"]


@on(("slurm", "apptainer-module"), ("slurm", "pyxis"))
def test_an_sbatch_file_in_an_image_sees_the_gpus_that_slurm_left_it(user, image, name):
    user.write("sees.py", CUDA_SEES)
    requests = {"--gres=gpu:a100:1": 1, "--exclusive --nodelist=gpu1": 2}
    jobs = []
    for request in requests:
        user.write("job.sbatch", f"#!/bin/sh\n#SBATCH {request}\npython3 sees.py\n")
        jobs.append(user.submit("job.sbatch", *image, env={"BASH_FUNC_module%%": "() { :; }"}))
    assert output(user, jobs[0]).split() == driver.uuids("gpu2", 1)
    assert output(user, jobs[1]).split() == driver.uuids("gpu1", 2)
    assert user.gpulane("logs", jobs[0]).stderr == ""


LOADS = f'prepend_path("PATH", "{modules.PROGRAMS}")\nsetenv("APPTAINERENV_FROM", "%s")\n'
OLD = 'prepend_path("PATH", "/opt/old")\n'
MODULE_TREES = {
    "a site's prefix": ({"tacc-apptainer/1.1.8": LOADS % "it", "apptainer-docs/1": ""}, "it"),
    "a category": ({"tools/SingularityCE/4.1": LOADS % "it", "singularity-hpc/1": ""}, "it"),
    "an old default": (
        {"singularity/9": OLD, "singularity/3.11": LOADS % "it's $(id)"},
        "it's $(id)",
    ),
    "a hierarchy": (
        {
            "GCCcore/13": f'prepend_path("MODULEPATH", "{modules.FOLDER}/../gcc")',
            "../gcc/Apptainer/1.2": LOADS % "it",
        },
        "it",
    ),
    "only an old one": ({"singularity/3.7": OLD}, "the module singularity/3.7 on gpu1 is too old"),
    "a broken one": ({"apptainer/1": 'LmodError("no")'}, "no container runtime"),
}


@pool("slurm", site="apptainer-module")
@pytest.mark.parametrize("tree", MODULE_TREES)
def test_the_module_is_found_whatever_it_is_called(user, image, tree):
    bed, (files, expected) = user.bed, MODULE_TREES[tree]
    bed.write("/opt/old/singularity", "#!/bin/sh\necho --cleanenv\n", 0o755)
    bed.admin(f"mv {modules.FOLDER} /opt/modules; mkdir {modules.FOLDER}")
    try:
        for name, text in files.items():
            bed.write(modules.FOLDER / f"{name}.lua", text)
        flags = ["--host", "gpu1"]
        done = user.gpulane("run", *image, *flags, "-c", 'echo "$FROM"', code=None)
    finally:
        bed.admin(f"cd {modules.FOLDER.parent}; rm -rf modules gcc; mv /opt/modules .")
    is_found = LOADS.split("%")[0] in "".join(files.values())
    assert done.stdout == f"{expected}\n" if is_found else expected in done.stderr
    assert done.returncode == (0 if is_found else 125)


def containers(user):
    return [user.bed.run(["enroot", "list"], host=host).stdout for host in ("gpu1", "gpu2")]


@pyxis
def test_enroot_pulls_once_mounts_and_leaves_nothing(user):
    user.write('big, "data": $x/set.txt', "rows")
    user.write("note.txt", "input")
    user.write("set/a", "shared")
    (user.folder / "plain").symlink_to('big, "data": $x')
    flags = ["--mount", "plain:/my, $data:ro", "--input", "note.txt", "--input", "sees.py"]
    flags += ["--data", "set", "--output", "result", "--retries", 1]
    user.write("sees.py", CUDA_SEES)
    script = """
        [ -e /unpacked-before ] || { touch /unpacked-before; exit 1; }
        cat '/my, $data/set.txt' note.txt set/a >result
        touch '/my, $data/new' || touch set/new || { python3 sees.py; exit 6; }
    """
    name = user.bed.env["TEST_REGISTRY_IMAGE"].removeprefix("docker://").replace("/", "#")
    done = user.gpulane("run", "--image", name, *flags, "-c", script, code=6)
    assert done.stdout.split() == user.status("last")["tasks"][0]["gpus"] != []
    assert user.read("result") == "rowsinputshared"
    until(lambda: containers(user) == ["", ""], "the container to be removed")


@pyxis
def test_under_enroot_a_task_hears_of_its_end(user, image):
    script = f"trap 'echo saving; sleep 1; echo saved; exit 9' TERM; echo up; {UNTIL_TOLD}"
    script = script.replace("600", "654321")  # which no other test's process has
    cancelled = user.submit(*image, "--env", "KEY=hush-hush", "-c", script)
    # The time before the warning must do for unpacking the image on a busy node.
    late = user.submit(*image, "--time", "52s", "--grace", "22s", "-c", script)
    user.until_output(cancelled, "up")
    assert "hush-hush" not in processes(user)
    user.gpulane("cancel", cancelled)
    user.until_output(cancelled, "saved")
    assert output(user, late, code=124).endswith("saved\n")
    until(lambda: "sleep 654321" not in processes(user), "the containers to end")


@pyxis
def test_what_enroot_can_t_run_is_named_and_a_killed_launcher_s_container_goes(user, image):
    def failure(*flags):
        job = user.submit("--host", "gpu1", *flags, "--", "true")
        user.gpulane("wait", job, code=125)
        return user.status(job)["tasks"][0]["reason"]

    # The name of a launcher whose process id is above any that Linux gives.
    name = "gpulane-gpu1-$(readlink /proc/self/ns/pid | tr -cd 0-9)-4194305"
    user.bed.run(["sh", "-c", f'enroot create --name "{name}" "$TEST_IMAGE"'], host="gpu1")
    assert containers(user)[0].startswith("gpulane-gpu1-")
    user.write("other.sif", "#!/usr/bin/env run-singularity\n")
    assert "has only enroot" in failure("--image", "other.sif")
    assert "couldn't import docker://127.0.0.1:5000/no:1" in failure(
        "--image", "127.0.0.1:5000/no:1"
    )
    until(lambda: containers(user) == ["", ""], "the containers to be removed")


@pyxis
def test_under_enroot_a_shell_and_a_job_on_two_nodes_work(user, image):
    done = user.shell(
        'test -e /etc/debian_version || echo "in=$GPULANE_GPU_UUIDS"; exit 3\n', *image
    )
    assert "in=GPU-" in done.stdout and done.returncode == 3
    user.write("sees.py", CUDA_SEES)
    done = user.gpulane("run", *image, "--nodes", 2, "--", "python3", "sees.py")
    seen = sorted(driver.uuids(host, 1)[0] for host in ("gpu1", "gpu2"))
    assert sorted(done.stdout.splitlines()) == seen
    until(lambda: containers(user) == ["", ""], "the containers to be removed")
