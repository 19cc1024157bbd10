"""What a command line is parsed into."""

from dataclasses import replace
from pathlib import Path

import pytest

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import PRESETS, load_preset, override
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.commands import Compare, Train


@pytest.fixture
def parsed(monkeypatch):
    commands = []
    for kind in (Train, Compare):
        monkeypatch.setattr(kind, "run", lambda self: commands.append(self))

    def parse(line):
        main(line.split())
        return commands.pop()

    return parse


@pytest.mark.parametrize("name", PRESETS)
def test_the_defaults_are_the_presets(parsed, name):
    preset = load_preset(name)
    assert repr(parsed(f"train {name}")) == repr(Train(preset.run, Path("runs/train", name)))
    assert parsed(f"compare {name}") == Compare(preset.run, Path("runs/compare", name), preset.arms, preset.seeds)


def test_a_flag_changes_its_field_and_no_other(parsed):
    want = override(load_preset("fetch").run, {"seed": 1, "sac": {"updates": 16}, "verifier": {"model": None}})
    flags = "fetch --seed 1 --sac.updates 16 --verifier.model None --out there"
    assert parsed(f"train {flags}") == Train(want, Path("there"))
    command = parsed(f"compare {flags} --arms sparse clock --seeds 4 5 --workers 3")
    assert command == Compare(want, Path("there"), ("sparse", "clock"), (4, 5), workers=3)


@pytest.mark.parametrize("name", ["my-preset.toml", "my_preset.toml", "sums.toml"])
def test_a_preset_can_be_a_file(parsed, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text("kind = 'grpo'\nsteps = 7")
    want = Train(replace(GrpoRun(), steps=7, groups=2), Path("runs/train", Path(name).stem))
    assert parsed(f"train {name} --groups 2") == parsed(f"train {tmp_path / name} --groups 2") == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train fetc", "Did you mean 'fetch'"),
        ("compare fetch --arms spars", "Did you mean 'sparse'"),
        ("train missing.toml", "missing.toml"),
        ("train fetch --steps 0", "steps must be"),
        ("rank missing.csv --model m", "missing.csv"),
        ("progress missing.mp4 --model m", "missing.mp4 does not exist"),
    ],
)
def test_a_mistake_is_one_line(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(line.split())
    assert not list(tmp_path.iterdir())
