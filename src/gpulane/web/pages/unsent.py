"""What the browser's script asks, to keep what is typed and to bring it back."""

from __future__ import annotations

import msgspec
from starlette.responses import JSONResponse, PlainTextResponse, Response

from gpulane.errors import BadInput
from gpulane.web.visit import Visit, route


def key(visit: Visit) -> Response:
    """Shows a page that its own console still has the port, before the page sends any text."""
    return PlainTextResponse(visit.unsent_forms.key)


def show(visit: Visit) -> Response:
    return JSONResponse(msgspec.to_builtins(visit.unsent_forms.of(visit.query.get("form", ""))))


def keep(visit: Visit) -> Response:
    if not visit.unsent:
        raise BadInput("there is nothing to keep")
    visit.unsent_forms.keep(visit.unsent)
    return Response(status_code=204)


ROUTES = [route("/key", key), route("/unsent", show), route("/unsent", keep, "POST")]
