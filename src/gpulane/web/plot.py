"""Lay out a plot of one metric against one value, in percent of its width and height."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise

from msgspec import Struct

from gpulane.client.labels import told_apart
from gpulane.client.results.metrics import Metric, number_in
from gpulane.client.results.rows import ResultColumn, TaskResult, cell_text

MOST_POINTS = 1000
MOST_COLOURS = 6
_MOST_TICKS = 6
_MOST_NAMED_ROWS = 60
_MARGIN = 6  # percent
_CLOSEST_TICKS = 14  # percent
_EMPTY = '""'  # the label of an empty value
# The least ratio of the largest number to the smallest at which an axis may be logarithmic.
_VALUE_RATIO = 8
_METRIC_RATIO = 100

Place = Callable[[float], float]  # from a number to its percent along an axis


class Tick(Struct, frozen=True):
    """A label at some percent of an axis, from the left or from the top."""

    at: float
    label: str


class Axis(Struct, frozen=True):
    """What runs along one side of the plot."""

    title: str
    ticks: list[Tick]
    is_log: bool = False


class PlotPoint(Struct, frozen=True):
    """One task, in percent from the left and from the top."""

    row: TaskResult
    x: float
    y: float
    colour: int  # its place in the legend


class Plot(Struct, frozen=True):
    """The value runs across. If it isn't a number it runs down, where there is room for names."""

    across: Axis
    down: Axis
    has_named_rows: bool
    points: list[PlotPoint]
    legend: list[str]
    lacking: int  # tasks with no finite number to draw
    covered: int  # tasks left out of a crowded plot, each close to one that is drawn


def finite(cell: Metric) -> float | None:
    """The cell as a number that an axis can hold, if it is one."""
    number = number_in(cell)
    return float(number) if number is not None and abs(number) <= sys.float_info.max else None


def plot_of(
    rows: Sequence[TaskResult],
    metric: ResultColumn,
    value: ResultColumn | None,
    colour: ResultColumn | None = None,
) -> Plot | None:
    """The metric against the value, or against the task's number. None with nothing to draw.

    `colour` is a value of which there are at most MOST_COLOURS.
    """
    cells = [(row, value.cell(row) if value else row.task) for row in rows]
    is_named = any(isinstance(cell, str) and finite(cell) is None for _, cell in cells)
    drawn = [
        (row, cell, height)
        for row, cell in cells
        if (height := finite(metric.cell(row))) is not None
        and (cell if is_named else finite(cell)) is not None
    ]
    if not drawn:
        return None
    heights = [height for _, _, height in drawn]
    title = value.heading if value else "task"
    if is_named:
        across, xs = _number_axis(metric.heading, heights, _METRIC_RATIO)
        names = [cell_text(cell) for _, cell, _ in drawn]
        down, ys = _named_axis(
            title, names, [cell_text(cell) for _, cell in cells if cell is not None]
        )
    else:
        numbers = [finite(cell) or 0 for _, cell, _ in drawn]
        across, xs = _number_axis(
            title, numbers, _VALUE_RATIO if value else math.inf, is_swept=True
        )
        up, ups = _number_axis(metric.heading, heights, _METRIC_RATIO)
        down = Axis(up.title, [Tick(100 - tick.at, tick.label) for tick in up.ticks], up.is_log)
        ys = [100 - each for each in ups]
    groups = list(dict.fromkeys(cell_text(colour.cell(row)) for row in rows)) if colour else []
    points = [
        PlotPoint(row, x, y, groups.index(cell_text(colour.cell(row))) if colour else 0)
        for (row, _, _), x, y in zip(drawn, xs, ys, strict=True)
    ]
    labels, shown = told_apart(groups), _thinned(points)
    return Plot(
        across,
        down,
        has_named_rows=is_named,
        points=shown,
        legend=[labels[group] or _EMPTY for group in groups],
        lacking=len(rows) - len(points),
        covered=len(points) - len(shown),
    )


