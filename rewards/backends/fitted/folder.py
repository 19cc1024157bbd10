"""What a fitted verifier's folder holds: a manifest, and the weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from safetensors.torch import load_file, save_file
from torch import Tensor

from verifier_rl.configs.fit import PIXELS, Combine
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.fitted.features import Features, FrameFeatures, PixelFeatures, Subject, TextFeatures
from verifier_rl.rewards.backends.local.loading import load_model
from verifier_rl.rewards.data.solutions import split_steps
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Content, Image, has_image
from verifier_rl.rewards.scoring.prompts import block
from verifier_rl.rewards.storage import read_json, replacing, write_json

FORMAT_VERSION = 3
"""Version 2 is the same, without what refitting needs or adds."""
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

    def open_features(self, device: str, dtype: str, budget: int | None, usage: Usage) -> Features:
        """Load the base model, with an untrained adapter if there is to be one."""
        if self.base_model == PIXELS:
            if self.reads != "frames" or self.lora_rank:
                raise ValueError(f"The model {PIXELS!r} can only be fitted on rollouts, and has no layers for LoRA")
            return PixelFeatures(self.image_size, usage)
        model, processor = load_model(self.base_model, device, dtype)
        if self.reads == "frames":
            features: Features = FrameFeatures(model, processor, self.layers, self.image_size, budget, usage)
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
            return [[part for part in items[-1] if isinstance(part, Image)][-1]]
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
        if (key := instruction_key(task)) not in self.instructions:
            known = ", ".join(map(repr, self.instructions))
            return VerifierError(f"This verifier was fitted only on {known}, not on {key!r}")
        return self.instructions.index(key)


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fitted verifier without its base model.

    The tensors are `readout.*`, the head; any adapter's; and for frames `basis.*`, `examples.ROW.*` and `refit.ROW`,
    which `compact.py` describes.
    """

    manifest: Manifest
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a folder of any released version."""
        stored = read_json(folder / MANIFEST, FORMAT_VERSION, oldest=2)
        manifest = Manifest(**{entry.name: stored[entry.name] for entry in fields(Manifest)})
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
