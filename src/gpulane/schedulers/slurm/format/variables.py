"""What an sbatch script expects to find around it: Slurm's variables, and srun."""

from __future__ import annotations

import re
import shlex

from gpulane.formats.batch_script import index_word, name_word, submit_folder_word
from gpulane.formats.shell_words import simple_commands, word_list
from gpulane.formats.surroundings import Surroundings, called_by_scripts
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms
from gpulane.launch.shell import script_beside

# What sbatch itself sets. The others are set only for a script that names them.
_ALWAYS = tuple(
    f"SLURM{name}"
    for name in word_list(
        """_JOB_ID _JOBID _JOB_NAME _JOB_USER _JOB_UID _JOB_GID _JOB_PARTITION _JOB_ACCOUNT _JOB_QOS
        _CLUSTER_NAME _SUBMIT_DIR _SUBMIT_HOST D_NODENAME _JOB_NODELIST _NODELIST _JOB_NUM_NODES
        _NNODES _NTASKS _NPROCS _NTASKS_PER_NODE _TASKS_PER_NODE _NTASKS_PER_GPU _PROCID _LOCALID
        _NODEID _GTIDS _CPUS_PER_TASK _CPUS_ON_NODE _JOB_CPUS_PER_NODE _GPUS_ON_NODE _JOB_GPUS
        _GPUS_PER_TASK _GPU_BIND _TRES_BIND _ARRAY_JOB_ID _ARRAY_TASK_STEP"""
    )
)
# Those that sbatch sets for a file with the option of the same name, or nearly so.
_FOR_OPTION = {
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem": "SLURM_MEM_PER_NODE",
}
_SHOW_SLURM_TO_MPI = ("SLURM_JOBID", "SLURM_NODELIST", "SLURM_JOB_NODELIST")
_OF_ARRAY = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX"))
_SRUN_PARTS = ("options.sh", "step.sh", "rank.sh", "main.sh")
# srun's options that change nothing for a single rank.
_NEEDLESS_OPTION = re.compile(
    r"-u|-[nN]1|--(?:unbuffered|n(?:tasks|odes|tasks-per-node)=1|kill-on-bad-exit(?:=.)?"
    r"|(?:cpu[-_]bind|cpus-per-task|mem|mem-per-cpu|mpi|hint|distribution|jobid|wait"
    r"|container-[\w-]+)=.*)"
)


def surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    """Slurm's variables and commands for this job. On Slurm, only those that it can't set."""
    variables = _array_variables(described, terms)
    folder = {"SLURM_SUBMIT_DIR": submit_folder_word(described.job)}
    if is_home:
        # Slurm sets the rest itself. Its array, though, is numbered by gpulane.
        if variables:
            variables["SLURM_ARRAY_JOB_ID"] = '"${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"'
        return Surroundings(variables | folder, always=_ALWAYS, of_array=_OF_ARRAY)
    options = _options(terms)
    always = [*_ALWAYS, *(name for option, name in _FOR_OPTION.items() if option in options)]
    for_mpi = _mpi_variables(terms)
    if described.job.nodes > 1:  # mpirun must then learn of the nodes from the real scheduler
        always, for_mpi = [name for name in always if name not in _SHOW_SLURM_TO_MPI], {}
    srun = "".join(script_beside(__file__, "srun", name) for name in _SRUN_PARTS)
    return Surroundings(
        _job_variables(described, terms, options) | for_mpi | variables | folder,
        always=(*always, *for_mpi),
        of_array=_OF_ARRAY,
        family=r"SLURMD?_[A-Z_]+",
        sign="SLURM_JOB_ID",
        even_at_home=(*(name for name in variables if "TASK" in name), *folder),
        scripts={"srun": srun, "scontrol": script_beside(__file__, "scontrol.sh")},
        called=called_by_scripts(described.job, ("srun", "scontrol")),
        set_by_programs=r"SLURM_(?:STEP\w+|TASK_PID|LAUNCH_NODE_IPADDR|NTASKS\w*|NPROCS)",
        absent_programs=r"(?:sbatch|scontrol(?! show hostname)|squeue|sacct|scancel|sbcast)(?!\S)",
        simplified=_without_srun if (terms.ranks_per_node or 1) == 1 else str,
    )


def _options(terms: NativeTerms) -> dict[str, str]:
    """The value of each of the file's options, by its long name."""
    parts = (directive.text.removeprefix("--").partition("=") for directive in terms.directives)
    return {name: value for name, _, value in parts}


def _without_srun(script: str) -> str:
    """Drop srun from the start of commands, for a script with one rank."""
    for words in reversed(list(simple_commands(script))):
        rest = [word for word in words[1:] if not _NEEDLESS_OPTION.fullmatch(word.text)]
        if words[0].text == "srun" and rest and re.match(r"[\w./]", rest[0].text):
            script = script[: words[0].start] + script[rest[0].start :]
    return script


