"""The usual errors of PyTorch, JAX, TensorFlow and NCCL, and what they mean."""

from __future__ import annotations

from gpulane.gpu import symptoms
from gpulane.gpu.symptoms import Symptom

_SEE_NCCL = "Run it with --env NCCL_DEBUG=INFO, and read the first NCCL WARN line."
_LOOK_AT_RANKS = "Look for the first error of any rank in 'gpulane logs'."

_SHARED_MEMORY = Symptom(
    r"(?i:(creating|attaching to) shared memory segment|insufficient shared memory"
    r"|out of shared memory|unable to (write to file|allocate shared memory)\S* .*<?/torch_)"
    r"|failed to extend /dev/shm|posix_fallocate failed|/dev/shm/nccl.*No space left",
    "There was too little shared memory in /dev/shm, which NCCL and PyTorch's data loaders use.",
    "Raise --memory, which in Docker and Podman also sizes /dev/shm. Or use fewer loader workers, "
    "or for NCCL set --env NCCL_SHM_DISABLE=1.",
)
_SAME_GPU = Symptom(
    r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
    "Two ranks used the same GPU, which NCCL refuses.",
    "Ask for a GPU for each rank with --gpus, and have each choose its own by its local rank, as "
    "with torch.cuda.set_device.",
)
_NO_ROUTE = Symptom(
    r"[Nn]o socket interface found|socket(Start|Poll)Connect.*(failed|[Nn]o route|timed out|refused"
    r"|exceeded)|NCCL WARN.*[Cc]onnect to .* failed",
    "NCCL could not connect the ranks over the network interface that it chose.",
    "Name one that all the nodes share, as in --env NCCL_SOCKET_IFNAME=eth0, and check for a "
    "firewall between them.",
)
_LOCKED_MEMORY = Symptom(
    r"ibv_(reg_mr\w*|create_(cq|qp)) failed",
    "InfiniBand could not pin memory for NCCL, most often since the limit on that is too low.",
    "The admin should lift it for jobs (ulimit -l). --env NCCL_IB_DISABLE=1 avoids InfiniBand.",
)
_INFINIBAND = Symptom(
    r"NET/IB ?: Got (completion|async (error )?event)|ibv_modify_qp failed",
    "NCCL's InfiniBand or RoCE traffic failed between two nodes, or the peer had died.",
    "Name working adapters with NCCL_IB_HCA, or try --env NCCL_IB_DISABLE=1, and tell the admin.",
)
_PEER_ACCESS = Symptom(
    r"peer access is not supported between|peer mapping resources exhausted"
    r"|failed to open CUDA IPC handle",
    "The GPUs can't reach each other's memory directly.",
    "Set --env NCCL_P2P_DISABLE=1, which is slower.",
)
_CUDNN_VERSION = Symptom(
    r"Loaded runtime CuDNN library: \S+ but source was compiled with|cuDNN version incompatibility"
    r"|CUDNN_STATUS_(SUBLIBRARY_)?VERSION_MISMATCH|Outdated \w+ installation found"
    r"|was built against version \S+ which is newer",
    "The cuDNN or CUDA library that was loaded is not the version that the program was built for.",
    "Take other CUDA installations off LD_LIBRARY_PATH, or install the versions that it asks for.",
)
_NO_XLA_TOOLS = Symptom(
    r"libdevice not found|Can't find libdevice directory|No PTX compilation provider"
    r"|(Couldn't find a suitable version of|Couldn't invoke|Failed to launch) ptxas",
    "XLA, the compiler of JAX and TensorFlow, can't find the CUDA toolkit's ptxas or libdevice.",
    "Install nvidia-cuda-nvcc for your CUDA, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER.",
)
_OLD_PTXAS = Symptom(
    r"ptxas.*(Unsupported \.version|does not support CC|is not defined for option 'gpu-name')",
    "The CUDA toolkit's ptxas is too old for this program or this card.",
    "Use a newer toolkit, and take older ones off PATH.",
)
_PORT_TAKEN = Symptom(
    r"EADDRINUSE|server socket has failed to (listen|bind)|^RuntimeError: Address already in use",
    "The port at which the ranks meet was in use, most often by another task on the same host.",
    "Leave out the fixed port, or give $MASTER_PORT: gpulane sets it for each task.",
)
_NO_MEETING = Symptom(
    r"RendezvousTimeoutError|RendezvousConnectionError|client socket has (timed out|failed to conn)"
    r"|Timed out (initializing process group|after \d+ seconds waiting for clients)"
    r"|DEADLINE_EXCEEDED.*(Barrier timed out|[Cc]oordinat|RegisterTask)",
    "Not all the ranks met at the start.",
    "Check that as many are started as the program expects, and that each can reach MASTER_ADDR.",
    is_consequence=True,
)
_PEER_GONE = Symptom(
    r"ncclRemoteError|remote process exited or there was a network error"
    r"|Connection closed by (remote )?peer|gloo.*Connection reset by peer"
    r"|failed to recv, got 0 bytes|JAX distributed service detected fatal errors",
    "A rank lost its connection to another, which had most likely died.",
    _LOOK_AT_RANKS,
    is_consequence=True,
    explained_by=(_INFINIBAND, _NO_ROUTE),
)
_COLLECTIVE_TIMEOUT = Symptom(
    r"Watchdog caught collective operation timeout|NCCL operations have failed or timed out"
    r"|watchdog got stuck|NCCL communicator was aborted|Timed out waiting \d+ms for (recv|send)",
    "A collective operation of NCCL or Gloo timed out: one rank had stopped, was far slower, or "
    "made other calls than the rest.",
    f"{_LOOK_AT_RANKS} Give each rank as many batches, or raise init_process_group's timeout.",
    is_consequence=True,
    explained_by=(_INFINIBAND,),
)

