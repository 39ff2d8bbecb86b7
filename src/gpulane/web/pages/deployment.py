"""One Deployment or other applied object: its Pods, and scale, expose and delete."""

from __future__ import annotations

from typing import Any

from starlette.responses import Response

from gpulane import NoSuchObject, WouldReplace
from gpulane.errors import GpulaneError
from gpulane.job.units import counted
from gpulane.web.forms import Field, Form
from gpulane.web.pages.deployment_pods import PodsPanel
from gpulane.web.pages.deployments import ChosenNamespace, current
from gpulane.web.pages.new_deployment import TAKEN, number_field
from gpulane.web.visit import Visit, failure, route

OBJECT_PATHS = ("/deployment/{name}", "/object/{kind}/{name}")
_SCALE = (Field("replicas", "Replicas", kind="number"),)
_EXPOSE = (
    number_field("port", "Port"),
    number_field("target_port", "Container port"),
    Field("type", "Type", default="ClusterIP"),
)


class ChosenObject:
    """The Deployment or other object that the address names."""

    def __init__(self, visit: Visit) -> None:
        self.place = ChosenNamespace(visit)
        self.name: str = visit.parts["name"]
        self.kind: str = visit.parts.get("kind", "Deployment")
        self.reference = f"{self.kind}/{self.name}" if "kind" in visit.parts else self.name
        self.path = f"/{'object' if 'kind' in visit.parts else 'deployment'}/{self.reference}"


def show(
    visit: Visit, refused: Form | None = None, question: WouldReplace | None = None
) -> Response:
    from gpulane.schedulers.kubernetes.deployments.api import SERVICE_TYPES

    it = ChosenObject(visit)
    details = current(it.place.ask(("details", it.name), lambda found: found.details(it.name)))
    desired = str(details.value.deployment.desired) if details.value else ""
    forms = {"scale": Form(_SCALE, {"replicas": desired}, "scale")}
    forms["expose"] = Form(_EXPOSE, {}, "expose")
    return visit.render(
        "deployment.html",
        409 if question else 422 if refused else 200,
        it=it,
        place=it.place,
        details=details,
        is_gone=isinstance(details.error, NoSuchObject),
        panel=details.value and PodsPanel(visit, it.place, it.reference, details.value.pods),
        forms=forms | ({refused.name: refused} if refused else {}),
        question=question,
        service_types=SERVICE_TYPES,
    )


def show_object(visit: Visit) -> Response:
    it = ChosenObject(visit)
    asked = it.place.ask(("object", it.reference), lambda d: d.object_details(it.reference))
    details = current(asked)
    pods = details.value.pods if details.value else ()
    return visit.render(
        "applied_object.html",
        it=it,
        place=it.place,
        details=details,
        is_gone=isinstance(details.error, NoSuchObject),
        panel=PodsPanel(visit, it.place, it.reference, pods) if pods else None,
    )


def scale(visit: Visit) -> Response:
    it, form = ChosenObject(visit), Form(_SCALE, visit.form, "scale")
    try:
        with it.place.open() as deployments:
            scaled = deployments.scale(it.name, form.typed["replicas"])
    except GpulaneError as error:
        it.place.changed()
        form.reject(error)
        return show(visit, form)
    return _taken(visit, it, f"Asked for {counted(scaled.desired, 'replica')} of {it.name}.")


def expose(visit: Visit) -> Response:
    it, form = ChosenObject(visit), Form(_EXPOSE, visit.form, "expose")
    values: dict[str, Any] = form.values()
    if form.errors:
        return show(visit, form)
    consent = visit.form.get("replace", False)
    try:
        with it.place.open() as deployments:
            deployments.expose(it.name, **values, replace=consent)
    except WouldReplace as question:
        return show(visit, form, question)
    except GpulaneError as error:
        it.place.changed()
        form.reject(error)
        return show(visit, form)
    return _taken(visit, it, f"{'Replaced' if consent else 'Made'} the Service {it.name}.")


def ask_to_delete(visit: Visit) -> Response:
    """Say what a deletion takes with it. The button is for the very object that is shown."""
    it, found, error = ChosenObject(visit), None, None
    try:
        with it.place.open() as deployments:
            found = deployments.object_details(it.reference)
    except GpulaneError as refusal:
        error = refusal
    return visit.render("delete_object.html", it=it, place=it.place, found=found, error=error)


def delete(visit: Visit) -> Response:
    it = ChosenObject(visit)
    try:
        with it.place.open() as deployments:
            deployments.delete(it.reference, wait=False, uid=visit.query.get("uid"))
    except GpulaneError as error:
        it.place.changed()
        return visit.redirect(it.path, failure(error), **it.place.query)
    it.place.changed()
    return visit.redirect("/deployments", ("good", f"Deleted {it.reference}."), **it.place.query)


def _taken(visit: Visit, it: ChosenObject, message: str) -> Response:
    it.place.changed()
    return visit.redirect(it.path, (TAKEN, message), **it.place.query)


ROUTES = [
    route("/deployment/{name}", show),
    route("/deployment/{name}/scale", scale, "POST"),
    route("/deployment/{name}/expose", expose, "POST"),
    route("/object/{kind}/{name}", show_object),
    *(route(f"{path}/delete", ask_to_delete) for path in OBJECT_PATHS),
    *(route(f"{path}/delete", delete, "POST") for path in OBJECT_PATHS),
]
