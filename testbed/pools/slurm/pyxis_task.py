"""Starts a Slurm task in a container, by Pyxis's rules for mounts, variables and the folder."""

import argparse
import fcntl
import hashlib
import os
import sys
import tempfile
from pathlib import Path

from testbed.pools.slurm import enroot

_DROPPED = ("LANG", "LANGUAGE", "LC_ALL")


def main() -> None:
    options = _parser().parse_args()
    root = _unpacked(options.container_image)
    kept = ",".join(options.container_env).split(",")
    job = {name: text for name, text in os.environ.items() if name in kept or name not in _DROPPED}
    image = enroot.variables_in((root / "etc/environment").read_text())
    mounts = [_mount(entry) for entry in ",".join(options.container_mounts).split(",") if entry]
    if options.mount_home:
        image["HOME"] = "/root" if options.remap_root else job["HOME"]
        mounts.insert(0, (job["HOME"], image["HOME"], ()))
    if "SLURM_STEP_ID" not in job:
        mounts.append((options.command[0], options.command[0], ["ro"]))  # The batch script.
    variables = job | image | {name: job[name] for name in kept if name in job}
    enroot.enter(
        root,
        mounts,
        variables,
        is_writable=options.writable,
        as_root=options.remap_root,
        is_temporary=True,
    )
    try:
        os.chdir(options.container_workdir)
    except OSError as error:
        sys.exit(f"pyxis: couldn't chdir to {options.container_workdir}: {error.strerror}")
    try:
        os.execvpe(options.command[0], options.command, variables)
    except OSError as error:
        print(f"error: execve(): {options.command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(error.errno)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pyxis")
    for name in ("image", "name", "workdir"):
        parser.add_argument(f"--container-{name}", default="/")
    for name in ("mounts", "env"):
        parser.add_argument(f"--container-{name}", action="append", default=[])
    for key, on, off in (
        ("mount_home", "--container-mount-home", "--no-container-mount-home"),
        ("remap_root", "--container-remap-root", "--no-container-remap-root"),
        ("writable", "--container-writable", "--container-readonly"),
    ):
        parser.add_argument(on, dest=key, action="store_true")
        parser.add_argument(off, dest=key, action="store_false")
    parser.add_argument("--no-container-entrypoint", action="store_true")
    parser.add_argument("command", nargs="+")
    return parser


def _mount(entry: str) -> enroot.Mount:
    source, destination, flags = [*entry.split(":", 2), "", ""][:3]
    if not os.path.exists(source):
        sys.exit(f"pyxis: --container-mounts: source path does not exist: {source}")
    return source, destination or source, flags.split("+")


def _unpacked(image: str) -> Path:
    """The image as a folder, which this node's later tasks use too."""
    is_file = image.startswith((".", "/"))
    key = os.path.abspath(image) if is_file else image
    root = enroot.DATA / f".pyxis-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
    enroot.DATA.mkdir(mode=0o700, exist_ok=True)
    with (enroot.DATA / ".lock").open("w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            file = Path(image) if is_file else Path(scratch, "image")
            if not is_file:
                print(f"pyxis: importing docker image: {image}", file=sys.stderr)
                enroot.pull(f"docker://{image.removeprefix('docker://')}", file)
            enroot.unpack(file, root)
    return root
