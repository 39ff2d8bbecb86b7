"""`gpulane image`."""

from __future__ import annotations

import argparse
import shlex

from gpulane.cli.arguments import add_json
from gpulane.cli.output import print_json
from gpulane.client.files import build_image
from gpulane.client.images import build_command, image_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    build = actions.add_parser("build", help="Build an image from a definition file")
    build.add_argument("definition", metavar="FILE.def")
    build.add_argument(
        "path", nargs="?", metavar="IMAGE", help="Where to put it (default: FILE.sif, or FILE)"
    )
    build.add_argument("-o", "--output", metavar="IMAGE", help="The same as IMAGE")
    build.add_argument(
        "--sandbox", action="store_true", help="Build a folder instead of a file, as for CVMFS"
    )
    build.add_argument("--force", action="store_true", help="Replace an existing image")
    build.add_argument(
        "--dry-run", action="store_true", help="Print Apptainer's command and build nothing"
    )
    add_json(build)


def run(arguments: argparse.Namespace) -> None:
    definition, sandbox = arguments.definition, arguments.sandbox
    path = image_path(definition, arguments.output or arguments.path, sandbox=sandbox)
    if arguments.dry_run:
        print(shlex.join(build_command(definition, path, sandbox=sandbox)))
        return
    build_image(definition, path, sandbox=sandbox, force=arguments.force)
    if arguments.json:
        print_json({"image": path, "sandbox": sandbox})
    else:
        print(path)
