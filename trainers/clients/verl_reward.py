"""verl's `compute_score`, from `verifier-rl serve`. This file needs only Python 3.10 and aiohttp."""

import os
from collections.abc import Mapping

import aiohttp


async def compute_score(
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, object],
    url: str,
    group_size: int,
    weight: float = 0.1,
    scaled: bool = True,
    **_: object,
) -> float:
    """One sample's reward. The server holds it until the rest of its group has come.

    Args:
        solution_str: The completion.
        ground_truth: The gold answer.
        extra_info: verl passes no prompt, so its `question` must hold the task. A row whose `split` is not `train`
            gets only correctness and format, at once.
        url: The server's.
        group_size: `actor_rollout_ref.rollout.n`.
        weight: Of the preference.
        scaled: `algorithm.norm_adv_by_std_in_grpo`.
    """
    if not isinstance(task := extra_info.get("question"), str):
        raise ValueError('verl gives a reward no prompt. Put each row\'s task in extra_info["question"].')
    settings = {"group_size": group_size if extra_info.get("split", "train") == "train" else 1, "weight": weight}
    if scaled:
        settings["advantage_epsilon"] = 1e-6
    gold = ground_truth.tolist() if hasattr(ground_truth, "tolist") else ground_truth  # Parquet's lists are arrays.
    body = {"query": [task + solution_str], "prompts": [task], "labels": [gold]}
    headers = {"Authorization": f"Bearer {token}"} if (token := os.environ.get("VERIFIER_RL_TOKEN")) else {}
    patience = aiohttp.ClientTimeout(total=3600)
    async with aiohttp.request(
        "POST", f"{url.rstrip('/')}/get_reward", params=settings, json=body, headers=headers, timeout=patience
    ) as reply:
        if not reply.ok:
            raise RuntimeError(f"The verifier's server answered {reply.status}: {await reply.text()}")
        return float((await reply.json())["rewards"])
