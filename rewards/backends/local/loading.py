"""Load a transformers model with its tokenizer or processor."""

import torch
import transformers

from verifier_rl.rewards.errors import VerifierError

type Processor = transformers.ProcessorMixin | transformers.PreTrainedTokenizerBase
"""A vision-language model's processor, or a text model's tokenizer."""


def load_model(name: str, device: str = "auto", dtype: str = "auto") -> tuple[transformers.PreTrainedModel, Processor]:
    """The frozen model on its device, and its processor (a tokenizer for a text model)."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        sees = hasattr(config, "vision_config")
        processor = (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise VerifierError(f"Cannot load the model {name!r}: {error}") from error
    return load_weights(name, device, dtype), processor


def load_weights(name: str, device: str = "auto", dtype: str = "auto") -> transformers.PreTrainedModel:
    """The frozen model on its device. A checkpoint that lacks weights is refused."""
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if dtype in ("auto", "fast"):
        native = dtype == "fast" and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_tile"))
        dtype = "bfloat16" if native or device != "cpu" else "float32"
    try:
        sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model, report = auto.from_pretrained(name, dtype=getattr(torch, dtype), output_loading_info=True)
    except (OSError, ValueError) as error:
        raise VerifierError(f"Cannot load the model {name!r}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise VerifierError(f"{name} lacks {len(missing)} weights, such as {missing[0]}: its scores would be random")
    return model.to(device).eval().requires_grad_(False)
