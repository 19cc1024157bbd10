"""SAC as DSRL runs it."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update, update_learning_rate
from torch import Tensor

from verifier_rl.configs.robot import SacConfig
from verifier_rl.trainers.dsrl_networks import DsrlPolicy, augment
from verifier_rl.wrappers.envs.base import Array, Observation

_WARMUP_SAMPLE = 1024
_UNIT_ENTROPY = 0.5 * np.log(2 * np.pi * np.e)


class DsrlSAC(SAC):
    """SAC as DSRL runs it. `build` makes one from a `SacConfig`; the constructor takes SAC's own arguments.

    Unlike stock SAC, it reduces the critics by their mean, backs up no entropy, augments images, gives the actor
    its own learning rate, and warms up on the Gaussian noise that the base policy was trained with.

    Example:
        ```python
        DsrlSAC.build(env, SacConfig(), gamma=0.95, replay_buffer_class=RelabelingReplayBuffer).learn(100_000)
        ```
    """

    policy_aliases = dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), DsrlPolicy)
    policy: DsrlPolicy
    actor_learning_rate: float | None = None
    """Unset: the critics'."""
    actor_interval = SacConfig.actor_interval
    weight_decay = SacConfig.weight_decay
    normalise = SacConfig.normalise

    @classmethod
    def build(cls, env: GymEnv, config: SacConfig, gamma: float, **settings: Any) -> DsrlSAC:
        """`gamma` is the discount per chunk. `settings` go to SAC, such as `replay_buffer_class` and `seed`."""
        model = cls(
            DsrlPolicy,
            env,
            learning_rate=config.critic_learning_rate,
            learning_starts=config.warmup,
            batch_size=config.batch_size,
            tau=config.tau,
            gamma=gamma,
            gradient_steps=config.updates * getattr(env, "num_envs", 1),
            ent_coef=f"auto_{config.initial_temperature}",
            target_entropy=config.target_entropy * spaces.flatdim(env.action_space),
            policy_kwargs={
                "net_arch": list(config.hidden),
                "n_critics": config.critics,
            },
            **settings,
        )
        for name in ("actor_learning_rate", "actor_interval", "weight_decay", "normalise"):
            setattr(model, name, getattr(config, name))
        return model

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.log_ent_coef is not None:
            self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], self.lr_schedule(1), fused=True)

    def steer(self, observations: Observation | Array, count: int) -> Array:
        """Latents for `count` envs, drawn as in training. DSRL is evaluated on these too, not on the actor's mean."""
        if self.num_timesteps >= self.learning_starts:
            return self.predict(observations)[0]
        # Unclipped, so that the warm-up is the base policy itself.
        return np.random.standard_normal((count, *self.action_space.shape)).astype(np.float32)  # type: ignore[misc]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        assert self._last_obs is not None
        latents = self.steer(self._last_obs, n_envs)
        return latents, self.policy.scale_action(latents)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take gradient steps. With an empty buffer, nothing changes."""
        if self.replay_buffer is None or not self.replay_buffer.size():
            return
        if self.normalise and not self._n_updates:
            warmup = self._batch(_WARMUP_SAMPLE)
            self.policy.normalise(warmup.observations, warmup.rewards, self.gamma)
        self.policy.set_training_mode(True)
        rate = self.lr_schedule(self._current_progress_remaining)
        update_learning_rate(self.critic.optimizer, rate)
        update_learning_rate(
            self.actor.optimizer, rate if self.actor_learning_rate is None else self.actor_learning_rate
        )
        self.critic.optimizer.param_groups[0]["weight_decay"] = self.weight_decay
        weights, targets = list(self.critic.parameters()), list(self.critic_target.parameters())
        figures: dict[str, Tensor] = {}
        for _ in range(gradient_steps):
            batch = self._batch(batch_size)
            observations = augment(batch.observations)
            figures |= self._train_critics(observations, batch)
            polyak_update(weights, targets, self.tau)
            if self._n_updates % self.actor_interval == 0:
                figures |= self._train_actor(observations)
            self._n_updates += 1
        for name, value in figures.items():
            self.logger.record(f"train/{name}", value.item())

    def _batch(self, size: int) -> ReplayBufferSamples:
        assert self.replay_buffer is not None
        return self.replay_buffer.sample(size, env=self._vec_normalize_env)

    def _train_critics(self, observations: PyTorchObs, batch: ReplayBufferSamples) -> dict[str, Tensor]:
        with torch.no_grad():
            following = augment(batch.next_observations)
            mean, log_std, _ = self.actor.get_action_dist_params(following)
            value = self.critic_target(following, torch.normal(mean, log_std.exp()).tanh()).mean(0)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            target = batch.rewards + (1 - batch.dones) * discounts * value
        values = self.critic(observations, batch.actions)
        _descend(self.critic.optimizer, loss := torch.nn.functional.mse_loss(values, target.expand_as(values)))
        return {"critic_loss": loss}

    def _train_actor(self, observations: PyTorchObs) -> dict[str, Tensor]:
        mean, log_std, _ = self.actor.get_action_dist_params(observations)
        actions = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)).tanh()
        entropy = (log_std + (1 + 1e-6 - actions.square()).log()).sum(1).mean() + _UNIT_ENTROPY * mean.shape[1]
        temperature = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()
        loss = -temperature * entropy - self.critic(observations, actions).mean() / self.critic.spread
        _descend(self.actor.optimizer, loss)
        if self.log_ent_coef is not None and self.ent_coef_optimizer is not None:
            self.log_ent_coef.grad = entropy.detach()[None] - float(self.target_entropy)
            self.ent_coef_optimizer.step()
        return {"actor_loss": loss, "ent_coef": temperature}


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    weights = optimizer.param_groups[0]["params"]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient.contiguous()  # The fused optimiser reads memory in order.
    optimizer.step()
