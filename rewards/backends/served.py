"""The back end for a model that `verifier-rl serve` has loaded."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from http.client import HTTPException
from itertools import batched
from typing import Any

import numpy as np

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.backends.remote.backend import find_key
from verifier_rl.rewards.backends.wire import WireBatch
from verifier_rl.rewards.errors import FatalVerifierError, UnknownTaskError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query

_QUERIES_A_REQUEST = 512
_ERRORS = {kind.__name__: kind for kind in (VerifierError, FatalVerifierError, UnknownTaskError)}


class ServedBackend:
    """Sends queries to the server at `url`. How they are asked, such as the rubric, is this side's choice."""

    def __init__(self, url: str, config: VerifierConfig, key: str | None, usage: Usage) -> None:
        if any(mark in url for mark in "@?#"):
            raise ValueError("A URL must look like http://host:port, with no key, user or query in it")
        self.usage, self._url, self._config = usage, url.rstrip("/"), config
        self._key = find_key(key, config.key_variable, [ServeConfig.token_variable])

    @cached_property
    def identity(self) -> dict[str, Any]:
        """That of the server's own back end."""
        return dict(self._post("fits", {"parts": [], "queries": [], "reserve": 0})["identity"])

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Each query's letter probabilities."""
        return [x if isinstance(x, VerifierError) else np.array(x) for x in self._ask("read", queries)]

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """A sampled analysis for each query."""
        return self._ask(
            "write", queries, sampling.seeds, max_tokens=sampling.max_tokens, temperature=sampling.temperature
        )

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query fits the model's context. If the server is down, the read that follows says so."""
        return [bool(fits) for fits in self._ask("fits", queries, reserve=reserve)]

    def _ask(self, call: str, queries: Sequence[Query], seeds: Sequence[int] = (), **settings: object) -> list[Any]:
        results: list[Any] = []
        for batch in batched(queries, _QUERIES_A_REQUEST, strict=False):
            own_seeds = list(seeds[len(results) : len(results) + len(batch)])
            try:
                identity, reply = (
                    self.identity,
                    self._post(call, asdict(WireBatch.of(batch)) | settings | {"seeds": own_seeds}),
                )
                if reply["identity"] != identity:
                    raise FatalVerifierError(f"{self._url} now serves {reply['identity']}, not {identity}")
            except VerifierError as error:
                return results + [error] * (len(queries) - len(results))
            self.usage.requests += 1
            results += [
                _ERRORS.get(x["type"], VerifierError)(x["error"]) if isinstance(x, dict) else x
                for x in reply["results"]
            ]
        return results

    def _post(self, call: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(f"{self._url}/backend/{call}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        cause = ""
        for tried in range(self._config.retries + 1):
            time.sleep(tried and min(8, 0.25 * 2**tried))
            try:
                with urllib.request.urlopen(request, timeout=self._config.timeout) as reply:
                    return json.load(reply)
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"{error.code} {error.read(400).decode(errors='replace')}"
                if error.code == 422:
                    raise ValueError(f"{self._url}: {cause}") from None
                if error.code < 500 and error.code != 429:
                    raise FatalVerifierError(f"Check the URL and the token. {self._url}: {cause}") from None
            except TimeoutError:  # Asking again would only lengthen its queue.
                raise VerifierError(
                    f"{self._url} has not answered in {self._config.timeout:g} s: raise `timeout`"
                ) from None
            except (OSError, HTTPException, json.JSONDecodeError) as error:
                cause = str(error)
        raise VerifierError(f"{self._url}: {cause}")
