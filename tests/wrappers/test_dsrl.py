import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from verifier_rl import DSRL, ProgressReward, RelabelingReplayBuffer
from verifier_rl.configs.robot import FlowConfig, SacConfig
from verifier_rl.trainers.dsrl_networks import augment
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.trainers.vec_dsrl import VecDSRL
from verifier_rl.wrappers.dsrl import chunked
from verifier_rl.wrappers.flow import SmallFlowPolicy, clone_script
from verifier_rl.wrappers.pi0 import CAMERAS, OpenPi0

from support.fakes import Brightness, Corridor


class Echo:
    """Its actions are the first numbers of its noise."""

    horizon, steps, noise_size = 4, 3, 2

    def __init__(self, actions=1, cameras=()):
        self.actions, self.cameras, self.calls = actions, cameras, []

    def act(self, observations, noise, tasks):
        self.calls.append((noise, tasks))
        return np.repeat(noise[..., :1], self.actions, axis=-1)


@pytest.mark.parametrize(
    ("ending", "want"), [("success", (0, True, False)), ("failure", (-1, True, False)), ("timeout", (-1, False, True))]
)
def test_a_chunk_costs_one_unless_it_succeeds(ending, want):
    env = DSRL(Corridor(5, ending), Echo())
    env.reset()
    assert env.step(np.zeros(2))[:4] == (3, -1, False, False)
    assert env.step(np.zeros(2))[:4] == (5, *want)


@pytest.mark.parametrize(("latent", "want"), [("repeated", [[0, 1]] * 4), ("full", [[0, 1], [2, 3], [4, 5], [6, 7]])])
def test_the_latent_is_repeated_or_full_and_batched_across_envs(latent, want):
    policy = Echo()
    env = VecDSRL(DummyVecEnv([lambda: chunked(Corridor(), 3, ())] * 3), policy, latent=latent)
    env.reset()
    env.step(np.tile(np.arange(env.action_space.shape[0]), (3, 1)))
    [(noise, tasks)] = policy.calls
    assert (noise.tolist(), tasks) == ([want] * 3, ["walk"] * 3)


def test_wrapping_in_the_wrong_order_is_refused():
    with pytest.raises(ValueError, match="other order"):
        DSRL(ProgressReward(Corridor(), Brightness()), Echo())


def test_the_small_policy_learns_the_script_and_is_a_function_of_its_noise(tmp_path):
    with gym.make("verifier_rl/Fetch-v0") as base:
        clone_script(base, FlowConfig(demonstrations=80, noise=0.15, updates=1500)).save(
            tmp_path / "policy.safetensors"
        )
        env = DSRL(base, SmallFlowPolicy.load(tmp_path / "policy.safetensors"))

        def succeeds(seed, latent):
            env.reset(seed=seed)
            while not any((outcome := env.step(np.full(4, latent)))[2:4]):
                pass
            return outcome[2]

        assert sum(succeeds(seed, 0) for seed in range(40)) >= 5
        ends = []
        for latent in (1, -1, 1):
            env.reset(seed=0)
            ends.append(env.step(np.full(4, latent))[0]["state"].tolist())
        assert ends[0] == ends[2] != ends[1]


def test_the_designs_example_runs_on_libero_with_stock_sac_and_smolvlm2(libero_assets, smolvlm):
    with gym.make("verifier_rl/Libero-v0", suite="libero_90", task=48, max_episode_steps=9, image_size=128) as base:
        env = ProgressReward(DSRL(base, Echo(7)), smolvlm)
        model = SAC(
            "MultiInputPolicy", env, replay_buffer_class=RelabelingReplayBuffer, learning_starts=2, buffer_size=9
        )
        buffer = model.learn(6).replay_buffer
    buffer.flush()
    assert buffer.env_rewards[:6, 0].tolist() == [-1] * 6
    assert ((buffer.rewards[:6] > -2) & (buffer.rewards[:6] < -1)).all()


