"""The list of jobs on all targets."""

from __future__ import annotations

from starlette.responses import Response

from gpulane.client.labels import told_apart
from gpulane.web.mentions import JobLinks
from gpulane.web.paging import job_page
from gpulane.web.visit import Visit, route

PAGE_SIZE = 25


def show(visit: Visit) -> Response:
    console = visit.console
    filters = {name: visit.query.get(name, "").strip() for name in ("name", "state", "target")}
    names = [target.name for target in console.targets()]
    polls = {name: console.poll(name) for name in names}
    answers = {name: poll.answer() for name, poll in polls.items()}
    page = job_page(
        visit.client,
        PAGE_SIZE,
        state=filters["state"],
        target=filters["target"],
        name=filters["name"],
        older_than=visit.number("older"),
        newer_than=visit.number("newer"),
    )
    # A job outlives its target's entry.
    for name in {job.target for job in page.items if not job.has_ended} - answers.keys():
        answers[name] = console.poll(name).answer()
    return visit.render(
        "jobs.html",
        page=page,
        names=told_apart(job.name for job in page.items if job.name),
        links=JobLinks(visit),
        filters=filters,
        targets=list(dict.fromkeys([*names, *filter(None, [filters["target"]])])),
        troubled={name: a for name, a in answers.items() if not a.is_current},
    )


ROUTES = [route("/jobs", show)]
