"""Access control: a request needs a loopback Host, the same Origin or none, and the token from the printed URL."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, since an SSH tunnel may forward a different one. A DNS-rebinding site sends its own Host.
LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Answers 403 to unauthorized requests, and adds SECURITY_HEADERS to every response.

    The token is the first path segment, because a cookie would also be sent to other ports on this host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        reason = self._find_denial_reason(scope)
        await (PlainTextResponse(reason, 403) if reason else self._app)(scope, receive, send_with_headers)

    def _find_denial_reason(self, scope: Scope) -> str:
        """Return why the request is unauthorized, or an empty string."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not LOOPBACK_HOST_PATTERN.fullmatch(host):
            return "This page answers only as 127.0.0.1 or localhost."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Other sites may not use this page."
        token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "Open the whole address that `ds3l review` printed."
        return ""
