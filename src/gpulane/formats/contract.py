"""What a scheduler tells the shared code about its job files.

A format for shell scripts with `#XX` directives needs only this:

    FORMAT = Format(marker="#XX", read=read, write=write)

`batch_script` does most of what those two functions have to. Every installed format is loaded to
recognise a native file, so a large reader or writer should be imported only when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from gpulane.config.text import Text
from gpulane.job.description import Description
from gpulane.job.directives import NativeTerms

if TYPE_CHECKING:
    from gpulane.formats.reader import Reading
    from gpulane.formats.surroundings import Surroundings
    from gpulane.formats.writer import Writing

OWN_FORMAT = "gpulane"

# Runs a command where the target's own commands run. Gives its output, or None if it can't.
Ask = Callable[[Sequence[str]], str | None]


class UnknownFile(Struct, frozen=True, kw_only=True):
    """A file whose format is not known yet."""

    content: str
    first_line: str  # the first that is not blank or a comment, without its indentation
    indent: str  # of that line
    is_yaml: bool  # that line starts a mapping


class Likeness(IntEnum):
    """How much a file looks like one of a format. The format with the highest reads it."""

    NONE = 0
    FAINT = 1  # it has a word that other formats may have too, or a misspelt directive
    FAIR = 2  # it has the format's punctuation
    STRONG = 3  # it has a statement that only this format has


class ArraySyntax(Struct, frozen=True):
    """Which indices a scheduler's arrays can have, and where a task finds its own."""

    variable: str
    lowest: int = 0
    takes_lists: bool = False  # as in 1-9:2,15; otherwise one range, which may have a step


class Format(Struct, frozen=True, kw_only=True):
    """Recognises, reads and writes one kind of job file. Every member may be left out."""

    marker: str | None = None
    """What starts a directive, if the files are shell scripts with directives: "#SBATCH".

    A script goes to the format with the most directives above its first command, or failing
    that anywhere. Those of a scheduler with a target count double. The longer marker wins a tie.
    """

    directive: str | None = None
    """A regular expression for the start of a line that counts as a directive.

    Left out, it is the marker and a space or tab.
    """

    recognise: Callable[[UnknownFile], Likeness] | None = None
    """Takes a file that has no format's directives, and says how much it looks like this one's.

    It is asked about YAML too, but only where that is not a valid gpulane job file. It must be
    quick on a megabyte of any text, and must not raise.
    """

    read: Callable[[Reading], None] | None = None
    """Takes a `Reading`, whose `text` is a file of this format, and tells it what the file says.

    Each request goes to `set` if a job key can hold it, to `keep` if only this scheduler can, or
    to both. Raises BadInput, with the line, for what the scheduler itself would refuse. It must
    run nothing that the file names.
    """

    surroundings: Callable[[Description, NativeTerms, bool], Surroundings] | None = None
    """Gives the variables and commands that a script expects of this scheduler.

    Takes the job as read, its terms, and whether it is bound for this same scheduler. That sets
    most variables itself, but not those of an array, whose tasks gpulane numbers.
    """

    own_variables: tuple[str, ...] = ()
    """Prefixes of the variables that describe a running job. `pass_env: "*"` leaves them out."""

    portable_image: Callable[[str], str] = str
    """Takes an image's name as this format spells it, and gives it as container runtimes do."""

    merge_native: Callable[[Sequence[str]], Sequence[str]] = tuple
    """Takes the job's `native` lines for this scheduler, and merges those that repeat a name.

    The file's own come first, and those from flags after them.
    """

    fills_native: bool = False
    """Whether its target and `write` fill in `{{name}}` and `{{task}}` in `native` lines."""

    write: Callable[[Writing], str] | None = None
    """Takes a `Writing`, and gives the text of a file that runs its `job` without gpulane.

    It calls `can_say` with the keys that it writes, and `warn` for any that it changes. Raises
    Refused for a value that the syntax can't hold.
    """

    array: ArraySyntax | None = None
    """Give this if `write` spells an array with `Writing.numbering`.

    A converted file then keeps its own indices where it can. Left out, tasks count from 0.
    """

    restate: Callable[[Text], str] | None = None
    """Takes a file that `read` accepted, and gives it without what the scheduler would refuse.

    It is used to convert a file to its own format. Left out, the text is kept as it is.
    """

    list_hosts: str | None = None
    """A shell command that prints the hosts of a running job, with white space between them.

    It gives `surroundings.HOSTS` to another scheduler's script that runs here on several nodes.
    """

    rank_lines: Callable[[int, int], Sequence[str]] | None = None
    """Takes the ranks on each node and the CPUs of each rank. Gives `native` lines that say so.

    They replace `cpus` for another scheduler's script that calls mpirun. Give this only if MPI
    libraries learn from this scheduler where to start ranks.
    """

    streams: Literal["shared", "returned", "logged"] = "shared"
    """What becomes of a job's standard output and error under this scheduler.

    They are written to a folder that the user shares, or come back from the node if the job file
    names them, or go to a log and to no file.
    """

    needs_outputs_listed: bool = False
    """Whether a new file comes back from the node only if the job lists it."""

    runs_in_image: bool = False
    """Whether the scheduler starts every job in an image, where the job's folder then lies too."""


class NamedFormat(Struct, frozen=True):
    """A scheduler's format, with the name and title from its descriptor."""

    name: str
    title: str
    format: Format = Format()  # the empty one, for a scheduler that has only a target
    has_target: bool = False
