"""Error messages of GPU programs, drivers and container runtimes, and what they mean.

`why` looks for them in a job's log, `verify` in its jobs' errors, and `doctor` cites them by name.
Frameworks' own are in `program_errors`, and a scheduler's in its `SchedulerChecks`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct


class Symptom(Struct, frozen=True):
    """A known error: a regular expression for its message, its usual cause, and the fix."""

    pattern: str
    cause: str
    fix: str
    # The message is vague, and any of these elsewhere in the log, even in a warning, says more.
    explained_by: tuple[Symptom, ...] = ()
    is_consequence: bool = False  # it often follows from another process's error


VERSION_MISMATCH = Symptom(
    r"(Driver|RM has detected an NVML)/(library|RM) version mismatch|SYSTEM_DRIVER_MISMATCH"
    r"|unsupported display driver / cuda driver combination|NVRM: API mismatch",
    "The driver's libraries were updated while its old kernel module stayed loaded.",
    "Drain and reboot the node, and hold the driver's packages so that updates leave them alone.",
)
NO_MODULE = Symptom(
    r"couldn't communicate with the NVIDIA driver|Driver Not Loaded|DriverNotLoaded",
    "NVIDIA's kernel module is not loaded, most often since none was built for a new kernel.",
    "Build the module for the running kernel (dkms autoinstall), then run modprobe nvidia.",
)
OTHER_DRIVER = Symptom(
    r"NVIDIA probe routine was not called",
    "Another driver, usually nouveau, holds the cards.",
    "Blacklist that module in /etc/modprobe.d, rebuild the initramfs and reboot.",
)
NO_LIBRARY = Symptom(
    r"lib(cuda|nvidia-ml)\.so(\.1)?: cannot open shared object|Found no NVIDIA driver",
    "The driver's libraries are not where the program runs.",
    "On a node, install the driver. A container must be started with its GPUs.",
)
DEVICES_DENIED = Symptom(
    r"Failed to initialize NVML: Unknown Error",
    "The container's cgroup denies the GPUs: a systemd reload dropped them, or the toolkit has "
    "no-cgroups = true under a root daemon.",
    "Start the container again. 'gpulane doctor' on its host tells which it was.",
)
NO_PERMISSION = Symptom(
    r"(?<!\[)Insufficient Permissions|NVMLError_NoPermission",
    "This user may not open the GPUs' device files.",
    "Add the user to the group of /dev/nvidiactl. Under SELinux, containers need "
    "setsebool -P container_use_devices on.",
)
NO_UVM = Symptom(
    r"CUDA unknown error|CUDA_ERROR_UNKNOWN|/dev/nvidia-uvm: no such file",
    "CUDA can't start, most often since the module nvidia-uvm or its device file is missing.",
    "Run nvidia-modprobe -u -c 0 as root on the host, now and at each boot.",
)
HELD = Symptom(
    r"busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE",
    "The card is in exclusive mode, and another process holds it.",
    "Find the holder with nvidia-smi on the node. Confining devices with cgroups prevents this.",
)
PROHIBITED = Symptom(
    r"compute mode is Prohibited",
    "No program may use a card in that mode.",
    "Run nvidia-smi -c DEFAULT as root.",
)
NO_COMPILER = Symptom(
    r"JIT_COMPILER_NOT_FOUND|PTX JIT compiler library not found",
    "libnvidia-ptxjitcompiler, with which the driver compiles kernels, is missing.",
    "Install it in the driver's version. A container needs it beside libcuda, as from "
    "Apptainer's nvliblist.conf.",
)
UUID_FOR_NUMBER = Symptom(
    r"invalid literal for int\(\) with base 10: '(GPU|MIG)-",
    "The program takes CUDA_VISIBLE_DEVICES for numbers, but it holds UUIDs.",
    "Update the program, or give it indices with CUDA_DEVICE_ORDER=PCI_BUS_ID.",
)
SHORT_UUID = Symptom(
    r"NVMLError_NotFound",
    "NVML finds a card only by its whole UUID, while CUDA_VISIBLE_DEVICES may hold a short one.",
    "Use GPULANE_GPU_UUIDS, which is whole.",
)
NO_MIG_INSTANCE = Symptom(
    r"No MIG devices found|MIG mode is on, but it has no instance",
    "A card in MIG mode computes only through its instances, which a reboot removes.",
    "Create them at each boot (nvidia-smi mig -cgi PROFILE -C), or run nvidia-smi -mig 0.",
)
OFF_THE_BUS = Symptom(
    r"fallen off the bus|Unable to determine the device handle|GPU is lost",
    "The card has left the PCIe bus, through power, heat, seating or firmware.",
    "Drain the node and switch it off and on. If this returns, inspect the hardware.",
)
FIRMWARE_HUNG = Symptom(
    r"Timeout (after \S+ of )?waiting for RPC (response )?from (GPU\d+ )?GSP|ERR!.*ERR!"
    r"|driver did not answer",
    "A card's firmware has probably stopped answering.",
    "Drain the node, then reset the card (nvidia-smi -r) or reboot. Try a newer driver.",
)
NOT_STARTED = Symptom(
    r"RmInitAdapter failed",
    "A card failed to start.",
    "Drain and reboot the node. If the card stays away, have it serviced.",
)
BAD_MEMORY = Symptom(
    r"ECC_UNCORRECTABLE|[Uu]ncorrect(able|ed) ECC error",
    "The card's memory is failing.",
    "Drain the node and reset the card (nvidia-smi -r). Replace it if the errors return.",
)
NO_FABRIC = Symptom(
    r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY",
    "On a node with NVSwitch, CUDA starts only once Fabric Manager runs.",
    "Install nvidia-fabricmanager in the driver's own version, and enable its service.",
)
DRIVER_TOO_OLD = Symptom(
    r"unsatisfied condition: cuda>=|driver version is insufficient|driver on your system is too old"
    r"|UNSUPPORTED_PTX_VERSION|compiled with an unsupported toolchain",
    "The program or its image needs a newer driver.",
    "Ask for a node that has one with --cuda, or use a build for an older CUDA.",
)
COMPAT_LIBRARY = Symptom(
    r"forward compatibility was attempted|COMPAT_NOT_SUPPORTED_ON_DEVICE",
    "A newer libcuda from a compat folder was loaded, which only data-centre cards may use.",
    "Update the driver, use an older image, or take that folder off the library path.",
)
NO_TOOLKIT = Symptom(
    r"could not select device driver .* \[\[gpu\]\]|no known GPU vendor found",
    "NVIDIA's container toolkit is missing, or Docker can't see it.",
    "Install nvidia-container-toolkit and restart Docker. Docker from a snap can't use it.",
)
NO_CDI = Symptom(
    r"unresolvable CDI devices",
    "No current CDI specification names the GPUs.",
    "Run nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml, again after each driver update.",
)
OLD_C_LIBRARY = Symptom(
    r"GLIBC_[\d.]+' not found \(required by /\.singularity\.d/libs/[^)]*\)",
    "Apptainer's --nv brought in a host library that needs a newer C library than the image's.",
    "Use a newer base image, or take that library out of nvliblist.conf.",
)
BAD_CARD = Symptom(
    r"wrong result: \d+ of \d+ eigenvalues",
    "The card computes wrong numbers, and reports no error.",
    "Take it out of service at once, and distrust its recent results.",
)
NO_CUDA_LIBRARY = Symptom(
    r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|cupti|nccl|nvrtc|nvJitLink)\w*\.so"
    r"[\d.]*: cannot open shared object|Unable to load (cu[A-Z]\w+|CUDA)\. Is it installed"
    r"|Cannot dlopen some GPU libraries",
    "A library of the CUDA toolkit is missing where the program runs.",
    "Install the build that brings its own, such as jax[cuda12] or tensorflow[and-cuda], or load "
    "the site's CUDA module in --setup.",
)
CPU_BUILD = Symptom(
    r"Torch not compiled with CUDA enabled|CUDA-enabled jaxlib is not installed"
    r"|doesn't have NCCL built in|Backend 'cuda' is not in the list of known backends",
    "The framework that is installed was built for the CPU alone.",
    "Install its CUDA build where the job runs.",
)
OUT_OF_GPU_MEMORY = Symptom(
    r"CUDA out of memory|CUDA_ERROR_OUT_OF_MEMORY|(?i:CUDA (runtime )?(error|failure)\W.{0,8}out of"
    r" memory)|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|cupy\S*OutOfMemoryError"
    r"|RESOURCE_EXHAUSTED: .*(Out of memory|Failed to allocate)|Resource exhausted: Out of memory"
    r"|OOM when allocating tensor(?!.*device:CPU)|ResourceExhaustedError.*failed to allocate memory"
    r"|Allocator \(GPU_\d+_bfc\) ran out of memory|Dst tensor is not initialized"
    r"|Failed to CUDA calloc|^failed to allocate memory$",
    "The program ran out of GPU memory.",
    "Ask for a larger card with --gpu-memory, or use a smaller batch.",
)
NO_GPU = Symptom(
    r"no CUDA-capable device is detected|No CUDA GPUs are available|CUDA_ERROR_NO_DEVICE"
    r"|No visible GPU devices|Unable to initialize backend '(cuda|gpu)'|Unknown backend:? '?gpu"
    r"|No supported gpu backend found|torch\.cuda\.is_available\(\) is False|no GPUs found"
    r"|Error: (CUDA|GPU) (is )?not available"
    r"|Could not satisfy explicit device specification '/device:GPU",
    "The program saw no GPU.",
    "Ask for one with --gpus, and leave CUDA_VISIBLE_DEVICES as the job gets it.",
    explained_by=(
        *(VERSION_MISMATCH, NO_MODULE, NO_LIBRARY, NO_UVM, DEVICES_DENIED, NO_PERMISSION),
        *(NO_FABRIC, HELD, DRIVER_TOO_OLD, COMPAT_LIBRARY, CPU_BUILD, NO_CUDA_LIBRARY),
    ),
)
SYMPTOMS = (
    *(VERSION_MISMATCH, NO_MODULE, OTHER_DRIVER, NO_LIBRARY, DEVICES_DENIED, NO_PERMISSION, NO_UVM),
    *(HELD, UUID_FOR_NUMBER, SHORT_UUID, NO_MIG_INSTANCE, OFF_THE_BUS, FIRMWARE_HUNG, NOT_STARTED),
    *(BAD_MEMORY, NO_FABRIC, DRIVER_TOO_OLD, COMPAT_LIBRARY, NO_TOOLKIT, NO_CDI),
    *(OLD_C_LIBRARY, BAD_CARD, PROHIBITED, NO_COMPILER, OUT_OF_GPU_MEMORY, NO_GPU),
    *(NO_CUDA_LIBRARY, CPU_BUILD),
    Symptom(
        r"invalid device ordinal",
        "The program asked for a GPU by a number that it doesn't have.",
        "A job's GPUs are numbered from 0, whichever cards they are. Ask for more with --gpus. "
        "Older drivers also say this of a card that another process holds in exclusive mode.",
    ),
    Symptom(
        r"no kernel image is available|CUDA_ERROR_NO_BINARY_FOR_GPU",
        "The program holds no code for this generation of card.",
        "Ask for cards that it was built for, as in --capability 7.0..8.9, or rebuild it.",
    ),
    Symptom(
        r"cannot set both Count and DeviceIDs",
        "Docker reads --gpus as CSV, so a list of devices falls apart at its comma.",
        """Quote it twice: --gpus '"device=0,1"'.""",
    ),
)


def matching(text: str, known: Iterable[Symptom] = SYMPTOMS) -> list[Symptom]:
    """The symptoms whose messages the text holds."""
    return [symptom for symptom in known if re.search(symptom.pattern, text)]


def symptoms_in(log: str, known: Iterable[Symptom] = SYMPTOMS) -> list[tuple[str, str]]:
    """The cause and the fix of each known message in the log."""
    return [(symptom.cause, symptom.fix) for symptom in matching(log, known)]
