"""Settings of a robot run."""

from dataclasses import dataclass, field
from typing import Literal

from verifier_rl.configs.checks import check_int, check_number
from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.configs.verifier import VerifierConfig


@dataclass(frozen=True)
class FlowConfig:
    """The small flow policy, cloned from a scripted controller."""

    horizon: int = 5
    """Actions per chunk."""
    demonstrations: int = 250
    noise: float = 0.45
    """The deviation of the pushes on the script's actions. They give the latent something to steer."""
    updates: int = 4000
    seed: int = 1_000_000
    """The base policy's own seed, so that every run of a comparison steers the same policy."""

    def __post_init__(self) -> None:
        for name in ("horizon", "demonstrations"):
            check_int(name, getattr(self, name), 1)
        check_int("updates", self.updates, 10)
        check_number("noise", self.noise, 0)


@dataclass(frozen=True)
class SacConfig:
    """SAC, on the latent of a base policy or on the env's own actions. The defaults are DSRL's, but for `normalise`."""

    updates: int = 20
    """Gradient steps per chunk."""
    warmup: int = 500
    """Chunks of Gaussian noise before the first update."""
    batch_size: int = 256
    critics: int = 10
    hidden: tuple[int, ...] = (128, 128, 128)
    actor_learning_rate: float = 1e-4
    critic_learning_rate: float = 3e-4
    tau: float = 0.005
    initial_temperature: float = 1.0
    discount: float = 0.999
    """Per env step. A chunk's discount, for the critics and the shaping alike, is this to the power of its length."""
    normalise: bool = True
    """Centre and scale the state and the critics' output by the warm-up's data. DSRL does not."""
    weight_decay: float = 0.0
    """Of the critics, as in AdamW."""
    target_entropy: float = -0.5
    """Per number of the latent. A uniform one has 0.69."""
    actor_interval: int = 1
    """Gradient steps of the critics for each of the actor."""
    n_steps: int = 1
    """Chunks in each return."""
    compile: bool = False
    """Run each update as one compiled graph. That is several times faster, after a minute's wait the first time."""
    latent: Literal["repeated", "full"] = "repeated"
    bound: float = 1.0
    """The latent lies in [-bound, bound]."""

    def __post_init__(self) -> None:
        for name in ("updates", "batch_size", "critics", "actor_interval", "n_steps"):
            check_int(name, getattr(self, name), 1)
        check_int("warmup", self.warmup, 0)
        check_number("discount", self.discount, 0, 1)
        check_number("weight_decay", self.weight_decay, 0)
        check_number("target_entropy", self.target_entropy, -100, 0.69)
        if self.normalise and self.discount == 1:
            raise ValueError("normalise needs a discount below 1")


@dataclass(frozen=True)
class RobotRun:
    """SAC on a robot task: plain on Meta-World, and steering a base policy by DSRL on Fetch and LIBERO."""

    env: Literal["fetch", "libero", "metaworld"] = "fetch"
    suite: str = "libero_90"
    task: int | str = 48
    """LIBERO's task, by index or name, or Meta-World's by name."""
    camera: str | None = None
    """Fetch's camera. Unset: the env's own."""
    vary: bool = False
    """On Meta-World, draw the lighting, the colours and the camera's pose anew in each episode."""
    hold: int = 1
    """On Meta-World, the env steps that each action is held for."""
    episode_steps: int | None = None
    """The time limit. Unset: the env's own."""
    policy: str | None = None
    """A LeRobot π0 checkpoint, or a small flow policy's .safetensors file. Unset: clone one from the script."""
    chunk: int = 20
    """Actions that π0 runs per query."""
    reward: Literal["verifier", "sparse", "clock", "oracle", "dense"] = "verifier"
    """clock ignores the pixels, as a control. oracle reads Fetch's simulator state. dense is Meta-World's own
    hand-written reward, shaped as progress is."""
    fit_rollouts: int = 0
    """Fit the verifier's head on this many scripted rollouts first. 0 uses the model as it is."""
    fit_layers: int | None = None
    """How many of the vision tower's layers that head reads. Unset: a sixth."""
    refit: bool = True
    """Let a fitted verifier learn from the run's own outcomes."""
    demos: bool = False
    """On Meta-World, also put those scripted rollouts into the replay buffer, with their actions."""
    form: Form = ShapingConfig.form
    """cost: add weight × (ρ − 1) to every rollout. paper: add weight × ρ to successful ones; paper-all: to all.
    potential: add weight × (γρ′ − ρ)."""
    weight: float = ShapingConfig.weight
    """The paper's λ."""
    frames: int = ShapingConfig.frames
    """Frames scored per rollout."""
    every: int = 1
    """With your own learner: score one step in this many, and count progress as unchanged in between."""
    image_size: int = 256
    """Of the frames that the verifier is shown."""
    steps: int = 50_000
    """Env steps, counting each chunk at its full length."""
    sparse_budget: int = 1
    """In a comparison, the sparse arm gets this many times the steps."""
    stop_at: float | None = None
    """End the run once two evaluations in a row reach this success. A comparison counts it as staying there."""
    evaluations: int = 20
    """Evenly spaced, after one at the start. Each also writes a checkpoint."""
    evaluation_episodes: int = 20
    targets: tuple[float, ...] = (0.2, 0.3, 0.4, 0.5, 0.6)
    """Success rates at which `compare` measures sample efficiency."""
    envs: int = 1
    """More than one run in worker processes."""
    repeatable: bool = False
    """Wait for the verifier after each episode, so that a seed always gives the same run."""
    record: bool = False
    """Save every training rollout, for `audit`, `fit` and `relabel`."""
    loggers: tuple[Literal["csv", "tensorboard", "wandb"], ...] = ("csv",)
    seed: int = 0
    verifier: VerifierConfig = field(default_factory=VerifierConfig)
    sac: SacConfig = field(default_factory=SacConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)

    def __post_init__(self) -> None:
        for name in ("chunk", "hold", "every", "steps", "sparse_budget", "evaluations", "evaluation_episodes", "envs"):
            check_int(name, getattr(self, name), 1)
        for name in ("fit_rollouts", "seed"):
            check_int(name, getattr(self, name), 0)
        if self.episode_steps is not None:
            check_int("episode_steps", self.episode_steps, 1)
        if self.stop_at is not None:
            check_number("stop_at", self.stop_at, max(self.targets, default=0), 1)
        if self.demos and not self.fit_rollouts:
            raise ValueError("demos needs fit_rollouts, which says how many there are")
        ShapingConfig(self.weight, self.form, self.sac.discount, self.frames)
        self._refuse_what_the_env_lacks()

    def _refuse_what_the_env_lacks(self) -> None:
        needs = {
            "camera": ("fetch", self.camera is not None),
            "vary": ("metaworld", self.vary),
            "hold": ("metaworld", self.hold > 1),
            "demos": ("metaworld", self.demos),
            "The dense reward": ("metaworld", self.reward == "dense"),
            "The oracle": ("fetch", self.reward == "oracle"),
        }
        for name, (env, used) in needs.items():
            if used and self.env != env:
                raise ValueError(f"{name} works only on {env}, not on {self.env}")
        if self.env == "metaworld" and self.policy is not None:
            raise ValueError("Meta-World is trained by plain SAC, and takes no base policy")
