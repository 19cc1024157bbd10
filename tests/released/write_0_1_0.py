"""How the files in 0.1.0/ were made. It runs only with commit 9389dee, under Python 3.11, in an empty folder.

`expected.json` holds what that release itself read back from them. The verifiers of the buffers are stand-ins.
"""

import json
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
from fakes import Brightness, Corridor
from stable_baselines3 import SAC

from verifier_rl import ProgressReward, RelabelingReplayBuffer, Verifier, VerifierError
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.compare import compare
from verifier_rl.trainers import callbacks, records
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.wrappers.flow import SmallFlowPolicy

assert sys.version_info[:2] == (3, 11)
expected = {
    "robot_command": (
        "train fetch --flow.demonstrations 2 --flow.updates 20 --fit-rollouts 3 --image-size 32 --steps 300 "
        "--evaluations 2 --evaluation-episodes 1 --sac.warmup 10 --sac.updates 1 --sac.hidden 8 "
        "--verifier.dtype float32"
    ),
    "grpo_command": (
        "train sums --preference oracle --sums.updates 20 --steps 2 --evaluations 2 --groups 2 --group-size 4 "
        "--eval-limit 2 --new-tokens 9 --lora-rank 1"
    ),
}

# A robot run that Ctrl-C stopped in mid-episode. Its folder also holds a fitted verifier and a flow policy.
step = callbacks.Supervisor._on_step
callbacks.Supervisor._on_step = lambda self: (self.num_timesteps == 43 and signal.raise_signal(2)) or step(self)
with suppress(SystemExit):
    main(f"{expected['robot_command']} --out robot-run".split())
callbacks.Supervisor._on_step = step

# A GRPO run that stopped after its first checkpoint.
save = records.RunRecord.save


def save_and_stop(self, *arguments, **changes):
    save(self, *arguments, **changes)
    if Path("grpo-run/checkpoint-1").exists():
        raise KeyboardInterrupt


records.RunRecord.save = save_and_stop
with suppress(SystemExit):
    main(f"{expected['grpo_command']} --out grpo-run".split())
records.RunRecord.save = save

fitted = Verifier("robot-run/verifier")
env = ProgressReward(gym.make("verifier_rl/Fetch-v0", image_size=32, max_episode_steps=6), fitted, record="rollouts")
env.reset(seed=0)
for _ in range(6):
    *_, info = env.step(np.ones(4))
next(Path("rollouts").iterdir()).rename("rollouts/episode.npz")
expected["rewards"] = info["verifier_rl"].episode.relabel().rewards.tolist()

flow = SmallFlowPolicy.load(next(Path("robot-run").glob("policy-*.safetensors")))
expected["chunk"] = flow.act({"state": np.zeros((1, 11), np.float32)}, np.ones((1, 5, 4)), [""]).tolist()

cached = Verifier("HuggingFaceTB/SmolLM2-135M-Instruct", cache="cache.sqlite", criteria=1)
expected["cached_score"] = cached.score("What is 12 × 12?", "144")

# Two models, each with a buffer that holds two scored episodes, two that wait for the verifier, and a running one.
for name, keyed, n_steps in [("sac", False, 3), ("dsrl", True, 1)]:
    env = ProgressReward(Corridor(keyed=keyed), Brightness(fails=lambda calls: calls > 2), weight=2, gamma=0.9)
    settings = {
        "buffer_size": 50,
        "seed": 0,
        "replay_buffer_class": RelabelingReplayBuffer,
        "replay_buffer_kwargs": {"repeatable": True, "n_steps": n_steps, "gamma": 0.9},
    }
    if keyed:
        model = DsrlSAC.build(
            env, SacConfig(updates=1, warmup=8, batch_size=4, critics=2, hidden=(8,)), 0.9, **settings
        )
    else:
        model = SAC("MlpPolicy", env, gamma=0.9, learning_starts=8, policy_kwargs={"net_arch": [8]}, **settings)
    with suppress(VerifierError):
        model.learn(22)
    model.save(f"{name}/model.zip")
    model.save_replay_buffer(f"{name}/buffer.pkl")
    observation = np.ones(1, np.float32)
    expected[name] = {
        "action": model.predict({"x": observation} if keyed else observation, deterministic=True)[0].tolist(),
        "rewards": model.replay_buffer.rewards[: model.replay_buffer.size(), 0].tolist(),
    }

config = RobotRun(steps=20, evaluations=2, evaluation_episodes=1, sac=SacConfig(updates=1, warmup=30, batch_size=4))
compare(config, "comparison", seeds=[0], make_env=Corridor, verifier=Brightness())

Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
for pattern in ["**/logs", "**/.*lock", "**/README.md", "comparison/*.[hps][tnv]*", "comparison/*/*/[lcm]*"]:
    for path in list(Path().glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
