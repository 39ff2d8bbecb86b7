"""Fit a native file's job to the scheduler that will run it, or the format that will hold it.

A reader gives a `Job` and, in `NativeTerms`, all that a job has no key for. Adapting folds those
terms into the job: a directive becomes a `native` line or a warning, and the rest becomes shell
text around the command. A job is *at home* when it is bound for the scheduler whose file it was.
"""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.formats import as_written, numbering, script, task_files, template
from gpulane.formats.arguments import uses_arguments
from gpulane.formats.contract import OWN_FORMAT, NamedFormat
from gpulane.formats.inspection import IMAGE_OPTION
from gpulane.formats.reader import MOST_WARNINGS, TIME_RIVALS, brief
from gpulane.formats.surroundings import HOSTS_VARIABLE, Surroundings
from gpulane.gpu.card import GpuRequest
from gpulane.job.description import Description
from gpulane.job.directives import Directive, NativeTerms, Streams
from gpulane.job.keys import GPU_KEYS
from gpulane.job.model import AsWritten, Job

# The fields that are cleared when a directive is kept for a key, lest it be asked for twice.
_CLEARED: dict[str, dict[str, Any]] = {
    "cpus": {"cpus": None},
    "memory": {"memory_mib": None},
    "disk": {"disk_mib": None},
    "time": {"time_s": None},
    "grace": {"grace_s": None},
    "image": {"image": None},
    "mounts": {"mounts": ()},
    "command": {"command": None, "setup": None},
}
_CLEARED_OF_GPUS: dict[str, dict[str, Any]] = {
    "gpus.model": {"models": ()},
    "gpus.memory": {"memory_mib": None, "memory_is_nominal": False},
    "gpus.capability": {"min_capability": None, "max_capability": None},
    "gpus.cuda": {"cuda": None},
}
# A writer spells these from the job and its streams, even in the file's own format.
_WRITTEN_ANEW = frozenset(("name", "array", "streams", "workdir", "environment"))
_USES_MODULES = re.compile(r"(?m)(?:^|[;&])[ \t]*(?:module|ml) ")
_USES_MPI = re.compile(r"(?m)^[^#\n]*\b(?:mpirun|mpiexec)\b")
_STAND_IN_FOR_MODULES = """\
if ! command -v module >/dev/null; then
  module() { echo "gpulane: this host has no modules, so this is skipped: module $*" >&2; }
  command -v ml >/dev/null || ml() { module "$@"; }
  [ -z "${BASH_VERSION-}" ] || export -f module ml 2>/dev/null || :
fi"""


class TargetTraits(Struct, frozen=True, kw_only=True):
    """What adapting must know of the target that will run the job."""

    shares_files: bool  # if not, the files that the job writes become outputs
    takes_environment: bool = True  # if not, only variables that the file names are passed
    is_interactive: bool = False  # the job will run on the user's terminal
    defaults: frozenset[str] = frozenset()  # the job keys for which it has a default
    largest_index: Callable[[], int | None] = lambda: None  # of an array; asking may be slow


def for_target(
    described: Description, source: NamedFormat, target: NamedFormat, traits: TargetTraits
) -> Description:
    """The job of a `source` file as it must be to run on `target`. Raises Refused if it can't."""
    adaptation = _ForTarget(described, source, target, traits)
    if not traits.takes_environment:
        adaptation.drop_implied_environment()
    return adaptation.finish()


def for_writer(
    described: Description, source: NamedFormat, to: NamedFormat
) -> tuple[Description, Streams, numbering.Numbering | None]:
    """The job of a `source` file for the writer of `to`.

    With it come the streams that the writer is to name, and the file's own indices if they stay.
    """
    return _ForWriter(described, source, to).finish()


