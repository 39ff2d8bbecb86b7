"""`gpulane queue`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_json
from gpulane.cli.output import client_for, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Stopping the queue leaves running tasks alone. The next command starts it again."
    )
    parser.add_argument("action", nargs="?", choices=("status", "stop"), default="status")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    client = client_for(arguments)
    stopped = client.stop_queue() if arguments.action == "stop" else None
    pid = client.queue_pid() if arguments.action == "status" else None
    if arguments.json:
        print_json({"pid": pid})
    elif stopped:
        print(f"The queue (process {stopped}) has stopped. Running tasks carry on.")
    elif pid:
        print(f"The queue is running as process {pid}.")
    else:
        print("The queue is not running. It starts when a job needs it.")
