"""Which verifier and shaping an env asks for, in a form that crosses between processes as plain data.

A worker process holds a copy of the verifier that its env factory closed over. The copy is never asked: it carries a
tag, by which the training process finds its own object again.
"""

import io
import multiprocessing
import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Self, TypeIs

import cloudpickle

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.verifier import Verifier

type Tag = tuple[int, str]
"""The id of the process that owns a verifier, and a name for it there."""

_TAG = "_verifier_rl_tag"
_OWNED: weakref.WeakValueDictionary[Tag, ProgressVerifier] = weakref.WeakValueDictionary()
_BUILT_IN_WORKERS: dict[Tag, ProgressVerifier] = {}


class RewardSpec:
    """A verifier with its shaping. `gamma_given` says whether the user chose `shaping.gamma`."""

    def __init__(self, verifier: ProgressVerifier, shaping: ShapingConfig, gamma_given: bool = False) -> None:
        self.shaping, self.gamma_given = shaping, gamma_given
        self._verifier: ProgressVerifier | None = verifier
        parent, tag = multiprocessing.parent_process(), getattr(verifier, _TAG, None)
        if parent is None:
            self._tag, self._must_send = _own(verifier), False
        elif isinstance(tag, tuple) and tag[0] == parent.pid:
            self._tag, self._must_send = tag, False
        else:  # The worker built it, so the training process needs one copy.
            self._tag, self._must_send = _new_tag(), True

    @property
    def verifier(self) -> ProgressVerifier:
        """The verifier as this process has it."""
        if self._verifier is None:
            raise RuntimeError("This episode's verifier is in another process. Pass one: episode.relabel(verifier)")
        return self._verifier

    def __reduce__(self) -> tuple[object, ...]:
        copy = cloudpickle.dumps(self._verifier) if self._must_send else None
        self._must_send = False
        return RewardSpec._received, (self._tag, copy, self.shaping, self.gamma_given)

    @classmethod
    def _received(cls, tag: Tag, copy: bytes | None, shaping: ShapingConfig, gamma_given: bool) -> Self:
        if copy is not None:
            _BUILT_IN_WORKERS[tag] = _load_copy(copy)
        spec = cls.__new__(cls)
        spec.shaping, spec.gamma_given, spec._tag, spec._must_send = shaping, gamma_given, tag, False
        spec._verifier = _OWNED.get(tag, _BUILT_IN_WORKERS.get(tag))
        return spec


def is_progress_verifier(candidate: object) -> TypeIs[ProgressVerifier]:
    """Whether it has a `progress` method."""
    return callable(getattr(candidate, "progress", None))


def expected_frames(verifier: object, image_size: int | None) -> tuple[tuple[str, ...], int]:
    """The cameras that a verifier was fitted on, and the size to shrink frames to. A non-verifier is refused."""
    if not is_progress_verifier(verifier):
        raise TypeError(f"The verifier needs a progress(task, frames) method, such as Verifier's: got {verifier!r}")
    if image_size is None:
        image_size = verifier.config.image_size if isinstance(verifier, Verifier) else VerifierConfig.image_size
    check_int("image_size", image_size, 1)
    return verifier.cameras if isinstance(verifier, Verifier) else (), image_size


def own_verifiers_in(factories: list[Callable[[], object]]) -> list[ProgressVerifier]:
    """Tag the verifiers that env factories hold, before those go to workers. The caller keeps them alive."""
    found: list[ProgressVerifier] = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            if is_progress_verifier(type(value)) and is_progress_verifier(value):
                found.append(value)
                return tuple, ()  # There is no need to look inside.
            return super().reducer_override(value)

    with suppress(Exception):  # Forked workers need no pickle, and for the others their own pickling will say why.
        Finder(io.BytesIO()).dump(factories)
    for verifier in found:
        _own(verifier)
    return found


def _own(verifier: ProgressVerifier) -> Tag:
    tag = getattr(verifier, _TAG, None)
    if isinstance(tag, tuple) and tag[0] == os.getpid() and _OWNED.get(tag) is verifier:
        return tag
    tag = _new_tag()
    with suppress(TypeError):  # An object with slots takes no tag, so its workers send a copy back.
        _OWNED[tag] = verifier
        vars(verifier)[_TAG] = tag
    return tag


def _new_tag() -> Tag:
    return os.getpid(), uuid.uuid4().hex


@lru_cache(maxsize=8)
def _load_copy(copy: bytes) -> ProgressVerifier:
    """Equal copies become one object, so that all workers' episodes share a batch."""
    verifier: ProgressVerifier = cloudpickle.loads(copy)
    return verifier
