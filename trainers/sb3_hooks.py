"""The link from Stable-Baselines3's trainers to `RelabelingReplayBuffer`. All changes to SB3's classes are here.

SB3 tells a buffer nothing about its trainer, and an env nothing at all. So the package wraps four of its methods as
soon as both are imported. With no `ProgressReward` in play, each wrapper just calls the method.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from verifier_rl.wrappers.reward_spec import own_verifiers_in
from verifier_rl.wrappers.step_info import KEY

if TYPE_CHECKING:
    from verifier_rl.trainers.buffer import RelabelingReplayBuffer


def install(sb3: ModuleType) -> None:
    """Wrap the methods. The package calls this once, when SB3 has been imported."""
    _wrap(BaseAlgorithm, "_update_info_buffer", _refuse_to_ignore_progress)
    _wrap(OffPolicyAlgorithm, "_setup_model", _set_up_quietly)
    _wrap(OffPolicyAlgorithm, "collect_rollouts", _collect_until_there_is_data)
    _wrap(SubprocVecEnv, "__init__", _keep_verifiers_at_home)


def _wrap(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def _relabels(buffer: object) -> bool:
    """The buffer's module may be the one that is importing SB3, so its class cannot be named here."""
    return hasattr(buffer, "set_bonuses")


def _refuse_to_ignore_progress(
    method: Callable[..., None], model: BaseAlgorithm, infos: list[dict[str, Any]], *args: object, **kwargs: object
) -> None:
    """Training calls this method at every step, and evaluation never."""
    if not _relabels(getattr(model, "replay_buffer", None)) and any(KEY in info for info in infos):
        raise RuntimeError(
            "This env is wrapped in ProgressReward, but the trainer would learn from the env's own reward "
            "alone. Pass replay_buffer_class=RelabelingReplayBuffer to an off-policy trainer such as SAC. "
            "For PPO, HER or any other, use StepProgressReward."
        )
    method(model, infos, *args, **kwargs)


def _set_up_quietly(method: Callable[..., None], model: OffPolicyAlgorithm) -> None:
    if not _relabels(model.replay_buffer_class):
        return method(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`n_steps=.*` is ignored")  # It is not: see `attach`.
        return method(model)


def _collect_until_there_is_data(
    method: Callable[..., RolloutReturn],
    model: OffPolicyAlgorithm,
    env: VecEnv,
    callback: BaseCallback,
    *args: object,
    **kwargs: object,
) -> RolloutReturn:
    """An update follows each return, so return only when one is due. A lasting failure is raised between two steps."""
    if not _relabels(model.replay_buffer):
        return method(model, env, callback, *args, **kwargs)
    buffer = cast("RelabelingReplayBuffer", model.replay_buffer)
    buffer.attach(env, model.gamma, model.n_steps)
    while True:
        try:
            rollout = method(model, env, callback, *args, **kwargs)
        except BaseException:
            model._last_obs = None  # The envs may have moved on, so the next `learn` must reset them.
            raise
        if not rollout.continue_training:
            _store_last_step(model, buffer, callback)
            return rollout
        vars(model)["_owes_update"] = True
        due = _update_is_due(model, buffer)
        buffer.queue.raise_if_stopped()
        if buffer.queue.hurried and buffer.queue.pending:  # The update would be made without an episode that is due.
            raise KeyboardInterrupt
        vars(model)["_owes_update"] = False
        if due:
            return rollout
        if model.num_timesteps >= model._total_timesteps:
            return rollout._replace(continue_training=False)


def make_up_for_update(model: OffPolicyAlgorithm) -> None:
    """Make the update that was due when a stop cut short the wait for the verifier."""
    buffer = cast("RelabelingReplayBuffer", model.replay_buffer)
    assert model.env is not None
    buffer.attach(model.env, model.gamma, model.n_steps)
    buffer.store_ready(wait=True)
    buffer.queue.raise_if_stopped()
    if model.num_timesteps > model.learning_starts and _update_is_due(model, buffer):
        model.train(gradient_steps=model.gradient_steps, batch_size=model.batch_size)


def _update_is_due(model: OffPolicyAlgorithm, buffer: RelabelingReplayBuffer) -> bool:
    """The first update waits for a whole warm-up's worth of scored transitions, and every other for at least one."""
    if model.num_timesteps <= model.learning_starts:
        return True  # SB3 skips it by itself.
    needed = 1 if model._n_updates else max(1, min(model.learning_starts, buffer.buffer_size))
    if buffer.size() < needed:
        buffer.store_ready(wait=True)
    return buffer.size() >= needed


def _store_last_step(model: OffPolicyAlgorithm, buffer: RelabelingReplayBuffer, callback: BaseCallback) -> None:
    """SB3 drops the step at which a callback stops it, and later pairs the next action with a stale observation."""
    step = [callback.locals[name] for name in ("buffer_actions", "new_obs", "rewards", "dones", "infos")]
    model._store_transition(buffer, *step)


def _keep_verifiers_at_home(
    method: Callable[..., None],
    env: SubprocVecEnv,
    env_fns: list[Callable[[], object]],
    *args: object,
    **kwargs: object,
) -> None:
    vars(env)["_verifiers"] = own_verifiers_in(env_fns)
    method(env, env_fns, *args, **kwargs)
