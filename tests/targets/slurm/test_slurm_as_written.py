"""On Slurm an sbatch script behaves as it does under sbatch itself."""

from pprint import pformat

import pytest

from tests.harness import UNTIL_TOLD, until
from tests.targets.batch import differential
from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("slurm")

CORPUS = {
    "bare": "",
    "one node": "--nodes=1 --ntasks=3 --gres=gpu:1",
    "total": "--gpus=1 -J 'two words' --comment=\"a 'b'\"",
    "typed": "--gpus-per-node=a100:2 -c 2 --mem-per-cpu=100",
    "spread": "--ntasks=4 --gpus-per-task=1",
    "implied": "--ntasks=4 --ntasks-per-node=2",
    "per gpu": "-G t4:2 --cpus-per-gpu=2 --mem-per-gpu=200M",
    "two nodes": "-N2 --ntasks-per-node=2 --gres=gpu:1 \\\n#SBATCH -t 1-2",
    "whole node": "--exclusive --mem=0",
    "range": "-N 1-2 -n 1 --no-requeue --nice=5 --mail-type=END --mail-type=FAIL",
    "files": "-o %x-%j.out -e sub/%u.err -i given --open-mode=append",
    "array": "--array=1-7:3,9%2 -o sub/%A_%2a.out",
    "lone index": "-a 5",
    "folder": "-D sub --output=../above",
    "exported": "--export=HERE,WORD,MORE=x",
    # Backfilling may cut a job's limit down to its --time-min, so the two are the same.
    "all and more": "--export=ALL,MORE=x --signal=B:USR1@10 -t 5 --time-min=5",
    "with PBS": "--gres=gpu:t4:1\n#PBS -l walltime=00:07:00",
    "two parts": "--gres=gpu:t4:1 --mem=100\n#SBATCH hetjob\n#SBATCH -n 2 --mem=100",
    "by variables": "-t 5",
}
# Backfilling gives a job with no time limit one of a year.
RECORD = """scontrol show job "$SLURM_JOB_ID" | head -n 30 |
    sed 's/365-00:00:00/UNLIMITED/; s/ \\([A-Z][A-Za-z/:_]*=\\)/\\n\\1/g'"""
# What differs between any two jobs, and the script that Slurm was given.
OF_THE_MOMENT = (
    r".*(Time|Eval|Priority|NodeList|BatchHost|:Sid|Command|Scheduler|Dependency|JobId.*)|\s*"
    r"|env SLURM_(.*JOB_?ID.*|TASK_PID|.*_TIME|.*NODELIST.*|TOPOLOGY_ADDR|JOB_GPUS)"
    r"|env (SLURMD_NODENAME|HOSTNAME|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|.*_VISIBLE_DEVICES)"
)
GPUS = 'echo "gpus=$(echo "${CUDA_VISIBLE_DEVICES-unset}" | tr 0-9 N)"'


def script(user, directives, body):
    return user.write("job.sbatch", f"#!/bin/bash\n#SBATCH {directives}\n{body}\n").name


def test_slurm_records_the_same_request_and_the_script_sees_the_same(user):
    look = differential.LOOK.format(id="$SLURM_ARRAY_TASK_ID", record=f"{GPUS}; {RECORD}")
    jobs = [
        differential.submit_both(
            user,
            name,
            f"#!/bin/bash\n#SBATCH {directives}\n{look}",
            ["sbatch"],
            words=["a b", "-c"] if name == "bare" else (),
            env=["SBATCH_TIMELIMIT=9", "SBATCH_GRES=gpu:1"] if name == "by variables" else (),
        )
        for name, directives in CORPUS.items()
    ]
    user.gpulane("wait", *jobs)
    until(lambda: not native(user, "squeue", "-h"), "the other jobs")
    found = {
        name: differential.differences(
            *(
                differential.outcome(user, name, way, OF_THE_MOMENT, r"(?<=[-/])\d+(?=[._])")
                for way in ("own", "lane")
            )
        )
        for name in CORPUS
    }
    assert found.pop("two parts").keys() <= {"line", "own_text"}  # sbatch adds a line to its copy
    assert not any(found.values()), pformat(found)
    assert user.gpulane("logs", jobs[0]).stdout == "out\nerr\n"
    logs = user.gpulane("logs", jobs[list(CORPUS).index("files")])
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")


@pytest.mark.parametrize("flags", [["--batch"], ["--full"]])
def test_each_signal_reaches_the_script_once(user, flags):
    names = ["USR1", "INT", "HUP", "USR2", "TERM"]
    traps = "".join(f"trap 'echo {name}' {name}\n" for name in names)
    body = f"{traps}echo ready\nuntil [ -e done ]; do sleep 0.1 & wait; done 2>/dev/null"
    job = user.submit(script(user, "-e errors", body))
    user.until_output(job, "ready")
    for name in names:
        native(user, "scancel", *flags, f"--signal={name}", user.status(job)["native_id"])
        user.until_output(job, name)
    user.write("done", "")
    user.gpulane("wait", job)
    assert user.gpulane("logs", job).stdout.split() == ["ready", *names]


