"""A verifier made from the frozen starting checkpoint of the policy in training."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.local.backend import LocalBackend
from verifier_rl.rewards.backends.local.loading import load_weights
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.verifier import Verifier

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel
    from trl import GRPOTrainer, RLOOTrainer


def starting_checkpoint(trainer: GRPOTrainer | RLOOTrainer, config: VerifierConfig) -> Verifier:
    """Makes a verifier of the trainer's policy, as it was before training.

    A LoRA policy lends its base weights. Any other is loaded again, so that a resumed run has the same judge.
    """
    if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
        raise VerifierError("A sharded policy cannot judge itself. Pass a verifier: VerifierReward(Verifier(...))")
    if config.model is not None or config.base_url is not None:
        warnings.warn(
            "The policy judges itself, so self_judge's model and base_url are not used. "
            "For another judge, pass a verifier: VerifierReward(Verifier(...))",
            stacklevel=1,
        )
    policy = trainer.accelerator.unwrap_model(trainer.model)
    frozen: Callable[[], AbstractContextManager[None]] = nullcontext
    if _base_is_untouched(policy):
        model = policy.get_base_model()
        frozen = partial(_without_adapter, policy)
    elif policy.config.name_or_path:
        model = load_weights(policy.config.name_or_path, str(trainer.accelerator.device), config.dtype)
    elif trainer.state.global_step == 0 and not hasattr(policy, "peft_config"):
        model = type(policy)(copy.deepcopy(policy.config)).to(policy.device, policy.dtype).eval().requires_grad_(False)
        model.load_state_dict(policy.state_dict())
    else:
        raise VerifierError("The policy has no checkpoint to judge it. Pass one: VerifierReward(Verifier(...))")
    backend = LocalBackend(model, trainer.processing_class, batch_tokens=config.batch_tokens, frozen=frozen)
    return Verifier.from_config(config, backend)


def _base_is_untouched(policy: PreTrainedModel | PeftModel) -> bool:
    """PiSSA and its kin rewrite the base weights, and trained biases or output layers are not ours to read."""
    adapters = getattr(policy, "peft_config", {}).values()
    return (
        hasattr(policy, "disable_adapter")
        and all(getattr(c, "init_lora_weights", None) in (True, False, "gaussian") for c in adapters)
        and all(c.bias == "none" and not c.modules_to_save and not c.trainable_token_indices for c in adapters)
    )


@contextmanager
def _without_adapter(policy: PeftModel) -> Iterator[None]:
    modes = {module: module.training for module in policy.modules()}
    try:
        with policy.eval().disable_adapter():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
