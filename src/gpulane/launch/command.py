"""Spells a job's command and per-task values in sh, with users' text kept as text."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from shlex import join, quote

from gpulane.job import placeholders
from gpulane.job.model import PLACEHOLDER, Job, variable_of
from gpulane.launch.shell import part
from gpulane.launch.site import PythonUse, Run
from gpulane.launch.starts import Span, spans_of

# `module` is a shell function, which only login shells define.
FIND_MODULE = (
    "command -v module >/dev/null || for _gl_file in /etc/profile.d/*mod*.sh; do "
    '[ ! -r "$_gl_file" ] || . "$_gl_file"; done'
)
_BLOCK_LINES = 1024
_MOST_SPANS = 32
_MOST_CASES = 32  # whole numbers at even steps are computed, if there are more
_PLAIN_SHELL = re.compile(r"#!\s*(/usr)?(/local)?/bin/(env\s+)?(ba)?sh\s*")


def command_line(run: Run) -> str:
    """The line that replaces the launcher's subshell with the task's command."""
    job = run.job
    setup = setup_text(job) + (part("setup_keep.sh") if keeps_setup(run) else "")
    if job.commands:  # `_gl_select` sets the task's line
        return f'_gl_exec_shell {quote(setup)}"$_gl_line"'
    if isinstance(job.command, str):
        return f"_gl_exec_shell {quote(setup + _shell_text(job, job.command))}"
    if job.command and (job.setup or job.python):
        words = (_word(word, _in_the_task(job)) for word in job.command)
        return "_gl_exec_shell " + quote(f"{setup}exec {' '.join(words)}")
    if run.interactive and not job.command:
        shell = '"$(command -v bash || echo sh)"' if job.image else '"${SHELL:-sh}"'
        return "_gl_exec_shell " + quote(f"{setup}exec {shell}")
    return " ".join(["_gl_exec", *(_word(word, _placeholders(job)) for word in job.command or ())])


def environment_lines(run: Run, forwarded: tuple[str, ...]) -> Iterator[str]:
    """Lines that set the job's variables. A container also gets the node's `forwarded` ones."""
    yield from settings(python_defaults(run.job))
    if run.has_secrets:
        yield '. "$_gl_dir/secrets.sh"'
    if run.job.image:
        for name in forwarded:
            yield f'[ -z "${{{name}+set}}" ] || _gl_set {name} "${name}"'
    yield from own_settings(run.job, run.job.env | {"GPULANE_JOB": run.id})
    copied = _read_in_the_task(run.job)
    for name in run.job.variables:
        yield f'_gl_set {variable_of(name)} "${sweep_variable(name)}"'
        if name in copied:
            yield f'_gl_set {_in_the_task(run.job)[name]} "${sweep_variable(name)}"'
    if run.python:
        yield from _python_lines(run.python)
    if keeps_setup(run):
        yield "_gl_offer_setup_file"


def _python_lines(use: PythonUse) -> Iterator[str]:
    """Calls of sh/python.sh, which run in the task's folder."""
    if use.way:
        yield "_gl_set GPULANE_PYTHON ''" if use.way == "in_task" else "_gl_find_python"
    if use.live:
        yield f"_gl_leave_live_folder {quote(use.live)}"
    variable = "GPULANE_PYTHON_PATH" if use.way else "PYTHONPATH"
    yield join(["_gl_add_python_paths", variable, *use.paths])


def python_defaults(job: Job) -> dict[str, str]:
    """The variables for Python and torchrun that a job gets unasked. A native file gets none."""
    if job.as_written:
        return {}
    defaults = {"PYTHONUNBUFFERED": "1", "PET_NPROC_PER_NODE": str(job.gpus.count or 1)}
    if job.grace_s:  # or torchrun kills the ranks that still save, 30 seconds after one has ended
        defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(max(job.grace_s, 30))
    return defaults


def settings(variables: Mapping[str, str]) -> Iterator[str]:
    """Lines that give the task these variables."""
    for name, value in variables.items():
        yield f"_gl_set {quote(name)} {quote(value)}"


def own_settings(job: Job, variables: Mapping[str, str]) -> Iterator[str]:
    """As `settings`, with the task's values in those that are the job's `env`."""
    for name, value in variables.items():
        known = _placeholders(job) if f"env.{name}" in job.expands else {}
        yield f"_gl_set {quote(name)} {_word(value, known)}"


def sweep_variable(name: str) -> str:
    """The launcher's variable for a name in the sweep."""
    return f"_gl_sweep_{variable_of(name)}"


def select_lines(run: Run, table: Sequence[str], *, may_seek: bool) -> Iterator[str]:
    """The body of `_gl_select POSITION`, which sets the task, its attempt and its values."""
    place = deal.shell_word() if (deal := run.deal) else "$1"
    yield f"gpulane_task={place} gpulane_attempt=1"
    first = 0
    for task, attempt, count, step in _few_spans(run):
        index = f"$(({task} + ({place} - {first}) * {step}))"
        yield f'[ "{place}" -lt {first} ] || gpulane_task={index} gpulane_attempt={attempt}'
        first += count
    if may_seek and len(table) > 1:
        yield from _seeking(table)
    elif table:
        yield 'eval "$(sed -n "$((_gl_table_line + $1)){p;q;}" "$_gl_script")"'
    yield from _sweeping(run.job)


def _sweeping(job: Job) -> Iterator[str]:
    """Lines that compute the task's value of each sweep variable. The last varies fastest."""
    stride = job.tasks
    for name, values in job.sweep.items():
        stride //= len(values)
        place = f"gpulane_task / {stride} % {len(values)}"
        if steps := _as_range(values):
            yield f"{sweep_variable(name)}=$(({steps.start} + {place} * {steps.step}))"
            continue
        yield f"case $(({place})) in"
        for number, value in enumerate(values):
            yield f"    {number}) {sweep_variable(name)}={quote(value)} ;;"
        yield "esac"


