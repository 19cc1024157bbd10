"""Every setting of a verifier shows in its signature, takes effect, and is reported."""

import inspect
import pickle
from dataclasses import asdict, fields

import pytest

from verifier_rl import Rubric, Verifier, VerifierConfig, VerifierReward
from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.backends.factory import LOADING_SETTINGS
from verifier_rl.rewards.verifier import SettingChanges

from support.fakes import NumberBackend
from support.mock_server import MockServer


@pytest.fixture
def server():
    server = MockServer()
    server.names = ["judge", "other"]
    yield server
    server.stop()


def asked(verifier):
    verifier.score("t", "0.3")
    return [query.criterion for query in verifier.backend.batches[-1]]


@pytest.mark.parametrize(
    ("cls", "config", "own"),
    [
        (Verifier, VerifierConfig, {"model", "api_key"}),
        (VerifierReward, GroupRewardConfig, {"verifier", "correctness", "self_judge"}),
    ],
)
def test_the_signature_has_the_configs_fields_and_defaults_each_typed_and_described(cls, config, own):
    parameters = inspect.signature(cls).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name not in own}
    assert defaults == {field.name: field.default for field in fields(config) if field.name not in own}
    for name, parameter in parameters.items():
        assert parameter.annotation is not parameter.empty
        assert f"\n    {name}: " in inspect.getdoc(cls)


def test_with_settings_has_every_keyword_that_is_not_fixed_at_loading():
    parameters = inspect.signature(Verifier).parameters
    free = {name: parameter.annotation for name, parameter in parameters.items() if name not in LOADING_SETTINGS}
    assert SettingChanges.__annotations__ == free


def test_every_keyword_reaches_the_config(server, tmp_path, monkeypatch):
    monkeypatch.setenv("READER", "a")
    monkeypatch.setenv("WRITER", "b")
    config = VerifierConfig(
        model="judge",
        rubric="math",
        criteria=2,
        granularity=5,
        repeats=3,
        analysis=True,
        analysis_tokens=7,
        temperature=0.5,
        discrete=True,
        min_mass=0.1,
        schedule="ring",
        pivots=4,
        readout="wins",
        image_size=64,
        seed=9,
        device="cpu",
        dtype="fast",
        compile=True,
        batch_tokens=99,
        cache=str(tmp_path / "cache"),
        base_url=server.url,
        api="vllm",
        key_variable="READER",
        extra_body="{}",
        analyst="other",
        analyst_url=server.url + "/",
        analyst_key_variable="WRITER",
        concurrency=8,
        timeout=11,
        retries=1,
        prices=(1, 2),
        max_cost=12,
    )
    reward = GroupRewardConfig(
        weight=0.2,
        fade_steps=3,
        format_weight=0.3,
        min_spread=0.4,
        only_ties=True,
        gold="g",
        reference="r",
        settle_unknown=True,
        group_size=5,
        advantage_epsilon=0.6,
    )
    for cls, settings in [(Verifier, config), (VerifierReward, reward)]:
        unset = {field.name for field in fields(settings) if getattr(settings, field.name) == field.default}
        assert unset <= {"open_ended"}, "which rules out a gold"
        assert cls(**asdict(settings)).config == settings
    assert VerifierReward(open_ended=True).config.open_ended
    assert Verifier.from_config(config).with_settings().config == config


def test_another_model_is_asked_with_the_same_key_and_reported(server, tmp_path):
    server.key = "secret"
    first = Verifier("judge", base_url=server.url, api_key="secret", cache=tmp_path / "cache")
    second = first.with_settings(repeats=2).with_settings(model="other")
    for verifier in (first, second, second):
        verifier.score("t", "0.3")
    assert [body["model"] for body in server.bodies] == ["judge", "other"]
    assert (second.config.model, second.backend.identity["model"], repr(second)) == (
        "other",
        "other",
        "Verifier('other')",
    )
    live = first.with_settings(model=NumberBackend())
    assert (live.config.model, live.config.base_url, live.backend.identity) == (None, None, {"model": "numbers"})


