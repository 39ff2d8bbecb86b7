"""A job's results as they were read once, with the orders and the plots that pages ask for.

A page is fetched every two seconds, so all that takes a pass over the rows is worked out once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

from gpulane.client.labels import told_apart
from gpulane.client.results.metrics import number_in
from gpulane.client.results.rows import ResultColumn, TaskResult, cell_text, columns_of, ranked
from gpulane.web.plot import MOST_COLOURS, Plot, finite, plot_of

MOST_METRICS = 40  # as columns
_MOST_CHOICES = 500
_VIEWS_KEPT = 8
_USUAL_METRICS = ("acc", "loss", "score")


def key_of(column: ResultColumn) -> str:
    """The column's name in an address, which `ranked` takes too."""
    return f"{column.group}.{column.name}"


class ResultsTable:
    """The rows of all tasks, and their columns by key."""

    def __init__(self, rows: Sequence[TaskResult]) -> None:
        self.rows = rows
        self.file = next((row.file for row in rows if row.file), None)  # as an example
        self.columns = {key_of(each): each for each in columns_of(rows) if not each.is_echo(rows)}
        self.values = [each for each in self.columns.values() if each.group == "params"]
        self.metrics = [each for each in self.columns.values() if each.group == "metrics"]
        self.plottable = [
            metric
            for metric in self.metrics[:_MOST_CHOICES]
            if any(finite(metric.cell(row)) is not None for row in rows)
        ]
        counts = {value: len({value.cell(row) for row in rows}) for value in self.values}
        self.varying = [value for value in self.values if counts[value] > 1]
        self.colours = [value for value in self.varying if counts[value] <= MOST_COLOURS]
        self.sorted_by = lru_cache(_VIEWS_KEPT)(self._sorted_by)
        self.plot = lru_cache(_VIEWS_KEPT)(self._plot)
        self.labels = lru_cache(None)(self._labels)
        self.is_numeric = lru_cache(None)(self._is_numeric)

    @cached_property
    def usual_metric(self) -> ResultColumn | None:
        """The one to plot until the user chooses: an accuracy or a loss rather than an epoch.

        One that is the same for all tasks comes last.
        """
        likely = [m for word in _USUAL_METRICS for m in self.plottable if word in m.name.lower()]
        choices = likely or self.plottable
        return next(filter(self._varies, choices), choices[0] if choices else None)

    def shown(self, *wanted: ResultColumn | None) -> list[ResultColumn]:
        """The values and the first metrics, after any of the `wanted` that are not among those."""
        first = self.metrics[:MOST_METRICS]
        others = [each for each in self.metrics[MOST_METRICS:] if each in wanted]
        return [*self.values, *others, *first]

    def _sorted_by(self, key: str, is_descending: bool) -> list[TaskResult]:
        return ranked(self.rows, key, descending=is_descending)

    def _plot(
        self, metric: ResultColumn, value: ResultColumn | None, colour: ResultColumn | None
    ) -> Plot | None:
        return plot_of(self.rows, metric, value, colour)

    def _labels(self, column: ResultColumn) -> dict[str, str]:
        """The label of each cell's text."""
        return told_apart(cell_text(column.cell(row)) for row in self.rows)

    def _varies(self, metric: ResultColumn) -> bool:
        return len({finite(metric.cell(row)) for row in self.rows} - {None}) > 1

    def _is_numeric(self, column: ResultColumn) -> bool:
        cells = (column.cell(row) for row in self.rows)
        return all(number_in(cell) is not None for cell in cells if cell is not None)
