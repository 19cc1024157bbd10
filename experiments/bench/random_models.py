"""Models of real shapes with random weights, for timing alone. They need no download."""

from collections.abc import Mapping

import tokenizers
import torch
import transformers

from verifier_rl.configs.rubrics import load_rubric
from verifier_rl.experiments.bench.timing import WORDS
from verifier_rl.rewards.scoring.prompts import Query

type Loaded = tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin]
"""A model, and its tokenizer or processor."""

QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_VL_8B_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
TOY = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
}

_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def random_model(
    text: Mapping[str, object], tower: Mapping[str, object] | None, device: str, dtype: torch.dtype
) -> Loaded:
    """Qwen3 and its tokenizer, or with a `tower`, Qwen3-VL and its processor."""
    processor = tokenizer = _tokenizer()
    if tower is None:
        auto, config = transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model("qwen3", **text)
    else:
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
        config = transformers.AutoConfig.for_model(
            "qwen3_vl",
            text_config={**text, "rope_parameters": rope},
            vision_config={**tower, "out_hidden_size": text["hidden_size"]},
            **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()},
        )
        auto, images = transformers.AutoModelForImageTextToText, transformers.Qwen2VLImageProcessor(patch_size=16)
        processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
    with torch.device(device):
        return auto.from_config(config, dtype=dtype).eval().requires_grad_(False), processor


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Trained on the benchmarks' own prompts, so that a word is one token, as it mostly is for a real model."""
    texts = [" ".join(WORDS * 2)]
    for name, kind in (("math", "compare"), ("robot", "progress")):
        rubric = load_rubric(name)
        query = Query(kind, ("",), (("",), ("",)), rubric.guidance, " ".join(rubric.criteria.values()), 20)  # type: ignore[arg-type]
        texts += [*map(str, query.evidence()), query.question()]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    inner.add_special_tokens(list(_VISION_TOKENS.values()))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
