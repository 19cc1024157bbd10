"""Find a GRPO run's last whole checkpoint, and make one when the run is asked to stop."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

REWARD_STATE = "verifier_rl"
"""Our key among the trainer's `stateful_callbacks`, which each checkpoint holds."""
_GRACE_SECONDS = 15


def last_checkpoint(out: Path) -> tuple[int, dict[str, Any]]:
    """Its step, or 0 if there is none, and the reward's state in it. The trainer's state is written last."""
    for step in sorted((int(x.name.removeprefix("checkpoint-")) for x in out.glob("checkpoint-[0-9]*")), reverse=True):
        with suppress(FileNotFoundError, json.JSONDecodeError):
            state = json.loads((out / f"checkpoint-{step}/trainer_state.json").read_text(encoding="utf-8"))
            return step, (state.get("stateful_callbacks") or {}).get(REWARD_STATE, {})
    return 0, {}


@contextmanager
def stop_requests(*, catch: bool) -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets. A second one, or a step that outlasts the grace, stops at once."""
    asked = threading.Event()
    again = threading.Timer(_GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))

    def note(number: int, frame: FrameType | None) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        again.start()

    caught = (signal.SIGINT, signal.SIGTERM) if catch and threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in caught}
    try:
        yield asked
    finally:
        again.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
