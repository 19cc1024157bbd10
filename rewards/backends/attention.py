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

from verifier_rl.rewards.backends.tree import Ints, Node
from verifier_rl.rewards.errors import VerifierError

_NAME = "verifier_rl_tree"
_current: ContextVar["Pass"] = ContextVar("pass")


@dataclass(frozen=True)
class Past:
    """The keys and values that later tokens still need. It is never changed in place."""

    places: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    """Each token's first leaf, last leaf and depth."""
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Pass:
    """One forward pass over nodes packed end to end. `kept` holds what leaves from `next_leaf` on attend to."""

    def __init__(self, nodes: Sequence[Node], past: Past, next_leaf: int, device: torch.device) -> None:
        self.nodes, self._past, self._device = nodes, past, device
        self.sizes = [len(node.piece.ids) for node in nodes]
        places = np.repeat([(node.first, node.last, node.depth) for node in nodes], self.sizes, axis=0).T
        places[2] += np.concatenate([np.arange(size) for size in self.sizes])
        self._places = np.concatenate([past.places, places], axis=1)
        keep = np.flatnonzero(self._places[1] > next_leaf)
        self._keep = self._selector(keep)
        self.kept = Past(self._places[:, keep])
        self._blocks: dict[int | None, list[tuple[slice, Tensor | slice, Tensor]]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        key, value = key[0], value[0]
        if layer in self._past.layers:
            old_key, old_value = self._past.layers[layer]
            key, value = torch.cat([old_key, key], dim=1), torch.cat([old_value, value], dim=1)
        self.kept.layers[layer] = (key[:, self._keep], value[:, self._keep])
        if window not in self._blocks:
            self._blocks[window] = list(self._plan(window, query.dtype))
        # Key heads become the batch, and the query heads that share one see it through a stride of zero.
        grouped = query[0].unflatten(0, (len(key), -1))
        output = query.new_empty(query.shape[2], *grouped.shape[:2], value.shape[-1])
        for rows, columns, mask in self._blocks[window]:
            keys, values = (x[:, columns][:, None].expand(-1, grouped.shape[1], -1, -1) for x in (key, value))
            mixed = torch.nn.functional.scaled_dot_product_attention(
                grouped[:, :, rows], keys, values, mask, scale=scale
            )
            output[rows] = mixed.permute(2, 0, 1, 3)
        return output.flatten(1, 2)[None]

    def _plan(self, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor | slice, Tensor]]:
        """Blocks of queries, each with only the keys that one of them sees."""
        first, last, depth = self._places
        start = self._past.places.shape[1]
        step = 256 if self._device.type == "cpu" else 1024
        for low in range(start, len(first), step):
            rows = np.arange(low, min(low + step, len(first)))[:, None]
            stop = low + len(rows)
            columns = np.flatnonzero((first[:stop] <= first[rows].max()) & (last[:stop] > first[rows].min()))
            seen = (columns <= rows) & (first[columns] <= first[rows]) & (first[rows] < last[columns])
            if window is not None:
                seen &= depth[rows] - depth[columns] < window
            mask = torch.zeros(seen.shape, dtype=dtype, device=self._device)
            mask.masked_fill_(torch.from_numpy(~seen).to(self._device), -torch.inf)
            yield slice(low - start, stop - start), self._selector(columns), mask

    def _selector(self, indices: Ints) -> Tensor | slice:
        """A slice, which copies nothing, where the indices are a prefix."""
        if len(indices) and indices[-1] == len(indices) - 1:
            return slice(len(indices))
        return torch.from_numpy(indices).to(self._device)


class _TreeRecurrence(torch.nn.Module):
    """Linear attention obeys no mask, so each node runs alone, from a copy of its parent's state."""

    def __init__(self, mixer: Any, config: Any) -> None:
        super().__init__()
        self.mixer, self.cache = mixer, transformers.DynamicCache(config=config)
        self.empty = self.cache.layers[mixer.layer_idx]

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        current, layer = _current.get(), self.mixer.layer_idx
        outputs = []
        for node, tokens in zip(current.nodes, hidden_states.split(current.sizes, dim=1), strict=True):
            state = copy.deepcopy(node.parent.states[layer] if node.parent else self.empty)
            self.cache.layers[layer] = state
            outputs.append(self.mixer(tokens, self.cache))
            node.states[layer] = state
        return torch.cat(outputs, dim=1)


@contextmanager
def tree_mixing(decoder: Any, current: Pass) -> Iterator[None]:
    """Run the decoder on a pass. It is put back afterwards, since a trainer may share it."""
    config = decoder.config
    mixers = {layer: layer.linear_attn for layer in getattr(decoder, "layers", ()) if hasattr(layer, "linear_attn")}
    before, token = config._attn_implementation, _current.set(current)
    try:
        config._attn_implementation = _NAME
        for layer, mixer in mixers.items():
            layer.linear_attn = _TreeRecurrence(mixer, config)
        yield
    finally:
        _current.reset(token)
        config._attn_implementation = before
        for layer, mixer in mixers.items():
            layer.linear_attn = mixer


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise VerifierError(f"{type(module).__name__} uses {feature}, which the in-process back end lacks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _current.get().attend(module.layer_idx, query, key, value, scale, options.get("sliding_window")), None


transformers.AttentionInterface.register(_NAME, _attention)
