"""Give a stored job back as a file and keys, which can be changed and then submitted."""

from __future__ import annotations

import os
from collections.abc import Mapping

from msgspec import Struct

from gpulane.client.again import beginnings, given_job, native_file, own_target
from gpulane.client.context import Context, info_of
from gpulane.client.origin import plain
from gpulane.client.reports import TargetInfo
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.job.keys import flatten
from gpulane.job.write import given_entries
from gpulane.store.stored import StoredJob


class EditableJob(Struct, frozen=True, kw_only=True):
    """A job as the arguments of `submit` that make it anew."""

    id: str
    on: TargetInfo
    file: Text | None = None  # a native file, as it is today
    keys: dict[str, object]  # `gpus` is split into `gpus.count` and so on
    can_rerun: bool = True  # or else its target or its folder is in the way


def editable(context: Context, stored: StoredJob) -> EditableJob:
    """What `rerun` starts from. The notices say where submitting that would differ."""
    run, origin = beginnings(context, stored)
    can_rerun = run.has_remote_workdir or os.path.isdir(run.job.workdir)
    try:
        on = own_target(context, stored)
    except BadInput:
        on, can_rerun = info_of(context.named(None)), False
        context.notify(f"warning: the target of job {stored.id}, {stored.target.name}, is gone")
    if origin and origin.file:
        file, own = native_file(context, origin)
        keys = _split(own)
        if origin.folder != os.getcwdb():
            keys["workdir"], can_rerun = run.job.workdir, False
            context.notify(
                f"warning: job {stored.id} was submitted from {os.fsdecode(origin.folder)}. It "
                "keeps its folder, but check any relative paths in its file's directives"
            )
        return EditableJob(id=stored.id, on=on, file=file, keys=keys, can_rerun=can_rerun)
    given = given_job(context, stored, origin)
    keys = given_entries(given.job, given.places)
    if given.job.workdir != "." and context.target(context.named(on).entry).shares_files:
        keys["workdir"] = run.job.workdir
    if not origin:
        context.notify(
            f"warning: job {stored.id} is shown as its target got it, with that target's "
            "defaults. If you change it, today's defaults are added"
        )
    return EditableJob(id=stored.id, on=on, keys=keys, can_rerun=can_rerun)


def _split(keys: Mapping[str, object]) -> dict[str, object]:
    """The keys that were given beside a native file, with `gpus` split into its parts."""
    values = {key: Value.of(value, key) for key, value in keys.items()}
    arguments = {"args": values.pop("args")} if "args" in values else {}
    return plain(flatten(values) | arguments)
