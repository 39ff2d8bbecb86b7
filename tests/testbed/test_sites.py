"""Each Slurm site takes and refuses what its line says, from plain sbatch and srun."""

from subprocess import PIPE

import pytest

from testbed import driver, ssh
from tests.harness import until

STRICT = "-A lab -t 1"
# Options, and either the node that runs the job or words of the refusal.
REQUESTS = {
    "typed-gpus": {
        "--gres=gpu": "name a type",
        "--gres=gpu:1": "name a type",
        "--gpus=1": "name a type",
        "-n1 --gpus-per-task=1": "name a type",
        "--gres=gpu:t4:1": "nodes gpu1",
        "-p a100 --gpus=a100:1": "nodes gpu2",
    },
    "own-card-names": {"--gres=gpu:a100l:1 -C 40gb": "nodes gpu2", "-G tesla:1": "nodes gpu1"},
    "no-gres-option": {"--gres=gpu:1": "not accept --gres", "--gpus=a100:1": "nodes gpu2"},
    "no-gres": {
        "--gres=none": "not accept --gres",
        "--export=ALL": "not accept --export",
        "--gpus=1": "Invalid generic resource",
        "-w gpu2": "8 processors on nodes gpu2",
    },
    "two-clusters": {"-G a100:1": "not available", "-M second -G a100:1": "nodes gpu2"},
    "shared-gpus": {"--gres=shard:2": "nodes gpu2", "--gres=mps:50": "nodes gpu1"},
    "strict": {
        "-t 1": "name your account",
        "-A lab": "give a time limit",
        "-A other -t 1": "Invalid account",
        f"{STRICT} -G 1": "name a type",
        f"{STRICT} -G t4:1": "nodes gpu1",
    },
}


def at(site):
    return pytest.mark.pool("slurm", site=site)


@pytest.mark.parametrize("site", [pytest.param(site, marks=at(site)) for site in REQUESTS])
def test_a_site_judges_requests_by_its_rules(bed, site):
    for options, expected in REQUESTS[site].items():
        done = bed.run(["sbatch", "--test-only", *options.split(), "--wrap", "true"])
        assert expected in done.stderr and (done.returncode == 0) == ("nodes" in expected), options


@at("private")
def test_a_private_site_hides_its_nodes_and_runs_jobs(bed):
    assert "permission denied" in bed.run(["sinfo"]).stderr
    assert bed.run(["srun", "-G", "a100:1", "hostname"]).stdout == "gpu2\n"


@at("strict")
def test_a_confined_job_sees_only_its_card_numbered_from_0(bed):
    srun = ["srun", *STRICT.split()]
    show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $(nvidia-smi -L); exec cat"]
    first, second = driver.uuids("gpu1", 2)
    until(lambda: not bed.run(["squeue", "--noheader"]).stdout, "earlier jobs to leave")
    with bed.popen([*srun, "-G", "t4:1", *show], stdin=PIPE) as holder:
        assert holder.stdout.readline() == f"0 GPU 0: Tesla T4 (UUID: {first})\n"
        assert (
            bed.run([*srun, "-G", "t4:1", *show]).stdout == f"0 GPU 0: Tesla T4 (UUID: {second})\n"
        )
    assert bed.run([*srun, *show]).stdout == "No devices were found\n"


@at("strict")
def test_a_guarded_login_needs_a_fresh_code(bed):
    def login(token):
        env = {"SSH_ASKPASS": token, "SSH_ASKPASS_REQUIRE": "force"}
        once = "-oNumberOfPasswordPrompts=1"
        return bed.run(["ssh", once, bed.env["TEST_SSH"], "echo $shell"], env=env)

    used = bed.scratch / "used-code"
    used.write_text(f"#!/bin/sh\necho {bed.run([bed.env['TEST_ONE_TIME_CODE']]).stdout}")
    used.chmod(0o755)
    done = login(str(used))
    assert done.stdout.endswith("50 GB.\n/bin/tcsh\n") and ssh.BANNER in done.stderr
    assert login(str(used)).returncode == 255


@at("pyxis")
def test_pyxis_s_stand_in_gives_a_batch_script_only_what_it_mounts(bed):
    script = f"""#!/bin/sh
#SBATCH --container-image={bed.env["TEST_IMAGE"]} --container-mounts={bed.scratch}:/mnt:ro
#SBATCH --container-workdir=/mnt --output={bed.scratch}/out
echo $PWD $PATH $MINE; [ -e "$SLURM_SUBMIT_DIR" ] || touch new 2>/dev/null || exit 4
"""
    assert bed.run(["sbatch", "--wait"], env={"MINE": "kept"}, input=script).returncode == 4
    assert (bed.scratch / "out").read_text() == "/mnt /usr/local/bin:/usr/bin:/bin kept\n"
