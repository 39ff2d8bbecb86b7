"""`gpulane node`: list a cluster's nodes, take one out of service and bring it back."""

from __future__ import annotations

import argparse

from gpulane.cli.arguments import add_json
from gpulane.cli.deep_flags import add_deep
from gpulane.cli.output import print_json, print_table, say
from gpulane.client.plain_text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpulane.client.cluster.nodes import NodeStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        own = actions.add_parser(name, help=summary, description=f"{summary}.")
        add_json(own)
        own.add_argument("file", metavar="FILE", help="The cluster file")
        return own

    listing = action("list", "Show which GPU nodes and cards are in service")
    listing.add_argument(
        "hosts", nargs="*", metavar="HOST", help="Only these hosts, such as gpu[1-2]"
    )
    drain = action("drain", "Let no more jobs start on a node or a card; running ones carry on")
    back = action("return", "Test a node's cards, and put it back in service if they pass")
    for own in (drain, back):
        own.add_argument("hosts", nargs="+", metavar="HOST", help="Names or ranges: gpu[1-2]")
        own.add_argument(
            "--gpu", metavar="UUID", help="Only this card: a UUID, its start, or index"
        )
    drain.add_argument("--reason", required=True, metavar="TEXT", help="Why, for other admins")
    add_deep(back)


def run(arguments: argparse.Namespace) -> int:
    from gpulane.client.cluster.nodes import drain_nodes, list_nodes, return_nodes

    file, hosts = arguments.file, arguments.hosts
    if arguments.action == "drain":
        nodes = drain_nodes(
            file, hosts, gpu=arguments.gpu, reason=arguments.reason, on_progress=say
        )
    elif arguments.action == "return":
        nodes = return_nodes(
            file,
            hosts,
            gpu=arguments.gpu,
            deep=arguments.deep,
            burn=arguments.burn,
            on_progress=say,
        )
    else:
        nodes = list_nodes(file, hosts, on_progress=say)
    if arguments.json:
        print_json(nodes)
    else:
        print_table(["HOST", "STATE", "GPUS", "REASON"], [_row(node) for node in nodes])
    return 0


def _row(node: NodeStatus) -> list[str | None]:
    working = sum(gpu.state == "in_service" for gpu in node.gpus)
    reasons = [drain.text for drain in node.drains]
    count = f"{working} of {len(node.gpus)}" if node.gpus else None
    return [node.host, node.state.replace("_", " "), count, printable("; ".join(reasons)) or None]
