"""vLLM, SGLang, llama.cpp and any other OpenAI-compatible API."""

import base64
import json
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import openai

from verifier_rl.configs.verifier import LETTERS, VerifierConfig
from verifier_rl.rewards.backends.base import Sampling, Usage
from verifier_rl.rewards.backends.remote.backend import NoLogprobs, RemoteBackend, find_key
from verifier_rl.rewards.backends.remote.openai_server import (
    Server,
    identify,
    list_models,
    make_client,
    refuse_altered_prompt,
    still_serves,
)
from verifier_rl.rewards.backends.remote.replies import Alternatives, after_tags, letter_probabilities
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats, has_image
from verifier_rl.rewards.scoring.letters import level_of
from verifier_rl.rewards.scoring.prompts import GRADE_NOW, Query

_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_CONTINUE = {"continue_final_message": True, **_NO_THINKING}
_BOOST = 7.0
_TEMPLATE_TOKENS = 96


class OpenAIBackend(RemoteBackend):
    """A model on an OpenAI-compatible API.

    The three open servers continue the model's turn from the score tag. Other APIs are asked to write the tags.
    """

    def __init__(self, model: str, config: VerifierConfig, key: str | None, usage: Usage) -> None:
        assert config.base_url is not None
        self._is_openai = urlsplit(config.base_url)[:2] == ("https", "api.openai.com")
        key = find_key(key, config.key_variable, ["OPENAI_API_KEY"] if self._is_openai else [])
        super().__init__(model, config, key, usage)
        self._length_field = "max_completion_tokens" if self._is_openai else "max_tokens"
        self._root = config.base_url.rstrip("/").removesuffix("/v1")
        self._extra = json.loads(config.extra_body or "{}")
        self._server: Server | None = None

    @property
    def identity(self) -> dict[str, Any]:
        """Also which server it is and what it says of its weights, which takes a request the first time."""
        server = self._server or self.connect()
        return super().identity | {"api": server.api, "build": server.build}

    def connect(self) -> Server:
        """Finds out, once, which server this is. A wrong URL, key or model fails here."""
        super().connect()
        with self._connecting:
            self._server = self._server or self._probe()
            self.per_slot_cache = self._server.api == "llamacpp"
            return self._server

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """The server counts tokens only for a text with more bytes than there is room. Images are not counted."""
        server = self.connect()
        if server.context is None or server.api == "openai":
            return super().fits(queries, reserve)
        room = server.context - reserve - _TEMPLATE_TOKENS
        texts = ["".join(x for x in (*query.evidence(), query.question()) if isinstance(x, str)) for query in queries]
        return [
            len(text.encode()) <= room or len(self._tokenize(server.api, server.model, text)) <= room for text in texts
        ]

    def _open_client(self) -> None:
        self._client, self._connecting = make_client(self.config, self._key, self._is_openai), threading.Lock()

    def _check_model(self) -> None:
        """An open server may have restarted with other weights. One that is down now has failed its requests."""
        if self._server is None or self._server.api == "openai" or self._closed.done():
            return
        with suppress(openai.APIError):
            cards = list_models(self._client.with_options(max_retries=0))
            if cards and not still_serves(self._server, cards):
                raise FatalVerifierError(f"{self.config.base_url} now serves other weights than {self._server.build}")

    def _is_plain(self, tag: str) -> bool:
        """An open server makes several tokens of ordinary text. The letter takes any space that its tokenizer adds."""
        server = self.connect()
        if server.api == "openai":
            return False
        return len(self._tokenize(server.api, server.model, f"A{tag}")) > self._tokens_in_a_letter + 1

    @cached_property
    def _tokens_in_a_letter(self) -> int:
        server = self.connect()
        return len(self._tokenize(server.api, server.model, "A"))

    def _close_client(self) -> None:
        self._client.close()

    def _probe(self) -> Server:
        try:
            cards = list_models(self._client)
        except openai.APIError as error:
            raise self.failure(getattr(error, "status_code", 404), error) from None
        return identify(self.model, self.config, cards, self._tokenize)

    def _read(self, query: Query) -> Floats:
        api = self.connect().api
        if api != "openai":
            return np.array([self._read_slot(query, slot) for slot in query.slots])
        messages = self._messages(query, query.reply())
        if query.reply():
            messages.append({"role": "user", "content": GRADE_NOW})
        choice = self._chat(query, self.reply_limit(query), messages=messages, logprobs=True, top_logprobs=20)
        return after_tags(_positions(choice), query.slots)

    def _read_slot(self, query: Query, slot: str) -> Floats:
        server, messages = self.connect(), self._messages(query, f"{query.reply()}<{slot}>")
        letters = list(server.letters)
        # SGLang scales logprobs by the temperature, so it stays at 1.
        request = {"messages": messages, "logprobs": True, "temperature": 1, **_CONTINUE}

        def top(**fields: object) -> Floats:
            choice = self._chat(query, 1, add_generation_prompt=False, **request, **fields)
            alternatives = _positions(choice)[0][1]
            # Asked for the letters, it lists no other token but the one that it sampled.
            if "logprob_token_ids" in fields and sum(level_of(token) is None for token, _ in alternatives) > 1:
                raise FatalVerifierError("This vLLM ignores logprob_token_ids, so letters would be lost. Upgrade it.")
            return letter_probabilities(alternatives)

        if server.api == "vllm":
            return top(logprob_token_ids=letters, top_logprobs=20)
        if server.api == "llamacpp":
            # A known boost lifts every letter to the top of the list, and is then divided out.
            biases = [[token, _BOOST] for token in letters]
            boosted = top(logit_bias=biases, top_logprobs=64, post_sampling_probs=True, samplers=["temperature"])
            lowered: Floats = boosted / math.exp(_BOOST)
            return lowered / float(lowered.sum() + max(0, 1 - boosted.sum()))
        if has_image(query.evidence()):  # SGLang's /score takes only text.
            return top(top_logprobs=1000)
        ids = self._post(f"{self._root}/tokenize", {"model": server.model, "messages": messages, **_CONTINUE})["tokens"]
        body = {"model": server.model, "query": ids[:-1], "items": [ids[-1:]], "label_token_ids": letters}
        scores = self._charged(query, 0, lambda: _with_counts(self._post("/score", body)))["scores"][0]
        return np.bincount(list(server.letters.values()), scores, len(LETTERS)).astype(np.float64)

    def _write(self, query: Query, sampling: Sampling, seed: int) -> str:
        request: dict[str, Any] = {"messages": self._messages(query, ""), "seed": seed}
        if sampling.temperature != 1 or not self._is_openai:
            request["temperature"] = sampling.temperature
        if self.connect().api != "openai":
            request |= {"stop": ["<score"], **_NO_THINKING}
        choice = self._chat(query, sampling.max_tokens, **request)
        message = choice["message"]
        thought = (
            message.get("reasoning_content") or message.get("reasoning") or choice.get("finish_reason") == "length"
        )
        if message["content"] is None or (thought and not message["content"].strip()):
            raise ValueError("the analysis is null; a reasoning model may need more analysis_tokens")
        return str(message["content"])

    def _messages(self, query: Query, reply: str) -> list[dict[str, Any]]:
        blocks: list[dict[str, Any]] = []
        for is_text, run in groupby((*query.evidence(), query.question()), key=lambda part: isinstance(part, str)):
            parts: list[Any] = list(run)
            if is_text:
                blocks.append({"type": "text", "text": "".join(parts)})
            else:
                urls = (f"data:image/png;base64,{base64.b64encode(self.png(image)).decode()}" for image in parts)
                blocks += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        user = {"role": "user", "content": blocks if len(blocks) > 1 else blocks[0]["text"]}
        return [user, {"role": "assistant", "content": reply}] if reply else [user]

    def _chat(self, query: Query, longest: int, **request: object) -> dict[str, Any]:
        field = self._length_field
        body = {"model": self.connect().model, field: longest, **request, **self._extra}
        try:
            reply = self._charged(query, longest, lambda: _with_counts(self._post("/chat/completions", body)))
        except VerifierError as error:
            if field != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
            self._length_field = "max_completion_tokens"  # As Azure's reasoning models demand.
            return self._chat(query, longest, **request)
        refuse_altered_prompt(self.connect(), query, (reply.get("usage") or {}).get("prompt_tokens"))
        choice: dict[str, Any] = reply["choices"][0]
        return choice

    def _tokenize(self, api: str, model: str, text: str) -> list[int]:
        body = {"content": text} if api == "llamacpp" else {"model": model, "prompt": text, "add_special_tokens": False}
        try:
            return list(self._post(f"{self._root}/tokenize", body)["tokens"])
        except (ValueError, LookupError, TypeError) as error:
            raise self.failure(None, f"unusable reply from /tokenize: {error!r}") from None

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        """As plain JSON: the SDK's typed models take longer to build than a short request takes to serve."""
        try:
            return self._client.post(path, body=body, cast_to=object)
        except openai.APIResponseValidationError as error:  # A malformed reply, which the caller retries.
            failure: Exception = ValueError(str(error))
        except openai.APIError as error:
            failure = self.failure(getattr(error, "status_code", None), error)
        raise failure  # Outside the handler, since the SDK's error holds the request and its key.


def _with_counts(reply: dict[str, Any]) -> tuple[dict[str, Any], tuple[int | None, int | None, int | None]]:
    usage = reply.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return reply, (usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))


def _positions(choice: dict[str, Any]) -> list[tuple[str, Alternatives]]:
    content = (choice.get("logprobs") or {}).get("content") or [{}]
    if content[0].get("top_probs"):  # llama.cpp's form for probabilities after sampling.
        return [(x["token"], [(y["token"], math.log(y["prob"])) for y in x["top_probs"] if y["prob"]]) for x in content]
    if not content[0].get("top_logprobs"):
        raise NoLogprobs if choice["message"]["content"] else ValueError("the reply is empty")
    return [
        (x["token"], [(y["token"], y["logprob"]) for y in x["top_logprobs"] if y["logprob"] is not None])
        for x in content
    ]
