"""Ask after jobs and collect their sandboxes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from shlex import join, quote

from msgspec.structs import replace

from gpulane.job.reason import Reason, ReasonCode
from gpulane.job.task import Task
from gpulane.launch.shell import text_beside
from gpulane.schedulers.dirac.handle import DiracHandle
from gpulane.targets.batch.handle import PartState
from gpulane.targets.outcome import Phase

_STOPPING = Reason(
    ReasonCode.STOPPING, "DIRAC has stopped it, and its sandbox has yet to come back"
)
_RUNNING = ("Running", "Completing", "Stalled")
_WAITS = {
    "Waiting": Reason(ReasonCode.QUEUED, "no pilot has asked for it yet"),
    "Stalled": Reason(ReasonCode.NODE_FAILURE, "its worker has stopped reporting to DIRAC"),
}
_FAILURES: dict[str, Phase] = {
    "Kill signal": "removed",
    "CPU limit|wall ?clock": "time_limit",
    "[Ss]talled: |Stalling": "node_failure",
}


def query_script(handles: Sequence[DiracHandle], awaited: Collection[str]) -> str:
    """Prints the states of these jobs, and collects the sandboxes of those that have ended.

    A killed job has a sandbox only if it was running. `awaited` has the ids of those that were.
    """
    if not (handles := [handle for handle in handles if handle.open_ids]):
        return ":"
    every = [id for handle in handles for id in handle.ids]
    is_shared = len(set(every)) < len(every)  # two jobs have had the same id
    # A group of the user's own may have any number of other jobs.
    is_shared = is_shared or any(handle.extra.label for handle in handles)
    by_group = "" if is_shared else " ".join(dict.fromkeys(f"-g {h.extra.group}" for h in handles))
    return _script(
        ["await", *awaited],
        ["query", by_group, *dict.fromkeys(id for handle in handles for id in handle.open_ids)],
        *(
            ["follow", handle.folder, handle.token, handle.extra.group, *handle.open_ids]
            for handle in handles
        ),
    )


def members_script(handle: DiracHandle) -> str:
    """Prints the ids of this round's jobs."""
    extra = handle.extra
    return _script(
        ["labelled", extra.group, extra.label] if extra.label else ["members", extra.group]
    )


def collecting_script(handle: DiracHandle, ids: Sequence[str]) -> str:
    """Collects these jobs' sandboxes, and prints the ids of those that have none."""
    return _script(["collect_late", handle.folder, handle.extra.group, *ids])


def closing_script(folder: str, unreturned: Sequence[Task]) -> str:
    """Ends a round before the next: its ids may come again, and no sandbox of it is read later."""
    said = "gpulane: DIRAC returned no log and no files of this attempt"
    return "\n".join(
        [
            f"cd {quote(folder)} && find records -name '.[0-9]*' -exec rm -f {{}} + || exit",
            *(f"echo {quote(said)} >tasks/{task.index}.{task.attempt}.err" for task in unreturned),
        ]
    )


def _script(*calls: Sequence[str]) -> str:
    return text_beside(__file__, "status.sh") + "\n".join(map(join, calls))


def parse(output: str) -> Iterator[PartState]:
    """Read the output of `query_script`. A job that the server doesn't know has no state.

    DIRAC reports a kill before the job's sandbox is there, so an awaited job runs until it is.
    """
    awaited = " ".join(re.findall(r"^awaited (.*)", output, re.MULTILINE)).split()
    errors = dict(re.findall(r"^ERROR (\d+): *(.*)", output, re.MULTILINE))
    owners = re.findall(r"^own (\w+) (.*)", output, re.MULTILINE)
    tokens = {id: token for token, ids in owners for id in ids.split()}
    for id, rest in re.findall(r"^JobID=(\d+) (.*)", output, re.MULTILINE):
        fields = dict(re.findall(r"(\w+)=(.*?);(?: |$)", rest))
        status = fields.get("Status", "")
        phase, reason = _phase(status, fields.get("MinorStatus", ""))
        why = _WAITS.get(status)
        if phase == "ended" and id in errors:
            why = Reason(
                ReasonCode.FILES, f"it has ended, but its results can't be fetched: {errors[id]}"
            )
            if "No Output sandbox" not in errors[id]:  # so a later poll may get them
                phase = "running"
        elif id in errors and id in awaited:
            phase, why = "running", _STOPPING
        state = PartState(id=id, phase=phase, reason=reason, token=tokens.get(id, ""))
        yield replace(state, reason=why.text, reason_code=why.code) if why else state


def _phase(status: str, detail: str) -> tuple[Phase, str | None]:
    """The phase for DIRAC's status and minor status, with its words for an end."""
    said = f"DIRAC says {status}: {detail}"
    if status in ("Done", "Completed") or (status == "Failed" and "Finished With Errors" in detail):
        return "ended", said
    if status in ("Killed", "Deleted"):
        return "removed", None
    if status == "Failed":
        phase = next((p for pattern, p in _FAILURES.items() if re.search(pattern, detail)), None)
        return phase or "failed", None if phase == "removed" else said
    return "running" if status in _RUNNING else "pending", None
