"""The variables that Slurm's commands read, and which of them each command may see."""

from __future__ import annotations

from shlex import quote

_NAMES = "env | sed -En 's/^((%s)_[A-Z0-9_]*)=.*/\\1/p'"
# Before a query: drops what would change its answer, after noting what sbatch would have read.
QUERY_PREAMBLE = f"""\
_gpulane_for_sbatch=$(env | grep -E '^(SBATCH_[A-Z_]+|SLURM_CLUSTERS|SLURM_JOB_ID)=' |
    grep -v ^SBATCH_EXPORT=)
for _gpulane_name in $({_NAMES % "SLURMD?|SBATCH|SRUN|SQUEUE|SINFO|SCANCEL|SACCT"}); do
    case $_gpulane_name in
        SLURM_CONF | SLURM_CONF_SERVER | SLURM_CLUSTERS | SLURM_JWT) ;;
        *) unset "$_gpulane_name" ;;
    esac
done
export SLURM_BITSTR_LEN=0 LC_ALL=C"""
# Before sbatch, which passes the rest on to the job. What sbatch would read is in the request,
# where a dry run shows it, but for SBATCH_EXPORT, which may hold secrets. The variables of a job
# that submits another describe only the first.
SUBMIT_PREAMBLE = f"""\
_gpulane_outer_job=${{SLURM_JOB_ID-}}
for _gpulane_name in $({_NAMES % "SLURMD?|SBATCH|SRUN"}); do
    case $_gpulane_name in
        SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT | SBATCH_EXPORT) ;;
        SBATCH_* | SLURM_CLUSTERS) unset "$_gpulane_name" ;;
        *) [ -z "$_gpulane_outer_job" ] || unset "$_gpulane_name" ;;
    esac
done"""
READING = """printf '%s\\n' "$_gpulane_for_sbatch\""""
# Sites tell their users to set these, so they count for any job.
_DEFAULTS = ("partition", "account", "qos", "reservation")
# These would hide the job from gpulane, or are in its request already.
_NOT_PASSED = ("ARRAY_INX", "WAIT", "DEBUG", "CLUSTERS")


class Variables:
    """What the submitter's environment tells sbatch, from the output of READING."""

    def __init__(self, output: str) -> None:
        self._values = dict(line.split("=", 1) for line in output.splitlines() if "=" in line)

    @property
    def clusters(self) -> str | None:
        return self._values.get("SLURM_CLUSTERS") or self._values.get("SBATCH_CLUSTERS")

    @property
    def warnings(self) -> list[str]:
        """For an sbatch script: what it would have got from sbatch, and doesn't."""
        if "SBATCH_ARRAY_INX" not in self._values:
            return []
        return ["SBATCH_ARRAY_INX is ignored: write #SBATCH --array in the script"]

    def defaults(self) -> dict[str, str | None]:
        """Options for a job of gpulane's own. One that is submitted inside another takes none."""
        if "SLURM_JOB_ID" in self._values:
            return {}
        return {name: self._values.get(f"SBATCH_{name.upper()}") for name in _DEFAULTS}

    def prefix(self, *, keeps_streams: bool) -> tuple[str, ...]:
        """The words before sbatch that give it these variables, for an sbatch script."""
        left_out = _NOT_PASSED if keeps_streams else (*_NOT_PASSED, "OUTPUT", "ERROR", "INPUT")
        settings = [
            f"{name}={value}"
            for name, value in sorted(self._values.items())
            if name.startswith("SBATCH_") and name.removeprefix("SBATCH_") not in left_out
        ]
        return ("env", *settings) if settings else ()


def on_clusters(clusters: str | None, script: str) -> str:
    """The script with its squeue, sinfo, scontrol and scancel aimed at these clusters."""
    return f"(\nexport SLURM_CLUSTERS={quote(clusters)}\n{script}\n)" if clusters else script