def test_a_script_that_requeues_itself_runs_again(user):
    body = (
        'echo "run ${SLURM_RESTART_COUNT:-0}"\n'
        '[ -n "$SLURM_RESTART_COUNT" ] || scontrol requeue "$SLURM_JOB_ID"'
    )
    job = user.submit(script(user, "--open-mode=append -o out", f"trap '' TERM\n{body}"))
    id = user.status(job)["native_id"]
    until(lambda: "BeginTime" in native(user, "squeue", "-j", id, "-t", "PD"), "the requeue")
    # Slurm would wait for two minutes. Within the same second, the node refuses the job.
    native(user, "scontrol", "update", f"job={id}", "StartTime=now+3")
    user.gpulane("wait", job)
    assert "run 0\n" in user.read("out") and user.read("out").endswith("run 1\n")
    assert user.status(job)["tasks"][0]["attempt"] == 2


def test_a_retry_has_the_failed_indices_and_the_first_environment(user):
    body = (
        'echo "$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT $WORD"\n'
        '[ -e fixed ] || [ "$SLURM_ARRAY_TASK_ID" = 4 ]'
    )
    job = user.submit(script(user, "-a 2,4,9,10 -o logs/%a", body), env={"WORD": "first"})
    user.gpulane("wait", job, code=1)
    user.write("fixed", "")
    user.write("logs/4", "kept")
    user.gpulane("retry", job, env={"WORD": "second"})
    user.gpulane("wait", job)
    assert [user.read(f"logs/{index}") for index in (2, 4, 9, 10)] == [
        *("2 of 4 first\n", "kept", "9 of 4 first\n", "10 of 4 first\n")
    ]


def test_flags_replace_only_what_they_name(user):
    body = 'echo "$SLURM_NTASKS $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES $SLURMD_NODENAME $PWD"'
    file = script(user, "-N 1 -n 2 --gpus=a100:1 --mem-per-cpu=50 -a 3 -o out.%a", body)
    user.write("sub/kept", "")
    flags = ["--gpus", "2", "--memory", "300MB", "--workdir", "sub"]
    user.gpulane("run", file, *flags, env={"SBATCH_MEM_PER_NODE": "7"})
    assert user.read("sub/out.3") == f"2 300 0,1 gpu2 {user.folder}/sub\n"


def test_a_packed_array_keeps_its_indices_files_and_warning(user):
    body = "trap 'echo warned $SLURM_ARRAY_TASK_ID; exit' USR1\n"
    body += 'scancel --batch --signal=USR1 "$SLURM_JOB_ID"; sleep 600 & wait'
    user.gpulane("run", script(user, "-a 5,7 -o out.%a", body), "--pack", "2")
    assert [user.read(f"out.{index}") for index in (5, 7)] == ["warned 5\n", "warned 7\n"]


def test_over_ssh_a_script_gets_the_environment_there_and_its_files_come_back(user):
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    file = script(user, "--gpus=1 -o out", 'echo "$HOME ${MINE-unset} $NAMED $SLURM_GPUS"')
    flags = ["--on", "hpc", "--pass-env", "NAMED"]
    user.gpulane("run", file, *flags, env={"MINE": "x", "NAMED": "y"})
    assert user.read("out") == f"{user.bed.pool.remote_home} unset y 1\n"


def test_gpus_that_a_job_s_own_options_ask_for_are_not_hidden(user):
    for option in ("--gres=gpu:2", "--exclusive"):
        flags = ["--gpus", "0", f"--native=slurm={option}", "-c", "echo $CUDA_VISIBLE_DEVICES"]
        assert user.gpulane("run", *flags).stdout == "0,1\n"


def test_what_gpulane_can_t_read_is_left_to_slurm(user):
    file = script(
        user, "--mem=+200M -a 4,\n#SBATCH --comment\n#SBATCH --x", "echo $SLURM_MEM_PER_NODE"
    )
    done = user.gpulane("run", file)
    assert done.stdout == "200\n" and "job.sbatch:2" in done.stderr
    assert "job.sbatch:3" in user.gpulane("run", file, "--on", "local", code=125).stderr
    refusal = user.gpulane("submit", script(user, "--mem=lots", "true"), code=2).stderr
    assert "job.sbatch:2" in refusal and "Slurm refused" in refusal
    many = user.json("submit", "--dry-run", script(user, "-n 1024 --gpus-per-task=1", "true"))
    assert "--ntasks=1024\n#SBATCH --gpus-per-task=1\n" in many["files"]["job.1.sbatch"]


def test_over_ssh_a_job_has_the_environment_of_a_login(user):
    profile = user.bed.pool.remote_home / ".bash_profile"
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    user.bed.write(profile, "echo Welcome; export WORD=yes SBATCH_ACCOUNT=lab\n")
    running = ["run", "--on", "hpc", "-c", "echo $WORD $SLURM_JOB_ACCOUNT"]
    try:
        assert user.gpulane(*running).stdout == "yes lab\n"
        user.bed.write(profile, "exec /bin/sh\n")
        assert user.gpulane(*running).stdout == "\n"
    finally:
        user.bed.admin(["rm", profile])


