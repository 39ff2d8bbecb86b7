"""Assemble a job's launcher: one POSIX sh script that holds only the parts that the job needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from shlex import quote

from gpulane.gpu.card import Version
from gpulane.job.model import Job
from gpulane.launch import command, files, image
from gpulane.launch.shell import assign, function, part
from gpulane.launch.site import Run, Site
from gpulane.launch.stream import printf_marker

KILL_DELAY_S = 5  # between SIGTERM and SIGKILL, for a job that names no grace
_CLAIM_PATIENCE_S = 120
_SHARED_MEMORY_MIB = 8192  # the runtimes' 64 MB is too little for PyTorch's loaders


def launcher(run: Run, site: Site) -> str:
    """The text of FOLDER/launch.sh."""
    job, table = run.job, list(command.table_blocks(run))
    # Counting bytes is safe only where the file is written here, and as UTF-8.
    may_seek = site.started_by == "queue" and sys.getfilesystemencoding() == "utf-8"
    lines = [
        "#!/bin/sh",
        f"# The launcher of gpulane job {run.id}.",
        *(part(f"{name}.sh") for name in _parts(run, site)),
        *_settings(run, site),
        *files.launcher_lines(run, site),
        *_reporting(run, site),
        function("_gl_select", command.select_lines(run, table, may_seek=may_seek)),
        function("_gl_job_environment", command.environment_lines(run, site.forwarded)),
        function("_gl_enter", _entering(run, site)),
        function("_gl_command", [command.command_line(job, interactive=run.interactive)]),
        *_hooks(run, site),
        *_gpu_terms(job, site),
    ]
    definitions = "\n".join(filter(None, lines))
    # The table's place is told before the prologue, which may select a task.
    start = "\n".join(filter(None, [site.prologue, '_gl_main "$@"', "exit"]))
    table_line = definitions.count("\n") + start.count("\n") + 4
    return "\n".join([definitions, f"_gl_table_line={table_line}", start, *table, ""])


def secrets_script(variables: Mapping[str, str]) -> str:
    """The text of FOLDER/secrets.sh, kept apart so that the launcher can be shown."""
    return "".join(f"{line}\n" for line in command.settings(variables))


def _parts(run: Run, site: Site) -> Iterator[str]:
    yield "attempt"
    yield "interactive" if run.interactive else "queued" if site.started_by == "queue" else "unit"
    yield "container" if run.job.image else "bare"
    if run.job.time_s and not run.interactive:
        yield "limit"
    if _finds_gpus(run.job, site):
        yield "gpus"


def _finds_gpus(job: Job, site: Site) -> bool:
    return site.started_by == "scheduler" and job.gpus.count > 0 and job.hand_over


def _settings(run: Run, site: Site) -> Iterator[str]:
    job = run.job
    yield f"_gl_dir={site.folder}"
    yield "case $0 in /*) _gl_script=$0 ;; *) _gl_script=$PWD/$0 ;; esac"
    yield assign(newline="\n", hand_over=job.hand_over)
    if site.started_by == "scheduler" and not run.interactive:
        yield f"_gl_unit={site.unit} _gl_restarts={site.restarts}"
        yield assign(count=run.count, pack=job.pack, retries=job.retries, uuids="")
        yield assign(spreads=job.nodes > 1 and job.spread)
    if job.time_s:
        yield assign(
            term_after=job.time_s - (job.grace_s or 0), kill_after=job.grace_s or KILL_DELAY_S
        )
    if job.image:
        yield from _container(run, job.image, site)


def _container(run: Run, reference: str, site: Site) -> Iterator[str]:
    job = run.job
    yield assign(
        image=image.for_apptainer(reference),
        name=reference.removeprefix("docker://"),
        runtimes=" ".join(image.usable_runtimes(job, site.runtimes)),
        real_gpus=(job.gpus.count > 0 or not job.hand_over) and not site.simulated,
        shared_mib=job.memory_mib or _SHARED_MEMORY_MIB,
        nodes=job.nodes,
        interactive=run.interactive,
    )
    mounts = [
        f"_gl_mount {quote(mount.source)} {quote(mount.destination)} "
        + (",readonly" if mount.read_only else "''")
        for mount in job.mounts
    ]
    # Docker refuses two mounts at one place, and the job's own has the say.
    taken = "|".join(quote(os.path.normpath(mount.destination)) for mount in job.mounts)
    own_folder = '_gl_mount "$PWD" "$PWD" ""'
    own_folder = f"case $PWD in {taken}) ;; *) {own_folder} ;; esac" if taken else own_folder
    if run.has_data:
        mounts.append('_gl_mount "$_gl_dir/data" "$_gl_dir/data" ,readonly')
    if any(other.shared for other in run.follows):
        mounts.append('_gl_mount "$_gl_dir/followed" "$_gl_dir/followed" ,readonly')
    yield function("_gl_mounts", [own_folder, *mounts])


def _reporting(run: Run, site: Site) -> Iterator[str]:
    note = 'printf \'%s %s %s %s\\n\' "$_gl_task" "$_gl_attempt" "$1" "${2-}"'
    if run.interactive:
        yield function("_gl_note", [])
    elif site.streams:
        # The command's own stdout may be a pipe to anywhere, so the record keeps a descriptor.
        yield "exec 8>&1"
        note = note.replace("'%s", f"'{printf_marker(run.token)}%s", 1)
        yield function("_gl_note", [f"{note} >&8"])
        announce = note.replace('"$1" "${2-}"', "log ''")
        yield function("_gl_open_logs", [f"{announce} >&2", "exec 3>&1 4>&2"])
    else:
        unit = "queue" if site.started_by == "queue" else "$_gl_unit"
        yield f'_gl_record="$_gl_dir/records/{run.round}.{unit}"'
        yield function("_gl_note", [f'{note} >>"$_gl_record"'])
        log = '"$_gl_dir/tasks/$_gl_task.$_gl_attempt'
        yield function("_gl_open_logs", [f'command exec 3>>{log}.out" 4>>{log}.err"'])


def _entering(run: Run, site: Site) -> Iterator[str]:
    if site.workdir is not None:
        yield f"_gl_work={site.workdir}"
    elif run.interactive:
        yield "_gl_stage_in"
        yield '[ -z "$_gl_problem" ] || _gl_fail "$_gl_problem"'
    else:
        yield "_gl_locate"
    yield 'cd "$_gl_work" 2>/dev/null || _gl_fail "there is no folder $_gl_work on $(uname -n)"'
    yield site.enter


def _hooks(run: Run, site: Site) -> Iterator[str]:
    job, has_folder = run.job, site.workdir is None and not run.interactive
    is_timed = job.time_s and not run.interactive
    before = [
        "_gl_files_before",
        "_gl_find_runtime" if job.image else "",
        "_gl_start_clock" if is_timed else "",
    ]
    after = [
        "_gl_stop_clock" if is_timed else "",
        "_gl_remove_container" if job.image else "",
        "_gl_files_after",
    ]
    yield function("_gl_files_before", files.before_attempt(run, site))
    yield function("_gl_files_after", ["_gl_stage_out" if has_folder else ""])
    yield function("_gl_before", before)
    yield function("_gl_after", after)
    if site.started_by == "scheduler":
        everywhere = (
            f'exec {site.spread} /bin/sh "$_gl_dir/launch.sh" --node "$_gl_position" "$_gl_attempt"'
        )
        yield function("_gl_start", [everywhere if job.nodes > 1 and job.spread else "_gl_payload"])
        yield function("_gl_epilogue", [site.epilogue])


def _gpu_terms(job: Job, site: Site) -> Iterator[str]:
    if not _finds_gpus(job, site):
        if site.started_by == "scheduler":
            yield function("_gl_with_gpus", ["_gl_devices='' _gl_uuids=''", '"$1"'])
        elif site.started_by == "queue":
            yield function("_gl_with_gpus", ['"$1"'])
        return
    from gpulane.gpu.catalogue import model_pattern
    from gpulane.gpu.match import describe_request, least_reported_mib

    request = job.gpus
    yield function("_gl_offer", [f"printf %s {site.offered}"])
    yield assign(
        gpus=request.count,
        need=describe_request(request),
        models=model_pattern(request.models),
        least_mib=least_reported_mib(request) or 0,
        least_capability=_number(request.min_capability or (0, 0)),
        most_capability=_number(request.max_capability or (99, 99)),
        cuda=_number(request.cuda or (0, 0)),
        patience=_CLAIM_PATIENCE_S,
    )


def _number(version: Version) -> int:
    return version[0] * 100 + version[1]
