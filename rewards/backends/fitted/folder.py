"""What a fitted verifier's folder holds: a manifest, and the weights."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import PIL.Image
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from verifier_rl.configs.fit import PIXELS, Combine
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.fitted.features import Features, FrameFeatures, PixelFeatures, Subject, TextFeatures
from verifier_rl.rewards.backends.local.loading import Depth, load_model
from verifier_rl.rewards.data.solutions import split_steps
from verifier_rl.rewards.errors import UnknownTaskError, VerifierError
from verifier_rl.rewards.scoring.evidence import Content, Image, has_image, side_by_side
from verifier_rl.rewards.scoring.prompts import block
from verifier_rl.rewards.storage import read_json, replacing, write_json

FORMAT_VERSION = 3
"""Version 2 is the same, without what refitting needs or adds, `base.sample`, wordings and cameras."""
MANIFEST = "verifier.json"
WEIGHTS = "verifier.safetensors"


@dataclass(frozen=True)
class Manifest:
    """What a fitted verifier reads, and with which model."""

    base_model: str
    reads: Literal["frames", "solutions", "steps"]
    layers: int | None
    image_size: int
    lora_rank: int
    """0 for no adapter."""
    combine: Combine
    instructions: list[str] = field(default_factory=list)
    """For frames: the only tasks that it serves, each with its own row of the head."""
    audit: dict[str, Any] = field(default_factory=dict)
    """Figures from the held-out folds. A refitted verifier has none."""
    fitted_on: list[str] = field(default_factory=list)
    """Fingerprints of the training data, so that an audit can leave it out."""
    wordings: dict[str, str] = field(default_factory=dict)
    """Further instructions that it takes, each with the one that it stands for."""
    cameras: list[str] = field(default_factory=list)
    """The views in each frame, from left to right, if the data named them."""
    aspect: float = 1.0
    """The width over the height of such a frame."""
    env_steps: int = 0
    """In the rollouts that it was fitted on. A comparison counts them against it."""

    def open_features(self, device: str, dtype: str, budget: int | None, usage: Usage) -> Features:
        """Load the base model, with an untrained adapter if there is to be one."""
        views = max(1, len(self.cameras))
        if self.base_model == PIXELS:
            if self.reads != "frames" or self.lora_rank:
                raise ValueError(f"The model {PIXELS!r} can only be fitted on rollouts, and has no layers for LoRA")
            return PixelFeatures(self.image_size, views, usage)
        depth = Depth(decoder=1, tower=self.layers) if self.reads == "frames" else Depth(decoder=self.layers, tower=1)
        model, processor = load_model(self.base_model, device, dtype, depth)
        if self.reads == "frames":
            features: Features = FrameFeatures(model, processor, self.layers, self.image_size, views, budget, usage)
        else:
            features = TextFeatures(model, processor, self.layers, budget, usage)
        if self.lora_rank:
            import peft

            config = peft.LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear")
            peft.inject_adapter_in_model(config, features.network)
            for weight in adapter_weights(features).values():
                weight.data = weight.data.float()  # Half precision would round most updates away.
        return features

    def subjects(self, task: Content, items: Sequence[Content], whole: bool) -> list[Subject]:
        """What is scored for a `whole` candidate, or for the steps so far. Several scores are combined."""
        parts = [part for item in items for part in item]
        if self.reads == "frames":
            if not has_image(items[-1]):
                raise ValueError("This verifier was fitted on frames, and cannot score text")
            return [self._last_frame([part for part in items[-1] if isinstance(part, Image)], whole)]
        if has_image((*task, *parts)):
            raise ValueError("This verifier was fitted on text, and cannot be shown images")
        text = "\n\n".join(map(str, parts))
        if self.reads == "solutions":
            return [(*block("task", task), *block("candidate", (text,)))]
        steps = [(step,) for step in split_steps(text)] if whole else items
        prefix = (*block("task", task), *(part for step in steps for part in block("step", step)))
        return [prefix[:end] for end in range(2, len(prefix) + 1)] if whole else [prefix]

    def row(self, task: str) -> int | VerifierError:
        """The row of the head that serves this task."""
        if not self.instructions:
            return 0
        key = instruction_key(task)
        if (key := self.wordings.get(key, key)) not in self.instructions:
            known = ", ".join(map(repr, [*self.instructions, *self.wordings]))
            return UnknownTaskError(f"This verifier was fitted only on {known}, not on {key!r}")
        return self.instructions.index(key)

    def _last_frame(self, images: list[Image], video: bool) -> Image:
        """A frame is one image with all the views side by side, or an image for each. A `video` has several frames."""
        joined = len(self.cameras) < 2 or math.isclose(images[-1].width / images[-1].height, self.aspect, rel_tol=0.2)
        count = 1 if joined else len(self.cameras)
        if len(images) % count if video else len(images) != count:
            views = " and ".join(self.cameras) or "one camera"
            raise ValueError(f"This verifier was fitted on the view of {views}, and a step has {len(images)} images")
        if joined:
            return images[-1]
        return Image.of(PIL.Image.fromarray(side_by_side([np.asarray(image.pil()) for image in images[-count:]])))


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fitted verifier without its base model.

    The tensors are `readout.*`, the head; any adapter's; `base.sample`; and for frames `basis.*`, `examples.ROW.*` and
    `refit.ROW`, which `compact.py` describes.
    """

    manifest: Manifest
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a folder of any released version."""
        stored = read_json(folder / MANIFEST, FORMAT_VERSION, oldest=2)
        manifest = Manifest(**{entry.name: stored[entry.name] for entry in fields(Manifest) if entry.name in stored})
        return cls(manifest, {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()})

    def save(self, folder: Path) -> None:
        """The manifest goes first and comes back last, so that a kill never pairs it with other weights."""
        with replacing(folder / WEIGHTS) as partial:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}, partial)
            (folder / MANIFEST).unlink(missing_ok=True)
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(self.manifest)})

    def checksum(self) -> str:
        """Names the head, with any refit of it."""
        names = ["readout.weight", *sorted(name for name in self.tensors if name.startswith("refit."))]
        weights = b"".join(self.tensors[name].double().numpy().tobytes() for name in names)
        return hashlib.sha256(weights).hexdigest()[:16]


def instruction_key(task: str) -> str:
    """The instruction without its case, spacing and full stop."""
    return " ".join(task.lower().split()).rstrip(".")


def adapter_weights(features: Features) -> dict[str, Tensor]:
    """The LoRA weights of the base model, by name."""
    return {name: weight for name, weight in features.network.named_parameters() if "lora_" in name}


def base_sample(features: Features) -> Tensor:
    """A few numbers from each weight that the features depend on, sorted, by which to know the base model again."""
    weights = [weight for name, weight in features.network.named_parameters() if "lora_" not in name]
    samples = [weight.detach().flatten()[:: weight.numel() // 16 + 1].float().cpu() for weight in weights]
    return torch.cat([torch.zeros(0), *samples]).sort().values
