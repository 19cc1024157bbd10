"""SAC as DSRL runs it."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.utils import polyak_update, update_learning_rate
from torch import Tensor

from verifier_rl.configs.robot import SacConfig
from verifier_rl.trainers.dsrl_networks import DsrlPolicy, Encoder, augment


class DsrlSAC(SAC):
    """Unlike stock SAC, it reduces the critics by their mean, backs up no entropy, augments images, gives the actor
    its own learning rate, and warms up on the Gaussian noise that the base policy was trained with.
    """

    actor_learning_rate: float

    @classmethod
    def build(cls, env: Any, config: SacConfig, gamma: float, **settings: Any) -> "DsrlSAC":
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
            target_entropy=-env.action_space.shape[0] / 2,
            policy_kwargs={
                "net_arch": list(config.hidden),
                "n_critics": config.critics,
                "features_extractor_class": Encoder,
                "features_extractor_kwargs": {"scale": config.state_scale},
                "optimizer_kwargs": {"fused": True},
            },
            **settings,
        )
        model.actor_learning_rate = config.actor_learning_rate
        return model

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        if self.num_timesteps >= learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        # Unclipped, so that the warm-up is the base policy itself.
        latents = np.random.standard_normal((n_envs, *self.action_space.shape)).astype(np.float32)  # type: ignore[misc]
        return latents, self.policy.scale_action(latents)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        assert self.replay_buffer is not None
        assert self.log_ent_coef is not None
        self.policy.set_training_mode(True)
        update_learning_rate(self.actor.optimizer, self.actor_learning_rate)
        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            if not len(batch.rewards):
                return
            observations, following = augment(batch.observations), augment(batch.next_observations)
            with torch.no_grad():
                value = self.critic_target(following, self.actor(following)).mean(0)
                discounts = self.gamma if batch.discounts is None else batch.discounts
                target = batch.rewards + (1 - batch.dones) * discounts * value
            critic_loss = (self.critic(observations, batch.actions) - target).square().mean()
            _descend(self.critic.optimizer, critic_loss)
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)

            actions, log_prob = self.actor.action_log_prob(observations)
            temperature = self.log_ent_coef.detach().exp()
            actor_loss = (temperature * log_prob).mean() - self.critic(observations, actions).mean()
            _descend(self.actor.optimizer, actor_loss)
            _descend(
                self.ent_coef_optimizer, -self.log_ent_coef * (log_prob.detach().mean() + float(self.target_entropy))
            )
            self._n_updates += 1
        for name, value in {"critic_loss": critic_loss, "actor_loss": actor_loss, "ent_coef": temperature}.items():
            self.logger.record(f"train/{name}", value.item())


def _descend(optimizer: Any, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
