"""Admit only the console's own user. Every request passes through here first."""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
from asyncio import CancelledError
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import parse_qsl

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpulane.web.rendering import TEMPLATES

BODY_BYTES = 2 << 20
_MOST_FIELDS = 100
_COOKIE = "gpulane"
# Any port, since the near end of a tunnel may have its own.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class AccessToken:
    """The secret that admits a browser, and the random path under which the pages lie.

    Browsers send a cookie to every port of a host, and other users may listen on those. So the
    cookie is limited to that path.
    """

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        self.root = f"/{secrets.token_hex(8)}"

    def admits(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self.token.encode())


class _Denied(Exception):
    """A request is refused, with a page that says what to do and hands back what was typed."""

    def __init__(
        self, status: int, heading: str, advice: str, typed: Sequence[tuple[str, str]] = ()
    ) -> None:
        template = TEMPLATES.get_template("refused.html")
        page = template.render(heading=heading, advice=advice, typed=typed)
        # Style sheets want the token too, so this page's own style is allowed by its hash.
        style = page.partition("<style>")[2].partition("</style>")[0]
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        self.policy = f"default-src 'none'; style-src 'sha256-{digest}'; frame-ancestors 'none'"
        self.response = HTMLResponse(page, status)


class Guard:
    """Refuses a request without the token, from another site, or too large, and adds headers.

    It hands on the path without its root, and the request's body as `scope["body"]`.
    """

    def __init__(self, app: ASGIApp, access: AccessToken) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, extra = Request(scope, receive), dict(_HEADERS)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(extra)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        try:
            _check_origin(request)
            body = await _limited_body(request)
            extra |= self._check_token(request, body)
        except _Denied as denied:
            extra["Content-Security-Policy"] = denied.policy
            await denied.response(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        else:
            path = scope["path"].removeprefix(self._access.root) or "/"
            with suppress(CancelledError):  # the console is stopping, which is no fault
                await self._app({**scope, "path": path, "body": body}, receive, send_with_headers)

    def _check_token(self, request: Request, body: bytes) -> dict[str, str]:
        """Refuse a request with no token. Gives the header that keeps one from the address."""
        access = self._access
        if access.admits(request.query_params.get("token", "")):
            cookie = f"{_COOKIE}={access.token}; Path={access.root}; HttpOnly; SameSite=Strict"
            return {"Set-Cookie": cookie}
        if access.admits(request.cookies.get(_COOKIE, "")):
            return {}
        fields = parse_qsl(b"&".join(body.split(b"&")[:_MOST_FIELDS]).decode(errors="replace"))
        raise _Denied(
            403,
            "Open the console's new address",
            "Each start of the console has its own address. Open the one that 'gpulane ui' "
            "printed last, with its token. Forms keep what you had typed into them.",
            [(name, text) for name, text in fields if name != "unsent"],
        )


def _check_origin(request: Request) -> None:
    """Refuse a name that isn't loopback's, and a change that another site's page asks for."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _LOOPBACK.fullmatch(host):
        raise _Denied(
            403, "The console answers only as 127.0.0.1 or localhost", "Use an SSH tunnel."
        )
    is_reading = origin is None and request.method in ("GET", "HEAD")
    if not is_reading and origin != f"http://{host}":
        raise _Denied(
            403, "This request did not come from the console's own pages", "Nothing was done."
        )


async def _limited_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise _too_large()
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise _too_large()
    return bytes(body)


def _too_large() -> _Denied:
    heading = f"This request is over the limit of {BODY_BYTES >> 20} MiB"
    return _Denied(413, heading, "Go back and shorten it, or give the file to 'gpulane submit'.")
