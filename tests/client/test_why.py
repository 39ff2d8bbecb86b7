"""What `why` makes of a failed task's log. The messages follow those in public bug reports."""

import pytest

from gpulane.gpu.failure import FailedRank, find_failure
from gpulane.gpu.program_errors import PROGRAM_ERRORS
from gpulane.schedulers.checks import all_symptoms

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
MISSING = "FileNotFoundError: [Errno 2] No such file or directory: 'labels.csv'"
EPOCHS = "".join(f"epoch {number}: loss 0.{number}\n" for number in range(5))
XLA = "jaxlib.xla_extension.XlaRuntimeError: "
TF = "tensorflow.python.framework.errors_impl."
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error "
    "(run with NCCL_DEBUG=INFO for details), NCCL version 2.20.5\nncclSystemError: System call "
    "(e.g. socket, malloc) or external library call failed or device error.\nLast error:\n"
)
TIMEOUT = (
    "[rank0]:[E131 16:15:16.7 ProcessGroupNCCL.cpp:629] [Rank 0] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=4, OpType=BROADCAST) ran for 1800010 milliseconds\n"
    "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96\n"
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
)


def traceback(error, rank="", source="main()"):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 3', f"    {source}"]
    return "".join(f"{rank}{line}\n" for line in [*lines, *error.splitlines()])


TORCHRUN = (
    "W0101 10:00:00.1 7 api.py:897] Sending process 9 closing signal SIGTERM\n"
    "E0101 10:00:00.2 7 api.py:869] failed (exitcode: 1) local_rank: 1 (pid: 8) of binary: python\n"
    + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    + "=====\nt.py FAILED\n-----\nFailures:\n  <NO_OTHER_FAILURES>\n-----\n"
    "Root Cause (first observed failure):\n[0]:\n  exitcode  : 1 (pid: 8)\n  error_file: <N/A>\n"
)


