"""Keep TRL's scaling from blowing up a small preference. All changes to TRL's classes are here.

GRPO divides each group's rewards by their deviation. Where the answers are equally right, that turns the smallest
preference into a full-size advantage, and no reward function can prevent it while there are others. So the package
wraps two of `GRPOTrainer`'s methods, and takes the scaling back in such groups. They do nothing without our reward.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from verifier_rl.rewards.scoring.evidence import Floats

_TRL_EPSILON = 1e-4
_LEAST_SIGNAL = 0.2
"""A deviation below this is no other reward's verdict. One success among sixteen has 0.25."""
_OWN_MARGIN = 2.5


@dataclass
class Batch:
    """What our rewards have said of the batch that a trainer is scoring, for each group of all ranks."""

    tied: list[NDArray[np.bool_]] = field(default_factory=list)
    """For each call: whether the group's answers are equally right."""
    rewards: list[Floats] = field(default_factory=list)
    by_function: Any = None
    """All the trainer's rewards, [completions, functions]."""


BATCHES: weakref.WeakKeyDictionary[object, Batch] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    """Wrap the methods. The package calls this once, when TRL's GRPO has been imported."""
    owner = module.GRPOTrainer
    for name, wrapper in {"_calculate_rewards": _keep_rewards, "_generate_and_score_completions": _correct}.items():
        setattr(owner, name, _wrapped(getattr(owner, name), wrapper))


def _wrapped(method: Callable[..., object], wrapper: Callable[..., object]) -> Callable[..., object]:
    return wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))


def _keep_rewards(method: Callable[..., Any], trainer: Any, *args: object, **kwargs: object) -> Any:
    rewards = method(trainer, *args, **kwargs)
    if trainer in BATCHES:
        BATCHES[trainer].by_function = rewards
    return rewards


def _correct(method: Callable[..., Any], trainer: Any, *args: object, **kwargs: object) -> Any:
    batch = BATCHES[trainer] = Batch()
    try:
        output = method(trainer, *args, **kwargs)
    finally:
        del BATCHES[trainer]
    if not batch.tied or batch.rewards[0].shape[1] < 2:
        return output
    wanted = _advantages(
        batch, trainer.reward_weights.double().cpu().numpy(), trainer.multi_objective_aggregation
    ).ravel()
    logged = trainer._logs["advantages"]
    for back, value in enumerate(wanted[::-1][: len(logged)].tolist(), 1):
        logged[-back] = logged[-back] if np.isnan(value) else value
    given, start = output["advantages"], trainer.accelerator.process_index * len(output["advantages"])
    own = given.new_tensor(wanted[start : start + len(given)])
    output["advantages"] = given.where(own.isnan(), own)
    return output


def _advantages(batch: Batch, weights: Floats, aggregation: str) -> Floats:
    """[groups, size], with NaN where TRL's own are right."""
    own = np.sum(batch.rewards, axis=0)
    by_function = batch.by_function.double().cpu().numpy().reshape(*own.shape, -1)
    tied = np.all(batch.tied, axis=0)[:, None, None]
    noise = np.maximum(_LEAST_SIGNAL, _OWN_MARGIN * own.std(axis=1, ddof=1))[:, None, None]
    if aggregation == "sum_then_normalize":
        centred, deviation = _centred(np.nansum(by_function * weights, axis=2, keepdims=True))
        return np.where(tied & (deviation < noise * max(1, weights.max())), centred, np.nan)[..., 0]
    centred, deviation = _centred(by_function)
    small = tied & (deviation < noise)
    scaled = np.where(small, 0, centred / (deviation + _TRL_EPSILON)) @ weights
    advantages: Floats = scaled / (scaled.std(ddof=1) + _TRL_EPSILON) + np.where(small, centred, 0) @ weights
    return advantages


def _centred(rewards: Floats) -> tuple[Floats, Floats]:
    """Each group's rewards about their mean, with 0 for a missing one, and their deviation."""
    known = np.ma.masked_invalid(rewards)
    return (known - known.mean(1, keepdims=True)).filled(0), known.std(1, ddof=1, keepdims=True).filled(0)
