"""Send an agent's request to its model's API."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import aiohttp
from fastapi import Request

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.serve.errors import error_reply

_OF_ONE_HOP = {
    *("host", "connection", "keep-alive", "te", "trailer", "upgrade", "transfer-encoding", "expect"),
    *("content-length", "content-encoding", "accept-encoding", "proxy-authorization", "proxy-authenticate"),
}
_NOT_SENT = _OF_ONE_HOP | {"cookie", "idempotency-key", "x-verifier-token"}
_NOT_RETURNED = _OF_ONE_HOP | {"set-cookie", "date", "server"}
_SILENCE_SECONDS = 900
_MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Answer:
    """The upstream's reply, as it came."""

    status: int
    headers: dict[str, str]
    data: bytes


class Upstream:
    """The one host that the proxy talks to. It follows no redirect, so a key goes nowhere else."""

    def __init__(self, config: ServeConfig) -> None:
        assert config.upstream is not None
        self._root, variable = config.upstream.rstrip("/").removesuffix("/v1"), config.upstream_key_variable
        self._key = os.environ.get(variable, "").strip() if variable else None
        if self._key == "":
            raise ValueError(f"The environment variable {variable}, which should hold the upstream's key, is not set")

    async def send(self, request: Request, body: bytes, began: Callable[[], object] = lambda: None) -> Answer:
        """A failure to get a reply becomes a 502. `began` is called when a good reply starts to arrive."""
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
        if self._key:
            headers = {name: value for name, value in headers.items() if name not in ("authorization", "x-api-key")}
            anthropic = "anthropic-version" in headers
            headers |= {"x-api-key": self._key} if anthropic else {"authorization": f"Bearer {self._key}"}
        url = f"{self._root}{request.scope['path']}?{request.url.query}".removesuffix("?")
        try:
            async with self._session.request(
                request.method, url, data=body or None, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status == 200:
                    began()
                data = bytearray()
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > _MOST_BYTES:
                        raise aiohttp.ClientPayloadError
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's own text may hold the URL's query, and so a key.
            failure = error_reply(502, f"The upstream gave no whole reply: {type(error).__name__}")
            return Answer(502, {"content-type": "application/json"}, bytes(failure.body))
        returned = {name.lower(): value for name, value in reply.headers.items() if _is_returned(name.lower())}
        if self._key and reply.status != 200:
            data = data.replace(self._key.encode(), b"[key]")
        return Answer(reply.status, returned, bytes(data))

    async def close(self) -> None:
        """Close the connections."""
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )


def _is_returned(header: str) -> bool:
    """The upstream's leave for web pages to read it must not become ours."""
    return header not in _NOT_RETURNED and not header.startswith("access-control-")
