"""Show a stored job as it was submitted, with the commit and the changes that it came from."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress

from msgspec.structs import replace

from gpulane.client.checkout import saved_checkout, saved_diff
from gpulane.client.context import Context
from gpulane.client.describing import describe
from gpulane.client.origin import Origin
from gpulane.client.reports import Shown, shown
from gpulane.errors import BadInput
from gpulane.job.description import Description
from gpulane.launch.script import read_secrets
from gpulane.store.stored import StoredJob

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6


def as_submitted(context: Context, stored: StoredJob) -> Shown:
    """The job before its target's defaults and any retry. One of 0.1.0 has those defaults."""
    folder = context.store.folder(stored)
    run, origin = context.store.run(replace(stored, round=1)), Origin.first_in(folder)
    job = run.job
    if origin and origin.job:
        job = replace(origin.job, rows=job.rows, commands=job.commands)
    found = shown(Description(job=job))
    started_in = run.job.workdir
    if origin and (file := origin.file):
        name = stored.target.scheduler
        with suppress(BadInput):  # it may name files that are gone
            name = describe(file, {}).format
        found = replace(found, format=name, text=file.content, keys=origin.keys)
        started_in = os.fsdecode(origin.folder)
    checkout = saved_checkout(folder, stored.round)
    diff = saved_diff(folder, checkout).decode(errors="replace") if checkout else None
    for secret in _secrets(context, stored, run.job.pass_env) if diff else ():
        diff = diff and diff.replace(secret, "***")
    return replace(
        found, id=stored.id, target=stored.target.name, folder=started_in, git=checkout, diff=diff
    )


def followed(context: Context, stored: StoredJob) -> list[str]:
    """The ids of the jobs that it follows. Its row has only those that it had to wait for."""
    ids = {*stored.after, *stored.takes_from}
    if origin := Origin.saved_in(context.store.folder(stored)):
        given = origin.job.after if origin.job else origin.keys.get("after")
        ids.update(given if isinstance(given, list | tuple) else ())
    return sorted(ids, key=int)


def own_script(context: Context, stored: StoredJob) -> str | None:
    """The native file that the job runs, or the command that was given in its place."""
    origin = Origin.first_in(context.store.folder(stored))
    if not (origin and origin.text):
        return None
    command = origin.keys.get("command", origin.text.content)
    return shlex.join(command) if isinstance(command, list) else str(command)


def diff_of(context: Context, stored: StoredJob, round: int) -> bytes:
    """The uncommitted changes with which this round ran, as `git apply` takes them."""
    if not 1 <= round <= stored.round:
        fix = f"Its rounds are 1 to {stored.round}." if stored.round > 1 else "It has only one."
        raise BadInput(f"job {stored.id} has no round {round}", fix=fix)
    folder = context.store.folder(stored)
    if not (first := saved_checkout(folder, round)):
        raise BadInput(f"job {stored.id} has no record of a git repository")
    checkout = (first, *first.retries)[-1]
    if checkout.problem:
        context.notify(f"warning: the record of job {stored.id} is not whole: {checkout.problem}")
    if checkout.left_out:
        context.notify(f"warning: too large for the diff: {', '.join(checkout.left_out)}")
    return saved_diff(folder, checkout)


def _secrets(context: Context, stored: StoredJob, named: tuple[str, ...]) -> list[str]:
    """The lines of the secrets that the job was passed or inherited. A diff may hold them too."""
    values = {}
    with suppress(FileNotFoundError):
        values = read_secrets(os.fsdecode(context.store.folder(stored).read("secrets.sh")))
    with suppress(FileNotFoundError):
        inherited = context.store.folder(stored).environment().items()
        values |= {os.fsdecode(name): os.fsdecode(value) for name, value in inherited}
    secrets = [
        value for name, value in values.items() if name in named or _SECRET_NAME.search(name)
    ]
    lines = [line for secret in secrets for line in secret.splitlines()]
    return sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len, reverse=True)
