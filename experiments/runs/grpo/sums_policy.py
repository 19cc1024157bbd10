"""A tiny Qwen3 for running sums, cloned from a solver who has bad habits."""

from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from tqdm import trange

from verifier_rl.configs.grpo import SumsConfig
from verifier_rl.experiments.runs.grpo.sums import MODULUS, SloppySolver, draw_problems
from verifier_rl.rewards.storage import replacing

_WORDS = ["?", "<pad>", "<start>", "<stop>", "\\boxed{", *"}\n+=", *map(str, range(MODULUS))]
_WIDTH = 64
_BATCH = 32


def clone_solver(config: SumsConfig, folder: Path) -> None:
    """Train the tiny model on the sloppy solver's solutions, and save it with its tokenizer in `folder`."""
    rng = np.random.default_rng(config.seed)
    solver = SloppySolver(config, rng)
    tokenizer = _tokenizer()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        model = _model(tokenizer)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 5e-3, total_steps=config.updates, pct_start=0.1, cycle_momentum=False
    )
    for _ in trange(config.updates, desc="Sums policy", leave=False):
        texts = [f"<start>{x}\n{solver.solve(x)}<stop>" for x in draw_problems(_BATCH, config.steps, rng)]
        ids = torch.tensor(tokenizer(texts).input_ids)
        optimiser.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
    with replacing(folder) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\\boxed\{|[\s\S]"), "isolated")
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<start>",
        eos_token="<stop>",
        chat_template="<start>{{ messages[-1].content }}{{ '\n' }}",
    )


def _model(tokenizer: transformers.PreTrainedTokenizerFast) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(
        "qwen3",
        vocab_size=len(_WORDS),
        hidden_size=_WIDTH,
        intermediate_size=3 * _WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        initializer_range=0.06,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        **{name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
    )
    return transformers.AutoModelForCausalLM.from_config(config)
