"""Build the back end that a verifier's settings name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Backend, Memory, Sampling, Usage
from verifier_rl.rewards.backends.cache import CachedBackend
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query

_GEMINI = "gemini:"


def open_backend(config: VerifierConfig, api_key: str | None = None) -> Backend:
    """`api_key` goes only to the model, never to the analyst."""
    return with_analyst_and_cache(_open_model(config, api_key, Usage()), config)


def with_analyst_and_cache(backend: Backend, config: VerifierConfig) -> Backend:
    if config.analyst is not None:
        analyst = replace(config, model=config.analyst, base_url=config.analyst_url, api="auto", extra_body=None)
        analyst = replace(analyst, key_variable=config.analyst_key_variable)
        backend = TwoStageBackend(backend, _open_model(analyst, None, backend.usage))
    return backend if config.cache is None else CachedBackend(backend, Path(config.cache), config.min_mass)


def _open_model(config: VerifierConfig, api_key: str | None, usage: Usage) -> Backend:
    if config.model is None:
        raise VerifierError("This verifier was built on a live model, so another process cannot load it")
    if config.model.startswith(_GEMINI):
        with needs_extra("gemini"):
            from verifier_rl.rewards.backends.remote.gemini import GeminiBackend
        return GeminiBackend(config.model.removeprefix(_GEMINI), config, api_key, usage)
    if config.base_url is not None:
        with needs_extra("openai"):
            from verifier_rl.rewards.backends.remote.openai_api import OpenAIBackend
        return OpenAIBackend(config.model, config, api_key, usage)
    with needs_extra("local"):
        from verifier_rl.rewards.backends.fitted.backend import MANIFEST, FittedBackend
        from verifier_rl.rewards.backends.local.backend import LocalBackend
        from verifier_rl.rewards.backends.local.kernels import fuse
        from verifier_rl.rewards.backends.local.loading import load_model

    if Path(config.model, MANIFEST).is_file():
        return FittedBackend.load(Path(config.model), config)
    model, processor = load_model(config.model, config.device, config.dtype)
    if config.compile:
        fuse(model.get_decoder())
    return LocalBackend(model, processor, batch_tokens=config.batch_tokens, usage=usage)


class TwoStageBackend:
    """One model writes the analysis, and another reads it and supplies the distribution."""

    def __init__(self, reader: Backend, analyst: Backend) -> None:
        self._reader, self._analyst, self.usage = reader, analyst, reader.usage

    @property
    def identity(self) -> dict[str, Any]:
        return self._reader.identity | {"analyst": self._analyst.identity}

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        return self._reader.read(queries, memory)

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        return self._analyst.write(queries, sampling)  # The memory holds the reader's prefix.

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        both = zip(self._reader.fits(queries, reserve), self._analyst.fits(queries, reserve), strict=True)
        return [all(pair) for pair in both]