PROGRAM_ERRORS = (
    *(_SHARED_MEMORY, _SAME_GPU, _NO_ROUTE, _LOCKED_MEMORY, _INFINIBAND, _PEER_ACCESS),
    *(_CUDNN_VERSION, _NO_XLA_TOOLS, _OLD_PTXAS, _PORT_TAKEN),
    *(_NO_MEETING, _PEER_GONE, _COLLECTIVE_TIMEOUT),
    Symptom(
        r"nccl(System|Internal|UnhandledCuda)Error|ncclInvalid(Usage|Argument)"
        r"|NCCL (error|operation|failure).*(unhandled \w+ error|internal error|invalid usage)",
        "NCCL failed, and this message doesn't say why.",
        _SEE_NCCL,
        explained_by=(
            *(_SHARED_MEMORY, _SAME_GPU, _NO_ROUTE, _LOCKED_MEMORY, _INFINIBAND, _PEER_ACCESS),
            *(symptoms.OUT_OF_GPU_MEMORY, symptoms.DRIVER_TOO_OLD, symptoms.NO_FABRIC),
        ),
    ),
    Symptom(
        r"DNN library (initialization failed|is not found)|Failed to get convolution algorithm"
        r"|Could not create cudnn handle|CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)"
        r"|CUBLAS_STATUS_NOT_INITIALIZED|Blas \w+ launch failed|without BLAS support"
        r"|(gpu|cu)solverDnCreate.* failed|Unable to find a valid cuDNN algorithm",
        "cuDNN or cuBLAS could not start. Most often too little GPU memory was left for it, or its "
        "version is wrong.",
        "JAX and TensorFlow take most of a card at once: set XLA_PYTHON_CLIENT_PREALLOCATE=false "
        "or TF_FORCE_GPU_ALLOW_GROWTH=true. Take other CUDA installations off LD_LIBRARY_PATH.",
        explained_by=(_CUDNN_VERSION, symptoms.NO_CUDA_LIBRARY, symptoms.DRIVER_TOO_OLD),
    ),
    Symptom(
        r"JIT compilation failed",
        "XLA could not compile an operation for the GPU.",
        "Look for the first warning of ptxas or libdevice in 'gpulane logs'.",
        explained_by=(_NO_XLA_TOOLS, _OLD_PTXAS),
    ),
    Symptom(
        r"device-side assert triggered|CUDA_ERROR_ASSERT",
        "A check failed inside a GPU kernel, most often for an index or a label out of range.",
        "Run it with --env CUDA_LAUNCH_BLOCKING=1, so that the traceback shows the right line.",
    ),
    Symptom(
        r"illegal memory access was encountered|CUDA_ERROR_ILLEGAL_ADDRESS",
        "A GPU kernel used memory that isn't its own, which is usually the program's bug.",
        "Run it with --env CUDA_LAUNCH_BLOCKING=1 to find the kernel. If only one card does this, "
        "run 'gpulane doctor' on its node.",
    ),
    Symptom(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError\b|_ArrayMemoryError"
        r"|std::bad_alloc|OOM when allocating tensor.*device:CPU|is killed by signal: Killed"
        r"|oom[-_]kill event",
        "The host's memory ran out, not the GPU's.",
        "Ask for more with --memory, or use fewer loader workers.",
    ),
    Symptom(
        r"You set `(devices|num_nodes)=\d+` in Lightning, but|You set `--ntasks=\d+` in your",
        "Lightning found another number of ranks than it was told to use.",
        "Make the script's --ntasks-per-node equal to Lightning's devices, and start it with srun.",
    ),
    Symptom(
        r"You requested gpu: \[|But your machine only has: \[",
        "The program asked for more GPUs than it can see.",
        "Ask for more with --gpus. Lightning needs each rank to see all of its node's GPUs.",
    ),
)
