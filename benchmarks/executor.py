"""Calls that do nothing through `gpulane.Executor`, on 4 GPUs. Run it as root.

The first table is 1,000 local calls beside an array of as many tasks. The second is 200 calls in
the testbed's Slurm beside submitit. With `local` or `slurm` as its argument it makes only that one.
Each time is that of a whole process, with the start and the end of its workers.
"""

import sys

from measure import GPULANE, command, compare, fresh_home, in_testbed, print_table

LOCAL_CALLS, SLURM_CALLS, GPUS = 1000, 200, 4
EXECUTOR = """
import gpulane
with gpulane.Executor(max_workers={workers}, gpus=1) as executor:
    assert list(executor.map(lambda n: n, range({calls}))) == list(range({calls}))
"""
SUBMITIT = f"""
import submitit, tempfile
executor = submitit.AutoExecutor(tempfile.mkdtemp(dir="."), cluster="slurm")
executor.update_parameters(slurm_gres="gpu:1", timeout_min=5)
jobs = executor.map_array(lambda n: n, range({SLURM_CALLS}))
assert [job.result() for job in jobs] == list(range({SLURM_CALLS}))
"""


def calls(count):
    return command(sys.executable, "-c", EXECUTOR.format(workers=GPUS, calls=count))


def measure_here():
    array, ours = f"gpulane run --array {LOCAL_CALLS} -- true", "gpulane.Executor"
    stop = command(GPULANE, "queue", "stop")  # so that each run pays for the queue's start
    contenders = {
        array: command(GPULANE, *array.split()[1:]),
        "untimed": stop,
        ours: calls(LOCAL_CALLS),
        "untimed too": stop,
    }
    medians = compare(contenders)
    print_table({name: medians[name] for name in (array, ours)}, targets={ours: "at most 1.00"})


def measure_slurm(_):
    ours = "gpulane.Executor"
    # The wait lets the scheduler clear up, so that neither pays for the other's last jobs.
    settle = command("sh", "-c", 'while [ -n "$(squeue -h)" ]; do sleep 0.2; done')
    contenders = {
        "submitit's map_array": command(sys.executable, "-c", SUBMITIT),
        "untimed": settle,
        ours: calls(SLURM_CALLS),
        "untimed too": settle,
    }
    medians = compare(contenders, runs=3)
    del medians["untimed"], medians["untimed too"]
    print_table(medians, targets={ours: "at most 0.10"})


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["local"]):
        with fresh_home(f"T4:{GPUS}"):
            measure_here()
    if sys.argv[1:] != ["local"]:
        in_testbed(["slurm"], measure_slurm)
