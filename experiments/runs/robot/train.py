"""One SAC run on a robot task, with evaluations, checkpoints and a record."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from tqdm import tqdm

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.inputs import describe_inputs
from verifier_rl.experiments.runs.records import SAMPLE, Record, RunRecord, as_begun, plain, stored_settings
from verifier_rl.experiments.runs.robot.checkpoint import CHECKPOINT, read_checkpoint
from verifier_rl.experiments.runs.robot.checks import check_parts
from verifier_rl.experiments.runs.robot.demonstrations import store_demonstrations
from verifier_rl.experiments.runs.robot.evaluation import play, succeeded
from verifier_rl.experiments.runs.robot.learner import Evaluation, open_learner, save_checkpoint
from verifier_rl.experiments.runs.robot.resuming import moment_of, return_to
from verifier_rl.experiments.runs.robot.setup import RobotParts, RobotSetup
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.callbacks import LogVerifierHealth, Supervisor
from verifier_rl.wrappers.step_info import KEY


def train_robot(config: RobotRun, out: Path, parts: RobotParts = RobotParts(), shared: Path | None = None) -> Record:
    """Train, or resume what `out` holds, and return the run's record."""
    config = as_begun(config, stored_settings(out))
    record = RunRecord(
        out, config, describe_inputs(config, parts.make_env, parts.verifier, parts.task), parts.unused_settings(config)
    )
    if record.data["complete"]:
        return record.data
    check_parts(config, parts)
    setup = RobotSetup(config, parts, out, shared or out)
    saved = read_checkpoint(out) if (out / CHECKPOINT).exists() else None
    curve: list[Evaluation] = saved["curve"] if saved else []
    record.refuse_other_weights(setup.verifier)
    record.resume_usage(setup.verifier, saved.get("usage") if saved else {})
    record.save(setup.verifier, fit_steps=setup.fit_steps or record.data.get("fit_steps", 0))
    with ExitStack() as stack:
        training = stack.enter_context(closing(setup.envs(config.envs, out / "rollouts" if config.record else None)))
        testing = stack.enter_context(closing(setup.envs(1, filmed=False)))
        model = open_learner(config, setup, VecMonitor(training), saved)
        if isinstance(buffer := getattr(model, "replay_buffer", None), RelabelingReplayBuffer):
            stack.callback(buffer.close)
        if config.demos and not (curve or model.num_timesteps):
            record.save(fit_steps=store_demonstrations(cast(SAC, model), setup, config))
        record.begin_stretch(model.num_timesteps * setup.chunk)
        model.set_logger(stack.enter_context(closing(_logger(config, out, model.num_timesteps, stack))))
        if saved and saved.get("moment"):
            return_to(saved["moment"], cast(SAC, model), out / "rollouts")

        def checkpoint(*, between_steps: bool) -> None:
            moment = None if setup.learner else moment_of(cast(SAC, model), config.repeatable and between_steps)
            save_checkpoint(model, out, curve=curve, usage=record.usage(setup.verifier), moment=moment)
            record.save(setup.verifier, curve=curve)

        bar = tqdm(total=config.steps, initial=model.num_timesteps * setup.chunk, unit="step", desc="Training")
        supervisor = Supervisor(stack.enter_context(bar), setup.chunk)
        stack.enter_context(supervisor.catching_signals())
        planned = np.linspace(0, config.steps, config.evaluations + 1).round().astype(int).tolist()
        while len(curve) < len(planned) and not _is_solved(curve, config.stop_at):
            step = planned[len(curve)]
            try:
                if (remaining := step // setup.chunk - model.num_timesteps) > 0:
                    model.learn(remaining, [supervisor, LogVerifierHealth()], reset_num_timesteps=False)
                if step == config.steps:
                    _score_the_rest(buffer)
                if supervisor.asked_to_stop:
                    raise KeyboardInterrupt
            except (KeyboardInterrupt, VerifierError) as stop:
                checkpoint(between_steps=supervisor.asked_to_stop or isinstance(stop, VerifierError))
                raise
            curve.append(_evaluate(model, testing, config.evaluation_episodes, step))
            bar.set_postfix(success=f"{curve[-1]['success']:.2f}")
            checkpoint(between_steps=True)
        model.save(out / "model.zip")
        _save_refitted(buffer, setup, out / "refitted")
        sample = _save_sample(model, setup, out) if config.reward == "verifier" and not setup.learner else {}
    record.save(setup.verifier, curve=curve, complete=True, skipped_steps=planned[len(curve) :], **sample)
    return record.data


def _is_solved(curve: list[Evaluation], success: float | None) -> bool:
    return success is not None and len(curve) > 1 and all(point["success"] >= success for point in curve[-2:])


def _save_refitted(buffer: object, setup: RobotSetup, folder: Path) -> None:
    rescorer = buffer.rescorer if isinstance(buffer, RelabelingReplayBuffer) else None
    if rescorer and setup.verifier and rescorer.has_refitted(setup.verifier):
        rescorer.save(setup.verifier, folder)


def _score_the_rest(buffer: object) -> None:
    """No update follows, so an episode that cannot be scored now harms nothing, unless none ever was."""
    if isinstance(buffer, RelabelingReplayBuffer):
        buffer.store_ready(wait=True)
        buffer.queue.raise_if_stopped()
        if not buffer.size():
            buffer.flush()


def _evaluate(model: BaseAlgorithm, env: VecEnv, episodes: int, step: int) -> Evaluation:
    success = float(np.mean([succeeded(play(model, env, number)) for number in range(episodes)]))
    model.logger.record("eval/success", success)
    model.logger.dump(model.num_timesteps)
    queue = getattr(getattr(model, "replay_buffer", None), "queue", None)
    return {"step": step, "success": success, "verifier": {} if queue is None else queue.health()}


def _save_sample(model: BaseAlgorithm, setup: RobotSetup, out: Path) -> dict[str, Any]:
    with closing(setup.envs(1)) as env:
        rollout = play(model, env, 0)[KEY].episode.rollout
    rollout.save(out / SAMPLE)
    assert setup.verifier is not None
    refitted = out / "refitted"
    [values] = progress_curves([rollout], Verifier(refitted) if refitted.exists() else setup.verifier)
    return {} if isinstance(values, VerifierError) else {"sample_curve": values.tolist()}


def _logger(config: RobotRun, out: Path, start: int, stack: ExitStack) -> Logger:
    formats: set[str] = {"tensorboard" if name == "wandb" else name for name in config.loggers}
    if "wandb" in config.loggers:
        with needs_extra("logging"):
            import wandb

        stack.enter_context(wandb.init(project="verifier-rl", dir=out, config=plain(config), sync_tensorboard=True))
    return configure(str(out / "logs" / f"from-{start}"), sorted(formats))
