"""Turn away requests from web pages, from strangers, of too great a size, and beyond the server's capacity."""

import base64
import hmac
import re
import time
from contextlib import suppress

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.serve.errors import error_reply
from verifier_rl.experiments.serve.monitoring import Metrics

_CREDENTIALS = (b"authorization", b"x-api-key", b"x-verifier-token")
_LOOPBACK = re.compile(r"(?:localhost|127(?:\.\d{1,3}){3}|\[::1\])(?::\d+)?", re.IGNORECASE)


class Guard:
    """ASGI middleware. The token is taken out of a request's headers, so that the proxy never passes it on."""

    def __init__(self, app: ASGIApp, config: ServeConfig, token: str | None, metrics: Metrics) -> None:
        self._app, self._config, self._token, self._metrics = app, config, token, metrics
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the request, or read its body and pass it on."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), 499

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        working = scope["method"] == "POST"
        self._in_flight += working
        try:
            if refusal := self._refusal(scope, working):
                await refusal(scope, receive, noting)
            else:
                await self._pass_on(scope, receive, noting)
        finally:
            self._in_flight -= working
            self._metrics.count(getattr(scope.get("route"), "path", "other"), status, time.perf_counter() - began)

    def _refusal(self, scope: Scope, working: bool) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page elsewhere can point its own name at this machine, but then its name is the Host.
        if self._token is None and not _LOOPBACK.fullmatch(host):
            return error_reply(403, "The Host header must name loopback, unless the server has a token")
        following_link = headers.get("sec-fetch-mode") == "navigate" and scope["path"] == "/"
        from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not following_link
        if from_elsewhere or (origin is not None and origin.partition("://")[2] != host):
            return error_reply(403, "A web page of another origin may not call this server")
        if self._token is not None and scope["path"] != "/health":
            others = [pair for pair in scope["headers"] if not self._is_token(*pair)]
            if len(others) == len(scope["headers"]):
                return error_reply(401, "Send the server's token as a bearer token", {"WWW-Authenticate": "Basic"})
            scope["headers"] = others
        if int(headers.get("content-length", 0)) > self._config.max_megabytes * 2**20:
            return self._too_large()
        if working and self._in_flight > self._config.max_requests:
            return error_reply(
                429, f"The server has {self._config.max_requests} requests in flight", {"Retry-After": "1"}
            )
        return None

    def _is_token(self, name: bytes, value: bytes) -> bool:
        """As a key, a bearer token, or the password that a browser asks for."""
        scheme, _, given = value.rpartition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return name in _CREDENTIALS and hmac.compare_digest(given, (self._token or "").encode())

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._config.max_megabytes * 2**20:
                return await self._too_large()(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _too_large(self) -> Response:
        return error_reply(413, f"A request may hold at most {self._config.max_megabytes} MB")
