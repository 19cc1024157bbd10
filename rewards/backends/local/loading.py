"""Load a transformers model with its tokenizer or processor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from transformers.integrations import deepspeed

from verifier_rl.rewards.errors import VerifierError

_FSDP_LOADING = "FSDP_CPU_RAM_EFFICIENT_LOADING"
_SHARE_FOR_WEIGHTS = 0.85
"""Of a GPU's free memory. The rest is for activations."""

type Processor = transformers.ProcessorMixin | transformers.PreTrainedTokenizerBase
"""A vision-language model's processor, or a text model's tokenizer."""


class Depth(NamedTuple):
    """How many of its first layers a model is loaded with. None keeps all."""

    decoder: int | None = None
    tower: int | None = None


def load_model(
    name: str, device: str = "auto", dtype: str = "auto", depth: Depth | None = None
) -> tuple[transformers.PreTrainedModel, Processor]:
    """The frozen model on its device, and its processor."""
    processor = load_processor(name)
    return load_weights(name, device, dtype, depth), processor


def load_processor(name: str) -> Processor:
    """A vision-language model's processor, or a text model's tokenizer."""
    try:
        sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        return (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise VerifierError(f"Cannot load the model {name!r}: {error}") from error


def load_weights(
    name: str, device: str = "auto", dtype: str = "auto", depth: Depth | None = None
) -> transformers.PreTrainedModel:
    """The frozen model on its device. A checkpoint that lacks weights is refused.

    `auto` is this process's own GPU. A lone process spreads a model that is too large for that one over all of them.
    """
    place = _own_device() if device == "auto" else device
    precision = precision_of(dtype, place)
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        with _unsharded(), _cut(config, depth) if depth else nullcontext():
            spread = _spread(config, precision) if device == "auto" else {}
            model, report = _class_of(config).from_pretrained(
                name, config=config, dtype=precision, output_loading_info=True, **spread
            )
    except (OSError, ValueError) as error:
        raise VerifierError(f"Cannot load the model {name!r}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise VerifierError(f"{name} lacks {len(missing)} weights, such as {missing[0]}: its scores would be random")
    if any(weight.is_meta for weight in model.parameters()):
        raise VerifierError(f"{name} does not fit the GPUs' free memory. Serve it elsewhere, and pass base_url.")
    return (model if spread else model.to(place)).eval().requires_grad_(False)


def precision_of(dtype: str, device: str) -> torch.dtype:
    """The type that a `dtype` setting stands for on that device."""
    if dtype in ("auto", "fast"):
        native = dtype == "fast" and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_tile"))
        dtype = "bfloat16" if native or device != "cpu" else "float32"
    precision: torch.dtype = getattr(torch, dtype)
    return precision


def skeleton(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """The model with no memory behind its weights, to count them."""
    with _unsharded(), torch.device("meta"):
        return _class_of(config).from_config(config)


def _class_of(config: transformers.PreTrainedConfig) -> Any:
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _own_device() -> str:
    """A launcher names each process's GPU long before the trainer selects it."""
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return "cpu"
    if "LOCAL_RANK" not in os.environ:
        return accelerator.type
    return f"{accelerator.type}:{int(os.environ['LOCAL_RANK']) % torch.accelerator.device_count()}"


def _spread(config: transformers.PreTrainedConfig, precision: torch.dtype) -> dict[str, object]:
    """The arguments that divide a model among the GPUs, or none where one will do."""
    if torch.cuda.device_count() < 2 or "LOCAL_RANK" in os.environ:
        return {}

    def room(index: int) -> int:
        return int(_SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info(index)[0])

    if skeleton(config).num_parameters() * precision.itemsize <= room(torch.cuda.current_device()):
        return {}
    return {"device_map": "balanced", "max_memory": {index: room(index) for index in range(torch.cuda.device_count())}}


@contextmanager
def _cut(config: transformers.PreTrainedConfig, depth: Depth) -> Iterator[None]:
    """Take the later layers out of `config`. Within this, transformers does not list their weights as unexpected."""
    if depth.decoder:
        text = config.get_text_config()
        text.num_hidden_layers = min(depth.decoder, text.num_hidden_layers)
        if "layer_types" in vars(text) and text.layer_types:
            text.layer_types = text.layer_types[: depth.decoder]
    if depth.tower and (tower := getattr(config, "vision_config", None)):
        field = "depth" if hasattr(tower, "depth") else "num_hidden_layers"
        setattr(tower, field, min(depth.tower, getattr(tower, field)))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _unsharded() -> Iterator[None]:
    """Once a trainer's settings ask for ZeRO-3 or FSDP, transformers leaves every model that it loads partly empty."""
    zero, fsdp = deepspeed._hf_deepspeed_config_weak_ref, os.environ.pop(_FSDP_LOADING, None)
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero
        if fsdp is not None:
            os.environ[_FSDP_LOADING] = fsdp