class _Adaptation:
    """The steps that running and writing share. Each changes `job` or `terms`, or warns."""

    def __init__(self, described: Description, source: NamedFormat, to: NamedFormat) -> None:
        assert described.terms, "only a native file's job is adapted"
        is_run_at_home = to.name == source.name and isinstance(self, _ForTarget)
        away_obstacle = None if is_run_at_home else described.terms.away_obstacle
        if obstacle := described.terms.obstacle or away_obstacle:
            message, where, fix = obstacle
            raise Refused(message, where=where, fix=fix)
        self.described, self.source, self.to = described, source, to
        self.is_home = to.name == source.name
        self.is_for_job_file = to.name == OWN_FORMAT
        self.warnings: list[str] = []
        self.kept: list[Directive] = []  # those that stay as `native` lines
        self.job = described.job
        self.terms_as_read = described.terms
        self.terms = self._terms_after_flags()
        self.around = self.surroundings()
        self._carry_directives()
        self._decide_who_starts_the_image()
        self._ask_for_ranks()
        self._warn_of_replaced_script()
        self._warn_of_what_the_script_lacks()

    def result(self) -> Description:
        warnings = list(dict.fromkeys(self.warnings))
        if (more := len(warnings) - MOST_WARNINGS) > 0:
            warnings[MOST_WARNINGS:] = [f"{more:,} more directives can't carry over"]
        return replace(self.described, job=self.job, terms=None).warn(*warnings)

    def surroundings(self) -> Surroundings:
        """What the script expects of its own scheduler."""
        given = self.source.format.surroundings
        return given(self.described, self.terms, self.is_home) if given else Surroundings()

    def warn_at(self, key: str, message: str) -> None:
        self.warnings.append(f"{self.described.places.get(key)}: {message}")

    def prepend_setup(self, lines: Iterable[str]) -> None:
        setup = [*lines, self.job.setup] if self.job.setup else lines
        self.job = replace(self.job, setup="\n".join(setup) or None)

    def variable_lines(self, *unnamed: str, is_away: bool = False) -> list[str]:
        """Lines that export the source scheduler's variables: these, and those in the script."""
        files = script.redirections(self.terms.streams)
        text = f"{self.job.setup} {script.command_text(self.job)} {files}"
        lines = self.around.variable_lines(text, unnamed, is_away=is_away)
        list_hosts = self.to.format.list_hosts
        if list_hosts and self.job.nodes > 1 and any(HOSTS_VARIABLE in line for line in lines):
            lines.insert(0, f"{HOSTS_VARIABLE}=$({list_hosts})")
        return lines

    def program_lines(self) -> list[str]:
        """Lines that stand in for the source scheduler's commands."""
        return self.around.program_lines(_script_of(self.job))

    def folder_lines(self) -> list[str]:
        """The line that enters the task's starting folder, if the file names one."""
        folder = self.terms.folder
        return [f"cd {template.shell_word(folder)}"] if folder else []

    def _is_overridden(self, *keys: str) -> bool:
        """Whether a flag has set one of these keys, in place of whatever the file said."""
        now, as_read = self.described.places, self.terms_as_read.places
        return any(now.get(key) != as_read.get(key) for key in keys)

    def gives_way(self, directive: Directive) -> bool:
        """Whether gpulane will ask in this directive's place, or do without it."""
        return self._is_overridden(*directive.keys, *directive.unless)

    def _terms_after_flags(self) -> NativeTerms:
        """The terms without those that describe what a flag has replaced."""
        terms = self.terms_as_read
        if (
            self._is_overridden("array", "sweep", "commands")
            or sum(map(len, terms.indices)) != self.job.tasks
        ):
            terms = replace(terms, indices=())
        if self._is_overridden("cpus"):
            if (terms.ranks_per_node or 1) > 1:
                self.warn_at("cpus", f"the script now has one rank, not {terms.ranks_per_node}")
            terms = replace(terms, ranks_per_node=None, cpus_per_rank=None)
        if self._is_overridden("command"):
            terms = replace(terms, executable=None)
        if self._is_overridden("image", "command"):
            terms = replace(terms, container_call=None)
        if terms.folder == task_files.SUBMIT_FOLDER:
            terms = replace(terms, folder=None)
        return terms

    def _carry_directives(self) -> None:
        """Keep each directive as a `native` line, leave it to its keys, or warn that it is lost."""
        kept = self.kept
        for directive in self.terms.directives:
            if self.gives_way(directive):
                continue
            # A gpulane file holds `native` lines for any scheduler, but keys are more portable.
            can_stay = self.is_home or (self.is_for_job_file and not directive.keys)
            if directive.text and can_stay:
                kept.append(directive)
            elif not directive.keys and not directive.is_bookkeeping:
                label = brief(directive.label or directive.text)
                self.warnings.append(
                    f"{directive.where}: {label} can't carry over to {self.to.title}"
                )
        if self.is_home or self.is_for_job_file:
            self._keep_as_native(kept)

    def _keep_as_native(self, directives: list[Directive]) -> None:
        job, name, file = self.job, self.source.name, self.described.source
        keys = tuple(dict.fromkeys(key for directive in directives for key in directive.keys))
        if self.is_home:
            mark = AsWritten(
                file_name=os.path.basename(file.origin) if file else "job",
                keys=keys,
                from_flags=job.native.get(name, ()),
                time_s=job.time_s if "time" in keys else None,
            )
            job = replace(job, as_written=mark)
        for key in keys:
            gpus = replace(job.gpus, **_CLEARED_OF_GPUS.get(key, {}))
            job = replace(job, gpus=gpus, **_CLEARED.get(key, {}))
        # Those from flags come last, and so win.
        lines = [*dict.fromkeys(d.text for d in directives), *job.native.get(name, ())]
        if lines:
            job = replace(
                job, native=job.native | {name: (*self.source.format.merge_native(lines),)}
            )
        self.job = job

    def _decide_who_starts_the_image(self) -> None:
        """Leave `image` in the job only if the script won't start that image itself."""
        image, call = self.job.image, self.terms.container_call
        if not image:
            return
        is_lost_option = bool(call and call.startswith(IMAGE_OPTION)) and not self.is_home
        if is_lost_option:
            self.warn_at(
                "image",
                f"on {self.to.title} the whole script runs in srun's image, "
                "and srun's other container options are ignored",
            )
        if not call or is_lost_option:
            self.job = replace(self.job, image=self.source.format.portable_image(image))
        elif self.to.format.runs_in_image and (inside := _without_call(self.job, call)):
            self.job = inside
            self.warn_at("image", f"the script runs in the image, without '{brief(call)}'")
        else:
            self.job = replace(self.job, image=None)
            if self.is_for_job_file or self.to.format.runs_in_image:
                self.warn_at("image", "image is left to the script, which starts it itself")

    def _is_mpi_served(self) -> bool:
        """Whether the script calls mpirun, and the new scheduler tells that where ranks go."""
        return bool(self.to.format.rank_lines and _USES_MPI.search(_script_of(self.job)))

    def _ask_for_ranks(self) -> None:
        """Ask for the CPUs rank by rank, or mpirun would find room for one rank on each node."""
        job, name, rank_lines = self.job, self.to.name, self.to.format.rank_lines
        ranks = self.terms.ranks_per_node or 1
        if self.is_for_job_file and ranks > 1 and self.source.format.rank_lines:
            # Under the file's own scheduler, its real commands will start the ranks.
            name = self.source.name
            own = (each.text for each in self.terms.directives if "cpus" in each.keys)
            self.job = replace(job, native=job.native | {name: (*own, *job.native.get(name, ()))})
            return
        if self.is_home or ranks == 1 or not rank_lines or not self._is_mpi_served():
            return
        cpus_each = math.ceil((job.cpus or 1) / ranks)
        if job.cpus and job.cpus % ranks:
            self.warn_at("cpus", f"cpus is rounded up to {cpus_each} for each of {ranks} ranks")
        lines = (*rank_lines(ranks, cpus_each), *job.native.get(name, ()))
        self.job = replace(job, cpus=None, native=job.native | {name: lines})

    def _warn_of_replaced_script(self) -> None:
        """Words after -- replace a script, but were probably meant for one that reads $1."""
        file = self.described.source
        if file and self._is_overridden("command") and uses_arguments(file.content):
            self.warnings.append(
                f"{self.described.places['command']} replaces the script in {file.origin}, "
                "so use --args to pass it arguments"
            )

    def _warn_of_what_the_script_lacks(self) -> None:
        file = self.described.source
        if self.is_home or not file:
            return
        self.warnings += self.around.missing(file, self.to.title)
        if self.job.nodes > 1 and not self.job.spread and not self._is_mpi_served():
            self.warn_at(
                "nodes",
                f"nodes: outside {self.source.title} the script has no means to start ranks on "
                "the other nodes",
            )


