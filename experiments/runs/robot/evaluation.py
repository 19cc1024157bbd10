"""Play a run's policy on fixed starts: for its success rate, and for videos with the verifier's progress."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any, SupportsFloat, TypedDict

import gymnasium as gym
from scipy.stats import binomtest
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from tqdm import trange

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.presets import override
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.compare.layout import PLAN
from verifier_rl.experiments.reporting.filmstrip import over_progress
from verifier_rl.experiments.runs.records import RECORD, read_record
from verifier_rl.experiments.runs.robot.checkpoint import CHECKPOINT, read_checkpoint
from verifier_rl.experiments.runs.robot.learner import open_learner
from verifier_rl.experiments.runs.robot.setup import Env, MakeEnv, MakeLearner, RobotParts, RobotSetup
from verifier_rl.rewards.data.video import write_video
from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.rewards.storage import write_json
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.wrappers.dsrl import FlowPolicy
from verifier_rl.wrappers.frame_recorder import FrameRecorder
from verifier_rl.wrappers.reward_spec import expected_frames
from verifier_rl.wrappers.step_info import success_flag
from verifier_rl.wrappers.task import Success
from verifier_rl.wrappers.views import views_of

_SEEDS = 3_000_000
_FRESH = 1_000_000
"""`evaluate` meets none of the starts that decided when the run stopped."""
_VIDEO_FRAMES, _VIDEO_RATE = 48, 12


class Evaluated(TypedDict):
    """What `evaluation/evaluation.json` holds. The interval is Wilson's."""

    step: int
    episodes: int
    success: float
    ci95: list[float]
    videos: list[str]


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 50,
    videos: int = 3,
    *,
    make_env: MakeEnv | None = None,
    policy: FlowPolicy | None = None,
    verifier: ProgressVerifier | None = None,
    task: str | None = None,
    success: Success | None = None,
    learner: MakeLearner | None = None,
) -> Evaluated:
    """Measure a robot run's last checkpoint on new starts, and film it. The results go in the run's `evaluation/`.

    Args:
        run: The run's folder. A run that was given its own parts needs the same again, as `compare` takes them.
        episodes: How many to play.
        videos: How many of them to film, each with the verifier's progress drawn under it if the run has one.

    Example:
        ```python
        print(evaluate("runs/train/metaworld")["ci95"])
        ```
    """
    check_int("episodes", episodes, 1)
    check_int("videos", videos, 0)
    folder, parts = Path(run), RobotParts(make_env, policy, verifier, task, success, learner)
    config = _settings(folder, parts)
    shared = folder.resolve().parents[1] if (folder / "../.." / PLAN).exists() else folder
    setup = RobotSetup(config, parts, folder, shared)
    with closing(setup.envs(1)) as env:
        model = open_learner(config, setup, env, read_checkpoint(folder))
    with closing(setup.envs(1, filmed=False)) as env:
        outcomes = [succeeded(play(model, env, _FRESH + n)) for n in trange(videos, episodes, desc="Evaluating")]
    judge = setup.verifier if config.reward == "verifier" else None
    judge = Verifier(folder / "refitted") if (folder / "refitted").exists() else judge
    make, films, files = setup.make_env, list[Rollout](), []
    setup.make_env = lambda: _Filmed(make(), judge, films)
    for number in range(min(videos, episodes)):
        with closing(setup.envs(1, filmed=False)) as env:
            outcomes.append(succeeded(play(model, env, _FRESH + number)))
        files.append(folder / "evaluation" / f"episode-{number}-{'success' if outcomes[-1] else 'failure'}.mp4")
        write_video(files[-1], _with_progress(films.pop(), judge), _VIDEO_RATE)
    interval = binomtest(sum(outcomes), episodes).proportion_ci(method="wilson")
    result: Evaluated = {
        "step": model.num_timesteps * setup.chunk,
        "episodes": episodes,
        "success": sum(outcomes) / episodes,
        "ci95": [float(interval.low), float(interval.high)],
        "videos": list(map(str, files)),
    }
    write_json(folder / "evaluation" / "evaluation.json", result)
    return result


def play(model: BaseAlgorithm, env: VecEnv, number: int) -> dict[str, Any]:
    """The last info of one episode. Every run meets the same starts."""
    env.seed(_SEEDS + number)
    observation: Any = env.reset()
    while True:
        if isinstance(model, DsrlSAC):
            action = model.steer(observation, 1)
        else:
            action, _ = model.predict(observation, deterministic=True)
        observation, _, done, infos = env.step(action)
        if done[0]:
            return infos[0]


def succeeded(last_info: dict[str, Any]) -> bool:
    """The env's own verdict on an episode."""
    if (flag := success_flag(last_info)) is None:
        raise ValueError(
            'To be evaluated, the env must end every episode with info["is_success"] or info["success"]. '
            "Or pass success=, an info key or a function."
        )
    return flag


def _settings(folder: Path, parts: RobotParts) -> RobotRun:
    if not ((folder / RECORD).is_file() and (folder / CHECKPOINT).is_file()):
        raise ValueError(f"{folder} is not a robot run's folder: it needs {RECORD} and {CHECKPOINT}")
    stored = read_record(folder)["config"]
    for setting, part in {"env": "make_env", "chunk": "policy", "verifier": "verifier", "record": "learner"}.items():
        if setting not in stored and getattr(parts, part) is None:
            raise ValueError(f"{folder} was trained with your own {part}. Pass it again: evaluate(run, {part}=...)")
    return override(RobotRun(), {name: value for name, value in stored.items() if name != "inputs"})


def _with_progress(film: Rollout, verifier: ProgressVerifier | None) -> list[Frame]:
    if verifier is None:
        return list(film.frames)
    return over_progress(film.frames, unwrap(progress_curves([film], verifier)[0]).tolist())


class _Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each finished episode to `films`, as the verifier is shown it."""

    def __init__(self, env: Env, verifier: ProgressVerifier | None, films: list[Rollout]) -> None:
        super().__init__(env)
        views = None if verifier is None else views_of(env, None, *expected_frames(verifier, None))
        self._recorder, self._films, self._step = FrameRecorder(env, _VIDEO_FRAMES, views), films, 0
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._step:  # A wrapper above may end an episode that this env has not ended.
            self._recorder.record(self._step, self._observation, last=True)
            task = self.get_wrapper_attr("instruction") if self.has_wrapper_attr("instruction") else ""
            self._films.append(Rollout(task, self._recorder.frames()[1]))
        observation, info = self.env.reset(seed=seed, options=options)
        self._step = 0
        self._recorder.record(0, observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._step, self._observation = self._step + 1, result[0]
        self._recorder.record(self._step, self._observation)
        return result
