"""gpulane beside each batch scheduler's own commands, in the testbed. Run it as root.

With no argument it measures all three. The first table of each is one short job, and the second
is 100 GPU tasks that do nothing. The last is one more link of a chain that waits.
"""

import time
from pathlib import Path

from measure import GPULANE, command, compare, in_testbed, print_table

TASKS, GPUS, LINKS = 100, 4, 200
HOLD = {"slurm": "slurm=--hold", "gridengine": "gridengine=-h"}
CONDOR_FILE = "executable = /bin/true\nrequest_gpus = 1\nlog = own.log\nqueue\n"
# Each scheduler's own way to submit a job and wait for it.
ONE_JOB = {
    "slurm": "sbatch --wait --gres=gpu:1 --wrap=true",
    "gridengine": "qsub -sync y -cwd -l gpu=1,cuda -b y true",
    "htcondor": "rm -f own.log; condor_submit own.sub && condor_wait own.log",
}
# These look at the queue, as sbatch --wait pauses for up to half a minute and would flatter us.
ARRAY = {
    "slurm": f"sbatch --array=1-{TASKS} --gres=gpu:1 --wrap=true &&"
    ' while [ -n "$(squeue -h)" ]; do sleep 0.5; done',
    "gridengine": f"qsub -sync y -cwd -t 1-{TASKS} -l gpu=1,cuda -b y true",
}


def measure(scheduler):
    Path("own.sub").write_text(CONDOR_FILE)
    own, ours = f"{scheduler}, submit and wait", "gpulane run"
    medians = compare(
        {own: command("sh", "-c", ONE_JOB[scheduler]), ours: command(GPULANE, "run", "--", "true")},
        runs=3,
    )
    print_table(medians, targets={ours: f"at most {max(1.5, 1 + 1 / medians[own]):.2f}"})
    if scheduler in ARRAY:
        ours = f"gpulane run --pack {TASKS // GPUS}"
        packed = command(GPULANE, *ours.split()[1:], "--array", TASKS, "--", "true")
        medians = {f"{scheduler}, plain array": once(command("sh", "-c", ARRAY[scheduler]))}
        print_table(medians | compare({ours: packed}, runs=3), targets={ours: "at most 0.20"})
    if scheduler in HOLD:
        measure_chain(scheduler)


def measure_chain(scheduler):
    submit = [GPULANE, "submit", "--gpus", "0"]
    command(*submit, "--name", "first", "--native", HOLD[scheduler], "--", "true")()
    for _ in range(LINKS - 1):
        command(*submit, "--name", "deep", "--after", "last", "--", "true")()
    shallow, deep = "submit --after, at depth 1", f"at depth {LINKS}"
    contenders = {
        shallow: command(*submit, "--after", "first", "--", "true"),
        deep: command(*submit, "--after", "deep", "--", "true"),
        "status of the last": command(GPULANE, "status", "deep"),
    }
    print_table(compare(contenders), targets={deep: "at most 1.5"})


def once(contender):
    """For what takes so long that one run is steady enough."""
    began = time.perf_counter()
    contender()
    return time.perf_counter() - began


if __name__ == "__main__":
    in_testbed(ONE_JOB, measure)
