"""A repeatable run ends the same however it was stopped. VERIFIER_RL_KILLS sets how often the first test kills one."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import load_file

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import load_preset, override
from verifier_rl.experiments.runs import train
from verifier_rl.experiments.runs.records import last_evaluated_step
from verifier_rl.experiments.runs.robot.checkpoint import read_checkpoint
from verifier_rl.trainers import callbacks
from verifier_rl.trainers.buffer import RelabelingReplayBuffer

from support import killing, tiny
from support.fakes import Brightness, Ranker
from support.waiting import wait_until


def test_a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    fitted, rng, kills = killing.fit(tmp_path), random.Random(0), 0
    seconds = killing.run_until(600, signal.SIGKILL, tmp_path / "whole", fitted)
    want = killing.ending(tmp_path / "whole")
    assert want["refitted"]
    for number in count():
        out = tmp_path / f"broken-{number}"
        while not killing.run_until(rng.uniform(0, 0.7 * seconds), signal.SIGKILL, out, fitted):
            kills += 1
        np.testing.assert_equal(killing.ending(out), want)
        if kills >= int(os.environ.get("VERIFIER_RL_KILLS", 6)):
            break
    print(f"{kills} kills in {number + 1} runs")


def stop_at_steps(monkeypatch, *steps):
    add, calls = RelabelingReplayBuffer.add, count(1)

    def add_and_signal(*arguments):
        if next(calls) in steps:
            signal.raise_signal(signal.SIGTERM)
        add(*arguments)

    monkeypatch.setattr(RelabelingReplayBuffer, "add", add_and_signal)


SHORT = {"evaluations": 2, "evaluation_episodes": 1, "image_size": 32, "frames": 2, "record": True, "fit_rollouts": 3}
SHORT |= {"verifier": {"model": "pixels"}, "sac": {"compile": False, "warmup": 10, "updates": 1}}
FLOW = {"demonstrations": 1, "updates": 20}


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("metaworld", {"steps": 400, "episode_steps": 120}), ("fetch", {"steps": 400, "envs": 2, "flow": FLOW})],
)
def test_sigterm_in_the_middle_of_a_simulators_episode_changes_nothing(tmp_path, monkeypatch, preset, changes):
    config = override(load_preset(preset).run, SHORT | changes)
    train(config, tmp_path / "whole", shared=tmp_path)
    stop_at_steps(monkeypatch, 35)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "broken", shared=tmp_path)
    train(config, tmp_path / "broken", shared=tmp_path)
    np.testing.assert_equal(killing.ending(tmp_path / "broken"), killing.ending(tmp_path / "whole"))


def test_a_stop_while_the_verifier_hangs_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "_GRACE_SECONDS", 0)
    config, released = replace(killing.CONFIG, steps=60, evaluations=1), threading.Event()

    def hang(call):
        if call == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait(60)

    train(config, tmp_path / "whole", make_env=killing.Windy, verifier=Brightness())
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "broken", make_env=killing.Windy, verifier=Brightness(hang))
    released.set()
    train(config, tmp_path / "broken", make_env=killing.Windy, verifier=Brightness())
    np.testing.assert_equal(killing.ending(tmp_path / "broken"), killing.ending(tmp_path / "whole"))


def test_an_env_that_does_not_repeat_itself_resumes_with_a_warning(tmp_path, monkeypatch):
    class Wild(killing.Windy):
        def step(self, action):
            return super().step(action + np.random.default_rng().normal(0, 0.01))

    parts, config = {"make_env": Wild, "verifier": Brightness()}, replace(killing.CONFIG, steps=30, evaluations=1)
    stop_at_steps(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path, **parts)
    with pytest.warns(UserWarning, match="did not repeat"):
        assert train(config, tmp_path, **parts)["complete"]


@pytest.mark.parametrize("stop", [lambda: signal.raise_signal(signal.SIGTERM), lambda: 1 / 0], ids=["sigterm", "crash"])
def test_a_grpo_run_ends_as_an_unbroken_one(tmp_path, stop):
    rows = [{"problem": f"{n} + 1?", "answer": n + 1} for n in range(7)]
    for name, part in {"train": rows[:5], "test": rows[5:]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(part))
    files = {"data": str(tmp_path / "train.json"), "eval_data": str(tmp_path / "test.json")}
    sizes = {"steps": 6, "evaluations": 3, "groups": 2, "group_size": 2, "micro_batch": 2, "new_tokens": 4}
    config = GrpoRun(model=tiny.save("qwen3", tmp_path / "model"), learning_rate=0.01, **files, **sizes)

    class Stopping(Ranker):
        def __init__(self, at=()):
            super().__init__(lambda text: sum(text.encode()) % 17)
            self.at = at

        def rank(self, task, candidates):
            if len(self.calls) in self.at:
                stop()
            return super().rank(task, candidates)

    def ending(name):
        record = train(config, tmp_path / name, verifier=Stopping())
        return record["curve"], load_file(tmp_path / name / "model/adapter_model.safetensors")

    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        train(config, tmp_path / "broken", verifier=Stopping([5]))
    np.testing.assert_equal(ending("broken"), ending("whole"))


def test_sigterm_to_the_process_group_of_several_envs_leaves_a_checkpoint_and_no_process(tmp_path):
    flags = "--reward sparse --envs 2 --steps 100000 --evaluations 200 --evaluation-episodes 1 --sac.warmup 100000"
    line = f"-m verifier_rl.experiments.cli train metaworld {flags} --out {tmp_path}"
    with subprocess.Popen([sys.executable, *line.split()], start_new_session=True) as child:
        wait_until(lambda: last_evaluated_step(tmp_path) or child.poll() is not None, 180)
        os.killpg(child.pid, signal.SIGTERM)
    assert (child.returncode, read_checkpoint(tmp_path)["moment"]["exact"]) == (130, True)
    wait_until(lambda: not living_processes(child.pid))


def living_processes(group):
    states = subprocess.run(["ps", "-o", "stat=", "-g", str(group)], capture_output=True, text=True).stdout.split()
    return [state for state in states if not state.startswith("Z")]
