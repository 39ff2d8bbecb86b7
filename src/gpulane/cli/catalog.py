"""The commands, listed without importing them."""

GROUPS = {
    "Run jobs": {
        "run": "Submit a job, stream its output and exit with its code",
        "submit": "Submit a job and print its id",
        "shell": "Open a terminal on a GPU",
    },
    "Follow and manage them": {
        "status": "List jobs, or show one with its tasks",
        "logs": "Print a job's output",
        "wait": "Wait for jobs, bring their outputs back and exit with their code",
        "exec": "Run a command or a shell beside a running task, on its GPUs",
        "forward": "Forward a running task's ports to this machine",
        "why": "Explain why a job waits or failed",
        "results": "List each task's sweep values and metrics, and rank the tasks",
        "files": "List what a job's tasks wrote, and where it is",
        "fetch": "Bring back a job's outputs, or anything else that it wrote",
        "cancel": "End jobs, with all their processes and containers",
        "retry": "Run the unsuccessful tasks again, with the same id and files",
        "rerun": "Submit a job again under a new id, with your files as they are now",
        "clean": "Delete ended jobs, with their logs and files",
    },
    "Files and images": {
        "show": "Print a job file as gpulane reads it, or a job as it was submitted",
        "convert": "Write a job file in another scheduler's format",
        "image": "Build an Apptainer image",
    },
    "Services on Kubernetes": {
        "deploy": "Start a long-running GPU service",
        "deployments": "List, inspect, scale, expose and delete deployments",
    },
    "Prove that the GPUs work": {
        "doctor": "Check this node, from the PCI bus to the scheduler",
        "probe": "Run a test computation on each GPU that is visible here",
        "verify": "Test every GPU of a cluster through ordinary jobs",
    },
    "Machines": {
        "cluster": "Set up GPU nodes and their scheduler from one file",
        "node": "Take a node or a card out of service, and bring it back",
        "ui": "Open the web console",
        "gpus": "List GPUs and who holds them",
        "usage": "Add up GPU hours, and how busy the cards were",
        "targets": "List, add and remove the places where jobs run",
        "queue": "Show or stop this machine's queue",
        "completion": "Print a shell's tab completion script",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}


def overview() -> str:
    lines = [
        "usage: gpulane COMMAND [options]",
        "",
        "Run GPU jobs on the machines you already have, and prove that they work.",
    ]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<13}{text}" for name, text in group.items())]
    lines += [
        "",
        "For example:",
        "  gpulane run --gpus 2 -- python train.py",
        "  gpulane run --simulate T4:2 --array 4 -- printenv CUDA_VISIBLE_DEVICES",
        "",
        "'gpulane COMMAND --help' lists a command's options, and --version gives the version.",
    ]
    return "\n".join(lines)
