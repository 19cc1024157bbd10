"""A Stable-Baselines3 replay buffer that stores each episode once the verifier has scored it."""

import math
import os
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from verifier_rl.configs.checks import check_int, check_number
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.progress.relabel import Relabelled
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.storage import check_version
from verifier_rl.trainers.rescoring import Rescorable, Rescorer
from verifier_rl.wrappers.relabelling import RelabelQueue
from verifier_rl.wrappers.reward_spec import RewardSpec
from verifier_rl.wrappers.step_info import KEY, Episode, StepInfo

with needs_extra("sac"):
    import torch
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
    from stable_baselines3.common.running_mean_std import RunningMeanStd
    from stable_baselines3.common.type_aliases import ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

FORMAT_VERSION = 2
_UNWRAPPED = "RelabelingReplayBuffer needs every env wrapped in ProgressReward(env, verifier)"

type Array = NDArray[Any]
type Batch = Array | dict[str, Array]
type Rows = NDArray[np.intp]


class _Transition(NamedTuple):
    """Saved buffers name this class. Each array has a leading axis of length 1."""

    step: int
    obs: Batch
    next_obs: Batch
    action: Array
    reward: float
    done: bool
    timeout: bool


class StoredEpisode(NamedTuple):
    """Where an episode's transitions are."""

    start: int
    """How many transitions the buffer had ever stored before it."""
    length: int
    first_step: int
    """The step of the episode that its first transition took."""


