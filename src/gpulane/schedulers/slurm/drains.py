"""Read a node's drains from its states and its Reason."""

from __future__ import annotations

import re
from collections.abc import Set

from gpulane.gpu.drain import Drain
from gpulane.schedulers.slurm.setup.reasons import NodeReason

INVALID = ("INVALID_REG", "INVAL")  # the states of a node that has less than slurm.conf says
_SILENT = {
    "POWERED_DOWN": "it is powered down",
    "POWERING_DOWN": "it is powering down",
    "FUTURE": "it is not in use yet",
    "NOT_RESPONDING": "it is not responding",
}
_IN_SINFO = {  # the sign of each state in sinfo's one word
    "DRAIN": "drain|inval",
    "FAIL": "fail",
    "DOWN": "^down",
    "INVALID_REG": "inval",
    "FUTURE": "future",
    "NOT_RESPONDING": r"\*$",
}


def drains_in(states: Set[str], said: str) -> tuple[Drain, ...]:
    """The drains of a node with these states, as scontrol names them, and this Reason."""
    reason = NodeReason(states, said)
    drains = [Drain(by=mark.by, reason=mark.text, gpu=mark.gpu) for mark in reason.marks]
    silence = next((text for state, text in _SILENT.items() if state in states), None)
    if reason.is_rollouts:
        text = "a cluster apply or revert is changing it"
        drains.append(Drain(by="rollout", reason=text, is_down=bool(silence)))
    elif reason.theirs is not None:
        text = reason.theirs or "+".join(sorted(states))
        drains.append(Drain(by="other", reason=text, is_down=bool(silence)))
    elif silence:
        drains.append(Drain(by="other", reason=silence, is_down=True))
    elif not states.isdisjoint(INVALID):
        drains.append(Drain(by="other", reason="it has registered with less than slurm.conf says"))
    return tuple(drains)


def states_in(word: str) -> set[str]:
    """The states behind a word of sinfo's, such as `drained*`, that keep jobs off a node."""
    return {state for state, sign in _IN_SINFO.items() if re.search(sign, word)}
