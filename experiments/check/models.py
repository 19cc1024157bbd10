"""Look at a model on the Hub or in a folder, without its weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from verifier_rl.experiments.check.machine import Needs
from verifier_rl.rewards.errors import needs_extra

with needs_extra("local"):
    import huggingface_hub
    import transformers
    from huggingface_hub.errors import GatedRepoError

    from verifier_rl.rewards.backends.local.loading import skeleton

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def small_file(name: str, file: str) -> Path:
    """One file of a model. If it cannot be had, the error names the fix."""
    try:
        return Path(transformers.utils.cached_file(name, file))
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise OSError(f"{name} is gated. Accept its licence on the Hub, and run: hf auth login") from None
        cause = str(error).splitlines()[0]
        raise OSError(
            f"Cannot get {file} of {name}. Check the name, the network and `hf auth login`. {cause}"
        ) from None


def weightless(name: str, needs: Needs) -> PreTrainedModel:
    """The model with no weights. Those join the downloads, unless they are here already."""
    small_file(name, "config.json")
    config = transformers.AutoConfig.from_pretrained(name)
    model = skeleton(config)
    note_download(name, model.num_parameters() * getattr(config.dtype, "itemsize", 4), needs)
    return model


def note_download(name: str, size: float, needs: Needs) -> None:
    """Count a model's weights among the downloads, unless they are here already."""
    if not Path(name).is_dir() and not any(
        isinstance(huggingface_hub.try_to_load_from_cache(name, file), str) for file in _WEIGHTS
    ):
        needs.downloads[name] = size