class _ForTarget(_Adaptation):
    """Adapts a job that gpulane's launcher will run."""

    def __init__(
        self, described: Description, source: NamedFormat, to: NamedFormat, site: TargetTraits
    ) -> None:
        self.site, self.shares_files = site, site.shares_files
        super().__init__(described, source, to)
        self._decide_on_hand_over()

    def gives_way(self, directive: Directive) -> bool:
        # Other defaults only fill in what the file leaves open.
        by_default = self.site.defaults & {*TIME_RIVALS}
        if super().gives_way(directive) or not by_default.isdisjoint(directive.unless):
            return True
        if not self.is_home or not self.terms.script_start:
            return False
        if "array" in directive.keys:
            return not self._keeps_array
        return not self._keeps_streams and not {"streams", "workdir"}.isdisjoint(directive.keys)

    @cached_property
    def _keeps_array(self) -> bool:
        """Whether the scheduler can be given the file's own indices."""
        indices = self.terms.indices
        if not indices or self.job.pack > 1 or "pack" in self.site.defaults:
            return False
        largest = self.site.largest_index()
        return largest is None or indices[-1][-1] <= largest

    @property
    def _runs_the_file(self) -> bool:
        return not (self._is_overridden("command", "commands") or self.job.image)

    @cached_property
    def _output_folders(self) -> tuple[str, ...] | None:
        file = self.described.source
        name = self.job.name or (os.path.basename(file.origin) if file else "job")
        return as_written.output_folders(self.terms.streams, name, is_here=self.shares_files)

    @cached_property
    def _keeps_streams(self) -> bool:
        """Whether the scheduler can start the script in its folder, and open its output files."""
        job, folders = self.job, self._output_folders
        is_spread = job.nodes > 1 and job.spread and not self._runs_the_file
        if self.site.is_interactive or is_spread or folders is None:
            return False
        if job.is_array and not self._keeps_array:
            return False
        if not self.shares_files:
            return job.workdir.startswith(("/", "~")) and not job.self_contained
        return all(as_written.can_be_made(os.path.join(job.workdir, each)) for each in folders)

    def _decide_on_hand_over(self) -> None:
        """At home, leave the GPUs as the scheduler gives them, unless gpulane asks for them."""
        job = self.job
        if not self.is_home:
            return
        if not self.terms.script_start:
            self.job = replace(job, hand_over=self._is_overridden(*GPU_KEYS))
        elif job.is_written("gpus.count"):  # of its cards, only what flags say is left to check
            gpus = job.gpus
            for key, blank in _CLEARED_OF_GPUS.items():
                gpus = gpus if self._is_overridden(key) else replace(gpus, **blank)
            self.job = replace(job, gpus=gpus, hand_over=False)
        elif not self._is_overridden(*GPU_KEYS) and not any(
            "gpus.count" in directive.keys for directive in self.terms.directives
        ):  # any count is a guess
            self.job = replace(job, gpus=GpuRequest(count=0), hand_over=False)

    def result(self) -> Description:
        result = super().result()
        if not self.is_home:
            return result
        # A key that has a place takes no default from the target.
        places = {key: directive.where for directive in self.kept for key in directive.keys}
        warnings = (each for each in result.warnings if each not in self.terms.away_warnings)
        return replace(result, places=places | result.places, warnings=tuple(warnings))

    def _run_the_file_itself(self) -> None:
        """Have a copy of the file run, with what its own scheduler gives it left to that."""
        file = self.described.source
        assert file
        self.job = as_written.with_script(
            self.job,
            self.terms,
            file.content,
            runs_it=self._runs_the_file,
            output_folders=self._output_folders if self._keeps_streams else None,
            is_here=self.shares_files,
        )
        if self._keeps_streams:
            self.terms = replace(self.terms, streams=Streams())

    def drop_implied_environment(self) -> None:
        """Drop `pass_env` if it is the format's default, whose place is the file with no line."""
        file = self.described.source
        if self.job.pass_env and file and self.described.places.get("pass_env") == file.origin:
            self.warn_at("pass_env", f"your environment doesn't travel to {self.to.title}")
            self.job = replace(self.job, pass_env=())

    def finish(self) -> Description:
        """Wrap the command. `outer` lines run before its streams are opened, and `inner` after."""
        if not (self.job.command or self.job.commands):
            self._fit_to_the_images_command()
            return self.result()
        is_written_script = self.is_home and self.terms.script_start
        if is_written_script and self._keeps_streams:
            # The scheduler sets its own variables. An array's differ in a retry of some tasks.
            own = {*self.around.always} - {*self.around.of_array}
            variables = {k: v for k, v in self.around.variables.items() if k not in own}
            self.around = replace(self.around, variables=variables)
        outer = self.variable_lines(*self.around.always, *self.around.of_array, is_away=True)
        inner = self.program_lines()
        if not self.is_home and _USES_MODULES.search(script.command_text(self.job)):
            outer.append(_STAND_IN_FOR_MODULES)
        if is_written_script:
            self._run_the_file_itself()
        self._settle_renamed_outputs()
        self._settle_streams()

        if self._has_its_starting_folder():
            outer += self.folder_lines()
        else:
            inner += self._lines_to_seek_the_users_folder()
            self.terms = task_files.without_folder(self.terms)
        outer += self._provide_files()

        self.prepend_setup(inner)
        if not self.job.commands:
            self.job = task_files.wrapped(self.job, self.terms, shares_files=self.shares_files)
        self.prepend_setup(outer)
        return self.result()

    def _fit_to_the_images_command(self) -> None:
        """With no shell before the command, the task's number can come only as a sweep."""
        if self.terms.streams.stdout or self.terms.streams.stderr:
            self.warnings.append("with no executable, the job's output goes to its log alone")
        job = self.job
        names = [name for name, word in self.around.variables.items() if word == '"$GPULANE_TASK"']
        if job.array and names:
            job = replace(job, array=None, sweep={names[0]: tuple(map(str, range(job.array)))})
        self.job = replace(job, setup=None)

    def _settle_renamed_outputs(self) -> None:
        """Give up each rename whose new path the node can't reach."""
        renamed = []
        for old, new in self.terms.renamed_outputs:
            if self.shares_files or not template.is_outside(new):
                renamed.append((old, self._from_the_users_folder(new)))
            else:
                self.warnings.append(
                    f"'{template.shown(old)}' comes back under that name, since {self.to.title} "
                    f"can't move it to {template.shown(new)}"
                )
        self.terms = replace(self.terms, renamed_outputs=tuple(renamed))

    def _settle_streams(self) -> None:
        """Aim the streams at the user's files, or warn of those that will stay on the node."""
        streams = self.terms.streams.mapped(self._from_the_users_folder)
        holes = [hole for path in streams.output_files for hole in template.holes(path)]
        is_packed = self.job.pack > 1 or "pack" in self.site.defaults
        if self.is_home and is_packed and not any("TASK" in hole for hole in holes):
            streams = replace(streams, append=True)  # a pack's tasks have one id between them
        self.terms = replace(self.terms, streams=streams)
        if self.shares_files:
            return
        for path in (streams.stdout, streams.stderr):
            if path and template.is_outside(path) and not path.startswith("/dev/"):
                self.warnings.append(
                    f"{template.shown(path)} is written on the node; 'gpulane logs' has a copy"
                )

    def _from_the_users_folder(self, path: str) -> str:
        """Make a path that leads out of the task's own folder start from the user's instead."""
        if path.startswith("../") and self.job.self_contained and self.shares_files:
            return f"{os.path.abspath(self.job.workdir)}/{path}"
        return path

    def _has_its_starting_folder(self) -> bool:
        """Whether the node is sure to have the folder that the file tells a task to start in."""
        is_in_the_image = self.source.format.runs_in_image and not self.is_home
        return self.shares_files or self.job.self_contained or is_in_the_image

    def _lines_to_seek_the_users_folder(self) -> list[str]:
        """Enter the user's folder if the node turns out to see it, or the job file."""
        file, workdir = self.described.source, os.path.abspath(self.job.workdir)
        if self.job.image or self.terms_as_read.folder is None or not file:
            return []
        if self.terms.folder:
            folder = template.shell_word(os.path.join(workdir, self.terms.folder))
            return [f"[ ! -d {folder} ] || cd {folder}"]
        job_file = shlex.quote(os.path.abspath(file.origin))
        return [f"[ ! -f {job_file} ] || cd {shlex.quote(workdir)}"]

    def _provide_files(self) -> list[str]:
        """Add the program and standard input to the inputs. Gives lines that make them ready."""
        program, stdin = self.terms.executable, self.terms.streams.stdin
        if program and not self.job.self_contained:
            self.job = task_files.with_interpreter(self.job, program)
        if self.shares_files and not self.job.self_contained:
            return []
        lines = task_files.input_moves(self.terms)
        if lines:
            self.job = replace(self.job, moves_inputs=True)
        if program:
            self.job, preparations = task_files.with_program(self.job, program)
            lines += preparations
        if stdin and not template.is_outside(stdin):
            self.job = task_files.with_input(self.job, stdin)
        return lines


