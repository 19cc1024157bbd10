"""What a head sees: a model's inner states for a frame, or for a piece of text in its context."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from verifier_rl.rewards.backends.base import Memory, Usage
from verifier_rl.rewards.backends.local.attention import Pass
from verifier_rl.rewards.backends.local.compatibility import check_against_plain, context_length
from verifier_rl.rewards.backends.local.engine import Engine, Trunk
from verifier_rl.rewards.backends.local.loading import Processor
from verifier_rl.rewards.backends.local.tokens import PromptTokens
from verifier_rl.rewards.backends.local.tree import Piece
from verifier_rl.rewards.backends.local.vision import FAMILIES, vision_of
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Image

Subject = Any
"""An image, or a tuple of texts of which the last is described."""

_TAPS = 5
_PATCH_SIDE = 16


class Features(Protocol):
    """Turns subjects into rows of numbers."""

    budget: int
    """Tokens or patches in one pass."""
    layers: int
    network: nn.Module
    """The part of the model that runs, for an adapter to attach to."""

    def batches(self, subjects: Sequence[Subject], memory: Memory | None = None) -> Iterator[tuple[list[int], Tensor]]:
        """Some subjects' indices and their features, until all are done."""

    def refusal(self, subject: Subject) -> VerifierError | None:
        """Why the subject cannot be read, if it cannot."""


def resized(frame: Image, size: int, views: int) -> PIL.Image.Image:
    """The frame with each of its views, which lie side by side, as a square."""
    return frame.pil().resize((views * size, size))


class FrameFeatures:
    """Each patch's state after the vision tower's first layers, where position is still sharp."""

    def __init__(
        self,
        model: PreTrainedModel,
        processor: Processor,
        layers: int | None,
        size: int,
        views: int,
        budget: int | None,
        usage: Usage,
    ) -> None:
        if (vision := vision_of(model, processor)) is None:
            raise ValueError(f"Rollouts need a vision-language model of one of these types: {', '.join(FAMILIES)}")
        self.layers = min(layers or max(1, len(vision.blocks) // 6), len(vision.blocks))
        del vision.blocks[self.layers :], vision.model  # The language model is not needed.
        vision.tower.post_layernorm = torch.nn.Identity()  # It was trained for the last layer's states.
        self.network: nn.Module = vision.tower
        self.width: int = vision.tower.config.hidden_size
        """The numbers that describe one patch."""
        self._vision, self._size, self._views, self._usage = vision, size, views, usage
        self.budget = budget or 2048

    def batches(self, subjects: Sequence[Image], memory: Memory | None = None) -> Iterator[tuple[list[int], Tensor]]:
        """The patches' normalised states, side by side."""
        size, views = self._size, self._views
        step = max(1, self.budget * _PATCH_SIDE**2 // (views * size**2))
        boxes = [(view * size, 0, (view + 1) * size, size) for view in range(views)]
        for start in range(0, len(subjects), step):
            frames = [resized(frame, size, views) for frame in subjects[start : start + step]]
            states = self._vision.patches([Image.of(frame.crop(box)) for frame in frames for box in boxes]).float()
            self._usage.images += len(states)
            features = torch.layer_norm(states, states.shape[-1:]).reshape(len(frames), -1)
            yield list(range(start, start + len(frames))), features

    def refusal(self, subject: Image) -> VerifierError | None:
        """Every image can be read."""
        return None


class PixelFeatures:
    """Each patch's raw pixels, with no model."""

    width, layers, budget = 3 * _PATCH_SIDE**2, 0, 2048

    def __init__(self, size: int, views: int, usage: Usage) -> None:
        if size % _PATCH_SIDE:
            raise ValueError(f"On raw pixels, image_size must be a multiple of {_PATCH_SIDE}, not {size}")
        self.network: nn.Module = nn.Identity()
        self._size, self._views, self._usage = size, views, usage

    def batches(self, subjects: Sequence[Image], memory: Memory | None = None) -> Iterator[tuple[list[int], Tensor]]:
        """One frame at a time, with its pixels from -1 to 1."""
        for index, image in enumerate(subjects):
            pixels = torch.from_numpy(np.array(resized(image, self._size, self._views), np.float32))
            patches = pixels.unfold(0, _PATCH_SIDE, _PATCH_SIDE).unfold(1, _PATCH_SIDE, _PATCH_SIDE)
            self._usage.images += 1
            yield [index], patches.reshape(1, -1) / 127.5 - 1

    def refusal(self, subject: Image) -> VerifierError | None:
        """Every image can be read."""
        return None


class TextFeatures(Engine):
    """The mean, the maximum and the last of a text's states, at five depths of the decoder."""

    def __init__(
        self, model: PreTrainedModel, processor: Processor, layers: int | None, budget: int | None, usage: Usage
    ) -> None:
        super().__init__(model, vision_of(model, processor), budget, usage)
        self._text, self._context = PromptTokens(processor, None).text, context_length(model.config)
        with torch.no_grad():
            check_against_plain(model, Engine(model, self.vision, budget, Usage()), self._text)
        blocks = self.decoder.layers
        self.network: nn.Module = self.decoder
        self.layers = min(layers or max(1, len(blocks) * 5 // 6), len(blocks))
        del blocks[self.layers :]
        self.last_layer = None  # Every token is read.
        self._taps: list[Tensor] = []
        for depth in sorted({-(-self.layers * n // _TAPS) for n in range(1, _TAPS + 1)}):
            blocks[depth - 1].register_forward_hook(lambda _, inputs, output: self._taps.append(output[0]))

    def batches(
        self, subjects: Sequence[tuple[str, ...]], memory: Memory | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """The pooled states of each subject's last text. A `memory` keeps those of the texts before it."""
        sequences = [[self._text(text) for text in subject] for subject in subjects]
        trunk = Trunk()
        if memory is not None and sequences:
            memory.value = trunk = self.extend(memory.value or trunk, sequences[0][:-1])
        return self.run([pieces[len(trunk.pieces) :] for pieces in sequences], trunk)

    def refusal(self, subject: tuple[str, ...]) -> VerifierError | None:
        """A text that is longer than the model's context is refused."""
        if (needed := sum(len(self._text(text).ids) for text in subject)) > self._context:
            return VerifierError(f"The text needs {needed} tokens, and the model's context holds {self._context}")
        return None

    def _within_budget(self, pieces: Sequence[Piece]) -> list[Piece]:
        return list(pieces)  # A text is pooled whole, so it is never cut.

    def _forward(self, current: Pass, images: list[Tensor]) -> Tensor:
        self._taps = []
        super()._forward(current, images)
        states, self._taps = torch.cat(self._taps, dim=1).float(), []
        return torch.stack([torch.cat([x.mean(0), x.amax(0), x[-1]]) for x in states.split(current.sizes)])
