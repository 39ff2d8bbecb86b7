"""New job: a form or a pasted file, with a preview of what the target would get."""

from __future__ import annotations

import os
from contextlib import suppress

from starlette.responses import Response

from gpulane.client.reports import DryRun
from gpulane.config import limits
from gpulane.errors import BadInput, GpulaneError, Refused, Unreachable
from gpulane.web.questions import LatestAnswer
from gpulane.web.typed_job import TypedJob, as_typed
from gpulane.web.visit import Visit, route

_PREVIEW_PATIENCE_S = 1.5
_ERRORS_PATIENCE_S = 15
_MAY_HAVE_ARRIVED = (
    "If the target took the job before it fell silent, Jobs will list it once the target answers."
)
Verdict = tuple[DryRun | None, dict[str, str]]  # the request, or else the errors by field


def show(visit: Visit) -> Response:
    return _page(visit, _entered(visit), None)


def preview(visit: Visit) -> Response:
    """The same page with the preview filled in. It submits nothing."""
    entered = _entered(visit)
    shown, errors = entered.checked(), entered.form.errors
    is_begun = any(text for name, text in entered.form.typed.items() if name != "on")
    answer = _ask_target(visit, entered, _PREVIEW_PATIENCE_S) if is_begun else None
    if entered.is_blank:  # which is no mistake while the user is still typing
        errors.pop(entered.main_field, None)
    request = answer.value[0] if answer and answer.value and not errors else None
    return _page(visit, entered, {"shown": shown, "answer": answer, "request": request})


def submit(visit: Visit) -> Response:
    entered = _entered(visit)
    if entered.checked():
        try:
            job = entered.submit()
        except GpulaneError as error:
            entered.reject(error, "on")
            if isinstance(error, Unreachable):
                visit.messages.append(("warn", _MAY_HAVE_ARRIVED))
        else:
            visit.console.questions.expire(entered.on)
            return visit.redirect(f"/jobs/{job}", ("good", f"Submitted job {job} to {entered.on}."))
    if "on" not in entered.form.errors:
        _ask_target(visit, entered, _ERRORS_PATIENCE_S)
    return _page(visit, entered, None, status=422)


def _entered(visit: Visit) -> TypedJob:
    """What was posted, or else what the form starts with: nothing, or the job named in `again`."""
    console, is_pasted = visit.console, visit.query.get("from") == "file"
    typed, old = {"on": console.default_target}, None
    again = visit.query.get("again")
    if again and visit.is_post:
        # The form has shown the notices, and holds all of a job that has been cleaned since.
        with console.notices_to(lambda _: None), suppress(BadInput):
            old = visit.client.editable(again)
    elif again:
        old = visit.client.editable(again)
        typed = as_typed(old, wants_text=is_pasted)
        is_pasted = "pasted" in typed
        if sum(len(text.encode()) for text in typed.values()) > limits.FILE_BYTES:
            fix = f"'gpulane rerun {old.id}' submits it again, and takes changes."
            raise Refused(f"job {old.id} is too large for a form", fix=fix)
    if on := visit.query.get("on"):
        typed["on"] = on
    schedulers = {target.name: target.scheduler for target in console.targets()}
    return TypedJob(visit.client, schedulers, typed | visit.form, is_pasted=is_pasted, old=old)


def _ask_target(visit: Visit, entered: TypedJob, patience_s: float) -> LatestAnswer[Verdict]:
    """Have the target judge the job, and add its errors to the form if they come in time."""
    own = entered.copy()
    answer = visit.console.questions.ask(
        (entered.on, "preview"),
        (entered.old and entered.old.id, *entered.form.typed.items()),
        lambda: (own.dry_run(), own.form.errors),
        fresh_s=10,
    ).answer(patience_s)
    if answer.error:
        entered.reject(answer.error, "on")
    elif answer.value:
        entered.form.errors.update(answer.value[1] | entered.form.errors)
    return answer


def _page(visit: Visit, entered: TypedJob, preview: object, status: int = 200) -> Response:
    return visit.render(
        "new_job.html",
        status,
        form=entered.form,
        is_pasted=entered.is_pasted,
        old=entered.old,
        targets=entered.schedulers,
        preview=preview,
        folder=os.getcwd(),
    )


ROUTES = [
    route("/jobs/new", show),
    route("/jobs/new", submit, "POST"),
    route("/jobs/new/preview", preview, "POST"),
]
