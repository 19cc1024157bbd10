import numpy as np
import pytest
import torch

from verifier_rl.configs.robot import SacConfig
from verifier_rl.trainers.sac import EnsembleSAC
from verifier_rl.trainers.sac_update import compiled_update, update

from support.fakes import Corridor


def trained(steps, **settings):
    config = SacConfig(updates=1, warmup=20, batch_size=8, critics=2, hidden=(8,), weight_decay=0.1, **settings)
    return EnsembleSAC.build(Corridor(), config, 0.9, seed=0, buffer_size=100).learn(steps)


def weights(model):
    return torch.cat([weight.flatten() for weight in (*model.policy.parameters(), model.log_ent_coef)]).detach()


def test_the_compiled_update_equals_the_plain_one_and_its_optimiser_is_saved(tmp_path):
    assert compiled_update() is not update
    plain, compiled = trained(30), trained(30, compile=True)
    np.testing.assert_allclose(weights(compiled), weights(plain), atol=1e-5)
    assert (weights(compiled) - weights(trained(1))).abs().max() > 1e-3
    compiled.save(tmp_path / "model")
    state = EnsembleSAC.load(tmp_path / "model").critic.optimizer.state_dict()["state"]
    assert {int(entry["step"]) for entry in state.values()} == {10}


def test_with_no_compiler_the_plain_update_runs(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", fail)
    with pytest.warns(UserWarning, match="uncompiled.*compiler"):
        assert compiled_update.__wrapped__() is update
