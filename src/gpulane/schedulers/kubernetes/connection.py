"""Talk to an API server in plain manifests, with its failures as gpulane's errors.

lightkube supplies stored credentials and the HTTP client. Its typed models stay unused: they are
slow to load, and drop the fields that they don't know. It is imported on use, as it is an extra.

The debug log names each request and sums up its reply. It shows no header and no whole object, so
no credential, Secret or variable's value can reach it.
"""

from __future__ import annotations

import base64
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from gpulane.errors import GpulaneError, Refused, Unreachable, require_extra
from gpulane.schedulers.kubernetes import kubeconfig
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.transport.log import for_log

if TYPE_CHECKING:
    import httpx2

    from gpulane.schedulers.kubernetes.login import Credential

Manifest = dict[str, Any]
FIELD_MANAGER = "gpulane"  # the name under which the server notes the fields that gpulane wrote

_GROUPS = {
    "jobs": "apis/batch/v1",
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v1",
}
# The resources of groups whose version differs between clusters.
_OPTIONAL_GROUPS = {
    **dict.fromkeys(("resourceclaims", "resourceclaimtemplates"), "resource.k8s.io"),
    **dict.fromkeys(("workloads", "localqueues"), "kueue.x-k8s.io"),
}
_LOG = logging.getLogger(__name__)
_PAGE = 500
_LOGGED_ITEMS = 20
_HOLDS_USERS_DATA = re.compile("/(secrets|configmaps)(/|$)")  # a refusal may quote it
_TIMEOUT_S = 30
_CONNECT_TIMEOUT_S = 10


class Rejected(Refused):
    """The API server's own refusal, with its HTTP status."""

    def __init__(self, code: int, message: str, fix: str | None = None) -> None:
        super().__init__(message, fix=fix)
        self.code = code


class Conflict(Rejected):
    """The object exists already, or is no longer as it was seen."""


class Address(msgspec.Struct, frozen=True, kw_only=True):
    """The way to one namespace of one cluster. None stands for what kubectl would take."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    server: str | None = None  # the URL that the context must lead to

    @classmethod
    def of(cls, settings: KubernetesSettings, namespace: str | None = None) -> Address:
        """A target's address, or with `namespace` that of another namespace of its cluster."""
        return cls(
            kubeconfig=settings.kubeconfig,
            context=settings.context,
            namespace=namespace or settings.namespace,
        )


