"""A transformers decoder's token mixing, taught to run on a packed prefix tree."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor

from verifier_rl.rewards.backends.local.kernels import attention_for_any_shape, to_device
from verifier_rl.rewards.backends.local.masks import TILE, DenseBlocks, Layout, SparseTiles, selector
from verifier_rl.rewards.backends.local.tree import Ints, Node
from verifier_rl.rewards.errors import VerifierError

_NAME = "verifier_rl_tree"
_current: ContextVar[Pass] = ContextVar("pass")


def _uncompiled[F](function: F) -> F:
    """A compiled layer calls it as it is, since the tree differs in every pass."""
    return cast(F, torch.compiler.disable(function))


@dataclass(frozen=True)
class Past:
    """The keys and values that later tokens still need. It is never changed in place."""

    places: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    """Each token's first leaf, last leaf and depth."""
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Pass:
    """One forward pass over nodes packed end to end. `kept` holds what leaves from `next_leaf` on attend to.

    In `last_layer`, attention and the MLP run only for each node's last token, which alone is `read`. With
    `sparse`, a long pass attends through a compiled kernel.
    """

    def __init__(self, nodes: Sequence[Node], past: Past, next_leaf: int, last_layer: int | None, sparse: bool) -> None:
        self.nodes, self._past, self.last_layer = nodes, past, last_layer
        self.sizes = [len(node.piece.ids) for node in nodes]
        self._read = np.cumsum(self.sizes) - 1
        # A model's layers may lie on several devices, and each needs its own indices and masks.
        self.read = cache(partial(to_device, self._read))
        self._sparse = sparse and sum(self.sizes) > TILE
        places = np.repeat([(node.first, node.last, node.depth) for node in nodes], self.sizes, axis=0).T
        places[2] += np.concatenate([np.arange(size) for size in self.sizes])
        self._places = np.concatenate([past.places, places], axis=1)
        keep = np.flatnonzero(self._places[1] > next_leaf)
        self._keep = cache(partial(selector, keep))
        self.kept = Past(self._places[:, keep])
        self._masks: dict[tuple[int | None, bool, torch.device], DenseBlocks | SparseTiles] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if layer in self._past.layers:
            old_key, old_value = self._past.layers[layer]
            key, value = torch.cat([old_key, key]), torch.cat([old_value, value])
        keep = self._keep(key.device)
        self.kept.layers[layer] = (key[keep], value[keep])
        kind = window, layer == self.last_layer, key.device
        if kind not in self._masks:
            self._masks[kind] = self._mask(*kind, query.dtype)
        output = self._masks[kind].attend(query[0], key.transpose(0, 1), value.transpose(0, 1), scale)[None]
        # A compiled layer would otherwise be compiled again for each shape of tensor that this is a view of.
        return output if output.requires_grad else output.detach()

    def _mask(
        self, window: int | None, only_read: bool, device: torch.device, dtype: torch.dtype
    ) -> DenseBlocks | SparseTiles:
        layout = Layout(self._places, self._past.places.shape[1], window, device)
        if self._sparse:
            return SparseTiles(layout)
        return DenseBlocks(layout, layout.start + (self._read if only_read else np.arange(sum(self.sizes))), dtype)


class _TreeRecurrence(torch.nn.Module):
    """Linear attention obeys no mask, so each node runs alone, from a copy of its parent's state."""

    def __init__(self, mixer: Any, config: transformers.PreTrainedConfig) -> None:
        super().__init__()
        self.mixer, self.cache = mixer, transformers.DynamicCache(config=config)
        self.empty = self.cache.layers[mixer.layer_idx]

    @_uncompiled
    def forward(self, hidden_states: Tensor, **_: object) -> Tensor:
        current, layer = _current.get(), self.mixer.layer_idx
        outputs = []
        for node, tokens in zip(current.nodes, hidden_states.split(current.sizes, dim=1), strict=True):
            state = copy.deepcopy(node.parent.states[layer] if node.parent else self.empty)
            self.cache.layers[layer] = state
            outputs.append(self.mixer(tokens, self.cache))
            node.states[layer] = state
        return torch.cat(outputs, dim=1)


class _AtReadTokens(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    @_uncompiled
    def forward(self, hidden: Tensor) -> Tensor:
        read = _current.get().read(hidden.device)
        return torch.zeros_like(hidden).index_copy_(1, read, self.inner(hidden[:, read]))


@contextmanager
def tree_mixing(decoder: transformers.PreTrainedModel, current: Pass) -> Iterator[None]:
    """Run the decoder on a pass. It is put back afterwards, since a trainer may share it."""
    config = decoder.config
    swaps: list[tuple[torch.nn.Module, str, torch.nn.Module]] = [
        (layer, "linear_attn", _TreeRecurrence(layer.linear_attn, config))
        for layer in getattr(decoder, "layers", ())
        if hasattr(layer, "linear_attn")
    ]
    if current.last_layer is not None:
        last = decoder.layers[current.last_layer]
        swaps.append((last, "mlp", _AtReadTokens(last.mlp)))
    originals = [(layer, name, getattr(layer, name)) for layer, name, _ in swaps]
    before, token = config._attn_implementation, _current.set(current)
    try:
        config._attn_implementation = _NAME
        for swap in swaps:
            setattr(*swap)
        with attention_for_any_shape():
            yield
    finally:
        _current.reset(token)
        config._attn_implementation = before
        for original in originals:
            setattr(*original)


@_uncompiled
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise VerifierError(f"{type(module).__name__} uses {feature}, which the in-process back end lacks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _current.get().attend(module.layer_idx, query, key, value, scale, options.get("sliding_window")), None


transformers.AttentionInterface.register(_NAME, _attention)
