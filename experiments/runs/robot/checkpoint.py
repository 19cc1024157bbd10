"""A robot run's checkpoint: one file, which holds only the transitions that exist, and can run no code."""

import io
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.save_util import recursive_getattr

from verifier_rl.rewards.storage import check_version, replacing

FORMAT_VERSION = 2
"""Version 1 held the buffer's empty rows too."""
CHECKPOINT = "checkpoint.pkl"

_COUNTERS = ("num_timesteps", "_n_updates", "_episode_num", "_n_calls")
_ADMITTED = {
    "builtins": ("range",),
    "collections": ("deque", "OrderedDict"),
    "gymnasium.spaces.box": ("Box",),
    "gymnasium.spaces.dict": ("Dict",),
    "gymnasium.spaces.discrete": ("Discrete",),
    "gymnasium.spaces.multi_binary": ("MultiBinary",),
    "gymnasium.spaces.multi_discrete": ("MultiDiscrete",),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
    "numpy.random._pcg64": ("PCG64",),
    "numpy.random._pickle": ("__bit_generator_ctor", "__generator_ctor"),
    "numpy.random.bit_generator": ("SeedSequence", "__pyx_unpickle_SeedSequence"),
    "stable_baselines3.common.running_mean_std": ("RunningMeanStd",),
    "stable_baselines3.her.goal_selection_strategy": ("GoalSelectionStrategy",),
    "torch": ("device",),
    "verifier_rl.configs.shaping": ("ShapingConfig",),
    "verifier_rl.experiments.runs.robot.checkpoint": ("_padded", "_tensor"),
    "verifier_rl.rewards.backends.fitted.compact": ("Basis",),
    "verifier_rl.rewards.backends.fitted.folder": ("Fitted", "Manifest"),
    "verifier_rl.rewards.backends.fitted.refit": ("BalancedRidge", "CompactRollout", "Refit"),
    "verifier_rl.rewards.rollouts": ("Rollout",),
    "verifier_rl.trainers.buffer": ("RelabelingReplayBuffer.__new__", "StoredEpisode", "_Transition"),
    "verifier_rl.trainers.rescoring": ("Rescorer", "_Source"),
    "verifier_rl.wrappers.relabelling": ("RelabelQueue", "_Job", "_Scored"),
}


def write_checkpoint(out: Path, model: BaseAlgorithm, **more: object) -> None:
    """One file, so that the model, the buffer with its pending episodes, and the rest always belong together."""
    model.save(weights := io.BytesIO())
    buffer = getattr(model, "replay_buffer", None)
    saved = {"format_version": FORMAT_VERSION, "model": weights.getvalue(), "buffer": buffer, **more}
    try:
        with replacing(out / CHECKPOINT) as partial, partial.open("wb") as file:
            _Trimming(file, buffer).dump(saved)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"Cannot write {out / CHECKPOINT}, which is left as it was: {error.strerror}") from error


def read_checkpoint(out: Path) -> dict[str, Any]:
    """What `write_checkpoint` was given, with the model still as bytes."""
    with (out / CHECKPOINT).open("rb") as file:
        try:
            saved: dict[str, Any] = _Restricted(file).load()
            version = saved["format_version"]
        except Exception as error:  # Damage can surface as nearly any error.
            raise ValueError(f"{out / CHECKPOINT} is damaged, or is no checkpoint: {error}") from error
    if version != 1:
        check_version(out / CHECKPOINT, version, FORMAT_VERSION)
    return saved


def restore_model(model: BaseAlgorithm, saved: bytes) -> None:
    """Give a new model a saved one's weights, optimisers and counters. SB3's own `load` would unpickle the rest."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        data = json.loads(archive.read("data"))
        files = [name for name in archive.namelist() if name.endswith(".pth")]
        states = {name.removesuffix(".pth"): _safely_loaded(archive.read(name)) for name in files}
    for name, value in (states.pop("pytorch_variables", None) or {}).items():
        recursive_getattr(model, name).data.copy_(value)
    model.set_parameters(states)
    vars(model).update({name: int(data[name]) for name in _COUNTERS if name in data})


class _Trimming(pickle.Pickler):
    """Leaves out the buffer's rows that were never written."""

    def __init__(self, file: io.BufferedWriter, buffer: BaseBuffer | None) -> None:
        super().__init__(file, protocol=5)
        self._used, self._tables = 0, set[int]()
        if buffer is not None and not buffer.full:
            values = [
                x for value in vars(buffer).values() for x in (value.values() if isinstance(value, dict) else [value])
            ]
            tables = [x for x in values if isinstance(x, np.ndarray) and x.shape[:1] == (buffer.buffer_size,)]
            # A buffer that optimises its memory keeps the next observation one row ahead.
            self._used, self._tables = buffer.pos + 1, {id(table) for table in tables if table.dtype != object}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # Torch's own form holds a second, unrestricted pickle.
            return _tensor, (value.detach().cpu().numpy(),)
        return (_padded, (value[: self._used], len(value))) if id(value) in self._tables else NotImplemented


class _Restricted(pickle.Unpickler):
    """Admits only the types that a checkpoint holds."""

    def find_class(self, module: str, name: str) -> Any:
        known = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(known, type) and issubclass(known, BaseBuffer):  # A user's learner may bring its own.
            return known
        if name not in _ADMITTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


def _padded(rows: NDArray[Any], length: int) -> NDArray[Any]:
    table = np.zeros((length, *rows.shape[1:]), rows.dtype)
    table[: len(rows)] = rows
    return table


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.tensor(array)


def _safely_loaded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
