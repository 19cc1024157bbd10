"""Real architectures, tiny and with random weights, on a byte-level tokenizer."""

import tokenizers
import torch
import transformers as tf

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{% if c.type == 'text' %}{{ c.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    inner.add_tokens(["<think>", "</think>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|video_pad|>", chat_template=TEMPLATE
    )


def build(kind, **changes):
    """A model and its processor."""
    words = tokenizer()
    ids = words.convert_tokens_to_ids
    text = {
        "vocab_size": len(words),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.2,
        "max_position_embeddings": 4096,
        "eos_token_id": words.eos_token_id,
        "pad_token_id": words.pad_token_id,
        "bos_token_id": None,
    } | changes
    torch.manual_seed(0)
    if kind not in ("qwen3_vl", "qwen3_5"):
        return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **text)).eval(), words
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    if kind == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0, 1]
    else:
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        text |= {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    config = tf.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=vision | {"initializer_range": 0.2},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
    )
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)  # A slow decay, so that a wrong recurrent state shows at the score.
    images = tf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": 512 * 512})
    return model, tf.Qwen3VLProcessor(images, words, tf.Qwen3VLVideoProcessor(), chat_template=TEMPLATE)


def save(kind, folder, **changes):
    for part in build(kind, **changes):
        part.save_pretrained(folder)
    return str(folder)
