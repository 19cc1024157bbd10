"""Group rewards for trainers that ask about one sample at a time, as OpenRLHF and verl do."""

import asyncio
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any

import anyio.to_thread
from fastapi import APIRouter, Query
from pydantic import BaseModel

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.groups.completions import Generation, check_completions
from verifier_rl.rewards.groups.health import Health
from verifier_rl.rewards.groups.reward import group_reward
from verifier_rl.rewards.verifier import Verifier

_WAIT_SECONDS = 120.0
"""For the rest of a group. OpenRLHF gives up on a request after 180."""
_END_TOKENS = re.compile(r"(?:<[|｜][^<>\s]{1,40}[|｜]>|</s>|<end_of_turn>|<eos>|\s)+")


class SamplesRequest(BaseModel):
    """OpenRLHF's contract. Each query is its prompt and then the completion."""

    query: list[str]
    prompts: list[str]
    labels: list[Any] | None = None


@dataclass
class _Group:
    completions: list[str] = field(default_factory=list)
    full: asyncio.Event = field(default_factory=asyncio.Event)
    rewards: asyncio.Task[list[float]] = field(init=False)


def sample_routes(verifier: Verifier) -> APIRouter:
    """A sample waits until `group_size` with its prompt and label have come."""
    routes, health = APIRouter(), Health()
    gathering: dict[object, _Group] = {}

    def judged(prompt: str, completions: list[str], label: object, config: GroupRewardConfig) -> list[float]:
        if len(completions) > 1:
            return group_reward(prompt, completions, verifier, label, config, health=health).rewards
        [alone] = check_completions(
            Generation(), config, None, {"prompts": [prompt], "completions": completions, "gold": [label]}
        )
        return [float(alone.correct == 1) + config.format_weight * (alone.well_formed - 1)]

    async def when_full(
        key: object, group: _Group, prompt: str, label: object, config: GroupRewardConfig
    ) -> list[float]:
        try:
            await asyncio.wait_for(group.full.wait(), _WAIT_SECONDS)
        except TimeoutError:
            if gathering.get(key) is group:
                del gathering[key]
        return await anyio.to_thread.run_sync(judged, prompt, group.completions, label, config)

    @routes.post("/get_reward")
    async def get_reward(
        body: SamplesRequest,
        group_size: Annotated[int | None, Query(ge=1, le=1024)] = None,
        weight: float = GroupRewardConfig.weight,
        advantage_epsilon: float | None = None,
    ) -> dict[str, Any]:
        """OpenRLHF's remote reward. Without `group_size`, a group is the samples of this request with one prompt."""
        labels = body.labels or [None] * len(body.query)
        if not len(body.query) == len(body.prompts) == len(labels) > 0:
            raise ValueError("query, prompts and labels must be lists of one length")
        if group_size is None and len(body.query) == 1:
            raise ValueError("One sample has no group. Put ?group_size=N in the URL, with your n_samples_per_prompt.")
        completions = list(map(_completion, body.query, body.prompts, strict=True))
        keys = [
            (prompt, json.dumps(label), weight, advantage_epsilon)
            for prompt, label in zip(body.prompts, labels, strict=True)
        ]
        counts, places = Counter(keys), []
        for key, label, completion in zip(keys, labels, completions, strict=True):
            config = GroupRewardConfig(weight, open_ended=label in (None, ""), advantage_epsilon=advantage_epsilon)
            if (group := gathering.get(named := (key, group_size))) is None:
                group = gathering[named] = _Group()
                group.rewards = asyncio.create_task(when_full(named, group, key[0], label, config))
            places.append((group, len(group.completions)))
            group.completions.append(completion)
            if len(group.completions) == (group_size or counts[key]):
                gathering.pop(named).full.set()
        rewards = [(await asyncio.shield(group.rewards))[index] for group, index in places]
        given = rewards if len(rewards) > 1 else rewards[0]
        return {"rewards": given, "scores": given, "extra_logs": {}}

    return routes


def _completion(query: str, prompt: str) -> str:
    """What follows the prompt, without the tokens that end it."""
    _, found, completion = query.partition(prompt) if prompt else ("", "all", query)
    if not found:
        raise ValueError(f"A query must hold its prompt, and this one does not: {query[:80]!r}")
    ends = [end for end in _END_TOKENS.finditer(completion) if end.end() == len(completion)]
    return completion[: ends[0].start()] if ends else completion
