"""Adapt a native file's job for the writer of a format."""

from __future__ import annotations

from msgspec.structs import replace

from gpulane.formats import numbering, script, task_files, template
from gpulane.formats.adaptation import Adaptation
from gpulane.formats.contract import NamedFormat
from gpulane.job.description import Description
from gpulane.job.directives import Directive, Streams

# A writer spells these from the job and its streams, even in the file's own format.
_WRITTEN_ANEW = frozenset(("name", "array", "streams", "workdir", "environment"))


def for_writer(
    described: Description, source: NamedFormat, to: NamedFormat
) -> tuple[Description, Streams, numbering.Numbering | None]:
    """The job of a `source` file for the writer of `to`.

    With it come the streams that the writer is to name, and the file's own indices if they stay.
    """
    return _ForWriter(described, source, to).finish()


class _ForWriter(Adaptation):
    """Adapts a job that will be written as a file, and so must do without the launcher."""

    runs = False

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
