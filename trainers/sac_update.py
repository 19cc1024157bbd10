"""One gradient step of `EnsembleSAC`, as a function that `torch.compile` turns into a single graph."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor
from torch.optim.adam import adam

from verifier_rl.trainers.dsrl_networks import DsrlPolicy, augment

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)

type Figures = dict[str, Tensor]
type Update = Callable[[Learner, ReplayBufferSamples, Tensor, bool], Figures]


class AdamState(NamedTuple):
    """The tensors of a `torch.optim.Adam`. Stepping them steps the optimiser, which is saved with the model."""

    weights: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]
    rate: Tensor
    decay: float

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, rate: float, decay: float = 0.0) -> Self:
        """With this learning rate and decoupled weight decay."""
        optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
        weights = optimizer.param_groups[0]["params"]
        for weight in weights:
            if not optimizer.state[weight]:
                moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                optimizer.state[weight] = moments | {"step": weight.new_zeros(())}
        means, squares, steps = (
            [optimizer.state[x][key] for x in weights] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        return cls(weights, means, squares, steps, weights[0].new_tensor(rate), decay)

    def step(self, gradients: list[Tensor]) -> None:
        """Move the weights."""
        with torch.no_grad():
            adam(
                self.weights,
                [gradient.contiguous() for gradient in gradients],  # The fused kernel reads memory in order.
                self.means,
                self.squares,
                [],
                self.steps,
                foreach=False,
                fused=not torch.compiler.is_compiling(),
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.rate,
                weight_decay=self.decay,
                eps=1e-8,
                maximize=False,
            )


class Learner(NamedTuple):
    """All that a step reads and changes."""

    policy: DsrlPolicy
    critic: AdamState
    actor: AdamState
    temperature: AdamState | None
    """None for a fixed temperature."""
    log_temperature: Tensor
    settings: Tensor
    """The discount, tau and the target entropy. As a tensor, new values need no new graph."""


def update(learner: Learner, batch: ReplayBufferSamples, noise: Tensor, with_actor: bool) -> Figures:
    """Step the critics and their targets, and then the actor and its temperature. `noise` is [2, batch, action]."""
    policy = learner.policy
    gamma, tau, target_entropy = learner.settings.unbind()
    observations = augment(batch.observations)
    with torch.no_grad():
        following = augment(batch.next_observations)
        mean, log_std, _ = policy.actor.get_action_dist_params(following)
        value = policy.critic_target(following, (mean + log_std.exp() * noise[0]).tanh()).mean(0)
        target = batch.rewards + (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts) * value
    critic_loss = (policy.critic(observations, batch.actions) - target).square().mean()
    learner.critic.step(list(torch.autograd.grad(critic_loss, learner.critic.weights)))
    with torch.no_grad():
        for slow, fast in zip(policy.critic_target.parameters(), learner.critic.weights, strict=True):
            slow.lerp_(fast, tau)
    if not with_actor:
        return {"critic_loss": critic_loss.detach()}

    mean, log_std, _ = policy.actor.get_action_dist_params(observations)
    actions = (mean + log_std.exp() * noise[1]).tanh()
    entropy = (log_std + (1 + 1e-6 - actions.square()).log()).sum(1).mean() + _UNIT_ENTROPY * mean.shape[1]
    temperature = learner.log_temperature.detach().exp()
    actor_loss = -temperature * entropy - policy.critic(observations, actions).mean() / policy.critic.spread
    learner.actor.step(list(torch.autograd.grad(actor_loss, learner.actor.weights)))
    if learner.temperature is not None:
        learner.temperature.step([(entropy.detach() - target_entropy)[None]])
    return {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach(), "ent_coef": temperature}


@cache
def compiled_update() -> Update:
    """`update` as one graph, or as it is where the machine has no compiler."""
    try:
        torch.compile(torch.sin)(torch.zeros(2))
    except RuntimeError as error:
        warnings.warn(f"SAC's update runs uncompiled, and several times slower: {error!s:.200}", stacklevel=1)
        return update
    # Tracing `autograd.grad` has no public switch. Each size of network is a graph of its own.
    tracing_gradients = torch._dynamo.config.patch(trace_autograd_ops=True, recompile_limit=256)
    compiled: Update = tracing_gradients(torch.compile(update, fullgraph=True, dynamic=False))
    return compiled
