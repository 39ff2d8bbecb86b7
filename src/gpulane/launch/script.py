"""Assembles a job's launcher: one POSIX sh script that holds only the parts that the job needs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from shlex import join, quote, split

from msgspec.structs import replace

from gpulane.gpu.card import GpuRequest, Version
from gpulane.job.model import SIGNALS, Job
from gpulane.launch import command, files, image
from gpulane.launch.shell import assign, assignments, function, part, path_word
from gpulane.launch.site import Run, Site
from gpulane.launch.stream import marker
from gpulane.launch.use import sampler_lines

KILL_DELAY_S = 5  # between SIGTERM and SIGKILL, for a job that names no grace
_CLAIM_PATIENCE_S = 120
_MANY_TASKS = 100
_SHARED_MEMORY_MIB = 8192  # the runtimes' 64 MB is too little for PyTorch's loaders
# What `gpulane_meet_at` exports, which a container gets too. torchrun reads the PET_ ones.
_RENDEZVOUS = (
    *("MASTER_ADDR", "MASTER_PORT", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
    *("PET_NNODES", "PET_NODE_RANK"),
)
_SPREAD = 'on_each_node /bin/sh "$_gl_dir/{}" --node "$gpulane_position" "$gpulane_attempt"'


def launcher(run: Run, site: Site) -> str:
    """The text of FOLDER/launch.sh."""
    table = list(command.table_blocks(run))
    may_seek = site.started_by == "queue"  # counting bytes is safe only in a file written here
    forwarded = site.forwarded + (_RENDEZVOUS if run.job.nodes > 1 else ())
    lines = [
        "#!/bin/sh",
        f"# The launcher of gpulane job {run.id}.",
        *_settings(run, site),
        *(part(f"{name}.sh") for name in _parts(run, site)),
        *files.launcher_lines(run, site),
        function("_gl_select", command.select_lines(run, table, may_seek=may_seek)),
        function("_gl_job_environment", command.environment_lines(run, forwarded)),
        function("_gl_find_workdir", _finding_workdir(run, site)),
        function("_gl_command", _starting(run)),
        *_attempt_steps(run, site),
        *_unit_steps(run, site),
        assignments("_hook_", site.parameters),
        *site.hooks,
    ]
    definitions = "\n".join(filter(None, lines))
    table_line = definitions.count("\n") + 5  # after the definitions and the next three lines
    start = [f"_gl_table_line={table_line}", '_gl_main "$@"', "exit"]
    return "\n".join([definitions, *start, *table, ""])


def secrets_script(variables: Mapping[str, str]) -> str:
    """The text of FOLDER/secrets.sh, kept apart so that the launcher can be shown."""
    return "".join(f"{line}\n" for line in command.settings(variables))


def read_secrets(text: str) -> dict[str, str]:
    """The variables from which `secrets_script` made this text."""
    words = split(text)  # each line is: _gl_set NAME VALUE
    return dict(zip(words[1::3], words[2::3], strict=True))


def _parts(run: Run, site: Site) -> Iterator[str]:
    """The names of the files in launch/sh that this job needs, but for those on its files."""
    yield from ("hooks", "attempt")
    if not run.interactive:
        yield "door"
    if run.interactive:
        yield from ("begin", "interactive")
    elif site.started_by == "queue":
        yield from ("to_files", "queued")
        if run.job.command_nodes > 1:
            yield from ("record", "simulated_nodes")
        elif _starts_directly(run, site):
            yield "direct"
    else:
        yield from ("begin", "to_stream" if site.streams else "to_files", "record", "unit")
        yield "sampler"
        if run.job.tasks > 1:
            yield "cancel"
        if run.job.workers:
            yield "workers"
        if site.after:
            yield "after"
        if site.requeues:
            yield "allocations"
        if run.job.as_written or run.job.signal == "INT":
            yield "unignore"
        if run.job.as_written:
            yield "signals"
        if run.job.is_written("streams"):
            yield "own_streams"
    if run.job.command_nodes > 1:
        yield "nodes"
    yield from image.launcher_parts(run.job, site.runtimes) if run.job.image else ["bare"]
    if _has_clock(run):
        yield "limit"
    if _finds_gpus(run.job, site):
        yield from ("cards", "gpus" if _hands_over(run.job, site) else "given_gpus")
    elif site.started_by == "scheduler":
        yield "no_gpus"


def _starts_directly(run: Run, site: Site) -> bool:
    """Whether sh/direct.sh suits the job: many tasks, that need nothing but their command.

    Few tasks would gain nothing, and dash adds a word such as "Killed" to the log of a command
    that it has started so.
    """
    job = run.job
    needs_more = job.image or job.time_s or job.setup or job.as_written or run.python
    return run.count >= _MANY_TASKS and site.workdir is not None and not needs_more


def _starting(run: Run) -> Iterator[str]:
    """The lines that replace the launcher's subshell with the task's command."""
    written = run.job.as_written
    if written and written.script:
        yield 'export _gpulane_script="$_gl_dir/script"'
        yield '[ -x "$_gpulane_script" ] || chmod u+x "$_gpulane_script"'
    if run.job.is_written("streams") and not run.interactive:
        yield "exec <&7 5<&- 6<&- 7<&-"
    yield command.command_line(run)


def _has_clock(run: Run) -> bool:
    """Whether the launcher ends a command that is out of time."""
    return bool(run.job.time_s or run.job.workers) and not run.interactive


def _hands_over(job: Job, site: Site) -> bool:
    """Whether the launcher sets the variables that name a task's GPUs."""
    return job.hand_over and not site.leaves_gpus