class ApiServer:
    """A connection to an API server, for one namespace. Threads may share it."""

    def __init__(self, address: Address) -> None:
        require_extra("lightkube", "kubernetes")
        paths = kubeconfig.search_path(address.kubeconfig)
        self._config, self._plugin = kubeconfig.load(paths, address.context)
        self._clients: dict[str | None, httpx2.Client] = {}  # by a plug-in's certificate
        self._by_namespace: dict[str, ApiServer] = {}
        self.server: str = self._config.cluster.server
        self.namespace: str = address.namespace or self._config.namespace
        if address.server not in (None, self.server):
            raise Unreachable(
                f"the context '{self._config.context_name}' no longer leads to {address.server}",
                where=paths,
            )
        # In full, so that it leads here again whatever context is current by then.
        self.address = Address(
            kubeconfig=paths,
            context=self._config.context_name,
            namespace=self.namespace,
            server=self.server,
        )

    def close(self) -> None:
        """End the open connections. A later request makes a new one."""
        while self._clients:
            self._clients.popitem()[1].close()

    def in_namespace(self, namespace: str) -> ApiServer:
        """The same connection, for another namespace."""
        if namespace == self.namespace:
            return self
        if namespace not in self._by_namespace:
            other = copy(self)
            other.namespace, other._by_namespace = namespace, {}
            other.address = msgspec.structs.replace(self.address, namespace=namespace)
            self._by_namespace[namespace] = other
        return self._by_namespace[namespace]

    @cached_property
    def groups(self) -> dict[str, str]:
        """The API groups that the server has, each with its preferred version as in batch/v1."""
        with suppress(Rejected):
            listed = self.call("GET", "/apis").get("groups") or ()
            return {each["name"]: each["preferredVersion"]["groupVersion"] for each in listed}
        return {}

    def path(self, resource: str, name: str = "", part: str = "") -> str:
        """Where this namespace keeps a common resource such as "pods", or one of them."""
        api = _GROUPS.get(resource, "api/v1")
        if group := _OPTIONAL_GROUPS.get(resource):
            api = f"apis/{self.groups.get(group, f'{group}/v1')}"
        base = f"/{api}/namespaces/{path_segment(self.namespace)}"
        return "/".join(filter(None, [base, resource, name and path_segment(name), part]))

    def path_of(self, manifest: Manifest) -> str:
        """Where an object of any kind belongs, by the server's own list of kinds."""
        version, kind, metadata = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
        group = "/".join(map(path_segment, version.split("/")))
        base = f"/apis/{group}" if "/" in version else f"/api/{group}"
        for resource in (self.find(base) or {}).get("resources", ()):
            if resource["kind"] == kind and "/" not in resource["name"]:
                if resource["namespaced"]:
                    base += (
                        f"/namespaces/{path_segment(metadata.get('namespace') or self.namespace)}"
                    )
                return f"{base}/{resource['name']}/{path_segment(metadata['name'])}"
        raise Rejected(404, f"the cluster has no kind {kind} in {version}")

    def find(self, path: str) -> Manifest | None:
        """The object at this path, or None if there is none."""
        try:
            return self.call("GET", path)
        except Rejected as error:
            if error.code == 404:
                return None
            raise

    def items(self, path: str, **query: str) -> list[Manifest]:
        """All objects of the list at this path."""
        return self.listing(path, **query)[0]

    def visible(self, resource: str, **query: str) -> list[Manifest]:
        """This namespace's objects of one kind, or none for a user who may not list them."""
        with suppress(Rejected):
            return self.items(self.path(resource), **query)
        return []

    def listing(self, path: str, **query: str) -> tuple[list[Manifest], str]:
        """All objects of a list, and the version from which to watch them."""
        items: list[Manifest] = []
        while True:
            page = self.call("GET", path, limit=str(_PAGE), **query)
            items += page["items"] or ()
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def create(self, path: str, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        return self.call("POST", path, manifest, **_writing(dry_run))

    def objection(self, resource: str, manifest: Manifest) -> Rejected | None:
        """Why the server would refuse to create this object, if it would. Nothing is created."""
        try:
            self.create(self.path(resource), manifest, dry_run=True)
        except Rejected as error:
            return error
        return None

    def apply(self, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        """Create the object or bring it up to date, as `kubectl apply --server-side` does."""
        path, media = self.path_of(manifest), "application/apply-patch+yaml"
        return self.call("PATCH", path, manifest, media, force="true", **_writing(dry_run))

    def replace(self, path: str, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        """Store this in place of the object. Raises Conflict if its resourceVersion has passed."""
        return self.call("PUT", path, manifest, **_writing(dry_run))

    def patch(self, path: str, changes: Manifest) -> Manifest:
        """Merge these changes into an object. A value of None removes its key."""
        return self.call("PATCH", path, changes, "application/merge-patch+json")

    def delete(self, path: str, **query: str) -> None:
        """Delete an object, if it exists, with all that it owns, such as a Job's Pods."""
        try:
            self.call("DELETE", path, propagationPolicy="Background", **query)
        except Rejected as error:
            if error.code != 404:
                raise

    def delete_as_seen(self, path: str, seen: Manifest, by: str = "uid", **options: object) -> None:
        """Delete it only if this field of its metadata is unchanged, or raise Conflict."""
        options |= {"propagationPolicy": "Background", "preconditions": {by: seen["metadata"][by]}}
        try:
            self.call("DELETE", path, options)
        except Rejected as error:
            if error.code != 404:
                raise

    def call(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        media: str = "application/json",
        /,
        accept: str = "application/json",
        **query: str,
    ) -> Manifest:
        """Send one request, and give the object that the server answers with."""
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": media, "Accept": accept}
        with self.stream(method, path, params=query, content=content, headers=headers) as response:
            try:
                reply = msgspec.json.decode(response.read(), type=Manifest)
            except msgspec.DecodeError:
                raise Unreachable(f"{self.server} doesn't answer as Kubernetes does") from None
        if _LOG.isEnabledFor(logging.DEBUG):
            _LOG.debug("%s %s gave:\n%s", method, path, for_log(_summary(reply)))
        return reply

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx2.Response]:
        """Send one request, and give its successful response with the body still unread."""
        import httpx2
        from lightkube import ConfigError

        title = _title(method, path, request.get("params", {}))
        try:
            with self._response(method, path, request) as response:
                _LOG.debug("%s: %d %s", title, response.status_code, response.reason_phrase)
                if response.status_code >= 300:
                    failure = self._failure(response)
                    if not _HOLDS_USERS_DATA.search(path):
                        _LOG.debug("%s %s gave:\n%s", method, path, for_log(failure.message))
                    raise failure
                yield response
        except httpx2.HTTPError as error:
            _LOG.debug("%s: %s", title, type(error).__name__)  # its words may quote a header
            raise self.silence(error) from error
        except ConfigError as error:
            raise Unreachable(f"the kubeconfig's credentials can't be used: {error}") from error

    def silence(self, cause: object) -> Unreachable:
        """The error for a server that doesn't answer."""
        detail = str(cause) or type(cause).__name__
        return Unreachable(f"Kubernetes at {self.server} doesn't answer: {detail}")

    @contextmanager
    def _response(
        self, method: str, path: str, request: dict[str, Any]
    ) -> Iterator[httpx2.Response]:
        """Send one request. If a plug-in's credential is refused, it goes again with a new one."""
        credential = None
        for is_last in (not self._plugin, True):
            credential = self._plugin.credential(credential) if self._plugin else None
            if credential and credential.token:
                bearer = {"Authorization": f"Bearer {credential.token}"}
                request = request | {"headers": request.get("headers", {}) | bearer}
            with self._http(credential).stream(method, path, **request) as response:
                if is_last or response.status_code != 401:
                    yield response
                    return

    def _http(self, credential: Credential | None) -> httpx2.Client:
        """The client that shows the kubeconfig's certificate, or else this credential's."""
        import httpx2
        from lightkube.config import client_adapter, models

        certificate = credential.client_certificate_data if credential else None
        if client := self._clients.get(certificate):
            return client
        user = msgspec.structs.replace(self._config.user or models.User(), exec=None)
        if credential and certificate:
            pems = certificate, credential.client_key_data or ""
            encoded = [base64.b64encode(pem.encode()).decode() for pem in pems]
            user = models.User(client_cert_data=encoded[0], client_key_data=encoded[1])
        timeout = httpx2.Timeout(_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
        try:
            client = client_adapter.Client(
                self._config._replace(user=user), client_adapter.ConnectionParams(timeout=timeout)
            )
        except (OSError, ValueError) as error:
            source = "login plug-in" if certificate else "kubeconfig"
            raise Unreachable(f"the {source}'s certificates can't be used: {error}") from error
        return self._clients.setdefault(certificate, client)

    def _failure(self, response: httpx2.Response) -> GpulaneError:
        """The error for a response that is no success."""
        code = response.status_code
        try:
            message = str(msgspec.json.decode(response.read())["message"])
        except (msgspec.DecodeError, KeyError, TypeError):
            message = f"HTTP {code} {response.reason_phrase}"
        if code == 401:
            return Unreachable(
                f"Kubernetes at {self.server} doesn't accept your credentials",
                fix="Log in again, so that 'kubectl get pods' works.",
            )
        # The server gives a field of the wrong type in an applied object as its own failure.
        is_malformed = re.search("failed to (create typed patch|convert new) object", message)
        if (code >= 500 or code in (408, 429) or code < 400) and not is_malformed:
            return self.silence(message)
        if rights := re.search(r'User "(.*?)" cannot (\w+) resource "(.*?)"', message):
            user, verb, resource = rights.groups()
            inside = re.search(r'in the namespace "(.*?)"', message)
            where = f"in the namespace {inside[1]}" if inside else "across the cluster"
            return Rejected(
                code,
                f"Kubernetes doesn't let {user} {verb} {resource} {where}",
                "Use a namespace of your own, or ask the cluster's admin for that right.",
            )
        return (Conflict if code == 409 else Rejected)(code, f"Kubernetes refused: {message}")


def _title(method: str, path: str, query: Mapping[str, object]) -> str:
    """A request as the log names it. An exec's command has a line of its own."""
    terms = "&".join(f"{key}={value}" for key, value in query.items() if key != "command")
    return f"{method} {path}?{terms}" if terms else f"{method} {path}"


def _summary(reply: Manifest) -> str:
    """A reply as the log shows it: the name and the state of each object, and nothing else."""
    if "items" in reply:
        items = reply["items"] or []
        return "\n".join([f"a list of {len(items):,}", *map(_summary, items[:_LOGGED_ITEMS])])
    words = [reply.get("kind"), (reply.get("metadata") or {}).get("name"), reply.get("reason")]
    if isinstance(status := reply.get("status"), dict):
        words.append(status.get("phase"))
        for each in status.get("conditions") or ():
            words.append(f"{each.get('type')}={each.get('status')}")
    return " ".join(map(str, filter(None, words)))


def path_segment(name: str) -> str:
    """A name as one step of a path, whatever it holds."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E") or "%20"


def _writing(dry_run: bool) -> dict[str, str]:
    """The query of a request that creates or changes an object."""
    query = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}
    return query | {"dryRun": "All"} if dry_run else query
