"""Further hosts in a pool, and the stand-in GPUs of any host."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from testbed import driver
from testbed.bed import NETWORK, Bed
from testbed.errors import BedError
from testbed.install import SYSTEM_PATH, apt
from testbed.pool import DRIVER_FAULTS
from testbed.rootfs import TEMPORARY

DRIVER = Path("/run/nvidia/driver")
"""Where a GPU host has the driver's lib/ and bin/. Each host has a /run of its own."""
DESCRIPTION = Path("/etc/standin-gpus/default")
TOOLS = {
    "docker": ["docker"],
    "podman": ["podman"],
    "apptainer": ["apptainer", "singularity"],
    "slurm": ["sbatch", "srun", "sinfo", "squeue", "scontrol"],
    "gridengine": ["qsub", "qstat", "qconf", "qhost"],
    "htcondor": ["condor_submit", "condor_q", "condor_status"],
}


def add_host(bed: Bed, name: str, hide: Sequence[Path] = ()) -> None:
    """Add a host with its own name, address, /dev and temporary folders.

    It shares all other files with the first host, except the folders in `hide`.
    """
    number = len(bed.hosts) + 1
    apart = ["unshare", "--mount", "--net", "--uts", "--ipc", "sh", "-ec"]
    script = f"{_private_folders(bed, name, hide)}\nhostname {name}\necho $$\nexec sleep infinity"
    holder = bed.popen([*apart, script], root=True, start_new_session=True)
    assert holder.stdout and holder.stderr
    with holder.stdout, holder.stderr:
        inner_pid = holder.stdout.readline().strip()
        if not inner_pid:
            raise BedError(f"could not add the host {name}: {holder.stderr.read()}")
    bed.hosts[name] = holder.pid
    bed.admin(f"""
        echo '{NETWORK}.{number} {name}' >>/etc/hosts
        ip link add to-{name} type veth peer name eth0 netns {inner_pid}
        ip link set to-{name} master br0 up
    """)
    address = f"ip address add {NETWORK}.{number}/24 dev eth0"
    bed.admin(f"ip link set lo up; {address}; ip link set eth0 up", host=name)


def _private_folders(bed: Bed, name: str, hide: Sequence[Path]) -> str:
    """A script that builds each private folder aside, and then mounts it in place."""
    aside = bed.dir / "hosts" / name
    lines = [
        f"mkdir -p {aside}; cd {aside}; mkdir dev run var; mkdir -m 1777 tmp var/tmp",
        "mount -t tmpfs -o mode=755 tmpfs dev; mount -t tmpfs -o mode=755 tmpfs run",
        "find /dev -maxdepth 1 ! -type d ! -name 'nvidia*' -exec cp -a -t dev {} +",
        "mkdir dev/pts; mkdir -m 1777 dev/shm run/lock; mount --bind /dev/pts dev/pts",
    ]
    for path in bed.mounts:
        if any(path.is_relative_to(folder) for folder in (*TEMPORARY, "/run")):
            source, point = shlex.quote(str(path)), shlex.quote(f".{path}")
            make = "mkdir -p" if path.is_dir() else "touch"
            lines.append(f"{make} {point}; mount --bind {source} {point}")
    lines += [f"mount -n --rbind {folder} /{folder}" for folder in ("dev", "run", "tmp", "var/tmp")]
    lines += [f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(path))}" for path in hide]
    return "\n".join(lines)


def driver_copy(bed: Bed) -> Path:
    """The stand-in driver's lib/ and bin/, at a path that is the same inside and outside."""
    copy = bed.dir / "driver"
    if not copy.exists():
        apt("gcc", "libc6-dev")
        shutil.copytree(driver.build(), copy, symlinks=True)
    return copy


def add_gpus(bed: Bed, host: str, cards: Sequence[str], fault: str | None = None) -> str:
    """Give a host the stand-in driver, its cards and their device files. Return its description."""
    devices = {f"nvidia{index}": f"195 {index}" for index in range(len(cards))}
    devices |= {"nvidiactl": "195 255", "nvidia-uvm": "511 0", "nvidia-uvm-tools": "511 1"}
    nodes = "; ".join(f"mknod -m 666 /dev/{name} c {ids}" for name, ids in devices.items())
    script = f"""
        {nodes}
        mkdir -p {DRIVER} {DESCRIPTION.parent}
        mount --bind {driver_copy(bed)} {DRIVER}
        mount -t tmpfs -o mode=755 tmpfs {DESCRIPTION.parent}
        if [ ! -e /etc/ld.so.conf.d/00-standin.conf ]; then
            ln -sf {DRIVER}/bin/nvidia-smi /usr/bin/nvidia-smi
            echo {DRIVER}/lib >/etc/ld.so.conf.d/00-standin.conf
            ldconfig -X
        fi
    """
    bed.admin(script, host=host)
    return describe_gpus(bed, host, cards, fault)


def describe_gpus(bed: Bed, host: str, cards: Sequence[str], fault: str | None = None) -> str:
    """Change what a host's driver reports. A fault that is not the driver's is left to the pool."""
    description = driver.describe(host, cards, fault if fault in DRIVER_FAULTS else None)
    # In one step, as a health check may read it at any moment.
    draft = DESCRIPTION.with_name(".new")
    bed.admin(f"cat >{draft}; mv {draft} {DESCRIPTION}", description, host)
    if fault == "no-uvm":
        bed.admin("rm -f /dev/nvidia-uvm*", host=host)
    if fault == "bad-diagnostic":
        add_dcgmi(bed)
    return description


def add_dcgmi(bed: Bed) -> None:
    """Put the stand-in dcgmi on the PATH of every GPU host, for as long as the pool runs."""
    bed.admin(f"ln -sf {DRIVER}/dcgm/dcgmi /usr/bin/dcgmi")


def hide_other_tools(bed: Bed, *keep: str) -> None:
    """Take this machine's other runtimes and schedulers off the pool's PATH."""
    names = " ".join(name for tool in TOOLS if tool not in keep for name in TOOLS[tool])
    folders = shlex.join(sorted({*bed.env["PATH"].split(":"), *SYSTEM_PATH.split(":")}))
    # Only the private layer may be deleted from. In a folder shared with the caller, cover instead.
    bed.admin(f"""
        for folder in {folders}; do for name in {names}; do
            [ -e "$folder/$name" ] || continue
            if [ "$(stat -L -c %d "$folder")" = "$(stat -c %d /)" ]; then rm "$folder/$name"
            else mount --bind /dev/null "$folder/$name"; fi
        done; done
    """)
