"""Add up the memory and disk that a run needs, and hold them against this machine's."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Needs:
    """Bytes, by what they are for. They leave out activations, so a run needs at least this much."""

    memory: dict[str, float] = field(default_factory=dict)
    """On each process's GPU, or in RAM where there is none."""
    downloads: dict[str, float] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    """The settings that lower `memory`."""

    def check_memory(self) -> str:
        """Raise a `ValueError` if the parts cannot fit."""
        if not self.memory:
            return "no large model was counted"
        room, place = memory_here()
        text = f"{_added_up(self.memory)}, and {place} is {_gb(room)}"
        if sum(self.memory.values()) > room:
            raise ValueError(f"{text}. {' '.join(self.advice) or 'Use a machine with more.'}")
        return text

    def check_disk(self, out: str) -> str:
        """Raise an `OSError` if the downloads cannot fit, or nothing can be written in `out`."""
        if not os.access(folder := _existing(out), os.W_OK) or not folder.is_dir():
            raise OSError(f"Cannot write in {folder}. Choose another --out.")
        text = f"{_gb(shutil.disk_usage(folder).free)} is free for the run"
        if not self.downloads:
            return text
        from huggingface_hub.constants import HF_HUB_CACHE

        free = shutil.disk_usage(_existing(HF_HUB_CACHE)).free
        text += f"; downloads take {_added_up(self.downloads)}, and {_gb(free)} is free for them"
        if sum(self.downloads.values()) > free:
            raise OSError(f"{text}. Point HF_HOME at a larger disk.")
        return text


def memory_here() -> tuple[float, str]:
    """The bytes that one process may use for models, and a name for them. A lone process may use all the GPUs."""
    import torch

    if not torch.cuda.is_available():
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "RAM, with no GPU,"
    rank, count = os.environ.get("LOCAL_RANK"), torch.cuda.device_count()
    own = range(count) if rank is None else [int(rank) % count]
    return sum(torch.cuda.mem_get_info(index)[0] for index in own), "the free GPU memory"


def _existing(path: str) -> Path:
    whole = Path(path).absolute()
    return next(folder for folder in (whole, *whole.parents) if folder.exists())


def _added_up(parts: dict[str, float]) -> str:
    return f"{_gb(sum(parts.values()))} ({', '.join(f'{name} {size / 1e9:.1f}' for name, size in parts.items())})"


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