def _named_axis(title: str, names: list[str], every: list[str]) -> tuple[Axis, list[float]]:
    """An axis with a row for each of `every`, and the place of each of `names` on it.

    Too many rows get no labels, since one for some would seem to stand for their neighbours.
    """
    rows = list(dict.fromkeys(every))
    places = {name: 100 * (at + 0.7) / (len(rows) + 0.1) for at, name in enumerate(rows)}
    labels = told_apart(rows) if len(rows) <= _MOST_NAMED_ROWS else {}
    ticks = [Tick(places[name], labels[name] or _EMPTY) for name in rows if labels]
    return Axis(title, ticks), [places[name] for name in names]


def _number_axis(
    title: str, numbers: list[float], log_ratio: float, *, is_swept: bool = False
) -> tuple[Axis, list[float]]:
    """An axis for the numbers, and their places on it. Swept ones are its ticks, if they fit."""
    distinct = sorted(set(numbers))
    is_log = _is_geometric(distinct, log_ratio)
    place = _log_place(distinct) if is_log else _even_place(distinct[0], distinct[-1])
    have_room = all(place(high) - place(low) >= _CLOSEST_TICKS for low, high in pairwise(distinct))
    if len(distinct) == 1 or (is_swept and have_room):
        marks = distinct
    else:
        marks = _powers(distinct) if is_log else _round_numbers(distinct[0], distinct[-1])
    spaced: list[float] = []
    for mark in marks:
        if not spaced or place(mark) - place(spaced[-1]) >= _CLOSEST_TICKS:
            spaced.append(mark)
    labels = _tick_labels(spaced)
    ticks = [Tick(place(mark), label) for mark, label in zip(spaced, labels, strict=True)]
    return Axis(title, ticks, is_log), [place(number) for number in numbers]


def _is_geometric(distinct: list[float], least_ratio: float) -> bool:
    """Whether the numbers, which are in order, lie more evenly on a logarithmic axis."""
    positive = [number for number in distinct if number > 0]
    if distinct[0] < 0 or len(positive) < 3 or positive[-1] / least_ratio < positive[0]:
        return False
    return _widest_gap([*map(math.log10, positive)]) < _widest_gap(positive)


def _widest_gap(numbers: list[float]) -> float:
    return max(high - low for low, high in pairwise(numbers)) / (numbers[-1] - numbers[0])


def _even_place(low: float, high: float) -> Place:
    scale = max(abs(low), abs(high)) or 1  # the difference of two huge numbers may overflow
    start, span = low / scale, high / scale - low / scale
    if not span:
        return lambda number: 50
    return lambda number: _MARGIN + (100 - 2 * _MARGIN) * (number / scale - start) / span


def _log_place(distinct: list[float]) -> Place:
    """Zero, as in a weight decay of 0, 0.001 and 0.01, stands apart before the smallest."""
    low, high = math.log10(distinct[0] or distinct[1]), math.log10(distinct[-1])
    start = low if distinct[0] else low - (high - low) / 4
    place = _even_place(start, high)
    return lambda number: place(math.log10(number) if number else start)


def _powers(distinct: list[float]) -> list[float]:
    """The powers of ten among the numbers, or else their ends. Zero too, if it is one of them."""
    low, high = distinct[0] or distinct[1], distinct[-1]
    exponents = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    powers = [10.0**exponent for exponent in exponents] if len(exponents) > 1 else [low, high]
    return powers if distinct[0] else [0, *powers]


def _round_numbers(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from `low` to `high`. Else just those two."""
    least_step = high / _MOST_TICKS - low / _MOST_TICKS
    if least_step < max(abs(low) * 1e-12, 1e-300):  # floats have no round numbers between them
        return [low, high]
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= least_step)
    counts = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return [min(max(count * step, low), high) for count in counts] if counts[1:] else [low, high]


def _tick_labels(numbers: list[float]) -> list[str]:
    """The numbers with as many digits as tell them apart, and six at least."""
    for digits in range(6, 18):
        labels = [f"{number:.{digits}g}" for number in numbers]
        if len(set(labels)) == len(labels):
            break
    return labels


def _thinned(points: list[PlotPoint]) -> list[PlotPoint]:
    """At most MOST_POINTS: one of each colour in each square of a grid, so that outliers stay."""
    side = 0.25
    while len(points) > MOST_POINTS:
        squares: dict[tuple[float, float, int], PlotPoint] = {}
        for point in points:
            squares.setdefault((point.x // side, point.y // side, point.colour), point)
        points, side = list(squares.values()), side * 1.5
    return points
