"""Change an object that exists, keeping all that the edit leaves alone and all that others did."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from msgspec import structs

from gpulane.config.text import Text
from gpulane.errors import BadInput, Refused
from gpulane.schedulers.kubernetes.connection import (
    FIELD_MANAGER,
    ApiServer,
    Conflict,
    Manifest,
    Rejected,
)
from gpulane.schedulers.kubernetes.deployments import (
    applied,
    describing,
    fields,
    manifests,
    replacing,
    sending,
)
from gpulane.schedulers.kubernetes.deployments.manifests import Draft
from gpulane.schedulers.kubernetes.deployments.reports import (
    Deployed,
    DeploymentSettings,
    EditableObject,
)
from gpulane.schedulers.kubernetes.format.write import manifest_text
from gpulane.schedulers.kubernetes.settings import KubernetesSettings

# Gives the new object for the present one, and what to say if that undoes someone else's change.
Change = Callable[[Manifest], tuple[Draft, str | None]]

_TRIES = 5  # a controller may write an object's status between its reading and its writing
_CHECKS: dict[str, Callable[[Any], object]] = {
    "image": manifests.checked_image,
    "command": lambda text: (text or "").strip(),
    "gpus": lambda count: manifests.checked_number(count, "gpus"),
    "replicas": lambda count: manifests.checked_number(count, "replicas"),
    "port": manifests.checked_port,
    "env": lambda values: dict(values or {}),
}


def editable(cluster: ApiServer, found: Manifest) -> EditableObject:
    if found["kind"] == "Secret":
        raise Refused("a Secret's values are never shown", fix="Apply a new one of this name.")
    written, autoscaler = replacing.written_part(found), _autoscaler(cluster, found)
    if autoscaler:
        written["spec"].pop("replicas", None)
    return EditableObject(
        text=manifest_text(written),
        version=replacing.fingerprint(written),
        settings=fields.settings_of(found) if Draft(found).is_deployment else None,
        autoscaler=autoscaler,
    )


def by_settings(
    cluster: ApiServer,
    target: KubernetesSettings,
    given: Mapping[str, object],
    since: DeploymentSettings | None,
    force: bool,
) -> Change:
    """The change that makes those of the given settings that differ from `since`."""
    if unknown := given.keys() - _CHECKS.keys():
        fix = f"Choose from: {', '.join(_CHECKS)}."
        raise BadInput(f"a deployment has no setting '{min(unknown)}'", fix=fix)
    values = {name: _CHECKS[name](value) for name, value in given.items()}
    changes = {k: v for k, v in values.items() if not since or v != getattr(since, k)}

    def change(found: Manifest) -> tuple[Draft, str | None]:
        old = fields.settings_of(found) if Draft(found).is_deployment else None
        if not old:
            message = f"{found['metadata']['name']} has parts that these settings can't describe"
            raise Refused(message, fix="Edit its YAML.")
        draft = Draft(replacing.written_part(found))
        new = structs.replace(old, **changes)
        fields.change(draft.manifest, old, new)
        if (new.image, new.gpus) != (old.image, old.gpus):  # only to check, so on a copy
            spec = deepcopy(draft.manifest["spec"]["template"]["spec"])
            sending.place(cluster, target, spec, force)
        clashes = [
            "environment" if name == "env" else name
            for name, value in changes.items()
            if since and getattr(old, name) not in (getattr(since, name), value)
        ]
        return draft, _overtaken(f"its {' and '.join(clashes)}") if clashes else None

    return change


def by_text(
    cluster: ApiServer, target: KubernetesSettings, text: Text, since: str | None, force: bool
) -> Change:
    """The change that puts this YAML in the object's place. `since` is the version edited."""
    first, *others = manifests.from_yaml(text, is_edit=True)
    if others:
        raise BadInput("an edit is of one object", where=others[0].where, fix="Remove the others.")

    def change(found: Manifest) -> tuple[Draft, str | None]:
        draft, metadata = deepcopy(first), found["metadata"]
        namespace = draft.manifest["metadata"].get("namespace", metadata.get("namespace"))
        if (draft.title, namespace) != (Draft(found).title, metadata.get("namespace")):
            fix = "Its kind, name and namespace can't change. Create a new object for that."
            raise BadInput(f"this is not the {Draft(found).title}", where=draft.where, fix=fix)
        spec, old_spec = draft.manifest.get("spec"), found.get("spec", {})
        if isinstance(spec, dict) and "replicas" in old_spec:
            spec.setdefault("replicas", old_spec["replicas"])
        is_own = draft.is_deployment and describing.is_applied(found)
        if is_own and spec and spec["template"] != old_spec["template"]:
            sending.place(cluster, target, spec["template"]["spec"], force)
        is_overtaken = since not in (None, editable(cluster, found).version)
        return draft, _overtaken("it") if is_overtaken else None

    return change


