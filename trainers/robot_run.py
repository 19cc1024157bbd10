"""One SAC run on a robot task, with evaluations, checkpoints and a record."""

import io
import pickle
import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor
from tqdm import tqdm

from verifier_rl.configs.robot import RobotRun
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.rollouts import progress_curves
from verifier_rl.rewards.storage import check_version, replacing
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.callbacks import LogVerifierHealth, Supervisor
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.trainers.records import SAMPLE, RunRecord, plain
from verifier_rl.trainers.robot_parts import RobotParts, base_policy, build_verifier, env_maker, wrapped_env
from verifier_rl.trainers.vec_dsrl import VecDSRL
from verifier_rl.wrappers.notes import KEY

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pkl"
_EVALUATION_SEEDS = 3_000_000


def train_robot(
    config: RobotRun, out: Path, parts: RobotParts = RobotParts(), shared: Path | None = None
) -> dict[str, Any]:
    """Train, or resume what `out` holds, and return the run's record."""
    record = RunRecord(out, config)
    if record.data["complete"]:
        return record.data
    make_env = parts.make_env or env_maker(config)
    policy = parts.policy if parts.policy or parts.make_env else base_policy(config, shared or out)
    verifier, fit_steps = parts.verifier, 0
    if verifier is None or config.reward != "verifier":
        verifier, fit_steps = build_verifier(config, make_env, out / "verifier")
    record.save(verifier, fit_steps=fit_steps or record.data.get("fit_steps", 0))
    chunk = policy.steps if policy else 1

    def envs(count: int, verifier: Any = None, rollouts: Path | None = None) -> VecEnv:
        make = partial(wrapped_env, make_env, config, policy and (policy.steps, policy.cameras), verifier, rollouts)
        venv = SubprocVecEnv([partial(_in_worker, make)] * count) if count > 1 else DummyVecEnv([make])
        return VecDSRL(venv, policy, latent=config.sac.latent, bound=config.sac.bound) if policy else venv

    with ExitStack() as stack:
        training = stack.enter_context(
            closing(envs(config.envs, verifier, out / "rollouts" if config.record else None))
        )
        testing = stack.enter_context(closing(envs(1)))
        model, curve = _model(
            config, VecMonitor(training), out, chunk, steered=bool(policy), relabelled=verifier is not None
        )
        model.set_logger(stack.enter_context(closing(_logger(config, out, model.num_timesteps, stack))))
        bar = stack.enter_context(
            tqdm(total=config.steps, initial=model.num_timesteps * chunk, unit="step", desc="Training")
        )
        supervisor = Supervisor(bar, chunk)
        stack.enter_context(supervisor.catching_signals())
        for step in np.linspace(0, config.steps, config.evaluations + 1).round().astype(int).tolist()[len(curve) :]:
            try:
                if (remaining := step // chunk - model.num_timesteps) > 0:
                    model.learn(remaining, [supervisor, LogVerifierHealth()], reset_num_timesteps=False)
                if verifier is not None and step == config.steps:
                    model.replay_buffer.flush()
            except (KeyboardInterrupt, VerifierError):
                _checkpoint(model, curve, out)
                record.save(verifier)
                raise
            success = np.mean(
                [_episode(model, testing, n).get("is_success", False) for n in range(config.evaluation_episodes)]
            )
            health = model.replay_buffer.queue.health() if verifier is not None else {}
            curve.append({"step": step, "success": float(success), "verifier": health})
            model.logger.record("eval/success", success)
            model.logger.dump(model.num_timesteps)
            bar.set_postfix(success=f"{success:.2f}")
            _checkpoint(model, curve, out)
            record.save(verifier, curve=curve)
        model.save(out / "model.zip")
        if config.reward == "verifier":
            rollout = _episode(model, stack.enter_context(closing(envs(1, verifier))), 0)[KEY].episode.rollout
            rollout.save(out / SAMPLE)
            if not isinstance(values := progress_curves([rollout], verifier)[0], VerifierError):
                record.data["sample_curve"] = values.tolist()
    record.save(verifier, curve=curve, complete=True)
    return record.data


def _in_worker(make: Any) -> Any:
    """Ctrl-C reaches the whole process group, and the workers must finish the step before the checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return make()


def _model(
    config: RobotRun, env: VecEnv, out: Path, chunk: int, *, steered: bool, relabelled: bool
) -> tuple[Any, list[dict[str, Any]]]:
    """The trainer and its evaluations so far, from the checkpoint if there is one."""
    if (out / CHECKPOINT).exists():
        with (out / CHECKPOINT).open("rb") as file:
            saved = pickle.load(file)
        check_version(out / CHECKPOINT, saved["format_version"], FORMAT_VERSION)
        model: Any = (DsrlSAC if steered else SAC).load(io.BytesIO(saved["model"]), env)
        model.replay_buffer, saved["buffer"].device = saved["buffer"], model.device
        model.set_random_seed(
            config.seed + 1000 * model.num_timesteps
        )  # The same seed would replay the first episodes.
        return model, saved["curve"]
    # Env n is seeded with seed + n, so runs' seeds are kept apart.
    settings: dict[str, Any] = {"seed": 1000 * config.seed, "buffer_size": config.steps // chunk + config.envs}
    if relabelled:
        settings |= {
            "replay_buffer_class": RelabelingReplayBuffer,
            "replay_buffer_kwargs": {"repeatable": config.repeatable},
        }
    if steered:
        return DsrlSAC.build(env, config.sac, config.sac.discount**chunk, **settings), []
    sac, keyed = config.sac, hasattr(env.observation_space, "spaces")
    settings |= {"gamma": sac.discount, "learning_starts": sac.warmup, "gradient_steps": sac.updates * config.envs}
    return SAC("MultiInputPolicy" if keyed else "MlpPolicy", env, batch_size=sac.batch_size, **settings), []


def _checkpoint(model: Any, curve: list[dict[str, Any]], out: Path) -> None:
    """One file, so that the model, the buffer with its pending episodes, and the curve always belong together."""
    model.save(weights := io.BytesIO())
    saved = {
        "format_version": FORMAT_VERSION,
        "model": weights.getvalue(),
        "buffer": model.replay_buffer,
        "curve": curve,
    }
    with replacing(out / CHECKPOINT) as partial_path, partial_path.open("wb") as file:
        pickle.dump(saved, file, protocol=5)


def _logger(config: RobotRun, out: Path, start: int, stack: ExitStack) -> Any:
    formats: set[str] = {"tensorboard" if name == "wandb" else name for name in config.loggers}
    if "wandb" in config.loggers:
        import wandb

        stack.enter_context(wandb.init(project="verifier-rl", dir=out, config=plain(config), sync_tensorboard=True))
    return configure(str(out / "logs" / f"from-{start}"), sorted(formats))


def _episode(model: Any, env: VecEnv, number: int) -> dict[str, Any]:
    """The last info of one episode under the actor's mean. Every run meets the same starts."""
    env.seed(_EVALUATION_SEEDS + number)
    observation = env.reset()
    while True:
        observation, _, done, infos = env.step(model.predict(observation, deterministic=True)[0])
        if done[0]:
            return infos[0]
