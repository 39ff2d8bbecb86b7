"""Print a cluster's plans and history."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpulane.cli.output import coloured, warn
from gpulane.client.plain_text import printable
from gpulane.cluster.hosts import by_text, compress

if TYPE_CHECKING:
    from gpulane.client.cluster.reports import ClusterHistory, ClusterPlan, ClusterStep, SkippedHost

_SHOWN_LINES = 12  # of a file that is made or removed whole
_SIGN_COLOURS = {"+": "32", "-": "31"}


def show_plan(plan: ClusterPlan, *, full: bool) -> None:
    """Print the consequences, and then the steps."""
    if plan.steps:
        print("Consequences:")
        for consequence in plan.consequences:
            print(f"  - {printable(consequence.text)}")
            if consequence.needs_consent:
                print(f"    {coloured(f'This needs --allow {consequence.kind}', '31')}")
        if not plan.consequences:
            print("  - Nobody gains access, no name stops working, and nothing restarts.")
        print()
    warn(plan.warnings)
    _show_steps(plan.steps, full=full)
    show_skipped(plan.skipped)
    for text in plan.kept:
        print(f"kept: {printable(text)}")
    for text in plan.lasting:
        print(f"can't be undone: {printable(text)}")
    if not plan.steps:
        print("Nothing to change on the other nodes." if plan.skipped else "Nothing to change.")


def show_skipped(skipped: Iterable[SkippedHost]) -> None:
    for reason, hosts in by_text({one.host: one.reason for one in skipped}).items():
        print(f"skipped: {hosts}: {printable(reason)}")


def show_history(history: ClusterHistory, *, full: bool) -> None:
    """Print each apply with its steps, or with `full` the lines that it changed."""
    for number, past in enumerate(history.applies, 1):
        origin = f"{past.user} applied {past.file}" if past.user else "earlier applies"
        when = past.started[:19].replace("T", " ")
        print(coloured(printable(f"{number}. {when} UTC, {origin}: {past.outcome}"), "1"))
        if full and past.changes:
            _show_steps(past.changes, full=True)
            continue
        texts = {host: ", ".join(steps) for host, steps in past.steps.items()}
        for text, hosts in by_text(texts).items():
            print(f"    {hosts}: {printable(text)}")
    show_skipped(history.skipped)
    if not history.applies:
        print("The journals list no apply.")


def _show_steps(steps: Sequence[ClusterStep], *, full: bool) -> None:
    """Print each step once, with all the hosts that share it."""
    alike: dict[tuple[object, ...], list[ClusterStep]] = {}
    for step in steps:
        key = step.action, step.name, step.effect, step.drains, step.difference, step.remarks
        alike.setdefault(key, []).append(step)
    shown: dict[tuple[str, tuple[str, ...]], str] = {}  # by difference, its first hosts
    for same in alike.values():
        step, hosts = same[0], compress(dict.fromkeys(step.host for step in same))
        print(_headline(hosts, step))
        for remark in step.remarks:
            print(f"    {printable(remark)}")
        first = shown.setdefault((step.name, step.difference), hosts)
        if step.difference and first != hosts:
            print(f"    the same as on {first}")
        else:
            _show_difference(step, full=full)


def _headline(hosts: str, step: ClusterStep) -> str:
    marks: list[str] = [step.effect] if step.effect else []
    if step.drains and step.name != "drain":
        marks.append("once drained and idle")
    what = step.name if step.action == "run" else f"{step.action} {step.name}"
    marked = f"  [{coloured(', '.join(marks), '33')}]" if marks else ""
    return f"{coloured(hosts, '1')}: {printable(what)}{marked}"


def _show_difference(step: ClusterStep, *, full: bool) -> None:
    """Print the lines that go and come: all of an edit, and the start of a whole file."""
    shown = step.difference if full or step.action == "edit" else step.difference[:_SHOWN_LINES]
    for line in shown:
        print(f"    {coloured(printable(line, keep=chr(9)), _SIGN_COLOURS[line[0]])}")
    if len(shown) < len(step.difference):
        print(f"    and {len(step.difference) - len(shown)} more lines, which --full shows")
