"""The format of sbatch scripts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpulane.formats.contract import ArraySyntax, Format, Likeness, UnknownFile

if TYPE_CHECKING:
    from gpulane.formats.reader import Reading
    from gpulane.formats.surroundings import Surroundings
    from gpulane.formats.writer import Writing
    from gpulane.job.description import Description
    from gpulane.job.directives import NativeTerms


def _recognise(file: UnknownFile) -> Likeness:
    """Claim a script whose directives are all misspelt, so that the reader can say so."""
    is_script = file.content.startswith("#!") and not file.is_yaml
    if is_script and re.search(r"(?im)^[ \t]*#[ #!]{0,3}S[BATCH]{4,6}[ \t]+-", file.content):
        return Likeness.FAINT
    return Likeness.NONE


def _read(reading: Reading) -> None:
    from gpulane.schedulers.slurm.format.read import read

    read(reading)


def _surroundings(described: Description, terms: NativeTerms, is_home: bool) -> Surroundings:
    from gpulane.schedulers.slurm.format.variables import surroundings

    return surroundings(described, terms, is_home)


def _write(writing: Writing) -> str:
    from gpulane.schedulers.slurm.format.write import write

    return write(writing)


def _merge_native(lines: Sequence[str]) -> Sequence[str]:
    """Drop what the reader kept of an option for a flag's sake, where the whole one follows it."""
    names = [line.partition("=")[0] for line in lines]
    return [
        line
        for at, (name, line) in enumerate(zip(names, lines, strict=True))
        if not name.startswith(("--gres", "--gpus", "--tres-per-task"))
        or name not in names[at + 1 :]
    ]


def _rank_lines(ranks: int, cpus: int) -> list[str]:
    return [f"--ntasks-per-node={ranks}", f"--cpus-per-task={cpus}"]


ARRAY = ArraySyntax("SLURM_ARRAY_TASK_ID", takes_lists=True)
FORMAT = Format(
    marker="#SBATCH",
    directive="#SBATCH",
    recognise=_recognise,
    read=_read,
    surroundings=_surroundings,
    write=_write,
    array=ARRAY,
    list_hosts="scontrol show hostnames",
    rank_lines=_rank_lines,
    merge_native=_merge_native,
    own_variables=("SLURM_",),
    portable_image=lambda image: image.replace("#", "/"),  # pyxis writes REGISTRY#IMAGE
)
