"""Tell a fitted verifier, which scores each frame alone and can be refitted, from any other."""

from typing import TYPE_CHECKING, cast

from verifier_rl.rewards.backends.cache import CachedBackend
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.verifier import Verifier

if TYPE_CHECKING:
    from verifier_rl.rewards.backends.fitted.backend import FittedBackend


def framewise_backend(verifier: ProgressVerifier) -> FittedBackend | None:
    """The fitted back end, if its head's scores are the verifier's.

    They are not for a subclass that has its own `progress`, or for a discrete judge.
    """
    if not isinstance(verifier, Verifier) or verifier.config.discrete:
        return None
    if type(verifier).progress is not Verifier.progress or type(verifier).progress_many is not Verifier.progress_many:
        return None
    backend = verifier.backend.inner if isinstance(verifier.backend, CachedBackend) else verifier.backend
    # Importing its class would need transformers, which a verifier on a server does without.
    return cast("FittedBackend", backend) if hasattr(backend, "describe") else None
