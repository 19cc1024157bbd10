"""Settings of the server."""

import re
from dataclasses import dataclass
from pathlib import Path

from verifier_rl.configs.checks import check_int, check_number


@dataclass(frozen=True)
class ServeConfig:
    """Where the server listens, and what its proxy does."""

    host: str = "127.0.0.1"
    """Any address but loopback needs a token."""
    port: int = 8000
    token_variable: str = "VERIFIER_RL_TOKEN"
    """The environment variable with the token that clients must send. If it is not set, none is needed."""
    upstream: str | None = None
    """The API that the proxy passes requests to. Unset: no proxy."""
    upstream_key_variable: str | None = None
    """The environment variable with the upstream's key. Unset: each client's own is passed on."""
    upstream_prices: tuple[float, float] = (0.0, 0.0)
    """Of a million tokens sent to the upstream, and of a million that it writes, for the page."""
    candidates: int = 4
    """Replies that the proxy draws for each request."""
    rank_seconds: float = 120.0
    """After this long without a ranking, the agent gets an unranked reply."""
    history: Path | None = None
    """A file to keep the page's turns in. Unset: they are only in memory."""
    max_requests: int = 256
    """In flight at once. Any more get 429."""
    max_megabytes: int = 64
    """Of a request's body."""

    def __post_init__(self) -> None:
        check_int("port", self.port, 0, 65_535)
        check_int("candidates", self.candidates, 1, 64)
        for name in ("max_requests", "max_megabytes"):
            check_int(name, getattr(self, name), 1)
        check_number("rank_seconds", self.rank_seconds, 1e-3)
        if self.upstream is not None and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", self.upstream):
            raise ValueError("upstream must look like https://host/v1, with no key, user or query in it")
        for variable in (self.token_variable, self.upstream_key_variable):
            if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
                raise ValueError("A variable is the upper-case name of an environment variable, not its value")
