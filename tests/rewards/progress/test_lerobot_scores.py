"""LeRobot's own reader is tried on these files in test_pi0.py."""

import json

import numpy as np
import pyarrow.parquet
import pytest

from verifier_rl import Verifier, VerifierError
from verifier_rl.rewards.data.video import write_video
from verifier_rl.rewards.progress.lerobot_scores import write_progress

from support.fakes import Brightness, NumberBackend


class Bright(Verifier):
    def __init__(self, fails=None, **settings):
        super().__init__(NumberBackend(), **settings)
        self.eye = Brightness()
        self.fails = fails

    def progress(self, task, frames):
        if self.eye.calls == self.fails:
            raise VerifierError("down")
        return self.eye.progress(task, frames)


def test_a_stopped_run_resumes_and_another_verifiers_score_is_never_replaced(tmp_path):
    (tmp_path / "meta").mkdir()
    info = {"fps": 10, "chunks_size": 9, "video_path": "{episode_index}.mp4", "features": {"top": {"dtype": "video"}}}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    episodes = [{"episode_index": index, "tasks": ["lift"], "length": 5} for index in range(3)]
    (tmp_path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
    for index in range(3):
        write_video(
            tmp_path / f"{index}.mp4", [np.full((16, 16, 3), 20 * n + 10 * index, np.uint8) for n in range(5)], 10
        )

    with pytest.raises(VerifierError, match="episode 2: down"):
        write_progress(tmp_path, Bright(fails=2), "mine", 3)
    path = write_progress(tmp_path, again := Bright(), "mine", 3)
    table = pyarrow.parquet.read_table(path).to_pydict()
    assert (again.eye.calls, table["index"], table["frame_index"]) == (1, list(range(15)), list(range(5)) * 3)
    assert table["progress"] == pytest.approx([0.2 * n + 0.1 * index for index in range(3) for n in range(5)], abs=0.03)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(ValueError, match="another verifier"):
        write_progress(tmp_path, Bright(granularity=5), "mine", 3)
