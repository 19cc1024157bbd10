"""Refuse, at load time, any architecture on which the prefix tree would give wrong scores."""

import sys
from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from verifier_rl.rewards.backends.local.engine import Engine, Trunk
from verifier_rl.rewards.backends.local.tree import Piece
from verifier_rl.rewards.errors import VerifierError

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens that a prompt may hold."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    # LongRoPE switches frequencies by a pass's largest position, so one long prompt would change its neighbours.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(getattr(text, "max_position_embeddings", sys.maxsize))


def check_against_plain(model: PreTrainedModel, engine: Engine, tokenize: Callable[[str], Piece]) -> None:
    """The second branch of a small tree must give the logits of the model's own forward pass."""
    refusal = f"The in-process back end cannot run {model.config.model_type} models"
    if unknown := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise VerifierError(f"{refusal}: it does not know {', '.join(sorted(unknown))} layers")
    root, first, second = map(tokenize, ["Water freezes at", " night, says the old red fox:", " zero degrees"])
    try:
        *_, (_, hidden) = engine.run([[root, first], [root, second]], Trunk())
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        raise VerifierError(f"{refusal}: {error}") from error
    tree = model.get_output_embeddings()(hidden[-1]).float()
    ids = torch.from_numpy(np.concatenate([root.ids, second.ids]))[None].to(model.device)
    # Through the class, since a trainer wraps the instance's forward in autocast.
    plain = type(model).forward(model, input_ids=ids, use_cache=False).logits[0, -1].float()
    if not (tree.to(plain.device) - plain).std() <= (0.01 if model.dtype == torch.float32 else 0.2) * plain.std():
        raise VerifierError(f"{refusal}: with shared prefixes, its logits differ from a plain forward pass")
