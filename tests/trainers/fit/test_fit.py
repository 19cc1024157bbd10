import json
from dataclasses import replace

import numpy as np
import pytest

from verifier_rl import Verifier, VerifierError
from verifier_rl.configs.fit import FitConfig
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.rewards.data.solutions import Problem, Solution, combine_steps
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.trainers.fit import fit_verifier

from support import tiny
from support.fakes import Brightness
from support.models import VISION_MODEL


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save("qwen3_vl", tmp_path_factory.mktemp("base"))


def test_smolvlm2_fitted_on_three_ketchup_rollouts_passes_its_audit_on_the_others(data, tmp_path):
    rollouts = list(read_rollouts(data / "ketchup_rollouts", 10))
    fit_verifier([rollouts[n] for n in (1, 3, 4)], VISION_MODEL, tmp_path)
    report = audit_verifier(Verifier(tmp_path), data / "ketchup_rollouts")
    assert (report["verdict"], report["data"]["count"], report["data"]["held_out"]) == ("pass", 3, True)
    assert report["metrics"]["voc"]["value"] > 0.9


def brightening(seed, task="brighten", end=100):
    noise = np.random.default_rng(seed).integers(0, 4, (8, 32, 32, 3))
    levels = np.linspace(0, end, 8) if task == "brighten" else np.linspace(end, 0, 8)
    return Rollout(task, (levels[:, None, None, None] + noise).astype(np.uint8), end == 100)


@pytest.mark.parametrize("method", ["readout", "lora"])
def test_frames_each_instruction_has_its_read_out_and_others_are_refused(base, tmp_path, method):
    rollouts = [brightening(n, task) for n in range(5) for task in ("brighten", "darken")] + [brightening(9, end=30)]
    figures = fit_verifier(rollouts, base, tmp_path, FitConfig(method=method, image_size=32))
    verifier, frames = Verifier(tmp_path), brightening(20).frames
    curve = verifier.progress(" Brighten. ", frames)
    assert curve == pytest.approx(np.linspace(0, 1, 8), abs=0.2)
    assert verifier.progress("darken", frames) == pytest.approx(np.linspace(1, 0, 8), abs=0.2)
    assert verifier.progress("brighten", frames[[0, 5, 2, 2]]) == pytest.approx(np.take(curve, [0, 5, 2, 2]), abs=1e-4)
    assert verifier.rank("brighten", [frames[:3], frames, frames[:1]]).best == 1
    assert json.loads((tmp_path / "verifier.json").read_text())["audit"] == figures
    with pytest.raises(VerifierError, match="fitted only on 'brighten', 'darken'"):
        verifier.progress("wave", frames)


def test_a_teachers_scores_replace_the_labels(base, tmp_path):
    unlabelled = [replace(brightening(n, end=60), success=None) for n in range(4)]
    fit_verifier(unlabelled, base, tmp_path, FitConfig(image_size=32), teacher=Brightness())
    assert Verifier(tmp_path).progress("brighten", brightening(9, end=60).frames)[-1] == pytest.approx(0.6, abs=0.1)


def marked(count):
    return [Problem(f"q{n}", (Solution(f"{n} yes yes", True), Solution(f"{n} NOT NOT", False))) for n in range(count)]


@pytest.mark.parametrize("settings", [{}, {"loss": "cross-entropy"}, {"method": "lora"}])
def test_outcome_labels(base, tmp_path, settings):
    figures = fit_verifier(marked(20), base, tmp_path, FitConfig(**settings))
    verifier = Verifier(tmp_path)
    right, wrong = verifier.compare("q99", "99 yes yes", "99 NOT NOT")
    assert (figures["pair_accuracy"], figures["loss"]) == (1, settings.get("loss", "bradley-terry"))
    assert right > 0.6 > 0.4 > wrong
    assert Verifier(tmp_path, batch_tokens=8, granularity=5).score("q99", "99 yes yes") == pytest.approx(
        right, abs=1e-4
    )


def test_lora_changes_the_model_and_its_saved_weights_are_used(base, tmp_path):
    from safetensors.torch import load_file, save_file

    fit_verifier(marked(10), base, tmp_path, FitConfig(method="lora", lora_learning_rate=0.01))
    trained = Verifier(tmp_path).score("q", "yes")
    weights = load_file(tmp_path / "verifier.safetensors")
    save_file(
        {name: weight * ("lora_B" not in name) for name, weight in weights.items()}, tmp_path / "verifier.safetensors"
    )
    assert Verifier(tmp_path).score("q", "yes") != pytest.approx(trained, abs=1e-3)


def test_an_adapter_on_a_half_precision_model_trains_in_full_precision(base, tmp_path):
    from safetensors.torch import load_file

    fit_verifier(marked(10), base, tmp_path, FitConfig(method="lora", dtype="bfloat16"))
    trained = [weight for name, weight in load_file(tmp_path / "verifier.safetensors").items() if "lora_B" in name]
    assert any((weight != weight.bfloat16().float()).any() for weight in trained)


def test_step_labels_stop_at_the_first_error_and_steps_combine(base, tmp_path):
    def problem(n):
        steps = ["yes yes"] * 4
        if n % 4:
            steps[n % 4 - 1] = "NOT NOT"
        return Problem(f"q{n}", (Solution("", not n % 4, tuple(steps), n % 4 - 1),))

    fit_verifier([problem(n) for n in range(24)], base, tmp_path, FitConfig(combine="product"))
    verifier, steps = Verifier(tmp_path), ["yes yes", "NOT NOT", "yes yes"]
    tracker = verifier.tracker("q")
    curve = [tracker.update(step) for step in steps]
    assert curve[1] < 0.5 < curve[0]
    assert Verifier(tmp_path).progress("q", steps) == pytest.approx(curve, abs=1e-4)
    assert verifier.score("q", "\n\n".join(steps)) == pytest.approx(np.prod(curve), abs=1e-4)


def test_the_ways_to_combine():
    ways = ("min", "product", "mean", "mean-log", "last")
    assert [combine_steps([0.2, 0.8], how) for how in ways] == pytest.approx([0.2, 0.16, 0.5, 0.4, 0.8])


def test_mistakes_name_their_cause_and_lose_nothing(base, tmp_path):
    with pytest.raises(ValueError, match="two or more successful"):
        fit_verifier([brightening(0), brightening(1, end=30)], base, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="other than a fitted verifier"):
        fit_verifier(marked(4), base, tmp_path)
    fit_verifier(marked(4), base, tmp_path / "v")
    manifest = tmp_path / "v/verifier.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(VerifierError, match="format version 4"):
        Verifier(tmp_path / "v")
