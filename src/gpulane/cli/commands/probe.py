"""`gpulane probe`: compute on each visible GPU."""

from __future__ import annotations

import argparse
import sys

from gpulane.checks.probe.judging import judge_deep, with_twins_warnings
from gpulane.checks.probe.record import Record
from gpulane.checks.probe.run import checked_options, run_probe, script
from gpulane.cli.arguments import add_json
from gpulane.cli.check_report import add_size
from gpulane.cli.deep_flags import add_deep
from gpulane.cli.output import (
    coloured,
    interrupt_on_hangup,
    is_terminal,
    print_json,
    print_table,
    say,
)
from gpulane.client.plain_text import printable
from gpulane.gpu.symptoms import symptoms_in

_HEADINGS = ("GPU", "NAME", "MEMORY", "CAPABILITY", "RESULT", "TIME", "UUID")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--list", action="store_true", help="List the GPUs without computing")
    add("--reach", action="store_true", help="Also list those that CUDA_VISIBLE_DEVICES hides")
    add(
        "--timeout",
        default="60s",
        metavar="TIME",
        help="The time limit of each driver call (default: 60s)",
    )
    add_size(parser)
    add_deep(parser)
    add("--script", action="store_true", help="Print the probe as one file, to run elsewhere")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    options = checked_options(
        arguments.size,
        arguments.timeout,
        arguments.deep,
        arguments.burn,
        compute=not arguments.list,
        reach=arguments.reach,
    )
    if arguments.script:
        print(script(options), end="")
        return 0
    interrupt_on_hangup()  # so that a burn ends with this command
    if options.deep and is_terminal(sys.stderr):
        say(f"Running the deep tests {', '.join(options.deep)}, which can take minutes.")
    record = run_probe(options)
    if arguments.json:
        print_json(with_twins_warnings(record))
    else:
        _print(record)
        _print_deep(record, options.deep)
    for problem in _problems(record):
        advice = [f"{cause} {fix}" for cause, fix in symptoms_in(problem)]
        say("\n  ".join([problem, *advice]))
    return 0 if record.ok else 1


def _print(record: Record) -> None:
    facts = {"driver": record.driver, "CUDA": record.cuda, "CPUs": _ranges(record.cpus)}
    known = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    print(printable(f"{record.host}: {known}"))
    rows = [
        (
            number,
            gpu.model,
            gpu.memory_mib and f"{gpu.memory_mib:,} MiB",
            gpu.capability,
            gpu.status,
            gpu.seconds and f"{gpu.seconds:.3f} s",
            gpu.uuid,
        )
        for number, gpu in enumerate(record.gpus)
    ]
    if rows:
        print_table(_HEADINGS, rows)
    if record.reachable is not None:
        print(f"Without CUDA_VISIBLE_DEVICES: {', '.join(record.reachable) or 'none'}")


def _print_deep(record: Record, tests: tuple[str, ...]) -> None:
    numbers = {gpu.uuid: number for number, gpu in enumerate(record.gpus)}
    if findings := judge_deep([record], tests):
        print()
    for found in findings:
        place = f"GPU {numbers[found.gpu]}"
        print(f"{coloured(found.status)}  {found.test:<6}  {place}: {printable(found.message)}")
        if found.fix:
            print(f"{'':14}Fix: {found.fix}")


def _problems(record: Record) -> list[str]:
    """Each GPU's error, or why none is visible."""
    if record.gpus:
        return [f"GPU {number}: {gpu.error}" for number, gpu in enumerate(record.gpus) if gpu.error]
    visible = record.cuda_visible_devices
    reason = record.error or record.nvml_error
    if not reason and visible is not None:
        reason = f"CUDA_VISIBLE_DEVICES is '{visible}'"
    problem = f"no GPU is visible: {reason}" if reason else "no GPU is visible"
    return [f"{problem}. 'gpulane doctor' tells more."]


def _ranges(numbers: tuple[int, ...]) -> str:
    """Sorted numbers as ranges, such as 0-3,8."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
