"""Gemini, on Google's Gemini API or on Vertex AI."""

from typing import Any

from google import genai
from google.genai import types

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Sampling, Usage
from verifier_rl.rewards.backends.costs import sdk_retries
from verifier_rl.rewards.backends.remote.backend import NoLogprobs, RemoteBackend, find_key
from verifier_rl.rewards.backends.remote.replies import after_tags
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import GRADE_NOW, Query

_SERVICES = {
    "gemini": ("https://generativelanguage.googleapis.com", ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    "vertex": ("https://aiplatform.googleapis.com", ("VERTEX_API_KEY",)),
}
"""Each one's host, and the variables that may hold its key."""
_DROPPED = ("RemoteProtocolError", "ReadError", "WriteError")
"""The SDK does not retry a dropped connection, so it is treated as a truncated reply."""


class GeminiBackend(RemoteBackend):
    """A model named `gemini:NAME` or `vertex:NAME`.

    Gemini cannot continue from a tag, so it writes the tags, and the top 20 tokens after each are read.
    """

    def __init__(self, name: str, config: VerifierConfig, key: str | None, usage: Usage) -> None:
        self._service, _, model = name.partition(":")
        self._host, variables = _SERVICES[self._service]
        key = find_key(key, config.key_variable, () if config.base_url else variables)
        if key is None and config.base_url is None:
            raise FatalVerifierError(f"{model} needs a key: set {variables[0]}")
        super().__init__(model, config, key, usage)

    def _open_client(self) -> None:
        config = self.config
        options = types.HttpOptions(
            base_url=config.base_url or self._host,
            timeout=round(1000 * config.timeout),
            retry_options=types.HttpRetryOptions(
                attempts=sdk_retries(config) + 1, initial_delay=0.5, max_delay=8, jitter=0.2
            ),
        )
        # With no key of ours, the SDK would take Google's from the environment.
        self._client = genai.Client(
            api_key=self._key or "none", vertexai=self._service == "vertex", http_options=options
        )

    def _close_client(self) -> None:
        self._client.close()

    def _read(self, query: Query) -> Floats:
        candidate = self._generate(
            query, query.reply(), self.reply_limit(query), response_logprobs=True, logprobs=20
        ).candidates[0]
        if not (result := candidate.logprobs_result):
            if candidate.content and candidate.content.parts:
                raise NoLogprobs
            raise ValueError(f"empty: {candidate.finish_reason}")
        # A log-probability of zero is left out of the JSON.
        positions = [
            (chosen.token, [(x.token, x.log_probability or 0.0) for x in top.candidates])
            for chosen, top in zip(result.chosen_candidates, result.top_candidates, strict=True)
        ]
        return after_tags(positions, query.slots)

    def _write(self, query: Query, sampling: Sampling, seed: int) -> str:
        text = self._generate(query, "", sampling.max_tokens, temperature=sampling.temperature, seed=seed).text
        if not text:
            raise ValueError("the analysis is null; a thinking model may need more analysis_tokens")
        return str(text)

    def _no_logprobs(self, cause: str) -> VerifierError:
        if self._service == "gemini":
            cause += f". Vertex AI may have them, as vertex:{self.model}"
        return super()._no_logprobs(cause)

    def _generate(self, query: Query, analysis: str, longest: int, **settings: Any) -> Any:
        parts = [
            types.Part(text=x) if isinstance(x, str) else types.Part.from_bytes(data=self.png(x), mime_type="image/png")
            for x in (*query.evidence(), query.question())
        ]
        contents: list[Any] = [types.UserContent(parts)]
        if analysis:
            contents += [types.ModelContent(analysis), types.UserContent(GRADE_NOW)]
        config = types.GenerateContentConfig(
            max_output_tokens=longest,
            # Only the 2.5 Flash models think by default and can be told not to.
            thinking_config=types.ThinkingConfig(thinking_budget=0) if "2.5-flash" in self.model else None,
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            **settings,
        )

        def request() -> tuple[types.GenerateContentResponse, tuple[int | None, int | None, int | None]]:
            try:
                reply = self._client.models.generate_content(model=self.model, contents=contents, config=config)
            except ValueError:  # A malformed reply, which the caller retries.
                raise
            except Exception as error:  # The SDK passes on the errors of whichever HTTP library it chose.
                if type(error).__name__ in _DROPPED:
                    raise ValueError(str(error)) from None
                failure: VerifierError = self.failure(getattr(error, "code", None), error)
            else:
                used = reply.usage_metadata or types.GenerateContentResponseUsageMetadata()
                generated = (used.candidates_token_count or 0) + (used.thoughts_token_count or 0)
                return reply, (used.prompt_token_count, used.cached_content_token_count, generated or None)
            raise failure  # Outside the handler, since the SDK's error holds the request and its key.

        return self._charged(query, longest, request)
