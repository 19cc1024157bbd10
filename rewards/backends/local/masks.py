"""Attention in which each token sees only its own path through a packed prefix tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from verifier_rl.rewards.backends.local.kernels import attention, to_device
from verifier_rl.rewards.backends.local.tree import Ints

TILE = 128
"""The queries, and the keys, in one tile of FlexAttention."""


@dataclass(frozen=True)
class Layout:
    """The tokens of a pass, after those that it keeps from earlier ones."""

    places: Ints
    """[3, tokens]: each token's first leaf, last leaf and depth."""
    start: int
    """The pass's first token."""
    window: int | None
    device: torch.device

    def blocks(self, queries: Ints, size: int) -> Iterator[tuple[Ints, NDArray[np.bool_]]]:
        """Runs of `size` queries, each with the keys that one of them may see."""
        first, last, _ = self.places
        for low in range(0, len(queries), size):
            block = queries[low : low + size]
            leaves = first[block]
            yield block, (first <= leaves.max()) & (last > leaves.min()) & (np.arange(len(first)) <= block[-1])


class DenseBlocks:
    """Blocks of queries, each with a copy of the keys that it needs and a mask over them. It runs anywhere."""

    def __init__(self, layout: Layout, queries: Ints, dtype: torch.dtype) -> None:
        device = layout.device
        places, order = to_device(layout.places, device), torch.arange(layout.places.shape[1], device=device)
        self._blocks = []
        for block, near in layout.blocks(queries, 128 if device.type == "cpu" else 512):
            rows, columns = selector(block, device), selector(np.flatnonzero(near), device)
            seen = _sees(places, order[rows, None], order[columns], layout.window)
            mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
            self._blocks.append((selector(block - layout.start, device), columns, mask))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[heads, tokens, size] in, [tokens, heads, size] out."""
        grouped = query.unflatten(0, (len(key), -1))
        output = query.new_zeros(query.shape[1], *grouped.shape[:2], value.shape[-1])
        for rows, columns, mask in self._blocks:
            mixed = attention(grouped[:, :, rows], key[:, columns], value[:, columns], mask, scale)
            output[rows] = mixed.permute(2, 0, 1, 3)
        return output.flatten(1, 2)


class SparseTiles:
    """All of a pass's queries in one FlexAttention kernel, which skips the tiles that none sees. For a GPU."""

    def __init__(self, layout: Layout) -> None:
        first, last, _ = layout.places
        order = np.arange(len(first))
        starts, some, whole = order[::TILE], [], []
        for block, near in layout.blocks(order[layout.start :], TILE):
            seen_by_all = (first <= first[block].min()) & (last > first[block].max()) & (order <= block[0])
            some.append(np.logical_or.reduceat(near, starts))
            whole.append(np.logical_and.reduceat(seen_by_all, starts) & (layout.window is None))
        self._window = layout.window
        tables = layout.places, *_listed(np.array(some) & ~np.array(whole)), *_listed(np.array(whole))
        self._tables = [to_device(table.astype(np.int32), layout.device) for table in tables]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[heads, tokens, size] in, [tokens, heads, size] out."""
        inputs = [x.transpose(0, 1).contiguous() for x in (query, key, value)]
        places, *lists = self._tables
        # Sizes that were merely equal in the first call would otherwise be compiled as equal.
        for tensor in (*inputs, *lists):
            torch._dynamo.mark_dynamic(tensor, 0)
        for tensor in (places, *lists[1::2]):
            torch._dynamo.mark_dynamic(tensor, 1)
        return _compiled_flex()(*inputs, places, lists, scale, self._window)


def selector(indices: Ints, device: torch.device) -> Tensor | slice:
    """A slice, which copies nothing, where the indices have no gaps."""
    if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return to_device(indices, device)


def _sees(places: Tensor, query: Tensor, key: Tensor, window: int | None) -> Tensor:
    leaf = places[0, query]
    seen = (key <= query) & (places[0, key] <= leaf) & (leaf < places[1, key])
    return seen if window is None else seen & (places[2, query] - places[2, key] < window)


def _listed(tiles: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """For each row, how many tiles are set, and the columns with theirs first."""
    return tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")


def _flex(
    query: Tensor, key: Tensor, value: Tensor, places: Tensor, lists: list[Tensor], scale: float, window: int | None
) -> Tensor:
    own_places = torch.arange(len(key) - len(query), len(key), device=key.device, dtype=torch.int32)
    counts, columns, whole_counts, whole_columns = (table[None, None] for table in lists)
    mask = BlockMask.from_kv_blocks(
        counts,
        columns,
        whole_counts,
        whole_columns,
        TILE,
        lambda batch, head, row, column: _sees(places, own_places[row], column, window),
        seq_lengths=(len(query), len(key)),
        compute_q_blocks=False,
    )
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(_flex, dynamic=False, fullgraph=True)
