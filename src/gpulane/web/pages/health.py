"""Health: which nodes are in service, GPU hours, and `doctor` and `verify` with their reports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace
from starlette.responses import Response

from gpulane.client.reports import TargetInfo
from gpulane.config import limits
from gpulane.config.value import Value
from gpulane.diagnosis.report import Check, OnProgress, Report
from gpulane.errors import BadInput, GpulaneError
from gpulane.job.units import parse_time
from gpulane.store.home import this_host
from gpulane.web.checkups import Work
from gpulane.web.forms import Field, Form, words
from gpulane.web.hours import PERIODS, HoursChoice
from gpulane.web.nodes import NodeTable
from gpulane.web.visit import Visit, route

_BEGIN_PATIENCE_S = 10
_VIEW = ("node", "of", "from", "on", "days", "own")  # the parts of the page's address
_ALL_TARGETS = "*"  # in an address; no target can have this name


def _time(text: str) -> str:
    """The text itself, once it is known to be a time."""
    parse_time(text)
    return text


def _count(text: str) -> int:
    return Value(text, "max_jobs").whole(1, limits.TASKS)


_DOCTOR = (
    Field("image", "Image", "To test the container runtimes too", kind="code"),
    Field("compute", "Compute even if a scheduler manages this node", kind="flag", read=bool),
)
_VERIFY = (
    Field("on", "Target"),
    Field("hosts", "Hosts", example="all", read=words),
    Field("timeout", "Time limit", example="10m", read=_time),
    Field("max_jobs", "Jobs at once", example="32", kind="number", read=_count),
    Field("image", "Image", "To test in a container too", kind="code"),
    Field("strict", "Fail weak isolation, and any GPU left unproved", kind="flag", read=bool),
)


def show(visit: Visit, refused: Form | None = None) -> Response:
    console = visit.console
    forms = [Form(_DOCTOR, {}, "doctor"), Form(_VERIFY, {"on": console.default_target}, "verify")]
    runs = {t: run for t, run in console.checkups.runs.items() if run.is_running or run.error}
    targets = console.targets()
    choice = _hours_choice(visit, targets)
    hours = console.hours(choice)
    return visit.render(
        "health.html",
        422 if refused else 200,
        forms={form.name: form for form in (*forms, refused) if form},
        targets=[target.name for target in targets],
        node_panels=_node_panels(visit, targets),
        view=_view(visit),
        choice=choice,
        periods=[(days, f"{days} days") for days in PERIODS],
        target_choices=[*((t.name, t.name) for t in targets), (_ALL_TARGETS, "All that you use")],
        hours=hours.answer(),
        runs=runs,
        grouped=_grouped,
        reports=console.checkups.reports(),
    )


def start_doctor(visit: Visit) -> Response:
    from gpulane.checks.doctor.run import doctor

    form = Form(_DOCTOR, visit.form, "doctor")
    options: dict[str, Any] = form.values()
    return _start(visit, form, this_host(), lambda told: doctor(**options, on_progress=told))


def start_verify(visit: Visit) -> Response:
    from gpulane.checks.verify.run import verify

    form = Form(_VERIFY, {"on": visit.console.default_target} | visit.form, "verify")
    options: dict[str, Any] = form.values()

    def work(on_progress: OnProgress) -> Report:
        return verify(visit.client, **options, on_progress=on_progress)

    try:
        visit.client.target(form.typed["on"])
    except BadInput as error:
        form.reject(error, "on")
    return _start(visit, form, form.typed["on"], work)


def stop(visit: Visit) -> Response:
    visit.console.checkups.stop(visit.query.get("run", ""))
    return visit.redirect("/health")


def read_hours_again(visit: Visit) -> Response:
    visit.console.expire_hours(_hours_choice(visit, visit.console.targets()))
    return visit.redirect("/health", **_view(visit))


def _view(visit: Visit) -> dict[str, str]:
    """What the address has chosen to see, which the page's links and buttons keep."""
    return {name: visit.query[name] for name in _VIEW if name in visit.query}


def _hours_choice(visit: Visit, targets: Sequence[TargetInfo]) -> HoursChoice:
    """The target and the period in the address. Raises BadInput."""
    name = visit.query.get("on") or visit.console.default_target
    if name not in (_ALL_TARGETS, *(target.name for target in targets)):
        name = visit.client.target(name).name  # raises, with the names that there are
    days = visit.number("days") or HoursChoice().days
    if days not in PERIODS:
        raise BadInput(f"'days' in the address must be one of {', '.join(map(str, PERIODS))}")
    return HoursChoice(None if name == _ALL_TARGETS else name, days, bool(visit.query.get("own")))


def _node_panels(visit: Visit, targets: Sequence[TargetInfo]) -> list[dict[str, object]]:
    """A panel for each target, with the troubled ones first. A sound single machine has none."""
    questions = [visit.console.hosts(target.name) for target in targets]
    troubled: list[dict[str, object]] = []
    sound: list[dict[str, object]] = []
    for target, question in zip(targets, questions, strict=True):
        answer = question.answer()
        start = visit.number("from") if visit.query.get("of") == target.name else None
        table = NodeTable(answer.value or (), visit.query.get("node", ""), start or 0)
        panel = {"target": target, "answer": answer, "table": table}
        if table.has_trouble or answer.error:
            troubled.append(panel)
        elif target.scheduler != "local":
            sound.append(panel)
    return troubled + sound


def _grouped(checks: Iterable[Check]) -> Iterable[tuple[Check, list[str]]]:
    """Each finding once, with the hosts and cards that it was made on."""
    places: dict[Check, list[str]] = {}
    for check in checks:
        place = f"{check.host or ''} {(check.gpu or '')[:12]}".strip()
        places.setdefault(replace(check, host=None, gpu=None), []).extend(filter(None, [place]))
    return places.items()


def _start(visit: Visit, form: Form, place: str, work: Work) -> Response:
    """Start the work, and show the form again if its arguments are refused."""
    if not form.errors:
        try:
            checkup = visit.console.checkups.start(f"{form.name} on {place}", work)
            checkup.has_begun.wait(_BEGIN_PATIENCE_S)
            if error := checkup.error:
                checkup.error = None  # it is told beside the form instead
                raise error
        except GpulaneError as error:
            form.reject(error)
    return show(visit, form) if form.errors else visit.redirect("/health")


ROUTES = [
    route("/health", show),
    route("/health/doctor", start_doctor, "POST"),
    route("/health/verify", start_verify, "POST"),
    route("/health/stop", stop, "POST"),
    route("/health/hours", read_hours_again, "POST"),
]
