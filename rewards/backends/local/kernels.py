"""Faster kernels than torch's defaults for the operations that take nearly all of a verifier's time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_plain = ContextVar("plain", default=False)
_LEAST_PRODUCT = 2**24
"""Multiplications, below which oneDNN's set-up costs more than it saves."""


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Queries are [key heads, query heads for each, tokens, size]; keys and values [key heads, tokens, size]."""
    if query.is_cpu and query.dtype == torch.bfloat16:  # The fused CPU kernel leaves bfloat16 instructions unused.
        scores = (query * scale).flatten(1, 2) @ key.mT
        weights = scores.unflatten(1, query.shape[1:3]).add_(mask).softmax(-1)
        return torch.unflatten(weights.flatten(1, 2) @ value, 1, query.shape[1:3])
    # The query heads that share a key head see it through a stride of zero.
    keys, values = (x[:, None].expand(-1, query.shape[1], -1, -1) for x in (key, value))
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale)


def fast_products(weight: Tensor) -> AbstractContextManager[object]:
    """Within it, this thread's large float32 linear layers run on oneDNN, since MKL is half as fast on AMD's CPUs."""
    available = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    float32_on_cpu = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if available and float32_on_cpu and not torch.is_grad_enabled() and not _plain.get():
        return _OneDnn()
    return nullcontext()


@contextmanager
def plain_products() -> Iterator[None]:
    """Turns `fast_products` off, for a baseline."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def attention_for_any_shape() -> AbstractContextManager[object]:
    """Within it, attention avoids cuDNN, which builds a graph for each new shape. Nearly every shape here is new."""
    kernels: AbstractContextManager[object] = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    return kernels


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """The array as a tensor there, without waiting for the work that a GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) == 3 and not torch.compiler.is_compiling():
            inputs, weight, bias = args
            if inputs.dtype == weight.dtype == torch.float32 and inputs.numel() * len(weight) >= _LEAST_PRODUCT:
                return linear(inputs.to_mkldnn(), weight, bias).to_dense()
        return func(*args, **(kwargs or {}))
