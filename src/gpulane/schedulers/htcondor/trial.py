"""Try a site out. HTCondor has no trial submission, so its rules are applied to a dry run's ad."""

from __future__ import annotations

import re
from collections.abc import Iterator
from shlex import quote

from gpulane.job.units import time_text
from gpulane.schedulers.htcondor.config import Rule, ScheddConfig
from gpulane.schedulers.htcondor.settings import HTCondorSettings
from gpulane.schedulers.htcondor.survey import PoolInSight
from gpulane.targets.contract import SiteAdvice

_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|(?:(?:MY|TARGET)\.)?\b([A-Za-z_]\w*)\b(?!\s*\()', re.I)
_NO_ATTRIBUTES = ("true", "false", "undefined", "error", "is", "isnt", "")
# The schedd sets these itself, so a dry run's ad lacks them.
_OF_THE_SCHEDD = ("owner", "user", "osuser", "qdate", "globaljobid", "totalsubmitprocs")
_LIKE_A_TIME = re.compile(r"run_?time|wall|duration|length|flavou?r", re.IGNORECASE)
_SCRIPT = """\
folder=$(mktemp -d) && cd "$folder" || exit
trap 'cd / && rm -rf "$folder"' EXIT
printf %s {submit_file} >trial.sub && echo '#!/bin/sh' >launch.sh || exit
condor_submit -dry-run dry trial.sub skip_filechecks=true >said 2>&1 || {{ grep . said; exit 0; }}
{{ grep = dry; echo "Owner = \\"$(id -un)\\""; }} | sed 's/=/ = /' >ad
sed 's/^/has /; s/ *=.*//' ad
"""


def script(submit_file: str, config: ScheddConfig) -> str:
    """Prints the attributes of this file's job and the value of each rule, or else the error."""
    tests = (
        f'echo "rule {rule.name} $(condor_q -jobads ad -af {quote(f"({rule.expression})")} 2>&1)"'
        for rule in config.rules
    )
    return _SCRIPT.format(submit_file=quote(submit_file)) + "\n".join(tests)


def findings(
    output: str, config: ScheddConfig, survey: PoolInSight, settings: HTCondorSettings
) -> Iterator[SiteAdvice]:
    """What the site needs, from the output of `script` and all else that is known of it."""
    present = set(re.findall(r"^has (?:my\.|\+)?(\w+)", output.lower(), re.MULTILINE))
    if not present:
        yield SiteAdvice(f"condor_submit refuses a trial job: {' '.join(output.split())}")
    values = dict(re.findall(r"^rule (\S+) (.*)", output, re.MULTILINE))
    for rule in config.rules:
        if values.get(rule.name) in ("false", "undefined"):
            yield from _about(rule, present, config)
    if not config.allows_streaming and settings.streaming is None:
        yield SiteAdvice(
            "the site has a rule on streaming, so logs come by condor_tail while a job runs. "
            "That needs no setting"
        )
    for attribute in config.time_attributes if settings.time_attribute is None else ():
        steps = ", ".join(f"{name}={time_text(limit)}" for limit, name in attribute.steps)
        check = f". If its steps are not {steps}, give them with --time-attribute" if steps else ""
        yield SiteAdvice(f"the site reads +{attribute.name}, so 'time' is sent as that too{check}")
    if survey.doubt:
        yield SiteAdvice(f"{survey.doubt}, so HTCondor alone judges whether a job can run")
    elif not any(host.gpus for host in survey.hosts):
        yield SiteAdvice("no machine advertises a GPU, so a job that asks for one needs --force")


def _about(rule: Rule, present: set[str], config: ScheddConfig) -> Iterator[SiteAdvice]:
    """Advice on a rule that the trial job fails, unless the schedd may yet make it pass."""
    names = dict.fromkeys(_NAME.findall(rule.expression))
    absent = [name for name in names if name.lower() not in (*present, *_NO_ATTRIBUTES)]
    supplied = {*_OF_THE_SCHEDD, *re.findall(r"\w+", config.transforms.lower())}
    wanted = [name for name in absent if name.lower() not in supplied]
    if absent and not wanted:
        return
    problem = f"the site's rule {rule.name} would refuse a job: {rule.reason or rule.expression}"
    known = {attribute.name.lower() for attribute in config.time_attributes}
    flags: list[str] = []
    for name in wanted:
        if name.lower() in known:
            flags += ["--default", "time=TIME"]
        elif _LIKE_A_TIME.search(name):
            flags += ["--time-attribute", name, "--default", "time=TIME"]
        elif name.lower() in ("acctgroup", "accountinggroup"):
            flags += ["--default", "native.htcondor=accounting_group = GROUP"]
        else:
            flags += ["--default", f'native.htcondor=+{name} = "VALUE"']
    yield SiteAdvice(problem, tuple(flags))
