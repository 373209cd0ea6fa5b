"""What every request must pass before a route sees it: its host, its origin, its key and its size."""

import ipaddress
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refimpl.app.server.refusals import Refusal
from refimpl.support.memory import format_bytes

OPEN_PATHS = {"/", "/health"}  # they neither show nor take any text


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    api_key: str | None
    hosts: Collection[str]  # names by which it may be reached, besides localhost
    origins: Collection[str]  # web pages that may call it, besides its own
    most_bytes: int
    loopback: bool  # whether it listens only there


class Guard:
    """ASGI middleware. A web page can make a browser call this machine, by our address or by a name of its own that it
    points here (*DNS rebinding*). The first shows in the header Origin, and the second in Host.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._too_large = f"the body is over {format_bytes(access.most_bytes)}; the server's --max-body sets that"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope, Headers(scope=scope))):
            await refusal.response(scope["path"])(scope, receive, send)
            return
        received = 0

        async def counting() -> Message:
            """For a body that did not announce its length."""
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            if received > self._access.most_bytes:
                raise HTTPException(413, self._too_large)
            return message

        await self._app(scope, counting, send)

    def _refusal(self, scope: Scope, headers: Headers) -> Refusal | None:
        host, origin, access = headers.get("host", ""), headers.get("origin"), self._access
        if not self._is_ours(host):
            return Refusal(403, "this server does not go by that Host; name it with --allow-host")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *access.origins):
            return Refusal(403, "web pages of that Origin may not call this server; name it with --allow-origin")
        if access.api_key and scope["path"] not in OPEN_PATHS:
            keys = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
            if not any(secrets.compare_digest(key.encode("latin-1"), access.api_key.encode()) for key in keys):
                return Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        return Refusal(413, self._too_large) if int(headers.get("content-length", 0)) > access.most_bytes else None

    def _is_ours(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", *map(str.lower, self._access.hosts)):
                return True
            return ipaddress.ip_address(name).is_loopback or not self._access.loopback  # no page can rebind a number
        return False
