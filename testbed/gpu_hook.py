"""Stands in for nvidia-container-runtime-hook: puts the GPUs that Docker names into a container."""

import json
import shutil
import sys
from pathlib import Path

from testbed import driver
from testbed.hosts import DESCRIPTION, DRIVER


def main() -> None:
    bundle = Path(json.load(sys.stdin)["bundle"])
    spec = json.loads((bundle / "config.json").read_text())
    environment = dict(entry.partition("=")[::2] for entry in spec["process"]["env"])
    wanted = environment.get("NVIDIA_VISIBLE_DEVICES", "void")
    if wanted in ("", "void"):
        return
    root = bundle / spec["root"]["path"]
    description = root / DESCRIPTION.relative_to("/")
    description.parent.mkdir(parents=True, exist_ok=True)
    description.write_text(_described(wanted))
    shutil.copytree(DRIVER / "lib", root / "usr/lib", dirs_exist_ok=True)
    shutil.copytree(DRIVER / "bin", root / "usr/bin", dirs_exist_ok=True)


def _described(wanted: str) -> str:
    host = DESCRIPTION.read_text()
    if wanted == "all":
        return host
    devices = [] if wanted == "none" else wanted.split(",")
    for device in devices:
        if driver.restrict(host, [device]) == driver.restrict(host, []):
            sys.exit(f"nvidia-container-cli: device error: {device}: unknown device")
    return host if devices and Path("/dev/dxg").exists() else driver.restrict(host, devices)


if __name__ == "__main__":
    main()
