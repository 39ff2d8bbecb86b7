"""Edit a Deployment in its filled form, or it or another applied object as YAML."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec
from starlette.responses import Response

from gpulane import DeploymentSettings, NoSuchObject, WouldReplace
from gpulane.errors import BadInput, GpulaneError
from gpulane.web.forms import Field, Form
from gpulane.web.pages.deployment import OBJECT_PATHS, ChosenObject
from gpulane.web.pages.new_deployment import SETTINGS, missing, previewed, to_result
from gpulane.web.visit import Visit, route

if TYPE_CHECKING:
    from gpulane import Deployed, Deployments

_YAML = Field("YAML", "YAML", "It takes the place of the whole object", kind="file")
_FORCE = Field("force", "Save it even if no node can run it today", kind="flag")


class OpenEdit:
    """A form, with what the object was like when it was filled.

    The version is in the form's address, so that typing kept from an older one isn't brought back.
    """

    def __init__(self, typed: dict[str, str], version: str, opened: str) -> None:
        self.version, self.opened = version, opened  # `opened` is the settings as JSON, if any
        self.form = Form([_YAML, _FORCE] if "YAML" in typed else [*SETTINGS, _FORCE], typed)
        self._values: dict[str, Any] = self.form.values()

    @classmethod
    def posted(cls, visit: Visit) -> OpenEdit:
        return cls(visit.form, visit.query.get("version", ""), visit.form.get("opened", ""))

    def send(self, found: Deployments, name: str, replace: bool | str, dry_run: bool) -> Deployed:
        values = self._values
        manner: dict[str, Any] = {
            "force": "force" in values,
            "replace": replace,
            "dry_run": dry_run,
        }
        if "YAML" in values:
            return found.edit(name, values["YAML"], since=self.version, **manner)
        try:
            since = msgspec.json.decode(self.opened, type=DeploymentSettings)
        except msgspec.DecodeError:
            raise BadInput("this form is incomplete", fix="Open “Edit” again.") from None
        settings: dict[str, Any] = {field.name: values.get(field.name) for field in SETTINGS}
        return found.update(name, since=since, **settings, **manner)


def show(visit: Visit) -> Response:
    it = ChosenObject(visit)
    try:
        with it.place.open() as deployments:
            now = deployments.editable(it.reference)
    except GpulaneError as error:
        return _page(visit, None, error=error, is_gone=isinstance(error, NoSuchObject))
    is_form = now.settings and visit.query.get("from") != "yaml"
    typed = _typed(now.settings) if now.settings and is_form else {"YAML": now.text}
    opened = msgspec.json.encode(now.settings).decode() if now.settings else ""
    return _page(visit, OpenEdit(typed, now.version, opened), autoscaler=now.autoscaler)


def preview(visit: Visit) -> Response:
    it, edit = ChosenObject(visit), OpenEdit.posted(visit)
    key = it.reference, edit.version
    answer = previewed(visit, edit.form, key, lambda d: edit.send(d, it.reference, False, True))
    return _page(visit, edit, preview=answer)


def save(visit: Visit) -> Response:
    it, edit = ChosenObject(visit), OpenEdit.posted(visit)
    edit.form.errors |= missing(edit.form)
    if edit.form.errors:
        return _page(visit, edit, 422)
    try:
        with it.place.open() as deployments:
            sent = edit.send(deployments, it.reference, visit.form.get("replace", False), False)
    except WouldReplace as question:
        return _page(visit, edit, 409, question=question)
    except GpulaneError as error:
        it.place.changed()  # so that no earlier preview takes the error's place
        edit.form.reject(error)
        return _page(visit, edit, 422)
    is_changed = any(each.diff for each in sent.replaced)
    message = f"Saved {it.name}." if is_changed else f"Nothing in {it.name} was changed."
    return to_result(visit, it.place, sent, message)


def _typed(settings: DeploymentSettings) -> dict[str, str]:
    return {
        "replicas": str(settings.replicas),
        "image": settings.image,
        "command": settings.command,
        "gpus": str(settings.gpus),
        "port": str(settings.port or ""),
        "env": "\n".join(f"{name}={value}" for name, value in settings.env.items()),
    }


def _page(visit: Visit, edit: OpenEdit | None, status: int = 200, **shown: object) -> Response:
    it = ChosenObject(visit)
    shown = dict.fromkeys(("error", "is_gone", "autoscaler", "preview", "question")) | shown
    form = edit and edit.form
    return visit.render(
        "edit_deployment.html", status, it=it, place=it.place, edit=edit, form=form, **shown
    )


ROUTES = [
    entry
    for path in OBJECT_PATHS
    for entry in (
        route(f"{path}/edit", show),
        route(f"{path}/edit", save, "POST"),
        route(f"{path}/edit/preview", preview, "POST"),
    )
]
