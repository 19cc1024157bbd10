"""A transformers decoder's token mixing, taught to run on a packed prefix tree."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from verifier_rl.rewards.backends.local.kernels import attention
from verifier_rl.rewards.backends.local.tree import Ints, Node
from verifier_rl.rewards.errors import VerifierError

_Block = tuple[Tensor | slice, Tensor | slice, Tensor]
"""Rows of queries, their keys, and the mask between them."""

_NAME = "verifier_rl_tree"
_current: ContextVar[Pass] = ContextVar("pass")


@dataclass(frozen=True)
class Past:
    """The keys and values that later tokens still need. It is never changed in place."""

    places: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    """Each token's first leaf, last leaf and depth."""
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Pass:
    """One forward pass over nodes packed end to end. `kept` holds what leaves from `next_leaf` on attend to.

    In `last_layer`, attention and the MLP run only for each node's last token, which alone is `read`.
    """

    def __init__(
        self, nodes: Sequence[Node], past: Past, next_leaf: int, device: torch.device, last_layer: int | None
    ) -> None:
        self.nodes, self._past, self._device, self.last_layer = nodes, past, device, last_layer
        self.sizes = [len(node.piece.ids) for node in nodes]
        self._read = np.cumsum(self.sizes) - 1
        self.read = torch.from_numpy(self._read).to(device)
        places = np.repeat([(node.first, node.last, node.depth) for node in nodes], self.sizes, axis=0).T
        places[2] += np.concatenate([np.arange(size) for size in self.sizes])
        self._places = np.concatenate([past.places, places], axis=1)
        keep = np.flatnonzero(self._places[1] > next_leaf)
        self._keep = self._selector(keep)
        self.kept = Past(self._places[:, keep])
        self._blocks: dict[tuple[int | None, bool], list[_Block]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        key, value = key[0], value[0]
        if layer in self._past.layers:
            old_key, old_value = self._past.layers[layer]
            key, value = torch.cat([old_key, key], dim=1), torch.cat([old_value, value], dim=1)
        self.kept.layers[layer] = (key[:, self._keep], value[:, self._keep])
        plan = window, layer == self.last_layer
        if plan not in self._blocks:
            self._blocks[plan] = list(self._plan(*plan, query.dtype))
        grouped = query[0].unflatten(0, (len(key), -1))
        output = query.new_zeros(query.shape[2], *grouped.shape[:2], value.shape[-1])
        for rows, columns, mask in self._blocks[plan]:
            mixed = attention(grouped[:, :, rows], key[:, columns], value[:, columns], mask, scale)
            output[rows] = mixed.permute(2, 0, 1, 3)
        return output.flatten(1, 2)[None]

    def _plan(self, window: int | None, only_read: bool, dtype: torch.dtype) -> Iterator[_Block]:
        """Blocks of queries, each with only the keys that one of them sees."""
        start = self._past.places.shape[1]
        first, last, _ = self._places
        firsts, lasts, depths = torch.from_numpy(self._places).to(self._device)
        order = torch.arange(len(first), device=self._device)
        wanted = start + (self._read if only_read else np.arange(sum(self.sizes)))
        step = 128 if self._device.type == "cpu" else 1024
        for low in range(0, len(wanted), step):
            block = wanted[low : low + step]
            stop = block[-1] + 1
            near = (first[:stop] <= first[block].max()) & (last[:stop] > first[block].min())
            rows, columns = self._selector(block), self._selector(np.flatnonzero(near))
            leaf = firsts[rows, None]
            seen = (order[columns] <= order[rows, None]) & (firsts[columns] <= leaf) & (leaf < lasts[columns])
            if window is not None:
                seen &= depths[rows, None] - depths[columns] < window
            yield self._selector(block - start), columns, torch.where(seen, 0.0, -torch.inf).to(dtype)

    def _selector(self, indices: Ints) -> Tensor | slice:
        """A slice, which copies nothing, where the indices have no gaps."""
        if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
            return slice(int(indices[0]), int(indices[-1]) + 1)
        return torch.from_numpy(indices).to(self._device)


class _TreeRecurrence(torch.nn.Module):
    """Linear attention obeys no mask, so each node runs alone, from a copy of its parent's state."""

    def __init__(self, mixer: Any, config: transformers.PreTrainedConfig) -> None:
        super().__init__()
        self.mixer, self.cache = mixer, transformers.DynamicCache(config=config)
        self.empty = self.cache.layers[mixer.layer_idx]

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

    def forward(self, hidden: Tensor) -> Tensor:
        read = _current.get().read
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
        yield
    finally:
        _current.reset(token)
        config._attn_implementation = before
        for original in originals:
            setattr(*original)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise VerifierError(f"{type(module).__name__} uses {feature}, which the in-process back end lacks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _current.get().attend(module.layer_idx, query, key, value, scale, options.get("sliding_window")), None


transformers.AttentionInterface.register(_NAME, _attention)
