"""Write a job as a file of any format, which works without gpulane."""

from __future__ import annotations

import re

from msgspec import Struct
from msgspec.structs import replace

from gpulane.errors import BadInput
from gpulane.formats.contract import OWN_FORMAT, Format, NamedFormat
from gpulane.formats.for_writer import for_writer
from gpulane.formats.plain_values import with_plain_values
from gpulane.formats.writer import Writing
from gpulane.job.description import Description, checked
from gpulane.job.directives import Streams
from gpulane.job.placeholders import left_as_text
from gpulane.job.write import job_file_text


class Converted(Struct, frozen=True):
    """A written job file, with the warnings of both reading and writing."""

    text: str
    warnings: tuple[str, ...] = ()
    script: str | None = None  # to be saved under the name that was given for it


def convert(
    described: Description, source: NamedFormat, to: NamedFormat, script_name: str | None = None
) -> Converted:
    """Write a job that was read as `source` in the format `to`.

    With `script_name`, a format that is not a script runs that file instead of holding shell text.
    """
    if script_name is not None and not re.fullmatch(r"\w[\w.+-]*", script_name, re.ASCII):
        raise BadInput(
            f"'{script_name}' can't name the script", fix="Give a plain file name, such as run.sh."
        )
    if to.format.write is None:
        raise BadInput(f"gpulane can't write files for {to.title}")
    terms, file = described.terms, described.source
    is_as_read = terms is not None and described.places == terms.places
    if file and is_as_read and to.name == source.name:
        text = to.format.restate(file) if to.format.restate else file.content
        return Converted(text.rstrip("\n") + "\n", described.warnings)

    described, streams, numbering = checked(described), Streams(), None
    if terms:
        described, streams, numbering = for_writer(described, source, to)
    if to.name != OWN_FORMAT:
        described = with_plain_values(described)
    writing = Writing(described, to, streams, numbering, script_name)
    text = to.format.write(writing)
    warnings = tuple(dict.fromkeys((*described.warnings, *writing.warnings)))
    return Converted(text, warnings, writing.script)


def _write_job_file(writing: Writing) -> str:
    job = writing.job
    for key, name in left_as_text(job):
        writing.warn(key, f"has {{{{{name}}}}}, which a job file replaces by the task's value")
    if job.nodes > 1 and not job.spread:  # a job file has no key for that
        writing.warn("nodes", "each run the command: the script goes on only on the first")
        guard = '[ "$GPULANE_NODE_RANK" = 0 ] || exit 0'
        job = replace(job, setup=f"{guard}\n{job.setup or ''}".strip())
    return job_file_text(job)


JOB_FILE = NamedFormat(
    OWN_FORMAT,
    "gpulane",
    Format(write=_write_job_file, streams="logged", needs_outputs_listed=True),
)