def test_criteria_are_chosen_from_the_whole_rubric_also_after_a_pickle():
    whole = Verifier(NumberBackend(), rubric="math")
    questions, one = asked(whole), whole.with_settings(criteria=1)
    assert asked(one) == questions[:1] != questions
    for narrow in (one, pickle.loads(pickle.dumps(one))):
        assert asked(narrow.with_settings(criteria=None)) == questions
        assert asked(narrow.with_settings(criteria=2)) == questions[:2]


def test_the_rubric_that_is_asked_is_the_one_reported():
    verifier, own = Verifier(NumberBackend(), rubric="math"), Rubric("Be fair.", {"rhyme": "Does it rhyme?"})
    assert verifier.with_settings(repeats=2).config.rubric == "math"
    for rubric, name in [("code", "code"), (own, None), (None, None)]:
        other = verifier.with_settings(rubric=rubric).with_settings(seed=1)
        assert (other.config.rubric, asked(other)) == (name, asked(Verifier(NumberBackend(), rubric=rubric)))


def test_a_loaded_model_gains_one_cache_and_one_analyst(server, tmp_path):
    model = NumberBackend()
    verifier = Verifier(model, cache=tmp_path / "cache", analyst="judge", analyst_url=server.url)
    assert [verifier.score("t", "0.3"), verifier.score("t", "0.3")] == pytest.approx([0.3, 0.3])
    [[query]] = model.batches
    assert (query.analysis, len(server.bodies), verifier.usage.cache_hits) == ("Looks fine.", 1, 2)
    assert verifier.with_settings(repeats=2).backend is verifier.backend
    assert Verifier.from_config(verifier.config, verifier.backend).backend is verifier.backend
    assert verifier.with_settings(min_mass=0).backend.inner is verifier.backend.inner
    replaced = Verifier(verifier.backend, analyst="other", analyst_url=server.url).backend
    assert (replaced.inner.reader, replaced.identity["analyst"]["model"]) == (model, "other")


def test_an_estimate_touches_neither_the_cache_nor_the_analyst(server, tmp_path):
    verifier = Verifier(NumberBackend(), cache=tmp_path / "cache", analyst="judge", analyst_url=server.url)
    guesses = [verifier.estimate(lambda dry: dry.with_settings(seed=1).score("t", "0.3")) for _ in range(2)]
    assert [(guess.requests, guess.cache_hits) for guess in guesses] == [(2, 0)] * 2
    assert server.headers == []


def test_turning_the_analysis_off_drops_the_analyst_and_keeps_the_cache(server, tmp_path):
    verifier = Verifier(NumberBackend(), cache=tmp_path / "cache", analyst="judge", analyst_url=server.url)
    plain = verifier.with_settings(analysis=False)
    plain.score_many([("t", "0.3")])
    plain.score_many([("t", "0.3")])
    assert (plain.config.analysis, plain.config.analyst, plain.usage.cache_hits, server.headers) == (False, None, 1, [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: Verifier(v.backend, prices=(1, 1), max_cost=1), "max_cost cannot apply"),
        (lambda v: Verifier(v.backend, dtype="float16", api_key="k"), "dtype, api_key cannot apply"),
        (lambda v: Verifier(v.backend, analyst_key_variable="KEY"), "needs analyst"),
        (lambda v: v.with_settings(api_key="k"), "api_key cannot change"),
        (lambda v: v.with_settings(device="cpu"), "device cannot change"),
        (lambda v: v.with_settings(repeat=2), "Did you mean 'repeats'"),
        (lambda v: v.with_settings(model=None), "model must be a name"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Verifier(NumberBackend()))


def test_a_setting_for_another_kind_of_server_is_warned_of(server):
    with pytest.warns(UserWarning, match="ignores extra_body"):
        Verifier("gemini:gemini-2.5-flash", base_url=server.url, extra_body="{}")


def test_a_pickle_keeps_added_attributes_and_drops_the_model_and_the_key(server):
    verifier = Verifier("judge", base_url=server.url, api_key="secret")
    verifier.score("t", "0.3")
    verifier.tag = "mine"
    data = pickle.dumps(verifier)
    assert pickle.loads(data).tag == "mine"
    assert b"secret" not in data
    assert b"Backend" not in data
