"""Native files, unchanged, on this machine's queue with simulated GPUs."""

import os

import pytest

from tests.formats.samples import SAMPLES
from tests.harness import SHARED, until

WORK = '#!/bin/sh\nIFS="|"; echo "$*"\n'


def logs(user, file, tasks, *flags, **options):
    job = user.submit(file, *flags, **options)
    user.gpulane("wait", job)
    return job, [
        user.gpulane("logs", job, "--task", task).stdout for task in map(str, range(tasks))
    ]


def test_an_sbatch_array_keeps_its_indices_environment_and_files(user):
    user.write("work.sh", WORK, 0o755)
    user.write(
        "job.sbatch",
        "#!/bin/bash\n#SBATCH -J kelp --gres=gpu:t4:1 --array=3,7-8 -o logs/%x-%A_%2a.out\n"
        'trap "echo bye" EXIT\ncd /\ncd "$SLURM_SUBMIT_DIR"\n'
        'srun -u --cpu-bind none ./work.sh $SLURM_ARRAY_TASK_ID "$MINE" ${#CUDA_VISIBLE_DEVICES}\n',
    )
    job, printed = logs(user, "job.sbatch", 3, env={"MINE": "a b"})
    assert printed == [f"{index}|a b|1\nbye\n" for index in (3, 7, 8)]
    assert user.read(f"logs/kelp-{job}_07.out") == printed[1]


@pytest.mark.parametrize(
    ("first", "start"), [("#!/bin/bash", ""), ("#!/bin/bash -e", ""), ("#!/bin/sh", "exec env ")]
)
def test_srun_starts_each_rank_and_fails_with_the_worst(user, first, start):
    line = "srun sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS; exit $((SLURM_PROCID * 3))'"
    user.write("job.sbatch", f"{first}\n#SBATCH -n 2\n{start}{line}\n")
    assert sorted(user.gpulane("run", "job.sbatch", code=3).stdout.split()) == ["0/2", "1/2"]


def test_the_ranks_of_srun_get_the_job_s_own_variables(user):
    line = "srun sh -c 'echo $rank $ranks $pids $worst'"
    options = "-n 2 --export=rank=8,ranks=a,pids=b,worst=c"
    user.write("job.sbatch", f"#!/bin/bash\n#SBATCH {options}\n{line}")
    assert user.gpulane("run", "job.sbatch").stdout == "8 a b c\n" * 2


def test_moving_inputs_and_restarting_leave_the_job_s_own_variables(user):
    user.write("work.sh", '#!/bin/sh\necho "$f $status"\n[ -e saved ] || { : >saved; exit 85; }\n')
    user.write("data/table.csv", "rows")
    user.write(
        "job.sub",
        'executable = work.sh\nenvironment = "f=0.5 status=new"\ncheckpoint_exit_code = 85\n'
        "transfer_input_files = data/table.csv\nqueue\n",
    )
    assert user.gpulane("run", "job.sub").stdout == "0.5 new\n" * 2


def test_a_script_in_another_language_keeps_its_streams_apart(user):
    user.write(
        "job.py",
        "#!/usr/bin/env python3\n#SBATCH -o out -e err -i in -A lab\nimport os, sys\n"
        "print(input(), repr(os.environ['CUDA_VISIBLE_DEVICES']))\nsys.exit('sorry')\n",
    )
    user.write("in", "hello\n")
    result = user.gpulane("run", "job.py", code=1)
    assert (user.read("out"), user.read("err")) == ("hello ''\n", "sorry\n")
    assert result.stdout == "hello ''\n" and "job.py:2: --account=lab" in result.stderr


@pytest.mark.parametrize("path", ["/dev/stdout", "file/is/no/folder"])
def test_what_only_a_cluster_has_does_not_stop_a_script(user, path):
    user.write("file", "")
    user.write("job.sbatch", f"#!/bin/bash\n#SBATCH -o {path}\nset -e\nml purge\necho done\n")
    assert user.gpulane("run", "job.sbatch").stdout.splitlines()[-1] == "done"


