"""The simulator, the relabelling queue, the replay buffer and the learner, beside their stock counterparts."""

import gc
import pickle
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import PIXELS
from verifier_rl.configs.presets import load_preset
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.bench.timing import seconds
from verifier_rl.experiments.runs.controls import Clock
from verifier_rl.experiments.runs.robot.checkpoint import write_checkpoint
from verifier_rl.experiments.runs.robot.setup import RobotParts, RobotSetup
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.trainers.fit import fit_verifier
from verifier_rl.wrappers.dsrl import chunked
from verifier_rl.wrappers.envs.libero import LiberoEnv
from verifier_rl.wrappers.flow import SmallFlowPolicy
from verifier_rl.wrappers.pi0 import CAMERAS
from verifier_rl.wrappers.progress import ProgressReward
from verifier_rl.wrappers.scripted import demonstrate

_CHUNK = 20


class _Blank(gym.Env[Any, Any]):
    """Costs nothing, so that only our own overhead shows. Its episodes are as long as DSRL's on LIBERO."""

    render_mode, instruction = "rgb_array", "wait"

    def __init__(self, pixels: int = 256, state: int = 8, action: int = 32) -> None:
        self._pixels = pixels
        self.observation_space, self.action_space = gym.spaces.Box(-1, 1, (state,)), gym.spaces.Box(-1, 1, (action,))
        self._state = state

    def reset(self, **_: Any) -> Any:
        self._steps = 0
        return np.zeros(self._state, np.float32), {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return np.zeros(self._state, np.float32), -1.0, False, self._steps == _CHUNK, {"is_success": False}

    def render(self) -> Any:
        return np.zeros((self._pixels, self._pixels, 3), np.uint8)


class _Served(Clock):
    """A stand-in for a server that takes 2 s per rollout, and works on a batch's rollouts side by side."""

    def progress(self, task: str, frames: Sequence[Frame]) -> list[float]:
        return self.progress_many([(task, frames)])[0]

    def progress_many(self, attempts: Sequence[tuple[str, Sequence[Frame]]]) -> list[list[float]]:
        time.sleep(2)
        return [Clock.progress(self, *attempt) for attempt in attempts]


def stock_twin(env: LiberoEnv) -> Any:
    """LIBERO's own `OffScreenRenderEnv`, in the state that `env` has just been reset to."""
    import mujoco
    from libero.libero.envs import OffScreenRenderEnv

    stock = OffScreenRenderEnv(bddl_file_name=str(env.task.bddl), camera_heights=256, camera_widths=256)
    stock.reset()
    model, data, whole = stock.sim.model._model, stock.sim.data._data, mujoco.mjtState.mjSTATE_INTEGRATION
    model.body_pos[:], model.body_quat[:] = env.model.body_pos, env.model.body_quat  # The fixtures' places.
    state = np.empty(mujoco.mj_stateSize(model, whole))
    mujoco.mj_getState(env.model, env.data, state, whole)
    mujoco.mj_setState(model, data, state, whole)
    stock.robots[0].gripper.current_action = env.inner.robots[0].gripper.current_action.copy()
    stock.robots[0].controller.new_update = True  # It would use the pose that it read at its own reset.
    return stock


def libero(config: BenchConfig) -> dict[str, Any]:
    """One scripted pick-and-place, with two 256 px cameras that are looked through every 20 steps."""
    base = gym.make("verifier_rl/Libero-v0")
    actions = np.array([action for _, action, _ in demonstrate(base, seed=0)])
    actions = actions[: (len(actions) - 1) // _CHUNK * _CHUNK].astype(np.float32)
    ours = chunked(base, _CHUNK, CAMERAS)
    reset_time = max(seconds(base.reset) for _ in range(20))
    ours.reset(seed=0)
    inner: Any = base.unwrapped
    stock = stock_twin(inner)
    our_time = sum(seconds(ours.step, chunk) for chunk in actions.reshape(-1, _CHUNK, 7))
    stock_time = sum(seconds(stock.step, action.astype(float)) for action in actions)
    same = np.array_equal(stock.get_sim_state(), inner.inner.sim.get_state().flatten())
    stock.close()
    ours.close()
    return {
        "ratio": stock_time / our_time,
        "steps_per_second": len(actions) / our_time,
        "stock_steps_per_second": len(actions) / stock_time,
        "same_physics": same,
        "slowest_reset_ms": 1000 * reset_time,
    }


def relabel(config: BenchConfig) -> dict[str, Any]:
    """Stock SAC with and without the slow verifier. Turns alternate, so that a drifting machine slows both alike."""
    models = [_sac(None), _sac(_Served())]
    times = [[seconds(model.learn, 600, None, 4, "", False) for model in models] for _ in range(5)]
    sparse, dense = np.sum(times[1:], axis=0)
    return {"ratio": sparse / dense, "steps_per_second": 2400 / dense, "sparse_steps_per_second": 2400 / sparse}


def memory(config: BenchConfig) -> dict[str, Any]:
    """Python and NumPy memory in use after the paper's 3,750 episodes, and after ten times as many."""
    env = ProgressReward(_Blank(32), Clock())
    buffer, used = RelabelingReplayBuffer(1000, env.observation_space, env.action_space, "cpu"), []
    tracemalloc.start()
    for episodes in (3750, 33750):
        _fill(buffer, env, episodes)
        gc.collect()
        used.append(tracemalloc.get_traced_memory()[0] / 2**20)
    return {"mb_after_3750": used[0], "mb_after_37500": used[1]}


def buffer(config: BenchConfig) -> dict[str, Any]:
    """Microseconds per call. Ours for `add` includes the wrapper, the shaping and the queue."""
    plain, wrapped = _Blank(), ProgressReward(_Blank(1), Clock())
    result: dict[str, float] = {}
    for name, kind, env in [("stock_", ReplayBuffer, plain), ("", RelabelingReplayBuffer, wrapped)]:
        store = kind(10_000, env.observation_space, env.action_space, "cpu")
        _fill(store, env, 1)
        turns = [seconds(_fill, store, env, 500) for _ in range(5)]
        result[f"{name}add_us"] = float(np.median(turns)) / (500 * _CHUNK) * 1e6
        result[f"{name}sample_us"] = float(np.mean([seconds(store.sample, 256) for _ in range(2000)])) * 1e6
    return {"ratio": result["stock_sample_us"] / result["sample_us"], **result}


def update(config: BenchConfig) -> dict[str, Any]:
    """Milliseconds per compiled gradient step on one thread, beside stock SAC of the same sizes."""
    torch.set_num_threads(1)
    result: dict[str, float] = {}
    presets = {name: cast(RobotRun, load_preset(name).run).sac for name in ("metaworld", "fetch")}
    for name, sac in {"dsrl": SacConfig(compile=True), **presets}.items():
        env = _Blank() if name == "dsrl" else _Blank(state=30, action=4)
        sizes = {"net_arch": list(sac.hidden), "n_critics": sac.critics}
        stock = SAC("MlpPolicy", env, buffer_size=1000, learning_starts=sac.warmup, policy_kwargs=sizes)
        models = [model.learn(sac.warmup) for model in (stock, DsrlSAC.build(env, sac, 0.98, buffer_size=1000))]
        theirs, ours = np.min([[seconds(x.train, 20, sac.batch_size) for x in models] for _ in range(5)], axis=0)
        result |= {f"{name}_ratio": theirs / ours, f"{name}_ms": 1000 * ours / 20}
    return {"ratio": result["metaworld_ratio"], **result}


def refit(config: BenchConfig) -> dict[str, Any]:
    """What refitting and rescoring add to each episode on one thread, over the paper's 3,750 episodes of 1.5M steps."""
    torch.set_num_threads(1)
    noise = np.random.default_rng(0).integers(0, 256, (3, 10, 128, 128, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        fit_verifier([Rollout(_Blank.instruction, frames, True) for frames in noise], PIXELS, folder)
        env = ProgressReward(_Blank(128), Verifier(folder))
    spaces = env.observation_space, env.action_space
    frozen, refitting = (
        RelabelingReplayBuffer(75_000, *spaces, "cpu", refit=x, repeatable=True) for x in (False, True)
    )
    early = seconds(_fill, refitting, env, 200) - seconds(_fill, frozen, env, 200)
    _fill(refitting, env, 3150)
    late = seconds(_fill, refitting, env, 400) - seconds(_fill, frozen, env, 400)
    size, model = len(pickle.dumps(refitting.rescorer)), _sac(None)
    model.replay_buffer = refitting
    with tempfile.TemporaryDirectory() as folder:
        saving = seconds(write_checkpoint, Path(folder), model)
    return {
        "ms_at_the_start": 1000 * early / 200,
        "ms_at_the_end": 1000 * late / 400,
        "kept_mb": size / 2**20,
        "checkpoint_seconds": saving,
    }


def envs(config: BenchConfig) -> dict[str, Any]:
    """Fetch under DSRL, with a random small policy and a clock: eight envs in worker processes, beside one."""
    run, rates = RobotRun(reward="clock"), {}
    with tempfile.TemporaryDirectory() as folder:
        setup = RobotSetup(run, RobotParts(policy=SmallFlowPolicy(["state"], 11, 5, 4)), Path(folder), Path(folder))
        for count in (1, 8):
            with closing(setup.envs(count)) as env:
                env.reset()
                steps = [seconds(env.step, np.zeros((count, 4))) for _ in range(960 // count)]
                rates[f"steps_per_second_with_{count}"] = 960 * setup.chunk / sum(steps)
    return {"ratio": rates["steps_per_second_with_8"] / rates["steps_per_second_with_1"], **rates}


def _sac(verifier: Any) -> SAC:
    if verifier is None:
        return SAC("MlpPolicy", _Blank(), buffer_size=10_000)
    return SAC(
        "MlpPolicy", ProgressReward(_Blank(), verifier), buffer_size=10_000, replay_buffer_class=RelabelingReplayBuffer
    )


def _fill(store: Any, env: gym.Env[Any, Any], episodes: int) -> None:
    action = np.zeros((1, 32), np.float32)
    for _ in range(episodes):
        observation, _ = env.reset()
        for _ in range(_CHUNK):
            following, reward, _, over, info = env.step(action[0])
            store.add(observation[None], following[None], action, [reward], [over], [info])
    if hasattr(store, "flush"):
        store.flush()
