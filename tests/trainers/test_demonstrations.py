import sys

import numpy as np
import pytest
from stable_baselines3 import SAC

from verifier_rl import ProgressReward, RelabelingReplayBuffer, add_demonstrations, record_demonstrations
from verifier_rl.experiments.cli import main
from verifier_rl.rewards.data.read_rollouts import read_rollouts

from support.fakes import Brightness, Corridor


def trainer(env):
    policy = "MultiInputPolicy" if env.keyed else "MlpPolicy"
    return SAC(policy, ProgressReward(env, Brightness()), buffer_size=50, replay_buffer_class=RelabelingReplayBuffer)


@pytest.mark.parametrize("keyed", [False, True])
def test_recorded_demonstrations_enter_the_buffer_relabelled_with_their_actions_scaled(tmp_path, keyed):
    env = Corridor(3, keyed=keyed)
    env.action_space.low[:], env.action_space.high[:] = 0, 4
    record_demonstrations(env, lambda _: np.array([3.0]), tmp_path, 2)
    model = trainer(env)
    assert add_demonstrations(model, tmp_path) == 6
    buffer = model.replay_buffer
    following = buffer.next_observations["x"] if keyed else buffer.next_observations
    assert buffer.rewards[:6, 0] == pytest.approx([-0.99, -0.98, 1] * 2)
    assert (buffer.actions[:6].ravel().tolist(), following[:6].ravel().tolist()) == ([0.5] * 6, [1, 2, 3] * 2)
    with pytest.raises(ValueError, match=r"000000\.npz has observations of shape"):
        add_demonstrations(trainer(Corridor(keyed=not keyed)), tmp_path)
    with pytest.raises(ValueError, match="exists"):
        record_demonstrations(env, lambda _: np.array([3.0]), tmp_path, 2)


def test_the_command_records_a_function_on_a_stock_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_driver.py").write_text("def swing(state): return 2 * int(state[1] > 0)")
    main(["record", "MountainCar-v0", "--policy", "my_driver:swing", "--count", "1", "--task", "climb", "--out", "out"])
    assert [(x.task, x.success, len(x.frames)) for x in read_rollouts(tmp_path / "out", 10)] == [("climb", True, 10)]
