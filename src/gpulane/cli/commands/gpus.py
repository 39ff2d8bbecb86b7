"""`gpulane gpus`: list a target's GPUs, or those in a saved report."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_json, add_target
from gpulane.cli.output import client_for, print_json, print_table, say
from gpulane.client.files import read_gpu_report
from gpulane.client.plain_text import printable
from gpulane.gpu.card import Gpu, Host
from gpulane.job.units import counted

_HEADINGS = ("GPU", "NAME", "MEMORY", "CAPABILITY", "STATE", "USED", "USE", "UUID", "HELD BY")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    add_json(parser)
    parser.add_argument(
        "--from",
        dest="report",
        metavar="FILE",
        help="Read saved output of nvidia-smi or a scheduler's GPU discovery; - is standard input",
    )


def run(arguments: argparse.Namespace) -> None:
    hosts = (
        read_gpu_report(arguments.report, on_notice=say)
        if arguments.report
        else client_for(arguments).gpus(arguments.on)
    )
    if arguments.json:
        print_json({"hosts": hosts})
        return
    for number, host in enumerate(hosts):
        if number:
            print()
        print(printable(_headline(host)))
        if host.gpus:
            print_table(_HEADINGS, map(_row, host.gpus))
    if not arguments.report and not any(host.gpus for host in hosts):
        print(
            "No GPUs were found. To try gpulane without one, add --simulate T4:2 to a command."
            if client_for(arguments).target(arguments.on).scheduler == "local"
            else "This target tells of no GPUs."
        )


def _headline(host: Host) -> str:
    """A host's name, its number of GPUs and its versions."""
    kind = "simulated GPU" if host.simulated else "GPU"
    parts = [counted(len(host.gpus), kind)]
    if any(gpu.state in ("free", "busy") for gpu in host.gpus):
        parts.append(f"{sum(gpu.state == 'free' for gpu in host.gpus)} free")
    if host.driver:
        parts.append(f"driver {host.driver}")
    if host.cuda:
        parts.append(f"CUDA {host.cuda}")
    if host.no_access:
        parts.append(host.no_access)
    return (f"{host.host}: " if host.host else "") + ", ".join(parts)


def _row(gpu: Gpu) -> tuple[object, ...]:
    return (
        gpu.index,
        gpu.name,
        gpu.memory_mib and f"{gpu.memory_mib:,} MiB",
        gpu.capability,
        "drained" if gpu.drained else gpu.state,
        None if gpu.used_mib is None else f"{gpu.used_mib:,} MiB",
        None if gpu.utilization is None else f"{gpu.utilization}%",
        gpu.uuid,
        gpu.holder,
    )
