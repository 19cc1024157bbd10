"""The routes that give scores and rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.experiments.serve.samples import sample_routes
from verifier_rl.rewards.backends.base import Sampling
from verifier_rl.rewards.backends.wire import WireBatch, WireImage
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.groups.reward import GroupReward, group_reward
from verifier_rl.rewards.verifier import MAX_STEPS, Verifier

_LONGEST_ANALYSIS = 32_768
_LARGEST_IMAGE = 2048


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Picture(_Strict):
    """A PNG, JPEG, WebP or GIF file, in base64 or as a data URL."""

    image: str


class Block(BaseModel):
    """A part of a message. An image's has its file in `image`, as a `Picture` does."""

    model_config = ConfigDict(extra="allow")
    type: str
    text: str = ""
    image: str = ""


class ChatMessage(BaseModel):
    """One turn of a conversation, with any tool calls."""

    model_config = ConfigDict(extra="allow")
    role: str
    content: str | list[Block] | None = None


type Evidence = str | Picture | ChatMessage | list[str | Picture] | list[ChatMessage]


class ScoreRequest(_Strict):
    """The arguments of `Verifier.score`."""

    task: Evidence
    candidate: Evidence


class RankRequest(_Strict):
    """The arguments of `Verifier.rank`."""

    task: Evidence
    candidates: list[Evidence] = Field(max_length=MAX_STEPS)


class ProgressRequest(_Strict):
    """The arguments of `Verifier.progress`."""

    task: Evidence
    steps: list[Evidence] = Field(max_length=MAX_STEPS)


class GroupRequest(_Strict):
    """The arguments of `group_reward`."""

    task: str | list[ChatMessage]
    completions: list[str | list[ChatMessage]] = Field(max_length=MAX_STEPS)
    gold: Any = None
    config: GroupRewardConfig = GroupRewardConfig()


@dataclass
class BackendRequest(WireBatch):
    """What `Verifier(URL)` sends."""

    reserve: int = 0
    max_tokens: int = 1
    temperature: float = 1.0
    seeds: list[int] = field(default_factory=list)


def reward_routes(verifier: Verifier) -> APIRouter:
    """They are plain functions, which FastAPI runs on threads."""
    routes, size = APIRouter(), verifier.config.image_size

    @routes.post("/score")
    def score(body: ScoreRequest) -> dict[str, float]:
        """How good one candidate is."""
        return {"score": verifier.score(_plain(body.task, size), _plain(body.candidate, size))}

    @routes.post("/rank")
    def rank(body: RankRequest) -> dict[str, Any]:
        """Scores for a group of candidates, from a tournament."""
        return verifier.rank(_plain(body.task, size), _plain(body.candidates, size)).summary()

    @routes.post("/progress")
    def progress(body: ProgressRequest) -> dict[str, list[float]]:
        """For each step, the score of the attempt up to it."""
        return {"progress": verifier.progress(_plain(body.task, size), _plain(body.steps, size))}

    @routes.post("/group_reward")
    def reward(body: GroupRequest) -> GroupReward:
        """Correctness + format + the verifier's preference, for all the completions of one task."""
        return group_reward(_plain(body.task, size), _plain(body.completions, size), verifier, body.gold, body.config)

    @routes.post("/backend/{call}", include_in_schema=False)
    def backend(call: str, body: BackendRequest) -> dict[str, Any]:
        queries = body.unpacked(_LARGEST_IMAGE)
        results: Sequence[object]
        if call == "read":
            results = verifier.backend.read(queries)
        elif call == "fits":
            results = verifier.backend.fits(queries, body.reserve)
        elif call == "write" and 0 < body.max_tokens <= _LONGEST_ANALYSIS and len(body.seeds) == len(queries):
            results = verifier.backend.write(queries, Sampling(body.max_tokens, body.temperature, body.seeds))
        else:
            raise ValueError(
                f"The call must be read, fits, or write with a seed each and up to {_LONGEST_ANALYSIS} tokens"
            )
        return {"identity": verifier.backend.identity, "results": list(map(_as_json, results))}

    routes.include_router(sample_routes(verifier))
    return routes


def _plain(value: object, size: int) -> Any:
    """As the Python calls take it."""
    if isinstance(value, list):
        return [_plain(each, size) for each in value]
    if isinstance(value, Picture):
        return WireImage(value.image).decoded(size)
    if isinstance(value, Block):
        image = {"image": WireImage(value.image).decoded(size)} if value.type == "image" else {}
        return value.model_dump(exclude_unset=True) | {"text": value.text} | image
    if isinstance(value, ChatMessage):
        return {**(value.model_extra or {}), "role": value.role, "content": _plain(value.content, size)}
    return value


def _as_json(result: object) -> object:
    if isinstance(result, np.ndarray) and not np.isfinite(result).all():
        result = VerifierError("The model's probabilities are not finite")
    if isinstance(result, VerifierError):
        return {"type": type(result).__name__, "error": str(result)}
    return result.tolist() if isinstance(result, np.ndarray) else result
