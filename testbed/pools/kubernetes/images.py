"""The images that the node holds: one layer, the test image's files, under several names.

One has a second layer, which takes away the shell and its tools.
"""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from testbed import image
from testbed.install import call

PAUSE = "localhost/pause:1"
BUSYBOX = "docker.io/library/busybox:stable"
# What gpulane uses for a job that names no image, and for moving files.
DEFAULTS = ("docker.io/library/python:3.12-slim", "docker.io/library/busybox:stable-musl")
CUDA = "docker.io/nvidia/cuda:8.0-runtime"
SHELL_LESS = "localhost/shell-less:1"
PATH = f"PATH={image.PATH}"
IDLE = 'trap "exit 0" TERM INT; sleep 2147483647 & wait'
SETTINGS = {
    (image.NAME, BUSYBOX, *DEFAULTS): {"Env": [PATH], "Cmd": ["sh"]},
    (CUDA,): {"Env": [PATH, "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": ["sh"]},
    (SHELL_LESS,): {"Env": [PATH], "Cmd": ["python3"]},
    (PAUSE,): {"Env": [PATH], "Cmd": ["sh", "-c", IDLE]},
}


def write_archive(path: Path) -> None:
    """Write all the images as one archive in Docker's format."""
    members = {"layer.tar": image.archive().read_bytes(), "less.tar": _tar({".wh.bin": b""})}
    digests = {name: f"sha256:{hashlib.sha256(data).hexdigest()}" for name, data in members.items()}
    common = {"os": "linux", "architecture": call(["dpkg", "--print-architecture"]).strip()}
    manifest = []
    for index, (names, settings) in enumerate(SETTINGS.items()):
        layers = ["layer.tar", "less.tar"] if SHELL_LESS in names else ["layer.tar"]
        rootfs = {"type": "layers", "diff_ids": [digests[layer] for layer in layers]}
        described = {**common, "rootfs": rootfs, "config": settings}
        members[f"{index}.json"] = json.dumps(described).encode()
        manifest.append({"Config": f"{index}.json", "RepoTags": names, "Layers": layers})
    members["manifest.json"] = json.dumps(manifest).encode()
    path.write_bytes(_tar(members))


def _tar(members: dict[str, bytes]) -> bytes:
    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return written.getvalue()
