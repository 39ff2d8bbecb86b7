"""Hand a job to its target: as a new job, as a retry, or as a shell on the user's terminal.

A job is stored before its request is sent, and accepted once the target has it. So a client that
is killed on the way leaves one tracked job or none: `recover_abandoned` settles which.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulane.client.chains import Chain, chain_of, unfinished_dependencies
from gpulane.client.checkout import Recorder
from gpulane.client.context import Context, On
from gpulane.client.describing import anchored, fitted, passed_variables
from gpulane.client.monitor import Monitor, request_cancel
from gpulane.client.origin import Origin
from gpulane.client.python.needs import PythonNeeds, needs_of
from gpulane.client.reports import DryRun
from gpulane.client.scripts import script_hashes
from gpulane.config.text import PASTED
from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.job.description import Description
from gpulane.job.model import Job
from gpulane.job.spans import Spans
from gpulane.launch.script import read_secrets, secrets_script
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.schedulers.registry import supports_of
from gpulane.store.folder import JobFolder
from gpulane.store.params import save_params
from gpulane.store.stored import StoredJob
from gpulane.store.usage import Asked
from gpulane.targets.contract import AnyTarget, Receipt, Request, Submission
from gpulane.targets.files import staging
from gpulane.targets.support import check_support, refusal

if TYPE_CHECKING:
    from gpulane.client.snapshot import Snapshot

_GIVE_UP_AFTER_S = 600  # a request may still be on its way when its client dies


class Prepared(Struct, kw_only=True):
    """A checked job that nothing has been written for yet."""

    target: AnyTarget
    job: Job
    default_name: str | None
    origin: Origin | None
    after: tuple[StoredJob, ...]
    chain: Chain
    snapshot: Snapshot | None
    python: PythonNeeds
    secrets: dict[str, str]
    warnings: list[str]
    force: bool
    interactive: bool = False
    has_remote_workdir: bool = False
    scripts: dict[str, str] = {}

    def blank(self) -> StoredJob:
        """The job's row for the store, with a new token and no id yet."""
        return StoredJob(
            token=os.urandom(7).hex(),
            name=self.job.name or self.default_name,
            target=self.target.entry,
            submitted=time.time(),
            size=self.job.tasks,
            nodes=self.job.command_nodes,
            asked=Asked.of(self.job),
            after=tuple(other.id for other in self.after),
            has_folders=self.snapshot is not None and not self.has_remote_workdir,
            takes_from=tuple(other.id for other in self.chain.follows),
        )

    def submission(self, stored: StoredJob) -> Submission:
        """What the target is given for the first round of this stored job."""
        run = Run(
            id=stored.id,
            token=stored.token,
            job=self.job,
            has_inputs=bool(self.snapshot and self.snapshot.has("inputs")),
            has_data=bool(self.snapshot and self.snapshot.has("data")),
            scripts=self.scripts,
            follows=tuple(self.chain.follows),
            python=self.python.use,
            has_secrets=bool(self.secrets),
            interactive=self.interactive,
            has_remote_workdir=self.has_remote_workdir,
        )
        folder = self.target.store.folder(stored)
        trees = self.snapshot.trees if self.snapshot else ()
        return Submission(
            run=run,
            folder=folder,
            after=self.after,
            force=self.force,
            trees=trees,
            recipe=self.python.recipe,
            secrets=self.secrets,
        )


def prepare(
    context: Context,
    described: Description,
    on: On,
    *,
    force: bool,
    interactive: bool = False,
    takes_defaults: bool = True,
) -> Prepared:
    """Fit the job to its target, check it, and choose the files that travel with it."""
    named = context.named(on)
    target = context.target(named.entry)
    given, defaults = described, named.defaults if takes_defaults else {}
    described = fitted(described, target, defaults, interactive=interactive)
    followed = described.job.after
    after = unfinished_dependencies(context, described, target)
    described = replace(described, job=replace(described.job, after=tuple(job.id for job in after)))
    warnings = check_support(described, named.entry.name, supports_of(target.entry))
    is_remote = not (target.shares_files or described.job.self_contained)
    has_remote_workdir = is_remote and described.job.workdir.startswith(("/", "~"))
    described = anchored(described, shares_files=target.shares_files)
    secrets, unset = passed_variables(described, target)
    is_in_place = has_remote_workdir or (target.shares_files and not described.job.self_contained)
    chain = chain_of(context, described, target, followed, is_in_place=is_in_place)
    if is_in_place and described.job.discard:
        warnings.append("'discard' has no effect on a job that runs in place")
    python = needs_of(described, target, is_in_place=is_in_place, is_here=not has_remote_workdir)
    warnings = [*described.warnings, *warnings, *unset, *chain.warnings, *python.warnings]
    snapshot = None
    if described.job.self_contained or not target.shares_files:
        snapshot = _snapshot(context, described, chain, python)
        warnings += snapshot.warnings
    ids = [context.store.find(other).id for other in given.job.after]
    job = described.job
    return Prepared(
        target=target,
        origin=Origin.of(given, defaults, ids) if takes_defaults else None,
        job=target.packed(job, job.tasks) if job.auto_pack else job,
        default_name=_default_name(given, job),
        after=after,
        chain=chain,
        snapshot=snapshot,
        python=python,
        secrets=secrets | python.secrets,
        warnings=warnings,
        force=force,
        interactive=interactive,
        has_remote_workdir=has_remote_workdir,
        scripts={} if snapshot or interactive else script_hashes(described.job),
    )