def test_the_rest_of_the_line_after_args_goes_to_the_script(user):
    user.write("job.sbatch", '#!/bin/bash\n#SBATCH -n 1\nIFS="|"; echo "$*"\n')
    result = user.gpulane("run", "job.sbatch", "--args", "--gpus", "a b", "--", "--json")
    assert result.stdout == "--gpus|a b|--|--json\n"
    assert "--args" in user.gpulane("run", "job.sbatch", "--", "true").stderr


def test_convert_saves_a_script_that_runs_and_overwrites_none(user):
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -n 1\necho 'a;b'\necho c\n")
    words = ("convert", "job.sbatch", "--to", "dirac", "--script", "run.sh")
    user.write("job.jdl", user.gpulane(*words).stdout)
    assert user.gpulane("run", "job.jdl").stdout == "a;b\nc\n"
    assert "exists" in user.gpulane(*words, code=2).stderr


def test_a_script_for_torchrun_finds_its_first_node(user):
    line = 'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
    user.write("job.sbatch", f'#!/bin/bash\n#SBATCH -N 1\n{line}\necho "$first"\n')
    result = user.gpulane("run", "job.sbatch")
    assert result.stdout == f"{os.uname().nodename}\n" and "scontrol" not in result.stderr


def test_the_log_follows_an_output_file_and_gets_its_last_words(user):
    body = "trap 'echo saved; exit' TERM\necho started\nsleep 600 & wait\n"
    user.write("job.sbatch", f"#!/bin/bash\n#SBATCH -o out\n{body}")
    job = user.submit("job.sbatch")
    user.until_output(job, "started")
    user.gpulane("cancel", job)
    until(lambda: user.gpulane("logs", job).stdout == "started\nsaved\n")


def test_the_end_of_following_an_output_file_leaves_no_word_in_the_log(user):
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -o out.%a --array=1-30\ntrue\n")
    assert "Killed" not in user.gpulane("run", "job.sbatch").stderr


def test_a_qsub_array_keeps_its_indices_and_appends_to_its_files(user):
    user.write("job.sh", "#$ -cwd -j y -o log.$TASK_ID -t 5-10:5\necho $SGE_TASK_ID $NSLOTS >&2\n")
    user.write("log.10", "before\n")
    assert logs(user, "job.sh", 2)[1] == ["5 1\n", "10 1\n"]
    assert user.read("log.10") == "before\n10 1\n"


def test_a_submit_file_gets_flat_inputs_and_returns_only_new_files(user):
    user.write("work.sh", WORK + 'echo "$DEPTH $(cat table.csv)" >made\n')
    user.write("data/table.csv", "rows")
    user.write("job.sub", SAMPLES["htcondor"].replace("+Want", "error = logs/err\n+Want"))
    job, printed = logs(user, "job.sub", 3, "--cpus", "1", "--memory", "100MB")
    assert printed == ["0|1 m|000\n", "1|2 m|001\n", "2|4 m|002\n"]
    user.gpulane("fetch", job)
    folder = user.folder / "gpulane-out" / job / "2"
    (folder / "gpulane-params.json").unlink()
    assert {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()} == {
        "err": "",
        "made": "4 rows\n",
        f"kelp.{job}.2.out": printed[2],
    }


def test_submitted_jobs_may_differ_in_their_folder_and_number_of_arguments(user):
    user.write("work.sh", WORK + "ls\n", 0o755)
    user.write("run0/zero", "")
    user.write("run1/one", "")
    user.write(
        "job.sub",
        "executable = work.sh\ninitialdir = run$(Process)\n"
        "arguments = a;b\nqueue\narguments = \"'c d' $e\"\nqueue\n",
    )
    assert logs(user, "job.sub", 2)[1] == ["a;b\nzero\n", "c d|$e\none\n"]


