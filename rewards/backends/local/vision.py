"""How each family of vision-language models turns an image into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from verifier_rl.rewards.backends.local.kernels import attention_for_any_shape, fast_products
from verifier_rl.rewards.backends.local.loading import Processor
from verifier_rl.rewards.backends.local.tree import Piece
from verifier_rl.rewards.scoring.evidence import Image


class Vision(ABC):
    """Turns images into tokens and embeddings for one family of models.

    Images keep their own resolution, rounded to whole tokens: no tiling and no enlarging.
    """

    cell: int
    """Pixels on the side of the square that one token covers."""
    opening: str
    closing: str
    tower: PreTrainedModel
    blocks: torch.nn.ModuleList
    three_axes = False
    """Whether rotary positions have time, height and width axes."""

    def __init__(self, model: PreTrainedModel, processor: Processor) -> None:
        self.model, self.processor = model, processor

    def grid(self, image: Image) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return max(1, round(image.height / self.cell)), max(1, round(image.width / self.cell))

    def piece(self, image: Image) -> Piece:
        """The placeholder tokens that stand for the image in a prompt."""
        rows, columns = self.grid(image)
        offsets = np.indices((1, rows, columns)).reshape(3, -1) if self.three_axes else None
        return Piece(image, np.full(rows * columns, self.model.config.image_token_id), image, offsets)

    def resized(self, image: Image) -> PIL.Image.Image:
        """The image, scaled to a whole number of tokens on each side."""
        rows, columns = self.grid(image)
        return image.pil().resize((columns * self.cell, rows * self.cell), PIL.Image.Resampling.BICUBIC)

    def _tower(self, pixels: Tensor, **inputs: Tensor) -> ModelOutput:
        pixels = pixels.to(self.tower.device, self.tower.dtype)
        with fast_products(pixels), attention_for_any_shape():
            return self.tower(pixels, return_dict=True, **inputs)

    @abstractmethod
    def encode(self, images: Sequence[Image]) -> Tensor:
        """[images, depth, tokens, hidden] for images of one size.

        Depth 0 replaces the token embeddings. Any further entries are added after the decoder's first layers.
        """

    @abstractmethod
    def patches(self, images: Sequence[Image]) -> Tensor:
        """The tower's last states, [images, patches, hidden], with the patches row by row."""


class SmolVision(Vision):
    """Images for SmolVLM."""

    opening, closing = "<fake_token_around_image><global-img>", "<fake_token_around_image>"

    def __init__(self, model: PreTrainedModel, processor: Processor) -> None:
        super().__init__(model, processor)
        self.cell = model.config.vision_config.patch_size * model.config.scale_factor
        self.tower = model.model.vision_model
        self.blocks = self.tower.encoder.layers

    def grid(self, image: Image) -> tuple[int, int]:
        """The connector takes only squares, up to the size of the position table."""
        side = min(max(super().grid(image)), self.tower.config.image_size // self.cell)
        return side, side

    def encode(self, images: Sequence[Image]) -> Tensor:
        """[images, 1, tokens, hidden] embeddings, from the connector."""
        tokens: Tensor = self.model.model.connector(self.patches(images))
        return tokens[:, None]

    def patches(self, images: Sequence[Image]) -> Tensor:
        """The tower's last states, [images, patches, hidden]."""
        pixels = self.processor.image_processor(
            [[self.resized(image)] for image in images],
            do_resize=False,
            do_image_splitting=False,
            max_image_size={"longest_edge": self.grid(images[0])[0] * self.cell},
            return_tensors="pt",
        )["pixel_values"][:, 0]
        states: Tensor = self._tower(pixels).last_hidden_state
        return states


class QwenVision(Vision):
    """Images for Qwen3-VL and Qwen3.5."""

    opening, closing = "<|vision_start|>", "<|vision_end|>"
    three_axes = True

    def __init__(self, model: PreTrainedModel, processor: Processor) -> None:
        super().__init__(model, processor)
        self.cell = model.config.vision_config.patch_size * model.config.vision_config.spatial_merge_size
        self.tower = model.model.visual
        self.blocks = self.tower.blocks

    def encode(self, images: Sequence[Image]) -> Tensor:
        """[images, depth, tokens, hidden]: the merged embeddings, then any DeepStack features."""
        output = self._run(images)
        stack = torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or [])])
        return torch.unflatten(stack, 1, (len(images), -1)).transpose(0, 1)

    def patches(self, images: Sequence[Image]) -> Tensor:
        """The tower's last states, [images, patches, hidden], reordered from token by token to row by row."""
        states, merge = self._run(images).last_hidden_state, self.tower.spatial_merge_size
        by_token = torch.unflatten(states, 0, (len(images), *self.grid(images[0]), merge, merge))
        return by_token.transpose(2, 3).flatten(1, 4)

    def _run(self, images: Sequence[Image]) -> ModelOutput:
        inputs = self.processor.image_processor(
            [self.resized(image) for image in images], do_resize=False, return_tensors="pt"
        ).to(self.tower.device)
        return self._tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])


FAMILIES: dict[str, type[SmolVision] | type[QwenVision]] = {
    "smolvlm": SmolVision,
    "qwen3_vl": QwenVision,
    "qwen3_vl_moe": QwenVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
}


def vision_of(model: PreTrainedModel, processor: Processor) -> Vision | None:
    """The model's way to read images, or None if it has none that is known."""
    family = FAMILIES.get(model.config.model_type) if hasattr(processor, "image_processor") else None
    return family(model, processor) if family else None