def prepare_rerun(
    context: Context, stored: StoredJob, on: On, keys: Mapping[str, object], force: bool
) -> Prepared:
    """As `prepare`, for a stored job. Without `on` it keeps its target, and any simulated GPUs."""
    from gpulane.client.again import for_rerun, own_target

    if on is None:
        on = own_target(context, stored)
    target = context.target(context.named(on).entry)
    described, has_defaults = for_rerun(context, stored, target, keys)
    return prepare(context, described, on, force=force, takes_defaults=not has_defaults)


def _snapshot(
    context: Context, described: Description, chain: Chain, python: PythonNeeds
) -> Snapshot:
    """The job's inputs and data, without what it takes from the jobs that it follows."""
    from gpulane.client.snapshot import Snapshot

    store = context.store
    earlier = [
        store.run(store.find(each.id)).job for each in chain.follows if each.shape != "array"
    ]
    return Snapshot(
        described,
        skip=context.home.state,
        taken=chain.taken,
        added={**chain.added, **python.files},
        packages=python.packages,
        arriving=[output for job in earlier for output in job.outputs],
    )


def dry_run(prepared: Prepared) -> DryRun:
    """Plan the job under the next free id, and write nothing."""
    target = prepared.target
    submission = prepared.submission(replace(prepared.blank(), id=target.store.next_id()))
    request = target.plan(replace(submission, tries_first=True))
    return DryRun(
        target=target.entry.name,
        files=request.files,
        commands=request.commands,
        inputs=tuple(prepared.snapshot.names if prepared.snapshot else ()),
        python=prepared.python.summary,
        warnings=(*prepared.warnings, *request.warnings),
        simulated="simulate" in target.entry.options,
    )


def submit(context: Context, prepared: Prepared) -> StoredJob:
    """Store the job and send it. A refusal leaves no trace, and Ctrl-C cancels what was sent."""
    target = prepared.target
    recorder = Recorder(None if prepared.has_remote_workdir else prepared.job.workdir)
    prepared.chain.bring(context, prepared.job.workdir)
    with _staged(context, prepared) as (stored, submission, request):
        try:
            recorder.settle()
            stored = _accept(context, stored, submission.run, target.submit(submission, request))
            recorder.save(submission.folder)
        except (Refused, BadInput):
            _forget(context, stored)
            raise
        except KeyboardInterrupt:  # the caller never learns the id, so the job must not run on
            with context.store.editing(stored.id) as stored:
                stored.is_cancelled = True
            if stored.is_accepted:
                target.cancel(stored)
            else:
                _recover(context, stored)
            raise
    if submission.trees:
        from gpulane.client.changed_inputs import note_inputs

        with suppress(OSError):  # the job runs, and this only serves a notice
            note_inputs(submission.folder, submission.trees, but=prepared.chain.added)
    return stored


def retry(
    context: Context,
    stored: StoredJob,
    keys: Mapping[str, object],
    *,
    force: bool,
    tasks: Spans | None = None,
) -> StoredJob:
    """Run the tasks that didn't succeed again, as a new round under the same id.

    `keys` give it other resources. With `tasks` it takes only those, and the job may still run.
    """
    from gpulane.client import again

    store, target = context.store, context.target(stored.target)
    with _sole_submitter(store.folder(stored), wait=True):
        _recover_retry(context, store.find(stored.id))
        stored = store.find(stored.id)
        submission = _next_round(context, stored, tasks, force=force)
        run, origin = submission.run, None
        # Only a job that runs in place has today's files in a retry.
        recorder = Recorder(run.job.workdir if _sees_workdir(run, target) else None)
        if keys:
            run, origin = again.with_resources(context, stored, run, keys)
        if run.job.auto_pack:
            run = replace(run, job=target.packed(run.job, run.count))
        scripts = script_hashes(run.job) if run.scripts else {}
        submission = replace(submission, run=replace(run, scripts=scripts))
        request = target.plan(submission)
        for warning in (*again.change_warnings(context, stored, run, scripts), *request.warnings):
            context.notify(f"warning: {warning}")
        _write_round(context, stored, submission, request)
        try:
            recorder.settle()
            receipt = target.submit(submission, request)
        except (Refused, BadInput):
            os.unlink(store.run_path(stored, submission.run.round))
            raise
        stored = _accept(context, stored, submission.run, receipt)
        if stored.is_cancelled:  # meanwhile
            target.cancel(stored)
        recorder.save(submission.folder, submission.run.round)
        if origin and not tasks:
            origin.save(submission.folder)
        return stored


