"""Who may ask, and what the browser may do with the answers.

Other users of the machine can reach loopback, and so can any site that the browser has open. A request
therefore needs the token. Browsers send a cookie to every port of a host, so the cookie only opens the page's
own files. The page keeps the token itself, and puts it in a header, which no other site can send.
"""

import hmac
import re
import secrets

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, since a tunnel may end at another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:(?P<port>[0-9]+))?")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "private, no-cache",
}


class Access:
    """A middleware that refuses strangers, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token
        self._cookie = secrets.token_urlsafe()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app, headers = Request(scope), self._app, dict(_HEADERS)
        authority = request.headers.get("host", "")
        loopback, is_api = _LOOPBACK.fullmatch(authority), scope["path"].startswith("/api/")
        cookie = f"det-lite-{loopback and loopback['port']}"
        if not loopback:
            app = PlainTextResponse("Open this page as 127.0.0.1 or localhost.", 403)
        elif request.headers.get("origin", f"http://{authority}") != f"http://{authority}":
            app = PlainTextResponse("Other sites may not use this server.", 403)
        elif not is_api and _equal(request.query_params.get("token"), self._token):
            headers["set-cookie"] = f"{cookie}={self._cookie}; HttpOnly; SameSite=Lax; Path=/"
        elif not (
            _equal(request.headers.get("authorization"), f"Bearer {self._token}")
            or (not is_api and _equal(request.cookies.get(cookie), self._cookie))
        ):
            text = "Open the link that `det-lite ui` has printed. It has a token, which is new at each start."
            app = PlainTextResponse(text, 401, {"www-authenticate": "Bearer"})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] += [(name.encode(), value.encode()) for name, value in headers.items()]
            await send(message)

        await app(scope, receive, send_with_headers)


def _equal(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())
