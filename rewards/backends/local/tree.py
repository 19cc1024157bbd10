"""Prompts as a prefix tree, so that what they share is computed once."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from verifier_rl.rewards.scoring.evidence import Image

Ints = NDArray[np.int64]
EVERY_LEAF = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of tokens. Pieces with equal keys are the same piece."""

    key: Hashable
    ids: Ints
    image: Image | None = None
    """Its embeddings replace those of the tokens."""
    offsets: Ints | None = None
    """[3, tokens] rotary positions from the piece's start, where they do not simply count up."""

    def positions(self) -> Ints:
        """[3, tokens] rotary positions from the piece's start."""
        return np.broadcast_to(np.arange(len(self.ids)), (3, len(self.ids))) if self.offsets is None else self.offsets


@dataclass(eq=False, slots=True)
class Node:
    """A piece at one place in the tree.

    Leaves are numbered depth first, and a node lies on the path to leaves `first` to `last` - 1. So one token attends
    to an earlier one exactly when its `first` falls in the other's range.
    """

    piece: Piece
    parent: Node | None
    first: int = 0
    last: int = EVERY_LEAF
    depth: int = field(init=False)
    """Tokens before this node on its path."""
    position: int = field(init=False)
    """The rotary position of its first token."""
    ends: list[int] = field(default_factory=list)
    """The sequences that end here."""
    states: dict[int, Any] = field(default_factory=dict)
    """Each recurrent layer's state after this node."""

    def __post_init__(self) -> None:
        self.depth = self.position = 0
        if (parent := self.parent) is not None:
            ids, offsets = parent.piece.ids, parent.piece.offsets
            self.depth = parent.depth + len(ids)
            self.position = parent.position + (len(ids) if offsets is None else int(offsets.max()) + 1)


def build_tree(sequences: Iterable[Sequence[Piece]], root: Node | None, *, merge: bool = True) -> list[Node]:
    """The nodes below `root`, depth first. Without `merge`, each sequence keeps a leaf of its own."""
    children: dict[Node | None, dict[Hashable, Node]] = {}
    for index, pieces in enumerate(sequences):
        node = root
        for count, piece in enumerate(pieces, 1):
            key = piece.key if merge or count < len(pieces) else index
            siblings = children.setdefault(node, {})
            if key not in siblings:
                siblings[key] = Node(piece, node)
            node = siblings[key]
        assert node is not None
        node.ends.append(index)

    order: list[Node] = []
    leaves = 0
    stack = [(node, False) for node in reversed(children.get(root, {}).values())]
    while stack:
        node, closing = stack.pop()
        if closing:
            leaves += node not in children
            node.last = leaves
        else:
            node.first = leaves
            order.append(node)
            stack += [(node, True), *((child, False) for child in reversed(children.get(node, {}).values()))]
    return order


def batches(nodes: Iterable[Node], budget: int) -> Iterator[list[Node]]:
    """Consecutive nodes with at most `budget` tokens in all. A larger node goes alone."""
    batch: list[Node] = []
    size = 0
    for node in nodes:
        if batch and size + len(node.piece.ids) > budget:
            yield batch
            batch, size = [], 0
        batch.append(node)
        size += len(node.piece.ids)
    if batch:
        yield batch
