"""`gpulane why`."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_job, add_json
from gpulane.cli.output import client_for, print_json
from gpulane.client.plain_text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    why = client_for(arguments).why(arguments.job)
    if arguments.json:
        print_json(why)
        return
    lines = list(why.reasons)
    if why.simulated:
        lines.append("Its GPUs are simulated.")
    if why.log_tail:
        lines += ["", f"The end of {why.log}:", *(f"  {line}" for line in why.log_tail.split("\n"))]
    if why.fixes:
        lines += ["", "What to do:", *(f"  {fix}" for fix in why.fixes)]
    print(printable("\n".join(lines), keep="\n\t"))
