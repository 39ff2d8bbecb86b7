"""Write a qsub script, and spell values as Grid Engine takes them."""

from __future__ import annotations

import re
import shlex

from gpulane.errors import Refused
from gpulane.formats import batch_script
from gpulane.formats.writer import Writing
from gpulane.job.directives import Streams

_CAN_SAY = ("time", "runtime", "mounts", "workdir", "pass_env", "max_parallel")
_UNSAFE_PATH = r"""[\s$:,#'"\\~]"""


def quote(value: str) -> str:
    """A value as it must stand on a #$ line, which has no escapes."""
    if re.search(r"""[\n\r#'"\\]""", value):
        raise Refused(f"a #$ line can't hold line breaks, quotes, backslashes or #: {value!r}")
    return value if re.fullmatch(r"\S+", value) else f'"{value}"'


def directive_text(option: str) -> str:
    """What follows #$ for options given as shell words: `-l 'arch=lx*'`."""
    try:
        return " ".join(map(quote, shlex.split(option)))
    except ValueError as error:
        raise Refused(f"the qsub option {option!r} has an unclosed quote") from error


def job_name(name: str) -> str:
    """The nearest name that qsub accepts."""
    safe = re.sub(r"[^A-Za-z0-9_.+-]", "_", name)[:500]
    is_reserved = safe.upper() in ("NONE", "ALL", "TEMPLATE")
    return safe if re.match(r"[A-Za-z_]", safe) and not is_reserved else f"job_{safe}"


def time_text(seconds: int) -> str:
    return batch_script.clock_text(seconds)


def size_text(mib: int) -> str:
    return f"{mib // 1024}G" if mib % 1024 == 0 else f"{mib}M"


def without_directives(body: str) -> str:
    """Hide lines of shell text that start with #$, since qsub obeys them anywhere in a file."""
    return batch_script.hidden(body, "#$")


def write(writing: Writing) -> str:
    """The job as a qsub script."""
    job = writing.job
    writing.can_say(_CAN_SAY)
    tokens = {"GPULANE_JOB": "$JOB_ID", **writing.numbering.tokens("$TASK_ID")}
    named, rest = batch_script.file_directives(writing.streams, tokens, _UNSAFE_PATH)
    first, body = batch_script.interpreter_and_body(
        writing, rest, task=writing.numbering.task_word, job_id='"$JOB_ID"'
    )
    is_plain_folder = job.workdir.startswith("/") and not re.search(_UNSAFE_PATH, job.workdir)
    if job.workdir != "." and not is_plain_folder:
        body = f"cd {shlex.quote(job.workdir)} || exit\n{body}"
    body = without_directives(body)
    directives = [
        *_name(writing),
        f"-S {first[2:].split()[0]}" if "/env" not in first else "",
        f"-wd {job.workdir}" if is_plain_folder else "-cwd",
        *_resources(writing),
        f"-t {writing.numbering.text}" if job.is_array else "",
        f"-tc {job.max_parallel}" if job.max_parallel and job.is_array else "",
        *(["-V"] if "*" in job.pass_env else [f"-v {name}" for name in job.pass_env]),
        *_files(named),
        *map(directive_text, writing.native),
    ]
    return batch_script.assemble(first, "#$", [*filter(None, directives)], body)


def _name(writing: Writing) -> list[str]:
    name = writing.job.name
    return [f"-N {writing.respelt('name', name, job_name(name), 'as qsub needs')}"] if name else []


def _resources(writing: Writing) -> list[str]:
    """Requests under their most usual names, since each site chooses its own."""
    job, directives = writing.job, []
    slots = job.cpus or 1
    if job.cpus:
        directives.append(f"-pe smp {slots}")
        writing.warn("cpus", "is written as -pe smp: see the site's own names with qconf -spl")
    if job.gpus.count and not job.is_written("gpus.count"):
        directives.append(f"-l gpu={job.gpus.count}")
        if slots > 1:
            writing.warn("gpus.count", "is per job; divide it by the slots where gpu is per slot")
    if job.memory_mib:
        # Not h_vmem: CUDA reserves far more address space than it uses.
        directives.append(f"-l mem_free={size_text(-(-job.memory_mib // slots))}")
        if job.memory_mib % slots:
            writing.warn("memory", "is rounded up to a whole MiB per slot")
    if job.time_s:
        directives.append(f"-l h_rt={time_text(job.time_s)}")
    return directives


def _files(named: Streams) -> list[str]:
    """The directives that name the streams' files."""
    is_joined = bool(named.stdout) and named.stdout == named.stderr
    files = {"-i": named.stdin, "-o": named.stdout, "-e": None if is_joined else named.stderr}
    directives = [f"{name} {path}" for name, path in files.items() if path]
    if is_joined:
        directives.append("-j y")
    return directives
