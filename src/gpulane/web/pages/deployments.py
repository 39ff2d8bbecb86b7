"""Workloads > Deployments: those of a namespace, and the other objects that gpulane applied."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from starlette.responses import Response

from gpulane.errors import BadInput, did_you_mean
from gpulane.web.questions import LatestAnswer, Question
from gpulane.web.visit import Visit, route

if TYPE_CHECKING:
    from gpulane import AppliedObject, Deployments

T = TypeVar("T")
_FRESH_S = 2
_OBJECTS_FRESH_S = 5
_SEARCH_FRESH_S = 60  # a search asks about every kind
_PATIENCE_S = 1
_SEARCH_PATIENCE_S = 120


class ChosenNamespace:
    """The cluster and namespace that the address names."""

    def __init__(self, visit: Visit) -> None:
        self._console = visit.console
        self.clusters = [t.name for t in visit.console.targets() if t.scheduler == "kubernetes"]
        self.on = visit.query.get("on") or next(iter(self.clusters), "")
        self.namespace = visit.query.get("namespace", "").strip() or None
        self.query = {"on": visit.query.get("on"), "namespace": self.namespace}
        if self.on and self.on not in self.clusters:
            fix = did_you_mean(self.on, self.clusters) if self.clusters else None
            raise BadInput(f"there is no Kubernetes target '{self.on}'", fix=fix)

    @property
    def used(self) -> frozenset[str]:
        """The namespaces that this console has written to. A limited user can list no others."""
        return self._console.used_namespaces.get(self.on, frozenset())

    def open(self) -> closing[Deployments]:
        """Connect afresh, for a change."""
        return closing(self._console.client.deployments(self.on or None, self.namespace))

    def ask(
        self,
        key: Hashable,
        work: Callable[[Deployments], T],
        fresh_s: float = _FRESH_S,
        line: str = "deployments",
    ) -> Question[T]:
        """Do the work in the background, in one of this cluster's lines."""

        def put() -> T:
            with self._console.deployments(self.on, self.namespace) as deployments:
                return work(deployments)

        whole_key = self._console.change_counts.get(self.on, 0), self.namespace, key
        return self._console.questions.ask((self.on, line), whole_key, put, fresh_s)

    def changed(self, namespaces: Iterable[str | None] = ()) -> None:
        """Drop every answer from before a change, which was made in these namespaces."""
        self._console.used_namespaces[self.on] = self.used.union(filter(None, namespaces))
        self._console.change_counts[self.on] = self._console.change_counts.get(self.on, 0) + 1


def current(question: Question[T], patience_s: float = _PATIENCE_S) -> LatestAnswer[T]:
    """A question's answer, without a value that may no longer hold."""
    answer = question.answer(patience_s)
    return answer if answer.is_current else LatestAnswer(error=answer.error, is_slow=answer.is_slow)


def path_of(each: AppliedObject) -> str:
    """The path of an object's page."""
    return f"/deployment/{each.name}" if each.kind == "Deployment" else f"/object/{each.reference}"


def show(visit: Visit) -> Response:
    place = ChosenNamespace(visit)
    if not place.on:
        return visit.render("deployments.html", place=place, answer=None)
    listing, objects = place.ask("list", lambda found: found.list()), _other_objects(place)
    names = place.ask("namespaces", lambda found: found.namespaces(), _SEARCH_FRESH_S)
    return visit.render(
        "deployments.html",
        place=place,
        answer=current(listing),
        objects=current(objects),
        namespaces=sorted(place.used.union(names.answer().value or ())),
        path_of=path_of,
    )


def ask_again(visit: Visit) -> Response:
    """Ask a failing cluster now, rather than at the next retry, and go back to the page."""
    place, page = ChosenNamespace(visit), visit.query.get("page", "")
    place.changed()
    is_known = page.startswith(("/deployment/", "/object/"))
    return visit.redirect(page if is_known else "/deployments", **place.query)


def _other_objects(place: ChosenNamespace) -> Question[list[AppliedObject]]:
    """What gpulane applied, apart from this namespace's Deployments."""
    used = place.used
    search = place.ask(
        "all", lambda found: found.objects(elsewhere=used), _SEARCH_FRESH_S, "search"
    )

    def refreshed(found: Deployments) -> list[AppliedObject]:
        known = search.answer(_SEARCH_PATIENCE_S)
        if known.error:
            raise known.error
        listed_above = "Deployment", found.namespace
        others = [each for each in known.value or () if (each.kind, each.namespace) != listed_above]
        return found.refresh(others)

    return place.ask("objects", refreshed, _OBJECTS_FRESH_S, "objects")


ROUTES = [route("/deployments", show), route("/deployments/again", ask_again, "POST")]
