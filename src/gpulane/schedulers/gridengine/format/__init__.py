"""The format of Grid Engine's qsub scripts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpulane.formats.contract import ArraySyntax, Format

if TYPE_CHECKING:
    from gpulane.formats.reader import Reading
    from gpulane.formats.surroundings import Surroundings
    from gpulane.formats.writer import Writing
    from gpulane.job.description import Description
    from gpulane.job.directives import NativeTerms


def _read(reading: Reading) -> None:
    from gpulane.schedulers.gridengine.format.read import read

    read(reading)


def _surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    from gpulane.schedulers.gridengine.format.read import surroundings

    return surroundings(described, terms, is_home)


def _write(writing: Writing) -> str:
    from gpulane.schedulers.gridengine.format.write import write

    return write(writing)


ARRAY = ArraySyntax("SGE_TASK_ID", lowest=1)
FORMAT = Format(
    marker="#$",
    directive=r"#\$[ \t]*-",
    read=_read,
    surroundings=_surroundings,
    write=_write,
    merge_native=lambda lines: sorted(lines, key=lambda line: line != "-clear"),
    array=ARRAY,
    own_variables=("SGE_", "JOB_ID", "JOB_NAME", "JOB_SCRIPT", "NSLOTS", "NHOSTS", "PE_HOSTFILE"),
)
