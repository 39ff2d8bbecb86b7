"""Docker, used by a member of the docker group, with a stand-in for NVIDIA's hook."""

import shlex
import sys

from testbed import image
from testbed.bed import REPOSITORY, Bed
from testbed.install import apt
from testbed.runtime import ENGINE_SITES, IMPORT_OPTIONS, RuntimePool

HOOK = "/usr/bin/nvidia-container-runtime-hook"


def write_hook(bed: Bed) -> None:
    command = ["env", f"PYTHONPATH={REPOSITORY}", sys.executable, "-Bm", "testbed.gpu_hook"]
    bed.write(HOOK, f"#!/bin/sh\nexec /usr/bin/{shlex.join(command)}\n", 0o755)


def start_daemon(bed: Bed, host: str | None = None) -> None:
    no_network = ["--bridge=none", "--iptables=false", "--ip-masq=false"]
    bed.daemon("dockerd", ["dockerd", f"--data-root={bed.dir}/docker", *no_network], host=host)


class Docker(RuntimePool):
    cgroups = True
    sites = ENGINE_SITES

    def install_runtime(self) -> None:
        apt("docker.io")

    def start_runtime(self) -> None:
        bed = self.bed
        bed.admin(f"rm -rf /etc/docker {HOOK}; usermod -aG docker {bed.user}")
        if not bed.bare:
            write_hook(bed)
        start_daemon(bed)
        bed.wait_for("dockerd", lambda: bed.run(["docker", "version"]).returncode == 0)
        bed.admin(["docker", "import", *IMPORT_OPTIONS, image.archive(), image.NAME])
        bed.env["TEST_IMAGE"] = image.NAME


POOL = Docker
