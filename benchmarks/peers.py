"""1,000 no-op tasks on 4 slots, in gpulane and its peers.

Needs Debian's task-spooler. The other peers are installed into a temporary environment.
"""

import os
import sys

from measure import GPULANE, command, compare, fresh_home, print_table

TASKS = 1000
PSIJ = f"""
import threading
from psij import Job, JobExecutor, JobSpec
executor, slots = JobExecutor.get_instance("local"), threading.Semaphore(4)
executor.set_job_status_callback(lambda job, status: status.final and slots.release())
for _ in range({TASKS}):
    slots.acquire()
    executor.submit(Job(JobSpec(executable="/bin/true")))
for _ in range(4):
    slots.acquire()
"""
HYPERQUEUE = f"""
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(worker_config=WorkerConfig(cores=4)) as cluster:
    client, job = cluster.client(), Job()
    for _ in range({TASKS}):
        job.program(["true"])
    client.wait_for_jobs([client.submit(job)])
"""


def main(home):
    peers = home / "peers/bin"
    command(sys.executable, "-m", "venv", peers.parent)()
    command(peers / "pip", "install", "hyperqueue", "psij-python", "simple-gpu-scheduler")()
    own = {"cwd": home, "env": os.environ | {"HOME": str(home), "TMPDIR": str(home)}}
    own["env"] |= {"TS_SOCKET": f"{home}/tsp", "TS_SLOTS": "4"}
    spool = f"for n in $(seq {TASKS}); do tsp true; done; tsp -w; tsp -C"
    lines = b"true\n" * TASKS
    contenders = {
        "xargs -P4 -n1 true": command("xargs", "-P4", "-n1", "true", input=lines),
        "gpulane": command(GPULANE, "run", "--array", TASKS, "--", "true"),
        "untimed": command(GPULANE, "queue", "stop"),  # so that each run pays for its start
        "simple_gpu_scheduler": command(
            peers / "simple_gpu_scheduler", "--gpus", 0, 1, 2, 3, input=lines
        ),
        "task-spooler": command("sh", "-ec", spool, **own),
        "HyperQueue": command(peers / "python", "-c", HYPERQUEUE, **own),
        "PSI/J": command(peers / "python", "-c", PSIJ, **own),
    }
    try:
        medians = compare(contenders)
    finally:
        command("tsp", "-K", **own)()
    del medians["untimed"]
    print_table(medians, targets={"gpulane": 1.2})


if __name__ == "__main__":
    with fresh_home() as folder:
        main(folder)