def _sees_workdir(run: Run, target: AnyTarget) -> bool:
    return target.shares_files and not run.job.self_contained


def _next_round(
    context: Context, stored: StoredJob, tasks: Spans | None, *, force: bool
) -> Submission:
    """What the target is given for a retry. Refuses a job that has nothing to retry."""
    from gpulane.client.single_tasks import last_round_with, to_retry

    store, folder = context.store, context.store.folder(stored)
    if not (stored.has_ended or tasks):
        named = ", or name the tasks that have ended with --task" if stored.size > 1 else ""
        raise Refused(
            f"job {stored.id} is still {stored.state}", fix=f"Wait for it, or cancel it{named}."
        )
    unsuccessful = (task for task in store.tasks(stored) if task.state != "succeeded")
    failed = to_retry(context, stored, tasks) if tasks else unsuccessful
    again = Starts((task.index, task.attempt + 1) for task in failed)
    if not again:
        raise Refused(f"job {stored.id} has succeeded, so there is nothing to retry")
    earlier = last_round_with(context, stored, again)
    if earlier.interactive:
        raise Refused(f"job {stored.id} was a shell", fix="Start another with 'gpulane shell'.")
    known = Description(job=Job(after=tuple(other for other in stored.after if store.get(other))))
    after = unfinished_dependencies(context, known, context.target(stored.target))
    job = replace(earlier.job, after=tuple(other.id for other in after))
    secrets = read_secrets(os.fsdecode(folder.read("secrets.sh"))) if earlier.has_secrets else {}
    # A spare worker may outlast its job in the scheduler's queue, as may a unit whose tasks were
    # cancelled singly. It must not start with this round's launcher.
    has_spares = store.run(replace(stored, round=1)).job.workers > 0
    has_units = not stored.has_ended or bool(stored.cancelled_tasks) or has_spares
    overlaps = has_units and context.target(stored.target).may_overlap(stored)
    return Submission(
        run=replace(earlier, job=job, round=stored.round + 1, again=again, overlaps=overlaps),
        folder=folder,
        after=after,
        force=force,
        previous=stored.handle,
        joins_others=not stored.has_ended,
        secrets=secrets,
    )


def shell(context: Context, monitor: Monitor, described: Description, on: On, force: bool) -> int:
    """Run the job on the user's terminal, and forget it when they leave. Gives its exit code."""
    job = described.job
    unfit = {
        "array": job.is_array,
        "inputs": job.inputs,
        "data": job.data,
        "outputs": job.outputs,
        "retries": job.retries,
        "resume": job.resume,
    }
    for key, is_used in unfit.items():
        if is_used:
            problem = f"a shell is one task that runs in place, so it can't honour '{key}'"
            raise Refused(problem, where=described.places.get(key))
    target = context.target(context.named(on).entry)
    support = supports_of(target.entry)["shell"]
    if support.level == "no":
        raise refusal(target.entry.name, "shell", support)
    prepared = prepare(context, described, on, force=force, interactive=True)
    if support.note:
        prepared.warnings.append(f"'shell' on {target.entry.name}: {support.note}")
    with _staged(context, prepared) as (stored, submission, request):
        try:
            return target.shell(stored, submission, request)
        finally:
            stored = context.store.find(stored.id)
            with suppress(Unreachable):
                if stored.is_accepted:
                    for _ in monitor.watch([request_cancel(context, stored)]):
                        pass
                    target.discard(context.store.find(stored.id))
                context.store.remove(stored)


@contextmanager
def _staged(
    context: Context, prepared: Prepared
) -> Iterator[tuple[StoredJob, Submission, Request]]:
    """Plan the job and write its files. It stays out of every list until it is accepted."""
    store, blank = context.store, prepared.blank()
    # Planned before it takes an id, so that a refusal leaves no trace.
    submission = prepared.submission(replace(blank, id=store.next_id()))
    request = prepared.target.plan(submission)
    stored = store.add(blank)
    with _sole_submitter(store.folder(stored), wait=True):
        try:
            if stored.id != submission.run.id:
                submission = prepared.submission(stored)
                request = prepared.target.plan(submission)
            for warning in (*prepared.warnings, *request.warnings):
                context.notify(f"warning: {warning}")
            if prepared.origin:
                prepared.origin.save(submission.folder)
            if prepared.secrets:
                submission.folder.write("secrets.sh", secrets_script(prepared.secrets))
            _write_round(context, stored, submission, request)
        except BaseException:
            store.remove(stored)
            raise
        yield stored, submission, request


