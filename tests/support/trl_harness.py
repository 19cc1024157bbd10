"""A real TRL trainer on a tiny random model, with scripted completions, that records the advantages it computes.

Run as a script, it is one rank of a two-process run.
"""

import json
import sys
from pathlib import Path

import datasets
import trl

from verifier_rl import VerifierReward

from support import tiny
from support.fakes import Ranker


def make_trainer(folder, reward, rows, script=None, kind="GRPO", model=None, peft_config=None, **settings):
    """`script(prompt, n)` writes a batch's n-th completion, over all ranks. One that ends in … is cut off."""
    built, words = tiny.build("qwen3_vl" if "image" in rows[0] else "qwen3")

    class Trainer(getattr(trl, f"{kind}Trainer")):
        seen = None

        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            result = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            if script is None:
                return result
            first = self.accelerator.process_index * len(prompt_ids)
            texts = [script(words.decode(ids), first + n) for n, ids in enumerate(prompt_ids)]
            ids = [words.encode(text) + [words.eos_token_id] * (not text.endswith("…")) for text in texts]
            return (ids, *result[1:]) if isinstance(result, tuple) else ids

        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            self.seen.append(self.accelerator.gather(output["advantages"]).tolist())
            return output

    defaults = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 2, "max_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = getattr(trl, f"{kind}Config")(
        str(folder), shuffle_dataset=False, logging_steps=1, **(quiet | defaults | settings)
    )
    data = datasets.Dataset.from_list(rows)
    trainer = Trainer(model or built, reward, arguments, data, data, processing_class=words, peft_config=peft_config)
    trainer.seen = []
    return trainer


def split_groups(folder, ranks, broken=False):
    """Three groups of four, the first two with one prompt; then evaluation in groups of three."""
    verifier = Ranker(lambda text: (len(text) * 7 % 11) / 11)
    rows = [{"prompt": prompt, "answer": "1"} for prompt in ("A", "A", "B")]
    trainer = make_trainer(
        folder,
        VerifierReward(verifier, correctness=fail_on_rank_one if broken else None),
        rows,
        lambda prompt, n: f"{'x' * n} \\boxed{{{1 if n == 5 else 2}}}",
        per_device_train_batch_size=6 // ranks,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=6 // ranks,
        num_generations_eval=3,
    )
    trainer.train()
    calls = len(verifier.calls)
    trainer.evaluate(trainer.eval_dataset.select(range(1, 3)))
    return trainer, calls


def fail_on_rank_one(completions, trainer_state, **_):
    if not trainer_state.is_world_process_zero:
        raise OSError("disk on fire")
    return [0] * len(completions)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    trainer, calls = split_groups(out, 2)
    try:
        split_groups(out, 2, broken=True)
    except (OSError, RuntimeError) as error:
        report = {"advantages": trainer.seen, "calls": calls, "error": str(error)}
        (out / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(report))
