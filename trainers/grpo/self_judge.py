"""A verifier made from the frozen starting checkpoint of the policy in training."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.factory import with_analyst_and_cache
from verifier_rl.rewards.backends.local.backend import LocalBackend
from verifier_rl.rewards.backends.local.loading import load_weights
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.verifier import Verifier


def starting_checkpoint(trainer: Any, config: VerifierConfig) -> Verifier:
    """A LoRA policy lends its base weights. Any other is loaded again, so that a resumed run has the same judge."""
    if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
        raise VerifierError("A sharded policy cannot judge itself. Pass a verifier: VerifierReward(Verifier(...))")
    policy = trainer.accelerator.unwrap_model(trainer.model)
    settings: dict[str, Any] = {}
    if _base_is_untouched(policy):
        model, settings["frozen"] = policy.get_base_model(), partial(_without_adapter, policy)
    elif policy.config.name_or_path:
        model = load_weights(policy.config.name_or_path, str(trainer.accelerator.device), config.dtype)
    elif trainer.state.global_step == 0 and not hasattr(policy, "peft_config"):
        model = type(policy)(copy.deepcopy(policy.config)).to(policy.device, policy.dtype).eval().requires_grad_(False)
        model.load_state_dict(policy.state_dict())
    else:
        raise VerifierError("The policy has no checkpoint to judge it. Pass one: VerifierReward(Verifier(...))")
    backend = LocalBackend(model, trainer.processing_class, batch_tokens=config.batch_tokens, **settings)
    return Verifier.from_config(config, with_analyst_and_cache(backend, config))


def _base_is_untouched(policy: Any) -> bool:
    """PiSSA and its kin rewrite the base weights, and trained biases or output layers are not ours to read."""
    adapters = getattr(policy, "peft_config", {}).values()
    return (
        hasattr(policy, "disable_adapter")
        and all(getattr(c, "init_lora_weights", None) in (True, False, "gaussian") for c in adapters)
        and all(c.bias == "none" and not c.modules_to_save and not c.trainable_token_indices for c in adapters)
    )


@contextmanager
def _without_adapter(policy: Any) -> Iterator[None]:
    modes = {module: module.training for module in policy.modules()}
    try:
        with policy.eval().disable_adapter():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
