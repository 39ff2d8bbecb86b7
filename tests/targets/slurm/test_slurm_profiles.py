"""gpulane on each kind of Slurm site that the testbed offers, first with no setting at all."""

import re

import pytest

from tests.harness import until
from tests.targets.batch.pools import native, wait_for_file
from tests.targets.main_job import run_main_job

SHOW = 'echo "$SLURMD_NODENAME ${CUDA_VISIBLE_DEVICES-unset}"'


def site(name):
    return pytest.mark.pool("slurm", site=name)


def added(user, *flags):
    """What `targets add` says of the site. It must have queued nothing."""
    until(lambda: not native(user, "squeue", "-h"), "earlier jobs to leave")
    said = user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--replace", *flags).stderr
    assert not native(user, "squeue", "-h", "-t", "pending,running")
    user.env["GPULANE_TARGET"] = "hpc"
    return said


def run_script(user, directives, body=SHOW):
    user.write("job.sbatch", f"#!/bin/sh\n#SBATCH {directives}\n{body}\n")
    done = user.gpulane("run", "job.sbatch")
    assert "warning" not in done.stderr
    return done.stdout


@site("typed-gpus")
def test_a_site_that_demands_a_type_gets_one(user):
    assert "--gres=gpu:t4:1" in user.gpulane("submit", "--dry-run", "--", "true").stdout
    run_main_job(user)
    run_main_job(user, "--gpus", "A100:1")
    assert run_script(user, "-p a100 --gres=gpu:a100:2") == "gpu2 0,1\n"
    assert "wants a GPU type" in added(user)


@site("own-card-names")
def test_a_site_s_own_word_for_a_card_never_fails_on_the_node(user):
    run_main_job(user, "--gpus", "a100l:1")
    for word, host in {"tesla": "gpu1", "nvlink": "gpu2", "T4": "gpu1"}.items():
        assert user.gpulane("run", "--gpus", f"{word}:2", "-c", SHOW).stdout == f"{host} 0,1\n"
    assert run_script(user, "--gres=gpu:a100l:2") == "gpu2 0,1\n"


@site("no-gres-option")
def test_a_site_that_refuses_gres_is_asked_with_gpus(user):
    run_main_job(user)
    assert run_script(user, "--gpus=t4:2") == "gpu1 0,1\n"
    assert "--replace --gpu-option gpus" in added(user)
    assert "takes a trial job" in added(user, "--gpu-option", "gpus")
    assert user.gpulane("run", "--nodes", "2", "-c", SHOW).stdout.count(" 0\n") == 2


@site("no-gres")
def test_without_gres_a_task_takes_its_own_cards(user):
    run_main_job(user, env={"CUDA_VISIBLE_DEVICES": "7"})
    assert run_script(user, "-N 1 -w gpu2") == "gpu2 unset\n"
    assert "--cards" in added(user)
    added(user, "--cards", "gpu1=T4, gpu2=A100-40GB")
    assert user.gpulane("run", "--gpus", "A100:2", "-c", SHOW).stdout == "gpu2 0,1\n"


@site("private")
def test_a_site_that_hides_its_nodes_judges_for_itself(user):
    run_main_job(user)
    assert user.gpulane("run", "--gpus", "A100:2", "-c", SHOW).stdout == "gpu2 0,1\n"
    assert "Slurm refused" in user.gpulane("submit", "--gpus", "H100", "--", "true", code=2).stderr
    assert "doesn't show" in user.gpulane("gpus", code=2).stderr
    assert "hides its nodes" in added(user)
    held = user.submit("--native=slurm=--hold", "--", "true")
    assert "No host" not in user.gpulane("why", held).stdout


@site("two-clusters")
def test_a_job_is_followed_on_its_own_cluster_though_ids_collide(user):
    first = user.submit("--gpus", "0", "-c", f"echo up; {wait_for_file(user, 'go')}")
    user.write("job.sbatch", "#!/bin/sh\n#SBATCH -M second --gres=gpu:1\necho up; sleep 600\n")
    second = user.submit("job.sbatch")
    user.write("any.sbatch", "#!/bin/sh\n#SBATCH -M testbed,second -G a100:1\necho up; sleep 600\n")
    either = user.submit("any.sbatch")
    for job in (first, second, either):
        user.until_output(job, "up")
    assert user.status(first)["native_id"] == user.status(second)["native_id"]
    assert "another cluster" in user.gpulane("submit", "--after", second, "--", ":", code=2).stderr
    user.gpulane("cancel", second, either)
    until(lambda: not re.search(r"gpu2", native(user, "squeue", "-h", "-M", "second")))
    user.write("go", "")
    user.gpulane("wait", first)
    assert "second" in added(user)
    added(user, "--cluster", "second")
    run_main_job(user, "--gpus", "A100:1")
    assert [host["host"] for host in user.json("gpus")["hosts"]] == ["gpu2"]


@site("shared-gpus")
def test_shards_and_mps_are_asked_for_and_their_card_is_not_hidden(user):
    run_main_job(user)
    assert run_script(user, "--gres=shard:2") == "gpu2 0\n"
    assert run_script(user, "--gres=mps:50", "echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") == "50\n"
    assert "--share-gpus yes" in added(user)
    added(user, "--share-gpus", "yes")
    together = ": >here.$GPULANE_TASK; until [ $(ls here.* | wc -l) = 3 ]; do sleep 0.1; done"
    flags = ["--share", "--gpu-memory", "8GB", "--array", "3"]
    assert user.gpulane("run", *flags, "-c", f"{together}; {SHOW}").stdout == "gpu2 0\n" * 3


@site("pyxis")
def test_a_script_s_own_container_image_runs_it_with_the_launcher_inside(user):
    mounts = f"--container-mounts={user.bed.scratch}:/data --container-workdir=/data"
    directives = f"--container-image={user.bed.env['TEST_IMAGE']} {mounts} --gres=gpu:a100:2"
    assert (
        run_script(user, directives, f"{SHOW}; pwd; [ ! -e /usr/bin/sbatch ]")
        == "gpu2 0,1\n/data\n"
    )
    assert user.status("last")["tasks"][0]["gpus"]
