"""Choose the indices of a written array, and spell them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpulane.formats.contract import ArraySyntax

# By default Slurm and LSF refuse a higher index, however few the tasks are.
_HIGHEST_INDEX = 1000


class Numbering(Struct, frozen=True):
    """The indices that a written array's tasks get from their scheduler, in `variable`."""

    variable: str
    indices: tuple[range, ...]

    @property
    def text(self) -> str:
        """The indices as directives list them: 1-9:2,15."""
        if len(self.indices) == 1:  # a lone index stays a range, as some directives need one
            return _range_text(self.indices[0])
        items = (_range_text(span) if len(span) > 1 else str(span[0]) for span in self.indices)
        return ",".join(items)

    @property
    def task_word(self) -> str:
        """A shell word for the task's number, counted from 0."""
        index = self.variable
        if len(self.indices) > 1:
            ranges = range_arguments(self.indices)
            is_beyond = f'[ $# -gt 3 ] && [ "${index}" -ge "$4" ]'
            walk = f"while {is_beyond}; do n=$((n + $3)); shift 3; done"
            return f'"$(n=0; set -- {ranges}; {walk}; echo $((n + ({index} - $1) / $2)))"'
        start, step = self.indices[0].start, self.indices[0].step
        if step > 1:
            return f"$((({index} - {start}) / {step}))"
        return f"$(({index} - {start}))" if start else f'"${index}"'

    def tokens(self, token: str) -> dict[str, str]:
        """The holes of a file's name that the scheduler's `token` for the index can fill."""
        tokens = {self.variable: token}
        if self.indices == (range(len(self.indices[0])),):
            tokens["GPULANE_TASK"] = token
        return tokens


def counted(syntax: ArraySyntax, tasks: int) -> Numbering:
    """The numbering that counts up from the scheduler's lowest index."""
    return Numbering(syntax.variable, (range(syntax.lowest, syntax.lowest + tasks),))


def kept(syntax: ArraySyntax, indices: tuple[range, ...], *, is_home: bool) -> Numbering | None:
    """The numbering with a file's own indices, or None if the scheduler may refuse those."""
    tasks, is_list = sum(map(len, indices)), len(indices) > 1
    if tasks < 2 or indices[0][0] < syntax.lowest or (is_list and not syntax.takes_lists):
        return None
    if indices[-1][-1] > max(_HIGHEST_INDEX, tasks) and not is_home:
        return None
    return Numbering(syntax.variable, indices)


def as_ranges(indices: Iterable[int]) -> list[range]:
    """Rising indices as few ranges."""
    merged: list[range] = []
    for index in indices:
        last = merged[-1] if merged else range(0)
        if len(last) == 1 or (last and index - last[-1] == last.step):
            merged[-1] = range(last.start, index + 1, index - last[-1])
        else:
            merged.append(range(index, index + 1))
    return merged


def range_arguments(indices: Sequence[range]) -> str:
    """The ranges as words for a shell's `set --`: the start, step and length of each."""
    return " ".join(f"{span.start} {span.step} {len(span)}" for span in indices)


def _range_text(span: range) -> str:
    return f"{span.start}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")