def _finds_gpus(job: Job, site: Site) -> bool:
    """Whether the launcher looks for the task's GPUs. The embedded queue does so itself."""
    is_noted = site.leaves_gpus or job.as_written is not None
    is_wanted = job.gpus.count > 0 if _hands_over(job, site) else is_noted
    return site.started_by == "scheduler" and is_wanted


def _settings(run: Run, site: Site) -> Iterator[str]:
    """Lines that tell the parts about this job and this site."""
    job = run.job
    yield f"_gl_dir={path_word(site.folder)}"
    yield "gpulane_folder=$_gl_dir"
    yield "case $0 in /*) _gl_script=$0 ;; *) _gl_script=$PWD/$0 ;; esac"
    yield assign(newline="\n", hand_over=_hands_over(job, site), round_number=run.round)
    yield assignments("gpulane_", {"is_interactive": run.interactive})
    yield assign(retries=job.retries, resume=job.resume, keeps_setup=command.keeps_setup(run))
    if run.overlaps:  # another round has units of the same numbers
        yield assign(door_suffix=f".{run.round}")
    if site.umask is not None:
        yield f"umask {site.umask:03o}"
    if site.streams:
        yield assign(note_mark=marker(run.token)[1:].decode())
    if site.started_by == "scheduler" and not run.interactive:
        yield assign(count=run.count, pack=1 if job.workers else job.pack, uuids="")
        if job.workers:
            yield assign(units=run.units)
        yield assign(spreads=job.command_nodes > 1, kill_delay=KILL_DELAY_S)
        # A native script that has ended runs again whenever its scheduler starts it again.
        yield assign(reruns=bool(job.as_written and job.as_written.script) and job.pack == 1)
    if job.time_s:
        yield assign(
            term_after=job.time_s - (job.grace_s or 0), kill_after=job.grace_s or KILL_DELAY_S
        )
        number = None if job.signal == "TERM" else SIGNALS[job.signal]
        yield assign(time=job.time_s, warning=job.signal, warning_number=number)
    elif job.workers:  # the allocation's end is the only limit
        yield assign(kill_after=KILL_DELAY_S, warning="TERM")
    if job.image:
        yield _container_settings(run.job, job.image, site)
        yield function("_gl_mounts", _mounts(run))
    if _finds_gpus(job, site):
        # What a file that is no script says of its cards is for its scheduler alone.
        is_ours = job.hand_over or (job.as_written and job.as_written.script)
        request = job.gpus if is_ours else GpuRequest(count=job.gpus.count)
        yield _gpu_settings(request if site.checks_model else replace(request, models=()))
    if site.started_by == "queue" and job.command_nodes > 1:
        yield assign(spreads=True, nodes=job.nodes, kill_delay=KILL_DELAY_S)
    if site.started_by == "queue":
        yield assign(has_values=bool(job.variables or job.expands))  # its variables differ by task
    if site.started_by == "queue" and run.interactive:
        yield function("_gl_with_gpus", ['"$1"'])  # the queue has chosen them


def _container_settings(job: Job, reference: str, site: Site) -> str:
    """Sets the variables that sh/container.sh reads."""
    private = assign(
        name=reference.removeprefix("docker://"),
        runtimes=" ".join(image.usable_runtimes(job, site.runtimes)),
        real_gpus=(job.gpus.count > 0 or not _hands_over(job, site)) and not site.simulated,
        shared_mib=job.memory_mib or _SHARED_MEMORY_MIB,
        nodes=job.nodes,
    )
    return f"gpulane_image={quote(image.for_apptainer(reference))} {private}"