def test_dsrl_sac_learns_values_with_mean_critics_and_no_entropy_bonus():
    config = SacConfig(updates=10, warmup=40, batch_size=32, hidden=(32,), critic_learning_rate=0.01, tau=0.1)
    model = DsrlSAC.build(DSRL(Corridor(9), Echo()), config, 0.5, seed=0, buffer_size=200).learn(100)
    assert np.abs(model.replay_buffer.actions[:40]).max() > 1, "the warm-up is Gaussian, not uniform"
    assert (model.target_entropy, model.actor.optimizer.param_groups[0]["lr"]) == (-1, 1e-4)
    values = model.critic(torch.tensor([[0.0], [3.0], [6.0]]), torch.zeros(3, 2)).detach()
    assert values.shape == (10, 3, 1)
    np.testing.assert_allclose(values.mean(0).ravel(), [-1.5, -1, 0], atol=0.1)


def test_a_policy_with_cameras_gives_the_agent_a_small_view_that_it_trains_on(tmp_path):
    def make():
        return chunked(gym.make("verifier_rl/Fetch-v0", max_episode_steps=6), 3, ["table"])

    env = VecDSRL(DummyVecEnv([make] * 2), Echo(4, ["table"]))
    model = DsrlSAC.build(env, SacConfig(updates=1, warmup=2, batch_size=4), 0.9, buffer_size=20).learn(8)
    env.close()
    assert model.replay_buffer.sample(1).next_observations["pixels"].shape == (1, 3, 64, 64)
    model.save(tmp_path / "model")
    loaded = DsrlSAC.load(tmp_path / "model")
    assert all(map(torch.equal, model.policy.parameters(), loaded.policy.parameters(), strict=True))