def failure(errors, output=""):
    return find_failure(output, errors, [*all_symptoms(), *PROGRAM_ERRORS])


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (XLA + "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 5 bytes.", "GPU memory"),
        (XLA + "FAILED_PRECONDITION: DNN library initialization failed. Look above.", "cuDNN"),
        (XLA + "INTERNAL: libdevice not found at ./libdevice.10.bc", "libdevice"),
        (XLA + "DEADLINE_EXCEEDED: Barrier timed out. Id: PjRT_Client_Connect", "ranks met"),
        ("RuntimeError: Unable to initialize backend 'cuda': No visible GPU devices.", "no GPU"),
        ("RuntimeError: Unable to load cuSPARSE. Is it installed?", "CUDA toolkit"),
        (TF + "ResourceExhaustedError: Graph execution error:\n\nDetected at node a\n  File b\n"
         "OOM when allocating tensor with shape[9] on /device:GPU:0 by allocator GPU_0_bfc\n"
         "\t [[{{node a}}]]\nHint: If you want to see a list of allocated tensors", "GPU memory"),
        (TF + "ResourceExhaustedError: OOM when allocating tensor on /device:CPU:0", "host's"),
        (TF + "InternalError: Failed copying input tensor: Dst tensor is not initialized.",
         "GPU memory"),
        (TF + "UnknownError: 2 root error(s) found.\n  (0) Unknown: Failed to get convolution "
         "algorithm.\n0 successful operations.", "cuDNN"),
        (NCCL + "Error while creating shared memory segment /dev/shm/nccl-A (size 5)", "/dev/shm"),
        (NCCL + "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 10", "same GPU"),
        (NCCL + "socketStartConnect: Connect to 10.0.0.2<4> failed : No route to host", "IFNAME"),
        (NCCL + "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l"),
        (NCCL + "Cuda failure 2 'out of memory'", "GPU memory"),
        (NCCL, "NCCL_DEBUG"),
        ("torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
         "network address. port: 29500, name: EADDRINUSE", "MASTER_PORT"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible "
         "that dataloader's workers are out of shared memory.", "/dev/shm"),
        ("RuntimeError: CUDA error: device-side assert triggered", "out of range"),
        ("AssertionError: Torch not compiled with CUDA enabled", "CPU alone"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("form", ["alone", "traceback", "torchrun", "output"])
def test_a_framework_s_error_has_one_meaning(error, said, form):
    logs = {
        "alone": (error + "\n",),
        "traceback": (EPOCHS + traceback(error),),
        "torchrun": (traceback(error, "[rank1]: ") + TORCHRUN,),
        "output": ("UserWarning: it is slow\n", EPOCHS + traceback(error, "0: ")),
    }
    [symptom] = failure(*logs[form]).symptoms
    assert said in symptom.cause + symptom.fix


MENTIONS = [
    "name, memory.total [MiB]\nNVIDIA H100 PCIe, [Insufficient Permissions]\n",
    "| ERR!  ERR!  ERR!   N/A /  70W |\n",
    "    Uncorrectable ECC errors : 0\n",
    "+ grep 'CUDA out of memory' old.log\n",
    "Tip: if you see CUDA out of memory, lower the batch size\n",
    "cuda/__init__.py:1: UserWarning: CUDA initialization: CUDA unknown error\n",
    "2024-07-19 15:49:01.3: W bfc_allocator.cc:2] Allocator (GPU_0_bfc) ran out of memory\n",
    "CUDA out of memory, retrying with batch 16\n",
    traceback(OOM) + "Trying again with a smaller batch\n",
    traceback(OOM) + EPOCHS,
    "Failed to initialize NVML: Driver/library version mismatch\n" + EPOCHS,
    "node:1:1 [0] NCCL WARN Call to ibv_create_cq failed\nusing sockets\n",
    "Checking for 'CUDA out of memory' in old logs\n",
    "Failed to initialize NVML: Unknown Error\nloading data\nloaded\nbuilding the model\n",
]


@pytest.mark.parametrize("mention", MENTIONS)
@pytest.mark.parametrize("end", [traceback(MISSING), "cp: cannot stat 'a': No such file\n", ""])
def test_a_mention_is_not_blamed(mention, end):
    for found in (failure(mention + end), failure(end, mention)):
        assert not found.symptoms
        assert found.message == (end.splitlines()[-1] if end else None)


@pytest.mark.parametrize(
    "log",
    [
        traceback(OOM) + traceback(MISSING),
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n" + MISSING,
        traceback(MISSING, source='if "CUDA out of memory" in text:'),
        traceback(MISSING, "[rank1]: ") + TIMEOUT + TORCHRUN,
        traceback(MISSING) + traceback("RuntimeError: Connection closed by peer [10.0.0.1]:1"),
        traceback(MISSING) + traceback("subprocess.CalledProcessError: Command 'a' returned 1"),
        traceback(MISSING) + "Exception ignored in: <function a>\n" + traceback("KeyError: 1"),
        traceback(MISSING) + "Training failed with exit code 1\n",
    ],
)
def test_the_last_error_that_is_no_consequence_is_the_cause(log):
    found = failure(log)
    assert (found.message, found.symptoms) == (MISSING, ())


@pytest.mark.parametrize(
    ("errors", "output", "said"),
    [
        (TIMEOUT + TORCHRUN, "", "timed out"),
        ("", "n:1:1 [0] NCCL WARN Duplicate GPU detected : rank 0 and rank 1\n", "same GPU"),
        (traceback(OOM, "[rank1]: ") + TIMEOUT + TORCHRUN, "", "GPU memory"),
        (traceback(OOM, "[rank1]: ") + traceback("KeyError: 1", "[rank0]: "), "", "GPU memory"),
        (traceback(OOM) + "\nDuring handling of the above exception, another exception occurred:"
         "\n\n" + traceback("KeyError: 1"), "", "GPU memory"),
        (traceback(OOM) + "wandb: Run summary:\nwandb:  epoch 3\nwandb: Synced 5 files\n", "",
         "GPU memory"),
        (traceback(NCCL), "n:1:1 [0] NCCL WARN Bootstrap : no socket interface found\n", "IFNAME"),
        ("UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
         + traceback("RuntimeError: No CUDA GPUs are available"), "", "newer driver"),
        ("E0514 15:42:22.5 3 cuda_dnn.cc:5] Loaded runtime CuDNN library: 8.5.0 but source was "
         "compiled with: 8.6.0.\n" + traceback(XLA + "DNN library initialization failed."), "",
         "not the version"),
        ("terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: out "
         "of memory\nrun.sh: line 2: 7 Aborted (core dumped) ./a\n", "", "GPU memory"),
        ("", "Failed to initialize NVML: Driver/library version mismatch\nNVML library: 5\n",
         "reboot"),
        ("2024-01-01 10:00:00 ERROR train: CUDA out of memory.\n", EPOCHS, "GPU memory"),
    ],
)  # fmt: skip
def test_the_cause_is_found_behind_what_follows_from_it(errors, output, said):
    [symptom] = failure(errors, output).symptoms
    assert said in symptom.cause + symptom.fix


def test_srun_s_first_failed_rank_is_named():
    earlier = "srun: error: gpu1: task 0: Exited with exit code 1\n"
    step = "srun: error: gpu2: tasks 2-3: Exited with exit code 7\n"
    ended = "srun: error: gpu1: task 0: Terminated\n"
    assert failure(step + ended).first_rank == FailedRank("gpu2", "2-3", 7)
    assert failure(earlier + EPOCHS + step + ended).first_rank == FailedRank("gpu2", "2-3", 7)
    assert failure(ended).first_rank is None


def test_torchrun_s_rank_that_a_signal_ended_is_named():
    summary = (
        "Root Cause (first observed failure):\n[0]:\n  time      : 2026-01-01_10:00:00\n"
        "  host      : gpu2\n  rank      : 1 (local_rank: 1)\n  exitcode  : {} (pid: 5)\n"
    )
    log = summary.format(-15) + summary.format(-9)
    assert failure(log).first_rank == FailedRank("gpu2", "1", 137)
    assert failure(summary.format(1)).first_rank is None


def test_a_crash_comes_before_the_output_that_it_did_not_make(user):
    user.write("log", traceback(OOM))
    user.gpulane("run", "--input=log", "--output=model.pt", "-c", "cat log >&2; exit 3", code=3)
    reasons = user.json("why", "last")["reasons"]
    places = [
        next(place for place, reason in enumerate(reasons) if words in reason)
        for words in ("code 3", "GPU memory", "model.pt was not made")
    ]
    assert places == sorted(set(places))
    assert user.status("last")["reason"].startswith("its command failed; the output")
    assert "'gpulane rerun 1' takes today's" in user.json("why", "last")["fixes"][-1]


def test_the_rank_that_failed_comes_before_those_that_srun_then_ended(user):
    rank = "[ $SLURM_PROCID = 1 ] && exit 7; exec sleep 600"
    user.write("job.sbatch", f"#!/bin/sh\n#SBATCH -n2\nsrun -K sh -c '{rank}'\n")
    user.gpulane("run", "job.sbatch", code=143)
    first = user.json("why", "last")["reasons"][1]
    assert first.startswith("Rank 1 on ") and first.endswith("with code 7.")


@pytest.mark.pool("slurm")
def test_the_node_that_failed_first_is_named_with_its_own_code(user):
    script = '[ "$GPULANE_NODE_RANK" = 1 ] || { : >up; exec sleep 600; }\n'
    script += "until [ -e up ]; do sleep 0.1; done; printf 'KeyError: lr' >&2; exit 3"
    done = user.gpulane("run", "--nodes", "2", "-c", script, code=3)
    assert "KeyError: lr\n" in done.stderr
    assert user.json("why", "last")["log_tail"] == "KeyError: lr"
    [task] = user.status("last")["tasks"]
    assert (task["host"], task["exit_code"]) == ("gpu2", 3)
    assert [(node["host"], node["exit_code"] == 3) for node in task["nodes"]] == [
        ("gpu1", False),
        ("gpu2", True),
    ]
    assert "gpu2 failed first, with code 3" in user.json("why", "last")["reasons"][0]


@pytest.mark.pool("slurm")
@pytest.mark.parametrize(("name", "is_blamed"), [("all-%A.out", False), ("own-%j.out", True)])
def test_a_cause_is_taken_only_from_a_file_of_the_tasks_own(user, name, is_blamed):
    user.write("log", traceback(OOM))
    user.write("job.sbatch", f"#!/bin/sh\n#SBATCH --array=0-1 -o {name}\ncat log; exit 3\n")
    user.gpulane("run", "job.sbatch", code=3)
    said = " ".join(user.json("why", "last")["reasons"])
    assert ("GPU memory" in said, "share one output file" in said) == (is_blamed, not is_blamed)


def test_a_native_array_s_tasks_go_by_their_own_indices(user):
    user.write("a.sbatch", "#!/bin/sh\n#SBATCH --array=1-5:2\n[ $SLURM_ARRAY_TASK_ID = 1 ]\n")
    assert "index 3 (task 1) exited" in user.gpulane("run", "a.sbatch", code=1).stderr
    reasons = user.json("why", "1")["reasons"]
    assert [each.partition(" exited")[0] for each in reasons if " exited" in each] == [
        "Index 3 (task 1)",
        "Index 5 (task 2)",
    ]


def test_a_task_that_grace_stopped_is_said_to_have_stopped_early(user):
    flags = ["--time", "10s", "--grace", "9s", "--resume", "1"]
    user.gpulane("run", *flags, "--", "sleep", "600", code=124)
    why = user.json("why", "last")
    assert why["reasons"][1].endswith(", 9s before its limit of 10s.")
    assert " ".join(why["fixes"]).count("gpulane retry") == 1
