"""The console's pages with 100,000 tasks stored, beside the same pages with 1,000."""

import http.client
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from measure import GPULANE, compare, print_table

from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry

SIZES = (1_000, 100_000)
REQUESTS = 10
LOCAL = TargetEntry(name="local", scheduler="local")


def add_job(store, size):
    """A job that has run on four GPUs. One task in twenty has failed."""
    blank = StoredJob(token="t", name="sweep", target=LOCAL, submitted=1, size=size)
    blank.is_accepted = True
    job = store.add(blank)
    tasks = [
        Task(
            index=index,
            state="failed" if index % 20 == 19 else "succeeded",
            exit_code=int(index % 20 == 19),
            host="node",
            gpus=(f"GPU-{index % 4}",),
            started=1 + index // 4,
            ended=2 + index // 4,
        )
        for index in range(size)
    ]
    store.apply(Progress(id=job.id, round=1, tasks=tasks))
    return job


def one_array(store, size):
    with store.database.transaction():
        job = add_job(store, size)
    store.folder(job).create()
    store.save_run(job, Run(id=job.id, token=job.token, job=Job(command="true", array=size)))


def one_sweep(store, size):
    """Ten learning rates by long paths."""
    rates = tuple(f"1e-{power}" for power in range(10))
    paths = tuple(f"/scratch/{'long/' * 8}{n}/{'long/' * 8}train.tar" for n in range(size // 10))
    with store.database.transaction():
        job = add_job(store, size)
    store.folder(job).create()
    spec = Job(command="true", sweep={"data": paths, "lr": rates})
    store.save_run(job, Run(id=job.id, token=job.token, job=spec))


def single_jobs(store, size):
    one_array(store, 1)
    with store.database.transaction():
        for _ in range(size - 1):
            add_job(store, 1)


@contextmanager
def console(fill, size):
    """Gives a function that makes a contender of a page."""
    with tempfile.TemporaryDirectory() as home:
        fill(Store(home), size)
        with subprocess.Popen(
            [GPULANE, "ui", "--port", "0"],
            # With no scheduler's commands to find, the console asks no cluster of this machine's.
            env=os.environ | {"GPULANE_HOME": home, "PATH": home, "KUBECONFIG": f"{home}/none"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as server:
            try:
                address = urlsplit(server.stdout.readline().strip())
                yield lambda path: lambda: load(address, path.format(middle=size // 2))
            finally:
                server.terminate()


def load(address, path):
    connection = http.client.HTTPConnection(address.netloc)
    for _ in range(REQUESTS):
        connection.request("GET", f"{path}{'&' if '?' in path else '?'}{address.query}")
        response = connection.getresponse()
        assert response.status == 200 and b"<tr id=" in response.read(), path
    connection.close()


def measure(shape, fill, pages):
    with ExitStack() as stack:
        consoles = {size: stack.enter_context(console(fill, size)) for size in SIZES}
        for title, path in pages.items():
            print(f"{title}, loaded {REQUESTS} times:\n")
            contenders = {shape.format(size): page(path) for size, page in consoles.items()}
            print_table(compare(contenders, runs=7), targets={shape.format(SIZES[-1]): "2"})


if __name__ == "__main__":
    both = {"The console's list of jobs": "/jobs", "A job's page": "/jobs/1"}
    deep = {"A job's failed tasks, from the middle": "/jobs/1?state=failed&after={middle}"}
    measure("One job of {:,} tasks", one_array, both | deep)
    measure("A sweep of {:,} tasks over long paths", one_sweep, {"A job's page": "/jobs/1"})
    deep = {"The list, filtered, from the middle": "/jobs?target=local&name=sw&older={middle}"}
    measure("{:,} jobs of one task", single_jobs, both | deep)
