"""Choose the back end that a verifier's settings name."""

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Backend
from verifier_rl.rewards.errors import VerifierError, needs_extra


def open_backend(config: VerifierConfig) -> Backend:
    if config.model is None:
        raise VerifierError("This verifier was built on a live model, so another process cannot load it")
    with needs_extra("local"):
        from verifier_rl.rewards.backends.loading import load_model
        from verifier_rl.rewards.backends.local import LocalBackend

    return LocalBackend(*load_model(config.model, config.device, config.dtype), batch_tokens=config.batch_tokens)
