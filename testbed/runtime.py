"""What the three container pools have in common: one host with four GPUs, and one runtime."""

from abc import abstractmethod
from types import MappingProxyType

from testbed import hosts, image, registry
from testbed.bed import Bed
from testbed.errors import BedError
from testbed.pool import Pool

CARDS = ["T4"] * 4
ONE_DEVICE = "one-gpu-device"
ENGINE_SITES = MappingProxyType(
    {ONE_DEVICE: "As under WSL, /dev/dxg serves all cards, so a container gets all or none."}
)
IMPORT_OPTIONS = [f"--change=ENV PATH={image.PATH}", '--change=CMD ["/bin/sh"]']


class RuntimePool(Pool):
    description: str
    """What the host's driver reports."""

    def install(self) -> None:
        if self.bed.bare and self.bed.name == "apptainer":
            raise BedError("Apptainer has no GPU configuration for --bare to leave out.")
        registry.install()
        self.install_runtime()

    def start(self) -> None:
        bed = self.bed
        bed.env["GPULANE_TARGET"] = "local"
        hosts.hide_other_tools(bed, bed.name)
        self.description = hosts.add_gpus(bed, self.hostname, CARDS, bed.fault)
        if bed.site == ONE_DEVICE:
            bed.admin("rm /dev/nvidia*; mknod -m 666 /dev/dxg c 10 127")
        registry.start(bed)
        self.start_runtime()

    @abstractmethod
    def install_runtime(self) -> None: ...

    @abstractmethod
    def start_runtime(self) -> None: ...


def allow_user_namespaces(bed: Bed) -> None:
    """Give the user the further ids that rootless containers and --fakeroot map."""
    for name in ("subuid", "subgid"):
        bed.write(f"/etc/{name}", f"{bed.user}:200000:65536\n")
