"""Submit a round's parts in one script, which leaves a receipt beside the job."""

from __future__ import annotations

from collections.abc import Sequence
from shlex import join, quote

from gpulane.launch.shell import text_beside
from gpulane.launch.site import Run
from gpulane.targets.batch.handle import PREVIOUS, SUBMITTED, BatchHandle

_SENDER_PATIENCE_S = 30


def sending(
    handle: BatchHandle,
    commands: Sequence[Sequence[str]],
    id_filter: str,
    stall: str,
    submit_folder: str | None = None,
) -> str:
    """A script that runs the submit commands, prints each id, and stops at the first failure.

    It needs no client to get to its end. `id_filter` and `stall` are the target's. The commands run
    in `submit_folder`, or else in the job's.
    """
    receipt, busy = _files(handle)
    functions = text_beside(__file__, "sending.sh")
    lines = [
        "trap '' HUP PIPE",
        functions,
        f"only_id() {{ {id_filter}; }}",
        f"_gpulane_receipt={receipt} _gpulane_busy={busy} _gpulane_ids=",
        f"_gpulane_stall={quote(stall)} _gpulane_from={quote(submit_folder or handle.folder)}",
        f'cd {quote(handle.folder)} && : >"$_gpulane_receipt" && : >"$_gpulane_busy" || exit',
        *map(_step, commands),
        "finish 0",
    ]
    return "\n".join(lines)


def receipt_reading(handle: BatchHandle) -> str:
    """Prints the ids on the receipt, and fails while a sender may still be at work."""
    receipt, busy = _files(handle)
    return (
        f"cd {quote(handle.folder)} 2>/dev/null || exit 0\n"
        f'waited=0; while [ -n "$(find {busy} -mmin -5 2>/dev/null)" ]; do\n'
        f"    [ $((waited += 1)) -le {_SENDER_PATIENCE_S} ] ||\n"
        "        { echo it is still being submitted >&2; exit 1; }\n"
        "    sleep 1\n"
        "done\n"
        f"cat {receipt} 2>/dev/null || :"
    )


def releasing(handle: BatchHandle, ids: Sequence[str]) -> str:
    """A script that lets the held parts go, in place of a sender that didn't get that far."""
    return join(",".join(ids) if word == SUBMITTED else word for word in handle.release)


def period_reading(handle: BatchHandle) -> str:
    """Prints `sent FROM UNTIL`: the Unix times between which the round was submitted."""
    script, receipt = quote(handle.script), _files(handle)[0]
    return (
        f"cd {quote(handle.folder)} &&\n"
        f'echo sent "$(date -r {script} +%s)" "$(date -r {receipt} +%s)"'
    )


def giving_up(handle: BatchHandle) -> str:
    """A script that says that no sender is at work, for a client that has ended it."""
    return f"cd {quote(handle.folder)} && rm -f {_files(handle)[1]}"


def limit_advice(run: Run, room: int) -> str:
    """What to do about a refusal, when the scheduler would accept `room` jobs now."""
    waiting = "until jobs in the queue have ended"
    if room < 1:
        return f"The queue has no room now. Wait {waiting}, or cancel some."
    if room >= run.units:
        return "The queue has room again, so try once more."
    if run.job.workers and room > 2:
        return f"Add --max-parallel {room // 2}: each worker has a spare in the queue."
    if run.round > 1:
        return f"There is room for {room} of its {run.units} jobs. Wait {waiting}."
    pack = -(-run.count // room)
    return (
        f"Add --pack {pack}: with 'pack' each job runs that many tasks in turn, so the "
        f"{run.count} tasks need {-(-run.count // pack)} jobs, which there is room for."
    )


def _files(handle: BatchHandle) -> tuple[str, str]:
    """The names, quoted, of the receipt and of the file that says that a sender is at work."""
    return quote(f"{handle.script}.ids"), quote(f"{handle.script}.sending")


def _step(command: Sequence[str]) -> str:
    function = "release" if SUBMITTED in command else "send"
    return " ".join([function, *map(_word, command)])


def _word(word: str) -> str:
    if word == SUBMITTED:
        return '"$_gpulane_ids"'
    return '"$_gpulane_id"'.join(map(quote, word.split(PREVIOUS)))