def _mpi_variables(terms: NativeTerms) -> dict[str, str]:
    """Settings with which mpirun starts its ranks itself, though it finds Slurm's variables."""
    values = {"HYDRA_LAUNCHER": "fork", "I_MPI_HYDRA_BOOTSTRAP": "ssh"}  # MPICH and Intel MPI
    if not terms.ranks_per_node:  # Open MPI would find room for only one
        values |= dict.fromkeys(("OMPI_MCA_ras", "PRTE_MCA_ras"), "^slurm")
    return {name: f'"${{{name}-{value}}}"' for name, value in values.items()}


def _binds_gpus(options: dict[str, str]) -> bool:
    """Whether the file gives each rank GPUs of its own."""
    return "gpus-per-task" in options or "gpu" in options.get("tres-per-task", "")


def _array_variables(described: Description, terms: NativeTerms) -> dict[str, str]:
    """The variables of an array, with the file's own indices."""
    if not described.job.is_array:
        return {}
    indices = terms.indices or (range(described.job.tasks),)
    return {
        "SLURM_ARRAY_JOB_ID": '"$GPULANE_JOB"',
        "SLURM_ARRAY_TASK_ID": f'"{index_word(indices, terms)}"',
        "SLURM_ARRAY_TASK_COUNT": str(described.job.tasks),
        "SLURM_ARRAY_TASK_MIN": str(indices[0][0]),
        "SLURM_ARRAY_TASK_MAX": str(indices[-1][-1]),
        "SLURM_ARRAY_TASK_STEP": str(indices[0].step if len(indices) == 1 else 1),
    }


def _job_variables(
    described: Description, terms: NativeTerms, options: dict[str, str]
) -> dict[str, str]:
    """The variables that Slurm would set for any job, as shell words."""
    job, ranks = described.job, terms.ranks_per_node or 1
    # Each task of an array has an id of its own, and scripts do sums with it.
    width = len(str(job.tasks - 1))
    job_id = f'"$GPULANE_JOB$(printf %0{width}d "$GPULANE_TASK")"' if job.is_array else None
    given = {name: shlex.quote(value) for name, value in options.items() if value}
    spellings = {
        "JOB_ID JOBID": job_id or '"$GPULANE_JOB"',
        "JOB_NAME": name_word(described),
        "JOB_USER": '"$(id -un)"',
        "JOB_UID": '"$(id -u)"',
        "JOB_GID": '"$(id -g)"',
        "JOB_PARTITION": given.get("partition", "gpulane"),
        "JOB_ACCOUNT": given.get("account"),
        "JOB_QOS": given.get("qos"),
        "CLUSTER_NAME": "gpulane",
        "JOB_NODELIST NODELIST SUBMIT_HOST": '"$(uname -n)"',
        "JOB_NUM_NODES NNODES": job.nodes,
        # Trainers take these as a sign that srun starts their ranks, so the file must ask for them.
        "NTASKS NPROCS": terms.ranks_per_node and ranks * job.nodes,
        "NTASKS_PER_NODE": terms.ranks_per_node,
        "TASKS_PER_NODE": ranks,
        "NTASKS_PER_GPU": given.get("ntasks-per-gpu"),
        "PROCID LOCALID NODEID GTIDS": 0,
        "RESTART_COUNT": 0,
        "CPUS_ON_NODE JOB_CPUS_PER_NODE": job.cpus or 1,
        "CPUS_PER_TASK": terms.cpus_per_rank or (job.cpus and max(job.cpus // ranks, 1)),
        "CPUS_PER_GPU": job.cpus // job.gpus.count if job.cpus and job.gpus.count else None,
        "MEM_PER_NODE": job.memory_mib,
        "MEM_PER_CPU": job.memory_mib and job.memory_mib // (job.cpus or 1),
        "GPUS_ON_NODE GPUS_PER_NODE": job.gpus.count or None,
        "GPUS": job.gpus.count * job.nodes or None,
        "JOB_GPUS": '"${CUDA_VISIBLE_DEVICES-}"' if job.gpus.count else None,
        "GPUS_PER_TASK": job.gpus.count // ranks or None if _binds_gpus(options) else None,
        "GPU_BIND": given.get("gpu-bind"),
        "TRES_BIND": given.get("tres-bind"),
        "TMPDIR": '"${TMPDIR:-/tmp}"',
    }
    return {"SLURMD_NODENAME": '"$(uname -n)"'} | {
        f"SLURM_{name}": str(value)
        for names, value in spellings.items()
        for name in names.split()
        if value is not None
    }