def recover_abandoned(
    context: Context, jobs: list[StoredJob], among: Callable[[StoredJob], bool] = lambda job: True
) -> list[Unreachable]:
    """Settle the submissions, and the retries of these jobs, whose client is gone.

    `among` picks the submissions, since some targets may not answer. Gives their errors.
    """
    store = context.store
    unaccepted = list(filter(among, store.unaccepted()))
    retried = [job for job in jobs if os.path.exists(store.run_path(job, job.round + 1))]
    errors = []
    for stale in (*unaccepted, *retried):
        try:
            with suppress(BlockingIOError), _sole_submitter(store.folder(stale), wait=False):
                stored = store.get(stale.id)  # anew, since its client may have finished meanwhile
                if stored and stored.is_accepted:
                    _recover_retry(context, stored)
                elif stored:
                    _recover(context, stored)
        except Unreachable as error:
            errors.append(error)
    return errors


def _recover(context: Context, stored: StoredJob) -> None:
    """Accept a job that its target turns out to have, or drop one that can no longer arrive."""
    store, target = context.store, context.target(stored.target)
    was_sent = os.path.exists(store.run_path(stored, 1))
    if staging.was_cut_short(store.folder(stored)):
        _forget(context, stored)
    elif was_sent and (receipt := target.recover(stored, store.run(stored))):
        stored = _accept(context, stored, store.run(stored), receipt)
        if stored.is_cancelled:
            target.cancel(stored)
    elif time.time() - stored.submitted > _GIVE_UP_AFTER_S:
        _forget(context, stored)


def _forget(context: Context, stored: StoredJob) -> None:
    """Remove a job that was never accepted, with the local trees that only it used."""
    from gpulane.targets.files.cache import Cache

    staging.abandon(context.store.folder(stored), context.store.path)
    context.store.remove(stored)
    Cache(context.store.path).sweep()


def _recover_retry(context: Context, stored: StoredJob) -> None:
    """As `_recover`, for a next round that was written but never accepted."""
    path = context.store.run_path(stored, stored.round + 1)
    if not os.path.exists(path):
        return
    run = context.store.run(replace(stored, round=stored.round + 1))
    if receipt := context.target(stored.target).recover(stored, run):
        _accept(context, stored, run, receipt)
    elif time.time() - os.path.getmtime(path) > _GIVE_UP_AFTER_S:
        os.unlink(path)


def _write_round(
    context: Context, stored: StoredJob, submission: Submission, request: Request
) -> None:
    """Write a round's files. The run is last: once it exists, the round may have been sent."""
    for name, content in request.files.items():
        submission.folder.write(name, content)
    if submission.run.round == 1:
        save_params(submission.folder, submission.run.job)
    context.store.save_run(stored, submission.run)


def _accept(context: Context, stored: StoredJob, run: Run, receipt: Receipt) -> StoredJob:
    """Record that the target has this round."""
    with context.store.editing(stored.id) as stored:
        if run.round > stored.round:
            context.store.reopen(stored, run)
        stored.is_accepted, stored.handle = True, msgspec.to_builtins(receipt.handle)
        ids = [stored.native_id if stored.earlier_rounds else None, receipt.native_id]
        if receipt.native_id and (stored.native_ids or stored.round == 1):
            stored.native_ids += tuple(receipt.native_id.split(","))
        stored.native_id = ",".join(dict.fromkeys(filter(None, ids))) or None
        stored.simulated = receipt.simulated
    context.target(stored.target).accepted(stored)
    return stored


@contextmanager
def _sole_submitter(folder: JobFolder, *, wait: bool) -> Iterator[None]:
    """Lock the job against other submitters. Without `wait`, may raise BlockingIOError."""
    folder.create()
    with open(folder.file("submit.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _default_name(given: Description, job: Job) -> str | None:
    """A name for a job that has none: its script, or else its program or image.

    `job` is the given one as adapted to its target, which may put a wrapper around its command.
    """
    if job.as_written and job.as_written.script:
        return job.as_written.file_name[:40]
    terms = given.terms
    if terms and not job.as_written:
        job = given.job
    file = given.source.origin if given.source else PASTED
    runs_the_script = terms and terms.is_script and given.job.command == terms.job.command
    if runs_the_script and file not in (PASTED, "-"):
        words = [file]
    else:
        words = job.command.split() if isinstance(job.command, str) else list(job.command or ())
    named = [word for word in words[:3] if word.endswith((".py", ".sh", ".R", ".jl"))] or words
    name = os.path.basename(named[0] if named else job.image or "")
    return name[:40] if name.isprintable() and name else None
