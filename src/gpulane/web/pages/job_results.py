"""A job's results: a table of all its tasks' values and metrics, and a plot.

They have a page of their own, since reading them takes a look at every task's files.
"""

from __future__ import annotations

import io
import time
from math import inf

from msgspec import Struct
from starlette.responses import Response

from gpulane.client.reports import JobStatus
from gpulane.client.results.rows import ResultColumn, cell_text, write_results
from gpulane.errors import BadInput, GpulaneError
from gpulane.web.job_address import job_in, poll_for
from gpulane.web.mentions import JobLinks
from gpulane.web.pages.job_files import least_rest_s
from gpulane.web.paging import numbered_page
from gpulane.web.questions import Question
from gpulane.web.results_table import ResultsTable, key_of
from gpulane.web.visit import DOWNLOAD_PATIENCE_S, Visit, download, route

PAGE_SIZE = 50
_REST_FACTOR = 5  # a rest lasts this many times as long as the reading before it


class ResultsReading(Struct, frozen=True, kw_only=True):
    """What one reading gave."""

    table: ResultsTable
    notices: list[str]
    refusal: GpulaneError | None  # the user must name the file, or name another
    job_ended: float | None  # when the job had ended, if it had and all its files were in reach
    took_s: float


class PlotChoice(Struct, frozen=True):
    """What to draw. With no value it is the task's number."""

    metric: ResultColumn | None
    value: ResultColumn | None
    colour: ResultColumn | None


def show(visit: Visit) -> Response:
    polled = poll_for(visit, job_in(visit))
    job = job_in(visit)  # with the poll's news
    answer = _reading(visit, job).answer()
    table = answer.value.table if answer.value else ResultsTable([])
    sort, is_descending = _order(visit, table)
    choice = _choice(visit, table)
    plot = None
    if choice.metric and job.size > 1:
        plot = table.plot(choice.metric, choice.value, choice.colour)
    return visit.render(
        "job_results.html",
        job=job,
        spec=visit.client.definition(job.id),
        polled=polled,
        answer=answer,
        table=table,
        columns=table.shown(table.columns.get(sort), choice.metric),
        rows=numbered_page(table.sorted_by(sort, is_descending), PAGE_SIZE, visit.number("page")),
        sort=sort,
        is_descending=is_descending,
        choice=choice,
        plot=plot,
        links=JobLinks(visit),
        key_of=key_of,
        cell_text=cell_text,
    )


def download_csv(visit: Visit) -> Response:
    job = job_in(visit)
    answer = _reading(visit, job).answer(DOWNLOAD_PATIENCE_S)
    if error := answer.error or (answer.value and answer.value.refusal):
        raise error
    if not answer.value:
        raise GpulaneError(f"the results of job {job.id} are still being read", fix="Try again.")
    table, text = answer.value.table, io.StringIO()
    write_results(text, table.sorted_by(*_order(visit, table)))
    return download(f"job-{job.id}-results.csv", iter([text.getvalue().encode()]))


def _reading(visit: Visit, job: JobStatus) -> Question[ResultsReading]:
    """Ask for the results: again and again while the job goes on, and once after its end."""
    console, file = visit.console, visit.query.get("from", "").strip()

    def read() -> ResultsReading:
        began = time.monotonic()
        notices: list[str] = []
        rows, refusal = [], None
        try:
            with console.notices_to(notices.append):
                rows = console.client.results(job.id, file=file or None, refresh=False)
        except BadInput as error:
            refusal = error.with_traceback(None)
        is_whole = job.has_ended and not any("unreachable" in row.problems for row in rows)
        return ResultsReading(
            table=ResultsTable(rows),
            notices=[notice.removeprefix("warning: ") for notice in notices],
            refusal=refusal,
            job_ended=job.ended if is_whole else None,
            took_s=time.monotonic() - began,
        )

    line, key = (job.target, "results"), (job.id, file)  # a long reading must not hold up the polls
    fresh_s = least_s = least_rest_s(job)
    if last := console.questions.known(line, key):
        is_final = job.has_ended and last.job_ended == job.ended
        fresh_s = inf if is_final else max(least_s, _REST_FACTOR * last.took_s)
    return console.questions.ask(line, key, read, fresh_s, least_s)


def _order(visit: Visit, table: ResultsTable) -> tuple[str, bool]:
    """The key to sort by, and whether the largest comes first. A metric may be yet to come."""
    sort = visit.query.get("sort", "task")
    if sort not in ("task", "state", *table.columns):
        return "task", False
    return sort, bool(visit.query.get("desc"))


def _choice(visit: Visit, table: ResultsTable) -> PlotChoice:
    """What the address asks to draw, and otherwise the likeliest."""
    metric, value, colour = (
        table.columns.get(visit.query.get(name, "")) for name in ("metric", "value", "colour")
    )
    if not value and visit.query.get("value") != "task":
        value = next(iter(table.varying), None)
    if "colour" not in visit.query:
        colour = next((each for each in table.colours if each != value), None)
    return PlotChoice(
        metric if metric in table.plottable else table.usual_metric,
        value,
        colour if colour in table.colours else None,
    )


ROUTES = [
    route("/jobs/{job}/results", show),
    route("/jobs/{job}/results.csv", download_csv),
]
