"""Read squeue and sacct, and put Slurm's reasons in plain words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from shlex import quote

from msgspec.structs import replace

from gpulane.job.reason import Reason, ReasonCode
from gpulane.targets.batch.handle import AT_MAX_PARALLEL, PartState, array_indices
from gpulane.targets.outcome import Phase

# By user, since --jobs fails once a job has aged out. --json changes with each release.
_MINE = 'squeue --noheader --all --states=all --user="$(id -u)"'
QUERY = f"{_MINE} --format='%F|%K|%T|%S|%r|%Z|%o'"
SCRIPTS = f"{_MINE} --sort=i --format='%F %o'"
TIME_LIMITS = f"{_MINE} --format='%l|%Z|%o'"
ALL_CLUSTERS = "$(sacctmgr --noheader --parsable2 show clusters format=Cluster)"
# A job's folder is its working folder in Slurm, and holds its script. Either gives the token.
_TOKEN = re.compile(r"/\d+-(\w+)(?:\||/job\.\d+\.sbatch\b|$)")

_ENDS: dict[str, tuple[Phase, str | None]] = {
    "COMPLETED": ("ended", "Slurm says that it completed"),
    "FAILED": ("ended", "Slurm says that it failed"),
    "TIMEOUT": ("time_limit", None),
    "OUT_OF_MEMORY": ("out_of_memory", None),
    "NODE_FAIL": ("node_failure", None),
    "BOOT_FAIL": ("failed", "its node failed to boot"),
    "DEADLINE": ("removed", "Slurm dropped it, as it could not end before its deadline"),
    "PREEMPTED": ("removed", "it was preempted, and this site doesn't requeue it"),
    "CANCELLED": ("removed", "it was cancelled in Slurm, and not by gpulane"),
}
_WAITING = re.compile(r"PENDING|CONFIGURING|EXPEDITING|REQUEUE.*|RESV_DEL_HOLD|SPECIAL_EXIT")
_DEPENDENCY_FAILED = "a job that it depends on has failed"
_ENDS_BY_REASON = {
    ("CANCELLED", "DependencyNeverSatisfied"): _DEPENDENCY_FAILED,
    ("FAILED", "JobLaunchFailure"): (
        "Slurm could not launch it, or it was killed; can its node write the job's output files?"
    ),
}
_REASONS_BY_STATE = {
    "CONFIGURING": Reason(ReasonCode.STARTING, "it has its nodes, and waits for them to boot"),
    "SUSPENDED": Reason(ReasonCode.SUSPENDED, "Slurm has suspended it"),
    "STOPPED": Reason(ReasonCode.SUSPENDED, "Slurm has suspended it"),
}
# By their code: patterns for Slurm's reasons, and what each says. The first that matches counts.
_REASONS = {
    ReasonCode.QUEUED: {
        "Resources": "it waits for GPUs, CPUs or memory to come free",
        "Priority": "jobs of higher priority are ahead of it",
        "BeginTime": "its start time has not come",
        "Reservation": "it waits for its reservation",
        "Licenses": "it waits for a licence",
        "Cleaning": "Slurm is still clearing up after its last run",
    },
    ReasonCode.DEPENDENCY: {
        "Dependency": "it waits for an earlier job",
    },
    ReasonCode.DEPENDENCY_FAILED: {
        "DependencyNeverSatisfied": _DEPENDENCY_FAILED,
    },
    ReasonCode.HELD: {
        "JobHeldUser": "it is held; 'scontrol release' lets it go",
        "JobHeldAdmin": "an administrator holds it",
        # With --export=NONE, the node logs in as the user first.
        r"user.env.retrieval.*": (
            "Slurm holds it, as your login scripts failed or hung on its node"
        ),
        r".*requeued.held.*|JobHoldMaxRequeue": "Slurm holds it after failing to start it",
    },
    ReasonCode.NO_HOST: {
        "PartitionConfig": "its partition can't give what it asks for",
        "PartitionDown": "its partition is down",
        "PartitionInactive": "its partition is inactive",
        "BadConstraints": "no node meets its constraints",
        "ReservationDeleted": "its reservation is gone",
        r"ReqNodeNotAvail.*|Nodes.required.*": (
            "the nodes that it needs are down, drained or reserved"
        ),
    },
    ReasonCode.OTHER: {
        "InvalidAccount": "its account is not valid",
        "InvalidQOS": "its QoS is not valid",
        "AccountNotAllowed": "its partition doesn't allow its account",
        "QOSNotAllowed": "its account or partition doesn't allow its QoS",
    },
    ReasonCode.LIMIT: {
        "JobArrayTaskLimit": AT_MAX_PARALLEL,
        "PartitionTimeLimit": "it asks for more time than its partition allows",
        "PartitionNodeLimit": "it asks for more nodes than its partition allows",
        "MaxMemPerLimit": "it asks for more memory than a CPU or a node may have",
        r"(QOS|Assoc)Max\w*Per(Job|Node)\w*": "it asks for more than one job may have",
        r"QOSMin\w*": "it asks for less than its QoS requires",
        r"(QOS|Assoc|Max)\w*": "you or your group have reached a limit of the site's",
    },
}


def parse_queue(output: str) -> list[PartState]:
    rows = [line.strip().split("|", 4) for line in output.splitlines()]
    return [_state(row[0], row[1], row[2], row[4]) for row in rows if len(row) == 5]


def expected_start(output: str, token: str) -> str | None:
    """The earliest time at which Slurm expects to start a waiting part of this job."""
    rows = [line.strip().split("|", 4) for line in output.splitlines()]
    own = [row for row in rows if len(row) == 5 and _token(row[4]) == token]
    starts = [row[3] for row in own if row[2] == "PENDING"]
    return min((start for start in starts if start[:1].isdecimal()), default=None)


def time_limit(output: str, token: str) -> str:
    """This job's limit in the output of TIME_LIMITS, as Slurm writes it."""
    rows = (line.strip().partition("|") for line in output.splitlines())
    return next((limit for limit, _, paths in rows if _token(paths) == token), "")


