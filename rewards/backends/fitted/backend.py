"""Score with a fitted verifier: a small model's features under a linear head."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.backends.fitted.compact import Basis
from verifier_rl.rewards.backends.fitted.features import Subject
from verifier_rl.rewards.backends.fitted.folder import Fitted, adapter_weights, base_sample
from verifier_rl.rewards.backends.local.engine import retry_on_oom
from verifier_rl.rewards.data.solutions import combine_steps
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats, Image
from verifier_rl.rewards.scoring.letters import spread
from verifier_rl.rewards.scoring.prompts import Query

_REMEMBERED = 4096


class FittedBackend:
    """Each candidate is scored alone, and a frame without its past: a frozen or rewound video gains nothing.

    The score is handed to the core as the distribution on the two nearest letters that has it as its expectation.
    """

    def __init__(self, fitted: Fitted, config: VerifierConfig) -> None:
        manifest, tensors = fitted.manifest, fitted.tensors
        self.fitted, self.manifest, self.usage = fitted, manifest, Usage()
        self.features = manifest.open_features(config.device, config.dtype, config.batch_tokens, self.usage)
        if (fitted_on := tensors.get("base.sample")) is not None:
            found = base_sample(self.features)
            # The margin is for a model that is loaded in another precision.
            if found.shape != fitted_on.shape or not torch.allclose(found, fitted_on, rtol=0.01, atol=1e-6):
                raise ValueError(f"{manifest.base_model} now has other weights than it was fitted on. Fit it again.")
        for name, weight in adapter_weights(self.features).items():
            weight.data.copy_(tensors[name])
        self._weight, self._bias = tensors["readout.weight"].double(), tensors["readout.bias"].double()
        self._basis = Basis.stored_in(tensors)
        self._refits = {row: tensors[f"refit.{row}"] for row in range(len(self._bias)) if f"refit.{row}" in tensors}
        self.identity = {
            "model": manifest.base_model,
            "read_out": fitted.checksum(),
            "combine": manifest.combine,
            "fitted_on": len(manifest.fitted_on),
            "audit": manifest.audit,
        }
        self._scores: OrderedDict[Subject, Floats] = OrderedDict()  # A tournament asks about a candidate many times.
        self._lock = threading.Lock()

    @classmethod
    def load(cls, folder: Path, config: VerifierConfig) -> Self:
        """Open a fitted verifier's folder, and load its base model."""
        try:
            return cls(Fitted.load(folder), config)
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise VerifierError(f"Cannot load the fitted verifier in {folder}: {error}") from error

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Each slot's score, as a distribution over the letters."""
        plans = [self._plan(query) for query in queries]
        memory = memory if all(query.kind == "progress" for query in queries) else None
        all_slots = [slot for plan in plans if not isinstance(plan, VerifierError) for slot in plan[1]]
        scores = self._score(list(dict.fromkeys(subject for slot in all_slots for subject in slot)), memory)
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
        """Always an error."""
        raise ValueError("A fitted verifier writes and reads no analysis. Set analysis=False.")

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query's text fits the base model's context."""
        return [not any(self.features.refusal(slot[-1]) for slot in self._slots(query)) for query in queries]

    def describe(self, frames: Sequence[Image]) -> tuple[Tensor, Tensor]:
        """For refitting: the frames' features, and their scores under each row of the head as it was first fitted."""
        with self._lock, torch.no_grad():
            batches = retry_on_oom(self.features, lambda: list(self._batches(frames, None)))
        _, features, scores = zip(*batches, strict=True)
        return torch.cat(features), torch.cat(scores)

    def _slots(self, query: Query) -> list[list[Subject]]:
        if query.kind == "progress":
            return [self.manifest.subjects(query.task, query.items, whole=False)]
        return [self.manifest.subjects(query.task, [item], whole=True) for item in query.items]

    def _plan(self, query: Query) -> tuple[int, list[list[Subject]]] | VerifierError:
        """The head's row, and each slot's subjects."""
        slots = self._slots(query)
        row = self.manifest.row(" ".join(part for part in query.task if isinstance(part, str)))
        if isinstance(row, VerifierError):
            return row
        refusals = filter(None, (self.features.refusal(slot[-1]) for slot in slots))
        return next(refusals, None) or (row, slots)

    def _score(self, subjects: list[Subject], memory: Memory | None) -> dict[Subject, Floats]:
        with self._lock, torch.no_grad():
            scores = {subject: self._scores[subject] for subject in subjects if subject in self._scores}
            retry_on_oom(self.features, lambda: self._fill(scores, subjects, memory))
            if self.manifest.reads != "frames":  # Holding frames would hold their memory.
                self._scores.update(scores)
                while len(self._scores) > _REMEMBERED:
                    self._scores.popitem(last=False)
        return scores

    def _fill(self, scores: dict[Subject, Floats], subjects: list[Subject], memory: Memory | None) -> None:
        new = [subject for subject in subjects if subject not in scores]
        for indices, features, values in self._batches(new, memory):
            for row, weights in self._refits.items():
                assert self._basis is not None
                values[:, row] = (self._basis.compact(features, values[:, row]).float() @ weights).clamp(0, 1)
            scores |= {new[index]: value for index, value in zip(indices, values.numpy(), strict=True)}

    def _batches(
        self, subjects: Sequence[Subject], memory: Memory | None
    ) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        for indices, features in self.features.batches(subjects, memory):
            if features.shape[1] != self._weight.shape[1]:
                raise VerifierError(f"{self.manifest.base_model} is not the model that this verifier was fitted on")
            features = features.cpu()
            yield indices, features, torch.sigmoid(features.double() @ self._weight.T + self._bias)
