"""What a reward needs to know about the TRL trainer that calls it."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.groups.completions import Generation
from verifier_rl.rewards.groups.transcripts import Chat
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.grpo.advantages import BATCHES

if TYPE_CHECKING:
    from trl import GRPOTrainer, RLOOTrainer


_THINK_TAGS = ("<think>", "</think>")


class TrainerContext(Generation):
    """The trainer behind one call to a reward: its group size, its processes and its scaling.

    TRL passes neither the group size nor itself, but its `log_metric` hook is a method of the trainer.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        owner = getattr(keywords.get("log_metric"), "__self__", None)
        self.trainer: GRPOTrainer | RLOOTrainer | None = owner if hasattr(owner, "num_generations") else None
        accelerator = getattr(self.trainer, "accelerator", None)
        self.rank: int = accelerator.process_index if accelerator else 0
        self.ranks: int = accelerator.num_processes if accelerator else 1
        self._state = keywords.get("trainer_state")

    def group_size(self, config: GroupRewardConfig, prompts: Sequence[str]) -> int:
        """The completions in a group. `prompts` are those of all ranks, and must make whole groups."""
        if (trainer := self.trainer) is not None:
            size: int = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        elif config.group_size is not None:
            size = config.group_size
        elif self._state is None and len(set(prompts)) == 1:
            size = len(prompts)
        else:
            raise ValueError(
                "The group size is unknown. Pass on all of TRL's keywords, log_metric included, "
                "or say it: VerifierReward(verifier, group_size=num_generations)"
            )
        # An env's first observation may make a trainer's prompts differ within a group.
        mixed = trainer is None and any(prompt != prompts[n - n % size] for n, prompt in enumerate(prompts))
        if trainer is None and size == 1 and config.weight:
            raise ValueError("A preference compares a group's completions, and this call has one. Pass whole groups.")
        if len(prompts) % size or mixed:
            raise ValueError(
                f"These {len(prompts)} completions are not whole groups of {size}, each with one prompt. "
                "Check group_size; with several processes, pass on all of TRL's keywords, log_metric included."
            )
        return size

    def on_every_rank[T](self, job: Callable[[], T]) -> list[T]:
        """Each rank's result, in order. If the job raises on one rank, it raises on all, and none is left waiting."""
        if self.ranks == 1:
            return [job()]
        from accelerate.utils import gather_object

        try:
            mine = job()
        except Exception as error:
            gather_object([(f"Rank {self.rank} failed in the reward: {error!r}", None)])
            raise
        outcomes = gather_object([(None, mine)])
        for failure, _ in outcomes:
            if failure:
                raise RuntimeError(failure)
        return [result for _, result in outcomes]

    def stopped(self, ids: Sequence[int] | None) -> bool:
        """Whether the completion ended by itself, not at the length limit. True where that cannot be told."""
        if ids is None or self.trainer is None:
            return True
        return len(ids) > 0 and ids[-1] in (*self.trainer.eos_token_ids, self.trainer._tokenizer.pad_token_id)

    def chat_opens_thinking(self) -> bool:
        """Whether the trainer's chat template ends inside <think>."""
        if self.trainer is None or not getattr(self.trainer.processing_class, "chat_template", None):
            return False
        processor = self.trainer.processing_class
        text = processor.apply_chat_template(
            [{"role": "user", "content": [{"type": "text", "text": "?"}] if hasattr(processor, "tokenizer") else "?"}],
            add_generation_prompt=True,
            tokenize=False,
            **self.trainer.chat_template_kwargs,
        )
        return bool(text.rstrip().endswith("<think>"))

    def with_think_tags(self, completion: Chat, ids: Sequence[int] | None) -> Chat:
        """TRL decodes without special tokens, and some tokenizers count the think tags among those."""
        alone = isinstance(completion, str) or (len(completion) == 1 and completion[0].keys() <= {"role", "content"})
        if self.trainer is None or ids is None or not alone or not self._other_special_ids:
            return completion
        return str(self.trainer._tokenizer.decode([token for token in ids if token not in self._other_special_ids]))

    @cached_property
    def _other_special_ids(self) -> set[int]:
        """All special tokens but the think tags, or none if those are not special."""
        assert self.trainer is not None
        added = self.trainer._tokenizer.added_tokens_decoder
        special = {token.content: index for index, token in added.items() if token.special}
        return {index for text, index in special.items() if text not in _THINK_TAGS} if "</think>" in special else set()

    def protect_from_scaling(self, rewards: Floats, all_equally_correct: list[bool]) -> None:
        """Tell the trainer in which groups it must not scale these rewards up."""
        if (trainer := self.trainer) is None or not hasattr(trainer, "scale_rewards"):
            return
        if (batch := BATCHES.get(trainer)) is not None:
            batch.tied.append(np.array(all_equally_correct))
            batch.rewards.append(rewards)
        elif trainer.scale_rewards != "none":  # A subclass that computes the advantages itself.
            trainer.scale_rewards = "none"
            warnings.warn(
                'This trainer would scale a small preference up, so scale_rewards is now "none"', stacklevel=1
            )