class RelabelingReplayBuffer(ReplayBuffer):
    """Adds the verifier's progress to the rewards of envs that are wrapped in `ProgressReward`.

    Pass it as `replay_buffer_class` to an off-policy trainer, and its keyword arguments as `replay_buffer_kwargs`.
    Transitions wait outside the ring until their episode is scored, so none is ever sampled with half its reward.

    Args:
        buffer_size: The transitions that it holds, over all envs. The trainer passes this and the next six.
        observation_space: A Box, Discrete or Dict space.
        action_space: The env's action space.
        device: Where samples go.
        n_envs: Not needed, since all envs' episodes share one column.
        optimize_memory_usage: Not supported.
        handle_timeout_termination: Bootstrap through time limits.
        n_steps: The length of n-step returns. By default, the trainer's.
        gamma: The discount, where no SB3 trainer gives its own.
        refit: Let a fitted verifier learn from the run's outcomes, and give stored transitions its new rewards.
        repeatable: Wait for each episode's score, so that a seed always gives the same buffer.
        max_pending: With more episodes waiting than this, training waits for the verifier.
        max_failures: Training stops once this many of twice as many recent episodes could not be scored.

    Attributes:
        rewards: What is sampled, for each row.
        env_rewards: What the env gave at each row's own step.
        bonuses: What the verifier added at that step.
        episodes: The place of each episode that still has a row, oldest first.
        queue: The episodes that wait for their scores.
        rescorer: What refits the verifier, or None without `refit`.

    Example:
        ```python
        model = SAC("MlpPolicy", env, replay_buffer_class=RelabelingReplayBuffer, n_steps=3).learn(100_000)
        model.replay_buffer.flush()
        ```
    """

    _attached: object

    def __new__(cls, buffer_size: int = 0, observation_space: object = None, *_: object, **__: object) -> Self:
        """Dict observations get SB3's storage for them."""
        if isinstance(observation_space, spaces.Dict) and not issubclass(cls, DictReplayBuffer):
            cls = _for_dict_observations(cls)
        return super().__new__(cls)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        refit: bool = True,
        repeatable: bool = False,
        max_pending: int = 64,
        max_failures: int = 8,
    ) -> None:
        if n_steps is not None:
            check_int("n_steps", n_steps, 1, 1000)
        if gamma is not None:
            check_number("gamma", gamma, 0, 1)
        if optimize_memory_usage:
            raise ValueError("RelabelingReplayBuffer does not support optimize_memory_usage")
        super().__init__(buffer_size, observation_space, action_space, device, 1, False, handle_timeout_termination)
        self.format_version = FORMAT_VERSION
        self.n_steps, self.gamma = n_steps or 1, gamma
        self.queue: RelabelQueue[list[_Transition]] = RelabelQueue(
            repeatable=repeatable, max_pending=max_pending, max_failures=max_failures
        )
        self.queue.gamma = gamma
        self.env_rewards, self.discounts = np.zeros_like(self.rewards), np.zeros_like(self.rewards)
        self._open: dict[int, list[_Transition]] = {}
        """Each env's transitions of its running episode."""
        self._returns = RunningMeanStd()
        self._forget_episodes()
        self._use(Rescorer() if refit else None)

    def attach(self, env: VecEnv, gamma: float, n_steps: int) -> None:
        """Take the trainer's discount and `n_steps`, and its envs' verifiers. SB3's trainers call this themselves."""
        if self._attached == (attached := (weakref.ref(env), gamma, n_steps)):
            return
        if not env.has_attr("reward_spec"):
            raise ValueError(_UNWRAPPED)
        specs: list[RewardSpec] = env.get_attr("reward_spec")
        if 1 < n_steps != self.n_steps > 1:
            raise ValueError(f"The trainer has n_steps={n_steps} and its buffer {self.n_steps}. Set only one.")
        given = {self.gamma, *(spec.shaping.gamma for spec in specs if spec.gamma_given)} - {None}
        if other := next((value for value in given if value is not None and not math.isclose(value, gamma)), None):
            warnings.warn(f"Rewards are shaped with the trainer's gamma of {gamma}, not with {other}", stacklevel=2)
        if self.n_steps == 1:  # Rows of one step may have been stored under another discount, which they do not hold.
            self.discounts[:] = gamma
        self.n_steps = max(n_steps, self.n_steps)
        self.gamma = self.queue.gamma = gamma
        self.queue.adopt(specs)
        self._attached = attached

    def add(
        self, obs: Batch, next_obs: Batch, action: Array, reward: Array, done: Array, infos: list[dict[str, Any]]
    ) -> None:
        """Take one step of every env. A failure of the verifier is never raised here, where the trainer is mid-step."""
        for env, info in enumerate(infos):
            if not isinstance(step_info := info.get(KEY), StepInfo):
                raise ValueError(_UNWRAPPED)
            step = step_info.step
            transition = _Transition(
                step,
                _copy_row(obs, env, check=step == 0),
                _copy_row(next_obs, env, check=True),
                action[env : env + 1].copy(),
                float(reward[env]),
                bool(done[env]),
                bool(info.get("TimeLimit.truncated", False)),
            )
            if not math.isfinite(transition.reward):
                raise ValueError(f"The reward of env {env} at step {step} of its episode is {transition.reward}")
            if step_info.name != self.open_names.get(env):
                self._close(env, step_info.interrupted)
                self._open[env], self.open_names[env] = [], step_info.name
            transitions = self._open[env]
            if transitions and step != transitions[-1].step + 1:
                raise ValueError("A wrapper outside ProgressReward skips steps. Put ProgressReward outside it.")
            transitions.append(transition)
            if (episode := step_info.episode) is not None:
                self._close(env, episode)
        self.store_ready()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draw from the scored episodes. With none, it waits for one that is pending."""
        self.store_ready(wait=not self.size())
        self.queue.raise_if_stopped()
        if not self.size():
            raise ValueError("No episode has been scored yet, so there is nothing to sample")
        rows = np.random.randint(self.size(), size=batch_size)
        samples = self._get_samples(rows, env)
        return samples._replace(discounts=self.to_torch(self.discounts[rows])) if self.n_steps > 1 else samples

    def store_ready(self, *, wait: bool = False) -> None:
        """Store the episodes that have their scores, or with `wait` all that can get one now."""
        for transitions, relabelled in self.queue.collect(wait=wait):
            if transitions[-1].step - transitions[0].step == len(transitions) - 1:
                self._store(transitions, relabelled)
                continue
            # Format 1 lost the step at which a callback stopped training. No return may reach across that gap.
            for _, run in groupby(enumerate(transitions), lambda pair: pair[1].step - pair[0]):
                self._store([transition for _, transition in run], relabelled)

    def flush(self) -> None:
        """Wait until every finished episode is stored. Raises `VerifierError` if one cannot be, and keeps it."""
        self.queue.retry_failed()
        self.store_ready(wait=True)
        self.queue.raise_if_stopped()
        if self.queue.pending and (error := self.queue.last_error):
            raise VerifierError(f"{self.queue.pending} episodes could not be scored: {error}") from error

    def close(self) -> None:
        """End the scoring thread, without waiting for a batch in flight. Its episodes stay pending."""
        self.queue.close()

    def reset(self) -> None:
        """Drop all transitions, the pending ones too."""
        super().reset()
        self.queue = self.queue.emptied()
        self._open, self._returns = {}, RunningMeanStd()
        self._forget_episodes()
        self._use(self.rescorer and Rescorer())

    def save_refitted(self, verifier: ProgressVerifier, out: str | os.PathLike[str]) -> None:
        """Write the verifier as this run has refitted it to a new folder, which `Verifier(out)` loads."""
        if self.rescorer is None:
            raise ValueError("This buffer refits no verifier: it was made with refit=False, or by release 0.1.0")
        if Path(out).exists() and any(Path(out).iterdir()):
            raise ValueError(f"{out} is not empty. Choose a new folder.")
        self.rescorer.save(verifier, Path(out))

    def rows(self, episode: StoredEpisode) -> Rows:
        """The rows of the episode's transitions that have not been overwritten, in order."""
        first = max(episode.start, self._stored - self.buffer_size)
        return np.arange(first, episode.start + episode.length) % self.buffer_size

    def set_bonuses(self, rows: Rows, bonuses: Floats) -> None:
        """Replace what the verifier added, in all rows of some episodes, and compute their rewards again."""
        self.bonuses[rows, 0] = bonuses
        rewards = self.env_rewards[rows, 0] + bonuses
        for ahead in range(1, self.n_steps):
            reaching = self._windows[rows] > ahead
            later = (rows[reaching] + ahead) % self.buffer_size
            rewards[reaching] += self._discount() ** ahead * (self.env_rewards[later, 0] + self.bonuses[later, 0])
        self.rewards[rows, 0] = rewards

    def _use(self, rescorer: Rescorer[StoredEpisode] | None) -> None:
        self.rescorer = rescorer
        if rescorer is not None:
            self.queue.relabel = rescorer.relabel

    def _forget_episodes(self) -> None:
        self.bonuses = np.zeros_like(self.rewards)
        self.episodes: deque[StoredEpisode] = deque()
        self._windows = np.ones(self.buffer_size, np.int16)
        """The steps that each row's return spans."""
        self._stored = self.pos + self.full * self.buffer_size
        self.open_names: dict[int, str] = {}
        """Each env's running episode. A saved buffer forgets them, since its envs will begin new ones."""
        self._attached = None

    def _discount(self) -> float:
        if self.gamma is None and self.n_steps > 1:
            raise ValueError("Without an SB3 trainer, n_steps needs gamma too")
        return 0.99 if self.gamma is None else self.gamma

    def _close(self, env: int, episode: Episode | None) -> None:
        transitions, name = self._open.pop(env, None), self.open_names.pop(env, None)
        if not transitions:
            return
        if episode is not None and episode.rollout.name == name:
            self.queue.put(transitions, episode, env)
        else:
            self.queue.put_unseen(transitions, transitions[-1].step + 1, env)

    def _store(self, transitions: list[_Transition], relabelled: Relabelled) -> None:
        """Write consecutive transitions, each with the reward, the discount and the end of its n-step window."""
        transitions = transitions[-self.buffer_size :]
        steps, observations, following, actions, env_rewards, dones, timeouts = zip(*transitions, strict=True)
        count, gamma = len(steps), self._discount()
        episode = StoredEpisode(self._stored, count, steps[0])
        self._stored += count
        self.pos, self.full = self._stored % self.buffer_size, self._stored >= self.buffer_size
        self.episodes.append(episode)
        while self.episodes[0].start + self.episodes[0].length <= self._stored - self.buffer_size:
            overwritten = self.episodes.popleft()
            if self.rescorer is not None:
                self.rescorer.forget(overwritten)

        rows, order = self.rows(episode), np.arange(count)
        windows = np.minimum(self.n_steps, count - order)
        ends = (order + windows - 1).tolist()
        _write(self.observations, rows, observations)
        _write(self.next_observations, rows, [following[end] for end in ends])
        _write(self.actions, rows, actions)
        self.dones[rows, 0] = [dones[end] for end in ends]
        self.timeouts[rows, 0] = [self.handle_timeout_termination and timeouts[end] for end in ends]
        self.env_rewards[rows, 0], self.discounts[rows, 0], self._windows[rows] = env_rewards, gamma**windows, windows
        if self.rescorer is not None and isinstance(relabelled, Rescorable):
            bonuses = self._give(episode, self.rescorer.add(episode, relabelled))
            for stored, bonus in self.rescorer.rescore_if_due():
                self._give(stored, bonus)
        else:
            bonuses = self._give(episode, relabelled.bonus)
        returns = np.array(list(accumulate((bonuses + env_rewards).tolist(), lambda total, new: gamma * total + new)))
        mean = returns.sum() / count
        self._returns.update_from_moments(mean, (returns - mean) @ (returns - mean) / count, count)

    def _give(self, episode: StoredEpisode, bonus: Floats) -> Floats:
        """Set the rewards of an episode's remaining rows from the bonus at each of its steps, and return their part."""
        rows, end = self.rows(episode), episode.first_step + episode.length
        bonuses = bonus[end - len(rows) : end]
        self.set_bonuses(rows, bonuses)
        return bonuses

    def _normalize_reward(self, reward: Array, env: VecNormalize | None = None) -> Array:  # type: ignore[override]
        """VecNormalize's own statistics never see the bonus: on a sparse reward they would blow it up to the clip."""
        if env is None or not env.norm_reward:
            return reward
        scaled: Array = reward / np.sqrt(self._returns.var + env.epsilon)
        return scaled.clip(-env.clip_reward, env.clip_reward).astype(np.float32)

    def __reduce__(self) -> tuple[object, ...]:
        kind = vars(type(self)).get("_made_from", type(self))
        return kind.__new__, (kind, 0, self.observation_space), vars(self) | {"_attached": None, "open_names": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.format_version == 1:  # Its rows keep their rewards, but which episodes they were of is not known.
            self.format_version, self.gamma = FORMAT_VERSION, self.gamma if self.n_steps > 1 else None
            self._forget_episodes()
        check_version("The saved replay buffer", self.format_version, FORMAT_VERSION)
        self._use(state.get("rescorer"))  # Rows of format 1 cannot be rescored, so their verifier must stay as it is.


class RelabelingDictReplayBuffer(RelabelingReplayBuffer, DictReplayBuffer):  # type: ignore[misc]
    """What `RelabelingReplayBuffer` makes for Dict observations."""


@cache
def _for_dict_observations(kind: type[RelabelingReplayBuffer]) -> Any:
    """The class, or a user's subclass of it, on SB3's storage for Dict observations."""
    if kind is RelabelingReplayBuffer:
        return RelabelingDictReplayBuffer
    return type(kind.__name__, (kind, RelabelingDictReplayBuffer), {"_made_from": kind})


def _copy_row(batch: Batch, env: int, *, check: bool, key: str = "") -> Any:
    if isinstance(batch, dict):
        return {key: _copy_row(value, env, check=check, key=f" {key!r}") for key, value in batch.items()}
    row = batch[env : env + 1].copy()
    if check and row.dtype.kind == "f" and not _is_finite(row):
        raise ValueError(f"The observation{key} of env {env} holds NaN or infinity: {row[0]}")
    return row


def _is_finite(row: Array) -> bool:
    """On a small row, Python's sum is several times faster than NumPy's test. It can err only by overflowing."""
    return (row.size < 100 and math.isfinite(sum(row.ravel().tolist()))) or bool(np.isfinite(row).all())


def _write(table: Batch, rows: Rows, values: Sequence[Any]) -> None:
    if isinstance(table, dict):
        for key, column in table.items():
            _write(column, rows, [value[key] for value in values])
    else:
        table[rows] = np.concatenate(values).reshape(len(rows), *table.shape[1:])
