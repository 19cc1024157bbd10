"""The in-process back end, on transformers."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.backends.local.compatibility import check_against_plain, context_length
from verifier_rl.rewards.backends.local.engine import Engine, Trunk, retry_on_oom
from verifier_rl.rewards.backends.local.loading import Processor
from verifier_rl.rewards.backends.local.tokens import PromptTokens
from verifier_rl.rewards.backends.local.tree import Piece
from verifier_rl.rewards.backends.local.vision import vision_of
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query

_HELD_PASSES = 8
"""While analyses are written, the keys and values of this many budgets of tokens are held."""


class LocalBackend:
    """Runs a transformers model in this process, and computes what prompts share only once.

    `frozen` is entered around every use of the model; a LoRA policy passes what turns its adapter off.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: Processor,
        *,
        batch_tokens: int | None = None,
        usage: Usage | None = None,
        frozen: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        vision = vision_of(model, processor)
        self.model = model
        self.usage = usage or Usage()
        self.context = context_length(model.config)
        self.tokens = PromptTokens(processor, vision)
        self.engine = Engine(model, vision, batch_tokens, self.usage)
        self._frozen, self._lock = frozen, threading.Lock()
        self._output_layer = model.get_output_embeddings()
        letters = self.tokens.letters()
        self._letter_ids = torch.tensor(list(letters), device=self._output_layer.weight.device)
        self._to_levels = np.eye(len(LETTERS))[list(letters.values())]
        self._stops = {self.tokens.tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id).tolist()}
        self.guarded(lambda: check_against_plain(model, Engine(model, vision, 16, Usage()), self.tokens.text))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """With a checksum over part of every weight, since a folder or a Hub id may come to hold other weights."""
        checksum = hashlib.sha256()
        for name, weight in self.model.named_parameters():
            if "lora_" not in name:
                checksum.update(
                    weight.detach().flatten()[:: weight.numel() // 1024 + 1].float().cpu().numpy().tobytes()
                )
        return {
            "model": self.model.config.name_or_path,
            "dtype": str(self.model.dtype),
            "weights": checksum.hexdigest()[:16],
        }

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Each query's [slots, levels] letter probabilities, or an error if it overflows the context."""
        prompts = [self._prompt(query) for query in queries]
        slots = [
            [prompt + reply for reply in self.tokens.replies(q)] for q, prompt in zip(queries, prompts, strict=True)
        ]
        errors = [self._overflow(sequences[0]) for sequences in slots]
        flat = [sequence for sequences, error in zip(slots, errors, strict=True) if not error for sequence in sequences]
        self.usage.prompt_tokens += sum(map(_length, flat))

        table, done = np.empty((len(flat), len(LETTERS))), np.zeros(len(flat), bool)

        def compute() -> Floats:
            trunk, left = self._trunk(queries[0], memory), np.flatnonzero(~done)
            for indices, hidden in self.engine.run([flat[index][len(trunk.pieces) :] for index in left], trunk):
                table[left[indices]] = self._letters(hidden)
                done[left[indices]] = True
            return table

        rows = iter(self.guarded(compute) if flat else ())
        return [
            error or np.array([next(rows)[: query.levels] for _ in query.slots])
            for query, error in zip(queries, errors, strict=True)
        ]

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """A sampled analysis for each query, or an error if it would overflow the context."""
        prompts = [self._prompt(query) for query in queries]
        results: list[str | VerifierError] = [self._overflow(prompt, sampling.max_tokens) or "" for prompt in prompts]
        todo = {index: prompt for index, prompt in enumerate(prompts) if not results[index]}
        self.usage.prompt_tokens += sum(map(_length, todo.values()))

        def compute() -> None:
            trunk = self._trunk(queries[0], memory)
            for batch in _held_batches(dict(todo), sampling.max_tokens, _HELD_PASSES * self.engine.budget):
                sequences = [todo[index][len(trunk.pieces) :] for index in batch]
                texts = self._sample(sequences, trunk, sampling, [sampling.seeds[index] for index in batch])
                for index, text in zip(batch, texts, strict=True):
                    results[index] = text
                    del todo[index]

        if todo:
            self.guarded(compute)
        return results

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query, and `reserve` more tokens, fits the model's context."""
        return [not self._overflow(self._prompt(query) + self.tokens.replies(query)[0], reserve) for query in queries]

    def guarded[T](self, job: Callable[[], T]) -> T:
        """Run a job on the model, one thread at a time."""
        with self._lock, self._frozen(), torch.no_grad():
            return retry_on_oom(self.engine, job)

    def _prompt(self, query: Query) -> list[Piece]:
        return self.tokens.evidence(query) + self.tokens.question(query)

    def _overflow(self, pieces: Sequence[Piece], reserve: int = 0) -> VerifierError | None:
        if (needed := _length(pieces) + reserve) > self.context:
            return VerifierError(f"The prompt needs {needed} tokens, and the model's context holds {self.context}")
        return None

    def _trunk(self, query: Query, memory: Memory | None) -> Trunk:
        if memory is None:
            return Trunk()
        memory.value = trunk = self.engine.extend(memory.value or Trunk(), self.tokens.lasting(query))
        return trunk

    def _letters(self, hidden: Tensor) -> Floats:
        """Each level's share of the whole vocabulary's probability, with its spellings added up."""
        hidden = hidden.to(self._letter_ids.device)
        logits = self._output_layer(hidden).float()
        # Half-precision logits are rounded to about 0.1, which would tie close scores.
        exact = hidden.float() @ self._output_layer.weight[self._letter_ids].float().T
        if self._output_layer.bias is not None:
            exact = exact + self._output_layer.bias[self._letter_ids]
        logits[:, self._letter_ids] = exact
        probabilities: Floats = logits.log_softmax(-1)[:, self._letter_ids].cpu().double().exp().numpy()
        return probabilities @ self._to_levels

    def _sample(self, sequences: list[list[Piece]], trunk: Trunk, sampling: Sampling, seeds: list[int]) -> list[str]:
        """Sample until the model stops, opens a score tag, or reaches the limit."""
        decode = self.tokens.tokenizer.decode
        rngs = [np.random.default_rng(seed) for seed in seeds]
        written: list[list[int]] = [[] for _ in sequences]

        def pick(indices: list[int], hidden: Tensor) -> list[int | None]:
            logits = self._output_layer(hidden).float()
            if sampling.temperature:
                cumulative = (logits / sampling.temperature).softmax(-1).cumsum(-1)
                draws = cumulative.new_tensor([[rngs[index].random()] for index in indices]) * cumulative[:, -1:]
                tokens = torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[1] - 1)
            else:
                tokens = logits.argmax(-1)
            self.usage.generated_tokens += len(indices)
            following = []
            for index, token in zip(indices, tokens.tolist(), strict=True):
                ids = written[index]
                ids.append(token)
                done = token in self._stops or len(ids) == sampling.max_tokens or "<score" in decode(ids[-6:])
                following.append(None if done else token)
            return following

        self.engine.generate(sequences, trunk, pick)
        return [decode(ids, skip_special_tokens=True) for ids in written]


def _length(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.ids) for piece in pieces)


def _held_batches(prompts: dict[int, list[Piece]], new_tokens: int, limit: int) -> Iterator[list[int]]:
    """Consecutive prompts whose shared tree and continuations hold at most `limit` tokens."""
    batch: list[int] = []
    size = 0
    previous: list[Piece] = []
    for index, pieces in prompts.items():
        shared = next((n for n, (a, b) in enumerate(zip(previous, pieces, strict=False)) if a.key != b.key), None)
        cost = new_tokens + _length(pieces[len(previous) if shared is None else shared :])
        if batch and size + cost > limit:
            yield batch
            batch, size, cost = [], 0, new_tokens + _length(pieces)
        batch.append(index)
        size, previous = size + cost, pieces
    yield batch
