"""Rewards for ART's trajectory groups, from `verifier-rl serve`. This file needs only Python 3.10 and aiohttp."""

import os
from typing import Any

import aiohttp


async def score_group(group: Any, url: str, gold: object = None, weight: float = 0.1, scaled: bool = True) -> Any:
    """Replace each trajectory's `reward`, and return the group. It stands where `ruler_score_group` would.

    Args:
        group: An `art.TrajectoryGroup`. The messages that all its trajectories begin with are the task.
        url: The server's.
        gold: The right answer. With none, the verifier's preference is the whole reward.
        weight: Of the preference.
        scaled: ART's `scale_rewards`.
    """
    chats = [list(each.history().as_chat_completions_history().messages) for each in group.trajectories]
    if len(chats) < 2:  # The others failed, and one alone has no advantage.
        return group
    shared = 0
    while all(shared < len(chat) - 1 and chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    if not shared:
        raise ValueError("A group's trajectories must begin with the same message, which is their task")
    config = {"weight": weight, "open_ended": gold is None, "advantage_epsilon": 1e-6 if scaled else None}
    body = {"task": chats[0][:shared], "completions": [chat[shared:] for chat in chats], "gold": gold, "config": config}
    headers = {"Authorization": f"Bearer {token}"} if (token := os.environ.get("VERIFIER_RL_TOKEN")) else {}
    patience = aiohttp.ClientTimeout(total=3600)
    async with aiohttp.request(
        "POST", f"{url.rstrip('/')}/group_reward", json=body, headers=headers, timeout=patience
    ) as reply:
        if not reply.ok:
            raise RuntimeError(f"The verifier's server answered {reply.status}: {await reply.text()}")
        result = await reply.json()
    for trajectory, reward in zip(group.trajectories, result["rewards"], strict=True):
        trajectory.metrics |= {"independent_reward": trajectory.reward}
        trajectory.metrics |= {f"verifier_{name}": value for name, value in result["metrics"].items()}
        trajectory.reward = reward
    return group
