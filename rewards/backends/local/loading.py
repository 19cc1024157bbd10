"""Load a transformers model with its tokenizer or processor."""

from typing import Any

import torch
import transformers

from verifier_rl.rewards.errors import VerifierError


def load_model(name: str, device: str = "auto", dtype: str = "auto") -> tuple[Any, Any]:
    """The frozen model on its device, and its processor (a tokenizer for a text model)."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        sees = hasattr(config, "vision_config")
        processor = (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise VerifierError(f"Cannot load the model {name!r}: {error}") from error
    return load_weights(name, device, dtype), processor


def load_weights(name: str, device: str = "auto", dtype: str = "auto") -> Any:
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if dtype in ("auto", "fast"):
        native = dtype == "fast" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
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
