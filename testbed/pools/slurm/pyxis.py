"""Gives the pool stand-ins for Pyxis and enroot in the place of Apptainer."""

import shutil
from pathlib import Path

from testbed import image, registry
from testbed.batch import CARDS
from testbed.bed import REPOSITORY, Bed
from testbed.install import apt, cached
from testbed.pools.slurm import enroot

PLUG_IN = "/usr/local/lib/spank_pyxis.so"
PROGRAMS = {"enroot": "/usr/bin/enroot", "pyxis_task": "/usr/local/libexec/pyxis-task"}
# As NVIDIA's CUDA images have them.
CUDA_VARIABLES = ("NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility")
_PROGRAM = """\
#!/usr/bin/python3 -IB
import sys
sys.path.insert(0, {repository!r})
from testbed.pools.slurm.{module} import main
main()
"""


def install() -> Path:
    """Give the test image as a squashfs file."""
    apt("gcc", "libc6-dev", "libslurm-dev", "python3", "squashfs-tools")
    registry.install()
    files = image.folder()

    def build(cache: Path) -> None:
        shutil.copytree(files, cache / "root", symlinks=True)
        enroot.pack(cache / "root", cache / "test.sqsh", [f"PATH={image.PATH}", *CUDA_VARIABLES])
        shutil.rmtree(cache / "root")

    return cached(f"{files.parent.name}-sqsh", build) / "test.sqsh"


def offer(bed: Bed) -> None:
    """Call this before Slurm's daemons start."""
    source = Path(__file__).with_name("pyxis.c")
    bed.admin(["cc", "-D_GNU_SOURCE", "-Wall", "-shared", "-fPIC", "-o", PLUG_IN, source])
    bed.write("/etc/slurm/plugstack.conf", f"required {PLUG_IN}\n")
    for module, path in PROGRAMS.items():
        bed.write(path, _PROGRAM.format(repository=str(REPOSITORY), module=module), 0o755)
    puller = Path("/usr/local/bin/apptainer")
    real = bed.admin(["readlink", puller]).strip()
    bed.write(enroot.APPTAINER, f'#!/bin/sh\nexec {real} "$@"\n', 0o755)
    bed.admin(["rm", puller, puller.with_name("singularity")])
    for host in CARDS:
        registry.start(bed, host)
    bed.env["TEST_IMAGE"] = str(install())
    del bed.env["TEST_CVMFS_IMAGE"]
