"""Create a Deployment from a form, or any objects from YAML."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from gpulane import WouldReplace
from gpulane.errors import GpulaneError
from gpulane.schedulers.kubernetes.deployments.manifests import (
    checked_image,
    checked_name,
    checked_number,
)
from gpulane.web.forms import Field, Form, assignments
from gpulane.web.pages.deployments import ChosenNamespace, current, path_of
from gpulane.web.questions import LatestAnswer
from gpulane.web.rendering import sentence
from gpulane.web.visit import Visit, route

if TYPE_CHECKING:
    from gpulane import Deployed, Deployments


def number_field(
    name: str, label: str, hint: str = "", example: str = "", default: str = ""
) -> Field:
    """A field that checks its own limits, so that a form shows all its errors at once."""
    return Field(name, label, hint, example, "number", partial(checked_number, name=name), default)


# The tone of a request that the cluster took. Only the state that follows from it may be green.
TAKEN = "busy"
SETTINGS = (
    number_field("replicas", "Replicas", default="1"),
    Field("image", "Image", "", "nvidia/cuda:12.4.1-base-ubuntu22.04", "code", checked_image),
    Field("command", "Command", "Runs in a shell. Leave it empty for the image's own", kind="box"),
    number_field("gpus", "GPUs", "For each replica: 1 or more", default="1"),
    number_field("port", "Port", "A Pod is ready once it listens here", "8000"),
    Field("env", "Environment", "One NAME=VALUE to a line", "MODE=fast", "box", assignments),
)
_PREVIEW_PATIENCE_S = 1.5
_NAME = Field(
    "name", "Name", "Lower-case letters, digits and dashes", "inference", read=checked_name
)
_YAML = Field("YAML", "YAML", "One or more objects of any kind", "kind: Deployment", "file")
_FORCE = Field("force", "Create it even if no node can run it today", kind="flag")
_NEEDED = {
    "name": "Give it a name.",
    "replicas": "Give the number of replicas.",
    "image": "Give an image.",
    "gpus": "Give the number of GPUs.",
    "YAML": "Paste the YAML here.",
}


def show(visit: Visit) -> Response:
    return _page(visit, _form(visit))


def preview(visit: Visit) -> Response:
    """The form with the objects that it makes. The API server checks them, and stores nothing."""
    form = _form(visit)
    values = form.values()
    answer = previewed(visit, form, "new", lambda found: _send(found, values, True, True))
    return _page(visit, form, preview=answer)


def create(visit: Visit) -> Response:
    form, place = _form(visit), ChosenNamespace(visit)
    values = form.values()
    form.errors |= missing(form)
    if form.errors:
        return _page(visit, form, 422)
    try:
        with place.open() as deployments:
            sent = _send(deployments, values, visit.form.get("replace", False), False)
    except WouldReplace as question:
        return _page(visit, form, 409, question=question)
    except GpulaneError as error:
        place.changed()  # some of several objects may have been applied
        form.reject(error)
        return _page(visit, form, 422)
    replaced = ", ".join(each.object for each in sent.replaced)
    message = f"Sent {', '.join(sent.objects)}" + (f", replacing {replaced}." if replaced else ".")
    return to_result(visit, place, sent, message)


def missing(form: Form) -> dict[str, str]:
    """An error for each of the form's needed fields that is empty."""
    empty = [name for name, text in form.typed.items() if not text.strip()]
    return {name: _NEEDED[name] for name in empty if name in _NEEDED}


def previewed(
    visit: Visit, form: Form, key: Hashable, dry_run: Callable[[Deployments], Deployed]
) -> LatestAnswer[Deployed] | None:
    """What a complete form would send. A refusal becomes one of its errors."""
    if form.errors or missing(form):
        return None
    question = ChosenNamespace(visit).ask((key, *form.typed.items()), dry_run, line="preview")
    answer = current(question, _PREVIEW_PATIENCE_S)
    if answer.error:
        form.reject(answer.error)
    return answer


def to_result(visit: Visit, place: ChosenNamespace, sent: Deployed, message: str) -> Response:
    """Lead to the page of the one thing that was sent, or else to the list that has them all."""
    namespaces = {each.namespace for each in sent.applied} - {None}
    place.changed(namespaces)
    said = [(TAKEN, message), *(("warn", sentence(notice)) for notice in sent.notices)]
    main = [each for each in sent.applied if each.kind == "Deployment"] or sent.applied
    query = place.query
    if len(namespaces) == 1:
        query = query | {"namespace": namespaces.pop()}
    elif namespaces:
        return visit.redirect("/deployments", *said, **query)
    return visit.redirect(path_of(main[0]) if len(main) == 1 else "/deployments", *said, **query)


def _form(visit: Visit) -> Form:
    fields = [_YAML] if visit.query.get("from") == "yaml" else [_NAME, *SETTINGS]
    return Form([*fields, _FORCE], visit.form)


def _send(
    deployments: Deployments, values: dict[str, Any], replace: bool | str, dry_run: bool
) -> Deployed:
    settings = dict(values)
    settings.update(force="force" in values, replace=replace, dry_run=dry_run)
    if "YAML" in settings:
        return deployments.apply(text=settings.pop("YAML"), **settings)
    return deployments.create(**settings)


def _page(
    visit: Visit,
    form: Form,
    status: int = 200,
    *,
    preview: LatestAnswer[Deployed] | None = None,
    question: WouldReplace | None = None,
) -> Response:
    shown = {"place": ChosenNamespace(visit), "preview": preview, "question": question}
    return visit.render("new_deployment.html", status, form=form, **shown)


ROUTES = [
    route("/deployments/new", show),
    route("/deployments/new", create, "POST"),
    route("/deployments/new/preview", preview, "POST"),
]