def test_a_cancel_reaches_a_script_s_program_once(user):
    program = f"trap 'echo saving; sleep 1; echo saved' TERM; echo up; {UNTIL_TOLD}"
    job = user.submit(script(user, "-e errors", f'sh -c "{program}"; true'))
    user.until_output(job, "up")
    user.gpulane("cancel", job)
    until(lambda: not native(user, "squeue", "-h"), "the job to leave")
    user.until_output(job, "saved")
    assert user.gpulane("logs", job).stdout == "up\nsaving\nsaved\n"


def test_a_script_runs_where_slurm_could_not_open_its_output_or_in_a_shell(user):
    file = script(user, "--gpus=1 -o /no/such/out", "echo got $CUDA_VISIBLE_DEVICES")
    assert user.gpulane("run", file).stdout == "got 0\n"
    user.gpulane("targets", "add", "own", "--scheduler=slurm", "--no-trial", "--default=retries=1")
    until(lambda: not native(user, "squeue", "-h"), "the first card to be free again")
    file = script(user, "-G 1 -t 5 -o out", "echo got $CUDA_VISIBLE_DEVICES")
    assert "got 0" in user.shell("", file, "--on", "own").stdout


def test_a_flag_on_the_card_leaves_the_amounts_and_the_binding(user):
    ranks = "srun sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' | sort"
    file = script(user, "-n 2 --gpus-per-task=t4:1", ranks)
    assert user.gpulane("run", file, "--gpu-model", "A100").stdout == "gpu2 0\ngpu2 1\n"
    file = script(user, "-n 2 --gpus-per-task=1", ranks)
    assert user.gpulane("run", file, "--gpu-memory", "30GB").stdout == "gpu2 0\ngpu2 1\n"
    assert "CUDA" in user.gpulane("run", file, "--cuda", "99.0", code=125).stderr
    file = script(user, "-n 4 --gpus-per-task=1", ranks)
    assert len(user.gpulane("run", file, "--gpu-memory", "8GB").stdout.splitlines()) == 4


def test_flags_beat_directives_and_variables_and_reach_srun(user):
    body = "echo $SLURMD_NODENAME $(squeue -hj $SLURM_JOB_ID -o %l); srun printenv WORD"
    flags = ["--host", "gpu2", "--native=slurm=--time=3", "--env", "WORD=flag"]
    file = script(user, "-w gpu1 --export=WORD=file", body)
    done = user.gpulane("run", file, *flags, env={"SBATCH_TIMELIMIT": "9"})
    assert done.stdout == "gpu2 3:00\nflag\n"


def test_a_retry_has_the_first_sbatch_variables_and_none_prints_a_secret(user):
    file = script(user, "-n 1", "echo $CUDA_VISIBLE_DEVICES $KEY; [ -e fixed ]")
    variables = {"SBATCH_GRES": "gpu:a100:2", "SBATCH_EXPORT": "ALL,KEY=s3cret"}
    preview = user.gpulane("--debug", "run", file, "--dry-run", env=variables)
    assert "s3cret" not in preview.stdout + preview.stderr
    user.gpulane("run", file, env=variables, code=1)
    user.write("fixed", "")
    user.gpulane("retry", "last")
    user.gpulane("wait", "last")
    assert user.gpulane("logs", "last").stdout == "0,1 s3cret\n" * 2


def test_each_attempt_gets_the_script_s_warning(user):
    body = "trap 'echo warned; exit 1' USR1; sleep 600 & wait"
    file = script(user, "-t 1 --signal=B:USR1@52 --no-requeue", body)
    assert user.gpulane("run", file, "--retries", "1", code=1).stdout == "warned\n" * 2


def test_no_output_is_lost_in_a_pack_a_new_folder_or_a_file_cut_short(user):
    user.gpulane("run", script(user, "-a 1-2 -o r.%j", "echo $SLURM_ARRAY_TASK_ID"), "--pack", "2")
    assert [path.read_text() for path in user.folder.glob("r.*")] == ["1\n2\n"]
    body = "seq 100; until [ -e go ]; do sleep 0.1; done; echo last >/dev/stderr"
    job = user.submit(script(user, "-o logs/%u/out", body))
    user.until_output(job, "100")
    user.write("go", "")
    user.gpulane("wait", job)
    assert user.read(f"logs/{user.bed.user}/out") == "last\n"
    assert user.gpulane("logs", job).stdout.endswith("100\nlast\n")


def test_a_script_that_asks_scontrol_for_its_path_gets_its_own(user):
    body = "scontrol show job $SLURM_JOB_ID | awk -F= '/Command=/ { print $2 }'"
    assert user.gpulane("run", script(user, "-n 1", body)).stdout == f"{user.folder}/job.sbatch\n"
