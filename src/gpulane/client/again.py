"""Describe a stored job anew: for a retry with other resources, or for a rerun."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpulane.client.changed_inputs import changed_inputs
from gpulane.client.context import Context, info_of
from gpulane.client.describing import describe, fitted
from gpulane.client.origin import Origin, plain
from gpulane.client.reports import TargetInfo
from gpulane.config.text import Text, read_text
from gpulane.config.value import Value
from gpulane.errors import BadInput, Refused
from gpulane.job.description import Description, checked, overridden
from gpulane.job.keys import RETRY_KEYS, flatten
from gpulane.launch.site import Run
from gpulane.schedulers.registry import supports_of
from gpulane.store.stored import StoredJob
from gpulane.targets.contract import AnyTarget
from gpulane.targets.support import check_support

_NAMES_LISTED = 5


def with_resources(
    context: Context, stored: StoredJob, run: Run, keys: Mapping[str, object]
) -> tuple[Run, Origin | None]:
    """The round with these keys set in its job, and its origin likewise. Raises BadInput."""
    values, target = flatten(_values(keys)), context.target(stored.target)
    for key, value in values.items():
        if key not in RETRY_KEYS:
            raise value.error(
                f"a retry takes other resources, and keeps the job's '{key}'",
                f"'gpulane rerun {stored.id}' makes a new job, and takes any key.",
            )
    job, given_so_far = run.job, _joined(run.retry_keys, plain(values))
    origin = Origin.saved_in(context.store.folder(stored))
    if origin and (file := origin.file):
        origin = replace(origin, keys=_joined(origin.keys, given_so_far))
        _require_folder(stored, origin)
        # The file's own directives must make way, so it is read again.
        own = {key: value for key, value in origin.keys.items() if key != "after"}
        described = fitted(_read(file, own, target), target, _values(origin.defaults))
        anchors = ("workdir", "image", "mounts", "python", "after")
        job = replace(described.job, **{field: getattr(job, field) for field in anchors})
        described = replace(described, job=job, warnings=())
    else:
        described = checked(_with_more(Description(job=job), values), is_new=False)
        if origin and origin.job:
            given = _with_more(Description(job=origin.job, places=origin.places), values)
            origin = replace(origin, job=given.job, places=given.places)
    for warning in check_support(described, stored.target.name, supports_of(stored.target)):
        context.notify(f"warning: {warning}")
    return replace(run, job=described.job, retry_keys=given_so_far), origin


def for_rerun(
    context: Context, stored: StoredJob, target: AnyTarget, keys: Mapping[str, object]
) -> tuple[Description, bool]:
    """The job as it was given, with these keys set, and whether it has a target's defaults in it.

    A native file is read as it is today, since it is the job's script too.
    """
    run, origin = beginnings(context, stored)
    if origin and origin.file:
        _require_folder(stored, origin)
        file, own = native_file(context, origin)
        return _read(file, _joined(own, _values(keys)), target), False
    given = given_job(context, stored, origin)
    if not run.has_remote_workdir and not os.path.isdir(run.job.workdir) and "workdir" not in keys:
        problem = f"the folder of job {stored.id}, {run.job.workdir}, is gone"
        raise BadInput(problem, fix="Name another with --workdir.")
    return describe(given, keys), origin is None


def beginnings(context: Context, stored: StoredJob) -> tuple[Run, Origin | None]:
    """The job's run and its origin, which one of 0.1.0 lacks. Refuses a shell."""
    run = context.store.run(stored)
    if run.interactive:
        raise Refused(f"job {stored.id} was a shell", fix="Start another with 'gpulane shell'.")
    return run, Origin.saved_in(context.store.folder(stored))


def own_target(context: Context, stored: StoredJob) -> TargetInfo:
    """The job's target as it is today, with any simulated GPUs that the job had."""
    info = info_of(context.named(stored.target.name))
    simulated = {k: v for k, v in stored.target.options.items() if k == "simulate"}
    return replace(info, options=info.options | simulated)


