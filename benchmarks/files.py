"""What a project of 310 MB in 5,000 files costs, over SSH to the testbed's Slurm. Run it as root.

The tables are: submitting it again after an edit, the room that ended jobs take on the cluster,
and local tasks that share it as `data`.
"""

import os
import random
import subprocess
import time
from pathlib import Path

from measure import GPULANE, command, compare, fresh_home, in_testbed, print_table

SIZES = [100_000_000] * 2 + [1_000_000] * 50 + [12_100] * 4947
JOBS, TASKS = 4, 16


def make_project():
    noise = random.Random(1).randbytes
    for number, size in enumerate(SIZES):
        path = Path(f"part{number % 100}/{number}.bin")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(noise(size))
    edit()
    time.sleep(2)  # gpulane reads a file again for as long as its times are too fresh to trust


def edit():
    with open("train.py", "a") as script:
        script.write("pass\n")


def after_an_edit(contender):
    return lambda: (edit(), contender())


def room_taken(host):
    def kibibytes(*argv):
        return int(subprocess.check_output(argv).split()[0])

    run = after_an_edit(command(GPULANE, "run", "--on", "hpc", "--input", ".", "--", "true"))
    for _ in range(JOBS):
        run()
    copies = kibibytes("ssh", host, "du -sk .gpulane") / kibibytes("du", "-sk")
    print("| | Copies | Target |\n| --- | ---: | ---: |")
    print(f"| on the cluster after {JOBS} jobs | {copies:.2f} | at most 1.25 |\n", flush=True)


def submitting_again(host):
    """The jobs are held, so that none takes the processor from a contender."""
    ours = "gpulane submit"
    submit = [GPULANE, "submit", "--on", "hpc", "--input", ".", "--native", "slurm=--hold"]
    contenders = {
        "rsync -a": after_an_edit(command("rsync", "-a", "./", f"{host}:project")),
        ours: after_an_edit(command(*submit, "--", "true")),
    }
    print_table(compare(contenders), targets={ours: "at most 4"})


def sharing_data():
    run, many = [GPULANE, "run", "--on", "local", "--data", "."], f"{TASKS} tasks"
    with fresh_home():
        contenders = {
            "1 task": command(*run, "--", "true"),
            many: command(*run, "--array", TASKS, "--", "true"),
        }
        print_table(compare(contenders), targets={many: "at most 2"})


def measure(scheduler):
    host = os.environ["TEST_SSH"]
    command(GPULANE, "targets", "add", "hpc", "--scheduler", scheduler, "--ssh", host)()
    os.mkdir("project")
    os.chdir("project")
    make_project()
    room_taken(host)
    submitting_again(host)
    sharing_data()


if __name__ == "__main__":
    in_testbed(["slurm"], measure)
