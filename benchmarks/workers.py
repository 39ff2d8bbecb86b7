"""40 uneven tasks on the 4 GPUs of the testbed's Slurm, with and without workers. Run it as root.

Ten take 2 s and thirty take 0.1 s, so no schedule could be shorter than 5.75 s.
"""

from pathlib import Path

from measure import GPULANE, command, compare, in_testbed, print_table

SLOW, QUICK, GPUS = [2.0] * 10, [0.1] * 30, 4
ORDERS = {
    "the slow ones first": SLOW + QUICK,
    "every fourth slow": [2.0, 0.1, 0.1, 0.1] * 10,
    "the slow ones last": QUICK + SLOW,
}
PEER = f"xargs -P{GPUS}, with no scheduler"


def measure(_):
    best = {"the best possible": sum(SLOW + QUICK) / GPUS}
    for number, (order, seconds) in enumerate(ORDERS.items()):
        Path("tasks.txt").write_text("".join(f"sleep {each}\n" for each in seconds))
        run = [GPULANE, "run", "--commands", "tasks.txt"]
        contenders = {
            PEER: command("xargs", "-a", "tasks.txt", "-L1", f"-P{GPUS}", "env"),
            "--pack auto": command(*run, "--pack", "auto"),
        }
        if number == 0:
            contenders |= {"--pack 10": command(*run, "--pack", "10"), "no pack": command(*run)}
        print(f"With {order}:\n")
        print_table(best | compare(contenders, runs=3), targets={"--pack auto": "at most 1.5"})


if __name__ == "__main__":
    in_testbed(["slurm"], measure)
