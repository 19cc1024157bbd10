"""SAC with an ensemble of normalised critics, and an update that compiles."""

from typing import Any, Self

import torch
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import GymEnv

from verifier_rl.configs.robot import SacConfig
from verifier_rl.trainers.dsrl_networks import DsrlPolicy
from verifier_rl.trainers.sac_update import AdamState, Figures, Learner, compiled_update, update

_WARMUP_SAMPLE = 1024


class EnsembleSAC(SAC):
    """The learner of the presets. `build` makes one from a `SacConfig`; the constructor takes SAC's own arguments.

    Unlike stock SAC, it reduces the critics by their mean, backs up no entropy, augments images, gives the actor its
    own learning rate, and scales the state and the critics' output by the warm-up's data.

    Example:
        ```python
        EnsembleSAC.build(env, SacConfig(updates=2, critics=2, compile=True), gamma=0.9).learn(100_000)
        ```
    """

    policy_aliases = dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), DsrlPolicy)
    policy: DsrlPolicy
    actor_learning_rate: float | None = None
    """Unset: the critics'."""
    actor_interval = SacConfig.actor_interval
    weight_decay = SacConfig.weight_decay
    normalise = SacConfig.normalise
    compile = SacConfig.compile

    @classmethod
    def build(cls, env: GymEnv, config: SacConfig, gamma: float, **settings: Any) -> Self:
        """`gamma` is the discount per step of `env`. `settings` go to SAC, such as `replay_buffer_class` and `seed`."""
        settings.setdefault("n_steps", config.n_steps)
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
            policy_kwargs={"net_arch": list(config.hidden), "n_critics": config.critics},
            **settings,
        )
        for name in ("actor_learning_rate", "actor_interval", "weight_decay", "normalise", "compile"):
            setattr(model, name, getattr(config, name))
        return model

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take gradient steps. With an empty buffer, nothing changes."""
        buffer, env = self.replay_buffer, self._vec_normalize_env
        if buffer is None or not buffer.size():
            return
        if self.normalise and not self._n_updates:
            warmup = buffer.sample(_WARMUP_SAMPLE, env)
            self.policy.normalise(warmup.observations, warmup.rewards, self.gamma**self.n_steps)
        learner, step = self._learner(), compiled_update() if self.compile else update
        figures: Figures = {}
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, env)
            noise = torch.randn(2, *batch.actions.shape, device=self.device)
            figures |= step(learner, batch, noise, self._n_updates % self.actor_interval == 0)
            self._n_updates += 1
        for name, value in figures.items():
            self.logger.record(f"train/{name}", value.item())

    def _learner(self) -> Learner:
        rate = self.lr_schedule(self._current_progress_remaining)
        optimizer = self.ent_coef_optimizer
        return Learner(
            self.policy,
            AdamState.of(self.critic.optimizer, rate, self.weight_decay),
            AdamState.of(self.actor.optimizer, rate if self.actor_learning_rate is None else self.actor_learning_rate),
            None if optimizer is None else AdamState.of(optimizer, rate),
            self.ent_coef_tensor.log() if self.log_ent_coef is None else self.log_ent_coef,
            torch.tensor([self.gamma, self.tau, float(self.target_entropy)], device=self.device),
        )
