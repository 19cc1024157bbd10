"""Connect to an OpenAI-compatible API, and find out which server it is."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import openai

from verifier_rl.configs.verifier import LETTERS, VerifierConfig
from verifier_rl.rewards.backends.costs import rough_tokens, sdk_retries
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Image
from verifier_rl.rewards.scoring.prompts import Query

_OPEN_SERVERS = ("vllm", "sglang", "llamacpp")
_MOST_UNTILED = 128
"""Tokens for one of SmolVLM's images. Tiled, it takes over 500."""
UNTILED = '{"do_image_splitting": false, "size": {"longest_edge": 512}}'


@dataclass(frozen=True)
class Server:
    """What a server says of itself: its kind, its name for the model, and the model's context length."""

    api: str
    model: str
    context: int | None
    build: list[object]
    """What its model list says about the weights."""
    letters: dict[int, int]
    """The level of each token id that spells a letter."""
    owner: str
    """Whom its list names as the model's owner. Ollama names "library"."""


def make_client(config: VerifierConfig, key: str | None, is_openai: bool) -> openai.OpenAI:
    """An SDK client for `base_url`. It sends OpenAI's settings from the environment only to OpenAI."""
    headers: dict[str, Any] = {}
    if not is_openai:  # The SDK reads these from the environment, where they are meant for OpenAI alone.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        names = [*custom, "OpenAI-Organization", "OpenAI-Project"]
        headers = {name: openai.omit for name in names if name.lower() not in ("", "authorization")}
    return openai.OpenAI(
        base_url=config.base_url,
        api_key=key or "none",
        default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
        max_retries=sdk_retries(config),
        timeout=openai.Timeout(config.timeout, connect=min(5, config.timeout)),
    )


def list_models(client: openai.OpenAI) -> list[dict[str, Any]]:
    """A wrong URL or key fails here, within seconds. An API with no model list gives an empty one."""
    try:
        listed = client.with_options(max_retries=1, timeout=4).get("/models", cast_to=object)
    except openai.InternalServerError, openai.RateLimitError:  # It is there, but busy or still loading.
        listed = client.get("/models", cast_to=object)
    except openai.NotFoundError:
        return []
    return list(listed.get("data") or ()) if isinstance(listed, dict) else []


def identify(
    model: str, config: VerifierConfig, cards: list[dict[str, Any]], tokenize: Callable[[str, str, str], list[int]]
) -> Server:
    """Works out the server from its model list, `cards`. `tokenize(api, model, text)` asks it for token ids."""
    api: str = config.api
    if api == "auto":
        owner = str(cards[0].get("owned_by")) if cards else ""  # vLLM's Rust front end is "vllm-frontend-rs".
        api = next((server for server in _OPEN_SERVERS if owner.startswith(server)), "openai")
    matches = [card for card in cards if _is_named(card, model, api)]
    if cards and not matches and api in _OPEN_SERVERS:
        raise FatalVerifierError(f"{config.base_url} serves {', '.join(card['id'] for card in cards)}, not {model}")
    card: dict[str, Any] = matches[0] if matches else {"id": model}
    letters: dict[int, int] = {}
    if api in _OPEN_SERVERS:
        for level, letter in enumerate(LETTERS):
            spellings = [tokenize(api, card["id"], text) for text in (letter, f" {letter}")]
            letters |= {ids[0]: level for ids in spellings if len(ids) == 1}
    context, build = _described(card)
    return Server(api, card["id"], context, build, letters, str(card.get("owned_by")))


def still_serves(server: Server, cards: list[dict[str, Any]]) -> bool:
    """Whether a model list says of the weights what it said before."""
    return any(_described(card)[1] == server.build for card in cards)


def refuse_altered_prompt(server: Server, query: Query, tokens: int | None) -> None:
    """Raise an error if the server's count of prompt `tokens` shows that it tiled the images, or cut the text."""
    if not tokens:
        return
    images = sum(isinstance(part, Image) for part in query.evidence())
    is_smolvlm = server.api == "vllm" and "smolvlm" in str(server.build).lower()
    if is_smolvlm and images and tokens > rough_tokens(query) + _MOST_UNTILED * images:
        raise FatalVerifierError(
            f"This vLLM cuts each frame into tiles. Start it with --mm-processor-kwargs '{UNTILED}'"
        )
    # Ollama silently cuts a prompt to its context, or to half of it and two: few whole ones have just those lengths.
    if server.owner == "library" and tokens >= 2048 and 1 in (tokens.bit_count(), (tokens - 2).bit_count()):
        raise VerifierError(f"The server cut the prompt to {tokens} tokens. For Ollama, raise OLLAMA_CONTEXT_LENGTH.")


def _described(card: dict[str, Any]) -> tuple[int | None, list[object]]:
    meta = dict(card.get("meta") or {})
    context = card.get("max_model_len") or meta.pop("n_ctx", None)
    return context, [card["id"], card.get("root"), meta]


def _is_named(card: dict[str, Any], model: str, api: str) -> bool:
    """llama.cpp answers to any name, and lists its file: there, the file's name must begin with the model's."""
    short = PurePath(model).name.lower().removesuffix("-gguf")
    loosely = api == "llamacpp" and PurePath(card["id"]).name.lower().startswith(short)
    return loosely or model in (card["id"], *(card.get("aliases") or ()))
