"""Run a prefix tree through a decoder, within a budget of tokens per forward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.local.attention import Pass, Past, tree_mixing
from verifier_rl.rewards.backends.local.kernels import fast_products, to_device
from verifier_rl.rewards.backends.local.tree import EVERY_LEAF, Node, Piece, batches, build_tree
from verifier_rl.rewards.backends.local.vision import Vision
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Image

_KEEP_ALL = -1
_SMALLEST_BUDGET = 64


class Budgeted(Protocol):
    """Runs a model on at most `budget` tokens at a time."""

    budget: int


def retry_on_oom[T](runner: Budgeted, job: Callable[[], T]) -> T:
    """When device memory runs out, halve the runner's `budget` and call the job again, to finish what is left."""
    while True:
        try:
            return job()
        except torch.OutOfMemoryError as error:
            if runner.budget <= _SMALLEST_BUDGET:
                raise VerifierError(f"Out of memory even at {runner.budget} tokens a pass") from error
            runner.budget //= 2


@dataclass(frozen=True)
class Trunk:
    """A computed prefix that further sequences continue."""

    pieces: tuple[Piece, ...] = ()
    tip: Node | None = None
    past: Past = field(default_factory=Past)


class Engine:
    """Runs sequences of pieces through a model's decoder as one prefix tree, `budget` tokens at a time."""

    def __init__(self, model: PreTrainedModel, vision: Vision | None, budget: int | None, usage: Usage) -> None:
        self.decoder, self.device = model.get_decoder(), model.get_input_embeddings().weight.device
        self.vision, self.usage = vision, usage
        self.budget = budget or (1024 if self.device.type == "cpu" else 8192)
        layers = getattr(self.decoder, "layers", ())
        gated = layers and hasattr(getattr(layers[-1], "mlp", None), "gate_proj")  # Others take or return more.
        self.last_layer = len(layers) - 1 if gated else None
        self._sparse = False

    def compile(self) -> None:
        """Compile each layer around its attention, and on a CUDA GPU the attention too, once for all shapes."""
        for layer in self.decoder.layers:
            layer.compile(dynamic=True)
        self._sparse = self.device.type == "cuda"

    def run(self, sequences: Sequence[Sequence[Piece]], trunk: Trunk) -> Iterator[tuple[list[int], Tensor]]:
        """Some sequences' indices and their last hidden states, until all are done.

        The tree goes depth first, so between passes only the keys and values of the current path are held.
        """
        nodes = build_tree(map(self._within_budget, sequences), trunk.tip)
        for batch, hidden, _ in self._passes(nodes, trunk.past, keep_all=False):
            if ends := [(index, row) for row, node in enumerate(batch) for index in node.ends]:
                yield [index for index, _ in ends], hidden[[row for _, row in ends]]

    def extend(self, trunk: Trunk, pieces: Sequence[Piece]) -> Trunk:
        """The trunk for `pieces`, computing only what `trunk` does not hold."""
        if [piece.key for piece in pieces[: len(trunk.pieces)]] != [piece.key for piece in trunk.pieces]:
            trunk = Trunk()
        tip, past, nodes = trunk.tip, trunk.past, []
        for piece in self._within_budget(pieces[len(trunk.pieces) :]):
            tip = Node(piece, tip)
            nodes.append(tip)
        for _, _, kept in self._passes(nodes, past, keep_all=True):
            past = kept
        if tip is not None:
            tip.parent = None  # Frees the recurrent states further up.
        return Trunk(tuple(pieces), tip, past)

    def generate(
        self, sequences: Sequence[Sequence[Piece]], trunk: Trunk, pick: Callable[[list[int], Tensor], list[int | None]]
    ) -> None:
        """Continue all sequences at once. `pick` gives each one's next token from its hidden state, or None to stop."""
        nodes = build_tree(map(self._within_budget, sequences), trunk.tip, merge=False)
        past = trunk.past
        while nodes:
            tips, states = [], []
            for batch, hidden, kept in self._passes(nodes, past, keep_all=True):
                rows = [row for row, node in enumerate(batch) if node.ends]
                tips += [batch[row] for row in rows]
                states.append(hidden[rows])
                past = kept
            for tip in tips:
                tip.parent = None
            tokens = pick([tip.ends[0] for tip in tips], torch.cat(states))
            nodes = [
                Node(Piece(token, np.array([token])), tip, tip.first, tip.last, ends=tip.ends)
                for tip, token in zip(tips, tokens, strict=True)
                if token is not None
            ]

    def _within_budget(self, pieces: Sequence[Piece]) -> list[Piece]:
        cut: list[Piece] = []
        for piece in pieces:
            if piece.image is not None or len(piece.ids) <= self.budget:
                cut.append(piece)
            else:
                starts = range(0, len(piece.ids), self.budget)
                cut += [Piece((piece.key, start), piece.ids[start : start + self.budget]) for start in starts]
        return cut

    def _passes(self, nodes: list[Node], past: Past, keep_all: bool) -> Iterator[tuple[list[Node], Tensor, Past]]:
        """Each batch of nodes, the hidden state at the end of each node, and what was kept."""
        uses = Counter(node.piece.image for node in nodes if node.piece.image)
        encoded: dict[Image, Tensor] = {}
        held: list[Node] = []
        for batch, following in pairwise([*batches(nodes, self.budget), []]):
            if keep_all:
                next_leaf = _KEEP_ALL
            elif following:
                next_leaf = following[0].first
            else:
                next_leaf = EVERY_LEAF
            images = [node.piece.image for node in batch if node.piece.image]
            encoded |= self._encode([image for image in dict.fromkeys(images) if image not in encoded])
            current = Pass(batch, past, next_leaf, self.last_layer, self._sparse)
            hidden = self._forward(current, [encoded[image] for image in images])
            past = current.kept
            uses.subtract(images)
            encoded = {image: tokens for image, tokens in encoded.items() if uses[image]}
            if not keep_all:
                held += batch
                for node in held:
                    if node.last <= next_leaf:
                        node.states.clear()
                held = [node for node in held if node.states]
            yield batch, hidden, past

    def _encode(self, images: list[Image]) -> dict[Image, Tensor]:
        if self.vision is None:
            return {}
        by_grid = defaultdict(list)
        for image in images:
            by_grid[self.vision.grid(image)].append(image)
        self.usage.images += len(images)
        return {
            image: tokens
            for same in by_grid.values()
            for image, tokens in zip(same, self.vision.encode(same), strict=True)
        }

    def _forward(self, current: Pass, images: list[Tensor]) -> Tensor:
        nodes = current.nodes
        ids = self._tensor(np.concatenate([node.piece.ids for node in nodes]))[None]
        positions = self._tensor(np.concatenate([node.position + node.piece.positions() for node in nodes], axis=1))
        embeddings = self.decoder.get_input_embeddings()(ids)
        extras: dict[str, Any] = {}
        if images:
            visual = self._tensor(np.repeat([node.piece.image is not None for node in nodes], current.sizes))[None]
            replacements, *deeper = torch.cat(images, dim=1).to(self.device)
            embeddings[visual] = replacements.to(embeddings.dtype)
            if deeper:
                extras = {"visual_pos_masks": visual, "deepstack_visual_embeds": deeper}
        positions = positions[:, None] if self.vision and self.vision.three_axes else positions[:1]
        with tree_mixing(self.decoder, current), fast_products(embeddings):
            output = self.decoder(inputs_embeds=embeddings, position_ids=positions, use_cache=False, **extras)
        self.usage.computed_tokens += ids.numel()
        states: Tensor = output.last_hidden_state[0]
        return states[current.read(states.device)]

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return to_device(array, self.device)
