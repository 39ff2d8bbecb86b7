"""`gpulane cluster`: draft, render, plan, apply and revert a cluster file, and list its applies."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpulane.cli.arguments import add_json, add_target
from gpulane.cli.output import client_for, interrupt_on_hangup, print_json, say, warn
from gpulane.cli.plans import show_history, show_plan, show_skipped
from gpulane.errors import BadInput

if TYPE_CHECKING:
    from gpulane.client.cluster.reports import ClusterPlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(handler: Callable[..., object], summary: str) -> argparse.ArgumentParser:
        name = handler.__name__.lstrip("_")
        own = actions.add_parser(name, help=summary, description=f"{summary}.")
        own.set_defaults(handler=handler)
        add_json(own)
        if name != "init":
            own.add_argument("file", metavar="FILE", help="The cluster file")
        return own

    init = action(_init, "Draft a cluster file from this node, a target or a saved GPU report")
    init.add_argument(
        "file", nargs="?", metavar="FILE", help="Write it here instead of printing it"
    )
    add_target(init)
    init.add_argument("--from", dest="report", metavar="REPORT", help="Saved output of nvidia-smi")
    init.add_argument("--scheduler", metavar="NAME", help="The scheduler to set up")
    render = action(
        _render, "Write the install files and the scheduler's configuration to a folder"
    )
    render.add_argument("--out", required=True, metavar="DIR", help="The folder to write to")
    plan = action(_plan, "Show how the live cluster differs from the file")
    plan.add_argument("--exit-code", action="store_true", help="Exit with 1 if it differs")
    apply = action(_apply, "Show the plan, ask, and make its changes")
    revert = action(_revert, "Undo what apply did, and keep later edits")
    history = action(_history, "List what each apply did")
    apply.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="KIND",
        help="Consent to a kind of consequence: access, names, lockout or unchecked",
    )
    revert.add_argument("--last", action="store_true", help="Undo only the last apply")
    for own in (plan, apply, revert, history):
        own.add_argument("--full", action="store_true", help="Show every line of every change")
        own.add_argument(
            "--hosts", action="append", default=[], help="Only these hosts, such as gpu[1-2]"
        )
    for own in (apply, revert):
        own.add_argument("-y", "--yes", action="store_true", help="Don't ask")
        own.add_argument(
            "--timeout", metavar="TIME", help="Skip a node whose jobs don't end within this time"
        )


def run(arguments: argparse.Namespace) -> int | None:
    code: int | None = arguments.handler(arguments)
    return code


def _init(arguments: argparse.Namespace) -> None:
    from gpulane.client.cluster.api import init_cluster

    if arguments.file and os.path.lexists(arguments.file):
        raise BadInput("this file exists already", where=arguments.file, fix="Give a new name.")
    client = None if arguments.report else client_for(arguments)
    text = init_cluster(
        on=arguments.on, report=arguments.report, scheduler=arguments.scheduler, client=client
    )
    if arguments.file:
        with open(arguments.file, "x", encoding="utf-8") as file:
            file.write(text)
    if arguments.json:
        print_json({"file": arguments.file, "text": text})
    else:
        print(arguments.file or text.rstrip("\n"))


def _render(arguments: argparse.Namespace) -> None:
    from gpulane.client.cluster.api import render_cluster

    rendering = render_cluster(arguments.file, arguments.out)
    paths = [os.path.join(arguments.out, name) for name in rendering.files]
    if arguments.json:
        print_json({"files": paths, "warnings": rendering.warnings})
    else:
        warn(rendering.warnings)
        print("\n".join(paths))


def _plan(arguments: argparse.Namespace) -> int:
    from gpulane.client.cluster.api import plan_cluster

    plan = plan_cluster(arguments.file, hosts=arguments.hosts)
    if arguments.json:
        print_json(plan)
    else:
        show_plan(plan, full=arguments.full)
    return int(arguments.exit_code and (bool(plan.steps) or _has_missed(plan)))


def _apply(arguments: argparse.Namespace) -> int:
    from gpulane.client.cluster.api import apply_cluster

    interrupt_on_hangup()
    plan = apply_cluster(
        arguments.file,
        confirm=lambda plan: _confirm(plan, arguments),
        hosts=arguments.hosts,
        allow=arguments.allow,
        timeout=arguments.timeout,
        on_progress=say,
    )
    return _conclude(plan, arguments, "Applied. 'gpulane verify' proves that the GPUs work.")


def _revert(arguments: argparse.Namespace) -> int:
    from gpulane.client.cluster.api import revert_cluster

    interrupt_on_hangup()
    plan = revert_cluster(
        arguments.file,
        confirm=lambda plan: _confirm(plan, arguments),
        hosts=arguments.hosts,
        last=arguments.last,
        timeout=arguments.timeout,
        on_progress=say,
    )
    ending = "Reverted, except for what is kept above." if plan.kept else "Reverted."
    return _conclude(plan, arguments, ending) or int(bool(plan.kept))


def _history(arguments: argparse.Namespace) -> None:
    from gpulane.client.cluster.api import cluster_history

    history = cluster_history(arguments.file, hosts=arguments.hosts)
    if arguments.json:
        print_json(history)
    else:
        show_history(history, full=arguments.full)


def _confirm(plan: ClusterPlan, arguments: argparse.Namespace) -> bool:
    """Show the plan, and ask whether to carry it out, unless --yes has answered."""
    if arguments.json and not arguments.yes:
        raise BadInput(
            "--json can't show a plan and ask", fix="Read 'cluster plan', then add --yes."
        )
    if not arguments.json:
        show_plan(plan, full=arguments.full)
        sys.stdout.flush()
    if arguments.yes:
        return True
    print("Make these changes? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise BadInput(
            "there was no answer, so nothing was changed", fix="--yes skips the question."
        )
    return answer.strip().lower() in ("y", "yes")


def _conclude(plan: ClusterPlan, arguments: argparse.Namespace, ending: str) -> int:
    """Print how an apply or a revert ended.

    The exit code is 1 if its plan was declined, or if it missed a node that is in service.
    """
    if arguments.json:
        print_json(plan)
    elif plan.is_done:
        show_skipped(plan.skipped)
        print(ending)
    elif plan.steps:
        print("Nothing was changed.")
    else:
        show_plan(plan, full=arguments.full)
    return int((bool(plan.steps) and not plan.is_done) or _has_missed(plan))


def _has_missed(plan: ClusterPlan) -> bool:
    return any(host.is_in_service for host in plan.skipped)
