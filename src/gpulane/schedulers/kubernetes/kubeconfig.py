"""Find a cluster and its credentials as kubectl does."""

from __future__ import annotations

import base64
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from gpulane.errors import BadInput, Unreachable, did_you_mean

if TYPE_CHECKING:
    from lightkube import SingleConfig

    from gpulane.schedulers.kubernetes.login import Plugin

_DEFAULT = "~/.kube/config"
_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def search_path(kubeconfig: str | None = None) -> str:
    """The files to read, absolute and joined as in KUBECONFIG."""
    given = kubeconfig or os.environ.get("KUBECONFIG") or _DEFAULT
    paths = filter(None, given.split(os.pathsep))
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)


def is_configured() -> bool:
    """Whether this user has a kubeconfig, or runs in a Pod."""
    return any(map(os.path.isfile, search_path().split(os.pathsep))) or _is_in_a_pod()


def load(paths: str, context: str | None) -> tuple[SingleConfig, Plugin | None]:
    """The cluster and user of a context or of the current one, and the plug-in that logs in."""
    from lightkube import KubeConfig

    files = [path for path in paths.split(os.pathsep) if os.path.isfile(path)]
    if not files and paths == search_path(_DEFAULT) and _is_in_a_pod():
        return cast("SingleConfig", KubeConfig.from_service_account().get()), None
    if not files:
        raise Unreachable(
            f"there is no kubeconfig at {paths}",
            fix="Set KUBECONFIG, or run "
            "'gpulane targets add NAME --scheduler kubernetes --kubeconfig FILE'.",
        )
    try:
        merged = _merged(files)
        config = KubeConfig.from_dict(merged)
        if (name := context or config.current_context) not in config.contexts:
            problem = f"there is no context '{name}'" if name else "no context is current"
            raise BadInput(problem, where=paths, fix=did_you_mean(name or "", [*config.contexts]))
        return cast("SingleConfig", config.get(name)), _plugin(merged, name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"this kubeconfig is incomplete: {error}",
            where=paths,
            fix="Check it with 'kubectl config view'.",
        ) from error


def _plugin(merged: dict[str, Any], context: str) -> Plugin | None:
    """The context's `exec` plug-in, unless its user has a token of their own."""
    from gpulane.schedulers.kubernetes.login import Plugin

    named = {
        key: {e["name"]: e[key] for e in merged[section]} for section, key in _SECTIONS.items()
    }
    chosen = named["context"][context]
    user = named["user"].get(chosen.get("user"), {})
    if not user.get("exec") or user.get("token") or user.get("tokenFile"):
        return None
    cluster = dict(named["cluster"][chosen["cluster"]])
    if path := cluster.pop("certificate-authority", None):
        with suppress(OSError), open(path, "rb") as file:
            cluster["certificate-authority-data"] = base64.b64encode(file.read()).decode()
    for each in cluster.pop("extensions", None) or ():
        if each["name"] == "client.authentication.k8s.io/exec":
            cluster["config"] = each["extension"]
    return Plugin(user["exec"], cluster)


def _is_in_a_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(_SERVICE_ACCOUNT)


def _merged(files: list[str]) -> dict[str, Any]:
    """Merge kubeconfigs. The first to set a name wins, and a relative path starts at its file."""
    merged: dict[str, Any] = {section: [] for section in _SECTIONS}
    for path in reversed(files):
        content = _read(path)
        merged["current-context"] = content.get("current-context") or merged.get("current-context")
        for section, key in _SECTIONS.items():
            for entry in content.get(section) or ():
                settings = entry[key]
                for field in filter(settings.get, _FILE_FIELDS):
                    settings[field] = os.path.join(os.path.dirname(path), settings[field])
                if (plugin := settings.get("exec")) and "/" in plugin["command"]:
                    plugin["command"] = os.path.join(os.path.dirname(path), plugin["command"])
                merged[section].append(entry)
    return merged


def _read(path: str) -> Any:
    import yaml

    try:
        with open(path, "rb") as file:
            return yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
    except yaml.YAMLError as error:
        # The parser's own message would quote a line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise BadInput("this kubeconfig is not valid YAML", where=where) from None
