"""What a reward needs to know about the TRL trainer that calls it. All use of TRL's internals is here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.groups.preference import undo_scaling
from verifier_rl.rewards.scoring.evidence import Floats

if TYPE_CHECKING:
    from trl import GRPOTrainer, RLOOTrainer

_TRL_EPSILON = 1e-4


class TrainerContext:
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
        if len(prompts) % size or (mixed and len(prompts) > size):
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

    def cancel_group_scaling(
        self, reward: object, config: GroupRewardConfig, rewards: Floats, all_equally_correct: list[bool]
    ) -> Floats:
        """Protect the groups of equally correct answers from the trainer's scaling, if this is its sole reward."""
        if (trainer := self.trainer) is None:
            epsilon = config.advantage_epsilon
            if epsilon is None:
                return rewards
            return undo_scaling(rewards, all_equally_correct, per_group=True, epsilon=epsilon, ddof=0)
        sole = trainer.reward_funcs[0] if len(trainer.reward_func_names) == 1 else None
        scaling = getattr(trainer, "scale_rewards", "none")
        if getattr(trainer, "multi_objective_aggregation", None) == "normalize_then_sum":
            scaling = "group"
        weight = float(trainer.reward_weights[0])
        if isinstance(sole, partial):
            sole = sole.func
        if sole is not reward or scaling == "none" or not weight:
            return rewards
        per_group = scaling == "group"
        return undo_scaling(weight * rewards, all_equally_correct, per_group=per_group, epsilon=_TRL_EPSILON) / weight
