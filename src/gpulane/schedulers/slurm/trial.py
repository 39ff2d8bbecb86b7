"""Ask the site, with sbatch --test-only, which requests it takes. Nothing is queued."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from shlex import join

from gpulane.schedulers.slurm.format.write import directive_text
from gpulane.schedulers.slurm.request import Options, Spelling, words
from gpulane.targets.contract import SiteAdvice

ACCOUNTS = 'sacctmgr --noheader --parsable2 show associations user="$(id -un)" format=Account'
# A trial also fails while the nodes are down, where a submission would wait for them.
_PASSED_THE_RULES = r"node configuration is not available|[Rr]equired node not available"
_USUAL_TIME = "1h"
_MOST_ACCOUNTS = 3

# Tries requests in turn. Gives what the site said to each, up to the first that it took: None.
Try = Callable[[Sequence[Options]], list[str | None]]


def trial_script(requests: Sequence[Options]) -> str:
    """A script that prints a line for each request, until one is taken."""
    lines = [
        "file=$(mktemp) || exit",
        """trap 'rm -f "$file"' EXIT""",
        "try() {",
        """    printf '%s\\n' '#!/bin/sh' "$@" true >"$file" || exit""",
        '    said=$(sbatch --test-only "$file" 2>&1) && echo taken && exit 0',
        """    echo "refused $(printf %s "$said" | tail -c 1000 | tr -s '\\n' ' ')\"""",
        "}",
    ]
    for options in requests:
        directives = (f"#SBATCH {directive_text(word)}" for word in words(options))
        lines.append(join(["try", *directives]))
    return "\n".join(lines)


def parse_trials(output: str) -> list[str | None]:
    """Read the output of `trial_script`."""
    found = re.findall(r"(?m)^(?:taken|refused (.*))$", output)
    answers: list[str | None] = [re.sub(r"sbatch: (error: )?", "", said).strip() for said in found]
    return [*answers[:-1], None] if output.split()[-1:] == ["taken"] else answers


def first_taken(spellings: Sequence[Spelling], attempt: Try) -> Spelling | None:
    """The first spelling that the site takes, or failing that, the first that its rules allow."""
    answers = attempt([spelling.options for spelling in spellings])
    pairs = list(zip(spellings, answers, strict=False))
    taken = [spelling for spelling, said in pairs if said is None]
    allowed = [spelling for spelling, said in pairs if re.search(_PASSED_THE_RULES, said or "")]
    return next(iter(taken or allowed), None)


def needs(
    spellings: Sequence[Spelling], whole_node: Spelling, accounts: str, attempt: Try
) -> list[SiteAdvice]:
    """What a job needs at this site beyond its usual spelling. `accounts` is from ACCOUNTS."""
    usual = spellings[0]
    if (refusal := attempt([usual.options])[0]) is None:
        return []
    timed: Options = {} if "time" in usual.options else {"time": "60"}
    own = [] if "account" in usual.options else list(dict.fromkeys(accounts.split()))
    for account in (None, *own[:_MOST_ACCOUNTS]):
        added = timed | ({"account": account} if account else {})
        ways = [Spelling(s.placement, s.gpu_option, s.options | added) for s in spellings]
        if taken := first_taken(ways, attempt):
            return _advice(usual, taken, added, own, attempt)
    if attempt([whole_node.options | timed])[0] is None:
        finding = f"the site takes a job for a whole node, and refuses one for a GPU: {refusal}"
        return [SiteAdvice(finding, ("--gpu-option", "exclusive"))]
    # The first refusal may hide one that another spelling would have met.
    said = dict.fromkeys(attempt([each.options | timed for each in spellings[:2]]))
    return [SiteAdvice(f"the site refuses a trial job with one GPU: {each}") for each in said]


def _advice(
    usual: Spelling, taken: Spelling, added: Options, accounts: Sequence[str], attempt: Try
) -> list[SiteAdvice]:
    """Advice on each way in which the spelling that was taken must differ from the usual one."""

    def is_needed(name: str) -> bool:
        without = {key: value for key, value in taken.options.items() if key != name}
        return name in added and attempt([without])[0] is not None

    advice = []
    if is_needed("account"):
        finding = f"the site wants an account. Yours are: {', '.join(accounts)}"
        advice.append(SiteAdvice(finding, ("--account", added["account"] or "")))
    if is_needed("time"):
        finding = "the site wants each job to have a time limit"
        advice.append(SiteAdvice(finding, ("--default", f"time={_USUAL_TIME}")))
    if taken.gpu_option != usual.gpu_option:
        finding = f"the site wants GPUs asked for with --{taken.gpu_option}"
        advice.append(SiteAdvice(finding, ("--gpu-option", taken.gpu_option)))
    if (kind := taken.placement.gres_type) and not usual.placement.gres_type:
        finding = f"the site wants a GPU type. A job that names none is sent with one, as {kind}"
        advice.append(SiteAdvice(finding))
    return advice
