"""Rootless Podman, which finds the GPUs through a CDI specification."""

import json
from pathlib import Path

from testbed import driver, hosts, image
from testbed.errors import BedError
from testbed.install import apt
from testbed.runtime import (
    CARDS,
    ENGINE_SITES,
    IMPORT_OPTIONS,
    ONE_DEVICE,
    RuntimePool,
    allow_user_namespaces,
)

SETTINGS = """\
[containers]
netns = "none"
keyring = false
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def _mount(source: Path, target: Path) -> dict[str, object]:
    return {"hostPath": str(source), "containerPath": str(target), "options": ["ro", "bind"]}


class Podman(RuntimePool):
    cgroups = True
    sites = ENGINE_SITES

    def install_runtime(self) -> None:
        apt("podman", "uidmap", "catatonit")

    def start_runtime(self) -> None:
        bed = self.bed
        store, run = bed.dir / "podman", f"/run/user/{bed.uid}"
        allow_user_namespaces(bed)
        bed.admin(f"rm -rf /etc/cdi; install -d -m 700 -o {bed.uid} -g {bed.uid} {store} {run}")
        bed.write("/etc/containers/containers.conf", SETTINGS)
        storage = f'[storage]\ndriver = "overlay"\nrootless_storage_path = "{store}"\n'
        bed.write("/etc/containers/storage.conf", storage)
        bed.env |= {"XDG_RUNTIME_DIR": run, "TEST_IMAGE": image.NAME}
        if not bed.bare:
            self._configure_gpus()
        imported = bed.run(["podman", "import", *IMPORT_OPTIONS, image.archive(), image.NAME])
        if imported.returncode:
            raise BedError(f"Podman could not import the test image:\n{imported.stderr}")

    def _configure_gpus(self) -> None:
        """Name each card by index and by UUID, and all together, as `nvidia-ctk cdi` does."""
        files = self.bed.dir / "cdi"
        driver.write(files, self.description)
        names: dict[str, list[int]] = {"all": []}
        for index, uuid in enumerate(driver.uuids(self.hostname, len(CARDS))):
            if (files / f"gpu{index}").exists():
                names |= {str(index): [index], uuid: [index], "all": [*names["all"], index]}
        if self.bed.site == ONE_DEVICE:
            names = {"all": names["all"]}
        devices = [
            {"name": name, "containerEdits": self._card_edits(files, indices)}
            for name, indices in names.items()
        ]
        copy = hosts.driver_copy(self.bed)
        common = [_mount(path, "/usr" / path.relative_to(copy)) for path in copy.glob("*/*")]
        common.append(_mount(files / "driver", hosts.DESCRIPTION / "driver"))
        spec = {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": devices,
            "containerEdits": {"mounts": common},
        }
        self.bed.write("/etc/cdi/nvidia.json", json.dumps(spec, indent=1))

    def _card_edits(self, files: Path, indices: list[int]) -> dict[str, object]:
        nodes = ["dxg"] if self.bed.site == ONE_DEVICE else [f"nvidia{i}" for i in indices]
        return {
            "deviceNodes": [{"path": f"/dev/{node}"} for node in nodes],
            "mounts": [_mount(files / f"gpu{i}", hosts.DESCRIPTION / f"gpu{i}") for i in indices],
        }


POOL = Podman
