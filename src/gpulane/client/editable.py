"""Give a stored job back as a file and keys, which can be changed and then submitted."""

from __future__ import annotations

import os

from msgspec import Struct

from gpulane.client.again import beginnings, given_job, native_file, own_target
from gpulane.client.context import Context
from gpulane.client.reports import TargetInfo
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.job.keys import flatten
from gpulane.job.write import given_entries
from gpulane.store.stored import StoredJob


class Editable(Struct, frozen=True, kw_only=True):
    """A job as the arguments of `submit` that make it anew."""

    id: str
    on: TargetInfo
    file: Text | None = None  # a native file, as it is today
    keys: dict[str, object]  # `gpus` is split into `gpus.count` and so on
    is_from_elsewhere: bool = False  # its native file was submitted from another folder


def editable(context: Context, stored: StoredJob) -> Editable:
    """What `rerun` starts from. The notices say where submitting that would differ."""
    run, origin = beginnings(context, stored)
    on = own_target(context, stored)
    if origin and origin.file:
        file, own = native_file(context, origin)
        arguments = {"args": own.pop("args")} if "args" in own else {}
        values = flatten({key: Value.of(value, key) for key, value in own.items()})
        keys = {key: value.plain() for key, value in values.items()} | arguments
        if is_from_elsewhere := origin.folder != os.getcwdb():
            keys["workdir"] = run.job.workdir
            context.notify(
                f"warning: job {stored.id} was submitted from {os.fsdecode(origin.folder)}. It "
                "keeps its folder, but check any relative paths in its file's directives"
            )
        return Editable(
            id=stored.id, on=on, file=file, keys=keys, is_from_elsewhere=is_from_elsewhere
        )
    given = given_job(context, stored, origin)
    keys = given_entries(given.job, given.places)
    if given.job.workdir != "." and context.target(context.named(on).entry).shares_files:
        keys["workdir"] = run.job.workdir
    if not origin:
        context.notify(
            f"warning: job {stored.id} is shown as its target got it, with that target's "
            "defaults. If you change it, today's defaults are added"
        )
    return Editable(id=stored.id, on=on, keys=keys)
