"""Build the back end that a verifier's settings name."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from verifier_rl.configs.verifier import GOOGLE, VerifierConfig
from verifier_rl.rewards.backends.base import Backend, Memory, Sampling, Usage, close_backend
from verifier_rl.rewards.backends.cache import CachedBackend
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query

_MODEL_ONLY = ("base_url", "api", "key_variable")
_MODEL_AND_ANALYST = (
    "extra_body",
    "device",
    "dtype",
    "compile",
    "batch_tokens",
    "concurrency",
    "timeout",
    "retries",
    "max_cost",
)
_ANALYST_ONLY = ("analyst_url", "analyst_key_variable")
LOADING_SETTINGS = frozenset({*_MODEL_ONLY, *_MODEL_AND_ANALYST, *_ANALYST_ONLY, "analyst", "cache", "prices"})
"""The settings that a back end is built with. The others only say how it is asked."""


def open_backend(config: VerifierConfig, api_key: str | None = None) -> Backend:
    """Loads or connects to the model, with its analyst and cache. `api_key` never goes to the analyst."""
    return with_analyst_and_cache(_open_model(config, api_key, Usage()), config)


def with_analyst_and_cache(backend: Backend, config: VerifierConfig) -> Backend:
    """Gives a back end the analyst and the cache that the settings name, never two of either.

    One that it already has is kept, unless the settings name another.
    """
    inner = backend.inner if isinstance(backend, CachedBackend) else backend
    inner = _with_analyst(inner, config)
    if config.cache is not None:
        return _with_cache(backend, inner, Path(config.cache), config.min_mass)
    if isinstance(backend, CachedBackend):
        return _with_cache(backend, inner, backend.path, backend.min_mass)
    return inner


def without_analyst(backend: Backend) -> Backend:
    """The same model and cache, with no second model to write the analysis."""
    if isinstance(backend, CachedBackend):
        return _with_cache(backend, without_analyst(backend.inner), backend.path, backend.min_mass)
    return backend.reader if isinstance(backend, TwoStageBackend) else backend


def unused_when_loaded(config: VerifierConfig) -> list[str]:
    """The settings that differ from their defaults, and can have no effect on a model that is already loaded."""
    return _changed(config, _MODEL_ONLY if config.analyst is not None else _MODEL_ONLY + _MODEL_AND_ANALYST)


def _changed(config: VerifierConfig, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(config, name) != getattr(VerifierConfig, name)]


def _with_analyst(backend: Backend, config: VerifierConfig) -> Backend:
    if config.analyst is None:
        if unused := _changed(config, _ANALYST_ONLY):
            raise ValueError(f"{unused[0]} needs analyst, the name of the model that writes the analysis")
        return backend
    source = (config.analyst, config.analyst_url, config.analyst_key_variable)
    if isinstance(backend, TwoStageBackend) and backend.analyst_source == source:
        return backend
    settings = replace(
        config,
        model=config.analyst,
        base_url=config.analyst_url,
        key_variable=config.analyst_key_variable,
        api="auto",
        extra_body=config.extra_body if config.analyst_url else None,
        analyst=None,
        analyst_url=None,
    )
    return TwoStageBackend(without_analyst(backend), _open_model(settings, None, backend.usage), source)


def _with_cache(present: Backend, inner: Backend, path: Path, min_mass: float) -> Backend:
    """`inner` behind this cache: `present`, if it is that already."""
    wanted = (inner, path, min_mass)
    if isinstance(present, CachedBackend) and (present.inner, present.path, present.min_mass) == wanted:
        return present
    return CachedBackend(inner, path, min_mass)


def _open_model(config: VerifierConfig, api_key: str | None, usage: Usage) -> Backend:
    if config.model is None:
        raise VerifierError("This verifier was built on a live model, so another process cannot load it")
    on_openai_api = config.base_url is not None and not config.model.startswith(GOOGLE)
    if not on_openai_api and (unused := _changed(config, ["api"] if config.analyst_url else ["api", "extra_body"])):
        warnings.warn(
            f"{config.model} is not on an OpenAI-compatible base_url, so it ignores {' and '.join(unused)}",
            stacklevel=1,
        )
    if config.model.startswith(("http://", "https://")):
        from verifier_rl.rewards.backends.served import ServedBackend

        return ServedBackend(config.model, config, api_key, usage)
    if config.model.startswith(GOOGLE):
        with needs_extra("gemini"):
            from verifier_rl.rewards.backends.remote.gemini import GeminiBackend
        return GeminiBackend(config.model, config, api_key, usage)
    if config.base_url is not None:
        with needs_extra("openai"):
            from verifier_rl.rewards.backends.remote.openai_api import OpenAIBackend
        return OpenAIBackend(config.model, config, api_key, usage)
    with needs_extra("local"):
        from verifier_rl.rewards.backends.fitted.backend import FittedBackend
        from verifier_rl.rewards.backends.fitted.folder import MANIFEST
        from verifier_rl.rewards.backends.local.backend import LocalBackend
        from verifier_rl.rewards.backends.local.loading import load_model

    if Path(config.model, MANIFEST).is_file():
        return FittedBackend.load(Path(config.model), config)
    model, processor = load_model(config.model, config.device, config.dtype)
    backend = LocalBackend(model, processor, batch_tokens=config.batch_tokens, usage=usage)
    if config.compile:
        backend.engine.compile()
    return backend


class TwoStageBackend:
    """One model writes the analysis, and another reads it and supplies the distribution.

    `analyst_source` is the name, URL and key variable that the analyst was opened with.
    """

    def __init__(self, reader: Backend, analyst: Backend, analyst_source: tuple[str | None, ...]) -> None:
        self.reader, self.analyst, self.usage = reader, analyst, reader.usage
        self.analyst_source = analyst_source

    @property
    def identity(self) -> dict[str, Any]:
        """The reader's identity, with the analyst's inside it."""
        return self.reader.identity | {"analyst": self.analyst.identity}

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """The reader's letter probabilities for each query."""
        return self.reader.read(queries, memory)

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """The analyst's analysis for each query."""
        return self.analyst.write(queries, sampling)  # The memory holds the reader's prefix.

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query fits the contexts of both models."""
        both = zip(self.reader.fits(queries, reserve), self.analyst.fits(queries, reserve), strict=True)
        return [all(pair) for pair in both]

    def close(self) -> None:
        """Closes both models."""
        close_backend(self.reader)
        close_backend(self.analyst)
