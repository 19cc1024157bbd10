"""A Stable-Baselines3 replay buffer that stores each episode once the verifier has scored it."""

import sys
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from verifier_rl.configs.checks import check_int, check_number
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.storage import check_version
from verifier_rl.wrappers.relabelling import RelabelQueue
from verifier_rl.wrappers.step_info import KEY, Episode, StepInfo

with needs_extra("sac"):
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
    from stable_baselines3.common.running_mean_std import RunningMeanStd
    from stable_baselines3.common.vec_env import VecNormalize

FORMAT_VERSION = 1


class _Transition(NamedTuple):
    step: int
    obs: Any
    next_obs: Any
    action: Any
    reward: float
    done: bool
    timeout: bool


class RelabelingReplayBuffer(ReplayBuffer):
    """Pass it as `replay_buffer_class` with envs wrapped in `ProgressReward`; any observation space will do.

    Transitions wait outside the ring until their episode is scored, so none is ever sampled with half its reward.
    Episodes of all envs then share one column: `rewards` is what is sampled, and `env_rewards` what the env gave.
    For n-step returns pass `n_steps` and `gamma` in `replay_buffer_kwargs`, where `RelabelQueue`'s settings go too.
    """

    relabels = True

    def __new__(cls, buffer_size: int = 0, observation_space: Any = None, *_: Any, **__: Any) -> Any:
        keyed = cls is RelabelingReplayBuffer and isinstance(observation_space, spaces.Dict)
        return super().__new__(RelabelingDictReplayBuffer if keyed else cls)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        **queue_settings: Any,
    ) -> None:
        check_int("n_steps", n_steps, 1)
        if n_steps > 1:
            check_number("With n_steps, gamma", gamma, 0, 1)
        if optimize_memory_usage:
            raise ValueError("RelabelingReplayBuffer does not support optimize_memory_usage")
        super().__init__(buffer_size, observation_space, action_space, device, 1, False, handle_timeout_termination)
        self.format_version = FORMAT_VERSION
        self.n_steps, self.gamma = n_steps, 0.99 if gamma is None else gamma
        self.env_rewards, self.discounts = np.zeros_like(self.rewards), np.zeros_like(self.rewards)
        self.queue: RelabelQueue[list[_Transition]] = RelabelQueue(**queue_settings)
        self._open: dict[int, list[_Transition]] = {}
        self._returns = RunningMeanStd()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        for env, info in enumerate(infos):
            if not isinstance(note := info.get(KEY), StepInfo):
                raise ValueError("RelabelingReplayBuffer needs every env wrapped in ProgressReward(env, verifier)")
            if (earlier := self._open.get(env)) and (note.step <= earlier[-1].step or note.interrupted):
                self._close(env, note.interrupted)
            rows = _row(obs, env), _row(next_obs, env), _row(action, env)
            timeout = bool(info.get("TimeLimit.truncated", False))
            episode = self._open.setdefault(env, [])
            episode.append(_Transition(note.step, *rows, float(reward[env]), bool(done[env]), timeout))
            if len(episode) > 2 and min(note.step - episode[-2].step, episode[-2].step - episode[-3].step) > 1:
                raise ValueError("A wrapper outside ProgressReward skips steps. Put ProgressReward outside it.")
            if note.episode:
                self._close(env, note.episode)
        self._store_ready()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Until the first episode is scored the batch is empty, and a gradient step on it changes nothing."""
        self._store_ready(wait=not self.size())
        if self.size():
            rows = np.random.randint(self.size(), size=batch_size)
        else:  # sb3-contrib's trainers fail on an empty batch, so they get the ring's blank first row.
            contrib = sys._getframe(1).f_globals["__name__"].startswith("sb3_contrib.")
            rows = np.zeros(batch_size if contrib else 0, int)
        samples = self._get_samples(rows, env)
        return samples._replace(discounts=self.to_torch(self.discounts[rows])) if self.n_steps > 1 else samples

    def flush(self) -> None:
        """Wait until every finished episode is stored."""
        self._store_ready(wait=True)
        if self.queue.pending and (error := self.queue.failure()):
            raise error

    def reset(self) -> None:
        super().reset()
        queue = self.queue
        self.queue = RelabelQueue(
            repeatable=queue.repeatable, max_pending=queue.max_pending, max_failures=queue.max_failures
        )
        self._open = {}

    def _close(self, env: int, episode: Episode | None) -> None:
        transitions = self._open.pop(env)
        if episode is not None and len(episode.rollout.env_rewards) > transitions[-1].step:
            self.queue.put(transitions, episode)
        else:
            self.queue.put_unseen(transitions, transitions[-1].step + 1)

    def _store_ready(self, wait: bool = False) -> None:
        for transitions, relabelled in self.queue.take(wait=wait):
            self._store(transitions, relabelled.bonus)
        if (error := self.queue.lasting_failure()) is not None:
            raise error

    def _store(self, transitions: list[_Transition], bonus: Floats) -> None:
        rewards = np.array([transition.reward + bonus[transition.step] for transition in transitions])
        weights = self.gamma ** np.arange(self.n_steps + 1)
        returns: list[float] = []
        for index, first in enumerate(transitions):
            window = transitions[index : index + self.n_steps]
            # SB3 drops the transition at which a callback stops it. No return reaches across that gap.
            count = sum(later.step == first.step + offset for offset, later in enumerate(window))
            last = window[count - 1]
            self.env_rewards[self.pos], self.discounts[self.pos] = first.reward, weights[count]
            reward = rewards[index : index + count] @ weights[:count]
            super().add(
                first.obs,
                last.next_obs,
                first.action,
                reward,
                np.array(last.done),
                [{"TimeLimit.truncated": last.timeout}],
            )
            returns.append(self.gamma * (returns[-1] if returns else 0.0) + rewards[index])
        self._returns.update(np.array(returns))

    def _normalize_reward(self, reward: Any, env: VecNormalize | None = None) -> Any:  # type: ignore[override]
        """VecNormalize's own statistics never see the bonus: on a sparse reward they would blow it up to the clip."""
        if env is None or not env.norm_reward:
            return reward
        scaled = reward / np.sqrt(self._returns.var + env.epsilon)
        return scaled.clip(-env.clip_reward, env.clip_reward).astype(np.float32)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("The saved replay buffer", state.get("format_version"), FORMAT_VERSION)
        vars(self).update(state)


class RelabelingDictReplayBuffer(RelabelingReplayBuffer, DictReplayBuffer):
    """What `RelabelingReplayBuffer` makes for Dict observations."""


def _row(batch: Any, env: int) -> Any:
    if isinstance(batch, dict):
        return {key: _row(value, env) for key, value in batch.items()}
    return np.array(batch[env : env + 1])
