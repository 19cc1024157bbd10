import pytest

from verifier_rl.configs.presets import PRESETS, arm_of, load_preset


@pytest.mark.parametrize("name", PRESETS)
def test_only_the_reward_differs_between_arms(name):
    preset = load_preset(name)
    first, *others = (vars(arm_of(preset.run, arm, 3)) for arm in preset.arms)
    differing = {key for other in others for key in first if other[key] != first[key]}
    budget = {"steps", "evaluations"} if first.get("sparse_budget", 1) > 1 else set()
    assert differing - budget <= {"reward", "form", "preference", "refit", "demos", "verifier"}
    assert first["seed"] == 3
    assert len({arm_of(preset.run, arm, 3) for arm in preset.arms}) == len(preset.arms)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "Did you mean 'steps'"),
        ("sac = 3", "sac must be a table"),
        ("record = 1", "record must be true or false"),
        ("env = 'fetc'", "Did you mean 'fetch'"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_the_file(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(f"kind = 'robot'\n{text}")
    with pytest.raises(ValueError, match=f"mine.toml: .*{message}"):
        load_preset(str(tmp_path / "mine.toml"))
