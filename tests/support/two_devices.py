"""Two pretend GPUs, `gpu:0` and `gpu:1`. They compute on the CPU, and refuse mixed devices and `.numpy()` as CUDA does.

Importing this patches torch, so it needs a process of its own. It says nothing about kernels, speed or memory.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, _tensor = torch.ops.aten, torch.tensor
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    """A CPU tensor that claims to be elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real, device):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, real.shape, device=device, requires_grad=False, **layout)
        self.real_tensor = real
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["real_tensor"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, *_):
        return OnDevice(inner["real_tensor"], device)

    def __repr__(self):
        return f"{self.real_tensor} on {self.device}"

    def __getitem__(self, index):
        return super().__getitem__(_as_tensors(index))

    def __setitem__(self, index, value):
        value = _tensor(value, dtype=self.dtype) if isinstance(value, int | float) else value
        super().__setitem__(_as_tensors(index), value)

    def tolist(self):
        return self.real_tensor.tolist()

    def new_tensor(self, data):
        return _tensor(data, dtype=self.dtype).to(self.device)


class TwoDevices(TorchDispatchMode):
    """Within it, tensors can be made on the devices."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    devices, wanted = {x.device for x in tensors if isinstance(x, OnDevice)}, kwargs.get("device")
    if not devices and (wanted is None or torch.device(wanted).type != "gpu"):
        return function(*args, **kwargs)
    name = function.overloadpacket
    if name in _INDEXING:  # Indices may stay on the CPU.
        tensors = [x for x in (args[0], *args[2:3]) if isinstance(x, torch.Tensor)]
    on_cpu = any(not isinstance(x, OnDevice) and x.dim() for x in tensors)
    if name not in (aten.copy_, aten._to_copy) and (on_cpu or len(devices) > 1):
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}: {devices}, CPU: {on_cpu}")
    device = torch.device(wanted or (args[0].device if name is aten.copy_ else next(iter(devices))))
    real_args, real_kwargs = tree_map(lambda x: x.real_tensor if isinstance(x, OnDevice) else x, (args, kwargs))
    result = function(*real_args, **real_kwargs | ({"device": torch.device("cpu")} if wanted else {}))
    if device.type == "cpu":
        return result
    device = torch.device("gpu", device.index or 0)
    result = tree_map(lambda x: OnDevice(x, device) if isinstance(x, torch.Tensor) else x, result)
    if devices and result is not None and name is not aten._to_copy:
        return return_and_correct_aliasing(function, args, kwargs, result)
    return result


def _as_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(_as_tensors, index))
    return _tensor(index, dtype=torch.long) if isinstance(index, list | np.ndarray) else index


def _then_moved(make):
    return lambda *args, device=None, **kwargs: make(*args, **kwargs).to(device)


_setup_privateuseone_for_python_backend("gpu")
torch.tensor, torch.as_tensor = _then_moved(torch.tensor), _then_moved(torch.as_tensor)
torch.__future__.set_swap_module_params_on_conversion(True)