def test_an_executable_needs_no_executable_bit_and_outputs_are_remapped(user):
    user.write("work.sh", "#!/bin/sh\necho made >a\n")
    user.write("job.sub", 'executable = work.sh\ntransfer_output_remaps = "a = out/b"\nqueue\n')
    user.gpulane("run", "job.sub")
    assert user.read("out/b") == "made\n"


def test_a_submit_file_finds_what_it_asks_of_the_machine_and_goes_on_after_a_checkpoint(user):
    user.write("work.sh", WORK + '[ -e saved ] || { : >saved; exit 85; }\necho "$THREADS"\n')
    user.write(
        "job.sub",
        "executable = work.sh\narguments = $$(OpSys) $$(Rack:none) $$(Row)\nrequest_cpus = 2\n"
        "environment = THREADS=$$(Cpus)\ncheckpoint_exit_code = 85\nqueue\n",
    )
    assert user.gpulane("run", "job.sub").stdout == "LINUX|none|$$(Row)\n" * 2 + "2\n"


def test_jobs_with_a_folder_each_get_that_folder_s_files_and_return_base_names(user):
    user.write("work.sh", "#!/bin/sh\nmkdir sub\ncat - own common >sub/made\n")
    user.write("common", "c")
    for name in ("run0/in", "run0/own", "run1/in", "run1/own"):
        user.write(name, f"{name} ")
    user.write(
        "job.sub",
        "executable = work.sh\ninitialdir = run$(Process)\ninput = in\n"
        "transfer_input_files = own, ../common\ntransfer_output_files = sub/made\nqueue 2\n",
    )
    job, _ = logs(user, "job.sub", 2)
    assert user.read(f"gpulane-out/{job}/1/made") == "run1/in run1/own c"


def test_an_output_may_be_remapped_to_a_folder_above(user):
    user.write("jobs/work.sh", "#!/bin/sh\ncat data >a\n")
    user.write("jobs/data", "made")
    user.write(
        "jobs/job.sub",
        "executable = work.sh\ntransfer_input_files = ./\ntransfer_output_files = a\n"
        'transfer_output_remaps = "a = ../results/b"\nqueue\n',
    )
    user.gpulane("run", "job.sub", cwd=user.folder / "jobs")
    assert user.read("results/b") == "made"


def test_a_parametric_jdl_returns_its_sandbox(user):
    user.write("work.sh", WORK + 'echo "$2" >"result_$1.txt"\n')
    user.write("job.jdl", SAMPLES["dirac"])
    job, printed = logs(user, "job.jdl", 3, "--cpus", "1", "--memory", "100MB")
    assert printed == ["1|0\n", "2|1\n", "4|2\n"]
    user.gpulane("fetch", job)
    assert user.read(f"gpulane-out/{job}/2/result_4.txt") == "2\n"
    assert user.read(f"gpulane-out/{job}/2/std.out") == "4|2\n"


@pytest.mark.skipif(not SHARED.exists(), reason="the shared inputs are absent")
def test_the_classic_jdl_runs_as_it_is(user):
    for name in ("gpu_job.jdl", "gpu_job.sh"):
        user.write(name, (SHARED / "inputs/classic" / name).read_bytes())
    # Its last line needs CVMFS.
    result = user.gpulane("run", "gpu_job.jdl", code=127)
    assert "Cpus_allowed_list" in user.read("StdOut") and "apptainer" in user.read("StdErr")
    assert "gpu_job.jdl:8: Site" in result.stderr


@pytest.mark.parametrize("directive", ["#SBATCH -t 5", "#$ -cwd", "#PBS -V", "#BSUB -W 5"])
def test_a_script_is_named_after_its_file_unless_its_command_is_replaced(user, directive):
    user.write("jobs/train.job", f"#!/bin/sh\n{directive}\necho other.py\n")
    assert user.status(user.submit("jobs/train.job"))["name"] == "train.job"
    if "SBATCH" in directive:
        assert user.status(user.submit("jobs/train.job", "-c", "true"))["name"] == "true"
