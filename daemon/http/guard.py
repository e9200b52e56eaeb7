"""Who may use the server. This runs before any route, and before a body is read."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tokend.daemon.http.errors import Refusal, error_shape

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_OPEN_PATHS = ("/health", "/v1/health")


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns any other name can point it at this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """`public` says that the server listens beyond loopback, where it cannot know the names that it is reached by."""

    def __init__(self, app: ASGIApp, key: str | None, origins: Collection[str], public: bool) -> None:
        assert key or not public
        self._app, self._origins, self._public = app, origins, public
        self._key_digest = None if key is None else _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        if refusal := self._why_refused(scope["path"], headers):
            challenge = {"www-authenticate": "Bearer"} if refusal.status == 401 else None
            app = JSONResponse(error_shape(scope["path"], headers)(refusal), refusal.status, challenge)
        await app(scope, receive, send)

    def _why_refused(self, path: str, headers: Headers) -> Refusal | None:
        host = headers.get("host", "").lower()
        if not self._public and _loopback_port(host) is None:
            return Refusal("the Host header must be localhost or a loopback address", 403, "foreign_host")
        if not all(self._allows(origin, host) for origin in headers.getlist("origin")):
            return Refusal("web pages may not use this server; --allow-origin admits one", 403, "foreign_origin")
        if self._key_digest is not None and path not in _OPEN_PATHS:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if not any(hmac.compare_digest(_digest(key.encode("latin-1")), self._key_digest) for key in offered):
                message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
                return Refusal(message, 401, "invalid_api_key")
        return None

    def _allows(self, origin: str, host: str) -> bool:
        """The server's own origin has no pages. Another port of this machine may have anybody's."""
        scheme, _, authority = origin.lower().partition("://")
        port = _loopback_port(authority)
        return origin in self._origins or (scheme == "http" and port is not None and port == _loopback_port(host))


def _loopback_port(authority: str) -> str | None:
    """None unless it names this machine."""
    parts = _AUTHORITY.fullmatch(authority)
    return (parts["port"] or "80") if parts and is_loopback(parts["ipv6"] or parts["name"]) else None


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken does not show even the key's length."""
    return hashlib.sha256(key).digest()