def test_augmentation_shifts_each_image_by_at_most_four_pixels():
    torch.manual_seed(0)
    images = torch.zeros(200, 3, 16, 16, dtype=torch.uint8)
    images[:, :, 8, 8] = 200
    changed = augment({"pixels": images, "state": torch.ones(200, 2)})
    peaks = changed["pixels"][:, 0].flatten(1).argmax(1)
    assert set((peaks // 16).tolist()) == set((peaks % 16).tolist()) == set(range(4, 13))
    assert (changed["state"] == 1).all()


def test_openpi_gets_its_keys_mirrored_images_and_the_noise():
    """Against a stand-in with openpi's `infer` signature."""
    calls = []
    inner = SimpleNamespace(_model=SimpleNamespace(action_horizon=50, action_dim=32))
    inner.infer = lambda inputs, *, noise: calls.append(inputs) or {"actions": noise[:, :7]}
    image = np.zeros((1, 256, 256, 3), np.uint8)
    image[:, :20, :20] = 255
    actions = OpenPi0(inner).act(
        dict.fromkeys(CAMERAS, image) | {"state": np.zeros((1, 8))}, np.ones((1, 50, 32)), ["lift"]
    )
    assert (actions.shape, calls[0]["prompt"], calls[0]["observation/state"].shape) == ((1, 50, 7), "lift", (8,))
    assert [calls[0][f"observation/{key}"][0, 223, 0] for key in ("image", "wrist_image")] == [255, 255]
    with pytest.raises(ValueError, match="drops the noise"):
        OpenPi0(SimpleNamespace(infer=print))


def test_the_critics_start_at_the_warm_ups_value_and_keep_their_scale_when_saved(tmp_path):
    env = gym.wrappers.TransformReward(DSRL(Corridor(9, "timeout"), Echo()), lambda reward: 50 * reward)
    model = DsrlSAC.build(env, SacConfig(updates=1, warmup=30), 0.9, seed=0, buffer_size=200).learn(31)
    model.save(tmp_path / "model")
    states, latents = torch.tensor([[0.0], [3.0], [6.0]]), torch.zeros(3, 2)
    values = model.critic(states, latents)
    assert values.mean().item() == pytest.approx(-500, rel=0.1)
    np.testing.assert_allclose(model.actor.features_extractor(states).ravel(), [-1.22, 0, 1.22], atol=0.15)
    assert torch.equal(DsrlSAC.load(tmp_path / "model").critic(states, latents), values)


def test_the_actor_finds_the_best_latent_at_the_target_entropy():
    class Bandit(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, -float(np.square(action - [0.5, -0.3]).sum()), *rest

    rates = {"actor_learning_rate": 3e-3, "critic_learning_rate": 1e-2, "initial_temperature": 0.1}
    config = SacConfig(updates=10, warmup=40, batch_size=32, critics=2, hidden=(32, 32), **rates)
    model = DsrlSAC.build(Bandit(DSRL(Corridor(3), Echo())), config, 0.0, seed=0, buffer_size=200).learn(170)
    latents = model.steer(np.zeros((2000, 1)), 2000)
    np.testing.assert_allclose(latents.mean(0), [0.5, -0.3], atol=0.1)
    assert np.log(latents.std(0) * np.sqrt(2 * np.pi * np.e)).mean() == pytest.approx(-0.5, abs=0.25)


@pytest.mark.parametrize("normalise", [True, False])
def test_an_empty_buffer_changes_nothing_even_after_training_began(normalise):
    env = ProgressReward(DSRL(Corridor(6), Echo()), Brightness())
    config = SacConfig(updates=1, warmup=4, batch_size=4, normalise=normalise)
    model = DsrlSAC.build(env, config, 0.9, buffer_size=20, replay_buffer_class=RelabelingReplayBuffer).learn(8)
    model.replay_buffer.reset()
    weights = [*model.policy.parameters(), model.log_ent_coef]
    before = [weight.clone() for weight in weights]
    model.train(2)
    assert all(map(torch.equal, before, weights, strict=True))


@pytest.mark.parametrize("flag", ["is_success", "success"])
def test_a_chunk_reads_success_under_either_name(flag):
    env = DSRL(Corridor(2, flag=flag), Echo())
    env.reset()
    assert env.step(np.zeros(2))[1:3] == (0, True)


def test_the_spec_rebuilds_the_wrapped_env_around_the_same_models():
    policy, verifier = Echo(4, ["table"]), Brightness()
    env = gym.wrappers.RecordEpisodeStatistics(
        ProgressReward(DSRL(gym.make("verifier_rl/Fetch-v0", max_episode_steps=3), policy, bound=2), verifier, weight=3)
    )
    with env, gym.make(env.spec) as again:
        assert (again.action_space, again.observation_space) == (env.action_space, env.observation_space)
        again.reset(seed=0)
        episode = again.step(np.zeros(2))[4]["verifier_rl"].episode
    assert (episode.spec.verifier is verifier, episode.spec.shaping.weight, len(policy.calls)) == (True, 3, 1)


@pytest.mark.parametrize("ent_coef", ["auto", 0.1])
@pytest.mark.parametrize(("name", "keyed"), [("MlpPolicy", False), ("MultiInputPolicy", True)])
def test_dsrl_sac_takes_sacs_own_arguments(name, keyed, ent_coef):
    model = DsrlSAC(name, DSRL(Corridor(keyed=keyed), Echo()), learning_starts=4, buffer_size=20, ent_coef=ent_coef)
    before = model.actor.mu.weight.clone()
    assert not torch.equal(before, model.learn(8).actor.mu.weight)


def test_a_slow_verifier_does_not_shrink_the_warm_up_that_the_state_is_scaled_by():
    class Drifting(Corridor):
        episodes = -1

        def reset(self, **options):
            self.episodes += 1
            return super().reset(**options)

        def _observe(self):
            return np.array([self.episodes], np.float32)

    env = ProgressReward(DSRL(Drifting(9), Echo()), Brightness(fails=lambda call: time.sleep(0.02)))
    config = SacConfig(updates=1, warmup=60, batch_size=4)
    model = DsrlSAC.build(env, config, 0.9, seed=0, buffer_size=99, replay_buffer_class=RelabelingReplayBuffer)
    assert model.learn(61).actor.features_extractor.centre.item() == pytest.approx(9.5, abs=0.7)


def test_a_model_that_was_trained_with_another_bound_loads_on_the_default_wrapper(tmp_path):
    DsrlSAC("MlpPolicy", DSRL(Corridor(), Echo(), bound=0.8), buffer_size=10).save(tmp_path / "model.zip")
    model = DsrlSAC.load(tmp_path / "model.zip", DSRL(Corridor(), Echo()))
    assert model.learn(3).env.action_space.high.max() == pytest.approx(0.8)
