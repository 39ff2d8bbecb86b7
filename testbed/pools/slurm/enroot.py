"""Stands in for NVIDIA's enroot, which neither Debian nor conda-forge has.

It has the commands import, create, list, remove and start, with enroot's default settings. As
there, a container is a user and mount namespace that the command's own process enters. Apptainer
pulls the images.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed import linux
from testbed.hosts import DESCRIPTION, DRIVER

APPTAINER = "/usr/local/libexec/enroot-puller"
DATA = Path(f"/tmp/enroot-data-{os.getuid()}")
SYSTEM_MOUNTS = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/resolv.conf")
RC = """\
cd / || exit 1
if [ $# -gt 0 ]; then exec "$@"; else exec /bin/sh; fi
"""
_TOOLS = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

Mount = tuple[str, str, Sequence[str]]
"""The source, the destination and the flags."""


def pack(root: Path, output: Path, variables: Sequence[str]) -> None:
    """Make an image of a folder, with the two files in which enroot keeps an image's settings."""
    (root / "etc/environment").write_text("".join(f"{line}\n" for line in variables))
    (root / "etc/rc").write_text(RC)
    _tool("mksquashfs", root, output, "-all-root", "-quiet", "-no-progress", "-noD", "-noF")


def pull(uri: str, output: Path) -> None:
    if not (found := re.fullmatch(r"docker://(?:([^#/]+)#)?([a-z0-9/._-]+(?::[\w.:-]+)?)", uri)):
        sys.exit(f"[ERROR] Invalid image reference: {uri}")
    if output.exists():
        sys.exit(f"[ERROR] File already exists: {output}")
    name = f"docker://{found[1] or 'docker.io'}/{found[2].replace(':sha256:', '@sha256:')}"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        folders = [f"APPTAINER_{kind}DIR={scratch}" for kind in ("CACHE", "CONFIG")]
        _tool("env", *folders, APPTAINER, "--quiet", "build", "--sandbox", root, name)
        settings = ". .singularity.d/env/10-docker2singularity.sh; unset PWD; exec /usr/bin/env"
        listed = subprocess.check_output(["/bin/sh", "-c", settings], cwd=root, env={}, text=True)
        pack(root, output, listed.splitlines())


def unpack(image: Path, root: Path) -> None:
    if not image.is_file():
        sys.exit(f"[ERROR] No such file or directory: {image}")
    if root.exists():
        sys.exit(f"[ERROR] File already exists: {root}")
    root.parent.mkdir(mode=0o700, exist_ok=True)
    _tool("unsquashfs", "-quiet", "-no-progress", "-no-xattrs", "-d", root, image)


def _tool(*argv: str | Path) -> None:
    done = subprocess.run(argv, env=_TOOLS, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if done.returncode:
        sys.exit(f"[ERROR] {argv[0]} exited with return code {done.returncode}")


def variables_in(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([A-Za-z_]\w*)=(.*)$", text))


def enter(
    image: Path,
    mounts: Sequence[Mount],
    variables: Mapping[str, str],
    *,
    is_writable: bool,
    as_root: bool,
    is_temporary: bool = False,
) -> None:
    """Move this process into a container. What is written to a temporary one ends with it."""
    uid, gid = os.getuid(), os.getgid()
    linux.unshare(linux.NEW_USER | linux.NEW_MOUNT)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{0 if as_root else uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{0 if as_root else gid} {gid} 1")
    root = _under_layer(image) if is_temporary else image
    linux.bind(root, root)
    linux.mount("tmpfs", root / "tmp", "tmpfs")
    for mount in [*((path, path, ()) for path in SYSTEM_MOUNTS), *_driver(variables), *mounts]:
        _bind(root, *mount)
    if not is_writable:
        _make_read_only(root)
    linux.change_root(root)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)


def _under_layer(image: Path) -> Path:
    layers = DATA / ".layers"
    layers.mkdir(exist_ok=True)
    linux.mount("tmpfs", layers, "tmpfs")
    upper, work, root = layers / "upper", layers / "work", layers / "root"
    for folder in (upper, work, root):
        folder.mkdir()
    folders = f"lowerdir={image},upperdir={upper},workdir={work}"
    linux.mount("overlay", root, "overlay", data=folders)
    return root


def _driver(variables: Mapping[str, str]) -> list[Mount]:
    """What NVIDIA's hook brings in. It hides no card, since the container has the host's /dev."""
    settings = {**variables, **os.environ}
    if (settings.get("NVIDIA_VISIBLE_DEVICES") or "void") == "void":
        return []
    wanted = (settings.get("NVIDIA_DRIVER_CAPABILITIES") or "utility").split(",")
    patterns = {"compute": ["lib/libcuda*"], "utility": ["lib/libnvidia-ml*", "bin/*"]}
    chosen = [one for name in patterns if {name, "all"} & {*wanted} for one in patterns[name]]
    files = [path for pattern in chosen for path in DRIVER.glob(pattern)]
    mounts = [(str(path), f"/usr/{path.relative_to(DRIVER)}", ()) for path in files]
    return [*mounts, (str(DESCRIPTION), str(DESCRIPTION), ())]


def _bind(root: Path, source: str, destination: str, flags: Sequence[str]) -> None:
    point = root / destination.lstrip("/")
    if not os.path.exists(source):
        sys.exit(f"enroot-mount: failed to mount: {source} at {point}: No such file or directory")
    if not point.exists():
        point.parent.mkdir(parents=True, exist_ok=True)
        point.mkdir() if os.path.isdir(source) else point.touch()
    linux.mount(source, point, flags=linux.BIND | linux.RECURSIVE)
    if "ro" in flags:
        _make_read_only(point)


def _make_read_only(point: Path) -> None:
    locked = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    linux.mount("", point, flags=linux.BIND | linux.REMOUNT | linux.READ_ONLY | locked)


def _configured(conf: str | None, function: str, root: Path) -> str:
    """What a function of the --conf script prints."""
    script = f'. "$1"; ! declare -F {function} >/dev/null || {function}'
    env = os.environ | {"ENROOT_ENVIRON": str(root / "etc/environment")}
    argv = ["/bin/bash", "-euc", script, "enroot", conf or os.devnull]
    return os.fsdecode(subprocess.check_output(argv, env=env, stdin=subprocess.DEVNULL))


def _fstab_entry(line: str) -> Mount:
    source, destination, *rest = (
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split()
    )
    return source, destination, ",".join(rest).split(",")


def _start(options: argparse.Namespace) -> None:
    root = DATA / options.name
    if not root.is_dir():
        sys.exit(f"[ERROR] No such file or directory: {root}")
    settings = [(root / "etc/environment").read_text(), _configured(options.conf, "environ", root)]
    settings += [one if "=" in one else f"{one}={os.getenv(one, '')}" for one in options.env]
    variables = variables_in("\n".join(settings))
    lines = _configured(options.conf, "mounts", root).splitlines()
    lines += [mount.replace(":", " ") for mount in options.mount]
    rc = os.memfd_create("rc", 0)
    os.write(rc, Path(options.rc or root / "etc/rc").read_bytes())
    mounts = [_fstab_entry(line) for line in lines]
    enter(root, mounts, variables, is_writable=options.rw, as_root=options.root)
    os.execve("/bin/sh", ["sh", f"/proc/self/fd/{rc}", *options.command], variables)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="enroot")
    verbs = parser.add_subparsers(dest="verb", required=True)
    importing, create, remove, start = map(
        verbs.add_parser, ["import", "create", "remove", "start"]
    )
    verbs.add_parser("list")
    importing.add_argument("-o", "--output", type=Path, required=True)
    importing.add_argument("uri")
    create.add_argument("-n", "--name", required=True)
    create.add_argument("image", type=Path)
    remove.add_argument("-f", "--force", action="store_true", required=True)
    remove.add_argument("name")
    start.add_argument("-c", "--conf")
    start.add_argument("--rc")
    start.add_argument("-e", "--env", action="append", default=[])
    start.add_argument("-m", "--mount", action="append", default=[])
    start.add_argument("-r", "--root", action="store_true")
    start.add_argument("-w", "--rw", action="store_true")
    start.add_argument("name")
    start.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def main() -> None:
    options = _parser().parse_args()
    if options.verb == "import":
        pull(options.uri, options.output)
    elif options.verb == "create":
        unpack(options.image, DATA / options.name)
    elif options.verb == "list":
        sys.stdout.writelines(f"{root.name}\n" for root in sorted(DATA.glob("[!.]*")))
    elif options.verb == "start":
        _start(options)
    elif (DATA / options.name).is_dir():
        shutil.rmtree(DATA / options.name)
    else:
        sys.exit(f"[ERROR] No such file or directory: {DATA / options.name}")
