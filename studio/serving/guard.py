"""Who may call: programs on this computer, or any that have the key, and never a web page.

A page can reach 127.0.0.1 from its visitor's browser. The browser then names the page in Origin or Sec-Fetch-Site.
If the page's own host name has been pointed at 127.0.0.1 (DNS rebinding), that name is in Host. And without asking
first, a browser sends no body that is marked as JSON.
"""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from studio.config.serve import KEY_VARIABLE
from studio.serving.errors import ApiError

_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::\d*)?")


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._digest = _digest(key) if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> ApiError | None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            message = "Requests from web pages are refused. Call from the page's back end, without `Origin`."
            return ApiError(message, status=403, code="origin_refused")
        if self._digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.strip()), self._digest) or scheme.lower() != "bearer":
                message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                return ApiError(message, status=401, code="invalid_api_key")
        elif not _is_loopback(headers.get("host", "")):
            message = f"Without a key ({KEY_VARIABLE}), the server must be called as 127.0.0.1 or localhost."
            return ApiError(message, status=403, code="host_refused")
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            return ApiError("Send the body with `Content-Type: application/json`.", status=415)
        return None


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not even tell the key's length."""
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(host: str) -> bool:
    parts = _HOST.fullmatch(host)
    name = (parts["bracketed"] or parts["plain"]) if parts else ""
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
