"""One SAC run on a robot task, with evaluations, checkpoints and a record."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from tqdm import tqdm

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.records import SAMPLE, RunRecord, plain
from verifier_rl.experiments.runs.robot.learner import open_learner, save_checkpoint
from verifier_rl.experiments.runs.robot.setup import RobotParts, RobotSetup
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.callbacks import LogVerifierHealth, Supervisor
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.wrappers.step_info import KEY, success_flag

_EVALUATION_SEEDS = 3_000_000


def train_robot(
    config: RobotRun, out: Path, parts: RobotParts = RobotParts(), shared: Path | None = None
) -> dict[str, Any]:
    """Train, or resume what `out` holds, and return the run's record."""
    record = RunRecord(out, config)
    if record.data["complete"]:
        return record.data
    setup = RobotSetup(config, parts, out, shared or out)
    record.save(setup.verifier, fit_steps=setup.fit_steps or record.data.get("fit_steps", 0))
    with ExitStack() as stack:
        training = stack.enter_context(closing(setup.envs(config.envs, out / "rollouts" if config.record else None)))
        testing = stack.enter_context(closing(setup.envs(1, filmed=False)))
        model, curve = open_learner(config, setup, VecMonitor(training), out)
        if isinstance(model.replay_buffer, RelabelingReplayBuffer):
            stack.callback(model.replay_buffer.close)
        record.begin_stretch(model.num_timesteps * setup.chunk)
        model.set_logger(stack.enter_context(closing(_logger(config, out, model.num_timesteps, stack))))
        bar = tqdm(total=config.steps, initial=model.num_timesteps * setup.chunk, unit="step", desc="Training")
        supervisor = Supervisor(stack.enter_context(bar), setup.chunk)
        stack.enter_context(supervisor.catching_signals())
        for step in np.linspace(0, config.steps, config.evaluations + 1).round().astype(int).tolist()[len(curve) :]:
            try:
                if (remaining := step // setup.chunk - model.num_timesteps) > 0:
                    model.learn(remaining, [supervisor, LogVerifierHealth()], reset_num_timesteps=False)
                if step == config.steps:
                    _score_the_rest(model.replay_buffer)
            except KeyboardInterrupt, VerifierError:
                save_checkpoint(model, curve, out)
                record.save(setup.verifier)
                raise
            curve.append({"step": step, **_evaluate(model, testing, config.evaluation_episodes)})
            bar.set_postfix(success=f"{curve[-1]['success']:.2f}")
            save_checkpoint(model, curve, out)
            record.save(setup.verifier, curve=curve)
        model.save(out / "model.zip")
        sample = _save_sample(model, setup, out) if config.reward == "verifier" else {}
    record.save(setup.verifier, curve=curve, complete=True, **sample)
    return record.data


def _score_the_rest(buffer: object) -> None:
    """No update follows, so an episode that cannot be scored now harms nothing, unless none ever was."""
    if isinstance(buffer, RelabelingReplayBuffer):
        buffer.store_ready(wait=True)
        buffer.queue.raise_if_stopped()
        if not buffer.size():
            buffer.flush()


def _evaluate(model: Any, env: VecEnv, episodes: int) -> dict[str, Any]:
    flags = [success_flag(_episode(model, env, number)) for number in range(episodes)]
    if None in flags:
        raise ValueError('To be evaluated, the env must end every episode with info["is_success"] or info["success"]')
    success = flags.count(True) / episodes
    model.logger.record("eval/success", success)
    model.logger.dump(model.num_timesteps)
    queue = getattr(model.replay_buffer, "queue", None)
    return {"success": success, "verifier": {} if queue is None else queue.health()}


def _save_sample(model: Any, setup: RobotSetup, out: Path) -> dict[str, Any]:
    with closing(setup.envs(1)) as env:
        rollout = _episode(model, env, 0)[KEY].episode.rollout
    rollout.save(out / SAMPLE)
    [values] = progress_curves([rollout], setup.verifier)
    return {} if isinstance(values, VerifierError) else {"sample_curve": values.tolist()}


def _logger(config: RobotRun, out: Path, start: int, stack: ExitStack) -> Any:
    formats: set[str] = {"tensorboard" if name == "wandb" else name for name in config.loggers}
    if "wandb" in config.loggers:
        with needs_extra("logging"):
            import wandb

        stack.enter_context(wandb.init(project="verifier-rl", dir=out, config=plain(config), sync_tensorboard=True))
    return configure(str(out / "logs" / f"from-{start}"), sorted(formats))


def _episode(model: Any, env: VecEnv, number: int) -> dict[str, Any]:
    """The last info of one episode. Every run meets the same starts."""
    env.seed(_EVALUATION_SEEDS + number)
    observation = env.reset()
    while True:
        steered = isinstance(model, DsrlSAC)
        action = model.steer(observation, 1) if steered else model.predict(observation, deterministic=True)[0]
        observation, _, done, infos = env.step(action)
        if done[0]:
            return infos[0]