def history_query(ids: Sequence[str], clusters: str | None) -> str:
    """A script that prints how these jobs ended. It fails where there is no slurmdbd."""
    query = f"sacct --noheader --parsable2 --allocations --jobs={','.join(ids)}"
    query += f" --clusters={quote(clusters)}" if clusters else ""
    query += " --format=JobID,State,WorkDir"
    # A native script's token shows only in its submit line, which Slurm has kept since 21.08.
    return f"{query},SubmitLine || {query}"


def parse_history(output: str) -> list[PartState]:
    found = re.findall(r"^(\d+)(?:\+0|_([^|\n]+))?\|([A-Z_]+)[^|\n]*(.*)", output, re.MULTILINE)
    return [
        _state(id, indices, state, rest) for id, indices, state, rest in found if state in _ENDS
    ]


def _token(paths: str) -> str:
    return "".join(_TOKEN.findall(paths)[-1:])


def _state(id: str, indices: str, state: str, rest: str) -> PartState:
    """`rest` is Slurm's reason and then the job's paths, with | between."""
    reason = rest.partition("|")[0]
    known = PartState(id=id, indices=array_indices(indices), phase="running", token=_token(rest))
    if state in _ENDS:
        phase, said = _ENDS[state]
        return replace(known, phase=phase, reason=_ENDS_BY_REASON.get((state, reason), said))
    if _WAITING.fullmatch(state):
        known = replace(known, phase="pending")
    why = _REASONS_BY_STATE.get(state)
    if not why and known.phase == "pending":
        why = _in_plain_words(reason)
    return replace(known, reason=why.text, reason_code=why.code) if why else known


def _in_plain_words(reason: str) -> Reason | None:
    if reason in ("None", ""):
        return None
    for code, patterns in _REASONS.items():
        for pattern, words in patterns.items():
            if re.fullmatch(pattern, reason):
                return Reason(code, words if pattern == reason else f"{words} ({reason})")
    return Reason(ReasonCode.OTHER, f"Slurm gives the reason {reason}")