def _mounts(run: Run) -> Iterator[str]:
    """A call for each of the container's mounts: its working folder, the job's own, and data."""
    mounts = run.job.mounts
    working_folder = '_gl_mount "$PWD" "$PWD" ""'
    if mounts:  # Docker refuses two mounts at one place, and the job's own has the say.
        taken = "|".join(quote(os.path.normpath(mount.destination)) for mount in mounts)
        working_folder = f"case $PWD in {taken}) ;; *) {working_folder} ;; esac"
    yield working_folder
    for mount in mounts:
        option = ",readonly" if mount.read_only else ""
        yield join(["_gl_mount", mount.source, mount.destination, option])
    if command.keeps_setup(run):
        yield '[ ! -e "$_gl_setup_file" ] || _gl_mount "$_gl_setup_file" "$_gl_setup_file" ""'
    if run.has_data:
        yield '_gl_mount "$_gl_dir/data" "$_gl_dir/data" ,readonly'
    if any(other.shared for other in run.follows):
        yield '_gl_mount "$_gl_dir/followed" "$_gl_dir/followed" ,readonly'


def _gpu_settings(request: GpuRequest) -> str:
    """Sets the variables by which sh/cards.sh judges a card."""
    # Imported late, since a job under the embedded queue never needs them.
    from gpulane.gpu.catalogue import model_pattern
    from gpulane.gpu.match import describe_request, least_reported_mib

    return assign(
        gpus=request.count,
        need=describe_request(request),
        has_terms=request.has_terms,
        models=model_pattern(request.models),
        least_mib=least_reported_mib(request) or 0,
        least_capability=_number(request.min_capability or (0, 0)),
        most_capability=_number(request.max_capability or (99, 99)),
        cuda=_number(request.cuda or (0, 0)),
        patience=_CLAIM_PATIENCE_S,
    )


def _number(version: Version) -> int:
    """A version as one number that sh can compare: 8.6 is 806."""
    return version[0] * 100 + version[1]


def _finding_workdir(run: Run, site: Site) -> Iterator[str]:
    """Lines that set the folder in which the command starts."""
    if site.workdir is not None:
        yield f"gpulane_work={path_word(site.workdir)}"
    elif run.interactive:
        yield "_gl_stage_in"
        yield '[ -z "$gpulane_problem" ] || gpulane_fail "$gpulane_problem"'
    else:
        yield "_gl_locate"


def _attempt_steps(run: Run, site: Site) -> Iterator[str]:
    """Defines what is done before and after each attempt."""
    before, after = ["_gl_files_before"], ["_gl_files_after"]
    if run.job.image:
        before.append("_gl_find_runtime")
        after.append("_gl_remove_container")
    if _has_clock(run):
        before.append("_gl_start_clock")
        after.append("_gl_stop_clock")
    if run.job.as_written and not run.interactive:
        before.append("_gl_start_witness")
        after.append("_gl_stop_witness")
    if run.job.is_written("streams") and not run.interactive:
        before.append("_gl_start_copying")
        after.append("_gl_stop_copying")
    if not run.interactive:
        after.append("_gl_dismiss_guests")
    has_folder = site.workdir is None and not run.interactive
    yield function("_gl_files_before", files.before_attempt(run, site))
    yield function("_gl_files_after", ["_gl_stage_out"] if has_folder else [])
    yield function("_gl_before", before)
    yield function("_gl_after", reversed(after))


def _unit_steps(run: Run, site: Site) -> Iterator[str]:
    """Defines how an attempt starts, and how sh/unit.sh checks the jobs in `after`."""
    if run.interactive:
        return
    is_spread = run.job.command_nodes > 1
    if site.started_by == "queue":
        start = "_gl_run_simulated_nodes" if is_spread else "_gl_marked_payload _gl_payload"
        yield function("_gl_start", [start])
        return
    checks = [
        f"_gl_require_success {other.id} {quote(other.folder)} {other.round} {other.count}"
        for other in site.after
    ]
    yield function("_gl_check_after", checks)
    yield from sampler_lines(run.job, simulated=site.simulated)
    if not site.requeues:
        yield "_gl_has_room() { :; }; _gl_requeue() { false; }"
    yield function("_gl_start", [_SPREAD.format(run.launcher_name) if is_spread else "_gl_payload"])