def native_file(context: Context, origin: Origin) -> tuple[Text, dict[str, object]]:
    """The job's native file as it is today, and the keys that were given beside it."""
    assert origin.file
    if today := _changed_file(origin):
        context.notify(f"{origin.file.origin} has changed, and is taken as it is now")
    own = dict(origin.keys)
    if isinstance(after := own.get("after"), list):
        own["after"] = [id for id in after if context.store.get(id)] or None
    return today or origin.file, own


def given_job(context: Context, stored: StoredJob, origin: Origin | None) -> Description:
    """A job that no native file made, as it was given, with its folder as seen from here."""
    run = context.store.run(stored)
    job = origin.job if origin and origin.job else run.job
    workdir = run.job.workdir
    if not run.has_remote_workdir and os.path.isdir(workdir):
        workdir = os.path.relpath(workdir)  # a remote target takes an absolute one for its own
    job = replace(
        job,
        rows=run.job.rows,
        commands=run.job.commands,
        workdir=job.workdir if origin and job.workdir.startswith(("/", "~")) else workdir,
        after=tuple(filter(context.store.get, job.after)),
    )
    return Description(job=job, places=origin.places if origin else {})


def change_warnings(
    context: Context, stored: StoredJob, run: Run, scripts: Mapping[str, str]
) -> Iterator[str]:
    """What a retry says of files that have changed. `scripts` has today's hashes of the run's."""
    kept = changed_inputs(context, stored, run)
    if (origin := Origin.saved_in(context.store.folder(stored))) and (
        file := _changed_file(origin)
    ):
        kept = list(dict.fromkeys([file.origin, *kept]))
    if kept:
        yield (
            f"changed since job {stored.id} was submitted: {_listed(kept)}. The retry has the "
            f"files as they were, and 'gpulane rerun {stored.id}' takes today's"
        )
    if taken := [name for name, digest in run.scripts.items() if scripts.get(name) != digest]:
        yield (
            f"changed since job {stored.id} was submitted: {_listed(taken)}. The job runs in "
            "place, so the retry has today's files"
        )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _changed_file(origin: Origin) -> Text | None:
    """The job's native file as it is today, if it is still there and has changed."""
    path = os.fsdecode(os.path.join(origin.folder, origin.path))
    if origin.text and not origin.text.is_pasted and origin.path != b"-" and os.path.isfile(path):
        with suppress(BadInput):
            if (today := read_text(path)).content != origin.text.content:
                return replace(today, origin=os.fsdecode(origin.path))
    return None


def _values(keys: Mapping[str, object]) -> dict[str, Value]:
    return {key: Value.of(value, key) for key, value in keys.items()}


def _read(file: Text, keys: Mapping[str, object], target: AnyTarget) -> Description:
    return describe(file, keys, target.query, target.entry.scheduler)


def _with_more(described: Description, values: Mapping[str, Value]) -> Description:
    """The job with these keys set. Its `native` lines stay, before the new ones."""
    old, described = described.job.native, overridden(described, values)
    native = {
        name: tuple(dict.fromkeys((*old.get(name, ()), *lines)))
        for name, lines in described.job.native.items()
    }
    return replace(described, job=replace(described.job, native=native))


def _joined(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """Both sets of flags, the new ones last, so that they win."""
    joined = {key: value for key, value in old.items() if key not in new} | dict(new)
    for key in old.keys() & new.keys() & {"env", "native"}:
        before, after = (Value.of(each[key], key).mapping(key) for each in (old, new))
        joined[key] = plain(before) | plain(after)
    return joined


def _require_folder(stored: StoredJob, origin: Origin) -> None:
    if os.getcwdb() != origin.folder:
        folder, file = os.fsdecode(origin.folder), os.fsdecode(origin.path)
        raise Refused(
            f"job {stored.id} came from {file}, whose paths start from another folder",
            fix=f"Run 'cd {shlex.quote(folder)}' first.",
        )
