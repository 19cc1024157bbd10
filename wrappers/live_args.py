"""Let `gym.make(env.spec)` rebuild a wrapper that holds a model."""

from typing import Self

from gymnasium.utils import RecordConstructorArgs


class RecordLiveArgs(RecordConstructorArgs):
    """Like `RecordConstructorArgs`, but copies of the env's spec share the arguments, and so the loaded model."""

    def __init__(self, **arguments: object) -> None:
        self._saved_kwargs = _Shared(arguments)


class _Shared(dict[str, object]):
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self)
