"""A fitted verifier: a small model's features, a linear read-out, and the folder that holds them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from verifier_rl.configs.fit import Combine
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.backends.fitted.features import Features, FrameFeatures, Subject, TextFeatures
from verifier_rl.rewards.backends.local.engine import retry_on_oom
from verifier_rl.rewards.backends.local.loading import load_model
from verifier_rl.rewards.data.solutions import combine_steps, split_steps
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Content, Floats, Image, has_image
from verifier_rl.rewards.scoring.letters import spread
from verifier_rl.rewards.scoring.prompts import Query, block
from verifier_rl.rewards.storage import read_json, replacing, write_json

FORMAT_VERSION = 2
MANIFEST = "verifier.json"
WEIGHTS = "verifier.safetensors"
_REMEMBERED = 4096


@dataclass(frozen=True)
class Manifest:
    base_model: str
    reads: Literal["frames", "solutions", "steps"]
    layers: int | None
    image_size: int
    lora_rank: int
    """0 for no adapter."""
    combine: Combine
    instructions: list[str] = field(default_factory=list)
    """For frames: the only tasks that it serves, each with its own row of the read-out."""
    audit: dict[str, Any] = field(default_factory=dict)
    """Figures from the held-out folds."""
    fitted_on: list[str] = field(default_factory=list)
    """Fingerprints of the training data, so that an audit can leave it out."""

    def open_features(self, device: str, dtype: str, budget: int | None, usage: Usage) -> Features:
        model, processor = load_model(self.base_model, device, dtype)
        if self.reads == "frames":
            features: Features = FrameFeatures(model, processor, self.layers, self.image_size, budget, usage)
        else:
            features = TextFeatures(model, processor, self.layers, budget, usage)
        if self.lora_rank:
            import peft

            config = peft.LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear")
            peft.inject_adapter_in_model(config, features.network)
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


def instruction_key(task: str) -> str:
    return " ".join(task.lower().split()).rstrip(".")


def adapter_weights(features: Features) -> dict[str, Tensor]:
    return {name: weight for name, weight in features.network.named_parameters() if "lora_" in name}


def save_fitted(folder: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """The manifest goes first and comes back last, so that a kill never pairs it with other weights."""
    with replacing(folder / WEIGHTS) as partial:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial)
        (folder / MANIFEST).unlink(missing_ok=True)
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(manifest)})


class FittedBackend:
    """Each candidate is scored alone, and a frame without its past: a frozen or rewound video gains nothing.

    The score is handed to the core as the distribution on the two nearest letters that has it as its expectation.
    """

    def __init__(self, manifest: Manifest, tensors: dict[str, Tensor], config: VerifierConfig) -> None:
        self.manifest, self.usage = manifest, Usage()
        self._features = manifest.open_features(config.device, config.dtype, config.batch_tokens, self.usage)
        for name, weight in adapter_weights(self._features).items():
            weight.data.copy_(tensors[name])
        self._weight, self._bias = tensors["readout.weight"].double(), tensors["readout.bias"].double()
        checksum = hashlib.sha256(self._weight.numpy().tobytes()).hexdigest()[:16]
        self.identity = {
            "model": manifest.base_model,
            "read_out": checksum,
            "combine": manifest.combine,
            "fitted_on": len(manifest.fitted_on),
            "audit": manifest.audit,
        }
        self._scores: OrderedDict[Subject, Floats] = OrderedDict()  # A tournament asks about a candidate many times.
        self._lock = threading.Lock()

    @classmethod
    def load(cls, folder: Path, config: VerifierConfig) -> FittedBackend:
        try:
            stored = read_json(folder / MANIFEST, FORMAT_VERSION)
            manifest = Manifest(**{entry.name: stored[entry.name] for entry in fields(Manifest)})
            return cls(manifest, load_file(folder / WEIGHTS), config)
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise VerifierError(f"Cannot load the fitted verifier in {folder}: {error}") from error

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        plans = [self._plan(query) for query in queries]
        wanted = {x: None for plan in plans if not isinstance(plan, VerifierError) for slot in plan[1] for x in slot}
        scores = self._score(list(wanted), memory)
        readings: list[Floats | VerifierError] = []
        for query, plan in zip(queries, plans, strict=True):
            if isinstance(plan, VerifierError):
                readings.append(plan)
            else:
                row, slots = plan
                values = [combine_steps([scores[x][row] for x in slot], self.manifest.combine) for slot in slots]
                readings.append(spread(np.array(values), query.levels))
        return readings

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        raise ValueError("A fitted verifier writes and reads no analysis. Set analysis=False.")

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        return [not any(self._features.refusal(slot[-1]) for slot in self._slots(query)) for query in queries]

    def _slots(self, query: Query) -> list[list[Subject]]:
        if query.kind == "progress":
            return [self.manifest.subjects(query.task, query.items, whole=False)]
        return [self.manifest.subjects(query.task, [item], whole=True) for item in query.items]

    def _plan(self, query: Query) -> tuple[int, list[list[Subject]]] | VerifierError:
        """The read-out's row, and each slot's subjects."""
        slots, known = self._slots(query), self.manifest.instructions
        task = instruction_key(" ".join(part for part in query.task if isinstance(part, str)))
        if known and task not in known:
            return VerifierError(f"This verifier was fitted only on {', '.join(map(repr, known))}, not on {task!r}")
        refusals = filter(None, (self._features.refusal(slot[-1]) for slot in slots))
        return next(refusals, None) or (known.index(task) if known else 0, slots)

    def _score(self, subjects: list[Subject], memory: Memory | None) -> dict[Subject, Floats]:
        with self._lock, torch.no_grad():
            scores = {subject: self._scores[subject] for subject in subjects if subject in self._scores}
            retry_on_oom(self._features, lambda: self._fill(scores, subjects, memory))
            if self.manifest.reads != "frames":  # Holding frames would hold their memory.
                self._scores.update(scores)
                while len(self._scores) > _REMEMBERED:
                    self._scores.popitem(last=False)
        return scores

    def _fill(self, scores: dict[Subject, Floats], subjects: list[Subject], memory: Memory | None) -> None:
        new = [subject for subject in subjects if subject not in scores]
        for indices, features in self._features.batches(new, memory):
            if features.shape[1] != self._weight.shape[1]:
                raise VerifierError(f"{self.manifest.base_model} is not the model that this verifier was fitted on")
            values = torch.sigmoid(features.cpu().double() @ self._weight.T + self._bias).numpy()
            scores |= {new[index]: value for index, value in zip(indices, values, strict=True)}