class _ForWriter(_Adaptation):
    """Adapts a job that will be written as a file, and so must do without the launcher."""

    def __init__(self, described: Description, source: NamedFormat, to: NamedFormat) -> None:
        super().__init__(described, source, to)
        self.numbering = None
        if syntax := to.format.array:
            self.numbering = numbering.kept(syntax, self.terms.indices, is_home=self.is_home)
        # A container may not inherit the scheduler's variable, but it does get GPULANE_TASK.
        if self.numbering and not self.job.image:
            self.terms = replace(self.terms, index_variable=self.numbering.variable)
            self.around = self.surroundings()
            if self.is_home:
                self._leave_the_array_to_its_scheduler(self.numbering.variable)

    def gives_way(self, directive: Directive) -> bool:
        is_written_anew = self.terms.script_start and not _WRITTEN_ANEW.isdisjoint(directive.keys)
        return bool(is_written_anew) or super().gives_way(directive)

    def finish(self) -> tuple[Description, Streams, numbering.Numbering | None]:
        if isinstance(self.job.command, str):
            self.job = replace(self.job, command=self.around.simplified(self.job.command))
        streams = self._streams_to_keep()
        self.terms = replace(self.terms, streams=streams)

        of_array = self.around.of_array if self.job.is_array else ()
        lines = self.variable_lines(*of_array) + self.folder_lines()
        if self.is_for_job_file and self.job.self_contained:
            lines += task_files.input_moves(self.terms)
        if not self._can_writer_name(streams):
            if redirections := script.redirections(streams):
                lines.append(f"exec {redirections}")
            streams = Streams()
        if self.job.command or self.job.commands:
            self.prepend_setup(lines + self.program_lines())
        self._warn_of_outputs()
        return self.result(), streams, self.numbering

    def _leave_the_array_to_its_scheduler(self, index: str) -> None:
        """Drop the array's variables, which the scheduler sets itself.

        Another name for its `index` variable stays, since only some versions of it set that.
        """
        variables = dict(self.around.variables)
        for name in self.around.of_array:
            if name == index or variables.get(name) != f'"${index}"':
                variables.pop(name, None)
        self.around = replace(self.around, variables=variables)

    def _streams_to_keep(self) -> Streams:
        """The streams, less the output files that the new format has no way to deliver."""
        # Where a scheduler's variable is just one of these numbers, the new format can spell it.
        known = {f'"${name}"': name for name in self._numbers()}
        numbers = {
            name: template.hole(known[word])
            for name, word in self.around.variables.items()
            if word in known
        }
        streams = self.terms.streams.mapped(lambda path: template.filled(path, numbers))
        output = streams.stdout or streams.stderr
        if self.to.format.streams == "logged":
            if output:
                self.warnings.append(
                    "the output and error files are left out: the job's log has both"
                )
            return Streams(streams.stdin)
        must_be_named = self.to.format.streams == "returned" and not self.terms.folder
        if output and must_be_named and not self._are_known(streams.stdout, streams.stderr):
            self.warnings.append(
                f"the output and error files get other names: {self.to.title} can't spell "
                f"{template.shown(output)}"
            )
            return Streams(streams.stdin)
        return streams

    def _can_writer_name(self, streams: Streams) -> bool:
        """Whether the new file can name the streams, rather than its script redirect them."""
        if self.to.format.streams == "logged" or self.terms.folder:
            return False
        return self._are_known(streams.stdin, streams.stdout, streams.stderr)

    def _are_known(self, *paths: str | None) -> bool:
        """Whether a scheduler can fill all holes of these templates before the job runs."""
        holes = {hole for path in paths for hole in template.holes(path or "")}
        return holes <= {*self._numbers(), *self.job.variables}

    def _numbers(self) -> list[str]:
        """The variables with the numbers that the new scheduler knows before a task runs."""
        names = ["GPULANE_JOB", "GPULANE_TASK"]
        if self.numbering:
            names.append(self.numbering.variable)
        return names

    def _warn_of_outputs(self) -> None:
        if self.terms.renamed_outputs:
            self.warnings.append("outputs keep the names and folders that the job gives them")
        if self.terms.returns_new_files and self.job.inputs and self.to.format.needs_outputs_listed:
            self.warn_at("inputs", "outputs must be listed, or no new file comes back")


def _script_of(job: Job) -> str:
    """The command as shell text. A script for another interpreter keeps its first line."""
    return job.command if isinstance(job.command, str) else script.command_text(job)


def _without_call(job: Job, call: str) -> Job | None:
    """The job without its call to Apptainer, or None if a scheduler can't start that image."""
    image, text = job.image or "", _script_of(job)
    is_in_a_registry = script.registry_name(image) and "$" not in image
    if " exec " not in call or not is_in_a_registry or f"{call} " not in text:
        return None
    return replace(job, command=text.replace(f"{call} ", ""))
