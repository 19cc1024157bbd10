"""Check a GRPO run's policy and data, and work out its memory."""

import os

import torch
import transformers

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.experiments.check.machine import Needs, memory_here
from verifier_rl.experiments.check.models import weightless
from verifier_rl.experiments.check.robot import require_package
from verifier_rl.experiments.runs.grpo.setup import problem_sets

_LONGEST = 32
"""Of the prompts with most characters, this many are tokenized."""


def check_policy(config: GrpoRun, needs: Needs) -> str:
    """The data loads, and the policy has a chat template and room for the longest problem."""
    require_package("trl", "grpo")
    training, testing = problem_sets(config)
    model, tokenizer = weightless(config.model, needs), transformers.AutoTokenizer.from_pretrained(config.model)
    if not tokenizer.chat_template:
        raise ValueError(f"{config.model} has no chat template. Use its instruction-tuned form.")
    prompts = sorted((row["prompt"] for row in training + testing), key=lambda prompt: len(str(prompt)))[-_LONGEST:]
    longest = max(map(len, tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]))
    needs.memory |= training_memory(config, model, longest, torch.cuda.is_available())
    if config.vllm:
        _check_vllm(config, model, longest + config.new_tokens, needs)
    else:
        needs.advice.append("Lower --generation-batch, or use a smaller --model or a larger GPU.")
    return f"{len(training)} problems to train on and {len(testing)} to evaluate, of at most {longest} tokens"


def training_memory(config: GrpoRun, model: transformers.PreTrainedModel, prompt: int, gpu: bool) -> dict[str, float]:
    """One process's bytes, when the longest prompt is in the batch and all others are padded to it."""
    size, weights = 2 if gpu and config.lora_rank else 4, model.num_parameters()
    layers = [x for x in model.get_decoder().modules() if isinstance(x, torch.nn.Linear)]
    adapter = config.lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
    # Each trained weight has a gradient and Adam's two moments, all in float32.
    memory: dict[str, float] = {"policy": size * weights + 4 * adapter, "optimiser": 12 * (adapter or weights)}
    if not config.vllm:
        _, generated, _ = config.batches(int(os.environ.get("WORLD_SIZE", 1)))
        memory["keys and values"] = generated * (prompt + config.new_tokens) * _cached_per_token(model) * size
    return memory


def _check_vllm(config: GrpoRun, model: transformers.PreTrainedModel, tokens: int, needs: Needs) -> None:
    require_package("vllm", "vllm")
    if tokens > config.vllm_context:
        raise ValueError(f"The longest problem and its completion take {tokens} tokens. Raise --vllm-context.")
    needs.memory["vLLM"] = config.vllm_memory * memory_here()[0]
    needs.advice.append("Lower --vllm-memory.")
    if needs.memory["vLLM"] < 2 * (model.num_parameters() + config.vllm_context * _cached_per_token(model)):
        raise ValueError("vLLM's share cannot hold the weights and one sequence. Raise --vllm-memory.")


def _cached_per_token(model: transformers.PreTrainedModel) -> int:
    """The numbers in one token's keys and values. An architecture with other names counts as none."""
    named = model.get_decoder().named_modules()
    return sum(layer.out_features for name, layer in named if name.endswith((".k_proj", ".v_proj")))
