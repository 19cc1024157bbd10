"""Stable-Baselines3 callbacks."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

_GRACE_SECONDS = 5
"""How long a run that was asked to stop still waits for its verifier."""


class LogVerifierHealth(BaseCallback):
    """Log `RelabelQueue.health` under verifier/: true success beside the verifier's score, AUROC, VOC and failures."""

    def _on_step(self) -> bool:
        queue = getattr(getattr(self.model, "replay_buffer", None), "queue", None)
        if queue is not None and self.n_calls % 20 == 0:
            for name, value in queue.health().items():
                self.logger.record(f"verifier/{name}", value)
        return True


class Supervisor(BaseCallback):
    """Move a progress bar, and turn Ctrl-C or SIGTERM into a stop between two steps, where all state is whole."""

    def __init__(self, bar: tqdm, steps_per_action: int) -> None:
        super().__init__()
        self._bar, self._scale = bar, steps_per_action
        self.asked_to_stop = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A second signal stops at once."""
        caught = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.asked_to_stop:
            raise SystemExit(128 + number)
        self.asked_to_stop = True
        if queue := getattr(getattr(vars(self).get("model"), "replay_buffer", None), "queue", None):
            queue.deadline = time.monotonic() + _GRACE_SECONDS

    def _on_rollout_start(self) -> None:
        if self.asked_to_stop:
            raise KeyboardInterrupt

    def _on_step(self) -> bool:
        self._bar.update(self.num_timesteps * self._scale - self._bar.n)
        return True
