"""Submit a round's parts in one script, which leaves a receipt beside the job."""

from __future__ import annotations

from collections.abc import Sequence
from shlex import join, quote

from gpulane.launch.shell import text_beside
from gpulane.targets.batch.model import PREVIOUS, SUBMITTED, Tracking

_SENDER_PATIENCE_S = 30


def sending(tracking: Tracking, commands: Sequence[Sequence[str]], id_filter: str) -> str:
    """Prints each part's id, and stops at the first command that fails.

    It needs no client to get to its end.
    """
    receipt, busy = _files(tracking)
    functions = text_beside(__file__, "sending.sh")
    lines = [
        "trap '' HUP PIPE",
        functions,
        f"only_id() {{ {id_filter}; }}",
        f"receipt={receipt} busy={busy} ids=",
        f'cd {quote(tracking.folder)} && : >"$receipt" && : >"$busy" || exit',
        *map(_step, commands),
        "finish 0",
    ]
    return "\n".join(lines)


def receipt_reading(tracking: Tracking) -> str:
    """Prints the ids on the receipt, and fails while a sender may still be at work."""
    receipt, busy = _files(tracking)
    return (
        f"cd {quote(tracking.folder)} 2>/dev/null || exit 0\n"
        f'waited=0; while [ -n "$(find {busy} -mmin -5 2>/dev/null)" ]; do\n'
        f"    [ $((waited += 1)) -le {_SENDER_PATIENCE_S} ] ||\n"
        "        { echo it is still being submitted >&2; exit 1; }\n"
        "    sleep 1\n"
        "done\n"
        f"cat {receipt} 2>/dev/null || :"
    )


def releasing(tracking: Tracking, ids: Sequence[str]) -> str:
    """Lets the held parts go, for a sender that didn't get that far."""
    return join(",".join(ids) if word == SUBMITTED else word for word in tracking.release)


def period_reading(tracking: Tracking) -> str:
    """Prints `sent FROM UNTIL`: the Unix times between which the round was submitted."""
    script, receipt = quote(tracking.script), _files(tracking)[0]
    return (
        f"cd {quote(tracking.folder)} &&\n"
        f'echo sent "$(date -r {script} +%s)" "$(date -r {receipt} +%s)"'
    )


def giving_up(tracking: Tracking) -> str:
    """For a client that has itself ended the sender."""
    return f"cd {quote(tracking.folder)} && rm -f {_files(tracking)[1]}"


def _files(tracking: Tracking) -> tuple[str, str]:
    return quote(f"{tracking.script}.ids"), quote(f"{tracking.script}.sending")


def _step(command: Sequence[str]) -> str:
    function = "release" if SUBMITTED in command else "send"
    return " ".join([function, *map(_word, command)])


def _word(word: str) -> str:
    if word == SUBMITTED:
        return '"$ids"'
    return '"$id"'.join(map(quote, word.split(PREVIOUS)))