def rewrite(
    cluster: ApiServer, name: str, change: Change, replace: bool | str, dry_run: bool
) -> Deployed:
    """Read the object, change it, and store it unless it has changed again meanwhile."""
    for _ in range(_TRIES - 1):
        with suppress(Conflict):
            return _rewrite_once(cluster, name, change, replace, dry_run)
    return _rewrite_once(cluster, name, change, replace, dry_run)


def _rewrite_once(
    cluster: ApiServer, name: str, change: Change, replace: bool | str, dry_run: bool
) -> Deployed:
    found = applied.find(cluster, name)
    draft, warning = change(found)
    path, body = cluster.path_of(found), deepcopy(draft.manifest)
    metadata = body["metadata"]
    metadata["resourceVersion"] = found["metadata"]["resourceVersion"]
    metadata["annotations"] = replacing.tool_annotations(found) | (
        metadata.get("annotations") or {}
    )
    try:
        tried = cluster.replace(path, body, dry_run=True)
    except Rejected as error:
        error.message = sending.without_dump(error.message)
        if re.search("immutable|updates may not|updates to .* are forbidden", error.message):
            error.fix = f"To change that, delete the {draft.title} and create it anew."
        raise
    replaced = [replacing.replacement(found, tried)]
    if dry_run:
        if warning:
            draft.notices.append(warning)
        return sending.report([draft], replaced, ())
    if warning:
        replacing.check_consent(replaced, replace, warning)
    stored = cluster.replace(path, body)
    if describing.is_applied(found):
        _own_as_applied(cluster, path, stored)
    return sending.report([draft], replaced, [stored])


def _overtaken(what: str) -> str:
    return f"someone else has changed {what} since this edit began"


def _own_as_applied(cluster: ApiServer, path: str, stored: Manifest) -> None:
    """Have the server count the edited fields as applied, so that a later apply can drop them."""
    for _ in range(_TRIES):
        metadata = stored["metadata"]
        if (merged := _as_applied(metadata["managedFields"])) == metadata["managedFields"]:
            return
        changes = {"managedFields": merged, "resourceVersion": metadata["resourceVersion"]}
        with suppress(Conflict):
            cluster.patch(path, {"metadata": changes})
            return
        stored = cluster.call("GET", path)


def _as_applied(entries: list[Manifest]) -> list[Manifest]:
    """An object's managedFields, with all that gpulane wrote in one entry for its applies."""
    own = [e for e in entries if e["manager"] == FIELD_MANAGER and not e.get("subresource")]
    if not own:
        return entries
    merged: Manifest = deepcopy(own[0]) | {"operation": "Apply"}
    for entry in own[1:]:
        _merge(merged["fieldsV1"], entry["fieldsV1"])
    return [merged if each is own[0] else each for each in entries if each not in own[1:]]


def _merge(fields: Manifest, more: Manifest) -> None:
    for key, inner in more.items():
        if key in fields and bool(fields[key]) != bool(inner):
            fields[key]["."] = {}  # an empty set stands for the field itself
        _merge(fields.setdefault(key, {}), inner)


def _autoscaler(cluster: ApiServer, found: Manifest) -> str | None:
    """The name of the HorizontalPodAutoscaler that sets an object's replicas, if one does."""
    if "replicas" not in found.get("spec", ()):
        return None
    for each in cluster.visible("horizontalpodautoscalers"):
        scaled = each["spec"]["scaleTargetRef"]
        if (scaled["kind"], scaled["name"]) == (found["kind"], found["metadata"]["name"]):
            return str(each["metadata"]["name"])
    return None
