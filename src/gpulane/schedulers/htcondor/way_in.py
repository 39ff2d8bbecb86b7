"""The way into a running job: condor_ssh_to_job."""

from __future__ import annotations

from shlex import quote

from gpulane.schedulers.htcondor.handle import HTCondorHandle
from gpulane.transport.shell import spelt

_IN_SCRATCH = 'cd "$_CONDOR_SCRATCH_DIR" || exit 125'
# HTCondor has gone to the job's folder and set its variables. It would keep the slot for a session
# that outlasts the job, so the job's process is watched.
_PLAIN = """gpulane_is_plain=1 gpulane_process=${_CONDOR_JOB_PIDS%% *}
! grep -Eqi '^(Container|Docker|Singularity)Image ' "$_CONDOR_JOB_AD" || gpulane_is_contained=1"""
# Prints what the submit host's configuration says against the way in. Nodes may have their own.
HINDRANCE = """\
command -v condor_ssh_to_job >/dev/null || echo "its submit host lacks condor_ssh_to_job"
for name in ENABLE_SSH_TO_JOB SCHEDD_ENABLE_SSH_TO_JOB; do
    ! condor_config_val $name 2>/dev/null | grep -qix false || echo "the site has $name off"
done"""
# A job can't be entered in its first seconds, and -auto-retry would pause for 30 and never give up.
_ENTERING = """\
found=$(condor_q -constraint {ours} -af ClusterId) || exit
[ -n "$found" ] || {{ echo "HTCondor is not running it now" >&2; exit 1; }}
tries=0
while [ $((tries += 1)) -le 30 ]; do
    condor_ssh_to_job -ssh {ssh} {id} {there}
    [ $? -eq 1 ] || exit
    said=$(condor_ssh_to_job -ssh true {id} 2>&1 </dev/null) && continue
    case $said in *-auto-retry*) sleep 1 ;; *) echo "$said" >&2; exit 1 ;; esac
done"""


def entering(handle: HTCondorHandle, unit: int, script: str, *, has_terminal: bool) -> str:
    """A script for the submit host, which runs this one in the unit's slot."""
    part = next(part for part in handle.parts if unit in part.units)
    ours = (
        f'GpulaneJob == "{handle.extra.label}" && JobStatus == 2 && '
        f"ClusterId == {part.id} && ProcId == {unit - part.first}"
    )
    there = f"{_PLAIN if handle.extra.is_verbatim else _IN_SCRATCH}\n{script}"
    ssh = f"ssh {'-t' if has_terminal else '-T'} -oLogLevel=ERROR -oEscapeChar=none"
    id = f"{part.id}.{unit - part.first}"
    return _ENTERING.format(ours=quote(ours), ssh=quote(ssh), id=id, there=quote(spelt(there)))
