"""On Grid Engine a qsub script behaves as it does under qsub itself."""

from pprint import pformat

import pytest

from tests.harness import until
from tests.targets.batch import differential
from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("gridengine")

CORPUS = {
    "bare": "-cwd",
    "gpu": "-cwd -l gpu=1,cuda -N fern",
    "two gpus": "-cwd -q cuda.q -l gpu=2 -l cuda -pe smp 2 -l h_rt=0:10:0,mem_free=100M",
    "model": "-cwd -l gpu=1,cuda,gpu_model=*T4* -soft -l h=gpu1 -hard -p -5 -A lab",
    "soft ends": "-cwd -soft\n#$ -l h=gpu1",
    "files": "-cwd -o sub/ -e $JOB_NAME.err -i given",
    "joined": "-cwd -j y -o out -r y -notify -m n",
    "array": "-cwd -t 3-11:4 -tc 2",
    "everything": "-cwd -V",
    "named": "-cwd -v WORD,MORE=x -S /bin/sh",
    "at home": "-j y -o /dev/null",
    "cleared": "-l h_rt=1\n#$ -clear\n#$ -cwd",
}
RECORD = r"""qstat -j "$JOB_ID" | while IFS=: read -r key value; do
    echo "$key=$(echo $value | tr , '\n' | sort | paste -s -d , -)"; done"""
# What differs between any two jobs, and what gpulane needs to know its own.
OF_THE_MOMENT = (
    r"job_number|exec_file|submission_time|usage.*|scheduling info|binding.*|job_state.*|env_list"
    r"|env (JOB_ID|HOSTNAME|QUEUE|TMP(DIR)?|PATH|JOB_SCRIPT|SGE_JOB_SPOOL_DIR|PE_HOSTFILE)"
    r"|env (CUDA|NVIDIA)_VISIBLE_DEVICES| .*|"
)
FOR_TRACKING = r"context|jid_predecessor_list.*|script_file|job_args"
LOST_BY_QSUB = r"function|env BASH_FUNC_.*"  # its -V drops bash's exported functions
GPUS = 'echo "gpus=$(echo "${CUDA_VISIBLE_DEVICES-unset}" | tr 0-9 N)"'


def compare(user, corpus):
    look = differential.LOOK.format(id="$SGE_TASK_ID", record=f"{GPUS}; {RECORD}")
    jobs = [
        differential.submit_both(
            user,
            name,
            f"#!/bin/bash\n#$ {directives}\n#$ -v HERE\n{look}",
            ["qsub"],
            words=["a b", "c"] if name == "bare" else (),
        )
        for name, directives in corpus.items()
    ]
    user.gpulane("wait", *jobs)
    until(lambda: not native(user, "qstat"), "the other jobs")
    ignored = f"{OF_THE_MOMENT}|{FOR_TRACKING}|{LOST_BY_QSUB}"
    found = {
        name: differential.differences(
            *(
                differential.outcome(user, name, way, ignored, r"(?<=\.[oe])\d+|(?<=\.p[oe])\d+")
                for way in ("own", "lane")
            )
        )
        for name in corpus
    }
    assert not any(found.values()), pformat(found)
    return jobs


def test_grid_engine_records_the_same_request_and_the_script_sees_the_same(user):
    logs = user.gpulane("logs", compare(user, CORPUS)[0])
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")


def test_a_queue_that_ignores_the_first_line_runs_the_script_with_the_same_login_shell(user):
    mode = "qconf -mattr queue shell_start_mode {} all.q"
    native(user, "ssh", "root@submit", mode.format("posix_compliant"))
    try:
        compare(user, {"the queue's": "-cwd -q all.q", "its own": "-cwd -q all.q -S /bin/bash"})
    finally:
        native(user, "ssh", "root@submit", mode.format("unix_behavior"))


def test_a_script_that_ends_with_99_runs_again(user):
    user.write("job.sh", "#$ -cwd -j y -o out\necho $RESTARTED\n[ $RESTARTED != 0 ] || exit 99\n")
    user.gpulane("run", "job.sh")
    assert user.read("out") == "0\n1\n"


def test_a_retry_has_the_failed_indices(user):
    body = "echo $SGE_TASK_ID of $SGE_TASK_LAST\n[ -e fixed ] || [ $SGE_TASK_ID = 6 ]\n"
    user.write("job.sh", f"#$ -cwd -j y -o logs/$TASK_ID -t 2-8:2\n{body}")
    user.gpulane("run", "job.sh", code=1)
    user.write("fixed", "")
    user.gpulane("retry", "last")
    user.gpulane("wait", "last")
    assert [user.read(f"logs/{index}") for index in (2, 4, 6, 8)] == [
        *("2 of 8\n" * 2, "4 of 8\n" * 2, "6 of 8\n", "8 of 8\n" * 2)
    ]
