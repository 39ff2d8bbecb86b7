"""Shorten long texts for a table's cells, so that those which differ still look different."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpulane.client.plain_text import printable
from gpulane.job.model import Job
from gpulane.job.task import Task

LONGEST = 44  # characters; a text up to this length is never cut
_REACH = 20  # how much is kept on either side of a place, at most
_SHORTEST_CUT = 4
_COMPARED = 200  # of a sweep's values that are not on the page
_BREAK = re.compile(r"[/ ]")


def told_apart(texts: Iterable[str]) -> dict[str, str]:
    """A label for each text: its end, and the places where it differs from the others.

    No two get the same label. Control characters are spelt out.
    """
    distinct = set(texts)
    long = [text for text in distinct if len(text) > LONGEST]
    first_difference = _first_difference(long) if len(long) > 1 else 0
    places = {text: {first_difference} for text in distinct}
    labels = {text: _around(text, places[text]) for text in distinct}
    while groups := _alike(labels):
        for group in groups:
            difference = _first_difference(group)
            for text in group:
                if difference in places[text]:  # nothing but the whole text will do
                    labels[text] = repr(text)
                else:
                    places[text].add(difference)
                    labels[text] = _around(text, places[text])
    return labels


def value_labels(job: Job, tasks: Sequence[Task]) -> dict[str, dict[str, str]]:
    """By name, the labels of these tasks' values. They differ from the job's first values too."""
    values: Mapping[str, set[str]] = defaultdict(set)
    for params in (*(task.params for task in tasks), *job.rows[:_COMPARED]):
        for name, value in params.items():
            values[name].add(value)
    listed = {"command": job.commands} | job.sweep | job.own_values
    return {
        name: told_apart([*own, *listed.get(name, ())[:_COMPARED]]) for name, own in values.items()
    }


def _first_difference(texts: Collection[str]) -> int:
    first, last = min(texts), max(texts)
    return next((at for at, letter in enumerate(first) if letter != last[at]), len(first))


def _alike(labels: Mapping[str, str]) -> list[list[str]]:
    """The groups of texts that share a label."""
    groups = defaultdict(list)
    for text, label in labels.items():
        groups[label].append(text)
    return [group for group in groups.values() if group[1:]]


def _around(text: str, places: set[int]) -> str:
    """The words at these places and at the text's end, with an ellipsis for the rest."""
    if len(text) <= LONGEST:
        return printable(text)
    label, done = "", 0
    for place in sorted({*places, len(text) - 1}):
        start, end = _word_at(text, place)
        if start - done >= _SHORTEST_CUT:
            label += "…"
            done = start
        label += text[done:end]
        done = max(done, end)
    return printable(label)


def _word_at(text: str, place: int) -> tuple[int, int]:
    """The span of the word or the part of a path at this place, with the breaks around it."""
    start, end = max(place - _REACH, 0), place + _REACH
    before = [found.start() for found in _BREAK.finditer(text, start, place)]
    after = _BREAK.search(text, place + 1, end)
    return before[-1] if before else start, after.end() if after else end