def _as_range(values: Sequence[str]) -> range | None:
    """The range that many values spell, if they do."""
    ends = (*values[:2], values[-1])
    if len(values) <= _MOST_CASES or not all(re.fullmatch("-?[0-9]{1,9}", end) for end in ends):
        return None
    start, step = int(values[0]), int(values[1]) - int(values[0]) or 1
    steps = range(start, start + step * len(values), step)
    return steps if all(map(str.__eq__, values, map(str, steps))) else None


def _seeking(table: Sequence[str]) -> Iterator[str]:
    """Lines that read a position's line of a long table, going straight to its block."""
    yield f"case $(($1 / {_BLOCK_LINES})) in"
    distance = 0
    for number in reversed(range(len(table))):
        distance += len(os.fsencode(table[number])) + 1
        yield f"    {number}) _gl_distance={distance} ;;"
    yield "esac"
    line = f'sed -n "$(($1 % {_BLOCK_LINES} + 1)){{p;q;}}"'
    yield f'eval "$(tail -c "$_gl_distance" "$_gl_script" | {line})"'


def _few_spans(run: Run) -> list[Span]:
    """A later round's spans, or none if they are so many that the table serves better."""
    spans = list(islice(spans_of(run.again), _MOST_SPANS + 1))
    return spans if len(spans) <= _MOST_SPANS else []


def table_blocks(run: Run) -> Iterator[str]:
    """The table that follows the script's last command, in blocks of lines.

    It has a line for each position, which sets what can't be computed from the position.
    """
    lines = _table_lines(run)
    while block := "\n".join(islice(lines, _BLOCK_LINES)):
        yield block


def _table_lines(run: Run) -> Iterator[str]:
    job, lists_tasks = run.job, bool(run.again) and not _few_spans(run)
    if not (lists_tasks or job.rows or job.commands):
        return
    for position in range(run.count):
        task, attempt = run.start_at(position)
        values = {"gpulane_task": str(task), "gpulane_attempt": str(attempt)} if lists_tasks else {}
        if job.rows:
            values |= {sweep_variable(name): value for name, value in job.rows[task].items()}
        if job.commands:
            values["_gl_line"] = placeholders.command_of(job, task)
        line = " ".join(f"{name}={quote(value)}" for name, value in values.items())
        yield line.replace("\n", "'\"$_gl_newline\"'")


def uses_modules(script: str) -> bool:
    return bool(re.search(r"\b(module|ml)\s", script))


def setup_text(job: Job) -> str:
    """Shell that activates the job's `python`, and runs its `setup` until a command fails."""
    activation = part("python_activate.sh") if job.python else ""
    if not job.setup:
        return activation
    lines = placeholders.in_shell(job, "setup", job.setup, _in_the_task(job).__getitem__)
    setup = f"{activation}set -e\n{lines}\nset +e\n"
    if job.python:  # a module that it loads may have put another Python first
        setup += "PATH=${VIRTUAL_ENV:-${CONDA_PREFIX:-$GPULANE_PYTHON}}/bin:$PATH\n"
    return f"{FIND_MODULE}\n{setup}" if uses_modules(job.setup) else setup


def keeps_setup(run: Run) -> bool:
    """Whether the task keeps for `exec` what `setup_text` has left, which may run only once."""
    builds_python = run.python is not None and run.python.way == "in_task"
    return not run.interactive and (bool(run.job.setup) or builds_python)


def _shell_text(job: Job, text: str) -> str:
    """The shell that runs a script. One whose #! line names another program is handed to that."""
    first_line, variables = text.partition("\n")[0], _in_the_task(job)
    if is_shell := placeholders.is_shell(text):
        text = placeholders.in_shell(job, "command", text, variables.__getitem__)
    if not first_line.startswith("#!") or _PLAIN_SHELL.fullmatch(first_line):
        return text
    interpreter = " ".join(map(quote, first_line[2:].strip().split(None, 1)))
    script = _word(text, variables if "command" in job.expands and not is_shell else {})
    return f"{part('interpreter.sh')}_gl_interpret {script} {interpreter}"


def _placeholders(job: Job) -> dict[str, str]:
    """The launcher's variable for each placeholder."""
    return {"task": "gpulane_task"} | {name: sweep_variable(name) for name in job.variables}


def _in_the_task(job: Job) -> dict[str, str]:
    """The variable for each placeholder in the task's own shell, which may change the usual one."""
    copies = {name: f"_gpulane_value_{variable_of(name)}" for name in job.variables}
    return {"task": "GPULANE_TASK"} | copies


def _read_in_the_task(job: Job) -> set[str]:
    """The placeholders that the task's own shell fills in."""
    texts = [str(getattr(job, key)) for key in ("setup", "command") if key in job.expands]
    if isinstance(job.command, tuple) and (job.setup or job.python):
        texts += job.command
    return {name for text in texts for name in PLACEHOLDER.findall(text)}


def _word(text: str, variables: Mapping[str, str]) -> str:
    """One shell word for `text`, in which each known placeholder reads its variable."""
    parts, done = [], 0
    for found in PLACEHOLDER.finditer(text):
        if found[1] in variables:
            if found.start() > done:
                parts.append(quote(text[done : found.start()]))
            parts.append(f'"${{{variables[found[1]]}}}"')
            done = found.end()
    if done < len(text) or not parts:
        parts.append(quote(text[done:]))
    return "".join(parts)
