"""A stand-in for nvidia-container-runtime: `runtime.py DRIVER CARDS ARGUMENTS-OF-RUNC-CREATE`.

It adds the driver and the cards that NVIDIA_VISIBLE_DEVICES names to the container's description,
before runc reads that. Like the real one it does not ask who set the variable, so a CUDA image,
which sets it to `all`, sees every card unless the Pod says otherwise.

For site profiles it also looks beside CARDS: at `claims`, which claim_plugin.py fills, and for
`mounted-smi`, with which the driver goes to /usr/local/nvidia.
"""

import json
import os
import sys
import sysconfig
from pathlib import Path

VARIABLE = "NVIDIA_VISIBLE_DEVICES"


def chosen_cards(folder: Path, wanted: set[str]) -> list[str]:
    """The indices of the cards that are named by index, by UUID or as `all`."""
    cards = {path.name.removeprefix("gpu"): path.read_text() for path in folder.glob("gpu*")}
    return [index for index, text in cards.items() if wanted & {"all", index, text.split()[1]}]


def device(path: Path) -> dict[str, object]:
    number = path.stat().st_rdev
    return {"type": "c", "major": os.major(number), "minor": os.minor(number)}


def claimed_cards(folder: Path, annotations: dict[str, str]) -> set[str]:
    """The indices of the cards in the container's claims."""
    parts = ("sandbox-namespace", "sandbox-name", "container-name")
    own = folder.joinpath(*(annotations.get(f"io.kubernetes.cri.{part}", "-") for part in parts))
    return {index for claim in own.glob("*") for index in claim.read_text().split()}


def driver_files(driver: Path, mounted_smi: Path) -> dict[str, Path]:
    """The driver's files, by their paths in the container."""
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    files = {"/usr/bin/nvidia-smi": driver / "bin/nvidia-smi"}
    if mounted_smi.exists():
        libraries, smi = "/usr/local/nvidia/lib64", "/usr/local/nvidia/bin/nvidia-smi"
        files = {smi: mounted_smi, f"{smi}.static": driver / "bin/nvidia-smi"}
    return files | {f"{libraries}/{path.name}": path for path in driver.glob("lib/*.so.1")}


def add_gpus(config: Path, driver: Path, descriptions: Path) -> None:
    spec = json.loads(config.read_text())
    environment = dict(entry.partition("=")[::2] for entry in spec["process"].get("env", []))
    claimed = claimed_cards(descriptions.with_name("claims"), spec.get("annotations", {}))
    if environment.get(VARIABLE, "") in ("", "void") and not claimed:
        return
    cards = chosen_cards(descriptions, claimed or set(environment[VARIABLE].split(",")))
    files = driver_files(driver, descriptions.with_name("mounted-smi"))
    for name in ("driver", *(f"gpu{index}" for index in cards)):
        files[f"/etc/standin-gpus/default/{name}"] = descriptions / name
    spec["mounts"] += [
        {"destination": inside, "source": str(source), "type": "bind", "options": ["bind", "ro"]}
        for inside, source in files.items()
    ]
    dev, linux = Path("/dev"), spec["linux"]
    for path in [*dev.glob("nvidia[!0-9]*"), *(dev / f"nvidia{index}" for index in cards)]:
        linux.setdefault("devices", []).append({"path": str(path), **device(path)})
    config.write_text(json.dumps(spec))


if __name__ == "__main__":
    bundle = Path(sys.argv[sys.argv.index("--bundle") + 1])
    add_gpus(bundle / "config.json", Path(sys.argv[1]), Path(sys.argv[2]))
